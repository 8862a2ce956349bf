"""compare: latency, spend and reward, side by side."""

import sys
from collections.abc import Mapping
from typing import Any

from .._checks import one_of
from .._engine.reward import RewardFn
from .._modules.module import ModuleLike
from .bench import Bench
from .comparison import Comparison
from .variants import named_variants


async def compare(
    variants: Mapping[str, ModuleLike] | ModuleLike,
    rows: Any,
    metric: RewardFn | None = None,
    *,
    concurrency: int = 4,
    repeats: int = 1,
    progress: bool | None = None,
) -> Comparison:
    """Run each named variant on every row, and set latency, spend and reward side by side.

    One program in place of a dict is run as sequential, concurrent and hedged. The first variant
    is the baseline. They take turns on `concurrency` rows at a time, with the cache off.
    `metric(row, pred)` scores the results; without it, a strategy's own reward does.

    It first prints the most that it may cost, unless `progress` is false. With no model
    configured it uses the simulator. An error that ends it early has the figures so far, or None,
    as its `comparison`.
    """
    one_of("progress", progress, (None, True, False))
    bench = Bench(named_variants(variants), metric, concurrency, repeats)
    with bench.model():
        notice = await bench.prepare(rows)
        if progress is not False:
            print(notice, file=sys.stderr, flush=True)
        try:
            await bench.run(progress)
        except Exception as error:
            vars(error)["comparison"] = bench.result() if bench.calls else None
            raise
    return bench.result()
