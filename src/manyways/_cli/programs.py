"""The program that a command line names."""

import re
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from .._datasets.rows import converted
from .._engine.likeness import is_missing, same
from .._engine.reward import RewardFn, Score
from .._errors import ConfigurationError
from .._models.lm import LM
from .._modules.chat import Chat
from .._modules.description import ModuleDescription, describe
from .._modules.module import Module
from .._modules.predict import ChainOfThought, Predict
from .._modules.predictor import Predictor
from .._prediction import Prediction
from .._signature.classes import resolve
from .._strategies.aggregate import Aggregate
from .._strategies.best_of_n import BestOfN
from .._strategies.cascade import Cascade
from .._strategies.judge import Judge
from .._strategies.multi_chain_comparison import MultiChainComparison
from .._strategies.refine import Refine
from .._strategies.tournament import Tournament
from .._strategies.tree_search import TreeSearch
from .._strategies.vote import Vote
from .loading import home_of, load_named
from .models import model_params, other_model
from .options import REWARDED, SINGLE

CHAT = "chat"
_ACCEPT = 0.9
_WORD = r"[^\W_]+"


@dataclass(kw_only=True)
class ProgramOptions:
    program: str
    strategy: str | None = None
    attempts: int | None = None
    by: Literal["answer", "field"] | None = None
    instructions: str | None = None
    match: str | None = None
    judge: str | None = None
    extract: str | None = None
    escalate: str | None = None
    accept: float | None = None
    logprobs: bool = False
    param: Sequence[str] = ()
    base_url: str | None = None

    def load(self) -> Module:
        if is_built(self.program):
            return self._build()
        strategy = self.strategy, self.attempts, self.by, self.match, self.judge, self.escalate
        if any(strategy) or self.instructions or self.extract or self.accept is not None:
            raise ConfigurationError(
                "--strategy, -n, --by, --instructions, --match, --judge, --extract, --escalate and "
                "--accept go with a signature, such as 'question -> answer', and not with a Python "
                "program."
            )
        return load_named(self.program)

    def home(self) -> str | None:
        """The name of the Python module that `load` found the program in."""
        return None if is_built(self.program) else home_of(self.program)

    def _build(self) -> Module:
        strategy = self.strategy or "predict"
        rewards = [each for each in (self.match, self.judge) if each]
        wanted = 1 if strategy in REWARDED else 0
        if len(rewards) != wanted:
            raise ConfigurationError(
                f"--strategy {', '.join(REWARDED)} need one of --match and --judge; "
                "others take none."
            )
        if strategy in SINGLE and self.attempts:
            raise ConfigurationError("-n needs a --strategy that makes several attempts.")
        if self.by and strategy != "vote":
            raise ConfigurationError("--by goes with --strategy vote.")
        if self.accept is not None and not self.escalate:
            raise ConfigurationError("--accept goes with --escalate.")
        module = self._predictor(reasons=strategy != "predict")
        program = module if strategy in SINGLE else self._around(module, strategy)
        if not self.escalate:
            return program
        strong = other_model(self.escalate, self.base_url, **model_params(self.param))
        accept = self.accept
        if accept is None and strategy in SINGLE:
            if not self.logprobs:
                raise ConfigurationError(
                    "--escalate needs a way to tell which rows are in doubt. Add --logprobs, or a "
                    "--strategy such as vote."
                )
            accept = _ACCEPT
        return Cascade([program, self._predictor(reasons=True, lm=strong)], accept)

    def _predictor(self, reasons: bool, lm: LM | None = None) -> Predictor:
        if self.program == CHAT:
            return Chat(self.instructions, extract=self.extract, lm=lm)
        if self.extract:
            raise ConfigurationError("--extract goes with the program `chat`.")
        spec = replace(resolve(self.program), instructions=self.instructions or "")
        return ChainOfThought(spec, lm=lm) if reasons else Predict(spec, lm=lm)

    def _around(self, module: Predictor, strategy: str) -> Module:
        # A strategy's own temperature would override the model's.
        own = {k: v for k, v in model_params(self.param).items() if k == "temperature"}
        n = self.attempts or 5
        if strategy == "compare":
            chat = self.program == CHAT
            spec = resolve("messages -> answer" if chat else self.program)
            spec = replace(spec, instructions=self.instructions or "")
            inputs = "\n".join(f"{name}: {{{name}}}" for name in spec.input_fields)
            template = f"{inputs}\n\n{{attempts_text}}\n\nCompare these, and give the best answer."
            inner = module if chat else None
            return MultiChainComparison(spec, inner, n, comparison_template=template, **own)
        if strategy == "vote":
            return Vote(module, n, by=self.by or "answer", **own)
        if strategy == "aggregate":
            return Aggregate(module, n, min(3, n), **own)
        if strategy == "tournament":
            if not self.judge:
                raise ConfigurationError("--strategy tournament needs --judge.")
            return Tournament(module, n, self.judge, **own)
        reward = reward_for(module, self.match, self.judge)
        if strategy == "weighted-vote":
            return Vote(module, n, reward_fn=reward, **own)
        kinds: dict[str, Callable[..., Module]] = {"best-of-n": BestOfN, "refine": Refine}
        return kinds.get(strategy, TreeSearch)(module, n, reward, threshold=1, **own)


def is_built(program: str) -> bool:
    """Whether the command builds the program from its options, and loads no Python."""
    return program == CHAT or "->" in program


def reward_for(module: Module, match: str | None, requirement: str | None) -> RewardFn:
    """What --match or --judge asks for, of a module that has a signature."""
    # Fingerprints know the two functions below by their names, and by the texts and the judge
    # that they refer to.
    if not match:
        judge = _ChainOfThought(requirement or "")

        async def is_approved(args: dict[str, Any], pred: Prediction) -> Score:
            return await judge(args, pred)

        return is_approved

    column = match
    output = output_for(column, module)
    field = describe(module).outputs[output]

    async def matches(args: dict[str, Any], pred: Prediction) -> bool:
        cell = args.get(column)
        answer = pred[output]
        if is_missing(cell):
            return is_missing(answer) or (isinstance(answer, Collection) and not answer)
        if field.annotation not in (..., str, Any):
            cell = converted(cell, field)
            if isinstance(cell, str) and not isinstance(answer, str | None):
                warnings.warn(
                    f"Some cells of {column!r} cannot be read as the type of {output!r}, so they "
                    "never match.",
                    stacklevel=1,
                )
        return same(cell, answer, field)

    return matches


class _ChainOfThought(Judge):
    """The `Judge` of --judge. Saved work knows it by this name and description, so keep both."""

    def __init__(self, requirement: str) -> None:
        super().__init__(requirement)
        self._saved_as = ChainOfThought(
            "inputs, outputs -> passes: bool",
            instructions=f"Say whether the outputs meet this requirement: {requirement}",
        )

    def __describe__(self) -> ModuleDescription:
        return describe(self._saved_as)


def output_for(column: str, module: Module) -> str:
    """The output that a column names, as `True Category` names `category`, or else the last."""

    def words(name: str) -> str:
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
        return f" {' '.join(re.findall(_WORD, spaced.casefold()))} "

    outputs = describe(module).outputs
    # Those of `chat` have no type, and are not the user's names.
    declared = [name for name, field in outputs.items() if field.annotation is not Any]
    named = [name for name in reversed(declared) if words(name) in words(column)]
    return max(named, key=lambda name: len(words(name).split()), default=list(outputs)[-1])
