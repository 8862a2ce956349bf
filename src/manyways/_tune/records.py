"""What a pool holds: the samples, and the programs that drew them."""

from dataclasses import dataclass, field, replace
from typing import Any

from .._modules.module import Module
from .._prediction import Prediction
from .._protocols import Json
from .._usage import Usage


@dataclass(frozen=True, slots=True, kw_only=True)
class Sample:
    """One attempt at one row. Times are seconds, without waits for a rate limit.

    Attributes:
        row: The row's position among those given to `sample`.
        model: The name of the module that made it.
        attempt: Its number among that module's samples of the row, from 0.
        prediction: What the module returned, or None if it failed.
        error: Why the module or the reward function failed.
        usage: What the module spent.
        seconds: How long the module took.
        reward: What the reward function gave it.
        judge_usage: What the reward function spent.
        judge_seconds: How long the reward function took.
    """

    row: int
    model: str
    attempt: int
    prediction: Prediction | None = None
    error: str | None = None
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0
    reward: float | None = None
    judge_usage: Usage = field(default_factory=Usage)
    judge_seconds: float = 0.0
    # The dollars that its first request saved by reading the provider's prompt cache, and those
    # that it paid to write there.
    cache_saving: float = field(default=0.0, repr=False)
    cache_fee: float = field(default=0.0, repr=False)
    # What its tokens, and its judges', came to at the prices of the day, before any surcharge.
    base_cost: float | None = field(default=None, repr=False)
    judge_base_cost: float | None = field(default=None, repr=False)
    # Its last request and the whole reply, in OpenAI's form. A reply that was cut off is None.
    prompt: Json | None = field(default=None, repr=False)
    reply: Json | None = field(default=None, repr=False)
    # The fingerprint of the reward function that scored it, or failed to.
    judged_by: str | None = field(default=None, repr=False, compare=False)
    # Whether it failed in an outage, or its judge gave no verdict, so that a later run tries again.
    redraw: bool = field(default=False, repr=False)
    # The row's columns that its module's rewards read, and those that the pool's reward read. They
    # are None for a sample from before 0.3.0.
    read: list[str] | None = field(default=None, repr=False)
    judge_read: list[str] | None = field(default=None, repr=False)


def as_judged_by(sample: Sample, judge: str | None) -> Sample:
    """The sample without the score that some other reward function gave it."""
    if sample.prediction is None or sample.judged_by == judge:
        return sample
    unjudged: Json = {"reward": None, "error": None, "judged_by": None, "judge_seconds": 0.0}
    return replace(sample, judge_usage=Usage(), redraw=False, **unjudged)


@dataclass(frozen=True, kw_only=True)
class Program:
    """How one name's samples were drawn. All but `module` and `reward_fn` is stored."""

    fingerprint: str
    # The reward function's fingerprint, if there is one.
    judge: str | None
    # Python for the module, for the model to run it on if it has none, and for the reward.
    code: str
    lm_code: str | None = None
    reward_code: str = "reward_fn"
    # The temperature, if the user chose one.
    options: dict[str, Any] = field(default_factory=dict)
    inputs: list[str] | None = None
    batched: bool = False
    # What went into the fingerprint.
    entries: dict[str, str] | None = None
    module: Module | None = None
    reward_fn: Any = None


def awaits_reward(sample: Sample, program: Program) -> bool:
    """Whether a budget or the judge's own model has so far kept it from being scored."""
    unscored = sample.prediction is not None and sample.reward is None
    return bool(program.judge) and unscored and (sample.redraw or not sample.error)
