"""The batch script of a policy's jobs."""

import os
import shlex

from matrix.cluster.directory import Directory
from matrix.model.policies import Policy


def script(policy: Policy, directory: Directory, name: str) -> bytes:
    """Its first command makes the log, whose existence shows that the job has started.

    sbatch and qsub read no directive after a command, so one in --setup has no effect.
    """
    lines = ["#!/bin/bash", f"exec >> {_quote(directory.allocation_log(name))} 2>&1 || exit"]
    if policy.system == "pbs":  # PBS starts a job in the home directory.
        lines.append(f"cd {_quote(policy.directory)} || cd {_quote(directory.path)} || exit")
    if policy.setup:
        # With eval, an open quote or here-document cannot swallow the lines that follow. The trap
        # also covers `exit` and `set -e`. `eval ... || exit` would turn off the user's `set -e`.
        lines += [
            """trap 'echo "matrix: --setup failed with status $?." >&2' EXIT""",
            f"eval {_quote(policy.setup)}",
            'matrix_status=$?; [[ $matrix_status == 0 ]] || exit "$matrix_status"',
            "trap - EXIT",
        ]
    idle = f"{policy.idle_s:.3f}".rstrip("0").rstrip(".")
    lines.append(
        f"exec {_quote(policy.python)} -P -m matrix work --dir {_quote(directory.path)} "
        f"--idle {idle}s --batch-job {_quote(name)}"
    )
    return os.fsencode("\n".join(lines) + "\n")


def _quote(word: str | bytes | os.PathLike[str]) -> str:
    return shlex.quote(os.fsdecode(word))
