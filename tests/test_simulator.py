"""The three wire formats over real sockets, read by our own connection and by providers' SDKs."""

import anthropic
import anyio
import openai
import pytest
from helpers import passes, qa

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
    asked = {"model": "m", "messages": HELLO, "max_tokens": 9}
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
