"""A command's result, as `subprocess` would give it.

It is apart from `delivery` so that a worker can use it without importing the executor's side.
"""

from subprocess import CompletedProcess
from typing import Any

from matrix.client.query.output import JobOutput
from matrix.futures.wire import ShellCall
from matrix.model.records import Result


def completed(shell: ShellCall, result: Result, output: JobOutput) -> CompletedProcess[Any]:
    stdout = b"".join(output.read(result, "stdout"))
    stderr = b"".join(output.read(result, "stderr"))
    code = result.outcome.exit_code or 0
    if shell.text:
        texts = stdout.decode(errors="replace"), stderr.decode(errors="replace")
        return CompletedProcess(shell.args, code, *texts)
    return CompletedProcess(shell.args, code, stdout, stderr)
