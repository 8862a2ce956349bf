import tempfile
from pathlib import Path

import manyways as mw
import manyways.blocking
from manyways import lowlevel
from manyways.testing import FakeLM

mw.configure(lm=FakeLM(lambda request: {"answer": "a"}))
first = mw.Predict("question -> answer", instructions="Be brief.")
second = mw.Predict("question -> answer", instructions="Be kind.")
rows = [{"question": "Why?"}, {"question": "How?"}]

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "results.jsonl")
    mw.blocking.batch(first, rows[:1], checkpoint=path)
    old, new = mw.blocking.batch(second, rows, checkpoint=path, on_change="keep")
    assert (old.restored, old.program != new.program) == (True, True)
    old, new = mw.blocking.batch(second, rows, checkpoint=path, on_change="redo")
    assert (old.restored, new.restored, old.program) == (False, True, new.program)
    assert mw.ReAct("question -> answer", tools=[], store=Path(folder, "runs.sqlite")).store

assert (new.usage.unpriced >= 0, issubclass(mw.InProgress, mw.Error)) == (True, True)
assert not lowlevel.is_recoverable(mw.Abort("Stop."))
