"""Replies kept by request: the wrapper, its key and stored form, and the store in memory."""

import contextlib
import hashlib
import json
import os
import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

from .._checks import whole_number
from .._errors import ConfigurationError, LMError, NotSent
from .._protocols import Echo, Logprob, Model, ModelDescription, Reply, Request, ToolRequest
from .._runtime.scope import current, enter
from .._text import printable, shorten
from .params import finish, merge

MEMORY_BYTES = 128 * 2**20
DISK_BYTES = 2**30
_OPTIONAL = ("reasoning", "finish_reason", "enforced", "cut_off", "refusal", "confidence")


class ReplyStore(Protocol):
    async def get(self, key: str) -> bytes | None: ...

    async def put(self, key: str, value: bytes) -> None: ...


# These hear of each look-up in a cache on disk, with its key and whether it is a replay's.
on_lookup: ContextVar[tuple[Callable[[ReplyStore, str, bool], Awaitable[None]], ...]] = ContextVar(
    "manyways.on_lookup", default=()
)


def open_store(
    cache: bool | str | os.PathLike[str], max_bytes: int | None, replay: bool
) -> ReplyStore | None:
    if max_bytes is not None:
        max_bytes = whole_number("cache_bytes", max_bytes)
    if replay and not (isinstance(cache, str | os.PathLike) and Path(cache).expanduser().is_file()):
        raise ConfigurationError("replay=True needs cache= to name the file of an earlier run.")
    if cache is False:
        return None
    if cache is True:
        return MemoryStore(max_bytes or MEMORY_BYTES)
    if not isinstance(cache, str | os.PathLike) or not os.fspath(cache):
        raise ConfigurationError(f"cache must be True or the path of a file; got {cache!r}.")
    from .cache_sqlite import SQLiteStore

    return SQLiteStore(cache, max_bytes or DISK_BYTES)


class Cached:
    """A model that keeps the usable replies of another. `on_hit` enters a hit in the details.

    On disk it also keeps what came of the other requests, which only a replay reads.
    """

    def __init__(
        self,
        model: Model,
        store: ReplyStore,
        on_hit: Callable[[Request, Reply], object],
        replay: bool,
    ) -> None:
        self.description = model.description
        self._model = model
        self._store = store
        self._on_hit = on_hit
        self._replay = replay
        self._lasting = not isinstance(store, MemoryStore)

    async def complete(self, request: Request) -> Reply:
        if not (current().cache or self._replay):
            return await self._model.complete(request)
        # A reply that came only on asking again is kept as the answer to the first request.
        key = cache_key(self.description, request.second_try_of or request)
        if self._lasting:
            for listener in on_lookup.get():
                await listener(self._store, key, self._replay)
        reply = None if request.second_try_of else load_reply(await self._store.get(key))
        # A reply that no longer passes, as after a validator was tightened, is a miss.
        if reply and not request.check(reply):
            reply = None
        other_key = f"unusable:{bool(request.second_try_of)}:{key}"
        if not reply and self._replay:
            reply = self._recorded(request, await self._store.get(other_key))
        if reply:
            self._on_hit(request, reply)
            return reply
        try:
            reply = await self._model.complete(request)
        except LMError as error:
            if self._lasting:
                failure = [type(error).__name__, str(error), error.status, error.permanent]
                await self._store.put(other_key, json.dumps({"error": failure}).encode())
            raise
        if not (reply.cut_off or reply.refusal) and request.check(reply):
            await self._store.put(key, dump_reply(reply))
        elif self._lasting:
            await self._store.put(other_key, dump_reply(reply))
        return reply

    def _recorded(self, request: Request, stored: bytes | None) -> Reply:
        reply = load_reply(stored)
        if reply:
            return reply
        if stored and stored.startswith(b'{"error"'):
            kind, message, status, permanent = json.loads(stored)["error"]
            kinds = {each.__name__: each for each in LMError.__subclasses__()}
            raise kinds.get(kind, LMError)(message, status=status, permanent=permanent)
        prompt = "\n".join(f"{m.role}: {shorten(m.text, 2000)}" for m in request.messages)
        raise ConfigurationError(
            f"This request to {self.description} was never recorded. Run once without "
            f"replay=True. Its prompt is:\n{printable(prompt)}"
        )


async def if_cached(
    model: Model, request: Request, send: Callable[[Model, Request], Awaitable[Reply]]
) -> Reply | None:
    """The reply in the model's cache, if it has one. Nothing is sent."""
    if model.description.cached:
        with contextlib.suppress(NotSent), enter(offline=True):
            return await send(model, request)
    return None


def cache_key(model: ModelDescription, request: Request) -> str:
    """Part of the stored format: a change here loses every stored reply."""
    turns = [
        [
            m.role,
            m.text,
            m.images,
            [[c.id, c.name, c.arguments] for c in m.tool_calls],
            m.tool_call_id,
        ]
        for m in request.messages
    ]
    schema = request.schema and request.schema.key
    tools = [tool.as_json() for tool in request.tools]
    params = finish(merge(model.params, request.params), request.rollout)
    parts = [model.address, model.name, turns, schema, tools, params, request.rollout]
    raw = [m.raw for m in request.messages if m.raw] + [t.raw for t in request.tools if t.raw]
    if raw:
        parts.append(raw)
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def dump_reply(reply: Reply) -> bytes:
    calls = [asdict(call) for call in reply.tool_calls]
    echo = reply.echo and [reply.echo.origin, reply.echo.content]
    more = {name: getattr(reply, name) for name in _OPTIONAL if getattr(reply, name)}
    if reply.logprobs:
        more["logprobs"] = [_dump_logprob(each) for each in reply.logprobs]
    return json.dumps({"text": reply.text, "tool_calls": calls, "echo": echo, **more}).encode()


def load_reply(stored: bytes | None) -> Reply | None:
    """None for an entry that is missing or damaged."""
    try:
        data = json.loads(stored or b"")
        calls = [ToolRequest(**call) for call in data["tool_calls"]]
        echo = data["echo"] and Echo(*data["echo"])
        more = {name: data[name] for name in _OPTIONAL if name in data}
        if "logprobs" in data:
            more["logprobs"] = [_load_logprob(*each) for each in data["logprobs"]]
        return Reply(text=data["text"], tool_calls=calls, echo=echo, **more)
    except (ValueError, LookupError, TypeError):
        return None


def _dump_logprob(each: Logprob) -> list[Any]:
    # Latin-1 has a character for every byte, so half a character survives.
    pairs = [(each.token, each.logprob), *each.top]
    return [[token.decode("latin-1"), logprob] for token, logprob in pairs]


def _load_logprob(*stored: tuple[str, float]) -> Logprob:
    chosen, *top = [(token.encode("latin-1"), logprob) for token, logprob in stored]
    return Logprob(*chosen, top)


class MemoryStore:
    """Drops the least recently used replies past its size."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._bytes = 0
        self._entries: OrderedDict[str, bytes] = OrderedDict()
        self._lock = threading.Lock()

    async def get(self, key: str) -> bytes | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    async def put(self, key: str, value: bytes) -> None:
        with self._lock:
            if len(value) <= self._max_bytes:
                self._bytes += len(value) - len(self._entries.pop(key, b""))
                self._entries[key] = value
            while self._bytes > self._max_bytes:
                self._bytes -= len(self._entries.popitem(last=False)[1])

    def __reduce__(self) -> tuple[Any, ...]:
        return MemoryStore, (self._max_bytes,)
