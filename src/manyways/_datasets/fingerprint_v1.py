"""The fingerprint that 0.1.0 wrote, for comparing its lines with today's program. Never change it.

That recipe knew our own classes, so this file does. It also hashed the source of any function of
ours that served as a reward or a tool; those texts are kept in the JSON file beside this one.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

from .._agent.react import ReAct
from .._engine.attempts import Attempts
from .._engine.strategy import Strategy
from .._modules.description import Found, Part, describe, walk
from .._modules.module import Module, is_ours
from .._runtime.invoke import routine_of, source_of
from .._runtime.scope import ambient_lm
from .._strategies.multi_chain_comparison import MultiChainComparison
from .program import program_name

_OUR_SOURCES = json.loads(Path(__file__).with_suffix(".json").read_bytes())


def fingerprint_v1(module: Module) -> str:
    modules = walk(module, _was_followed)
    found = [ambient_lm()]
    for held in modules:
        for settings in held.description.settings, *_plans(held):
            found += settings.get("lm", ())
    models = [lm.description for lm in {id(lm): lm for lm in found if lm is not None}.values()]
    parts = [*map(_identity, modules), *([model.name, model.params] for model in models)]
    digest = hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:8]
    names = ", ".join(model.name for model in models) or "no model"
    return f"{program_name(module)[:200]} on {names} [{digest}]"


def _was_followed(parent: Part, name: str, child: Part) -> bool:
    if isinstance(parent, Strategy | MultiChainComparison):
        return name in ("module", "inner_module", "comparison")
    return isinstance(child, Module)


def _plans(held: Found) -> list[Any]:
    direct = (child for name, child in held.description.children.items() if "." not in name)
    return [describe(child).settings for child in direct if isinstance(child, Attempts)]


def _identity(held: Found) -> list[Any]:
    _, module, about = held
    settings = about.settings
    parts: list[Any] = ["_Comparison" if "template" in settings else type(module).__name__]
    if settings.get("code"):
        parts.append(source_of(settings["code"]))
    if "fields" in settings:
        parts += [settings["instructions"], settings["params"]]
        parts += [[n, f.annotation, f.desc, f.constraints] for n, f in settings["fields"].items()]
    parts += [text for text, *_ in settings.get("demos", ())]
    if isinstance(module, ReAct):
        parts += [module.max_iters, *([t.name, t.desc, _source(t.func)] for t in module.tools)]
    if isinstance(module, MultiChainComparison):
        parts.append(describe(about.children["comparison"]).settings["template"])
    for plan in _plans(held):
        parts += [plan["N"], plan["threshold"], plan["temperature"], plan["params"]]
        parts.append(_source(plan["reward_fn"]))
    return parts


def _source(function: Any) -> str:
    routine = routine_of(function)
    if is_ours(routine):
        return str(_OUR_SOURCES.get(f"{routine.__module__}:{routine.__qualname__}", ""))
    return source_of(function)
