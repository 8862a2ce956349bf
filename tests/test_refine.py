import functools

import anyio
import pytest
from helpers import as_number, qa, statuses, use

import manyways as mw
from manyways import lowlevel
from manyways.testing import FakeLM, Fault


def is_short(args, pred):
    """One word will do."""
    return len(pred.answer.split()) == 1


async def test_feedback_is_written_from_the_attempt_and_given_to_the_next():
    lm = use([{"answer": "It is Brussels"}, {"predict": "Use one word."}, {"answer": "Brussels"}])
    pred = await mw.Refine(qa(), 3, is_short, 1)(question="Capital?")
    first, feedback, second = lm.requests
    for part in "Capital?", "It is Brussels", "0 (needs 1)", "One word will do":
        assert part in feedback.prompt
    assert ("Use one word." in first.prompt, "Use one word." in second.prompt) == (False, True)
    assert ("temperature" in feedback.body, second.body["temperature"]) == (False, 1.0)
    details = mw.details(pred)
    assert (pred.answer, details.stop_reason, details.usage.requests) == (
        "Brussels",
        "threshold",
        3,
    )
    assert details.attempts[0].feedback == "predict: Use one word."


async def test_each_predictor_gets_its_own_hint_and_the_judge_none():
    class Two(mw.Module):
        def __init__(self):
            self.draft, self.steps = qa(), [qa()]

        async def forward(self, question):
            return await self.steps[0]((await self.draft(question)).answer)

    async def judged(args, pred):
        return float((await qa()("judge")).answer)

    lm, critic = use({"answer": "0"}), FakeLM({"draft": "HINT-A", "steps_0": "HINT-B"})
    await mw.Refine(Two(), 2, judged, 1, feedback_lm=critic)("q")
    (asked,) = critic.requests
    assert asked.schema["properties"].keys() == {"draft", "steps_0"}
    hints = [request.prompt.partition("HINT-")[2] for request in lm.requests]
    assert hints == ["", "", "", "A", "B", ""]


async def test_a_predictor_built_inside_a_function_gets_hints_and_lends_its_model():
    lm = FakeLM([{"answer": "0"}, {"predict": "HINT"}, {"answer": "1"}])
    await mw.Refine(lambda question: qa(lm=lm).sync(question), 2, as_number, 1)("q")
    assert "HINT" in lm.requests[2].prompt


async def test_a_program_with_no_predictor_is_advised_as_one_step():
    def answer(question):
        return mw.Prediction(answer="0")

    lm = use({"program": "HINT"})
    critic = lowlevel.Critic(lowlevel.as_module(answer))
    async with lowlevel.open_run() as run:
        run.add(answer, {"question": "q"}, reward_fn=as_number)
        hint = await critic.advise({"question": "q"}, await anext(run))
    assert hint(None) == "HINT"
    assert 'The program returned: {"answer": "0"}' in lm.requests[0].prompt


async def test_a_score_with_feedback_needs_no_extra_call():
    lm = use([{"answer": "2"}, {"answer": "3"}, {"answer": "1"}])
    pred = await mw.Refine(qa(), 3, lambda a, p: mw.Score(int(p.answer), f"not {p.answer}"), 9)("q")
    assert (pred.answer, mw.details(pred).stop_reason) == ("3", "exhausted")
    assert lm.requests[2].prompt.endswith("not 3\n\nThat attempt's answer was:\nanswer: 3")
    assert "not 2" not in lm.requests[2].prompt


class Callable:
    def __call__(self, args, pred):
        return 0  # in a method


@pytest.mark.parametrize(
    ("reward", "show", "source"),
    [
        (functools.partial(is_short), True, "One word will do"),
        (Callable(), True, "in a method"),
        (eval("lambda args, pred: 0"), True, None),
        (is_short, False, None),
    ],
)
async def test_the_rewards_source(reward, show, source):
    lm = use({"answer": "a b", "predict": "hint"})
    await mw.Refine(qa(), 2, reward, 1, show_reward_source=show)("q")
    assert len(lm.requests) == 3
    assert source in lm.requests[1].prompt if source else "reward_code" not in lm.requests[1].prompt


@pytest.mark.parametrize("reply", [Fault("bad_key"), "not JSON"])
async def test_a_failed_feedback_call_is_no_error(reply, caplog):
    use([{"answer": "0"}, {"answer": "1"}])
    assert (await mw.Refine(qa(), 2, as_number, 1, feedback_lm=FakeLM(reply))("q")).answer == "1"
    assert "no feedback" in caplog.text


async def test_failures():
    use([KeyError(), {"answer": "1"}, KeyError()])
    assert statuses(await mw.Refine(qa(), 3, as_number, 1)("q")) == ["failed", "completed"]
    with pytest.raises(KeyError) as caught:
        await mw.Refine(qa(), 3, as_number, 1, fail_count=1)("q")
    assert statuses(caught.value) == ["failed"]


async def test_by_default_only_a_rewards_name_and_docstring_are_sent():
    def is_capital(args, pred):
        """The answer names the capital."""
        return pred.answer == "Brussels"

    lm = use({"answer": "Paris", "predict": "hint"})
    await mw.Refine(qa(), 2, is_capital, 1)("q")
    sent = lm.requests[1].prompt
    assert ("is_capital: The answer names the capital." in sent, "Brussels" in sent) == (
        True,
        False,
    )


async def test_the_critic_sees_concurrent_attempts_in_their_own_order():
    async def reply(request):
        if "<steps>" in request.prompt:
            shown.append(request.prompt)
            return dict.fromkeys(request.schema["properties"], "")
        if request.body["seed"] == 0:
            await second_is_done.wait()
        return {"answer": f"answer {request.body['seed']}"}

    async def never(args, pred):
        second_is_done.set()
        return 0

    shown, second_is_done = [], anyio.Event()
    use(reply, seed=0)
    await mw.Refine(mw.BestOfN(qa(), 2, never), 2, never, 1)("q")
    assert shown[0].index("answer 0") < shown[0].index("answer 1")


async def test_it_warns_if_no_model_can_write_advice():
    async def agent(question):
        return "0"

    mw.configure(lm=None)
    with pytest.warns(UserWarning, match="feedback_lm"):
        await mw.Refine(agent, 2, lambda args, pred: 0)("Q")
