import csv
import itertools
import json
import random
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pyarrow.parquet
import pytest
from helpers import both_loops, command  # noqa: F401

import manyways as mw
import manyways.blocking
from manyways._label.audit import Audit
from manyways._models.batch_api import jobs
from manyways.testing import Confident, FakeLM, Fault, Simulator

SIGNATURE = "number: int -> size: Literal['small', 'big']"
FROZEN = Path(__file__).parent / "frozen/labels-v1"


def rows(count=100, start=0):
    return [{"id": f"t{number}", "number": number} for number in range(start, start + count)]


def number_in(request):
    return int(request.prompt.split()[-1])


def truth(number):
    return "big" if number % 2 else "small"


def proposal(request):
    """It is less sure of each of a hundred rows than of the last, and wrong on the last forty."""
    number = number_in(request)
    size = truth(number) if number % 100 < 60 else truth(number + 1)
    return Confident({"size": size}, 1 - number % 100 / 200)


class Job:
    def __init__(self, folder):
        self.checkpoint = folder / "labels.jsonl"
        self.rows = rows()
        self.cheap_faults = {}
        self.expert_faults = {}
        self.cheap = FakeLM(self.propose, model="cheap", logprobs=True, price=(1, 1))
        self.expert = FakeLM(self.answer, model="strong", price=(20, 20))

    def propose(self, request):
        return self.cheap_faults.get(number_in(request)) or proposal(request)

    def answer(self, request):
        return self.expert_faults.get(number_in(request)) or {"size": truth(number_in(request))}

    def arguments(self, instructions=None, **options):
        return {
            "cheap": mw.Predict(SIGNATURE, lm=self.cheap, instructions=instructions),
            "expert": mw.Predict(SIGNATURE, lm=self.expert),
            "checkpoint": self.checkpoint,
            "target": 0.9,
        } | options

    def label(self, given=None, **options):
        self.cheap.requests.clear()
        self.expert.requests.clear()
        return mw.blocking.label(rows=given or self.rows, **self.arguments(**options))

    @property
    def asked(self):
        return [number_in(request) for request in self.expert.requests]

    @property
    def sent(self):
        return len(self.cheap.requests), len(self.expert.requests)


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def numbers(labels, source):
    return {each.inputs["number"] for each in labels if each.source == source}


def audited(labels):
    return {each.inputs["number"] for each in labels if each.audited}


def by_id(labels):
    return {each.inputs["id"]: (each.source, each.prediction) for each in labels}


def said(labels):
    return " ".join(str(labels).split())


@pytest.mark.parametrize(("target", "certainty"), [(0.75, 0.9), (0.8, 0.7), (0.5, 0.95)])
def test_no_set_of_errors_misses_the_target_too_often(target, certainty):
    """Over every audit that could be drawn, so the chances are exact."""
    total = 15
    audit = Audit(list(map(str, range(total))), range(total, 0, -1), target, certainty, 0)
    draws = [set(each) for each in itertools.combinations(range(total), len(audit.rows))]
    chances = []
    for errors in range(total + 1):
        if (total - errors) / total >= target:
            continue  # Even if every error is left, it is met.
        for wrong in set(range(errors)), set(range(total - errors, total)):
            misses = 0
            for audit._audited in draws:
                left = wrong.intersection(audit.ranking[: audit.cut(wrong)]) - audit._audited
                misses += (total - len(left)) / total < target
            chances.append(misses / len(draws))
    assert 0 < max(chances) <= 1 - certainty


@pytest.mark.parametrize("kind", ["constant", "reversed", "tied"])
def test_poor_confidences_miss_the_target_no_more_often_than_is_allowed(kind):
    total = 300
    wrong = set(range(90))
    confidences = {
        "constant": [1.0] * total,
        "reversed": [1 - row / total for row in range(total)],
        "tied": [row % 3 / 2 for row in range(total)],
    }[kind]
    keys = list(map(str, range(total)))
    misses = 0
    for seed in range(500):
        asked = Audit(keys, confidences, 0.95, 0.9, seed).for_expert(wrong)
        misses += len(wrong - set(asked)) > 15
    assert 20 <= misses <= 50


async def test_the_expert_answers_the_audit_and_the_rows_below_the_cut_once(job):
    labels = await mw.label(rows=rows(), **job.arguments())
    assert ([each.index for each in labels], labels.waiting) == (list(range(100)), 0)
    below = {each.index for each in labels if each.confidence <= labels.threshold}
    assert sorted(job.asked) == sorted(below | audited(labels)) == sorted(numbers(labels, "expert"))
    assert len(numbers(labels, "model")) > 30
    assert all(labels[number].prediction.size == truth(number) for number in job.asked)
    assert sum(each.prediction.size == truth(each.index) for each in labels) >= 90
    assert labels.usage.requests == sum(each.usage.requests for each in labels) == sum(job.sent)
    sure, unsure = [await labels.module(number) for number in (101, 199)]
    assert (mw.details(sure).stage, mw.details(unsure).stage, unsure.size) == (0, 1, "big")


def test_with_no_checkpoint_no_row_is_paid_for_twice_and_the_seed_decides_the_audit(job):
    job.rows = rows(40)
    first = job.label(checkpoint=None)
    assert (len(job.cheap.requests), max(Counter(job.asked).values())) == (40, 1)
    assert audited(job.label()) == audited(first) != audited(job.label(seed=1))


def test_a_rerun_sends_nothing_though_the_rows_are_sorted_and_some_are_equal(job):
    given = [{"id": f"t{index}", "number": index // 2 * 2} for index in range(100)]
    first = job.label(given)
    assert len(job.asked) == sum(each.source == "expert" for each in first)
    assert any(a.audited != b.audited for a, b in zip(first[::2], first[1::2], strict=True))
    random.Random(0).shuffle(given)
    again = job.label(given)
    assert (job.sent, by_id(again), again.threshold) == ((0, 0), by_id(first), first.threshold)
    assert again.usage.cost == pytest.approx(first.usage.cost)


def test_new_rows_top_the_audit_up_and_no_answer_is_lost(job):
    first = job.label()
    both = job.label(rows(100, start=100) + rows())
    assert len(job.cheap.requests) == 100
    assert numbers(both, "expert") == numbers(first, "expert") | set(job.asked)
    assert not numbers(first, "expert") & set(job.asked)
    assert audited(both) & set(range(100, 200))
    assert audited(both) & set(range(100)) <= audited(first)
    assert (by_id(job.label(rows(200))), job.sent) == (by_id(both), (0, 0))


def test_taking_out_the_audited_rows_that_were_wrong_does_not_lower_the_cut(job):
    first = job.label()
    wrong = audited(first) - set(range(60))
    labels = job.label([row for row in rows() if row["number"] not in wrong])
    assert labels.threshold == pytest.approx(first.threshold, abs=0.02)
    assert f"The cut also counts {len(wrong)} rows" in said(labels)
    with pytest.warns(UserWarning, match="no longer matches its line"):
        another_file = job.label(rows(100, start=100))
    assert "also counts" not in said(another_file)


def test_answers_that_are_kept_from_another_expert_are_not_credited_to_this_one(job):
    job.rows = rows(40)
    assert "that strong would give" in said(job.label(on_change="keep"))
    other = mw.Predict(SIGNATURE, lm=FakeLM(job.answer, model="other"))
    labels = job.label(expert=other, on_change="keep")
    assert "that other or the earlier expert would give" in said(labels)


def test_a_row_that_fails_or_has_no_confidence_goes_to_the_expert_for_good(job):
    job.rows = rows(40)
    job.cheap_faults = {1: Fault("bad_request"), 2: Fault("bad_request")}
    labels = job.label()
    assert [(each.source, each.error) for each in labels[1:3]] == [("expert", None)] * 2
    assert "cheap failed on 2 rows" in said(labels)
    job.cheap_faults = {}
    assert (by_id(job.label()), job.sent) == (by_id(labels), (0, 0))

    predict = mw.Predict(SIGNATURE, lm=job.cheap)

    async def sometimes(number):
        return await predict(number) if number > 5 else mw.Prediction(size="small")

    assert numbers(job.label(cheap=sometimes, checkpoint=None), "expert") >= set(range(6))


def test_nothing_is_claimed_until_the_expert_has_answered_every_audited_row(job):
    job.rows = rows(40, start=40)
    whole = job.label(checkpoint=None)
    failing = min(audited(whole) - set(range(60)))
    job.expert_faults = {failing: Fault("bad_request")}
    labels = job.label()
    assert (numbers(labels, "waiting"), labels.threshold, labels.module) == ({failing}, None, None)
    assert isinstance(labels[failing - 40].error, mw.LMError)
    assert said(labels).startswith("Nothing is guaranteed yet: 1 row is waiting. strong failed on")
    job.expert_faults = {}
    assert by_id(job.label()) == by_id(whole)


def test_a_budget_stops_each_step_and_the_end_is_that_of_one_whole_run(job):
    whole = job.label(checkpoint=None)
    needed = sum(job.sent)
    sent = []
    while True:
        with mw.context(budget=mw.Budget(requests=55)):
            labels = job.label()
        sent.append(job.sent)
        if not labels.waiting:
            break
        assert "Nothing is guaranteed yet" in said(labels)
        assert "The budget ran out" in said(labels)
    assert (sent[:2], sum(map(sum, sent))) == ([(55, 0), (45, 10)], needed)
    assert by_id(labels) == by_id(whole)


def test_a_changed_program_is_refused_and_once_redone_gets_a_new_audit(job):
    job.rows = rows(40)
    first = job.label()
    other = mw.Predict(SIGNATURE, lm=job.expert, instructions="Think.")
    for change in {"instructions": "Be careful."}, {"expert": other}:
        with pytest.raises(mw.ConfigurationError, match="The program has changed"):
            job.label(rows(41), **change)
        assert job.sent == (0, 0)
    assert audited(job.label(instructions="Be careful.", on_change="keep")) == audited(first)
    redone = job.label(instructions="Be careful.", on_change="redo")
    assert (audited(redone) != audited(first), "a new audit" in said(redone)) == (True, True)
    assert not set(job.asked) & numbers(first, "expert")
    assert (audited(job.label(instructions="Be careful.")), job.sent) == (audited(redone), (0, 0))


@pytest.mark.parametrize("count", [3, 100])
def test_with_no_confidence_it_stops_early_and_the_mended_program_runs(job, count):
    plain = FakeLM({"size": "big"})
    with pytest.raises(mw.ConfigurationError, match=r"no confidence.*logprobs=True"):
        job.label(rows(count), cheap=mw.Predict(SIGNATURE, lm=plain))
    assert (len(plain.requests), job.asked) == (min(count, 8), [])
    assert job.label(rows(10)).waiting == 0


def test_a_vote_is_a_confidence_and_a_key_says_what_must_agree(job):
    cheap = mw.Vote(mw.Predict("number: int -> size", lm=FakeLM({"size": "Rather big"})), 1)

    def expert(number):
        return mw.Prediction(size="Very big")

    options = {"cheap": cheap, "expert": expert, "checkpoint": None}
    assert "The cheap answers are wrong too often" in said(job.label(**options))
    labels = job.label(**options, key=lambda pred: pred.size.split()[-1])
    assert (numbers(labels, "expert"), labels.threshold) == (audited(labels), 0)
    assert "the answer that expert would give" in said(labels)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target": 95}, "target must be above 0 and below 1, such as 0.95"),
        ({"certainty": 1}, "certainty must be"),
        ({"key": "size"}, "key must be a callable"),
        ({"expert": "gpt-4o"}, r"expert must be a module, such as mw.Predict"),
        ({"expert": FakeLM("a")}, r"expert must be a module"),
        ({"expert": mw.Predict("text -> size")}, "no column 'text'"),
        ({"given": [{"number": 1}, "two"]}, "A row must be a dict"),
        ({"given": iter(())}, "no rows"),
    ],
)
def test_a_mistake_is_named_before_anything_is_sent(job, options, words):
    with pytest.raises((mw.ConfigurationError, mw.InputError), match=words):
        job.label(**options)
    assert job.sent == (0, 0)


def test_the_report_gives_the_guarantee_the_cost_and_a_plot(job, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    job.expert = FakeLM(job.answer, model="<b>strong", price=(20, 20))
    labels = job.label()
    kept = len(numbers(labels, "model"))
    assert said(labels).startswith(
        "With 90% certainty, at least 90% of the 100 rows have the answer that <b>strong would "
        f"give. The expert was spared {kept}% of the rows, which saved"
    )
    each_row = sum(each.usage.cost for each in labels if each.audited) / len(audited(labels))
    assert labels.as_dict()["expert_only_cost"] == pytest.approx(100 * each_row * 20 / 21, rel=0.02)
    labels.save("~/report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert ("<b>" in page, "<svg" in page, "The cut: " in page) == (False, True, True)
    labels.export("~/labels.parquet")
    table = pyarrow.parquet.read_table(tmp_path / "labels.parquet").to_pylist()
    assert [(line["id"], line["size"], line["source"]) for line in table] == [
        (each.inputs["id"], each.prediction.size, each.source) for each in labels
    ]


def test_it_says_so_when_a_fallback_stood_in_for_the_expert(job):
    job.expert = FakeLM(Fault("no_credit"), model="strong", fallback=job.expert)
    for _ in range(2):
        assert "fallback answered 5 rows in its place" in said(job.label(rows(5)))


def test_it_says_so_when_nothing_is_saved(job):
    few = job.label(rows(40), target=0.95, checkpoint=None)
    assert (len(job.asked), few.threshold) == (40, 1)
    assert "Nothing was saved" in said(few)
    assert "It takes more than 45 rows, or a lower target" in said(few)
    job.expert = FakeLM(job.answer, price=(1, 1))
    assert "but nothing was saved" in said(job.label())


def test_a_batch_api_gets_a_few_rows_then_the_rest_then_the_audit_then_those_below(monkeypatch):
    monkeypatch.setattr(jobs, "_FIRST_POLL", 0.002)
    monkeypatch.setattr(jobs, "_TICK_SECONDS", 0.025)

    def reply(request):
        return (
            proposal(request) if request.wants_confidence else {"size": truth(number_in(request))}
        )

    with Simulator(replies=reply) as sim:
        cheap = mw.Predict(SIGNATURE, lm=sim.lm(batch_api=True, logprobs=True))
        expert = mw.Predict(SIGNATURE, lm=sim.lm(batch_api=True))
        labels = mw.blocking.label(cheap, rows(), expert=expert, target=0.9)
    below = numbers(labels, "expert") - audited(labels)
    assert [len(each.entries) for each in sim.jobs] == [8, 92, len(audited(labels)), len(below)]


def test_a_stored_review_goes_on_with_no_request(tmp_path):
    shutil.copytree(FROZEN, tmp_path, dirs_exist_ok=True)
    job = Job(tmp_path)
    before = (tmp_path / "review.csv").read_bytes()
    labels = job.label(rows(30, start=40), expert=tmp_path / "review.csv", target=0.8)
    assert (job.sent, labels.waiting) == ((0, 0), 0)
    assert (tmp_path / "review.csv").read_bytes() == before
    stored = json.loads((tmp_path / "report.json").read_text())
    # From Python 3.12, a sum of floats may differ in its last digit.
    stored["usage"] = pytest.approx(stored["usage"], rel=1e-12)
    assert {name: labels.as_dict()[name] for name in stored} == stored


class Shell:
    def __init__(self, folder, sim):
        self.folder = folder
        self.sim = sim
        with (folder / "in.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["ID", "Number"], *(row.values() for row in rows())])

    def line(self, *options, program=SIGNATURE):
        model = "--model", "cheap", "--base-url", self.sim.url, "--price", "1", "1"
        return ["label", program, "in.csv", "--target", "0.9", "-q", *model, *options]

    def run(self, *options, **program):
        self.sim.requests.clear()
        code, output = command(self.folder, *self.line(*options, **program))
        return code, " ".join(output.split())

    def table(self, name):
        with (self.folder / name).open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))


@pytest.fixture
def shell(tmp_path):
    def reply(request):
        is_cheap = request.body["model"] == "cheap"
        return proposal(request) if is_cheap else {"size": truth(number_in(request))}

    with Simulator(replies=reply) as sim:
        yield Shell(tmp_path, sim)


def test_the_command_rehearses_stops_at_a_budget_and_goes_on(shell):
    options = "--expert", "strong", "--expert-price", "20", "20", "--export", "out.csv"
    code, output = shell.run(*options, "--dry-run")
    assert (code, shell.sim.requests) == (0, [])
    assert ("First prompt, for strong" in output, "The audit has" in output) == (True, True)
    code, output = shell.run(*options, "--budget-requests", "110")
    assert (code, "The budget ran out" in output) == (4, True)
    assert "Expected: about" in shell.run(*options, "--dry-run")[1]
    assert "waiting" in {line["source"] for line in shell.table("out.csv")}
    code, output = shell.run(*options, "--report", "report.html")
    assert (code, "the answer that strong would give" in output) == (0, True)
    assert "which saved" in (shell.folder / "report.html").read_text("utf-8")
    lines = shell.table("out.csv")
    assert list(lines[0])[:5] == ["ID", "Number", "size", "source", "confidence"]
    assert sum(line["size"] == truth(int(line["Number"])) for line in lines) >= 90
    assert len(shell.sim.requests) == sum(line["source"] == "expert" for line in lines) - 10
    assert (shell.run(*options)[0], shell.sim.requests) == (0, [])


def test_the_command_takes_programs_in_python(shell):
    (shell.folder / "job.py").write_text(
        f"import manyways as mw\ncheap = mw.Vote(mw.Predict({SIGNATURE!r}), 1)\n"
        "def oracle(number: int):\n    return mw.Prediction(size=['small', 'big'][number % 2])\n"
    )
    for expert in "strong", "job.py:oracle":
        options = "--expert", expert, "--restart", "--limit", "40"
        code, output = shell.run(*options, program="job.py:cheap")
        assert (code, f"the answer that {expert.split(':')[-1]} would" in output) == (0, True)


def test_the_command_waits_for_a_person_and_overwrites_neither_sheet_nor_input(shell):
    code, output = shell.run("--expert", "review.csv", "--limit", "30")
    assert (code, "In review.csv, look at rows 2 to" in output) == (1, True)
    before = shell.table("review.csv")
    for options in (
        ("--expert", "review.csv", "--export", "review.csv"),
        ("--expert", "strong", "--export", "review.csv"),
        ("--expert", "in.csv"),
        ("--expert", "review.ods"),
    ):
        assert (shell.run(*options)[0], shell.sim.requests) == (2, [])
    assert shell.run("--expert", "review.csv", "--limit", "30", "--restart")[0] == 1
    assert shell.table("review.csv") == before


@pytest.mark.ray
@pytest.mark.release
@pytest.mark.timeout(300)
def test_the_command_runs_on_ray(shell, monkeypatch):
    pytest.importorskip("ray", reason='Ray is missing; run: pip install ".[ray]"')
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    line = shell.line("--expert", "strong", "--ray", "--actors", "1")
    done = subprocess.run([sys.executable, "-m", "manyways", *line], cwd=shell.folder)
    assert (done.returncode, len(shell.sim.requests) > 100) == (0, True)
    assert (shell.run("--expert", "strong")[0], shell.sim.requests) == (0, [])
