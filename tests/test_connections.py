"""HTTP as servers really speak it, byte by byte, on each kind of connection."""

import contextlib
import gzip
import json

import anyio
import anyio.streams.buffered
import httpx
import pytest
from helpers import (
    every_loop,  # noqa: F401
    qa,
    server_tls,
)

import manyways as mw
from manyways.testing import Simulator

BODY = json.dumps({"choices": [{"message": {"content": '{"answer": "yes"}'}}]}).encode()
HANG_UP = None

pytestmark = pytest.mark.usefixtures("connection_kind")


def response(*headers, body=BODY, status="200 OK"):
    return "\r\n".join([f"HTTP/1.1 {status}", *headers, "", ""]).encode() + body


def chunked(data):
    return b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in (data[:9], data[9:], b""))


PLAIN = response(f"content-length: {len(BODY)}")


class Server:
    """Answers every request with the same pieces."""

    def __init__(self, pieces):
        self.pieces, self.heads, self.connections, self.hung_up = pieces, [], 0, anyio.Event()

    async def serve(self, stream):
        self.connections += 1
        incoming = anyio.streams.buffered.BufferedByteReceiveStream(stream)
        with contextlib.suppress(anyio.IncompleteRead, anyio.BrokenResourceError):
            async with stream:
                while True:
                    self.heads.append(head := await incoming.receive_until(b"\r\n\r\n", 10_000))
                    size = int(head.lower().partition(b"content-length: ")[2].split()[0])
                    if size < 1e6:
                        await incoming.receive_exactly(size)
                    for piece in filter(None, self.pieces):
                        await stream.send(piece)
                    if HANG_UP in self.pieces:
                        break
        self.hung_up.set()


@contextlib.asynccontextmanager
async def serving(*pieces, path="/v1", **options):
    server = Server(pieces)
    async with (
        await anyio.create_tcp_listener(local_host="127.0.0.1") as listener,
        anyio.create_task_group() as group,
    ):
        server.port = listener.extra(anyio.abc.SocketAttribute.local_port)
        group.start_soon(listener.serve, server.serve)
        url = f"http://127.0.0.1:{server.port}{path}"
        async with mw.LM("m", base_url=url, **{"max_retries": 0, **options}) as lm:
            yield server, qa(lm=lm)
        group.cancel_scope.cancel()


@pytest.mark.parametrize(
    ("pieces", "connections"),
    [
        ([PLAIN], 1),
        ([bytes([byte]) for byte in PLAIN], 1),
        ([response(status="103 Early Hints", body=b""), PLAIN], 1),
        ([response("transfer-encoding: chunked", body=chunked(BODY))], 1),
        (
            [
                response(
                    "transfer-encoding: chunked",
                    "content-encoding: gzip",
                    body=chunked(gzip.compress(BODY)),
                )
            ],
            1,
        ),
        ([response(f"content-length: {len(BODY)}", "connection: close")], 3),
        ([response(), HANG_UP], 3),
        ([response("transfer-encoding: chunked", body=chunked(BODY)[:-2] + b"x: y\r\n\r\n")], 1),
        ([PLAIN.replace(b"1.1", b"1.0"), HANG_UP], 3),
    ],
    ids=[
        "plain",
        "drip",
        "hints",
        "chunked",
        "gzip",
        "close",
        "until-the-end",
        "trailer",
        "http-1.0",
    ],
)
async def test_every_framing_is_read(pieces, connections):
    async with serving(*pieces) as (server, ask):
        assert [(await ask("q")).answer for _ in range(3)] == ["yes"] * 3
        assert server.connections == connections


@pytest.mark.parametrize(
    "reply",
    [
        response("content-length: 1", "transfer-encoding: chunked", body=chunked(BODY)),
        response(f"content-length: {len(BODY)}", "set-cookie: a\x01b"),
        response(f"content-length: {len(BODY)}", "x: a", " folded"),
        response("transfer-encoding: chunked", body=chunked(BODY).replace(b"9\r", b"9 \r", 1)),
        PLAIN.replace(b"\r\n", b"\n"),
    ],
    ids=["two-framings", "control-byte", "folded", "space-after-size", "bare-line-feeds"],
)
async def test_sloppy_http_is_read(reply):
    async with serving(reply) as (_, ask):
        assert [(await ask("q")).answer for _ in range(2)] == ["yes", "yes"]


async def test_http_that_only_httpx_reads_costs_one_retry_in_all():
    twice = response(*[f"content-length: {len(BODY)}"] * 2)
    async with serving(twice, max_retries=1) as (server, ask):
        assert [(await ask("q")).answer for _ in range(3)] == ["yes"] * 3
        assert len(server.heads) <= 4


async def test_a_connection_that_the_server_dropped_costs_no_retry():
    async with serving(PLAIN, HANG_UP) as (server, ask):
        await ask("q")
        await server.hung_up.wait()
        assert (await ask("q")).answer == "yes"
        assert server.connections == 2


@pytest.mark.parametrize("connection_kind", ["direct"], indirect=True)
@pytest.mark.parametrize("extra", [PLAIN.replace(b"yes", b"not"), PLAIN[:9], b"rubbish"])
async def test_a_reply_that_nobody_asked_for_goes_to_nobody(extra):
    async with serving(PLAIN + extra) as (_, ask):
        assert [(await ask("q")).answer for _ in range(2)] == ["yes", "yes"]


@pytest.mark.parametrize(
    "pieces",
    [
        [HANG_UP],
        [PLAIN[:20], HANG_UP],
        [PLAIN[:-1], HANG_UP],
        [response("transfer-encoding: chunked", body=chunked(BODY)[:-5]), HANG_UP],
        [b"SSH-2.0-OpenSSH\r\n\r\n"],
        [b"HTTP/1.1 200 OK\r\n" + b"x: y\r\n" * 50_000],
    ],
    ids=[
        "nothing",
        "half-a-head",
        "short-body",
        "no-last-chunk",
        "not-http",
        "endless-head",
    ],
)
async def test_a_broken_reply_is_our_error(pieces):
    async with serving(*pieces) as (_, ask):
        with pytest.raises(mw.LMError, match=r"The connection to m at .* failed: \w"):
            await ask("q")


async def test_a_redirect_to_nowhere_is_our_error():
    redirect = response("content-length: 0", "location: https:x", status="307 Moved", body=b"")
    async with serving(redirect) as (_, ask):
        with pytest.raises(mw.LMError, match="Redirects are not followed"):
            await ask("q")


async def test_a_server_that_hangs_up_during_a_long_request_is_our_error():
    refusal = response("content-length: 0", status="413 Too Large", body=b"")
    async with serving(refusal, HANG_UP) as (_, ask):
        with pytest.raises(mw.LMError, match=r"413|connection to m at .* failed"):
            await ask("q" * 20_000_000)


async def test_the_request_head():
    options = {"api_key": "secret", "extra_headers": {"User-Agent": "mine"}}
    async with serving(PLAIN, path="/a b/v1?v=2", **options) as (server, ask):
        await ask("q")
    first, *lines = server.heads[0].decode().split("\r\n")
    assert first == "POST /a%20b/v1/chat/completions?v=2 HTTP/1.1"
    assert len(lines) == len(headers := dict(line.lower().split(": ") for line in lines))
    assert headers["host"] == f"127.0.0.1:{server.port}"
    assert (headers["authorization"], headers["user-agent"]) == ("bearer secret", "mine")


@pytest.mark.parametrize(
    "headers",
    [{"a\r\nb": "c"}, {"a": "b\r\nc: d"}, {"a:": "b"}, {"": "a"}, {"Content-Length": "1"}],
)
def test_a_header_that_would_garble_the_request_is_refused(headers):
    with pytest.raises(mw.ConfigurationError, match=r"extra_headers|one line"):
        mw.LM("m", base_url="http://127.0.0.1:1/v1", extra_headers=headers)


async def test_a_certificate_for_another_name_is_refused(tmp_path, monkeypatch):
    with Simulator(tls=server_tls(tmp_path, monkeypatch)) as sim:
        lm = mw.LM("m", base_url=sim.url.replace("127.0.0.1", "localhost"))
        with pytest.raises(mw.LMError, match=r"Cannot trust .* not valid for 'localhost'"):
            await qa(lm=lm)("q")
        assert sim.requests == []


async def test_a_patch_on_httpx_sees_requests_even_with_a_connection_open(monkeypatch):
    async def mocked(self, request):
        return httpx.Response(200, stream=httpx.ByteStream(BODY.replace(b"yes", b"mocked")))

    async with serving(PLAIN) as (server, ask):
        await ask("q")
        monkeypatch.setattr(httpx.AsyncHTTPTransport, "handle_async_request", mocked)
        assert ((await ask("q")).answer, len(server.heads)) == ("mocked", 1)
