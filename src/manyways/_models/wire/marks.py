"""The marks that tell a provider's prompt cache what to keep."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..._protocols import Json, Message
from ..._text import to_json

_FORMS: dict[str, Json] = {
    "cache_control": {"cache_control": {"type": "ephemeral"}},
    "breakpoint": {"prompt_cache_breakpoint": {"mode": "explicit"}},
}
# Anthropic takes four and finds earlier entries by itself. OpenAI reads only where it sees a mark.
_MOST = {"cache_control": 4, "breakpoint": 80}


class Marks(NamedTuple):
    """A provider's style of mark, and the messages whose `cache_at` ends a long enough prefix."""

    style: str = ""
    indexes: Sequence[int] = ()

    def place(self, messages: Sequence[Message]) -> Iterator[tuple[Message, Json]]:
        """Each message, with the keys to add to its last block."""
        kept = [*self.indexes[:1], *self.indexes[1:][1 - _MOST[self.style] :]] if self.style else []
        for index, message in enumerate(messages):
            mark = _FORMS[self.style] if index in kept else {}
            rest = message.text[message.cache_at :].strip() if index in self.indexes else ""
            if rest:  # text added inside a marked message would lose the hit
                yield replace(message, text=message.text[: message.cache_at]), mark
                yield Message(message.role, rest), {}
            else:
                yield message, mark

    def options(self) -> Json:
        """OpenAI would otherwise write every whole prompt to its cache, at a surcharge."""
        return {"prompt_cache_options": {"mode": "explicit"}} if self.style == "breakpoint" else {}


NO_MARKS = Marks()


def has_marks(body: Json) -> bool:
    text = to_json(body)
    return any(f'"{key}": ' in text for form in _FORMS.values() for key in form)
