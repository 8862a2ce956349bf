"""Where features meet. See simulation.py."""

import pytest
from simulation import simulate


@pytest.fixture(autouse=True)
def no_blocking_calls():
    """The simulation runs on the event loop what would be run in threads."""


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 300, 50))
def test_whatever_goes_wrong_nothing_is_quietly_wrong(first):
    for seed in range(first, first + 50):
        simulate(seed)


@pytest.mark.parametrize("seed", [102, 13342, 13969, 14269])
def test_seeds_that_have_found_a_fault(seed):
    simulate(seed)
