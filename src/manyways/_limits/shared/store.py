"""What a worker and a store say to each other. It is all plain data, which JSON can carry."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ..headers import Reading
from ..quota import NOTHING, Load


class Terms(NamedTuple):
    concurrency: int
    per_minute: Mapping[str, float]
    adaptive: bool


class HeaderReport(NamedTuple):
    """What the headers of one reply said. `pause` is set if it was a 429."""

    age: float
    load: Load
    totals: Load | None
    readings: Mapping[str, Reading]
    pause: float | None


@dataclass
class Report:
    """A worker's news since its last report, and the requests that it would like to send."""

    worker: str
    terms: Terms
    # For how many seconds the worker's slots are its own. With 0, it leaves.
    lease: float
    # These are totals and not changes, so the next report corrects a lost one or an emptied store.
    in_flight: int = 0
    needed_in_flight: int = 0
    # What was used beyond what was reserved.
    settled: Load = NOTHING
    answered: int = 0
    accepted: int = 0
    header_reports: list[HeaderReport] = field(default_factory=list)
    # Each load, and whether it is needed. The needed ones come first.
    wants: list[tuple[Load, bool]] = field(default_factory=list)


class Answer(NamedTuple):
    # For each of the first wants: in how many seconds it may go, and the totals just after it.
    grants: list[tuple[float, Load]]
    # If a want was turned down: in how many seconds it may fit, or -1 if it waits for others.
    wait: float
    paused: float
    workers: int
    # Whether all the workers gave the same limits.
    agreed: bool


class Store(Protocol):
    """A place for one quota's counts. Its `str` names it in warnings, with no secret."""

    def exchange(self, report: Report) -> Answer:
        """One atomic round trip, made on a thread of our own. Any exception is an outage."""

    def close(self) -> None:
        """Let go of connections. A later exchange opens them again."""
