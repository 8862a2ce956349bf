"""A vote behind an OpenAI-compatible endpoint, and a service built from manyways.web."""

import asyncio

import httpx
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route

import manyways as mw
from manyways.testing import FakeLM
from manyways.web import EventStream, cancel_on_disconnect, error_response

mw.configure(lm=FakeLM("It is 42."))
vote = mw.Vote(mw.Chat(extract="number"), 5)
endpoint = mw.asgi(
    {"vote": vote},
    api_keys=["secret"],
    allowed_hosts=["api.test"],
    allowed_origins=["https://chat.test"],
    budget=mw.Budget(requests=5),
    max_calls=10,
)


async def answer(request):
    try:
        async with cancel_on_disconnect(request):
            return JSONResponse((await vote(await request.json())).answer)
    except mw.Error as error:
        return error_response(error)


async def events(request):
    return EventStream(mw.stream(vote, "Six sevens?"), types=["result"])


async def main():
    routes = [Route("/answer", answer, methods=["POST"]), Route("/events", events)]
    transport = httpx.ASGITransport(Starlette(routes=[*routes, Mount("/", endpoint)]))
    key = {"authorization": "Bearer secret"}
    async with httpx.AsyncClient(transport=transport, base_url="http://api.test") as client:
        body = {"model": "vote", "messages": [{"role": "user", "content": "Six sevens?"}]}
        reply = (await client.post("/v1/chat/completions", json=body, headers=key)).json()
        assert reply["choices"][0]["message"]["content"] == "It is 42."
        extra = {"answer", "reward", "confidence", "stop_reason", "requests", "cost"}
        assert reply["manyways"].keys() >= {*extra, "estimated_cost"}
        assert (await client.get("/health")).status_code == 200
        assert (await client.post("/answer", json="Six sevens?")).json() == 42
        assert (await client.post("/answer", json=[])).json()["error"]["code"] == "invalid_input"
        assert (await client.get("/events")).text.count("event: result\n") == 1


asyncio.run(main())
