import contextlib
import json

import httpx
import pytest
from helpers import URL, as_number, failure, qa
from hypothesis import given, settings
from hypothesis import strategies as st
from wire_samples import check_request, event_stream, response, sample, served, streamed

import manyways as mw
from manyways import lowlevel

APIS = ["chat", "responses", "anthropic"]
PNG = b"\x89PNG\r\n\x1a\n" + bytes(8)


class Server:
    def __init__(self, api, respond, model="m", **options):
        self.api, self.respond, self.bodies = api, respond, []
        client = httpx.AsyncClient(transport=httpx.MockTransport(self.handle))
        if model == "m":
            options.update(base_url=URL, api=api)
        mw.configure(lm=mw.LM(model, api_key="k", http_client=client, max_retries=0, **options))

    def handle(self, request):
        self.bodies.append(body := json.loads(request.content))
        return self.respond.pop(0) if isinstance(self.respond, list) else self.respond(body)

    def check(self):
        for body in self.bodies:
            check_request(self.api, body)


def weather(city: str):
    return "rain"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", APIS)
class TestEachFormat:
    def test_structured_output_and_usage(self, api, stream):
        reply = response(api, stream, text='{"answer": "a\u2028é"}')
        server = Server(api, [reply], stream=stream, reasoning_effort="low", price=(2, 10))
        pred = qa().sync("q")
        server.check()
        assert pred.answer == "a\u2028é"
        assert '"additionalProperties": false' in json.dumps(server.bodies[0])
        assert [m["role"] for m in mw.details(pred).calls[0].messages] == ["system", "user"]
        assert mw.details(pred).usage == mw.Usage(
            requests=1,
            prompt_tokens=1000,
            completion_tokens=50,
            cached_tokens=600,
            reasoning_tokens=30,
            cost=0.0025,
        )

    def test_tools_with_reasoning_echoed_whole(self, api, stream):
        calls = ("weather", '{"city": "Oslo"}'), ("finish", '{"answer": "wet"}')
        server = Server(api, [response(api, stream, call=call) for call in calls], stream=stream)
        pred = mw.ReAct("q -> answer", tools=[weather]).sync("q")
        server.check()
        assert (pred.answer, mw.details(pred).trajectory[0].args) == ("wet", {"city": "Oslo"})
        replayed = json.dumps(server.bodies[1])
        counts = [replayed.count(part) for part in ("OPAQUE", "SIGNED", '"id1"', '"id2"', "rain")]
        assert counts == [1, 1, 2, 0, 1]

    def test_a_cut_off_reply(self, api, stream):
        server = Server(api, lambda _: response(api, stream, text='{"answer": "a', cut_off=True))
        with pytest.raises(mw.ParseError, match="max_tokens"):
            qa().sync("q")
        server.check()


@pytest.mark.parametrize("api", APIS)
def test_images(api, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    server = Server(api, lambda _: response(api, False, text='{"a": "x"}'))
    describe = mw.Predict("photos: list[Image] -> a")
    describe.sync([mw.Image(tmp_path / "a.png"), mw.Image("https://images.test/b.jpg")])
    server.check()
    sent = json.dumps(server.bodies[0])
    assert sent.index("iVBORw0KGgo") < sent.index("images.test/b.jpg") < sent.index("[image 2]")
    with pytest.raises(mw.InputError, match=r"mw\.Image"):
        describe.sync([str(tmp_path / "a.png")])


def test_what_is_not_an_image(tmp_path):
    assert mw.Image(mw.Image(PNG).url) == mw.Image(PNG)
    for source, cause in (b"text", "not a PNG"), (tmp_path / "gone.png", "gone.png"):
        with pytest.raises(mw.InputError, match=cause):
            mw.Image(source)


@pytest.mark.parametrize(
    ("model", "api"), [("gpt-6-luna", "responses"), ("anthropic/claude-haiku-5-5", "anthropic")]
)
def test_all_strategies_work_on_reasoning_models_with_no_flags(model, api):
    def respond(body):
        if "temperature" in body:
            return failure(400, "`temperature` is not supported", type="invalid_request_error")
        if "minimum" in json.dumps(body.get("output_config", {})):
            return failure(400, "bounds are not supported")
        if "tools" in body:
            return response(api, False, call=("finish", '{"answer": 0}'))
        return response(api, False, text='{"reasoning": "r", "answer": 0, "predict": "hint"}')

    class Count(mw.Signature):
        q = mw.InputField()
        answer: int = mw.OutputField(ge=0)

    server = Server(api, respond, model)
    # Claude is known to take no temperature, so it is never sent one to refuse.
    learning = pytest.warns(UserWarning, match="temperature")
    with learning if api == "responses" else contextlib.nullcontext():
        preds = [mw.BestOfN(mw.Predict(Count), 2, as_number, 1).sync("q")]
    server.bodies.clear()
    preds.append(mw.Refine(mw.ChainOfThought(Count), 2, as_number, 1).sync("q"))
    preds.append(mw.MultiChainComparison(Count).sync("q"))
    preds.append(mw.ReAct(Count, tools=[weather]).sync("q"))
    server.check()
    assert ([pred.answer for pred in preds], len(server.bodies)) == ([0] * 4, 3 + 4 + 1)


def test_cost_comes_from_the_offline_price_list():
    import genai_prices

    Server("responses", lambda _: response("responses", False, text='{"answer": ""}'), "gpt-6-luna")
    tokens = genai_prices.Usage(input_tokens=1000, cache_read_tokens=600, output_tokens=50)
    listed = genai_prices.calc_price(tokens, "gpt-6-luna", provider_id="openai").total_price
    assert mw.details(qa().sync("q")).usage.cost == float(listed) > 0
    Server("chat", [response("chat", False, text='{"answer": ""}')])
    assert mw.details(qa().sync("q")).usage.cost is None


@pytest.mark.parametrize("provider", ["openai", "anthropic", "openrouter", "groq", "together"])
@pytest.mark.parametrize("prompt", [1, 16_000, 300_000])
@pytest.mark.slow
def test_every_listed_model_costs_what_the_list_says(provider, prompt):
    import genai_prices

    ours = lowlevel.Tokens(
        prompt=prompt, completion=77, cached=prompt // 3, cache_writes=prompt // 7
    )
    tokens = genai_prices.Usage(
        input_tokens=prompt,
        output_tokens=77,
        cache_read_tokens=prompt // 3,
        cache_write_tokens=prompt // 7,
    )
    providers, checked = genai_prices.data_snapshot.get_snapshot().providers, 0
    for model in next(each.models for each in providers if each.id == provider):
        if isinstance(model.prices, genai_prices.types.ModelPrice) and model.is_match(model.id):
            lm = mw.LM(f"{provider}/{model.id}")
            listed = genai_prices.calc_price(tokens, model.id, provider_id=provider).total_price
            assert lm.description.cost(ours) == float(listed), model.id
            checked += 1
    assert checked > 5


def test_a_parameter_that_only_chat_has_selects_chat():
    server = Server("chat", [response("chat", False, text='{"answer": ""}')], "gpt-6-luna", seed=1)
    assert qa().sync("q").answer == ""
    server.check()


def test_tools_refused_beside_reasoning_fall_back_to_text():
    refusal = failure(400, "Use /v1/responses instead", param="reasoning_effort", code=None)
    step = '{"thought": "", "tool": "finish", "args": {"a": "x"}}'
    Server("chat", [refusal, response("chat", False, text=step)], reasoning_effort="low")
    assert mw.ReAct("q -> a", tools=[weather]).sync("q").a == "x"


def test_signed_thinking_that_is_refused_is_left_out():
    replies = [
        response("anthropic", False, call=("weather", '{"city": "Oslo"}')),
        failure(400, "Invalid `signature` in `thinking` block"),
        response("anthropic", False, text="wet"),
    ]
    server = Server("anthropic", replies)
    assert mw.ReAct("q -> a", tools=[weather]).sync("q").a == "wet"
    server.check()
    assert ["SIGNED" in json.dumps(body) for body in server.bodies] == [False, True, False]


def test_odd_chat_replies():
    def call(city):
        function = {"name": "weather", "arguments": {"city": city}}
        return {"choices": [{"delta": {"tool_calls": [{"id": "", "function": function}]}}]}

    usage = {"prompt_tokens": 7, "completion_tokens": None, "prompt_cache_hit_tokens": 3}
    parts = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "wet"}]
    last = {"choices": [{"delta": {}, "finish_reason": "stop"}], "x_groq": {"usage": usage}}
    plain = {"choices": [{"message": {"content": parts}, "finish_reason": "EOS"}]}
    Server("chat", [event_stream([call("A"), call("B"), last]), httpx.Response(200, json=plain)])
    pred = mw.ReAct("q -> a", tools=[weather]).sync("q")
    details = mw.details(pred)
    assert [step.args for step in details.trajectory] == [
        {"city": "A"},
        {"city": "B"},
        {"a": "wet"},
    ]
    assert (details.usage.cached_tokens, details.usage.unmetered) == (3, 1)


@pytest.mark.parametrize("api", APIS)
def test_a_stream_that_breaks_is_an_error(api):
    _, events = sample(api, text='{"answer": "x"}')
    overloaded = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    for broken, cause in (
        (events[: -3 if api == "chat" else -1], "broke off"),
        ([*events[:2], overloaded], "Overloaded"),
        ([events[0], '{"cho', *events[1:]], "unreadable"),
    ):
        Server(api, [event_stream(broken)])
        with pytest.raises(mw.LMError, match=cause):
            qa().sync("q")


class Pieces(httpx.AsyncByteStream):
    def __init__(self, data, size):
        self.pieces = [data[i : i + size] for i in range(0, len(data), size)]

    async def __aiter__(self):
        for piece in self.pieces:
            yield piece


def in_pieces(data, size):
    headers = {"content-type": "text/event-stream"}
    return lambda _: httpx.Response(200, stream=Pieces(data, size), headers=headers)


@given(st.sampled_from(APIS), st.integers(1, 40), st.sampled_from([b"\n", b"\r\n", b"\r"]))
def test_a_stream_reads_the_same_however_it_is_cut(api, size, newline):
    data = response(api, True, text='{"answer": "é😀"}').content.replace(b"\n", newline)
    Server(api, in_pieces(data, size))
    assert qa().sync("q").answer == "é😀"


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=3,
)


def corrupt(value, data):
    if isinstance(value, dict | list) and value and data.draw(st.integers(0, 5)):
        key = data.draw(st.sampled_from(list(value) if type(value) is dict else range(len(value))))
        value[key] = corrupt(value[key], data)
        return value
    return data.draw(JUNK)


@pytest.mark.slow
@settings(max_examples=900)
@given(st.sampled_from(APIS), st.sampled_from(["plain", "events", "bytes"]), st.data())
def test_a_corrupt_reply_gives_a_value_or_our_error(api, level, data):
    plain, events = json.loads(json.dumps(sample(api, "wet", ("weather", '{"city": "Oslo"}'))))
    if level == "plain":
        content = json.dumps(corrupt(plain, data)).encode()
    else:
        for index in data.draw(st.sets(st.integers(0, len(events) - 1), max_size=3)):
            events[index] = corrupt(events[index], data)
        content = "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()
    if level == "bytes":
        at = data.draw(st.integers(0, len(content)))
        content = content[:at] + data.draw(st.binary(max_size=5)) + content[at + 3 :]
    Server(api, lambda _: httpx.Response(200, content=content))
    with contextlib.suppress(mw.Error):
        assert isinstance(AGENT.sync("q").a, str)


AGENT = mw.ReAct("q -> a", 2, tools=[weather])


async def test_an_error_in_groqs_stream():
    served(
        streamed({"content": "Half"}, last={"x_groq": {"error": "over_capacity"}}), max_retries=0
    )
    with pytest.raises(mw.LMError, match="over_capacity"):
        await mw.Chat()("Q")


async def test_a_stream_that_closes_abruptly_after_its_end():
    async def body():
        yield streamed({"content": "Whole"}).content
        raise httpx.RemoteProtocolError("incomplete chunked read")

    bodies = served(
        lambda _: httpx.Response(200, content=body(), headers={"content-type": "text/event-stream"})
    )
    assert ((await mw.Chat()("Q")).text, len(bodies)) == ("Whole", 1)


async def test_a_stream_gives_its_first_choice_with_its_logprobs():
    chunks = [
        {
            "id": "x",
            "choices": [{"index": i, "delta": {"content": text}, "logprobs": {"content": [text]}}],
        }
        for i, text in ((0, "a"), (1, "X"), (0, "b"))
    ]
    served(streamed(*chunks))
    pred = await mw.Chat()("Q")
    response = mw.details(pred).calls[0].response
    assert (pred.text, response["id"]) == ("ab", "x")
    assert response["choices"][0]["logprobs"] == {"content": ["a", "b"]}
