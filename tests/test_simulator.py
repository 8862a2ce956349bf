"""The three wire formats over real sockets, read by our own connection and by providers' SDKs."""

import gc
from functools import partial

import anthropic
import anyio
import openai
import pytest
from helpers import passes, qa, server_tls

import manyways as mw
from manyways.testing import Fault, Simulator, ToolCall

APIS = pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])
STREAMS = pytest.mark.parametrize("stream", [False, True])
HELLO = [{"role": "user", "content": "Hello"}]
LONG = "A reply that takes several events to arrive."


@APIS
@STREAMS
async def test_an_agent_and_a_retry_in_each_format(api, stream):
    def double(number: int) -> int:
        return 2 * number

    script = [Fault("overloaded", retry_after=0), ToolCall("double", {"number": 21}), {"a": LONG}]
    with Simulator(replies=script) as sim:
        pred = await mw.ReAct("q -> a", tools=[double], lm=sim.lm(api=api, stream=stream))("Why?")
        assert sim.connections == 1
    details = mw.details(pred)
    assert (pred.a, details.trajectory[0].observation) == (LONG, "42")
    assert [(request.api, request.prompt) for request in sim.requests] == [(api, "q: Why?")] * 3
    assert "42" in str(sim.requests[2].messages[-1])
    usage = details.usage
    assert usage.prompt_tokens + usage.completion_tokens == sum(r.tokens for r in sim.requests)


@APIS
@STREAMS
async def test_losers_hang_up_in_each_format(api, stream):
    async def reply(request):
        if request.index:
            await anyio.sleep_forever()
        await sim.wait_for(lambda: len(sim.requests) == 4)
        return {"answer": "pass"}

    with Simulator(replies=reply) as sim:
        await mw.BestOfN(qa(), 4, passes, 1, lm=sim.lm(api=api, stream=stream))("q")
        await sim.wait_for(lambda: [r.status for r in sim.requests].count("disconnected") == 3)


@APIS
async def test_made_up_replies_fit_the_schema_and_arrive_as_deltas(api):
    with Simulator() as sim:
        module = mw.ChainOfThought("q -> a: int, ok: bool", lm=sim.lm(api=api))
        async with mw.stream(module, "q") as events:
            seen = [event async for event in events]
        assert (await mw.ReAct("q -> a", tools=[], lm=sim.lm(api=api))("q")).a == "pass"
    text = "".join(event.text for event in seen if event.type == "text_delta")
    assert text == '{"reasoning": "pass", "a": 1, "ok": true}'


def test_openais_sdk_reads_both_of_its_formats():
    script = [LONG, LONG, LONG, ToolCall("look", {"for": LONG})]
    with Simulator(replies=script) as sim, openai.OpenAI(base_url=sim.url, api_key="k") as sdk:
        with sdk.chat.completions.stream(model="m", messages=HELLO) as chunks:
            assert chunks.get_final_completion().choices[0].message.content == LONG
        plain = sdk.responses.create(model="m", input="Hello")
        assert type(plain).model_validate(plain.to_dict()).output_text == LONG
        with sdk.responses.stream(model="m", input=HELLO) as events:
            assert events.get_final_response().output_text == LONG
        with sdk.responses.stream(model="m", input=HELLO) as events:
            assert LONG in events.get_final_response().output[0].arguments


def test_anthropics_sdk_reads_its_format():
    asked = {"model": "m", "messages": HELLO, "max_tokens": 99}
    with (
        Simulator(replies=[LONG, LONG, ToolCall("look", {"for": LONG})]) as sim,
        anthropic.Anthropic(base_url=sim.url.removesuffix("/v1"), api_key="k") as sdk,
    ):
        plain = sdk.messages.create(**asked)
        assert type(plain).model_validate(plain.to_dict()).content[0].text == LONG
        with sdk.messages.stream(**asked) as events:
            assert events.get_final_text() == LONG
        with sdk.messages.stream(**asked) as events:
            assert events.get_final_message().content[0].input == {"for": LONG}


@APIS
@pytest.mark.parametrize(("cache", "first"), [("marked", 1.25), ("automatic", 1)])
async def test_the_bill_for_a_shared_prompt_is_one_write_and_then_reads(api, cache, first):
    with Simulator(prompt_cache=cache, pass_rate=0) as sim:
        best = mw.BestOfN(qa(), 8, passes, 1, lm=sim.lm(api=api, price=(1, 5, 0.1)))
        usage = mw.details(await best("word " * 20_000)).usage
    assert sim.bill == pytest.approx(0.025 * (first + 0.7), rel=0.04)
    assert usage.cost == pytest.approx(sim.bill)


async def test_cancelled_tls_connections_are_replaced_and_then_closed(tmp_path, monkeypatch):
    async def reply(request):
        if request.body["seed"]:
            await anyio.sleep_forever()
        await sim.wait_for(lambda: len(sim.requests) % 4 == 0)
        return {"answer": "pass"}

    def settled(cancelled):
        gone = [request.status for request in sim.requests].count("disconnected")
        return gone == cancelled and sim.connections >= 4

    with Simulator(replies=reply, tls=server_tls(tmp_path, monkeypatch)) as sim:
        async with sim.lm(seed=0, max_retries=0) as lm:
            for calls in 1, 2, 3:
                await mw.BestOfN(qa(), 4, passes, 1, lm=lm)("q")
                await sim.wait_for(partial(settled, 3 * calls))
                assert sim.connections <= 9
        await sim.wait_for(lambda: sim.connections == 0)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_no_spare_connection_outlives_its_loop(backend, tmp_path, monkeypatch):
    with Simulator(latency=0.02, tls=server_tls(tmp_path, monkeypatch)) as sim:
        best = mw.BestOfN(qa(), 8, passes, 1, lm=sim.lm())
        anyio.run(best.acall, "q", backend=backend)
        anyio.run(sim.wait_for, lambda: sim.connections == 0)
    gc.collect()  # a socket or a task that was left to the collector would warn
