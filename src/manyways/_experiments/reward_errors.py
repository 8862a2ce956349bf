"""How far to trust a reward: how often it disagrees with the metric, and on which rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._datasets.summary import share_interval
from .._engine.reward import reaches
from .._prompting.messages import as_text, show
from .._runtime.row import find_column
from .._text import one_line, shorten
from .grading import NO_GRADE, Array, Graded
from .plans import thresholds
from .pool_file import Sample
from .report import Block, Examples, Heading, Paragraph, Table


@dataclass(frozen=True, kw_only=True)
class ErrorRates:
    """How often the reward, or one of its checks, was wrong about a pool's samples.

    A rate and its 95% interval are None if the pool has no answer of that kind.

    Attributes:
        check: A check of a `Judge`, or a threshold such as "reward at least 0.8".
        wrong: How many wrong answers it judged.
        false_pass: The share of those that it passed.
        false_pass_interval: Its interval, which allows for a row's samples being alike.
        right: How many right answers it judged.
        false_fail: The share of those that it failed.
        false_fail_interval: Its interval.
    """

    check: str
    wrong: int
    false_pass: float | None
    false_pass_interval: tuple[float, float] | None
    right: int
    false_fail: float | None
    false_fail_interval: tuple[float, float] | None


class Miss(NamedTuple):
    """A row on which the reward preferred a wrong answer, in words."""

    row: int
    model: str
    question: str
    picked: str
    right: str
    is_tie: bool


def error_rates(graded: Graded) -> list[ErrorRates]:
    """An answer is right if it scores 1, so a metric on another scale gives no rates."""
    grades = np.hstack([columns.grade for columns in graded.columns.values()])
    rewards = np.hstack([columns.reward for columns in graded.columns.values()])
    scores = graded.grader.scores()[grades]
    judged = (grades != NO_GRADE) & ~np.isnan(rewards)
    is_share = scores.min() >= 0 and scores.max() <= 1
    is_pass_or_fail = (scores == 1).any() or not scores.any()
    if not (judged.any() and is_share and is_pass_or_fail):
        return []

    def rates(check: str, known: Array, passed: Array) -> ErrorRates:
        wrong = judged & known & (scores < 1)
        right = judged & known & (scores == 1)
        false_pass, false_pass_interval = _rate(wrong & passed, wrong)
        false_fail, false_fail_interval = _rate(right & ~passed, right)
        return ErrorRates(
            check=check,
            wrong=int(wrong.sum()),
            false_pass=false_pass,
            false_pass_interval=false_pass_interval,
            right=int(right.sum()),
            false_fail=false_fail,
            false_fail_interval=false_fail_interval,
        )

    lines = [
        [each.checks or {} for samples in across for each in samples]
        for across in zip(*graded.samples.values(), strict=True)
    ]
    checks = dict.fromkeys(check for line in lines for met in line for check in met)
    found = []
    # A reward that gave every sample the same has no threshold that `tune` would try.
    for level in thresholds(np.unique(rewards[judged]).tolist()) or [1.0]:
        found.append(rates(f"reward at least {level:g}", judged, reaches(rewards, level)))
    for check in checks:
        verdicts = np.array([[met.get(check) for met in line] for line in lines], float)
        found.append(rates(check, ~np.isnan(verdicts), verdicts == 1))
    # The reward of a judge with one check is that check.
    is_one_check = len(checks) == 1 and np.isin(rewards[judged], (0, 1)).all()
    return found[1:] if is_one_check and found[0].wrong == found[1].wrong else found


def _rate(errors: Array, cases: Array) -> tuple[float | None, tuple[float, float] | None]:
    """The share of the cases that are errors, with a line for each row.

    A judge that is fooled by a row is fooled by most of its samples. So Wilson's interval is for
    the number of independent cases that would have the variance that the rows show.
    """
    sizes = cases.sum(1)
    total = int(sizes.sum())
    if not total:
        return None, None
    share = float(errors.sum() / total)
    # There are this many independent cases even if a row's samples always agree.
    fewest = total**2 / float((sizes**2).sum())
    spread = float(((errors.sum(1) - share * sizes) ** 2).sum())
    # The rows may happen to lack one that is all errors, or all free of them, so one is added.
    spread += (total / fewest * max(share, 1 - share)) ** 2
    independent = min(total, max(fewest, share * (1 - share) * total**2 / spread))
    return share, share_interval(share, independent)


def misses(graded: Graded) -> list[Miss]:
    """The rows on which a sample with the highest reward scored less than some other sample."""
    found = []
    values = graded.grader.scores()
    for name, columns in graded.columns.items():
        for line, samples in enumerate(graded.samples[name]):
            scores = values[columns.grade[line]]
            rewards = columns.reward[line]
            if np.isnan(rewards).all():
                continue
            picked = int(np.nanargmax(rewards))
            right = int(np.lexsort((np.nan_to_num(rewards, nan=-np.inf), scores))[-1])
            if scores[picked] >= scores[right] or samples[right].prediction is None:
                continue
            row = graded.pool.rows[graded.rows[line]]
            shown = [find_column(each, row) for each in graded.pool.programs[name].inputs or row]
            miss = Miss(
                row=graded.rows[line],
                model=name,
                question=one_line("; ".join(show(row[each]) for each in shown if each), 300),
                picked=_answer(samples[picked]),
                right=_answer(samples[right]),
                is_tie=rewards[picked] == rewards[right],
            )
            found.append(miss)
    return sorted(found, key=lambda miss: miss.is_tie)


def _answer(sample: Sample) -> str:
    outputs = vars(sample.prediction)
    text = show(outputs["answer"]) if "answer" in outputs else as_text(sample.prediction)
    reward = "no reward" if sample.reward is None else f"reward {sample.reward:.3g}"
    return f"{one_line(text, 200) or 'no answer'} ({reward})"


def blocks(rates: list[ErrorRates], missed: list[Miss], several_models: bool) -> Iterator[Block]:
    """This part of the report."""
    if rates or missed:
        yield Heading("Where the reward was wrong")
    if rates:
        yield Paragraph(
            f"The reward judged {rates[0].wrong:,} wrong answers and {rates[0].right:,} right "
            "ones. Its mistakes, with 95% intervals:"
        )
        lines = [["Check", "Passed a wrong answer", "Failed a right answer"]]
        for each in rates:
            passed = _in_words(each.false_pass, each.false_pass_interval)
            failed = _in_words(each.false_fail, each.false_fail_interval)
            lines.append([shorten(" ".join(each.check.split()), 48), passed, failed])
        yield Table(lines)
    if missed:
        rows = len({miss.row for miss in missed})
        yield Paragraph(
            f"On {rows:,} of the rows, a wrong answer had the highest reward or tied for it. "
            "For example:"
        )
        lines = [["Row", "Question", "Picked", "Right"]]
        for miss in missed:
            row = f"{miss.row}, {miss.model}" if several_models else str(miss.row)
            lines.append([row, miss.question, miss.picked, miss.right])
        yield Examples(lines)


def _in_words(share: float | None, interval: tuple[float, float] | None) -> str:
    if share is None or interval is None:
        return "unknown"
    return f"{share:.1%} ({interval[0]:.0%} to {interval[1]:.0%})"
