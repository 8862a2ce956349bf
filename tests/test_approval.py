import copy
import datetime
import decimal
import json
import pickle

import anyio
import httpx
import pydantic
import pytest
from helpers import URL, as_number, command, qa, use
from wire_samples import check_request, response

import manyways as mw
import manyways.blocking as blocking
from manyways import lowlevel
from manyways.testing import Fault, ToolCall

SIGNATURE = "question -> answer"
FINISH = ToolCall("finish", {"answer": "done"})
LOOK, MAIL = ToolCall("look", {"order": "A"}), ToolCall("mail", {"order": "A"})
REFUND, OTHER = (ToolCall("refund", {"order": order, "amount": 5}) for order in "AB")


class Shop:
    """Its tools note each call, and raise whatever is waiting in `errors`."""

    def __init__(self):
        self.log, self.ids, self.errors = [], [], {}

    async def look(self, order: str):
        return self.note("look", order)

    async def mail(self, order: str):
        return self.note("mail", order)

    def refund(self, order: str, amount: decimal.Decimal):
        self.ids.append(mw.Tool.call_id())
        return self.note("refund", f"{order} {amount}")

    def note(self, tool, text):
        self.log.append(f"{tool} {text}")
        if tool in self.errors:
            raise self.errors.pop(tool)
        return f"{tool} worked"

    def agent(self, signature=SIGNATURE, kind=mw.ReAct, approval=True, **options):
        mail = mw.Tool(self.mail, side_effects=True)
        tools = [self.look, mail, mw.Tool(self.refund, approval=approval)]
        return kind(signature, tools=tools, **options)


@pytest.fixture
def shop():
    return Shop()


def stored(state):
    """As a database gives it back: strict JSON, with the keys in another order."""
    return json.loads(json.dumps(state, allow_nan=False, sort_keys=True))


async def pause(call):
    with pytest.raises(mw.Paused) as caught:
        await call
    return caught.value


def approve(agent, paused):
    return agent.resume(stored(paused.state), {call.id: True for call in paused.calls})


def told(lm):
    return [m["content"] for m in lm.requests[-1].messages if m["role"] == "tool"]


@pytest.mark.parametrize("tool_calling", ["native", "text"])
async def test_a_resumed_run_sends_what_an_unbroken_one_would(shop, tool_calling):
    script = [LOOK, "", ToolCall("refund", '{"Order": 1.10, "amount": 19.90}'), FINISH]
    if tool_calling == "text":
        script = [
            f'{{"thought": "hm", "tool": "{c.name}", "args": {text(c)}}}' if c else c
            for c in script
        ]
    options = {"tool_calling": "text"} if tool_calling == "text" else {}
    unbroken = use(script, **options)
    expected = await Shop().agent(approval=False)("q")
    lm = use(script, **options)
    paused = await pause(shop.agent()("q"))
    [call] = paused.calls
    assert (call.tool, call.args) == ("refund", {"order": "1.10", "amount": "19.90"})
    assert (call.interrupted, shop.log) == (False, ["look A"])
    assert str(paused) == "The agent is waiting for a decision on: refund."
    assert mw.details(paused).state == paused.state
    pred = await approve(shop.agent(), paused)
    assert (pred, shop.log) == (expected, ["look A", "refund 1.10 19.90"])
    assert [r.body for r in lm.requests] == [r.body for r in unbroken.requests]
    found = mw.details(pred)
    assert found.trajectory == mw.details(expected).trajectory
    assert (found.stop_reason, found.usage.requests, found.span.name) == ("finished", 1, "ReAct")


def text(call):
    return call.arguments if isinstance(call.arguments, str) else json.dumps(call.arguments)


@pytest.mark.parametrize("decision", [False, "", "yes", "Too late."])
async def test_false_or_any_text_declines(shop, decision):
    lm = use([[REFUND, FINISH], FINISH])
    paused = await pause(shop.agent()("q"))
    await shop.agent().resume(paused.state, {paused.calls[0].id: decision})
    reason = f" Reason: {decision}" if decision else ""
    declined = f"This call was declined, and was not run.{reason}"
    assert (shop.log, told(lm)) == ([], [declined, "Not finished: a tool failed."])


async def test_nothing_but_true_approves(shop):
    lm, agent = use(REFUND), shop.agent()
    paused = await pause(agent("q"))
    [call] = paused.calls
    for missing in None, {}, {call.id: None}, {"another id": True}:
        again = await pause(agent.resume(paused.state, missing))
        assert (again.calls, again.state) == (paused.calls, paused.state)
    for unclear in True, [call.id], {0: True}:
        with pytest.raises(mw.InputError, match="call ids as keys"):
            await agent.resume(paused.state, unclear)
    for unclear in 1, 1.0, {"approved": False}:
        with pytest.raises(mw.InputError, match="must be True to approve"):
            await agent.resume(paused.state, {call.id: unclear})
    await pause(shop.agent(approval=False).resume(paused.state))
    assert (shop.log, len(lm.requests)) == ([], 1)


async def test_calls_keep_their_order_and_none_is_repeated(shop):
    lm, agent = use([[LOOK, REFUND, MAIL, OTHER, FINISH]]), shop.agent()
    paused = await pause(agent("q"))
    first, second = paused.calls
    paused = await pause(agent.resume(stored(paused.state), {second.id: True}))
    assert (paused.calls, shop.log) == ([first], ["look A"])
    assert (await approve(agent, paused)).answer == "done"
    assert shop.log == ["look A", "refund A 5", "mail A", "refund B 5"]
    assert len(lm.requests) == 1


async def test_an_approval_is_for_one_call(shop):
    same = ToolCall("refund", REFUND.arguments, id="same")
    use([same, same])
    first = await pause(shop.agent()("q"))
    second = await pause(approve(shop.agent(), first))
    await pause(shop.agent().resume(second.state, {first.calls[0].id: True}))
    assert shop.log == ["refund A 5"]


async def test_nobody_is_asked_about_a_call_that_cannot_run(shop):
    lm = use([ToolCall("refund", {"order": "A"}), FINISH])
    await shop.agent()("q")
    assert "amount: the field is missing" in told(lm)[0]


async def test_an_override_that_mends_a_call_does_not_skip_approval(shop):
    class Lenient(mw.ReAct):
        async def act(self, output, hop):
            output["tool"] = output["tool"].lower()
            return await super().act(output, hop)

    lm = use([ToolCall("REFUND", REFUND.arguments), FINISH])
    await shop.agent(kind=Lenient)("q")
    assert (shop.log, "needs approval" in told(lm)[0]) == ([], True)


async def test_steps_before_the_pause_count_toward_max_iters(shop):
    lm, agent = use([LOOK, REFUND, LOOK, {"answer": "out"}]), shop.agent(max_iters=3)
    pred = await approve(agent, await pause(agent("q")))
    assert (pred.answer, mw.details(pred).stop_reason) == ("out", "max_iters")
    assert [step.hop for step in mw.details(pred).trajectory] == [0, 1, 2]
    assert "tools" not in lm.requests[3].body


async def test_the_call_id_is_stable_unique_and_never_sent(shop, tmp_path):
    lm, agent = use([REFUND, FINISH], cache=tmp_path / "cache"), shop.agent()
    first, second = await pause(agent("q")), await pause(agent("q"))
    for paused in first, first, second:
        await approve(agent, paused)
    one, two = first.calls[0].id, second.calls[0].id
    assert (shop.ids, one == two) == ([one, two], False)
    assert len(lm.requests) == 2  # the rest came from the cache
    assert one not in json.dumps([request.body for request in lm.requests])
    with pytest.raises(mw.ConfigurationError, match="only while an agent is calling a tool"):
        mw.Tool.call_id()


@pytest.mark.parametrize("max_iters", [1, 5])
async def test_after_a_models_error_no_finished_tool_is_repeated(shop, max_iters):
    use([[LOOK, MAIL], Fault("server_error"), {"answer": "done"}], max_retries=0)
    agent = shop.agent(max_iters=max_iters)
    with pytest.raises(mw.LMError) as caught:
        await agent("q")
    pred = await agent.resume(stored(mw.details(caught.value).state))
    assert (pred.answer, shop.log, mw.details(pred).state) == ("done", ["look A", "mail A"], None)


async def test_an_unfinished_read_is_simply_made_again(shop):
    use([[MAIL, LOOK], FINISH])
    shop.errors["look"] = mw.Abort("down")
    with pytest.raises(mw.Abort) as caught:
        await shop.agent()("q")
    await shop.agent().resume(stored(mw.details(caught.value).state))
    assert shop.log == ["mail A", "look A", "look A"]


@pytest.mark.parametrize("tool", ["mail", "refund"])
@pytest.mark.parametrize("again", [False, True])
async def test_an_unfinished_side_effect_waits_for_a_decision(shop, tool, again):
    lm, agent = use([[MAIL, REFUND], FINISH, FINISH]), shop.agent()
    shop.errors[tool] = mw.Abort("cut off")
    with pytest.raises(mw.Abort) as caught:
        await approve(agent, await pause(agent("q")))
    paused = await pause(agent.resume(stored(mw.details(caught.value).state)))
    assert (paused.calls[0].tool, paused.calls[0].interrupted) == (tool, True)
    before = list(shop.log)
    await agent.resume(paused.state, {call.id: again for call in paused.calls})
    if again:
        assert (shop.log[len(before)], len(set(shop.ids))) == (before[-1], 1)
    else:
        assert shop.log == before
        assert any("may have taken effect" in result for result in told(lm))


class Customer(pydantic.BaseModel):
    name: str
    since: datetime.date


class Claim(mw.Signature):
    history: mw.History = mw.InputField()
    who: Customer = mw.InputField()
    photos: list[mw.Image] = mw.InputField()
    receipt: mw.File = mw.InputField()
    at: datetime.datetime = mw.InputField()
    notes: dict = mw.InputField()
    answer: datetime.date = mw.OutputField()


async def test_inputs_of_every_kind_survive(shop):
    call = {"id": "c", "function": {"name": "look", "arguments": "{}"}}
    inputs = {
        "history": [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": "seen", "tool_call_id": "c"},
        ],
        "who": Customer(name="Zoë \ud83d", since="2020-01-02"),
        "photos": [mw.Image(b"GIF89a"), mw.Image("https://images.test/a.png")],
        "receipt": mw.File(b"%PDF-1.4"),
        "at": datetime.datetime(2026, 1, 2, 3, 4),
        "notes": {"z": float("nan"), "a": (1, 2)},
    }
    script = [REFUND, ToolCall("finish", {"answer": "2026-01-09"})]
    unbroken = use(script)
    expected = await shop.agent(Claim, approval=False)(**inputs)
    lm = use(script)
    pred = await approve(shop.agent(Claim), await pause(shop.agent(Claim)(**inputs)))
    assert lm.requests[1].body == unbroken.requests[1].body
    assert pred.answer == datetime.date(2026, 1, 9)
    assert mw.details(pred).history == mw.details(expected).history


@pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])
async def test_thinking_is_kept_and_the_key_is_not(shop, api):
    calls, bodies = [(call.name, text(call)) for call in (REFUND, FINISH)], []

    def answer(request):
        bodies.append(json.loads(request.content))
        return response(api, False, call=calls.pop(0))

    def agent():
        client = httpx.AsyncClient(transport=httpx.MockTransport(answer))
        options = {"api_key": "SECRET-1", "extra_headers": {"x-token": "SECRET-2"}}
        return shop.agent(lm=mw.LM("m", base_url=URL, api=api, http_client=client, **options))

    paused = await pause(agent()("q"))
    assert "SECRET" not in json.dumps(paused.state)
    await approve(agent(), paused)
    check_request(api, bodies[1])
    assert [json.dumps(bodies[1]).count(part) for part in ("OPAQUE", "SIGNED")] == [1, 1]


def paths(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            if key not in ("content", "fields"):  # these hold the provider's and the user's keys
                yield from paths(value[key], (*path, key))


async def test_damage_anywhere_in_a_state_is_named(shop):
    use([LOOK, REFUND])
    agent = shop.agent()
    paused = await pause(agent("q"))
    for *parents, key in paths(paused.state):
        state = holder = copy.deepcopy(paused.state)
        for parent in parents:
            holder = holder[parent]
        holder[key] = 0.5
        with pytest.raises(mw.InputError, match="The state is damaged"):
            await agent.resume(state, {paused.calls[0].id: True})
        if isinstance(holder, dict):
            del holder[key]
            with pytest.raises(mw.InputError, match="The state is damaged"):
                await agent.resume(state, {paused.calls[0].id: True})
    assert shop.log == ["look A"]


async def test_a_state_that_this_agent_cannot_use(shop):
    use(REFUND)
    agent = shop.agent()
    state = (await pause(agent("q"))).state
    changed = mw.Tool(lambda order, amount, to: None, name="refund")
    for other, given, words in [
        (agent, None, "must be a dict"),
        (agent, json.dumps(state), "json.loads"),
        (agent, state | {"version": 3}, "version 3, from a newer release"),
        (agent, state | {"inputs": '{"question": "'}, "damaged"),
        (agent, state | {"inputs": "[]"}, "damaged"),
        (agent, state | {"history": [{"role": "system", "content": "x"}]}, "damaged"),
        (mw.ReAct(SIGNATURE, tools=[]), state, r"other tools.*refund\(amount, order\).*has none"),
        (mw.ReAct(SIGNATURE, tools=[*agent.tools[:2], changed]), state, "other tools"),
        (shop.agent("question -> reply"), state, "another signature"),
    ]:
        with pytest.raises(mw.InputError, match=words):
            await other.resume(given)


async def test_a_subclasss_own_fields_and_broken_text_survive(shop):
    plans = []

    class Planner(mw.ReAct):
        def _generate_signature(self, iters):
            return {"plan": mw.OutputField(), **super()._generate_signature(iters)}

        async def act(self, output, hop):
            plans.append(output["plan"])
            return await super().act(output, hop)

    half = {"order": "\ud83d", "amount": 5}
    steps = [("refund", half), ("finish", {"answer": "done"})]
    script = [{"plan": tool, "thought": "\ud83d", "tool": tool, "args": a} for tool, a in steps]
    use(list(map(json.dumps, script)), tool_calling="text")
    agent = shop.agent(kind=Planner)
    await approve(agent, await pause(agent("q")))
    assert (plans, shop.log) == (["refund", "finish"], ["refund \ufffd 5"])


def test_the_blocking_face_and_its_partials(shop):
    use([REFUND, FINISH, FINISH])
    agent = shop.agent(kind=blocking.ReAct)
    with pytest.raises(blocking.Paused) as caught, blocking.partials(agent, "q") as drafts:
        list(drafts)
    paused = pickle.loads(pickle.dumps(caught.value))
    assert (paused.args, paused.calls) == (caught.value.args, caught.value.calls)
    assert approve(agent, paused).answer == "done"
    with blocking.partials(agent.resume, paused.state, {paused.calls[0].id: False}) as drafts:
        assert list(drafts)[-1].answer == "done"
    assert shop.log == ["refund A 5"]


class Typist:
    description = lowlevel.ModelDescription(name="typist")

    async def complete(self, request):
        request.on_arguments("finish", '{"answer": "do')
        await anyio.wait_all_tasks_blocked()
        call = lowlevel.ToolRequest("last", "finish", '{"answer": "done"}')
        return lowlevel.Reply(text="", tool_calls=[call])


async def test_a_resumed_run_shows_drafts_and_events(shop):
    use([REFUND, REFUND, FINISH])
    agent = shop.agent()
    paused, other = await pause(agent("q")), await pause(agent("q"))
    decisions = {paused.calls[0].id: True, other.calls[0].id: True}
    async with mw.partials(shop.agent(lm=Typist()).resume, paused.state, decisions) as drafts:
        assert [draft.answer async for draft in drafts] == ["do", "done"]
    async with mw.stream(agent.resume, other.state, decisions) as events:
        kinds = [event.type async for event in events]
    assert (kinds[:2], kinds[-1]) == (["tool_call", "observation"], "result")


async def test_no_strategy_takes_a_pause_for_a_failure(shop):
    lm, agent = use(lambda request: FINISH if told(lm) else REFUND), shop.agent()

    async def own_strategy(question):
        async with lowlevel.open_run(1, allow_side_effects=True) as run:
            for _ in range(3):
                run.add(agent, {"question": question})
            async for attempt in run:
                return run.result(attempt, "finished")
            return run.best()

    cascade = mw.Cascade([agent, qa()], accept=lambda args, pred: True)
    for module in mw.BestOfN(agent, 1, as_number), mw.Vote(agent, 1), cascade, own_strategy:
        lm.requests.clear()
        paused = await pause(module("q"))
        assert len(lm.requests) == 1
        assert (await approve(agent, paused)).answer == "done"
    with pytest.raises(mw.ConfigurationError, match="'refund' has side effects"):
        mw.Vote(mw.ReAct(SIGNATURE, tools=agent.tools[2:]), 2)
    with pytest.raises(mw.ConfigurationError, match="has side effects"):
        await mw.Vote(agent.resume, 2)(paused.state, {paused.calls[0].id: True})


ASK = ToolCall("billing", {"question": "inner"})


@pytest.mark.parametrize("side_effects", [False, True])
async def test_an_agent_that_is_a_tool_pauses_and_resumes_with_the_outer_one(shop, side_effects):
    lm = use([[MAIL, ASK], MAIL, REFUND, Fault("bad_key"), FINISH, FINISH])
    billing = mw.Tool(shop.agent(), name="billing", side_effects=side_effects)
    outer = mw.ReAct(SIGNATURE, tools=[shop.mail, billing])
    paused = await pause(outer("q"))
    assert [call.tool for call in paused.calls] == ["refund"]
    changed = mw.Tool(mw.ReAct(SIGNATURE, tools=[]), name="billing")
    with pytest.raises(mw.InputError, match="other tools, inside the tool 'billing'"):
        await approve(mw.ReAct(SIGNATURE, tools=[shop.mail, changed]), paused)
    with pytest.raises(mw.AuthenticationError) as caught:
        await approve(outer, paused)
    await outer.resume(stored(mw.details(caught.value).state))
    assert (shop.log, shop.ids) == (["mail A", "mail A", "refund A 5"], [paused.calls[0].id])
    assert told(lm) == ["mail worked", '{"answer": "done"}']


async def test_agents_inside_a_function_each_carry_on(shop):
    lm, inner = use([[ASK, LOOK], [MAIL, FINISH], REFUND, FINISH, FINISH]), shop.agent()

    async def billing(question: str):
        return [(await inner(f"{question} {n}")).answer for n in range(2)]

    async def look(order: str):  # it is still running when the other call pauses
        await anyio.wait_all_tasks_blocked()
        return await shop.look(order)

    outer = mw.ReAct(SIGNATURE, tools=[billing, look])
    paused = await pause(outer("q"))
    assert shop.log == ["mail A", "look A"]
    await approve(outer, paused)
    assert (shop.log[2:], told(lm)) == (["refund A 5"], ['["done", "done"]', "look worked"])


async def test_a_tool_that_decides_some_calls_itself(shop):
    use([ASK, REFUND, OTHER, FINISH, FINISH])
    inner = shop.agent()

    async def billing(question: str):
        try:
            return await inner(question)
        except mw.Paused as paused:
            return await approve(inner, paused)

    outer = mw.ReAct(SIGNATURE, tools=[billing])
    await approve(outer, await pause(outer("q")))
    assert shop.log == ["refund A 5", "refund B 5"]


def one_row_pauses(request):
    waits = request.prompt == "question: refund" and request.messages[-1]["role"] == "user"
    return [MAIL, REFUND] if waits else FINISH


ROWS = [{"question": question} for question in ("hello", "refund", "bye")]


async def test_a_paused_row_says_so_and_keeps_its_state(shop, tmp_path):
    use(one_row_pauses)
    agent, path = shop.agent(), tmp_path / "out.jsonl"
    first, middle, last = await mw.batch(agent, ROWS, concurrency=1, checkpoint=path)
    assert (first.error, type(middle.error), last.error) == (None, mw.Paused, None)
    line = json.loads(path.read_text().splitlines()[1])
    assert (line["outputs"], line["error"]) == (None, f"Paused: {middle.error}")
    [call] = line["paused"]["calls"]
    assert (call["tool"], call["args"]) == ("refund", {"order": "A", "amount": "5"})
    decided = [{"state": line["paused"]["state"], "decisions": {call["id"]: True}}]
    [result] = await mw.batch(agent.resume, decided)
    assert (result.prediction.answer, shop.log) == ("done", ["mail A", "refund A 5"])


async def test_a_rerun_leaves_a_paused_row_paused(shop, tmp_path):
    lm = use(one_row_pauses)
    options = {"concurrency": 1, "checkpoint": tmp_path / "out.jsonl", "max_errors": 1}
    _, first, _ = await mw.batch(shop.agent(), ROWS, **options)
    _, again, _ = await mw.batch(shop.agent(), ROWS, **options)
    assert (again.restored, len(lm.requests), str(again.error)) == (True, 3, str(first.error))
    assert (again.error.calls, again.error.state) == (first.error.calls, first.error.state)
    await approve(shop.agent(), again.error)
    assert shop.log == ["mail A", "refund A 5"]


def test_the_command_names_paused_rows_and_never_drops_their_states(tmp_path):
    (tmp_path / "in.csv").write_text("question\nhello\nrefund\n")
    (tmp_path / "job.py").write_text(
        "import test_approval as t\nt.use(t.one_row_pauses)\nagent = t.Shop().agent()\n"
    )
    arguments = "batch", "job.py:agent", "in.csv", "-o", "out.jsonl"
    for _ in range(2):
        code, output = command(tmp_path, *arguments)
        assert (code, "Row 1 is paused" in output, "retry" in output) == (1, True, False)
    assert "1 done (1 earlier), 0 failed, 1 paused, 0 requests" in output
    before = (tmp_path / "out.jsonl").read_text()
    command(tmp_path, *arguments, "--restart")
    assert (tmp_path / "out.jsonl.replaced").read_text() == before


def test_a_description_shows_which_tools_need_approval(shop):
    tools = lowlevel.describe(shop.agent()).children.values()
    assert [lowlevel.describe(t).settings.get("approval") for t in tools] == [None, None, True]
    with pytest.raises(mw.ConfigurationError, match="approval must be one of True, False"):
        mw.Tool(shop.refund, approval=lambda amount: amount > 50)
