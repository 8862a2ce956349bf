"""manyways batch: its options and its help."""

import re
from typing import Any

import click

from .batch_job import BatchJob
from .console import (
    run_command,
)
from .options import COUNT, FILE, RATE, pick
from .programs import STRATEGIES

# The heading above each of these options, and those after it.
_SECTIONS = {
    "output": "Results",
    "limit": "Rows",
    "strategy": "For a signature",
    "model": "Model",
    "concurrency": "Speed",
    "budget_requests": "When to stop",
    "separator": "For an input file that is ambiguous",
    "quiet": "Other",
}


class _InSections(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: list[tuple[str, list[tuple[str, str]]]] = []
        for param in self.get_params(ctx):
            if param.name in _SECTIONS:
                sections.append((_SECTIONS[param.name], []))
            if isinstance(param, click.Option) and (line := param.get_help_record(ctx)):
                sections[-1][1].append((line[0].ljust(21), re.sub(r" +\[x>.*", "", line[1])))
        for heading, lines in sections:
            with formatter.section(heading):
                formatter.write_dl(lines)


@click.command(cls=_InSections)
@click.argument("program")
@click.argument("source", metavar="INPUT", type=FILE)
@click.option("-o", "--output", type=FILE, help="The results, one JSON line a row.")
@click.option("--export", "exports", type=FILE, multiple=True, help="Also write .csv or .parquet.")
@click.option("--export-only", is_flag=True, help="Export the results so far, and run nothing.")
@click.option("--restart", is_flag=True, help="Set earlier results aside and start over.")
@click.option(
    "--on-change",
    type=click.Choice(["error", "redo", "keep"]),
    default="error",
    metavar="WHAT",
    help="If the program has changed: redo or keep the earlier results.",
)
@click.option("--approve", multiple=True, metavar="ID", help="Let this paused tool call run.")
@click.option("--decline", multiple=True, metavar="ID", help="Go on without this paused call.")
@click.option("--dry-run", is_flag=True, help="Only show the first prompt and the highest cost.")
@click.option("--limit", type=COUNT, metavar="N", help="Run only the first N rows.")
@click.option(
    "--map",
    "maps",
    multiple=True,
    metavar="INPUT=COLUMN",
    help="Feed an input from a column of another name.",
)
@click.option(
    "--strategy",
    type=click.Choice(STRATEGIES),
    metavar="NAME",
    help=f"predict (the default), {', '.join(STRATEGIES[1:])}.",
)
@click.option(
    "-n", "attempts", type=COUNT, metavar="N", help="The strategy's attempts (default 5)."
)
@click.option("--instructions", help="The task, in your words.")
@click.option("--extract", metavar="KIND", help="For chat: boxed, number, choice or code.")
@click.option("--escalate", metavar="NAME", help="The model for rows that are still in doubt.")
@click.option("--match", metavar="COLUMN", help="Reward: the last output equals this column.")
@click.option("--judge", metavar="TEXT", help="Reward: a model finds this requirement met.")
@click.option("--model", metavar="NAME", help="Such as gpt-6-luna or groq/openai/gpt-oss-120b.")
@click.option("--base-url", metavar="URL", help="The address of the model's server.")
@click.option("--fallback", metavar="NAME", help="The model that answers while --model is failing.")
@click.option("--param", multiple=True, metavar="NAME=VALUE", help="Such as max_tokens=200.")
@click.option("--price", type=(float, float), metavar="IN OUT", help="Dollars a million tokens.")
@click.option("--cached-price", type=float, metavar="IN", help="The same for cached input.")
@click.option("--cache", type=FILE, help="Keep replies in this file, and reuse them.")
@click.option("--batch-api", is_flag=True, help="Use the provider's Batch API: slow, half price.")
@click.option(
    "--concurrency", type=COUNT, metavar="N", help="How many run concurrently (default 64)."
)
@click.option("--rpm", type=RATE, metavar="N", help="At most N requests a minute to each model.")
@click.option("--tpm", type=RATE, metavar="N", help="At most N tokens a minute to each model.")
@click.option("--ray", is_flag=True, help="Run the rows on Ray: at RAY_ADDRESS, or here.")
@click.option("--actors", type=COUNT, metavar="N", help="Ray's workers (default: by the CPUs).")
@click.option("--budget-requests", type=int, metavar="N", help="After N requests.")
@click.option("--budget-tokens", type=int, metavar="N", help="Before passing N tokens.")
@click.option(
    "--budget-cost", type=float, metavar="DOLLARS", help="Before spending more than this."
)
@click.option("--budget-seconds", type=float, metavar="N", help="After N seconds.")
@click.option("--max-errors", type=COUNT, metavar="N", help="Once N rows have failed.")
@click.option("--patience", type=float, default=600, metavar="N", help="After N seconds of outage.")
@click.option("--separator", metavar="CHAR", help="A character, or 'tab'.")
@click.option("--encoding", metavar="NAME", help="Such as cp1251.")
@click.option("--header-line", type=COUNT, metavar="N", help="The line with the columns' names.")
@click.option("--sheet", metavar="NAME", help="A workbook's sheet.")
@click.option("-q", "--quiet", is_flag=True, help="Show no progress.")
def batch(**options: Any) -> None:
    """Run a program over the rows of a file. Run it again to resume.

    PROGRAM is FILE.py:NAME, package.module:NAME, a signature, or `chat` for free text. INPUT is
    JSONL, JSON, CSV, TSV, XLSX or Parquet.

    \b
    Examples:
      manyways batch job.py:solve rows.csv -o out.jsonl --rpm 500
      manyways batch 'text -> topic' rows.csv --model gpt-6-luna --dry-run
      manyways batch 'text -> topic' rows.csv --model gpt-6-luna -o out.jsonl \\
          --strategy vote -n 9 --budget-cost 5 --export out.csv

    \b
    Exit codes:
      0 every row is done        3 a fault stopped the run
      1 rows failed or paused    4 the budget ran out
      2 a mistake in the set-up  130 interrupted
    """
    run_command(lambda: pick(BatchJob, options, options=options).run())
