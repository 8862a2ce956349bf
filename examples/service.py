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
import uuid
from collections.abc import AsyncIterator, Awaitable
from dataclasses import asdict, dataclass, replace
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


async def refund(order: str, dollars: float) -> str:
    """Pay a customer back."""
    # A real payment service would take the call's id as an idempotency key.
    print(f"Refund {mw.Tool.call_id()}: ${dollars:g} for {order!r}", flush=True)
    return "Refunded."


def create_app(tenants: list[Tenant], folder: anyio.Path) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        await folder.mkdir(mode=0o700, exist_ok=True)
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
    tools = [mw.Tool(refund, approval=True)]
    support = mw.ReAct("text -> reply", tools=tools, store=folder / "runs.sqlite")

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

    async def reply_or_pause(work: Awaitable[mw.Prediction], tenant: Tenant) -> Response:
        try:
            return JSONResponse({"reply": (await work).reply})
        except mw.Paused as paused:
            # Whoever can edit a state chooses the tool's arguments, so the client gets only an id.
            approval = uuid.uuid4()
            await (folder / f"{tenant.name}-{approval}.json").write_text(json.dumps(paused.state))
            calls = [asdict(call) for call in paused.calls]
            return JSONResponse({"approval": str(approval), "calls": calls}, 202)

    @app.post("/support")
    async def ask(job: Job, tenant: Caller, request: Request) -> Response:
        async with cancel_on_disconnect(request):
            with tenant.settings(job.seconds):
                return await reply_or_pause(support(text=job.text), tenant)

    @app.post("/approvals/{approval}")
    async def decide(
        approval: uuid.UUID, decisions: dict[str, pydantic.StrictBool | str], tenant: Caller
    ) -> Response:
        # A client may send this as often as it likes, to any worker. The refund is made once.
        saved = folder / f"{tenant.name}-{approval}.json"
        if not await saved.exists():
            raise HTTPException(404, "There is no such approval.")
        state = json.loads(await saved.read_text())
        with tenant.settings():
            return await reply_or_pause(support.resume(state, decisions), tenant)

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--folder", type=anyio.Path, default="approvals", help="for paused runs")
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
        app = create_app([free, pro], options.folder)
        uvicorn.run(app, port=options.port, timeout_graceful_shutdown=10)
