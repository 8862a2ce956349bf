"""ReAct: thought, action, observation, until the model has its answer."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

from .. import events
from .._checks import whole_number
from .._details import StopReason, add_details, with_details
from .._errors import ConfigurationError
from .._models.ask import ask
from .._models.drafts import Drafted
from .._modules.description import ModuleDescription, refuse_side_effects
from .._modules.predictor import Predictor, instructed
from .._prediction import Out, Prediction
from .._prompting.conversation import Past
from .._prompting.messages import describe_reply, describe_task, show
from .._prompting.shape import Shape
from .._protocols import Model, ToolsRefused
from .._runtime.budget import requests_left
from .._runtime.invoke import invoke
from .._runtime.loops import task_group
from .._runtime.scope import current, nearest_lm
from .._runtime.tracing import emit, span
from .._signature.classes import SignatureLike
from .._signature.fields import Field
from .._signature.inputs import check_inputs
from .tool import Tool
from .toolbox import FINISH, FINISHED, OBSERVATION_CHARACTERS, Toolbox, Toolboxes
from .transcript import Transcript
from .turns import Action, Turn, Unusable, read_turn


class ReAct(Predictor[Out]):
    """Let a model call tools, for at most `max_iters` steps, and then answer.

    With `tools=None` it searches the configured retriever, for `num_results` passages at a time.
    """

    _span_kind = "agent"

    def __init__(
        self,
        signature: SignatureLike,
        max_iters: int = 5,
        num_results: int = 3,
        tools: Iterable[Tool | Callable[..., Any]] | None = None,
        *,
        instructions: str | None = None,
        lm: Model | None = None,
    ) -> None:
        if isinstance(max_iters, Iterable | Tool) or callable(max_iters):
            raise ConfigurationError(
                "The second argument is max_iters. Write ReAct(signature, tools=[...])."
            )
        super().__init__(instructed(signature, instructions), lm, params={})
        self.max_iters = whole_number("max_iters", max_iters)
        self._num_results = whole_number("num_results", num_results)
        self._toolboxes = Toolboxes(tools, self._num_results, Shape(self.signature.output_fields))
        self._shapes: dict[tuple[Toolbox, int], Shape] = {}

    @property
    def num_results(self) -> int:
        return self._num_results

    @property
    def tools(self) -> tuple[Tool, ...]:
        return tuple(self._toolboxes.full.tools.values())

    async def forward(self, /, **inputs: Any) -> Prediction:
        checked = check_inputs(self.signature, inputs)
        if current().repeated:
            refuse_side_effects(self)
        self._toolboxes.warn_if_no_retriever()
        transcript = Transcript(
            describe_task(self.signature), Past(checked.history), self._question(checked)
        )
        try:
            outputs, stop_reason = await self._loop(transcript)
        except Exception as error:
            add_details(error, trajectory=transcript.trajectory())
            raise
        pred = self._produced(
            checked, outputs, () if checked.history is None else transcript.for_history()
        )
        return with_details(pred, stop_reason=stop_reason, trajectory=transcript.trajectory())

    def __describe__(self) -> ModuleDescription:
        about = super().__describe__()
        return replace(
            about,
            children={**about.children, **{f"tools.{tool.name}": tool for tool in self.tools}},
            settings={**about.settings, "max_iters": self.max_iters},
            requests=self.max_iters + about.requests,
            added_characters=OBSERVATION_CHARACTERS,
        )

    async def act(self, output: dict[str, Any], hop: int) -> Any:
        """Run one action: call `output["tool"]` with `output["args"]`.

        It sets `output["observation"]`, and `output["failed"]`. After a valid call of `finish` it
        returns the answer (a dict, if the signature has several outputs); otherwise None.
        """
        return await self._toolboxes.current().run(output)

    def _generate_signature(self, iters: int) -> dict[str, Field]:
        """The fields of a JSON step when `iters` steps are left; with none left, the outputs."""
        if iters <= 0:
            return dict(self.signature.output_fields)
        return self._toolboxes.current().step_fields()

    async def _loop(self, transcript: Transcript) -> tuple[dict[str, Any], StopReason]:
        stop_reason: StopReason = "max_iters"
        for hop in range(self.max_iters):
            if requests_left(current().accounts) <= 1:  # keep the last request for the answer
                stop_reason = "budget"
                break
            turn = await self._fitting(partial(self._think, transcript, hop), transcript.shrink)
            transcript.turns.append(turn)
            if turn.thought and turn.actions:
                emit(events.Thought, hop=hop, text=turn.thought)
            if (outputs := turn.answer or await self._take_actions(turn, hop)) is not None:
                return outputs, "finished"
        outputs = await self._fitting(partial(self._conclude, transcript), transcript.shrink)
        return outputs, stop_reason

    async def _think(self, transcript: Transcript, hop: int) -> Turn:
        lm, toolbox = nearest_lm(self.lm), self._toolboxes.current()
        drafted = Drafted(list(self.signature.output_fields), tool=FINISH)
        try:
            try:
                request = self._request(transcript.with_native_tools(), tools=toolbox.specs)
                return await ask(
                    lm, request, lambda r: read_turn(r, transcript.call_ids(), toolbox), drafted
                )
            except ToolsRefused:
                step = self._shape_for(self.max_iters - hop)
                messages = transcript.as_text(f"{toolbox.description}\n\n{describe_reply(step)}")
                request = self._request(messages, schema=step.response_schema)
                return await ask(
                    lm,
                    request,
                    lambda r: read_turn(r, transcript.call_ids(), toolbox, step),
                    drafted,
                )
        except Unusable as bad:
            return bad.turn

    async def _take_actions(self, turn: Turn, hop: int) -> dict[str, Any] | None:
        toolbox, answers = self._toolboxes.current(), []

        async def take(action: Action) -> None:
            answer = await self._traced_act(action, hop)
            if answer is not None or action.output.get("answer", ...) is None:
                answers.append(toolbox.outputs_from(answer))
            elif action.output.get("observation") == FINISHED:  # an override turned it down
                action.output.update(observation="That answer was not accepted.", failed=True)

        calls = [action for action in turn.actions if action.name != FINISH]
        for alone, actions in groupby(calls, lambda action: toolbox.has_side_effects(action.name)):
            for batch in [[action] for action in actions] if alone else [list(actions)]:
                async with task_group() as group:
                    for action in batch:
                        group.start_soon(take, action)
        finishes = [action for action in turn.actions if action.name == FINISH]
        for action in finishes:
            if any(call.output.get("failed") for call in calls):
                action.output.update(observation="Not finished: a tool failed.", failed=True)
            elif any(other.args != action.args for other in finishes):
                action.output.update(observation="Not finished: give one answer.", failed=True)
            elif not answers:
                await take(action)
        return answers[0] if answers else None

    async def _traced_act(self, action: Action, hop: int) -> Any:
        output = action.output
        if action.name == FINISH:
            return await invoke(self.act, output, hop)
        # A name that the model made up is its own text, which must stay out of logs and spans.
        name = action.name if action.name in self._toolboxes.current().tools else "unknown"
        with span("tool", name, output) as opened:
            opened.notes["id"] = action.id
            emit(events.ToolCall, hop=hop, tool=name, args=action.args)
            answer = await invoke(self.act, output, hop)
            text, failed = show(output.get("observation", "")), bool(output.get("failed"))
            emit(events.Observation, hop=hop, tool=name, failed=failed, text=text)
            return answer

    async def _conclude(self, transcript: Transcript) -> dict[str, Any]:
        shape = self._shape_for(0)
        values = await self._ask(shape, transcript.for_the_answer(describe_reply(shape)))
        return {name: values[name] for name in self.signature.output_fields if name in values}

    def _shape_for(self, iters: int) -> Shape:
        key = self._toolboxes.current(), iters
        if key not in self._shapes:
            self._shapes[key] = Shape(self._generate_signature(iters))
        return self._shapes[key]
