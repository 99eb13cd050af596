"""`matrix quote`, as it is typed."""

import signal

import pytest

pytestmark = pytest.mark.slow

WORKFLOW = """
[[task]]
name = "make-{x}"
foreach = "rows.csv"
command = "echo make {x} >> ran; echo {x} > {x}.in"
outputs = "{x}.in"

[[task]]
name = "use-{x}"
foreach = "rows.csv"
command = "echo use {x} >> ran; cp {x}.in {x}.out"
inputs = "{x}.in"
outputs = "{x}.out"

[[task]]
name = "merge"
command = "echo merge >> ran"
after = "use-*"
"""


def ran(matrix):
    return (matrix.cwd / "ran").read_text().splitlines()


def test_with_no_history_it_refuses_and_writes_nothing(matrix):
    refused = matrix("quote", "--cores", 4, "--array", "1-50", "touch", "{}", status=2)
    assert "no run of `touch {1}`" in refused.stderr
    assert "--sample 5" in refused.stderr
    assert not list(matrix.cwd.iterdir())


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        (("--fill", "1h"), "takes no --fill"),
        (("--after", "last"), "takes no --after"),
        (("--cpus", 8), "more --cores"),
        (("--mem", "2G", "--node-mem", "1G"), "more --node-mem"),
        (("--gpus", 0.5, "--node-gpus", 0), "more --node-gpus"),
        (("--ranks", 6, "--cluster-nodes", 1), "more --cluster-nodes"),
    ],
)
def test_what_cannot_be_quoted_is_refused_before_the_sample(matrix, options, advice):
    refused = matrix("quote", "--sample", 1, "--cores", 4, *options, "touch", "ran", status=2)
    assert advice in refused.stderr
    assert not list(matrix.cwd.iterdir())


@pytest.mark.parametrize(
    "job",
    [
        ("--array", "3-60:3", "echo {#} $MATRIX_TASK >> ran; echo {}"),
        ("--csv", "rows.csv", "--feature", "x={x}", "--mem", "{x}00M", "echo {#} {x} >> ran"),
        ("--file", "commands"),
        ("--script", "job.sh"),
    ],
)
def test_resume_runs_exactly_what_the_sample_did_not(matrix, job):
    (matrix.cwd / "rows.csv").write_text("x\n" + "".join(f"{n % 7 + 1}\n" for n in range(20)))
    (matrix.cwd / "commands").write_text("".join(f"echo {n} >> ran\n" for n in range(20)))
    script = "#!/bin/sh\n#SBATCH --array=1-20\necho $SLURM_ARRAY_TASK_ID >> ran\n"
    (matrix.cwd / "job.sh").write_text(script)
    quotes = matrix.json("quote", "--sample", 5, "--cores", 2, *job)
    assert len(ran(matrix)) == 5
    assert all(0 < one["makespan_s"] <= one["upper_makespan_s"] for one in quotes)
    assert matrix.json("quote", "--resume", "--cores", 2, *job) == quotes
    assert "5 already done, 15 to run" in matrix("run", "--resume", *job).stderr
    assert len(ran(matrix)) == len(set(ran(matrix))) == 20


def test_a_workflows_samples_add_up_and_its_last_step_is_said_to_be_a_guess(matrix):
    (matrix.cwd / "rows.csv").write_text("x\n" + "".join(f"{n}\n" for n in range(12)))
    (matrix.cwd / "flow.toml").write_text(WORKFLOW)
    quote = "quote", "--cores", 2, "--cluster-nodes", 2, "--resume", "--workflow", "flow.toml"
    assert "guesses" in matrix(*quote, "--sample", 5).stderr
    assert "the 15 of 25 tasks that are left" in matrix(*quote, "--sample", 5).stderr
    assert "10 already done" in matrix("run", "--resume", "--workflow", "flow.toml").stderr
    assert len(ran(matrix)) == len(set(ran(matrix))) == 25


def test_a_step_that_only_the_quoted_nodes_fit_does_not_stop_the_sample(matrix):
    (matrix.cwd / "rows.csv").write_text("x\n1\n2\n3\n")
    (matrix.cwd / "flow.toml").write_text(WORKFLOW + 'mem = "9000G"\n')
    matrix("quote", "--cores", 2, "--node-mem", "9000G", "--sample", 2, "--workflow", "flow.toml")
    assert len(ran(matrix)) == 2


def test_a_deadline_is_answered_from_history_for_the_directorys_nodes(matrix):
    matrix("up", "--cores", 2, "--mem", "3G")
    matrix("run", "--array", "1-4", "true", "{}")
    job = "--cores", 2, "--array", "5-20", "true", "{}"
    met = matrix("quote", "--deadline", "1h", *job).stderr
    assert "from 4 runs in job 1" in met
    assert "3.0G and 0 GPUs like node n0" in met
    assert "needs 1 node" in met
    assert "no number of nodes meets" in matrix("quote", "--deadline", "0.001s", *job).stderr
    assert len(matrix.json("status")) == 1


def test_failures_in_the_sample_are_shown_and_give_status_1(matrix):
    quote = "quote", "--json", "--cores", 2, "--cluster-nodes", 1, "--sample", 9, "--array", "1-4"
    some = matrix(*quote, "echo out; test {} -lt 4", status=1)
    assert "task 4: exit status 1" in some.stderr
    assert "the 1 of 4 tasks" in some.stderr
    assert some.stdout.startswith('{"nodes": 1,')
    none = matrix(*quote, "false", "{}", status=1)
    assert "there is no quote" in none.stderr
    assert not none.stdout


def test_a_sample_larger_than_the_job_leaves_nothing(matrix):
    (quote,) = matrix.json("quote", "--cores", 2, "--sample", 9, "--array", "1-3", "echo {} >> ran")
    assert quote["makespan_s"] == quote["core_hours"] == 0
    assert len(ran(matrix)) == 3


def test_ctrl_c_cancels_the_sample(matrix):
    job = "--array", "1-9", "touch started; sleep 10{}0"
    quote = matrix.start("quote", "--cores", 2, "--sample", 3, *job)
    assert "the sample is job 1" in quote.stderr.readline()
    matrix.until((matrix.cwd / "started").exists)
    quote.send_signal(signal.SIGINT)
    stdout, stderr = quote.communicate()
    assert "0 of 3 succeeded" in stderr
    assert not stdout
    assert {task["state"] for task in matrix.json("tasks", 1)} == {"cancelled"}
