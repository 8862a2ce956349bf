"""ReAct: thought, action, observation, until the model has its answer."""

import contextlib
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar, cast

import anyio.lowlevel

from .. import events
from .._checks import instance_of, whole_number
from .._details import StopReason, add_details, with_details
from .._errors import ConfigurationError, Error, LMError, NotSent, Paused, PausedCall
from .._models.ask import Drafted, ask
from .._modules.description import ModuleDescription, refuse_side_effects, walk
from .._modules.module import Module
from .._modules.predictor import Predictor, instructed
from .._prediction import Out, Prediction
from .._prompting.conversation import Past
from .._prompting.messages import describe_reply, describe_task, show
from .._prompting.shape import Shape
from .._protocols import Model, ToolsRefused
from .._runtime.budget import requests_left, within_deadline
from .._runtime.invoke import invoke
from .._runtime.loops import task_group
from .._runtime.redis import Url
from .._runtime.scope import current, nearest_lm, using
from .._runtime.tracing import emit, span
from .._signature.classes import SignatureLike
from .._signature.fields import Field
from .agent_run import Action, AgentRun, Turn, current_action, is_isolated, replace_saved, saved_or
from .records import Record, current_records, current_row, save_records, saving_to
from .state import Decisions, State, check_agent, check_decisions, from_state, to_state
from .tool import Tool
from .toolbox import FINISH, FINISHED, OBSERVATION_CHARACTERS, Toolbox, Toolboxes
from .transcript import Transcript
from .turns import Unusable, read_turn

T = TypeVar("T")

_log = logging.getLogger("manyways")
# How servers refuse content that their model cannot take. llama.cpp and Ollama answer 500.
_REFUSALS = (400, 404, 415, 422, 500)


class ReAct(Predictor[Out]):
    """Let a model call tools, one step after another, until it has the answer.

    Args:
        signature: The inputs and outputs, such as "question -> answer".
        max_iters: The most steps. After them, one last request asks for the answer.
        num_results: How many passages the default `search` tool returns.
        tools: Functions, modules or `Tool` objects. The default is one tool, `search`, which uses
            the configured retriever.
        instructions: The task in your own words, in place of the signature's.
        lm: The model to use, in place of the configured one.
        store: Where a resumed run, or a batch's row, is saved around each side effect: the path of
            a SQLite file, or a Redis URL for several machines. The default is in the cache folder.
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
        store: str | os.PathLike[str] | None = None,
    ) -> None:
        if isinstance(max_iters, Iterable | Tool) or callable(max_iters):
            raise ConfigurationError(
                "The second argument is max_iters. Write ReAct(signature, tools=[...])."
            )
        super().__init__(instructed(signature, instructions), lm, params={})
        self.max_iters = whole_number("max_iters", max_iters)
        self._num_results = whole_number("num_results", num_results)
        self._toolboxes = Toolboxes(tools, self._num_results, Shape(self.signature.output_fields))
        self._store = _location(store)
        self._shapes: dict[tuple[Toolbox, int], Shape] = {}

    @property
    def num_results(self) -> int:
        return self._num_results

    @property
    def store(self) -> str | None:
        return self._store

    @property
    def tools(self) -> tuple[Tool, ...]:
        return tuple(self._toolboxes.full.tools.values())

    async def forward(self, /, **inputs: Any) -> Prediction:
        fresh = AgentRun(*self._identity(), self._checked(inputs))
        row = current_row.get()
        # Inside a tool, the outer agent's record has this run. Inside a strategy, it needs none.
        if row is None or current_action.get() or current().repeated:
            return await self._run(saved_or(fresh))
        record, run = await row.take(fresh, self._store)
        with saving_to(record):
            return await self._run(run)

    async def resume(
        self, state: Mapping[str, Any], decisions: Mapping[str, bool | str | None] | None = None
    ) -> Out:
        """Continue a run that paused or failed, in any process. No finished call is repeated.

        However often a state is resumed, the first decision stands and each tool runs once. A later
        caller gets the same result, or `InProgress` while another is still at work on it.

        Args:
            state: The `state` of a `Paused`, or `mw.details(error).state` for any other error.
            decisions: A decision for each waiting call, by its id. Only True approves. False
                declines, and so does a string, which the model gets as the reason. If a call has
                no decision, `Paused` is raised again.
        """
        check_decisions({} if decisions is None else decisions)
        given = from_state(state)
        check_agent(given.run, *self._identity())
        rest = partial(self._continue, given, decisions or {})
        return cast(Out, await _Resumed(self._span_name(), rest).acall())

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

        After a valid call of `finish` it returns the answer, which is a dict if the signature has
        several outputs. Otherwise it returns None.

        Args:
            output: The call's `thought`, `tool` and `args`. This adds `observation` and `failed`.
            hop: The number of the step, from 0.
        """
        return await self._toolboxes.current().run(output)

    def _generate_signature(self, iters: int) -> dict[str, Field]:
        """The fields of a JSON step when `iters` steps are left; with none left, the outputs."""
        if iters <= 0:
            return dict(self.signature.output_fields)
        return self._toolboxes.current().step_fields()

    def _identity(self) -> tuple[str, list[str]]:
        """What a state must match. It holds only names, so that rewording strands no paused run."""
        spec = self.signature
        tools = [
            f"{t.name}({', '.join(sorted(t.spec.parameters['properties']))})" for t in self.tools
        ]
        return f"{', '.join(spec.input_fields)} -> {', '.join(spec.output_fields)}", sorted(tools)

    async def _continue(self, given: State, decisions: Decisions) -> Prediction:
        if current().repeated:
            refuse_side_effects(self)
        known = {action.id: action.approvals for action in given.run.every_action()}
        async with self._record_of(given) as record:
            run = next(each for each in record.runs if each.id == given.run.id)
            run.taken = True
            replace_saved(run)
            with saving_to(record):
                if run.decide(decisions, known):
                    await save_records()
                return await self._run(run)

    @contextlib.asynccontextmanager
    async def _record_of(self, given: State) -> AsyncIterator[Record]:
        row = current_row.get()
        held = row.records.get(self._store) if row else None
        if held and held.id == given.record:  # A row's own code is resuming the row's agent.
            yield held
            return
        record = Record(self._store, given.record)
        has_side_effects = any(found.description.side_effects for found in walk(self))
        try:
            await record.open(given, will_save=has_side_effects or given.run.is_paused)
            yield record
        finally:
            await record.close()

    async def _run(self, run: AgentRun) -> Prediction:
        if current().repeated and not is_isolated.get():
            refuse_side_effects(self)
        self._toolboxes.warn_if_no_retriever()
        task = describe_task(self.signature)
        history = run.inputs.history
        transcript = Transcript(task, Past(history), self._question(run.inputs), run.turns)
        try:
            outputs, stop_reason = run.result or await self._loop(transcript)
            if not run.result and stop_reason != "budget":
                run.result = outputs, stop_reason
                await _save_ending()
        except Exception as error:
            # Code that calls this agent again with the same inputs carries this run on.
            run.taken = not run.has_acted
            await _save_ending()
            # Where agents are nested, the outermost writes last, and its state holds the others'.
            state = to_state(_state_of(run))
            add_details(error, trajectory=transcript.trajectory(), state=state)
            if isinstance(error, Paused):
                error.state = state
            raise
        steps = () if history is None else transcript.for_history()
        pred = self._produced(run.inputs, outputs, steps)
        return with_details(pred, stop_reason=stop_reason, trajectory=transcript.trajectory())

    async def _loop(self, transcript: Transcript) -> tuple[dict[str, Any], StopReason]:
        used = len(transcript.turns)
        if used:  # a resumed run first completes the step in which it stopped
            outputs = await self._take_actions(transcript.turns[-1], used - 1)
            if outputs is not None:
                return outputs, "finished"
        stop_reason: StopReason = "max_iters"
        for hop in range(used, self.max_iters):
            if requests_left(current().accounts) <= 1:  # keep the last request for the answer
                stop_reason = "budget"
                break
            turn = await self._within_limits(partial(self._think, transcript, hop), transcript)
            transcript.turns.append(turn)
            if turn.thought and turn.actions:
                emit(events.Thought, hop=hop, text=turn.thought)
            outputs = turn.answer or await self._take_actions(turn, hop)
            if outputs is not None:
                return outputs, "finished"
        outputs = await self._within_limits(partial(self._conclude, transcript), transcript)
        return outputs, stop_reason

    async def _within_limits(self, send: Callable[[], Awaitable[T]], transcript: Transcript) -> T:
        """Ask, with less of the transcript if it is too long, or if the model takes no images."""
        try:
            return await self._fitting(send, transcript.shrink)
        except (LMError, ConfigurationError) as error:
            # Our own check of what a provider takes raises the second kind.
            refused = not isinstance(error, LMError) or error.status in _REFUSALS
            if not (refused and transcript.drop_images()):
                raise
            _log.warning("A request with a tool's images failed, so the agent goes on without them")
        return await self._fitting(send, transcript.shrink)

    async def _think(self, transcript: Transcript, hop: int) -> Turn:
        lm = nearest_lm(self.lm)
        toolbox = self._toolboxes.current()
        drafted = Drafted(list(self.signature.output_fields), tool=FINISH)
        read = partial(read_turn, provider_ids=transcript.provider_ids(), toolbox=toolbox)
        try:
            try:
                request = self._request(transcript.with_native_tools(), tools=toolbox.specs)
                return await ask(lm, request, read, drafted)
            except ToolsRefused:
                step = self._shape_for(self.max_iters - hop)
                messages = transcript.as_text(f"{toolbox.description}\n\n{describe_reply(step)}")
                request = self._request(messages, schema=step.response_schema)
                return await ask(lm, request, partial(read, step=step), drafted)
        except Unusable as bad:
            return bad.turn

    async def _take_actions(self, turn: Turn, hop: int) -> dict[str, Any] | None:
        """Make the step's calls that are not yet done. Returns the outputs, if it has finished."""
        toolbox = self._toolboxes.current()
        answers = []
        inner_calls: list[PausedCall] = []

        async def take(action: Action) -> None:
            try:
                answer = await self._recorded_act(action, hop)
            except Paused as paused:  # from an agent inside the tool; the calls beside it go on
                inner_calls.extend(paused.calls)
                return
            is_null_answer = "answer" in action.output and action.output["answer"] is None
            if answer is not None or is_null_answer:
                answers.append(toolbox.outputs_from(answer))
            elif action.output.get("observation") == FINISHED:  # an override turned it down
                action.output.update(observation="That answer was not accepted.", failed=True)

        calls = [action for action in turn.actions if action.name != FINISH]
        for action in calls:
            if action.status == "new" and toolbox.needs_approval(action):
                action.status = "waiting"
        for batch in _batches([call for call in calls if call.status != "done"], toolbox):
            # Nothing overtakes a call that waits, since the model may have counted on the order.
            if inner_calls or any(action.needs_decision for action in batch):
                break
            async with task_group() as group:
                for action in batch:
                    group.start_soon(take, action)
        _pause_for(inner_calls + [toolbox.as_paused(call) for call in calls if call.needs_decision])
        finishes = [action for action in turn.actions if action.name == FINISH]
        for action in finishes:
            if any(call.output.get("failed") for call in calls):
                action.output.update(observation="Not finished: a tool failed.", failed=True)
            elif any(other.args != action.args for other in finishes):
                action.output.update(observation="Not finished: give one answer.", failed=True)
            elif not answers and not action.output.get("failed"):
                await take(action)
                _pause_for(inner_calls)
        return answers[0] if answers else None

    async def _recorded_act(self, action: Action, hop: int) -> Any:
        """Make one call, and keep its status true whether it returns, raises or is cancelled."""
        toolbox = self._toolboxes.current()
        # A tool that is itself an agent keeps this record of its own calls.
        changes = toolbox.has_side_effects(action.name)
        if changes and not isinstance(toolbox.tools[action.name].func, ReAct):
            await _begin(action)
        try:
            with using(current_action, action):
                answer = await self._traced_act(action, hop)
            action.status = "done"
            return answer
        finally:
            if "observation" in action.output:  # an override may raise after the tool has returned
                action.status = "done"
            if action.running:
                action.running = False
                action.approved = False  # An approval is good for one try.
                await save_records()

    async def _traced_act(self, action: Action, hop: int) -> Any:
        output = action.output
        if action.name == FINISH:
            return await invoke(self.act, output, hop)
        # A name that the model made up is its own text, which must stay out of logs and spans.
        name = action.name if action.name in self._toolboxes.current().tools else "unknown"
        with span("tool", name, output) as opened:
            opened.notes["id"] = action.provider_id
            opened.notes["side_effects"] = action.status == "begun"
            emit(events.ToolCall, hop=hop, tool=name, args=action.args)
            answer = await invoke(self.act, output, hop)
            text = show(output.get("observation", ""))
            failed = bool(output.get("failed"))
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


class _Resumed(Module):
    """The rest of a run as a module's call, which gives it details and a span like any other."""

    _span_kind = "agent"

    def __init__(self, name: str, rest: Callable[[], Awaitable[Prediction]]) -> None:
        self._name = name
        self._rest = rest

    async def forward(self) -> Prediction:
        return await self._rest()

    def _span_name(self) -> str:
        return self._name


async def _begin(action: Action) -> None:
    """Mark a call that has side effects as begun, in the store too, before it can take effect."""
    if current().offline:  # A dry run has got this far on cached replies.
        raise NotSent({"model": action.name})
    with within_deadline(current().accounts):
        await anyio.lowlevel.checkpoint_if_cancelled()
    before = replace(action)
    action.status = "begun"
    action.acted = True
    action.running = True
    try:
        await save_records()
    except BaseException:
        vars(action).update(vars(before))
        raise


async def _save_ending() -> None:
    """Every side effect is saved already, so a failure here must not hide how the run ended."""
    try:
        await save_records(only_claimed=True)
    except Error as error:
        _log.warning("The end of an agent's run was not saved: %s", error)


def _state_of(run: AgentRun) -> State:
    for record in current_records.get():
        if run in record.runs:
            return State(run, record.id, record.revision)
    return State(run, run.id, 0)


def _location(store: object) -> str | None:
    instance_of("store", store, str | os.PathLike | None, "a path or a Redis URL")
    if store is None:
        return None
    if not (isinstance(store, str) and "://" in store):
        return str(Path(str(store)).expanduser().absolute())
    from .stores import RedisStore

    RedisStore(Url(store))  # It checks the URL, and connects to nothing.
    return Url(store)


def _batches(calls: list[Action], toolbox: Toolbox) -> Iterator[list[Action]]:
    """The calls in order. Neighbours run concurrently, but one with side effects runs alone."""
    for alone, actions in groupby(calls, lambda action: toolbox.has_side_effects(action.name)):
        if alone or is_isolated.get():
            yield from ([action] for action in actions)
        else:
            yield list(actions)


def _pause_for(calls: list[PausedCall]) -> None:
    if calls:
        # The arguments are the model's own text, which must stay out of logs.
        names = ", ".join(
            f"{call.tool} (interrupted)" if call.interrupted else call.tool for call in calls
        )
        raise Paused(f"The agent is waiting for a decision on: {names}.", calls=calls)
