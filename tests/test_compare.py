import inspect
import json
import math
import random
import re
import threading
from collections import Counter
from itertools import pairwise
from xml.etree import ElementTree

import anyio
import pytest
from helpers import as_number, passes, qa, run_virtual, timed, use, virtual_clock  # noqa: F401

import manyways as mw
import manyways.blocking
from manyways import blocking
from manyways._experiments.comparison import Sample, summarize
from manyways.testing import FakeLM, Fault, Simulator


def rows(count):
    return [{"question": str(n)} for n in range(count)]


def taking(seconds):
    async def module(question):
        await anyio.sleep(seconds(int(question)) if callable(seconds) else seconds)
        return mw.Prediction(answer=question)

    return module


def means(result):
    return {name: round(v.latency_mean, 3) for name, v in result.variants.items()}


def has_note(result, words):
    return any(words in note for note in result.notes)


@pytest.fixture(autouse=True)
def a_model(clean_settings):
    use({"answer": "pass"})


async def test_one_program_is_run_at_three_paces():
    timed((3, "fail"), (2, "fail"), (1, "pass"), (9, "pass"), price=(1, 2))
    best = mw.BestOfN(qa(), 4, passes, 1, hedge=0.5)
    # More rows than run at once: a batch would hold the speculative attempts back.
    result = await mw.compare(best, rows(6), concurrency=2)
    assert means(result) == {"sequential": 6, "concurrent": 1, "hedged": 2}
    sequential, concurrent, hedged = result.variants.values()
    assert (concurrent.speedup, hedged.speedup) == pytest.approx((6, 3))
    assert concurrent.speedup_interval == pytest.approx((6, 6))
    assert (sequential.usage.requests, concurrent.usage.requests) == (18, 24)
    assert (sequential.usage.unmetered, concurrent.usage.unmetered) == (0, 18)
    assert (sequential.reward, sequential.reward_by_n) == (1, [0, 0, 1, 1])
    assert concurrent.reward_by_n == []
    each = (concurrent.usage.prompt_tokens + concurrent.usage.completion_tokens) / 6
    assert f"{each:.1f} to {4 * each:.0f}" in str(result)
    started = anyio.current_time()
    await best("the program itself is as it was")
    assert anyio.current_time() - started == pytest.approx(2)


async def test_strategies_inside_a_module_are_paced_and_refine_is_not():
    class Program(mw.Module):
        def __init__(self):
            self.lock = threading.Lock()
            self.steps = [{"vote": mw.Vote(qa(), 3, confidence=None, concurrency=1)}]

        async def forward(self, question):
            return await self.steps[0]["vote"](question)

    timed((1, "a"), (1, "a"), (1, "a"))
    assert means(await mw.compare(Program(), rows(1))) == {"sequential": 2, "concurrent": 1}
    with pytest.raises(mw.ConfigurationError, match="Name the variants"):
        await mw.compare(mw.Refine(qa(), 3, passes, 1), rows(1))


@pytest.mark.parametrize("count", [2, 3, 4])
async def test_variants_take_turns_in_a_balanced_order(count):
    order, running = [], Counter()

    def variant(name):
        async def module(question):
            running[name] += 1
            order.append((name, set(+running)))
            await anyio.sleep(1 + int(question) % 2)
            running[name] -= 1
            return mw.Prediction()

        return module

    names = "abcd"[:count]
    await mw.compare({name: variant(name) for name in names}, rows(4 * count), concurrency=2)
    assert all(at_once == {name} for name, at_once in order)
    turns = [name for name, _ in order[-4 * count * count :: 2]]
    rounds = [turns[i : i + count] for i in range(0, len(turns), count)]
    places = Counter(pair for each in rounds for pair in enumerate(each))
    neighbours = Counter(pair for each in rounds for pair in pairwise(each))
    assert (len(places), set(places.values())) == (count**2, {2})
    assert (len(neighbours), set(neighbours.values())) == (count * (count - 1), {2})


async def test_a_provider_that_slows_down_favours_no_variant():
    calls = iter(range(1000))
    drifting = taking(lambda _: 1 + next(calls) / 10)
    result = await mw.compare({"a": drifting, "b": drifting}, rows(40))
    assert result.variants["b"].speedup == pytest.approx(1)


async def test_the_cache_is_neither_read_nor_filled():
    lm = use({"answer": "a"}, cache=True)
    await qa()("0")
    await mw.compare({"a": qa(), "b": qa()}, rows(2), repeats=2)
    await qa()("1")
    assert len(lm.requests) == 1 + 8 + 1


@pytest.mark.parametrize(
    ("count", "starred"), [(4, "p50 p95 p99"), (5, "p95 p99"), (59, "p99"), (299, "")]
)
async def test_percentiles_say_when_rows_are_too_few(count, starred):
    result = await mw.compare({"a": taking(lambda n: n + 1)}, rows(count), concurrency=50)
    found = result.variants["a"]
    expected = [1 + (count - 1) * share for share in (0.5, 0.95, 0.99)]
    assert [found.latency_p50, found.latency_p95, found.latency_p99] == pytest.approx(expected)
    assert re.findall(r"(p\d\d) +\*", str(result)) == starred.split()
    assert re.findall(r"(p\d\d) needs", " ".join(result.notes)) == starred.split()


async def test_the_speedup_interval_is_paired_by_row():
    chance = random.Random(0)
    size = [chance.lognormvariate(0, 0.7) for _ in range(16)]  # Rows differ far more than runs.
    slow = [2 * each * chance.lognormvariate(0, 0.1) for each in size]
    variants = {"slow": taking(slow.__getitem__), "fast": taking(size.__getitem__)}
    result = await mw.compare(variants, rows(16), concurrency=16, progress=False)
    # Resampling whole rows gives the same interval by another method.
    draws = [chance.choices(range(16), k=16) for _ in range(2000)]
    ratios = sorted(sum(slow[n] for n in draw) / sum(size[n] for n in draw) for draw in draws)
    low, high = result.variants["fast"].speedup_interval
    assert (low, high) == pytest.approx((ratios[50], ratios[-50]), abs=0.03)
    assert low < 2 < high < 1.2 * low


def test_the_speedup_interval_covers_the_truth():
    chance = random.Random(2)
    module = qa()
    usage = mw.Usage()

    # The times go straight to the statistics, since real runs would take far longer.
    def calls(pace, sizes):
        times = [pace * size * chance.lognormvariate(0, 0.1) for size in sizes]
        return [Sample(row=row, seconds=time, usage=usage) for row, time in enumerate(times)]

    intervals = []
    for _ in range(200):
        sizes = [chance.lognormvariate(0, 0.7) for _ in range(16)]
        slow = calls(2, sizes)
        intervals.append(summarize(module, calls(1, sizes), slow, 0).speedup_interval)
    assert 178 <= sum(low <= 2 <= high for low, high in intervals) <= 198
    assert max(high / low for low, high in intervals) < 1.5


async def test_repeats_of_a_row_do_not_narrow_the_intervals():
    variants = {"a": taking(2), "b": taking(lambda n: 1 + n)}
    once, often = [
        (await mw.compare(variants, rows(4), as_number, repeats=n)).variants["b"] for n in (1, 5)
    ]
    assert (once.calls, often.calls) == (4, 20)
    assert often.speedup_interval == pytest.approx(once.speedup_interval)
    assert often.reward_interval == pytest.approx(once.reward_interval)


async def test_failing_fast_is_not_a_speedup():
    async def reply(request):
        if request.prompt.endswith(("0", "1")):
            return Fault("bad_request")
        await anyio.sleep(2)
        return {"answer": "-1"}

    broken = qa(lm=FakeLM(Fault("bad_request")))
    variants = {"sound": taking(2), "flaky": qa(lm=FakeLM(reply)), "broken": broken}
    result = await mw.compare(variants, rows(4), as_number)
    flaky, broken = result.variants["flaky"], result.variants["broken"]
    assert (flaky.failures, flaky.usage.requests) == (2, 4)
    assert (flaky.latency_mean, flaky.speedup) == pytest.approx((2, 1))
    assert flaky.reward == -1  # a failure is never worth more than an answer
    assert (broken.failures, broken.latency_p50, broken.speedup) == (4, None, None)
    assert has_note(result, "flaky: 2 of 4 calls failed, most often with LMError")
    assert "Calls answered" in result._repr_html_()


async def test_the_metric_sees_the_row_and_is_not_timed_or_charged():
    timed((1, "1"), (1, "2"), (1, "3"))

    async def slowly(request):
        await anyio.sleep(50)
        return {"answer": "ok"}

    judge = qa(lm=FakeLM(slowly))

    async def metric(row, pred):
        await judge("?")
        return 1 / (row["truth"] - 1) * (int(pred.answer) == row["truth"])

    given = [{"question": "a", "truth": 2}, {"question": "b", "truth": 1}]
    result = await mw.compare({"best": mw.BestOfN(qa(), 3, as_number)}, given, metric)
    best = result.variants["best"]
    assert (best.latency_mean, best.usage.requests) == (pytest.approx(1), 6)
    assert (best.reward, best.reward_by_n) == (0, [0, 0.5, 0])  # the reward overfits at N=3
    assert has_note(result, "the metric's ZeroDivisionError")
    assert has_note(result, "The metric's own 4 requests")


async def test_it_says_the_most_it_may_cost_before_any_request(capsys):
    said = []

    def reply(request):
        said.append(capsys.readouterr().err)
        return "not JSON"

    use(reply, price=(1000, 4000), max_tokens=20)
    result = await mw.compare(mw.BestOfN(qa(), 3, passes, 1), rows(2))
    requests, dollars = re.search(r"At most (\d+) requests.*\$(\d+\.\d+)", said[0]).groups()
    usages = [variant.usage for variant in result.variants.values()]
    assert int(requests) == sum(usage.requests for usage in usages) == 36
    assert float(dollars) / 4 < sum(usage.cost for usage in usages) <= float(dollars)
    await mw.compare({"a": qa()}, rows(1), progress=False)
    assert set(said[1:]) == {""}


async def test_free_is_not_confused_with_unknown():
    timed((2, "fail"), (1, "pass"), price=(0, 0))
    variants = {"free": mw.BestOfN(qa(), 2, passes, 1), "unpriced": qa(lm=FakeLM({"answer": "a"}))}
    assert re.search(r"1,000 calls +\$0 +unknown", str(await mw.compare(variants, rows(1))))


async def test_a_program_whose_spend_nobody_counted_is_not_shown_as_free():
    variants = {"ours": qa(lm=FakeLM({"answer": "1"}, price=(1, 1))), "agent": taking(1)}
    free_judge = mw.Judge("Right.", lm=FakeLM({"passes": True}, price=(0, 0)))
    variants["judged"] = mw.BestOfN(taking(1), 3, free_judge)
    result = await mw.compare(variants, rows(2), as_number)
    assert re.search(r"1,000 calls +\$0\.\d+ +unknown +unknown", str(result))
    assert has_note(result, "what agent, judged spent, so that is unknown")
    by_spend = re.findall("&lt;svg.*?&lt;/svg", result._repr_html_())[0]
    assert ("ours" in by_spend, "agent" in by_spend) == (True, False)


async def test_waiting_for_the_limiter_is_pointed_out():
    timed((1, "a"), limits=mw.Limits(concurrency=1))
    assert has_note(await mw.compare({"a": qa()}, rows(4)), "a: calls waited 1.50 s")
    assert not has_note(await mw.compare({"a": qa()}, rows(4), concurrency=1), "waited")


@pytest.mark.parametrize("fault", ["budget", "key"])
async def test_a_run_that_is_stopped_keeps_its_whole_rounds(fault):
    use(lambda r: Fault("bad_key") if fault == "key" and r.index >= 11 else {"answer": "a"})
    with (
        pytest.raises(mw.AuthenticationError if fault == "key" else mw.BudgetExceeded) as caught,
        mw.context(budget=mw.Budget(requests=11 if fault == "budget" else 99)),
    ):
        await mw.compare({"a": qa(), "b": qa()}, rows(10), concurrency=2)
    partial = caught.value.comparison
    assert [(v.calls, v.failures) for v in partial.variants.values()] == [(4, 0), (4, 0)]
    assert partial.notes[0] == "It stopped early, after 4 of 10 calls each."


async def test_a_call_that_the_budget_cut_short_inside_a_users_module_is_not_measured():
    use({"answer": "a"})
    best = mw.BestOfN(qa(), 3, lambda row, pred: 0, 1, concurrency=1)

    async def wrapped(question):
        return mw.Prediction(answer=(await best(question)).answer)

    with pytest.raises(mw.BudgetExceeded) as caught, mw.context(budget=mw.Budget(requests=5)):
        await mw.compare({"a": wrapped}, rows(2), concurrency=1)
    assert caught.value.comparison.variants["a"].calls == 1


async def test_a_server_that_is_down_ends_the_run():
    lm = use(Fault("disconnect"), max_retries=0)
    with pytest.raises(mw.LMError) as caught:
        await mw.compare({"a": qa(), "b": qa()}, rows(50))
    assert (len(lm.requests), caught.value.comparison) == (4, None)


async def test_unusable_rows_are_left_out_for_every_variant():
    result = await mw.compare({"a": qa()}, [{"question": None}, 7, {"Question": "q"}])
    assert [sample.row for sample in result.variants["a"].samples] == [2]
    assert has_note(result, "Rows left out as unusable: 2")


@pytest.mark.parametrize(
    ("variants", "given", "options", "words"),
    [
        ({}, rows(1), {}, "not empty"),
        ({1: qa()}, rows(1), {}, "from names"),
        ([qa(), qa()], rows(1), {}, "Name the variants"),
        ({"a": "q -> a"}, rows(1), {}, "The variant 'a' must be"),
        ({"a": qa()}, [], {}, "no rows"),
        ({"a": qa()}, [{"qestion": 1}], {}, "Did you mean"),
        ({"a": qa()}, rows(1), {"repeats": 0}, "repeats"),
        ({"a": qa()}, rows(1), {"concurrency": 0}, "concurrency"),
        ({"a": qa()}, rows(1), {"metric": len}, "metric"),
    ],
)
async def test_mistakes_are_named_and_cost_nothing(variants, given, options, words):
    lm = use({"answer": "a"})
    with pytest.raises(mw.Error, match=words):
        await mw.compare(variants, given, **options)
    assert lm.requests == []


def test_with_no_model_it_uses_the_simulator_and_says_so(capsys):
    mw.configure(lm=None)
    result = manyways.blocking.compare({"a": qa()}, rows(2))
    assert (result.simulated, result.models) == (True, ["simulated"])
    assert "simulator stands in" in capsys.readouterr().err
    assert "simulator stands in" in result.notes[0]


def test_a_model_hidden_in_a_function_is_not_passed_off_as_the_simulator(capsys):
    mw.configure(lm=None)
    with Simulator() as sim:
        hidden = qa(lm=mw.LM("vllm/paid", base_url=sim.url))
        result = manyways.blocking.compare({"a": lambda question: hidden(question)}, rows(1))
    said = capsys.readouterr().err
    assert ("simulator" in said, "unknown cost" in said) == (False, True)
    assert (result.simulated, result.models) == (False, ["paid"])


def test_a_gain_is_paired_by_row_and_so_shows_where_two_intervals_overlap():
    async def solver(question, bonus):
        return mw.Prediction(answer=question / 20 + bonus)

    async def closeness(row, pred):
        return pred.answer

    variants = {
        "plain": lambda question: solver(question, 0),
        "better": lambda question: solver(question, 0.04 + 0.02 * (question % 2)),
    }
    rows = [{"question": n} for n in range(20)]
    result = blocking.compare(variants, rows, closeness, progress=False)
    plain, better = result.variants.values()
    assert better.reward_interval[0] < plain.reward < better.reward
    assert (plain.gain, better.gain) == (None, pytest.approx(0.05))
    assert better.gain_interval == pytest.approx((0.045, 0.055), abs=0.001)
    assert str(result).splitlines()[3].startswith("Score (closeness)")
    assert sum("computing" in note for note in result.notes) <= 1


def test_the_saved_files(tmp_path):
    timed((2, "fail"), (1, "pass"), price=(1, 2))
    variants = {
        "<b>one</b>": mw.BestOfN(qa(), 2, passes, 1, concurrency=1),
        "endless": mw.BestOfN(qa(), 2, lambda args, pred: math.inf),
    }
    result = run_virtual("trio", mw.compare, variants, [{"question": "a secret"}] * 3)
    result.save(tmp_path / "out.json")
    result.save(tmp_path / "out.html")
    text, page = ((tmp_path / name).read_text("utf-8") for name in ("out.json", "out.html"))
    data = json.loads(text, parse_constant=pytest.fail)
    one = data["variants"]["<b>one</b>"]
    assert (data["format"], data["rows"], one["usage"]["requests"]) == (1, 3, 6)
    assert [sample["seconds"] for sample in one["samples"]] == pytest.approx([3, 3, 3])
    assert not re.search("secret|<b>|<script|https?:", page)
    assert "secret" not in text
    plots = [ElementTree.fromstring(svg) for svg in re.findall("<svg.*?</svg>", page)]
    drawn = [{title.text for title in plot.iter("title")} for plot in plots]
    assert drawn == [{"<b>one</b>"}, set(variants), set(variants), {"<b>one</b>"}]
    with pytest.raises(mw.ConfigurationError, match=r"\.html or \.json"):
        result.save(tmp_path / "out.pdf")


@pytest.mark.parametrize(
    "name",
    [
        "batch",
        "evaluate",
        "as_completed",
        "compare",
        "sample",
        "mcp_tools",
        "stream",
        "from_dspy",
    ],
)
def test_blocking_functions_spell_out_the_same_parameters(name):
    ours, theirs = (inspect.signature(getattr(face, name)) for face in (manyways.blocking, mw))
    assert list(ours.parameters.values()) == list(theirs.parameters.values())
