"""Where an attempt's ranks are, and the variables that tell its processes so."""

from collections.abc import Mapping

from matrix.launcher.process.environment import ProcessResources
from matrix.model.launcher_messages import RankMap, Slot


def size(rank_map: RankMap) -> int:
    return sum(piece.ranks for piece in rank_map.pieces)


def local_ranks(rank_map: RankMap) -> range:
    first = sum(piece.ranks for piece in rank_map.pieces[: rank_map.here])
    return range(first, first + rank_map.pieces[rank_map.here].ranks)


def hosts(rank_map: RankMap) -> list[str]:
    return [piece.host for piece in rank_map.pieces]


def hostfile(rank_map: RankMap, names: list[str]) -> bytes:
    """A line for each rank: the one form that Open MPI, MPICH and shell scripts read alike."""
    lines = (f"{name}\n" * piece.ranks for name, piece in zip(names, rank_map.pieces, strict=True))
    return "".join(lines).encode()


def rank_resources(
    slot: Slot, ranks: int, local_rank: int, variables: Mapping[bytes, bytes | None]
) -> ProcessResources:
    """A rank's equal part of the cores. GPUs are asked for per node, so each rank sees them all."""
    cores = slot.cores // ranks
    cpu_ids = slot.cpu_ids[local_rank * cores : (local_rank + 1) * cores]
    return ProcessResources(cores, cpu_ids, slot.gpu_ids, variables)


def rank_map_variables(rank_map: RankMap, hostfile_path: bytes) -> dict[bytes, bytes]:
    return {
        b"MATRIX_HOSTFILE": hostfile_path,
        b"MATRIX_NODE_RANKS": b"%d" % rank_map.pieces[rank_map.here].ranks,
        b"MASTER_ADDR": rank_map.pieces[0].host.encode(),
        b"MASTER_PORT": b"%d" % rank_map.port,
    }


def rank_variables(rank: int, size: int, local_rank: int) -> dict[bytes, bytes]:
    return {
        b"MATRIX_RANK": b"%d" % rank,
        b"MATRIX_SIZE": b"%d" % size,
        b"MATRIX_LOCAL_RANK": b"%d" % local_rank,
    }


def torch_variables(
    rank: int, size: int, local_rank: int, local_size: int, piece: int
) -> dict[bytes, bytes]:
    return {
        b"RANK": b"%d" % rank,
        b"WORLD_SIZE": b"%d" % size,
        b"LOCAL_RANK": b"%d" % local_rank,
        b"LOCAL_WORLD_SIZE": b"%d" % local_size,
        b"GROUP_RANK": b"%d" % piece,
    }
