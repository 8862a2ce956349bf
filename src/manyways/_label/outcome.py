"""What a labelling has come to, and its report: the guarantee, the cost and what is left to do."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from .._datasets.row_call import details_of, was_cut_short
from .._errors import InProgress, Paused
from .._experiments.plot import Mark, Point
from .._experiments.report import Block, Document, Heading, Notes, Paragraph, Plot, Table
from .._modules.module import Module
from .._result import Result
from .._text import error_text, one_line
from .._usage import Usage, add_up, dollars
from .audit import Audit
from .sheet import Sheet

# A saving below this share of the rows or the dollars is hardly worth the trouble.
_LITTLE = 0.1
_NUMBERS_SHOWN = 5
# The plot goes on until the audit has this many times the disagreements that the cut allows.
_PLOTTED = 3


@dataclass(kw_only=True)
class Outcome:
    """Rows are known by their index. Read the cached properties only once the expert is done."""

    cheap: Module
    expert: Module | Sheet
    cheap_name: str
    expert_name: str
    audit: Audit
    # The cheap module's result for each row.
    proposals: list[Result]
    # Whether this run has drawn a new audit, and whether there is a checkpoint.
    is_redrawn: bool
    is_saved: bool
    # The expert's result for each row that it was given, and those of them that it did answer.
    answers: dict[int, Result] = field(default_factory=dict)
    answered: set[int] = field(default_factory=set)
    # The audited rows on which the two disagree.
    wrong: set[int] = field(default_factory=set)
    # The number of each row's line in the sheet, and how many of its lines are of no row.
    sheet_rows: dict[int, int] = field(default_factory=dict)
    unmatched: int = 0
    input_file: Path | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    def keep(self, index: int, result: Result) -> None:
        """Take the expert's result for a row, unless it has an answer already."""
        if index in self.answered:
            return
        earlier = self.answers.get(index)
        usage = add_up([earlier.usage, result.usage]) if earlier else result.usage
        self.answers[index] = replace(result, index=index, usage=usage)
        if result.error is None and not was_cut_short(result):
            self.answered.add(index)

    def wanted(self) -> list[int]:
        """The rows that the expert is so far known to have to answer."""
        if isinstance(self.expert, Sheet) and not self.answered.issuperset(self.audit.rows):
            return self.audit.rows
        return self.audit.for_expert(self.wrong)

    @cached_property
    def is_ranked(self) -> bool:
        """The ranking is not known until the cheap module is done with every row."""
        return not any(map(is_unfinished, self.proposals))

    @cached_property
    def waiting(self) -> list[int]:
        """The rows that must be answered before anything more can be said."""
        if not self.is_ranked:
            return [result.index for result in self.proposals if is_unfinished(result)]
        return [index for index in self.wanted() if index not in self.answered]

    @cached_property
    def is_audited(self) -> bool:
        return self.is_ranked and self.answered.issuperset(self.audit.rows)

    @cached_property
    def cut(self) -> int:
        return self.audit.cut(self.wrong)

    @cached_property
    def threshold(self) -> float | None:
        if not self.is_audited:
            return None
        ranking = self.audit.ranking
        if self.audit.total < self.audit.smallest:
            return 1.0
        if self.cut == len(ranking):
            return 0.0
        return self.audit.confidences[ranking[self.cut]]

    @cached_property
    def kept(self) -> int:
        """The rows that have the cheap answer, and that the expert has not been asked about."""
        return self.audit.total - len(self.answered.union(self.waiting))

    @cached_property
    def cheap_usage(self) -> Usage:
        return add_up(result.usage for result in self.proposals)

    @cached_property
    def expert_usage(self) -> Usage:
        return add_up(result.usage for result in self.answers.values())

    @cached_property
    def usage(self) -> Usage:
        return add_up([self.cheap_usage, self.expert_usage])

    @cached_property
    def expert_only_cost(self) -> float | None:
        """The audit is a random sample, so its mean cost stands for every row's."""
        if not self.is_audited or self.usage.unpriced:
            return None
        cost = add_up(self.answers[row].usage for row in self.audit.rows).estimated_cost
        return cost * self.audit.total / len(self.audit.rows) if cost else None

    @cached_property
    def dollars_saved(self) -> float | None:
        """As a share of asking the expert about every row."""
        if self.waiting or not self.expert_only_cost:
            return None
        return 1 - (self.usage.estimated_cost or 0) / self.expert_only_cost

    @cached_property
    def tried(self) -> list[Result]:
        """The results of the waiting rows, for those that have been tried."""
        results = self.answers if self.is_ranked else dict(enumerate(self.proposals))
        return [results[row] for row in self.waiting if row in results]


def is_unfinished(result: Result) -> bool:
    return was_cut_short(result) or isinstance(result.error, Paused | InProgress)


def headline(outcome: Outcome) -> str:
    audit = outcome.audit
    if outcome.waiting:
        verb = "is" if len(outcome.waiting) == 1 else "are"
        return f"Nothing is guaranteed yet: {_rows(len(outcome.waiting))} {verb} waiting."
    if not outcome.kept:
        return f"Every one of the {_rows(audit.total)} has the answer of {outcome.expert_name}."
    return (
        f"With {_percent(audit.certainty)} certainty, at least {_percent(audit.target)} of the "
        f"{_rows(audit.total)} have the answer that {outcome.expert_name} would give."
    )


def document(outcome: Outcome) -> Document:
    summary = _next_step(outcome) if outcome.waiting else _verdict(outcome)
    blocks: list[Block] = [Paragraph(summary), Table(_table(outcome))]
    if outcome.is_audited and outcome.audit.total > len(outcome.audit.rows):
        blocks.append(_plot(outcome))
    if notes := list(_notes(outcome)):
        blocks += [Heading("Notes"), Notes(notes)]
    return Document(headline(outcome), blocks)


def _next_step(outcome: Outcome) -> str:
    again = "run this again" if outcome.is_saved else "run this again, with a checkpoint"
    errors = [result.error for result in outcome.tried if result.error]
    if any(map(was_cut_short, outcome.tried)):
        return f"The budget ran out. To go on, {again}."
    if any(isinstance(error, Paused) for error in errors):
        return f"Some rows are paused before a tool call. To go on, {again}, and give decisions."
    if errors or not isinstance(outcome.expert, Sheet):
        who = outcome.expert_name if outcome.is_ranked else outcome.cheap_name
        first = one_line(error_text(errors[0]), 200).rstrip(".")
        return (
            f"{who} failed on {_listed('index', 'indices', outcome.waiting)}, first with {first}. "
            f"To retry, {again}. If a row can never be answered, mend it or take it out."
        )
    numbers = [outcome.sheet_rows[row] for row in outcome.waiting]
    steps = (
        f"In {outcome.expert.path}, look at {_listed('row', 'rows', numbers)}. Correct what is "
        "wrong, and put an x in the column 'checked' of every row, right or wrong. Then save it, "
        "close it, and run this again."
    )
    if outcome.is_audited:
        return f"The audit is done, and these are the last rows to check. {steps}"
    if len(outcome.audit.rows) == outcome.audit.total:
        return f"{steps} The file is too small for an audit, so these are all its rows."
    return f"{steps} These rows are a random audit, which decides how many more must be checked."


def _verdict(outcome: Outcome) -> str:
    """What was saved. If that is little or nothing, also what would help."""
    audit = outcome.audit
    if len(audit.rows) == audit.total:
        return (
            f"Nothing was saved. No sample of so few rows can show {_percent(audit.target)} with "
            f"{_percent(audit.certainty)} certainty, so the expert answered them all. It takes "
            f"more than {_rows(audit.smallest)}, or a lower target."
        )
    spared = outcome.kept / audit.total
    saved = outcome.dollars_saved
    said = f"The expert was spared {spared:.0%} of the rows"
    if not outcome.kept:
        said = "Nothing was saved."
    elif saved is None:
        said += "."
    elif saved > 0:
        said += f", which saved {saved:.0%} of the cost."
    else:
        said += ", but nothing was saved: asking it about every row would have cost no more."
    if spared < _LITTLE and 2 * len(audit.rows) > audit.total:
        return f"{said} The audit took most of so small a file. Try more rows or a lower target."
    if spared < _LITTLE:
        return (
            f"{said} The cheap answers are wrong too often, even where they are surest. Try a "
            "stronger cheap model, clearer instructions or a lower target. If the answers differ "
            "only in their wording, give the output a Literal type, or pass a key."
        )
    if saved is not None and saved < _LITTLE:
        return f"{said} Try a cheaper model, fewer attempts for each row, or a lower target."
    return said


def _table(outcome: Outcome) -> list[list[str]]:
    audit = outcome.audit

    def line(name: str, rows: int, usage: Usage | None = None) -> list[str]:
        cost = dollars(usage) if usage and (usage.requests or usage.cost) else ""
        return [name, f"{rows:,}", f"{rows / audit.total:.0%}", cost]

    audited = len(outcome.answered.intersection(audit.rows))
    kept = "Kept from" if outcome.is_audited else "Proposed by"
    lines = [
        ["", "Rows", "Share", "Cost"],
        line(f"{kept} {outcome.cheap_name}", outcome.kept, outcome.cheap_usage),
        line(f"Answered by {outcome.expert_name}", len(outcome.answered), outcome.expert_usage),
    ]
    if outcome.answered:
        lines.append(line("  in the random audit", audited))
        lines.append(line("  for low confidence", len(outcome.answered) - audited))
    if outcome.waiting:
        lines.append(line("Waiting", len(set(outcome.waiting) - outcome.answered)))
    lines.append(line("In all", audit.total, outcome.usage))
    if outcome.expert_only_cost:
        cost = dollars(Usage(cost=outcome.expert_only_cost))
        lines.append([f"Asking {outcome.expert_name} about every row", "", "", f"about {cost}"])
    if not any(cost for *_, cost in lines[1:]):
        return [each[:-1] for each in lines]
    return lines


def _notes(outcome: Outcome) -> Iterator[str]:
    audit = outcome.audit
    if outcome.is_redrawn:
        yield "The cheap program has changed, so a new audit was drawn. Earlier answers stand."
    if outcome.is_audited:
        yield (
            f"The expert disagreed with {len(outcome.wrong):,} of the {_rows(len(audit.rows))} in "
            f"the audit. {_cut(outcome)}".rstrip()
        )
    if outcome.unmatched:
        yield f"The input has lost or changed {_rows(outcome.unmatched)} of the sheet."
    if audit.removed:
        yield (
            f"The cut also counts {_rows(len(audit.removed))} of an earlier audit, which left the "
            "file without the expert's agreement."
        )
    errors = [result.error for result in outcome.proposals if result.error]
    if errors and outcome.is_ranked:
        yield (
            f"{outcome.cheap_name} failed on {_rows(len(errors))}. The expert gets those. The "
            f"first error was {one_line(error_text(errors[0]), 200)}"
        )
    if stand_ins := sum(_is_from_fallback(outcome.answers[row]) for row in outcome.answered):
        yield (
            f"The expert's fallback answered {_rows(stand_ins)} in its place, and those answers "
            "count as right too."
        )
    if outcome.kept and not outcome.waiting:
        yield (
            "The guarantee is about the file as a whole. It counts the expert as right, and says "
            "nothing of any one row or of a rare label."
        )


def _is_from_fallback(result: Result) -> bool:
    return any(call.fallback and call.status == "completed" for call in details_of(result).calls)


def _cut(outcome: Outcome) -> str:
    audit = outcome.audit
    if len(audit.rows) == audit.total:
        return ""
    if outcome.cut == len(audit.ranking):
        return "That is few enough to keep the cheap answers at any confidence."
    assert outcome.threshold is not None
    return f"The cut is at a confidence of {_confidence(outcome.threshold)}."


def _plot(outcome: Outcome) -> Plot:
    """Both lines step up at each disagreement that the audit found."""
    audit = outcome.audit
    size = len(audit.rows)
    percent = 100 / audit.total
    places = audit.disagreements(outcome.wrong)
    ends = [*places, len(audit.ranking)][: _PLOTTED * (audit.tolerated + 1)]
    estimate: list[Point] = []
    bound: list[Point] = []
    start = 0
    for found, end in enumerate(ends):
        likely = found * (audit.total - size) / size
        for x in start * percent, end * percent:
            estimate.append((x, likely * percent))
            bound.append((x, audit.most_errors(found) * percent))
        start = end
    allowed = 100 * (1 - audit.target)
    cut = outcome.cut * percent
    most = f"At most, with {_percent(audit.certainty)} certainty"
    marks = [
        Mark("dot", 2, f"The cut: {_rows(outcome.cut)}", [(cut, 0), (cut, allowed)]),
        Mark("dashed", None, f"The target allows {allowed:.6g}%", [(0, allowed), (100, allowed)]),
        Mark("line", 0, "Estimated from the audit", estimate),
        Mark("line", 1, most, bound),
    ]
    return Plot(
        title="Errors against rows kept",
        caption="The more of the cheap answers are kept, the more errors are left in the file. The "
        "cut keeps the upper line within the target. Audited rows above the cut have the "
        "expert's answer.",
        marks=marks,
        x_label="Rows above the cut, surest first (% of the file)",
        y_label="Errors left (% of the file)",
        legend=["Estimated from the audit", most],
    )


def _confidence(value: float) -> str:
    """With enough digits to tell it from 1, near which most confidences lie."""
    nines = 0 if value >= 1 else math.floor(-math.log10(1 - value))
    return f"{value:.{min(nines, 12) + 2}f}"


def _percent(share: float) -> str:
    return f"{100 * share:.10g}%"


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def _listed(one: str, many: str, numbers: list[int]) -> str:
    """Such as "rows 2 to 90, 95"."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    parts = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    text = ", ".join(parts[:_NUMBERS_SHOWN])
    if rest := sum(map(len, runs[_NUMBERS_SHOWN:])):
        text += f" and {rest:,} more"
    return f"{one if len(numbers) == 1 else many} {text}"
