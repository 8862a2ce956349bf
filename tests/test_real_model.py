"""So small a model may write anything, so these assert what holds for any reply."""

import math
import socket
import subprocess
import sys
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

import pytest

import manyways as mw
from manyways.testing import local_model

pytestmark = [pytest.mark.downloads, pytest.mark.timeout(900)]


class Colour(mw.Signature):
    """Name the colour of the thing."""

    thing: str = mw.InputField()
    colour: Literal["red", "green", "blue"] = mw.OutputField()


class BriefColour(mw.Signature):
    """Name the colour of the thing."""

    # The server enforces the length, so the model cannot ramble past max_tokens.
    thing: str = mw.InputField()
    reasoning: str = mw.OutputField(max_length=40)
    colour: Literal["red", "green", "blue"] = mw.OutputField()


COLOURS = {"red", "green", "blue"}


@pytest.fixture(autouse=True)
def configured(real_lm):
    """One request at a time, so that the server reads a repeated prompt only once."""
    options = {"base_url": real_lm.base_url, "max_tokens": 200, "tool_calling": "text"}
    mw.configure(lm=mw.LM(f"llamacpp/{real_lm.model}", limits=mw.Limits(concurrency=1), **options))


async def test_best_of_n_streams_and_cancels(real_lm):
    pred = await mw.BestOfN(mw.Predict(Colour), 8, lambda args, pred: 1, 1, lm=real_lm)("grass")
    details = mw.details(pred)
    assert (pred.colour in COLOURS, details.stop_reason) == (True, "threshold")
    assert "cancelled" in [attempt.status for attempt in details.attempts]
    assert (details.calls[0].request["stream"], details.usage.completion_tokens > 0) == (True, True)


async def test_refine_asks_for_feedback():
    pred = await mw.Refine(mw.Predict(Colour), 2, lambda args, pred: 0, 1)("grass")
    details = mw.details(pred)
    assert (pred.colour in COLOURS, details.stop_reason) == (True, "exhausted")
    assert "<reward>" in details.calls[1].messages[1]["content"]
    assert details.calls[1].status == "completed"
    hint = (details.attempts[0].feedback or "").removeprefix("predict: ").strip()
    assert hint in details.calls[-1].messages[-1]["content"]


async def test_multi_chain_comparison():
    pred = await mw.MultiChainComparison(BriefColour, M=2)("grass")
    assert ([name for name, _ in pred], pred.colour in COLOURS) == (["reasoning", "colour"], True)
    assert "=== Attempt 2 ===" in mw.details(pred).calls[-1].messages[1]["content"]


async def test_react_with_text_steps(real_lm):
    def look(thing: str) -> str:
        """See what colour a thing is."""
        return "green"

    pred = await mw.ReAct(Colour, max_iters=2, tools=[look], lm=real_lm)("grass")
    details = mw.details(pred)
    assert (pred.colour in COLOURS, "tools" in details.calls[0].request) == (True, False)
    assert 1 <= len(details.trajectory) <= 2
    assert {call.status for call in details.calls} == {"completed"}
    assert all(
        s.observation == "green" for s in details.trajectory if s.tool == "look" and not s.failed
    )


@pytest.mark.parametrize("stream", [False, True])
async def test_confidence_is_the_share_among_the_allowed_values(real_lm, stream):
    lm = mw.LM(f"llamacpp/{real_lm.model}", base_url=real_lm.base_url, stream=stream, cache=True)
    ask = mw.Predict(Colour, lm=lm, logprobs=True, temperature=0)
    pred = await ask("grass")
    details = mw.details(pred)
    tokens = details.calls[0].response["choices"][0]["logprobs"]["content"]
    top = next(token for token in tokens if token["token"] == pred.colour)["top_logprobs"]
    shown = {each["token"]: math.exp(each["logprob"]) for each in top if each["token"] in COLOURS}
    assert len(shown) > 1
    share = shown[pred.colour] / sum(shown.values())
    assert details.field_confidence == {"colour": pytest.approx(share, abs=0.1)}
    assert mw.details(await ask("grass")).confidence == details.confidence


async def test_confidence_of_text_in_another_script():
    class Word(mw.Signature):
        thing: str = mw.InputField()
        word: Literal["緑色", "紅色"] = mw.OutputField()
        note: str = mw.OutputField(max_length=10)

    sure = mw.details(await mw.Predict(Word, logprobs=True)("grass")).field_confidence
    assert (list(sure), all(0 < each <= 1 for each in sure.values())) == (["word", "note"], True)


async def test_vote():
    pred = await mw.Vote(mw.Predict(Colour), 3)("grass")
    assert next(iter(mw.details(pred).tally)) == pred.colour


def test_an_overflow_is_recognised():
    with pytest.raises(mw.ContextWindowError):
        mw.Predict(Colour).sync("grass " * 9000)


def test_the_readmes_demo():
    script = Path(__file__).parent.parent / "examples/best_of_n.py"
    command = [sys.executable, "-W", "error", script, "--prompts", "1", "-n", "2"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "Best of 2  passed" in done.stdout) == (0, True), done.stderr


def test_the_tuning_example(real_lm, tmp_path):
    script = Path(__file__).parent.parent / "examples/tune.py"
    model = "--model", real_lm.model, "--base-url", real_lm.base_url
    command = [sys.executable, script, *model, "-n", "2", "--limit", "2"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, "mw.Predict(" in done.stdout) == (0, True), done.stderr
    assert len(mw.Pool.load(tmp_path / "reviews.pool.jsonl").samples) == 4


def connect(url):
    return socket.create_connection(("127.0.0.1", urlsplit(url).port))


def test_the_server_stops_with_its_block_and_with_a_killed_parent():
    with pytest.raises(KeyError), local_model(slots=1) as lm:
        raise KeyError
    with pytest.raises(ConnectionRefusedError):
        connect(lm.base_url)

    code = (
        "from manyways.testing import *\nwith local_model(slots=1) as m: input(m.base_url + '\\n')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], text=True, **pipes) as parent:
        url = parent.stdout.readline().strip()
        with connect(url):
            parent.kill()
    with pytest.raises(ConnectionError):  # noqa: PT012
        for _ in range(100_000):
            connect(url).close()


def test_a_file_that_is_not_a_model(tmp_path):
    (tmp_path / "bad.gguf").write_text("not a model")
    with pytest.raises(mw.LMError, match="did not start"), local_model(tmp_path / "bad.gguf"):
        pass


async def test_chat_and_its_drafts():
    async with mw.partials(mw.Chat(max_tokens=20), "Name a colour.") as growing:
        *drafts, last = [draft async for draft in growing]
    assert drafts
    assert all(last.text.strip().startswith(draft.text) for draft in drafts)


@pytest.mark.parametrize(
    "build",
    [
        lambda ask, judge: mw.Vote(ask, 3, reward_fn=judge, schedule="fast"),
        lambda ask, judge: mw.Tournament(ask, 2, "It is the true colour."),
        lambda ask, judge: mw.Cascade([mw.Vote(ask, 2), ask]),
        lambda ask, judge: mw.Aggregate(ask, 2, 2, 2),
        lambda ask, judge: mw.TreeSearch(ask, 2, judge, concurrency=1),
    ],
    ids=["vote", "tournament", "cascade", "aggregate", "tree"],
)
async def test_the_other_strategies(build):
    pred = await build(mw.Predict(Colour), mw.Judge("It is the true colour."))("grass")
    assert pred.colour in COLOURS
