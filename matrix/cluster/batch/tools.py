"""Running a batch system's commands, and reading what Slurm and PBS write alike."""

import os
import re
import subprocess
from typing import NamedTuple

_TIMEOUT_S = 30.0
_DURATION = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")


class TimeLimit(NamedTuple):
    used_s: float
    """As it is read. It may rest on this host's wall clock, and then be far out."""
    total_s: float


def ask(*command: str) -> str:
    """The command's output, or nothing if the batch system does not answer from this node."""
    variables = {name: value for name, value in os.environ.items() if "SQUEUE_" not in name}
    try:
        return subprocess.check_output(
            command,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=variables,
            timeout=_TIMEOUT_S,
            errors="replace",
        )
    except (OSError, subprocess.SubprocessError):
        return ""


def seconds(duration: str) -> int | None:
    """Parse [[days-]hours:]minutes:seconds. None for anything else, such as UNLIMITED."""
    if (match := _DURATION.fullmatch(duration)) is None:
        return None
    days, hours, minutes, rest = map(int, match.groups("0"))
    return ((days * 24 + hours) * 60 + minutes) * 60 + rest


def short_name(host: str) -> str:
    return host.partition(".")[0].lower()
