"""What a job would send and what it would cost, with nothing sent."""

from collections.abc import Iterable

import click

from .._datasets.forecast import Forecast, SavedSpend, forecast
from .._modules.module import Module
from .._prompting.messages import show_sent
from .._runtime.budget import Budget
from .._runtime.records import messages_in
from .._runtime.row import Row
from .._text import error_text, printable

_TRIAL_ROWS = 50
# Fewer saved rows may all happen to cost the same, which would give an interval of nothing.
_LEAST_SAVED = 5


async def report(
    module: Module,
    rows: Iterable[Row],
    budget: Budget,
    *,
    judged: bool = False,
    title: str = "Rows to run",
    saved: SavedSpend | None = None,
) -> None:
    """`saved` is read once `rows` have been, so whatever yields them may fill it."""
    found = await forecast(module, rows, judged=judged)
    if found.cached:
        click.echo(f"Rows that the cache answers: {found.cached:,}")
    click.echo(f"{title}: {found.rows:,}")
    if found.request is None:
        if found.rows:
            click.echo(found.words())
        if found.error:
            click.echo(printable(f"The program raised {error_text(found.error, 300)}"))
        return
    click.echo(f"\nFirst prompt, for {found.request.body['model']}:")
    for message in messages_in(found.request.body):
        click.echo(f"--- {message['role']}\n{printable(show_sent(message))}")
    click.echo("---\n")
    has_trial = saved is not None and len(saved) >= _LEAST_SAVED
    if saved and has_trial:
        _show_expected(saved, found)
    most, *notes = found.words().splitlines()
    caps = [f"--budget-{name} {cap:.12g}" for name, cap in vars(budget).items() if cap is not None]
    if caps:
        notes.append(f"It stops at {' or '.join(caps)}.")
    else:
        notes.append("For a hard cap, set --budget-cost.")
    _show(most, notes)
    if not has_trial and found.rows > _TRIAL_ROWS:
        advice = (
            f"A job usually costs far less. Try --limit {_TRIAL_ROWS} first, without --dry-run. "
            "The next dry run then gives the expected cost, and those rows are not paid for again."
        )
        _show(advice, [])
    click.echo("Nothing was sent.")


def _show_expected(saved: SavedSpend, rest: Forecast) -> None:
    if cost := saved.cost(rest):
        digits = 2 if cost.value >= 1 else 4
        expected = f"${cost.value:,.{digits}f}"
        interval = f"${cost.low:,.{digits}f} to ${cost.high:,.{digits}f}"
    else:
        tokens = saved.tokens(rest)
        expected = f"{tokens.value:,.0f} tokens"
        interval = f"{tokens.low:,.0f} to {tokens.high:,.0f}"
    notes = [f"That goes by the {len(saved):,} saved rows, at the prices that they were run at."]
    if not saved.are_like(rest):
        notes.append("The other rows are of quite another length, so it may be well off.")
    _show(f"Expected: about {expected} (95% interval {interval}).", notes)


def _show(heading: str, notes: list[str]) -> None:
    click.echo(click.wrap_text(heading, width=88))
    for note in notes:
        click.echo(click.wrap_text(note, width=88, initial_indent="- ", subsequent_indent="  "))
    click.echo()
