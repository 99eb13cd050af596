import fcntl
import json
import os
import pty
import re
import subprocess
import sys
import termios
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.planning.moldable.support import instance, judge, machine, task

PAGE = (Path(__file__).parents[2] / "docs" / "planning.md").read_text()
ENDLESS, _ = instance(0, spare=20)

needs_solver = pytest.mark.skipif(not find_spec("ortools"), reason="OR-Tools is not installed")
EXACT = pytest.param("exact", marks=[needs_solver, pytest.mark.slow])


def check(document, output):
    schedule = json.loads(output)
    assert list(schedule) == ["placed", "idle", "loss"]
    measures = (schedule["idle"], schedule["loss"])
    assert judge(document, schedule) == pytest.approx(measures, abs=1e-8)
    assert schedule["idle"] < 0.1


@pytest.mark.parametrize("method", ["start", "climb", "anneal", EXACT])
def test_every_method_prints_a_valid_schedule_when_time_is_up(matrix, method):
    seconds = 3 if method == "exact" else 0.2
    options = ("--json", "--method", method, "--seconds", seconds)
    done = matrix("plan", "-", *options, input=json.dumps(ENDLESS))
    check(ENDLESS, done.stdout)
    assert re.fullmatch(f"matrix: {method} placed .* not proven optimal\\)\n", done.stderr)


@pytest.mark.parametrize("method", ["anneal", EXACT])
def test_a_terminal_shows_progress_and_ctrl_c_gives_the_best_so_far(matrix, method):
    (matrix.cwd / "p.json").write_text(json.dumps(ENDLESS))
    ours, theirs = pty.openpty()
    process = matrix.start(
        *("plan", "p.json", "--json", "--method", method, "--seconds", "1h"),
        stderr=theirs,
        env={**matrix.env, "TERM": "xterm"},
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(theirs, termios.TIOCSCTTY, 0),
    )
    os.close(theirs)
    with open(ours, "r+b", buffering=0) as terminal:
        shown = b""
        # Enough redraws for exact to have climbed and reached its solver.
        while shown.count(b" left") < (8 if method == "exact" else 1):
            shown += terminal.read(1000)
        assert re.search(rf"{method}: [\d.]+% idle, [\d.]+% loss, \w+ left", shown.decode())
        terminal.write(b"\x03")
        check(ENDLESS, process.communicate()[0])
    assert process.returncode == 130


@needs_solver
@pytest.mark.slow
def test_the_examples_print_what_is_shown(matrix):
    (matrix.cwd / "night.json").write_text(re.search(r"```json\n(.*?)```", PAGE, re.DOTALL)[1])
    session = re.search(r"```console\n(.*?)```", PAGE, re.DOTALL)[1]
    examples = re.findall(r"^\$ matrix (.*)\n((?:[^$].*\n)*)", session, re.MULTILINE)
    assert examples
    for typed, shown in examples:
        assert matrix(*typed.split(), stderr=subprocess.STDOUT).stdout == shown


def test_names_stay_text_on_the_page_and_on_the_terminal(matrix):
    document = machine(1, 10, task("<b>in\x1b", 9), task("<b>out", 8))
    done = matrix("plan", "-", "--html", "p.html", input=json.dumps(document))
    page = (matrix.cwd / "p.html").read_text()
    assert "&lt;b&gt;in" in page and "&lt;b&gt;out" in page and "<b>" not in page
    assert "<b>in\\x1b" in done.stdout


@pytest.mark.parametrize(("page", "cause"), [("p.json", "overwrite"), ("no/p.html", "missing")])
def test_a_bad_place_for_the_page_is_refused_before_the_search(matrix, page, cause):
    (matrix.cwd / "p.json").write_text(json.dumps(ENDLESS))
    assert cause in matrix("plan", "p.json", "--seconds", "1h", "--html", page, status=2).stderr


def test_exact_without_its_solver_says_what_to_install():
    script = "import sys; sys.modules['ortools'] = None; from matrix.cli import main; main()"
    command = [sys.executable, "-c", script, "plan", "-", "--method", "exact"]
    done = subprocess.run(command, input=json.dumps(ENDLESS), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "matrix: --method exact needs OR-Tools: pip install 'matrix-hpc[plan]'\n"


@needs_solver
@pytest.mark.slow
def test_exact_refuses_a_model_too_large(matrix):
    document = machine(10_001, 10, task("a", 1, max_cores=10_001))
    done = matrix("plan", "-", "--method", "exact", input=json.dumps(document), status=2)
    assert "10,001 possible widths" in done.stderr
