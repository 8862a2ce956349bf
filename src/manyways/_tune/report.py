"""Report: what `tune` found, and the setting to choose."""

import json
import math
import os
from dataclasses import fields
from pathlib import Path

import numpy as np

from .._checks import number
from .._compare.comparison import check_suffix
from .._errors import ConfigurationError
from .._files import write_report
from .._observe.markup import in_frame
from .._text import printable
from . import page, text
from .choice import Contest
from .results import Results, Setting
from .summary import Summary

FORMAT = 1


class Report:
    """Each setting's score, cost and time. Print it, show it in a notebook, or `save` it.

    Attributes:
        settings: Every setting that was tried.
        frontier: Those that no other beats on both score and cost, from the cheapest up.
        unit: What costs are in: "dollars"; or without prices "tokens", or else "samples".
        pass_at_k: For each model and k, the score if the best of k samples were always picked.
            That takes knowing the right answer, so it is a ceiling and not a setting.
        notes: What to bear in mind, such as that there are too few rows.
    """

    def __init__(self, results: Results, **limits: float | None) -> None:
        self._results = results
        self.unit = results.unit
        self.settings = [results.setting(i, scores) for i, scores in enumerate(results.scores)]
        self.pass_at_k = {
            model: {k: score for k, (_, score) in ceiling.items()}
            for model, ceiling in results.ceilings.items()
        }
        # Rounded, so that a difference in the last bit does not put one before a simpler one.
        ranks = [(float(f"{each.cost:.9g}"), -round(each.score, 9)) for each in self.settings]
        self._by_cost = sorted(range(len(ranks)), key=ranks.__getitem__)
        self.frontier: list[Setting] = []
        for each in (self.settings[index] for index in self._by_cost):
            if not self.frontier or each.score > self.frontier[-1].score + 1e-9:
                self.frontier.append(each)
        self._summary = self._choose(**limits)
        self.notes = self._summary.notes()

    def best(
        self,
        *,
        max_cost: float | None = None,
        min_score: float | None = None,
        max_seconds: float | None = None,
    ) -> Setting:
        """The cheapest setting within one paired standard error of the best that the limits allow.

        The best of many settings looks better than it is. So the result's `score` is that of the
        whole choice, cross-validated, and may be lower than the same setting's in `settings`.

        Args:
            max_cost: The most that a call may cost on average, in the report's `unit`.
            min_score: Return the cheapest setting that reaches this score.
            max_seconds: The most time that a call may take on average.
        """
        return self._choose(max_cost, min_score, max_seconds).choice

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one page that loads nothing, or its figures as JSON.

        Args:
            path: A `.html` or `.json` file.
        """
        as_json = check_suffix(Path(path)) == ".json"
        content = self._as_json() if as_json else page.document(self._summary)
        write_report(path, content)

    def __repr__(self) -> str:
        return printable(text.document(self._summary))

    def _repr_html_(self) -> str:
        return in_frame("Settings", page.document(self._summary), 900)

    def _choose(
        self,
        max_cost: float | None = None,
        min_score: float | None = None,
        max_seconds: float | None = None,
    ) -> Summary:
        allowed = self._by_cost
        limits = {"cost": max_cost, "seconds": max_seconds}
        for name, limit in limits.items():
            values = {index: getattr(self.settings[index], name) for index in allowed}
            most = math.inf if limit is None else number(f"max_{name}", limit)
            allowed = [index for index in allowed if values[index] <= most * (1 + 1e-9)]
            if not allowed:
                raise ConfigurationError(
                    f"No setting is within max_{name}={limit:g}. The least that any allowed "
                    f"setting takes is {min(values.values()):.3g} "
                    f"{self.unit if name == 'cost' else name} a call."
                )
        highest = max(self.settings[index].score for index in allowed)
        if min_score is not None and number("min_score", min_score) > highest:
            raise ConfigurationError(
                f"No setting reaches min_score={min_score:g}. The highest score within the other "
                f"limits is {highest:.3g}."
            )
        contest = Contest(self._results.scores[np.array(allowed)], min_score)
        winner = allowed[contest.winner()]
        return Summary(
            self._results, self.settings, self.frontier, winner, contest.held_out_scores()
        )

    def _as_json(self) -> str:
        def as_dict(setting: Setting) -> dict[str, object]:
            return {f.name: getattr(setting, f.name) for f in fields(setting) if f.compare}

        data = {
            "format": FORMAT,
            "unit": self.unit,
            "best": as_dict(self._summary.choice),
            "frontier": list(map(as_dict, self.frontier)),
            "settings": list(map(as_dict, self.settings)),
            "pass_at_k": self.pass_at_k,
            "notes": self.notes,
        }
        # JSON has no infinity, which the interval of a single row has.
        return json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None)) + "\n"
