"""Pool: the samples that `sample` drew."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from .._checks import number, one_of
from .._errors import ConfigurationError
from .._files import refuse_to_overwrite
from .._usage import Usage, add_up, dollars
from . import exports
from .records import Program, Sample, as_judged_by, awaits_reward
from .store import Store


class Pool:
    """Many samples for each row. `sample` draws one, and `Pool.load` reads one from its file.

    Attributes:
        rows: The rows, by their position among those given to `sample`.
        samples: Every attempt, failures included, in order of row, model and attempt.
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

        Training data leaves out duplicates, failures and replies that were cut off.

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
            return exports.write_table(self.rows, self.samples, path)
        examples = exports.chats if kind == "chat" else exports.pairs
        return exports.write_lines(examples(self.samples, min_reward), path)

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
