"""A comparison's result: as a table, as JSON and as a report."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from .._errors import ConfigurationError
from .._files import write_report
from .._text import printable, shorten
from . import page, table
from .figures import Figures, Variant, calls_needed

FORMAT = 1
# The share of a variant's time spent in our limiter's queue, above which that is worth saying.
_QUEUED = 0.05


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison(Figures):
    """The figures of each variant, by name. Print it, show it in a notebook, or `save` it.

    Attributes:
        variants: Each variant's figures, by name.
        rows: How many rows were run.
        concurrency: How many rows a variant ran concurrently.
        models: The names of the models that answered.
        simulated: Whether the simulator stood in for a model.
        score_name: What the report calls the scores: after the metric, or else "Reward".
        notes: Warnings that go with the figures, such as too few rows for a percentile.
    """

    def __repr__(self) -> str:
        return printable(table.text(self))

    def as_dict(self) -> dict[str, Any]:
        """The figures and every call's sample, as JSON types. No prompt or reply is among them."""
        # JSON has no infinity, which a reward may be.
        data: dict[str, Any] = json.loads(json.dumps(asdict(self)), parse_constant=lambda _: None)
        return {"format": FORMAT, **data}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.json` file, or a `.html` report with plots, which loads nothing.

        Args:
            path: The file to write.
        """
        as_json = check_suffix(Path(path)) == ".json"
        text = json.dumps(self.as_dict()) + "\n" if as_json else page.document(self)
        write_report(path, text)

    def _repr_html_(self) -> str:
        return page.frame(self)


def check_suffix(path: Path) -> str:
    if path.suffix.lower() not in (".json", ".html"):
        raise ConfigurationError(f"A report is saved as .html or .json; got {path.name!r}.")
    return path.suffix.lower()


def caveats(variants: dict[str, Variant]) -> Iterator[str]:
    answered = min(filter(None, (v.calls - v.failures for v in variants.values())), default=0)
    if weak := [f"p{p} needs {n}" for p in (50, 95, 99) if 0 < answered < (n := calls_needed(p))]:
        yield (
            f"Too few calls ({answered}) for the figures marked *: {', '.join(weak)}. "
            "Add rows or repeats."
        )
    for name, variant in variants.items():
        if errors := Counter(sample.error for sample in variant.samples if sample.error):
            yield (
                f"{name}: {variant.failures} of {variant.calls} calls failed, most often with "
                f"{shorten(errors.most_common(1)[0][0], 200).rstrip('.')}. They count in spend "
                "and reward, and not in latency or speed-up."
            )
        waited = sum(sample.queued for sample in variant.samples)
        if waited > max(_QUEUED * sum(s.seconds for s in variant.samples), 0.01 * variant.calls):
            yield (
                f"{name}: calls waited {waited / variant.calls:.2f} s on average for the model's "
                "limits. For the latency of an idle service, lower concurrency."
            )
    if any(variant.usage.unmetered for variant in variants.values()):
        yield (
            "Cancelled requests report no usage, and may still be billed. A cost marked 'about' "
            "is an estimate that counts them in full, as the top of a range of tokens does."
        )
