"""One ReAct run so far, as messages for the model and as a trajectory for the user."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import takewhile

from .._details import Step
from .._prompting.conversation import Past
from .._prompting.messages import reused, show
from .._protocols import Message, ToolRequest
from .._text import shorten, to_json, trim
from .agent_run import Action, Turn
from .toolbox import FINISH, FINISHED

# The limit for all observations together. Some servers cut a long prompt without reporting it.
TRAJECTORY_CHARACTERS = 200_000
_LEAST = 200
# Every step pays again for each image that it is shown, so only the newest are.
_MOST_IMAGES = 8

_GUIDE = f"Work in steps. Call a tool when you need it, and call {FINISH} when you have the answer."
_LAST_REQUEST = "No steps are left. Give your best answer now."


class Transcript:
    def __init__(self, task: str, past: Past, question: Message, turns: list[Turn]) -> None:
        self.turns = turns
        self._task = task
        self._past = past
        self._question = question
        self._allowance = TRAJECTORY_CHARACTERS
        self._most_images = _MOST_IMAGES

    def provider_ids(self) -> set[str]:
        earlier = {message.tool_call_id for message in self._past.with_tools()} - {""}
        return earlier | {action.provider_id for action in self._actions()}

    def with_native_tools(self) -> list[Message]:
        system = reused(Message("system", f"{self._task}\n\n{_GUIDE}"))
        messages = [system, *self._past.with_tools(), reused(self._question)]
        for turn, observations in self._observed():
            messages += _native(turn, list(zip(turn.actions, observations, strict=True)))
            # Most servers take only text in a tool's message.
            for action in turn.actions:
                images = self._images_of(action)
                if images:
                    about = f"What {action.name} returned in call {action.provider_id}:"
                    messages.append(Message("user", about, images=images))
            if turn.reminder:
                messages.append(Message("user", turn.reminder))
            messages[-1] = reused(messages[-1])  # the next step starts with all of this
        return messages

    def for_history(self) -> list[Message]:
        """The tool calls, each with its result."""
        messages = []
        for turn in self.turns:
            calls = [(a, _observation(a)) for a in turn.actions if a.name != FINISH]
            if calls:
                messages += _native(turn, calls)
        return messages

    def as_text(self, tools_and_form: str) -> list[Message]:
        system = f"{self._task}\n\n{_GUIDE}\n\n{tools_and_form}"
        messages = [
            reused(Message("system", system)),
            *self._past.as_text(),
            reused(self._question),
        ]
        for turn, observations in self._observed():
            for action, observation in zip(turn.actions, observations, strict=True):
                step = {"thought": turn.thought, "tool": action.name, "args": _safe_args(action)}
                messages.append(Message("assistant", to_json(step)))
                images = self._images_of(action)
                messages.append(Message("user", f"Observation: {observation}", images=images))
            if turn.reminder:
                messages.append(Message("assistant", shorten(turn.thought, 2000) or "(no reply)"))
                messages.append(Message("user", turn.reminder))
            messages[-1] = reused(messages[-1])  # the next step starts with all of this
        return messages

    def for_the_answer(self, form: str) -> list[Message]:
        """A fresh conversation with no tools in it, so that the model can only answer."""
        lines = []
        for turn, observations in self._observed():
            if turn.thought:
                lines.append(f"Thought: {shorten(turn.thought, 2000)}")
            for action, observation in zip(turn.actions, observations, strict=True):
                lines.append(f"Action: {action.name} {to_json(_safe_args(action))}")
                lines.append(f"Observation: {observation}")
        text = self._question.text
        if lines:
            text = "\n".join([text, "", *lines, "", _LAST_REQUEST])
        returned = [url for action in self._actions() for url in self._images_of(action)]
        images = [*self._question.images, *returned]
        return [
            Message("system", f"{self._task}\n\n{form}"),
            *self._past.as_text(),
            replace(self._question, text=text, images=images, cache_at=None),
        ]

    def shrink(self) -> bool:
        """Halve the history, or else the images, or the observations. False if none is left."""
        if self._past.shrink():
            return True
        images = self._images_shown()
        if images:
            self._most_images = images // 2
            return True
        shown = sum(len(_observation(action)) for action in self._actions())
        self._allowance = min(self._allowance, shown) // 2
        return self._allowance >= _LEAST // 2

    def drop_images(self) -> bool:
        """Show no more of the images that tools return. False if none was being shown."""
        if not self._images_shown():
            return False
        self._most_images = 0
        return True

    def trajectory(self) -> list[Step]:
        return [step for hop, turn in enumerate(self.turns) for step in _steps(hop, turn)]

    def _actions(self) -> list[Action]:
        return [action for turn in self.turns for action in turn.actions]

    def _images_shown(self) -> int:
        return min(self._most_images, sum(len(action.images) for action in self._actions()))

    def _images_of(self, action: Action) -> list[str]:
        """Those of its images for which later calls have left room."""
        if not action.images:
            return []
        later = takewhile(lambda other: other is not action, reversed(self._actions()))
        room = self._most_images - sum(len(other.images) for other in later)
        return action.images[: max(0, room)]

    def _observed(self) -> Iterator[tuple[Turn, list[str]]]:
        """Each turn with its observations, of which the newest are kept whole."""
        room = self._allowance
        kept = []
        for action in reversed(self._actions()):
            text = _observation(action)
            hidden = len(action.images) - len(self._images_of(action))
            if hidden:
                text += f"\n[{hidden} of its images or files cannot be shown]"
            if len(text) <= _LEAST // 2:
                kept.append(text)
            elif room < _LEAST // 2:  # So short a beginning would only mislead.
                kept.append(trim(text, 0))
            else:
                kept.append(trim(text, room))
            room = max(0, room - len(text))
        for turn in self.turns:
            yield turn, [kept.pop() for _ in turn.actions]


def _steps(hop: int, turn: Turn) -> list[Step]:
    step = partial(Step, hop=hop, thought=turn.thought)
    if turn.answer is not None:
        return [step(tool=FINISH, args=turn.answer, observation=FINISHED, failed=False)]
    if not turn.actions:
        return [step(tool=None, args=None, observation=turn.reminder, failed=True)]
    return [
        step(
            tool=action.output.get("tool"),
            args=action.output.get("args"),
            observation=_observation(action),
            failed=bool(action.output.get("failed")),
        )
        for action in turn.actions
    ]


def _native(turn: Turn, observed: list[tuple[Action, str]]) -> list[Message]:
    calls = [ToolRequest(a.provider_id, _safe_name(a), to_json(_safe_args(a))) for a, _ in observed]
    text = turn.thought
    if not (text or calls):
        text = "(no reply)"
    results = [
        Message("tool", observation, tool_call_id=a.provider_id) for a, observation in observed
    ]
    return [Message("assistant", text, tool_calls=calls, echo=turn.echo), *results]


def _observation(action: Action) -> str:
    return show(action.output.get("observation", "(not run)"))


def _safe_args(action: Action) -> object:
    # Some servers refuse every later request once a history holds broken arguments.
    return action.args if isinstance(action.args, dict) else {}


def _safe_name(action: Action) -> str:
    name = re.sub(r"[^A-Za-z0-9-]", "_", action.name)
    return name[:64] or "unnamed"
