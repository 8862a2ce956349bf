"""A request's way out: retries, above the limiter, above one exchange."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from .._details import Call
from .._limits.limiter import Permit
from .._limits.limits import Limits, limiter_of
from .._limits.quota import NOTHING, Load
from .._protocols import Json, ModelDescription, Reply, Request, Tokens
from .._runtime.budget import Charge, within_deadline
from .._runtime.loops import now
from .._runtime.records import caps_cost, record, request_span, reserve, usage_of
from .._runtime.scope import current
from .._text import to_json_bytes
from .._transport.http_clients import client_for, close_route
from .._transport.route import route_to
from .._usage import Usage
from . import prices
from .credentials import Credentials
from .endpoint import Endpoint
from .exchange import Unsent, exchange
from .faults import Fault
from .meter import Meter
from .params import finish, merge
from .quirks import Quirks
from .retry import with_retries
from .wire import WIRES, Wire, responses

if TYPE_CHECKING:
    import httpx

DEFAULT_PAUSE = 1.0
# After this long in the queue, a short-lived token is fetched anew.
_TOKEN_SECONDS = 30


class _Mended(Exception):
    def __init__(self, request: Request) -> None:
        self.request = request


@dataclass(kw_only=True)
class Sender:
    endpoint: Endpoint
    credentials: Credentials
    api: str | None
    description: ModelDescription
    limits: Limits
    max_retries: int
    timeout: float
    stream: bool | None
    quirks: Quirks
    meter: Meter
    http_client: "httpx.AsyncClient | None"

    def __post_init__(self) -> None:
        self._route = route_to(self.endpoint.base_url)
        self._list_priced = isinstance(self.description.price, prices.ListPrice)

    async def complete(self, request: Request) -> Reply:
        while True:
            try:
                with within_deadline(current().accounts):
                    return await with_retries(partial(self._try, request), self.max_retries)
            except _Mended as mended:  # not a retry: each mends something else, so this ends
                request = mended.request
                continue
            except Fault as fault:
                error = fault.error
            raise error

    def record_unsent(self, request: Request, cached: Reply | None = None) -> Call:
        """Enter a request that the cache has answered, or that a dry run stops at."""
        body = self._prepare(request)[2]
        with request_span(self.description, request) as opened:
            opened.notes["endpoint"] = self.endpoint
            call = record(self.description, body)
            if cached:
                opened.notes["reply"] = cached
                call.status, call.reply, call.ended = "completed", cached.text, call.started
                call.cached, call.usage = True, Usage(cost=0.0)
                if request.on_text:
                    request.on_text(cached.text)
        return call

    async def client(self) -> "httpx.AsyncClient":
        return self.http_client or await client_for(self._route)

    async def aclose(self) -> None:
        await close_route(self._route)

    def _prepare(self, request: Request) -> tuple[Wire, Request, Json]:
        """The wire format, the request as this model will take it, and its body."""
        sent = self.quirks.adapt(request)
        params = finish(merge(self.description.params, sent.params), sent.rollout)
        extra = params.pop("extra_body", {})
        if params != sent.params:
            sent = replace(sent, params=params)
        api = self.api or self.endpoint.provider.api
        if (
            not self.api
            and api == "responses"
            and not params.keys().isdisjoint(responses.CHAT_ONLY)
        ):
            api = "chat"
        stream = self.stream
        if stream is None:
            to_cancel = self.endpoint.provider.stream_to_cancel and current().racing
            stream = to_cancel or request.on_text is not None
        body = WIRES[api].body(sent, self.endpoint, stream)
        return WIRES[api], sent, self.quirks.trim(body, params) | extra

    async def _try(self, request: Request) -> Reply:
        self.quirks.check_tools(request)  # refused tools make no request, and so no span
        with request_span(self.description, request) as opened:
            opened.notes["endpoint"] = self.endpoint
            reply = opened.notes["reply"] = await self._send_once(request)
            return reply

    async def _send_once(self, request: Request) -> Reply:
        admitted = None
        while not admitted:
            wire, sent, body = self._prepare(request)
            content = to_json_bytes(body)
            key_header = wire.KEY_HEADER or self.endpoint.provider.key_header
            secrets, queued = await self.credentials.secrets(key_header), now()
            admitted = await self._admit(self.meter.estimate(sent, len(content)))
        (permit, charge), call = admitted, record(self.description, body)
        try:
            if call.started - queued > _TOKEN_SECONDS:
                secrets = await self.credentials.secrets(key_header)
            call.response, reply = await exchange(
                await self.client(),
                self.endpoint,
                wire,
                secrets,
                content,
                self.timeout,
                permit.saw,
                request.on_text,
            )
            call.status, call.reply = "completed", reply.text
            if tokens := reply.tokens:
                permit.used = Load(1, tokens.prompt, tokens.completion)
                self.meter.learn(sent, len(content), tokens)
                if self._list_priced:
                    await prices.loaded()
                call.usage = usage_of(self.description, tokens)
            return reply
        except Fault as fault:
            _settle_failure(call, permit, fault)
            if isinstance(wrote := (fault.detail or {}).get("failed_generation"), str):
                return Reply(text=wrote)  # Groq checks the reply itself; let our parser judge
            mended = self.quirks.mend(request, sent, body, fault)
            if mended and self._prepare(mended)[2] != body:
                raise _Mended(mended) from None
            raise
        except Exception as error:  # from a user's own transport
            call.status, call.error = "failed", error
            raise
        finally:
            call.ended = now()
            permit.release(answered=call.status == "completed")
            if charge:
                charge.settle(call.usage)

    async def _admit(self, load: Load) -> tuple[Permit, Charge | None] | None:
        """None if the budget, or what the model takes, changed while the request was queued."""
        lessons = self.quirks.lessons
        if self._list_priced:
            prices.start_loading()  # it is slow, so it loads while the first request is out
            if caps_cost():
                await prices.loaded()
        estimate = Tokens(prompt=math.ceil(load.input), completion=math.ceil(load.output))
        charge = await reserve(self.description, estimate)
        permit = await limiter_of(self.limits).acquire(load, current().rank)
        # Charged only as it leaves, so that a request in the queue holds none of the budget.
        if lessons == self.quirks.lessons and (charge is None or charge.commit()):
            return permit, charge
        permit.used = NOTHING
        permit.release()
        return None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_route": None, "http_client": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()


def _settle_failure(call: Call, permit: Permit, fault: Fault) -> None:
    error = fault.error
    call.status, call.error = "failed", error
    if isinstance(fault, Unsent):
        call.usage, permit.used = Usage(requests=1), NOTHING
    elif fault.at_the_door:
        call.usage, permit.used = Usage(requests=1), Load()
    if error.status == 429 and fault.retry:
        permit.refused(DEFAULT_PAUSE if error.retry_after is None else error.retry_after)
