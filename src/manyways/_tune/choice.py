"""Choosing among many settings, without being fooled by the one that was lucky."""

import math
from dataclasses import dataclass

import numpy as np

from .replay import Array

_FOLDS = 10
_SPLITS = 5
# With fewer rows, even an interval is not to be trusted.
ENOUGH_ROWS = 30
# A difference of this many standard errors is found four times in five, at 95% confidence.
_DETECTABLE = 2.8


@dataclass(frozen=True)
class Contest:
    """The settings that the limits allow, from cheapest to most costly, with each row's score."""

    scores: Array
    min_score: float | None

    def winner(self, rows: Array | slice = slice(None)) -> int:
        scores = self.scores[:, rows]
        means = scores.mean(1)
        top = int(means.argmax())
        if self.min_score is not None:
            return int((means >= min(self.min_score, means[top])).argmax())
        gaps = scores[top] - scores
        errors = gaps.std(1) / math.sqrt(max(1, gaps.shape[1] - 1))
        return int((means[top] - means <= errors + 1e-12).argmax())

    def held_out_scores(self) -> Array:
        """Each row's score under the setting that the other rows would have chosen."""
        count = self.scores.shape[1]
        if count < 2:
            return np.array(self.scores[self.winner()])
        total = np.zeros(count)
        random = np.random.default_rng(0)
        for _ in range(_SPLITS):
            folds = random.permutation(count) % _FOLDS
            for fold in range(min(count, _FOLDS)):
                total[folds == fold] += self.scores[self.winner(folds != fold), folds == fold]
        return total / _SPLITS


def rows_needed(gains: Array) -> int:
    """About how many rows it takes to show a gain of this size, to two digits."""
    gain = max(abs(float(gains.mean())), 0.01 * float(np.abs(gains).max()))
    needed = (_DETECTABLE * float(gains.std()) / gain) ** 2 if gain else 0
    return int(float(f"{max(ENOUGH_ROWS, 2 * len(gains), needed):.2g}"))
