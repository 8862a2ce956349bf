"""What a test server is asked, and the script from which it answers."""

import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from .._checks import number, one_of
from .._errors import ConfigurationError
from .._openai_api import input_items
from .._protocols import Json


@dataclass(kw_only=True)
class Request:
    """A request as the server saw it.

    Attributes:
        body: Its JSON body.
        index: Its position among the server's requests, counting from 0.
        status: "open" until it is "answered" or "refused", or the client has "disconnected".
        arrived: When it arrived, in monotonic seconds.
        tokens: The tokens of its prompt and reply, once it is answered.
        api: The API that it used: "chat", "responses", "anthropic" or "decisions".
    """

    body: Json = field(repr=False)
    index: int
    status: Literal["open", "answered", "refused", "disconnected"] = "open"
    arrived: float = field(default_factory=time.monotonic, repr=False)
    tokens: int = 0
    api: str = "chat"

    @property
    def messages(self) -> list[Json]:
        """The conversation as it was sent, with any system prompt first."""
        if self.api in ("responses", "decisions"):
            return input_items(self.body)
        system = self.body.get("system")
        turns = self.body["messages"]
        return [{"role": "system", "content": system}, *turns] if system else list(turns)

    @property
    def prompt(self) -> str:
        """The text of the last user turn, which may be several messages in a row."""
        texts: list[str] = []
        for message in reversed(self.messages):
            parts = parts_of(message) if message.get("role") == "user" else []
            said = [part["text"] for part in parts if "text" in part]
            if said:
                texts.insert(0, "".join(said))
            elif texts:
                break
        return "\n\n".join(texts)

    @property
    def schema(self) -> Json:
        """The JSON schema that the reply should fit, or {}."""
        holder = self.body.get("output_config") or self.body.get("text") or {}
        form = holder.get("format") or self.body.get("response_format", {}).get("json_schema", {})
        return dict(form.get("schema", {}))

    @property
    def wants_confidence(self) -> bool:
        """Whether it asks for log-probabilities, or is put to a decision model."""
        included = "message.output_text.logprobs" in (self.body.get("include") or ())
        return included or bool(self.body.get("logprobs")) or self.api == "decisions"


def parts_of(message: Json) -> list[Json]:
    content = message.get("content")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


@dataclass(frozen=True)
class ToolCall:
    """A scripted reply that calls a tool.

    Attributes:
        name: The tool's name.
        arguments: Its arguments as a dict. A string is sent unchanged, even if it is not valid
            JSON.
        id: The call's id. By default one is made up.
    """

    name: str
    arguments: Mapping[str, Any] | str | None = None
    id: str | None = None


FAULTS: dict[str, tuple[int, str | None, str]] = {
    "rate_limit": (429, "rate_limit_exceeded", "Too many requests."),
    "no_credit": (429, "insufficient_quota", "The account has no credit left."),
    "bad_key": (401, "invalid_api_key", "The key is not valid."),
    "context_overflow": (400, "context_length_exceeded", "The prompt is too long."),
    "bad_request": (400, None, "The request is not valid."),
    "server_error": (500, None, "Something broke."),
    "overloaded": (529, "overloaded_error", "Overloaded."),
    "html_gateway": (502, None, "Bad gateway"),
    "error_in_200": (200, "502", "The upstream provider failed."),
    "disconnect": (0, None, ""),
}


@dataclass(frozen=True)
class Fault:
    """A scripted reply that fails as providers do.

    Attributes:
        kind: One of "rate_limit", "no_credit", "bad_key", "context_overflow", "bad_request",
            "server_error", "overloaded", "html_gateway", "error_in_200" and "disconnect".
        message: The error's text, in place of the usual one for its kind.
        retry_after: The seconds that its `retry-after` header asks the client to wait.
    """

    kind: str
    message: str | None = None
    retry_after: float | None = None

    def __post_init__(self) -> None:
        one_of("kind", self.kind, FAULTS)


@dataclass(frozen=True)
class Confident:
    """A scripted reply, with how sure the model is of it. Any other reply is given with certainty.

    It shows if the model has `logprobs=True` or `api="decisions"`.

    Attributes:
        reply: A dict of outputs, or raw text.
        confidence: The probability of each output, as one number or as a dict by name. A decision
            model that gives a `bool` less than 0.5 has decided for the opposite.
    """

    reply: Any
    confidence: float | Mapping[str, float] = 1.0

    def __post_init__(self) -> None:
        given = self.confidence
        for each in given.values() if isinstance(given, Mapping) else [given]:
            if number("confidence", each, least=0) > 1:
                raise ConfigurationError(f"confidence must lie between 0 and 1; got {each}.")

    def of(self, name: str) -> float:
        """The probability of one output.

        Args:
            name: The output's name.
        """
        if isinstance(self.confidence, Mapping):
            return self.confidence.get(name, 1.0)
        return self.confidence


Scripted: TypeAlias = (
    str | Mapping[str, Any] | Confident | ToolCall | Sequence[ToolCall] | Fault | Exception
)
Replies: TypeAlias = (
    Scripted | Sequence[Scripted] | Callable[[Request], Scripted | Awaitable[Scripted]]
)


class Script:
    """A list of replies in order, one reply for every request, or a function of the request."""

    def __init__(self, replies: Replies) -> None:
        self._replies: Any = list(replies) if isinstance(replies, list | tuple) else replies
        self._used = 0
        self._lock = threading.Lock()

    async def reply_to(self, request: Request) -> Any:
        if callable(self._replies):
            reply = self._replies(request)
            return await reply if inspect.isawaitable(reply) else reply
        if not isinstance(self._replies, list):
            return self._replies
        with self._lock:
            self._used += 1
            if self._used > len(self._replies):
                raise ConfigurationError(
                    f"The script has {len(self._replies)} replies; this is request {self._used}."
                )
            return self._replies[self._used - 1]
