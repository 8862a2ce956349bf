"""What can be told about a program without running it."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from .._lm.client import LM
from .._modules.module import Module, named_modules
from .._modules.predict import Predict
from .._modules.predictor import Predictor
from .._modules.tool import Tool
from .._runtime.protocols import Model
from .._runtime.scope import ambient_lm
from .._signature.fields import Field
from .._strategies.attempts import Attempts
from .._strategies.feedback import Critic, source_of
from .._strategies.multi_chain_comparison import MultiChainComparison
from .._strategies.react import ReAct
from .._strategies.strategy import Strategy
from .._strategies.toolbox import Toolbox, Toolboxes


def output_fields(module: Module) -> Mapping[str, Field]:
    while isinstance(module, Strategy):
        module = module.module
    if isinstance(module, Predictor | MultiChainComparison):
        return module.signature.output_fields
    return {}


def answering_models(*modules: Module) -> list[Model]:
    """The default one, and those of the predictors and attempts."""
    found = [ambient_lm()]
    for held in (held for module in modules for held in named_modules(module).values()):
        found += [held.lm] if isinstance(held, Predictor) else []
        found += [lm for plan in _plans(held) for lm in plan._lms]
    return list({id(lm): lm for lm in found if lm is not None}.values())


def all_models(*modules: Module) -> list[LM]:
    """Those, and any other that is held: by a critic, a tool, or an attribute of the user's."""
    reached: list[Any] = [*answering_models(*modules), *modules]
    seen: dict[int, Any] = {}
    for value in reached:  # it grows as we go
        if id(value) not in seen:
            seen[id(value)] = value
            if isinstance(value, Module | Attempts | Critic | Toolboxes | Toolbox | Tool):
                reached += vars(value).values()
            elif isinstance(value, list | tuple | dict) and len(value) <= 100:
                reached += value.values() if isinstance(value, dict) else value
    return [value for value in seen.values() if isinstance(value, LM)]


def describe(module: Module) -> str:
    """A name for people, and a hash that changes with the prompts, settings and code.

    Checkpoints store it, so a change here makes each of them warn of a changed program.
    """
    models: list[Any] = answering_models(module)
    parts = [_identity(held) for held in named_modules(module).values()]
    parts += [[lm.model, lm._sender.params] for lm in models]
    digest = hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:8]
    names = ", ".join(lm.model for lm in models) or "no model"
    return f"{program_name(module)[:200]} on {names} [{digest}]"


def program_name(module: Module) -> str:
    """Its repr, unless that holds an address, which differs from run to run."""
    return repr(module) if " at 0x" not in repr(module) else type(module).__name__


def plan_of(module: Module) -> Attempts | None:
    return next(iter(_plans(module)), None)


def _plans(module: Module) -> list[Attempts]:
    return [value for value in vars(module).values() if isinstance(value, Attempts)]


def _identity(module: Module) -> list[Any]:
    # Only what the user wrote goes in, or every release of ours would count as a change.
    parts: list[Any] = [type(module).__name__]
    if not getattr(module._forward(), "__module__", "").startswith("manyways."):
        parts.append(source_of(module._forward()))
    if isinstance(module, Predictor):
        spec = module.signature
        fields = {**spec.input_fields, **spec.output_fields}
        parts += [spec.instructions, module._params]
        parts += [[name, f.annotation, f.desc, f.constraints] for name, f in fields.items()]
    if isinstance(module, Predict):
        parts += [message.text for message in module._opening[1:]]
    if isinstance(module, ReAct):
        parts += [module.max_iters, *([t.name, t.desc, source_of(t.func)] for t in module.tools)]
    if isinstance(module, MultiChainComparison):
        parts.append(module._template)
    for plan in _plans(module):
        parts += [plan._N, plan._threshold, plan._temperatures, plan._config]
        parts.append(source_of(plan._reward_fn))
    return parts
