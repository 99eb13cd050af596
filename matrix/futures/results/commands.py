"""A command's result, as `subprocess` would give it.

It is apart from `delivery` so that a worker can use it without importing the executor's side.
"""

from pathlib import Path
from subprocess import CompletedProcess
from typing import Any

from matrix.client.query.output import read_output
from matrix.futures.wire import ShellCall
from matrix.model.records import Result


def completed(shell: ShellCall, result: Result, output_dir: Path) -> CompletedProcess[Any]:
    stdout = b"".join(read_output(output_dir, result, "stdout"))
    stderr = b"".join(read_output(output_dir, result, "stderr"))
    code = result.outcome.exit_code or 0
    if shell.text:
        texts = stdout.decode(errors="replace"), stderr.decode(errors="replace")
        return CompletedProcess(shell.args, code, *texts)
    return CompletedProcess(shell.args, code, stdout, stderr)
