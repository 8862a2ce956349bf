"""A script for the simulator that gives every client the same latencies and the same answers.

Clients word their prompts differently, so draws go by the question's number and by how often it
has been asked. Each client gets the reply in the format that it asks for.
"""

import asyncio
import json
import re
from collections import Counter
from typing import Any

from manyways.testing import Request, Simulator, ToolCall

SEARCHES = 3
REASONING = "The notes point one way, and a second look agrees."
ADVICE = "Check the second note again."


def question(number: int) -> str:
    return f"What do the notes say about case #{number}#?"


class Provider:
    def __init__(self, **options: Any) -> None:
        self._options = options
        self._asked: Counter[tuple[str, bool]] = Counter()

    def attempt(self, number: int | str, index: int) -> Any:
        return Simulator(**self._options).draw(f"attempt {number}", index)

    def review(self, number: int | str, index: int = 0) -> Any:
        """The draw for a comparison or for feedback."""
        return Simulator(**self._options).draw(f"review {number}", index)

    async def __call__(self, request: Request) -> Any:
        number = re.findall(r"#(\d+)#", json.dumps(request.messages))[0]
        fields = list(request.schema.get("properties", ())) or tags_in(request)
        is_review = REASONING in request.prompt
        index = self._asked[number, is_review]
        self._asked[number, is_review] += 1
        draw = (self.review if is_review else self.attempt)(number, index)
        await asyncio.sleep(draw.latency)
        if tools := request.body.get("tools"):
            if index < SEARCHES:
                return ToolCall("search", {"query": f"case {number}, note {index}"})
            return ToolCall(tools[-1]["function"]["name"], {"answer": "pass"})
        values = dict.fromkeys(fields, ADVICE if is_review else REASONING)
        if "answer" in values:
            values["answer"] = "pass" if draw.passes else "fail"
        if request.schema:
            return values
        if "advice" in values:
            values["advice"] = f'<entry key="predict">\n{ADVICE}\n</entry>'
        return in_tags(values)


def in_tags(values: dict[str, Any]) -> str:
    """A reply as DSPy's default adapter asks for it."""
    return "\n".join(f"<{name}>\n{value}\n</{name}>" for name, value in values.items())


def tags_in(request: Request) -> list[str]:
    """The outputs that a DSPy prompt ends by asking for."""
    return re.findall(r"^<(\w+)>$", request.prompt.partition("Output format")[2], re.MULTILINE)
