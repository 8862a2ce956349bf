"""Real agents of other frameworks, given nothing of ours but `lm.openai_client()`."""

import json

import pytest

import manyways as mw
from manyways.testing import Simulator, ToolCall

# The frameworks take seconds to import, so one worker takes all the tests that use them.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("frameworks")]


async def stock(item: str) -> str:
    """How many are in stock."""
    return "12"


def with_pydantic_ai(lm, api, streamed):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    kind = OpenAIChatModel if api == "chat" else OpenAIResponsesModel
    Agent.instrument_all(False)
    agent = Agent(
        kind(lm.model, provider=OpenAIProvider(openai_client=lm.openai_client())), tools=[stock]
    )

    async def answer(question):
        if not streamed:
            return (await agent.run(question)).output
        async with agent.run_stream(question) as run:
            return await run.get_output()

    return answer


def with_agents_sdk(lm, api, streamed):
    import agents

    agents.set_tracing_disabled(True)
    kind = agents.OpenAIChatCompletionsModel if api == "chat" else agents.OpenAIResponsesModel
    model = kind(lm.model, lm.openai_client())
    agent = agents.Agent("clerk", model=model, tools=[agents.function_tool(stock)])

    async def answer(question):
        if not streamed:
            return (await agents.Runner.run(agent, question)).final_output
        run = agents.Runner.run_streamed(agent, question)
        async for _ in run.stream_events():
            pass
        return run.final_output

    return answer


def clerk(request):
    """Looks the item up, and then answers in words only if it has been told to."""
    if '"12"' not in json.dumps(request.messages):
        return ToolCall("stock", {"item": "nails"})
    return "twelve" if "in words" in request.prompt else "12"


@pytest.fixture
def sim():
    with Simulator(replies=clerk) as running:
        yield running


@pytest.fixture(
    params=[
        (build, api, streamed)
        for build in (with_pydantic_ai, with_agents_sdk)
        for api in ("chat", "responses")
        for streamed in (False, True)
    ],
    ids=lambda p: f"{p[0].__name__}-{p[1]}{'-streamed' * p[2]}",
)
def agent(request, sim):
    build, api, streamed = request.param
    return build(sim.lm(price=(1, 5)), api, streamed)


async def test_best_of_n_counts_every_request_and_sets_the_temperature(agent, sim):
    pred = await mw.BestOfN(agent, 3, lambda *_: 0, temperature=0.7)("How many nails?")
    found = mw.details(pred)
    assert (pred.answer, [attempt.usage.requests for attempt in found.attempts]) == ("12", [2] * 3)
    assert (found.usage.cost, found.usage.unmetered) == (pytest.approx(sim.bill), 0)
    assert {request.body["temperature"] for request in sim.requests} == {0.7}


async def test_refines_feedback_reaches_every_step(agent, sim):
    def in_words(args, pred):
        return mw.Score(pred.answer.isalpha(), "Answer in words.")

    assert (await mw.Refine(agent, 3, in_words, 1)("How many nails?")).answer == "twelve"
    assert [request.prompt.count("in words") for request in sim.requests] == [0, 0, 1, 1]


async def test_a_budget_that_runs_out_comes_back_as_ours(agent, sim):
    with mw.context(budget=mw.Budget(requests=1)), pytest.raises(mw.BudgetExceeded):
        await mw.BestOfN(agent, 8, lambda *_: 0)("How many nails?")
    assert len(sim.requests) == 1
    with mw.context(budget=mw.Budget(cost=0.001)):
        pred = await mw.BestOfN(agent, 8, lambda *_: 0, concurrency=1)("How many nails?")
    assert (pred.answer, mw.details(pred).stop_reason) == ("12", "budget")
    assert mw.details(pred).usage.cost <= 0.001


async def test_tune_knows_what_the_agent_costs(agent, sim):
    rows = [{"question": f"How many nails in box {n}?", "truth": "12"} for n in range(2)]
    pool = await mw.sample(agent, rows, N=2)
    report = await mw.tune(pool, lambda row, pred: pred.answer == row["truth"])
    assert report.best().cost == pytest.approx(sim.bill / 4)
