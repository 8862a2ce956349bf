import email.utils
import errno
import json
import os
import subprocess
import sys
import time

import anyio
import httpx
import pytest
from helpers import CHAT, URL, Stopwatch, as_number, completion, failure, gather, qa, virtual_clock  # noqa: F401
from wire_samples import served

import manyways as mw
from manyways.testing import Simulator


def ask(**options):
    return qa(lm=mw.LM("m", base_url=URL, price=(1, 2), **options))("q")


def bodies(route):
    return [json.loads(call.request.content) for call in route.calls]


@pytest.mark.parametrize(
    ("model", "variable", "url", "name", "cap"),
    [
        ("gpt-6-luna", "OPENAI", "api.openai.com/v1/responses", None, "max_output_tokens"),
        ("openai/ft:a/b", "OPENAI", "api.openai.com/v1/responses", None, "max_output_tokens"),
        (
            "azure/mine",
            "AZURE_OPENAI",
            "r.openai.azure.com/openai/v1/responses",
            None,
            "max_output_tokens",
        ),
        ("anthropic/c", "ANTHROPIC", "api.anthropic.com/v1/messages", None, "max_tokens"),
        (
            "gemini/g",
            "GEMINI",
            "generativelanguage.googleapis.com/v1beta/openai",
            "g",
            "max_tokens",
        ),
        ("openrouter/a/b", "OPENROUTER", "openrouter.ai/api/v1", "a/b", "max_tokens"),
        ("groq/openai/oss", "GROQ", "api.groq.com/openai/v1", "openai/oss", "max_tokens"),
        ("deepseek/d", "DEEPSEEK", "api.deepseek.com", "d", "max_tokens"),
        ("together/t", "TOGETHER", "api.together.ai/v1", "t", "max_completion_tokens"),
        ("ollama/o:20b", None, "localhost:11434/v1", "o:20b", "max_tokens"),
        ("vllm/v", None, "localhost:8000/v1", "v", "max_tokens"),
        ("llamacpp/l", None, "localhost:8080/v1", "l", "max_tokens"),
    ],
)
async def test_provider_prefixes(model, variable, url, name, cap, respx_mock, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "key-of-OPENAI")
    monkeypatch.setenv(f"{variable}_API_KEY", f"key-of-{variable}")
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://r.openai.azure.com/")
    route = respx_mock.route().mock(failure(400))
    with pytest.raises(mw.LMError, match="400"):
        await qa(lm=mw.LM(model, max_completion_tokens=9))("q")
    sent, (body,) = route.calls[0].request, bodies(route)
    assert str(sent.url).partition("://")[2] == url + ("/chat/completions" if name else "")
    assert (body["model"], body[cap]) == (name or model.split("/", 1)[-1], 9)
    keys = [value.split()[-1] for value in sent.headers.values() if "key-of" in value]
    assert keys == ([f"key-of-{variable}"] if variable else [])


def test_a_slash_in_a_name_is_kept_at_another_providers_address():
    assert mw.LM("openai/oss", base_url="https://api.groq.com/openai/v1").model == "openai/oss"
    assert mw.LM("Qwen/Qwen3", api_base=URL).model == "Qwen/Qwen3"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"baseurl": URL}, "base_url="),
        ({"base_ur": URL}, "base_url="),
        ({"apiBase": URL}, "base_url="),
        ({"endpoint": URL}, "base_url="),
        ({"openai_base_url": URL}, "base_url="),
        ({"target": URL}, "base_url="),
        ({"access_token": "k"}, "api_key="),
        ({"config": {}}, "keyword arguments"),
        ({"apikey": "k"}, "api_key="),
        ({"num_retries": 1}, "max_retries="),
        ({"requests_per_minute": 1}, "mw.Limits"),
        ({"n": 3}, "use a strategy"),
        ({"stop": {1}}, "not JSON"),
        ({"base_url": "localhost:8000"}, "must be an address"),
        ({"base_url": ""}, "must be an address"),
        ({"base_url": CHAT}, "stop before the route"),
        ({"base_url": "https://u:p@host/v1"}, "holds a secret"),
        ({"api_key": "a\nb"}, "one line"),
        ({"limits": 5}, "mw.Limits"),
        ({"timeout": 0}, "timeout"),
        ({"api": "messages"}, "'anthropic'"),
        ({"price": 1}, "input, output"),
        ({"model": "grok/x"}, "Did you mean 'groq'"),
        ({"model": "azure/x"}, "AZURE_OPENAI_ENDPOINT"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(mw.ConfigurationError, match=cause):
        mw.LM(**{"model": "m"} | options)


async def test_a_missing_key_is_named_before_any_request(respx_mock):
    with pytest.raises(mw.AuthenticationError, match="GROQ_API_KEY"):
        await qa(lm=mw.LM("groq/m"))("q")
    assert not respx_mock.calls


async def test_extra_body_and_a_users_http_client():
    def handle(request):
        seen.append((request.headers["x-mine"], json.loads(request.content)["timeout"]))
        return completion()

    seen = []
    async with httpx.AsyncClient(
        transport=httpx.MockTransport(handle), headers={"x-mine": "1"}
    ) as client:
        await ask(http_client=client, extra_body={"timeout": 5})
    assert seen == [("1", 5)]


@pytest.mark.parametrize(
    ("response", "seconds"),
    [
        (failure(429, headers={"retry-after": "2.5"}), 2.5),
        (failure(503, headers={"retry-after-ms": "1500", "retry-after": "2"}), 1.5),
        (failure(429, headers={"x-ms-retry-after-ms": "3000"}), 3),
        (failure(429, headers={"x-ratelimit-reset": "4"}), 4),
        (httpx.Response(429, json=[{"error": {"details": [{"retryDelay": "45.8s"}]}}]), 45.8),
    ],
)
async def test_a_retry_waits_as_long_as_asked(response, seconds, respx_mock):
    respx_mock.post(CHAT).mock(side_effect=[response, completion()])
    clock = Stopwatch()
    calls = mw.details(await ask()).calls
    assert ([call.status for call in calls], clock()) == (["failed", "completed"], seconds)


async def test_waits_given_as_dates(respx_mock):
    soon = time.time() + 3600
    for response in (
        failure(503, headers={"retry-after": email.utils.formatdate(soon, usegmt=True)}),
        failure(429, metadata={"headers": {"X-RateLimit-Reset": str(int(soon * 1000))}}),
    ):
        respx_mock.post(CHAT).mock(response)
        with pytest.raises(mw.LMError) as caught:
            await ask()
        assert 3400 < caught.value.retry_after <= 3600


def too_large(status, requested):
    return failure(status, f"Request too large: Limit 30000, Requested {requested}")


RETRIED = [
    *((failure(status), mw.LMError) for status in (408, 409, 500, 503, 529)),
    (failure(429, "Check your quota and billing", code="slow_down"), mw.RateLimitError),
    (too_large(429, 200), mw.RateLimitError),
    (too_large(413, 200), mw.RateLimitError),
    (failure(400, headers={"x-should-retry": "true"}), mw.LMError),
    (httpx.Response(520, html="<html><title>Origin error</title>"), mw.LMError),
    (httpx.Response(200, text="<html>"), mw.LMError),
    (httpx.Response(200, json={"choices": []}), mw.LMError),
    (httpx.Response(200, content=b"[" * 100_000), mw.LMError),
    (failure(200, code=429), mw.RateLimitError),
    (completion(finish="error"), mw.LMError),
    (httpx.RemoteProtocolError("Server disconnected"), mw.LMError),
    (httpx.ConnectError("refused"), mw.LMError),
]
SPENT = ["insufficient_quota", "credit_balance_exhausted", "organization_spend_limit_exceeded"]
SPENT += ["project_spend_limit_exceeded", "organization_usage_limit_exceeded"]
PERMANENT = [
    *((failure(429, code=code), mw.RateLimitError) for code in SPENT),
    (failure(429, type="insufficient_quota"), mw.RateLimitError),
    (failure(402), mw.RateLimitError),
    (failure(200, code=402), mw.RateLimitError),
    (failure(429, details={"error_code": "enforced_spend_limit_reached"}), mw.RateLimitError),
    (failure(429, details=[{"violations": [{"quotaId": "RequestsPerDay"}]}]), mw.RateLimitError),
    (failure(429, headers={"retry-after": "86400"}), mw.RateLimitError),
    (failure(401), mw.AuthenticationError),
    (failure(403), mw.AuthenticationError),
    (failure(400, details=[{"reason": "API_KEY_INVALID"}]), mw.AuthenticationError),
    (failure(404, "no such model"), mw.LMError),
]
OVERFLOWS = ["exceeds the context window", "prompt is too long", "The input token count is"]
OVERFLOWS += ["maximum context length", "reduce the length of the messages"]
OVERFLOWS += ["longer than the model's context length", "exceeds the available context size"]
OVERFLOWS += ["exceeded max context length"]
ONCE = [
    *((failure(400, words), mw.ContextWindowError) for words in OVERFLOWS),
    (failure(400, code="context_length_exceeded"), mw.ContextWindowError),
    (failure(413, type="request_too_large"), mw.ContextWindowError),
    (too_large(429, 36278), mw.ContextWindowError),
    (failure(400, code="content_filter"), mw.LMError),
    (failure(500, headers={"x-should-retry": "false"}), mw.LMError),
    (completion(None, refusal="I will not"), mw.LMError),
    (completion(None, finish="content_filter"), mw.LMError),
]


@pytest.mark.parametrize(
    ("response", "kind", "requests"),
    [*((*r, 6) for r in RETRIED), *((*r, 2) for r in ONCE), *((*r, 1) for r in PERMANENT)],
)
async def test_errors_are_sorted_by_what_mends_them(response, kind, requests, respx_mock):
    route = respx_mock.post(CHAT).mock(side_effect=[response] * 9)
    lm = mw.LM("m", base_url=URL, max_retries=2)
    with pytest.raises(mw.LMError, match=f"m at {URL}") as caught:
        await mw.BestOfN(qa(), 2, as_number, concurrency=1, lm=lm)("q")
    assert (type(caught.value), route.call_count) == (kind, requests)


class Trickle(httpx.AsyncByteStream):
    def __init__(self, chunk, seconds):
        self.chunk, self.seconds = chunk, seconds

    async def __aiter__(self):
        while True:
            await anyio.sleep(self.seconds)
            yield self.chunk


def endless(chunk, seconds):
    transport = httpx.MockTransport(lambda _: httpx.Response(200, stream=Trickle(chunk, seconds)))
    return httpx.AsyncClient(transport=transport)


async def test_the_timeout_is_for_a_whole_try_from_when_it_leaves_the_limiter():
    async def times_out():
        with pytest.raises(mw.LMTimeoutError, match="within 10 s"):
            await ask(http_client=endless(b"\n", 3), timeout=10, max_retries=0, limits=limits)
        return clock()

    limits, clock = mw.Limits(concurrency=1), Stopwatch()
    assert sorted(await gather(times_out(), times_out())) == [10, 20]


async def test_an_endless_reply_is_refused():
    with pytest.raises(mw.LMError, match="over 64 MiB"):
        await ask(http_client=endless(b"x" * 2**20, 0.001))


async def test_our_own_temperature_is_dropped_if_refused_but_the_users_is_an_error(respx_mock):
    def handle(request):
        if b"temperature" in request.content:
            return failure(400, "Unsupported value", param="temperature", code="unsupported_value")
        return completion('{"answer": "1"}')

    route, lm = respx_mock.post(CHAT).mock(side_effect=handle), mw.LM("m", base_url=URL)
    best = mw.BestOfN(qa(), 4, as_number, lm=lm)
    with pytest.warns(UserWarning, match="refuses the strategy's default temperature") as caught:
        await best("q")
    before = route.call_count
    await best("q")
    assert (len(caught), route.call_count - before) == (1, 4)
    with pytest.raises(mw.LMError, match="Unsupported value"):
        await mw.BestOfN(qa(), 4, as_number, lm=lm, temperature=1.0)("q")


async def test_a_refused_schema_falls_back_and_is_remembered_for_the_signature(respx_mock):
    def handle(request):
        refuse = b"response_format" in request.content and b"question" in request.content
        return failure(400, "This response_format is unavailable") if refuse else reply

    reply = completion('{"answer": "x", "b": "y"}')
    route, lm = respx_mock.post(CHAT).mock(side_effect=handle), mw.LM("m", base_url=URL)
    for module in qa(lm=lm), qa(lm=lm), mw.Predict("a -> b", lm=lm):
        await module("q")
    kinds = [body.get("response_format", {}).get("type") for body in bodies(route)]
    assert kinds == ["json_schema", "json_object", None, None, "json_schema"]


async def test_refused_stream_options_are_dropped(respx_mock):
    refusal = failure(422, "Unknown field stream_options")
    route = respx_mock.post(CHAT).mock(side_effect=[refusal, completion()])
    await ask(stream=True)
    assert ["stream_options" in body for body in bodies(route)] == [True, False]


async def test_a_reply_that_the_provider_rejected_is_asked_for_again(respx_mock):
    rejected = failure(400, "See the schema", code="json_validate_failed", failed_generation="oops")
    route = respx_mock.post(CHAT).mock(side_effect=[rejected, completion()])
    assert (await ask()).answer == "ok"
    assert bodies(route)[1]["messages"][-2]["content"] == "oops"
    assert bodies(route)[1]["response_format"]["type"] == "json_schema"


@pytest.mark.parametrize(("prefix", "streams"), [("llamacpp", True), ("vllm", False)])
async def test_it_streams_only_where_that_is_how_to_cancel(prefix, streams, respx_mock):
    route = respx_mock.post(CHAT).mock(completion('{"answer": "0"}'))
    mw.configure(lm=mw.LM(f"{prefix}/m", base_url=URL))
    await qa()("q")
    await mw.BestOfN(qa(), 2, as_number)("q")
    await mw.BestOfN(qa(), 2, as_number, 1, concurrency=1)("q")
    await mw.BestOfN(qa(), 2, as_number, 1)("q")
    assert ["stream" in body for body in bodies(route)] == [False] * 5 + [streams] * 2


async def test_a_refusal_that_nothing_mends_is_not_sent_again(respx_mock):
    route = respx_mock.post(CHAT).mock(failure(400, "property 'store' is unsupported"))
    with pytest.raises(mw.LMError, match="store"):
        await ask(extra_body={"store": False})
    assert route.call_count == 1


async def test_a_passing_500_does_not_turn_the_schema_off(respx_mock):
    flake = failure(500, "Failed to process structured output, please retry")
    route = respx_mock.post(CHAT).mock(side_effect=[flake, completion()])
    await ask()
    assert bodies(route)[0] == bodies(route)[1]


async def test_queued_requests_use_what_was_learned_meanwhile(respx_mock):
    async def handle(request):
        await anyio.sleep(0.1)
        refuse = b"json_schema" in request.content
        return failure(400, "no response_format here") if refuse else completion()

    route = respx_mock.post(CHAT).mock(side_effect=handle)
    module = qa(lm=mw.LM("vllm/m", base_url=URL, limits=mw.Limits(requests_per_minute=60)))
    clock = Stopwatch()
    await gather(*(module("q") for _ in range(20)))
    assert (route.call_count, clock()) == (21, 20.1)


FORK = """
import asyncio, os, signal, sys, httpx, manyways as mw

def ask(response):
    client = httpx.AsyncClient(transport=httpx.MockTransport(lambda _: response))
    lm = mw.LM("gpt-6-luna", api="chat", api_key="k", max_retries=0, http_client=client)
    return asyncio.run(mw.Predict("q -> a", lm=lm)("q"))

try:
    ask(httpx.Response(503))
except mw.LMError:
    while "genai_prices" not in sys.modules:  # its import has begun
        pass
if not os.fork():
    signal.alarm(30)
    body = {"choices": [{"message": {"content": '{"a": "x"}'}}], "usage": {"prompt_tokens": 5}}
    print(mw.details(ask(httpx.Response(200, json=body))).usage.cost > 0, flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_while_the_price_list_loads_can_price_its_calls():
    command = [sys.executable, "-c", FORK]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "True\n"


async def test_a_403_for_one_row_fails_that_row():
    served(lambda request: failure(403) if b"DROP" in request.content else completion())
    results = await mw.batch(qa(), [{"question": q} for q in ("DROP", "a", "b")], concurrency=1)
    assert [result.error is None for result in results] == [False, True, True]


@pytest.mark.parametrize(
    ("response", "seconds"),
    [
        (failure(429, "Try again in 10 seconds."), 10),
        (failure(429, "Please try again in 1m2.5s."), 62.5),
        (failure(429, headers={"retry-after": "9"}, code="insufficient_quota"), 9),
        (failure(498), 0.2),
    ],
)
async def test_what_is_waited_for(response, seconds):
    served(response, completion())
    start = anyio.current_time()
    assert (await qa()("Q")).answer == "ok"
    assert anyio.current_time() - start >= seconds


@pytest.mark.parametrize(
    ("response", "kind", "permanent"),
    [
        (
            failure(400, "input length and `max_tokens` exceed context limit"),
            mw.ContextWindowError,
            False,
        ),
        (failure(400, "It is longer than the maximum model length"), mw.ContextWindowError, False),
        (
            failure(400, "You have reached your specified API usage limits."),
            mw.RateLimitError,
            True,
        ),
        (failure(200, code="image_too_large"), mw.LMError, False),
        (failure(200, code="image_file_not_found"), mw.LMError, False),
        (failure(407), mw.LMError, True),
    ],
)
async def test_what_is_not_retried(response, kind, permanent):
    bodies = served(response)
    with pytest.raises(kind) as raised:
        await qa()("Q")
    assert (raised.value.permanent, len(bodies)) == (permanent, 1)


async def test_a_huge_error_is_read_only_in_part():
    read = []

    async def body():
        for _ in range(300):
            await anyio.lowlevel.checkpoint()
            read.append(1)
            yield b"x" * 2**16

    served(lambda _: httpx.Response(400, content=body()))
    with pytest.raises(mw.LMError, match="answered 400"):
        await qa()("Q")
    assert len(read) < 4


def test_a_request_waits_for_a_socket(monkeypatch):
    connect, refusals = anyio.connect_tcp, [OSError(errno.EMFILE, "Too many open files")] * 2

    async def scarce(*address):
        if refusals:
            raise refusals.pop()
        return await connect(*address)

    monkeypatch.setattr(anyio, "connect_tcp", scarce)
    with Simulator(replies={"answer": "ok"}) as server:
        assert qa(lm=server.lm(max_retries=0)).sync("Q").answer == "ok"
    assert not refusals


@pytest.mark.parametrize(
    "said",
    [
        "Input is too long for requested model.",
        "This model's maximum prompt length is 131072 but the request contains 537812 tokens.",
        "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096.",
        "`inputs` must have less than 4096 tokens. Given: 5000",
        "too many tokens: the total cannot be above 4081",
        "Range of input length should be [1, 30720]",
        "Your request exceeded model token limit: 8192",
        "prompt token count of 130000 exceeds the limit of 128000",
        "Input tokens exceed the configured limit of 272000 tokens.",
        "The number of tokens to keep from the initial prompt is greater than the context length",
        "Prompt exceeds max length",
        "The conversation has 70,000 tokens, which do not fit.",
        "Please shorten your prompt.",
        "It exceeds the available context size",
        "The input (9000 tokens) is longer than the model's context length (8192 tokens).",
    ],
)
def test_an_overflow_is_known_in_other_words(said):
    served(failure(400, said))
    with pytest.raises(mw.ContextWindowError):
        qa().sync("Q")


@pytest.mark.parametrize(
    "said",
    [
        "max_tokens is too large: 99999. This model supports at most 16384 completion tokens.",
        "max_tokens: 200000 > 64000, which is the maximum allowed number of output tokens",
        "Invalid 'input[3].call_id': string too long. Expected a maximum length of 64.",
        "Invalid 'tools': array too long. Expected an array with maximum length 128.",
        "messages.0.content.0.image: image exceeds 5 MB maximum",
        "temperature must be <= 2",
    ],
)
def test_something_else_that_is_too_large_is_no_overflow(said):
    served(failure(400, said))
    with pytest.raises(mw.LMError) as raised:
        qa().sync("Q")
    assert type(raised.value) is mw.LMError
