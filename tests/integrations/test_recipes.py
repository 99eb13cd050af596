"""The blocks of docs/recipes.md, as they stand there. Snakemake's has a test of its own."""

import os
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import psutil
import pytest

from tests.cli.support import interruptible
from tests.conftest import PATIENCE_S, until
from tests.deploy.beds import install_matrix, require_two_cores
from tests.faults.support import await_death, lines

pytestmark = pytest.mark.slow
needs_make = pytest.mark.skipif(not shutil.which("make"), reason="make is not installed")

PAGE = Path(__file__).parents[2] / "docs/recipes.md"
MODEL = """
import itertools, os, time

def take_number():
    gpu = "{CUDA_VISIBLE_DEVICES} {MATRIX_GPU_SHARE}".format(**os.environ)
    for number in itertools.count():
        try:
            os.symlink(gpu, f"t{number}")
            return number
        except FileExistsError:
            pass

def await_trial(number):
    while not os.path.lexists(f"t{number}"):
        time.sleep(0.02)

def train(lr, layers):
    number = take_number()
    # The first eight run together. One outlasts all the others, so batches would never end.
    await_trial(7 if number else 23)
    if number == 10:
        raise ValueError("diverged")
    if number == 11:
        os._exit(1)
    return 100.0 - number
"""
EVERYDAY = r"""
NAME := $(shell echo "it's")
all: lines quotes braces builtins ignored
lines:
	for n in 1 2; do \
	echo "line $$n"; \
	done > $@
quotes:
	@echo "$(NAME)" 'a "b"' ::: c > $@
braces:
	@V=x; echo $${V} {a,b} | awk '{ n++ } END {print n, $$1, $$3}' > $@
builtins:
	@cd /; pwd > $(CURDIR)/$@
	@basename "$$(pwd)" >> $@
ignored:
	-exit 3
	@echo $${MATRIX_JOB:+task} > $@
"""
AWKWARD = r"""
.ONESHELL:
NAME := $(shell echo {})
awkward: my\ true
	@find Makefile -exec echo {} \; > $@
	echo aa | grep -E 'a{2}' >> $@
	echo '{{2}} {%} {#} $(NAME)' >> $@
	yes | head -1 >> $@
my\ true:
	touch "$@"
"""


def blocks(heading, language):
    section = PAGE.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)


def start(matrix, script):
    """As if typed at a terminal, and not under the make that may be running the tests."""
    install_matrix(matrix)
    return subprocess.Popen(
        ["bash", "-ec", script],
        cwd=matrix.cwd,
        env={name: one for name, one in matrix.env.items() if not name.startswith("MAKE")},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=interruptible,
    )


def run(matrix, script, status=0):
    process = start(matrix, script)
    said, _ = process.communicate(timeout=PATIENCE_S)
    assert process.returncode == status, said
    return said


def test_optuna_keeps_every_share_busy_and_is_told_of_failures(matrix):
    pytest.importorskip("optuna")
    matrix("up", "--cores", 8, "--gpus", 2)
    (matrix.cwd / "model.py").write_text(MODEL)
    [source] = blocks("Optuna's ask and tell", "python")
    states = "print(*sorted(trial.state.name for trial in study.trials))"
    (matrix.cwd / "tune.py").write_text(source + states)
    said = run(matrix, f"{sys.executable} tune.py")
    assert "best: 77.0" in said
    assert "failed: ValueError('diverged')" in said
    assert "failed: TaskError" in said
    assert Counter(said.splitlines()[-1].split()) == {"COMPLETE": 22, "FAIL": 2}
    first = Counter(os.readlink(matrix.cwd / f"t{number}") for number in range(8))
    assert first == {"0 0.25": 4, "1 0.25": 4}


@needs_make
def test_make_runs_everyday_recipes_with_no_cluster_up(matrix):
    (matrix.cwd / "Makefile").write_text(EVERYDAY)
    assert "standard input" not in run(matrix, blocks("make", "sh")[0])
    made = {
        "lines": ["line 1", "line 2"],
        "quotes": ["""it's a "b" ::: c"""],
        "braces": ["1 x b"],
        "builtins": ["/", matrix.cwd.name],
        "ignored": ["task"],
    }
    assert {name: lines(matrix.cwd / name) for name in made} == made


@needs_make
def test_the_longer_form_leaves_every_recipe_as_it_is(matrix):
    (matrix.cwd / "Makefile").write_text(AWKWARD)
    run(matrix, blocks("make", "sh")[1])
    assert lines(matrix.cwd / "awkward") == ["Makefile", "aa", "{{2}} {%} {#} {}", "y"]
    assert (matrix.cwd / "my true").exists()


@needs_make
def test_a_target_has_its_own_options_and_a_recursive_make_holds_no_core(matrix):
    require_two_cores()
    [makefile] = blocks("make", "make")
    words = "words:\n\tprintf 'b\\na\\n' > $@; echo $$MATRIX_CPUS > narrow\n"
    (matrix.cwd / "Makefile").write_text(makefile + words)
    (matrix.cwd / "src").mkdir()
    (matrix.cwd / "src/Makefile").write_text("tool:\n\techo {} $$MATRIX_DIR > $@\n")
    run(matrix, blocks("make", "sh")[1])
    assert lines(matrix.cwd / "index") == ["a", "b"]
    assert lines(matrix.cwd / "narrow") == ["1"]
    assert lines(matrix.cwd / "src/tool") == [f"{{}} {matrix.dir}"]
    tasks = [task for job in matrix.json("status") for task in matrix.json("tasks", job["job"])]
    cpus = {task["command"].split()[0]: task["cpus"] for task in tasks}
    assert cpus == {"printf": 1, "sort": 2, "echo": 1}


@needs_make
def test_a_failed_line_stops_make_and_shows_its_status(matrix):
    (matrix.cwd / "Makefile").write_text("all:\n\t@exit 7\n\t@touch later\n")
    assert "exit status 7" in run(matrix, blocks("make", "sh")[0], status=2)
    assert not (matrix.cwd / "later").exists()


@needs_make
def test_ctrl_c_ends_makes_tasks(matrix):
    (matrix.cwd / "Makefile").write_text("all:\n\techo $$$$ > pid; exec sleep infinity\n")
    make = start(matrix, blocks("make", "sh")[0])
    [pid] = until(lambda: lines(matrix.cwd / "pid"), "the task")
    task = psutil.Process(int(pid))
    os.killpg(make.pid, signal.SIGINT)
    make.communicate(timeout=PATIENCE_S)
    await_death([task])
