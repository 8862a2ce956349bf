import contextlib
import datetime
import enum
import functools
import json
import re
from decimal import Decimal
from typing import Any, Literal

import httpx
import pydantic
import pytest
import respx
from helpers import CHAT, URL, completion, qa, use
from hypothesis import given, settings
from hypothesis import strategies as st
from wire_samples import claude, response, served

import manyways as mw
from manyways import lowlevel


class Address(pydantic.BaseModel):
    city: str


class Visit(pydantic.BaseModel, strict=True):
    day: datetime.date


class Level(enum.Enum):
    LOW = 1
    HIGH = 2


class Tree(pydantic.BaseModel):
    label: str
    children: list["Tree"] = []


class Sparse(pydantic.BaseModel):
    city: str | None = None


class Flag(pydantic.BaseModel):
    kind: Literal["flag"]
    v: bool | str


class Count(pydantic.BaseModel):
    kind: Literal["count"]
    v: float


@functools.cache
def module(kind, **constraints):
    members = {"q": mw.InputField(), "a": mw.OutputField(**constraints)}
    return mw.Predict(type("S", (mw.Signature,), {**members, "__annotations__": {"a": kind}}))


class Says:
    """A model with no wire format, which would be most of the cost of a property's example."""

    description = lowlevel.ModelDescription(name="says")

    def __init__(self, text):
        self.text = text

    async def complete(self, request):
        return lowlevel.Reply(text=self.text)


def read(kind, reply, **constraints):
    mw.configure(lm=Says(reply))
    return module(kind, **constraints).sync(q="x").a


RIGHT = [
    (str, '```json\n{"a": "x"}\n```', "x"),
    (str, 'Sure {ok}! Here: {"a": "x"} Hope that\'s it.', "x"),
    (str, '{"A": "x",}', "x"),
    (str, '{"a": "x,}\ny"}', "x,}\ny"),
    (list[int], '{"a": [1, 2,\n],}', [1, 2]),
    (bool, '{"a":"False","note":"extra"}', False),
    (str, '{"result":{"a":"x"}}', "x"),
    (str, r'{"json":"{\"a\":\"x\"}"}', "x"),
    (str, '[{"a": "x"}]', "x"),
    (str, '{"properties":{"a":{"type":"string"}}} {"a": "x"}', "x"),
    (list[Address], r'{"a":["{\"city\":\"Oslo\"}"]}', [Address(city="Oslo")]),
    (list[Address], '{"a":[{"City":"Oslo"}]}', [Address(city="Oslo")]),
    (dict[str, list[int]], '{"a":{"k":"[1]"}}', {"k": [1]}),
    (Address | str, r'{"a":"{\"city\":\"Oslo\"}"}', '{"city":"Oslo"}'),
    (str, r'{"a":"\frac{1}{2} \times \beta"}', r"\frac{1}{2} \times \beta"),
    (str, r'{"a":"2 \times 3 \neq 5 \text{ cm}"}', r"2 \times 3 \neq 5 \text{ cm}"),
    (str, r'{"a":"\alpha \to \nu\nNext"}', "\\alpha \\to \\nu\nNext"),
    (str, r'{"a":"\\frac{1}{2}\nnext\tto"}', "\\frac{1}{2}\nnext\tto"),
    (str, r'{"a":"\sqrt{2} and \d+ \underline"}', r"\sqrt{2} and \d+ \underline"),
    (str, r'{"a":"x = 1\neq = 2"}', "x = 1\neq = 2"),
    (str, r'{"a":"hi = n\nmid = 1\neq 1: $a$\ni) x"}', "hi = n\nmid = 1\neq 1: $a$\ni) x"),
    (str, r'{"a":"$5 \text {cm}$"}', r"$5 \text {cm}$"),
    (int, '<thinking>{"a": 3}</thinking>{"a": 4}', 4),
    (int, 'maybe {"a": 3}? no.</think>{"a": 4}', 4),
    (int, 'maybe {"a: 3? no.</think>\n{"a": 4}', 4),
    (int, '<think>{"a": 3} and {"</think>{"a": 4}', 4),
    (str, '{"a":"drop <think>x</think> tags"}', "drop <think>x</think> tags"),
    (int, '{"a": 3} Again: {"a": 3}', 3),
    (int, '{"a": 12345678901234567890.0}', 12345678901234567890),
    (str, '{"a":1.10}', "1.10"),
    (list[str], '{"a":[7, 1e3]}', ["7", "1e3"]),
    (Decimal, '{"a":12345678901234567.89}', Decimal("12345678901234567.89")),
    (Decimal, '{"a":1.10}', Decimal("1.10")),
    (Level, '{"a":"2"}', Level.HIGH),
    (Literal["red", "blue"], '{"a":"RED"}', "red"),
    (Literal["red", "Red"], '{"a":"Red"}', "Red"),
    (Literal["1", "2"], '{"a":2}', "2"),
    (str | None, '{"a":null}', None),
    (Visit, '{"a":{"day":"2026-01-02"}}', Visit(day=datetime.date(2026, 1, 2))),
    (str, r'{"a":"x\ud83d \ud83d\ude00"}', "x\ufffd 😀"),
    (Any, r'{"a":{"\ud83d":["\ud83d"]}}', {"\ufffd": ["\ufffd"]}),
]

WRONG = [
    (str, ""),
    (str, "just prose"),
    (str, '{"a":"Close it with "}" and go on."}'),
    (str, r'{"a":"$2\tau$ and $(a \ne b)$"}'),
    (int, '{"a": 1, "A": 2}'),
    (int, "{\"a\": 3} Sorry: {'a': 4}"),
    (int, '{"a": 3} Sorry: {a: 4}'),
    (int, '[THINK]maybe {"a": 3} but'),
    (int, '{result: {"a": 3}, other: "cut'),
    (datetime.datetime, '{"a": "20240102"}'),
    (datetime.time | None, '{"a": 1430}'),
    (Sparse, '{"a": {"address": {"city": "Oslo"}}}'),
    (Flag | Count, '{"a": {"kind": "count", "v": true}}'),
    (Flag | Count, '{"a": {"kind": "count", "v": "NaN"}}'),
    (float, '{"a": ' + "9" * 400 + "}"),
    (str, '{"properties":{"a":{"type":"string"}}}'),
    (dict[str, str], '{"type":"object","properties":{"a":{"type":"object"}}}'),
    (str, '{"one":{"a":"x"},"two":{"a":"y"}}'),
    (str, r'{"a":"C:\dir\new"}'),
    (str, r'{"a":"$x \to y$"}'),
    (int, '<think>maybe {"a": 3} but'),
    (int, '{"a": 3} Sorry: {"a": 4}'),
    (int, '{"a": 3} Sorry: {"a": '),
    (int, '{"a": 3, "a": 4}'),
    (int, '{"b": {"a": 3}, "a": 4'),
    (list[str], '{"a": ["ann", "bo'),
    (list[int], '{"a": [,]}'),
    (int, '{"a":12*4}'),
    (int, '{"a":true}'),
    (int, '{"a":3.5}'),
    (int, '{"a":1.00000000000000000001}'),
    (int, '{"a":1e999999}'),
    (int, '{"a":' + "9" * 5000 + "}"),
    (list[float], '{"a":[true]}'),
    (Literal[1, 2], '{"a":true}'),
    (str, '{"a":null}'),
    (str, '{"a":["x","y"]}'),
    (float, '{"a":"NaN"}'),
    (float, '{"a":NaN}'),
    (float, '{"a":"1e999"}'),
    (list[float], '{"a":["-Infinity"]}'),
    (Literal["red", "Red"], '{"a":"RED"}'),
    (str | None, '{"error":"cannot help"}'),
    (Any, '{"a":' + "[" * 101 + "]" * 101 + "}"),
    (str, '{"a":"' + "x" * 4_000_000 + '"}'),
]


def short(value):
    return ascii(value)[:50]


@pytest.mark.parametrize(("kind", "reply", "value"), RIGHT, ids=short)
def test_unambiguous_replies_are_read(kind, reply, value):
    assert repr(read(kind, reply)) == repr(value)


@pytest.mark.parametrize(("kind", "reply"), WRONG, ids=short)
def test_other_replies_are_errors_after_one_more_ask(kind, reply):
    with pytest.raises(mw.ParseError) as caught:
        read(kind, reply)
    assert caught.value.raw == reply
    assert mw.details(caught.value).usage.requests == 2


def test_constraints_are_checked_locally():
    with pytest.raises(mw.ParseError, match="less than or equal to 1"):
        read(float, '{"a":7}', ge=0, le=1)


async def test_an_omitted_optional_field_is_none_beside_another():
    use({"b": "x"})
    pred = await mw.Predict("q -> a: str | None, b, c: int = 5")(q="x")
    assert pred == mw.Prediction(a=None, b="x", c=5)


async def test_the_second_ask_shows_the_reply_and_the_error():
    lm = use([{"a": "many"}, {"a": 3}])
    assert (await module(int)(q="x")).a == 3
    assert lm.requests[1].messages[-2] == {"role": "assistant", "content": '{"a": "many"}'}
    assert "a: Input should be a valid integer" in lm.requests[1].prompt


@respx.mock
async def test_a_reply_that_hit_the_token_cap_is_trusted_only_if_it_is_one_object():
    route, ask = respx.post(CHAT), qa(lm=mw.LM("m", base_url=URL))
    route.mock(completion('{"answer": "x"}\n\n', finish="length"))
    assert (await ask(question="q")).answer == "x"
    route.mock(completion('{"answer": "x"} No, wait', finish="length"))
    with pytest.raises(mw.ParseError, match="raise max_tokens"):
        await ask(question="q")


async def test_half_an_emoji_in_an_input():
    lm = use({"a": "x"})
    await mw.Predict("q: str, r, s -> a")(
        "\ud83d", ["\ud83d"], Address.model_construct(city="\ud83d")
    )
    assert lm.requests[0].prompt.count("\ufffd") == 3


TEXT = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\b\f")) | st.lists(
    st.sampled_from(["<think>", "</think>", "{", '{"a": 1}', '"', ",]", "\\", "\\times", "\n", "x"])
).map("".join)
FLOATS = st.floats(allow_nan=False, allow_infinity=False)
TREES = st.recursive(
    st.builds(Tree, label=TEXT, children=st.just([])),
    lambda trees: st.builds(Tree, label=TEXT, children=st.lists(trees, max_size=2)),
    max_leaves=4,
)
VALUES = {
    str: TEXT,
    int: st.integers(),
    float: FLOATS,
    bool: st.booleans(),
    Decimal: st.decimals(allow_nan=False, allow_infinity=False),
    datetime.datetime: st.datetimes(),
    Level: st.sampled_from(Level),
    int | str | None: st.integers() | TEXT | st.none(),
    list[str]: st.lists(TEXT),
    set[int]: st.sets(st.integers()),
    tuple[int, str]: st.tuples(st.integers(), TEXT),
    dict[str, float | None]: st.dictionaries(TEXT, FLOATS | st.none()),
    Tree: TREES,
}
TYPED = st.one_of([st.tuples(st.just(kind), values) for kind, values in VALUES.items()])
WRAPPINGS = st.sampled_from(["{}", "```json\n{}\n```", "<think>hm</think>{}"])


adapter = functools.cache(pydantic.TypeAdapter)


def written(kind, value, ascii_only=True):
    plain = adapter(kind).dump_python(value, mode="json")
    return json.dumps({"a": plain}, ensure_ascii=ascii_only)


@settings(max_examples=500)
@given(TYPED, st.booleans(), WRAPPINGS, st.data())
def test_any_value_survives_the_round_trip_unless_it_is_cut_off(typed, ascii_only, wrapping, data):
    kind, value = typed
    result = read(kind, wrapping.format(written(kind, value, ascii_only)))
    assert (result, type(result)) == (value, type(value))
    text = written(kind, value)
    with pytest.raises(mw.ParseError):
        read(kind, text[: data.draw(st.integers(0, len(text) - 1))])


NOISE = st.lists(
    st.sampled_from(
        [*'{}[]",:\\ \n1-.e', '"a"', '{"a":', "null", "\\u", "\\ud83d", "<think>", "</think>", "$"]
    ),
    max_size=30,
).map("".join)


@settings(max_examples=600)
@given(st.sampled_from(list(VALUES)), NOISE | NOISE.map('{{"a":{}}}'.format) | st.text())
def test_any_reply_gives_a_value_of_the_type_or_a_parse_error(kind, reply):
    with contextlib.suppress(mw.ParseError):
        adapter(kind).validate_python(read(kind, reply), strict=True)


@pytest.mark.parametrize(
    "unit", ["{", '{"', "{}", "[{", "{ ", "<think>", "</think>", '</think>{"', "\\", ",", "$a", " "]
)
@pytest.mark.parametrize("frame", ["%s", '{"a":"%s', '{"a":"\\n%s"}', '{"a":[%s]}'])
def test_long_hostile_replies_do_not_hang(unit, frame):
    # Quadratic work on these would run into the suite's timeout.
    with pytest.raises(mw.ParseError, match=re.escape("Cannot read")):
        read(int, frame % (unit * (300_000 // len(unit))))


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


def ended(api, reason):
    if api == "chat":
        return completion("Half", reason)
    if api == "anthropic":
        return claude("Half", reason)
    body = response(api, False, text="Half").json()
    status = "incomplete" if reason == "steered" else reason
    about = {"status": status, "incomplete_details": {"reason": reason}}
    return httpx.Response(200, json=body | about)


@pytest.mark.parametrize(
    ("api", "reason", "shown"),
    [
        *[("chat", reason, "stop") for reason in (None, "", "STOP", "eos", "end_turn")],
        *[("chat", reason, "length") for reason in ("model_length", "MAX_TOKENS")],
        *[("chat", r, r) for r in ("repetition", "RECITATION", "sensitive", "network_error", "x")],
        *[("anthropic", r, r) for r in ("pause_turn", "schema_enforcement_failed", "novel")],
        *[("responses", reason, reason) for reason in ("steered", "in_progress")],
    ],
)
def test_only_a_normal_ending_makes_an_answer(api, reason, shown):
    served(ended(api, reason), api=api)
    pred = mw.Chat().sync("Q")
    assert (pred.finish_reason, pred.answer) == (shown, "Half" if shown == "stop" else None)


def test_after_an_unknown_ending_only_a_whole_reply_is_read():
    served(completion('{"answer": "a"}', "novel"))
    assert qa().sync("Q").answer == "a"
    served(completion('First {"answer": "a"}. But wait', "novel"))
    with pytest.raises(mw.ParseError, match="ended it with 'novel'"):
        qa().sync("Q")
