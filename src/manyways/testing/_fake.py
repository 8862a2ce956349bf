"""A scripted model with no socket."""

import json
import threading
from typing import Any

import anyio.lowlevel
import httpx

from .._models.lm import LM
from ._formats import api_at
from ._render import render
from ._script import Replies, Request, Script


class FakeLM(LM):
    """An `LM` that answers from a script. Prompts, limits, retries and parsing are the real ones.

    Args:
        replies: A list of replies to give in order, one reply for every request, or a plain or
            async function from a `Request` to a reply. A reply is a dict of outputs, raw text,
            either of those in a `Confident`, a `ToolCall` or a list of them, a `Fault`, or an
            exception to raise.
        model: The name that it has in details and reports.
        **options: Any other arguments of `LM`.

    Attributes:
        requests: Every request that it has been sent, in order.
    """

    def __init__(self, replies: Replies, *, model: str = "fake", **options: Any) -> None:
        self.requests: list[Request] = []
        self._script = Script(replies)
        self._lock = threading.Lock()
        client = httpx.AsyncClient(transport=httpx.MockTransport(self._answer), trust_env=False)
        super().__init__(
            f"manyways.testing/{model}",
            base_url="http://fake.invalid/v1",
            http_client=client,
            **options,
        )

    async def _answer(self, sent: httpx.Request) -> httpx.Response:
        with self._lock:
            api = api_at(sent.url.path) or "chat"
            request = Request(body=json.loads(sent.content), index=len(self.requests), api=api)
            self.requests.append(request)
        try:
            await anyio.lowlevel.checkpoint()
            rendered = render(await self._script.reply_to(request), request)
        except BaseException as error:
            request.status = "refused" if isinstance(error, Exception) else "disconnected"
            raise
        request.status = "answered" if request.tokens else "refused"
        if not rendered.status:
            raise httpx.RemoteProtocolError("Server disconnected without sending a response.")
        content = b"".join(rendered.chunks)
        return httpx.Response(rendered.status, headers=rendered.headers, content=content)
