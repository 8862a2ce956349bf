"""A program that tunes on records with confidences, and reads what the report says of its judge."""

import manyways.blocking as mw
from manyways.testing import Confident, FakeLM


def guess(request):
    if "hard" in request.prompt:
        return Confident({"team": "billing", "urgent": "no"}, 0.6)
    return Confident({"team": "billing", "urgent": "yes"}, 0.99)


def metric(row, pred):
    checks = {"team": pred.team == "billing", "urgent": pred.urgent == "yes"}
    return mw.Score(all(checks.values()), checks=checks)


signature = "ticket -> team, urgent"
modules = {
    "small": mw.Predict(signature, lm=FakeLM(guess, logprobs=True, price=(1, 1))),
    "large": mw.Predict(signature, lm=FakeLM({"team": "billing", "urgent": "yes"}, price=(9, 9))),
}
judge = mw.Judge("It is right.", lm=FakeLM({"passes": True}, price=(1, 1)))
pool = mw.sample(modules, [{"ticket": "easy"}, {"ticket": "hard"}], N=2, reward_fn=judge)
assert not pool.out_of_budget
assert pool.samples[0].confidence > 0.9
assert pool.samples[0].checks == {"It is right.": True}

report = mw.tune(pool, metric).within(min_score=1)
choice = report.best()
assert (choice.strategy, choice.by) == ("cascade", "answer")
assert 0.3 < choice.accept < 0.9
assert choice.label in report.recommendation
assert choice.module(ticket="hard").urgent == "yes"
assert report.settings[0].field_scores == {"team": 1, "urgent": 0.5}
assert any(each.by == "field" for each in report.settings)

(rates,) = report.error_rates
assert (rates.check, rates.wrong, rates.right) == ("It is right.", 2, 6)
assert (rates.false_pass, rates.false_fail) == (1, 0)
assert rates.false_pass_interval[0] < 1
assert rates.false_fail_interval[1] > 0
assert report.as_dict()["error_rates"][0]["false_pass"] == 1
