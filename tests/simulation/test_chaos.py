import pytest

from matrix.simulation.fabric.chaos import run_seed

SEEDS = [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 40))]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_promises_hold(seed):
    story = []
    run_seed(seed, story.append)
    assert any("starts on" in line or "Cancel" in line for line in story)


def test_a_seed_replays_exactly():
    stories = [], []
    for story in stories:
        run_seed(3, story.append)
    assert stories[0] == stories[1]
