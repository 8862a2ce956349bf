"""One module for each wire format, all with this interface."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from ..._protocols import Json, Reply, Request
from ..providers import Endpoint
from . import anthropic, chat, decisions, responses
from .common import Marks


class Wire(Protocol):
    PATH: str
    HEADERS: Mapping[str, str]
    # None uses the provider's.
    KEY_HEADER: str | None

    def unsupported(self, params: Json, endpoint: Endpoint) -> Collection[str]:
        """The names of parameters that this model would refuse, and that are left out."""

    def body(self, request: Request, endpoint: Endpoint, stream: bool, marks: Marks) -> Json: ...

    def new_text(self, event: Json) -> str: ...

    def new_arguments(self, event: Json) -> list[tuple[str, str]]:
        """Pieces of tool calls: the tool's name, where the event gives it, and its arguments."""

    def has_begun(self, event: Json) -> bool:
        """Whether this event shows that the provider has read the prompt."""

    def is_last(self, event: Json) -> bool: ...

    def assemble(self, events: Sequence[Json]) -> Json | None:
        """A stream's events as the body of a plain reply, or None if the stream broke off."""

    def reply(self, data: Json, endpoint: Endpoint) -> Reply: ...


WIRES: Mapping[str, Wire] = {
    "chat": chat,
    "responses": responses,
    "anthropic": anthropic,
    "decisions": decisions,
}
