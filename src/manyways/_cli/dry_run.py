"""What a job would send, and the most that it could cost, with nothing sent."""

from collections.abc import Iterable, Mapping
from typing import Any

import click

from .._datasets.forecast import (
    ASSUMED_CAP,
    first_request,
    from_cache,
    most_spent,
    size_of,
    uses_cache,
    wording,
)
from .._datasets.rows import inputs_from
from .._errors import InputError
from .._models.params import output_cap
from .._modules.description import describe
from .._modules.module import Module
from .._prompting.messages import show_sent
from .._runtime.budget import Budget
from .._runtime.records import messages_in
from .._runtime.row import Row
from .._text import printable


async def report(
    module: Module,
    rows: Iterable[Row],
    budget: Budget,
    judges: int,
    title: str = "Rows to run",
) -> None:
    count = size = cached = 0
    fields = describe(module).inputs
    has_cache = uses_cache(module)
    first: Mapping[str, Any] | None = None
    for row in rows:
        try:
            inputs = inputs_from(row, fields)
        except InputError:
            continue
        if has_cache and await from_cache(module, 0, row):
            cached += 1
            continue
        first = inputs if first is None else first
        count += 1
        size = size + size_of(inputs)
    if cached:
        click.echo(f"Rows that the cache answers: {cached:,}")
    click.echo(f"{title}: {count:,}")
    if first is None:
        return
    if (request := await first_request(module, first)) is None:
        click.echo("The first row makes no request.")
        return
    body = request.body
    click.echo(f"\nFirst prompt, for {body['model']}:")
    for message in messages_in(body):
        click.echo(f"--- {message['role']}\n{printable(show_sent(message))}")
    most = most_spent(module, body, first, count, size, judges)
    cost = "an unknown cost (give --price)" if most.cost is None else f"${most.cost:,.2f}"
    tokens = most.prompt_tokens + most.completion_tokens
    length = output_cap(body)
    caps = [f"--budget-{name} {cap:.12g}" for name, cap in vars(budget).items() if cap is not None]
    opening, left_out = wording(module)
    click.echo(f"---\n\n{opening} {most.requests:,} requests, {tokens:,} tokens and {cost}.")
    for note in (
        "That is if every attempt is made, every reply must be asked for twice, and each is "
        f"{length or ASSUMED_CAP:,} tokens long"
        + ("." if length else " (assumed; bound it with --param max_tokens=N)."),
        left_out,
        f"It stops at {' or '.join(caps)}." if caps else "For a hard cap, set --budget-cost.",
    ):
        click.echo(click.wrap_text(note, initial_indent="- ", subsequent_indent="  "))
    click.echo("\nNothing was sent.")
