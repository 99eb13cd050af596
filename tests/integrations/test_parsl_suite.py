"""Parsl's own tests, from the installed package, with a MatrixExecutor on real daemons."""

import shlex
import sys
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.deploy.beds import Box
from tests.faults.support import skip_unless_allowed

pytestmark = pytest.mark.slow

# Given a configuration, Parsl itself leaves out the tests that are marked `local`, which bring
# their own, and the folders `integration` and `manual_tests`.
EXCLUDED_MARKS = {
    "cleannet": "they fetch files from the internet by FTP and HTTPS",
    "unix_filesystem_permissions_required": "root, whom the namespace needs, may write anywhere",
}
EXCLUDED_FOLDERS = {
    "sites": "they need accounts at sites and clouds, also to be imported",
    "manual_tests": "Parsl leaves them out, and some start executors when they are imported",
}

CONFIG = """
import parsl
from matrix.integrations.parsl import MatrixExecutor

def fresh_config():
    return parsl.Config(executors=[MatrixExecutor()], usage_tracking=0)
"""


def test_parsls_own_tests_pass(matrix):
    parsl = find_spec("parsl") or pytest.skip("parsl is not installed")
    skip_unless_allowed("unshare", "--net", "true")
    suite = Path(parsl.origin).parent / "tests"
    (matrix.cwd / "on_matrix.py").write_text(CONFIG)
    (matrix.cwd / "pytest.ini").touch()
    words = [sys.executable, "-m", "pytest", suite, "-c", "pytest.ini", "--config", "on_matrix.py"]
    words += ["-q", "-p", "no:cacheprovider", "--junit-xml", "results.xml"]
    words += ["-m", " and ".join(f"not {mark}" for mark in EXCLUDED_MARKS)]
    words += [f"--ignore={suite / folder}" for folder in EXCLUDED_FOLDERS]
    with closing(Box(matrix, "localhost")) as box:
        command = f"{shlex.quote(sys.executable)} -m matrix"
        box.run(f"{command} up --local-nodes 2 --cores 2 >up.txt 2>&1")
        box.run(f"{shlex.join(map(str, words))} >&2")
        print(box.run(f"{command} status --json"))
    results = ElementTree.parse(matrix.cwd / "results.xml").find("testsuite").attrib
    print(results)
