import asyncio
import datetime
import functools
import json
import socket

import anyio
import pydantic
import pytest
from helpers import CHAT, URL, as_number, completion, qa, use

import manyways as mw
import manyways.blocking as blocking
from manyways.testing import FakeLM, Fault, ToolCall

SIGNATURE = "question -> answer"
FINISH = ToolCall("finish", {"answer": "done"})
OSLO = ToolCall("weather", {"city": "Oslo"})


def weather(city: str, days: int = 1) -> str:
    """The forecast for a city."""
    return f"{city}: rain for {days}"


async def observe(tool, call):
    """What the model is told after this call."""
    lm = use([call, FINISH])
    assert (await mw.ReAct(SIGNATURE, tools=[tool])("q")).answer == "done"
    return lm.requests[1].messages[-1]["content"]


async def test_native_calls_and_finish():
    lm = use([OSLO, FINISH])
    pred = await mw.ReAct(SIGNATURE, tools=[weather])(question="q")
    details = mw.details(pred)
    assert (vars(pred), details.stop_reason) == ({"answer": "done"}, "finished")
    assert [(s.hop, s.tool, s.args, s.observation) for s in details.trajectory] == [
        (0, "weather", {"city": "Oslo"}, "Oslo: rain for 1"),
        (1, "finish", {"answer": "done"}, "Finished."),
    ]
    assert lm.requests[0].body["tools"][0]["function"] == {
        "name": "weather",
        "description": "The forecast for a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
            "required": ["city"],
        },
    }
    assert "tool_choice" not in lm.requests[0].body


async def test_when_the_steps_run_out_one_last_request_asks_for_the_answer():
    lm = use([OSLO, OSLO, {"answer": "wet"}])
    pred = await mw.ReAct(SIGNATURE, 2, tools=[weather])("q")
    assert (pred.answer, mw.details(pred).stop_reason) == ("wet", "max_iters")
    assert "tools" not in lm.requests[2].body
    assert lm.requests[2].prompt.count("Oslo: rain") == 2


STEPS = [
    {"thought": "look", "tool": "weather", "args": {"city": "Oslo"}},
    {"thought": "known", "tool": "finish", "args": {"answer": "wet"}},
]


async def test_text_steps():
    lm = use(STEPS, tool_calling="text")
    pred = await mw.ReAct(SIGNATURE, tools=[weather])("q")
    assert (pred.answer, mw.details(pred).trajectory[0].thought) == ("wet", "look")
    assert "The forecast for a city." in lm.requests[0].messages[0]["content"]
    assert lm.requests[0].schema["properties"]["tool"]["enum"] == ["weather", "finish"]
    assert lm.requests[1].prompt == "Observation: Oslo: rain for 1"


async def test_a_server_that_refuses_tools_gets_text_steps_from_then_on():
    lm = use([Fault("bad_request", "This model does not support tools"), *STEPS, *STEPS])
    agent = mw.ReAct(SIGNATURE, tools=[weather])
    assert (await agent("q")).answer == (await agent("q")).answer == "wet"
    assert ["tools" in request.body for request in lm.requests] == [True] + [False] * 4


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (ToolCall("wether"), "Unknown tool 'wether'. The tools are: weather, finish"),
        (ToolCall("weather", {}), "city: the field is missing"),
        (ToolCall("weather", {"city": "Oslo", "days": "some"}), "valid integer"),
        (ToolCall("weather", {"city": "Oslo", "day": 2}), "unknown day"),
        (ToolCall("weather", "[1]"), "not a JSON object"),
        (ToolCall("finish", {"answer": ["x"]}), "Invalid arguments for finish"),
        ('{"name":"weather","arguments":{"city":"Oslo"}}', "Oslo: rain"),
        ('<tool_call>{"name":"weather","arguments":"{\\"city\\":1.10}"}</tool_call>', "1.10: rain"),
        ('{"name":"weather","arguments":{"city":"Os', "could not be used"),
        ('I will call {"name":"weather","parameters":{"city":"Oslo"', "could not be used"),
        ('Sure: {"answer" : "cut', "could not be used"),
        ('<function=weather>{"city":"Oslo"}</function>', "could not be used"),
        ('Let me check. {"name":"weather","input":{"city":"Oslo"}}', "Oslo: rain"),
        ([ToolCall("finish", {"answer": n}) for n in "34"], "give one answer"),
        ("", "could not be used"),
    ],
)
async def test_mistakes_become_observations(call, words):
    assert words in await observe(weather, call)


async def test_broken_arguments_are_quoted_and_replayed_empty():
    lm = use([ToolCall("weather", '{"q": "ca'), FINISH])
    await mw.ReAct(SIGNATURE, tools=[weather])("q")
    call, result = lm.requests[1].messages[-2:]
    assert call["tool_calls"][0]["function"]["arguments"] == "{}"
    assert '{"q": "ca' in result["content"]


@pytest.mark.parametrize("arguments", ["", "null", "{}"])
async def test_a_tool_with_no_parameters(arguments):
    assert await observe(mw.Tool(lambda: 7, name="seven"), ToolCall("seven", arguments)) == "7"


async def test_calls_get_unique_ids():
    blank, same = (ToolCall("weather", {"city": "x"}, id=name) for name in ("", "call00000"))
    lm = use([[blank, blank], [same, same], FINISH])
    await mw.ReAct(SIGNATURE, tools=[weather])("q")
    messages = lm.requests[2].messages
    ids = [call["id"] for message in messages for call in message.get("tool_calls", ())]
    assert len(set(filter(None, ids))) == 4
    assert ids == [message["tool_call_id"] for message in messages if message["role"] == "tool"]


async def test_finish_beside_other_calls():
    early = ToolCall("finish", {"answer": "early"})
    use([[early, ToolCall("weather", {})], [FINISH, OSLO]])
    pred = await mw.ReAct(SIGNATURE, tools=[weather])("q")
    assert pred.answer == "done"
    assert [step.failed for step in mw.details(pred).trajectory] == [True, True, False, False]


async def test_prose():
    use("<think>hm</think> It rains.")
    assert (await mw.ReAct(SIGNATURE, tools=[weather])("q")).answer == "It rains."
    use(["About three.", 'So: {"days": 3}'])
    pred = await mw.ReAct("q -> days: int", tools=[weather])("q")
    assert (pred.days, [s.tool for s in mw.details(pred).trajectory]) == (3, [None, "finish"])


async def test_finish_may_give_none_or_several_outputs():
    use([ToolCall("finish", {"a": None}), ToolCall("finish", {"a": 1, "b": "x"})])
    assert (await mw.ReAct("q -> a: int | None", tools=[])("q")).a is None
    assert await mw.ReAct("q -> a: int, b", tools=[])("q") == mw.Prediction(a=1, b="x")


async def test_a_partials_bound_arguments_are_hidden():
    def orders(status: str, user_id: int, db: socket.socket, **filters) -> str:
        """List orders."""
        return f"{status} of {user_id} {filters}"

    tool = functools.partial(orders, user_id=7, db=None)
    lm = use([ToolCall("orders", {"status": "open", "user_id": 8, "year": 2}), FINISH])
    await mw.ReAct(SIGNATURE, tools=[tool])("q")
    offered = lm.requests[0].body["tools"][0]["function"]
    assert (offered["description"], "user_id" in json.dumps(offered)) == ("List orders.", False)
    assert lm.requests[1].messages[-1]["content"] == "open of 7 {'year': 2}"


class Event(pydantic.BaseModel):
    day: datetime.date
    then: "Event | None" = None


def book(e: "Event"):
    return e.then.day.isoweekday()


async def double(x: int, /):
    return x * 2


def fails():
    raise KeyError("no such row")


@pytest.mark.parametrize(
    ("tool", "arguments", "observation"),
    [
        (book, {"e": {"day": "2026-01-01", "then": {"day": "2026-01-02"}}}, "5"),
        (double, {"x": "21"}, "42"),
        (lambda x: double(x), {"x": 2}, "4"),
        (lambda: None, {}, "Done; the result was None."),
        (lambda: Event(day="2026-01-02"), {}, '{"day": "2026-01-02", "then": null}'),
        (lambda: "\ud83d", {}, "\ufffd"),
        (lambda: " ", {}, "Nothing found."),
        (fails, {}, "Error: KeyError: 'no such row'"),
        (
            lambda: "x" * 2_000_000,
            {},
            "x" * 20_000 + "\n[trimmed: 20,000 of 2,000,000 characters shown]",
        ),
    ],
    ids=lambda value: ascii(value)[:20] if isinstance(value, str) else "",
)
async def test_arguments_and_results(tool, arguments, observation):
    assert await observe(mw.Tool(tool, name="t"), ToolCall("t", arguments)) == observation


async def test_a_module_as_a_tool():
    lm = use([ToolCall("expert", {"question": "deep"}), {"answer": "42"}, FINISH])
    pred = await mw.ReAct(SIGNATURE, tools=[mw.Tool(qa(), name="expert")])("q")
    assert lm.requests[2].messages[-1]["content"] == '{"answer": "42"}'
    assert mw.details(pred).usage.requests == 3


async def test_a_timeout_is_an_observation():
    tool = mw.Tool(anyio.sleep_forever, name="slow", timeout=0.001)
    assert "TimeoutError: slow timed out" in await observe(tool, ToolCall("slow"))


@pytest.mark.parametrize("error", [mw.Abort("stop"), mw.AuthenticationError("key")])
async def test_abort_and_permanent_errors_pass_through(error):
    def stop():
        raise error

    use([OSLO, [ToolCall("stop"), OSLO]])
    with pytest.raises(type(error)) as caught:
        await mw.ReAct(SIGNATURE, tools=[weather, stop])("q")
    assert mw.details(caught.value).trajectory[0].observation == "Oslo: rain for 1"


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_calls_run_together_but_side_effects_alone_and_in_order(anyio_backend):
    log, both = [], {1: anyio.Event(), 2: anyio.Event()}

    async def read(n: int):
        both[n].set()
        await both[3 - n].wait()
        log.append("read")

    async def write(n: int):
        log.append(f"begin {n}")
        await anyio.wait_all_tasks_blocked()
        log.append(f"end {n}")

    calls = [ToolCall(name, {"n": n}) for name in ("read", "write") for n in (1, 2)]
    use([calls, FINISH])
    await mw.ReAct(SIGNATURE, tools=[read, mw.Tool(write, side_effects=True)])("q")
    assert log == ["read", "read", "begin 1", "end 1", "begin 2", "end 2"]


async def test_a_side_effect_once_begun_survives_task_cancel():
    begun, log = anyio.Event(), []

    async def refund():
        begun.set()
        await anyio.wait_all_tasks_blocked()
        log.append("refunded")

    use([[ToolCall("refund"), ToolCall("refund")]])
    task = asyncio.create_task(mw.ReAct(SIGNATURE, tools=[mw.Tool(refund, side_effects=True)])("q"))
    await begun.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert log == ["refunded"]


async def test_side_effects_are_refused_inside_several_attempts():
    lm, agent = use(FINISH), mw.ReAct(SIGNATURE, tools=[mw.Tool(weather, side_effects=True)])
    with pytest.raises(mw.ConfigurationError, match="'weather' has side effects"):
        mw.Refine(mw.BestOfN(agent, 1, as_number), 2, as_number)
    with pytest.raises(mw.ConfigurationError, match="'weather' has side effects"):
        await mw.BestOfN(lambda question: agent(question), 2, as_number)("q")
    assert lm.requests == []


def unreadable(connection: socket.socket):
    pass


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [weather, weather]}, "'weather' is taken"),
        ({"tools": [mw.Tool(weather, name="finish")]}, "'finish' is taken"),
        ({"tools": [lambda x: x]}, "'<lambda>' needs a name"),
        ({"tools": [unreadable]}, "'unreadable': 'connection' needs a type"),
        ({"tools": weather}, "must be a list"),
        ({"tools": ["weather"]}, "must be a function"),
        ({"max_iters": [weather]}, r"ReAct\(signature, tools=\[\.\.\.\]\)"),
        ({"max_iters": 0}, "max_iters"),
    ],
)
def test_bad_arguments(options, cause):
    with pytest.raises(mw.ConfigurationError, match=cause):
        mw.ReAct(SIGNATURE, **options)


async def test_an_overflow_trims_the_oldest_observations_first():
    pages = [ToolCall("page", {"letter": letter}) for letter in "abc"]
    lm = use([*pages, Fault("context_overflow"), FINISH])
    tool = mw.Tool(lambda letter: letter * 3000, name="page")
    pred = await mw.ReAct(SIGNATURE, tools=[tool])("q")
    a, b, c = (m["content"] for m in lm.requests[-1].messages if m["role"] == "tool")
    assert (a, b[:1501], c) == (
        "[trimmed: 0 of 3,000 characters shown]",
        "b" * 1500 + "\n",
        "c" * 3000,
    )
    assert mw.details(pred).trajectory[0].observation == "a" * 3000


async def test_an_overflow_that_trimming_cannot_mend_is_raised():
    use(lambda request: Fault("context_overflow") if request.index else ToolCall("page"))
    with pytest.raises(mw.ContextWindowError):
        await mw.ReAct(SIGNATURE, tools=[mw.Tool(lambda: "x" * 9000, name="page")])("q")


async def test_the_default_tool_searches_the_retriever():
    async def retriever(query, k):
        return [f"{query} {i}" for i in range(k)]

    lm = use([ToolCall("search", {"query": "sky"}), FINISH, FINISH])
    with mw.context(retriever=retriever):
        await mw.ReAct(SIGNATURE, num_results=2)("q")
        await mw.ReAct(SIGNATURE, tools=[])("q")
    assert '["sky 0", "sky 1"]' in lm.requests[1].messages[-1]["content"]
    assert [tool["function"]["name"] for tool in lm.requests[2].body["tools"]] == ["finish"]


async def test_with_no_retriever_it_warns_once_and_answers():
    use(FINISH)
    agent = mw.ReAct(SIGNATURE)
    with pytest.warns(UserWarning, match="no retriever"):
        await agent("q")
    assert (await agent("q")).answer == "done"


async def test_act_and_generate_signature():
    agent, output = mw.ReAct(SIGNATURE, tools=[weather]), {"tool": "weather", "args": {"city": "X"}}
    assert (await agent.act(output, 0), output["observation"]) == (None, "X: rain for 1")
    assert await agent.act({"tool": "finish", "args": {"answer": "blue"}}, 1) == "blue"
    assert list(agent._generate_signature(3)) == ["thought", "tool", "args"]
    assert list(agent._generate_signature(0)) == ["answer"]
    use(FINISH)
    assert (await agent.forward(question="q")).answer == "done"


def test_overrides_may_be_plain_or_async_on_either_face():
    class PlainAct(blocking.ReAct):
        def act(self, output, hop):
            answer = super().act(output, hop)
            return answer and f"{answer} at {hop}"

        def forward(self, **kwargs):
            return mw.Prediction(answer=super().forward(**kwargs).answer)

    class AsyncAct(blocking.ReAct):
        async def act(self, output, hop):
            answer = await super().act(output, hop)
            return answer and f"{answer} at {hop}"

    class Early(mw.ReAct):
        def act(self, output, hop):
            return "done at 1" if hop else super().act(output, hop)

    for kind in PlainAct, AsyncAct, Early:
        use([OSLO, FINISH])
        assert kind(SIGNATURE, tools=[weather]).sync("q").answer == "done at 1"


async def test_generate_signature_shapes_text_steps():
    class Planner(mw.ReAct):
        def _generate_signature(self, iters):
            return {
                "plan": mw.OutputField(desc=f"{iters} left"),
                **super()._generate_signature(iters),
            }

    lm = use([{"plan": "p", **step} for step in STEPS], tool_calling="text")
    await Planner(SIGNATURE, tools=[weather])("q")
    plans = [request.schema["properties"]["plan"]["description"] for request in lm.requests]
    assert plans == ["5 left", "4 left"]


PROSE = [
    "Write </think> to end.",
    'Send {"name":"Bob","args":[1]} now.',
    "The weather in that city is wet for 3 days.",
    "Today: weather (as of noon) is fine, so we can finish.",
    "I asked the `weather` tool, and it says rain.",
    "**weather**: rain",
    "weather",
]
CALLS_AS_TEXT = [
    'weather(city="Oslo")',
    "[weather(city='Oslo', days=2)]",
    'Let me look.\n```python\nprint(default_api.weather("Oslo"))\n```',
    "Thought: I need the forecast.\nAction: weather\nAction Input: Oslo",
    "Action: weather[Oslo]",
    "<weather><city>Oslo</city></weather>",
    "<weather/>",
    "<tool>weather</tool><args>Oslo</args>",
    '<use name="weather"><arg name="city">Oslo</arg></use>',
    'functions.weather:0{"city": "Oslo"}',
    "call:weather{city:<escape>Oslo<escape>}",
    '>>>weather\n{"city": "Oslo"}',
    '✿FUNCTION✿: weather\n✿ARGS✿: {"city": "Oslo"}',
    "- use: weather\n  with:\n    city: Oslo",
    "weather --city Oslo",
    "I will run {'name': 'weather', 'arguments': {}}",
    '我来查一下weather(city="Oslo")',
    'finish(answer="rain")',
]


def test_prose_that_only_mentions_markup_or_a_tool_is_the_answer():
    agent = blocking.ReAct(SIGNATURE, tools=[weather])
    use(PROSE)
    assert [agent("q").answer for _ in PROSE] == PROSE


def test_a_call_written_as_text_is_never_the_answer():
    agent = blocking.ReAct(SIGNATURE, tools=[weather])
    for text in CALLS_AS_TEXT:
        use([text, FINISH])
        assert agent("q").answer == "done"


def test_a_written_calls_arguments_are_not_taken_for_outputs_of_the_same_names():
    agent = blocking.ReAct("question -> city", tools=[weather])
    use(['weather({"city": "Oslo"})', '{"city": "see weather(city)"}'])
    assert agent("q").city == "see weather(city)"


def calls(*written):
    return [
        {"id": name, "function": {"name": name, "arguments": json.dumps(arguments)}}
        for name, arguments in written
    ]


def run_after(respx_mock, first, **options):
    """The files that an agent writes, its answer and its second request, after this first reply."""
    files = {}

    def write(path: str, content: str = ""):
        files[path] = content

    last = completion('{"thought": "", "tool": "finish", "args": {"answer": "done"}}')
    route = respx_mock.post(CHAT).mock(side_effect=[first, last])
    agent = mw.ReAct(SIGNATURE, tools=[write], lm=mw.LM("m", base_url=URL, **options))
    return files, agent.sync("q").answer, json.loads(route.calls.last.request.content)


WRITE = ("write", {"path": "a.txt"})


@pytest.mark.parametrize(
    ("first", "options"),
    [
        (completion(None, "length", tool_calls=calls(WRITE)), {}),
        (completion(None, "MAX_TOKENS", tool_calls=calls(WRITE)), {}),
        (completion("Both.", "length", tool_calls=calls(WRITE, ("write", {"path": "b"}))), {}),
        (completion(None, "length", tool_calls=calls(("finish", {"answer": "It is"}))), {}),
        (completion('{"name": "write", "arguments": {"path": "a.txt"}}', "length"), {}),
        (
            completion('{"thought": "", "tool": "write", "args": {"path": "a.txt"}}', "length"),
            {"tool_calling": "text"},
        ),
    ],
)
def test_no_call_of_a_reply_that_was_cut_off_runs(respx_mock, first, options):
    files, answer, body = run_after(respx_mock, first, **options)
    assert (files, answer) == ({}, "done")
    assert "cut off" in body["messages"][-1]["content"]
    assert not any(message.get("tool_calls") for message in body["messages"])


def test_only_a_known_normal_ending_makes_prose_the_answer(respx_mock):
    def answer(ending):
        return run_after(respx_mock, completion("It is", ending))[1]

    normal = [None, "stop", "STOP", "end_turn", "eos", "eos_token", "stop_sequence", "COMPLETE"]
    unknown = ["pause_turn", "RECITATION", "OTHER", "sensitive", "interrupted", "tool_calls"]
    assert {answer(ending) for ending in normal} == {"It is"}
    assert {answer(ending) for ending in unknown} == {"done"}


def photo(number: int):
    return mw.Image(b"\x89PNG\r\n\x1a\n" + bytes([number]))


def images_in(request):
    parts = [m["content"] for m in request.messages if isinstance(m["content"], list)]
    return [part["image_url"]["url"] for each in parts for part in each if "image_url" in part]


@pytest.mark.parametrize("tool_calling", ["native", "text"])
def test_the_newest_images_that_tools_return_are_shown(tool_calling):
    steps = [{"thought": "", "tool": "photo", "args": {"number": n}} for n in range(9)]
    lm = use([*steps, {"answer": "done"}], tool_calling=tool_calling)
    blocking.ReAct(SIGNATURE, 9, tools=[photo])("q")
    assert images_in(lm.requests[1]) == [photo(0).url]
    assert images_in(lm.requests[9]) == [photo(n).url for n in range(1, 9)]
    assert lm.requests[9].prompt.count("1 of its images or files cannot be shown") == 1


def test_a_model_that_takes_no_images_goes_on_without_them(caplog):
    def reply(request):
        if images_in(request):
            return Fault("bad_request", "Not multimodal.")
        return FINISH if request.index else ToolCall("photo", {"number": 1})

    lm = use(reply)
    assert blocking.ReAct(SIGNATURE, tools=[photo])("q").answer == "done"
    assert lm.requests[-1].messages[-1]["content"].endswith("cannot be shown]")
    assert "goes on without them" in caplog.text


def test_a_tools_image_survives_a_pause():
    agent = blocking.ReAct(SIGNATURE, tools=[photo, mw.Tool(weather, approval=True)])
    lm = use([ToolCall("photo", {"number": 1}), OSLO, FINISH])
    with pytest.raises(mw.Paused) as paused:
        agent("q")
    agent.resume(json.loads(json.dumps(paused.value.state)), {paused.value.calls[0].id: True})
    assert images_in(lm.requests[2]) == [photo(1).url]


async def test_finish_with_none_of_the_outputs_is_not_an_answer_of_none():
    use([ToolCall("finish", {"answer": "Paris"}), ToolCall("finish", {"a": "Paris"})])
    assert (await mw.ReAct("q -> a: str | None", tools=[])("q")).a == "Paris"


async def test_an_override_may_turn_an_answer_down():
    class Veto(mw.ReAct):
        async def act(self, output, hop):
            answer = await super().act(output, hop)
            return None if answer == "bad" else answer

    lm = use([ToolCall("finish", {"answer": "bad"}), FINISH])
    assert (await Veto(SIGNATURE, tools=[])("q")).answer == "done"
    assert "not accepted" in lm.requests[1].messages[-1]["content"]


async def test_pydantic_fields_as_parameter_defaults():
    def stay(city: str = pydantic.Field(description="where"), days: int = pydantic.Field(3, ge=1)):
        return days

    assert await observe(stay, ToolCall("stay", {"city": "x"})) == "3"
    assert "greater than or equal" in await observe(
        stay, ToolCall("stay", {"city": "x", "days": 0})
    )
    assert "city: the field is missing" in await observe(stay, ToolCall("stay"))


async def test_a_decorated_partial_still_hides_its_arguments():
    bound = functools.partial(weather, city="Oslo")
    logged = functools.wraps(bound)(lambda **kwargs: bound(**kwargs))
    assert await observe(logged, ToolCall("weather", {"city": "Rome"})) == "Oslo: rain for 1"


async def test_a_strategy_as_a_tool():
    lm = use([ToolCall("Vote", {"question": "deep"}), {"answer": "42"}, FINISH])
    await mw.ReAct(SIGNATURE, tools=[mw.Vote(qa(instructions="Ask an expert."), 1)])("q")
    offered = lm.requests[0].body["tools"][0]["function"]
    assert (offered["description"], offered["parameters"]["required"]) == (
        "Ask an expert.",
        ["question"],
    )


async def test_an_agent_takes_its_own_model_and_instructions():
    lm = FakeLM([ToolCall("finish", {"answer": "yes"})])
    agent = mw.ReAct("question -> answer", tools=[], instructions="Be curt.", lm=lm)
    assert (await agent("q")).answer == "yes"
    assert "Be curt." in lm.requests[0].messages[0]["content"]
