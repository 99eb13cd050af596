"""What an element of a batch script is told, as if it were a Slurm job of its own."""

import os
import socket
from collections.abc import Sequence

from matrix.formats.slurm_values import file_pattern, job_fields
from matrix.formats.srun import SrunRequest
from matrix.launcher.process.execution import Execution
from matrix.launcher.slurm.variables import OF_A_TASK, Changes, job_of_ranks
from matrix.model.launcher_messages import Attempt, RankMap
from matrix.model.pattern import Pattern
from matrix.model.script import ARRAY_SHAPE, HOST, BatchScript

_OF_THE_ALLOCATION = (
    *(*OF_A_TASK, *ARRAY_SHAPE),
    *(b"SLURM_ARRAY_JOB_ID", b"SLURM_ARRAY_TASK_ID", b"SLURM_JOB_GPUS", b"SLURM_RESTART_COUNT"),
)
"""An element has its own values of these, or none."""
_OF_THE_PLACE = (
    *(b"SLURM_NODELIST", b"SLURM_JOB_NODELIST", b"SLURM_JOB_NUM_NODES"),
    *(b"SLURM_JOB_CPUS_PER_NODE", b"SLURM_CPUS_ON_NODE"),
)
_KEPT_BY_RANKS = (
    *(b"SLURM_JOB_ID", b"SLURM_JOBID", b"SLURM_JOB_NAME", b"SLURM_RESTART_COUNT"),
    *(b"SLURM_JOB_PARTITION", b"SLURM_JOB_ACCOUNT", b"SLURM_JOB_QOS"),
    *(b"SLURM_ARRAY_JOB_ID", b"SLURM_ARRAY_TASK_ID", *ARRAY_SHAPE, *_OF_THE_PLACE),
    *(b"SLURM_MEM_PER_NODE", b"SLURM_MEM_PER_CPU", b"SLURM_CPUS_PER_TASK"),
    *(b"SLURM_GPUS", b"SLURM_GPUS_PER_NODE", b"SLURM_GPUS_PER_TASK", b"SLURM_GPUS_PER_SOCKET"),
    *(b"SLURM_GPUS_ON_NODE", b"SLURM_NTASKS_PER_NODE"),
)
"""The variables that a step's ranks have as the script has them."""


def script_variables(
    script: BatchScript, attempt: Attempt, names: Sequence[str], cpus: int, gpu_ids: Sequence[str]
) -> Changes:
    """`names` has the node of each piece, and `cpus` are those of a rank."""
    assert attempt.rank_map is not None
    element = b"%d" % script.element_id(attempt.index)
    changes: Changes = dict.fromkeys(_OF_THE_ALLOCATION)
    changes |= job_of_ranks(attempt.rank_map, names, cpus)[0]
    changes |= dict.fromkeys((b"SLURM_NTASKS", b"SLURM_NPROCS", b"SLURM_NTASKS_PER_NODE"))
    changes |= dict.fromkeys((b"SLURM_JOB_ID", b"SLURM_JOBID", b"SLURM_MATRIX_ELEMENT"), element)
    changes |= {
        b"SLURMD_NODENAME": names[attempt.rank_map.here].encode(),
        b"SLURM_GTIDS": b"0",
        b"ENVIRONMENT": b"BATCH",
    }
    if script.is_array:
        changes[b"SLURM_ARRAY_JOB_ID"] = b"%d" % script.job_id
        changes[b"SLURM_ARRAY_TASK_ID"] = b"%d" % attempt.index
    if attempt.number > 1:
        changes[b"SLURM_RESTART_COUNT"] = b"%d" % (attempt.number - 1)
    if gpu_ids:
        changes[b"SLURM_GPUS_ON_NODE"] = b"%d" % len(gpu_ids)
        changes[b"SLURM_JOB_GPUS"] = ",".join(gpu_ids).encode()
    return changes | script.variables


def rank_variables(
    execution: Execution, script: BatchScript, node: bytes, *, has_own_cpus: bool
) -> Changes:
    """For a rank of a real step, which Slurm has told of the allocation and not of the element.

    `node` is the number of its node. Slurm counts in the allocation's order, and scripts expect
    node 0 to be the first of their own list.
    """
    rank_map, slot = execution.attempt.rank_map, execution.slot
    assert rank_map is not None
    names = node_names(rank_map, [], is_in_slurm=True)
    cpus = slot.cores // rank_map.pieces[rank_map.here].ranks
    variables = script_variables(script, execution.attempt, names, cpus, slot.gpu_ids)
    own = (b"SLURM_CPUS_PER_TASK",) if has_own_cpus else ()
    kept = {name: variables[name] for name in _KEPT_BY_RANKS if name in variables.keys() - own}
    return kept | {b"SLURM_NODEID": node, b"SLURM_SCRIPT_CONTEXT": None}


def _first_node(rank_map: RankMap) -> str:
    """The node that runs the script, by a name that all the pieces agree on."""
    first = rank_map.pieces[0]
    short_name = socket.gethostname().partition(".")[0]
    return first.slurm_node or (first.host if rank_map.pieces[1:] else short_name)


def on_first_node(pattern: Pattern, rank_map: RankMap) -> Pattern:
    """The pattern of a stream's file, with the node's name for Slurm's %N."""
    node = _first_node(rank_map).encode()
    return Pattern(tuple(node if one == HOST else one for one in pattern.fragments))


def node_names(rank_map: RankMap, aliases: list[str], *, is_in_slurm: bool) -> list[str]:
    """The node of each piece. `aliases` are the names by which the remote shell knows them."""
    if is_in_slurm:
        return [piece.slurm_node or piece.node for piece in rank_map.pieces]
    return aliases if aliases[1:] else [_first_node(rank_map)]


def as_step(script: BatchScript, index: int, request: SrunRequest) -> SrunRequest:
    """What an element's srun must ask of Slurm, which knows only the allocation's ids and GPUs."""
    name, user = (script.variables[key] for key in (b"SLURM_JOB_NAME", b"SLURM_JOB_USER"))
    element, escaped = script.element_id(index), name.replace(b"%", b"%%")
    fields = job_fields(script.job_id, element, index if script.is_array else None, escaped, user)
    fields = {**fields, b"J": b"%d.%%s" % element, b"%": b"%%"}
    options = [f"--jobid={os.environ['SLURM_JOB_ID']}"] if request.job else []
    for option, value in request.others.items():
        if option in ("input", "output", "error") and "\\" not in value:
            filled = file_pattern(os.fsencode(value), fields).fill(index, ())
            options.append(f"--{option}={os.fsdecode(filled)}")
    request = request._replace(other_options=(*request.other_options, *options))
    return request.with_gpus_per_rank(script.gpus_per_rank)
