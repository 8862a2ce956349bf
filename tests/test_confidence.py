"""Confidence from one call: log-probabilities and decision models."""

import enum
import json
import math
import shutil
from pathlib import Path
from typing import Literal

import httpx
import pytest
from helpers import URL, completion, failure, use
from openai.types import Decision, DecisionCreateParams, chat, responses
from wire_samples import check_request, checked, served

import manyways as mw
from manyways._models.batch_api import jobs
from manyways.testing import Confident, FakeLM, Simulator


class Level(enum.Enum):
    LOW = 1
    HIGH = 10


class Ticket(mw.Signature):
    """Sort the ticket."""

    text: str = mw.InputField()
    topic: Literal["bill", "bug", "other"] = mw.OutputField(desc="what it is about")
    level: Level = mw.OutputField()
    angry: bool = mw.OutputField(desc="The writer is angry.")


SURE = {"topic": 0.8, "level": 0.5, "angry": 0.9}
SORTED = Confident({"topic": "bug", "level": 10, "angry": False}, SURE)
SOURCES = [
    {"logprobs": True},
    {"logprobs": True, "stream": True},
    {"logprobs": True, "api": "responses"},
    {"logprobs": True, "api": "responses", "stream": True},
    {"api": "decisions"},
]


def confidences(pred):
    return mw.details(pred).field_confidence, mw.details(pred).confidence


@pytest.mark.parametrize("options", SOURCES)
def test_each_source_gives_the_same_details_and_the_cache_keeps_them(options, tmp_path):
    for script in [SORTED], []:
        use(script, cache=tmp_path / "cache.db", **options)
        pred = mw.Predict(Ticket).sync("It crashes.")
        assert pred == mw.Prediction(topic="bug", level=Level.HIGH, angry=False)
        assert confidences(pred) == (pytest.approx(SURE), pytest.approx(0.36))


@pytest.mark.parametrize("options", [SOURCES[0], SOURCES[-1]])
def test_the_frozen_cache_of_confidences_opens_whole(options, tmp_path):
    sample = Path(__file__).parent / "frozen" / "cache-v1-confidence.sqlite"
    use([], cache=shutil.copy(sample, tmp_path), **options)
    assert confidences(mw.Predict(Ticket).sync("It crashes."))[0] == pytest.approx(SURE)


@pytest.mark.parametrize("api", ["chat", "responses"])
def test_logprobs_fit_the_sdks_types_and_survive_the_batch_api(api, monkeypatch):
    monkeypatch.setattr(jobs, "_TICK_SECONDS", 0.001)
    monkeypatch.setattr(jobs, "_FIRST_POLL", 0.001)
    with Simulator(replies=SORTED) as sim:
        pred = mw.Predict(Ticket, logprobs=True, lm=sim.lm(api=api, batch_api=True)).sync("x")
    (call,) = mw.details(pred).calls
    check_request(api, call.request)
    checked(chat.ChatCompletion if api == "chat" else responses.Response, call.response)
    assert (confidences(pred)[0], call.request["top_logprobs"]) == (pytest.approx(SURE), 20)


@pytest.mark.parametrize("options", [{}, {"logprobs": True, "api": "anthropic"}])
def test_with_no_logprobs_nothing_is_known(options):
    lm = use(SORTED, **options)
    assert confidences(mw.Predict(Ticket).sync("x")) == (None, None)
    assert "logprobs" not in json.dumps(lm.requests[0].body)


def test_reasoning_is_left_out_and_a_strategy_keeps_its_winners_confidence():
    lm = use(Confident({"reasoning": "So.", "a": "x"}, {"reasoning": 0.001, "a": 0.7}))
    best = mw.BestOfN(mw.ChainOfThought("q -> a", logprobs=True), 2, lambda args, pred: 1)
    assert confidences(best.sync("q")) == (pytest.approx({"a": 0.7}), pytest.approx(0.7))
    assert "top_logprobs" not in lm.requests[0].body


def spelled(*tokens, text=None):
    """A reply of these tokens. Each is text, or its text, probability and runners-up."""

    def entry(token, probability):
        data = token if isinstance(token, bytes) else token.encode()
        logprob = math.log(probability)
        return {"token": data.decode(errors="replace"), "bytes": list(data), "logprob": logprob}

    entries = []
    for token in tokens:
        token, probability, *top = token if isinstance(token, tuple) else (token, 0.5)
        others = [entry(*each) for each in dict(*top).items()]
        entries.append(entry(token, probability) | {"top_logprobs": others})
    text = text or b"".join(bytes(each["bytes"]) for each in entries).decode()
    body = completion(text).json()
    body["choices"][0]["logprobs"] = {"content": entries}
    return httpx.Response(200, json=body)


MOOD = "Literal['good', 'bad', 'neutral', 'negative']"


@pytest.mark.parametrize(
    ("kind", "tokens", "expected"),
    [
        ("str", ['{"a": "', ("Os", 0.8), ("lo", 0.9), '"}'], 0.72),
        ("str", ['{"a', ('":"O', 0.8), ('slo"}', 0.9)], 0.72),
        ("str", ['{"a": "', (b"\xe6\x9d", 0.8), (b"\xb1", 0.9), '"}'], 0.72),
        ("str", ['{"é": "ü", "a": "', ("x", 0.8), '"}'], 0.8),
        ("str", ['{"a": ', ('""', 0.8), "}"], 0.8),
        ("int", ['{"b": {"a": 1}, "c": "\\"a\\": 2", "a": ', ("3", 0.8), "}"], 0.8),
        ("int", ['<think>{"a": 1}</think>```json\n{"A":', (" 3", 0.8), ",}\n```"], 0.8),
        ("int", ['{"output": {"a": ', ("3", 0.8), "}}"], 0.8),
        ("list[int]", ['{"a": ', ("[1,", 0.8), (" 2]", 0.9), "}"], 0.72),
        # Where other allowed values show, it is the share among them.
        (MOOD, ['{"a": "', ("good", 0.011, {"bad": 0.001, "The": 0.9}), '"}'], 11 / 12),
        (MOOD, ['{"a": "', ("good", 0.011, {"The": 0.9}), '"}'], 0.011),
        (MOOD, ['{"a": "', ("good", 0.3, {"Good": 0.3, "goods": 0.1, "b": 0.2}), '"}'], 0.75),
        (MOOD, ['{"a', ('":"g', 0.3, {'":"b': 0.1, '":': 0.5}), 'ood"}'], 0.75),
        (MOOD, ['{"a": "', ("ne", 0.6, {"bad": 0.2}), ("g", 0.1, {"u": 0.1}), 'ative"}'], 0.375),
        ("bool", ['{"a":', (" true", 0.3, {" false": 0.1, " ": 0.4, ' "': 0.1}), "}"], 0.75),
        ("Literal[1, 10]", ['{"a": ', ("1", 0.9), ("}", 0.6, {"0": 0.2, "7": 0.1})], 0.75),
        ("Literal['mW', 'MW']", ['{"a": "', ("mW", 0.6, {"MW": 0.2}), '"}'], 0.75),
        ("Literal['東', '西']", ['{"a": "', (b"\xe6", 0.6, {b"\xe8": 0.2}), b'\x9d\xb1"}'], 0.75),
    ],
)
def test_an_outputs_confidence(kind, tokens, expected):
    served(spelled(*tokens), logprobs=True, cache=True)
    for _ in "sent", "cached":
        pred = mw.Predict(f"q -> a: {kind}").sync("q")
        assert confidences(pred)[0] == pytest.approx({"a": expected})


def test_tokens_are_matched_to_the_text_or_not_used():
    thinking = 'Perhaps {"a": ', ("3", 0.1), "} or {"
    served(spelled(*thinking, '{"a": ', ("4", 0.8), "}", text='{"a": 4}'))
    assert confidences(mw.Predict("q -> a: int").sync("q"))[1] == pytest.approx(0.8)
    served(spelled('{"a": ', ("4", 0.8), "}", text='{"a": 42}'))
    assert confidences(mw.Predict("q -> a: int").sync("q")) == (None, None)


def test_chat_gives_the_confidence_of_its_answer():
    served(spelled("Not A. ", "The answer is", (" B", 0.8), ". Bye."))
    pred = mw.Chat(extract="choice", logprobs=True).sync("q")
    assert confidences(pred) == (pytest.approx({"answer": 0.8}), pytest.approx(0.8))


def test_a_server_that_has_no_runners_up_is_asked_without_them():
    refusal = failure(400, "top_logprobs must be at most 5", param="top_logprobs")
    bodies = served(refusal, spelled('{"a": ', ("true", 0.8), "}"), logprobs=True)
    assert confidences(mw.Predict("q -> a: bool").sync("q"))[1] == pytest.approx(0.8)
    assert ["top_logprobs" in body for body in bodies] == [True, False]


def test_a_model_that_refuses_logprobs_says_so():
    refusal = failure(400, "logprobs are not supported with reasoning models.", param="include")
    bodies = served(refusal, api="responses", logprobs=True)
    with pytest.raises(mw.LMError, match="logprobs are not supported") as raised:
        mw.Predict("q -> a: bool").sync("q")
    assert (raised.value.permanent, len(bodies)) == (True, 1)


def test_a_decision_fits_the_sdks_types_and_costs_only_its_input():
    demo = {"text": "Pay me!", "topic": "bill", "level": Level.LOW, "angry": True}
    fake = FakeLM(SORTED, api="decisions", temperature=1, seed=1, max_tokens=9, stream=True)
    with mw.context(lm=fake, budget=mw.Budget(tokens=2000)):
        (call,) = mw.details(mw.Predict(Ticket, demos=[demo]).sync("It crashes.")).calls
    assert checked(DecisionCreateParams, call.request) == call.request
    assert call.messages[0]["content"] == "Sort the ticket."
    assert [(q["type"], q["instructions"][-17:]) for q in call.request["questions"]] == [
        ("choice", " what it is about"),
        ("choice", "e output 'level'?"),
        ("predicate", " writer is angry."),
    ]

    checked(Decision, call.response)
    usage = {"input_tokens": 1000, "output_tokens": 500}
    reply = httpx.Response(200, json=call.response | {"usage": usage})
    served(reply, model="gpt-6-luna", base_url=None, price=None, api="decisions")
    with mw.context(budget=mw.Budget(cost=0.01)):
        assert mw.details(mw.Predict(Ticket).sync("x")).usage.cost == pytest.approx(0.1 / 1000)


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (mw.Predict("q -> a: bool, b"), "'b' is none"),
        (mw.Predict("q -> a: list[bool]"), "'a' is none"),
        (mw.Predict("q -> a: bool | None"), "'a' is none"),
        (mw.Predict("q -> a: Literal['x']"), "2 to 255"),
        (mw.ChainOfThought("q -> a: bool"), "'reasoning' is none"),
        (mw.Chat(), "writes no text"),
        (mw.ReAct("q -> a: bool", tools=[]), "calls no tools"),
    ],
)
def test_what_a_decision_model_cannot_do_is_refused_unsent(module, cause):
    use([], api="decisions")
    with pytest.raises(mw.ConfigurationError, match=cause):
        module.sync("q")


def test_a_decision_that_is_refused_or_unsound_is_no_answer():
    use({"a": True}, api="decisions")
    with pytest.raises(mw.LMError, match="would not decide 'b'"):
        mw.Predict("q -> a: bool, b: bool").sync("q")
    answers = [{"type": "predicate", "name": "a", "probability": 7}]
    served(httpx.Response(200, json={"answers": answers}), api="decisions", max_retries=0)
    with pytest.raises(mw.LMError, match="not a model's reply"):
        mw.Predict("q -> a: bool").sync("q")


def test_a_model_that_writes_and_decides_keeps_its_replies_apart(tmp_path):
    for api, answer in ("responses", True), ("decisions", False):
        use({"a": answer}, api=api, cache=tmp_path / "cache.db")
        assert mw.Predict("q -> a: bool").sync("q").a is answer
    with pytest.raises(mw.ConfigurationError, match="decision model has neither"):
        mw.LM("m", base_url=URL, api="decisions", batch_api=True)


@pytest.mark.parametrize("options", [SOURCES[0], SOURCES[-1]])
def test_the_simulator_is_surer_of_replies_that_pass(options):
    sure = {True: [], False: []}
    with Simulator(pass_rate=0.5) as sim:
        ask = mw.Predict("q -> a: bool", lm=sim.lm(**options))
        for pred in map(ask.sync, range(30)):
            sure[pred.a].append(mw.details(pred).confidence)
    right, wrong = (sum(each) / len(each) for each in sure.values())
    assert 1 > right > wrong + 0.1 > 0.6
