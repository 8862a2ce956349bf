"""One structured call, written the best way that we found for each client.

Each function imports its own library, so that a fresh process loads only that one.
"""

import os
from collections.abc import Awaitable, Callable
from typing import Any

Ask = Callable[[str], Awaitable[str]]

# A real name, so that the clients that work out a call's cost do so here.
MODEL = "gpt-4.1-mini"
KEY = "sk-" + "0123456789abcdef" * 3
SIGNATURE = "question -> reasoning, answer, confidence: float"
INSTRUCTIONS = "Answer the question. Give your reasoning, the answer and your confidence."


def answer_type(confidence: bool = True) -> Any:
    import pydantic

    more: dict[str, Any] = {"confidence": float} if confidence else {}
    return pydantic.create_model("Answer", reasoning=str, answer=str, **more)


def messages(question: str) -> list[Any]:
    return [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": question}]


def manyways(url: str, width: int) -> Ask:
    import manyways as mw

    lm = mw.LM(MODEL, base_url=url, api_key=KEY, limits=mw.Limits(concurrency=width))
    return asking(mw.Predict(SIGNATURE, lm=lm).acall)


def sdk_client(url: str, width: int, aiohttp: bool = False, **options: Any) -> Any:
    import httpx2
    import openai

    limits = httpx2.Limits(max_connections=width, max_keepalive_connections=width)
    kind = openai.DefaultAioHttpClient if aiohttp else openai.DefaultAsyncHttpxClient
    return openai.AsyncOpenAI(base_url=url, api_key=KEY, http_client=kind(limits=limits), **options)


def sdk(url: str, width: int, aiohttp: bool = False) -> Ask:
    client, answer = sdk_client(url, width, aiohttp), answer_type()

    async def ask(question: str) -> str:
        completion = await client.chat.completions.parse(
            model=MODEL, messages=messages(question), response_format=answer
        )
        return completion.choices[0].message.parsed.answer

    return ask


def sdk_on_aiohttp(url: str, width: int) -> Ask:
    return sdk(url, width, aiohttp=True)


def dspy_with(url: str, width: int, trace: bool = False, **options: Any) -> Any:
    """DSPy, set up with no cache, history or trace, and a pool and threads for `width` calls."""
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    import dspy
    from dspy.clients.engines.lm15_engine import AsyncLM15Engine, LM15Engine
    from dspy.lm15 import RouterConfig

    config = RouterConfig(
        api_keys={"openai-chat": KEY}, base_urls={"openai-chat": url}, max_connections=width
    )
    engines = {"engine": LM15Engine(config), "async_engine": AsyncLM15Engine(config)}
    for engine in engines.values():
        engine.supports_function_calling = True
    lm = dspy.LM(f"openai/{MODEL}", cache=False, **engines, **options)
    dspy.configure(
        lm=lm,
        disable_history=True,
        max_trace_size=100 * trace,
        async_max_workers=width,
        warn_on_type_mismatch=False,
    )
    return dspy


def dspy(url: str, width: int) -> Ask:
    return asking(dspy_with(url, width).Predict(SIGNATURE).acall)


def dspy_as_installed(url: str, width: int, signature: str = SIGNATURE) -> Ask:
    """With only the cache turned off. Its pool keeps it to 100 concurrent requests."""
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    import dspy

    lm = dspy.LM(f"openai/{MODEL}", model_type="chat", api_base=url, api_key=KEY, cache=False)
    dspy.configure(lm=lm)
    return asking(dspy.Predict(signature).acall)


def asking(program: Callable[..., Awaitable[Any]]) -> Ask:
    async def ask(question: str) -> str:
        return (await program(question=question)).answer

    return ask


def pydantic_ai(url: str, width: int) -> Ask:
    from pydantic_ai import Agent, NativeOutput
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(openai_client=sdk_client(url, width, aiohttp=True))
    model = OpenAIChatModel(MODEL, provider=provider)
    agent = Agent(model, output_type=NativeOutput(answer_type()), instructions=INSTRUCTIONS)

    async def ask(question: str) -> str:
        return (await agent.run(question)).output.answer

    return ask


def bare_httpx(url: str, width: int) -> Ask:
    """No retries, limits or validation. A client to a connection, since one pool does not scale."""
    import json
    import ssl

    import httpx

    idle: list[httpx.AsyncClient] = []
    tls, headers = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), {"authorization": f"Bearer {KEY}"}
    if url.startswith("https"):
        tls.load_default_certs()
    kinds = {"reasoning": "string", "answer": "string", "confidence": "number"}
    schema = {"type": "object", "properties": {n: {"type": kind} for n, kind in kinds.items()}}
    form = {"type": "json_schema", "json_schema": {"name": "Answer", "schema": schema}}

    async def ask(question: str) -> str:
        client = (
            idle.pop() if idle else httpx.AsyncClient(verify=tls, trust_env=False, timeout=None)
        )
        body = {"model": MODEL, "messages": messages(question), "response_format": form}
        response = await client.post(f"{url}/chat/completions", json=body, headers=headers)
        idle.append(client)
        return json.loads(response.json()["choices"][0]["message"]["content"])["answer"]

    return ask


CLIENTS: dict[str, Callable[[str, int], Ask]] = {
    "manyways": manyways,
    "bare httpx": bare_httpx,
    "OpenAI SDK on aiohttp": sdk_on_aiohttp,
    "OpenAI SDK": sdk,
    "DSPy, tuned": dspy,
    "DSPy, as installed": dspy_as_installed,
    "pydantic-ai": pydantic_ai,
}
