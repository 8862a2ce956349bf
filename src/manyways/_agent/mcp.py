"""Tools from an MCP server, through the official client."""

import base64
import contextlib
import re
from collections.abc import AsyncIterator, Collection
from typing import Any

import anyio.to_thread

from .._checks import import_extra, one_of, positive
from .._errors import ConfigurationError, InputError
from .._image import File, Image
from .._jsonable import jsonable
from .._prompting.messages import show
from .._protocols import Json, ToolSpec
from .tool import Tool


class ToolError(Exception):
    """The server's own report of a failed call."""


class _RemoteTool(Tool):
    """The server checks the arguments, against a schema that need not map to Python's types."""

    def __init__(self, client: Any, listed: Any, name: str, timeout: float, **options: Any):
        async def call(**arguments: Any) -> Any:
            result = await client.call_tool(listed.name, arguments, read_timeout_seconds=timeout)
            parts = _parts(result)
            texts = [part for part in parts if isinstance(part, str)]
            if result.is_error:
                raise ToolError("\n".join(texts))
            return "\n".join(texts) if texts == parts else parts

        super().__init__(call, name, listed.description or "", **options)
        schema = {"type": "object", "properties": {}, **listed.input_schema}
        self.spec = ToolSpec(self.name, self.desc, schema)

    def load(self, arguments: Json) -> dict[str, Any]:
        return dict(jsonable(arguments))


def _parts(result: Any) -> list[str | Image | File]:
    parts = [part for part in map(_part, result.content) if str(part).strip()]
    # Servers also wrap a plain result in an object, where an empty one would look like data.
    data = result.structured_content
    if not parts and data is not None and data != {"result": ""}:
        return [show(data)]
    return parts


def _part(part: Any) -> str | Image | File:
    content = getattr(part, "resource", part)
    if hasattr(content, "text"):
        return str(content.text)
    if part.type == "resource_link":
        return str(part.uri)
    encoded = getattr(content, "blob", None) or getattr(content, "data", "")
    for kind in Image, File:
        with contextlib.suppress(InputError, ValueError):
            return kind(base64.b64decode(encoded))
    return f"[{getattr(content, 'mime_type', None) or part.type} content, which cannot be shown]"


@contextlib.asynccontextmanager
async def mcp_tools(
    server: Any,
    *,
    prefix: str = "",
    timeout: float = 60,
    side_effects: bool | None = None,
    approval: bool | Collection[str] = False,
) -> AsyncIterator[list[Tool]]:
    """Connect to an MCP server for the length of the block, and yield its tools for ReAct.

    Args:
        server: A URL, a command as a list, or an `mcp.Client` that is not yet connected.
        prefix: Text to put before each tool's name, to keep two servers' tools apart.
        timeout: The seconds to wait for any one call.
        side_effects: Whether the tools have side effects. By default each one has, unless the
            server marks it read-only.
        approval: True if every tool needs approval, or the names of those that do. A name is the
            server's own or the one that the model sees.
    """
    mcp = await anyio.to_thread.run_sync(import_extra, "mcp", "mcp")  # slow to import
    one_of("side_effects", side_effects, (None, True, False))
    if not isinstance(approval, bool | list | tuple | set | frozenset):
        raise ConfigurationError("approval must be True, False or a list of tool names.")
    named = set() if isinstance(approval, bool) else set(approval)
    timeout = positive("timeout", timeout)
    target = server
    if isinstance(server, list | tuple) and server:
        target = mcp.StdioServerParameters(command=str(server[0]), args=list(map(str, server[1:])))
    elif isinstance(server, str) and not server.startswith(("http://", "https://")):
        raise ConfigurationError("Give a URL, or a command as a list such as ['python', 'x.py'].")
    connected = False
    try:
        client = target
        if not isinstance(client, mcp.Client):
            client = mcp.Client(target, read_timeout_seconds=timeout)
        async with client:
            tools: list[Tool] = []
            unknown = set(named)
            async for listed in _listing(client):
                name = re.sub(r"[^A-Za-z0-9_-]", "_", prefix + listed.name)[:64]
                writes = not getattr(listed.annotations, "read_only_hint", False)
                options = {
                    "side_effects": writes if side_effects is None else side_effects,
                    "approval": approval is True or name in named or listed.name in named,
                }
                tools.append(_RemoteTool(client, listed, name, timeout, **options))
                unknown -= {name, listed.name}
            connected = True
            if unknown:  # a misspelt name must not leave a tool to run without approval
                raise ConfigurationError(
                    f"approval names {min(map(repr, unknown))}, but the server's tools are: "
                    f"{', '.join(tool.name for tool in tools)}."
                )
            yield tools
        return
    except Exception as raised:
        error = raised
    while isinstance(error, ExceptionGroup):  # the client's task groups wrap the block's own errors
        error = error.exceptions[0]
    if connected:
        raise error
    # A URL's password and query, and a command's arguments, may hold secrets.
    where = getattr(target, "command", "")
    if isinstance(server, str):
        where = re.sub(r"(?<=://).*@|\?.*", "", server)
    raise ConfigurationError(f"Cannot use the MCP server {where}: {error!r}") from None


async def _listing(client: Any) -> AsyncIterator[Any]:
    cursor = None
    while True:
        page = await client.list_tools(cursor=cursor)
        for listed in page.tools:
            yield listed
        cursor = page.next_cursor
        if not cursor:
            return
