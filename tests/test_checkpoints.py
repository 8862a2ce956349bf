import dataclasses
import datetime
import enum
import json
import pickle
import shutil
import warnings
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import anyio
import numpy
import pydantic
import pytest
from helpers import as_number, qa, use

import manyways as mw
import manyways.blocking as blocking
from manyways.testing import Confident, FakeLM, Fault, ToolCall


def echo(request):
    return {"answer": request.prompt.removeprefix("question: ")}


def questions(texts):
    return [{"question": text} for text in texts]


def lines(path):
    return sorted(map(json.loads, path.read_text("utf-8").splitlines()), key=lambda x: x["index"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out" / "run.jsonl"


async def test_finished_rows_are_not_paid_for_again_and_failed_ones_are_retried(path):
    rows = questions(["a\u2028\ud83d", "b", "c"])
    use(lambda request: Fault("bad_request") if request.prompt.endswith("b") else echo(request))
    async with mw.as_completed(qa(), rows, checkpoint=path) as results:
        async for result in results:
            assert result.index in [line["index"] for line in lines(path)]
    lm = use(echo)
    results = await mw.batch(qa(), rows, checkpoint=path)
    assert ([r.restored for r in results], len(lm.requests)) == ([True, False, True], 1)
    assert [line["outputs"]["answer"] for line in lines(path)] == ["a\u2028\ufffd", "b", "c"]


def test_a_file_cut_at_any_byte_resumes(path):
    use(echo)
    blocking.batch(qa(), questions("aé"), checkpoint=path, concurrency=1)
    whole = path.read_bytes()
    first = whole.index(b"\n")
    inside_a_letter = whole.index("é".encode()) + 1
    edges = (
        3,
        first - 1,
        first,
        first + 1,
        first + 4,
        inside_a_letter,
        len(whole) - 2,
        len(whole) - 1,
    )
    for size in [*range(0, len(whole), 53), *edges]:
        path.write_bytes(whole[:size])
        lm = use(echo)
        blocking.batch(qa(), questions("aé"), checkpoint=path)
        assert [line["outputs"]["answer"] for line in lines(path)] == ["a", "é"]
        assert len(lm.requests) == (size < first) + (size < len(whole) - 1)


def numbered(request):
    """Every request gets another answer, so that a row that is run again is seen to change."""
    return {"answer": str(request.index)}


def by_id(results):
    return {result.inputs["id"]: result.prediction.answer for result in results}


def tickets(texts):
    return [{"id": str(number), "question": text} for number, text in enumerate(texts)]


async def test_an_edited_input_inherits_no_answer_and_loses_none(path):
    lm = use(echo)
    await mw.batch(qa(), questions(["a", "b", "c", 1]), checkpoint=path)
    with pytest.warns(UserWarning, match="Row 3 no longer matches.*'question'"):
        results = await mw.batch(qa(), questions(["b", "a", "c", True]), checkpoint=path)
    assert [result.prediction.answer for result in results] == ["b", "a", "c", "true"]
    assert [line["outputs"]["answer"] for line in lines(path)] == ["b", "a", "c", "true"]
    assert (len(lm.requests), len(lines(path.with_name("run.jsonl.replaced")))) == (5, 1)


async def test_sorting_inserting_and_notes_cost_nothing_and_move_no_answer(path):
    lm, rows = use(numbered), tickets("abaca")
    first = await mw.batch(qa(), rows, checkpoint=path)
    new = {"id": "new", "question": "a"}
    rows = [new, *({**row, "note": "seen" if row["id"] in "03" else ""} for row in rows[::-1])]
    again = await mw.batch(qa(), [rows[0], *tickets("abaca")[::-1]], checkpoint=path)
    assert by_id(again) == {**by_id(first), "new": "5"}
    again = await mw.batch(qa(), rows[::-1], checkpoint=path)
    assert (by_id(again), len(lm.requests)) == ({**by_id(first), "new": "5"}, 6)
    assert [line["inputs"] for line in lines(path)] == rows[::-1]
    assert sum(result.usage.requests for result in again) == 6


async def test_rows_that_were_filtered_out_come_back_free_until_the_file_is_deleted(path):
    lm, rows = use(numbered), tickets("abcd")
    first = await mw.batch(qa(), rows, checkpoint=path)
    for part in rows[2:], rows[3:], rows:
        results = await mw.batch(qa(), part, checkpoint=path)
    assert (by_id(results), len(lm.requests)) == (by_id(first), 4)
    path.unlink()
    for part in rows[:1], rows:
        await mw.batch(qa(), part, checkpoint=path)
    assert len(lm.requests) == 8


@pytest.mark.parametrize(
    ("read", "matters"),
    [
        (lambda args: args["Truth"], ["truth"]),
        (lambda args: args.get("note"), ["note"]),
        (lambda args: args.truth, ["truth"]),
        (lambda args: "note" in args, ["note"]),
        (lambda args: mw.lowlevel.declared_inputs(args), []),
        (lambda args: "{truth}".format(**args), ["truth", "note"]),
        (lambda args: json.dumps(args), ["truth", "note"]),
        (lambda args: dict(args), ["truth", "note"]),
        (lambda args: mw.lowlevel.quoted(args), ["truth", "note"]),
        (str, ["truth", "note"]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*no longer matches")
async def test_a_column_matters_if_a_reward_has_read_it(read, matters, path):
    async def reward(args, pred):
        read(args)
        return 1

    use(echo)
    row, best = {"question": "q", "truth": "1"}, mw.BestOfN(qa(), 1, reward)
    await mw.batch(best, [row], checkpoint=path)
    for name in "truth", "note":
        row[name] = "edited"
        (result,) = await mw.batch(best, [row], checkpoint=path)
        assert result.restored is (name not in matters)


async def test_a_saved_row_says_why_it_got_its_answer(path):
    async def reward(args, pred):
        await qa(lm=judge)("Is it?")
        return mw.Score(float(pred.answer), f"It is only {pred.answer}.")

    judge = FakeLM({"answer": "yes"}, model="judge", price=(1, 1))
    use([{"answer": "0"}, Fault("bad_request"), {"answer": "2"}], price=(10, 10))
    best = mw.BestOfN(qa(), 3, reward, 2, concurrency=1)
    (live,), (saved,) = [await mw.batch(best, questions("q"), checkpoint=path) for _ in range(2)]

    def story(result):
        found = mw.details(result.prediction)
        attempts = [
            (a.status, a.prediction, a.reward, a.feedback, a.model, a.usage, type(a.error))
            for a in found.attempts
        ]
        labels = [line[:28] for line in str(mw.waterfall(result.prediction)).splitlines()[1:]]
        return attempts, found.usage, [label.partition("|")[0].strip() for label in labels]

    assert (saved.restored, story(saved)) == (True, story(live))
    assert story(saved)[0][0][3:5] == ("It is only 0.", "fake")
    assert (lines(path)[0]["failed_attempts"], "Is it?" in path.read_text()) == (1, False)


async def test_a_row_cut_short_by_a_budget_is_not_done(path):
    lm, best = use(echo), mw.BestOfN(qa(), 3, as_number, 9)
    with mw.context(budget=mw.Budget(requests=1)):
        await mw.batch(best, questions("1"), checkpoint=path)
    await mw.batch(best, questions("1"), checkpoint=path)
    assert ([line["stop_reason"] for line in lines(path)], len(lm.requests)) == (["exhausted"], 4)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda: mw.BestOfN(qa(), 3, as_number), "the N of BestOfN changed from 2 to 3"),
        (lambda: mw.BestOfN(qa(instructions="Be brief."), 2, as_number), "instructions of Predict"),
        (lambda: mw.BestOfN(qa(), 2, lambda args, pred: 0), "the reward of BestOfN changed"),
        (lambda: mw.BestOfN(mw.Predict("question -> mood"), 2, as_number), "fields of Predict"),
        (lambda: use(echo, model="b") and mw.BestOfN(qa(), 2, as_number), 'from "fake" to "b"'),
        (
            lambda: use(echo, reasoning_effort="high") and mw.BestOfN(qa(), 2, as_number),
            'reasoning_effort of Predict\'s model changed from "low" to "high"',
        ),
    ],
)
async def test_a_changed_program_is_refused_with_what_changed(change, said, path):
    lm = use(echo, reasoning_effort="low")
    await mw.batch(mw.BestOfN(qa(), 2, as_number), questions("1"), checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(mw.ConfigurationError, match=said):
        await mw.batch(change(), questions("12"), checkpoint=path)
    assert (len(lm.requests), path.read_bytes()) == (2, before)


async def test_limits_prices_caches_and_fallbacks_are_no_change(path):
    use(echo)
    await mw.batch(mw.BestOfN(qa(), 2, as_number), questions("1"), checkpoint=path)
    options = {"limits": mw.Limits(3), "timeout": 5, "price": (1, 2), "cache": True}
    use([], fallback=FakeLM([], model="spare"), **options)
    best = mw.BestOfN(qa(), 2, mw.limited(as_number, timeout=9), concurrency=1)
    assert (await mw.batch(best, questions("1"), checkpoint=path))[0].restored


async def test_a_changed_programs_rows_are_kept_or_redone_on_request(path):
    lm, new = use(numbered), qa(instructions="Be brief.")
    await mw.batch(qa(), questions("a"), checkpoint=path)
    kept, fresh = await mw.batch(new, questions("ab"), checkpoint=path, on_change="keep")
    assert (kept.restored, kept.program != fresh.program) == (True, True)
    with pytest.raises(mw.ConfigurationError, match="it made 1 of the rows"):
        await mw.batch(new, questions("ab"), checkpoint=path)
    results = await mw.batch(new, questions("ab"), checkpoint=path, on_change="redo")
    assert [(r.prediction.answer, r.program) for r in results] == [
        ("2", fresh.program),
        ("1", fresh.program),
    ]
    (old,) = lines(path.with_name("run.jsonl.replaced"))
    assert (old["program"], len(lm.requests)) == (kept.program, 3)


async def test_a_changed_column_is_named_before_it_is_paid_for(path):
    lm, module = use(echo), mw.Predict("question, note: str = 'none' -> answer")
    await mw.batch(module, questions("a"), checkpoint=path)
    (result,) = await mw.batch(module, [{"Question": "a", "new": "x"}], checkpoint=path)
    assert result.restored
    with pytest.raises(UserWarning, match="differs in 'note'"):  # warnings are errors here
        await mw.batch(module, [{"question": "a", "note": ""}], checkpoint=path)
    assert len(lm.requests) == 1


class Size(enum.Enum):
    BIG = 2


class Order(pydantic.BaseModel):
    day: datetime.date


TYPED = (
    "question -> orders: list[Order], total: Decimal, sizes: dict[int, Size], pair: tuple[int, str]"
)
WRITTEN = {"orders": [{"day": "2026-01-02"}], "total": "1.10", "sizes": {"1": 2}, "pair": [1, "a"]}
VALUES = mw.Prediction(
    orders=[Order(day="2026-01-02")], total=Decimal("1.10"), sizes={1: Size.BIG}, pair=(1, "a")
)


@pytest.mark.parametrize("declared", [True, False])
async def test_restored_predictions_have_their_types(declared, path):
    predict = mw.Predict(TYPED)
    best = mw.BestOfN(
        predict if declared else lambda question: predict(question), 1, lambda a, p: 1, 1
    )
    use([WRITTEN])
    for _ in range(2):
        (result,) = await mw.batch(best, questions("q"), checkpoint=path)
        assert repr(result.prediction) == repr(VALUES)
    details = mw.details(result.prediction)
    assert (result.restored, details.reward, details.passed, result.usage.requests) == (
        True,
        1,
        True,
        1,
    )


Cents = Annotated[int, pydantic.AfterValidator(lambda dollars: dollars * 100)]


@dataclasses.dataclass(frozen=True, slots=True)
class Tax:
    amount: Cents


class Tip(NamedTuple):
    amount: Cents


class Bill(pydantic.BaseModel, extra="allow"):
    net: Cents = pydantic.Field(alias="Net")
    why: str = pydantic.Field("", exclude=True)
    tax: Tax
    tip: Tip
    unset: int = 0
    _checked: int = 0

    @pydantic.model_validator(mode="after")
    def count(self):
        self._checked += 1
        return self


class Billing(mw.Signature):
    question: str = mw.InputField()
    bills: Annotated[list[Bill], pydantic.AfterValidator(lambda x: x * 2)] = mw.OutputField()


@pytest.mark.parametrize("declared", [True, False])
async def test_restoring_runs_no_validator_and_loses_no_field(declared, path):
    use([{"bills": [{"Net": 2, "why": "w", "tax": {"amount": 3}, "tip": [4], "more": 5}]}])
    predict = mw.Predict(Billing)
    module = predict if declared else lambda question: predict(question)
    (live,), (again,) = [await mw.batch(module, questions("q"), checkpoint=path) for _ in range(2)]
    bill = again.prediction.bills[0]
    assert (again.restored, again.prediction) == (True, live.prediction)
    assert (bill.net, bill.why, bill.tax, bill.tip.amount) == (200, "w", Tax(300), 400)
    assert bill.model_fields_set == live.prediction.bills[0].model_fields_set


async def test_an_output_that_cannot_be_rebuilt_is_named(path):
    async def module(question):
        return mw.Prediction(key=pydantic.SecretStr("hush"), vector=numpy.arange(2))

    await mw.batch(module, questions("q"), checkpoint=path)
    with pytest.warns(UserWarning, match="'key' cannot be rebuilt"):
        (result,) = await mw.batch(module, questions("q"), checkpoint=path)
    assert (result.prediction.vector.sum(), result.restored) == (1, True)


async def test_a_restored_prediction_has_its_history(path):
    use({"answer": "a"})
    chat, rows = mw.Predict("past: History, question -> answer"), [{"past": [], "question": "q"}]
    await mw.batch(chat, rows, checkpoint=path)
    (result,) = await mw.batch(chat, rows, checkpoint=path)
    assert [turn["content"] for turn in mw.details(result.prediction).history] == ["q", "a"]


async def look():
    return "nothing"


async def forgiving(question):
    try:
        return await qa()((await qa()((await qa()(question)).answer)).answer)
    except mw.BudgetExceeded:
        return mw.Prediction(answer="0")


@pytest.mark.parametrize(
    ("inner", "cut_short"),
    [
        (mw.BestOfN(qa(), 4, as_number, 9), True),
        (mw.Refine(qa(), 4, as_number, 9), True),
        (mw.Vote(qa(), 9), True),
        (mw.MultiChainComparison("question -> answer", M=2), True),
        (forgiving, True),
        (mw.ReAct("question -> answer", tools=[look]), True),
        (mw.BestOfN(qa(), 2, as_number, 9), False),
    ],
)
async def test_a_budget_is_seen_through_a_users_own_prediction(inner, cut_short, path):
    async def module(question):
        return mw.Prediction(answer=(await inner(question)).answer.upper())

    def reply(request):
        is_first_step = request.index == 0 and "tools" in request.body
        return ToolCall("look", {}) if is_first_step else outputs

    outputs = {"reasoning": "r", "answer": "1", "predict": "hint"}
    use(reply)
    with mw.context(budget=mw.Budget(requests=2)):
        (first,) = await mw.batch(module, questions("1"), checkpoint=path)
    (second,) = await mw.batch(module, questions("1"), checkpoint=path)
    assert mw.details(first.prediction).stop_reason == ("budget" if cut_short else "finished")
    assert second.restored is not cut_short


class Plain:
    def __init__(self, text):
        self.text, self.tags = text, {"a", "b"}


class Terse(Plain):
    def __repr__(self):
        return "Terse()"


class Hidden(pydantic.BaseModel):
    text: str = pydantic.Field(exclude=True)


@pytest.mark.filterwarnings("ignore:.*no longer match")
@pytest.mark.parametrize(
    "cell", [Plain, Terse, lambda text: [Hidden(text=text)], pydantic.SecretStr, set]
)
async def test_a_cell_that_is_not_json_is_compared_by_what_it_holds(cell, path):
    async def module(doc):
        return mw.Prediction(answer="a")

    runs = [
        await mw.batch(module, [{"doc": cell(text)}], checkpoint=path)
        for text in ("cat", "cat", "dog")
    ]
    assert [result.restored for (result,) in runs] == [False, True, False]


async def test_a_set_is_the_same_in_any_order(path):
    use(echo)
    for members in [0, 8], [8, 0]:  # they collide, so each set keeps its own order
        (result,) = await mw.batch(qa(), [{"question": set(members)}], checkpoint=path)
    assert result.restored


async def test_an_iterator_is_named_and_left_unread(path):
    use(echo)
    rows = [{"question": "q", "pages": [iter("ab")]}]
    with pytest.warns(UserWarning, match="column 'pages'"):
        await mw.batch(qa(), rows, checkpoint=path)
    assert list(rows[0]["pages"][0]) == ["a", "b"]


async def test_a_module_that_changes_its_input_is_paid_for_once(path):
    async def module(notes, doc):
        notes.append("seen")
        doc.text += "!"
        return await qa()(doc.text)

    lm, notes = use(echo), []
    for _ in range(2):
        await mw.batch(module, [{"notes": notes, "doc": Plain("a")}], checkpoint=path)
    assert (len(lm.requests), lines(path)[0]["inputs"]["notes"]) == (1, [])


@pytest.mark.parametrize("metric", [None, as_number])
async def test_the_error_that_stops_a_run_holds_every_row_in_the_file(metric, path):
    use([{"answer": "1"}] * 5 + [Fault("no_credit")] * 3)
    run = partial(mw.evaluate, metric=metric) if metric else mw.batch
    with pytest.raises(mw.RateLimitError) as caught:
        await run(qa(), questions("12345678"), checkpoint=path)
    assert [r.index for r in caught.value.results] == [line["index"] for line in lines(path)] != []


async def test_two_runs_cannot_write_to_one_file(path):
    use(echo)
    async with mw.as_completed(qa(), questions("a"), checkpoint=path):
        with pytest.raises(mw.ConfigurationError, match="Another run"):
            await mw.batch(qa(), questions("a"), checkpoint=path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"question": "a"}\n', "not a manyways results file"),
        ("notes with no line break", "not a manyways results file"),
        ('{"index": 0, "format": 2}\n', "format 2"),
    ],
)
def test_a_file_that_is_not_ours_is_left_alone(text, cause, tmp_path):
    (path := tmp_path / "x.jsonl").write_text(text)
    with pytest.raises(mw.ConfigurationError, match=cause):
        blocking.batch(qa(), questions("a"), checkpoint=path)
    assert path.read_text() == text


def test_the_frozen_sample_of_format_1_opens_whole(tmp_path):
    path = shutil.copy(Path(__file__).parent / "frozen" / "results-v1.jsonl", tmp_path)
    lm = use(WRITTEN)
    results = blocking.batch(mw.Predict(TYPED), questions("abc"), checkpoint=path)
    assert [repr(result.prediction) for result in results] == [repr(VALUES)] * 3
    assert [request.prompt for request in lm.requests] == ["question: b"]


def test_the_blocking_faces(path):
    use(echo)
    with blocking.as_completed(qa(), questions("123"), checkpoint=path, concurrency=1) as results:
        assert next(results).prediction.answer == "1"
    with blocking.as_completed(qa(), questions("123"), checkpoint=path) as results:
        assert sorted(result.index for result in results) == [0, 1, 2]
    assert blocking.evaluate(qa(), questions("123"), as_number, checkpoint=path).score == 2
    with pytest.raises(mw.InputError, match="no column"), blocking.as_completed(qa(), [{"x": 1}]):
        pass


async def test_a_restored_row_keeps_its_confidences_and_its_stage(path):
    cheap = qa(lm=FakeLM([Confident({"answer": "a"}, 0.75)], logprobs=True))
    cascade = mw.Cascade([cheap, qa(lm=FakeLM([]))], accept=0.5)
    await mw.batch(cascade, questions("a"), checkpoint=path)
    (result,) = await mw.batch(cascade, questions("a"), checkpoint=path)
    found = mw.details(result.prediction)
    assert (result.restored, found.stage, len(found.calls)) == (True, 0, 1)
    assert found.confidence == found.field_confidence["answer"] == pytest.approx(0.75)
    (result,) = await mw.batch(cascade, questions("a"), checkpoint=path)
    handed_on = await mw.Cascade([lambda question: result.prediction])(question="a")
    assert mw.details(handed_on).field_confidence == found.field_confidence


async def test_a_restored_result_is_whole_however_late_it_is_read(path):
    use(echo)
    fresh = await mw.batch(qa(), questions("abc"), checkpoint=path)
    first, second, third = await mw.batch(qa(), questions("abc"), checkpoint=path)
    await anyio.Path(path).unlink()
    assert first == dataclasses.replace(fresh[0], restored=True, seconds=first.seconds)
    assert pickle.loads(pickle.dumps(second)).prediction.answer == "b"
    assert dataclasses.replace(third, score=1).usage == fresh[2].usage
    assert not hasattr(third, "answer")


async def test_cells_that_only_python_holds_equal_are_other_rows(path):
    async def show(value):
        return mw.Prediction(shown=repr(value))

    for value in 1, True, 1.0, "1":
        with warnings.catch_warnings(action="ignore"):
            (result,) = await mw.batch(show, [{"value": value}], checkpoint=path)
        assert result.prediction.shown == repr(value)


async def test_a_switch_to_the_decisions_api_is_a_change(path):
    module = mw.Predict("question -> fine: bool")
    use([{"fine": True}])
    await mw.batch(module, questions("a"), checkpoint=path)
    use([{"fine": True}], api="decisions")
    with pytest.raises(mw.ConfigurationError, match="added: the decisions API"):
        await mw.batch(module, questions("a"), checkpoint=path)
