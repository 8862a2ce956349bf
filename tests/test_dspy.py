import asyncio
import copy
import json
import os
import pickle
import re
import subprocess
import sys
import threading

import anyio
import cloudpickle
import httpx
import pytest
import tqdm
from helpers import URL, both_loops, completion, passes, statuses, use  # noqa: F401

import manyways as mw
import manyways.blocking
from manyways.testing import FakeLM, Fault, Simulator, ToolCall

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # so that nothing is fetched
import dspy

QA = "question -> answer"


def tagged(**fields):
    return "\n".join(f"<{name}>{value}</{name}>" for name, value in fields.items())


def as_asked(request, **fields):
    return tagged(**{k: v for k, v in fields.items() if f"<{k}>" in request.messages[0]["content"]})


def two_steps(request, answer="a"):
    writing = "<answer>" in request.messages[0]["content"]
    return tagged(plan="p", answer=answer) if writing else tagged(outline="the outline")


def own_lm(url, name="openai/own", **settings):
    return dspy.LM(name, model_type="chat", api_base=url, api_key="unused", **settings)


class TwoSteps(dspy.Module):
    def __init__(self):
        self.plan = dspy.Predict("question -> outline")
        self.write = dspy.ChainOfThought("question, outline -> answer")

    def forward(self, question):
        return self.write(question=question, outline=self.plan(question=question).outline)


class OnlyAsync(dspy.Module):
    def __init__(self):
        self.ask = dspy.Predict(QA)

    async def aforward(self, question):
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self.ask.acall(question=question)) for _ in range(2)]
        return tasks[0].result()


class Threaded(dspy.Module):
    def __init__(self):
        self.ask = dspy.Predict(QA)

    def forward(self, question):
        return self.ask.batch([{"question": question}] * 2, disable_progress_bar=True)[0]


class Forgiving(dspy.Module):
    def __init__(self):
        self.ask = dspy.Predict(QA)

    def forward(self, question):
        try:
            return self.ask(question=question)
        except Exception as error:
            return dspy.Prediction(answer=type(error).__name__)


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


# Each with the requests that it has in flight at once.
KINDS = pytest.mark.parametrize(
    ("program", "width"),
    [
        (lambda: dspy.Predict(QA), 1),
        (OnlyAsync, 2),
        (Threaded, 2),
        (Forgiving, 1),
        (lambda: dspy.BestOfN(dspy.Predict(QA), 3, lambda args, pred: 1, 1), 1),
    ],
    ids=["plain", "async", "threads", "catches", "nested"],
)


@pytest.mark.parametrize("adapter", [None, dspy.ChatAdapter(), dspy.JSONAdapter()], ids=type)
def test_a_tuned_program_sends_the_prompt_that_dspy_sends(adapter, tmp_path):
    def reply(request):
        fields = (
            {"outline": "o"}
            if "`plan`" not in str(request.messages)
            else {"plan": "p", "answer": "4"}
        )
        if isinstance(adapter, dspy.JSONAdapter):
            return fields
        return (
            "\n".join(f"[[ ## {k} ## ]]\n{v}" for k, v in fields.items())
            if adapter
            else tagged(**fields)
        )

    examples = [
        dspy.Example(question=q, answer="4").with_inputs("question") for q in ("2+2", "3+1")
    ]
    with Simulator(replies=reply) as sim, dspy.context(adapter=adapter):
        with dspy.context(lm=own_lm(sim.url, cache=False)):
            tuned = dspy.BootstrapFewShot(max_labeled_demos=0).compile(
                TwoSteps(), trainset=examples
            )
            tuned.plan.signature = tuned.plan.signature.with_instructions("Plan like a pirate.")
            tuned.save(tmp_path / "tuned.json")
            (program := TwoSteps()).load(tmp_path / "tuned.json")
            program.plan.config.update(max_tokens=77, stop=["END"])
            theirs = program(question="1+3")
        with mw.context(lm=sim.lm()):
            ours = manyways.blocking.from_dspy(program)("1+3")
    by_dspy, by_us = sim.requests[-4:-2], sim.requests[-2:]
    assert [r.messages for r in by_us] == [r.messages for r in by_dspy]
    assert ("pirate" in str(by_us[0].messages), len(by_us[0].messages)) == (True, 6)
    assert (by_us[0].body["max_tokens"], by_us[0].body["stop"]) == (77, ["END"])
    assert bool(by_us[0].schema) == isinstance(adapter, dspy.JSONAdapter)
    assert mw.as_dict(ours) == {"reasoning": "p", "answer": "4"} == dict(theirs)
    assert type(ours.reasoning) is str
    usage = mw.details(ours).usage
    assert usage.prompt_tokens + usage.completion_tokens == sum(r.tokens for r in by_us)


@KINDS
async def test_attempts_differ_and_only_our_cache_replays_them(program, width):
    lm = use(lambda request: tagged(answer=request.body["seed"]), seed=0)
    best = mw.BestOfN(mw.from_dspy(program()), 3, lambda args, pred: 0, temperature=0.8)
    for _ in range(2):
        pred = await best("why?")
        assert len({attempt.prediction.answer for attempt in mw.details(pred).attempts}) == 3
        assert mw.details(pred).usage.requests == 3 * width
    assert len(lm.requests) == 6 * width
    assert {request.body["temperature"] for request in lm.requests} <= {0.8, 1}
    use(lambda request: tagged(answer=request.index), cache=True)
    first, second = await best("why?"), await best("why?")
    assert (mw.details(first).usage.requests >= 3, mw.details(second).usage.requests) == (True, 0)


@KINDS
async def test_a_winner_cancels_the_others_requests(program, width):
    all_in = anyio.Event()

    async def stall(request):
        if len(slow.requests) == 2 * width:
            all_in.set()
        await anyio.sleep_forever()

    async def win(request):
        await all_in.wait()
        return tagged(answer="pass")

    slow = FakeLM(stall)
    models = [slow, slow, FakeLM(win)]
    pred = await mw.BestOfN(mw.from_dspy(program()), 3, passes, 1, fail_count=1, lm=models)("q")
    assert statuses(pred) == ["cancelled", "cancelled", "completed"]
    assert [request.status for request in slow.requests] == ["disconnected"] * 2 * width


@KINDS
async def test_errors_that_end_a_call_get_past_dspy(program, width):
    module = mw.from_dspy(program())
    lm = use(Fault("bad_key"))
    with pytest.raises(mw.AuthenticationError):
        await module("q")
    assert len(lm.requests) <= width
    with pytest.raises(mw.BudgetExceeded), mw.context(budget=mw.Budget(requests=0)):
        await module("q")
    mw.configure(lm=None)
    with pytest.raises(mw.ConfigurationError, match="No model is configured"):
        await module("q")


async def test_dspys_threads_send_nothing_once_an_error_has_ended_the_call():
    ended, tried = threading.Event(), threading.Event()

    def late(question):
        ended.wait()
        try:
            return dspy.Predict(QA)(question=question)
        finally:
            tried.set()

    def program(question):
        pairs = [(step, {"question": question}) for step in (late, dspy.Predict(QA))]
        return dspy.Parallel(num_threads=2, disable_progress_bar=True)(pairs)[0]

    lm = use(Fault("bad_key"))
    try:
        with pytest.raises(mw.AuthenticationError):
            await mw.from_dspy(program)("q")
    finally:
        ended.set()
    await anyio.to_thread.run_sync(tried.wait)
    assert len(lm.requests) == 1


async def test_other_errors_are_dspys_inside_and_ours_outside():
    lm = use(Fault("context_overflow"))
    assert (await mw.from_dspy(Forgiving())("q")).answer == "ContextWindowExceededError"
    with pytest.raises(mw.ContextWindowError):
        await mw.from_dspy(dspy.Predict(QA))("q")
    lm = use(Fault("rate_limit", retry_after=0), max_retries=1)
    with pytest.raises(mw.RateLimitError):
        await mw.from_dspy(dspy.Predict(QA))("q")
    assert len(lm.requests) == 2  # our retry, and none of DSPy's
    with pytest.raises(mw.RateLimitError):
        await mw.from_dspy(dspy.BestOfN(dspy.Predict(QA), 1, lambda args, pred: 1, 1))("q")


async def test_dspys_json_fallback_is_ours_too():
    lm = use(["nonsense", {"answer": "a"}, "nonsense", "more nonsense"])
    module = mw.from_dspy(dspy.Predict(QA))
    assert mw.details(await module("q")).usage.requests == 2
    assert list(lm.requests[1].schema["properties"]) == ["answer"]
    with pytest.raises(mw.ParseError) as caught:
        await module("q")
    assert (caught.value.raw, mw.details(caught.value).usage.requests) == ("more nonsense", 2)


async def test_dspys_threads_keep_to_our_limits():
    open_at_once = []

    async def reply(request):
        await anyio.lowlevel.checkpoint()
        open_at_once.append(sum(each.status == "open" for each in lm.requests))
        return tagged(answer="a")

    lm = use(reply, limits=mw.Limits(concurrency=1))
    results = await mw.batch(mw.from_dspy(Threaded()), [{"question": "q", "label": "hidden"}] * 4)
    assert [result.error for result in results] == [None] * 4
    assert open_at_once == [1] * 8
    assert "hidden" not in str([request.body for request in lm.requests])


async def test_a_program_that_starts_its_threads_does_not_break_anothers_progress_bar(monkeypatch):
    module, set_up = mw.from_dspy(Threaded()), tqdm.tqdm.__init__

    def interrupted(bar, **options):
        monkeypatch.setattr(tqdm.tqdm, "__init__", set_up)
        module.sync("starts while the first program's bar is half made")
        set_up(bar, **options)

    lm = use(tagged(answer="a"))
    monkeypatch.setattr(tqdm.tqdm, "__init__", interrupted)
    assert (await module("q")).answer == "a"
    assert len(lm.requests) == 4


async def test_dspys_own_rollouts_stay_apart_in_our_cache():
    lm = use(lambda request: tagged(answer=request.index), cache=True)
    inner = dspy.BestOfN(dspy.Predict(QA), 3, lambda args, pred: int(pred.answer), 99)
    assert (await mw.from_dspy(inner)("q")).answer == "2"
    many = dspy.Predict(QA, n=3)
    await mw.from_dspy(lambda question: dspy.majority(many(question=question)))("q")
    await mw.from_dspy(lambda: dspy.Prediction(all=dspy.settings.lm("hello", n=2)))()
    assert len(lm.requests) == 8
    uncached = mw.from_dspy(dspy.Predict(QA, cache=False))
    assert await uncached("q") != await uncached("q")


async def test_refine_advises_each_predictor():
    def reply(request):
        if request.schema:
            return {name: f"advice for {name}" for name in request.schema["properties"]}
        answer = "pass" if "Hint" in request.prompt else "fail"
        return two_steps(request, answer)

    lm, program = use(reply), TwoSteps()
    program.write._compiled = True  # which hides it from DSPy's named_predictors
    assert (await mw.Refine(mw.from_dspy(program), 3, passes, 1)("q")).answer == "pass"
    *_, critic, plan, write = lm.requests
    assert (len(lm.requests), "the outline" in critic.prompt) == (5, True)
    assert plan.prompt.endswith("Hint from an earlier attempt: advice for plan")
    assert write.prompt.endswith("Hint from an earlier attempt: advice for write_predict")


async def test_dspys_refine_runs_inside():
    def reply(request):
        answer = "pass" if "try harder" in request.prompt else "fail"
        return as_asked(request, answer=answer, discussion="d", advice='{"self": "try harder"}')

    def reward(args, pred):
        return pred.answer == "pass"

    use(reply)
    program = await anyio.to_thread.run_sync(dspy.Refine, dspy.Predict(QA), 3, reward, 1)
    pred = await mw.from_dspy(program)("q")
    assert (pred.answer, mw.details(pred).usage.requests) == ("pass", 3)


def test_a_predictors_own_model_is_served_by_ours():
    with Simulator() as never:
        program, ambient = TwoSteps(), use(tagged(plan="p", answer="a"))
        program.plan.lm = own_lm(never.url, temperature=0.2, max_tokens=33)
        with pytest.raises(mw.ConfigurationError, match=r"models=\{'openai/own': mw.LM"):
            mw.from_dspy(program)
        small = FakeLM(tagged(outline="o"))
        module = mw.from_dspy(program, models={"openai/own": small})
        module.sync("q")
        mw.Vote(module, 1, temperature=0.9).sync("q")
    settings = [(r.body["temperature"], r.body["max_tokens"]) for r in small.requests]
    assert (settings, len(ambient.requests), never.requests) == ([(0.2, 33), (0.9, 33)], 2, [])


def test_no_request_slips_past_our_client():
    with Simulator() as never:
        theirs, ask, ours = own_lm(never.url), dspy.Predict(QA), use(tagged(answer="a"))

        def switches(question, **settings):
            with dspy.context(lm=theirs, **settings):
                return ask(question=question)

        def forgiving(question):
            try:
                return switches(question)
            except BaseException:
                return dspy.Prediction(answer="swallowed")

        with dspy.context(lm=theirs):  # the default model gives way to ours
            assert mw.from_dspy(ask).sync("q").answer == "a"
        assert mw.from_dspy(switches, models={"openai/own": ours}).sync("q").answer == "a"
        for program in (
            forgiving,
            lambda question: theirs(question),
            lambda question: switches(question, adapter=dspy.ChatAdapter()),
        ):
            with pytest.raises(mw.ConfigurationError, match="bypass our limits"):
                mw.from_dspy(program).sync("q")
    assert never.requests == []


async def add_later(a: int, b: int) -> int:
    """Add two numbers."""
    await asyncio.sleep(0)
    return a + b


@pytest.mark.parametrize("tool", [add, add_later])
async def test_react_with_native_tools(tool):
    name = tool.__name__
    steps = [ToolCall(name, "{broken"), ToolCall(name, {"a": 2, "b": 3}, id="")]
    lm = use([*steps, ToolCall("submit", {"answer": 5})])
    pred = await mw.from_dspy(dspy.ReAct("question -> answer: int", [tool], max_iters=2))("2+3?")
    assert (pred.answer, pred.termination_reason) == (5, "forced_submit")
    offered = [[t["function"]["name"] for t in r.body["tools"]] for r in lm.requests]
    assert offered == [[name, "submit"], [name, "submit"], ["submit"]]
    results = [m["content"] for m in lm.requests[-1].messages if m["role"] == "tool"]
    assert ("error" in results[0], results[1]) == (True, "5")
    assert not any("tool_choice" in request.body for request in lm.requests)


@pytest.mark.parametrize("options", [{"tool_calling": "text"}, {}])
def test_react_where_the_model_takes_no_tools(options):
    calls = {"tool_calls": [{"name": "submit", "args": {"answer": "5"}}]}
    reply = {"next_thought": "t", "tool_calls": calls}
    with Simulator(replies=reply, refuses=["tools"]) as sim, mw.context(lm=sim.lm(**options)):
        assert mw.from_dspy(dspy.ReAct(QA, [add])).sync("2+3?").answer == "5"
    assert sum("tools" in request.body for request in sim.requests) == (not options)


async def test_a_budget_stops_an_agent_whose_tool_asks_a_model():
    def consult(question: str) -> str:
        return dspy.Predict(QA)(question=question).answer

    lm = use(ToolCall("consult", {"question": "q"}))
    with pytest.raises(mw.BudgetExceeded), mw.context(budget=mw.Budget(requests=1)):
        await mw.from_dspy(dspy.ReAct(QA, [consult]))("q")
    assert len(lm.requests) == 1


def test_a_providers_reasoning_is_shown_to_it_again():
    sent = []

    def answer(request):
        sent.append(json.loads(request.content))
        name, args = (
            ("add", '{"a": 1, "b": 1}') if len(sent) == 1 else ("submit", '{"answer": "2"}')
        )
        call = {"id": f"c{len(sent)}", "function": {"name": name, "arguments": args}}
        return completion(None, "tool_calls", tool_calls=[call], reasoning_content="signed")

    client = httpx.AsyncClient(transport=httpx.MockTransport(answer))
    with mw.context(lm=mw.LM("vllm/m", base_url=URL, http_client=client)):
        mw.from_dspy(dspy.ReAct(QA, [add])).sync("1+1?")
    assert [m.get("reasoning_content") for m in sent[1]["messages"] if "tool_calls" in m] == [
        "signed"
    ]


async def test_images_and_history_are_carried_and_audio_is_refused():
    class Look(dspy.Signature):
        history: dspy.History = dspy.InputField()
        picture: dspy.Image = dspy.InputField()
        answer: str = dspy.OutputField()

    lm, url = use(tagged(answer="a")), "data:image/png;base64,AAAA"
    history = dspy.History(messages=[{"answer": "earlier"}])
    await mw.from_dspy(dspy.Predict(Look))(history, dspy.Image(url=url))
    *before, last = lm.requests[0].messages
    assert (last["content"][0]["image_url"]["url"], "earlier" in str(before)) == (url, True)
    assert re.search(r"<picture>\s*\[image 1\]", lm.requests[0].prompt)
    hear = dspy.Predict(
        dspy.Signature("sound: Audio -> answer", custom_types={"Audio": dspy.Audio})
    )
    with pytest.raises(mw.ConfigurationError, match="input_audio"):
        await mw.from_dspy(hear)(dspy.Audio(data="AAAA", audio_format="wav"))


async def test_events_and_the_waterfall_name_the_predictors():
    use(two_steps)
    async with mw.stream(mw.from_dspy(TwoSteps()), question="q") as stream:
        events = [event async for event in stream]
    paths = [event.path[:2] for event in events if event.type == "request_finished"]
    assert paths == [("TwoSteps", "plan[0]"), ("TwoSteps", "write.predict[1]")]
    assert "".join(e.text for e in events if e.type == "text_delta").count("<answer>") == 1
    assert "write.predict" in str(mw.waterfall(events[-1].prediction))


def test_the_program_and_dspys_settings_are_left_as_they_were():
    use(two_steps)
    program = TwoSteps()

    def state():
        held = [copy.copy(vars(each)) for _, each in program.named_sub_modules()]
        lists = [list(value) for each in held for value in each.values() if type(value) is list]
        return held, lists, program.dump_state(), dspy.settings.copy(), len(dspy.settings.trace)

    before = state()
    mw.Refine(mw.from_dspy(program), 2, lambda args, pred: mw.Score(0, "again"), 1).sync("q")
    assert state() == before


def test_batches_convert_cells_resume_and_notice_new_demos(tmp_path):
    lm, file = use(ToolCall("submit", {"answer": "a"})), tmp_path / "run.jsonl"
    agent = dspy.ReAct("count: int -> answer", [add])
    rows = [{"Count": "007", "label": "hidden"}]
    first = manyways.blocking.batch(mw.from_dspy(agent), rows, checkpoint=file)
    assert (first[0].error, "<count>\n7\n" in lm.requests[0].prompt) == (None, True)
    assert manyways.blocking.batch(mw.from_dspy(agent), rows, checkpoint=file)[0].restored
    agent.react.demos = [dspy.Example(count=1, next_thought="easy")]
    with pytest.raises(mw.ConfigurationError, match="program has changed"):
        manyways.blocking.batch(mw.from_dspy(agent), rows, checkpoint=file)


def test_it_nests_and_survives_copying():
    lm = use(lambda request: tagged(answer=request.index))
    inner = mw.from_dspy(dspy.Predict(QA))
    outer = mw.from_dspy(lambda question: inner.sync(question))
    for module in outer, copy.deepcopy(inner), pickle.loads(cloudpickle.dumps(inner)):
        assert mw.details(module.sync("q")).usage.requests == 1
    assert len(lm.requests) == 3


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: mw.from_dspy(dspy.Predict), "takes a DSPy module"),
        (lambda: mw.from_dspy(QA), "takes a DSPy module"),
        (lambda: mw.from_dspy(mw.Predict(QA)), "takes a DSPy module"),
        (lambda: mw.from_dspy(dspy.Module()), "needs a forward"),
        (lambda: mw.from_dspy(TwoSteps(), models={"a": "gpt-6-luna"}), "must be a model"),
        (lambda: mw.from_dspy(dspy.ChainOfThought(QA)).sync(qestion="q"), "Did you mean"),
        (lambda: mw.from_dspy(dspy.Predict(QA)).sync(), "Missing input"),
        (lambda: mw.from_dspy(TwoSteps()).sync(), "Missing input"),
        (lambda: mw.from_dspy(lambda: "text").sync(), "returned a str"),
        (lambda: mw.from_dspy(dspy.Predict(QA, logprobs=True)).sync("q"), "logprobs"),
    ],
)
def test_mistakes_are_named_and_cost_nothing(mistake, words):
    lm = use("unused")
    with pytest.raises(mw.Error, match=words):
        mistake()
    assert lm.requests == []


def test_a_missing_extra_is_named():
    code = "import sys, manyways as mw; sys.modules['dspy'] = None; mw.from_dspy(print)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[dspy]"' in done.stderr


async def test_an_agent_is_continued_from_its_history_alone():
    lm = use(ToolCall("submit", {"answer": "5"}))
    agent = mw.from_dspy(dspy.ReAct(QA, [add]))
    first = await agent("2+3?")
    assert (await agent(history=first.history)).answer == "5"
    assert "2+3?" in str(lm.requests[-1].messages)
