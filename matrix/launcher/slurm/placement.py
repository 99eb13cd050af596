"""Where in a task the ranks of one of its steps run, and the variables that tell srun so."""

import os
from collections.abc import Sequence
from typing import NamedTuple, Self, TypeVar

from msgspec import Struct

from matrix.formats.hosts import expand
from matrix.formats.srun import SrunRequest
from matrix.formats.wording import plural
from matrix.launcher.process.execution import Execution
from matrix.launcher.slurm.daemon_step import ALL_GPUS, job_has_gpus_here
from matrix.launcher.slurm.variables import PROLOG, STEP_OPTIONS, Changes
from matrix.model.errors import InputError

T = TypeVar("T")

MOST_PIECES = 2000
"""One variable names all of a step's pieces, and Linux limits it to 128 KiB."""


class StepPiece(Struct, frozen=True, array_like=True):
    """What a step needs to know of one piece of a task."""

    node: str
    """Slurm's name for the node."""
    ranks: int
    cores: int
    gpus: int
    job_has_gpus: bool
    """Whether the Slurm job has GPUs on that node."""
    launcher: bytes
    mark: bytes


class StepResources(NamedTuple):
    """What a step asks for of each piece. A 0 means all that the piece has."""

    cpus_per_rank: int = 0
    gpus_per_rank: int = 0
    gpus_per_node: int = 0
    splits_gpus: int = 0

    @classmethod
    def read(cls, setting: bytes) -> Self:
        return cls(*map(int, setting.split()))

    def setting(self) -> bytes:
        return b"%d %d %d %d" % self


def piece_of(execution: Execution, launcher: bytes) -> StepPiece:
    rank_map, slot = execution.attempt.rank_map, execution.slot
    return StepPiece(
        os.environ["SLURMD_NODENAME"],
        rank_map.pieces[rank_map.here].ranks if rank_map else 1,
        slot.cores,
        len(slot.gpu_ids),
        job_has_gpus_here(),
        launcher,
        execution.mark,
    )


def place(
    request: SrunRequest, pieces: Sequence[StepPiece], busy: Sequence[int]
) -> list[int] | None:
    """The step's ranks on each piece, or None if it does not fit in the task.

    `busy` has the ranks that the task's other steps have on each. The idlest nodes go first.
    """
    places: Sequence[int] = range(len(pieces))
    if request.nodelist:
        named = set(_expanded(request.nodelist))
        if not named or not named <= {piece.node for piece in pieces}:
            return None
        request = request._replace(min_nodes=max(request.min_nodes, len(named)))
        places = [at for at in places if pieces[at].node in named]
    by_load = sorted(places, key=lambda at: busy[at] / pieces[at].cores)
    by_size = sorted(places, key=lambda at: -pieces[at].cores)
    return _distribute(request, pieces, by_load) or _distribute(request, pieces, by_size)


def _expanded(nodelist: str) -> list[str]:
    """The names in a node list. Empty if it is a file's name, or is left for srun to refuse."""
    try:
        return expand(nodelist)
    except InputError:
        return []


def _distribute(
    request: SrunRequest, pieces: Sequence[StepPiece], order: list[int]
) -> list[int] | None:
    """Ranks for each piece: the task's own if the step asks for those, or else round robin."""
    nodes = list(dict.fromkeys(pieces[at].node for at in order))
    if request.min_nodes > len(nodes):
        return None
    room = dict.fromkeys(nodes[: request.max_nodes or None], request.ranks_per_node or 1 << 30)
    usable = [at for at in order if pieces[at].node in room]
    own = [piece.ranks if piece.node in room else 0 for piece in pieces]
    wanted = request.ranks or request.ranks_per_node * len(room) or sum(own)
    most = [_most_ranks(request, piece) for piece in pieces]
    if wanted == sum(own) and not request.ranks_per_node and all(map(int.__le__, own, most)):
        counts = own
    else:
        counts = [0] * len(pieces)
        while wanted:
            before = wanted
            for at in usable:
                if wanted and counts[at] < most[at] and room[pieces[at].node]:
                    counts[at] += 1
                    room[pieces[at].node] -= 1
                    wanted -= 1
            if wanted == before:
                return None
    gpus = [piece.gpus for piece, count in zip(pieces, counts, strict=True) if count]
    return counts if request.gpus <= sum(gpus) and request.gpus_per_node <= min(gpus) else None


def _most_ranks(request: SrunRequest, piece: StepPiece) -> int:
    most = piece.cores // (request.cpus or 1)
    return min(most, piece.gpus // request.gpus_per_rank) if request.gpus_per_rank else most


def part(ids: list[T], place: int, count: int) -> list[T]:
    """One of `count` equal parts. If there are too few for that, neighbours share one."""
    each = len(ids) // count
    first = place * each if each else place * len(ids) // count
    return ids[first : first + (each or 1)]


def size_of(pieces: Sequence[StepPiece]) -> str:
    cores, gpus, nodes = zip(*((p.cores, p.gpus, p.node) for p in pieces), strict=True)
    has = f"{plural(sum(cores), 'core')} and {plural(sum(gpus), 'GPU')}"
    return f"{has} on {plural(len(set(nodes)), 'node')}"


def outside_element(pieces: Sequence[StepPiece]) -> str:
    """Why a batch script's step is refused, as Slurm would refuse one that exceeds its job."""
    return (
        f"srun asks for more than this script's {size_of(pieces)}, or chooses nodes by other "
        "means than --nodelist."
    )


def hostfile(pieces: Sequence[StepPiece], counts: Sequence[int]) -> bytes:
    return "".join(f"{p.node}\n" * count for p, count in zip(pieces, counts, strict=True)).encode()


def step_variables(pieces: Sequence[StepPiece], counts: Sequence[int], path: bytes) -> Changes:
    """The variables that make srun start `counts` ranks on `pieces`, with the host file `path`.

    The step overlaps all that the job has on its nodes, because Slurm would confine it to CPUs and
    GPUs of its own choice. The task prolog then narrows each rank down to the task's.
    """
    used = [(piece, count) for piece, count in zip(pieces, counts, strict=True) if count]
    routes = (b"%b,%d,%b,%b" % (p.node.encode(), count, p.launcher, p.mark) for p, count in used)
    changes: Changes = dict.fromkeys(STEP_OPTIONS)
    changes |= {
        b"SLURM_HOSTFILE": path,
        b"SLURM_NTASKS": b"%d" % sum(counts),
        b"SLURM_NPROCS": b"%d" % sum(counts),
        b"SLURM_JOB_NUM_NODES": b"%d" % len({piece.node for piece, _ in used}),
        b"SLURM_OVERLAP": b"1",
        # A node may have been given more cores than Slurm counts.
        b"SLURM_OVERCOMMIT": b"1",
        b"SLURM_MEM_PER_NODE": b"0",
        b"SLURM_KILL_BAD_EXIT": b"1",
        b"SLURM_TASK_PROLOG": PROLOG,
        b"SLURM_MATRIX_PROLOG": os.environb.get(b"SLURM_TASK_PROLOG"),
        b"SLURM_MATRIX_PIECES": b" ".join([os.environb[b"SLURM_JOB_ID"], *routes]),
    }
    if all(piece.job_has_gpus for piece, _ in used):
        changes |= {name.encode(): value.encode() for name, value in ALL_GPUS.items()}
    # In a heterogeneous job these would outrank the plain names.
    for name in (*changes, b"SLURM_NTASKS_PER_NODE", b"SLURM_CPUS_PER_TASK"):
        of_group = (name + b"_HET_GROUP_0", name + b"_PACK_GROUP_0")
        changes |= {other: None for other in of_group if other in os.environb}
    return changes
