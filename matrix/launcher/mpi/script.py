"""--script: an element of a batch script is launched once, and takes itself for a Slurm job."""

import os
import sys

from matrix.launcher.errors import start_error
from matrix.launcher.mpi.once import Once
from matrix.launcher.slurm import element
from matrix.launcher.slurm.placement import StepPiece
from matrix.launcher.slurm.variables import SCRIPT_WRAPPERS, Changes, stream_identities
from matrix.launcher.threads import waiting_to
from matrix.model.quoting import quote
from matrix.model.script import COPY

_FUNCTION = b"BASH_FUNC_srun%%"


class ScriptElement(Once):
    def _slurm_variables(self, directory: bytes, cpus: int) -> Changes:
        execution, rank_map = self._execution, self._rank_map
        script = execution.spec.script
        assert script is not None
        has_srun = self._is_in_slurm and self._starter.node.step_address
        names = element.node_names(rank_map, self._names, is_in_slurm=bool(has_srun))
        changes = element.script_variables(
            script, execution.attempt, names, cpus, execution.slot.gpu_ids
        )
        changes |= {
            b"SLURM_MATRIX_JOB": os.environb[b"SLURM_JOB_ID"] if has_srun else None,
            b"SLURM_MATRIX_PATH": os.fsencode(":".join(sys.path)),
            b"SLURM_MATRIX_RANK_SIZE": b"%d %d" % (cpus, script.gpus_per_rank),
            b"SLURM_MATRIX_STREAMS": stream_identities(execution.fds[1:]),
        }
        if not os.environb.get(b"TMPDIR"):
            # Slurm always sets it, so scripts write `cd $TMPDIR` and `rm -r $TMPDIR/x` unguarded.
            changes[b"TMPDIR"] = b"/tmp"
        if _FUNCTION not in execution.spec.environment:
            # A login shell, or a module, may put the wrappers off the head of the PATH.
            changes[_FUNCTION] = b'() { %b/srun "$@"\n}' % quote(SCRIPT_WRAPPERS)
        if not rank_map.here:
            changes[COPY] = _store(script.text, os.path.join(directory, b"slurm_script"))
        return changes

    def _step_variables(self, pieces: list[StepPiece]) -> Changes:
        """None, as they would hide the script's own. So srun works only through its wrapper."""
        return {}


def _store(text: bytes, path: bytes) -> bytes:
    waiting_to("write", path)
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o700), "wb") as file:
            file.write(text)
    except OSError as error:
        raise start_error(error, "write", path) from error
    return path
