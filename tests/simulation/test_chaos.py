import pytest

from matrix.simulation.fabric.chaos import run_seed


@pytest.mark.parametrize("seed", range(40))
def test_the_promises_hold(seed):
    story = []
    run_seed(seed, story.append)
    assert any("starts on" in line or "Cancel" in line for line in story)


def test_a_seed_replays_exactly():
    stories = [], []
    for story in stories:
        run_seed(3, story.append)
    assert stories[0] == stories[1]
