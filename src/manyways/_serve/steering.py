"""How a client's request reaches the model, as wrappers that judges and critics never get."""

import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from .._errors import ContextWindowError, InputError, LMError
from .._history import History
from .._models.ask import ModelWrapper, complete
from .._models.params import CAPS, merge, output_cap
from .._modules.chat import read_tool
from .._modules.description import with_inner
from .._openai_api import InvalidParameter
from .._prompting.conversation import Past
from .._protocols import Default, Json, Message, Model, Reply, Request, ToolsRefused

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_EFFORTS = typing.get_args(Effort)
# Where the owner has set none, the model uses its own, which is seldom more than this.
_USUAL_EFFORT = "medium"


class WithOptions(ModelWrapper):
    """Adds a client's tools and parameters. It may lower the owner's numbers, and no more."""

    def __init__(self, model: Model, last_message: Json, options: Mapping[str, Any]) -> None:
        super().__init__(model)
        self._last_message = last_message
        self._options = options

    async def complete(self, request: Request) -> Reply:
        # A request without the client's message is a step of the program's own.
        if self._last_message not in request.conversation:
            return await complete(self.inner, request)
        owners = _owners_params(request, self.inner)
        less_effort = _lower_effort(self._options.get("reasoning_effort"), owners)
        tools = [read_tool(each) for each in self._options.get("tools", ())]
        params = merge(request.params, self._params(request, owners))
        request = replace(request, params=params, tools=tools or request.tools)
        try:
            return await self._complete(request, less_effort)
        except ToolsRefused:
            if tools:
                raise InputError("The model does not accept these tools.", permanent=True) from None
            raise

    async def _complete(self, request: Request, less_effort: Json) -> Reply:
        if less_effort:
            try:
                lowered = replace(request, params={**request.params, **less_effort})
                return await complete(self.inner, lowered)
            except LMError as error:
                # Each model has only some of the levels, and the owner's is known to work.
                if error.status != 400 or not re.search("effort|reasoning", str(error), re.I):
                    raise
        return await complete(self.inner, request)

    def _params(self, request: Request, owners: Json) -> Json:
        options = self._options
        apart = (*owners, *CAPS, "tools", "reasoning_effort")
        params = {name: value for name, value in options.items() if name not in apart}
        for name in options.keys() & {"temperature", "top_p"}:
            if owners.get(name) is not None:
                params[name] = min(options[name], owners[name])
        asked = output_cap(options)
        if asked:
            # A request's cap replaces that of every model that may answer it, a fallback's too.
            models = with_inner([self.inner])
            caps = [output_cap(_owners_params(request, model)) for model in models]
            spelling = next(name for name in (*owners, *options) if name in CAPS)
            params[spelling] = min(cap for cap in (asked, *caps) if cap)
        return params


def _owners_params(request: Request, model: Model) -> Json:
    chosen = {k: v for k, v in request.params.items() if not isinstance(v, Default)}
    return merge(model.description.params, chosen)


def _lower_effort(asked: str | None, owners: Json) -> Json:
    """The parameters that give a client less reasoning than the owner set. More is refused."""
    if asked is None:
        return {}
    reasoning = owners.get("reasoning") or {}
    own = owners.get("reasoning_effort") or reasoning.get("effort")
    most = own if own in _EFFORTS else _USUAL_EFFORT
    if _EFFORTS.index(asked) > _EFFORTS.index(most):
        raise InvalidParameter(
            f"The server's owner allows a reasoning effort of at most {most!r}.", "reasoning_effort"
        )
    if own not in _EFFORTS or asked == own:  # With none set, the model may not take one at all.
        return {}
    if owners.get("reasoning_effort"):
        return {"reasoning_effort": asked}
    return {"reasoning": {**reasoning, "effort": asked}}


@dataclass(kw_only=True)
class Conversation:
    """What a client sent to a module that takes only its question."""

    question: str
    past: History
    instructions: str
    effort: str | None
    reached_a_model: bool = False

    def position_in(self, request: Request) -> int | None:
        """Which message shows the question: alone, as a field of a signature, or amid text."""
        for form in f"\n{self.question}\n", f": {self.question}\n", self.question:
            for index, turn in enumerate(request.messages):
                if turn.role == "user" and form in f"\n{turn.text}\n":
                    return index
        return None


class WithConversation(ModelWrapper):
    """Puts the client's instructions in each request, and its earlier turns before its question."""

    def __init__(self, model: Model, conversation: Conversation) -> None:
        super().__init__(model)
        self._conversation = conversation

    async def complete(self, request: Request) -> Reply:
        conversation = self._conversation
        conversation.reached_a_model = True
        position = conversation.position_in(request.second_try_of or request)
        if position is None:
            return await complete(self.inner, self._changed(request, None, []))
        # This only refuses too much. Such a module's parameters are all the owner's.
        _lower_effort(conversation.effort, _owners_params(request, self.inner))
        past = Past(conversation.past)
        while True:
            try:
                return await complete(self.inner, self._changed(request, position, past.as_text()))
            except ContextWindowError:
                if not past.shrink():
                    raise

    def _changed(self, request: Request, position: int | None, past: list[Message]) -> Request:
        instructions = self._conversation.instructions
        if not (instructions or past):
            return request
        # A cache keeps a second try's reply under the first request, so that must change too.
        first = request.second_try_of and self._changed(request.second_try_of, position, past)
        messages = list(request.messages)
        if position is None:
            position = len((request.second_try_of or request).messages) - 1
        if instructions:
            messages[position : position + 1] = _instructed(messages[position], instructions)
        messages[position:position] = past
        return replace(request, messages=messages, second_try_of=first)


def _instructed(turn: Message, instructions: str) -> list[Message]:
    """They go in as a user's words, so that a client does not get to rewrite the signature."""
    text = f"<instructions>\n{instructions}\n</instructions>"
    if turn.role != "user" or turn.raw:
        return [turn, Message("user", text)]
    text += "\n\n"
    if turn.cache_at is not None:
        turn = replace(turn, cache_at=len(text) + turn.cache_at)
    return [replace(turn, text=text + turn.text)]
