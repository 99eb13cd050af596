"""A short command spends most of its time loading modules, so it must load none in vain."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

SCRIPT = """
import sys
from matrix.cli.group import run
status = run()
print(*sys.modules, file=sys.stderr)
sys.exit(status)
"""
NEVER = """
    asyncio concurrent.futures hashlib logging ssl
    shutil sqlite3 tempfile fractions statistics plyvel psutil cloudpickle
    novht.store zht.replica zht.server zht.table matrix.futures matrix.node
    matrix.cluster.bootstrap.start matrix.cluster.recovery.snapshot matrix.home.allocations
    matrix.model.peer_messages matrix.model.launcher_messages matrix.planning.prediction
    matrix.client.control matrix.client.files matrix.client.resume.inherit
    matrix.client.submit.whole_job matrix.formats.bash matrix.formats.sheets
"""
ONLY_TO_FOLLOW = "matrix.cli.render.summary matrix.client.query.follow matrix.client.startup"
ONLY_TO_SUBMIT = "matrix.client.submit matrix.client.history matrix.formats.commands"
UNWANTED = {
    "run true": NEVER,
    "submit true": f"{NEVER} {ONLY_TO_FOLLOW}",
    "status": f"{NEVER} {ONLY_TO_FOLLOW} {ONLY_TO_SUBMIT}",
}


def loaded_by(matrix, typed):
    command = [sys.executable, "-c", SCRIPT, "--dir", matrix.dir, *typed.split()]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stderr.splitlines()[-1].split())


def test_with_a_cluster_up_a_short_command_loads_no_heavy_module(matrix):
    matrix("up", "--local-nodes", 1, "--cores", 1)
    for typed, unwanted in UNWANTED.items():
        loaded = loaded_by(matrix, typed)
        assert "matrix.client.session" in loaded
        assert loaded & set(unwanted.split()) == set(), typed


def test_the_unwanted_modules_of_the_project_exist():
    names = UNWANTED["status"].split()
    assert all(find_spec(name) for name in names if name.startswith(("matrix", "zht", "novht")))


@pytest.mark.parametrize("status", [0, 3])
def test_a_quick_exit_still_flushes_and_runs_exit_handlers(status):
    script = f"""
import atexit, matrix.cli, matrix.cli.group
def run():
    atexit.register(print, "handled")
    print("buffered")
    return {status}
matrix.cli.group.run = run
matrix.cli.main()
"""
    buffered = os.environ | {"PYTHONUNBUFFERED": ""}
    done = subprocess.run(
        [sys.executable, "-c", script], env=buffered, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (status, "buffered\nhandled\n")
