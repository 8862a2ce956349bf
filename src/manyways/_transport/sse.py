"""Server-sent events, read from bytes."""

import json

from .._protocols import Json


class EventReader:
    """Splits bytes, not text: str.splitlines() would also break at a U+2028 inside a reply."""

    def __init__(self) -> None:
        self._line: list[bytes] = []
        self._data: list[bytes] = []
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[Json]:
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        events = []
        for piece in chunk.splitlines(keepends=True):
            self._line.append(piece)
            if piece.endswith((b"\n", b"\r")):
                line = b"".join(self._line).rstrip(b"\r\n").removeprefix(b"\xef\xbb\xbf")
                self._line.clear()
                if line.startswith(b"data:"):
                    self._data.append(line[5:].removeprefix(b" "))
                elif line.startswith(b"error:"):  # llama.cpp
                    self._data.append(b'{"error":' + line[6:] + b"}")
                elif not line and self._data:
                    events += self._event()
        return events

    def end(self) -> list[Json]:
        """The last event of a server that leaves out the closing blank line."""
        return [event for event in self.feed(b"\n\n\n") if "unreadable" not in event]

    def _event(self) -> list[Json]:
        text = b"\n".join(self._data).decode("utf-8", "replace").strip()
        self._data.clear()
        if not text:
            return []
        if text == "[DONE]":
            return [{"done": True}]
        try:
            event = json.loads(text)
        except (ValueError, RecursionError):
            event = None
        # Skipping it would silently drop part of the reply.
        return [event if isinstance(event, dict) else {"unreadable": text}]
