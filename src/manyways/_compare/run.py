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

    The variants take turns, with the cache off. With no model configured, the simulator answers.
    An error that ends the run early has the figures so far, or None, as its `comparison`.

    Args:
        variants: A dict from names to modules, of which the first is the baseline. One module in
            place of the dict is run as sequential, concurrent and hedged.
        rows: As for `batch`. They are held in memory.
        metric: `metric(row, pred)` scores the results. Without it, a strategy's own reward does.
        concurrency: How many rows a variant runs concurrently.
        repeats: The calls to make for each row.
        progress: False prints nothing. Otherwise it first prints the most that it may cost.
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
