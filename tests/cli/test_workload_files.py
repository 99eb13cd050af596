"""`simulate` and `replay` of recorded workflows and finished jobs."""

import json

import pytest


def record(path, tasks):
    """`tasks` gives each name its seconds, its parents and perhaps its cores."""
    specified = [{"id": name, "parents": task[1]} for name, task in tasks.items()]
    executed = [
        {"id": name, "runtimeInSeconds": task[0], "coreCount": task[2] if task[2:] else 1}
        for name, task in tasks.items()
    ]
    workflow = {"specification": {"tasks": specified}, "execution": {"tasks": executed}}
    path.write_text(json.dumps({"workflow": workflow}))


# In file order, two cores would take 400 s: the head of the chain would start last.
CHAIN_LAST = {
    **{f"side{number}": (50, []) for number in range(4)},
    "head": (100, []),
    "<b>tail": (200, ["head"]),
}


@pytest.mark.parametrize("shape", [(1, 2), (2, 1)])
def test_a_simulated_workflow_starts_its_longest_path_first(matrix, shape):
    record(matrix.cwd / "flow.json", CHAIN_LAST)
    options = ("--cluster-nodes", shape[0], "--cores", shape[1], "--html", "flow.html")
    [figures] = matrix.json("simulate", "flow.json", *options)
    assert figures["tasks"] == 6
    # The core that the head frees may go to a side task before the tail is released.
    assert 300 < figures["makespan_s"] < 350.1
    assert figures["efficiency"] == pytest.approx(500 / 2 / figures["makespan_s"])
    assert "&lt;b&gt;tail" in (matrix.cwd / "flow.html").read_text()
    assert not matrix.dir.exists()


@pytest.mark.slow
def test_a_replay_is_an_ordinary_job_that_can_be_simulated_on_another_cluster(cluster):
    tasks = {"a": (2, []), "b": (4, ["a"], 2), "c": (4, ["a"]), "d": (1, ["b", "c"])}
    record(cluster.cwd / "flow.json", tasks)
    [figures] = cluster.json("replay", "flow.json", "--scale", 0.05)
    ran = {task["name"]: task for task in cluster.json("tasks", figures["job"])}
    assert {name: (task["command"], task["cpus"]) for name, task in ran.items()} == {
        "a": ("sleep 0.100000", 1),
        "b": ("sleep 0.200000", 2),
        "c": ("sleep 0.200000", 1),
        "d": ("sleep 0.050000", 1),
    }
    for name, (_, parents, *_) in tasks.items():
        assert all(ran[parent]["ended"] <= ran[name]["started"] for parent in parents)
    seconds = {name: task["seconds"] for name, task in ran.items()}
    [narrow] = cluster.json("simulate", "--job", "last", "--cores", 2)
    [wide] = cluster.json("simulate", "--job", "last", "--cluster-nodes", 3, "--cores", 4)
    assert narrow["makespan_s"] == pytest.approx(sum(seconds.values()), abs=0.05)
    shorter = min(seconds["b"], seconds["c"])
    assert wide["makespan_s"] == pytest.approx(sum(seconds.values()) - shorter, abs=0.05)


@pytest.mark.slow
def test_a_simulated_job_keeps_its_ranks_and_its_limit(cluster):
    cluster("run", "--ranks", 3, "-j", 1, "--array", "1-3", "sleep", "0.1")
    serial_s = sum(task["seconds"] for task in cluster.json("tasks", "last"))
    [figures] = cluster.json("simulate", "--job", "last", "--cluster-nodes", 9, "--cores", 1)
    assert figures["makespan_s"] == pytest.approx(serial_s, abs=0.05)
    assert figures["work_per_core_s"] == pytest.approx(serial_s / 3)


@pytest.mark.slow
def test_a_simulated_job_keeps_its_indexes_and_takes_whole_nodes(cluster):
    cluster("run", "--nodes", 1, "--array", 7, "sleep", "0.1")
    [task] = cluster.json("tasks", "last")
    [figures] = cluster.json("simulate", "--job", "last", "--cores", 8, "--html", "job.html")
    assert figures["work_per_core_s"] == pytest.approx(task["seconds"])
    assert "task 7" in (cluster.cwd / "job.html").read_text()


@pytest.mark.slow
def test_simulating_a_job_that_failed_says_that_its_times_are_short(cluster):
    cluster("run", "false", status=1)
    assert "1 task did not succeed" in cluster("simulate", "--job", "last", "--cores", 1).stderr


def test_a_workflow_may_come_through_a_pipe(matrix):
    record(matrix.cwd / "flow.json", {"a": (1, [])})
    piped = (matrix.cwd / "flow.json").read_text()
    assert "makespan" in matrix("simulate", "/dev/stdin", "--cores", 1, input=piped).stdout


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("simulate", "FILE or --job"),
        ("simulate flow.json", "--cores"),
        ("simulate flow.json --cores 1", "largest has 1 core.\nSimulate more --cores"),
        ("simulate flow.json --cores 2 --out here", "--out does not apply"),
        ("replay flow.json --ranks 2", "--ranks does not apply"),
        ("simulate flow.json --cores 2 --html flow.json", "would overwrite the input"),
        ("simulate missing.json --cores 2", "cannot read missing.json"),
        ("simulate last --cores 2", "--job last"),
        ("replay flow.toml", "has no run times"),
    ],
)
@pytest.mark.slow
def test_a_request_that_makes_no_sense_is_refused(matrix, typed, cause):
    record(matrix.cwd / "flow.json", {"a": (1, [], 2)})
    (matrix.cwd / "flow.toml").write_text("[[task]]\nname = 'a'\ncommand = 'true'\n")
    assert cause in matrix(*typed.split(), status=2).stderr
