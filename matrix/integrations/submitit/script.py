"""The bash script that each rank of a job runs, with the job's id as its argument."""

import re
import shlex
from pathlib import Path

from matrix.integrations.submitit.environment import (
    OWNER,
    OWNER_VARIABLES,
    PORT,
    STARTED,
    MatrixJobEnvironment,
)
from matrix.integrations.submitit.parameters import Parameters

_TAGS = {"%j": "$1", "%A": "${1%_*}", "%a": "${1#*_}", "%t": "${MATRIX_RANK:-0}"}
_TORCH_VARIABLES = "MASTER_ADDR MASTER_PORT RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE"
"""TorchDistributedEnvironment refuses to export a variable that is set."""


def script_text(folder: Path, parameters: Parameters, python: str, *, is_array: bool) -> str:
    names = MatrixJobEnvironment._env
    exported = {
        "SUBMITIT_EXECUTOR": MatrixJobEnvironment.name(),
        "SUBMITIT_FOLDER": shlex.quote(str(folder)),
        OWNER: '"' + " ".join(f"${name}" for name in OWNER_VARIABLES) + '"',
        PORT: '"$MASTER_PORT"' if parameters.ranks > 1 else "",
        names["job_id"]: _TAGS["%A"],
        names["num_tasks"]: parameters.ranks,
        names["num_nodes"]: parameters.nodes,
        names["node"]: f"$((MATRIX_RANK / {parameters.ranks_per_node}))",
        names["global_rank"]: _TAGS["%t"],
        names["local_rank"]: "${MATRIX_LOCAL_RANK:-0}",
    }
    if is_array:
        exported |= {names["array_job_id"]: _TAGS["%A"], names["array_task_id"]: _TAGS["%a"]}
    stdout, stderr = (_word(folder / f"%j_%t_log.{stream}") for stream in ("out", "err"))
    is_merged = parameters.stderr_to_stdout
    lines = [
        f"read -r {STARTED} _ < /proc/uptime; export {STARTED}",
        f"unset {names['array_job_id']} {names['array_task_id']}",
        *(f"export {name}={value}" for name, value in exported.items()),
        f"unset {_TORCH_VARIABLES}",
        f"echo submitit logs to {stdout if is_merged else stderr} >&2",
        f"exec >> {stdout} {'2>&1' if is_merged else f'2>> {stderr}'} || exit",
        *parameters.setup,
        f"exec {python} -u -m {__package__}.attempt",
    ]
    return "\n".join(lines) + "\n"


def _word(path: Path) -> str:
    parts = filter(None, re.split("(%[jAat])", str(path)))
    return "".join(f'"{_TAGS[part]}"' if part in _TAGS else shlex.quote(part) for part in parts)
