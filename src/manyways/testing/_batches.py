"""OpenAI's and Anthropic's Batch APIs, on the simulator."""

import asyncio
import email
import json
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from .._protocols import Json
from ._formats import api_at
from ._render import Rendered, as_json
from ._server import Received


@dataclass
class BatchJob:
    """A batch job as the server saw it. `entries` has each request's body, by its id."""

    id: str
    api: str
    entries: dict[str, Json] = field(repr=False)
    input_file: str = ""
    created: float = field(default_factory=time.time)
    results: dict[str, Rendered] | None = field(default=None, repr=False)


class Batches:
    def __init__(self, answer: Callable[[str, Json], Awaitable[Rendered]], seconds: float) -> None:
        self.jobs: list[BatchJob] = []
        self._answer = answer
        self._seconds = seconds
        self._files: dict[str, bytes] = {}
        self._tasks: list[asyncio.Task[None]] = []

    def serve(self, received: Received) -> Rendered | None:
        """None if the route is not one of a Batch API."""
        route = re.search(r"/(files|batches|messages/batches)(?:/([^/]+)(/\w+)?)?$", received.path)
        if route is None:
            return None
        kind, name, content = route.groups()
        if received.method == "POST" and not name:
            return as_json(self._upload(received) if kind == "files" else self._create(received))
        jobs = {job.id: job for job in self.jobs}
        if kind == "files" and name in self._files:
            return Rendered(200, {"content-type": "application/jsonl"}, [self._files[name]])
        if not name:
            listed = [_describe(job, received) for job in reversed(self.jobs)]
            return as_json({"object": "list", "data": listed, "has_more": False})
        if name not in jobs:
            return as_json({"error": {"message": f"There is no {name}."}}, 404)
        if content:
            return Rendered(
                200, {"content-type": "application/jsonl"}, [self._files[f"{name}-out"]]
            )
        return as_json(_describe(jobs[name], received))

    def _upload(self, received: Received) -> Json:
        head = f"content-type: {received.headers['content-type']}\r\n\r\n".encode()
        parts = email.message_from_bytes(head + received.body).walk()
        content = next(part for part in parts if part.get_filename()).get_payload(decode=True)
        assert isinstance(content, bytes)
        name = f"file-{len(self._files)}"
        self._files[name] = content
        file = {"id": name, "object": "file", "bytes": len(content), "created_at": 0}
        return file | {"filename": name, "purpose": "batch", "status": "processed"}

    def _create(self, received: Received) -> Json:
        body = json.loads(received.body)
        name = f"batch-{len(self.jobs)}"
        if "requests" in body:
            job = BatchJob(
                name, "anthropic", {e["custom_id"]: e["params"] for e in body["requests"]}
            )
        else:
            lines = map(json.loads, self._files[body["input_file_id"]].splitlines())
            entries = {line["custom_id"]: line["body"] for line in lines}
            job = BatchJob(name, api_at(body["endpoint"]) or "chat", entries, body["input_file_id"])
        self.jobs.append(job)
        self._tasks.append(asyncio.create_task(self._run(job)))
        return _describe(job, received)

    async def _run(self, job: BatchJob) -> None:
        await asyncio.sleep(self._seconds)
        answers = await asyncio.gather(*(self._answer(job.api, b) for b in job.entries.values()))
        results = dict(zip(job.entries, answers, strict=True))
        lines: dict[bool, list[str]] = {}
        # Providers promise no order, so they come backwards.
        for name in reversed(results):
            failed = results[name].status != 200 and job.api != "anthropic"
            lines.setdefault(failed, []).append(json.dumps(_line(job, name, results[name])))
        for failed, suffix in (False, "out"), (True, "errors"):
            self._files[f"{job.id}-{suffix}"] = "\n".join([*lines.get(failed, ()), ""]).encode()
        job.results = results


def _line(job: BatchJob, name: str, rendered: Rendered) -> Json:
    """A dropped connection stands for an entry that expired."""
    text = b"".join(rendered.chunks)
    body = json.loads(text) if text.startswith(b"{") else {"error": {"message": text.decode()}}
    if job.api != "anthropic":
        response = {"status_code": rendered.status, "request_id": name, "body": body}
        expired = {"response": None, "error": {"code": "batch_expired", "message": "It expired."}}
        outcome = {"response": response, "error": None} if rendered.status else expired
        return {"id": name, "custom_id": name, **outcome}
    result: Json = {"type": "succeeded", "message": body}
    if "error" in body:
        kind = "invalid_request_error" if rendered.status == 400 else "api_error"
        error = {"type": "error", "error": {"type": kind, "message": body["error"]["message"]}}
        result = {"type": "errored", "error": error} if rendered.status else {"type": "expired"}
    return {"custom_id": name, "result": result}


def _describe(job: BatchJob, received: Received) -> Json:
    total = len(job.entries)
    ended = job.results is not None
    good = sum(each.status == 200 for each in (job.results or {}).values())
    bad = total - good if ended else 0
    if job.api == "anthropic":
        created = datetime.fromtimestamp(job.created, UTC).isoformat()
        counts = {"processing": total - good - bad, "succeeded": good, "errored": bad}
        url = f"http://{received.headers['host']}/v1/messages/batches/{job.id}/results"
        return {
            "id": job.id,
            "type": "message_batch",
            "processing_status": "ended" if ended else "in_progress",
            "request_counts": counts | {"canceled": 0, "expired": 0},
            "created_at": created,
            "expires_at": created,
            "results_url": url if ended else None,
        }
    return {
        "id": job.id,
        "object": "batch",
        "endpoint": "/v1/responses" if job.api == "responses" else "/v1/chat/completions",
        "input_file_id": job.input_file,
        "completion_window": "24h",
        "status": "completed" if ended else "in_progress",
        "created_at": int(job.created),
        "request_counts": {"total": total, "completed": good, "failed": bad},
        "output_file_id": f"{job.id}-out" if good else None,
        "error_file_id": f"{job.id}-errors" if bad else None,
    }
