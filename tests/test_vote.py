import dataclasses
import enum
import json
from collections import Counter
from typing import Annotated, Literal

import anyio
import httpx
import pydantic
import pytest
from helpers import (
    URL,
    Stopwatch,
    as_number,
    completion,
    qa,
    run_virtual,
    statuses,
    timed,
    use,
    virtual_options,
)
from hypothesis import given, settings
from hypothesis import strategies as st

import manyways as mw
from manyways.testing import FakeLM, Fault, ToolCall


@pytest.fixture(name="anyio_backend")
def virtual_asyncio():
    return "asyncio", virtual_options("asyncio")


async def vote(module, replies, **options):
    """A vote in which attempt i gives reply i, and that goes on while any could change it."""
    use(lambda request: replies[request.body["seed"]], seed=0)
    module = mw.Predict(f"q -> {module}") if isinstance(module, str) else module
    return await mw.Vote(module, len(replies), **{"confidence": None, **options})("q")


def outputs(name, *values):
    return [{name: value} for value in values]


@pytest.mark.parametrize(("wrong", "right"), [(0, 4), (1, 6), (2, 8), (3, 9)])
async def test_it_stops_when_the_leader_is_safe_and_sends_no_more(wrong, right):
    lm = timed(*[(1, "b")] * wrong, *[(1, "a")] * 40)
    details = mw.details(await mw.Vote(qa(), 40)("q"))
    assert (details.stop_reason, len(lm.requests)) == ("agreement", wrong + right)
    assert details.tally == +Counter(a=right, b=wrong)


async def test_the_votes_that_are_needed_run_at_once():
    timed(*[(1, "a")] * 9)
    clock = Stopwatch()
    await mw.Vote(qa(), 9)("q")
    assert clock() == 1


async def test_votes_count_in_launch_order_and_a_tie_goes_to_the_first():
    timed((9, "Slow "), (1, "fast"), (1, "fast"), (9, "slow"))
    pred = await mw.Vote(qa(), 4)("q")
    assert (pred.answer, mw.details(pred).stop_reason) == ("Slow ", "exhausted")


async def test_reasoning_is_not_part_of_the_answer():
    use(lambda request: {"reasoning": str(request.index), "a": [{"k": "X "}], "b": 1})
    assert len(statuses(await mw.Vote(mw.ChainOfThought("q -> a: list, b: int"), 9)("q"))) == 4


async def test_a_key_and_failures():
    async def as_float(pred):
        return float(pred.answer)

    timed((1, KeyError()), (1, KeyError()), (1, "2"), (1, "1.0"), (1, "1"))
    pred = await mw.Vote(qa(), 5, key=as_float)("q")
    assert (pred.answer, statuses(pred)[:3]) == ("1.0", ["failed", "failed", "completed"])
    lm = timed(*[(1, "x")] * 9)
    with pytest.raises(ValueError, match="'x'"):
        await mw.BestOfN(mw.Vote(qa(), 3, key=as_float), 3, as_number, 1, concurrency=1)("q")
    assert len(lm.requests) == 2


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 3), st.sampled_from("abc")), min_size=1, max_size=12))
def test_with_no_confidence_it_agrees_with_a_full_majority(plan):
    timed(*plan)
    pred = run_virtual("trio", mw.Vote(qa(), len(plan), confidence=None), "q")
    assert pred.answer == Counter(answer for _, answer in plan).most_common(1)[0][0]


@pytest.mark.parametrize(
    "options",
    [
        {"confidence": 95},
        {"key": "answer"},
        {"N": 0},
        {"by": "fields"},
        {"key": str, "by": "field"},
        {"reward_fn": as_number, "by": "field"},
    ],
)
def test_bad_arguments(options):
    with pytest.raises(mw.ConfigurationError, match=next(iter(options))):
        mw.Vote(qa(), **{"N": 3} | options)


@pytest.mark.parametrize(
    ("kind", "answers"),
    [("Decimal", ["7", "1.5", "1.50"]), ("set[str]", [["x"], ["Bob", "ann"], ["bob", "Ann"]])],
)
async def test_equal_answers_count_together(kind, answers):
    timed(*[(1, {"a": answer}) for answer in answers])
    details = mw.details(await mw.Vote(mw.Predict(f"q -> a: {kind}"), 3)("q"))
    assert (list(details.tally.values()), details.stop_reason) == ([2, 1], "exhausted")


@pytest.mark.parametrize(
    "spellings",
    [
        [r"\frac{3}{8}", r"\dfrac{3}{8}", "3/8", r"\tfrac38", "3 / 8", "0.375", "⅜"],
        [r"-\frac{1}{3}", r"\frac{-1}{3}", "\u22121/3", r"$-\dfrac 1 3$"],
        [r"1\frac{1}{2}", "1 1/2", "3/2", "1½", "1.50"],
        [r"\frac{\sqrt{3}}{2}", r"\frac{\sqrt3}2", "sqrt(3)/2", "√3/2"],
        [r"x^{2} + 1", "x^2+1", "x² + 1", r"\boxed{x^2+1}"],
        [r"\left( 1, \pi \right)", r"(1,\pi)", "(1, π)"],
        [r"\left[1, 2\right]", "[1,2]", "[1, 2]"],
        [r"90^\circ", r"90^{\circ}", "90°"],
        [r"5\text{ cm}", "5 cm", "5cm", r"5\,\mathrm{cm}"],
        [r"10{,}000", r"10\,000", "10,000", r"\$10000", "\uff11\uff10\uff10\uff10\uff10"],
        ["5 mW", "5mW", "**5 mW**."],
        ["ls -l", "`ls -l`"],
        ["a\nb", "a\r\nb\r\n"],
        ["New  York", "new york.", "**New\u00a0York**"],
    ],
    ids=lambda spellings: spellings[0],
)
async def test_notation_and_spacing_do_not_split_a_vote(spellings):
    others = ["other"] * (len(spellings) - 1)
    pred = await vote("a", outputs("a", *others, *spellings))
    assert (pred.a, list(mw.details(pred).tally.values())) == (
        spellings[0],
        [len(spellings), len(others)],
    )


@pytest.mark.parametrize(
    "pair",
    [
        (r"1\frac{1}{2}", "11/2"),
        (r"\frac{x+1}{2}", "x+1/2"),
        (r"\frac{1}{2x}", r"\frac{1}{2}x"),
        (r"2^{n+1}", "2^n+1"),
        (r"\sqrt{x}+1", r"\sqrt{x+1}"),
        ("10²", "102"),
        ("1 2", "12"),
        ("1, 200", "1,200"),
        ("(1, 2)", "[1, 2]"),
        ("120/80", "150/100"),
        ("007", "7"),
        ("-05", "-5"),
        ("5 mW", "5 MW"),
        ("100Mb/s", "100MB/s"),
        ("__init__", "init"),
        ("rm -rf /tmp/x", "rm -rf / tmp/x"),
        ("`git branch -d old`", "`git branch -D old`"),
        ("git add .", "git add"),
        ("https://example.com/aB", "https://example.com/Ab"),
        ("/home/Ann", "/home/ann"),
        ("a = 1\nprint(a)", "a = 1\nprint(A)"),
        ("now here", "nowhere"),
        ("if a:\n  b\nc", "if a:\n  b\n  c"),
    ],
)
async def test_different_answers_stay_apart(pair):
    assert len(mw.details(await vote("a", outputs("a", *pair))).tally) == 2


@pytest.mark.parametrize(
    ("kind", "odd", "usual"),
    [
        ("str", "1.1", "1.10"),
        ("str", "5 mW", "5 MW"),
        ("str", "polish", "Polish"),
        ("str", "**Paris**", "Paris"),
        ("str", "1,200", "1200"),
        ("list[str]", ["ann", "Bob"], ["Ann", "Bob"]),
        ("dict[str, str]", {"unit": "mb"}, {"unit": "MB"}),
    ],
)
@pytest.mark.parametrize("by", ["answer", "field"])
async def test_the_commonest_spelling_is_returned(kind, odd, usual, by):
    assert (
        await vote(f"a: {kind}", outputs("a", odd, usual, usual, usual, usual), by=by)
    ).a == usual


class Order(pydantic.BaseModel):
    id: str | None


@pytest.mark.parametrize(
    ("kind", "absent", "present", "key"),
    [
        ("str | None", None, "999", lambda pred: pred.a),
        ("str | None", None, "999", lambda pred: pred["a"]),
        ("str | None", None, "999", lambda pred: pred.a and pred.a.upper()),
        ("int | None", None, 0, lambda pred: mw.as_dict(pred)["a"]),
        ("Order", {"id": None}, {"id": "999"}, lambda pred: pred.a.id),
    ],
)
async def test_an_optional_outputs_none_is_a_vote(kind, absent, present, key):
    pred = await vote(f"a: {kind}", outputs("a", present, *[absent] * 4), key=key)
    assert (key(pred), mw.details(pred).confidence) == (None, 0.75)


async def test_a_keys_own_none_is_no_vote_though_another_output_is_none():
    replies = [{"a": a, "note": None} for a in ("?", "?", "?", "4")]
    pred = await vote("a, note: str | None", replies, key=lambda p: p.a if p.a.isdigit() else None)
    assert (pred.a, mw.details(pred).confidence) == ("4", 0.25)


@pytest.mark.parametrize(
    ("kind", "wrong", "right"),
    [
        ("str", "999", "123"),
        ("int | None", 999, None),
        ("list[str]", ["a"], ["a", "b"]),
        ("list[str]", ["b", "a"], ["a", "b"]),
        ("dict[str, int]", {"a": 1, "b": 2}, {"a": 1}),
        ("dict[str, dict]", {"a": {"b": 1, "c": 1}}, {"a": {"b": 1, "c": 2}}),
    ],
)
async def test_among_attempts_that_a_key_calls_equal_the_most_agreeing_wins(kind, wrong, right):
    replies = [{"category": "refund", "id": each} for each in (wrong, *[right] * 4)]
    pred = await vote(f"category, id: {kind}", replies, key=lambda pred: pred.category)
    assert (pred.id, mw.details(pred).confidence) == (right, 1)
    assert mw.details(pred).field_confidence == {"category": 1, "id": 2 / 3}


async def test_a_tie_goes_to_the_attempt_that_agrees_most():
    replies = [dict(zip("abc", each, strict=True)) for each in ("xy1", "pq2", "pq3")]
    with pytest.warns(UserWarning, match="by='field'"):
        pred = await vote("a, b, c", replies)
    assert mw.as_dict(pred) == replies[1]
    assert mw.details(pred).field_confidence == {"a": 2 / 3, "b": 2 / 3, "c": 1 / 3}


@pytest.mark.parametrize(
    "spellings",
    [
        ['{"a": 1, "b": 2}', '{"b":2,"a":1}', '{\n "a": 1.0,\n "b": 2\n}', '{"a":1,"b":2}'],
        ['{"reasoning": "x", "a": 1}', '{"reasoning": "y", "a": 1}', '{"a": 1}'],
        ['{"a": "é"}', r'{"a": "\u00e9"}', '```json\n{"a": "É"}\n```'],
        ['[{"a": 1, "b": 2}]', '[{"b": 2, "a": 1}]', '[ {"a":1,"b":2} ]'],
        ['{"a": {"x": 1, "y": null}}', '{"a": {"y": null, "x": 1}}', '{"a":{"y":null,"x":1e0}}'],
    ],
)
async def test_json_replies_are_compared_as_values(spellings):
    pred = await vote(mw.Chat(), [*['{"a": 9}'] * (len(spellings) - 1), *spellings])
    assert pred.text in spellings
    assert mw.details(pred).confidence == len(spellings) / (2 * len(spellings) - 1)


def refund(amount, **more):
    return ToolCall("refund", {"amount": amount, **more})


BROKEN = ToolCall("refund", '{"amount": 5')
LOOK = ToolCall("look_up", {"order": 1})


@pytest.mark.parametrize(
    ("replies", "winner"),
    [
        ([refund(500), refund(500), "No.", "I cannot.", "Sorry, no."], 2),
        ([refund(500), refund(500), "No.", "I cannot."], 2),
        ([refund(500), refund(500), "No.", "I cannot.", "I cannot."], 3),
        (["No.", "No.", refund(1), refund(2), refund(3)], 2),
        ([LOOK, LOOK, refund(1), refund(2), refund(3)], 2),
        ([refund(500, note="a"), *(refund(20, note=note) for note in "bcde")], 1),
        ([refund(20, note="a", force=True), *(refund(20, note=note) for note in "bcde")], 1),
        ([refund(9, to="x"), refund(1, to="x"), refund(1, to="y"), refund(2, to="z")], 1),
        ([refund(9), [LOOK, refund(1)], [refund(1), LOOK]], 1),
        ([[refund(9), refund(2)], [refund(1), refund(2)], [refund(2), refund(1)]], 1),
        ([BROKEN, *(refund(20, note=note) for note in "bcde")], 1),
        ([BROKEN, BROKEN, BROKEN, LOOK], 3),
        ([ToolCall("refund", "[1]"), ToolCall("refund", "[1]"), refund(1)], 2),
        ([[LOOK, BROKEN], [LOOK, BROKEN], LOOK], 2),
        ([refund(1), ToolCall("stop", ""), ToolCall("stop", "{}")], 1),
    ],
)
@pytest.mark.parametrize("by", ["answer", "field"])
async def test_tool_calls_are_voted_in_stages(replies, winner, by):
    pred = await vote(mw.Chat(), replies, by=by)
    assert pred == mw.details(pred).attempts[winner].prediction


async def test_refusals_count_against_a_call_with_extract_or_weights_too():
    replies = [refund(500), refund(500), "No.", "I cannot.", "Sorry, no."]
    assert (await vote(mw.Chat(extract="number"), replies)).text == "No."
    assert (await vote(mw.Chat(), replies, reward_fn=lambda args, pred: 1)).text == "No."
    pred = await vote(mw.Chat(), replies, reward_fn=lambda args, pred: 1 + len(pred.tool_calls))
    assert pred.tool_calls


@pytest.mark.parametrize("options", [{}, {"by": "field"}, {"reward_fn": lambda args, pred: 1}])
async def test_refusals_through_the_api_count_against_a_call(options):
    async def after(*replies):
        call = {"id": "1", "type": "function", "function": {"name": "refund", "arguments": "{}"}}
        messages = {
            "refuse": {"refusal": "No."},
            "call": {"tool_calls": [call]},
            "say": {"content": "No."},
        }
        script = iter(replies)
        transport = httpx.MockTransport(
            lambda _: completion(**{"content": None, **messages[next(script)]})
        )
        async with httpx.AsyncClient(transport=transport) as client:
            chat = mw.Chat(lm=mw.LM("vllm/m", base_url=URL, http_client=client))
            return await mw.Vote(chat, len(replies), concurrency=1, **options)("q")

    with pytest.raises(mw.LMError) as caught:
        await after("call", "call", "refuse", "refuse", "refuse")
    assert caught.value.refusal == "No."
    assert (await after("refuse", "say", "say")).text == "No."
    if "reward_fn" not in options:
        assert (await after("refuse", "call", "refuse", "call", "say")).text == "No."
        assert (await after("refuse", "call", "call")).tool_calls


async def test_calls_that_agree_stop_a_vote_early():
    found = mw.details(await vote(mw.Chat(), [refund(20)] * 16, confidence=0.95))
    assert (found.usage.requests, found.field_confidence) == (4, {"tool_calls": 1})


async def test_by_field_builds_an_answer_that_no_attempt_gave():
    replies = [
        {"reasoning": str(number), **dict(zip("abc", each, strict=True))}
        for number, each in enumerate(["x2p", "1yp", "12q", "12r", "1zp"])
    ]
    pred = await vote(
        mw.ChainOfThought("q -> a, b, c"), [Fault("bad_request"), *replies], by="field"
    )
    assert mw.as_dict(pred) == {"reasoning": "1", "a": "1", "b": "2", "c": "p"}
    assert mw.details(pred).field_confidence == {"a": 4 / 6, "b": 3 / 6, "c": 3 / 6}
    assert mw.details(pred).confidence == 3 / 6


@pytest.mark.parametrize(
    ("first", "requests"),
    [
        ([], 4),
        ([{"a": "x", "b": ["p"]}], 7),
        ([{"a": "x", "b": ["p"]}, {"a": "1", "b": ["p", "q"]}], 7),
        ([{"a": "1", "b": []}, {"a": "1", "b": []}], 10),
    ],
)
async def test_by_field_stops_once_every_field_is_decided(first, requests):
    replies = [*first, *[{"a": "1", "b": ["p"]}] * 30]
    found = mw.details(await vote("a, b: list[str]", replies, by="field", confidence=0.95))
    assert (found.usage.requests, found.stop_reason) == (requests, "agreement")


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        (["abx", "ayc", "zbc"], "abc"),
        (["cba", "abcx", "abcy"], "abc"),
        (["de", "abcde", "abcd", "abce", "cde"], "abcde"),
        (["aab", "aac", "ab"], "aab"),
        (["a", "b", "c"], ""),
        (["ab", "ac", "ab", "a"], "a"),
    ],
)
async def test_a_list_holds_the_items_that_most_attempts_have(lists, expected):
    pred = await vote("a: list[str]", outputs("a", *map(list, lists)), by="field")
    assert pred.a == list(expected)


class Stay(pydantic.BaseModel):
    first_day: int = pydantic.Field(alias="firstDay")
    last_day: int
    guest: str = ""

    @pydantic.model_validator(mode="after")
    def in_order(self):
        if self.first_day > self.last_day:
            raise ValueError("it ends before it begins")
        return self


@dataclasses.dataclass
class Booking:
    stay: Stay | None
    tags: set[str]


def stay(first, last, guest=""):
    return {"firstDay": first, "last_day": last, "guest": guest}


async def test_nested_models_are_voted_by_their_fields():
    stays = None, stay(2, 5, "Ann"), stay(1, 6, "Ann"), stay(1, 5, "Bo")
    bookings = [
        {"stay": s, "tags": list(t)} for s, t in zip(stays, ["ab", "ax", "by", "ab"], strict=True)
    ]
    pred = await vote("a: Booking", outputs("a", *bookings), by="field")
    assert pred.a == Booking(Stay(**stay(1, 5, "Ann")), {"a", "b"})
    assert mw.details(pred).field_confidence == {"a": 0.5}


class Price(pydantic.BaseModel):
    cents: int
    item: str
    shop: str

    @pydantic.field_validator("cents")
    @classmethod
    def from_dollars(cls, dollars):
        return dollars * 100


class Tagged(mw.Signature):
    q: str = mw.InputField()
    a: list[str] = mw.OutputField(min_length=2)


@pytest.mark.parametrize(
    ("module", "values", "closest"),
    [
        ("a: Stay", [stay(1, 4), stay(2, 4), stay(3, 4), stay(7, 8), stay(7, 9)], 0),
        (mw.Predict(Tagged), [["a", "x"], ["a", "y"], ["a", "z"]], 0),
        (
            "a: Price",
            [{"cents": int(c), "item": i, "shop": s} for c, i, s in ("2ax", "1bx", "1ay")],
            0,
        ),
    ],
)
async def test_parts_that_do_not_validate_together_give_a_real_attempt(module, values, closest):
    pred = await vote(module, outputs("a", *values), by="field")
    assert pred == mw.details(pred).attempts[closest].prediction


async def test_by_field_merges_json_replies_and_keeps_their_shape():
    replies = [
        json.dumps({"reasoning": "r", **dict(zip("abc", s, strict=True))})
        for s in ("x23", "1y3", "12z")
    ]
    pred = await vote(mw.Chat(), ["Sorry.", *replies], by="field")
    assert json.loads(pred.text) == {"reasoning": "r", "a": "1", "b": "2", "c": "3"}
    assert (pred.answer, mw.details(pred).confidence) == (pred.text, 0.5)
    pets = [
        '{"kind": "cat", "lives": 9}',
        '{"kind": "dog", "barks": 1}',
        '{"kind": "cow", "milk": 2}',
    ]
    assert (await vote(mw.Chat(), pets, by="field")).text == pets[0]
    assert (
        await vote(mw.Chat(), ["[1, 2, 7]", "[1, 3]", "[2, 3]"], by="field")
    ).text == "[1, 2, 3]"
    assert (await vote(mw.Chat(extract="number"), ["1", "So 2", "2."], by="field")).text == "So 2"


async def test_the_history_has_the_merged_answer():
    replies = [dict(zip("abc", each, strict=True)) for each in ("x23", "1y3", "12z")]
    use(replies)
    module = mw.Vote(mw.Predict("q, past: mw.History -> a, b, c"), 3, by="field")
    asked, said = mw.details(await module("Q", mw.History())).history
    assert (asked["content"], json.loads(said["content"])) == ("Q", {"a": "1", "b": "2", "c": "3"})


RECORDS = st.fixed_dictionaries(
    {"a": st.sampled_from("xXy"), "b": st.lists(st.sampled_from("pqr"), max_size=2)}
)
CALLS = st.sampled_from(["No.", "Sorry.", BROKEN, LOOK, refund(1), refund(1, to="x"), refund(2)])
BUILDS = [
    (RECORDS, {"by": "field"}),
    (RECORDS, {"key": lambda pred: pred.a}),
    (RECORDS, {}),
    (CALLS, {}),
]


@pytest.mark.filterwarnings("ignore:No two attempts agreed")
@pytest.mark.parametrize(("replies", "options"), BUILDS)
@settings(max_examples=15)
@given(data=st.data())
def test_a_frugal_vote_does_not_depend_on_the_order_of_finishing(replies, options, data):
    first = data.draw(replies)
    plan = [
        first,
        *data.draw(st.lists(replies | st.just(Fault("bad_request")), min_size=3, max_size=9)),
    ]
    module = mw.Predict("q -> a, b: list[str]") if replies is RECORDS else mw.Chat()
    outcomes = []
    for delays in range(len(plan)), data.draw(st.permutations(range(len(plan)))):
        timed(*zip(delays, plan, strict=True))
        pred = run_virtual("asyncio", mw.Vote(module, len(plan), **options), "q")
        found = mw.details(pred)
        chosen = [each.index for each in found.attempts if each.prediction == pred]
        result = chosen[:1] or mw.as_dict(pred)
        outcomes.append((result, found.confidence, found.field_confidence, found.tally))
    assert outcomes[0] == outcomes[1]


def answers(*texts):
    return use([text if isinstance(text, Fault) else {"answer": text} for text in texts])


def in_turn(N, **options):
    return mw.Vote(qa(), N, confidence=None, concurrency=1, **options)


async def test_a_vote_ignores_how_an_answer_is_written():
    answers("900", "1,200", "**1200**", "900", "1200.0")
    assert mw.details(await in_turn(5)("Q")).tally == {"1200": 3, "900": 2}
    answers("C", "C++", "C#")
    assert len(mw.details(await in_turn(3)("Q")).tally) == 3


async def test_none_and_blank_text_are_not_votes():
    answers("x", "x", "x", "4", "4")
    pred = await in_turn(5, key=lambda pred: pred.answer if pred.answer == "4" else None)("Q")
    assert (pred.answer, mw.details(pred).confidence) == ("4", 0.4)
    answers(" ", "", "a")
    assert (await in_turn(3)("Q")).answer == "a"
    answers(None, None, "a")
    assert (
        await mw.Vote(mw.Predict("q -> answer: str | None"), 3, concurrency=1)("Q")
    ).answer is None


async def test_a_vote_on_outputs_that_all_differ_warns():
    use(lambda request: {"solution": str(request.index), "answer": 4})
    with pytest.warns(UserWarning, match="key="):
        await mw.Vote(mw.Predict("q -> solution, answer: int"), 3)("Q")


async def test_failures_lower_confidence_and_show_in_the_results(tmp_path):
    answers(*[Fault("bad_request")] * 8, "a")
    await mw.batch(in_turn(9), [{"question": "Q"}], checkpoint=tmp_path / "out.jsonl")
    line = json.loads(await anyio.Path(tmp_path / "out.jsonl").read_text())
    assert (line["confidence"], line["failed_attempts"]) == (1 / 9, 8)


async def test_a_weighted_vote_returns_the_best_of_the_heaviest_answer():
    answers("a", "a", "a", "b", "B")
    scores = {"a": 0.25, "b": 0.25, "B": 1}
    pred = await in_turn(5, reward_fn=lambda args, pred: scores[pred.answer])("Q")
    assert (pred.answer, mw.details(pred).weights) == ("B", {"a": 0.75, "b": 1.25})
    answers("a", "b")
    with pytest.raises(mw.ConfigurationError, match="negative"):
        await in_turn(2, reward_fn=lambda args, pred: -1)("Q")


async def test_answers_that_agree_are_not_scored():
    lm, scored = use({"answer": "a"}), []
    await mw.Vote(qa(), 16, reward_fn=lambda args, pred: scored.append(1) or 1)("Q")
    assert (len(lm.requests), scored) == (4, [])


async def test_a_fast_vote_does_not_wait_for_a_slow_attempt():
    async def reply(request):
        await anyio.sleep(100 if request.index == 0 else 1)
        return {"answer": "a"}

    use(reply)
    start = anyio.current_time()
    pred = await mw.Vote(qa(), 8, schedule="fast")("Q")
    assert (mw.details(pred).confidence, mw.details(pred).stop_reason) == (1, "agreement")
    assert anyio.current_time() - start < 2


@pytest.mark.parametrize("by", ["answer", "field"])
@pytest.mark.parametrize(
    ("odd", "usual"), [("1.1", "1.10"), ("polish", "Polish"), ('{"a": 1}', '{"a": true}')]
)
async def test_a_third_attempt_decides_between_two_spellings(odd, usual, by):
    assert (await vote(mw.Chat(), [odd, usual, usual], by=by)).text == usual
    assert mw.details(await vote(mw.Chat(), [usual] * 3, by=by)).usage.requests == 2


async def test_a_constraint_on_a_whole_model_holds_for_the_merged_one():
    def is_short(span):
        assert span.end - span.start < 4
        return span

    class Span(pydantic.BaseModel):
        start: int
        end: int

    class Find(mw.Signature):
        q: str = mw.InputField()
        a: Annotated[Span, pydantic.AfterValidator(is_short)] = mw.OutputField()

    spans = [(1, 2), (1, 3), (1, 4), (7, 9), (8, 9)]
    replies = [{"a": {"start": start, "end": end}} for start, end in spans]
    assert (await vote(mw.Predict(Find), replies, by="field")).a == Span(start=1, end=2)


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"type": "array"}, ["a"]),
        ({"anyOf": [{"type": "array"}, {"type": "null"}]}, ["a"]),
        ({"type": "array", "minItems": 2}, ["a", "x"]),
        ({"anyOf": [{"const": ["a", each]} for each in "xyz"]}, ["a", "x"]),
    ],
)
async def test_a_merged_reply_never_breaks_its_schema(tags, expected):
    schema = {"type": "object", "properties": {"tags": tags}}
    form = {"type": "json_schema", "json_schema": {"name": "tags", "schema": schema}}
    replies = [json.dumps({"tags": ["a", each]}) for each in "xyz"]
    pred = await vote(mw.Chat(response_format=form), replies, by="field")
    assert json.loads(pred.text) == {"tags": expected}


async def test_boxed_intervals_are_not_merged_as_lists():
    replies = [rf"It is \boxed{{[1, {end}]}}" for end in "234"]
    assert (await vote(mw.Chat(extract="boxed"), replies, by="field")).text == replies[0]


class Prefix(enum.Enum):
    MILLI = "m"
    MEGA = "M"


class Reading(pydantic.BaseModel, use_enum_values=True):
    prefixes: list[Prefix]


def asking_for(kind):
    signature = mw.Predict("question -> answer").signature
    return mw.Predict(signature.with_updated_fields("answer", kind))


@pytest.mark.parametrize("by", ["answer", "field"])
@pytest.mark.parametrize(
    ("kind", "rare", "common"),
    [
        (Literal["m", "M"], "m", "M"),
        (Literal["1.1", "1.10"] | None, "1.1", "1.10"),
        (Prefix, "m", "M"),
        (Reading, {"prefixes": ["m"]}, {"prefixes": ["M"]}),
    ],
)
async def test_values_that_their_type_tells_apart_are_different_answers(kind, rare, common, by):
    use([{"answer": answer} for answer in (rare, common, rare, common, common)])
    ask = asking_for(kind)

    async def solve(question):
        return await ask(question)

    pred = await mw.Vote(solve, 5, by=by, concurrency=1)("q")
    details = mw.details(pred)
    assert mw.as_dict(pred, mode="json") == {"answer": common}
    assert list(details.tally.values()) == [3, 2]
    assert (details.confidence, details.field_confidence) == (0.6, {"answer": 0.6})


async def test_a_merged_answer_of_such_values_holds_plain_text():
    pairs = ("m", "M", "m"), ("M", "m", "m"), ("M", "M", "M")
    use([{"answer": dict(zip("abc", pair, strict=True))} for pair in pairs])
    pred = await mw.Vote(asking_for(dict[str, Literal["m", "M"]]), 3, by="field")("q")
    assert pred.answer == {"a": "M", "b": "M", "c": "m"}
    assert {type(value) for value in pred.answer.values()} == {str}


async def test_a_tools_schema_tells_its_arguments_apart():
    use([ToolCall("scale", {"prefix": prefix}) for prefix in "mMM"])
    parameters = {"type": "object", "properties": {"prefix": {"enum": ["m", "M"]}}}
    tool = {"type": "function", "function": {"name": "scale", "parameters": parameters}}
    pred = await mw.Vote(mw.Chat(tools=[tool]), 3)("q")
    assert list(mw.details(pred).tally.values()) == [2, 1]


async def test_such_values_meet_in_a_tournament():
    use([{"answer": "m"}, {"answer": "M"}])

    async def is_larger(args, first, second):
        return first.answer == "M"

    pred = await mw.Tournament(asking_for(Literal["m", "M"]), 2, is_larger, concurrency=1)("q")
    assert pred.answer == "M"


async def test_an_audit_tells_such_values_apart():
    signature = "number: int -> prefix: Literal['m', 'M']"
    cheap = mw.Predict(signature, lm=FakeLM({"prefix": "m"}, logprobs=True))
    expert = mw.Predict(signature, lm=FakeLM({"prefix": "M"}))
    rows = [{"number": number} for number in range(60)]
    labels = await mw.label(cheap, rows, expert=expert, target=0.8, progress=False)
    assert sum(label.prediction.prefix == "M" for label in labels) >= 48
