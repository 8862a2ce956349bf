"""Tournament: its bracket, and its matches."""

import random
import zlib

import anyio
import pytest
from helpers import qa, use, virtual_clock  # noqa: F401

import manyways as mw
from manyways.testing import FakeLM, Fault


def answers(*texts):
    return use([text if isinstance(text, Fault) else {"answer": text} for text in texts])


@pytest.mark.parametrize("N", [1, 2, 5, 8])
async def test_a_tournament_finds_the_best_in_both_orders(N):
    use(lambda request: {"answer": str(request.index * 3 % 11)})
    asked = []

    async def larger(args, first, second):
        asked.append((first.answer, second.answer))
        return int(first.answer) > int(second.answer)

    pred = await mw.Tournament(qa(), N, larger)("Q")
    assert int(pred.answer) == max(i * 3 % 11 for i in range(N))
    assert len(asked) == 2 * (N - 1)
    assert all(pair[::-1] in asked for pair in asked)


async def test_a_match_does_not_wait_for_other_attempts_and_a_draw_goes_to_the_earlier():
    async def reply(request):
        await anyio.sleep(10 if request.body["seed"] == 2 else 1)
        return {"answer": str(request.index)}

    use(reply, seed=0)
    start, times = anyio.current_time(), []
    lm = FakeLM(
        lambda request: times.append(anyio.current_time() - start) or {"first_is_better": True}
    )
    best = mw.Tournament(qa(), 3, "Shorter.", judge_lm=lm)
    (result,) = await mw.batch(best, [{"question": "Q", "truth": "SECRET"}])
    assert result.prediction == mw.details(result.prediction).attempts[0].prediction
    assert [round(time) for time in times] == [1, 1, 10, 10]
    assert not any("SECRET" in request.prompt for request in lm.requests)


async def test_a_tournament_survives_failures_and_blank_answers():
    answers("", Fault("bad_request"), "1", "2", "4", "4", "3")

    async def larger(args, first, second):
        return int(first.answer) > int(second.answer)

    assert (await mw.Tournament(qa(), 7, larger, concurrency=1)("Q")).answer == "4"


@pytest.mark.parametrize(
    "strategy", [mw.Tournament(qa(), 8, "Larger."), mw.Aggregate(qa(), 6, 2)], ids=repr
)
async def test_a_rerun_sends_the_same_requests_whatever_the_timing(strategy):
    sent = []
    for timing in range(4):
        draw = random.Random(timing)

        async def reply(request, draw=draw):
            await anyio.sleep(draw.random())
            mark = zlib.crc32(f"{request.prompt} {request.body['seed']}".encode())
            return {"answer": str(mark), "first_is_better": mark % 2 == 0}

        lm = use(reply, seed=1)
        await strategy("Q")
        sent.append(sorted((request.prompt, request.body["seed"]) for request in lm.requests))
    assert sent == [sent[0]] * 4
