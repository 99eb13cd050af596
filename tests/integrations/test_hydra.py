"""`hydra/launcher=matrix`, from scripts as users write them."""

import copy
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.cli.support import interruptible
from tests.conftest import PATIENCE_S, shared_cluster, until
from tests.faults.support import Gate, await_death, daemons, kill_nodes, lines

pytest.importorskip("hydra")

PAGE = Path(__file__).parents[2] / "docs/hydra.md"
SCRIPT = """
import logging, os, subprocess, sys
import hydra
from hydra.core.hydra_config import HydraConfig

def note(name, *words):
    with open(hydra.utils.to_absolute_path(name), "a") as file:
        file.write(" ".join(map(str, words)) + "\\n")

{}

if __name__ == "__main__":
    main()
"""
MAIN = '@hydra.main(version_base=None, config_path=".", config_name="config")\ndef main(cfg):'
GATED = f"""{MAIN}
    note("started", os.environ["MATRIX_NODE"], os.getpid())
    subprocess.run(["flock", "-s", "gate", "true"], check=True)
    note("ended", cfg.n)
"""
# It goes on after a failure, as an optimizer's may, and prints what each job gave.
SWEEPER = """
from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus
from hydra.plugins.sweeper import Sweeper

class Reporting(Sweeper):
    def __init__(self, **_):
        pass

    def setup(self, **given):
        self.launcher = Plugins.instance().instantiate_launcher(**given)

    def sweep(self, arguments):
        key, _, values = arguments[0].partition("=")
        for job in self.launcher.launch([[f"{key}={one}"] for one in values.split(",")], 0):
            try:
                print("gave", *job.overrides, job.cfg[key.lstrip("+")], job.return_value)
            except Exception as error:
                assert job.status == JobStatus.FAILED
                print("gave", *job.overrides, getattr(error, "reason", repr(error)))
"""
REPORTING = "hydra.sweeper._target_=hydra_plugins.reporting.Reporting"


class App:
    def __init__(self, matrix):
        self.matrix = matrix
        self.cwd = matrix.cwd

    def write(self, source, config="{}"):
        (self.cwd / "train.py").write_text(SCRIPT.format(source))
        (self.cwd / "config.yaml").write_text(config)
        (self.cwd / "hydra_plugins").mkdir()
        (self.cwd / "hydra_plugins/reporting.py").write_text(SWEEPER)

    def start(self, *overrides, script="train.py"):
        sweep = ["--multirun", "hydra/launcher=matrix", "hydra.sweep.dir=out"]
        return subprocess.Popen(
            [sys.executable, script, *sweep, *overrides],
            cwd=self.cwd,
            env=self.matrix.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            preexec_fn=interruptible,
        )

    def sweep(self, *overrides, status=0, **options):
        process = self.start(*overrides, **options)
        said, _ = process.communicate(timeout=PATIENCE_S)
        assert process.returncode == status, said
        return said

    def noted(self, name):
        return sorted(lines(self.cwd / name))


@pytest.fixture(scope="module")
def gpu_cluster(tmp_path_factory):
    yield from shared_cluster(tmp_path_factory, "--local-nodes", 2, "--cores", 2, "--gpus", 1)


@pytest.fixture
def app(gpu_cluster, tmp_path):
    command = copy.copy(gpu_cluster)
    command.cwd = tmp_path
    command.env = {**gpu_cluster.env, "MATRIX_DIR": str(gpu_cluster.dir)}
    return App(command)


def python(*arguments, cwd):
    ran = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")
    return ran.stdout


def test_an_app_that_does_not_choose_matrix_loads_only_the_plugin(matrix):
    App(matrix).write(f"""{MAIN}
    print(HydraConfig.get().runtime.choices["hydra/launcher"])
    print(*{{".".join(name.split(".")[:2]) for name in sys.modules if name.startswith("matrix.")}})
""")
    assert python("train.py", cwd=matrix.cwd) == "basic\nmatrix.integrations\n"
    assert not matrix.dir.exists()


def test_matrix_imports_no_hydra(tmp_path):
    source = "import matrix, sys; matrix.Executor; print({'hydra', 'omegaconf'} & {*sys.modules})"
    assert python("-c", source, cwd=tmp_path) == "set()\n"


def test_the_options_that_hydra_shows_are_those_of_the_manual(matrix):
    App(matrix).write(f"{MAIN} pass")
    asked = "hydra/launcher=matrix --cfg hydra -p hydra.launcher"
    shown = python("train.py", *asked.split(), cwd=matrix.cwd)
    table = PAGE.read_text().split("## Options")[1].split("## Failures")[0]
    documented = re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|(.*?)\|", table)))
    assert set(re.findall(r"(?m)^([a-z]\w+):", shown)) == set(documented)


@pytest.mark.slow
def test_the_manuals_example_runs(app):
    (app.cwd / "train.py").write_text(re.search(r"```python\n(.*?)```", PAGE.read_text(), re.S)[1])
    typed = re.search(r"```sh\n(.*?)```", PAGE.read_text(), re.S)[1]
    script = f'python() {{ {sys.executable} "$@"; }}; {typed}'
    said = subprocess.check_output(["bash", "-c", script], cwd=app.cwd, env=app.matrix.env)
    assert sorted(re.findall(r"trained (\d) layers at (.*)", said.decode())) == [
        (layers, lr) for layers in "24" for lr in ("0.01", "0.1")
    ]
    [job] = app.matrix.json("status", "last")
    assert (job["name"], job["succeeded"]) == ("train.main", 4)
    assert {task["kind"] for task in app.matrix.json("tasks", "last")} == {"train.main"}


@pytest.mark.slow
def test_batches_share_a_temporary_cluster_and_their_jobs_share_no_state(matrix):
    app = App(matrix)
    app.write(f"""
seen = []
{MAIN}
    seen.append(cfg.n)
    logging.getLogger("mine").info("seen %s, %s", seen, os.environ.get("LEFT"))
    note("epochs", *os.listdir(".matrix/epochs"), os.environ["MATRIX_JOB"])
    os.environ["LEFT"] = "over"
    os.chdir("/")
""")
    said = app.sweep("+n=0,1,2", "hydra.sweeper.max_batch_size=1")
    assert re.findall(r"seen .*", said) == [f"seen [{n}], None" for n in range(3)]
    for n in range(3):
        [line] = lines(app.cwd / f"out/{n}/train.log")
        assert line.endswith(f"[mine][INFO] - seen [{n}], None")
    assert app.noted("epochs") == ["1 1"] * 3
    await_death(daemons(matrix).values())


@pytest.mark.slow
def test_a_job_finds_what_the_basic_launcher_would_give_it(app):
    (app.cwd / "project").mkdir()
    (app.cwd / "project/resolvers.py").write_text("""
from omegaconf import OmegaConf
OmegaConf.register_new_resolver("twice", lambda x: 2 * x)
""")
    (app.cwd / "parts.py").write_text("""
from hydra.experimental.callback import Callback

class Noting(Callback):
    def on_job_end(self, config, job_return, **_):
        print("callback", config.hydra.job.num, job_return.return_value)
""")
    (app.cwd / "models.py").write_text(
        "import project.resolvers\ndef model(width): return f'model {width}'"
    )
    app.write(
        f"""
import dataclasses, project.resolvers
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

@dataclasses.dataclass
class Data:
    rows: int = "${{thrice:${{n}}}}"

ConfigStore.instance().store(group="data", name="typed", node=Data)
OmegaConf.register_new_resolver("thrice", lambda x: 3 * x)
{MAIN}
    data = OmegaConf.to_object(cfg.data)
    logging.info("only in the file")
    print("found", hydra.utils.instantiate(cfg.model), data, type(data) is Data, os.environ["SET"])
    print("found", os.getcwd(), hydra.utils.get_original_cwd(), cfg.out, sys.argv[0])
    return cfg.n
""",
        config="""
defaults: [_self_, {data: typed}]
n: 0
out: ${hydra:runtime.output_dir}
model: {_target_: models.model, width: "${twice:${n}}"}
hydra:
  job: {chdir: true, env_set: {SET: "job ${hydra.job.num}"}}
  callbacks: {noting: {_target_: parts.Noting}}
  job_logging: {root: {handlers: [file]}}
""",
    )
    ours = app.sweep("n=1,2").splitlines()
    assert "only in the file" in (app.cwd / "out/1/train.log").read_text()
    basic = python("train.py", "-m", "n=1,2", "hydra.sweep.dir=out", cwd=app.cwd).splitlines()
    assert "found model 4 Data(rows=6) True job 1" in ours
    assert not any("only in the file" in line for line in ours)
    assert sorted(line for line in ours if "[HYDRA]" not in line) == sorted(
        line for line in basic if "[HYDRA]" not in line
    )


@pytest.mark.slow
def test_a_function_of_a_module_shares_that_modules_globals(app):
    app.write("""
scale = None
def scaled(n):
    return n * scale
@hydra.main(version_base=None)
def fit(cfg):
    global scale
    scale = 10
    print("scaled", scaled(cfg.n))
""")
    (app.cwd / "project").mkdir()
    (app.cwd / "project/__init__.py").touch()
    (app.cwd / "train.py").rename(app.cwd / "project/train.py")
    (app.cwd / "start.py").write_text("from project.train import fit\nfit()")
    assert "scaled 30" in app.sweep("+n=3", script="start.py")
    assert [task["kind"] for task in app.matrix.json("tasks", "last")] == ["fit"]


@pytest.mark.slow
def test_a_job_that_fails_in_any_way_loses_no_other(app):
    app.write(
        f"""{MAIN}
    note("attempts", cfg.way)
    if cfg.way == "raise" or (cfg.way == "once" and os.environ["MATRIX_ATTEMPT"] == "1"):
        raise KeyError("mine")
    if cfg.way == "crash":
        os.kill(os.getpid(), 9)
    if cfg.way == "hang":
        os.read(os.pipe()[0], 1)
    if cfg.way.startswith("exit"):
        sys.exit(int(cfg.way[-1]))
    return 7
""",
        config="""
way: fine
limits: {hang: 1}
tries: {once: 1}
hydra:
  launcher:
    timeout: ${oc.select:limits.${way},null}
    retries: ${oc.select:tries.${way},0}
""",
    )
    said = app.sweep("way=raise,crash,hang,exit3,exit0,once,fine", REPORTING)
    assert re.findall(r"gave way=(.*)", said) == [
        "raise KeyError('mine')",
        "crash signal",
        "hang timeout",
        "exit3 RuntimeError('the job called sys.exit(3)')",
        "exit0 exit0 None",
        "once once 7",
        "fine fine 7",
    ]
    assert sorted(re.findall(r"Job #(\d) : way=\w+ failed", said)) == list("0123")
    assert 'raise KeyError("mine")' in said
    assert app.noted("attempts").count("once") == 2


@pytest.mark.slow
def test_each_job_gets_its_own_resources(app):
    app.write(
        f"""{MAIN}
    note("got", os.environ["MATRIX_CPUS"], os.environ.get("MATRIX_GPU_SHARE"))
""",
        config="""
defaults: [_self_, {size: small}]
threads: 1
hydra: {launcher: {cpus: "${threads}"}}
""",
    )
    (app.cwd / "size").mkdir()
    for name, gpus in {"small": 0.25, "large": 0.5}.items():
        (app.cwd / f"size/{name}.yaml").write_text(
            f"# @package _global_\nhydra: {{launcher: {{gpus: {gpus}}}}}"
        )
    app.sweep("threads=1,2", "size=small,large")
    assert app.noted("got") == ["1 0.25", "1 0.5", "2 0.25", "2 0.5"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["hydra.launcher.cpus=${n}"], "hydra.launcher of job #1 : n=99: no node can run"),
        (["hydra.launcher.mem=4"], "hydra.launcher of job #0 : n=1: mem=4 would be bytes"),
        (["+hydra.launcher.resource.seat=1"], "hydra.launcher of job #0 : n=1: no node can run"),
        (["hydra.launcher.max_workers=${n}"], "job #1 : n=99 has its own hydra.launcher.max_w"),
    ],
)
@pytest.mark.slow
def test_a_bad_option_is_refused_before_any_job_starts(app, overrides, message):
    app.write(f"{MAIN} pass", config="n: 1")
    said = app.sweep("n=1,99", *overrides, status=1)
    assert f"matrix: {message}" in said
    assert "Traceback" not in said
    assert "Launching" not in said


@pytest.mark.slow
def test_with_ranks_the_first_writes_the_files_and_gives_the_value(app):
    (app.cwd / "parts.py").write_text("""
import os
from hydra.experimental.callback import Callback

class Noting(Callback):
    def on_job_start(self, **_):
        print("callback in", os.environ["MATRIX_RANK"])
""")
    app.write(
        f"""{MAIN}
    rank = os.environ["MATRIX_RANK"]
    logging.info("rank %s saves to %s", rank, HydraConfig.get().output_subdir)
    if cfg.way == "raise":
        1 / 0 if rank == "2" else os.read(os.pipe()[0], 1)
    return [rank]
""",
        config="hydra: {callbacks: {noting: {_target_: parts.Noting}}}",
    )
    said = app.sweep("+way=fine,raise", "hydra.launcher.ranks=3", REPORTING)
    assert re.findall(r"gave \+way=(.*)", said) == [
        "fine fine ['0']",
        "raise ZeroDivisionError('division by zero')",
    ]
    saves = {"0 saves to .hydra", "1 saves to None", "2 saves to None"}
    assert set(re.findall(r"- rank (.*)", said)) == saves
    assert set(re.findall(r"callback in (.*)", said)) == {"0"}
    [line] = lines(app.cwd / "out/0/train.log")
    assert line.endswith("rank 0 saves to .hydra")
    assert (app.cwd / "out/0/.hydra/overrides.yaml").read_text() == "- +way=fine\n"


@pytest.mark.slow
def test_ctrl_c_cancels_every_job_and_leaves_no_process(app):
    app.write(GATED)
    gate = Gate(app.cwd / "gate")
    sweep = app.start("+n=0,1,2,3", "hydra.launcher.max_workers=2")
    until(lambda: len(app.noted("started")) == 2, "two jobs")
    until(lambda: app.matrix.json("status", "last")[0]["total"] == 4, "the other two to queue")
    workers = [psutil.Process(int(line.split()[1])) for line in app.noted("started")]
    os.killpg(sweep.pid, signal.SIGINT)
    sweep.communicate(timeout=PATIENCE_S)
    assert sweep.returncode == -signal.SIGINT
    await_death(workers)
    gate.open()
    [job] = app.matrix.json("status", "last")
    assert (job["cancelled"], app.noted("ended")) == (4, [])


@pytest.mark.slow
def test_a_lost_node_fails_no_job(matrix):
    matrix("up", "--local-nodes", 3, "--cores", 1, "--lease", "2s")
    app = App(matrix)
    app.write(GATED)
    gate = Gate(app.cwd / "gate")
    sweep = app.start("+n=0,1,2")
    until(lambda: any(line.startswith("n1 ") for line in app.noted("started")), "a job on n1")
    kill_nodes(matrix, ["n1"])
    gate.open()
    said, _ = sweep.communicate(timeout=PATIENCE_S)
    assert sweep.returncode == 0, said
    assert set(app.noted("ended")) == {"0", "1", "2"}
    assert len(app.noted("started")) > 3
