"""A request's way out: retries, above the prompt cache and the limiter, above one exchange."""

import contextlib
import math
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from .._details import Call
from .._errors import ContextWindowError, NotSent
from .._limits.limiter import Permit
from .._limits.limits import Limits, limiter_of
from .._limits.quota import NOTHING, Load
from .._protocols import Json, ModelDescription, Reply, Request, Tokens
from .._runtime.budget import Charge, open_request
from .._runtime.loops import now
from .._runtime.records import (
    is_stopping,
    record,
    refuse_if_stopping,
    request_span,
    usage_of,
)
from .._runtime.scope import current, is_racing
from .._text import to_json_bytes
from .._transport.connection import route_to
from .._transport.http_clients import client_for, close_route
from .._usage import Usage
from . import prices
from .composer import Composed, Composer
from .credentials import Credentials, Secrets
from .exchange import Listeners, Unsent, exchange
from .faults import Fault, may_refuse_length, stated_length, with_retries
from .meter import Meter, Room, caps_cost, tokens_in
from .params import output_cap
from .prompt_cache import LONGEST_HOLD, Prompt, PromptCache, measure
from .providers import Endpoint
from .wire import Wire, anthropic

if TYPE_CHECKING:
    import httpx

DEFAULT_PAUSE = 1.0
# After this long in the queue, a short-lived token is fetched anew.
_TOKEN_SECONDS = 30
_REFUSALS = (400, 403, 406, 415, 422, 501)
_UNMEASURED = Prompt(0, ())


class _Repaired(Exception):
    def __init__(self, request: Request) -> None:
        self.request = request


class _StreamRefused(Exception):
    pass


class _CutShort(Exception):
    """A budget's limit, and nothing else, cut the reply short."""


@dataclass(slots=True)
class Try:
    """One try of a request. `held` is the bytes of its prompt that the provider has cached."""

    request: Request
    prompt: Prompt
    held: int
    composed: Composed
    room: Room
    # What is sent: the composed body, with a budget's limit on the reply once that is known.
    body: Json
    content: bytes
    charge: Charge | None = None
    # An estimate of the reply's tokens, once it has come.
    written: float = math.inf
    # False while it is known that the provider has seen nothing of it.
    on_the_wire: bool = True
    begun: bool = False

    @property
    def limit(self) -> int | None:
        return self.charge.limit if self.charge else None


@dataclass(kw_only=True)
class Sender:
    endpoint: Endpoint
    description: ModelDescription
    credentials: Credentials
    composer: Composer
    limits: Limits
    max_retries: int
    timeout: float
    http_client: "httpx.AsyncClient | None"

    def __post_init__(self) -> None:
        self.meter = Meter()
        self._route = route_to(self.endpoint.base_url)
        self._cache = PromptCache(self.endpoint.provider.shortest_cached)
        self._list_priced = isinstance(self.description.price, prices.ListPrice)

    async def complete(self, request: Request) -> Reply:
        try:
            return await self.retrying(request, self._send_once)
        except _StreamRefused:
            # Servers word this in many ways, so the test is whether it works with no stream.
            reply = await self.retrying(request, partial(self._send_once, may_stream=False))
        self.composer.quirks.give_up("streaming")
        return reply

    async def retrying(
        self, request: Request, send_once: Callable[[Request, Room], Awaitable[Reply]]
    ) -> Reply:
        """Make tries, each in a span of its own, until one succeeds or nothing would help."""
        scope = current()
        if scope.offline:
            raise NotSent(self.composer.compose(request, self.measure(request), None).body)
        room = Room()

        async def traced() -> Reply | None:
            self.composer.quirks.check_tools(request)  # refused tools make no request, so no span
            with request_span(self.description, request) as opened:
                opened.notes["endpoint"] = self.endpoint
                try:
                    reply = await send_once(request, room)
                except _CutShort:
                    return None
                except Fault as fault:
                    wrote = (fault.detail or {}).get("failed_generation")
                    if not isinstance(wrote, str):
                        raise
                    reply = Reply(text=wrote)  # Groq checks the reply itself; let our parser judge
                opened.notes["reply"] = reply
                return reply

        while True:
            try:
                with open_request(scope.accounts):
                    reply = await with_retries(traced, self.max_retries, request.patient)
            except _Repaired as repaired:
                # This does not count as a retry. Each repair leaves out something new, so the
                # loop ends.
                request = repaired.request
                continue
            except Fault as fault:
                error = fault.error
            else:
                if reply:
                    return reply
                continue  # It was cut short, and is asked for again with more room.
            raise error

    def record_cached(self, request: Request, reply: Reply) -> None:
        """Enter a request that the cache has answered."""
        body = self.composer.compose(request, self.measure(request), None).body
        with request_span(self.description, request) as opened:
            opened.notes.update(endpoint=self.endpoint, reply=reply)
            call = record(self.description, body)
            call.status = "completed"
            call.reply = reply.text
            call.ended = call.started
            call.cached = True
            call.usage = Usage(cost=0.0)
            if request.on_text:
                request.on_text(reply.text)

    def measure(self, request: Request) -> Prompt:
        return measure(request) if self.composer.prompt_cache else _UNMEASURED

    async def prepare(
        self, request: Request, room: Room, prompt: Prompt, stream: bool | None
    ) -> Try:
        """Compose a try, and wait until the budgets have room for it."""
        composed = self.composer.compose(request, prompt, stream)
        content = to_json_bytes(composed.body)
        held = self._cache.held(prompt)
        this = Try(request, prompt, held, composed, room, composed.body, content)
        if self._list_priced and not prices.is_loaded():
            prices.start_loading()  # it is slow, so it loads while the first request is out
            if caps_cost():
                await prices.loaded()
        if current().accounts:
            expected = partial(self._estimate, this)
            this.charge = await self.meter.reserve(
                self.description, composed.sent, content, expected, room, output_cap(this.body)
            )
        return this

    @contextlib.contextmanager
    def entered(self, this: Try) -> Iterator[Call]:
        """Record a try that is leaving, settle its cost, and learn from it if it is refused."""
        if this.limit:
            this.body = self.composer.with_limit(this.composed, this.limit)
            this.content = to_json_bytes(this.body)
        call = record(self.description, this.body)
        try:
            yield call
        except Fault as fault:
            call.status = "failed"
            call.error = fault.error
            if isinstance(fault, Unsent) or fault.unbilled:
                call.usage = Usage(requests=1)
            self._raise_if_repairable(this, fault)
            raise
        except _CutShort:
            raise
        except Exception as error:  # from a user's own transport
            call.status = "failed"
            call.error = error
            raise
        finally:
            call.ended = now()
            if call.status == "cancelled" and not this.on_the_wire:
                call.usage = Usage(requests=1)
            # It may be cancelled, so it cannot wait for the price list.
            if call.usage.unmetered and (not self._list_priced or prices.is_loaded()):
                cost = self.description.cost(self._estimate(this))
                call.usage = replace(call.usage, estimated_cost=cost)
            if this.charge:
                this.charge.settle(call.usage, this.written)

    def _raise_if_repairable(self, this: Try, fault: Fault) -> None:
        """Learn from a refusal, and start again if a changed request may work."""
        if self._learned_from_limit(this, fault):
            raise _Repaired(this.request) from None
        if "failed_generation" in (fault.detail or {}):
            return
        _, sent, body, ours = this.composed
        we_streamed = "streaming" in ours
        repaired = self.composer.quirks.repair(this.request, sent, body, ours, fault)
        # It is composed with the same choice of a stream, so that only a repair can change it.
        stream = we_streamed if we_streamed or body.get("stream") else None
        if repaired and self.composer.compose(repaired, this.prompt, stream).body != body:
            raise _Repaired(repaired) from None
        too_long = isinstance(fault.error, ContextWindowError)
        if we_streamed and fault.error.status in _REFUSALS and not too_long:
            raise _StreamRefused from None

    def _learned_from_limit(self, this: Try, fault: Fault) -> bool:
        """Whether the model refused a budget's limit on the reply, and another try may work."""
        if not this.limit:
            return False
        if self.composer.quirks.rename_limit(this.body.keys() - this.composed.body.keys(), fault):
            return True
        if not may_refuse_length(fault):
            return False
        this.room.too_high = this.limit
        stated = stated_length(fault)
        if stated and stated <= this.limit:
            self.meter.most = min(self.meter.most, stated)
        return True

    async def answered(
        self, this: Try, call: Call, response: Json, reply: Reply, limit: int | None
    ) -> None:
        """Enter the reply. `limit` is the one that a budget set on it, if any."""
        packed: Any = to_json_bytes(response)
        call.status = "completed"
        call.response = packed
        call.reply = reply.text
        if self._list_priced and not prices.is_loaded():
            with anyio.CancelScope(shield=True):  # The reply is paid for, and must be counted.
                await prices.loaded()
        if reply.tokens:
            self.meter.learn(this.composed.sent, len(this.content), reply.tokens)
            tokens = self.composer.priced(reply.tokens, this.composed.body, response)
            call.usage = usage_of(self.description, tokens)
        else:
            this.written = tokens_in(reply)
        if this.room.was_too_small(limit, reply):
            raise _CutShort

    async def exchange(
        self, this: Try, secrets: Secrets, listeners: Listeners
    ) -> tuple[Json, Reply]:
        client = await self.client()
        wire = this.composed.wire
        return await exchange(
            client, self.endpoint, wire, secrets, this.content, self.timeout, listeners
        )

    async def secrets(self, wire: Wire) -> Secrets:
        return await self.credentials.secrets(wire.KEY_HEADER or self.endpoint.provider.key_header)

    async def client(self) -> "httpx.AsyncClient":
        return self.http_client or await client_for(self._route)

    async def aclose(self) -> None:
        await close_route(self._route)

    async def _send_once(self, request: Request, room: Room, may_stream: bool = True) -> Reply:
        """One try. It passes the prompt cache's gate, the budgets and the limiter, in that order.

        It reserves nothing at the first two, so what it saw there may be out of date when the
        limiter lets it through. It then gives its permit back and starts again.
        """
        prompt = self.measure(request)
        cache = self._cache
        patience = math.inf
        may_stream = may_stream and self.composer.may_stream
        to_cancel = self.endpoint.provider.stream_to_cancel and is_racing()
        while True:
            refuse_if_stopping()
            # Without a stream, nothing would show when the first request has been read.
            cold = cache.cold(prompt) if prompt.prefixes and may_stream else []
            leader = cache.leader(cold) if cold and now() < patience else None
            if leader:
                patience = min(patience, now() + LONGEST_HOLD)
                await leader.wait(until=patience)
                continue
            # A request that may go first is streamed, to show when its prompt has been read.
            stream = may_stream and (to_cancel or bool(cold) or request.on_text is not None)
            lessons = self.composer.quirks.lessons
            this = await self.prepare(request, room, prompt, stream)
            wire = this.composed.wire
            secrets = await self.secrets(wire)
            queued = now()
            permit = await limiter_of(self.limits).acquire(self._load(this), current().rank)
            # While it was queued, another request may have gone first, filled the cache, or taught
            # us what the model refuses.
            overtaken = cold and now() < patience and cache.leader(cold)
            cheaper = wire is anthropic and cache.held(prompt) > this.held
            outdated = overtaken or cheaper or lessons != self.composer.quirks.lessons
            # The commit comes last, because a charge that is committed must also be settled.
            if not outdated and not is_stopping() and (this.charge is None or this.charge.commit()):
                break
            permit.used = NOTHING
            permit.release()
        # Nothing has been awaited since `acquire` returned, so no cancellation can leak it,
        # and no other task on this loop can have become the leader.
        with self._leaving(this, permit, cold) as listeners, self.entered(this) as call:
            if call.started - queued > _TOKEN_SECONDS:
                secrets = await self.secrets(wire)
            response, reply = await self.exchange(this, secrets, listeners)
            schema = this.composed.sent.schema
            if schema and schema.strict and self.endpoint.provider.hosts:
                reply = replace(reply, enforced=True)
            streamed = this.begun
            listeners.on_begun()
            tokens = reply.tokens
            if tokens:
                exempt = self.endpoint.provider.exempts_cache_reads or wire is anthropic
                counted = tokens.prompt - tokens.cached if exempt else tokens.prompt
                permit.used = Load(1, counted, tokens.completion)
            elif "streaming" in this.composed.ours and this.request.on_text is None and streamed:
                self.composer.quirks.give_up("streaming")  # its streams report no usage
            if permit.tokens_per_minute and wire is not anthropic:
                self.meter.tokens_per_minute = permit.tokens_per_minute
            permit.release(answered=True)
            await self.answered(this, call, response, reply, this.limit)
            return reply

    @contextlib.contextmanager
    def _leaving(self, this: Try, permit: Permit, cold: list[int]) -> Iterator[Listeners]:
        """Hold the limiter's permit, and the place of the request that goes first."""
        this.held = self._cache.held(this.prompt)
        leader = self._cache.go_first(cold) if cold else None
        this.on_the_wire = False

        def on_sent() -> None:
            this.on_the_wire = True
            permit.sent()

        def on_begun() -> None:
            this.begun = True
            if this.prompt.prefixes:
                self._cache.was_read(this.prompt)
            if leader:
                self._cache.release(leader)

        try:
            yield Listeners(
                on_sent, permit.saw, on_begun, this.request.on_text, this.request.on_arguments
            )
        except (_Repaired, _StreamRefused):
            permit.used = Load()
            raise
        except Fault as fault:
            if isinstance(fault, Unsent):
                permit.used = NOTHING
            elif fault.unbilled:
                permit.used = Load()
            if fault.error.status == 429 and fault.retry:
                asked = fault.error.retry_after
                permit.refused(DEFAULT_PAUSE if asked is None else asked)
            raise
        finally:
            permit.release()
            if leader:
                self._cache.release(leader)

    def _load(self, this: Try) -> Load:
        """Anthropic counts neither cache reads nor the output cap when a request arrives."""
        sent = this.composed.sent
        lenient = this.composed.wire is anthropic
        prompt: float = self.meter.prompt(sent, len(this.content))
        if lenient and this.held and "marks" in this.composed.ours:
            prompt *= 1 - this.held / this.prompt.size
        return Load(1, prompt, self.meter.completion(sent, longest=not lenient))

    def _estimate(self, this: Try) -> Tokens:
        sent = this.composed.sent
        size, prefixes = this.prompt
        prompt = self.meter.prompt(sent, len(this.content))
        marked = prefixes[-1].size if prefixes and "marks" in this.composed.ours else this.held
        usual = self.meter.completion(sent, longest=False)
        tokens = Tokens(
            prompt=prompt,
            completion=min(usual, output_cap(this.body) or usual),
            cached=size and prompt * this.held // size,
            cache_writes=size and prompt * (marked - this.held) // size,
        )
        return self.composer.priced(tokens, this.composed.body)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_route": None, "http_client": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()
