"""Free text, drafts and the strategies around them."""

import manyways.blocking as mw
from manyways.testing import FakeLM

mw.configure(lm=FakeLM(r"So it is \boxed{42}."))
solve = mw.Chat("Be brief.", extract="boxed")
judge = mw.Judge("It is right.", lm=FakeLM({"passes": True}))

for strategy in (
    mw.Vote(solve, 4, reward_fn=judge, schedule="fast"),
    mw.Tournament(solve, 3, lambda args, first, second: len(first.text) < len(second.text)),
    mw.Cascade([mw.Vote(solve, 2), solve]),
    mw.Aggregate(solve, N=3, K=2, rounds=2),
    mw.TreeSearch(solve, 4, judge, threshold=1.0),
):
    assert strategy(messages="Six sevens?").answer == "42"

with mw.partials(solve, messages="Six sevens?") as drafts:
    assert list(drafts)[-1].finish_reason == "stop"
