"""What a prediction votes for, and which of several predictions wins.

These are plain functions of the votes cast so far, so that `tune` can replay them.
"""

import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from .._details import Attempt, details, with_details
from .._errors import note_source
from .._history import History
from .._modules.predictor import Predictor
from .._prediction import DETAILS, Prediction
from .._prompting.conversation import with_turn
from .._prompting.messages import is_chat, show
from .._runtime.invoke import invoke
from .._signature.fields import Field
from .._signature.inputs import Inputs
from . import likeness
from .likeness import canonical, fields_of, grouped, is_missing, read_json, top_two

# The keywords of a JSON schema by which one part of a value limits another.
_JOINT = {"minItems", "maxItems", "prefixItems", "contains", "oneOf", "if", "dependentSchemas"}


@dataclass(eq=False, slots=True)
class Ballot:
    """One prediction's vote.

    Attributes:
        pred: The prediction.
        answer: What it votes for. Ballots for the same answer have equal values here.
        fields: Its outputs without `reasoning`, its JSON object, or its tool calls' arguments.
        tools: The sorted names of the tools that it calls.
        keyed: Whether a `key` gave the answer.
        choices: The texts in `fields` that are marked, because their type tells them apart.
    """

    pred: Prediction
    answer: Hashable
    fields: Mapping[str, Any]
    tools: tuple[str, ...] = ()
    keyed: bool = False
    choices: Set[str] = frozenset()

    @property
    def label(self) -> Hashable:
        """The answer as a tally shows it."""
        if self.keyed:
            return self.answer
        if self.answer is NO_ANSWER:
            return None
        if self.tools:
            calls = [call["function"] for call in self.pred.tool_calls]
            return tuple(sorted((call["name"], call["arguments"]) for call in calls))
        if is_chat(self.pred):
            return likeness.label(self.pred.answer)
        return likeness.label(_in_order(self.fields))


NO_ANSWER: Hashable = object()
"""The answer of a refusal, or of a reply where `extract` found none. It only opposes calls."""


async def answer_of(
    pred: Prediction | None, key: Callable[[Any], Any] | None = None
) -> tuple[Hashable] | None:
    """The answer that a prediction votes for, in a form that can be compared and hashed.

    The answer comes in a tuple of one item, because None can be an answer. A prediction with no
    answer gives None.

    Args:
        pred: The prediction.
        key: A function that picks the answer from the prediction. By default the answer is every
            output except `reasoning`, whatever its case, notation and spacing.
    """
    return answer_in(await ballot_of(pred, key))


def answer_in(ballot: Ballot | None) -> tuple[Hashable] | None:
    if ballot is None or ballot.answer is NO_ANSWER:
        return None
    return (ballot.answer,)


async def vote_of(attempt: Attempt, key: Callable[[Any], Any] | None = None) -> Ballot | None:
    """An attempt's vote. The types come from the predictors that it ran, even in a function."""
    outputs = [
        declared
        for produced in attempt.trace
        if isinstance(produced.predictor, Predictor)
        for declared in produced.predictor.signature.output_fields.values()
    ]
    return await ballot_of(attempt.prediction, key, outputs)


async def ballot_of(
    pred: Prediction | None, key: Callable[[Any], Any] | None = None, outputs: Iterable[Field] = ()
) -> Ballot | None:
    """A prediction's vote, or None if it casts none. `outputs` has the types of its values."""
    if pred is None:
        return None
    ballot = _own_ballot(pred, likeness.declared_choices(outputs))
    if key is None:
        return ballot
    fields = ballot.fields if ballot else {}
    choices = ballot.choices if ballot else set()
    read: set[str] = set()
    # Only a prediction that holds a None can vote for "not present", so only that one is watched.
    watch = type(pred) is Prediction and _holds_none(fields) and not is_chat(pred)
    try:
        answer = await invoke(key, _Watched(pred, read) if watch else pred)
    except Exception as error:
        note_source(error, "key")
        raise
    if answer is None:
        if not _holds_none({name: fields.get(name, "") for name in read or fields}):
            return None
    elif is_missing(answer):
        return None
    return Ballot(pred, likeness.exact(answer), fields, keyed=True, choices=choices)


def counted(ballots: Sequence[Ballot]) -> list[Ballot]:
    """The ballots that have a say. With no tool call to oppose, a reply with no answer has none."""
    if any(ballot.tools for ballot in ballots):
        return list(ballots)
    return [ballot for ballot in ballots if ballot.answer is not NO_ANSWER]


def stages(ballots: Sequence[Ballot]) -> Iterator[list[list[Ballot]]]:
    """The sides in each stage of a vote, winner first. The caller may sort them in another way.

    Tool calls have two stages ahead of the answers: whether to call anything, and which tools.
    Each stage is among the winners of the one before.
    """
    if any(ballot.tools for ballot in ballots):
        # Those that call nothing come first, so that a tie does not act.
        sides = grouped(sorted(ballots, key=lambda b: bool(b.tools)), lambda b: bool(b.tools))
        yield sides
        sides = grouped(sides[0], lambda ballot: ballot.tools)
        yield sides
        ballots = counted(sides[0]) or sides[0]
    yield grouped(ballots, lambda ballot: ballot.answer)


def contests(ballots: Sequence[Ballot], by_field: bool = False) -> set[tuple[int, int]]:
    """The two highest counts in each choice that a vote has to make. It ends once all are made."""
    ballots = counted(ballots)
    if not ballots:
        return {(0, 0)}
    if len(ballots) == 1:
        return {(1, 0)}
    *earlier, answers = stages(ballots)
    found = {top_two(map(len, sides)) for sides in earlier}
    if by_field or answers[0][0].tools:
        found.update(likeness.contests([ballot.fields for side in answers for ballot in side]))
    else:
        found.add(top_two(map(len, answers)))
    return found


def is_spelling_open(ballots: Sequence[Ballot]) -> bool:
    """Whether there are just two votes, written differently, such as 1.1 and 1.10."""
    if len(ballots) != 2 or ballots[0].keyed:
        return False
    return likeness.spelled(ballots[0].fields) != likeness.spelled(ballots[1].fields)


def winner(ballots: Sequence[Ballot], by_field: bool = False) -> Ballot:
    """The ballot that wins a vote, among at least one that is `counted`.

    By field, and among calls of the same tools, it is the one that agrees most with the others.
    """
    ballots = counted(ballots)
    if len(ballots) == 1:
        return ballots[0]
    *_, answers = stages(ballots)
    finalists = [ballot for side in answers for ballot in side]
    if by_field or finalists[0].tools:
        return most_typical(finalists, finalists)
    leaders = [ballot for side in answers if len(side) == len(answers[0]) for ballot in side]
    return most_typical(leaders, finalists)


def most_typical(candidates: Sequence[Ballot], ballots: Sequence[Ballot]) -> Ballot:
    """The candidate that agrees most with all the ballots, and then has the commonest spelling."""
    # A key may count a prediction whose fields cannot be read, such as a broken tool call.
    candidates = [ballot for ballot in candidates if ballot.fields] or candidates
    first = candidates[0]
    if first.keyed or any(ballot.answer != first.answer for ballot in candidates):
        scores = dict(zip(ballots, likeness.agreement([b.fields for b in ballots]), strict=True))
        first = max(candidates, key=scores.__getitem__)
        candidates = [b for b in candidates if scores[b] == scores[first]]
    equals = [ballot for ballot in candidates if ballot.answer == first.answer]
    return equals[likeness.commonest_spelling([ballot.fields for ballot in equals])]


def merged(ballots: Sequence[Ballot], outputs: Mapping[str, Field]) -> Prediction:
    """The result of a vote by field: each field's winner, or else the closest real prediction.

    Args:
        ballots: The votes, of which at least one is `counted`.
        outputs: The module's declared outputs, whose constraints the result must meet.
    """
    closest = winner(ballots, by_field=True)
    if closest.tools or closest.answer is NO_ANSWER:
        return closest.pred
    voters = [b for b in ballots if not b.tools and b.answer is not NO_ANSWER]
    # With the closest one first, the fields that tie are all taken from one attempt.
    voters.sort(key=lambda ballot: ballot is not closest)
    try:
        fields = likeness.merge([ballot.fields for ballot in voters])
        for ballot in voters:
            if ballot.fields == fields:
                return ballot.pred
        if any(ballot.choices for ballot in voters):
            fields = likeness.unmarked(fields)
        if is_chat(closest.pred):
            return _as_reply(fields, voters)
        return _as_outputs(closest.pred, fields, outputs)
    except ValueError:
        return closest.pred


def tally(ballots: Sequence[Ballot], first: Ballot) -> dict[Hashable, list[Ballot]]:
    """The ballots for each answer by its label, starting with the winner's."""
    sides = grouped(ballots, lambda ballot: ballot.answer)
    sides.sort(key=lambda side: side[0].answer != first.answer)
    return {side[0].label: side for side in sides}


def field_confidence(
    pred: Prediction, ballots: Sequence[Ballot], attempts: int, by_field: bool = False
) -> dict[str, float]:
    """For each of a result's fields, the share of the attempts that agree with it."""
    own = next((ballot for ballot in ballots if ballot.pred is pred and not ballot.keyed), None)
    if own is None:
        own = _own_ballot(pred, {choice for ballot in ballots for choice in ballot.choices})
    if own is None:
        return {}
    if own.tools:
        return {"tool_calls": likeness.support(own.fields, [b.fields for b in ballots]) / attempts}
    shares = {}
    for name, value in own.fields.items():
        others = [ballot.fields[name] for ballot in ballots if name in ballot.fields]
        shares[name] = likeness.support(value, others, by_field=by_field) / attempts
    return shares


def _own_ballot(pred: Prediction, choices: Set[str]) -> Ballot | None:
    """A prediction's vote where there is no key."""
    if is_chat(pred):
        return _chat_ballot(pred)
    fields = likeness.marked(_without_reasoning(vars(pred)), choices)
    if all(value is not None and is_missing(value) for value in fields.values()):
        return None
    return Ballot(pred, canonical(_in_order(fields)), fields, choices=choices)


def _chat_ballot(pred: Prediction) -> Ballot | None:
    if pred.finish_reason not in ("stop", "tool_calls"):
        return None
    if pred.tool_calls:
        return _calls_ballot(pred)
    if is_missing(pred.answer):
        return None if is_missing(pred.text) else Ballot(pred, NO_ANSWER, {})
    value = _value_of(pred.answer)
    if isinstance(value, dict) and value:
        choices = _requested_choices(pred)
        fields = likeness.marked(_without_reasoning(value), choices)
        return Ballot(pred, canonical(fields), fields, choices=choices)
    return Ballot(pred, canonical(value), {"answer": value})


def _calls_ballot(pred: Prediction) -> Ballot | None:
    calls = []
    for call in pred.tool_calls:
        arguments = read_json(call["function"]["arguments"].strip() or "{}")
        if not isinstance(arguments, dict):  # A call that cannot be run gets no vote.
            return None
        calls.append((call["function"]["name"], arguments))
    # The order of parallel calls means nothing.
    calls.sort(key=lambda call: (call[0], json.dumps(call[1], sort_keys=True).casefold()))
    fields = {f"{place} {name}": arguments for place, (name, arguments) in enumerate(calls)}
    choices = _requested_choices(pred)
    fields = likeness.marked(fields, choices)
    tools = tuple(name for name, _ in calls)
    return Ballot(pred, canonical(fields), fields, tools, choices=choices)


def _requested_choices(pred: Prediction) -> set[str]:
    """A chat has no signature, so its types are those of its tools and its response format."""
    return likeness.close_choices([call.request for call in details(pred).calls])


def _value_of(answer: Any) -> Any:
    """The object or array that an answer holds as JSON, or else the answer itself."""
    value = read_json(answer) if isinstance(answer, str) else None
    return answer if value is None else value


def _without_reasoning(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    return {name: value for name, value in fields.items() if name != "reasoning"} or fields


def _in_order(fields: Mapping[str, Any]) -> Any:
    """The one output's value, or all their values in the order of their names."""
    values = [fields[name] for name in sorted(fields)]
    return values[0] if len(values) == 1 else values


def _holds_none(value: Any) -> bool:
    return value is None or any(map(_holds_none, (fields_of(value) or {}).values()))


class _Watched(Prediction):
    """A prediction that notes which outputs a key reads.

    A key's None may mean "not present" or "I cannot read this". It means the first only if the key
    read an output that is None.
    """

    __slots__ = ("_read",)

    def __init__(self, pred: Prediction, read: set[str]) -> None:
        super().__init__(**vars(pred))
        self._read = read
        setattr(self, DETAILS, details(pred))

    def __getattribute__(self, name: str) -> Any:
        if name in super().__getattribute__("__dict__"):
            self._read.add(name)
        return super().__getattribute__(name)

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return super().__getitem__(name)


def _as_outputs(
    base: Prediction, fields: dict[str, Any], outputs: Mapping[str, Field]
) -> Prediction:
    for name, declared in outputs.items():
        # A single value came whole from some attempt, but a merged one may break a constraint.
        if declared.annotation is not ... and likeness.has_parts(fields.get(name)):
            declared.adapter.validate_python(fields[name], by_name=True)
    pred = with_details(base)
    for name in _without_reasoning(vars(base)).keys() - fields.keys():
        del vars(pred)[name]
    vars(pred).update(fields)
    history = details(pred).history
    if history:  # The next turn must see the answer that was returned.
        turn = with_turn(Inputs({}, [], History()), vars(pred)) or history
        pred = with_details(pred, history=History([*history[:-1], turn[-1]]))
    return pred


def _as_reply(fields: dict[str, Any], voters: Sequence[Ballot]) -> Prediction:
    # A reply with a real one's keys and real values fits any schema whose parts are independent.
    same_keys = [b for b in voters if likeness.paths(b.fields) == likeness.paths(fields)]
    if not same_keys or any(_ties_parts(c.request) for c in details(same_keys[0].pred).calls):
        raise ValueError("The merged reply might not fit its schema.")
    base = same_keys[0].pred
    written = _value_of(base.answer)
    if isinstance(written, dict):
        value: Any = {**written, **fields}  # Its reasoning stays in its place.
    elif isinstance(base.answer, str) and base.answer != base.text:
        raise ValueError("What `extract` found only looks like a list. It may be an interval.")
    else:
        value = fields["answer"]
    pred = with_details(base)
    pred.text = show(value)
    pred.answer = pred.text if isinstance(base.answer, str) else value
    return pred


def _ties_parts(value: Any) -> bool:
    """Whether a request has a schema that valid parts could break once they are put together."""
    if isinstance(value, list):
        return any(map(_ties_parts, value))
    if not isinstance(value, dict):
        return False
    options = [option for option in value.get("anyOf", ()) if option != {"type": "null"}]
    return len(options) > 1 or not _JOINT.isdisjoint(value) or _ties_parts(list(value.values()))
