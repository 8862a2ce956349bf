"""A FastAPI service with a strategy, an agent that waits for approval, and two tenants.

curl -H 'x-tenant: free' --json '{"text": "..."}' http://127.0.0.1:8000/summarize
curl -H 'x-tenant: pro' --json '{"text": "..."}' -N http://127.0.0.1:8000/summarize/events
curl -H 'x-tenant: pro' --json '{"text": "Refund $20 for A17."}' http://127.0.0.1:8000/support
curl -H 'x-tenant: pro' --json '{"CALL_ID": true}' http://127.0.0.1:8000/approvals/APPROVAL_ID

To start your own from it, copy this file and pick_model.py, which reads --model and --base-url.
"""

import argparse
import contextlib
import json
import secrets
import sqlite3
from collections.abc import AsyncIterator, Awaitable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import anyio
import pydantic
import uvicorn
from fastapi import Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import JSONResponse, Response
from pick_model import add_model_options, chosen_model

import manyways as mw
from manyways.web import EventStream, cancel_on_disconnect, error_response


def is_short(args: dict[str, Any], pred: mw.Prediction) -> float:
    return min(1.0, 80 / max(1, len(pred.summary)))


summarize = mw.BestOfN(mw.Predict("text -> summary"), N=4, reward_fn=is_short, threshold=1.0)


@dataclass(frozen=True)
class Tenant:
    name: str
    lm: mw.LM
    budget: mw.Budget

    def settings(self, seconds: float = 60) -> contextlib.AbstractContextManager[None]:
        budget = replace(self.budget, seconds=seconds)
        return mw.context(lm=self.lm, budget=budget, tenant=self.name)


class Job(pydantic.BaseModel):
    text: str = pydantic.Field(min_length=1, max_length=100_000)
    seconds: float = pydantic.Field(default=30, gt=0, le=60)


@dataclass(frozen=True)
class Database:
    """A SQLite file that all of the service's processes share."""

    path: Path

    async def run(self, statement: str, *values: Any) -> list[Any]:
        def in_transaction() -> list[Any]:
            with contextlib.closing(sqlite3.connect(self.path)) as connection, connection:
                return connection.execute(statement, values).fetchall()

        return await anyio.to_thread.run_sync(in_transaction)

    async def create(self) -> None:
        await self.run("CREATE TABLE IF NOT EXISTS paused (id PRIMARY KEY, tenant, state)")
        await self.run("CREATE TABLE IF NOT EXISTS refunds (id PRIMARY KEY, order_id, dollars)")

    async def save(self, approval: str, tenant: Tenant, state: dict[str, Any]) -> None:
        row = approval, tenant.name, json.dumps(state)
        await self.run("INSERT INTO paused VALUES (?, ?, ?)", *row)

    async def take(self, approval: str, tenant: Tenant) -> dict[str, Any]:
        # One statement reads and deletes the state, so two requests can never both resume it.
        statement = "DELETE FROM paused WHERE id = ? AND tenant = ? RETURNING state"
        rows = await self.run(statement, approval, tenant.name)
        if not rows:
            raise HTTPException(404, "No such approval is waiting.")
        return json.loads(rows[0][0])


def support_agent(database: Database) -> mw.ReAct:
    async def refund(order: str, dollars: float) -> str:
        """Pay a customer back."""
        # This stands in for a payment service, which takes the call's id as an idempotency key.
        row = mw.Tool.call_id(), order, dollars
        await database.run("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", *row)
        return "Refunded."

    return mw.ReAct("text -> reply", tools=[mw.Tool(refund, approval=True)])


def create_app(tenants: list[Tenant], database: Database) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        await database.create()
        yield
        for tenant in tenants:
            await tenant.lm.aclose()

    async def find_tenant(x_tenant: Annotated[str, Header()] = "") -> Tenant:
        # This stands in for your own authentication. Let only staff reach /approvals.
        for tenant in tenants:
            if tenant.name == x_tenant:
                return tenant
        raise HTTPException(401, "Unknown tenant")

    app, Caller = FastAPI(lifespan=lifespan), Annotated[Tenant, Depends(find_tenant)]
    support = support_agent(database)

    @app.exception_handler(mw.Error)
    async def on_error(request: Request, error: mw.Error) -> Response:
        return error_response(error)

    @app.post("/summarize")
    async def as_json(job: Job, tenant: Caller, request: Request) -> dict[str, Any]:
        async with cancel_on_disconnect(request):
            with tenant.settings(job.seconds):
                pred = await summarize(text=job.text)
        details = mw.details(pred)
        outcome = {"reward": details.reward, "stop_reason": details.stop_reason}
        return mw.as_dict(pred, mode="json") | outcome

    @app.post("/summarize/events")
    async def as_events(job: Job, tenant: Caller) -> Response:
        with tenant.settings(job.seconds):
            return EventStream(mw.stream(summarize, text=job.text))

    async def reply_or_pause(
        work: Awaitable[mw.Prediction], tenant: Tenant, approval: str | None = None
    ) -> Response:
        try:
            return JSONResponse({"reply": (await work).reply})
        except mw.Paused as paused:
            # Whoever can edit a state chooses the tool's arguments, so the client gets only an id.
            # A run keeps its id, so a decision that missed its call can simply be sent again.
            approval = approval or secrets.token_urlsafe()
            await database.save(approval, tenant, paused.state)
            calls = [asdict(call) for call in paused.calls]
            return JSONResponse({"approval": approval, "calls": calls}, 202)

    @app.post("/support")
    async def ask(job: Job, tenant: Caller, request: Request) -> Response:
        async with cancel_on_disconnect(request):
            with tenant.settings(job.seconds):
                return await reply_or_pause(support(text=job.text), tenant)

    @app.post("/approvals/{approval}")
    async def decide(
        approval: str, decisions: dict[str, pydantic.StrictBool | str], tenant: Caller
    ) -> Response:
        # This goes on if the client hangs up, since a cancelled run would leave no state.
        state = await database.take(approval, tenant)
        try:
            with tenant.settings():
                return await reply_or_pause(support.resume(state, decisions), tenant, approval)
        except mw.Error as error:
            # The error's state knows which tools have run, so the client may safely try again.
            await database.save(approval, tenant, mw.details(error).state or state)
            raise

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--database", type=Path, default="service.sqlite", help="for approvals")
    options = add_model_options(parser).parse_args()
    with chosen_model(parser, options.model, options.base_url) as lm:
        # Each tenant has its own quota here; give both one Limits object to make them share it.
        def model(**limits: Any) -> mw.LM:
            name = f"llamacpp/{lm.model}" if options.model is None else options.model
            # The small local model has no native tool calls.
            tools = "text" if options.model is None else "native"
            return mw.LM(
                name,
                base_url=lm.base_url,
                max_tokens=300,
                tool_calling=tools,
                limits=mw.Limits(**limits),
            )

        free = Tenant("free", model(concurrency=1, max_queue=2), mw.Budget(requests=2))
        pro = Tenant("pro", model(concurrency=4, max_queue=100), mw.Budget(requests=8))
        # On SIGTERM, calls in progress get 10 s to finish, and are then cancelled.
        app = create_app([free, pro], Database(options.database))
        uvicorn.run(app, port=options.port, timeout_graceful_shutdown=10)
