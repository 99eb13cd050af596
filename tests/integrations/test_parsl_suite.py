"""Parsl's own tests, from the installed package, with a MatrixExecutor on real daemons."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.faults.support import skip_unless_allowed

# Given a configuration, Parsl itself leaves out its `local` tests, which bring their own executors.
EXCLUDED_MARKS = {
    "cleannet": "they fetch files from the internet by FTP and HTTPS",
    "unix_filesystem_permissions_required": "the namespace's user is root, who may write anywhere",
}
EXCLUDED_PATHS = {
    "test_error_handling/test_resource_spec.py": "it asserts that the executor is one of Parsl's",
    "sites": "they are all `local`, and import the configurations of sites and clouds",
    "integration": "Parsl leaves them out too, with the hook that is deleted below",
    "manual_tests": "likewise",
}

CONFIG = """
import parsl
import parsl.tests.conftest

from matrix.integrations.parsl import MatrixExecutor

# It takes an argument that pytest no longer has.
vars(parsl.tests.conftest).pop("pytest_ignore_collect", None)


def fresh_config():
    return parsl.Config(executors=[MatrixExecutor()], usage_tracking=0)
"""

ON_LOOPBACK = ["unshare", "--map-root-user", "--net", "--uts"]
ON_LOOPBACK += ["--pid", "--fork", "--mount-proc", "--kill-child"]
SCRIPT = """
ip link set lo up
hostname localhost
"$0" -m matrix up --local-nodes 2 --cores 2
"$0" -m pytest "$@"
"$0" -m matrix status --json >status.json
"$0" -m matrix down
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_parsls_own_tests_pass(matrix):
    parsl = find_spec("parsl") or pytest.skip("parsl is not installed")
    skip_unless_allowed(*ON_LOOPBACK, "ip", "link", "set", "lo", "up")
    suite = Path(parsl.origin).parent / "tests"
    (matrix.cwd / "on_matrix.py").write_text(CONFIG)
    (matrix.cwd / "pytest.ini").touch()
    words = [suite, "-c", "pytest.ini", "-p", "on_matrix", "--config", "on_matrix.py"]
    words += ["-q", "--show-capture=no", "-p", "no:cacheprovider", "--junit-xml", "results.xml"]
    words += ["-m", " and ".join(f"not {mark}" for mark in EXCLUDED_MARKS)]
    words += [f"--ignore={suite / path}" for path in EXCLUDED_PATHS]
    subprocess.run(
        [*ON_LOOPBACK, "sh", "-ec", SCRIPT, sys.executable, *words],
        cwd=matrix.cwd,
        env=matrix.env | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        check=True,
    )
    counts = ElementTree.parse(matrix.cwd / "results.xml").find("testsuite").attrib
    assert int(counts["tests"]) - int(counts["skipped"]) >= 100
    assert json.loads((matrix.cwd / "status.json").read_text())["succeeded"] >= 100
