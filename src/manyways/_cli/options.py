"""The options that commands share, as decorators, and the objects made from their values."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import click

from .._errors import ConfigurationError
from .._experiments.report import check_suffix
from .._files import refuse_to_overwrite
from .._runtime.budget import Budget

T = TypeVar("T")
Decorator: TypeAlias = Callable[[Callable[..., None]], Callable[..., None]]

FILE = click.Path(dir_okay=False, path_type=Path)
COUNT = click.IntRange(min=1)
RATE = click.FloatRange(min=0, min_open=True)

# The strategies that make one attempt, and those that need --match or --judge.
SINGLE = ("predict", "chain-of-thought")
REWARDED = ("best-of-n", "refine", "weighted-vote", "tree-search", "tournament")
STRATEGIES = (*SINGLE, "vote", "compare", "aggregate", *REWARDED)


class Option(click.Option):
    """An option that the help lists under a heading."""

    def __init__(self, *args: Any, heading: str, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.heading = heading


class Command(click.Command):
    """Its help has a section for each heading. Options that have none come first."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = defaultdict[str, list[tuple[str, str]]](list, Options=[])
        for param in self.get_params(ctx):
            if isinstance(param, click.Option) and (record := param.get_help_record(ctx)):
                flags, words = record
                without_range = re.sub(r" +\[(\S*<=?)?x[<>].*", "", words)
                heading = getattr(param, "heading", "Options")
                sections[heading].append((flags.ljust(21), without_range))
        for heading, lines in sections.items():
            with formatter.section(heading):
                formatter.write_dl(lines)


def together(*decorators: Decorator) -> Decorator:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


results_option = partial(click.option, cls=Option, heading="Results")
program_option = partial(click.option, cls=Option, heading="For a signature")
model_option = partial(click.option, cls=Option, heading="Model")
speed_option = partial(click.option, cls=Option, heading="Speed")
_rows = partial(click.option, cls=Option, heading="Rows")
_ambiguous = partial(click.option, cls=Option, heading="For an input file that is ambiguous")
_stop = partial(click.option, cls=Option, heading="When to stop")

resume_options = together(
    results_option("--restart", is_flag=True, help="Set earlier results aside and start over."),
    results_option(
        "--on-change",
        type=click.Choice(["error", "redo", "keep"]),
        default="error",
        metavar="WHAT",
        help="If the program has changed: redo or keep the earlier results.",
    ),
    results_option("--dry-run", is_flag=True, help="Only show the first prompt and the cost."),
)
export_option = results_option(
    "--export", "exports", type=FILE, multiple=True, help="Also write .csv or .parquet."
)

# For InputFile.
input_options = together(
    _rows("--limit", type=COUNT, metavar="N", help="Run only the first N rows."),
    _rows(
        "--map",
        "maps",
        multiple=True,
        metavar="INPUT=COLUMN",
        help="Feed an input from a column of another name.",
    ),
    _ambiguous("--separator", metavar="CHAR", help="A character, or 'tab'."),
    _ambiguous("--encoding", metavar="NAME", help="Such as cp1251."),
    _ambiguous("--header-line", type=COUNT, metavar="N", help="The line with the columns' names."),
    _ambiguous("--sheet", metavar="NAME", help="A workbook's sheet."),
)

# For ProgramOptions.
prompt_options = together(
    program_option("--instructions", help="The task, in your words."),
    program_option("--extract", metavar="KIND", help="For chat: boxed, number, choice or code."),
)
by_option = program_option(
    "--by",
    type=click.Choice(["answer", "field"]),
    help="Vote on the whole answer (the default), or on each field.",
)
escalate_option = together(
    program_option("--escalate", metavar="NAME", help="The model for rows that are in doubt."),
    program_option(
        "--accept",
        type=click.FloatRange(0, 1),
        metavar="P",
        help="Escalate unless the confidence is above this (0.9 with --logprobs).",
    ),
)
judge_option = program_option(
    "--judge", metavar="TEXT", help="Reward: a model finds this requirement met."
)
match_option = program_option(
    "--match", metavar="COLUMN", help="Reward: it equals the output that it names, or the last."
)
strategy_options = together(
    program_option(
        "--strategy",
        type=click.Choice(STRATEGIES),
        metavar="NAME",
        help=f"predict (the default), {', '.join(STRATEGIES[1:])}.",
    ),
    program_option("-n", "attempts", type=COUNT, metavar="N", help="Its attempts (default 5)."),
    by_option,
    escalate_option,
    judge_option,
)


# For ModelOptions.
def _model_options(*, several: bool) -> Decorator:
    option = partial(model_option, multiple=several)
    another = "Give it again for another model." if several else "Or groq/openai/gpt-oss-120b."
    each = " Once for all models, or once for each." if several else ""
    return together(
        option("--model", metavar="NAME", help=f"Such as gpt-6-luna. {another}"),
        option("--base-url", metavar="URL", help=f"The address of the model's server.{each}"),
        option(
            "--price",
            type=(float, float),
            metavar="IN OUT",
            help=f"Dollars a million tokens.{each}",
        ),
        option("--cached-price", type=float, metavar="IN", help="The same for cached input."),
        model_option(
            "--param", multiple=True, metavar="NAME=VALUE", help="Such as max_tokens=200."
        ),
        model_option(
            "--logprobs", is_flag=True, help="Get each answer's confidence from its probability."
        ),
        speed_option("--rpm", type=RATE, metavar="N", help="Requests a minute to each model."),
        speed_option("--tpm", type=RATE, metavar="N", help="Tokens a minute to each model."),
    )


model_options = _model_options(several=False)
several_model_options = _model_options(several=True)
fallback_option = model_option(
    "--fallback", metavar="NAME", help="The model that answers while --model is failing."
)
cache_option = model_option("--cache", type=FILE, help="Keep replies in this file, and reuse them.")
batch_api_option = model_option(
    "--batch-api", is_flag=True, help="Use the provider's Batch API: slow, half price."
)


def _budget_options(heading: str) -> Decorator:
    option = partial(click.option, cls=Option, heading=heading)
    return together(
        option("--budget-requests", type=int, metavar="N", help="After N requests."),
        option("--budget-tokens", type=int, metavar="N", help="Before passing N tokens."),
        option("--budget-cost", type=float, metavar="DOLLARS", help="Before spending more."),
        option("--budget-seconds", type=float, metavar="N", help="After N seconds."),
    )


budget_options = _budget_options("When to stop")
call_budget_options = _budget_options("When each call stops")
quiet_option = click.option("-q", "--quiet", is_flag=True, help="Show no progress.")

# For RunOptions.
run_options = together(
    speed_option("--concurrency", type=COUNT, metavar="N", help="Concurrent rows (default 64)."),
    speed_option("--ray", is_flag=True, help="Run the rows on Ray: at RAY_ADDRESS, or here."),
    speed_option("--actors", type=COUNT, metavar="N", help="Ray's workers (default: by the CPUs)."),
    budget_options,
    _stop("--max-errors", type=COUNT, metavar="N", help="Once N rows have failed."),
    _stop("--patience", type=float, default=600, metavar="N", help="After N seconds of outage."),
    quiet_option,
)


def pick(kind: type[T], options: Mapping[str, Any], /, **more: Any) -> T:
    """A dataclass, filled from the options that have its fields' names."""
    names = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: options[name] for name in names if name in options} | more)


def budget_from(options: Mapping[str, Any]) -> Budget:
    return Budget(**{field.name: options[f"budget_{field.name}"] for field in fields(Budget)})


def pairs(option: str, items: Sequence[str]) -> dict[str, str]:
    for item in items:
        if not all(item.partition("=")):
            raise ConfigurationError(f"{option} takes NAME=VALUE; got {item!r}.")
    return dict(item.split("=", 1) for item in items)


def check_report_paths(paths: Sequence[Path]) -> None:
    """Before anything is spent."""
    for path in paths:
        check_suffix(path)
        refuse_to_overwrite(path)
        check_writable(path)


def check_writable(path: Path) -> None:
    if not os.access(path if path.exists() else path.absolute().parent, os.W_OK):
        raise ConfigurationError(f"Cannot write {path}: its folder is missing or read-only.")


def check_outputs(source: Path, kept: Sequence[Path | None], written: Sequence[Path]) -> None:
    """`kept` are the files that a run adds to, and `written` those that it replaces."""
    named = [path for path in (*kept, *written) if path]
    for path in named:
        if path.exists() and source.exists() and path.samefile(source):
            raise ConfigurationError(f"{path} is the input. Name another file for the results.")
        if [each.resolve() for each in named].count(path.resolve()) > 1:
            raise ConfigurationError(f"{path} is named twice. Give each file its own name.")
    for path in written:
        refuse_to_overwrite(path)
