"""The model that sends each needed request as an entry of a job."""

import hashlib
import json
import os
from functools import partial
from typing import Any

import anyio
import anyio.to_thread
from anyio.lowlevel import RunVar

from ..._errors import BatchExpired, ConfigurationError
from ..._protocols import Reply, Request
from ..._runtime.loops import Signal
from ..._runtime.rank import parked
from ..._runtime.records import when_finished
from ..._runtime.scope import current
from ..exchange import Unsent, interpret
from ..faults import Fault
from ..meter import Room
from ..prompt_cache import Prompt
from ..sender import Sender
from ..wire import Wire, anthropic
from .files import JobFiles
from .jobs import Entry, Jobs
from .services import Anthropic, OpenAI


class Batched:
    def __init__(self, sender: Sender, folder: bool | str | os.PathLike[str]) -> None:
        lacking = sender.endpoint.provider.lacks_batches
        if sender.description.decides:
            lacking = "A decision model"
        if lacking:
            raise ConfigurationError(
                f"{lacking} has neither OpenAI's Batch API nor Anthropic's. Turn batch_api off."
            )
        self.description = sender.description
        self._sender = sender
        self._folder = folder
        self._files = JobFiles(folder, str(sender.endpoint))
        self._by_loop = RunVar[tuple[anyio.Lock, dict[str, Jobs]]]("manyways.batch_jobs")

    async def complete(self, request: Request) -> Reply:
        await _until_needed()
        reply = await self._sender.retrying(request, self._send_once)
        if request.on_text:
            request.on_text(reply.text)
        return reply

    async def _send_once(self, request: Request, room: Room) -> Reply:
        sender = self._sender
        scope = current()
        # Hours may pass between rounds, so only a prefix that a job's entries share is marked.
        size, prefixes = sender.measure(request)
        shared = [p for p in prefixes[:1] if p.message < len(request.messages) - 1]
        this = await sender.prepare(request, room, Prompt(size, shared), stream=None)
        wire = this.composed.wire
        secrets = await sender.secrets(wire)
        jobs = await self._jobs(wire)
        # A budget's limit differs from run to run, so the key is taken before that is added.
        key = hashlib.sha256(b"%s %r" % (this.content, request.rollout)).hexdigest()[:40]
        if this.charge:
            await this.charge.commit_when_sure()
        with sender.entered(this) as call:
            entry = Entry(key, this.content, this.limit, scope.backlog)
            kind, status, body = await jobs.run(entry)
            if entry.job:
                when_finished(partial(jobs.finished_with, entry.job, entry.id))
            try:
                if kind in ("expired", "cancelled"):
                    said = (
                        f"The batch job for {sender.endpoint} was {kind} before this request ran."
                    )
                    expired = kind == "expired"
                    raise Unsent(BatchExpired(said), retry=expired, stale=expired)
                text = json.dumps(body)
                response, reply = interpret(status, {}, text, sender.endpoint, wire, secrets)
            except Fault as fault:
                # The cause, such as an empty account, may have been put right since that job ran.
                fault.retry = fault.retry or (entry.picked_up and fault.error.permanent)
                raise
            await sender.answered(this, call, response, reply, entry.sent_limit)
            return reply

    async def _jobs(self, wire: Wire) -> Jobs:
        if self._by_loop.get(None) is None:
            self._by_loop.set((anyio.Lock(fast_acquire=True), {}))
        loading, by_path = self._by_loop.get()
        if wire.PATH not in by_path:
            async with loading:
                if wire.PATH not in by_path:
                    stored = await anyio.to_thread.run_sync(self._files.load)
                    kind = Anthropic if wire is anthropic else OpenAI
                    service = kind(self._sender, wire)
                    by_path[wire.PATH] = Jobs(service, self._files, wire.PATH, stored)
        return by_path[wire.PATH]

    def __reduce__(self) -> tuple[Any, ...]:
        return Batched, (self._sender, self._folder)


async def _until_needed() -> None:
    """An entry cannot be cancelled, so none is sent on speculation."""
    rank = current().rank
    if rank and not rank.needed:
        signal = Signal()
        rank.when_needed(signal.set)
        with parked(rank):
            await signal.wait()
