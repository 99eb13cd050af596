"""What an srun command line is taken to ask for, and where its ranks then go."""

import pytest

from matrix.formats.srun import read_request
from matrix.launcher.slurm.placement import StepPiece, place

# Three ranks of two cores each, with two GPUs on each node.
PIECES = [StepPiece("a", 2, 4, 2, True, b"", b""), StepPiece("b", 1, 2, 2, True, b"", b"")]


@pytest.mark.parametrize(
    ("options", "counts"),
    [
        ("", [2, 1]),
        ("-n3", [2, 1]),
        ("-N 2 -n 3 -c 2", [2, 1]),
        ("--ntasks 6", [4, 2]),
        ("--exclusive -N1 -n1", [1, 0]),
        ("-N1", [2, 0]),
        ("--nodes=1-9", [2, 1]),
        ("-luN2 --ntasks-per-n 2", [2, 2]),
        ("-n4 --gpus-per-task=a100:1", [2, 2]),
        ("--gres=gpu:2 -G4", [2, 1]),
        ("-w a,b", [2, 1]),
        ("--nodelist b -n2", [0, 2]),
        ("--time 5 --from-a-plugin -n2", [1, 1]),
        ("-w a,z", None),
        ("-w ./hosts", None),
        ("-n3 --tres-per-task=cpu=3", None),
        ("-n7", None),
        ("-N3", None),
        ("-N1 -n5", None),
        ("-n3 -c3", None),
        ("--ntasks-per-node=3", None),
        ("--gres gpu:a100:3,nic:1", None),
        ("--gpus=5", None),
        ("-n5 --tres-per-task=gres/gpu=1", None),
    ],
)
def test_a_step_is_placed_in_its_task_if_it_fits(options, counts):
    request = read_request([*options.split(), "./prog", "-n", "99"])
    assert request.option_words == len(options.split())
    assert place(request, PIECES, [0, 0]) == counts


def test_a_step_goes_to_the_node_that_the_tasks_other_steps_use_least():
    assert place(read_request(["-n1", "prog"]), PIECES, [1, 0]) == [0, 1]
    assert place(read_request(["-N1", "-n3", "prog"]), PIECES, [1, 0]) == [3, 0]


def test_what_follows_an_option_that_may_take_a_value_is_left_as_it_is():
    request = read_request(["-l", "--from-a-plugin", "prog", "-n", "5"])
    assert (request.option_words, request.ranks) == (1, 0)


def test_only_the_options_that_choose_cpus_and_gpus_are_replaced():
    kept = ["-l", "-K1", "-o", "-n 5", "--mem", "1G", "--mpi=pmix", "--threads=2", "--gres=nic:1"]
    replaced = ["-n2", "--exclusive", "--cpu-bind", "cores", "--hint=x", "--task-prolog", "mine"]
    request = read_request([*replaced, *kept, "--", "prog"])
    assert (request.other_options, request.ranks, request.prolog) == (tuple(kept), 2, "mine")


@pytest.mark.parametrize("line", ["--exclude=a x", "-r1 x", "--het-group=1 x", "x : y"])
def test_a_step_may_name_its_own_nodes(line):
    assert read_request(line.split()).is_placed


@pytest.mark.parametrize("line", ["", "--version", "--mpi=list", "-n", "-n0 x", "-Nmany x"])
def test_a_command_that_starts_no_step_is_left_to_srun(line):
    assert read_request(line.split()) is None
