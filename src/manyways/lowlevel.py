"""The parts from which to build your own models and strategies."""

from ._details import StopReason
from ._engine.answers import answer_of
from ._engine.attempts import Hedge, Models, Temperatures
from ._engine.critic import Critic
from ._engine.job import DEFAULT_TEMPERATURE, Hint
from ._engine.outcomes import is_recoverable
from ._engine.reward import RewardFn, declared_inputs, judging
from ._engine.run import Run, open_run
from ._models.ask import complete
from ._modules.comparer import Comparer
from ._modules.description import ModuleDescription, describe
from ._modules.module import ModuleLike, as_module
from ._prediction import Out
from ._prompting.messages import as_text, quoted
from ._protocols import (
    Default,
    Echo,
    Logprob,
    Message,
    Model,
    ModelDescription,
    Reply,
    Request,
    Schema,
    Tokens,
    ToolRequest,
    ToolSpec,
    ToolsRefused,
)
from ._runtime.invoke import invoke
from ._signature.classes import SignatureLike

__all__ = [
    "DEFAULT_TEMPERATURE",
    "Comparer",
    "Critic",
    "Default",
    "Echo",
    "Hedge",
    "Hint",
    "Logprob",
    "Message",
    "Model",
    "ModelDescription",
    "Models",
    "ModuleDescription",
    "ModuleLike",
    "Out",
    "Reply",
    "Request",
    "RewardFn",
    "Run",
    "Schema",
    "SignatureLike",
    "StopReason",
    "Temperatures",
    "Tokens",
    "ToolRequest",
    "ToolSpec",
    "ToolsRefused",
    "answer_of",
    "as_module",
    "as_text",
    "complete",
    "declared_inputs",
    "describe",
    "invoke",
    "is_recoverable",
    "judging",
    "open_run",
    "quoted",
]
