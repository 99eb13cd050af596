"""The laptop's half of docs/tutorial.md, as it stands on the page."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli import tutorial
from tests.conftest import PATIENCE_S


def comparable(output):
    """Without the times, the host's name, and the padding of tables, which depends on both."""
    output = re.sub(r"(?m) in \S+s$", "", output)
    output = re.sub(r"(?m)^estimate for task .*\n(  .*\n)*", "", output)  # Only if tasks were slow.
    output = re.sub(r"n0 \(\S+?\)|n0 +\S+ +\d+\.\d+", "n0", output)
    return re.sub(r"(?<=\S) +", " ", output)


@pytest.mark.slow
def test_each_command_prints_what_is_shown(matrix):
    tutorial.save_scripts(matrix.cwd)
    matrix.env["PATH"] = f"{Path(sys.executable).parent}:{matrix.env['PATH']}"
    for typed, shown in tutorial.examples(tutorial.LAPTOP):
        ran = subprocess.run(
            ["bash", "-c", f"exec 2>&1; {typed}"],
            cwd=matrix.cwd,
            env=matrix.env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
            timeout=PATIENCE_S,
        )
        assert comparable(ran.stdout) == comparable(shown), typed
        assert ran.returncode == (1 if "1 failed" in shown else 0), typed
