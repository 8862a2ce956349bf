"""A budget's caps on cost and tokens hold, whatever the replies' lengths."""

import json

import anyio
import httpx
import pytest
from helpers import (
    CHAT,
    URL,
    Stopwatch,
    as_number,
    completion,
    failure,
    qa,
    use,
    virtual_clock,  # noqa: F401
)

import manyways as mw
from manyways import lowlevel
from manyways.testing import FakeLM, Fault

PRICE = (1, 10)


def writes(tokens, **options):
    async def reply(request):
        await anyio.sleep(1)
        return {"answer": "word" * (tokens(request) if callable(tokens) else tokens)}

    return use(reply, price=PRICE, **options)


def rows(count):
    return [{"question": f"q{number}"} for number in range(count)]


def cost(results):
    return sum(result.usage.cost or 0 for result in results)


@pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])
@pytest.mark.parametrize("options", [{}, {"max_tokens": 8000}])
async def test_a_batch_spends_nearly_all_of_its_cap_and_no_more(api, options):
    writes(1500, api=api, **options)
    with mw.context(budget=mw.Budget(cost=0.5)):
        results = await mw.batch(qa(), rows(64))
    assert 0.95 * 0.5 < cost(results) <= 0.5
    assert {type(result.error) for result in results} == {type(None), mw.BudgetExceeded}


async def test_a_cap_far_above_the_need_costs_no_time_and_cuts_no_reply():
    spent = []
    for cap in None, 5:
        lm, clock = writes(lambda r: 9000 if r.index == 70 else 300), Stopwatch()
        with mw.context(budget=mw.Budget(cost=cap and cap * 10)):
            await mw.batch(qa(), rows(128))
        spent.append((clock(), len(lm.requests)))
    assert spent == [(2, 128)] * 2


async def test_a_reply_that_only_the_budgets_limit_cut_is_asked_for_again_with_more_room():
    lm = writes(lambda request: 3000 if "long" in request.prompt else 5, cache=True)
    with mw.context(budget=mw.Budget(tokens=9000)):
        await mw.batch(qa(), rows(30))
        pred = await qa()("long")
    first, *_, last = [call.request["max_tokens"] for call in mw.details(pred).calls]
    assert (len(pred.answer), first < 3000 < last) == (12_000, True)
    assert (await qa()("long"), lm.requests[-1].body["max_tokens"]) == (pred, last)


@pytest.mark.parametrize("module", [qa(), mw.Chat(), mw.ReAct("question -> answer", tools=[])])
async def test_a_reply_that_the_cap_cannot_pay_for_is_no_answer_and_no_parse_error(module):
    writes(3000)
    with mw.context(budget=mw.Budget(tokens=1000)), pytest.raises(mw.BudgetExceeded) as caught:
        await module("q")
    usage = mw.details(caught.value).usage
    assert 500 < usage.prompt_tokens + usage.completion_tokens <= 1000


async def test_the_users_own_max_tokens_is_kept_and_still_cuts():
    lm = writes(3000, max_tokens=100)
    with mw.context(budget=mw.Budget(cost=1)), pytest.raises(mw.ParseError):
        await qa()("q")
    assert {request.body["max_tokens"] for request in lm.requests} == {100}


@pytest.mark.parametrize(
    ("refusal", "refusals"),
    [
        ("max_tokens is too large: {}. This model supports at most 16384 completion tokens.", 1),
        ("This model's maximum context length is 16384 tokens. However, you requested {}.", 1),
        ("Invalid max_tokens value: {}", 3),
    ],
)
async def test_a_limit_that_the_model_does_not_allow_is_left_out(refusal, refusals, respx_mock):
    def answer(request):
        limit = json.loads(request.content).get("max_tokens", 0)
        return failure(400, refusal.format(limit)) if limit > 16384 else completion()

    route = respx_mock.post(CHAT).mock(side_effect=answer)
    with mw.context(lm=mw.LM("m", base_url=URL), budget=mw.Budget(tokens=200_000)):
        assert [(await qa()("q")).answer for _ in range(3)] == ["ok"] * 3
    assert route.call_count == 3 + refusals


async def test_a_gateway_that_wants_the_newer_name_for_the_limit_gets_it(respx_mock):
    refused = failure(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'.")
    route = respx_mock.post(CHAT).mock(side_effect=[refused, completion()])
    with mw.context(lm=mw.LM("m", base_url=URL), budget=mw.Budget(tokens=9000)):
        await qa()("q")
    assert json.loads(route.calls.last.request.content)["max_completion_tokens"] < 9000


async def test_prompts_with_far_more_tokens_than_guessed_do_not_add_up_past_the_cap():
    async def answer(request):
        await anyio.sleep(1)
        return completion(usage={"prompt_tokens": 3000, "completion_tokens": 5})

    client = httpx.AsyncClient(transport=httpx.MockTransport(answer))
    lm = mw.LM("m", base_url=URL, http_client=client, max_tokens=5)
    with mw.context(lm=lm, budget=mw.Budget(tokens=30_000)):
        results = await mw.batch(qa(), [{"question": "7" * 3000}] * 64)
    assert sum(result.usage.prompt_tokens for result in results) == 27_000


async def test_requests_that_were_lost_or_cancelled_may_be_billed_in_full():
    async def reply(request):
        await anyio.sleep(1 + request.body["seed"])
        return Fault("disconnect") if request.index % 5 == 4 else {"answer": "1"}

    lm = use(reply, seed=0)
    with mw.context(budget=mw.Budget(tokens=50_000)), pytest.raises(mw.BudgetExceeded):  # noqa: PT012
        while True:
            await mw.BestOfN(qa(), 4, as_number, 1)("q")
    worst = [request.tokens or request.body["max_tokens"] for request in lm.requests]
    assert 25_000 < sum(worst) <= 50_000


class Own:
    def __init__(self, inner=None):
        self.description, self.inner = lowlevel.ModelDescription(name="own", price=PRICE), inner

    async def complete(self, request):
        if self.inner:
            return await self.inner.complete(request)
        written = min(5000, request.params.get("max_tokens", 5000))
        tokens = lowlevel.Tokens(prompt=50, completion=written)
        return lowlevel.Reply(text='{"answer": "a"}', tokens=tokens, cut_off=written < 5000)


async def test_a_users_own_model_is_given_the_limit_too():
    with mw.context(lm=Own(), budget=mw.Budget(cost=0.2)):
        results = await mw.batch(qa(), rows(20))
    assert 0.15 < cost(results) <= 0.2
    assert {type(result.error) for result in results} == {type(None), mw.BudgetExceeded}


async def test_a_limit_does_not_reach_the_cache_of_a_model_inside_a_users():
    inner = FakeLM([{"answer": "a"}], cache=True, price=PRICE)
    for cap in 0.1, 0.2:
        with mw.context(lm=Own(inner), budget=mw.Budget(cost=cap)):
            assert (await qa()("q")).answer == "a"


async def test_a_limit_stays_low_where_the_provider_counts_it_against_a_rate(respx_mock):
    headers = {"x-ratelimit-limit-tokens": "200000", "x-ratelimit-remaining-tokens": "200000"}
    usage = {"prompt_tokens": 50, "completion_tokens": 100}
    route = respx_mock.post(CHAT).mock(
        side_effect=lambda _: completion(usage=usage, headers=headers)
    )
    with mw.context(lm=mw.LM("m", base_url=URL), budget=mw.Budget(tokens=200_000)):
        for _ in range(30):
            await qa()("q")
    assert json.loads(route.calls.last.request.content)["max_tokens"] == 200
