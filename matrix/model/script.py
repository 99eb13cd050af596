"""A Slurm batch script, as the job that runs it keeps it."""

from collections.abc import Mapping

from msgspec import Struct

MADE_UP_IDS = range(1 << 30, 1 << 31)
"""The job ids that scripts see, which must name no job of a real Slurm.

Slurm's own end at 2**26, and only the sixteenth cluster of a federation would reach these. Larger
ones would not do: Slurm's tools keep 32 bits of an id, and R takes only 31 as a seed.
"""
COPY = b"SLURM_MATRIX_SCRIPT"
"""The variable that names an attempt's copy of the script."""
HOST = b"%N"
"""As a fragment of a stream's pattern, this stands for the node that runs the script."""
ARRAY_SHAPE = tuple(b"SLURM_ARRAY_TASK_" + name for name in (b"COUNT", b"MIN", b"MAX", b"STEP"))


def is_in_script(variables: Mapping[str, str]) -> bool:
    """Whether the Slurm job in this environment is only an element of a script, and no real one."""
    return variables.get("SLURM_JOB_ID") == variables.get("SLURM_MATRIX_ELEMENT", "none")


class BatchScript(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Each task of the job is an *element*: it runs the script as a Slurm job of its own would."""

    text: bytes
    job_id: int
    """Made up. It is the id of the whole array, if there is one."""
    is_array: bool = False
    variables: dict[bytes, bytes] = {}
    """Those of Slurm's variables that all elements have alike, wherever they run."""
    gpus_per_rank: int = 0
    """From --gpus-per-task, by which srun divides the GPUs."""

    def element_id(self, index: int) -> int:
        return self.job_id + 1 + index if self.is_array else self.job_id

    def without_ids(self, path: bytes, index: int) -> bytes:
        """A file's name with Slurm's patterns for the ids, which each submission has anew."""
        own, shared = b"%d" % self.element_id(index), b"%d" % self.job_id
        return path.replace(own, b"%j").replace(shared, b"%A")
