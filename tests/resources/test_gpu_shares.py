"""Shares of GPUs, through the real command and the executor. The GPUs are only ids."""

import os
from collections import Counter

import pytest

from matrix import Executor
from tests.conftest import Matrix

SHOW = "echo $CUDA_VISIBLE_DEVICES ${MATRIX_GPU_SHARE-none}"


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    matrix = Matrix(tmp_path_factory.mktemp("shares"))
    matrix.env["CUDA_VISIBLE_DEVICES"] = "4,5"
    matrix("up", "--cores", 8, "--gpus", 2)
    yield matrix
    matrix.close()


def test_shares_run_together_on_the_fewest_devices(node):
    meet = "echo >> here; until (($(wc -l < here) == 6)); do sleep 0.01; done; "
    done = node("run", "--gpus", 0.25, "--array", "1-6", meet + SHOW)
    assert Counter(done.stdout.splitlines()) == {"4 0.25": 4, "5 0.25": 2}


def test_each_row_has_its_own_share_and_none_is_inherited(node, monkeypatch):
    monkeypatch.setitem(node.env, "MATRIX_GPU_SHARE", "0.9")  # As in a task that submits.
    (node.cwd / "rows.csv").write_text("n,gpus\n1,0.5\n2,1/3\n3,2.0\n4,0.0\n")
    show = "echo {n} $(printenv MATRIX_GPU_SHARE)"
    done = node("run", "--csv", "rows.csv", "--gpus", "{gpus}", show)
    assert sorted(done.stdout.splitlines()) == ["1 0.5", "2 0.333333", "3 1", "4"]


def test_a_workflows_task_and_all_its_ranks_have_a_share(node):
    (node.cwd / "flow.toml").write_text(
        f'[[task]]\nname = "a"\ngpus = 0.25\nranks = 2\ncommand = "{SHOW}"\n'
    )
    assert node("run", "--workflow", "flow.toml").stdout.splitlines() == ["4 0.25"] * 2


def test_a_function_is_told_its_share_and_its_children_their_own(node):
    def parent():
        from matrix import current_executor

        pool = current_executor()
        children = (pool.options(gpus=n).submit(os.getenv, "MATRIX_GPU_SHARE") for n in (0, 0.5))
        plain = pool.submit(os.getenv, "MATRIX_GPU_SHARE")
        return [os.getenv("MATRIX_GPU_SHARE"), *(one.result() for one in (plain, *children))]

    with Executor(dir=node.dir) as pool:
        thirds = pool.options(gpus=1 / 3)
        assert thirds.submit(parent).result() == ["0.333333", None, None, "0.5"]
        assert thirds._max_workers == 6
        with pytest.raises(ValueError, match="gpus: 'True' is not a number of GPUs"):
            pool.options(gpus=True)
