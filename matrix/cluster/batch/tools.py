"""Running a batch system's commands, and reading what Slurm and PBS write alike."""

import os
import re
import subprocess

_ASK_S = 30.0
_CLOCK = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")


def ask(*command: str) -> str:
    """Nothing, if the batch system does not answer from this node."""
    variables = {name: value for name, value in os.environ.items() if "SQUEUE_" not in name}
    try:
        return subprocess.check_output(
            command,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=variables,
            timeout=_ASK_S,
            errors="replace",
        )
    except (OSError, subprocess.SubprocessError):
        return ""


def seconds(clock: str) -> int | None:
    """[[days-]hours:]minutes:seconds"""
    if (match := _CLOCK.fullmatch(clock)) is None:
        return None
    days, hours, minutes, rest = map(int, match.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + rest


def short_name(host: str) -> str:
    return host.partition(".")[0].lower()
