"""Descriptions of modules, and the one walk over the parts of a program."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeGuard

from .._errors import ConfigurationError
from .._protocols import Model, is_model
from .._signature.fields import Field

# Longer or deeper collections among a module's attributes are data, and are not searched.
_LONGEST = 100
_DEEPEST = 2


class Part(Protocol):
    """A module, or something that a module holds, such as a `Tool` or an `Attempts`."""

    def __describe__(self) -> "ModuleDescription": ...


@dataclass(frozen=True, kw_only=True)
class ModuleDescription:
    """What can be told about a module without running it.

    Attributes:
        inputs: Its inputs by name, or None if it takes whatever it is given.
        outputs: Its outputs by name, where they are known.
        children: The modules, tools and `Attempts` that it holds, by name.
        models: The models that it holds itself.
        settings: What decides its answers. A checkpoint notices when any of it changes.
        side_effects: The names of its own actions that must not be repeated.
        isolated: Whether its children act only on a copy that is thrown away, so that their side
            effects may be repeated.
        requests: The most requests that one call makes itself, apart from its children's.
        runs: The most times that one call runs each child, or None if that is not known.
        added_characters: The most text, such as tool results, that it adds after each request.
        attempts: The most attempts that one call makes, if it is a strategy.
        paces: How `compare` can schedule its attempts: "sequential", "concurrent", "hedged".
        bind: A function from a call's positional and keyword arguments to its inputs by name.
    """

    inputs: Mapping[str, Field] | None = None
    outputs: Mapping[str, Field] = field(default_factory=dict)
    children: Mapping[str, Part] = field(default_factory=dict)
    models: Sequence[Model] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    side_effects: Sequence[str] = ()
    isolated: bool = False
    requests: int = 0
    runs: Mapping[str, int] | None = None
    added_characters: int = 0
    attempts: int | None = None
    paces: Sequence[str] = ()
    bind: Callable[..., dict[str, Any]] = field(default=lambda args, kwargs: kwargs, repr=False)

    @property
    def max_requests(self) -> int | None:
        """The most requests of one call, apart from retries, rewards and tools; None if unknown."""
        found = workload(self)
        return found.requests if found.bounded else None


def describe(part: Part) -> ModuleDescription:
    """A module's inputs, outputs, children and models. Override `__describe__` to change them.

    Args:
        part: A module, or something that a module holds, such as a `Tool` or an `Attempts`.
    """
    if not is_part(part):
        raise ConfigurationError(f"describe takes a module, not a {type(part).__name__}.")
    return part.__describe__()


def is_part(value: object) -> TypeGuard[Part]:
    return hasattr(type(value), "__describe__")


def attributes(value: object) -> Iterator[tuple[str, Any]]:
    """An object's attributes, and the members of its small lists and dicts, by path."""

    def members(path: str, item: Any, depth: int) -> Iterator[tuple[str, Any]]:
        if not isinstance(item, list | tuple | dict):
            yield path, item
        elif depth < _DEEPEST and len(item) <= _LONGEST:
            for key, member in list(item.items() if isinstance(item, dict) else enumerate(item)):
                yield from members(f"{path}.{key}", member, depth + 1)

    for name, item in list(getattr(value, "__dict__", {}).items()):
        yield from members(name, item, 0)


class Found(NamedTuple):
    path: str
    part: Part
    description: ModuleDescription


def walk(root: Part, follow: Callable[[Part, str, Part], bool] | None = None) -> list[Found]:
    """Each part of a program once, parents first. `follow(parent, name, child)` prunes it."""
    found: dict[int, Found] = {}

    def visit(path: str, part: Part) -> None:
        found[id(part)] = Found(path.lstrip("."), part, describe(part))
        for name, child in found[id(part)].description.children.items():
            if id(child) not in found and (follow is None or follow(part, name, child)):
                visit(f"{path}.{name}", child)

    visit("", root)
    return list(found.values())


def with_inner(models: Sequence[Model | None]) -> list[Model]:
    """Each of these models once, and those that they wrap."""
    found: dict[int, Model] = {}
    pending = [model for model in models if model is not None]
    for model in pending:  # it grows as we go
        if id(model) not in found:
            found[id(model)] = model
            pending += [inner for _, inner in attributes(model) if is_model(inner)]
    return list(found.values())


def side_effects_in(root: Part) -> list[str]:
    """The names of a program's actions that must not be repeated."""
    parts = walk(root, lambda parent, name, child: not describe(parent).isolated)
    return [name for found in parts for name in found.description.side_effects]


def refuse_side_effects(root: Part) -> None:
    names = side_effects_in(root)
    if names:
        raise ConfigurationError(
            f"The tool {names[0]!r} has side effects, which several attempts would repeat. Run "
            "the agent by itself, or act on the result."
        )


class Workload(NamedTuple):
    """One call's requests, and the earlier replies and other text that their prompts repeat."""

    requests: int
    replies: int
    characters: int
    # False if some part does not say how often it runs its children. Each then counts once.
    bounded: bool


def workload(about: ModuleDescription, above: tuple[int, ...] = ()) -> Workload:
    # Each of a part's own requests may repeat all that came before it.
    requests = about.requests
    replies = about.requests * (about.requests - 1) // 2
    characters = replies * about.added_characters
    bounded = about.runs is not None
    runs = dict.fromkeys(about.children, 1) if about.runs is None else about.runs
    for name, times in runs.items():
        if name not in about.children:
            raise ConfigurationError(
                f"`runs` names {name!r}, but the children are: {', '.join(about.children)}."
            )
        child = about.children[name]
        if id(child) in above:  # it runs itself, and nothing says how deep that goes
            bounded = False
            continue
        inner = workload(describe(child), (*above, id(child)))
        # One child's replies may be shown to another, in a request and in its second try.
        has_siblings = len(runs) > 1 or about.runs is None
        passed_on = inner.requests if has_siblings else 0
        requests += times * inner.requests
        replies += times * (inner.replies + passed_on)
        characters += times * inner.characters
        bounded = bounded and inner.bounded
    return Workload(requests, replies, characters, bounded)
