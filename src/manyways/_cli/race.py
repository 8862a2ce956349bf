"""manyways race: its options and its help."""

from typing import Any

import click

from .console import run_command
from .options import COUNT, FILE, RATE


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, metavar="-- COMMAND...")
@click.option("--check", required=True, metavar="COMMAND", help="Exits with 0 if the work is good.")
@click.option(
    "--protect",
    multiple=True,
    metavar="PATH",
    help="What a patch may not change [whatever is named like a test].",
)
@click.option("--no-protect", is_flag=True, help="Let a patch change the tests.")
@click.option("--allow-passing", is_flag=True, help="Accept a check that passes already.")
@click.option("--share", multiple=True, metavar="PATH", help="An ignored path that copies need.")
@click.option(
    "--agent", "agents", multiple=True, metavar="COMMAND", help="Another command to race, quoted."
)
@click.option("--task", metavar="TEXT", help="What {task} stands for in the commands.")
@click.option("-n", "attempts", type=COUNT, metavar="N", help="Attempts, of all the commands [4].")
@click.option("--concurrency", type=COUNT, metavar="N", help="Attempts at the same time [all].")
@click.option(
    "--timeout",
    type=RATE,
    metavar="SECONDS",
    help="Stop an agent after this long, and check its work.",
)
@click.option(
    "--check-timeout", type=RATE, default=600, metavar="SECONDS", help="The same for a check [600]."
)
@click.option(
    "-o", "--output", type=FILE, help="Where to write the patch that passed, or - for stdout."
)
@click.option("--apply", is_flag=True, help="Make that patch's changes in this folder.")
def race(**options: Any) -> None:
    """Run a coding agent in several copies of this folder, and keep the first patch that passes.

    The other attempts are then stopped. Each one's output and patch are kept in a folder of logs.
    Attempt N has N in MANYWAYS_ATTEMPT, and all that it changed is in attempt-N.patch. If the
    winner changed protected files, attempt-N.passed.patch is the rest. No command goes through a
    shell. The copies keep attempts apart, and are not a sandbox.

    \b
    Examples:
      manyways race --check 'pytest -q' --protect tests/ -o best.patch -- my-agent 'Fix the bug.'
      manyways race --check 'npm test' --share node_modules --task 'Fix the bug.' --apply \\
          --agent 'my-agent {task}' --agent 'other-agent --prompt {task}'

    \b
    Exit codes:
      0 a patch passed           3 it passed, but could not be saved or applied
      1 none passed              130 interrupted
      2 a mistake in the set-up
    """
    # Imported here, so that the other commands start sooner.
    from .race_job import RaceJob

    run_command(lambda: RaceJob(options).run())
