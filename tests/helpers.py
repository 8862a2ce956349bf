import ast
import asyncio
import contextlib
import re
import selectors
import signal
import ssl
import sys
import warnings
from pathlib import Path
from unittest import mock

import anyio
import httpx
import pytest
import trio.testing
import trustme
from click.testing import CliRunner

import manyways as mw
from manyways._cli import loading
from manyways._cli.main import main
from manyways.testing import FakeLM

URL = "http://model.test/v1"
CHAT = f"{URL}/chat/completions"


class _JumpingSelector(selectors.DefaultSelector):
    time = 0.0

    def select(self, timeout=None):
        if timeout is None:
            return super().select()
        self.time += timeout
        return super().select(0)


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_JumpingSelector())

    def time(self):
        return self._selector.time


def virtual_options(backend):
    if backend == "trio":
        return {"clock": trio.testing.MockClock(autojump_threshold=0)}
    return {"loop_factory": _VirtualLoop}


def run_virtual(backend, function, *args):
    return anyio.run(function, *args, backend=backend, backend_options=virtual_options(backend))


@pytest.fixture(params=["asyncio", "trio"], name="anyio_backend")
def virtual_clock(request):
    """Import this into a module to run its tests on a clock that jumps whenever all tasks wait."""
    return request.param, virtual_options(request.param)


@pytest.fixture(params=["asyncio", "trio"], name="anyio_backend")
def both_loops(request):
    """Import this into a module that tests tasks, threads or processes on a real clock."""
    return request.param


@pytest.fixture(
    params=["asyncio", "trio", pytest.param("uvloop", marks=pytest.mark.slow)], name="anyio_backend"
)
def every_loop(request):
    """Import this into a module that tests sockets or threads, which uvloop does its own way."""
    return ("asyncio", {"use_uvloop": True}) if request.param == "uvloop" else request.param


class Stopwatch:
    def __init__(self):
        self.start = anyio.current_time()

    def __call__(self):
        return round(anyio.current_time() - self.start, 4)


def qa(**options):
    return mw.Predict("question -> answer", **options)


def use(replies, **options):
    mw.configure(lm=(lm := FakeLM(replies, **options)))
    return lm


def timed(*plan, **options):
    """A model whose attempt i takes plan[i][0] seconds and then gives plan[i][1]."""

    async def reply(request):
        seconds, answer = plan[request.body["seed"]]
        await anyio.sleep(seconds)
        return {"answer": answer} if isinstance(answer, str) else answer

    return use(reply, seed=0, **options)


async def as_number(args, pred):
    return float(pred.answer)


async def passes(args, pred):
    return pred.answer == "pass"


async def gather(*coroutines):
    results = [None] * len(coroutines)

    async def run(i):
        results[i] = await coroutines[i]

    async with anyio.create_task_group() as group:
        for i in range(len(coroutines)):
            group.start_soon(run, i)
    return results


def statuses(result):
    return [attempt.status for attempt in mw.details(result).attempts]


def completion(content='{"answer": "ok"}', finish="stop", usage=None, headers=None, **message):
    choice = {"message": {"role": "assistant", "content": content, **message}}
    body = {"choices": [choice | {"finish_reason": finish}], "usage": usage}
    return httpx.Response(200, json=body, headers=headers)


def failure(status, message="no", headers=None, **error):
    return httpx.Response(status, json={"error": {"message": message, **error}}, headers=headers)


def server_tls(tmp_path, monkeypatch):
    """A server context, with its authority trusted through SSL_CERT_FILE."""
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    return context


def command(folder, *arguments):
    """Run `manyways` in this process, and put back what it changes. Gives (exit code, output)."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    with contextlib.chdir(folder), warnings.catch_warnings(), mock.patch("sys.path", sys.path[:]):
        warnings.simplefilter("default")
        try:
            done = CliRunner().invoke(main, arguments, catch_exceptions=False)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            mw.configure(lm=None)
            loading._run_file.cache_clear()
            for name, module in list(sys.modules.items()):
                if str(vars(module).get("__file__")).startswith(str(folder)):
                    del sys.modules[name]
    return done.exit_code, done.output


def manual(page):
    """The classes that a page of the manual defines, so that tests try those very lines."""
    text = (Path(__file__).parent.parent / "docs" / page).read_text("utf-8")
    source = "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.M | re.S))
    tree = ast.parse(source)
    tree.body = [
        node
        for node in tree.body
        if isinstance(node, ast.Import | ast.ImportFrom | ast.ClassDef)
        or ast.unparse(node).startswith("log =")
    ]
    names = {"__name__": "manual"}
    exec(compile(tree, page, "exec"), names)
    return names
