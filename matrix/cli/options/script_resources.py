"""What each element of a batch script asks for, and the variables that tell it so."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from msgspec.structs import replace

from matrix.cli.options.job_spec import JobOptions
from matrix.formats.directives import Directives
from matrix.formats.slurm_values import (
    GpuRequest,
    parse_count,
    parse_gpus,
    parse_gres,
    parse_megabytes,
    parse_nodes,
)
from matrix.model.errors import InputError
from matrix.model.resources import Memory

_MEGABYTE = 1 << 20


class ScriptRequest(NamedTuple):
    options: JobOptions
    variables: dict[str, object]
    """By their names after SLURM_. Slurm sets each only if the job has asked for it."""
    gpus_per_rank: int


class _Shape(NamedTuple):
    ranks: int
    nodes: int | None
    """None if the ranks may be on any number."""
    ranks_per_node: int | None


def read_request(
    directives: Directives, given: JobOptions, typed: Collection[str]
) -> ScriptRequest:
    """The command line's options override the directives, and keep their own meanings."""
    variables: dict[str, object] = {}
    cpus = directives.take("cpus-per-task", parse_count)
    cpus = variables["CPUS_PER_TASK"] = given.cpus[0] if "-c" in typed else cpus
    shape = _shape(directives, given, variables)
    gpus, gpus_per_rank = given.gpus, 0
    if "--gpus" in typed:
        _gpus(directives, shape, {})
    else:
        shape, gpus, gpus_per_rank = _gpus(directives, shape, variables)
    ranks, nodes, each = shape
    is_whole = given.nodes or (nodes and directives.take("exclusive", str) is not None)
    if nodes and each and -(-ranks // each) != nodes:
        # Only whole nodes divide ranks so unevenly, as 4 on 3.
        is_whole, each = True, None
    memory = _memory(directives, given, cpus or 1, shape.ranks_per_node or ranks, variables)
    options = replace(
        given,
        cpus=(cpus or 1, None),
        ranks=ranks,
        ranks_per_node=each if ranks > 1 else None,
        nodes=nodes if is_whole else None,
        launch="once",
        gpus=gpus,
        mem=memory,
    )
    return ScriptRequest(options, variables, gpus_per_rank)


def _shape(directives: Directives, given: JobOptions, variables: dict[str, object]) -> _Shape:
    ranks = _either(given.ranks, directives.take("ntasks", parse_count))
    each = _either(given.ranks_per_node, directives.take("ntasks-per-node", parse_count))
    least, most = directives.take("nodes", parse_nodes) or (0, 0)
    # Any two of the three decide the third, which gives way to what was typed.
    if given.nodes:
        least = most = given.nodes
        each = given.ranks_per_node if ranks else each
    elif ranks and each and (given.ranks or given.ranks_per_node):
        least = most = 0
    if each and not ranks:
        ranks = each * (least or 1)
    variables |= {"NTASKS": ranks, "NPROCS": ranks, "NTASKS_PER_NODE": each}
    ranks = ranks or least or 1
    needed = -(-ranks // each) if each else 1
    if most and needed > most:
        raise InputError(f"{ranks} ranks at {each} per node need {needed} nodes, not {most}.")
    if ranks > 1 and not each and least <= 1 != most:
        return _Shape(ranks, None, None)
    nodes = max(min(least, ranks), needed)
    return _Shape(
        ranks, nodes, min(each, ranks) if each and nodes == needed else -(-ranks // nodes)
    )


def _either(typed: int | None, directive: int | None) -> int | None:
    """Unlike `or`, this has the directive taken even if it is overridden."""
    return typed or directive


def _gpus(
    directives: Directives, shape: _Shape, variables: dict[str, object]
) -> tuple[_Shape, int, int]:
    """Returns the shape, the GPUs of each node and those of each rank."""

    def count(name: str, parse: Callable[[str], GpuRequest] = parse_gpus) -> int:
        number, others = directives.take(name, parse) or (0, [])
        for what in others:
            directives.ignore(what)
        if name != "gres":
            variables[name.upper().replace("-", "_")] = directives.peek(name)
        return number

    per_node = max(count("gres", parse_gres), count("gpus-per-node"))
    total, per_rank = count("gpus"), count("gpus-per-task")
    if total and per_rank and not variables.get("NTASKS"):
        ranks, nodes = max(total // per_rank, shape.ranks), shape.nodes or 1
        shape = _Shape(ranks, nodes, -(-ranks // nodes))
    if (total or per_rank) and not shape.nodes:
        # A task has equally many GPUs on each node, so it must know its nodes.
        shape = _Shape(shape.ranks, 1, shape.ranks)
    shares = -(-total // (shape.nodes or 1)), per_rank * (shape.ranks_per_node or 1)
    return shape, max(per_node, *shares), per_rank


def _memory(
    directives: Directives, given: JobOptions, cpus: int, each: int, variables: dict[str, object]
) -> Memory | None:
    """Bytes for each rank, of which a node has at most `each`. Slurm's 0 is no limit."""
    per_node = directives.take("mem", parse_megabytes)
    per_cpu = directives.take("mem-per-cpu", parse_megabytes)
    if given.mem == "auto":
        # It has no limit to tell of, but may size its buffers by the figure that it has written.
        variables |= {"MEM_PER_NODE": per_node or None, "MEM_PER_CPU": per_cpu or None}
        return given.mem
    if given.mem:
        if per_cpu is None:
            variables["MEM_PER_NODE"] = -(-given.mem * each // _MEGABYTE)
        else:
            variables["MEM_PER_CPU"] = -(-given.mem // (cpus * _MEGABYTE))
        return given.mem
    if per_node is not None and per_cpu is not None:
        raise InputError("a script may have --mem or --mem-per-cpu, but not both.")
    variables |= {"MEM_PER_NODE": per_node or None, "MEM_PER_CPU": per_cpu or None}
    return (per_node or 0) * _MEGABYTE // each or (per_cpu or 0) * _MEGABYTE * cpus or None
