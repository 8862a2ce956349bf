"""Async strategies that spend extra model calls to get better answers."""

import importlib
import typing

from . import events
from ._details import Attempt, Call, Details, Step, as_dict, details
from ._errors import (
    Abort,
    AuthenticationError,
    BudgetExceeded,
    ConfigurationError,
    ContextWindowError,
    Error,
    InProgress,
    InputError,
    LMError,
    LMTimeoutError,
    ParseError,
    Paused,
    QueueFullError,
    RateLimitError,
)
from ._history import History
from ._image import File, Image
from ._limits.limits import Limits
from ._models.lm import LM
from ._modules.module import Module
from ._modules.predict import ChainOfThought, Predict
from ._modules.retrieve import Retrieve
from ._prediction import Prediction
from ._result import Result
from ._runtime.budget import Budget
from ._runtime.records import record_cost
from ._runtime.scope import configure, context
from ._signature.classes import Signature
from ._signature.fields import InputField, OutputField
from ._usage import Usage

__version__ = "0.3.0"

if typing.TYPE_CHECKING:
    from . import lowlevel
    from ._agent.mcp import mcp_tools
    from ._agent.react import ReAct
    from ._agent.tool import Tool
    from ._datasets.readers import read_rows
    from ._datasets.runner import as_completed, batch
    from ._dspy import from_dspy
    from ._engine.attempts import Attempts
    from ._engine.reward import Score, limited
    from ._engine.strategy import Strategy
    from ._experiments.compare import compare
    from ._experiments.comparison import Comparison
    from ._experiments.evaluate import Evaluation, evaluate
    from ._experiments.pool import Pool
    from ._experiments.sample import sample
    from ._experiments.settings import Report, Setting
    from ._experiments.tune import tune
    from ._label.labels import Label, Labels
    from ._label.run import label
    from ._modules.bm25 import BM25
    from ._modules.chat import Chat
    from ._observe.instrument import instrument
    from ._observe.stream import partials, stream
    from ._observe.waterfall import waterfall
    from ._serve.asgi import asgi
    from ._strategies.aggregate import Aggregate
    from ._strategies.best_of_n import BestOfN
    from ._strategies.cascade import Cascade
    from ._strategies.judge import Judge
    from ._strategies.multi_chain_comparison import MultiChainComparison
    from ._strategies.refine import Refine
    from ._strategies.tournament import Tournament
    from ._strategies.tree_search import TreeSearch
    from ._strategies.vote import Vote
    from ._workspace.workspace import Workspace
else:
    # These load on first use, so that a program does not wait for the parts that it never uses.
    _ON_USE = {
        "mcp_tools": "._agent.mcp",
        "ReAct": "._agent.react",
        "Tool": "._agent.tool",
        "read_rows": "._datasets.readers",
        "as_completed": "._datasets.runner",
        "batch": "._datasets.runner",
        "from_dspy": "._dspy",
        "Attempts": "._engine.attempts",
        "Score": "._engine.reward",
        "limited": "._engine.reward",
        "Strategy": "._engine.strategy",
        "compare": "._experiments.compare",
        "Comparison": "._experiments.comparison",
        "Evaluation": "._experiments.evaluate",
        "evaluate": "._experiments.evaluate",
        "Pool": "._experiments.pool",
        "sample": "._experiments.sample",
        "Report": "._experiments.settings",
        "Setting": "._experiments.settings",
        "tune": "._experiments.tune",
        "Label": "._label.labels",
        "Labels": "._label.labels",
        "label": "._label.run",
        "BM25": "._modules.bm25",
        "Chat": "._modules.chat",
        "instrument": "._observe.instrument",
        "partials": "._observe.stream",
        "stream": "._observe.stream",
        "waterfall": "._observe.waterfall",
        "asgi": "._serve.asgi",
        "Aggregate": "._strategies.aggregate",
        "BestOfN": "._strategies.best_of_n",
        "Cascade": "._strategies.cascade",
        "Judge": "._strategies.judge",
        "MultiChainComparison": "._strategies.multi_chain_comparison",
        "Refine": "._strategies.refine",
        "Tournament": "._strategies.tournament",
        "TreeSearch": "._strategies.tree_search",
        "Vote": "._strategies.vote",
        "Workspace": "._workspace.workspace",
    }

    def __getattr__(name: str) -> object:
        if name == "lowlevel":
            return importlib.import_module(".lowlevel", __name__)
        if name not in _ON_USE:
            raise AttributeError(f"module 'manyways' has no attribute {name!r}")
        value = getattr(importlib.import_module(_ON_USE[name], __name__), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "BM25",
    "LM",
    "Abort",
    "Aggregate",
    "Attempt",
    "Attempts",
    "AuthenticationError",
    "BestOfN",
    "Budget",
    "BudgetExceeded",
    "Call",
    "Cascade",
    "ChainOfThought",
    "Chat",
    "Comparison",
    "ConfigurationError",
    "ContextWindowError",
    "Details",
    "Error",
    "Evaluation",
    "File",
    "History",
    "Image",
    "InProgress",
    "InputError",
    "InputField",
    "Judge",
    "LMError",
    "LMTimeoutError",
    "Label",
    "Labels",
    "Limits",
    "Module",
    "MultiChainComparison",
    "OutputField",
    "ParseError",
    "Paused",
    "Pool",
    "Predict",
    "Prediction",
    "QueueFullError",
    "RateLimitError",
    "ReAct",
    "Refine",
    "Report",
    "Result",
    "Retrieve",
    "Score",
    "Setting",
    "Signature",
    "Step",
    "Strategy",
    "Tool",
    "Tournament",
    "TreeSearch",
    "Usage",
    "Vote",
    "Workspace",
    "as_completed",
    "as_dict",
    "asgi",
    "batch",
    "compare",
    "configure",
    "context",
    "details",
    "evaluate",
    "events",
    "from_dspy",
    "instrument",
    "label",
    "limited",
    "lowlevel",
    "mcp_tools",
    "partials",
    "read_rows",
    "record_cost",
    "sample",
    "stream",
    "tune",
    "waterfall",
]
