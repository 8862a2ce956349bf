"""ReAct's tools: how they are offered to the model, and what it is told when it calls one."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from .._errors import ConfigurationError, PausedCall, is_permanent
from .._jsonable import json_or_repr, jsonable
from .._modules.retrieve import Retrieve
from .._prediction import Prediction
from .._prompting.coerce import match_keys
from .._prompting.json_text import read_json
from .._prompting.messages import describe_fields, show
from .._prompting.shape import Shape, Verbatim
from .._protocols import Json, ToolSpec
from .._runtime.budget import ran_out
from .._runtime.loops import to_the_end
from .._runtime.scope import current, nearest_retriever
from .._signature.fields import Field
from .._text import error_text, shorten, trim
from .agent_run import Action, current_action, is_isolated
from .tool import Tool

FINISH = "finish"
FINISHED = "Finished."
OBSERVATION_CHARACTERS = 20_000


class Toolbox:
    def __init__(self, tools: Iterable[Tool], outputs: Shape) -> None:
        self.outputs = outputs
        self.tools: dict[str, Tool] = {}
        for tool in tools:
            if tool.name == FINISH or tool.name in self.tools:
                clash = "ReAct's own last step" if tool.name == FINISH else "another tool"
                raise ConfigurationError(
                    f"The tool name {tool.name!r} is taken by {clash}. "
                    "Rename it with mw.Tool(func, name='...')."
                )
            self.tools[tool.name] = tool
        finish = ToolSpec(FINISH, "Give the final answer.", outputs.json_schema)
        self.specs = [*(tool.spec for tool in self.tools.values()), finish]
        self.description = "Tools:\n" + "\n".join(
            f"{spec.name}: {spec.description}\n{describe_fields(spec.parameters)}".strip()
            for spec in self.specs
        )

    def step_fields(self) -> dict[str, Field]:
        names = {"enum": [spec.name for spec in self.specs]}
        return {
            "thought": Field(desc="what you know so far, and what to do next"),
            "tool": Field(constraints={"json_schema_extra": names}),
            "args": Field(
                annotation=Verbatim, desc="the tool's arguments", constraints=self._args()
            ),
        }

    def _args(self) -> Json:
        # A server that enforces schemas then lets the model write only some tool's arguments.
        forms = [spec.parameters for spec in self.specs]
        if any("$defs" in form for form in forms):
            return {}
        return {"json_schema_extra": {"anyOf": forms}}

    def has_side_effects(self, name: str) -> bool:
        return name in self.tools and self.tools[name].side_effects and not is_isolated.get()

    def needs_approval(self, action: Action) -> bool:
        """A call with invalid arguments cannot run, so nobody is asked about it."""
        tool = self.tools.get(action.name)
        return tool is not None and tool.approval and self.is_valid(action.name, action.args)

    def as_paused(self, action: Action) -> PausedCall:
        args = action.args
        # Validation mends names and converts values. The person must see what the tool will get.
        with contextlib.suppress(_Failed, KeyError, ValueError):
            values = self.load(action.name, args)
            args = {name: values[name] for name in match_keys(args, values) if name in values}
        interrupted = action.status == "begun"
        return PausedCall(
            id=action.id, tool=action.name, args=json_or_repr(args), interrupted=interrupted
        )

    async def run(self, output: dict[str, Any]) -> Any:
        """See ReAct.act."""
        if self.has_side_effects(str(output.get("tool"))):
            # Even if the call is cancelled meanwhile, `output` says how the side effect ended.
            return await to_the_end(partial(self._run, output))
        return await self._run(output)

    async def _run(self, output: dict[str, Any]) -> Any:
        name = output.get("tool")
        names = [spec.name for spec in self.specs]
        try:
            if name not in names:
                raise _Failed(f"Unknown tool {name!r}. The tools are: {', '.join(names)}.")
            values = self.load(str(name), output.get("args"))
            if name == FINISH:
                answer = values if len(values) > 1 else next(iter(values.values()))
                output.update(observation=FINISHED, failed=False, answer=answer)
                return answer
            observation = await self._observe(self.tools[str(name)], values)
            failed = False
        except _Failed as failure:
            observation = f"Error: {failure}"
            failed = True
        output.update(observation=trim(observation, OBSERVATION_CHARACTERS), failed=failed)
        return None

    def is_valid(self, name: str, args: Any) -> bool:
        try:
            self.load(name, args)
        except (_Failed, KeyError):
            return False
        return True

    def load(self, name: str, args: Any) -> dict[str, Any]:
        try:
            data = read_arguments(args)
        except ValueError as error:
            quoted = shorten(show(args), 500)
            raise _Failed(f"Cannot read the arguments for {name}, as {error}: {quoted}") from None
        try:
            if name == FINISH:
                return self.outputs.load_answer(data)
            return self.tools[name].load(data)
        except ValueError as error:
            raise _Failed(f"Invalid arguments for {name}: {error}.") from None

    def outputs_from(self, answer: Any) -> dict[str, Any]:
        """The outputs, given what `act` returned."""
        names = list(self.outputs.fields)
        if len(names) == 1:
            return {names[0]: answer}
        if isinstance(answer, Mapping | Prediction) and all(name in answer for name in names):
            return {name: answer[name] for name in names}
        raise ConfigurationError(f"act must return None, or a dict with {', '.join(names)}.")

    async def _observe(self, tool: Tool, values: dict[str, Any]) -> str:
        action = current_action.get()
        # An override of `act` may have changed the call into one that nobody has approved.
        if tool.approval and not (action and action.approved and action.name == tool.name):
            raise _Failed(f"{tool.name} needs approval. Call it by name, with valid arguments.")
        try:
            result = await tool.run(values)
        except Exception as error:
            if is_permanent(error) or ran_out(current().accounts, error):
                raise
            # Told of the error, the model would call the tool again, and the agent in it would
            # start over. Resuming this agent carries that one on instead.
            if action and any(run.has_acted for run in action.inner):
                raise
            raise _Failed(error_text(error)) from None
        with contextlib.suppress(TypeError, ValueError):
            images: list[str] = []
            result = jsonable(result, images)
            if action:
                action.images = images
        if result is None:
            return "Done; the result was None."
        text = show(result)
        if text.strip():
            return text
        # Told that it had found nothing, a model might make a change a second time.
        return "Done; the result was empty." if tool.side_effects else "Nothing found."


class _Failed(Exception):
    """A call went wrong in a way that the model is told about, and may correct."""


def read_arguments(args: Any) -> Json:
    """A call's arguments as an object. Raises ValueError."""
    if isinstance(args, str):
        args = None if args.strip() in ("", "null") else read_json(args)
    if not isinstance(args, Mapping | None):
        raise ValueError("they are not a JSON object")
    return dict(args or {})


class Toolboxes:
    """The user's tools; or, with none named, a search tool whenever there is a retriever."""

    def __init__(
        self, tools: Iterable[Tool | Callable[..., Any]] | None, num_results: int, outputs: Shape
    ) -> None:
        self._warned = False
        self._without_retriever = None
        if tools is None:
            self._without_retriever = Toolbox([], outputs)
            tools = [Tool(Retrieve(k=num_results), name="search")]
        elif isinstance(tools, str | Mapping) or not isinstance(tools, Iterable):
            raise ConfigurationError("tools must be a list of functions or mw.Tool objects.")
        self.full = Toolbox((t if isinstance(t, Tool) else Tool(t) for t in tools), outputs)

    def current(self) -> Toolbox:
        if self._without_retriever is not None and nearest_retriever() is None:
            return self._without_retriever
        return self.full

    def warn_if_no_retriever(self) -> None:
        if self.current() is not self.full and not self._warned:
            self._warned = True
            warnings.warn(
                "ReAct has no tools and no retriever is configured, so it answers without search. "
                "Call mw.configure(retriever=...), or pass tools=[...].",
                stacklevel=2,
            )
