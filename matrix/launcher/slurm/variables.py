"""The Slurm variables that describe a task, where the batch script's describe its whole job."""

import os
import shutil
import sys
from collections import Counter
from collections.abc import Sequence
from itertools import groupby

from matrix.model.launcher_messages import RankMap
from matrix.model.script import is_in_script

Changes = dict[bytes, bytes | None]
"""Changes to an environment. None unsets a variable."""

_HERE = os.path.dirname(os.fsencode(os.path.abspath(__file__)))
WRAPPERS = os.path.join(_HERE, b"bin")
SCRIPT_WRAPPERS = os.path.join(_HERE, b"script-bin")
PROLOG = os.path.join(_HERE, b"task-prolog")

STEP_OPTIONS = (
    *(b"SLURM_CPUS_PER_GPU", b"SLURM_NTASKS_PER_CORE", b"SLURM_THREADS_PER_CORE", b"SLURM_HINT"),
    *(b"SLURM_EXACT", b"SLURM_EXCLUSIVE", b"SLURM_MEM_PER_CPU", b"SLURM_MEM_PER_GPU"),
    *(b"SLURM_GPUS", b"SLURM_GPUS_PER_NODE", b"SLURM_GPUS_PER_SOCKET", b"SLURM_GPUS_PER_TASK"),
    *(b"SLURM_NTASKS_PER_GPU", b"SLURM_NTASKS_PER_TRES", b"SLURM_GPU_BIND", b"SLURM_GRES"),
    *(b"SLURM_TRES_BIND", b"SLURM_TRES_PER_TASK", b"SRUN_CPUS_PER_TASK"),
)
"""srun would take these, which were meant for steps of the job's shape, as options."""

OF_A_TASK = (
    *STEP_OPTIONS,
    *(b"SLURM_NTASKS", b"SLURM_NPROCS", b"SLURM_NTASKS_PER_NODE", b"SLURM_TASKS_PER_NODE"),
    *(b"SLURM_PROCID", b"SLURM_LOCALID", b"SLURM_NODEID", b"SLURM_GPUS_ON_NODE"),
    *(b"SLURM_CPUS_PER_TASK", b"SLURM_CPUS_ON_NODE", b"SLURM_JOB_CPUS_PER_NODE"),
    *(b"SLURM_NNODES", b"SLURM_JOB_NUM_NODES", b"SLURM_NODELIST", b"SLURM_JOB_NODELIST"),
    *(b"SLURM_HOSTFILE", b"SLURM_OVERCOMMIT", b"SLURM_MEM_PER_NODE"),
    *(b"SLURM_KILL_BAD_EXIT", b"SLURM_TASK_PROLOG", b"SLURM_MATRIX_PIECES"),
)
"""All the variables in which a task may differ from its Slurm job."""


def new_launcher_address() -> bytes:
    """An address for the StepServer. Empty if tasks cannot start Slurm steps on this node."""
    is_on_a_node = "SLURM_JOB_ID" in os.environ and "SLURMD_NODENAME" in os.environ
    if not is_on_a_node or is_in_script(os.environ) or not shutil.which("srun"):
        return b""
    return b"matrix-" + os.urandom(8).hex().encode()


def without_wrappers(path: bytes) -> bytes:
    return path.replace(SCRIPT_WRAPPERS + b":", b"").replace(WRAPPERS + b":", b"")


def stream_identities(descriptors: Sequence[int]) -> bytes:
    """A word for each, by which another process can tell whether it has the same file open."""
    return b" ".join(b"%d:%d" % (one.st_dev, one.st_ino) for one in map(os.fstat, descriptors))


def wrapper_variables(address: bytes) -> dict[bytes, bytes]:
    """The wrappers' variables. srun passes on names in SLURM_, even with --export=NONE."""
    return {
        b"SLURM_MATRIX_LAUNCHER": address,
        b"SLURM_MATRIX_PYTHON": os.fsencode(sys.executable),
        # Our interpreter may need a module that the task has unloaded.
        b"SLURM_MATRIX_LIBRARIES": os.environb.get(b"LD_LIBRARY_PATH", b""),
    }


def process_variables(cores: int, gpus: int) -> Changes:
    """The Slurm variables of a process that is the only rank. `rank_variables` overrides them.

    Libraries such as Lightning take SLURM_NTASKS as a sign that srun has started them, and then
    need the rest. So a plain task has the whole set if the job has that one, and else none.
    """
    job = os.environb
    if b"SLURM_JOB_ID" not in job:
        return {}
    changes: Changes = {b"SLURM_CPUS_ON_NODE": b"%d" % cores}
    if gpus:
        changes[b"SLURM_GPUS_ON_NODE"] = b"%d" % gpus
    if b"SLURM_CPUS_PER_TASK" in job:
        changes |= {b"SLURM_CPUS_PER_TASK": b"%d" % cores, b"SLURM_TRES_PER_TASK": None}
    if b"SLURM_NTASKS" in job:
        changes |= _rank_of(1, 0, 0, 0)
    if b"SLURM_NTASKS_PER_NODE" in job:
        changes[b"SLURM_NTASKS_PER_NODE"] = b"1"
    return changes


def rank_variables(rank_map: RankMap, cpus: int) -> list[Changes]:
    """The Slurm variables of each rank here, as if the task were a job with `cpus` per rank."""
    if b"SLURM_JOB_ID" not in os.environb:
        return [{} for _ in range(rank_map.pieces[rank_map.here].ranks)]
    names = [piece.slurm_node or piece.node for piece in rank_map.pieces]
    are_named = all(piece.slurm_node for piece in rank_map.pieces)
    return job_of_ranks(rank_map, names, cpus, lists_nodes=are_named)


def job_of_ranks(
    rank_map: RankMap, names: Sequence[str], cpus: int, *, lists_nodes: bool = True
) -> list[Changes]:
    """The same, in or out of a Slurm job. `names` has the node of each piece."""
    local_ranks = range(rank_map.pieces[rank_map.here].ranks)
    ranks: Counter[str] = Counter()
    for at, (name, piece) in enumerate(zip(names, rank_map.pieces, strict=True)):
        if at == rank_map.here:
            first, first_on_node = ranks.total(), ranks[name]
        ranks[name] += piece.ranks
    here, counts = names[rank_map.here], list(ranks.values())
    changes: Changes = {
        b"SLURM_NTASKS_PER_NODE": b"%d" % counts[0] if len(set(counts)) == 1 else None,
        b"SLURM_NTASKS_PER_GPU": None,
        b"SLURM_CPUS_ON_NODE": b"%d" % (ranks[here] * cpus),
    }
    if lists_nodes:
        # Launchers of MPI read these together, and overrun their tables if they disagree.
        for name_of in (b"SLURM_NODELIST", b"SLURM_JOB_NODELIST"):
            changes[name_of] = ",".join(ranks).encode()
        changes[b"SLURM_NNODES"] = changes[b"SLURM_JOB_NUM_NODES"] = b"%d" % len(ranks)
        changes[b"SLURM_TASKS_PER_NODE"] = spelled_counts(counts)
        changes[b"SLURM_JOB_CPUS_PER_NODE"] = spelled_counts([count * cpus for count in counts])
    size, node = ranks.total(), list(ranks).index(here)
    return [_rank_of(size, first + n, first_on_node + n, node) | changes for n in local_ranks]


def refusing_variables(advice: str) -> Changes:
    """Variables that fail a step of several ranks if it calls srun by path, past the wrapper."""
    if b"SLURM_JOB_ID" not in os.environb:
        return {}
    return {
        b"SLURM_TASK_PROLOG": os.path.join(_HERE, b"refusing-prolog"),
        b"SLURM_MATRIX_REFUSING_JOB": os.environb[b"SLURM_JOB_ID"],
        b"SLURM_MATRIX_REFUSAL": os.fsencode(f"matrix: {advice}"),
    }


def _rank_of(size: int, rank: int, local_rank: int, node: int) -> Changes:
    return {
        b"SLURM_NTASKS": b"%d" % size,
        b"SLURM_NPROCS": b"%d" % size,
        b"SLURM_PROCID": b"%d" % rank,
        b"SLURM_LOCALID": b"%d" % local_rank,
        b"SLURM_NODEID": b"%d" % node,
    }


def spelled_counts(counts: list[int]) -> bytes:
    """Counts in Slurm's notation, as in `72(x2),36`."""
    repeats = ((count, len(list(alike))) for count, alike in groupby(counts))
    return b",".join(b"%d(x%d)" % (count, n) if n > 1 else b"%d" % count for count, n in repeats)
