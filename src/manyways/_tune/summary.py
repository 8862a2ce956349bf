"""What a report says, in the words and figures that the terminal and the page share."""

import math

from .._compare.table import figure
from .._datasets.summary import t_interval
from .._text import one_line
from .choice import ENOUGH_ROWS, rows_needed
from .replay import Array
from .results import Miss, Results, Setting

_STEPS_SHOWN = 6


class Summary:
    def __init__(
        self,
        results: Results,
        settings: list[Setting],
        frontier: list[Setting],
        winner: int,
        held_out: Array,
    ) -> None:
        self.results = results
        self.settings = settings
        self.frontier = frontier
        self.choice = results.setting(winner, held_out)
        self.chosen = settings[winner]
        self._held_out = held_out
        self._singles = {s.model: i for i, s in enumerate(settings) if s.strategy == "once"}
        # Dollars are shown for 1,000 calls, since one call costs a fraction of a cent.
        in_dollars = results.unit == "dollars"
        self.calls = 1000 if in_dollars else 1
        self.cost_name = (
            "Dollars for 1,000 calls" if in_dollars else f"{results.unit.title()} a call"
        )
        self.scale = 100 if results.is_share else 1

    def heading(self) -> str:
        drawn = ", ".join(f"{max(ks)} of {name}" for name, ks in self.results.ceilings.items())
        rows = self.results.scores.shape[1]
        return f"{len(self.settings):,} settings on {rows:,} rows. Samples for each row: {drawn}."

    def recommendation(self) -> str:
        choice = self.choice
        single = self.settings[self._singles[self.choice.model]]
        price = f"{figure(choice.cost)} {self.results.unit} a call"
        if self.calls > 1:
            dollars = self.calls * choice.cost
            price = f"${f'{dollars:,.2f}' if dollars >= 1 else figure(dollars)} for 1,000 calls"
        score = self.score(choice.score)
        said = f'Use "{choice.label}", which should score {score} on new rows, at {price}'
        if choice.strategy == "once":
            return f"{said}, since nothing else that is allowed is clearly better."
        gain = self._gain(self._held_out - self.results.scores[self._singles[choice.model]])
        times = f", for {choice.cost / single.cost:.1f} times the cost" if single.cost else ""
        return f"{said}: {gain} over one call of {choice.model}{times}."

    def score(self, value: float, digits: int = 1) -> str:
        return f"{value:.{digits}%}" if self.results.is_share else f"{value:,.{digits + 2}f}"

    def _gain(self, gains: Array) -> str:
        low, high = t_interval(gains.tolist())
        mean = self.scale * gains.mean()
        half = self.scale * (high - low) / 2
        digits, unit = (1, " points") if self.results.is_share else (3, "")
        spread = f" ± {half:.{digits}f}" if math.isfinite(half) else ""
        return f"{mean:+.{digits}f}{spread}{unit}"

    def shown(self) -> list[Setting]:
        """The choice, the single calls, and the frontier in steps of about equal score."""
        first = self.frontier[0].score
        last = self.frontier[-1].score
        steps = [first + (last - first) * k / _STEPS_SHOWN for k in range(_STEPS_SHOWN, 0, -1)]
        reaching = [next(s for s in self.frontier if s.score >= step - 1e-9) for step in steps]
        singles = [self.settings[index] for index in self._singles.values()]
        return list(dict.fromkeys([self.chosen, *singles, *reaching, *self.faster()]))

    def faster(self) -> list[Setting]:
        """The quickest setting with the very score of the choice, if that is much quicker."""
        same = [each for each in self.settings if each.score == self.chosen.score]
        quickest = min(same, key=lambda each: each.seconds)
        return [quickest] if quickest.seconds < 0.8 * self.chosen.seconds - 0.01 else []

    def table(self) -> list[list[str]]:
        cost = "$/1,000 calls" if self.calls > 1 else self.results.unit.title()
        lines = [["Setting", "Score", "95% interval", cost, "Samples", "Seconds"]]
        for each in sorted(self.shown(), key=lambda each: each.cost):
            interval = " to ".join(self.score(end, digits=0) for end in each.interval)
            spent = (
                figure(self.calls * each.cost),
                f"{each.samples:.1f}",
                f"{each.seconds:.{2 if each.seconds < 10 else 0}f}",
            )
            mark = " (chosen)" if each is self.chosen else ""
            lines.append([each.label + mark, self.score(each.score), interval, *spent])
        return lines

    def ceilings(self) -> str:
        tops = [
            f"pass@{max(ks)} of {name} is {self.score(ks[max(ks)][1])}"
            for name, ks in self.results.ceilings.items()
        ]
        return f"The ceiling, if the best sample were always picked: {', '.join(tops)}."

    def notes(self) -> list[str]:
        notes = [*self._too_few(), *self.results.notes]
        if self.score(self.choice.score) != self.score(self.chosen.score):
            notes.append(
                "The best of many settings looks better than it is. So the recommendation's score "
                "is cross-validated: each row is scored by the setting that the other rows chose."
            )
        return notes

    def _too_few(self) -> list[str]:
        scores = self.results.scores
        means = scores.mean(1)
        rows = scores.shape[1]
        single = max(self._singles.values(), key=lambda index: means[index])
        others = [index for index in range(len(means)) if index != single]
        gains = scores[max(others, key=lambda index: means[index], default=single)] - scores[single]
        low, high = t_interval(gains.tolist())
        if rows >= ENOUGH_ROWS and not low < 0 < high:
            return []
        return [
            f"Too few rows to tell whether any setting beats '{self.settings[single].label}'. On "
            f"{rows:,} rows, the highest of them differs by {self._gain(gains)}. It would take "
            f"about {rows_needed(gains):,} rows to show a real difference of that size."
        ]

    def misses(self, most: int) -> tuple[str, list[list[str]]]:
        """A sentence about the reward's mistakes, and a line for each of the first few."""
        misses = self.results.misses
        rows = len({miss.row for miss in misses})
        said = f"On {rows:,} of the rows, a wrong answer had the highest reward or tied for it."
        if len(misses) > most:
            said += f" Here are {most}."
        return said, [self._miss(miss) for miss in misses[:most]]

    def _miss(self, miss: Miss) -> list[str]:
        answers = []
        for text, reward in miss.picked, miss.right:
            given = "no reward" if reward is None else f"reward {reward:.3g}"
            answers.append(f"{one_line(text, 200) or 'no answer'} ({given})")
        model = f", {miss.model}" if len(self._singles) > 1 else ""
        return [f"{miss.row}{model}", one_line(miss.question, 300), *answers]
