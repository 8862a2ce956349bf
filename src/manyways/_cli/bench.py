"""manyways bench."""

import asyncio
import sys
from itertools import product
from pathlib import Path
from typing import Any

import click

from .._datasets.program import all_models
from .._engine.reward import RewardFn
from .._errors import BudgetExceeded, ConfigurationError, Error
from .._experiments.compare import Bench, named_variants
from .._modules.description import describe
from .._modules.module import Module, forward_of
from .._modules.predict import Predict
from .._runtime.scope import context
from .._strategies.best_of_n import BestOfN
from .console import (
    INTERRUPTED,
    OUT_OF_BUDGET,
    ROWS_FAILED,
    STOPPED,
    exit_code,
    interrupt_on_signals,
    say,
    show_warnings_plainly,
)
from .loading import load_named, split_target
from .options import (
    COUNT,
    FILE,
    REWARDED,
    SINGLE,
    STRATEGIES,
    Command,
    budget_from,
    budget_options,
    by_option,
    check_outputs,
    check_report_paths,
    escalate_option,
    input_options,
    judge_option,
    match_option,
    pick,
    program_option,
    prompt_options,
    quiet_option,
    several_model_options,
)
from .programs import ProgramOptions, reward_for
from .rows import InputFile
from .variants import OnModel, several_models

_DEMO_ROWS = 60
_MODEL_OPTIONS = ("model", "base_url", "param", "logprobs", "price", "cached_price", "rpm", "tpm")


@click.command(cls=Command)
@click.argument("arguments", metavar="[PROGRAM... INPUT]", nargs=-1)
@click.option("-o", "--output", type=FILE, multiple=True, help="Also write .html or .json.")
@click.option("--dry-run", is_flag=True, help="Only say the most it can cost.")
@click.option("-y", "--yes", is_flag=True, help="Start without asking.")
@click.option("--repeats", type=COUNT, default=1, metavar="N", help="Calls for each row [1].")
@click.option("--concurrency", type=COUNT, default=4, metavar="N", help="Concurrent rows [4].")
@click.option("--metric", metavar="FILE.py:NAME", help="Score with this function (row, pred).")
@program_option(
    "--strategy",
    type=click.Choice(STRATEGIES),
    multiple=True,
    metavar="NAME",
    help=f"{', '.join(STRATEGIES)}.",
)
@program_option("-n", "attempts", type=COUNT, multiple=True, metavar="N", help="Its attempts [5].")
@by_option
@escalate_option
@judge_option
@match_option
@prompt_options
@several_model_options
@input_options
@budget_options
@quiet_option
def bench(**options: Any) -> None:
    """Set latency, spend and reward side by side, on the rows of a file.

    One program is run as sequential, concurrent and hedged. Several programs, or several of
    --model, --strategy and -n, are run against the first. PROGRAM and INPUT are as for `manyways
    batch`. With neither, it runs a best of 8 on the simulator.

    \b
    Examples:
      manyways bench -o report.html
      manyways bench job.py:solve rows.csv --limit 100 -o report.html -o report.json
      manyways bench job.py:quick job.py:careful rows.csv --metric job.py:is_right
      manyways bench 'question -> answer: int' rows.csv --model gpt-6-luna \\
          --strategy vote -n 1 -n 3 -n 9 --match truth

    \b
    Exit codes:
      0 every call was answered  3 a fault stopped the run
      1 some calls failed        4 the budget ran out
      2 a mistake in the set-up  130 interrupted
    """
    show_warnings_plainly()
    interrupt_on_signals()
    run = None
    try:
        run, rows = _set_up(options)
        _measure(run, rows, options)
        code = 0
    except BudgetExceeded:
        say("The budget ran out.")
        code = OUT_OF_BUDGET
    except Error as error:
        say(f"Error: {error}")
        code = exit_code(error)
    except (KeyboardInterrupt, click.Abort):
        say("Interrupted.")
        code = INTERRUPTED
    if run and run.calls:
        result = run.result()
        click.echo(f"\n{result}")
        for path in options["output"]:
            try:
                result.save(path)
                say(f"Wrote {path}.")
            except OSError as error:
                say(f"Error: cannot write {path}: {error.strerror}.")
                code = STOPPED
        if not code and any(each.failures for each in result.variants.values()):
            code = ROWS_FAILED
    sys.exit(code)


def _set_up(options: dict[str, Any]) -> tuple[Bench, list[Any]]:
    if len(options["arguments"]) == 1:
        raise ConfigurationError("Give a program, then a file of rows: job.py:solve rows.csv.")
    *programs, source = options["arguments"] or [None]
    check_report_paths(options["output"])
    if source:
        check_outputs(Path(source), [], options["output"])
    modules = _programs(programs, options) if programs else _demo(options)
    several = len(modules) > 1 or len(options["model"]) > 1
    variants = modules if several else named_variants(next(iter(modules.values())))
    metric = _metric(variants, options)  # first, since its file may configure a model
    variants = _on_models(variants, options)
    run = Bench(variants, metric, options["concurrency"], options["repeats"])
    if options["judge"] and not (options["match"] or options["metric"]):
        run.notes.append(
            "The reward is only the judge's opinion, and a strategy that picks by the same judge "
            "scores well even if it is wrong. Add --match or --metric to score against the truth."
        )
    if options["match"] and not options["judge"] and set(REWARDED) & set(options["strategy"]):
        run.notes.append(
            "best-of-n and refine pick by --match, so they see the true answer. Their reward is "
            "the most that a perfect check could reach, not what they would score without one."
        )
    if source is None:
        return run, [{"question": f"Question {n}"} for n in range(options["limit"] or _DEMO_ROWS)]
    file = pick(InputFile, options, modules=list(variants.values()), source=Path(source))
    rows = list(file.rows())
    file.check_columns()
    return run, rows


def _demo(options: dict[str, Any]) -> dict[str, Module]:
    for name in "model", "strategy", "attempts", "instructions", "match", "judge", "maps":
        if options[name]:
            raise ConfigurationError("Those options need a program and a file of rows.")

    async def passes(args: dict[str, Any], pred: Any) -> bool:
        return bool(pred.answer == "pass")

    return {"demo": BestOfN(Predict("question -> answer"), 8, passes, 1)}


def _programs(programs: list[str], options: dict[str, Any]) -> dict[str, Module]:
    """Each program with each strategy and N, named by what sets it apart."""
    choices = programs, options["strategy"] or [None], options["attempts"] or [None]
    if any(len(set(among)) < len(among) for among in choices):
        raise ConfigurationError("A program, a --strategy or an -n is given twice.")
    if options["by"] and "vote" not in options["strategy"]:
        raise ConfigurationError("--by goes with --strategy vote.")
    short = {name: name if "->" in name else split_target(name)[1] for name in programs}
    is_clear = len(set(short.values())) == len(programs)
    shared = ("instructions", "extract", "escalate", "accept", "logprobs", "param")
    modules: dict[str, Module] = {}
    for program, strategy, n in product(*choices):
        if strategy in SINGLE and len(choices[1]) > 1:
            n = None
        rewarded = strategy in REWARDED
        name = short[program] if is_clear else program
        parts = zip((name, strategy, n and f"N={n}"), choices, strict=True)
        label = " ".join(part for part, among in parts if part and len(among) > 1)
        modules[label] = ProgramOptions(
            program=program,
            strategy=strategy,
            attempts=n,
            by=options["by"] if strategy == "vote" else None,
            match=options["match"] if rewarded and not options["judge"] else None,
            base_url=next(iter(options["base_url"]), None),
            judge=options["judge"] if rewarded else None,
            **{option: options[option] for option in shared},
        ).load()
    return modules


def _on_models(variants: dict[str, Module], options: dict[str, Any]) -> dict[str, Module]:
    modules = list(variants.values())
    if not any(options[name] for name in _MODEL_OPTIONS):
        return variants
    if not (options["model"] or all_models(*modules)):
        raise ConfigurationError("--base-url, --param, --price, --rpm and --tpm need --model.")
    models = several_models(options, modules, 8 * options["concurrency"])
    if len(models) < 2:
        return variants
    return {
        f"{name} {text}".strip(): OnModel(module, model.lm)
        for text, model in models.items()
        for name, module in variants.items()
    }


def _metric(variants: dict[str, Module], options: dict[str, Any]) -> RewardFn | None:
    if options["metric"]:
        return forward_of(load_named(options["metric"]))
    module = next(iter(variants.values()))
    if not (options["match"] or options["judge"]):
        return None
    # These return the reward that they picked by, which then need not be asked for again.
    report_their_reward = set(REWARDED) - {"weighted-vote", "tournament"}
    picks_and_scores_differ = options["match"] and options["judge"]
    strategies = set(options["strategy"])
    if strategies and strategies <= report_their_reward and not picks_and_scores_differ:
        return None
    if not describe(module).outputs:
        raise ConfigurationError("This program has no signature. Score it with --metric.")
    return reward_for(module, options["match"], options["judge"])


def _measure(run: Bench, rows: list[Any], options: dict[str, Any]) -> None:
    budget = budget_from(options)

    async def measure() -> None:
        with context(budget=budget):
            await run.run(shown=not options["quiet"])

    with run.model():
        say(asyncio.run(run.prepare(rows, judged=bool(options["judge"]))))
        if options["dry_run"]:
            return
        if not (options["yes"] or run.simulated) and sys.stdin and sys.stdin.isatty():
            click.confirm("Start?", default=True, abort=True, err=True)
        asyncio.run(measure())
