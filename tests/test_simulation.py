"""Where features meet. See simulation.py."""

import pytest
from simulation import in_a_batch, simulate, with_side_effects

# The simulation runs on the event loop what would be run in threads.
pytestmark = pytest.mark.usefixtures("may_block")


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 300, 50))
def test_whatever_goes_wrong_nothing_is_quietly_wrong(first):
    for seed in range(first, first + 50):
        simulate(seed)


@pytest.mark.parametrize(
    ("seed", "job"),
    [
        (102, in_a_batch),
        (13342, in_a_batch),
        (13969, with_side_effects),
        (14269, with_side_effects),
    ],
)
def test_seeds_that_have_found_a_fault(seed, job):
    simulate(seed, job)
