"""What became of one row."""

from dataclasses import dataclass, field
from typing import Any

from ._prediction import Prediction
from ._usage import Usage


@dataclass(frozen=True, slots=True, kw_only=True)
class Result:
    """`inputs` is the whole row. A `restored` result is from the checkpoint, as is its usage."""

    index: int
    inputs: dict[str, Any]
    prediction: Prediction | None = None
    error: Exception | None = None
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0
    restored: bool = False
    # Set by `evaluate`.
    score: float | None = None
    # How many of its requests got a 429.
    throttled: int = field(default=0, repr=False, compare=False)
