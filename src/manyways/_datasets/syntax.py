"""What a function's source says: a hash of its code, and the names that it reads and changes."""

import ast
import contextlib
import dis
import functools
import hashlib
import linecache
import os
from collections.abc import Hashable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple, TypeAlias

# A name with the attributes that follow it, such as ("config", "limit").
Path: TypeAlias = tuple[str, ...]
_Definition: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_MUTATORS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem"),
    *("popleft", "remove", "reverse", "setdefault", "sort", "subtract", "update"),
}
# These parts of the tree are no change to what the code does, or differ between Pythons.
_IGNORED = ("decorator_list", "ctx", "kind", "type_comment", "type_params")


class Summary(NamedTuple):
    digest: str
    reads: list[Path]
    changes: list[Path]


def summarize(function: FunctionType) -> Summary:
    """Comments, layout and the version of Python make no difference to it."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    alike = _compiled(source).get(_instructions(code), [])
    nearest = min(alike, key=lambda c: abs(c.co_firstlineno - code.co_firstlineno), default=code)
    node = _definition(nearest, source)
    if node is None:
        return _without_source(code)
    outline = _outline(node)
    if not alike and os.path.isfile(code.co_filename):
        # The file may have been edited since it was loaded. What the old code makes now must not
        # pass for the work of the new code later.
        outline = ["not what is running", outline]
    body = node.body if isinstance(node.body, list) else [node.body]
    reads = [path for statement in body for path in _reads(statement)]
    changes = [path for statement in body for path in _changes(statement)]
    return Summary(_digest(outline), list(dict.fromkeys(reads)), changes)


def local_names(code: CodeType) -> set[str]:
    return {name for each in _nested(code) for name in (*each.co_varnames, *each.co_cellvars)}


def _instructions(code: CodeType) -> Hashable:
    """What some code does, wherever it stands in its file."""
    constants = [_instructions(c) if isinstance(c, CodeType) else c for c in code.co_consts]
    return code.co_qualname, code.co_code, code.co_names, code.co_freevars, tuple(constants)


@functools.lru_cache(maxsize=32)
def _compiled(source: str) -> dict[Hashable, list[CodeType]]:
    found: dict[Hashable, list[CodeType]] = {}
    with contextlib.suppress(SyntaxError, ValueError):
        for code in _nested(compile(source, "<source>", "exec", dont_inherit=True)):
            found.setdefault(_instructions(code), []).append(code)
    return found


def _definition(code: CodeType, source: str) -> _Definition | None:
    found = _definitions(source).get((code.co_name, code.co_firstlineno), [])
    # Several lambdas may share a line. Ours is the last to start before its own instructions do.
    starts = [(line or 0, column or 0) for line, _, column, end in code.co_positions() if end]
    before = [node for node in found if (node.lineno, node.col_offset) < min(starts, default=(0,))]
    return max(before, key=lambda node: node.col_offset, default=next(iter(found), None))


@functools.lru_cache(maxsize=32)
def _definitions(source: str) -> dict[tuple[str, int], list[_Definition]]:
    """A file's functions, by their name and the line that their code object starts at."""
    found: dict[tuple[str, int], list[_Definition]] = {}
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return found
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            line = min(each.lineno for each in (node, *node.decorator_list))
            found[node.name, line] = [node]
    return found


def _outline(node: Any) -> Any:
    if isinstance(node, ast.JoinedStr):  # Some Pythons put empty texts among an f-string's parts.
        return ["f", _outline([part for part in node.values if getattr(part, "value", 1) != ""])]
    if isinstance(node, ast.AST):
        fields = [(name, value) for name, value in ast.iter_fields(node) if name not in _IGNORED]
        return [type(node).__name__, *((name, _outline(v)) for name, v in fields if v is not None)]
    if isinstance(node, list):
        return [_outline(item) for item in node]
    return node


def _path(node: ast.AST) -> Path | None:
    if isinstance(node, ast.Name):
        return (node.id,)
    start = _path(node.value) if isinstance(node, ast.Attribute) else None
    return (*start, node.attr) if start and isinstance(node, ast.Attribute) else None


def _reads(node: ast.AST) -> Iterator[Path]:
    path = _path(node)
    if path:
        yield path
        return
    for child in ast.iter_child_nodes(node):
        yield from _reads(child)


def _changes(statement: ast.AST) -> Iterator[Path]:
    for node in ast.walk(statement):
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            target = node
        elif isinstance(node, ast.Attribute) and node.attr in _MUTATORS:
            target = node.value
        else:
            continue
        while isinstance(target, ast.Subscript | ast.Attribute) and not _path(target):
            target = target.value
        path = _path(target)
        if path:
            yield path


def _without_source(code: CodeType) -> Summary:
    """For code that was typed at a prompt: its constants and names, and a guess at its changes."""
    steps = [step for each in _nested(code) for step in dis.get_instructions(each)]
    names = sorted({*code.co_freevars, *(n for each in _nested(code) for n in each.co_names)})
    constants = [c for each in _nested(code) for c in each.co_consts]
    texts = sorted({repr(c) for c in constants if isinstance(c, str | int | float)})
    reads: list[Path] = [(name,) for name in names] + [("self", name) for name in names]
    stored = [step.argval for step in steps if step.opname.startswith("STORE_")]
    changes = [path for path in reads if path[-1] in stored]
    if None in stored or _MUTATORS.intersection(names):  # It changes some list or dict.
        changes += [(*path, "") for path in reads]
    return Summary(_digest([names, texts]), reads, changes)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _digest(outline: Any) -> str:
    return hashlib.sha256(ascii(outline).encode()).hexdigest()
