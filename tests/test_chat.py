"""Chat, its extractors, PDFs, drafts and replay."""

import json
import random

import anyio
import pytest
from helpers import (
    command,
    use,
    virtual_clock,  # noqa: F401
)

import manyways as mw
from manyways import lowlevel
from manyways.testing import FakeLM, Simulator, ToolCall

APIS = "chat", "responses", "anthropic"
PDF = b"%PDF-1.4\n%%EOF"
TOOL = {"type": "function", "function": {"name": "stock", "parameters": {"type": "object"}}}
CALL = {"id": "a", "type": "function", "function": {"name": "stock", "arguments": "{}"}}
MESSAGES = [
    {"role": "user", "name": "ann", "content": [{"type": "text", "text": "Stock?"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "7"},
]


@pytest.mark.parametrize(
    ("extract", "text", "answer"),
    [
        ("boxed", r"\boxed{1} no, \boxed{\frac{1}{2}}", r"\frac{1}{2}"),
        ("boxed", r"\boxed{\{1\}} ", r"\{1\}"),
        ("boxed", r"\boxed{4", None),
        ("number", "3 and 4 make $1,200.50.", 1200.5),
        ("number", "The answer is -7, as in step 2.", -7),
        ("number", r"So \boxed{\frac{1}{4}} in 2 steps", 0.25),
        ("number", "None at all.", None),
        ("choice", "A cat is no dog. The answer is **(C)**.", "C"),
        ("choice", "Answer: I think it is (C)", "C"),
        ("code", "```py\na\n```\nIt prints:\n```text\n3\n```", "a"),
        ("number", "The answer is 42 (since x = 3)", 42),
        ("number", "The answer is 42. Check: 42/6 = 7", 42),
        ("number", "#### Step 2\nSo she has 18 eggs.", 18),
        ("number", r"\boxed{\frac{-1}{2}}", -0.5),
        ("number", r"\boxed{x = \$10\,000 \text{ a year}}", 10_000),
        ("number", r"\boxed{2^{10}}", None),
        ("number", r"\boxed{1\frac{1}{2}}", None),
        ("choice", "B) Paris, since (A) is in Spain", "B"),
        ("choice", "Answer: B\nThe tempting wrong choice is C.", "B"),
        ("choice", "B) Paris", "B"),
        ("choice", "A cat is no dog.", None),
        ("code", "```py\na\n```\nOr:\n```python\nif b:\n    c\n```", "if b:\n    c"),
        ("code", "```python\nif b:", None),
        ("boxed", r"<think>\boxed{3}</think>No idea.", None),
        (str.upper, "a", "A"),
        (None, " a\n", " a\n"),
    ],
)
async def test_extractors(extract, text, answer):
    lm = use([text])
    assert (await mw.Chat(extract=extract)("Q")).answer == answer
    assert lm.requests[0].body["messages"] == [{"role": "user", "content": "Q"}]
    assert "response_format" not in lm.requests[0].body


async def test_messages_and_tools_are_sent_as_given():
    lm = use(["Seven."])
    await mw.Chat(tools=[TOOL], tool_choice="auto")(MESSAGES)
    assert lm.requests[0].body == {
        "model": "fake",
        "messages": MESSAGES,
        "tools": [TOOL],
        "tool_choice": "auto",
    }


@pytest.mark.parametrize("api", APIS)
async def test_a_conversation_with_tools_in_each_format(api):
    lm = use([ToolCall("stock", {"item": 1})], api=api)
    pred = await mw.Chat("Be brief.", tools=[TOOL])(MESSAGES)
    assert pred.finish_reason == "tool_calls"
    assert json.loads(pred.tool_calls[0]["function"]["arguments"]) == {"item": 1}
    assert all(word in json.dumps(lm.requests[0].body) for word in ("Stock?", "Be brief.", '"7"'))


async def test_a_reply_that_is_cut_off_has_no_answer():
    class Short:
        description = lowlevel.ModelDescription(name="short")

        async def complete(self, request):
            return lowlevel.Reply(text="So far 12", cut_off=True)

    pred = await mw.Chat(extract="number", lm=Short())("Q")
    assert (pred.text, pred.answer, pred.finish_reason) == ("So far 12", None, "length")


@pytest.mark.parametrize("messages", [[], [{"content": "x"}], 3, [{"role": "user", "content": 3}]])
async def test_bad_messages_are_refused_unsent(messages):
    lm = use([])
    with pytest.raises(mw.InputError, match="essage"):
        await mw.Chat()(messages)
    assert not lm.requests


async def test_refine_shows_the_feedback_and_the_answer_that_failed():
    lm = use(["x = 1", "x = 2"])
    reward = lambda args, pred: mw.Prediction(score=pred.answer == "x = 2", feedback="Line 1.")  # noqa: E731
    assert (await mw.Refine(mw.Chat(), 2, reward, 1)("Code?")).answer == "x = 2"
    asked = lm.requests[1].body["messages"][-1]["content"]
    assert all(part in asked for part in ("Code?", "Line 1.", "x = 1"))


@pytest.mark.parametrize(
    ("api", "kind"), [*zip(APIS, ("file", "input_file", "document"), strict=True)]
)
async def test_a_pdf_in_each_format(api, kind):
    lm = use([{"title": "T"}], api=api)
    await mw.Predict("paper: mw.File -> title")(mw.File(PDF))
    assert f'"type": "{kind}"' in json.dumps(lm.requests[0].body)


async def test_a_signature_string_knows_file_without_an_import():
    use([{"title": "T"}])
    assert (await mw.Predict("paper: File -> title")(mw.File(PDF))).title == "T"
    with pytest.raises(mw.InputError, match=r"wrap the path or bytes in mw\.File"):
        await mw.Predict("paper: File -> title")(mw.Image("https://example.com/a.png"))


async def test_anthropic_is_not_sent_the_response_format_that_means_plain_text():
    lm = use(["Hello"], api="anthropic")
    assert (await mw.Chat(response_format={"type": "text"})("Hi")).text == "Hello"
    assert lm.requests[0].body.keys().isdisjoint({"response_format", "output_config"})
    with pytest.raises(mw.InputError, match="only with a schema"):
        await mw.Chat(response_format={"type": "json_object"})("Hi")


async def test_a_pdf_is_refused_where_none_is_taken():
    lm = mw.LM("ollama/m", base_url="http://127.0.0.1:9/v1")
    with pytest.raises(mw.ConfigurationError, match="takes no PDFs"):
        await mw.Predict("paper -> title", lm=lm)(mw.File(PDF))
    with pytest.raises(mw.InputError, match="not a PDF"):
        mw.File(b"hello")


class Dripping:
    """Writes each of its texts in pieces of random sizes."""

    description = lowlevel.ModelDescription(name="drip")

    def __init__(self, *texts, seed=0):
        self.texts, self.draw = list(texts), random.Random(seed)

    async def complete(self, request):
        text, at = self.texts.pop(0), 0
        while request.on_text and at < len(text):
            request.on_text(text[at : (at := at + self.draw.randint(1, 6))])
            await anyio.wait_all_tasks_blocked()
        return lowlevel.Reply(text=text)


async def drafts_of(module, *args):
    async with mw.partials(module, *args) as drafts:
        return [draft async for draft in drafts]


PIECES = [
    "a",
    " ",
    "\n",
    "\t",
    '"',
    "\\",
    "é",
    "😀",
    "$",
    "$$",
    "u = 1",
    "o ",
    "ot",
    "{",
    "}",
    "\\nu",
]


@pytest.mark.parametrize("seed", range(12))
async def test_every_draft_is_a_prefix_whatever_the_chunking(seed):
    draw = random.Random(seed)
    text = "start" + "".join(draw.choices(PIECES, k=12)) + "\n"
    lm = Dripping(json.dumps({"text": text, "n": 12345}, ensure_ascii=seed % 2 == 0), seed=seed)
    *drafts, last = await drafts_of(mw.Predict("q -> text, n: int", lm=lm), "Q")
    assert last == mw.Prediction(text=text, n=12345)
    assert len(drafts) > 2
    assert all(text.startswith(draft.text) and draft.n in (None, 12345) for draft in drafts)


async def test_valid_json_strings_come_back_unchanged():
    draw = random.Random(1)
    texts = ["$$\nu = x^2 + 1\n$$", "costs $5\nnot $6"]
    texts += ["".join(draw.choices(PIECES, k=8)) + "\n" for _ in range(150)]
    use([json.dumps({"text": text}) for text in texts])
    assert [(await mw.Predict("q -> text")("Q")).text for _ in texts] == texts


async def test_a_second_try_replaces_the_first_and_a_judge_never_shows():
    lm = Dripping('{"answer": "first, and cut', '{"answer": "second try"}', '{"answer": "judge"}')
    qa = mw.Predict("q -> answer", lm=lm)

    async def judge(args, pred):
        return (await qa("?")).answer == "judge"

    answers = [draft.answer for draft in await drafts_of(mw.BestOfN(qa, 1, judge, 1), "Q")]
    assert all("first, and cut".startswith(a) or "second try".startswith(a) for a in answers)
    assert answers[-1] == "second try"
    assert any(a.startswith("f") for a in answers)


@pytest.mark.parametrize("api", APIS)
async def test_an_agents_finish_reaches_a_watcher(api):
    lm, pieces = FakeLM([ToolCall("finish", {"answer": "Oslo"})], api=api), []
    request = lowlevel.Request(
        messages=[lowlevel.Message("user", "Q")],
        tools=[lowlevel.ToolSpec("finish", "", {"type": "object"})],
        on_text=pieces.append,
        on_arguments=lambda *piece: pieces.append(piece),
    )
    await lm.complete(request)
    assert pieces[0][0] == "finish"
    assert json.loads("".join(piece for _, piece in pieces)) == {"answer": "Oslo"}


async def test_an_agents_answer_grows():
    class Agent(Dripping):
        async def complete(self, request):
            for name, piece in ("finish", '{"answer": "Os'), ("", 'lo"}'):
                request.on_arguments(name, piece)
                await anyio.wait_all_tasks_blocked()
            return lowlevel.Reply(
                text="", tool_calls=[lowlevel.ToolRequest("a", "finish", '{"answer": "Oslo"}')]
            )

    drafts = await drafts_of(mw.ReAct("q -> answer", tools=[], lm=Agent()), "Q")
    assert [draft.answer for draft in drafts] == ["Os", "Oslo", "Oslo"]


async def test_a_replay_gives_the_recorded_winner_and_sends_nothing(tmp_path):
    path, scored = tmp_path / "tape.sqlite", {answer: anyio.Event() for answer in "012"}
    live = FakeLM(lambda request: {"answer": str(request.index)}, cache=path)

    async def last_wins(args, pred):
        scored[pred.answer].set()
        for event in scored.values():
            await event.wait()
        if pred.answer != "2":
            await anyio.sleep_forever()
        return 1

    qa = mw.Predict("q -> answer")
    assert (await mw.BestOfN(qa, 3, last_wins, 1, lm=live)("Q")).answer == "2"
    replay = await anyio.to_thread.run_sync(lambda: FakeLM([], cache=path, replay=True))
    best = mw.BestOfN(qa, 3, lambda args, pred: 1, 1, lm=replay)
    assert [(await best("Q")).answer for _ in range(10)] == ["2"] * 10
    with pytest.raises(mw.ConfigurationError, match=r"(?s)never recorded.*Unheard of"):
        await best("Unheard of")
    assert not replay.requests


def test_a_replay_cannot_be_turned_into_real_requests_by_mistake(tmp_path):
    (tmp_path / "tape.sqlite").touch()
    lm = FakeLM([], cache=tmp_path / "tape.sqlite", replay=True)
    with pytest.raises(mw.ConfigurationError, match="needs cache="):
        lm.update(cache=False)
    with pytest.raises(mw.ConfigurationError, match=r"Did you mean mw\.LM\(\.\.\., replay=\)"):
        mw.Predict("q -> answer", replay=True)


async def test_a_replay_repeats_a_failure(tmp_path):
    path = tmp_path / "tape.sqlite"
    for options, replies in ({}, ["no", "still no"]), ({"replay": True}, []):
        lm = await anyio.to_thread.run_sync(lambda r=replies, o=options: FakeLM(r, cache=path, **o))
        with pytest.raises(mw.ParseError, match="still no"):
            await mw.Predict("q -> answer", lm=lm)("Q")


def test_chat_on_the_command_line(tmp_path):
    (tmp_path / "rows.csv").write_text("Messages,Price\nSix sevens?,-12.50\n")
    with Simulator(replies=r"It is \boxed{42}.") as server:
        done = command(
            tmp_path,
            "batch",
            "chat",
            "rows.csv",
            "-o",
            "out.jsonl",
            "--export",
            "out.csv",
            "--extract",
            "boxed",
            "--strategy",
            "vote",
            "--param",
            "temperature=0.3",
            "--model",
            "m",
            "--base-url",
            server.url,
        )
    assert done[0] == 0
    assert {request.body["temperature"] for request in server.requests} == {0.3}
    assert json.loads((tmp_path / "out.jsonl").read_text())["outputs"]["answer"] == "42"
    assert (
        (tmp_path / "out.csv").read_text("utf-8-sig").splitlines()[0].startswith("Messages,Price,")
    )
    assert '1.0,"[[""42"", 3]]"' in (tmp_path / "out.csv").read_text()
    assert ",-12.50," in (tmp_path / "out.csv").read_text()
