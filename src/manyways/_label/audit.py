"""The statistics: which rows the expert audits, and where the ranking is cut.

The rows are ranked by confidence, and the expert answers a uniformly random sample of them. We walk
down the ranking, and cut just before the audit's (k + 1)th disagreement. The expert answers every
row from there on, so the file's errors are the wrong rows above the cut that the audit missed.

If the target allows b errors, it is missed only if the audit holds at most k of the ranking's first
b + k + 1 wrong rows. That chance is hypergeometric whatever the confidences are, and the audit is
large enough to keep it within 1 - certainty. This is "learn then test" (Angelopoulos et al.,
2021) with a fixed sequence, which needs no correction for the many cuts that it passes.

The proof needs only that the ranking does not depend on the draw. So a row's lot is a hash of the
seed and the row, which no rerun, failure or new row changes. Any other answer that the expert has
given can only remove an error, and never moves the cut.
"""

import hashlib
import math
from bisect import bisect_left
from collections.abc import Container, Sequence
from fractions import Fraction
from functools import partial
from statistics import NormalDist

# The test is exact for one look at one file, but people add rows and look again. A fifth of the
# risk is left unspent as a cushion, which costs the expert about one row in a hundred.
_RISK_SPENT = 0.8


class Audit:
    """The audit of one file. Rows are known by their index.

    Args:
        keys: A different name for each row, which it keeps from run to run.
        confidences: The confidence of each row, or None for one that must not be kept.
        target: The share of all rows that must have the expert's answer.
        certainty: The chance that they do.
        seed: It decides the draw, and the order of rows with equal confidence.

    Attributes:
        rows: The rows that are audited.
        ranking: The rows that have a confidence, surest first.
        allowed: The most errors that the target allows in the file.
        tolerated: The most disagreements that the audit may have above the cut.
        removed: The confidences of earlier disagreements whose rows have left the file.
    """

    def __init__(
        self,
        keys: Sequence[str],
        confidences: Sequence[float | None],
        target: float,
        certainty: float,
        seed: object,
    ) -> None:
        self.total = len(keys)
        self.confidences = confidences
        self.target = target
        self.certainty = certainty
        # As a fraction, since in floating point 1 - 0.9 is a little less than a tenth.
        self.allowed = math.floor(self.total * (1 - Fraction(str(target))))
        self.tolerated = _tolerated(self.allowed, certainty)
        # The draw takes one half of the hash and ties the other, so the two are independent.
        hashes = [hashlib.sha256(f"{seed} {key}".encode()).digest() for key in keys]
        self.rows = sorted(range(self.total), key=lambda row: hashes[row][:16])[: self._size()]
        self._audited = set(self.rows)
        self._places = sorted(
            (-confidence, hashes[row][16:], row)
            for row, confidence in enumerate(confidences)
            if confidence is not None
        )
        self.ranking = [row for _, _, row in self._places]
        self.removed: list[float] = []

    def __contains__(self, row: object) -> bool:
        return row in self._audited

    @property
    def smallest(self) -> int:
        """The fewest rows from which a sample with no disagreement could show the target."""
        return math.ceil(math.log(1 - self.certainty) / math.log(self.target))

    def disagreements(self, wrong: Container[int]) -> list[int]:
        """The places in the ranking of the audited rows that are wrong."""
        places = [place for place, row in enumerate(self.ranking) if row in wrong and row in self]
        places += [bisect_left(self._places, (-confidence,)) for confidence in self.removed]
        return sorted(places)

    def cut(self, wrong: Container[int]) -> int:
        """How many rows of the ranking are above the cut. More wrong rows make it fewer."""
        places = self.disagreements(wrong)
        if len(places) > self.tolerated:
            return places[self.tolerated]
        return len(self.ranking)

    def for_expert(self, wrong: Container[int]) -> list[int]:
        """The audit, and then the rows below the cut, least sure first."""
        below = [row for row, confidence in enumerate(self.confidences) if confidence is None]
        below += reversed(self.ranking[self.cut(wrong) :])
        return [*self.rows, *(row for row in below if row not in self)]

    def most_errors(self, found: int) -> int:
        """The most errors that are left above a cut, if the audit has found this many there."""
        size = len(self.rows)
        return bisect_left(range(self.total - size), True, key=partial(self._holds, size, found))

    def _size(self) -> int:
        is_enough = partial(self._holds, found=self.tolerated, errors=self.allowed)
        enough = bisect_left(range(self.total), True, key=is_enough)
        return min(self.total, max(enough, self.smallest))

    def _holds(self, size: int, found: int, errors: int) -> bool:
        """Whether an audit of this size seldom finds so few, and yet misses more than `errors`."""
        if errors >= self.total - size:
            return True
        wrong = min(self.total, errors + found + 1)
        chance = sum(_hypergeometric(hits, self.total, wrong, size) for hits in range(found + 1))
        return chance <= _RISK_SPENT * (1 - self.certainty)


def _tolerated(allowed: int, certainty: float) -> int:
    """A larger audit allows a bolder cut, but costs more rows.

    The margin that the cut must leave falls with the square root of the audit's size, so the best
    size grows with the file to the power of 2/3. Any number would be valid here, and the result
    changes little between half and twice this one.
    """
    margin = max(0.0, NormalDist().inv_cdf(certainty))
    return round(math.pow(allowed * margin / 10, 2 / 3))


def _hypergeometric(hits: int, total: int, marked: int, drawn: int) -> float:
    """The chance that a draw without replacement holds exactly this many of the marked."""
    ways = _log_choose(marked, hits) + _log_choose(total - marked, drawn - hits)
    return math.exp(ways - _log_choose(total, drawn))


def _log_choose(n: int, k: int) -> float:
    if not 0 <= k <= n:
        return -math.inf
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
