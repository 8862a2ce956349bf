"""A pool as fine-tuning data, as preference pairs, and as a table."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .._datasets import export
from .._datasets.journal import encode_line
from .._errors import ConfigurationError, Error
from .._protocols import Json
from .._text import to_json
from .._values import readable
from .records import Sample


def chats(samples: Sequence[Sample], min_reward: float | None) -> Iterator[Json]:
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
                yield each.prompt | {"messages": [*each.prompt["messages"], each.reply]}


def pairs(samples: Sequence[Sample], min_reward: float | None) -> Iterator[Json]:
    least = -math.inf if min_reward is None else min_reward
    for group in _grouped(samples, lambda each: id(each.prompt), judged=True):
        best = group[0]
        worst = group[-1]
        if best.prompt and _reward(best) > _reward(worst) and _reward(best) >= least:
            tools = {"tools": best.prompt["tools"]} if "tools" in best.prompt else {}
            prompt = best.prompt["messages"]
            yield {"prompt": prompt, "chosen": [best.reply], "rejected": [worst.reply], **tools}


def _grouped(
    samples: Sequence[Sample], key: Callable[[Sample], int], judged: bool
) -> Iterator[list[Sample]]:
    """The different whole replies, in groups, each from the highest reward to the lowest."""
    different: dict[tuple[int, str], Sample] = {}
    for each in samples:
        if each.reply and (each.reward is not None or not judged):
            # Each tool call has an id of its own, which does not make it another reply.
            calls = [call["function"] for call in each.reply.get("tool_calls", ())]
            text = (each.reply["content"] or "").strip()
            if text or calls:
                # The pool holds each prompt once, so equal prompts are one object.
                different.setdefault((id(each.prompt), to_json([text, calls])), each)
    groups = defaultdict[int, list[Sample]](list)
    for each in different.values():
        groups[key(each)].append(each)
    for group in groups.values():
        yield sorted(group, key=_reward, reverse=True)


def _reward(sample: Sample) -> float:
    return sample.reward or 0.0


def write_lines(records: Iterable[Json], path: Path) -> int:
    if path.suffix.lower() != ".jsonl":
        raise ConfigurationError(f"Cannot export to {path}: name a .jsonl file.")
    lines = [encode_line(each) for each in records]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"".join(lines))
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}.") from None
    return len(lines)


def write_table(
    rows: Mapping[int, Mapping[str, Any]], samples: Sequence[Sample], path: Path
) -> int:
    def lines() -> Iterator[Json]:
        for each in samples:
            outputs = None if each.prediction is None else readable(vars(each.prediction))
            inputs = readable(dict(rows[each.row]))
            yield {"inputs": inputs, "outputs": outputs, "result": _figures(each)}

    if path.suffix.lower() == ".jsonl":
        flat = ({**each.pop("result"), **each} for each in lines())
        return write_lines(flat, path)
    export.check_export(path)
    export.export(lines, path, {})
    return len(samples)


def _figures(sample: Sample) -> Json:
    figures = {name: getattr(sample, name) for name in ("row", "model", "attempt", "error")}
    figures["reward"] = readable(sample.reward)
    for prefix in "", "judge_":
        usage = getattr(sample, f"{prefix}usage")
        figures[f"{prefix}prompt_tokens"] = usage.prompt_tokens
        figures[f"{prefix}completion_tokens"] = usage.completion_tokens
        figures[f"{prefix}cost"] = usage.estimated_cost
        figures[f"{prefix}seconds"] = round(getattr(sample, f"{prefix}seconds"), 3)
    return figures
