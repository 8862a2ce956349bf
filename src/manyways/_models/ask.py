"""How a module puts a request to a model, ours or a user's, and watches its drafts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from .._details import Span
from .._errors import ConfigurationError, LMError, NotSent
from .._protocols import Json, Message, Model, Reply, Request, Tokens
from .._runtime.budget import open_request
from .._runtime.loops import now
from .._runtime.records import outer_entry, record, refuse_if_stopping, request_span, usage_of
from .._runtime.scope import current, using
from .._runtime.tracing import emit
from .._text import one_line, to_json_bytes
from .._usage import Usage
from ..events import TextDelta
from .meter import Meter, Room, tokens_in
from .params import BudgetLimit, finish, merge, output_cap
from .wire.anthropic import refuses_reasoning

T = TypeVar("T")


class Drafted(NamedTuple):
    """Where a module's outputs are in a reply."""

    fields: Sequence[str]
    # The field that takes the whole text, if the reply is not JSON.
    prose: str | None = None
    # The tool whose arguments they are, if any.
    tool: str | None = None


@dataclass(eq=False)
class Writing:
    """One try's text, or the arguments of its one call. `span` ends when the try does."""

    drafted: Drafted
    span: Span | None
    tool: str
    pieces: list[str] = field(default_factory=list)
    size: int = 0


class Watcher:
    def __init__(self, drafted: Drafted, on_draft: Callable[[Writing], None]) -> None:
        self._drafted = drafted
        self._on_draft = on_draft
        self._writing = Writing(drafted, None, "")

    def on_text(self, piece: str) -> None:
        emit(TextDelta, text=piece)
        self._add("", piece)

    def on_arguments(self, tool: str, piece: str) -> None:
        self._add(tool or self._writing.tool, piece)

    def _add(self, tool: str, piece: str) -> None:
        # Each try has a span of its own, so a retry starts afresh.
        if self._writing.span is not current().span or self._writing.tool != tool:
            self._writing = Writing(self._drafted, current().span, tool)
        self._writing.pieces.append(piece)
        self._writing.size += len(piece)
        if piece and tool in ("", self._drafted.tool):
            self._on_draft(self._writing)


class ReasoningRefused(LMError):
    """The model refused because it was asked to write its reasoning out."""


class ModelWrapper:
    """The base of a model that passes its requests on, with `complete(self.inner, request)`."""

    def __init__(self, inner: Model) -> None:
        self.inner = inner
        self.description = inner.description
        if not inner.description.metered:  # What is counted must be the request that goes on.
            self.description = replace(inner.description, metered=True)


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
    reply = await send(model, request)
    if reply.refusal:
        message = f"{model.description} refused to answer: {one_line(reply.refusal, 300)}"
        kind = ReasoningRefused if refuses_reasoning(reply) else LMError
        error = kind(message)
        error.refusal = reply.refusal
        raise error
    return checked[1] if checked and checked[0] is reply else parse(reply)


async def send(model: Model, request: Request) -> Reply:
    """Ask a model through the wrappers that the scope has."""
    scope = current()
    for wrap in (*scope.wrappers, *scope.steering.wrappers):
        model = wrap(model)
    return await complete(model, request)


def hinted(prompt: str, predictor: object = None) -> str:
    """The prompt, followed by the advice that the attempts around it have for this predictor."""
    hints = [hint_for(predictor) for hint_for in current().steering.hints]
    hint = "\n".join(filter(None, hints))
    if not hint:
        return prompt
    return f"{prompt}\n\nHint from an earlier attempt: {hint}"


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
    """Ask a model that keeps no records of its own, and enter each try as one request."""
    accounts = current().accounts
    room = Room()
    with open_request(accounts):
        while True:
            reply, limit = await _try_once(model, request, room)
            if not room.was_too_small(limit, reply):
                return reply


async def _try_once(model: Model, request: Request, room: Room) -> tuple[Reply, int | None]:
    """The reply, and the limit that a budget set on it."""
    scope = current()
    about = model.description
    messages = [{"role": message.role, "content": message.text} for message in request.messages]
    params = finish(merge(about.params, request.params), request.rollout)
    body: Json = {"model": about.name, "messages": messages, **params}
    if scope.offline:
        raise NotSent(body)
    refuse_if_stopping()
    # A description is frozen, but it is the one thing that lasts as long as such a model does.
    meter: Meter = vars(about).setdefault("_meter", Meter())
    sized = Request(messages=[Message(m.role, m.text) for m in request.messages], params=params)
    content = to_json_bytes(messages)

    def estimate() -> Tokens:
        usual = meter.completion(sized, longest=False)
        return Tokens(prompt=meter.prompt(sized, len(content)), completion=usual)

    with request_span(about, request) as opened:
        charge = await meter.reserve(about, sized, content, estimate, room, output_cap(params))
        if charge:
            await charge.commit_when_sure()
        if charge and charge.limit:
            limit = BudgetLimit(charge.limit)
            limit.own = output_cap(request.params)
            request = replace(request, params=merge(request.params, {"max_tokens": limit}))
            body = merge(body, {"max_tokens": charge.limit})
        call = record(about, body)
        written = math.inf

        def withdraw() -> None:
            # The model inside enters the real request, which must not be counted twice.
            if opened.subject is call:
                opened.kind = "model"
                opened.subject = None
                for ledger in scope.ledgers:
                    ledger[:] = [other for other in ledger if other is not call]
                if charge:
                    charge.settle(Usage())

        try:
            with using(outer_entry, withdraw):
                reply = _as_reply(model, await model.complete(request))
            opened.notes["reply"] = reply
            call.status = "completed"
            call.reply = reply.text
            written = tokens_in(reply)
            if reply.tokens:
                meter.learn(sized, len(content), reply.tokens)
                call.usage = usage_of(about, reply.tokens)
            if charge and opened.subject is call:
                return reply, charge.limit
            return reply, None
        except Exception as error:
            call.status = "failed"
            call.error = error
            raise
        finally:
            call.ended = now()
            if call.usage.unmetered:
                call.usage = replace(call.usage, estimated_cost=about.cost(estimate()))
            if charge and opened.subject is call:
                charge.settle(call.usage, written)
