"""The Batch APIs, against the simulator, which the providers' own SDKs also accept."""

import itertools
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import anthropic
import anyio
import httpx
import openai
import pytest
from helpers import both_loops, command, passes, qa  # noqa: F401

import manyways as mw
from manyways._models.batch_api import jobs, services
from manyways._models.batch_api.files import JobFiles, JobRecord
from manyways.testing import FakeLM, Fault, Simulator

APIS = pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])
HELLO = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture(autouse=True)
def hurried(monkeypatch, tmp_path):
    """Jobs go out on the test's cue, `Tick.expect`, so that their sizes depend on no timing."""

    async def until_all_wait(self):
        while True:
            await anyio.sleep(0.002)
            if len(self._pending) >= (Tick.sizes[0] if Tick.sizes else 0):
                break
        Tick.sizes = Tick.sizes[1:]

    Tick.sizes, Tick.real = [], jobs.Jobs._until_quiet
    monkeypatch.setattr(jobs.Jobs, "_until_quiet", until_all_wait)
    monkeypatch.setattr(jobs, "_FIRST_POLL", 0.002)
    monkeypatch.setenv("MANYWAYS_CACHE_DIR", str(tmp_path))


class Tick:
    @staticmethod
    def expect(*sizes):
        Tick.sizes = list(sizes)


def counting(request):
    """Row n passes at its attempt n modulo 3."""
    row = int(request.prompt.split()[1])
    return {"answer": "pass" if request.body["seed"] == row % 3 else f"row {row}"}


def rows(count):
    return [{"question": n} for n in range(count)]


def sizes(sim):
    return [len(job.entries) for job in sim.jobs]


def stored(tmp_path):
    return list((tmp_path / "batches").glob("*"))


@APIS
async def test_a_strategy_becomes_rounds_of_jobs_with_nothing_speculative(api, tmp_path):
    Tick.expect(90, 60, 30)
    with Simulator(replies=counting) as sim:
        lm = sim.lm(api=api, batch_api=True, seed=0, price=(1, 5), timeout=1e-6)
        results = await mw.batch(mw.BestOfN(qa(), 3, passes, 1, lm=lm), rows(90))
    assert ([r.prediction.answer for r in results], sizes(sim)) == (["pass"] * 90, [90, 60, 30])
    first = [mw.details(r.prediction).attempts[0].prediction.answer for r in results]
    assert first == [f"row {n}" if n % 3 else "pass" for n in range(90)]
    tokens = sum(r.usage.prompt_tokens + 5 * r.usage.completion_tokens for r in results)
    assert sum(r.usage.cost for r in results) == pytest.approx(sim.bill) == tokens / 2e6
    assert await anyio.to_thread.run_sync(stored, tmp_path) == []


def test_requests_that_wait_together_become_one_job(monkeypatch):
    monkeypatch.setattr(jobs.Jobs, "_until_quiet", Tick.real)
    with Simulator() as sim:
        mw.BestOfN(qa(), 5, passes, lm=sim.lm(batch_api=True)).sync("q")
    assert sizes(sim) == [5]


@APIS
async def test_entries_that_fail_or_expire(api):
    faults = {"1": Fault("disconnect"), "2": Fault("server_error")}

    def reply(request):
        row = request.prompt[-1]
        return Fault("bad_request", "No 3.") if row == "3" else faults.pop(row, {"answer": row})

    Tick.expect(4, 2)
    with Simulator(replies=reply) as sim:
        results = await mw.batch(qa(lm=sim.lm(api=api, batch_api=True)), rows(4))
    assert [r.prediction and r.prediction.answer for r in results] == ["0", "1", "2", None]
    assert ("No 3" in str(results[3].error), sizes(sim)) == (True, [4, 2])


@pytest.mark.parametrize(("limit", "value"), [("most_entries", 2), ("most_bytes", 1500)])
async def test_jobs_are_split_at_the_size_limits(limit, value, monkeypatch):
    monkeypatch.setattr(services.OpenAI, limit, value)
    Tick.expect(5)
    with Simulator() as sim:
        await mw.batch(qa(lm=sim.lm(batch_api=True)), rows(5))
    assert sorted(sizes(sim)) == [1, 2, 2]


class Meddling(httpx.AsyncHTTPTransport):
    def __init__(self, meddle):
        super().__init__()
        self.meddle = meddle

    async def handle_async_request(self, request):
        response = await super().handle_async_request(request)
        await response.aread()
        return self.meddle(request, response) or response


@pytest.mark.parametrize("api", ["chat", "anthropic"])
async def test_a_job_whose_receipt_was_lost_is_found_and_not_sent_again(api):
    def lose_it(request, response):
        if request.method == "POST" and request.url.path.endswith("/batches"):
            raise httpx.ReadError("The line went dead.")

    with Simulator() as sim:
        async with httpx.AsyncClient(transport=Meddling(lose_it)) as client:
            pred = await qa(lm=sim.lm(api=api, batch_api=True, http_client=client))("q")
    assert (pred.answer, sizes(sim)) == ("pass", [1])


async def test_a_job_that_is_too_large_for_the_queue_goes_in_smaller_ones():
    def refuse_large(request, response):
        job = response.json() if "/batches/" in request.url.path else {}
        if job and job["request_counts"]["total"] > 2:
            errors = {"data": [{"code": "token_limit_exceeded", "message": "Too many."}]}
            return httpx.Response(200, json={"status": "failed", "errors": errors})
        return None

    Tick.expect(4, 4)
    with Simulator() as sim:
        async with httpx.AsyncClient(transport=Meddling(refuse_large)) as client:
            results = await mw.batch(qa(lm=sim.lm(batch_api=True, http_client=client)), rows(4))
    assert ([r.error for r in results], sizes(sim)) == ([None] * 4, [4, 2, 2])


async def test_a_server_with_no_batch_api_is_named(respx_mock):
    respx_mock.post("http://model.test/v1/files").respond(404)
    with pytest.raises(mw.LMError, match="has no Batch API"):
        await qa(lm=mw.LM("m", base_url="http://model.test/v1", batch_api=True))("q")


@APIS
async def test_a_run_that_is_stopped_leaves_its_job_and_the_next_picks_it_up(api, caplog, capsys):
    async def reply(request):
        await sim.wait_for(lambda: go_on or request.body["seed"] == 0)
        return counting(request)

    def solve():
        lm = sim.lm(api=api, batch_api=True, seed=0)
        return mw.Refine(
            qa(), 3, lambda args, pred: mw.Score(pred.answer == "pass", "No."), 1, lm=lm
        )

    go_on = False
    Tick.expect(6, 4, 2)
    with Simulator(replies=reply) as sim, caplog.at_level(logging.WARNING):
        async with anyio.create_task_group() as group:
            group.start_soon(mw.batch, solve(), rows(6))
            await sim.wait_for(lambda: len(sim.requests) == 10)
            group.cancel_scope.cancel()
        assert "is still running at the provider" in caplog.text
        go_on = True
        results = await mw.batch(solve(), rows(6))
    assert ([r.prediction.answer for r in results], sizes(sim)) == (["pass"] * 6, [6, 4, 2])


def test_the_command_has_it_and_forecasts_half_the_price(tmp_path):
    (tmp_path / "in.csv").write_text("question\na\nb\n")
    Tick.expect(2)
    with Simulator() as sim:
        line = ["batch", "question -> answer", "in.csv", "--model", "vllm/m", "--base-url", sim.url]
        line += ["--batch-api", "--price", "0", "1000", "--param", "max_tokens=1000"]
        assert "$2.00" in command(tmp_path, *line, "--dry-run")[1]
        assert (command(tmp_path, *line, "-o", "out.jsonl")[0], sizes(sim)) == (0, [2])


@pytest.mark.slow
def test_ctrl_c_says_that_the_job_goes_on_and_the_bar_shows_it(tmp_path):
    (tmp_path / "in.csv").write_text("question\na\nb\n")
    quick_log = "import manyways._datasets.progress as p; p._LOG_SECONDS = 0.05"
    with Simulator(batch_seconds=600) as sim:
        line = [sys.executable, "-c", f"{quick_log}; from manyways._cli.main import main; main()"]
        line += ["batch", "question -> answer", "in.csv", "-o", "out.jsonl", "--batch-api"]
        line += ["--model", "vllm/m", "--base-url", sim.url]
        with subprocess.Popen(line, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
            assert any(
                "a job of 2 requests is in progress (0 of 2)" in text for text in process.stderr
            )
            process.send_signal(signal.SIGINT)
            said = process.stderr.read()
    assert (process.returncode, "batch-0 is still running" in said) == (130, True)
    assert (len(stored(tmp_path)), "Traceback" in said) == (1, False)


@pytest.mark.parametrize("sample", ["batch-jobs-v1", "batch-jobs-v2"])
def test_the_stored_sample_is_picked_up(sample, tmp_path, respx_mock):
    folder = shutil.copytree(Path(__file__).parent / "frozen" / sample, tmp_path / "jobs")
    (entry,) = json.loads(next(folder.iterdir()).read_text())["entries"]
    reply = {"choices": [{"message": {"content": '{"answer": "kept"}'}}]}
    line = {"custom_id": entry, "response": {"status_code": 200, "body": reply}}
    job = {"status": "completed", "output_file_id": "out"}
    respx_mock.get("http://model.test/v1/batches/batch-0").respond(json=job)
    respx_mock.get("http://model.test/v1/files/out/content").respond(json=line)
    lm = mw.LM("m", base_url="http://model.test/v1", batch_api=folder)
    assert qa(lm=lm).sync("q").answer == "kept"


def test_openais_sdk_accepts_the_simulators_batch_api():
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": HELLO}
    with Simulator() as sim, openai.OpenAI(base_url=sim.url, api_key="k") as sdk:
        file = sdk.files.create(file=("in.jsonl", json.dumps(line).encode()), purpose="batch")
        job = sdk.batches.create(
            input_file_id=file.id, endpoint=line["url"], completion_window="24h"
        )
        while job.status != "completed":
            job = sdk.batches.retrieve(job.id)
        for each in file, job, *sdk.batches.list():
            type(each).model_validate(each.to_dict())
        result = json.loads(sdk.files.content(job.output_file_id).text)
    assert result["response"]["body"]["choices"][0]["message"]["content"] == "pass"


def test_anthropics_sdk_accepts_the_simulators_batch_api():
    with (
        Simulator(replies=["pass", Fault("bad_request")]) as sim,
        anthropic.Anthropic(base_url=sim.url.removesuffix("/v1"), api_key="k") as sdk,
    ):
        batches = sdk.messages.batches
        job = batches.create(requests=[{"custom_id": name, "params": HELLO} for name in "ab"])
        while job.processing_status != "ended":
            job = batches.retrieve(job.id)
        failed, answered = results = list(batches.results(job.id))
        for each in job, *results:
            type(each).model_validate(each.to_dict())
    assert (failed.result.type, answered.result.message.content[0].text) == ("errored", "pass")


async def test_a_cost_budget_holds_though_entries_leave_together():
    with Simulator() as sim, mw.context(budget=mw.Budget(cost=0.001)):
        await mw.batch(qa(lm=sim.lm(batch_api=True, price=(1, 5), max_tokens=20)), rows(40))
    assert 0.00085 <= sim.bill <= 0.001


async def test_a_trial_on_one_row_leaves_the_job_for_the_others(caplog):
    async def reply(request):
        await sim.wait_for(lambda: go_on)
        return {"answer": "a"}

    go_on = False
    Tick.expect(5)
    with Simulator(replies=reply) as sim:
        async with anyio.create_task_group() as group:
            group.start_soon(mw.batch, qa(lm=sim.lm(batch_api=True)), rows(5))
            await sim.wait_for(lambda: len(sim.requests) == 5)
            group.cancel_scope.cancel()
        go_on = True
        for count in 1, 5:
            await mw.batch(qa(lm=sim.lm(batch_api=True)), rows(count))
    assert sizes(sim) == [5]


async def test_a_stored_failure_that_may_be_mended_is_sent_again():
    with Simulator(replies=[Fault("no_credit"), {"answer": "paid"}]) as sim:
        with pytest.raises(mw.RateLimitError):
            await qa(lm=sim.lm(batch_api=True))("q")
        assert (await qa(lm=sim.lm(batch_api=True))("q")).answer == "paid"


async def test_an_unreadable_poll_does_not_abandon_the_job():
    def garble(request, response):
        return pages.pop() if pages and "/batches/" in request.url.path else None

    pages = [httpx.Response(200, text="<html>Sign in</html>")]
    with Simulator() as sim:
        async with httpx.AsyncClient(transport=Meddling(garble)) as client:
            pred = await qa(lm=sim.lm(batch_api=True, http_client=client))("q")
    assert (pred.answer, sizes(sim), pages) == ("pass", [1], [])


def test_two_processes_may_save_one_job_at_the_same_time(tmp_path, monkeypatch):
    store, record = JobFiles(tmp_path, "model"), JobRecord(path="/chat", entries=["a-1"])
    fsync, others = os.fsync, [JobFiles(tmp_path, "model")]

    def interrupted(descriptor):
        if others:
            others.pop().save(record)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", interrupted)
    store.save(record)
    assert store.load() == [record]
    assert len(list(tmp_path.iterdir())) == 1


async def meddled(sim, meddle, **options):
    """The answer, or the error, of one call whose responses pass through `meddle`."""
    async with httpx.AsyncClient(transport=Meddling(meddle)) as client:
        lm = sim.lm(batch_api=True, http_client=client, **options)
        try:
            return (await qa(lm=lm)("q")).answer
        except mw.Error as error:
            return str(error)


@pytest.mark.parametrize("api", ["chat", "anthropic"])
async def test_a_receipt_lost_in_an_outage_stops_the_run_and_the_next_finds_the_job(api):
    def outage(request, response):
        return httpx.Response(503) if "/batches" in request.url.path else None

    spare = FakeLM({"answer": "spare"})
    with Simulator() as sim:
        assert "Cannot tell" in await meddled(sim, outage, api=api, fallback=spare, api_key="one")
        nothing = httpx.Response(200, json={"data": []})
        said = await meddled(sim, lambda *_: nothing, api=api, api_key="another")
        assert "another API key" in said
        assert await meddled(sim, lambda *_: None, api=api, api_key="one") == "pass"
    assert (sizes(sim), spare.requests) == ([1], [])


@pytest.mark.parametrize(("misses", "said"), [(1, "pass"), (99, "were not sent again")])
async def test_a_job_that_a_poll_cannot_find_is_not_sent_again(misses, said):
    def not_found(request, response):
        is_poll = "/batches/" in request.url.path
        return httpx.Response(404) if is_poll and next(polls) < misses else None

    polls = itertools.count()
    with Simulator() as sim:
        assert said in await meddled(sim, not_found)
    assert sizes(sim) == [1]


async def test_expired_entries_go_to_the_next_job_and_never_to_a_fallback():
    spare = FakeLM({"answer": "spare"})
    with Simulator(replies=[Fault("disconnect"), {"answer": "late"}]) as sim:
        assert await meddled(sim, lambda *_: None, fallback=spare) == "late"
    with Simulator(replies=Fault("disconnect")) as sim:
        assert "expired" in await meddled(sim, lambda *_: None, fallback=spare, max_retries=0)
    assert spare.requests == []


async def test_an_entry_that_an_earlier_runs_budget_cut_short_is_asked_for_again():
    async def reply(request):
        await sim.wait_for(lambda: go_on)
        return {"answer": "word" * 500}

    go_on = False
    with Simulator(replies=reply) as sim:
        async with anyio.create_task_group() as group:
            with mw.context(budget=mw.Budget(tokens=400)):
                group.start_soon(mw.batch, qa(lm=sim.lm(batch_api=True)), rows(1))
            await sim.wait_for(lambda: sim.requests)
            group.cancel_scope.cancel()
        go_on = True
        pred = await mw.Predict("question -> answer", lm=sim.lm(batch_api=True))(0)
    assert (len(pred.answer), sizes(sim)) == (2000, [1, 1])
    assert len(sim.requests[1].messages) == len(sim.requests[0].messages)


@pytest.mark.parametrize(
    ("api", "damage"),
    [
        ("chat", lambda line: line[: len(line) // 2]),
        ("chat", lambda line: line[:5]),
        ("chat", lambda line: line.replace(b'"body":', b'"lost":')),
        ("responses", lambda line: line.replace(b'"body":', b'"body": null, "lost":')),
        ("anthropic", lambda line: line[:-9] + b"\xff"),
        ("anthropic", lambda line: line.replace(b'"message":', b'"lost":')),
    ],
)
async def test_a_damaged_line_of_results_fails_only_its_row(api, damage):
    def meddle(request, response):
        if request.url.path.endswith(("/content", "/results")):
            first, second, third = response.content.splitlines()
            return httpx.Response(200, content=b"\n".join([first, damage(second), third]))
        return None

    Tick.expect(3)
    with Simulator() as sim:
        async with httpx.AsyncClient(transport=Meddling(meddle)) as client:
            lm = sim.lm(api=api, batch_api=True, http_client=client, max_retries=0)
            results = await mw.batch(qa(lm=lm), rows(3))
    assert (sorted(result.error is None for result in results), sizes(sim)) == ([0, 1, 1], [3])
