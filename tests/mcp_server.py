import base64
import socket
import sys

import uvicorn
from mcp import types
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("shop", log_level="CRITICAL")
READS = types.ToolAnnotations(read_only_hint=True)


@server.tool(name="stock.count", annotations=READS)
def count(item: str, boxes: int = 1) -> int:
    """How many are in stock."""
    if item != "nails":
        raise ToolError(f"no such item: {item}")
    return 12 * boxes


@server.tool(annotations=READS)
def catalogue() -> str:
    return "x" * 100_000


@server.tool()
def order(item: str) -> str:
    return "ordered"


def encoded(data):
    return base64.b64encode(data).decode()


def resource(**content):
    return {"type": "resource", "resource": {"uri": "file:///x", **content}}


PNG = encoded(b"\x89PNG\r\n\x1a\n")
CONTENTS = {
    "no parts": [],
    "blank": [{"type": "text", "text": " \n"}],
    "empty file": [resource(text="")],
    "image": [{"type": "image", "data": PNG, "mimeType": "image/png"}],
    "captioned": [{"type": "text", "text": "a cat"}, resource(blob=PNG, mimeType="image/png")],
    "pdf": [resource(blob=encoded(b"%PDF-1.7"), mimeType="application/pdf")],
    "drawing": [{"type": "image", "data": encoded(b"<svg/>"), "mimeType": "image/svg+xml"}],
    "sound": [{"type": "audio", "data": encoded(b"RIFF"), "mimeType": "audio/wav"}],
    "link": [{"type": "resource_link", "uri": "file:///x", "name": "x"}],
}


@server.tool(annotations=READS)
def look(at: str) -> types.CallToolResult:
    return types.CallToolResult.model_validate({"content": CONTENTS[at]})


@server.tool(annotations=READS)
def find() -> str:
    return ""


if sys.argv[1:] == ["http"]:
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="error")).run([listener])
else:
    server.run()
