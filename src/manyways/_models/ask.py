"""How a module puts a request to a model, ours or a user's."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from .._errors import ConfigurationError, LMError, Rehearsed
from .._protocols import Json, Model, Reply, Request, Tokens
from .._runtime.budget import within_deadline
from .._runtime.loops import now
from .._runtime.records import record, refuse_if_stopping, request_span, reserve, usage_of
from .._runtime.scope import current, enter
from .._runtime.tracing import emit
from .._text import one_line
from .._usage import Usage
from ..events import TextDelta
from .drafts import Drafted, Watcher
from .meter import FIRST_COMPLETION, FIRST_TOKENS_PER_CHARACTER
from .outage import through_outages
from .params import finish, merge, output_cap
from .wire.anthropic import refuses_reasoning

T = TypeVar("T")


class ReasoningRefused(LMError):
    """The model refused because it was asked to write its reasoning out."""


async def ask(
    model: Model, request: Request, parse: Callable[[Reply], T], drafted: Drafted | None = None
) -> T:
    """The model's reply as `parse` reads it. A reply that a cache has checked is not read again."""
    checked: tuple[Reply, T] | None = None

    def check(reply: Reply) -> bool:
        nonlocal checked
        try:
            checked = reply, parse(reply)
        except Exception:
            return False
        return True

    scope = current()
    request = replace(request, check=check, on_text=_emit_text if scope.listeners else None)
    if drafted and scope.steering.on_draft:
        watcher = Watcher(drafted, scope.steering.on_draft)
        request = replace(request, on_text=watcher.on_text, on_arguments=watcher.on_arguments)
    if scope.backlog is None or scope.has_standby or model.description.batched:
        reply = await complete(model, request)
    else:
        reply = await through_outages(model, request, scope.backlog, complete)
    if scope.steering.on_reply:
        scope.steering.on_reply(model, request, reply)
    if reply.refusal:
        message = f"{model.description} refused to answer: {one_line(reply.refusal, 300)}"
        raise (ReasoningRefused if refuses_reasoning(reply) else LMError)(message)
    return checked[1] if checked and checked[0] is reply else parse(reply)


async def complete(model: Model, request: Request) -> Reply:
    """Ask any model, so that the request counts in details and budgets.

    A wrapper should use this in place of `inner.complete` if the inner model may not be an `LM`.

    Args:
        model: The model to ask.
        request: What to ask it.
    """
    if model.description.metered:
        return _as_reply(model, await model.complete(request))
    return await _metered(model, request)


def _emit_text(text: str) -> None:
    emit(TextDelta, text=text)


def _as_reply(model: Model, reply: object) -> Reply:
    if not isinstance(reply, Reply):
        raise ConfigurationError(
            f"{type(model).__name__}.complete returned a {type(reply).__name__}. Return a "
            "lowlevel.Reply, such as Reply(text=...)."
        )
    return reply


async def _metered(model: Model, request: Request) -> Reply:
    """Ask a model that keeps no records of its own, and enter that as one request."""
    scope, about = current(), model.description
    messages = [{"role": message.role, "content": message.text} for message in request.messages]
    params = finish(merge(about.params, request.params), request.rollout)
    body: Json = {"model": about.name, "messages": messages, **params}
    if scope.rehearsal:
        raise Rehearsed(body, messages)
    refuse_if_stopping()
    estimate = Tokens(
        prompt=round(sum(len(m.text) for m in request.messages) * FIRST_TOKENS_PER_CHARACTER),
        completion=output_cap(params) or FIRST_COMPLETION,
    )
    with within_deadline(scope.accounts), request_span(about, request) as opened:
        charge = await reserve(about, estimate)
        if charge:
            await charge.commit_when_sure()
        call = record(about, body)

        def withdraw() -> None:
            # The model inside enters the real request, which must not be counted twice.
            if opened.subject is call:
                opened.kind, opened.subject = "model", None
                for ledger in scope.ledgers:
                    ledger[:] = [other for other in ledger if other is not call]
                if charge:
                    charge.settle(Usage())

        try:
            with enter(withdraw=withdraw):
                reply = opened.notes["reply"] = _as_reply(model, await model.complete(request))
            call.status, call.reply = "completed", reply.text
            if reply.tokens:
                call.usage = usage_of(about, reply.tokens)
            return reply
        except Exception as error:
            call.status, call.error = "failed", error
            raise
        finally:
            call.ended = now()
            if call.usage.unmetered:
                call.usage = replace(call.usage, estimated_cost=about.cost(estimate))
            if charge and opened.subject is call:
                charge.settle(call.usage)
