"""Replies, errors and files of the kinds that providers and people really produce."""

import errno
import json
import signal
import sqlite3
import subprocess
import sys

import anyio
import httpx
import pandas as pd
import pydantic
import pytest
from helpers import (
    command,
    completion,
    failure,
    qa,
    use,
    virtual_clock,  # noqa: F401
)

import manyways as mw
import manyways.blocking as dspy
from manyways.testing import Simulator, ToolCall


def served(*responses, model="m", **options):
    """A model that gives these responses in turn, and then the last again."""
    bodies = []

    def answer(request):
        bodies.append(json.loads(request.content))
        response = responses[min(len(bodies), len(responses)) - 1]
        return response(request) if callable(response) else response

    client = httpx.AsyncClient(transport=httpx.MockTransport(answer))
    options = {"base_url": "http://fake.invalid/v1", "api_key": "k", "price": (1, 1), **options}
    mw.configure(lm=mw.LM(model, http_client=client, **options))
    return bodies


def streamed(*deltas, last=None):
    events = [delta if "choices" in delta else {"choices": [{"delta": delta}]} for delta in deltas]
    events.append(last or {"choices": [{"delta": {}, "finish_reason": "stop"}]})
    text = "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
    return httpx.Response(200, text=text, headers={"content-type": "text/event-stream"})


def claude(text, stop="end_turn", **more):
    return httpx.Response(
        200, json={"content": [{"type": "text", "text": text}], "stop_reason": stop, **more}
    )


def stock(item: str = "") -> int:
    """How many there are."""
    return 7


@pytest.mark.parametrize(
    "reply",
    [
        'def f():\n    return {"code": 200}',
        '```python\nstatuses = [\n    1,\n    {"code": 200},\n]\n```',
        'It sends a body such as {"code": 200} back.',
        'send({"code": 200})',
        'def f():\n    return jsonify(\n        {"code": 200}\n    )',
        'res.send(404, {"code": 200});',
        'A response `{"code": 200}` means success.',
        'return None if x else {"code": 200}',
        'lambda: {"code": 200}',
    ],
)
async def test_an_object_in_code_or_an_example_is_not_the_answer(reply):
    use(reply)
    with pytest.raises(mw.ParseError):
        await mw.Predict("task -> code")("Write it.")


@pytest.mark.parametrize(
    "marks",
    [
        ("<|channel>thought\n", "<channel|>"),
        ("<seed:think>", "</seed:think>"),
        ("◁think▷", "◁/think▷"),
        ("<|begin_of_thought|>", "<|end_of_thought|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
async def test_thinking_is_not_the_answer(marks):
    use('Perhaps {"a": 3}.'.join(marks) + '{"a": 4}')
    assert (await mw.Predict("q -> a: int")("Q")).a == 4


async def test_an_answer_that_came_as_reasoning():
    served(completion("", reasoning_content='{"answer": "ok"}'))
    assert (await qa()("Q")).answer == "ok"


@pytest.mark.parametrize(
    ("api", "response"),
    [
        ("anthropic", claude("Half", "schema_enforcement_failed")),
        ("chat", completion("Half", "repetition")),
    ],
)
async def test_a_reply_that_ended_badly_is_not_an_answer(api, response):
    served(response, api=api)
    assert (await mw.Chat()("Q")).answer is None


async def test_an_error_in_groqs_stream():
    served(
        streamed({"content": "Half"}, last={"x_groq": {"error": "over_capacity"}}), max_retries=0
    )
    with pytest.raises(mw.LMError, match="over_capacity"):
        await mw.Chat()("Q")


async def test_a_refusal_to_reason_is_remembered():
    refusal = claude("", "refusal", stop_details={"category": "reasoning_extraction"})
    bodies = served(refusal, claude('{"explanation": "So.", "answer": "ok"}'), api="anthropic")
    for _ in range(2):
        assert await mw.ChainOfThought("q -> answer")("Q") == mw.Prediction(
            reasoning="So.", answer="ok"
        )
    assert ["reasoning" in json.dumps(body) for body in bodies] == [True, False, False]


async def test_a_refusal_shows_its_category_and_stays_text():
    served(claude("No\n\x1b[2J", "refusal", stop_details={"category": "cyber"}), api="anthropic")
    with pytest.raises(mw.LMError, match=r"\[cyber\] No \\x1b"):
        await qa()("Q")


async def test_a_stream_that_closes_abruptly_after_its_end():
    async def body():
        yield streamed({"content": "Whole"}).content
        raise httpx.RemoteProtocolError("incomplete chunked read")

    bodies = served(
        lambda _: httpx.Response(200, content=body(), headers={"content-type": "text/event-stream"})
    )
    assert ((await mw.Chat()("Q")).text, len(bodies)) == ("Whole", 1)


async def test_a_stream_gives_its_first_choice_with_its_logprobs():
    chunks = [
        {
            "id": "x",
            "choices": [{"index": i, "delta": {"content": text}, "logprobs": {"content": [text]}}],
        }
        for i, text in ((0, "a"), (1, "X"), (0, "b"))
    ]
    served(streamed(*chunks))
    pred = await mw.Chat()("Q")
    response = mw.details(pred).calls[0].response
    assert (pred.text, response["id"]) == ("ab", "x")
    assert response["choices"][0]["logprobs"] == {"content": ["a", "b"]}


async def test_a_demo_shows_the_keys_of_the_schema():
    class City(pydantic.BaseModel):
        name: str = pydantic.Field(validation_alias="cityName")

    lm = use([{"cities": [{"cityName": "Oslo"}]}])
    demo = {"q": "France", "cities": [City(cityName="Paris")]}
    await mw.Predict("q -> cities: list[City]", demos=[demo])("Norway")
    assert json.loads(lm.requests[0].body["messages"][2]["content"]) == {
        "cities": [{"cityName": "Paris"}]
    }


@pytest.mark.parametrize(
    "leak",
    [
        '<\uff5cDSML\uff5ctool_calls><\uff5cDSML\uff5cinvoke name="stock">',
        "<|tool_call>call:stock{}",
        '<invoke name="stock">',
    ],
)
async def test_a_leaked_call_is_not_the_answer(leak):
    use([leak, ToolCall("stock<|channel|>commentary", {}), "Seven."])
    pred = await mw.ReAct("q -> answer", tools=[stock])("Q")
    assert (pred.answer, mw.details(pred).trajectory[1].observation) == ("Seven.", "7")


@pytest.mark.parametrize(
    ("fragments", "calls"),
    [
        ([("a", "stock", '{"item"'), ("b", None, ': "x"}')], ['{"item": "x"}']),
        ([("a", "stock", '{"item"'), ("b", "stock", ': "x"}')], ['{"item": "x"}']),
        ([(None, "stock", "{}"), (None, "stock", '{"item": "x"}')], ["{}", '{"item": "x"}']),
    ],
)
async def test_streamed_calls(fragments, calls):
    parts = [
        {"index": 0, "id": id, "function": {"name": n, "arguments": a}} for id, n, a in fragments
    ]
    served(streamed(*({"tool_calls": [part]} for part in parts)))
    assert [call["function"]["arguments"] for call in (await mw.Chat()("Q")).tool_calls] == calls


async def test_streamed_reasoning_goes_back_whole():
    pieces = [
        {"reasoning_details": [{"type": "reasoning.text", "index": 0, "text": t}]} for t in "ab"
    ]
    call = {
        "tool_calls": [{"index": 0, "id": "a", "function": {"name": "stock", "arguments": "{}"}}]
    }
    bodies = served(streamed(*pieces, call), completion("Seven."))
    await mw.ReAct("q -> answer", tools=[stock])("Q")
    assert [block["text"] for block in bodies[1]["messages"][2]["reasoning_details"]] == ["ab"]


async def test_deepseek_gets_reasoning_on_every_earlier_turn():
    bodies = served(completion("Seven."), model="deepseek/m")
    agent = mw.ReAct("q, history: mw.History -> answer", tools=[stock])
    first = await agent("Q", mw.History())
    await agent("And now?", mw.details(first).history)
    assert [m["reasoning_content"] for m in bodies[1]["messages"] if m["role"] == "assistant"] == [
        ""
    ]


async def test_pandas_objects_keep_their_labels_and_cells():
    lm, table = use({"answer": "ok"}), pd.DataFrame({"note": ["n" * 200]}, index=["oslo"])
    await qa()(table)
    await qa()(table["note"])
    assert all("oslo" in r.prompt and "n" * 200 in r.prompt for r in lm.requests)


async def test_an_exit_fails_only_its_row():
    use({"answer": "ok"})
    best = mw.BestOfN(qa(), 1, lambda args, pred: args["question"] == "b" or sys.exit(0))
    first, second = await mw.batch(best, [{"question": "a"}, {"question": "b"}])
    assert "SystemExit" in str(first.error)
    assert second.error is None


def test_plain_code_runs_on_a_blocked_callers_thread():
    use({"answer": "ok"})
    db = sqlite3.connect(":memory:")

    def reward(args, pred):
        signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))
        return db.execute("SELECT 1").fetchone()[0]

    rows = [{"question": "Q"}] * 3
    assert mw.details(dspy.BestOfN(qa(), 2, reward, concurrency=1)("Q")).reward == 1
    assert mw.details(dspy.Refine(qa(), 2, reward, 1)("Q")).reward == 1
    assert dspy.evaluate(qa(), rows, reward, concurrency=1).score == 1
    with pytest.raises(ValueError, match="threads=False"):
        dspy.BestOfN(qa(), 2, reward)("Q")
    with mw.context(threads=False):
        assert dspy.evaluate(qa(), rows, reward).score == 1
    db.close()


async def test_a_403_for_one_row_fails_that_row():
    served(lambda request: failure(403) if b"DROP" in request.content else completion())
    results = await mw.batch(qa(), [{"question": q} for q in ("DROP", "a", "b")], concurrency=1)
    assert [result.error is None for result in results] == [False, True, True]


@pytest.mark.parametrize(
    ("response", "seconds"),
    [
        (failure(429, "Try again in 10 seconds."), 10),
        (failure(429, "Please try again in 1m2.5s."), 62.5),
        (failure(429, headers={"retry-after": "9"}, code="insufficient_quota"), 9),
        (failure(498), 0.2),
    ],
)
async def test_what_is_waited_for(response, seconds):
    served(response, completion())
    start = anyio.current_time()
    assert (await qa()("Q")).answer == "ok"
    assert anyio.current_time() - start >= seconds


@pytest.mark.parametrize(
    ("response", "kind", "permanent"),
    [
        (
            failure(400, "input length and `max_tokens` exceed context limit"),
            mw.ContextWindowError,
            False,
        ),
        (failure(400, "It is longer than the maximum model length"), mw.ContextWindowError, False),
        (
            failure(400, "You have reached your specified API usage limits."),
            mw.RateLimitError,
            True,
        ),
        (failure(200, code="image_too_large"), mw.LMError, False),
        (failure(200, code="image_file_not_found"), mw.LMError, False),
        (failure(407), mw.LMError, True),
    ],
)
async def test_what_is_not_retried(response, kind, permanent):
    bodies = served(response)
    with pytest.raises(kind) as raised:
        await qa()("Q")
    assert (raised.value.permanent, len(bodies)) == (permanent, 1)


async def test_a_huge_error_is_read_only_in_part():
    read = []

    async def body():
        for _ in range(300):
            await anyio.lowlevel.checkpoint()
            read.append(1)
            yield b"x" * 2**16

    served(lambda _: httpx.Response(400, content=body()))
    with pytest.raises(mw.LMError, match="answered 400"):
        await qa()("Q")
    assert len(read) < 4


def test_a_request_waits_for_a_socket(monkeypatch):
    connect, refusals = anyio.connect_tcp, [OSError(errno.EMFILE, "Too many open files")] * 2

    async def scarce(*address):
        if refusals:
            raise refusals.pop()
        return await connect(*address)

    monkeypatch.setattr(anyio, "connect_tcp", scarce)
    with Simulator(replies={"answer": "ok"}) as server:
        assert qa(lm=server.lm(max_retries=0)).sync("Q").answer == "ok"
    assert not refusals


def test_addresses(monkeypatch):
    assert mw.LM("mistral/large", api_key="k").base_url == "https://api.mistral.ai/v1"
    assert mw.LM("sglang/m").base_url == "http://localhost:30000/v1"
    assert mw.LM("mistral/large", base_url="http://127.0.0.1:9/v1").model == "mistral/large"
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://127.0.0.1:9/gateway")
    assert mw.LM("anthropic/m").base_url == "http://127.0.0.1:9/gateway/v1"


async def test_a_seed_does_not_let_openai_store_the_prompt():
    bodies = served(completion(), base_url=None, seed=1)
    await qa()("Q")
    assert bodies[0]["store"] is False


def test_files_in_windows_code_pages(tmp_path):
    polish, russian = "Zażółć gęślą jaźń, proszę państwa", "Москва является столицей России"
    (tmp_path / "rows.csv").write_bytes(f'text\n"{polish}"\n'.encode("cp1250"))
    (tmp_path / "note.txt").write_bytes(russian.encode("cp1251"))
    assert list(mw.read_rows(tmp_path / "rows.csv")) == [{"text": polish}]
    assert russian in mw.BM25.from_folder(tmp_path)("Москва", 1)[0]


def test_cells_are_read_as_their_types(tmp_path):
    (tmp_path / "rows.csv").write_text("tags,truth\n\"['a', 'b']\",\"2,125\"\n")
    with Simulator(replies={"reasoning": "", "answer": 2125}) as server:
        command(
            tmp_path,
            "batch",
            "tags: list[str] -> answer: int",
            "rows.csv",
            "-o",
            "out.jsonl",
            "--strategy",
            "best-of-n",
            "--match",
            "truth",
            "--model",
            "m",
            "--base-url",
            server.url,
        )
    assert json.loads((tmp_path / "out.jsonl").read_text())["reward"] == 1
    assert '["a", "b"]' in server.requests[0].prompt


def test_signatures_as_dspy_builds_them():
    signature = mw.Signature("a -> b", "Be brief.").append("c", mw.OutputField(prefix="C:"), int)
    signature = signature.prepend("d", mw.InputField()).with_updated_fields("b", desc="a word")
    assert (str(signature), signature.instructions) == ("d, a -> b, c", "Be brief.")
    assert signature.output_fields["b"].desc == "a word"
    use({"b": "x", "c": "3"})
    assert mw.Predict(signature.with_instructions("Go.")).sync("d", "a").c == 3


FORKS = """
import os, sys, threading
import manyways as mw
from manyways.testing import FakeLM

ask = mw.Predict("question -> answer", lm=FakeLM({"answer": "ok"}, cache=sys.argv[1]))
ask.sync("first")


def keep_writing():
    for number in range(10**9):
        ask.sync(str(number))


threading.Thread(target=keep_writing, daemon=True).start()
for number in range(15):
    if not (child := os.fork()):
        os._exit(ask.sync(f"child {number}").answer != "ok")
    assert os.waitpid(child, 0)[1] == 0
os._exit(0)
"""


@pytest.mark.slow
def test_a_fork_while_another_thread_uses_the_cache(tmp_path):
    subprocess.run([sys.executable, "-c", FORKS, tmp_path / "cache.sqlite"], check=True, timeout=60)


def test_a_judge_picks_and_the_truth_scores(tmp_path):
    (tmp_path / "rows.csv").write_text("question,truth\nWhy?,because\n")
    with Simulator(replies={"reasoning": "", "answer": "wrong", "passes": True}) as server:
        arguments = [
            "bench",
            "question -> answer",
            "rows.csv",
            "--strategy",
            "best-of-n",
            "-n",
            "2",
        ]
        arguments += [
            "--judge",
            "Right",
            "--model",
            "m",
            "--base-url",
            server.url,
            "-o",
            "out.json",
        ]
        assert "only the judge's opinion" in command(tmp_path, *arguments)[1]
        assert '"reward": 1.0' in (tmp_path / "out.json").read_text()
        assert "only the judge's" not in command(tmp_path, *arguments, "--match", "truth")[1]
        assert '"reward": 1.0' not in (tmp_path / "out.json").read_text()
