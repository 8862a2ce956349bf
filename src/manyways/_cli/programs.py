"""The program that a command line names."""

from dataclasses import dataclass, replace
from typing import Any

from .._details import as_dict
from .._engine.reward import RewardFn
from .._errors import ConfigurationError
from .._modules.description import describe
from .._modules.module import Module
from .._modules.predict import ChainOfThought, Predict
from .._prediction import Prediction
from .._prompting.messages import show
from .._signature.classes import resolve
from .._strategies.best_of_n import BestOfN
from .._strategies.multi_chain_comparison import MultiChainComparison
from .._strategies.refine import Refine
from .._strategies.vote import Vote
from .loading import home_of, load_named

# Those that make one attempt, and those that need a reward.
SINGLE, REWARDED = ("predict", "chain-of-thought"), ("best-of-n", "refine")
STRATEGIES = (*SINGLE, "vote", "compare", *REWARDED)


@dataclass(kw_only=True)
class ProgramOptions:
    program: str
    strategy: str | None
    attempts: int | None
    instructions: str | None
    match: str | None
    judge: str | None

    def load(self) -> Module:
        if "->" in self.program:
            return self._build()
        if self.strategy or self.attempts or self.instructions or self.match or self.judge:
            raise ConfigurationError(
                "--strategy, -n, --instructions, --match and --judge go with a signature, such as "
                "'question -> answer', and not with a Python program."
            )
        return load_named(self.program)

    def home(self) -> str | None:
        """The name of the Python module that `load` found the program in."""
        return None if "->" in self.program else home_of(self.program)

    def _build(self) -> Module:
        spec = replace(resolve(self.program), instructions=self.instructions or "")
        strategy, n = self.strategy or "predict", self.attempts or 5
        needs_reward = strategy in REWARDED
        if bool(self.match) + bool(self.judge) != needs_reward:
            raise ConfigurationError(
                "--strategy best-of-n and refine need one of --match and --judge; others take none."
            )
        if strategy in SINGLE:
            if self.attempts:
                raise ConfigurationError("-n needs a --strategy that makes several attempts.")
            return (Predict if strategy == "predict" else ChainOfThought)(spec)
        if strategy == "compare":
            inputs = "\n".join(f"{name}: {{{name}}}" for name in spec.input_fields)
            template = f"{inputs}\n\n{{attempts_text}}\n\nCompare these, and give the best answer."
            return MultiChainComparison(spec, M=n, comparison_template=template)
        if strategy == "vote":
            return Vote(ChainOfThought(spec), n)
        kind, module = BestOfN if strategy == "best-of-n" else Refine, ChainOfThought(spec)
        return kind(module, n, reward_for(module, self.match, self.judge), threshold=1)


def reward_for(module: Module, match: str | None, requirement: str | None) -> RewardFn:
    """What --match or --judge asks for, of a module that has a signature."""
    inputs, output = list(describe(module).inputs or ()), list(describe(module).outputs)[-1]
    column = match or ""
    judge = ChainOfThought(
        "inputs, outputs -> passes: bool",
        instructions=f"Say whether the outputs meet this requirement: {requirement}",
    )

    async def matches(args: dict[str, Any], pred: Prediction) -> bool:
        return show(pred[output]).strip().casefold() == show(args[column]).strip().casefold()

    async def is_approved(args: dict[str, Any], pred: Prediction) -> bool:
        verdict = await judge({name: args[name] for name in inputs}, as_dict(pred))
        return bool(verdict.passes)

    return matches if match else is_approved
