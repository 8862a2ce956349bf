"""A provider on a real socket, with seeded latency, pass rate, quotas and faults."""

import asyncio
import json
import math
import random
import ssl
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, NamedTuple, Self

from .._checks import number, one_of, positive
from .._errors import ConfigurationError
from .._models.lm import LM
from .._protocols import Json
from .._runtime.loops import Signal
from ._batches import Batches, BatchJob
from ._bill import Bill
from ._formats import api_at
from ._render import Rendered, count_tokens, render
from ._script import Confident, Fault, Replies, Request, Script, ToolCall
from ._server import Received, Send, Server

_PASSING_FAULTS = ("server_error", "overloaded", "html_gateway", "error_in_200", "disconnect")
# Below this depth, a made-up value stops growing, or a recursive schema would never end.
_DEEPEST = 4


class Draw(NamedTuple):
    latency: float
    passes: bool


class Simulator:
    """A provider on loopback, for the length of a `with` block.

    It serves Chat Completions, Responses, Decisions, Anthropic's Messages and both Batch APIs. By
    default a reply fits the request's schema, with "pass" or "fail" in every string, true or false
    in every bool, and 1 or 0 in every number. Its confidence tends to be higher if it passes.

    Args:
        latency: The median seconds that a reply takes.
        sigma: The spread of the latency, which is lognormal. With 0, every reply takes `latency`.
        slow_rate: The share of replies that take ten times as long.
        pass_rate: The share of replies that say "pass".
        seed: The seed for latencies, passes and faults.
        replies: A script, as for `FakeLM`, in place of the default replies.
        requests_per_minute: The rate of requests above which it answers 429.
        tokens_per_minute: The rate of tokens above which it answers 429.
        burst: How many seconds' worth of each rate may be used in one burst.
        headers: Whether it announces those limits in its headers.
        fault_rate: The share of requests that fail in a way that a retry fixes.
        refuses: Keys of the request's body that get a 400, such as "temperature" or "tools".
        tls: A server's SSL context, to serve HTTPS.
        first_token: The seconds until a streamed reply begins. The rest of it is spread over the
            latency. By default the whole reply comes at the end.
        prompt_cache: "marked" caches the prefixes that a request marks, and "automatic" caches
            every prefix. An entry can be read once its request has had its first token.
        batch_seconds: How long a batch job takes.

    Attributes:
        requests: Every request that it has been sent, in order.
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
        first_token: float | None = None,
        prompt_cache: Literal["marked", "automatic"] | None = None,
        batch_seconds: float = 0.0,
    ) -> None:
        for name, share in ("pass", pass_rate), ("slow", slow_rate), ("fault", fault_rate):
            if number(f"{name}_rate", share, least=0) > 1:
                raise ConfigurationError(f"{name}_rate must lie between 0 and 1; got {share}.")
        self.requests: list[Request] = []
        self._latency = number("latency", latency, least=0)
        self._sigma = number("sigma", sigma)
        self._slow_rate = slow_rate
        self._pass_rate = pass_rate
        self._fault_rate = fault_rate
        self._seed = seed
        self._faults = random.Random(seed)
        self._script = None if replies is None else Script(replies)
        given = {"requests": requests_per_minute, "tokens": tokens_per_minute}
        limits = {m: positive(f"{m}_per_minute", v) for m, v in given.items() if v is not None}
        self._quota = _Quota(limits, positive("burst", burst))
        self._headers = headers
        self._refuses = refuses
        self._tls = tls
        one_of("prompt_cache", prompt_cache, (None, "marked", "automatic"))
        self._first_token = math.inf
        if first_token is not None:
            self._first_token = number("first_token", first_token, least=0)
        self._bill = Bill(prompt_cache)
        self._marked = prompt_cache == "marked"
        self._batches = Batches(self._answer_entry, number("batch_seconds", batch_seconds, least=0))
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

    @property
    def bill(self) -> float:
        """The dollars spent so far, with cancelled requests billed in full.

        A million tokens cost $1 in and $5 out. A cache read costs 0.1 of the input price, a write
        to a marked cache 1.25, and an entry of a batch job half of all that.
        """
        return self._bill.total()

    @property
    def jobs(self) -> list[BatchJob]:
        """The batch jobs that it has been sent."""
        return self._batches.jobs

    def lm(self, **options: Any) -> LM:
        """A model that talks to this server.

        Args:
            **options: Any other arguments of `LM`.
        """
        if self._marked:
            options.setdefault("prompt_cache", True)
        return LM("manyways.testing/simulated", base_url=self.url, **options)

    def draw(self, prompt: str, index: int) -> Draw:
        """The `latency` that a prompt gets, and whether its reply `passes`.

        Args:
            prompt: The text of the request's last user turn.
            index: The request's `seed`, or if it has none, how often the prompt was asked before.
        """
        chance = random.Random(f"{self._seed} {index} {prompt}")
        latency = self._latency * chance.lognormvariate(0, self._sigma)
        passes = chance.random() < self._pass_rate
        return Draw(latency * (10 if chance.random() < self._slow_rate else 1), passes)

    async def wait_for(self, condition: Callable[[], object]) -> None:
        """Wait until a condition holds, without polling.

        Args:
            condition: A function with no arguments. It is checked whenever `requests` or
                `connections` changes.
        """
        signal = Signal()
        self._watchers.add(signal)
        try:
            while not condition():
                await signal.wait()
                signal.clear()
        finally:
            self._watchers.discard(signal)

    def _confidence(self, prompt: str, index: int, passes: bool) -> float:
        chance = random.Random(f"confidence {self._seed} {index} {prompt}")
        shape = (6, 1) if passes else (1.5, 2)
        return (1 + chance.betavariate(*shape)) / 2

    def _running(self) -> Server:
        if self._server is None:
            raise ConfigurationError("Start the simulator first: `with Simulator() as sim:`.")
        return self._server

    def _changed(self) -> None:
        for signal in self._watchers.copy():
            signal.set()

    async def _handle(self, received: Received, send: Send) -> None:
        rendered = self._batches.serve(received)
        if rendered:
            self._changed()
            return await send(rendered, 0, None)
        try:
            api = api_at(received.path)
            body = json.loads(received.body) if api else {}
            request = Request(body=body, index=len(self.requests), api=api or "chat")
            reserved = count_tokens(request.messages)
        except (ValueError, KeyError, TypeError, AttributeError):
            routes = b"It serves /chat/completions, /responses, /decisions and /messages."
            return await send(Rendered(404, {}, [routes]), 0, None)
        self.requests.append(request)
        self._changed()
        try:
            fault = self._refusal(request, reserved)
            headers = self._quota.headers() if self._headers else {}
            if fault:
                rendered = render(fault, request)
                rest = 0.0
            else:
                rendered, rest = await self._answer(request)
            if request.tokens:
                self._quota.charge(request.tokens - reserved)
            rendered.headers.update(headers)
            if rest and len(rendered.chunks) == 1:
                await asyncio.sleep(rest)
                rest = 0
            # The client may read the last byte before this thread runs again.
            status: Any = "answered" if request.tokens else "refused"
            await send(rendered, rest, lambda: setattr(request, "status", status))
        except asyncio.CancelledError:
            request.status = "disconnected"
            raise
        finally:
            self._changed()

    def _refused_key(self, request: Request) -> Fault | None:
        for name in request.body.keys() & set(self._refuses):
            return Fault("bad_request", f"Unsupported parameter: {name!r}.")
        return None

    def _refusal(self, request: Request, tokens: int) -> Fault | None:
        fault = self._refused_key(request)
        if fault:
            return fault
        wait = self._quota.admit(tokens)
        if wait:
            return Fault("rate_limit", retry_after=wait)
        if self._faults.random() < self._fault_rate:
            return Fault(self._faults.choice(_PASSING_FAULTS))
        return None

    async def _answer_entry(self, api: str, body: Json) -> Rendered:
        request = Request(body=body, index=len(self.requests), api=api)
        self.requests.append(request)
        refused = self._refused_key(request)
        if refused:
            rendered = render(refused, request)
        else:
            rendered, _ = await self._answer(request, share=0.5)
        request.status = "answered" if request.tokens else "refused"
        return rendered

    async def _answer(self, request: Request, share: float = 1.0) -> tuple[Rendered, float]:
        """The reply as it is at its first token, and the seconds that the rest of it takes."""
        prompt = request.prompt
        line = self._bill.open(request)
        line.share = share
        index = request.body.get("seed", self._asked[prompt])
        draw = self.draw(prompt, index)
        self._asked[prompt] += 1
        await asyncio.sleep(min(draw.latency, self._first_token))
        try:
            if self._script:
                reply = await self._script.reply_to(request)
            else:
                reply = _made_up(request, draw.passes)
                if request.wants_confidence:
                    reply = Confident(reply, self._confidence(prompt, index, draw.passes))
            rendered = render(reply, request, line.tokens)
        except Exception as error:
            rendered = render(Fault("bad_request", f"The script raised {error!r}"), request)
        if request.tokens:
            self._bill.first_token(line)
        else:
            line.share = 0
        return rendered, max(0, draw.latency - self._first_token)


class _Quota:
    """Token buckets that refill evenly and hold `burst` seconds of their rate.

    It shares no code with the limiter that it tests.
    """

    def __init__(self, per_minute: Mapping[str, float], burst: float) -> None:
        self._limits = per_minute
        self._sizes = {meter: max(1, limit / 60 * burst) for meter, limit in per_minute.items()}
        self._levels = dict(self._sizes)
        self._time = time.monotonic()

    def admit(self, tokens: float) -> float:
        """Charge a request and return 0, or return the seconds until it would fit."""
        self.charge(0)
        amounts = {"requests": 1, "tokens": tokens}
        wait = max(
            (
                (min(amounts[meter], self._sizes[meter]) - self._levels[meter]) * 60 / limit
                for meter, limit in self._limits.items()
            ),
            default=0,
        )
        if wait <= 0:
            self.charge(tokens, requests=1)
        return max(0, wait)

    def charge(self, tokens: float, requests: int = 0) -> None:
        now = time.monotonic()
        for meter, limit in self._limits.items():
            level = min(self._sizes[meter], self._levels[meter] + (now - self._time) * limit / 60)
            self._levels[meter] = level - (tokens if meter == "tokens" else requests)
        self._time = now

    def headers(self) -> dict[str, str]:
        headers = {}
        for meter, limit in self._limits.items():
            refill = max(0, self._sizes[meter] - self._levels[meter]) * 60 / limit
            headers[f"x-ratelimit-limit-{meter}"] = str(int(limit))
            headers[f"x-ratelimit-remaining-{meter}"] = str(max(0, int(self._levels[meter])))
            headers[f"x-ratelimit-reset-{meter}"] = f"{refill * 1000:.0f}ms"
        return headers


def _made_up(request: Request, passes: bool) -> Any:
    """A reply that fits the request's schema, for a simulator with no script."""
    if request.api == "decisions":
        return {each["name"]: _decided(each, passes) for each in request.body["questions"]}
    tools = request.body.get("tools")
    if tools:
        last = tools[-1].get("function", tools[-1])  # ReAct's `finish`
        schema = last.get("parameters") or last.get("input_schema") or {}
        return ToolCall(last["name"], _example(schema, schema, passes))
    return _example(request.schema or {"type": "string"}, request.schema, passes)


def _decided(question: Json, passes: bool) -> Any:
    if question["type"] == "predicate":
        return passes
    return question["choices"][0 if passes else -1]["value"]


def _example(schema: Json, root: Json, passes: bool, depth: int = 0) -> Any:
    if "$ref" in schema:
        schema = root["$defs"][schema["$ref"].rpartition("/")[2]]
    branches = schema.get("anyOf") or schema.get("oneOf")
    if branches:
        return _example(branches[0 if depth < _DEEPEST else -1], root, passes, depth + 1)
    members = [schema["const"]] if "const" in schema else schema.get("enum")
    if members:
        return members[0 if passes else -1]
    match schema.get("type"):
        case "object":
            properties = schema.get("properties", {}).items()
            return {name: _example(item, root, passes, depth + 1) for name, item in properties}
        case "array":
            length = schema.get("minItems", 1 if depth < _DEEPEST else 0)
            items = [schema.get("items", {})] * length
            return [_example(i, root, passes, depth + 1) for i in schema.get("prefixItems", items)]
        case "integer" | "number":
            return min(max(int(passes), schema.get("minimum", 0)), schema.get("maximum", 2**53))
        case "boolean":
            return passes
        case "null":
            return None
    return "pass" if passes else "fail"
