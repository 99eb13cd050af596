"""Runs a user's script in an interpreter of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE_S = 150

OURS = "import matrix; Pool = matrix.Executor\n"
STANDARD = (
    "import concurrent.futures as cf, functools, multiprocessing as mp; "
    "Pool = functools.partial(cf.ProcessPoolExecutor, mp_context=mp.get_context('fork'))\n"
)


def environment(local):
    inherited = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    return inherited | {"PYTHONPATH": str(ROOT), "MATRIX_DIR": str(local.dir)}


def run(local, folder, source, *, pool=OURS, how="file", flags=()):
    """The script gets `Pool`. Returns the lines of its output, and its errors."""
    text = pool + textwrap.dedent(source)
    (folder / "script.py").write_text(text)
    words = {"file": ["script.py"], "-m": ["-m", "script"], "-c": ["-c", text], "stdin": ["-"]}
    done = subprocess.run(
        [sys.executable, *flags, *words[how]],
        cwd=folder,
        env=environment(local),
        input=text,
        text=True,
        capture_output=True,
        timeout=PATIENCE_S,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines(), done.stderr
