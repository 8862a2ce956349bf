"""A refund agent that pays into a file, and a process that runs it in workers that can be killed.

`serve` reads one job from each line of its input, and forks the job's workers, which so import
nothing. They report in lines of JSON. The job's last line has their exit codes.
"""

import json
import os
import signal
import sqlite3
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import anyio

import manyways as mw
from manyways import blocking
from manyways.testing import FakeLM, ToolCall

FINISH = ToolCall("finish", {"answer": "done"})


def step(name):
    """A point at which a worker can wait or die. It goes unseen by a checkpoint's fingerprint."""
    sys.audit("refund.step", name)


def reply(request):
    """Pays each order that the question names, one in each turn."""
    orders = request.prompt.removeprefix("question: ").split()
    paid = sum(message["role"] == "tool" for message in request.messages)
    step("later request" if paid else "first request")
    return ToolCall("pay", {"order": orders[paid]}) if paid < len(orders) else FINISH


class Till:
    def __init__(self, folder):
        self.path = str(Path(folder, "payments"))

    def pay(self, order: str):
        step("before paying")
        with open(self.path, "a") as file:
            file.write(f"{order} {mw.Tool.call_id()}\n")
        step("after paying")
        return "Paid."

    def agent(self, approval=False, replies=reply, kind=blocking.ReAct, **options):
        tool = mw.Tool(self.pay, side_effects=True, approval=approval)
        lm = FakeLM(replies, max_retries=0)
        return kind("question -> answer", tools=[tool], lm=lm, **options)

    def payments(self):
        """Each payment's order and call id."""
        path = Path(self.path)
        lines = path.read_text().splitlines() if path.exists() else []
        return [tuple(line.split()) for line in lines]

    def orders(self):
        return Counter(order for order, _ in self.payments())


class FatalTill(Till):
    def pay(self, order: str):
        result = super().pay(order)
        if order == "fatal":
            os.kill(os.getpid(), signal.SIGKILL)
        return result


def report(value):
    os.write(1, json.dumps(value).encode() + b"\n")


def watch_steps(job):
    """Die at the step that has the number `die_at`, counting only those named `only` if given."""
    seen = []
    connect = sqlite3.connect

    def on_step(name):
        if job.get("hold") == name:
            report(name)
            os.read(0, 1)
        if job.get("only", name) == name:
            seen.append(name)
            if len(seen) == job.get("die_at"):
                report(name)
                os.kill(os.getpid(), signal.SIGKILL)

    def on_statement(text):
        if text.startswith(("INSERT", "UPDATE", "COMMIT")):
            on_step("write")

    def traced(*args, **options):
        db = connect(*args, **options)
        db.set_trace_callback(on_statement)
        return db

    sys.addaudithook(lambda event, args: event == "refund.step" and on_step(*args))
    sqlite3.connect = traced


async def resume(job):
    agent = Till(job["folder"]).agent(approval=True, store=job["store"], kind=mw.ReAct)

    async def click():
        try:
            report((await agent.resume(job["state"], job["decisions"])).answer)
        except mw.Error as error:
            report(type(error).__name__)

    async with anyio.create_task_group() as group:
        for _ in range(job.get("clicks", 1)):
            group.start_soon(click)


async def batch(job):
    agent = Till(job["folder"]).agent(store=job["store"], kind=mw.ReAct)
    checkpoint = Path(job["folder"], "out.jsonl")
    options = {"concurrency": 4, "checkpoint": checkpoint, "decisions": job.get("decisions")}
    await mw.batch(agent, job["rows"], progress=False, **options)


def work(job):
    try:
        watch_steps(job)
        anyio.run(batch if "rows" in job else resume, job)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def serve():
    with tempfile.TemporaryDirectory() as folder:  # This loads what is imported on first use.
        rows = [{"question": "A"}]
        anyio.run(batch, {"folder": folder, "store": f"{folder}/runs.sqlite", "rows": rows})
    for line in sys.stdin:
        job = json.loads(line)
        workers = [os.fork() or work(job) for _ in range(job.get("workers", 1))]
        report([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in workers])
