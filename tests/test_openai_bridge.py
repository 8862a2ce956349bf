import asyncio
import json
import threading

import anyio
import httpx
import openai
import pytest
from click.testing import CliRunner
from helpers import CHAT, URL, completion, failure, gather, qa

import manyways as mw
from manyways._cli.main import main
from manyways.testing import Fault, Simulator

HELLO = [{"role": "user", "content": "hi"}]
EVERY_WAY = pytest.mark.parametrize("way", ["chat", "chat stream", "responses", "responses stream"])


async def say(sdk, way, model="simulated", **options):
    """The text of a reply, got in one of the four ways."""
    options.update(model=model, stream="stream" in way)
    if way.startswith("chat"):
        reply = await sdk.chat.completions.create(**{"messages": HELLO} | options)
        if not options["stream"]:
            return reply.choices[0].message.content
        return "".join([chunk.choices[0].delta.content or "" async for chunk in reply])
    reply = await sdk.responses.create(**{"input": HELLO} | options)
    if not options["stream"]:
        return reply.output_text
    return "".join([e.delta async for e in reply if e.type == "response.output_text.delta"])


def agent(lm, way="chat", **options):
    sdk = lm.openai_client()

    async def answer(question):
        return await say(sdk, way, **{"model": lm.model} | options)

    return mw.lowlevel.as_module(answer)


def events(*texts, finish="stop"):
    chunks = [{"choices": [{"index": 0, "delta": {"content": text}}]} for text in texts]
    if finish:
        chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": finish}]})

    async def body():
        for chunk in chunks:
            data = f"data: {json.dumps(chunk)}\r\n\r\n".encode()
            yield data[:20]
            yield data[20:]

    return httpx.Response(200, content=body(), headers={"content-type": "text/event-stream"})


def test_an_sdk_clients_settings_are_adopted(respx_mock):
    route = respx_mock.post(CHAT, params={"v": "2"}).mock(completion())
    with openai.OpenAI(
        base_url=URL,
        api_key="k",
        organization="org",
        default_headers={"x-team": "a"},
        default_query={"v": "2"},
    ) as client:
        qa(lm=mw.LM.from_openai(client, "m")).sync("q")
    headers = route.calls[0].request.headers
    found = [headers[name] for name in ("authorization", "openai-organization", "x-team")]
    assert found == ["Bearer k", "org", "a"]


@pytest.mark.parametrize(
    ("login", "header", "value"),
    [
        ({"api_key": "k"}, "api-key", "k"),
        ({"azure_ad_token": "t"}, "authorization", "Bearer t"),
        ({"azure_ad_token_provider": lambda: "t"}, "authorization", "Bearer t"),
    ],
)
def test_an_azure_client(login, header, value, respx_mock):
    host = "https://r.openai.azure.com"
    url = f"{host}/openai/deployments/mine/chat/completions?api-version=2026-01-01"
    route = respx_mock.post(url).mock(completion())
    with openai.AzureOpenAI(azure_endpoint=host, api_version="2026-01-01", **login) as client:
        qa(lm=mw.LM.from_openai(client, "mine")).sync("q")
    assert route.calls[0].request.headers[header] == value


async def test_the_sdk_client_shares_the_limiter():
    def reply(request):
        in_flight.append(sum(r.status == "open" for r in sim.requests))
        return {"answer": "x"}

    async def through_sdk(stream):
        result = await sdk.chat.completions.create(model="m", messages=HELLO, stream=stream)
        return [chunk async for chunk in result] if stream else result.choices

    in_flight = []
    with Simulator(replies=reply, latency=0.01) as sim:
        lm = sim.lm(limits=mw.Limits(concurrency=1))
        async with lm.openai_client() as sdk:
            assert all(await gather(*map(through_sdk, [True, False] * 2), qa(lm=lm)("q")))
    assert in_flight == [1] * 5


async def test_the_sdk_client_takes_no_key_elsewhere(respx_mock, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not-for-this-server")
    route = respx_mock.post(CHAT).mock(completion())
    async with mw.LM("m", base_url=URL).openai_client() as sdk:
        await sdk.chat.completions.create(model="m", messages=HELLO)
    assert "authorization" not in route.calls[0].request.headers


@EVERY_WAY
async def test_a_request_is_counted_and_otherwise_unchanged(way):
    with Simulator(replies="Hello there.") as sim:
        pred = await agent(sim.lm(price=(1, 5), max_tokens=1), way, user="ann")("q")
    assert pred.answer == "Hello there."
    usage = mw.details(pred).usage
    assert (usage.requests, usage.unmetered, usage.cost) == (1, 0, pytest.approx(sim.bill))
    assert "simulated" in str(mw.waterfall(pred))
    expected = {"model": "simulated", "stream": "stream" in way, "user": "ann"}
    expected["messages" if "chat" in way else "input"] = HELLO
    if way == "chat stream":
        expected["stream_options"] = {"include_usage": True}
    assert sim.requests[0].body == mw.details(pred).calls[0].request == expected


@pytest.mark.parametrize("anyio_backend", ["trio"])
async def test_a_stream_on_trio(anyio_backend):
    with Simulator(replies="Hi.") as sim:
        pred = await agent(sim.lm(), "responses stream")("q")
    assert (pred.answer, mw.details(pred).calls[0].status) == ("Hi.", "completed")


async def test_a_caller_that_asks_for_a_streams_usage_gets_it():
    with Simulator(replies="Hi.") as sim:
        stream = (
            await sim.lm()
            .openai_client()
            .chat.completions.create(
                model="m", messages=HELLO, stream=True, stream_options={"include_usage": True}
            )
        )
        assert [chunk async for chunk in stream][-1].usage.total_tokens == sim.requests[0].tokens


async def test_a_server_that_refuses_what_we_add_gets_the_request_without_it():
    with Simulator(replies="Hi.", refuses=["stream_options", "temperature"]) as sim:
        best = mw.BestOfN(agent(sim.lm(), "chat stream"), 2, lambda *_: 1, 1, concurrency=1)
        with pytest.warns(UserWarning, match="default temperature"):
            assert (await best("q")).answer == "Hi."
    assert sim.requests[-1].body.keys() == {"model", "messages", "stream"}


async def test_headers_queries_and_other_routes_pass_through(respx_mock):
    chat = respx_mock.post(CHAT, params={"v": "2", "w": "3"})
    chat.mock(completion("ok", headers={"x-request-id": "r1", "set-cookie": "who=ann"}))
    embed = respx_mock.post(f"{URL}/embeddings").respond(json={"data": [{"embedding": [1.0]}]})
    sdk = mw.LM("m", base_url=f"{URL}?v=2", api_key="k").openai_client()
    for _ in range(2):
        reply = await sdk.chat.completions.create(
            model="m", messages=HELLO, extra_headers={"x-team": "a"}, extra_query={"w": "3"}
        )
    sent = chat.calls.last.request.headers
    assert (sent["x-team"], sent["authorization"], "cookie" in sent) == ("a", "Bearer k", False)
    assert reply._request_id == "r1"
    assert (await sdk.embeddings.create(model="e", input="x")).data[0].embedding == [1.0]
    assert embed.calls.last.request.headers["authorization"] == "Bearer k"


async def test_another_model_is_not_given_this_ones_price():
    with Simulator(replies="Hi.") as sim:
        other = agent(sim.lm(price=(1, 5)), model="larger")
        [call] = mw.details(await other("q")).calls
        assert (call.model, call.usage.cost, call.usage.unpriced) == ("larger", None, 1)
        with mw.context(budget=mw.Budget(cost=1)), pytest.raises(mw.ConfigurationError):
            await other("q")


@pytest.mark.parametrize(("own", "sent"), [({}, 0.7), ({"temperature": 0}, 0)])
async def test_an_attempts_temperature_applies_unless_the_request_has_its_own(own, sent):
    with Simulator(replies="Hi.") as sim:
        await mw.BestOfN(agent(sim.lm(), **own), 2, lambda *_: 0, temperature=0.7)("q")
    assert [request.body["temperature"] for request in sim.requests] == [sent, sent]


CALLED = [
    {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "done"},
]


@pytest.mark.parametrize(
    ("way", "options"),
    [
        ("chat", {}),
        ("chat", {"messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]}),
        ("responses", {"input": "hi"}),
        ("responses", {"input": [*HELLO, *CALLED]}),
    ],
)
async def test_a_hint_follows_the_users_last_turn(way, options):
    with Simulator(replies="Hi.") as sim:
        asked = agent(sim.lm(), way, **options)
        await mw.Refine(asked, 2, lambda *_: mw.Score(0, "Be formal."), 1)("q")
    first, second = sim.requests
    assert (first.prompt, len(first.messages)) == ("hi", len(second.messages))
    assert second.prompt.startswith("hi")
    assert second.prompt.count("Be formal.") == 1


@EVERY_WAY
async def test_a_budget_that_runs_out_is_ours_and_is_not_retried(way, caplog):
    caplog.set_level("INFO", "openai")
    with Simulator(replies="Hi.") as sim, mw.context(budget=mw.Budget(requests=1)):
        asked = agent(sim.lm(), way)
        await asked("q")
        with pytest.raises(mw.BudgetExceeded):
            await asked("q")
    assert (len(sim.requests), "Retrying" in caplog.text) == (1, False)


@EVERY_WAY
async def test_a_cap_holds_for_many_long_replies_at_once(way):
    long = "word " * 6000

    async def outcome():
        try:
            return (await asked("q")).answer
        except mw.BudgetExceeded:
            return None

    with Simulator(replies=long) as sim:
        asked = agent(sim.lm(price=(1, 5)), way)
        with mw.context(budget=mw.Budget(cost=0.2)):
            answers = await gather(*(outcome() for _ in range(5)))
    assert set(answers) == {long, None}
    assert sim.bill <= 0.2


@pytest.mark.parametrize("way", ["chat", "chat stream"])
async def test_a_reply_that_the_requests_own_limit_cuts_is_passed_on(way):
    with Simulator(replies="word " * 100) as sim, mw.context(budget=mw.Budget(tokens=5000)):
        pred = await agent(sim.lm(), way, max_completion_tokens=20)("q")
    assert 0 < len(pred.answer) < 500
    assert [request.body["max_completion_tokens"] for request in sim.requests] == [20]


async def test_a_flowing_stream_that_a_budget_cuts_ends_with_the_budgets_error(respx_mock):
    route = respx_mock.post(CHAT).mock(events("Half", finish="length"))
    with mw.context(budget=mw.Budget(tokens=100_000)), pytest.raises(mw.BudgetExceeded):
        await agent(mw.LM("m", base_url=URL), "chat stream")("q")
    assert route.call_count == 1


@pytest.mark.parametrize(
    ("way", "options"), [("chat", {"n": 3}), ("responses", {"background": True})]
)
async def test_a_request_that_no_limit_can_cap_is_refused(way, options):
    asked = agent(mw.LM("m", base_url=URL), way, **options)
    with mw.context(budget=mw.Budget(tokens=5000)), pytest.raises(mw.Error, match="cannot cap"):
        await asked("q")


@EVERY_WAY
async def test_the_providers_errors_are_the_sdks_and_each_try_is_counted(way):
    busy = Fault("rate_limit", retry_after=0)
    with Simulator(replies=[busy, "Hi.", busy, busy, Fault("no_credit")]) as sim:
        asked = agent(sim.lm(max_retries=1), way)
        assert mw.details(await asked("q")).usage.requests == 2
        with pytest.raises(openai.RateLimitError, match="Too many") as caught:
            await asked("q")
        assert mw.details(caught.value).usage.requests == 2
        with pytest.raises(mw.RateLimitError, match="no credit") as caught:  # No retry can fix it.
            await asked("q")
        assert mw.details(caught.value).usage.requests == 1
        assert isinstance(caught.value.__cause__, openai.RateLimitError)


async def test_a_lost_connection_a_refusal_and_an_echoed_key(respx_mock):
    key = "secret-key-of-ours"
    route = respx_mock.post(CHAT)
    route.side_effect = [
        httpx.ConnectError("no"),
        completion(None, refusal="No."),
        failure(401, key),
    ]
    asked = agent(mw.LM("m", base_url=URL, api_key=key, max_retries=0))
    with pytest.raises(openai.APIConnectionError, match="Cannot connect"):
        await asked("q")
    assert mw.details(await asked("q")).calls[0].status == "completed"
    with pytest.raises(mw.AuthenticationError, match="redacted") as caught:
        await asked("q")
    assert isinstance(caught.value.__cause__, openai.AuthenticationError)
    assert "redacted" in str(caught.value.__cause__)


async def test_a_stream_that_breaks_off_is_an_error_and_is_not_sent_again(respx_mock):
    route = respx_mock.post(CHAT).mock(events("Half", finish=None))
    with pytest.raises(openai.APIConnectionError, match="broke off"):
        await agent(mw.LM("m", base_url=URL), "chat stream")("q")
    assert route.call_count == 1


@pytest.mark.parametrize("budget", [None, mw.Budget(cost=1)])
async def test_a_stream_flows_before_it_ends_and_closing_it_hangs_up(budget):
    async def first_words(question):
        chat = lm.openai_client().chat.completions
        async with await chat.create(model=lm.model, messages=HELLO, stream=True) as stream:
            await anext(stream)
            return mw.Prediction(answer=sim.requests[0].status)

    with Simulator(replies="word " * 50, latency=600, sigma=0, first_token=0) as sim:
        lm = sim.lm(price=(1, 5))
        with mw.context(budget=budget):
            pred = await mw.lowlevel.as_module(first_words)("q")
        await sim.wait_for(lambda: sim.requests[0].status == "disconnected")
    [call] = mw.details(pred).calls
    assert (pred.answer, call.status, call.usage.estimated_cost > 0) == ("open", "cancelled", True)


async def test_a_stream_that_is_dropped_unread_gives_its_place_back():
    with Simulator(replies="Hi.") as sim:
        sdk = sim.lm(limits=mw.Limits(concurrency=1)).openai_client()
        dropped = await sdk.chat.completions.create(model="m", messages=HELLO, stream=True)
        assert await say(sdk, "chat") == "Hi."
        await dropped.close()


@pytest.mark.parametrize("way", ["chat", "responses stream"])
async def test_losers_are_cancelled(way):
    async def reply(request):
        await sim.wait_for(lambda: len(sim.requests) == 3)
        return "Hi." if request.index == 0 else await anyio.sleep_forever()

    with Simulator(replies=reply) as sim:
        pred = await mw.BestOfN(agent(sim.lm(), way), 3, lambda *_: 1, 1)("q")
        await sim.wait_for(lambda: all(request.status != "open" for request in sim.requests))
    usage = mw.details(pred).usage
    assert (usage.requests, usage.unmetered) == (3, 2)


async def test_an_agent_on_its_own_loop_sends_nothing_once_its_call_is_cancelled():
    asked, cancelled, ended = threading.Event(), threading.Event(), threading.Event()

    def in_a_thread(question):
        try:
            asyncio.run(say(sdk, "chat"))
            asked.set()
            cancelled.wait()
            asyncio.run(say(sdk, "chat"))
        finally:
            ended.set()

    with Simulator(replies="Hi.") as sim:
        sdk = sim.lm().openai_client()
        async with anyio.create_task_group() as group:
            group.start_soon(mw.lowlevel.as_module(in_a_thread).acall, "q")
            await anyio.to_thread.run_sync(asked.wait)
            group.cancel_scope.cancel()
        cancelled.set()
        await anyio.to_thread.run_sync(ended.wait)
    assert len(sim.requests) == 1


async def test_tenants_take_turns():
    async def ask(tenant):
        with mw.context(tenant=tenant):
            await say(sdk, "chat", user=tenant)

    with Simulator(replies="Hi.") as sim:
        sdk = sim.lm(limits=mw.Limits(concurrency=1)).openai_client()
        await ask("first")
        await gather(*map(ask, "aaaab"))
    assert [request.body["user"] for request in sim.requests[1:]] == list("aabaa")


async def test_a_models_own_words_do_not_pass_for_a_streams_end_or_its_usage(respx_mock):
    texts = ['"finish_reason": "stop"', '"usage": {}', "data: [DONE]", "\u2028é"]
    respx_mock.post(CHAT).mock(events(*texts))
    assert (await agent(mw.LM("m", base_url=URL), "chat stream")("q")).answer == "".join(texts)


async def test_a_model_that_is_built_on_the_client_is_counted_and_steered_once():
    class Own:
        description = mw.lowlevel.ModelDescription(name="own")

        async def complete(self, request):
            turns = [{"role": "user", "content": request.messages[-1].text}]
            return mw.lowlevel.Reply(text=await say(sdk, "chat", messages=turns))

    with Simulator(replies='{"answer": "x"}') as sim:
        sdk = sim.lm().openai_client()
        pred = await mw.Refine(qa(lm=Own()), 2, lambda *_: mw.Score(0, "Be formal."), 1)("q")
    assert mw.details(pred).usage.requests == 2
    assert sim.requests[1].prompt.count("Be formal.") == 1


async def test_refine_writes_advice_for_an_agent_from_a_plain_reward():
    def reply(request):
        if request.schema:
            return dict.fromkeys(request.schema["properties"], "Be formal.")
        return "Good day." if "Be formal." in request.prompt else "Hi."

    with Simulator(replies=reply) as sim, mw.context(lm=sim.lm()):
        refine = mw.Refine(agent(sim.lm()), 2, lambda _, pred: pred.answer == "Good day.", 1)
        assert (await refine("q")).answer == "Good day."


async def test_a_strategys_model_does_not_redirect_the_client_and_says_so():
    with Simulator(replies="Hi.") as sim:
        best = mw.BestOfN(agent(sim.lm()), 2, lambda *_: 0, lm=mw.LM("other", base_url=URL))
        with pytest.warns(UserWarning, match="lm"):
            await best("q")
    assert [request.body["model"] for request in sim.requests] == ["simulated"] * 2


def in_a_framework(lm, way="chat"):
    sdk = lm.openai_client()

    async def answer(question):
        try:
            return await say(sdk, way)
        except openai.APIError as error:
            raise RuntimeError("The framework's own error.") from error

    return answer


async def served(module, *turns):
    transport = httpx.ASGITransport(mw.asgi({"m": module}))
    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        return await client.post("/v1/chat/completions", json={"model": "m", "messages": turns})


@pytest.mark.parametrize("asked", ["hi", "Say hi in a word."])
@pytest.mark.parametrize("way", ["chat", "responses stream"])
async def test_a_served_agent_gets_the_clients_system_message_and_earlier_turns(way, asked):
    own = [{"role": "user", "content": asked}]
    options = {"messages": own}
    if way != "chat":
        own += [{"type": "reasoning", "summary": []}, *CALLED]
        options = {"input": own, "instructions": "Be kind."}
    earlier = [{"role": "user", "content": "I am Ann."}, {"role": "assistant", "content": "OK"}]
    system = {"role": "system", "content": "Use French."}
    with Simulator(replies="Salut.") as sim:
        await served(agent(sim.lm(), way, **options), system, *earlier, *HELLO)
    body = sim.requests[0].body
    told = {"role": "user", "content": f"<instructions>\nUse French.\n</instructions>\n\n{asked}"}
    assert (body.get("messages") or body["input"]) == [*earlier, told, *own[1:]]
    assert body.get("instructions") == options.get("instructions")


@pytest.mark.parametrize(
    ("fault", "status"),
    [("rate_limit", 429), ("bad_key", 502), ("context_overflow", 400), ("disconnect", 502)],
)
@pytest.mark.parametrize("way", ["chat", "responses stream"])
async def test_a_served_agents_provider_error_has_its_own_status(way, fault, status):
    with Simulator(replies=Fault(fault, retry_after=0)) as sim:
        asked = in_a_framework(sim.lm(max_retries=0), way)
        assert (await served(asked, *HELLO)).status_code == status


@pytest.mark.parametrize(
    ("fault", "kind"), [("bad_key", mw.AuthenticationError), ("no_credit", mw.RateLimitError)]
)
async def test_an_error_that_no_retry_can_fix_stops_a_batch_of_a_frameworks_agent(fault, kind):
    with Simulator(replies=Fault(fault)) as sim:
        best = mw.BestOfN(in_a_framework(sim.lm()), 3, lambda *_: 1, 1, concurrency=1)
        with pytest.raises(kind):
            await mw.batch(best, [{"question": "q"}] * 5, concurrency=1)
    assert len(sim.requests) == 1


async def test_what_an_agent_spends_elsewhere_is_added_to_its_requests():
    async def searching(question):
        mw.record_cost(0.01)
        return await say(sdk, "chat")

    with Simulator(replies="Hi.") as sim:
        sdk = sim.lm(price=(1, 5)).openai_client()
        usage = mw.details(await mw.BestOfN(searching, 2, lambda *_: 0)("q")).usage
    assert (usage.requests, usage.unmetered) == (2, 0)
    assert usage.cost == pytest.approx(sim.bill + 0.02)


async def test_a_batch_waits_out_an_outage_and_its_test_request_calls_no_tool():
    down = Fault("server_error", retry_after=0)
    tools = [{"type": "function", "name": "f", "parameters": {}}]
    with Simulator(replies=["A", down, down, "B"]) as sim:
        asked = agent(sim.lm(max_retries=0), "responses stream", tools=tools, conversation="c")
        results = await mw.batch(asked, [{"question": "a"}, {"question": "b"}], concurrency=1)
    assert [result.prediction.answer for result in results] == ["A", "B"]
    test = sim.requests[2].body
    assert (test["tool_choice"], "conversation" in test) == ("none", False)


async def test_another_route_counts_as_a_request_of_unknown_cost(respx_mock):
    async def embed(question):
        return (await sdk.embeddings.create(model="e", input=question)).data

    route = respx_mock.post(f"{URL}/embeddings").respond(json={"data": [{"embedding": [1.0]}]})
    sdk = mw.LM("m", base_url=URL, price=(1, 5)).openai_client()
    with mw.context(budget=mw.Budget(requests=2, cost=1)):
        pred = await mw.BestOfN(embed, 4, lambda *_: 0, concurrency=1)("q")
    assert (route.call_count, mw.details(pred).usage) == (2, mw.Usage(requests=2, unmetered=2))


HIDDEN_MODEL = """
import manyways as mw

sdk = mw.LM("vllm/m", base_url="{url}").openai_client()

async def answer(question):
    return (await sdk.chat.completions.create(model="m", messages={messages})).id
"""


@pytest.mark.parametrize(
    ("given", "most", "words"),
    [
        ("--rpm 1 --budget-seconds 1", 1, "The budget ran out"),
        ("--cache c.db", 0, "--cache does nothing"),
        ("--batch-api", 0, "--batch-api does nothing"),
    ],
)
def test_a_commands_option_reaches_the_client_or_is_refused(
    given, most, words, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("question\na\nb\nc\nd\n")
    with Simulator(replies="Hi.") as sim:
        (tmp_path / "agent_job.py").write_text(HIDDEN_MODEL.format(url=sim.url, messages=HELLO))
        options = f"agent_job.py:answer rows.csv -o out.jsonl {given}"
        said = CliRunner().invoke(main, ["batch", *options.split()]).output
    assert len(sim.requests) <= most
    assert words in said
