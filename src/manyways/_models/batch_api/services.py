"""The two Batch APIs, behind one interface. Every method raises Fault."""

import hashlib
import json
import re
from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any, NamedTuple

import anyio.to_thread
import httpx

from ..._errors import Error, LMError
from ..._protocols import Json
from ..._text import shorten
from ..exchange import network_fault
from ..faults import Fault, sort_fault
from ..sender import Sender
from ..wire import Wire
from .files import JobRecord

# For one upload or download. A job itself has no time limit.
_HTTP_SECONDS = 600
_CLOCK_SKEW_SECONDS = 300
_ENTRY_ID = re.compile(rb'"custom_id"\s*:\s*"([\w-]+)"')


class Outcome(NamedTuple):
    """What became of one entry: "answered" with an HTTP status and body, or else why not."""

    kind: str
    status: int = 200
    body: Any = None


class State(NamedTuple):
    text: str
    # Once it has ended: the routes of its results, and the outcome of entries that have none.
    results: list[str] | None = None
    otherwise: Outcome = Outcome("expired")


class Service:
    most_entries: int
    most_bytes: int

    def __init__(self, sender: Sender, wire: Wire) -> None:
        self._sender = sender
        self._wire = wire

    async def upload(self, entries: Mapping[str, bytes]) -> str | None:
        """Send ahead whatever the job will refer to, and return its id."""
        return None

    async def create(self, record: JobRecord, entries: Mapping[str, bytes]) -> str:
        raise NotImplementedError

    async def find(self, record: JobRecord, known: Collection[str | None]) -> str | None:
        """The id of a job that may have been created, though we never heard so."""
        raise NotImplementedError

    async def state(self, job_id: str) -> State:
        raise NotImplementedError

    def _outcome(self, line: Json) -> Outcome:
        raise NotImplementedError

    async def results(self, routes: list[str]) -> dict[str, Outcome]:
        found: dict[str, Outcome] = {}
        for route in routes:
            found |= await anyio.to_thread.run_sync(self._read, await self._http("GET", route))
        return found

    def _read(self, content: bytes) -> dict[str, Outcome]:
        """A line that cannot be read fails only its own entry, which is then tried again."""
        found = {}
        for line in content.splitlines():
            try:
                data = json.loads(line)
                found[data["custom_id"]] = self._outcome(data)
            except (ValueError, LookupError, TypeError, AttributeError):
                damaged = Outcome("answered", 200, {"error": "its line of results is damaged"})
                found |= {name.decode(): damaged for name in _ENTRY_ID.findall(line)}
        # A page from a proxy is no reason to pay for the whole job again.
        if not found and content.lstrip()[:1] not in (b"", b"{"):
            raise ValueError("it is not a file of results")
        return found

    async def account(self) -> str:
        """A hash of the key, too short to say anything but whether the key has changed."""
        headers = (await self._sender.secrets(self._wire)).headers
        return hashlib.sha256(repr(sorted(headers.items())).encode()).hexdigest()[:8]

    async def _jobs_since(self, route: str, cursor: str, record: JobRecord) -> list[Json]:
        """The provider's jobs, newest first, back to before this one could have been created."""
        jobs: list[Json] = []
        while True:
            after = f"&{cursor}={jobs[-1]['id']}" if jobs else ""
            page = await self._get(f"{route}?limit=100{after}")
            jobs += page["data"]
            if not (page.get("has_more") and page["data"]):
                return jobs
            if _created(jobs[-1]) < record.created - _CLOCK_SKEW_SECONDS:
                return jobs

    async def _get(self, route: str) -> Any:
        return json.loads(await self._http("GET", route))

    async def _post(self, route: str, **options: Any) -> str:
        """Create something, and return its id."""
        return str(json.loads(await self._http("POST", route, **options))["id"])

    async def _http(self, method: str, route: str, **options: Any) -> bytes:
        sender = self._sender
        endpoint = self._sender.endpoint
        secrets = await sender.secrets(self._wire)
        headers = {**self._wire.HEADERS, **secrets.headers}
        if "content" in options:
            headers["content-type"] = "application/json"
        path, _, query = route.partition("?")
        url = httpx.URL(endpoint.url(path)).copy_merge_params(query)
        try:
            response = await (await sender.client()).request(
                method,
                url,
                headers=headers,
                timeout=_HTTP_SECONDS,
                follow_redirects=False,
                **options,
            )
        except (httpx.HTTPError, OSError) as error:
            fault = network_fault(endpoint, secrets, error)
        else:
            if response.is_success:
                return response.content
            said = secrets.redact(shorten(response.text, 10_000))
            fault = sort_fault(endpoint, response.status_code, response.headers, said)
            if method == "POST" and response.status_code in (404, 405):
                message = f"{endpoint} has no Batch API at {path}. Turn batch_api off."
                fault = Fault(LMError(message, status=response.status_code, permanent=True))
        raise fault


def _created(job: Json) -> float:
    time = job["created_at"]
    return datetime.fromisoformat(time).timestamp() if isinstance(time, str) else float(time)


class OpenAI(Service):
    most_entries = 50_000
    most_bytes = 200 * 10**6

    async def upload(self, entries: Mapping[str, bytes]) -> str:
        line = b'{"custom_id":"%s","method":"POST","url":"/v1%s","body":%s}\n'
        route = self._wire.PATH.encode()
        content = b"".join(line % (name.encode(), route, body) for name, body in entries.items())
        file = {"file": ("requests.jsonl", content, "application/jsonl")}
        return await self._post("/files", data={"purpose": "batch"}, files=file)

    async def create(self, record: JobRecord, entries: Mapping[str, bytes]) -> str:
        job = {"input_file_id": record.input_file, "endpoint": f"/v1{record.path}"}
        return await self._post("/batches", json=job | {"completion_window": "24h"})

    async def find(self, record: JobRecord, known: Collection[str | None]) -> str | None:
        jobs = await self._jobs_since("/batches", "after", record)
        return next((job["id"] for job in jobs if job["input_file_id"] == record.input_file), None)

    async def state(self, job_id: str) -> State:
        job = await self._get(f"/batches/{job_id}")
        status = job["status"]
        counts = job.get("request_counts") or {}
        if status not in ("completed", "expired", "cancelled", "failed"):
            text = status.replace("_", " ")
            if counts.get("total"):
                text += f" ({counts['completed']:,} of {counts['total']:,})"
            return State(text)
        files = filter(None, (job.get("output_file_id"), job.get("error_file_id")))
        otherwise = Outcome("cancelled" if status == "cancelled" else "expired")
        if status == "failed":
            error = ((job.get("errors") or {}).get("data") or [{"message": "the job failed"}])[0]
            too_large = error.get("code") == "token_limit_exceeded"
            otherwise = Outcome("too large" if too_large else "answered", 400, {"error": error})
        return State(status, [f"/files/{file}/content" for file in files], otherwise)

    def _outcome(self, line: Json) -> Outcome:
        response = line.get("response")
        if response and response.get("body"):
            return Outcome("answered", int(response.get("status_code") or 200), response["body"])
        code = (line.get("error") or {}).get("code")
        if code in ("batch_expired", "batch_cancelled"):
            return Outcome(code.removeprefix("batch_"))
        status = int((response or {}).get("status_code") or 200)
        return Outcome("answered", status, {"error": line.get("error") or "it has no result"})


class Anthropic(Service):
    most_entries = 100_000
    most_bytes = 256 * 10**6

    async def create(self, record: JobRecord, entries: Mapping[str, bytes]) -> str:
        items = (b'{"custom_id":"%s","params":%s}' % (n.encode(), b) for n, b in entries.items())
        content = b'{"requests":[%s]}' % b",".join(items)
        return await self._post("/messages/batches", content=content)

    async def find(self, record: JobRecord, known: Collection[str | None]) -> str | None:
        # A job carries no name of ours, so it is known by its size and time. If the only such job
        # is another program's, ours was never created, and its entries are sent again.
        jobs = [
            job
            for job in await self._jobs_since("/messages/batches", "after_id", record)
            if job["id"] not in known
            and sum(job["request_counts"].values()) == len(record.entries)
            and abs(_created(job) - record.created) < _CLOCK_SKEW_SECONDS + _HTTP_SECONDS
        ]
        if len(jobs) > 1:
            names = ", ".join(job["id"] for job in jobs)
            raise Error(f"It may be any of {names}. Write the right one as the `id` in that file.")
        return str(jobs[0]["id"]) if jobs else None

    async def state(self, job_id: str) -> State:
        status = (await self._get(f"/messages/batches/{job_id}"))["processing_status"]
        # Not its `results_url`, so that the key goes to no other address.
        results = [f"/messages/batches/{job_id}/results"] if status == "ended" else None
        return State(status.replace("_", " "), results)

    def _outcome(self, line: Json) -> Outcome:
        result = line["result"]
        if result["type"] in ("succeeded", "errored"):  # an error's status is told by its type
            return Outcome("answered", 200, result.get("message") or result["error"])
        return Outcome("cancelled" if result["type"] == "canceled" else "expired")
