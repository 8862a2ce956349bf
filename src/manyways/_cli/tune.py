"""manyways tune: its options and its help."""

from typing import Any

import click

from .batch import batch
from .console import run_command
from .options import COUNT, FILE, RATE, for_each_model
from .programs import SINGLE

_AS_IN_BATCH = (
    "on_change",
    *("restart", "dry_run", "limit", "maps", "instructions", "extract", "param", "fallback"),
    *("batch_api", "concurrency", "rpm", "tpm", "ray", "actors", "max_errors", "patience"),
    *("budget_requests", "budget_tokens", "budget_cost", "budget_seconds"),
    *("separator", "encoding", "header_line", "sheet", "quiet"),
)


@click.command()
@click.argument("program")
@click.argument("source", metavar="INPUT", type=FILE)
@click.option(
    "-o",
    "--output",
    type=FILE,
    multiple=True,
    help="A report (.html or .json), or the pool (.jsonl; by default INPUT's name, .pool.jsonl).",
)
@click.option("-n", "attempts", type=COUNT, default=16, metavar="N", help="Samples a row [16].")
@click.option("--match", metavar="COLUMN", help="Score: the last output equals this column.")
@click.option("--metric", metavar="FILE.py:NAME", help="Score with this function (row, pred).")
@click.option("--judge", metavar="TEXT", multiple=True, help="Reward: a check that a model makes.")
@click.option("--reward", metavar="FILE.py:NAME", help="Reward with this function (args, pred).")
@click.option("--strategy", type=click.Choice(SINGLE), help="For a signature [chain-of-thought].")
@for_each_model
@click.option("--max-cost", type=RATE, metavar="DOLLARS", help="Recommend within this for a call.")
@click.option("--max-seconds", type=RATE, metavar="N", help="Recommend within this for a call.")
@click.option("--min-score", type=float, metavar="N", help="Recommend the cheapest to reach this.")
@click.option("--export", "samples", type=FILE, help="Write every sample as .csv or .parquet.")
@click.option("--export-chat", "chat", type=FILE, help="Write fine-tuning data as .jsonl.")
@click.option("--export-pairs", "pairs", type=FILE, help="Write preference pairs as .jsonl.")
@click.option("--export-only", is_flag=True, help="Use the samples so far, and draw no more.")
def tune(**options: Any) -> None:
    """Find which strategy, N and model is worth its price, on the rows of a file.

    It draws N samples for each row from each model, once, and replays every setting over them.
    Run it again to resume, or with a larger -n or another --model to draw only what is missing.
    PROGRAM and INPUT are as for `manyways batch`. The first --model makes the checks of --judge.

    \b
    Examples:
      manyways tune 'question -> answer' rows.csv --model gpt-6-luna --match truth --dry-run
      manyways tune 'question -> answer' rows.csv --model gpt-6-luna --match truth \\
          --judge 'The answer is right.' -n 8 --budget-cost 5 -o report.html

    \b
    Exit codes:
      0 it made the report       4 the budget ran out
      2 a mistake in the set-up  130 interrupted
      3 a fault stopped the run
    """
    # Imported here, so that the other commands start without numpy.
    from .tune_job import TuneJob

    run_command(lambda: TuneJob(options).run())


tune.params += [option for option in batch.params if option.name in _AS_IN_BATCH]
