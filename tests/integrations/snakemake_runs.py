"""The real `snakemake` command, in the directory and with the variables of a `matrix` fixture."""

import os
import re
import subprocess
import sysconfig
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from tests.cli.support import interruptible

DOCS = Path(__file__).parents[2] / "docs"
RUN_S = 400

needs_snakemake = pytest.mark.skipif(
    not find_spec("snakemake"), reason="Snakemake is not installed"
)


def block(page, language, heading=""):
    text = (DOCS / page).read_text()
    return re.search(f"```{language}\n(.*?)```", text[text.index(heading) :], re.DOTALL)[1]


@contextmanager
def started(matrix, line):
    """A line of bash, in a process group of its own, as at a terminal."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), matrix.env["PATH"]])
    with subprocess.Popen(
        ["bash", "-c", f"exec {line}"],
        cwd=matrix.cwd,
        env=matrix.env | {"PATH": path},
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        preexec_fn=interruptible,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process, status=0):
    """Returns what it has printed."""
    said = process.communicate(timeout=RUN_S)[0]
    assert process.returncode == status, said
    return said


def run(matrix, line, status=0):
    with started(matrix, line) as process:
        return finish(process, status)


def processes_in(directory):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if Path(process.cwd()).is_relative_to(directory) and process.pid != os.getpid():
                found.append(process)
    return found
