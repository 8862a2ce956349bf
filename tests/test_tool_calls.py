"""Tool calls on the wire: how streams break them up, and the reasoning that goes back with them."""

import json

import pytest
from helpers import completion, failure, use
from wire_samples import check_request, claude, response, served, streamed

import manyways as mw
from manyways.testing import ToolCall

TOOLS = [{"type": "function", "function": {"name": "stock", "parameters": {"type": "object"}}}]
X, Y = '{"item": "x"}', '{"item": "y"}'


def stock(item: str = "") -> int:
    """How many there are."""
    return 7


@pytest.mark.parametrize(
    ("fragments", "calls"),
    [
        ([("a", "stock", '{"item"'), ("b", None, ': "x"}')], [X]),
        ([("a", "stock", '{"item"'), ("b", "stock", ': "x"}')], [X]),
        ([(None, "stock", "{}"), (None, "stock", X)], ["{}", X]),
        ([("a", "stock", X), ("a", "stock", Y)], [X, Y]),
        ([("a", "stock", X), ("b", None, Y)], [X, Y]),
        ([("a", "stock", X + Y)], [X, Y]),
        ([("a", "stock", X + '\n{"it'), (None, None, 'em": "y"}')], [X, Y]),
        ([("a", "stock", X), (None, None, "\n"), ("b", "stock", X)], [X + "\n", X]),
        ([("a", "stock", ""), ("b", "price", ""), ("a", None, X), ("b", None, Y)], [X, Y]),
        ([("a", "stock", X), ("a", "price", Y)], [X, Y]),
        # Each of these is one call, which must not run twice.
        ([("a", "stock", "{}"), (None, None, X)], [X]),
        ([("a", "stock", X), ("a", "stock", X)], [X]),
        ([(None, "stock", X), (None, "stock", "")], [X]),
        ([("a", "stock", '{"item": "}'), (None, None, '{"}')], ['{"item": "}{"}']),
        ([("a", "stock", X + '{"item"')], [X + '{"item"']),
    ],
)
def test_calls_that_a_stream_has_at_one_index(fragments, calls):
    parts = [
        {"index": 0, "id": id, "function": {"name": n, "arguments": a}} for id, n, a in fragments
    ]
    served(streamed(*({"tool_calls": [part]} for part in parts)))
    made = mw.Chat().sync("Q").tool_calls
    ids = [call["id"] for call in made if call["id"]]
    assert ([call["function"]["arguments"] for call in made], len(set(ids))) == (calls, len(ids))


def test_an_agent_runs_each_of_the_calls_that_were_run_together():
    call = {"id": "a", "function": {"name": "stock", "arguments": X + Y}}
    served(completion(None, tool_calls=[call]), completion("Seven."))
    steps = mw.details(mw.ReAct("q -> answer", tools=[stock]).sync("Q")).trajectory
    assert [(step.args["item"], step.observation) for step in steps[:2]] == [("x", "7"), ("y", "7")]


def second_turn(calls):
    """The conversation as a client sends it back: through JSON, with each call's result."""
    said = {"role": "assistant", "content": None, "tool_calls": json.loads(json.dumps(calls))}
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "7"} for call in calls]
    return [{"role": "user", "content": "Q"}, said, *results]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("api", "needed"),
    [
        ("chat", ["OPAQUE", "SIGNED"]),
        ("responses", ["OPAQUE"]),
        ("anthropic", ["OPAQUE", "SIGNED"]),
    ],
)
def test_signed_reasoning_goes_back_through_chat_to_its_own_model_alone(api, needed, stream):
    replies = response(api, stream, call=("stock", X)), response(api, stream, text="Seven.")
    bodies = served(*replies, api=api, stream=stream)
    ask = mw.Chat(tools=TOOLS)
    calls = ask.sync("Q").tool_calls
    assert "fake.invalid" not in json.dumps(calls)
    assert ask.sync(second_turn(calls)).text == "Seven."
    check_request(api, bodies[1])
    back = json.dumps(bodies[1])
    assert ([word for word in ("OPAQUE", "SIGNED", "signed") if word in back]) == needed
    assert back.index("OPAQUE") < back.index("id1") or api == "chat"

    bodies = served(replies[1], api=api, stream=stream, model="another")
    ask.sync(second_turn(calls))
    assert "opaque" not in json.dumps(bodies).lower()


def test_gemini_gets_its_signature_back_or_the_stand_in_that_it_documents():
    signature = {"google": {"thought_signature": "SIGNED"}}
    calls = [{"id": id, "function": {"name": "stock", "arguments": X}} for id in "ab"]
    first = completion(None, tool_calls=[calls[0] | {"extra_content": signature}, calls[1]])
    bodies = served(first, completion("Seven."), model="gemini/m")
    ask = mw.Chat(tools=TOOLS)
    ask.sync(second_turn(ask.sync("Q").tool_calls))
    ask.sync(second_turn(calls))
    kept, lost = (body["messages"][1]["tool_calls"] for body in bodies[1:])
    assert [call.get("extra_content") for call in kept] == [signature, None]
    assert "skip_thought_signature_validator" in json.dumps(lost[0])


def test_only_reasoning_is_taken_from_what_a_caller_sends_back():
    refusal = failure(400, "The encrypted content could not be verified.")
    first = response("responses", False, call=("stock", X))
    bodies = served(first, refusal, response("responses", False, text="Seven."), api="responses")
    ask = mw.Chat(tools=TOOLS)
    calls = ask.sync("Q").tool_calls
    calls[0]["signed"]["content"] += [
        {"type": "item_reference", "id": "STORED"},
        {"type": "reasoning", "id": "STORED", "summary": []},
        "STORED",
    ]
    assert ask.sync(second_turn(calls)).text == "Seven."
    assert "STORED" not in json.dumps(bodies)
    assert [("OPAQUE" in str(b), "include" in b) for b in bodies[1:]] == [
        (True, True),
        (False, True),
    ]


def test_a_call_with_no_reasoning_is_plain():
    use(ToolCall("stock"))
    assert mw.Chat(tools=TOOLS).sync("Q").tool_calls[0].keys() == {"id", "type", "function"}


def test_a_reply_that_failed_its_schema_names_that_cause_and_has_no_calls():
    call = {"type": "tool_use", "id": "a", "name": "stock", "input": {}}
    served(claude("", "schema_enforcement_failed", content=[call]), api="anthropic")
    assert mw.Chat(tools=TOOLS).sync("Q").tool_calls == []
    with pytest.raises(mw.ParseError, match="could not hold the model to the schema"):
        mw.Predict("q -> a").sync("Q")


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
