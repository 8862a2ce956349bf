"""A real `manyways serve`, with the clients that people use and only their base URL changed."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager

import anyio
import httpx
import openai
import pydantic
import pytest
from helpers import gather

from manyways.testing import Fault, Simulator, ToolCall

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("frameworks")]

# The frameworks choose their settings by the model's name, and this is the Agents SDK's default.
MODEL = "gpt-5.6-luna"
QUESTION = "Do I need a coat in Oslo?"
HELLO = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}


class Advice(pydantic.BaseModel):
    coat: bool
    degrees: int


class Place(pydantic.BaseModel):
    city: str


def weather(city: str) -> int:
    """The temperature in a city."""
    return {"Oslo": 3}[city]


def forecaster(request):
    """It calls the tool and then reports its result, but one attempt in three errs each time."""
    is_wrong = request.body["seed"] == 0
    assert request.messages[0] == {"role": "system", "content": "Be brief."}
    last = request.messages[-1]
    if last["role"] != "tool":
        return ToolCall("weather", {"city": "Bergen" if is_wrong else "Oslo"})
    assert last["tool_call_id"] == request.messages[-2]["tool_calls"][0]["id"]
    advice = {"coat": not is_wrong, "degrees": int(last["content"])}
    if request.schema:
        assert request.schema["properties"].keys() == advice.keys()
        return advice
    return ToolCall("final_result", advice)


def read_until(process, words):
    return next(line for line in process.stderr if words in line)


@contextmanager
def serving(options, **popen):
    command = [sys.executable, "-m", "manyways", "serve", *options.split(), "--port", "0", "-q"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **popen) as process:
        try:
            yield process, read_until(process, "running on").split()[4] + "/v1"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def voting_server():
    with Simulator(replies=forecaster) as sim:
        model = f"--model m --base-url {sim.url} --param seed=0 --name {MODEL}"
        with serving(f"chat {model} --strategy vote -n 3 --by field --api-key k") as (_, url):
            yield url


@pytest.fixture
def client_settings(voting_server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", voting_server)
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("PYDANTIC_AI_NO_BANNER", "1")


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_sdk_on_chat_completions(client_settings, stream):
    def ask():
        tools = [openai.pydantic_function_tool(Place, name="weather")]
        options = {"model": MODEL, "messages": messages, "tools": tools, "response_format": Advice}
        if not stream:
            return client.chat.completions.parse(**options).choices[0].message
        with client.chat.completions.stream(**options) as events:
            return events.get_final_completion().choices[0].message

    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    with openai.OpenAI() as client:
        messages.append(ask())
        (call,) = messages[-1].tool_calls
        result = weather(call.function.parsed_arguments.city)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
        assert ask().parsed == Advice(coat=True, degrees=3)


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_sdk_on_responses(client_settings, stream):
    def ask():
        tools = [openai.pydantic_function_tool(Place, name="weather")]
        options = {"model": MODEL, "input": items, "tools": tools, "text_format": Advice}
        if not stream:
            return client.responses.parse(instructions="Be brief.", **options)
        with client.responses.stream(instructions="Be brief.", **options) as events:
            return events.get_final_response()

    items = [{"role": "user", "content": QUESTION}]
    with openai.OpenAI() as client:
        (call,) = ask().output
        result = str(weather(call.parsed_arguments.city))
        items += [call, {"type": "function_call_output", "call_id": call.call_id, "output": result}]
        response = ask()
    assert response.output_parsed == Advice(coat=True, degrees=3)
    assert response.manyways["field_confidence"] == {"coat": 2 / 3, "degrees": 1}


@pytest.fixture
def agents():
    import agents

    agents.set_tracing_disabled(True)
    return agents


@pytest.fixture
def pydantic_ai():
    import pydantic_ai

    pydantic_ai.Agent.instrument_all(False)
    return pydantic_ai


# The frameworks, and not manyways, run on this loop.
@pytest.mark.usefixtures("may_block")
async def test_the_agents_sdk(client_settings, agents):
    tools = [agents.function_tool(weather)]
    agent = agents.Agent("advisor", instructions="Be brief.", tools=tools, output_type=Advice)
    async with openai.AsyncOpenAI() as client:
        config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client))
        whole = await agents.Runner.run(agent, QUESTION, run_config=config)
        streamed = agents.Runner.run_streamed(agent, QUESTION, run_config=config)
        async for _ in streamed.stream_events():
            pass
    assert whole.final_output == streamed.final_output == Advice(coat=True, degrees=3)


@pytest.mark.parametrize("api", ["openai", "openai-chat"])
@pytest.mark.usefixtures("may_block")
async def test_pydantic_ai(client_settings, pydantic_ai, api):
    options = {"instructions": "Be brief.", "tools": [weather], "output_type": Advice}
    if api == "openai-chat":  # There it sends this model no tools while its reasoning is on.
        options["model_settings"] = {"openai_reasoning_effort": "none"}
    async with pydantic_ai.Agent(f"{api}:{MODEL}", **options) as agent:
        assert (await agent.run(QUESTION)).output == Advice(coat=True, degrees=3)
        async with agent.run_stream(QUESTION) as streamed:
            assert await streamed.get_output() == Advice(coat=True, degrees=3)


async def test_a_vote_in_progress_is_finished_after_sigterm():
    async def reply(request):
        await anyio.to_thread.run_sync(is_stopping.wait)
        return "It is 42."

    async def stop():
        await sim.wait_for(lambda: len(sim.requests) == 3)
        process.send_signal(signal.SIGTERM)
        await anyio.to_thread.run_sync(read_until, process, "Waiting for connections")
        is_stopping.set()

    is_stopping = threading.Event()
    with Simulator(replies=reply) as sim:
        options = f"chat --model m --base-url {sim.url} --strategy vote -n 5 --api-key k"
        with serving(options) as (process, url):
            try:
                async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as client:
                    assert (await client.post("chat/completions", json=HELLO)).status_code == 401
                    client.headers["authorization"] = "Bearer k"
                    response, _ = await gather(client.post("chat/completions", json=HELLO), stop())
            finally:
                is_stopping.set()
            assert response.json()["choices"][0]["message"]["content"] == "It is 42."
            assert (url[:17], process.wait()) == ("http://127.0.0.1:", 0)


def test_telemetry_follows_the_standard_variables_and_never_shows_a_key(tmp_path):
    trace = "0af7651916cd43dd8448eb211c80319c"
    headers = {"authorization": "Bearer private-key", "traceparent": f"00-{trace}-{'1' * 16}-01"}
    exporters = {"OTEL_TRACES_EXPORTER": "console", "OTEL_METRICS_EXPORTER": "console"}
    env = {**os.environ, **exporters, "OTEL_SERVICE_NAME": "voter"}
    with Simulator(replies=["Hi", Fault("bad_key")]) as sim, open(tmp_path / "out", "w") as out:
        options = f"chat --model m --base-url {sim.url} --api-key private-key --metrics-by-tenant"
        with serving(options, env=env, stdout=out) as (process, url):
            with httpx.Client(base_url=url, headers=headers, trust_env=False) as client:
                answered = client.post("responses", json={"model": "m", "input": "Hello"})
                failed = client.post("chat/completions", json=HELLO)
            process.terminate()
            log = process.communicate()[1]
    assert f"[{failed.headers['x-request-id']} key-1] A client got status 502" in log
    exported = (tmp_path / "out").read_text()
    records = exported.split("\n}\n")[:-1]
    spans = [record for record in records if "resource_metrics" not in record]
    metrics = next(record for record in records if "resource_metrics" in record)
    assert len(spans) >= 2
    assert all(f'"trace_id": "0x{trace}"' in span and "voter" in span for span in spans)
    assert any(answered.json()["id"] in span for span in spans)
    assert ("key-1" in metrics, "private-key" in exported + log) == (True, False)


STUCK = """
import sys, time
import manyways as mw

def m(question):
    print("called", file=sys.stderr, flush=True)
    if question == "Wait":
        time.sleep(1000)
    return mw.Prediction(answer="x" * 20_000_000)
"""


def test_nothing_that_is_stuck_holds_the_server_past_its_grace(tmp_path):
    def send(question, stream=False, missing=0):
        messages = [{"role": "user", "content": question}]
        body = json.dumps({"model": "m", "messages": messages, "stream": stream})
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(body) + missing}\r\n\r\n"
        clients.append(socket.create_connection(("127.0.0.1", httpx.URL(url).port)))
        clients[-1].sendall((head + body).encode())

    clients = []
    (tmp_path / "stuck.py").write_text(STUCK)
    with serving("stuck.py:m --grace 0", cwd=tmp_path) as (process, url):
        try:
            send("An upload that never ends", missing=1)
            send("Wait")
            send("A reply that is never read")
            send("A stream that is never read", stream=True)
            for _ in range(3):
                read_until(process, "called")
            assert [client.recv(12) for client in clients[2:]] == [b"HTTP/1.1 200"] * 2
            process.send_signal(signal.SIGTERM)
            log = process.communicate(timeout=20)[1]
            assert (process.returncode, "Traceback" in log) == (0, False), log
            assert clients[1].recv(12) == b"HTTP/1.1 503"
        finally:
            for client in clients:
                client.close()


BUILT_ON_USE = """
import manyways as mw

async def solve(question):
    lm = mw.LM("vllm/m", base_url=question)
    await mw.Predict("question -> answer", lm=lm)(question)
    return str(lm.limits.concurrency)
"""


def test_concurrency_reaches_a_model_that_a_function_builds(tmp_path):
    (tmp_path / "job.py").write_text(BUILT_ON_USE)
    with Simulator() as sim, serving("job.py:solve --concurrency 7", cwd=tmp_path) as (_, url):
        reply = httpx.post(f"{url}/responses", json={"model": "solve", "input": sim.url})
    assert reply.json()["output"][0]["content"][0]["text"] == "7"
