"""A provider on a real socket, with seeded latency, pass rate, quotas and faults."""

import asyncio
import json
import random
import ssl
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Self

from .._checks import number, positive
from .._errors import ConfigurationError
from .._models.lm import LM
from .._runtime.loops import Signal
from ._formats import api_at
from ._made_up import made_up
from ._quota import ServerQuota
from ._render import Rendered, count_tokens, render
from ._script import Fault, Replies, Request, Script
from ._server import Received, Send, Server

_PASSING_FAULTS = ("server_error", "overloaded", "html_gateway", "error_in_200", "disconnect")


class Draw(NamedTuple):
    latency: float
    passes: bool


class Simulator:
    """A provider on loopback, for the length of a `with` block. It speaks all three wire formats.

    Latency is lognormal around the median `latency`; a share `slow_rate` is ten times slower. A
    reply fits the request's schema, with "pass" or "fail" in every string, true or false in every
    bool and 1 or 0 in every number. `replies`, as for FakeLM, replaces that.

    A quota holds `burst` seconds of its rate, and is announced unless `headers` is false. A share
    `fault_rate` of requests fails in a way that a retry mends. A request with any body key in
    `refuses`, such as "temperature" or "tools", gets a 400.
    """

    def __init__(
        self,
        *,
        latency: float = 0.0,
        sigma: float = 0.5,
        slow_rate: float = 0.0,
        pass_rate: float = 1.0,
        seed: int = 0,
        replies: Replies | None = None,
        requests_per_minute: float | None = None,
        tokens_per_minute: float | None = None,
        burst: float = 1.0,
        headers: bool = True,
        fault_rate: float = 0.0,
        refuses: Collection[str] = (),
        tls: ssl.SSLContext | None = None,
    ) -> None:
        for name, share in ("pass", pass_rate), ("slow", slow_rate), ("fault", fault_rate):
            if number(f"{name}_rate", share, least=0) > 1:
                raise ConfigurationError(f"{name}_rate must lie between 0 and 1; got {share}.")
        self.requests: list[Request] = []
        self._latency, self._sigma = number("latency", latency, least=0), number("sigma", sigma)
        self._slow_rate, self._pass_rate, self._fault_rate = slow_rate, pass_rate, fault_rate
        self._seed, self._faults = seed, random.Random(seed)
        self._script = None if replies is None else Script(replies)
        given = {"requests": requests_per_minute, "tokens": tokens_per_minute}
        limits = {m: positive(f"{m}_per_minute", v) for m, v in given.items() if v is not None}
        self._quota = ServerQuota(limits, positive("burst", burst))
        self._headers, self._refuses, self._tls = headers, refuses, tls
        self._asked: Counter[str] = Counter()
        self._watchers: set[Signal] = set()
        self._server: Server | None = None

    def __enter__(self) -> Self:
        self._server = Server(self._handle, self._changed, self._tls)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._running().close()

    @property
    def url(self) -> str:
        """The `base_url` for any client."""
        return f"{'https' if self._tls else 'http'}://127.0.0.1:{self._running().port}/v1"

    @property
    def connections(self) -> int:
        """How many connections are open."""
        return len(self._running().connections)

    def lm(self, **options: Any) -> LM:
        """A model that talks to this server."""
        return LM("vllm/simulated", base_url=self.url, **options)

    def draw(self, prompt: str, index: int) -> Draw:
        """What a prompt gets the index-th time that it is asked, or when sent with that `seed`."""
        chance = random.Random(f"{self._seed} {index} {prompt}")
        latency = self._latency * chance.lognormvariate(0, self._sigma)
        passes = chance.random() < self._pass_rate
        return Draw(latency * (10 if chance.random() < self._slow_rate else 1), passes)

    async def wait_for(self, condition: Callable[[], object]) -> None:
        """Wait until a condition on `requests` or `connections` holds, without polling."""
        self._watchers.add(signal := Signal())
        try:
            while not condition():
                await signal.wait()
                signal.clear()
        finally:
            self._watchers.discard(signal)

    def _running(self) -> Server:
        if self._server is None:
            raise ConfigurationError("Start the simulator first: `with Simulator() as sim:`.")
        return self._server

    def _changed(self) -> None:
        for signal in self._watchers.copy():
            signal.set()

    async def _handle(self, received: Received, send: Send) -> None:
        try:
            api = api_at(received.path)
            body = json.loads(received.body) if api else {}
            request = Request(body=body, index=len(self.requests), api=api or "chat")
            reserved = count_tokens(request.messages)
        except (ValueError, KeyError, TypeError, AttributeError):
            routes = b"The simulator serves /v1/chat/completions, /v1/responses and /v1/messages."
            return await send(Rendered(404, {}, [routes]), 0)
        self.requests.append(request)
        self._changed()
        try:
            fault = self._refusal(request, reserved)
            headers = self._quota.headers() if self._headers else {}
            rendered = render(fault, request) if fault else await self._answer(request)
            if request.tokens:
                self._quota.charge(request.tokens - reserved)
            request.status = "answered" if request.tokens else "refused"
            rendered.headers.update(headers)
            await send(rendered, 0)
        except asyncio.CancelledError:
            request.status = "disconnected"
            raise
        finally:
            self._changed()

    def _refusal(self, request: Request, tokens: int) -> Fault | None:
        for name in request.body.keys() & set(self._refuses):
            return Fault("bad_request", f"Unsupported parameter: {name!r}.")
        if wait := self._quota.admit(tokens):
            return Fault("rate_limit", retry_after=wait)
        if self._faults.random() < self._fault_rate:
            return Fault(self._faults.choice(_PASSING_FAULTS))
        return None

    async def _answer(self, request: Request) -> Rendered:
        prompt = request.prompt
        draw = self.draw(prompt, request.body.get("seed", self._asked[prompt]))
        self._asked[prompt] += 1
        await asyncio.sleep(draw.latency)
        try:
            if self._script is None:
                return render(made_up(request, draw.passes), request)
            return render(await self._script.reply_to(request), request)
        except Exception as error:
            return render(Fault("bad_request", f"The script raised {error!r}"), request)
