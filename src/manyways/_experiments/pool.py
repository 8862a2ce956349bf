"""Pool: the samples that `sample` drew, and their exports."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from .._checks import number, one_of
from .._datasets import export
from .._datasets.journal import encode_line
from .._errors import ConfigurationError, Error
from .._files import refuse_to_overwrite
from .._protocols import Json
from .._usage import Usage, add_up, dollars
from .._values import readable
from .pool_file import Program, Sample, Store, as_judged_by, awaits_reward


class Pool:
    """Many samples for each row. `sample` draws one, and `Pool.load` reads one from its file.

    Attributes:
        rows: The rows, by their position among those given to `sample`.
        samples: Every attempt, failures included, in order of row, model and attempt.
        out_of_budget: Whether a budget ran out before all of them were drawn and scored.
    """

    def __init__(
        self,
        rows: Mapping[int, Mapping[str, Any]],
        samples: list[Sample],
        programs: Mapping[str, Program],
        notes: Sequence[str] = (),
        source: Path | None = None,
    ) -> None:
        self._source = source
        self.rows = rows
        self.samples = samples
        self.programs = programs
        self.notes = notes
        self.out_of_budget = False

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a pool without the program that drew it.

        Args:
            path: The `checkpoint` that was given to `sample`.
        """
        store = Store()
        store.read(path)
        rows = store.rows()
        samples = []
        for index in rows:
            for (name, _), each in sorted(store.samples_of(index).items()):
                if name in store.programs:
                    samples.append(as_judged_by(each, store.programs[name].judge or each.judged_by))
        return cls(rows, samples, store.programs)

    @property
    def usage(self) -> Usage:
        """What all of the samples and their judges cost."""
        return add_up(part for each in self.samples for part in (each.usage, each.judge_usage))

    def export(
        self,
        path: str | os.PathLike[str],
        kind: Literal["chat", "pairs", "samples"],
        *,
        min_reward: float | None = None,
    ) -> int:
        """Write training data or a table, and return the number of records written.

        Training data leaves out duplicates, failures, replies that were cut off, and conversations
        with a tool call whose arguments are not a JSON object.

        Args:
            path: A `.jsonl` file. For "samples" it may also be `.csv` or `.parquet`.
            kind: "chat" writes `messages`, for fine-tuning on each row's best replies. "pairs"
                writes `prompt`, `chosen` and `rejected`, from each row's highest and lowest
                reward. "samples" writes a table of every sample.
            min_reward: For "chat", keep every reply with at least this reward, in place of each
                row's best. For "pairs", the least reward of a chosen reply.
        """
        one_of("kind", kind, ("chat", "pairs", "samples"))
        judged = any(each.reward is not None for each in self.samples)
        if min_reward is not None:
            number("min_reward", min_reward)
        if not judged and (kind == "pairs" or min_reward is not None):
            raise ConfigurationError("This pool has no rewards. Draw it with reward_fn=.")
        path = Path(path).expanduser()
        refuse_to_overwrite(path, self._source)
        if kind == "chat" and not judged and any(map(self._awaits_reward, self.samples)):
            raise ConfigurationError("No sample has been scored yet. Draw the pool again first.")
        if kind == "samples":
            return _write_table(self.rows, self.samples, path)
        examples = _chats if kind == "chat" else _pairs
        return _write_lines(examples(self.samples, min_reward), path)

    def _awaits_reward(self, sample: Sample) -> bool:
        return awaits_reward(sample, self.programs[sample.model])

    def __repr__(self) -> str:
        unscored = sum(map(self._awaits_reward, self.samples))
        failed = sum(bool(each.error) and not self._awaits_reward(each) for each in self.samples)
        outcomes = f"{failed:,} failed, {unscored:,} unscored" if unscored else f"{failed:,} failed"
        return (
            f"<Pool of {len(self.samples):,} samples of {len(self.rows):,} rows from "
            f"{', '.join(self.programs)}: {outcomes}, {dollars(self.usage)}>"
        )


def _chats(samples: Sequence[Sample], min_reward: float | None) -> Iterator[Json]:
    rewards = [each.reward for each in samples if each.reward is not None]
    lowest = min(rewards, default=1)
    highest = max(rewards, default=1)
    # A row whose best reply has the lowest reward of all has no good reply, unless all passed.
    worthless = None if 0 < lowest == highest else lowest
    for group in _grouped(samples, lambda each: each.row, judged=bool(rewards)):
        least = _reward(group[0]) if min_reward is None else min_reward
        if min_reward is None and least == worthless:
            continue
        for each in group:
            if _reward(each) >= least and each.prompt:
                messages = _for_training(*each.prompt["messages"], each.reply)
                yield each.prompt | {"messages": messages}


def _pairs(samples: Sequence[Sample], min_reward: float | None) -> Iterator[Json]:
    least = -math.inf if min_reward is None else min_reward
    for group in _grouped(samples, lambda each: id(each.prompt), judged=True):
        best = group[0]
        worst = group[-1]
        if best.prompt and _reward(best) > _reward(worst) and _reward(best) >= least:
            tools = {"tools": best.prompt["tools"]} if "tools" in best.prompt else {}
            yield {
                "prompt": _for_training(*best.prompt["messages"]),
                "chosen": _for_training(best.reply),
                "rejected": _for_training(worst.reply),
                **tools,
            }


def _for_training(*messages: Any) -> list[Json]:
    """As chat templates take them: content is never null, and arguments are an object."""
    converted = []
    for message in messages:
        message = message | {"content": message.get("content") or ""}
        if message.get("tool_calls"):
            message["tool_calls"] = list(map(_call_for_training, message["tool_calls"]))
        converted.append(message)
    return converted


def _call_for_training(call: Json) -> Json:
    function = {"name": call["function"]["name"], "arguments": _arguments(call)}
    return {"id": call["id"], "type": "function", "function": function}


def _arguments(call: Json) -> Json | None:
    """None if they are not a JSON object."""
    try:
        arguments = json.loads(call["function"]["arguments"].strip() or "{}")
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def _has_broken_call(*messages: Json) -> bool:
    calls = [call for message in messages for call in message.get("tool_calls") or ()]
    return any(_arguments(call) is None for call in calls)


def _grouped(
    samples: Sequence[Sample], key: Callable[[Sample], int], judged: bool
) -> Iterator[list[Sample]]:
    """The different whole replies, in groups, each from the highest reward to the lowest."""
    different: dict[tuple[int, str], Sample] = {}
    for each in samples:
        if not (each.prompt and each.reply) or (judged and each.reward is None):
            continue
        if _has_broken_call(*each.prompt["messages"], each.reply):
            continue
        (reply,) = _for_training(each.reply)
        # Each tool call has an id of its own, which does not make it another reply.
        calls = [call["function"] for call in reply.get("tool_calls") or ()]
        text = reply["content"].strip()
        if text or calls:
            # The pool holds each prompt once, so equal prompts are one object.
            said = json.dumps([text, calls], sort_keys=True)
            different.setdefault((id(each.prompt), said), each)
    groups = defaultdict[int, list[Sample]](list)
    for each in different.values():
        groups[key(each)].append(each)
    for group in groups.values():
        yield sorted(group, key=_reward, reverse=True)


def _reward(sample: Sample) -> float:
    return sample.reward or 0.0


def check_lines_path(path: Path) -> None:
    if path.suffix.lower() != ".jsonl":
        raise ConfigurationError(f"Cannot export to {path}: name a .jsonl file.")


def _write_lines(records: Iterable[Json], path: Path) -> int:
    check_lines_path(path)
    lines = [encode_line(each) for each in records]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"".join(lines))
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}.") from None
    return len(lines)


def _write_table(
    rows: Mapping[int, Mapping[str, Any]], samples: Sequence[Sample], path: Path
) -> int:
    def lines() -> Iterator[Json]:
        for each in samples:
            outputs = None if each.prediction is None else readable(vars(each.prediction))
            inputs = readable(dict(rows[each.row]))
            yield {"inputs": inputs, "outputs": outputs, "result": _figures(each)}

    if path.suffix.lower() == ".jsonl":
        flat = ({**each.pop("result"), **each} for each in lines())
        return _write_lines(flat, path)
    export.check_export(path)
    export.export(lines, path, {})
    return len(samples)


def _figures(sample: Sample) -> Json:
    figures = {name: getattr(sample, name) for name in ("row", "model", "attempt", "error")}
    figures["confidence"] = sample.confidence
    figures["reward"] = readable(sample.reward)
    for prefix in "", "judge_":
        usage = getattr(sample, f"{prefix}usage")
        figures[f"{prefix}prompt_tokens"] = usage.prompt_tokens
        figures[f"{prefix}completion_tokens"] = usage.completion_tokens
        figures[f"{prefix}cost"] = usage.estimated_cost
        figures[f"{prefix}seconds"] = round(getattr(sample, f"{prefix}seconds"), 3)
    return figures
