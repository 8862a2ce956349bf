"""The routes of the OpenAI-compatible server."""

import time
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from .._observe.instrument import clients_trace
from .._protocols import Json
from .._runtime.budget import Budget
from .._runtime.scope import context, using
from .._runtime.tracing import given_call_id
from .._text import shorten, to_json_bytes
from .apis import ChatCall, ResponsesCall, read_json
from .errors import APIError, as_api_error, error_response, overloaded
from .guard import Guard, refuse_references
from .program import Answer, ServedModule
from .streaming import CallStream, HungUp, while_connected

_APIS = {"/v1/chat/completions": ChatCall, "/v1/responses": ResponsesCall}


@dataclass
class Server:
    programs: Mapping[str, ServedModule]
    guard: Guard
    budget: Budget | None
    free_places: int
    allow_file_references: bool
    created: int = field(default_factory=lambda: int(time.time()))

    def app(self) -> Starlette:
        routes = [
            *(Route(path, _Endpoint(self, kind), methods=["POST"]) for path, kind in _APIS.items()),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/health", _health),
        ]
        cors = Middleware(
            CORSMiddleware,
            allow_origins=list(self.guard.origins),
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["retry-after", "x-should-retry", "x-request-id"],
        )
        return Starlette(
            routes=routes,
            middleware=[cors] if self.guard.origins else [],
            exception_handlers={APIError: _refuse, HTTPException: _refuse},
        )

    async def serve(self, kind: type[ChatCall], scope: Scope, receive: Receive, send: Send) -> None:
        """Serve one call. It holds its place until its response has been sent."""
        request = Request(scope, receive)
        tenant = self.guard.admit(request)
        if not self.free_places:
            raise overloaded()
        self.free_places -= 1
        try:
            response = await self._respond(kind, request, tenant)
            await response(scope, receive, send)
        finally:
            self.free_places += 1

    async def _respond(self, kind: type[ChatCall], request: Request, tenant: str) -> Response:
        try:
            call = kind(await read_json(request))
            if not self.allow_file_references:
                refuse_references(call.body.messages, call.names.get("messages", "messages"))
            if call.body.stream:
                return CallStream(self._events(call, request, tenant), call.failure)
            async with while_connected(request.receive):
                answer = await self._answer(call, request, tenant)
            return Response(to_json_bytes(call.whole(answer)), media_type="application/json")
        except (HungUp, ClientDisconnect):
            return Response(status_code=499)
        except Exception as error:
            return error_response(error)

    async def _answer(self, call: ChatCall, request: Request, tenant: str) -> Answer:
        program = self._program(call.body.model)
        with (
            context(tenant=tenant, budget=self.budget),
            using(given_call_id, call.id),
            clients_trace(request.headers),
        ):
            try:
                return await program.answer(call.body.messages, call.options)
            except Exception as error:
                # It is logged here, where the record gets the tenant and the call's id.
                api_error = as_api_error(error)
        api_error.headers["x-request-id"] = call.id
        raise api_error

    async def _events(
        self, call: ChatCall, request: Request, tenant: str
    ) -> AsyncGenerator[Json | str]:
        # Any attempt may still lose or be retried, so no text is sent until the answer is final.
        for event in call.events(await self._answer(call, request, tenant)):
            yield event

    async def _models(self, request: Request) -> Response:
        self.guard.admit(request)
        common = {"object": "model", "created": self.created, "owned_by": "manyways"}
        name = request.path_params.get("name")
        if name:
            self._program(name)
            return JSONResponse({"id": name, **common})
        listed = [{"id": name, **common} for name in self.programs]
        return JSONResponse({"object": "list", "data": listed})

    def _program(self, name: str) -> ServedModule:
        if name not in self.programs:
            served = ", ".join(self.programs)
            message = f"There is no model {shorten(name, 100)!r} here. The models are: {served}."
            raise APIError(404, "model_not_found", message, "model")
        return self.programs[name]


@dataclass
class _Endpoint:
    """Starlette takes an object, unlike a function, for an ASGI application."""

    server: Server
    kind: type[ChatCall]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.server.serve(self.kind, scope, receive, send)


async def _health(request: Request) -> Response:
    # A load balancer sends no key, and its Host header is whatever address it has for us.
    return JSONResponse({"status": "ok"})


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"The routes are POST {', POST '.join(_APIS)}, GET /v1/models and GET /health."
        error = APIError(error.status_code, "unknown_route", message)
    return error_response(error)
