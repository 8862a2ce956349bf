"""Cache marks, the request that goes first, and the bill."""

import json

import anyio
import httpx
import pytest
from helpers import (
    URL,
    Stopwatch,
    as_number,
    completion,
    failure,
    gather,
    passes,
    qa,
    virtual_clock,  # noqa: F401
)
from wire_samples import check_request, response

import manyways as mw
from manyways.testing import FakeLM

LONG = "Every word of this is sent again. " * 200
ANSWER = '{"answer": "0"}'
HOSTED = [
    ("anthropic/claude-sonnet-5-5", "anthropic", {}),
    ("gpt-6-luna", "responses", {}),
    ("gpt-6-luna", "chat", {"api": "chat"}),
    ("openrouter/anthropic/claude-sonnet-5.5", "chat", {}),
]


def hosted(model, respond, **options):
    """The bodies that a model is sent."""

    async def handle(request):
        bodies.append(body := json.loads(request.content))
        answer = respond(body)
        return answer if isinstance(answer, httpx.Response) else await answer

    bodies, client = [], httpx.AsyncClient(transport=httpx.MockTransport(handle))
    mw.configure(lm=mw.LM(model, api_key="k", http_client=client, **options))
    return bodies


def marked(value):
    """The text of each block that has a mark, shortened to its end."""
    if isinstance(value, dict) and value.keys() & {"cache_control", "prompt_cache_breakpoint"}:
        return [str(value.get("text") or value.get("content"))[-12:]]
    members = (
        value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    )
    return [text for member in members for text in marked(member)]


@pytest.mark.parametrize(("model", "api", "options"), HOSTED)
class TestMarks:
    def serve(self, model, api, options, calls=()):
        calls = list(calls)

        def respond(body):
            if model.split("/")[0] != "openrouter":
                check_request(api, body)
            return response(api, False, **{"call": calls.pop(0)} if calls else {"text": ANSWER})

        return hosted(model, respond, **options)

    async def test_instructions_are_marked_and_a_plain_calls_input_is_not(
        self, model, api, options
    ):
        bodies = self.serve(model, api, options)
        await qa(instructions=LONG)(f"{LONG} the question")
        await qa()(LONG)
        assert list(map(marked, bodies)) == [["wer (string)"], []]
        # Without this, OpenAI writes the whole prompt at a surcharge.
        assert ("prompt_cache_options" in bodies[1]) == model.startswith("gpt")

    async def test_a_shared_input_is_marked_and_a_hint_comes_after_it(self, model, api, options):
        async def reward(args, pred):
            await qa()(f"{LONG} for the judge")
            return mw.Score(0, "Try harder.")

        bodies = self.serve(model, api, options)
        await mw.Refine(qa(), 2, reward, 1, temperature=None)(f"{LONG}the question")
        assert list(map(marked, bodies)) == [["the question"], []] * 2
        assert json.dumps(bodies[2]).index("the question") < json.dumps(bodies[2]).index("harder")

    async def test_an_agents_steps_are_marked_within_the_limit(self, model, api, options):
        def look(step: int):
            return f"page {step}"

        calls = [("look", f'{{"step": {n}}}') for n in range(6)] + [("finish", ANSWER)]
        bodies = self.serve(model, api, options, calls)
        await mw.ReAct("q -> answer", 9, tools=[look], instructions=LONG)("q")
        turns = [body.get("messages") or body["input"] for body in bodies]
        assert marked(turns[1])[-2:] == ["q: q", "page 0"]
        assert marked(turns[-1])[-3:] == ["page 3", "page 4", "page 5"]
        assert len(marked(bodies[-1])) == (8 if model.startswith("gpt") else 4)

    async def test_a_history_is_marked(self, model, api, options):
        bodies = self.serve(model, api, options)
        turns = [{"role": "user", "content": f"{LONG}first asked"}]
        turns.append({"role": "assistant", "content": "first answer"})
        await mw.Predict("history: History, q -> answer")(turns, "next")
        assert marked(bodies[0]) == [" first asked" if api == "responses" else "first answer"]

    async def test_short_prompts_and_the_off_switch_send_what_they_did(self, model, api, options):
        sent = []
        for setting, question in ("auto", "short"), (False, "short"), (False, LONG):
            sent.append(self.serve(model, api, options | {"prompt_cache": setting}))
            await mw.Refine(qa(), 2, lambda args, pred: mw.Score(0, "Again."), 1, temperature=None)(
                question
            )
        assert sent[0] == sent[1]
        assert ("cache" in json.dumps(sent[2]), "stream" in sent[2][0]) == (False, False)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("m", {"base_url": URL}),
        ("gpt-5.4", {"api": "chat"}),
        ("groq/m", {}),
        ("openrouter/m", {"cache_control": {"type": "ephemeral"}}),
    ],
)
async def test_others_get_no_marks(model, options):
    bodies = hosted(model, lambda body: completion(), **options)
    await qa(instructions=LONG)("q")
    assert (marked(bodies[0]["messages"]), "prompt_cache_options" in bodies[0]) == ([], False)


@pytest.mark.parametrize(
    ("refused", "words"),
    [
        ("cache_control", "Unknown field cache_control"),
        ('"stream"', "Bad request"),
    ],
)
async def test_a_refusal_of_marks_or_of_a_stream_is_remembered(refused, words):
    def respond(body):
        return failure(400, words) if refused in json.dumps(body) else completion(ANSWER)

    bodies = hosted("openrouter/m", respond)
    await qa(instructions=LONG)("q")
    await mw.BestOfN(qa(), 2, as_number, 1)(LONG)
    assert [refused in json.dumps(body) for body in bodies] == [True, False, False, False]


async def test_our_own_cache_does_not_see_marks(tmp_path):
    sent = []
    for setting in False, "auto":
        options = {"prompt_cache": setting, "cache": tmp_path / "cache"}
        sent.append(hosted("openrouter/m", lambda body: completion(ANSWER), **options))
        await mw.Refine(qa(), 2, lambda args, pred: mw.Score(0, "Again."), 1)(LONG)
    assert list(map(len, sent)) == [2, 0]


@pytest.mark.parametrize(("model", "streams"), [("deepseek/m", True), ("groq/m", False)])
async def test_racing_attempts_stream_where_that_stops_the_bill(model, streams):
    bodies = hosted(model, lambda body: completion(ANSWER))  # which is no stream, and still works
    await mw.BestOfN(qa(), 2, as_number, 1)("q")
    await mw.BestOfN(qa(), 2, as_number)("q")
    assert ["stream" in body for body in bodies] == [streams, streams, False, False]


class Paced(httpx.AsyncByteStream):
    def __init__(self, first, whole):
        self.first, self.whole = first, whole

    def __aiter__(self):
        deltas = {"role": "assistant"}, {"content": ANSWER}
        usage = {"prompt_tokens": 9, "completion_tokens": 9}
        events = [json.dumps({"choices": [{"delta": delta}], "usage": usage}) for delta in deltas]
        self.left = [(self.first, events[0]), (self.whole - self.first, events[1]), (0, "[DONE]")]
        return self

    async def __anext__(self):
        if not self.left:
            raise StopAsyncIteration
        await anyio.sleep(self.left[0][0])
        return f"data: {self.left.pop(0)[1]}\n\n".encode()


def streaming(first=1, whole=10, fails=False, **options):
    """The times at which requests arrive at a server that we do not know."""

    async def respond(body):
        times.append(clock())
        if fails and len(times) == 1:
            await anyio.sleep(0.5)
            return failure(500)
        kind = {"content-type": "text/event-stream"}
        return httpx.Response(200, headers=kind, stream=Paced(first, whole))

    clock, times = Stopwatch(), []
    hosted("m", respond, base_url=URL, **options)
    return times


async def test_one_request_goes_first_and_nothing_waits_for_a_short_or_warm_prefix():
    times = streaming()
    for question in LONG, LONG, "short":
        await mw.BestOfN(qa(), 4, as_number, 1)(question)
    assert times == [0, 1, 1, 1, *[11] * 4, *[21] * 4]
    await anyio.sleep(400)  # the provider has forgotten it by now
    await mw.BestOfN(qa(), 2, as_number, 1)(LONG)
    assert times[-2:] == [431, 432]


async def test_rows_wait_for_shared_instructions_but_not_for_each_others_inputs():
    times = streaming()
    await mw.batch(qa(instructions=LONG), [{"question": f"{n} {LONG}"} for n in range(5)])
    assert times == [0, 1, 1, 1, 1]


async def test_a_silent_or_failed_first_request_does_not_hold_the_others_up():
    times = streaming(first=9)
    await mw.BestOfN(qa(), 3, as_number, 1)(LONG)
    assert times == [0, 4, 4]
    times = streaming(fails=True, max_retries=0)
    await mw.BestOfN(qa(), 3, as_number, 1)(LONG)
    assert times == [0, 0.5, 1.5]


async def test_a_cancelled_or_queued_first_request_does_not_hold_the_others_up():
    async def impatient():
        with anyio.move_on_after(0.5):
            await ask("a")

    async def later():
        await anyio.sleep(0.1)
        await ask("b")

    times, ask = streaming(), qa(instructions=LONG)
    await gather(impatient(), later())
    assert times == [0, 0.5]
    times = streaming(limits=mw.Limits(concurrency=1))
    await gather(qa()("short"), later(), later())
    assert times == [0, 10, 20]


async def test_anthropic_counts_neither_cache_reads_nor_the_cap():
    async def respond(body):
        await anyio.sleep(1)
        read = 100_000 * (len(bodies) > 1)
        usage = {"input_tokens": 9, "output_tokens": 9, "cache_read_input_tokens": read}
        usage["cache_creation_input_tokens"] = 100_000 - read
        return httpx.Response(
            200, json={"content": [{"type": "text", "text": ANSWER}], "usage": usage}
        )

    limits = mw.Limits(tokens_per_minute=10_000_000)
    bodies, clock = hosted("anthropic/m", respond, limits=limits, max_tokens=64_000), Stopwatch()
    await gather(*(qa(instructions=LONG * 60)(str(n)) for n in range(24)))
    assert clock() < 2.1


async def test_a_cancelled_request_has_an_estimate_that_budgets_and_summaries_use():
    async def reply(request):
        await anyio.sleep(9 if request.body["seed"] else 1)
        return {"answer": "pass"}

    mw.configure(lm=FakeLM(reply, seed=0, price=(1e6, 1e6), max_tokens=200))
    with mw.context(budget=mw.Budget(cost=4000)):  # room for all four, in whatever order
        pred = await mw.BestOfN(qa(), 4, passes, 1)("q")
        rest = await mw.batch(qa(), [{"question": "q"}] * 80, concurrency=1)
    usage = mw.details(pred).usage
    answered = sum(result.error is None for result in rest)
    # A cancelled request may be billed for all of its max_tokens, so the budget counts that.
    left = 4000 - usage.estimated_cost - 3 * (200 - usage.completion_tokens)
    assert 0.9 * left < answered * usage.cost <= left
    assert (usage.unmetered, usage.estimated_cost) == (3, pytest.approx(4 * usage.cost, rel=0.05))
    assert f"${usage.estimated_cost:.2f} (estimated)" in str(mw.waterfall(pred))


CACHE = {"prompt_tokens": 1000, "completion_tokens": 100}
CACHE["prompt_tokens_details"] = {"cached_tokens": 500, "cache_write_tokens": 400}


@pytest.mark.parametrize(
    ("model", "price", "more", "usage", "micros"),
    [
        ("m", (1, 5), {}, CACHE, 1600),
        ("m", (1, 5, 0.1), {}, CACHE, 1150),
        ("m", (1, 5, 0.1), {"service_tier": "flex"}, CACHE, 575),
        ("m", (1, 5, 0.1), {"service_tier": "priority"}, CACHE, 2300),
        ("groq/m", (1, 5, 0.1), {"service_tier": "flex"}, CACHE, 1150),
        ("gpt-6-luna", None, {}, CACHE, 115),
        ("gpt-6-luna", None, {"service_tier": "priority"}, CACHE, 230),
        ("openrouter/m", (1, 5), {}, CACHE | {"cost": 0.25}, 250_000),
        (
            "openrouter/m",
            None,
            {},
            CACHE | {"cost": 0.25, "is_byok": True, "cost_details": {"upstream_inference_cost": 1}},
            1_250_000,
        ),
    ],
)
async def test_requests_are_priced_as_billed(model, price, more, usage, micros):
    body = completion(usage=usage).json() | more
    hosted(model, lambda _: httpx.Response(200, json=body), price=price, api="chat")
    assert mw.details(await qa()("q")).usage.cost == pytest.approx(micros / 1e6)


@pytest.mark.parametrize("price", [None, (0.1, 0.5)])
async def test_an_hours_cache_write_costs_double(price):
    usage = {
        "cache_creation_input_tokens": 1000,
        "cache_creation": {"ephemeral_1h_input_tokens": 600},
    }
    body = {"content": [{"type": "text", "text": ANSWER}], "usage": usage}
    hosted("anthropic/claude-haiku-5-5", lambda _: httpx.Response(200, json=body), price=price)
    assert mw.details(await qa()("q")).usage.cost == pytest.approx((400 * 0.125 + 600 * 0.2) / 1e6)


@pytest.mark.parametrize(
    ("model", "marks"),
    [("openrouter/anthropic/claude-sonnet-5.5", 2), ("openrouter/google/gemini-3.8-flash", 1)],
)
async def test_gemini_through_openrouter_has_no_mark_on_the_last_part(model, marks):
    bodies = hosted(model, lambda _: completion(ANSWER), stream=False)
    await mw.BestOfN(qa(instructions=LONG), 2, as_number)(LONG)
    messages = bodies[0]["messages"]
    assert (len(marked(messages[0])), len(marked(messages))) == (1, marks)


@pytest.mark.parametrize(("model", "marks"), [("gpt-5.6", 1), ("mine", 1), ("gpt-5.4", 0)])
async def test_azure_gets_openais_marks(model, marks):
    reply = response("responses", False, text=ANSWER)
    bodies = hosted(f"azure/{model}", lambda _: reply, base_url="https://team.openai.azure.com")
    await qa(instructions=LONG)("q")
    assert (len(marked(bodies[0])), "prompt_cache_options" in bodies[0]) == (marks, marks)
