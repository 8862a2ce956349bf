"""What an agent has done so far: all that it needs to carry on after a pause or an error."""

import os
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from .._details import StopReason
from .._errors import InputError
from .._protocols import Echo
from .._signature.inputs import Inputs

# A "waiting" call needs approval. A "begun" one has side effects, which may or may not have
# happened. Any other call stays "new" until it is "done", since it is safe to make again.
Status: TypeAlias = Literal["new", "waiting", "begun", "done"]


def new_id() -> str:
    return os.urandom(16).hex()


@dataclass
class Action:
    """One call. `output` is the dict that `act` gets; `name` and `args` stay as they were sent."""

    # The id in the model's messages. Providers and caches repeat these from one run to the next.
    provider_id: str
    name: str
    args: Any
    output: dict[str, Any]
    # Our id, for decisions and idempotency. It is random, so it must stay out of every request.
    id: str = field(default_factory=new_id)
    status: Status = "new"
    approved: bool = False
    # How often it has been approved. A decision counts only from someone who knew this number.
    approvals: int = 0
    # Whether it, or an agent inside it, has begun a side effect.
    acted: bool = False
    # While it is true, the approval has been used, and a saved copy must not have it.
    running: bool = False
    # The URLs of the images and PDFs in its result.
    images: list[str] = field(default_factory=list)
    # The runs of the agents that the tool has itself called, kept until the tool is done.
    inner: list["AgentRun"] = field(default_factory=list)

    @property
    def needs_decision(self) -> bool:
        return self.status in ("waiting", "begun") and not self.approved

    @property
    def has_acted(self) -> bool:
        return self.acted or any(run.has_acted for run in self.inner)

    def decide(self, decision: bool | str) -> None:
        if decision is True:
            self.approved = True
            self.approvals += 1
            return
        said = "This call was declined, and was not run."
        if self.status == "begun":
            said = "This call was interrupted, may have taken effect, and was not run again."
        reason = f" Reason: {decision}" if decision else ""
        self.output.update(observation=said + reason, failed=True)
        self.status = "done"


@dataclass
class Turn:
    """One reply of the model, with the calls that it made."""

    thought: str
    actions: list[Action] = field(default_factory=list)
    # Set where the model answered without calling `finish`.
    answer: dict[str, Any] | None = None
    # Set where it did neither.
    reminder: str = ""
    echo: Echo | None = None


@dataclass(eq=False)
class AgentRun:
    """One call of an agent. `signature` and `tools` say which agents can carry it on."""

    signature: str
    tools: list[str]
    inputs: Inputs
    turns: list[Turn] = field(default_factory=list)
    # False for a run that was read from a state, until an agent takes it up.
    taken: bool = True
    restored: bool = False
    id: str = field(default_factory=new_id)
    # Once it has finished: its outputs, and why it stopped.
    result: tuple[dict[str, Any], StopReason] | None = None

    @property
    def has_acted(self) -> bool:
        return any(action.has_acted for turn in self.turns for action in turn.actions)

    @property
    def is_paused(self) -> bool:
        return any(action.status in ("waiting", "begun") for action in self.every_action())

    def every_action(self) -> Iterator[Action]:
        for turn in self.turns:
            for action in turn.actions:
                yield action
                for run in action.inner:
                    yield from run.every_action()

    def decide(
        self, decisions: Mapping[str, bool | str | None], known: Mapping[str, int] | None
    ) -> bool:
        """Apply the decisions that are still open, and say whether there were any.

        `known` has each call's approvals as the caller saw them. Without that check, a second click
        on one approval would run an interrupted call again.
        """
        decided = False
        for action in self.every_action():
            decision = decisions.get(action.id)
            is_current = known is None or known.get(action.id, 0) == action.approvals
            if decision is not None and action.needs_decision and is_current:
                action.decide(decision)
                decided = True
        return decided

    def matches(self, other: "AgentRun") -> bool:
        same_agent = self.signature == other.signature and self.tools == other.tools
        return same_agent and self.inputs == other.inputs


current_action: ContextVar[Action | None] = ContextVar("manyways.action", default=None)
# True where tools work on a private copy, which is thrown away with whatever they did to it.
is_isolated: ContextVar[bool] = ContextVar("manyways.isolated", default=False)


def saved_or(fresh: AgentRun) -> AgentRun:
    """The run that an agent should carry on, where it is called by another agent's tool.

    Resuming the outer agent calls its unfinished tool again. Each agent in that tool then finds
    its own earlier run here, and so repeats none of its work.
    """
    outer = current_action.get()
    if outer is None:
        return fresh
    untaken = [run for run in outer.inner if not run.taken]
    for saved in untaken:
        if saved.matches(fresh):
            saved.taken = True
            return saved
    # Starting over in silence would repeat whatever the earlier agent had done.
    if any(run.signature == fresh.signature and run.inputs == fresh.inputs for run in untaken):
        raise InputError(
            f"The state is from an agent with other tools, inside the tool {outer.name!r}.",
            permanent=True,
        )
    outer.inner.append(fresh)
    return fresh


def replace_saved(resumed: AgentRun) -> None:
    """A tool has resumed an agent by itself, so the outer agent's record of it is out of date."""
    outer = current_action.get()
    if outer is not None:
        outer.inner[:] = [*(run for run in outer.inner if not run.matches(resumed)), resumed]
