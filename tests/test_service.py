import contextlib
import json
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import anyio
import httpx
import pytest
from helpers import gather

from manyways.testing import Fault, Simulator, ToolCall

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parent.parent / "examples/service.py"
LONG = "word " * 40


class Service:
    def __init__(self, folder):
        self.sim, self.folder = Simulator(replies=self.reply), folder

    def start(self):
        self.processes.enter_context(self._running())

    @contextlib.contextmanager
    def _running(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        options = ["--port", str(port), "--model", "vllm/m", "--base-url", self.sim.url]
        options += ["--folder", self.folder / "approvals"]
        pipes = {"stderr": subprocess.PIPE, "text": True}
        with (
            (self.folder / "printed").open("a") as printed,
            subprocess.Popen(
                [sys.executable, SCRIPT, *options], stdout=printed, **pipes
            ) as process,
        ):
            try:
                assert any("Uvicorn running" in line for line in process.stderr)
                self.process, self.url = process, f"http://127.0.0.1:{port}"
                yield
            finally:
                process.kill()
            assert "Traceback" not in process.stderr.read()

    async def reply(self, request):
        text = request.prompt.removeprefix("text: ")
        if text == "slow" and request is self.sent(text)[0]:
            return {"summary": LONG}
        if text in ("slow", "/summarize", "/summarize/events", "crowd"):
            await anyio.sleep_forever()
        if text == "refund":
            refund = ToolCall("refund", {"order": "A17", "dollars": 20})
            steps = refund, Fault("bad_key"), ToolCall("finish", {"reply": "Done."})
            return steps[len(self.sent(text)) - 1]
        if text == "last":
            await self.sim.wait_for(lambda: self.sent("go on"))
        if text in ("bad_key", "no_credit", "context_overflow"):
            return Fault(text)
        return {"summary": LONG if text == "wordy" else "Short."}

    def sent(self, text, status=None):
        found = [r for r in self.sim.requests if r.prompt == f"text: {text}"]
        return [request for request in found if status in (None, request.status)]

    async def post(self, text, path="/summarize", tenant="pro", **job):
        return await self.send(path, {"text": text, **job}, tenant)

    async def send(self, path, body, tenant):
        async with httpx.AsyncClient(timeout=None, trust_env=False) as client:
            return await client.post(self.url + path, json=body, headers={"x-tenant": tenant})


@pytest.fixture
def service(tmp_path):
    service = Service(tmp_path)
    with service.sim, contextlib.ExitStack() as service.processes:
        service.start()
        yield service


async def test_answers_budgets_deadlines_statuses_and_events(service):
    assert (await service.post("hi")).json() == {
        "summary": "Short.",
        "reward": 1,
        "stop_reason": "threshold",
    }
    for tenant, stop_reason, sent in ("free", "budget", 2), ("pro", "exhausted", 6):
        assert (await service.post("wordy", tenant=tenant)).json()["stop_reason"] == stop_reason
        assert len(service.sent("wordy")) == sent
    best_so_far = (await service.post("slow", seconds=3)).json()
    assert (best_so_far["summary"], best_so_far["stop_reason"]) == (LONG, "budget")
    assert (await service.post("slow", seconds=0.01)).status_code == 504
    assert (await service.post("hi", tenant="stranger")).status_code == 401
    for text, status in ("", 422), ("bad_key", 502), ("no_credit", 502), ("context_overflow", 400):
        assert (await service.post(text)).status_code == status
    for text, last in ("hi", "result"), ("bad_key", "error"):
        response = await service.post(text, "/summarize/events")
        events = [
            json.loads(line[6:]) for line in response.text.splitlines() if line[:5] == "data:"
        ]
        assert (events[0]["type"], events[-1]["type"]) == ("attempt_started", last)
        assert service.sim.url not in response.text


async def test_a_client_that_hangs_up_stops_the_spending(service):
    for path in "/summarize", "/summarize/events":
        async with anyio.create_task_group() as group:
            group.start_soon(service.post, path, path)
            await service.sim.wait_for(lambda path=path: len(service.sent(path)) == 4)
            group.cancel_scope.cancel()
        await service.sim.wait_for(lambda path=path: len(service.sent(path, "disconnected")) == 4)
        await service.sim.wait_for(lambda: service.sim.connections == 0)
    await service.post("hi", tenant="free")
    assert len(service.sim.requests) - len(service.sent("hi")) == 8


async def test_overload_is_refused_at_once(service):
    async def post():
        responses.append(await service.post("crowd", tenant="free"))
        group.cancel_scope.cancel()

    responses = []
    async with anyio.create_task_group() as group:
        for _ in range(4):
            group.start_soon(post)
    assert [(r.status_code, r.headers["retry-after"]) for r in responses] == [(503, "1")]


async def test_a_shutdown_lets_calls_in_progress_finish(service):
    async def stop():
        await service.sim.wait_for(lambda: service.sent("last"))
        service.process.send_signal(signal.SIGTERM)
        lines = service.process.stderr
        await anyio.to_thread.run_sync(lambda: any("Waiting for connections" in x for x in lines))
        async with httpx.AsyncClient(trust_env=False) as client:
            body = {"messages": [{"role": "user", "content": "text: go on"}]}
            await client.post(f"{service.sim.url}/chat/completions", json=body)

    response, _ = await gather(service.post("last"), stop())
    assert response.json()["summary"] == "Short."
    assert "Application shutdown complete" in await anyio.to_thread.run_sync(
        service.process.stderr.read
    )


async def test_a_refund_is_approved_once_in_another_process(service):
    async def decide(decision, tenant="pro"):
        path = f"/approvals/{paused['approval']}"
        return await service.send(path, {paused["calls"][0]["id"]: decision}, tenant)

    def refunds():
        return re.findall("^Refund .*", (service.folder / "printed").read_text(), re.M)

    response = await service.post("refund", "/support")
    paused = response.json()
    assert (response.status_code, paused.keys()) == (202, {"approval", "calls"})
    assert paused["calls"][0]["args"] == {"order": "A17", "dollars": 20}
    service.process.kill()
    await anyio.to_thread.run_sync(service.start)

    assert (await decide(True, tenant="free")).status_code == 404
    assert (await decide(1)).status_code == 422
    assert await anyio.to_thread.run_sync(refunds) == []
    # The provider fails just after the refund. The retry goes on from there, and only one does.
    assert (await decide(True)).status_code == 502
    responses = sorted(await gather(decide(True), decide(True)), key=lambda r: r.status_code)
    assert (responses[0].json(), responses[1].status_code in (200, 409)) == (
        {"reply": "Done."},
        True,
    )
    assert (await decide(False)).json() == {"reply": "Done."}
    assert refunds() == [f"Refund {paused['calls'][0]['id']}: $20 for 'A17'"]
    assert len(service.sent("refund")) == 3
