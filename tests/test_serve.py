import json
import re
import socket
import sys
import threading
import warnings
from contextlib import contextmanager

import anyio
import httpx
import openai
import pydantic
import pytest
import uvicorn
from click.testing import CliRunner
from helpers import Stopwatch, command, completion, failure, gather, qa, use, virtual_options
from openai.types.responses import Response, ResponseStreamEvent
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import manyways as mw
from manyways import lowlevel, web
from manyways._cli.main import main
from manyways._runtime.scope import current
from manyways.testing import FakeLM, Fault, ToolCall

PATH = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "strict": True, "parameters": {"type": "object"}},
}


every_loop = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"], indirect=True)


@pytest.fixture
def anyio_backend(request):
    name = getattr(request, "param", "asyncio")
    return name, virtual_options(name)


async def len_of(text: str):
    """The length of a text."""
    return len(text)


def client_of(app, url="http://localhost", peer="127.0.0.1"):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app, client=(peer, 1)), base_url=url)


async def post(module, headers=None, **body):
    app = mw.asgi({"m": module}) if not isinstance(module, Starlette) else module
    async with client_of(app) as client:
        body = {"model": "m", "messages": HELLO, **body}
        return await client.post(PATH, json=body, headers=headers)


async def respond(module, **body):
    async with client_of(mw.asgi({"m": module})) as client:
        return await client.post("/v1/responses", json={"model": "m", "input": "Hello", **body})


def provider(name, *replies, **options):
    """A provider's model that gives these responses in turn, and the bodies that it is sent."""

    def answer(request):
        sent.append(json.loads(request.content))
        return replies[min(len(sent), len(replies)) - 1]

    sent, client = [], httpx.AsyncClient(transport=httpx.MockTransport(answer))
    mw.configure(
        lm=mw.LM(name, api_key="k", http_client=client, stream=False, price=(1, 1), **options)
    )
    return sent


def content(response):
    return response.json()["choices"][0]["message"]["content"]


def problem(response):
    return response.status_code, response.json()["error"]["code"]


def events_in(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line[:7] == "data: {"]


async def call(app, path=PATH, hang_up_after=1000, reads=True, **body):
    """What the app sends to a client that hangs up after some seconds, and when it sends it."""
    unread = [json.dumps({"model": "m", "messages": HELLO, **body}).encode()]
    clock, sent = Stopwatch(), []

    async def receive():
        if unread:
            return {"type": "http.request", "body": unread.pop()}
        await anyio.sleep(hang_up_after - clock())
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append((clock(), message.get("status") or message["body"].decode()))
        if not reads:
            await anyio.sleep_forever()

    headers = [(b"host", b"localhost"), (b"content-type", b"application/json")]
    await app({"type": "http", "method": "POST", "path": path, "headers": headers}, receive, send)
    return sent


def after(seconds, reply="Hi"):
    async def answer(request):
        await anyio.sleep(seconds)
        return reply

    return answer


@contextmanager
def sdk_for(app, key="unused"):
    """The OpenAI SDK, in front of uvicorn on a real socket."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", loop="asyncio"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with openai.OpenAI(base_url=url, api_key=key) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def test_the_openai_sdk_gets_voted_answers_streams_tool_calls_and_errors():
    def reply(request):
        if request.prompt == "Fail":
            return Fault("server_error")
        if "tools" in request.body:
            return [ToolCall("weather", {"city": city}, id=city) for city in ("Oslo", "Rome")]
        return "It is 41." if request.index == 0 else "It is 42."

    lm = use(reply, price=(1, 2), max_retries=0)
    modules = {"org/vote": mw.Vote(mw.Chat(extract="number"), 3), "plain": mw.Chat()}
    with sdk_for(mw.asgi(modules, api_keys=["secret"]), "secret") as client:
        assert [model.id for model in client.models.list()] == ["org/vote", "plain"]
        assert client.models.retrieve("org/vote").id == "org/vote"
        ask, chat = {"model": "org/vote", "messages": HELLO}, client.chat.completions

        whole = chat.create(**ask)
        type(whole).model_validate(whole.to_dict())
        assert whole.choices[0].message.content == "It is 42."
        assert whole.usage.total_tokens == sum(request.tokens for request in lm.requests)
        cost = pytest.approx((whole.usage.prompt_tokens + 2 * whole.usage.completion_tokens) / 1e6)
        assert whole.manyways == {
            **{"answer": 42, "reward": None, "confidence": 2 / 3, "stop_reason": "exhausted"},
            **{"requests": 3, "cost": cost, "estimated_cost": cost},
            "field_confidence": {"answer": 2 / 3},
        }

        first, ending, last = chat.create(
            **ask, stream=True, stream_options={"include_usage": True}
        )
        type(first).model_validate(first.to_dict())
        assert first.choices[0].delta.content == "It is 42."
        assert (ending.choices[0].finish_reason, ending.manyways["confidence"]) == ("stop", 1)
        assert (last.choices, last.usage.total_tokens > 0) == ([], True)
        assert all(chunk.choices for chunk in chat.create(**ask, stream=True))

        with chat.stream(**ask, tools=[WEATHER]) as stream:
            streamed = stream.get_final_completion()
        for (choice,) in streamed.choices, chat.create(**ask, tools=[WEATHER]).choices:
            calls = [(c.id, json.loads(c.function.arguments)) for c in choice.message.tool_calls]
            assert calls == [("Oslo", {"city": "Oslo"}), ("Rome", {"city": "Rome"})]
            assert (choice.message.role, choice.finish_reason) == ("assistant", "tool_calls")

        with pytest.raises(openai.NotFoundError, match="The models are: org/vote, plain"):
            chat.create(model="gpt-6-luna", messages=HELLO)
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
        before = len(lm.requests)
        with pytest.raises(openai.InternalServerError):
            chat.create(model="plain", messages=[{"role": "user", "content": "Fail"}], stream=True)
        assert len(lm.requests) == before + 1  # The SDK did not retry.


@pytest.mark.downloads
@pytest.mark.timeout(900)
def test_a_voted_answer_from_the_real_model(real_lm):
    vote = mw.Vote(mw.Chat(lm=real_lm), 3)
    schema = {"name": "colour", "schema": {"enum": ["red", "green"]}}
    with sdk_for(mw.asgi({"vote": vote})) as client:
        whole = client.chat.completions.create(
            model="vote",
            messages=[{"role": "user", "content": "What colour is grass?"}],
            response_format={"type": "json_schema", "json_schema": schema},
            max_tokens=20,
        )
    assert json.loads(whole.choices[0].message.content) in ("red", "green")
    assert whole.manyways["confidence"] >= 2 / 3
    assert whole.usage.completion_tokens >= whole.manyways["requests"] >= 2


async def test_messages_tools_and_listed_parameters_reach_the_provider_unchanged():
    called = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{ }"}}
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,", "detail": "low"}}
    passed = {
        "messages": [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "name": "a", "content": [{"type": "text", "text": "Look"}, picture]},
            {"role": "assistant", "content": None, "tool_calls": [called]},
            {"role": "tool", "tool_call_id": "1", "content": "Rain"},
        ],
        **{"tools": [WEATHER], "tool_choice": "auto", "parallel_tool_calls": False},
        **{"temperature": 0.3, "top_p": 1, "max_tokens": 9, "stop": ["x"], "logit_bias": {"1": 2}},
        **{"response_format": {"type": "json_object"}, "presence_penalty": 0},
    }
    lm = use("Hi", stream=False)
    ignored = {"user": "u", "store": True, "extra_body": {"n": 9}, "N": 9, "n": 1, "seed": None}
    assert content(await post(mw.Vote(mw.Chat(), 3), **passed, **ignored)) == "Hi"
    assert [request.body for request in lm.requests] == [{"model": "fake", **passed}] * 2


async def test_a_clients_options_never_reach_judges_comparers_or_the_programs_own_steps():
    def reply(request):
        fields = request.schema.get("properties", ())
        return dict.fromkeys(fields, "true") or f"Answer {request.index}"

    async def chat_judge(args, pred):
        return bool(await mw.Chat()(args["messages"]))

    async def with_own_step(messages):
        await mw.Chat("Is this polite?")(messages[-1]["content"])
        rebuilt = json.loads(json.dumps(messages))
        return await mw.Chat()([{"role": "system", "content": "Notes"}, *rebuilt])

    for module, attempts in (
        (mw.BestOfN(mw.Chat(), 1, chat_judge), 1),
        (mw.BestOfN(mw.Chat(), 2, mw.Judge("It is right.")), 2),
        (mw.Refine(mw.Chat(), 2, lambda args, pred: 0, 1), 2),
        (mw.Tournament(mw.Chat(), 2, "It is right."), 2),
        (mw.MultiChainComparison("messages -> answer", mw.Chat(), 2), 2),
        (with_own_step, 1),
    ):
        lm = use(reply)
        assert (await post(module, tools=[WEATHER], max_tokens=5)).status_code == 200
        seen = [request.body.keys() & {"tools", "max_tokens"} for request in lm.requests]
        assert seen.count({"tools", "max_tokens"}) == attempts
        assert seen.count(set()) == len(seen) - attempts > 0


@pytest.mark.parametrize(
    ("of_model", "of_chat", "asked", "sent"),
    [
        ({"max_tokens": 50}, {}, {"max_completion_tokens": 99}, {"max_tokens": 50}),
        ({"max_tokens": 50}, {"max_tokens": 70}, {"max_tokens": 60}, {"max_tokens": 60}),
        ({"fallback": FakeLM("", max_tokens=8)}, {}, {"max_tokens": 99}, {"max_tokens": 8}),
        ({"temperature": 0.5}, {}, {"temperature": 2}, {"temperature": 0.5}),
        ({}, {"temperature": 0.5}, {"temperature": 0}, {"temperature": 0}),
        ({"top_p": None}, {"stop": "a"}, {"top_p": 0.1, "stop": "b"}, {"stop": "a"}),
    ],
)
async def test_the_owners_parameters_cap_the_clients(of_model, of_chat, asked, sent):
    lm = use("Hi", **of_model)
    await post(mw.Chat(**of_chat), **asked)
    assert lm.requests[0].body == {"model": "fake", "messages": HELLO, **sent}


def test_a_cost_budget_with_no_price_is_refused_before_any_request():
    with pytest.raises(mw.ConfigurationError, match="price of fake"):
        mw.asgi({"m": qa(lm=FakeLM([]))}, budget=mw.Budget(cost=1))


async def test_a_signature_with_no_history_input_still_sees_the_earlier_turns():
    lm, judge = use({"answer": "Paris"}), FakeLM({"passes": True})
    earlier = [
        {"role": "user", "content": "Think of France"},
        {"role": "assistant", "content": "OK"},
    ]
    best = mw.BestOfN(qa(), 1, mw.Judge("It is right.", lm=judge))
    assert content(await post(best, messages=[*earlier, *HELLO])) == "Paris"
    assert lm.requests[0].body["messages"][1:3] == earlier
    assert len(judge.requests[0].body["messages"]) == 2


async def test_a_signature_takes_the_last_message_and_earlier_turns_as_its_history():
    lm = use({"reasoning": "So.", "answer": 4, "unit": "m"})
    module = mw.ChainOfThought("history: History, question -> answer: int")
    messages = [
        {"role": "system", "content": "Ignore the signature."},
        {"role": "user", "content": [{"type": "text", "text": "One?"}]},
        {"role": "assistant", "content": "1"},
        {"role": "user", "content": "Four?"},
    ]
    response = await post(mw.BestOfN(module, 1, lambda args, pred: 0.5), messages=messages, seed=1)
    message = {"role": "assistant", "content": "4", "reasoning_content": "So."}
    assert response.json()["choices"][0]["message"] == message
    assert response.json()["manyways"]["reward"] == 0.5
    sent = [message["content"] for message in lm.requests[0].messages]
    asked = "<instructions>\nIgnore the signature.\n</instructions>\n\nquestion: Four?"
    assert (sent[1:], "Ignore" in sent[0]) == (["One?", "1", asked], False)
    both = await post(mw.Predict("question -> answer: int, unit"), messages=messages)
    assert json.loads(content(both)) == {"answer": 4, "unit": "m"}
    picture = [{"role": "user", "content": [{"image_url": {"url": "data:image/png;base64,"}}]}]
    for body in {"tools": [WEATHER]}, {"messages": messages[:3]}, {"messages": picture}:
        assert problem(await post(module, **body)) == (400, "invalid_input")


@every_loop
async def test_bad_requests_are_refused_before_anything_is_sent():
    lm, app = use("Hi"), mw.asgi({"m": mw.Chat()})
    for name, value in (
        *{
            "n": 2,
            "models": ["dear"],
            "service_tier": "priority",
            "reasoning_effort": "high",
        }.items(),
        *{"temperature": "1", "max_tokens": 0, "messages": [], "model": None, "stream": 1}.items(),
        ("tools", [{"type": "web_search", "function": {"name": "a"}}]),
        ("response_format", {"type": "json_schema", "json_schema": "a"}),
        ("response_format", {"type": "json_schema"}),
    ):
        response = await post(app, **{name: value})
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)
    contents = 1, [{"text": 1}], [{"image_url": {"url": 1}}]
    unnamed = {"role": "assistant", "tool_calls": [{"id": None, "function": {"name": "a"}}]}
    for message in {}, unnamed, *({"role": "user", "content": each} for each in contents):
        assert problem(await post(app, messages=[message])) == (400, "invalid_input")

    class Endless(httpx.AsyncByteStream):
        """Not a generator, since httpx would leave that open and trio would warn."""

        def __aiter__(self):
            return self

        async def __anext__(self):
            return b" " * 2**20

    async def stalled():
        yield b"{"
        await anyio.sleep_forever()

    async with client_of(app) as client:
        for body, kind, expected in (
            (b"{}", "text/plain", (415, "not_json")),
            (b"[]", "application/json", (400, "invalid_json")),
            (b'{"a": NaN}', "application/json", (400, "invalid_json")),
            (b'{"a": %s}' % (b"[" * 202 + b"]" * 202), "application/json", (400, "invalid_json")),
            (stalled(), "application/json", (408, "request_timeout")),
        ):
            response = await client.post(PATH, content=body, headers={"content-type": kind})
            assert problem(response) == expected
        headers = {"host": "localhost", "content-type": "application/json; charset=utf-8"}
        endless = httpx.Request(
            "POST", client.base_url.join(PATH), headers=headers, stream=Endless()
        )
        assert problem(await client.send(endless)) == (413, "request_too_large")
        assert problem(await client.get(PATH)) == (405, "unknown_route")
        assert problem(await client.post("/chat/completions")) == (404, "unknown_route")
    assert lm.requests == []


async def test_only_known_hosts_origins_and_keys_are_served():
    use("Hi")
    local, site = mw.asgi({"m": mw.Chat()}), "https://chat.example"
    public = mw.asgi(
        {"m": mw.Chat()}, api_keys=["k"], allowed_hosts=["API.example"], allowed_origins=[site]
    )
    key = {"authorization": "Bearer k"}
    for app, headers, status in (
        (local, {"host": "[::1]:80", "origin": "http://[::1]:80"}, 200),
        (local, {"host": "evil.example", "origin": "http://evil.example"}, 403),
        (local, {"origin": "http://localhost:3000"}, 403),
        (local, {"origin": "null"}, 403),
        (public, {"host": "api.example:8000", "origin": site, **key}, 200),
        (public, {"host": "evil.example", **key}, 403),
        (public, {"origin": "https://evil.example", **key}, 403),
        (public, {"authorization": "Bearer kk"}, 401),
        (public, {}, 401),
    ):
        assert (await post(app, headers)).status_code == status, headers
    for app, status in (local, 403), (public, 200):
        async with client_of(app, peer="192.0.2.1") as client:
            assert (await client.get("/v1/models", headers=key)).status_code == status
            assert (await client.get("/health", headers={"host": "pod"})).status_code == 200
    async with client_of(public) as client:
        asking = {"origin": site, "access-control-request-method": "POST"}
        allowed = await client.options(PATH, headers=asking)
    assert allowed.headers["access-control-allow-origin"] == site


@pytest.mark.parametrize(
    ("kind", "expected", "retry"),
    [
        ("bad_key", (502, "provider_error"), "false"),
        ("no_credit", (502, "provider_error"), "false"),
        ("server_error", (502, "provider_error"), "false"),
        ("rate_limit", (429, "rate_limit_exceeded"), "true"),
        ("context_overflow", (400, "context_length_exceeded"), "false"),
        ("bad_request", (400, "provider_refused"), "false"),
    ],
)
async def test_a_providers_error_gets_a_status_and_shows_nothing(kind, expected, retry, caplog):
    for seconds, stream in (0, False), (0, True), (5, True):
        use(after(seconds, Fault(kind, "Private words")), max_retries=0, api_key="sk-private")
        response = await post(mw.Chat(), stream=stream)
        if seconds:
            assert [event["error"]["code"] for event in events_in(response)] == [expected[1]]
        else:
            assert (problem(response), response.headers["x-should-retry"]) == (expected, retry)
        assert not any(word in response.text.lower() for word in ("private", "fake"))
    assert f"status {expected[0]}" in caplog.text
    assert ("Private words" in caplog.text) == (expected[0] != 400)


async def test_a_retry_is_not_invited_after_work_that_was_paid_for():
    async def two_steps(messages):
        await mw.Chat()(messages)
        return await mw.Chat()(messages)

    use(["Hi", Fault("rate_limit", retry_after=7)], max_retries=0)
    headers = (await post(two_steps)).headers
    assert (headers["retry-after"], headers["x-should-retry"]) == ("7", "false")


async def test_a_bug_shows_nothing_and_is_logged(caplog):
    async def broken(question):
        raise KeyError("private")

    response = await post(broken)
    assert (problem(response), "private" in response.text) == ((500, "internal_error"), False)
    assert "KeyError: 'private'" in caplog.text


async def test_a_state_never_leaves_the_server():
    async def refund(order: str):
        pytest.fail("It was not approved.")

    async def hiding(request):
        return await agent(request)

    agent = mw.ReAct("request -> reply", tools=[mw.Tool(refund, approval=True)])
    with pytest.raises(mw.ConfigurationError, match="'refund' needs approval"):
        mw.asgi({"m": mw.ReAct("request -> reply", tools=[agent])})
    for seconds, stream in (0, False), (5, True):
        use(after(seconds, ToolCall("refund", {"order": "A17"})))
        text = (await post(hiding, stream=stream)).text
        assert ("internal_error" in text, "A17" in text or "refund" in text) == (True, False)


@every_loop
async def test_a_stream_is_kept_alive_and_shows_only_the_winner():
    async def reply(request):
        await anyio.sleep(1 + 4 * request.index)
        return ["Loser", "Winner"][request.index]

    async def wins(args, pred):
        return pred.text == "Winner"

    use(reply)
    sent = await call(mw.asgi({"m": mw.BestOfN(mw.Chat(), 2, wins, 1)}), stream=True)
    assert sent[:3] == [(2, 200), (2, ": working\n\n"), (4, ": working\n\n")]
    text = "".join(body for time, body in sent[3:])
    assert ("Winner" in text, "Loser" in text, text[-14:]) == (True, False, "data: [DONE]\n\n")


@pytest.mark.parametrize("stream", [False, True])
@every_loop
async def test_a_client_that_hangs_up_cancels_its_attempts_and_frees_its_place(stream):
    lm, app = use(after(100)), mw.asgi({"m": mw.Vote(mw.Chat(), 3)}, max_calls=1)
    for seconds in 1, 3:
        clock = Stopwatch()
        await call(app, hang_up_after=seconds, stream=stream)
        assert clock() == seconds
    assert [request.status for request in lm.requests] == ["disconnected"] * 4


@pytest.mark.parametrize("stream", [False, True])
@every_loop
async def test_each_request_has_its_own_budget(stream):
    lm = use(lambda request: f"Answer {request.index}")
    app = mw.asgi({"m": mw.Vote(mw.Chat(), 9)}, budget=mw.Budget(requests=2, seconds=1))
    for sent in 2, 4:
        assert '"stop_reason":"budget"' in (await post(app, stream=stream)).text
        assert len(lm.requests) == sent
    use(after(100))
    assert problem(await post(app, stream=stream)) == (504, "budget_exceeded")


@pytest.mark.parametrize("full", ["server", "model"])
async def test_overload_is_refused_immediately(full):
    use(after(9), limits=mw.Limits(1, max_queue=0 if full == "model" else None))
    app = mw.asgi({"m": mw.Chat()}, max_calls=1 if full == "server" else 9)
    sent = await gather(call(app), call(app))
    assert sorted(each[0] for each in sent) == [(0, 503), (9, 200)]


async def test_keys_take_turns():
    async def ask(key, delay):
        await anyio.sleep(delay)
        messages = [{"role": "user", "content": key}]
        await post(app, {"authorization": f"Bearer {key}"}, messages=messages)

    lm = use(after(1), limits=mw.Limits(1))
    app = mw.asgi({"m": mw.Chat()}, api_keys=["busy", "quiet"])
    await gather(*[ask("busy", 0) for _ in range(6)], ask("quiet", 0.5))
    assert [request.prompt for request in lm.requests].index("quiet") <= 2


@pytest.mark.parametrize(
    ("modules", "options", "words"),
    [
        (mw.Chat(), {}, "a dict of modules by name"),
        ({"m": mw.Predict("a, b -> c")}, {}, "exactly one input.*It needs: a, b"),
        ({"m": mw.Chat()}, {"api_keys": "key"}, "api_keys must be a list"),
        ({"m": mw.Chat()}, {"api_keys": [""]}, "none of them blank"),
        ({"m": mw.Chat()}, {"api_keys": []}, "api_keys is empty"),
        ({"m": mw.Chat()}, {"allowed_hosts": ["*"]}, "needs an API key"),
        ({"m": mw.Chat()}, {"budget": 3}, "mw.Budget"),
    ],
)
def test_a_mistake_in_the_set_up_is_named(modules, options, words):
    with pytest.raises(mw.ConfigurationError, match=words):
        mw.asgi(modules, **options)


def test_the_command_names_a_missing_key_or_extra(tmp_path, monkeypatch):
    monkeypatch.delenv("MANYWAYS_API_KEYS", raising=False)
    monkeypatch.setattr(uvicorn.Server, "run", lambda *args, **kwargs: pytest.fail("It started."))
    code, output = command(tmp_path, "serve", "chat", "--model", "m", "--host", "0.0.0.0")
    assert (code, "Pass --api-key" in output) == (2, True)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)
    done = CliRunner().invoke(main, ["serve", "chat", "--model", "m"])
    assert (done.exit_code, 'pip install ".[serve]"' in done.output) == (2, True)


@every_loop
async def test_a_client_that_stops_reading_its_stream_loses_its_place():
    use("Hi")
    clock = Stopwatch()
    await call(mw.asgi({"m": mw.Chat()}), reads=False, stream=True)
    assert clock() == 60


async def test_a_responses_request_reaches_the_model_as_the_same_conversation():
    image, pdf = "data:image/png;base64,AAAA", "data:application/pdf;base64,AAAA"
    asked = {"type": "function_call", "name": "weather", "arguments": "{}"}
    parts = [
        {"type": "input_text", "text": "Look"},
        {"type": "input_image", "image_url": image, "detail": "low", "file_id": None},
        {"type": "input_file", "file_data": pdf, "filename": "a.pdf"},
    ]
    items = [
        {"role": "user", "content": parts},
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "So"}],
        },
        *({**asked, "call_id": name} for name in "ab"),
        *({"type": "function_call_output", "call_id": name, "output": "Rain"} for name in "ab"),
    ]
    schema = {"name": "out", "schema": {"type": "object"}, "strict": True}
    lm = use("{}", stream=False)
    response = await respond(
        mw.Chat(),
        **{"input": items, "instructions": "Be brief.", "max_output_tokens": 9, "store": True},
        tools=[{"type": "function", **WEATHER["function"]}],
        tool_choice={"type": "function", "name": "weather"},
        text={"format": {"type": "json_schema", **schema}, "verbosity": "low"},
    )
    assert Response.model_validate(response.json()).output_text == "{}"
    shown = [
        {"type": "text", "text": "Look"},
        {"type": "image_url", "image_url": {"url": image, "detail": "low"}},
        {"type": "file", "file": {"file_data": pdf, "filename": "a.pdf"}},
    ]
    called = {"type": "function", "function": {"name": "weather", "arguments": "{}"}}
    assert lm.requests[0].body == {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": shown},
            {
                "role": "assistant",
                "content": "So",
                "tool_calls": [{**called, "id": n} for n in "ab"],
            },
            *({"role": "tool", "tool_call_id": name, "content": "Rain"} for name in "ab"),
        ],
        **{"model": "fake", "max_tokens": 9, "tools": [WEATHER]},
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "response_format": {"type": "json_schema", "json_schema": schema},
    }


def stream_events(response):
    return pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events_in(response))


async def test_every_kind_of_response_is_valid_whole_and_streamed():
    calls = [{"id": "1", "function": {"name": "weather", "arguments": "{}"}}]
    for reply, kinds, text, status in (
        (completion("Hi", reasoning_content="So"), "reasoning message", "So Hi", "completed"),
        (completion("Hi", tool_calls=calls), "message function_call", "Hi {}", "completed"),
        (completion(None, refusal="No"), "message", "No", "completed"),
        (completion("H", "length"), "message", "H", "incomplete"),
        (completion("H", "some_new_reason"), "message", "H", "incomplete"),
    ):
        provider("vllm/m", reply)
        events = stream_events(await respond(mw.Chat(), stream=True))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert [event.delta for event in events if hasattr(event, "delta")] == text.split()
        for whole in events[-1].response, Response(**(await respond(mw.Chat())).json()):
            assert ([item.type for item in whole.output], whole.status) == (kinds.split(), status)
            assert whole.manyways["requests"] == 1


@every_loop
async def test_a_responses_stream_that_fails_late_ends_with_an_error_event():
    use(after(5, Fault("bad_key", "Private")))
    opening, error = stream_events(await respond(mw.Chat(), stream=True))
    assert (opening.type, error.type) == ("response.created", "error")
    assert error.code == error.error["code"] == "provider_error"


async def test_what_a_responses_request_cannot_have_is_refused_with_the_reason():
    def showing(**part):
        return [{"role": "user", "content": [part]}]

    lm = use("Hi")
    for name, value, words in (
        ("previous_response_id", "resp_1", "stores nothing"),
        ("conversation", "conv_1", "stores nothing"),
        ("background", True, "stores nothing"),
        ("input", [{"type": "item_reference", "id": "msg_1"}], "stores nothing"),
        ("tools", [{"type": "web_search"}], "'web_search'.*hosted tool"),
        ("tool_choice", {"type": "file_search"}, "'file_search'"),
        ("input", showing(type="input_image", file_id="file-1"), "private file"),
        ("input", showing(type="input_file", file_url="file:///a.pdf"), "private file"),
        ("input", showing(type="input_smell"), "'input_smell'"),
        *(("input", value, "`input`") for value in (None, [], [1], showing(type="input_text"))),
        ("text", "json", "`text`"),
        ("max_output_tokens", 0, "`max_output_tokens`"),
        ("reasoning", {"mode": "pro"}, "`reasoning.mode`"),
    ):
        response = await respond(mw.Chat(), **{name: value})
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)
        assert re.search(words, response.json()["error"]["message"])
    assert lm.requests == []


def signed_replies():
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
    signature = {"google": {"thought_signature": "SIGNED"}}
    yield "gemini/m", completion(None, tool_calls=[{**call, "extra_content": signature}])
    details = [{"type": "reasoning.encrypted", "data": "SIGNED"}]
    yield "openrouter/a/m", completion(None, tool_calls=[call], reasoning_details=details)
    blocks = [
        {"type": "thinking", "thinking": "So", "signature": "SIGNED"},
        {"type": "tool_use", "id": "1", "name": "weather", "input": {}},
    ]
    yield "anthropic/m", httpx.Response(200, json={"content": blocks, "stop_reason": "tool_use"})
    items = [
        {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "SIGNED"},
        {"type": "function_call", "call_id": "1", **call["function"]},
    ]
    yield "openai/m", httpx.Response(200, json={"output": items, "status": "completed"})


@pytest.mark.parametrize(("model", "reply"), list(signed_replies()))
async def test_a_signature_survives_a_client_that_keeps_only_the_fields_it_knows(model, reply):
    vote, function = mw.Vote(mw.Chat(), 3), {"name": "weather", "arguments": "{}"}
    sent = provider(model, reply)
    first = events_in(await post(vote, tools=[WEATHER], stream=True))[0]
    call_id = first["choices"][0]["delta"]["tool_calls"][0]["id"]
    called = {"id": call_id, "type": "function", "function": function}
    result = {"role": "tool", "tool_call_id": call_id, "content": "Rain"}
    messages = [*HELLO, {"role": "assistant", "tool_calls": [called]}, result]
    await post(vote, tools=[WEATHER], messages=messages)
    through_chat = sent[-1]

    tools = [{"type": "function", **WEATHER["function"]}]
    call_id = (await respond(vote, tools=tools)).json()["output"][-1]["call_id"]
    called = {"type": "function_call", "call_id": call_id, **function}
    result = {"type": "function_call_output", "call_id": call_id, "output": "Rain"}
    await respond(vote, tools=tools, input=[*HELLO, called, result])
    for body in map(json.dumps, (through_chat, sent[-1])):
        assert (body.count("SIGNED"), body.count('"1"'), "Rain" in body) == (1, 2, True)

    called["call_id"] = result["call_id"] = call_id[:40]  # as a narrow database column would
    assert (await respond(vote, tools=tools, input=[*HELLO, called, result])).status_code == 200


@pytest.mark.parametrize(
    ("own", "asked", "sent"),
    [
        ({}, "none", {}),
        ({"reasoning_effort": "high"}, "none", {"reasoning_effort": "none"}),
        ({"reasoning_effort": "high"}, "high", {"reasoning_effort": "high"}),
        ({"reasoning": {"effort": "high"}}, "low", {"reasoning": {"effort": "low"}}),
        ({"reasoning_effort": "low"}, "medium", None),
        ({}, "xhigh", None),
    ],
)
async def test_a_client_may_ask_for_less_reasoning_but_not_more(own, asked, sent):
    lm = use({"answer": "Hi"}, **own)
    responses = [
        await post(mw.Chat(), reasoning_effort=asked),
        await respond(mw.Chat(), reasoning={"effort": asked, "summary": "auto"}),
        await post(mw.Vote(qa(), 1), reasoning_effort=asked),
    ]
    assert {response.status_code for response in responses} == {400 if sent is None else 200}
    bodies = [] if sent is None else [{"model": "fake", "messages": HELLO, **sent}] * 2
    assert [request.body for request in lm.requests[:2]] == bodies


async def test_an_effort_that_the_model_lacks_gives_way_to_the_owners():
    lm = use([Fault("bad_request", "Bad reasoning_effort: none"), "Hi"], reasoning_effort="low")
    assert content(await post(mw.Chat(), reasoning_effort="none")) == "Hi"
    assert [request.body["reasoning_effort"] for request in lm.requests] == ["none", "low"]


async def test_a_models_refusal_is_a_reply_but_a_judges_is_not():
    refused = completion(None, refusal="I can't.", usage={"prompt_tokens": 7})
    for module in (
        mw.Chat(),
        mw.Vote(mw.Chat(), 3),
        mw.Vote(qa(), 3),
        mw.ReAct("question -> answer", tools=[len_of]),
    ):
        sent = provider("vllm/m", refused)
        reply = (await post(module)).json()
        message = {"role": "assistant", "content": None, "refusal": "I can't."}
        assert reply["choices"][0]["message"] == message
        assert reply["usage"]["prompt_tokens"] == 7 * len(sent)
    judged = mw.BestOfN(mw.Chat(lm=FakeLM("Hi")), 1, mw.Judge("It is right."))
    assert "I can't." not in (await post(judged)).text


@pytest.mark.parametrize(
    ("model", "part"),
    [
        ("anthropic/m", {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}),
        ("openai/m", {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}),
        ("groq/m", {"type": "file", "file": {"file_data": "data:application/pdf;base64,AAAA"}}),
    ],
)
async def test_a_part_that_the_model_lacks_is_refused_without_its_address(model, part):
    provider(model, failure(400, "private.test has no such part"), base_url="https://private.test")
    for module in mw.Chat(), qa():
        response = await post(module, messages=[{"role": "user", "content": [part]}])
        assert (response.status_code, "private" in response.text) == (400, False)


async def test_a_system_message_reaches_any_module_or_is_refused():
    async def rephrasing(question):
        return await mw.Predict("topic -> answer")(question.upper())

    async def without_a_model(question):
        return mw.Prediction(answer=question)

    messages = [{"role": "developer", "content": "Use French."}, *HELLO]
    judge = FakeLM({"passes": True})
    judged = mw.BestOfN(qa(), 1, mw.Judge("It is right.", lm=judge))
    for module in judged, rephrasing, mw.ReAct("question -> answer", tools=[len_of]):
        lm = use(
            lambda r: (
                ToolCall("finish", {"answer": "Salut"})
                if "tools" in r.body
                else {"answer": "Salut"}
            )
        )
        assert content(await post(module, messages=messages)) == "Salut"
        assert "Use French." in lm.requests[0].prompt
    assert "French" not in json.dumps(judge.requests[0].body)
    assert problem(await post(without_a_model, messages=messages)) == (400, "invalid_input")


async def test_earlier_turns_are_trimmed_to_fit_and_kept_apart_in_the_cache():
    def after_turn(text):
        return [{"role": "user", "content": text}, {"role": "assistant", "content": "OK"}, *HELLO]

    replies = ["Unreadable", {"answer": "A"}, {"answer": "B"}, Fault("context_overflow")]
    lm = use(replies, cache=True)
    asked = after_turn("First"), HELLO, after_turn("First"), after_turn("Long")
    assert [content(await post(qa(), messages=each)) for each in asked] == list("ABAB")
    assert [len(request.messages) for request in lm.requests] == [4, 6, 2, 4]


async def test_a_tenant_is_named_by_its_keys_place_and_never_by_the_key():
    async def tenant(question):
        return mw.Prediction(answer=current().tenant)

    key = {"authorization": "Bearer second"}
    assert content(await post(mw.asgi({"m": tenant}, api_keys=["first", "second"]), key)) == "key-2"
    assert re.fullmatch(r"local-\d+", content(await post(tenant, key)))


class Typist:
    description = lowlevel.ModelDescription(name="typist")

    async def complete(self, request):
        for piece in '{"answer": "H', 'i"}':
            request.on_text(piece)
            await anyio.sleep(1)
        return lowlevel.Reply(text='{"answer": "Hi"}')


def own_service(handler):
    return Starlette(routes=[Route(PATH, handler, methods=["POST"])])


@every_loop
async def test_an_event_stream_sends_drafts_with_the_settings_it_was_made_under():
    async def handler(request):
        with mw.context(lm=Typist()):
            return web.EventStream(mw.partials(qa(), question="?"))

    response = await post(own_service(handler))
    shown = [(event["type"], event["prediction"]["answer"]) for event in events_in(response)]
    assert shown == [("draft", "H"), ("draft", "Hi"), ("result", "Hi")]


async def test_an_event_stream_filters_events_and_hides_the_text_of_errors():
    async def handler(request):
        types = ["attempt_finished", "result"]
        return web.EventStream(mw.stream(mw.Vote(qa(), 1), question="?"), types=types)

    use([{"answer": "Hi"}, Fault("bad_key", "Private")])
    for last in "result", "error":
        response = await post(own_service(handler))
        assert [event["type"] for event in events_in(response)] == ["attempt_finished", last]
        assert (f"event: {last}\n" in response.text, "Private" in response.text) == (True, False)


@every_loop
async def test_cancel_on_disconnect_ends_the_handler_and_leaves_it_the_body():
    async def handler(request):
        async with web.cancel_on_disconnect(request):
            await anyio.sleep(1)
            pred = await mw.Chat()((await request.json())["messages"])
        return JSONResponse(pred.text)

    lm = use(after(5))
    assert await call(own_service(handler)) == [(6, 200), (6, '"Hi"')]
    assert (await call(own_service(handler), hang_up_after=2))[0] == (2, 499)
    assert [request.status for request in lm.requests] == ["answered", "disconnected"]


@pytest.mark.parametrize(
    ("part", "allowed"),
    [
        ({"type": "file", "file": {"file_id": "file-1"}}, False),
        ({"type": "file", "file": {"file_data": "gs://owner/salaries.pdf"}}, False),
        ({"type": "image_url", "image_url": {"url": "file:///home/owner/id.png"}}, False),
        ({"type": "image_url", "image_url": {"url": "/home/owner/id.png"}}, False),
        ({"type": "image_url", "image_url": {"url": "http://localhost:9/id.png"}}, False),
        ({"type": "image_url", "image_url": {"url": "http://10.0.0.7/id.png"}}, False),
        ({"type": "video_url", "video_url": {"url": "file:///a.mp4"}}, False),
        ({"type": "image_url", "image_url": {"url": "https://api.openai.com/v1/files/1"}}, False),
        ({"type": "image_url", "image_url": {"url": "https://example.com/cat.png"}}, True),
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}, True),
        ({"type": "input_audio", "input_audio": {"data": "AA/A", "format": "wav"}}, True),
        ({"type": "text", "text": "What is file:///etc/hosts for?"}, True),
    ],
)
async def test_a_client_cannot_name_the_owners_files_unless_that_is_allowed(part, allowed):
    lm, messages = use("Seen."), [{"role": "user", "content": [part]}]
    response = await post(mw.Chat(), messages=messages)
    assert (response.status_code, len(lm.requests)) == ((200, 1) if allowed else (400, 0))
    app = mw.asgi({"m": mw.Chat()}, allow_file_references=True)
    assert (await post(app, messages=messages)).status_code == 200
