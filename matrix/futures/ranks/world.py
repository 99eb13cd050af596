"""A rank's place among the others, and its MPI if the function has started one."""

import os
import sys
from typing import Any

from matrix.launcher.mpi import guards, layout
from matrix.launcher.mpi.call_protocol import RankCall
from matrix.launcher.slurm.client import route_of_rank
from matrix.model.launcher_messages import RankMap

_RANK_UNDER_MPIRUN = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


def mark() -> bytes:
    """That of this rank's piece. srun gives every rank the variables of the first."""
    is_of_step = {"SLURM_MATRIX_PIECES", "SLURM_STEP_ID"} <= os.environ.keys()
    route = route_of_rank() if is_of_step else None
    return route[1] if route else os.environb[b"MATRIX_MARK"]


def enter(call: RankCall) -> tuple[int, int]:
    """Returns the rank and the size, and sets the variables that mpirun does not."""
    rank_map = call.attempt.rank_map
    assert rank_map is not None
    if call.spec.demand.launch == "once":
        rank = next(int(os.environ[name]) for name in _RANK_UNDER_MPIRUN if name in os.environ)
        variables = _variables(rank_map, rank)
        os.environb.update({k: v for k, v in variables.items() if k not in call.spec.env})
        return rank, layout.size(rank_map)
    for name, advice in guards.for_function().items():
        if os.environb.get(name, b"").startswith(b"matrix: "):
            os.environb[name] = advice
    return int(os.environ["MATRIX_RANK"]), int(os.environ["MATRIX_SIZE"])


def refuse_other_size(ranks: int) -> None:
    """An MPI that was started in a way that it does not know takes each rank for the only one."""
    if (mpi := _running_mpi()) and (size := mpi.COMM_WORLD.Get_size()) != ranks:
        raise RuntimeError(
            f"MPI.COMM_WORLD has size {size}, and the task has {ranks} ranks: "
            f"{mpi.get_vendor()[0]} was not started in the way that it needs. Leave out the option "
            "launch, or give launch='once' and have this MPI's own mpirun on the PATH."
        )


def finalize() -> None:
    if mpi := _running_mpi():
        mpi.Finalize()


def _running_mpi() -> Any:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi if mpi and mpi.Is_initialized() and not mpi.Is_finalized() else None


def _variables(rank_map: RankMap, rank: int) -> dict[bytes, bytes]:
    local_rank, size = rank, layout.size(rank_map)
    for number, piece in enumerate(rank_map.pieces):
        if local_rank < piece.ranks:
            torch = layout.torch_variables(rank, size, local_rank, piece.ranks, number)
            return torch | layout.rank_variables(rank, size, local_rank)
        local_rank -= piece.ranks
    sys.exit(f"matrix: mpirun has started a rank {rank} in a task of {size}")
