"""The order in which a timed job's tasks start."""

from msgspec.structs import replace

from matrix.planning.timed import SLEEP, TimedJob, TimedTask


def starts(job):
    return "".join(task.name for task in sorted(job.tasks, key=lambda task: task.start_order))


def test_specs_that_alternate_still_start_as_given():
    tasks = [TimedTask(place + 1, name, [], 1, place % 2) for place, name in enumerate("abcd")]
    assert starts(TimedJob([SLEEP, SLEEP], tasks)) == "abcd"


def test_a_graph_goes_by_its_longest_path_unless_it_had_an_order():
    tasks = [
        TimedTask(1, "a", [], 1, 0, start_order=1),
        TimedTask(2, "b", [], 1, 0, start_order=2),
        TimedTask(3, "c", [1], 5, 0, start_order=3),
    ]
    assert starts(TimedJob([SLEEP], tasks)) == "bca"
    assert starts(TimedJob([replace(SLEEP, order="name")], tasks)) == "abc"
