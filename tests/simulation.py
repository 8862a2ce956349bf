"""Whole jobs on a virtual clock, with faults, budgets, kills and edits, all drawn from one seed.

Each reply is a function of its request and its attempt's id, so every job has a healthy run to be
compared with. To run many seeds, or one again:

    python tests/simulation.py 0 20000
"""

import contextlib
import functools
import json
import logging
import random
import re
import sys
import tempfile
import warnings
import zlib
from pathlib import Path
from unittest import mock

import anyio
import anyio.lowlevel
import httpx
import openai
import trio
from helpers import run_virtual

import manyways as mw
from manyways._agent import stores
from manyways._models import faults
from manyways.testing import Confident, FakeLM, Fault, ToolCall
from manyways.testing._render import count_tokens

PRICE = (1, 4)
CHECKS = ("It is right.", "It is kind.")
FAULTS = ("server_error", "rate_limit", "disconnect", "bad_request", "overloaded")
MOST_RUNS = 12


def roll(*parts, sides):
    return zlib.crc32(repr(parts).encode()) // 7 % sides


def answer_in(text):
    """Answers look like `q3/first/v0/2`: the row, the model, the prompt's version and a digit."""
    return re.findall(r"q\d+/\w+/v\d+/\d", text)


class Provider:
    """The models, their faults and their bill."""

    def __init__(self, chance):
        self.chance, self.fault_rate, self.outage = chance, 0, (0, 0)
        self.has_cache, self.has_fallback = chance.random() < 0.3, chance.random() < 0.3
        self.limits = {"concurrency": chance.choice([2, 64])}
        self.cap = chance.choice([{}, {}, {"max_tokens": 2000}])
        self.bill = []

    def lm(self, name="first", *, plain=False):
        options = {"seed": 0, "price": PRICE, "max_retries": 1, **self.cap}
        options |= {"limits": mw.Limits(**self.limits), "cache": self.has_cache and not plain}
        if self.has_fallback and name == "first" and not plain:
            options["fallback"] = self.lm("spare")
        return FakeLM(self.reply, model=name, **options)

    async def reply(self, request):
        start, end = self.outage
        is_down = start <= anyio.current_time() < end and request.body["model"] != "spare"
        fault = "server_error" if is_down else None
        if self.chance.random() < self.fault_rate:
            fault = self.chance.choice(FAULTS)
        if fault and fault != "disconnect":
            await anyio.sleep(0.1)
            return Fault(fault)
        reply = self.written(request)
        # A request that is lost or cancelled is billed in full.
        length = count_tokens({"role": "assistant", "content": json.dumps(reply, default=vars)})
        length = min(length, request.body.get("max_tokens", length))
        self.bill.append((request, count_tokens(request.messages), length))
        await anyio.sleep(self.chance.uniform(0.2, 2))
        if fault:
            return Fault(fault)
        if request.body.get("logprobs"):
            return Confident(reply, confidence_in(reply["answer"]))
        return reply

    def written(self, request):
        text = json.dumps(request.messages)
        if "tools" in request.body:
            return self.step(request)
        fields, shown = request.schema["properties"], answer_in(request.prompt)
        if "passes" in fields:
            check = next(check for check in CHECKS if check in request.prompt)
            return dict.fromkeys(fields, "") | {"passes": approves(shown[0], check)}
        if "first_is_better" in fields:
            return {"first_is_better": shown[0][-1] > shown[1][-1]}
        number = roll(text, request.body["seed"], sides=1000)
        version = re.search(r"Version (\d+)", text)
        row = re.search(r"q\d+", request.prompt)[0]
        answer = f"{row}/{request.body['model']}/v{version[1] if version else 0}/{number % 3}"
        # A few replies are far longer than the others, so that a budget's limit cuts them.
        padding = "hm " * (1500 if number < 15 else number % 40)
        return {name: answer if name == "answer" else padding for name in fields}

    def step(self, request):
        """An agent calls its tool until it hears that this has worked, or was not to be run."""
        told = [message["content"] for message in request.messages if message["role"] == "tool"]
        if told and not told[-1].startswith("Error"):
            return ToolCall("finish", {"answer": "done"})
        tool = request.body["tools"][0]["function"]["name"]
        return ToolCall(tool, {"question": re.search(r"q\d+", request.prompt)[0]})

    def cost(self, lines):
        return sum(prompt * PRICE[0] + reply * PRICE[1] for _, prompt, reply in lines) / 1e6


def approves(answer, check):
    return roll(answer, check, sides=3) > 0


def confidence_in(answer):
    return (5 + roll(answer, sides=5)) / 10


@functools.cache
def predictor(version):
    return mw.ChainOfThought("question -> answer", instructions=f"Version {version}.")


class Program:
    """A random nest of strategies. It can be built again after an edit, or for a healthy run."""

    def __init__(self, chance):
        self.seed, self.version, self.weights = chance.random(), 0, [0.0, 0.5, 0.25]
        self.uses_judge = chance.random() < 0.6
        self.is_racy = False

    def true_score(self, answer, row):
        if self.uses_judge:
            return sum(approves(answer, check) for check in CHECKS) / len(CHECKS)
        return 1.0 if answer[-1] == row["truth"] else self.weights[int(answer[-1])]

    def reward(self):
        weights = self.weights

        async def by_truth(args, pred):
            return 1.0 if pred.answer[-1] == args["truth"] else weights[int(pred.answer[-1])]

        return mw.Judge(*CHECKS) if self.uses_judge else by_truth

    def plain(self):
        return predictor(self.version)

    def build(self):
        chance, module = random.Random(self.seed), self.plain()
        for _ in range(chance.choice([1, 1, 2])):
            module = self._around(module, chance)
        return module

    def _around(self, inner, chance):
        reward, n, threshold = self.reward(), chance.choice([2, 3]), chance.choice([None, 1])
        kind = chance.randrange(11)
        self.is_racy |= kind in (1, 4, 5)
        signature = self.plain().signature

        async def accept(args, pred):
            verdict = await reward(args, pred)
            return getattr(verdict, "value", verdict) == 1

        if kind == 2 and n == 3:
            return mw.Vote(inner, n + 1, by="field")
        if kind == 7 and n == 3:
            return mw.Cascade([mw.Vote(inner, 2), self.plain()], accept=0.5)
        return [
            lambda: mw.BestOfN(inner, n, reward, threshold, ordered=True),
            lambda: mw.BestOfN(inner, n, reward, 1, hedge=chance.choice([None, 0.5])),
            lambda: mw.Vote(inner, n + 1),
            lambda: mw.Vote(inner, n, reward_fn=reward),
            lambda: mw.Vote(inner, n, schedule="fast"),
            lambda: mw.Tournament(inner, n, "Higher is better."),
            lambda: mw.Refine(inner, n, reward, threshold),
            lambda: mw.Cascade([inner, self.plain()], accept),
            lambda: mw.Aggregate(inner, 2, 2, 2),
            lambda: mw.TreeSearch(inner, n, reward, threshold, concurrency=2),
            lambda: mw.MultiChainComparison(signature, inner, 2),
        ][kind]()


class Memory:
    """A store of agents' runs, which a killed process can no longer write to."""

    def __init__(self, world):
        self.world, self.records, self.owners = world, {}, {}

    def load(self, key):
        return self.records.get(key)

    def claim(self, key):
        return None if key in self.owners else self.owners.setdefault(key, "owner")

    def save(self, key, owner, record):
        if not self.world.is_dead:
            self.records[key] = record
        return True

    def release(self, key, owner):
        del self.owners[key]


class World:
    def __init__(self, seed, folder):
        self.chance = chance = random.Random(seed)
        self.provider, self.program = Provider(chance), Program(chance)
        self.lm, self.path = self.provider.lm(), folder / "saved.jsonl"
        self.rows = [self.new_row(number) for number in range(chance.randint(2, 4))]
        self.is_dead, self.paid, self.store = False, [], Memory(self)
        self.on_change = "error"

    def new_row(self, number):
        return {"question": f"q{number}", "truth": str(self.chance.randrange(3)), "note": ""}

    def lines(self):
        text = self.path.read_text("utf-8") if self.path.exists() else ""
        return [json.loads(line) for line in text.splitlines(True) if line.endswith("\n")]

    def edit(self, *, program=True):
        chance, rows = self.chance, self.rows
        if chance.random() < 0.4:
            chance.shuffle(rows)
        if chance.random() < 0.2:
            rows.insert(0, self.new_row(len(rows)))
        if chance.random() < 0.3:
            chance.choice(rows)["note"] += "seen"
        if program and chance.random() < 0.15:
            chance.choice(rows)["truth"] = str(chance.randrange(3))
        if program and chance.random() < 0.15:
            self.program.version += 1
            self.on_change = "redo"
        if program and chance.random() < 0.15:
            self.program.weights.append(self.program.weights.pop(0))
            self.on_change = "redo"

    async def run(self, job, *, calm):
        """Run it once, in bad weather unless it is `calm`. Gives its result, if it got that far."""
        chance, provider, start = self.chance, self.provider, anyio.current_time()
        provider.fault_rate = 0 if calm else chance.choice([0, 0.05, 0.3])
        began = start + chance.uniform(0, 4)
        provider.outage = (0, 0) if calm else (began, began + chance.choice([0, 0, 3, 90]))
        caps = [{}, {"cost": chance.uniform(0, 0.02)}, {"requests": chance.randrange(25)}]
        caps += [{"tokens": chance.randrange(9000)}, {"seconds": chance.uniform(0, 9)}]
        budget = mw.Budget(**{} if calm else chance.choice(caps))
        kill = None if calm or chance.random() < 0.6 else chance.uniform(0, 8)
        provider.bill = []
        with mw.context(lm=self.lm, budget=budget):
            outcome = await self._until_killed(job, kill)
        self._check_bill(mw.details(outcome).usage, budget)
        if not isinstance(outcome, mw.Prediction):
            is_expected = isinstance(outcome, mw.LMError | mw.BudgetExceeded | TimeoutError)
            if not (is_expected or "run is stopping" in str(outcome)) or calm:
                raise outcome
        await anyio.sleep(200)  # Resting models and paused quotas recover.
        return outcome.result if isinstance(outcome, mw.Prediction) else None

    async def _until_killed(self, job, seconds):
        async def call():
            return mw.Prediction(result=await job())

        async def kill():
            await anyio.sleep(seconds)
            files.update({path: path.read_bytes() for path in self.path.parent.iterdir()})
            self.is_dead = True
            limit.deadline = anyio.current_time()

        files = {}
        async with anyio.create_task_group() as group:
            if seconds is not None:
                group.start_soon(kill)
            try:
                with anyio.fail_after(10_000) as limit:
                    outcome = await mw.lowlevel.as_module(call)()
            except Exception as error:
                outcome = error
            group.cancel_scope.cancel()
        assert self.is_dead or not isinstance(outcome, TimeoutError), "it hangs"
        if self.is_dead:  # Nothing that it did after that moment has happened.
            for path in self.path.parent.iterdir():
                path.write_bytes(files[path]) if path in files else path.unlink()
            if files.get(self.path):
                self.path.write_bytes(files[self.path] + b'{"index": 0, "inpu')
            self.is_dead = False
        return outcome

    def _check_bill(self, usage, budget):
        bill, cost = self.provider.bill, self.provider.cost
        answered = [line for line in bill if line[0].status == "answered"]
        tokens = sum(line[0].tokens or line[1] + line[2] for line in bill)
        # A cap may be passed by the error in estimating one prompt.
        error = max((prompt for _, prompt, _ in bill), default=0) / 2
        if budget.cost is not None:
            assert cost(bill) <= budget.cost + cost([(None, error, 0)]), "the bill passed its cap"
        if budget.tokens is not None:
            assert tokens <= budget.tokens + error, "the tokens passed their cap"
        if budget.requests is not None:
            assert len(bill) <= budget.requests, "the requests passed their cap"
        # A reply that arrives just as its call is cancelled is billed, and is never read.
        unread = len(bill) - usage.unmetered
        reported = usage.prompt_tokens + usage.completion_tokens
        if unread == len(answered):
            assert reported == sum(line[0].tokens for line in answered), "the bill is misreported"
        assert unread <= len(answered), "a request that may be billed is not reported"
        assert reported <= sum(line[0].tokens for line in answered), "too much is reported"

    def asked_about(self):
        return {re.search(r"q\d+", line[0].prompt)[0] for line in self.provider.bill}

    async def healthy(self, job):
        self.provider.fault_rate, self.provider.outage = 0, (0, 0)
        with mw.context(lm=self.provider.lm(plain=True)):
            return await job()

    def check_answer(self, pred, row, expected):
        """Its scores are true, and it is the healthy run's answer or says what it lost."""
        found, program = mw.details(pred), self.program
        assert re.fullmatch(rf"{row['question']}/\w+/v{program.version}/\d", pred.answer), "stale"
        if isinstance(program.build(), mw.Cascade):
            assert found.stage is not None, "it does not name its stage"
        if isinstance(program.build(), mw.Vote) and found.confidence is not None:
            assert found.field_confidence["answer"] >= found.confidence, "it lost a confidence"
        spans = list(found.span.below())
        for attempt in [span.subject for span in spans if span.kind == "attempt"]:
            if attempt.reward is not None:
                truth = program.true_score(attempt.prediction.answer, row)
                assert attempt.reward == truth, "a score is not the true one"
        failed = [s for s in spans if s.status == "failed" and s.kind not in ("request", "tool")]
        # Only a whole attempt, stage or piece of advice may be done without. A verdict may not.
        verdicts = [span for span in failed if span.kind == "reward"]
        says_so = failed or found.stop_reason == "budget" or any(c.fallback for c in found.calls)
        if isinstance(program.build(), mw.Tournament) and found.stop_reason != "budget":
            own = [span for span in verdicts if span in found.span.children]
            assert not own, "a match was decided without its judge"
        assert says_so or program.is_racy or pred.answer == expected, "it is quietly different"


async def live(world):
    module = world.program.build()

    async def job():
        return (await mw.batch(module, [row], patience=0))[0]

    async def call():
        return await module(row["question"])

    for row in world.rows[:2]:
        expected = (await world.healthy(job)).prediction.answer
        if world.program.uses_judge:  # The other reward needs the row's truth.
            pred = await world.run(call, calm=False)
        else:
            result = await world.run(job, calm=False)
            pred = result and result.prediction
        if pred:
            world.check_answer(pred, row, expected)


async def in_a_batch(world):
    async def job():
        options = {"checkpoint": world.path, "on_change": world.on_change, "patience": 30}
        return await mw.batch(world.program.build(), world.rows, **options)

    def key(row):
        program = world.program
        return row["question"], row["truth"], program.version, tuple(program.weights)

    saved = set()
    for number in range(MOST_RUNS):
        results = await world.run(job, calm=number >= 3)
        paid_for = world.asked_about()
        for row in world.rows:
            assert not (key(row) in saved and row["question"] in paid_for), "it was paid for again"
        done = [
            line["inputs"]
            for line in world.lines()
            if line["outputs"] and line["stop_reason"] != "budget"
        ]
        saved = {key(row) for row in world.rows if row in done} if results else set()
        if results and len(saved) == len(world.rows):
            break
        world.on_change = "error" if results else world.on_change
        world.edit(program=number < 3)
    else:
        raise AssertionError("it never finished")
    healthy = await world.healthy(lambda: mw.batch(world.program.build(), world.rows))
    restored = await world.run(job, calm=True)
    assert world.provider.bill == [], "it was paid for again"
    for row, result, expected in zip(world.rows, restored, healthy, strict=True):
        world.check_answer(result.prediction, row, expected.prediction.answer)
    lines = sorted(world.lines(), key=lambda line: line["index"])
    assert [line["inputs"] for line in lines] == world.rows


async def in_a_pool(world):
    def draw(**options):
        reward = world.program.reward()
        return mw.sample(world.program.plain(), world.rows, 3, reward_fn=reward, **options)

    def job():
        return draw(checkpoint=world.path, on_change=world.on_change, patience=30)

    def drawn(pool):
        return {
            (world.rows[each.row]["question"], each.attempt, world.program.version): each
            for each in pool.samples
            if each.prediction
        }

    saved = {}
    for number in range(5):
        pool = await world.run(job, calm=number >= 3)
        for request, *_ in world.provider.bill:
            key = re.search(r"q\d+", request.prompt)[0], request.body["seed"], world.program.version
            is_sample = "answer" in request.schema["properties"]
            assert not (is_sample and key in saved), "a sample was paid for again"
        for each in drawn(pool).values() if pool else ():
            truth = world.program.true_score(each.prediction.answer, world.rows[each.row])
            assert each.reward in (None, truth), "a score is not the true one"
        saved |= drawn(pool) if pool else {}
        if number < 3:
            world.edit()
    assert world.provider.bill == [], "it was paid for again"
    healthy = drawn(await world.healthy(draw))
    for key, each in drawn(pool).items():
        assert (each.prediction, each.reward) == (healthy[key].prediction, healthy[key].reward)


async def labelled(world):
    world.rows = [world.new_row(number) for number in range(6)]
    cheap = mw.ChainOfThought("question -> answer", instructions="Version 0.", logprobs=True)
    expert = mw.ChainOfThought("question -> answer", instructions="Version 9.")

    def job():
        options = {"target": 0.5, "certainty": 0.7, "checkpoint": world.path, "patience": 30}
        return mw.label(cheap, world.rows, expert=expert, key=last_digit, **options)

    for number in range(MOST_RUNS):
        labels = await world.run(job, calm=number >= 3)
        if labels and not labels.waiting and number >= 2:
            break
        assert not (labels and labels.waiting and "certainty" in str(labels)), "it claims too soon"
        if number < 2:
            world.edit(program=False)
    else:
        raise AssertionError("it never finished")
    again = await world.run(job, calm=True)
    assert world.provider.bill == [], "it was paid for again"
    assert [each.source for each in again] == [each.source for each in labels], "the cut moved"
    for row, each in zip(world.rows, again, strict=True):
        answer, version = each.prediction.answer, {"model": 0, "expert": 9}[each.source]
        assert re.fullmatch(rf"{row['question']}/\w+/v{version}/\d", answer), "stale"
        if each.source == "model":
            confidence = mw.details(each.prediction).confidence
            assert abs(confidence - confidence_in(answer)) < 1e-6, "a confidence is not true"
            assert confidence >= again.threshold, "a row below the cut was kept"


def last_digit(pred):
    return pred.answer[-1]


async def with_a_foreign_agent(world):
    client, program = world.lm.openai_client(), world.program
    client._platform = "Linux"  # Or the SDK finds it in a thread, while the clock runs on.
    schema = {"name": "reply", "schema": {"properties": {"answer": {"type": "string"}}}}

    async def agent(question):
        try:
            reply = await client.chat.completions.create(
                model="first",
                messages=[{"role": "user", "content": question}],
                response_format={"type": "json_schema", "json_schema": schema},
                seed=0,
            )
        except openai.APIError as error:
            raise mw.LMError(str(error)) from None
        return json.loads(reply.choices[0].message.content)["answer"]

    program.uses_judge = True
    best = mw.BestOfN(agent, 3, program.reward(), 1)
    for row in world.rows:
        pred = await world.run(functools.partial(best, row["question"]), calm=False)
        for attempt in mw.details(pred).attempts if pred else ():
            if attempt.reward is not None:
                truth = program.true_score(attempt.prediction.answer, row)
                assert attempt.reward == truth, "a score is not the true one"


async def served(world):
    world.program.uses_judge = True
    transport = httpx.ASGITransport(mw.asgi({"program": world.program.build()}))

    async def ask(question):
        body = {"model": "program", "messages": [{"role": "user", "content": question}]}
        async with httpx.AsyncClient(transport=transport) as client:
            return await client.post("http://localhost/v1/chat/completions", json=body)

    for row in world.rows[:2]:
        reply = await world.run(functools.partial(ask, row["question"]), calm=False)
        if reply is not None:
            assert reply.status_code != 500, "the server failed"
            assert all(line[0].status != "open" for line in world.provider.bill), "one is left open"
        if reply is not None and reply.is_success:
            content = reply.json()["choices"][0]["message"]["content"]
            assert answer_in(content)[0].startswith(f"{row['question']}/"), "stale"


async def with_side_effects(world):
    chance, pay = world.chance, world.paid.append

    async def refund(question: str):
        await anyio.sleep(0.5)
        if not world.is_dead:
            pay(question)
        await anyio.sleep(0.5)
        return "Refunded."

    tool = mw.Tool(refund, side_effects=True, approval=chance.random() < 0.5)
    agent = mw.ReAct("question -> answer", 9, tools=[tool])
    if chance.random() < 0.4:
        agent = mw.ReAct("question -> answer", 9, tools=[mw.Tool(agent, name="billing")])
    interrupted, decisions = set(), {}

    def decide(paused):
        for call in paused.calls:
            decisions[call.id] = not call.interrupted
            interrupted.update([call.args["question"]] if call.interrupted else [])

    if tool.approval and chance.random() < 0.4:
        world.rows = world.rows[:1]
        await _click_twice(world, agent, decide, decisions)
    else:
        wrap = chance.choice([lambda module: module, _behind_a_stage(world)])
        await _rerun(world, wrap(agent), decide, decisions)
    for row in world.rows:
        times = world.paid.count(row["question"])
        assert times == 1 or (not times and row["question"] in interrupted), f"paid {times} times"


def _behind_a_stage(world):
    async def never(args, pred):
        return False

    return lambda agent: mw.Cascade([world.program.plain(), agent], never)


async def _rerun(world, module, decide, decisions):
    def job():
        return mw.batch(module, world.rows, checkpoint=world.path, decisions=decisions, patience=30)

    for number in range(MOST_RUNS):
        results = await world.run(job, calm=number >= 5) or []
        finished = [r for r in results if r.prediction and r.prediction.answer == "done"]
        if len(finished) == len(world.rows):
            return
        for result in results:
            if isinstance(result.error, mw.Paused):
                decide(result.error)
        if number < 5:
            world.edit(program=False)
    raise AssertionError("it never finished")


async def _click_twice(world, agent, decide, decisions):
    async def start():
        with contextlib.suppress(mw.Paused), _noting(states, decide):
            await agent("q0")

    async def click(state, sent, outcomes):
        await anyio.sleep(world.chance.uniform(0, 3))
        with contextlib.suppress(mw.Error), _noting(states, decide):
            outcomes.append((await agent.resume(state, sent)).answer)

    async def job():
        outcomes = []
        async with anyio.create_task_group() as group:
            # The first approval keeps arriving, long after it was given.
            group.start_soon(click, states[0], first, outcomes)
            group.start_soon(click, states[-1], dict(decisions), outcomes)
        return outcomes

    states = []
    await world.run(start, calm=True)
    first = dict(decisions)
    for number in range(MOST_RUNS):
        if "done" in (await world.run(job, calm=number >= 5) or []):
            return
    raise AssertionError("it never finished")


@contextlib.contextmanager
def _noting(states, decide):
    try:
        yield
    except mw.Paused as paused:
        states.append(paused.state)
        decide(paused)
        raise


JOBS = [live, in_a_batch, in_a_batch, in_a_pool, with_side_effects]
JOBS += [labelled, with_a_foreign_agent, served]


async def _inline(function, *args, **options):
    """Threads would make the order of events depend on the machine."""
    await anyio.lowlevel.checkpoint()
    return function(*args)


def simulate(seed, job=None):
    job = job or JOBS[seed % len(JOBS)]
    faults._jitter.seed(seed)
    trio._core._run._r.seed(seed)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        world = World(seed, Path(folder))
        stack.enter_context(warnings.catch_warnings(action="ignore", category=UserWarning))
        stack.enter_context(mock.patch("anyio.to_thread.run_sync", _inline))
        stack.enter_context(mock.patch("os.fsync", int))
        stack.enter_context(mock.patch.object(stores, "open_store", return_value=world.store))
        stack.enter_context(mock.patch("trio._core._run._ALLOW_DETERMINISTIC_SCHEDULING", True))
        try:
            run_virtual("trio" if seed % 7 == 0 else "asyncio", job, world)
        except BaseException as error:
            error.add_note(f"To repeat this: python tests/simulation.py {seed} {seed + 1}")
            raise


if __name__ == "__main__":
    seeds, failures = range(int(sys.argv[1]), int(sys.argv[2])), 0
    logging.disable(logging.WARNING)
    for seed in seeds:
        try:
            simulate(seed)
        except Exception as error:
            if len(seeds) == 1:
                raise
            failures += 1
            print(f"Seed {seed}, {JOBS[seed % len(JOBS)].__name__}: {error!r:.150}", flush=True)
    print(f"{failures} of {len(seeds)} seeds failed.")
    sys.exit(bool(failures))
