"""sample, tune and their report."""

import csv
import dataclasses
import itertools
import json
import math
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
import zlib
from collections import Counter
from functools import partial
from html.parser import HTMLParser
from itertools import permutations
from pathlib import Path
from statistics import fmean

import anyio
import numpy as np
import pydantic
import pytest
from helpers import command, qa, run_virtual, use

import manyways as mw
from manyways import blocking, lowlevel
from manyways._experiments import replay
from manyways.testing import Confident, FakeLM, Fault, Simulator

FROZEN = Path(__file__).parent / "frozen"
SIGNATURE = "question -> answer"


def rows(count):
    return [{"question": f"q{n}", "truth": "right"} for n in range(count)]


async def is_right(row, pred):
    return pred.answer == row["truth"]


async def by_length(args, pred):
    return len(pred.answer) / 10


def cycling(*answers, **options):
    """A model whose attempt i gives answers[i], round and round."""

    def reply(request):
        answer = answers[request.body["seed"] % len(answers)]
        return {"answer": answer} if isinstance(answer, str) else answer

    return FakeLM(reply, seed=0, **options)


def find(report, strategy, n=1, model=None):
    return next(
        s
        for s in report.settings
        if (s.strategy, s.N) == (strategy, n) and model in (None, s.model)
    )


class Table:
    """A model that gives each row's (answer, reward, tokens), in `order`. None is a failure."""

    def __init__(self, name, price, table):
        self.description = lowlevel.ModelDescription(name=name, price=(price, price))
        self.table, self.order, self.bill = table, range(len(table[0])), 0.0

    async def complete(self, request):
        line = self.table[int(request.messages[-1].text)]
        answer, reward, tokens = line[self.order[request.rollout[-1] if request.rollout else 0]]
        billed = lowlevel.Tokens(prompt=10, completion=tokens)
        self.bill += self.description.cost(billed)
        await anyio.sleep(tokens)
        said = {"text": answer or "!"}
        if isinstance(answer, tuple):
            call = lowlevel.ToolRequest(id="1", name=answer[0], arguments=json.dumps(answer[1]))
            said = {"text": "", "tool_calls": [call]}
        return lowlevel.Reply(**said, reasoning=str(reward), tokens=billed)

    def module(self):
        async def extract(text):
            if text == "!":
                raise ValueError("This one fails.")
            return None if text == "?" else text

        return mw.Chat(lm=self, extract=extract)


def table_rows(table):
    return [{"messages": str(n), "truth": "right"} for n in range(len(table))]


async def recorded_reward(args, pred):
    return float(pred.reasoning)


def report_on(table):
    async def draw():
        module = Table("m", 1, table).module()
        return await mw.sample(module, table_rows(table), len(table[0]), reward_fn=recorded_reward)

    return blocking.tune(run_virtual("asyncio", draw), is_right)


def varied(count, size, seed=0):
    """Rows of all difficulties, with a reward that is better than chance."""
    draw, table = random.Random(seed), []
    for _ in range(count):
        chance = draw.random()
        answers = ["right" if draw.random() < chance else draw.choice("abc") for _ in range(size)]
        table.append([(a, (draw.randrange(3) + 2 * (a == "right")) / 4, 10) for a in answers])
    return table


@pytest.fixture(scope="module")
def report():
    return report_on(varied(60, 8))


@pytest.fixture
def few_orders(monkeypatch):
    """For pools whose scores are the same in any shuffle, since each is used in every rotation."""
    monkeypatch.setattr(replay, "_MOST_ORDERS", 12)


# The replay


def some_text(draw):
    answers = draw.choice([["right"] * 5 + ["a"], ["right", "Right", "a", "?", None], [None, "?"]])
    return lambda: draw.choice(answers)


def some_spelling(draw):
    return lambda: draw.choice(["right", "Right", "RIGHT", "right", "Right", "?", None])


def some_record(draw):
    def answer():
        fields = {name: draw.choice(["right", "right", "Right", "a", "b"]) for name in "xy"}
        fields["z"] = draw.sample(["right", "a", "b"], draw.randrange(3))
        return draw.choice([json.dumps(fields)] * 9 + [None])

    return answer


def some_call(draw):
    def answer():
        arguments = {"x": draw.choice(["right", "a"]), "note": draw.randrange(99)}
        return draw.choice([("do", arguments)] * 3 + [("undo", arguments), "right", "no"])

    return answer


async def field_x(pred):
    return json.loads(pred.text)["x"]


async def mentions_right(row, pred):
    """It tells apart any two results that a vote might choose between."""
    text = pred.text + "".join(str(call["function"]) for call in pred.tool_calls or ())
    return text.count("right") + zlib.crc32(text.encode()) % 7 / 10


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        (some_text, None),
        (some_spelling, None),
        (some_record, None),
        (some_record, field_x),
        (some_call, None),
    ],
)
@pytest.mark.filterwarnings("ignore:No two attempts")
def test_every_setting_is_replayed_exactly_as_its_real_module_runs(kind, key, monkeypatch):
    draw, size = random.Random(0), 9

    def line():
        answer, times = kind(draw), draw.sample(range(10, 1000, 10), size)
        return [(answer(), draw.randrange(4) / 4, time) for time in times]

    small, large = (
        Table(*each, [line() for _ in range(6 if kind is some_text else 3)])
        for each in (("s", 1), ("l", 9))
    )
    judge = Table("judge", 2, [[("yes", 0, 3)]])

    async def reward(args, pred):
        await judge.module()("0")
        return float(pred.reasoning)

    async def outcome(module, row):
        start, before = anyio.current_time(), small.bill + large.bill + judge.bill
        try:
            score = await mentions_right(row, await module(row["messages"]))
        except ValueError:
            score = 0
        return score, small.bill + large.bill + judge.bill - before, anyio.current_time() - start

    async def run_all(settings):
        return [[await outcome(s.module, row) for row in table_rows(small.table)] for s in settings]

    async def draw_pool():
        modules = {"small": small.module(), "large": large.module()}
        return await mw.sample(modules, table_rows(small.table), size, reward_fn=reward)

    # Every order is the one in which they were drawn, so that there is no noise to allow for.
    monkeypatch.setattr(
        replay, "shuffles", lambda rows, size, orders, _: np.tile(range(size), (rows * orders, 1))
    )
    monkeypatch.setattr(replay, "_MOST_ORDERS", 1)
    report = blocking.tune(run_virtual("asyncio", draw_pool), mentions_right, key=key)
    settings = [s for s in report.settings if s.model == "small" and s.N in (1, 2, 3, 6, 9)]
    assert len({s.strategy for s in settings}) == 5
    assert any(s.by == "field" for s in settings) == (kind is some_record and not key)
    for setting, real in zip(settings, run_virtual("trio", run_all, settings), strict=True):
        wanted = [fmean(column) for column in zip(*real, strict=True)]
        assert [setting.score, setting.cost, setting.seconds] == pytest.approx(wanted), setting.code


class Ticket(mw.Signature):
    question: str = mw.InputField()
    x: str = mw.OutputField()
    y: str = mw.OutputField()
    z: str = mw.OutputField()


def each_wrong_once(**options):
    """No attempt has all three fields right, and each field is right in two out of three."""
    return cycling(*({**dict.fromkeys("xyz", "right"), name: "no"} for name in "xyz"), **options)


async def all_fields(row, pred):
    checks = {name: pred[name] == "right" for name in "xyz"}
    return mw.Score(all(checks.values()), checks=checks)


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_vote_by_field_is_found_where_no_single_answer_is_right(anyio_backend, few_orders):
    module = mw.Predict(Ticket, lm=each_wrong_once())
    report = await mw.tune(await mw.sample(module, rows(3), 3), all_fields)
    best = report.best()
    assert (best.label, best.score) == ("vote of 3 by field", 1)
    assert best.field_scores == dict.fromkeys("xyz", 1)
    whole = find(report, "vote", 3)
    assert (whole.score, whole.field_scores) == (0, pytest.approx(dict.fromkeys("xyz", 2 / 3)))
    assert re.search(r"one call +66.7% +66.7% +66.7%", str(report))
    pred = await eval(best.code, {"mw": mw, "module": module})("q")
    assert mw.as_dict(pred) == dict.fromkeys("xyz", "right")


async def test_a_metric_that_makes_requests_is_not_asked_about_merged_answers():
    pool = await mw.sample(mw.Predict(Ticket, lm=each_wrong_once()), rows(1), 3)
    lm = FakeLM({"passes": True})
    report = await mw.tune(pool, mw.Judge("It is right.", lm=lm))
    assert (len(lm.requests), {s.by for s in report.settings}) == (3, {"answer"})
    assert "by field were not tried" in " ".join(report.notes)


@pytest.mark.parametrize("temperature", [None, 0])
async def test_one_cheap_call_is_recommended_where_its_confidence_tells(
    temperature, tmp_path, few_orders
):
    def cheap(request):
        row = int(re.search(r"q(\d+)", request.prompt)[1])
        if row % 5:
            return Confident({"answer": "right"}, 0.999 + row / 1e5)
        return Confident({"answer": "no"}, 0.6 + row / 1000)

    models = {
        "cheap": FakeLM(cheap, logprobs=True, price=(1, 1)),
        "strong": FakeLM({"answer": "right"}, price=(50, 50)),
    }
    modules = {name: qa(lm=lm) for name, lm in models.items()}
    await mw.sample(modules, rows(40), 2, temperature=temperature, checkpoint=tmp_path / "pool")
    pool = await mw.sample(
        modules, rows(40), 2, temperature=temperature, checkpoint=tmp_path / "pool"
    )
    report = await mw.tune(pool, is_right)
    cascades = [s for s in report.settings if s.accept is not None]
    for setting in cascades[0], cascades[2], cascades[-1]:
        for module in setting.module, eval(setting.code, {"mw": mw, **modules}):
            real = await mw.evaluate(module, rows(40), is_right)
            assert (setting.score, setting.cost) == pytest.approx(
                (real.score, real.usage.cost / 40)
            )
    best = report.best()
    assert best.accept is not None
    assert best.score > 0.95
    assert best.cost < find(report, "once", model="strong").cost / 3


async def test_a_program_whose_spend_nobody_counted_is_not_ranked_as_free():
    async def agent(question):
        return mw.Prediction(answer="right")

    modules = {"agent": agent, "ours": qa(lm=cycling("right", price=(1, 1)))}
    report = await mw.tune(await mw.sample(modules, rows(2), 2), is_right)
    assert (report.unit, min(s.cost for s in report.settings)) == ("samples", 1)
    assert "what agent spent, so that is unknown" in " ".join(report.notes)
    judge = mw.Judge("Right.", lm=FakeLM({"passes": True}, price=(1, 1)))
    modules["agent"] = mw.BestOfN(agent, 2, judge)
    assert (await mw.tune(await mw.sample(modules, rows(1), 1), is_right)).unit == "samples"

    async def honest(question):
        mw.record_cost(0.012)
        return "right"

    report = await mw.tune(await mw.sample(modules | {"agent": honest}, rows(2), 2), is_right)
    assert (report.unit, report.best().model) == ("dollars", "ours")
    assert find(report, "once", model="agent").cost == pytest.approx(0.012)


async def test_the_judge_is_measured_check_by_check(tmp_path):
    def verdict(request):
        is_strict = "Strict." in request.prompt
        return {
            "passes": ("right" in request.prompt and "q0" not in request.prompt) or not is_strict
        }

    module, path = qa(lm=cycling("right", "no")), tmp_path / "pool"
    judge = mw.Judge("Strict.", "Lax.", lm=FakeLM(verdict))
    await mw.sample(module, rows(4), 2, reward_fn=judge, checkpoint=path)
    report = await mw.tune(await anyio.to_thread.run_sync(mw.Pool.load, path), is_right)
    found = {e.check: (e.wrong, e.false_pass, e.right, e.false_fail) for e in report.error_rates}
    strict = 4, 0, 4, 0.25
    assert found == {"reward at least 1": strict, "Strict.": strict, "Lax.": (4, 1, 4, 0)}
    assert re.search(r"Lax\. +100.0% \(51% to 100%\) +0.0% \(0% to 49%\)", str(report))
    assert report.as_dict()["error_rates"][1]["false_fail"] == 0.25
    assert (await mw.tune(await mw.sample(module, rows(1), 2), is_right)).error_rates == []


def test_copies_of_a_rows_sample_do_not_narrow_the_judges_intervals(few_orders):
    lines = [[("a", int(n % 4 == 0), 5)] for n in range(20)]
    once, often = (report_on([line * n for line in lines]).error_rates[0] for n in (1, 8))
    assert (once.false_pass, often.false_pass, often.wrong) == (0.25, 0.25, 160)
    assert often.false_pass_interval == pytest.approx(once.false_pass_interval)
    assert (once.right, once.false_fail, once.false_fail_interval) == (0, None, None)


def test_scores_are_the_mean_over_all_orders_of_the_samples():
    line = [("right", 1, 5), ("a", 0.5, 5), ("a", 0.75, 5), ("right", 0, 5), ("b", 0.25, 5)]
    report = report_on([line] * 8)
    exact = fmean(max(o[:2], key=lambda s: s[1])[0] == "right" for o in permutations(line))
    assert find(report, "once").score == pytest.approx(0.4)
    assert find(report, "best-of-n", 2).score == pytest.approx(exact, abs=0.02)
    assert find(report, "best-of-n", 5).score == 1
    assert report.pass_at_k["module"] == pytest.approx({1: 0.4, 2: 0.7, 3: 0.9, 4: 1, 5: 1})


def test_the_frontier_is_what_no_other_setting_beats(report):
    for each in report.settings:
        as_good = [f for f in report.frontier if f.cost <= each.cost * (1 + 1e-9)]
        assert max(f.score for f in as_good) >= each.score - 1e-9
    for cheaper, better in zip(report.frontier, report.frontier[1:], strict=False):
        assert cheaper.cost < better.cost
        assert cheaper.score < better.score


def test_best_keeps_to_its_limits(report):
    once, top = find(report, "once"), report.frontier[-1]
    assert once.score + 0.1 < report.best().score <= top.score
    assert report.best().cost <= top.cost
    assert once.cost < report.best(max_cost=2 * once.cost).cost <= 2 * once.cost
    assert report.best(max_cost=once.cost).strategy == "once"
    assert report.within(max_cost=once.cost).within(max_seconds=1000).best().strategy == "once"
    assert report.best().seconds > 10 == report.best(max_seconds=10).seconds
    wanted = once.score + 0.1
    cheapest = next(each for each in report.frontier if each.score >= wanted)
    assert report.best(min_score=wanted).code == cheapest.code


@pytest.mark.parametrize("limit", [{"max_cost": 0}, {"min_score": 1.5}, {"max_seconds": 1}])
def test_a_limit_that_nothing_meets_is_named(report, limit):
    with pytest.raises(mw.ConfigurationError, match=f"No setting .* {next(iter(limit))}="):
        report.best(**limit)


def test_best_claims_no_gain_from_settings_that_were_only_lucky():
    claimed, lucky = [], []
    for seed in range(8):
        draw = random.Random(seed)
        table = [
            [(draw.choice(["right", "a"]), draw.randrange(5) / 4, 10) for _ in range(4)]
            for _ in range(20)
        ]
        report = report_on(table)
        claimed.append(report.best().score - find(report, "once").score)
        lucky.append(report.frontier[-1].score - find(report, "once").score)
    assert abs(fmean(claimed)) < 0.015
    assert fmean(lucky) > 0.03


def test_too_few_rows_are_said_to_be_too_few(report):
    assert not any("Too few" in note for note in report.notes)
    nearly_all_sure = [[("right", 1, 5)] * 2] * 298 + [[("right", 1, 5), ("a", 0, 5)]]
    assert not any("Too few" in note for note in report_on(nearly_all_sure).notes)
    for count in 1, 6:
        note = report_on(varied(count, 4)).notes[0]
        assert int(re.fullmatch(r"Too few rows .* about ([\d,]+) rows .*", note)[1]) > count


@pytest.mark.parametrize(("api", "kind"), [("chat", "automatic"), ("anthropic", "marked")])
async def test_costs_allow_for_the_prompt_cache(api, kind):
    def long_row(name):
        return {"question": f"{name} " + "word " * 4000, "truth": "right"}

    with Simulator(replies={"answer": "right"}, prompt_cache=kind) as sim:
        module = qa(lm=sim.lm(api=api, price=(1, 5, 0.1)))
        pool = await mw.sample(module, [long_row("drawn")], 8, reward_fn=by_length)
        report = await mw.tune(pool, is_right)
        once, best = find(report, "once"), find(report, "best-of-n", 4)
        assert best.cost < 2 * once.cost
        for setting in once, best:
            before = sim.bill
            await setting.module(long_row(setting.strategy)["question"])
            assert setting.cost == pytest.approx(sim.bill - before, rel=0.01)


async def test_with_no_price_costs_are_tokens_and_the_line_of_python_builds_the_setting():
    module = qa(lm=cycling("right", "no", "right"))
    pool = await mw.sample({"small": module}, rows(2), 3, reward_fn=by_length, temperature=0.5)
    report = await mw.tune(pool, is_right, key=lambda pred: pred.answer)
    usage = pool.usage
    assert report.unit == "tokens"
    assert find(report, "once").cost == (usage.prompt_tokens + usage.completion_tokens) / 6
    names = {"mw": mw, "small": module, "by_length": by_length, "key": lambda pred: pred.answer}
    for setting in report.settings:
        built = eval(setting.code, names)
        assert (await built("q")).answer == (await setting.module("q")).answer
        assert repr(built) == repr(setting.module)
    assert {request.body["temperature"] for request in module.lm.requests} == {0.5}


async def test_a_metric_is_asked_once_about_equal_predictions_and_its_errors_are_reported():
    pool, asked = await mw.sample(qa(lm=cycling("right", "no")), rows(2), 6), []

    async def metric(row, pred):
        asked.append(pred.answer)
        return 1 / (pred.answer == "right")

    report = await mw.tune(pool, metric)
    assert (len(asked), find(report, "once").score) == (4, 0.5)
    assert "ZeroDivisionError" in str(report)
    with pytest.raises(mw.Error, match=r"No sample could be scored: KeyError: 'gold'"):
        await mw.tune(pool, lambda row, pred: row["gold"])


async def test_a_failure_never_outscores_an_answer_and_a_bad_key_is_raised():
    pool = await mw.sample(qa(lm=cycling("5", Fault("context_overflow"))), rows(2), 2)
    report = await mw.tune(pool, lambda row, pred: -int(pred.answer))
    assert {setting.score for setting in report.settings} == {-5}
    with pytest.raises(ZeroDivisionError):
        await mw.tune(pool, lambda row, pred: 1, key=lambda pred: 1 / 0)
    assert "so check the metric" in " ".join((await mw.tune(pool, is_right)).notes)


def test_settings_of_a_blocking_module_block_and_endless_rewards_give_code_that_runs():
    module = blocking.Predict(SIGNATURE, lm=cycling("right", "no"))

    def endless(args, pred):
        return math.inf if pred.answer == "right" else 0

    report = blocking.tune(blocking.sample(module, rows(1), 2, reward_fn=endless), is_right)
    for setting in report.settings:
        assert setting.module("q").answer == "right"
        assert eval(setting.code, {"mw": blocking, "module": module, "endless": endless})


def test_an_interval_is_not_narrow_merely_because_nearly_all_rows_are_right(few_orders):
    sure, nearly = [("right", 1, 5)] * 4, [("right", 1, 5)] * 3 + [("a", 0, 5)]
    assert find(report_on([nearly, *[sure] * 39]), "vote", 3).interval[0] < 0.95


# The report


def test_the_report_leads_with_the_choice_and_its_code(report, tmp_path):
    choice, (sentence, code, *_) = report.best(), str(report).split("\n\n")
    assert sentence.startswith(
        f'Use "{choice.label}", which should score {choice.score:.1%} on new'
    )
    assert code.strip() == choice.code
    report.save(tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text("utf-8")
    parts = "<h1>Use", "<pre>mw.", "against cost", "pass@k ceiling", "against latency", "was wrong"
    assert sorted(parts, key=page.index) == list(parts)
    colours = re.findall(r'<i style="background: (.*?)"', page)
    assert len(colours) == len(set(colours)) == 4
    assert "<iframe sandbox" in report._repr_html_()


async def test_text_from_users_and_models_stays_text(tmp_path):
    nasty = "</td><script>x</script>\x1b[2J"
    modules = {nasty: qa(lm=cycling("right", nasty))}
    pool = await mw.sample(modules, [{"question": nasty, "truth": "right"}], 2, reward_fn=by_length)
    report, tags = await mw.tune(pool, is_right), []
    assert "a wrong answer had the highest reward" in str(report)
    assert "\x1b" not in str(report)
    await anyio.to_thread.run_sync(report.save, tmp_path / "r.html")
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.feed(await anyio.Path(tmp_path / "r.html").read_text("utf-8"))
    assert "td" in tags
    assert "script" not in tags


# The pool


async def test_a_pool_keeps_every_attempt_with_the_judges_apart():
    judge = FakeLM({"passes": True}, price=(2, 2))
    module = qa(lm=cycling("right", Fault("context_overflow"), price=(1, 1)))
    pool = await mw.sample(module, rows(1), 2, reward_fn=mw.Judge("It is right.", lm=judge))
    good, bad = pool.samples
    assert (good.prediction.answer, good.reward, good.error) == ("right", 1, None)
    assert (good.usage.requests, good.judge_usage.requests) == (1, 1)
    assert "truth" not in judge.requests[0].prompt
    assert (bad.prediction, bad.reward, bad.usage.requests) == (None, None, 1)
    report = await mw.tune(pool, is_right)
    assert find(report, "once").score == 0.5
    assert "1 of the 2 samples of module failed" in str(report)


async def test_a_later_run_draws_only_what_is_missing(tmp_path):
    small, large, path = cycling("a", "b", "c"), cycling("x", model="large"), tmp_path / "pool"
    await mw.sample({"small": qa(lm=small)}, rows(2), 2, checkpoint=path)
    both = {"small": qa(lm=small), "large": qa(lm=large)}
    pool = await mw.sample(both, rows(3), 3, checkpoint=path)
    assert (len(small.requests), len(large.requests)) == (9, 9)
    assert [each.prediction.answer for each in pool.samples[:6]] == list("abcxxx")
    # A reward that is added or changed scores the samples that are already there.
    for reward, wanted in (by_length, 0.1), (is_right, 0):
        pool = await mw.sample(both, rows(3), 2, reward_fn=reward, checkpoint=path)
        assert [each.reward for each in pool.samples] == [wanted] * 12
    assert (len(small.requests), len(large.requests)) == (9, 9)


async def test_a_changed_row_is_drawn_again(tmp_path):
    lm, path = use({"answer": "a"}), tmp_path / "pool"
    await mw.sample(qa(), rows(2), 2, checkpoint=path)
    with pytest.warns(UserWarning, match="1 rows, from row 1, are not"):
        await mw.sample(qa(), [*rows(1), {**rows(1)[0], "question": "new"}], 2, checkpoint=path)
    assert [request.prompt.count("new") for request in lm.requests] == [0, 0, 0, 0, 1, 1]


async def test_rows_are_recognised_in_any_order_and_a_corrected_label_costs_no_sample(tmp_path):
    lm, path = use(lambda request: {"answer": request.prompt.split()[-1]}), tmp_path / "pool"
    await mw.sample(qa(), [*rows(3), *rows(1)], 1, reward_fn=is_right, checkpoint=path)
    edited = [{"Question": "q2", "truth": "q2"}, *rows(1), *rows(2)]
    pool = await mw.sample(qa(), edited, 1, reward_fn=is_right, checkpoint=path)
    found = [(each.row, each.prediction.answer, each.reward) for each in pool.samples]
    assert found == [(0, "q2", 1), (1, "q0", 0), (2, "q0", 0), (3, "q1", 0)]
    await mw.sample(qa(), edited[1:], 1, reward_fn=is_right, checkpoint=path)
    loaded = await anyio.to_thread.run_sync(mw.Pool.load, path)
    assert ([row["question"] for row in loaded.rows.values()], len(lm.requests)) == (
        ["q0", "q0", "q1"],
        4,
    )


async def test_a_reward_is_run_again_if_one_of_its_numbers_changes_and_sees_details(tmp_path):
    async def weighted(args, pred, weight):
        return weight

    def above(least):
        return lambda args, pred: len(pred.answer) > least

    use({"answer": "right"})
    pool = await mw.sample(qa(), rows(1), 1, reward_fn=lambda _, p: mw.details(p).usage.requests)
    assert pool.samples[0].reward == 1
    rewards = partial(weighted, weight=0.4), partial(weighted, weight=0.5), above(3), above(9)
    for reward, wanted in zip(rewards, (0.4, 0.5, 1, 0), strict=True):
        pool = await mw.sample(qa(), rows(1), 1, reward_fn=reward, checkpoint=tmp_path / "pool")
        assert pool.samples[0].reward == wanted


@pytest.mark.parametrize("first", [None, (1, 1)])
async def test_stored_samples_are_costed_at_the_present_price(first, tmp_path):
    for price in first, (100, 100):
        module = qa(lm=FakeLM({"answer": "right"}, price=price))
        pool = await mw.sample(module, rows(1), 2, checkpoint=tmp_path / "pool")
    tokens = pool.usage.prompt_tokens + pool.usage.completion_tokens
    assert find(await mw.tune(pool, is_right), "once").cost == pytest.approx(tokens / 2 * 1e-4)
    assert module.lm.requests == []


async def test_only_failures_of_the_provider_are_drawn_again(tmp_path):
    path, replies = tmp_path / "pool", [Fault("server_error"), "no JSON", "none again"]
    lm = use([*replies, {"answer": "right"}], max_retries=0)
    for wanted in ["LMError", "ParseError"], ["None", "ParseError"]:
        pool = await mw.sample(qa(), rows(1), 2, concurrency=1, checkpoint=path)
        assert [str(each.error).partition(":")[0] for each in pool.samples] == wanted
    assert len(lm.requests) == 4


async def test_a_budget_leaves_a_pool_that_tunes_and_resumes(tmp_path):
    lm, judge = use({"answer": "right"}), FakeLM({"passes": True})
    options = {"reward_fn": mw.Judge("Right.", lm=judge), "checkpoint": tmp_path / "pool"}
    with mw.context(budget=mw.Budget(requests=11)), pytest.warns(UserWarning, match="budget"):
        pool = await mw.sample(qa(), rows(4), 2, concurrency=1, **options)
    assert "Only 2 of the 4 rows" in str(await mw.tune(pool, is_right))
    pool = await mw.sample(qa(), rows(4), 2, **options)
    assert (len(lm.requests), len(judge.requests), pool.usage.requests) == (8, 8, 16)


class Point(pydantic.BaseModel):
    x: int


def test_a_pool_is_read_without_its_program_even_if_it_was_cut_or_resaved(tmp_path):
    path, use_ = tmp_path / "pool.jsonl", use({"answer": {"x": 1}})

    class Locate(mw.Signature):
        question: str = mw.InputField()
        answer: Point = mw.OutputField()

    drawn = blocking.sample(mw.Predict(Locate), rows(2), 2, checkpoint=path)
    whole = path.read_bytes()
    assert mw.Pool.load(path).samples == drawn.samples
    assert mw.Pool.load(path).samples[0].prediction.answer == Point(x=1)
    report = blocking.tune(mw.Pool.load(path), lambda row, pred: row["truth"] == "right")
    with pytest.raises(mw.ConfigurationError, match="has no modules"):
        report.best().module  # noqa: B018
    path.write_bytes(b"\xef\xbb\xbf" + whole.replace(b"\n", b"\r\n")[:-20])
    assert len(mw.Pool.load(path).samples) == 3
    assert len(blocking.sample(mw.Predict(Locate), rows(2), 2, checkpoint=path).samples) == 4
    assert (len(use_.requests), len(mw.Pool.load(path).samples)) == (5, 4)


def test_a_file_of_another_kind_is_refused_and_left_alone(tmp_path):
    use({"answer": "a"})
    results = Path(shutil.copy(FROZEN / "results-v1.jsonl", tmp_path))
    pool = Path(shutil.copy(FROZEN / "pool-v1.jsonl", tmp_path))
    newer, other = tmp_path / "newer.jsonl", tmp_path / "other.jsonl"
    newer.write_bytes(pool.read_bytes().replace(b"pool-1", b"pool-2"))
    other.write_text('{"question": "q"}\n')
    for path, said in (results, "is a results file"), (newer, "Upgrade"), (other, "not a manyways"):
        before = path.read_bytes()
        with pytest.raises(mw.ConfigurationError, match=said):
            mw.Pool.load(path)
        with pytest.raises(mw.ConfigurationError, match=said):
            blocking.sample(qa(), rows(1), checkpoint=path)
        assert path.read_bytes() == before
    with pytest.raises(mw.ConfigurationError, match="is a pool file"):
        blocking.batch(qa(), rows(1), checkpoint=pool)
    with pytest.raises(mw.ConfigurationError, match="is a pool file"):
        mw.Pool.load(pool).export(pool, "chat")


def frozen_pool(path, lm):
    # Its reward is ours, so that the pool's fingerprints depend on no source in this file.
    judge = mw.Judge("It is right.", lm=lm)
    return blocking.sample({"small": qa(lm=lm)}, rows(2), 2, reward_fn=judge, checkpoint=path)


def test_the_frozen_pool_opens_whole_and_resumes(tmp_path):
    path, lm = shutil.copy(FROZEN / "pool-v1.jsonl", tmp_path), FakeLM([], seed=0)
    pool = mw.Pool.load(path)
    found = [(s.row, s.model, s.attempt, s.prediction.answer, s.reward) for s in pool.samples]
    answers = (0, "right", 1), (1, "wrong", 0)
    assert found == [(row, "small", *each) for row in (0, 1) for each in answers]
    assert (pool.usage.requests, list(pool.rows.values())) == (8, rows(2))
    assert pool.export(tmp_path / "pairs.jsonl", "pairs") == 2
    assert find(blocking.tune(pool, is_right), "best-of-n", 2).score == 1
    assert (frozen_pool(path, lm).samples, lm.requests) == (pool.samples, [])


async def test_samples_go_through_the_batch_api_as_one_job(tmp_path, monkeypatch):
    monkeypatch.setattr("manyways._models.batch_api.jobs._TICK_SECONDS", 0.01)
    monkeypatch.setattr("manyways._models.batch_api.jobs._FIRST_POLL", 0.01)
    with Simulator() as sim:
        pool = await mw.sample(qa(lm=sim.lm(batch_api=tmp_path, price=(1, 1))), rows(2), 3)
    assert sum(len(job.entries) for job in sim.jobs) == len(pool.samples) == 6
    assert "Batch API" in " ".join((await mw.tune(pool, is_right)).notes)


async def test_tools_with_side_effects_are_not_sampled():
    agent = mw.ReAct(SIGNATURE, tools=[mw.Tool(lambda: "done", name="refund", side_effects=True)])
    with pytest.raises(mw.ConfigurationError, match="refund"):
        await mw.sample(agent, rows(1))


# Exports


def read_lines(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


@pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])
def test_training_data_is_in_openais_form_without_duplicates_or_cut_off_replies(api, tmp_path):
    replies = ["longest", "longest", "middle", "no", "this one was cut off"]
    lm = FakeLM(replies, api=api, prompt_cache=True)

    class Cutting:
        description = lm.description

        async def complete(self, request):
            reply = await lm.complete(request)
            return dataclasses.replace(reply, cut_off="cut off" in reply.text)

    module = mw.Chat("Be kind." * 300, lm=Cutting())
    pool = blocking.sample(
        module, [{"messages": "Hi"}], 5, reward_fn=lambda _, pred: len(pred.text), concurrency=1
    )
    prompt = [{"role": "system", "content": "Be kind." * 300}, {"role": "user", "content": "Hi"}]
    best, middle, worst = ({"role": "assistant", "content": text} for text in replies[1:4])
    path = tmp_path / "out.jsonl"
    assert pool.export(path, "chat") == 1
    assert read_lines(path) == [{"messages": [*prompt, best]}]
    pool.export(path, "chat", min_reward=5)
    assert read_lines(path) == [{"messages": [*prompt, best]}, {"messages": [*prompt, middle]}]
    pool.export(path, "pairs")
    assert read_lines(path) == [{"prompt": prompt, "chosen": [best], "rejected": [worst]}]


def test_tool_calls_are_exported_as_chat_templates_take_them(tmp_path):
    def turn(name, arguments, content):
        call = {"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}
        return {"role": "assistant", "content": content, "tool_calls": [call]}

    class Calling:
        description = lowlevel.ModelDescription(name="m")

        async def complete(self, request):
            arguments = ['{"a": 1, "b": 2}', '{"b":2,"a":1}', '{"a": 0}', '{"a": '][
                request.rollout[0]
            ]
            return lowlevel.Reply(
                tool_calls=[lowlevel.ToolRequest(id="1", name="add", arguments=arguments)], text=""
            )

    def reward(args, pred):
        return {'{"a": 0}': 0.5, '{"a": ': 0}.get(pred.tool_calls[0]["function"]["arguments"], 1)

    asked, result = (
        {"role": "user", "content": "Hi"},
        {"role": "tool", "tool_call_id": "1", "content": "x"},
    )
    messages = [asked, turn("look", '{"q": "é"}', None), result]
    pool = blocking.sample(mw.Chat(lm=Calling()), [{"messages": messages}], 4, reward_fn=reward)
    prompt, best = [asked, turn("look", {"q": "é"}, ""), result], turn("add", {"a": 1, "b": 2}, "")
    pool.export(tmp_path / "chat.jsonl", "chat")
    assert read_lines(tmp_path / "chat.jsonl") == [{"messages": [*prompt, best]}]
    pool.export(tmp_path / "pairs.jsonl", "pairs")
    pair = {"prompt": prompt, "chosen": [best], "rejected": [turn("add", {"a": 0}, "")]}
    assert read_lines(tmp_path / "pairs.jsonl") == [pair]


def test_a_row_with_no_good_reply_gives_no_training_data(tmp_path):
    use(["oops", {"answer": "right"}, {"answer": "=1+1"}])
    pool = blocking.sample(qa(), rows(2), 1, reward_fn=is_right, concurrency=1)
    assert pool.export(tmp_path / "chat.jsonl", "chat") == 1
    # The reply that came on asking again is given as the answer to the first request.
    roles = [turn["role"] for turn in read_lines(tmp_path / "chat.jsonl")[0]["messages"]]
    assert roles == ["system", "user", "assistant"]
    assert pool.export(tmp_path / "all.csv", "samples") == 2
    table = list(csv.DictReader((tmp_path / "all.csv").read_text("utf-8-sig").splitlines()))
    found = [(each["question"], each["answer"], each["reward"]) for each in table]
    assert found == [("q0", "right", "1.0"), ("q1", "'=1+1", "0.0")]


def test_training_data_is_each_rows_best_though_its_samples_have_different_prompts(tmp_path):
    async def two_steps(question):
        return await qa()((await qa()(question)).answer)

    use([{"answer": text} for text in ("plan a", "no", "plan b", "longer", "plan c", "soon")])
    pool = blocking.sample(two_steps, rows(1), 3, reward_fn=by_length, concurrency=1)
    assert pool.export(tmp_path / "chat.jsonl", "chat") == 1
    assert "longer" in read_lines(tmp_path / "chat.jsonl")[0]["messages"][-1]["content"]


# The command


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "rows.csv").write_text("question,truth\nWhy?,pass\nHow?,pass\n")
    (tmp_path / "mine.py").write_text("")
    return tmp_path


def tune_command(sim, *more):
    return "tune", SIGNATURE, "rows.csv", "--base-url", sim.url, "--match", "truth", *more


def test_the_command_resumes_adds_a_model_and_gives_code_that_runs(folder):
    with Simulator() as sim:
        first = tune_command(sim, "--model", "small", "-n", "2", "--judge", "It is right.")
        code, said = command(folder, *first, "--dry-run")
        assert (code, sim.requests, list(folder.glob("*.jsonl"))) == (0, [], [])
        assert "Samples to draw from small: 4" in said
        assert "At most 16 requests" in said
        assert command(folder, *first, "--budget-requests", "5", "--concurrency", "1")[0] == 4
        more = "--model", "large", "--price", "1", "1", "-o", "r.json", "--export", "all.csv"
        code, said = command(folder, *first, *more)
        assert (code, "Warning" in said) == (0, False), said
        models = [request.body["model"] for request in sim.requests]
        assert (models.count("small"), models.count("large")) == (12, 4)
        saved = json.loads((folder / "r.json").read_text())
        assert saved["unit"] == "dollars"
        for strategy in "weighted-vote", "cascade":
            line = next(each["code"] for each in saved["settings"] if each["strategy"] == strategy)
            assert "price=(1.0, 1.0)" in line
            assert eval(line, {"mw": mw}).sync("Why?").answer == "pass"
        sent = len(sim.requests)
        assert command(folder, *first, "--restart")[0] == 0
        assert len(sim.requests) == sent + 8
    assert len(mw.Pool.load(folder / "rows.pool.jsonl.replaced").samples) == 8


@pytest.mark.parametrize(
    ("more", "said"),
    [
        (["--model", "a", "--model", "a"], "given twice"),
        (["--model", "a", *["--price", "1", "1"] * 2], "--price once for all"),
        (["--model", "a", "-o", "report.pdf"], ".html or .json"),
        (["--model", "a", "--max-cost", "-1"], "--max-cost"),
        (["--model", "a", "--match", "gold"], "no column 'gold'"),
        (["--model", "a", "-o", "p.jsonl", "--export-chat", "p.jsonl"], "p.jsonl is named twice"),
        ([], "need --model"),
        (["--model", "a", "--param", "seed=1", "--param", "seed=2"], "add each to a model's name"),
        (["--model", "a api_key=secret"], "Give api_key with --param"),
        (["--model", "a", "--judge-model", "b"], "goes with --judge"),
        (["--model", "a", "--match", "question"], "the same output"),
        (["--model", "a", "-o", "mine.py"], "not written by tune"),
    ],
)
def test_a_mistake_in_the_command_costs_nothing(folder, more, said):
    with Simulator() as sim:
        code, output = command(folder, *tune_command(sim, *more))
    assert (code, said in output, sim.requests) == (2, True, []), output


def test_the_command_exports_by_the_metric_and_from_stored_rewards(folder):
    def reply(request):
        is_judge = "passes" in request.schema["properties"]
        answer = ["pass", "wrong"][request.body["seed"] % 2]
        return {"passes": True} if is_judge else {"reasoning": "", "answer": answer}

    with Simulator(replies=reply) as sim:
        drawing = tune_command(sim, "--model", "m", "-n", "2", "--param", "seed=0")
        code, said = command(folder, *drawing, "--judge", "Right.", "--min-score", "2")
        assert (code, "95% interval" in said, "No setting reaches" in said) == (2, True, True)
        exports = "--export-only", "--export-chat", "chat.jsonl", "--export", "all.csv"
        code, said = command(folder, *drawing, *exports)
    assert (code, "no rewards" in said, len(sim.requests)) == (0, False, 8)
    replies = [each["messages"][-1]["content"] for each in read_lines(folder / "chat.jsonl")]
    assert [json.loads(text)["answer"] for text in replies] == ["pass", "pass"]


def test_a_dry_run_goes_by_the_samples_so_far_and_counts_the_judges_price(folder):
    judge = "--judge", "Right.", "--judge-model", "j price=[1000, 1000]"
    with Simulator() as sim:
        arguments = tune_command(sim, "--model", "m", "--price", "1", "1", *judge)
        assert command(folder, *arguments, "-n", "3")[0] == 0
        said = command(folder, *arguments, "-n", "6", "--dry-run")[1]
    figures = re.search(r"Expected: about \$([\d.]+).*At most .*?\$(\d+)", said, re.S)
    assert float(figures[1]) == pytest.approx(
        mw.Pool.load(folder / "rows.pool.jsonl").usage.cost, 0.1
    )
    assert float(figures[2]) > float(figures[1])


def test_one_model_is_tried_with_different_parameters_and_another_judges(folder):
    models = (
        "--model",
        "m reasoning_effort=low",
        "--model",
        "m reasoning_effort=high temperature=0.5",
    )
    judge = "--judge", "Right.", "--judge-model", "j price=[2, 2]"
    more = "-n", "2", "--price", "1", "1", "--param", "api_key=secret", "-o", "r.json"
    with Simulator() as sim:
        code, said = command(folder, *tune_command(sim, *models, *judge, *more))
        assert code == 0, said
        bodies = [request.body for request in sim.requests]
        sent = Counter((b["model"], b.get("reasoning_effort"), b["temperature"]) for b in bodies)
        assert sent == {("m", "low", 1): 4, ("m", "high", 0.5): 4, ("j", None, 0): 8}
        saved = json.loads((folder / "r.json").read_text())
        high = [s for s in saved["settings"] if s["model"] == models[3]]
        eval(next(s["code"] for s in high if s["strategy"] == "best-of-n"), {"mw": mw}).sync("Why?")
        assert {(r.body["model"], r.body["temperature"]) for r in sim.requests[16:]} == {
            ("m", 0.5),
            ("j", 0),
        }
    assert (saved["unit"], saved["error_rates"][0]["check"]) == ("dollars", "Right.")
    assert not any("secret" in path.read_text() for path in folder.glob("*.json*"))


@pytest.mark.parametrize("program", ["question -> x, y, z", "code/job.py:extract"])
def test_the_recommended_setting_is_a_file_that_batch_runs(folder, program, few_orders):
    def reply(request):
        return dict.fromkeys("xyz", "right") | {"xyz"[next(turns) % 3]: "no", "reasoning": ""}

    turns = itertools.count()
    (folder / "code").mkdir()
    (folder / "code/job.py").write_text(
        'import manyways as mw\nextract = mw.Predict("question -> x, y, z")'
    )
    (folder / "rows.csv").write_text("question,x,Y,z\nWhy?,right,right,right\n")
    with Simulator(replies=reply) as sim:
        model = "--model", "m", "--base-url", sim.url, "--concurrency", "1"
        arguments = "tune", program, "rows.csv", *model, "--match", "x", "--match", "Y", "-n", "3"
        for _ in range(2):
            code, said = command(folder, *arguments, "-o", "best.py", "--min-score", "1")
            assert code == 0, said
        assert re.search(r"each field +x +y +z", said)
        code, said = command(folder, "batch", "best.py", "rows.csv", "-o", "out.jsonl")
    assert (code, len(sim.requests)) == (0, 6), said
    outputs = read_lines(folder / "out.jsonl")[0]["outputs"]
    assert [outputs[name] for name in "xyz"] == ["right"] * 3


def test_bench_compares_several_models(folder):
    models = "--model", "a", "--model", "b", "--price", "1", "1", "--price", "9", "9"
    with Simulator() as sim:
        arguments = "bench", *tune_command(sim, *models, "-o", "r.json")[1:]
        code, said = command(folder, *arguments)
    variants = json.loads((folder / "r.json").read_text())["variants"]
    assert (code, list(variants)) == (0, ["a", "b"]), said
    assert variants["b"]["usage"]["cost"] == pytest.approx(9 * variants["a"]["usage"]["cost"])


@pytest.mark.slow
def test_a_killed_run_loses_only_the_samples_in_flight(folder):
    stuck = threading.Event()

    async def reply(request):
        if request.index == 5:
            stuck.set()
            await anyio.sleep_forever()
        return {"reasoning": "", "answer": "pass"}

    with Simulator(replies=reply) as sim:
        arguments = tune_command(sim, "--model", "m", "-n", "4", "--concurrency", "1", "-q")
        with subprocess.Popen([sys.executable, "-m", "manyways", *arguments], cwd=folder) as run:
            assert stuck.wait(60)
            run.send_signal(signal.SIGKILL)
        assert len(mw.Pool.load(folder / "rows.pool.jsonl").samples) == 5
        assert command(folder, *arguments)[0] == 0
    assert len(sim.requests) == 9


async def test_a_pool_never_mixes_two_programs_under_one_name(tmp_path):
    path, low = tmp_path / "pool", use({"answer": "low"}, reasoning_effort="low")
    await mw.sample({"a": qa(), "b": qa(lm=low)}, rows(1), 2, checkpoint=path)
    high, modules = use({"answer": "high"}, reasoning_effort="high"), {"a": qa(), "b": qa(lm=low)}
    with pytest.raises(mw.ConfigurationError, match=r"samples of 'a'.*\"low\" to \"high\""):
        await mw.sample(modules, rows(1), 2, checkpoint=path)
    with pytest.raises(mw.ConfigurationError, match="never mixes"):
        await mw.sample(modules, rows(1), 3, checkpoint=path, on_change="keep")
    kept = await mw.sample(modules, rows(1), 2, checkpoint=path, on_change="keep")
    assert "earlier program" in " ".join((await mw.tune(kept, is_right)).notes)
    assert high.requests == []
    await mw.sample(modules, rows(1), 2, checkpoint=path, on_change="redo")
    pool = await anyio.to_thread.run_sync(mw.Pool.load, path)
    assert [s.prediction.answer for s in pool.samples] == ["high", "high", "low", "low"]
    assert (len(low.requests), (tmp_path / "pool.replaced").read_text().count('"sample"')) == (4, 2)


async def test_a_column_that_nothing_read_costs_a_pool_nothing(tmp_path):
    lm = use(lambda request: {"passes": True} if "check" in request.prompt else {"answer": "a"})
    options = {"reward_fn": mw.Judge("It is right."), "checkpoint": tmp_path / "pool"}
    module = mw.BestOfN(qa(), 1, lambda args, pred: 1)
    await mw.sample(module, rows(2), 2, **options)
    pool = await mw.sample(module, [{**row, "note": "x"} for row in rows(2)[::-1]], 2, **options)
    assert ([s.reward for s in pool.samples], len(lm.requests)) == ([1] * 4, 8)
