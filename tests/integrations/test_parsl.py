"""Users' Parsl scripts. Each has a process of its own, as Parsl changes how exceptions pickle."""

import json
import os
import re
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from textwrap import dedent

import psutil
import pytest

from tests import mpis
from tests.cli.support import interruptible
from tests.conftest import PATIENCE_S, Matrix, until
from tests.faults.support import await_death, kill_nodes

pytestmark = pytest.mark.skipif(not find_spec("parsl"), reason="parsl is not installed")

PRELUDE = """
import os, sys, time
from pathlib import Path

import matrix, parsl
from parsl import Config, File, bash_app, join_app, python_app
from parsl.app.errors import AppException, AppTimeout, BashExitFailure, MissingOutputs
from parsl.executors.errors import InvalidResourceSpecification

from matrix.integrations.parsl import MatrixExecutor


def error_of(future, kind):
    assert isinstance(future.exception(), kind), repr(future.exception())
    return future.exception()


def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)


@python_app
def variable(name, parsl_resource_specification={}):
    return os.environ.get(name)


@bash_app
def bash(line, outputs=(), stdout=None, stderr=None, walltime=None, **others):
    return line
"""


class Scripts:
    def __init__(self, cluster, cwd):
        self.cwd = cwd
        self._env = cluster.env | mpis.SETTINGS | {"MATRIX_DIR": str(cluster.dir)}
        self._started = []

    def start(self, source, *arguments):
        (self.cwd / "script.py").write_text(PRELUDE + dedent(source))
        process = subprocess.Popen(
            [sys.executable, "script.py", *map(str, arguments)],
            cwd=self.cwd,
            env=self._env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=interruptible,
        )
        self._started.append(process)
        return process

    def run(self, source, *arguments):
        return finish(self.start(source, *arguments))

    def process_in(self, name):
        """The one whose pid an app writes to this file."""
        path = self.cwd / name
        return psutil.Process(int(until(lambda: path.exists() and path.read_text(), name)))

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()


def finish(process, status=0):
    stdout, stderr = process.communicate(timeout=PATIENCE_S)
    assert process.returncode == status, stderr
    return subprocess.CompletedProcess(process.args, status, stdout, stderr)


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    command = Matrix(tmp_path_factory.mktemp("cluster"))
    command.env["CUDA_VISIBLE_DEVICES"] = "0,1"
    command("up", "--local-nodes", 2, "--cores", 2, "--mem", "2G")
    del command.env["CUDA_VISIBLE_DEVICES"]
    yield command
    command.close()


@pytest.fixture
def scripts(nodes, tmp_path):
    yield (scripts := Scripts(nodes, tmp_path))
    scripts.close()


@pytest.fixture
def own_scripts(matrix):
    """With no cluster, unless the test starts one."""
    yield (scripts := Scripts(matrix, matrix.cwd))
    scripts.close()


def test_importing_matrix_loads_no_parsl_and_importing_the_executor_starts_nothing(tmp_path):
    source = """
        import sys, matrix, matrix.integrations
        assert "parsl" not in sys.modules
        from matrix.integrations.parsl import MatrixExecutor
        MatrixExecutor()
        assert "matrix.futures" not in sys.modules
    """
    words = [sys.executable, "-c", dedent(source)]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    assert not list(tmp_path.iterdir())


def test_the_manuals_example_runs_with_no_cluster_up(matrix):
    page = (Path(__file__).parents[2] / "docs/parsl.md").read_text()
    [source] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    words = [sys.executable, "-c", source]
    done = subprocess.run(words, cwd=matrix.cwd, env=matrix.env, capture_output=True, text=True)
    assert done.stdout.split() == re.findall(r"print\(.*\)  # (.*)", source), done.stderr


@pytest.mark.slow
def test_a_workflow_has_all_three_sorts_of_app_and_their_files(scripts):
    scripts.run("""
        import zipfile

        SCALE = 10

        @python_app
        def total(func, inputs=()):
            return func(int(word) for word in Path(inputs[0]).read_text().split()) * SCALE

        @join_app
        def report(count):
            made = bash(f"seq {count} >n.txt", outputs=[File("n.txt")])
            return total(func=sum, inputs=made.outputs)

        with parsl.load(Config([MatrixExecutor(working_dir="staged")])):
            assert report(4).result() == 100
            bash("echo out; echo err >&2", stdout="logs/out", stderr="logs/err").result()
            assert Path("logs/out").read_text() == "out\\n"
            assert Path("logs/err").read_text().endswith("err\\n")
            assert error_of(bash("exit 3"), BashExitFailure).exitcode == 3
            error_of(bash("true", outputs=[File("absent")]), MissingOutputs)
            os.mkdir("staged")
            with zipfile.ZipFile("in.zip", "w") as archive:
                archive.writestr("a.txt", "1 2")
            assert total(max, inputs=[File(f"zip:{os.getcwd()}/in.zip/a.txt")]).result() == 20
    """)


@pytest.mark.slow
def test_parsl_retries_and_memoizes_and_a_crash_fails_one_app(scripts):
    scripts.run("""
        @python_app(cache=True, ignore_for_cache=["ending"])
        def flaky(name, ending):
            with open(name, "a") as tries:
                tries.write("x")
            return os.path.getsize(name) > 1 or ending(1)

        @python_app
        def end(how):
            wait_for("bystander")
            how(7)

        @python_app
        def bystander():
            Path("bystander").touch()
            wait_for("go")
            return os.environ["MATRIX_ATTEMPT"]

        with parsl.load(Config([MatrixExecutor()], retries=1)):
            assert flaky("raises", ending=len).result()
            assert flaky("crashes", ending=os._exit).result()
            assert flaky("raises", ending=len).result() and Path("raises").read_text() == "xx"
            other = bystander()
            error_of(end(os._exit), matrix.TaskError)
            assert "SystemExit(7)" in str(error_of(end(sys.exit), AppException))
            Path("go").touch()
            assert other.result() == "1"
    """)


@pytest.mark.slow
def test_apps_are_told_apart_by_name_and_still_share_a_worker(scripts, nodes):
    done = scripts.run("""
        from parsl.data_provider.rsync import in_task_stage_in_wrapper

        from matrix.integrations.parsl.apps import for_worker

        def app_named(name):
            def app(walltime=None):
                return os.getpid(), "parsl" in sys.modules
            app.__name__ = name
            return python_app(app)

        with parsl.load(Config([MatrixExecutor("named")])):
            seen = {app_named(f"step{number}")().result() for number in range(30)}
            assert len(seen) <= 4 and not any(has_parsl for _, has_parsl in seen), seen
            app_named("timed")(walltime=600).result()
            error_of(bash("false"), BashExitFailure)
        staged = in_task_stage_in_wrapper(wait_for, File("a"), None, "host")
        assert for_worker(staged, has_walltime=False).__name__ == "wait_for"
    """)
    assert not done.stderr
    tasks = nodes.json("tasks", "named")
    assert [task["command"] for task in tasks] == [
        *(f"step{n}" for n in range(30)),
        "timed",
        "bash",
    ]
    assert [task["state"] for task in tasks] == ["succeeded"] * 31 + ["failed"]


@pytest.mark.slow
def test_a_resource_specification_is_scheduled_in_parsls_units(scripts):
    done = scripts.run("""
        @python_app
        def hog(megabytes, seconds, parsl_resource_specification={"memory": 150}):
            held = b"x" * (megabytes << 20)
            time.sleep(seconds)

        def given(name, **specification):
            return variable(name, parsl_resource_specification=specification).result()

        with parsl.load(Config([MatrixExecutor()])):
            assert given("MATRIX_CPUS", cores=2, memory=100, disk=100, gpus=None) == "2"
            assert given("MATRIX_CPUS", disk=5, running_time_min=1e-6) == "1"
            assert given("CUDA_VISIBLE_DEVICES", gpus=1) in ("0", "1")
            assert given("MATRIX_GPU_SHARE", gpus=0.25) == "0.25"
            assert given("MATRIX_CPUS", memory=2048) == "1"
            too_much = hog(1, 0, parsl_resource_specification={"memory": 2049})
            error_of(too_much, InvalidResourceSpecification)
            assert error_of(hog(300, 600), matrix.TaskError).reason == "memory"
    """)
    assert re.findall(r"'(\w+)' is ignored", done.stderr) == ["disk", "running_time_min"]


@pytest.mark.slow
def test_a_bad_specification_fails_its_app_and_says_why(scripts):
    scripts.run("""
        with parsl.load(Config([MatrixExecutor()])):
            for specification, words in [
                ({"cores": 1, "cpus": 1}, "{'cpus'}. MATRIX knows cores, memory"),
                ({"cores": 1.5}, "cores must be a whole number, not 1.5"),
                ({"cores": True}, "cores must be a whole number, not True"),
                ({"memory": "4G"}, "memory must be a number, not '4G'"),
                ({"priority": float("inf")}, "priority must be a whole number"),
                ({"cores": 3}, "the largest has 2"),
                ({"num_nodes": 2, "num_ranks": 1}, "do not make 2 nodes"),
                ({"ranks_per_node": 2}, "needs ranks or nodes"),
                ({"launcher_options": "-v"}, "needs num_nodes or num_ranks"),
                (["cores"], "It is a dictionary"),
            ]:
                app = variable("HOME", parsl_resource_specification=specification)
                assert words in str(error_of(app, InvalidResourceSpecification)), app.exception()
            assert variable("MATRIX_CPUS").result() == "1"
    """)


@pytest.mark.slow
def test_a_higher_priority_runs_first(own_scripts, matrix):
    matrix("up", "--cores", 1)
    script = own_scripts.start("""
        @python_app
        def note(name, parsl_resource_specification={}):
            wait_for("go")
            with open("order", "a") as order:
                order.write(name)

        with parsl.load(Config([MatrixExecutor()], exit_mode="wait")):
            bash("echo $$ >blocker; until [ -e go ]; do sleep 0.01; done")
            wait_for("blocker")
            for name, priority in ("c", -1), ("a", 5), ("b", 0.0):
                note(name, parsl_resource_specification={"priority": priority})
    """)
    own_scripts.process_in("blocker")
    until(lambda: matrix.json("status")[0]["ready"] == 3)
    (matrix.cwd / "go").touch()
    finish(script)
    assert (matrix.cwd / "order").read_text() == "abc"


@pytest.mark.slow
def test_an_app_past_its_walltime_raises_app_timeout_and_is_killed(scripts):
    scripts.run("""
        import psutil, subprocess
        from matrix.integrations.parsl import resources

        @python_app
        def spin(pause, walltime):
            subprocess.Popen(SLEEP)
            while True:
                time.sleep(pause)

        def sleepers():
            everybody = psutil.process_iter(["cmdline", "cwd"])
            return [p for p in everybody if p.info == {"cmdline": SLEEP, "cwd": os.getcwd()}]

        SLEEP = ["sleep", "600"]
        with parsl.load(Config([MatrixExecutor()])):
            timeout = error_of(spin(0.01, walltime=0.5), AppTimeout)
            assert not isinstance(timeout.__cause__, matrix.TaskError)
            error_of(bash("sleep 600; true", walltime=1), AppTimeout)
            deadline = time.monotonic() + 30  # An idle worker's end would kill them too, later.
            while sleepers():
                assert time.monotonic() < deadline
            assert [resources.timeout_for(walltime) for walltime in (0.1, 30, 31)] == [60, 60, 120]
            resources.timeout_for = lambda walltime: 1
            assert error_of(spin(600, walltime=0.1), AppTimeout).__cause__.reason == "timeout"
    """)


@pytest.mark.slow
def test_each_executor_of_a_config_has_its_own_job_and_options(own_scripts, matrix):
    done = own_scripts.run("""
        def on(label, name, **specification):
            app = python_app(lambda **_: os.environ[name], executors=[label])
            return app(parsl_resource_specification=specification).result()

        for options, refusal in ({"launch": "rank"}, ValueError), ({"cores": 1}, TypeError):
            try:
                MatrixExecutor(options=options).start()
                sys.exit(f"{options} is accepted")
            except refusal as error:
                assert repr(*options) in str(error)
        first = MatrixExecutor("first", options={"env": {"WHO": "1"}, "mem": "500M"})
        second = MatrixExecutor("2", max_workers=1, options={"env": {"WHO": "2"}})
        with parsl.load(Config([first, second])) as kernel:
            assert (on("first", "WHO"), on("2", "WHO", priority=1)) == ("1", "2")
            assert on("first", "MATRIX_JOB") != on("2", "MATRIX_JOB")
            print(kernel.config)
    """)
    for shown in "MatrixExecutor(", "label='2'", "max_workers=1", "{'env': {'WHO': '2'}}":
        assert shown in done.stdout
    until(lambda: not [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(matrix.cwd)])


@pytest.mark.slow
@pytest.mark.parametrize("mpi", ["mpich", "openmpi4"])
def test_a_script_for_the_mpi_executor_runs_unchanged(scripts, mpi):
    source = """
        @bash_app
        def solve(stdout, parsl_resource_specification):
            return f"$PARSL_MPI_PREFIX {sys.argv[2]} && $PARSL_MPI_PREFIX printenv MATRIX_NODE"

        with parsl.load(Config([MatrixExecutor(mpi_launcher=sys.argv[1])])):
            specification = {"num_nodes": 2, "ranks_per_node": 2}
            solve(stdout="out", parsl_resource_specification=specification).result()
    """
    scripts.run(source, mpis.mpiexec(mpi), mpis.build(mpi, scripts.cwd))
    total, *nodes = (scripts.cwd / "out").read_text().splitlines()
    assert (total, sorted(nodes)) == ("size=4 sum=10", ["n0", "n0", "n1", "n1"])


@pytest.mark.slow
def test_an_app_with_ranks_runs_once_and_returns_or_raises_as_any_other(scripts, nodes):
    (scripts.cwd / "beside.py").write_text("def starts(name): return name.startswith('PARSL_')")
    done = scripts.run("""
        import json, beside

        @python_app
        def look(parsl_resource_specification={}):
            print("once")
            return {name: value for name, value in os.environ.items() if beside.starts(name)}

        executor = MatrixExecutor("ranks", options={"ranks": 2, "ranks_per_node": 1})
        with parsl.load(Config([executor])):
            wide = {"num_nodes": "2", "num_ranks": 3, "launcher_options": "-x 'a b'"}
            Path("seen").write_text(json.dumps(look(parsl_resource_specification=wide).result()))
            assert error_of(bash("exit $PARSL_NUM_RANKS"), BashExitFailure).exitcode == 2
            error_of(bash("kill -9 $PPID"), Exception)
    """)
    assert done.stdout == "once\n"
    seen = json.loads((scripts.cwd / "seen").read_text())
    assert len(set(seen.pop("PARSL_MPI_NODELIST").split(","))) == 2
    assert seen == {
        "PARSL_MPI_PREFIX": "mpiexec -n 3 -x 'a b'",
        "PARSL_MPIEXEC_PREFIX": "mpiexec -n 3 -x 'a b'",
        "PARSL_SRUN_PREFIX": "srun -n 3 -x 'a b'",
        "PARSL_NUM_NODES": "2",
        "PARSL_NUM_RANKS": "3",
        "PARSL_RANKS_PER_NODE": "2",
    }
    states = [task["state"] for task in nodes.json("tasks", "ranks")]
    assert states == ["succeeded", "failed", "failed"]
    assert not list(scripts.cwd.glob("runinfo/*/matrix-*"))


LONG_WORKFLOW = """
    def submit():
        for _ in range(21):
            last = bash("echo $$ >$$; ln $$ running 2>&-; exec sleep 600")
        for _ in range(2000):
            last = variable(last)
        # Parsl launches apps in order, so this one fails after the others are with the executor.
        variable("HOME", parsl_resource_specification={"unknown": 1}).exception()
        print("submitted", flush=True)
        return last

    def config(exit_mode):
        return Config([MatrixExecutor()], retries=2, exit_mode=exit_mode)
"""
ENDINGS = {
    "in cleanup mode": "with parsl.load(config('cleanup')): submit().result()",
    "in skip mode": "with parsl.load(config('skip')): submit().result()",
    "while wait mode waits": "with parsl.load(config('wait')): submit()",
}


@pytest.mark.slow
@pytest.mark.parametrize("ending", ENDINGS)
def test_ctrl_c_cancels_the_apps_and_leaves_no_process(own_scripts, ending):
    script = own_scripts.start(dedent(LONG_WORKFLOW) + ENDINGS[ending])
    assert script.stdout.readline() == "submitted\n"
    app = own_scripts.process_in("running")
    daemon = next(one for one in app.parents() if "matrix.daemon" in one.cmdline())
    processes = [daemon, *daemon.children(recursive=True)]
    os.killpg(script.pid, signal.SIGINT)
    stderr = finish(script, -signal.SIGINT).stderr
    assert "cancelling the unfinished apps of 'matrix' (21)" in stderr
    assert stderr.count("Traceback") == 1, stderr
    await_death(processes)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", "parsl.dfk().cleanup()"])
def test_the_end_of_a_script_cancels_what_it_has_not_waited_for(scripts, nodes, ending):
    start = "parsl.load(config('cleanup')); submit(); wait_for('go');"
    script = scripts.start(dedent(LONG_WORKFLOW) + start + ending)
    app = scripts.process_in("running")
    (scripts.cwd / "go").touch()
    stderr = finish(script).stderr
    assert "cancelling the unfinished apps of 'matrix' (21)" in stderr
    assert "Traceback" not in stderr
    await_death([app])
    assert nodes.json("status")[-1]["cancelled"] == 21


@pytest.mark.slow
def test_a_lost_node_fails_no_app(own_scripts, matrix):
    matrix("up", "--local-nodes", 3, "--cores", 1, "--lease", "2s")
    script = own_scripts.start("""
        @python_app
        def step(number):
            Path(os.environ["MATRIX_NODE"]).write_text(str(os.getpid()))
            wait_for("go")
            return number

        with parsl.load(Config([MatrixExecutor()], retries=0)):
            print(sum(future.result() for future in [step(step(n)) for n in range(30)]))
    """)
    own_scripts.process_in("n1")
    kill_nodes(matrix, ["n1"])
    (matrix.cwd / "go").touch()
    assert finish(script).stdout == "435\n"


@pytest.mark.slow
def test_monitoring_records_the_apps(scripts, nodes):
    if not find_spec("sqlalchemy"):
        pytest.skip("sqlalchemy is not installed")
    scripts.run("""
        import sqlite3

        def count(query):
            with sqlite3.connect("runinfo/monitoring.db") as database:
                return database.execute(f"select count(*) from {query}").fetchone()[0]

        if __name__ == "__main__":
            hub = parsl.MonitoringHub(resource_monitoring_interval=0.1)
            with parsl.load(Config([MatrixExecutor("watched")], monitoring=hub)):
                assert variable("MATRIX_CPUS").result() == "1"
                error_of(bash("false"), BashExitFailure)
            assert count("task") == 2
            assert count("status where task_status_name = 'running'") == 2
    """)
    assert [task["state"] for task in nodes.json("tasks", "watched")] == ["succeeded", "failed"]
