"""Which nodes are granted a job's released tasks.

An order or a distribution is only data on the task ranges.
"""

import heapq
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from operator import attrgetter

from msgspec.structs import replace

from matrix.model.records import Assignment, Job, TaskRange
from matrix.model.resources import Amount
from matrix.model.states import NoLane
from matrix.model.values import ValueFile
from matrix.peers import Peers

FILES_NAMED = 32
"""A task's range names so many of its inputs, for thieves to weigh."""


def plan_assignment(job: Job, tasks: int, capacities: Mapping[str, Amount]) -> Assignment | None:
    """None if each chunk can simply start at its home, and be spread by stealing."""
    spec = job.spec
    is_stealing = spec.distribution == "steal"
    is_assigned = not is_stealing or spec.order != "given"
    # The tasks of a graph, or of an open job, come a few at a time, and are left to thieves.
    if not tasks or (is_stealing and (job.has_parents or spec.entry)):
        return None
    if not (is_assigned or spec.max_running):
        return None
    needs = {name: spec.demand.need_alone(capacity) for name, capacity in capacities.items()}
    lanes = {name: capacities[name] // need for name, need in needs.items() if need}
    if is_stealing and spec.max_running and spec.max_running <= max(lanes.values(), default=0):
        # One node can run as many as --jobs allows, and so can start them in their order.
        return Assignment("self", tasks, lanes)
    return Assignment(spec.distribution, tasks, lanes) if lanes and is_assigned else None


def with_start_orders(ranges: Iterable[TaskRange], start_orders: list[int]) -> list[TaskRange]:
    """Split the ranges into single tasks, each with its start order."""
    return [
        replace(tasks, start=at, stop=at + 1, start_order=start_orders[at])
        for tasks in ranges
        for at in range(tasks.start, tasks.stop)
    ]


def nearest(files: Iterable[ValueFile], offset: int, preferred: Collection[str] = ()) -> str:
    """The node that wrote most of a task's input. Among equals, one that is `preferred`.

    Tasks that read from the same two nodes go to the same one, as they may read the same files.
    Those that read from more alike, as in a shuffle, go to each in rotation.
    """
    bytes_on = Counter(dict.fromkeys(preferred, 0))
    for file in files:
        bytes_on[file.writer] += file.size
    best = max((size, node in preferred) for node, size in bytes_on.items())
    equals = sorted(node for node, size in bytes_on.items() if (size, node in preferred) == best)
    turn = zlib.crc32(" ".join(equals).encode()) if len(equals) == 2 else offset
    return equals[turn % len(equals)]


def with_input_files(task: TaskRange, files: Iterable[ValueFile]) -> TaskRange:
    largest = heapq.nlargest(FILES_NAMED, (file for file in files if file.size), attrgetter("size"))
    return replace(task, lane=NoLane.NEAR, input_files=tuple(largest)) if largest else task


def near_inputs(
    peers: Peers, tasks: Iterable[TaskRange], input_files: Mapping[int, list[ValueFile]]
) -> dict[str, list[TaskRange]]:
    """Divide single tasks by the node that has most of each one's input, or else this one."""
    by_node: dict[str, list[TaskRange]] = {}
    for task in tasks:
        files = [file for file in input_files[task.start] if file.writer in peers.capacities]
        node = nearest(files, task.start) if files else peers.me
        by_node.setdefault(node, []).append(with_input_files(task, files))
    return by_node


def assign(
    peers: Peers, job: int, ranges: list[TaskRange], assignment: Assignment
) -> dict[str, list[TaskRange]]:
    """Divide the ranges by node. Tasks whose node is gone stay on this one, in no lane."""
    if assignment.distribution == "self":
        job_home = peers.view.primary(peers.home_of(job))
        node = job_home.name if job_home and job_home.name in peers.capacities else peers.me
        return {node: ranges}
    # Lanes are numbered round-robin over the nodes, so that each gets an even sample of the order.
    rounds = range(max(assignment.lanes.values()))
    nodes = [name for n in rounds for name, count in assignment.lanes.items() if n < count]
    by_node: dict[str, list[TaskRange]] = {}
    for tasks in ranges:
        if assignment.distribution == "block":
            lane = (tasks.start_order - 1) * len(nodes) // assignment.tasks % len(nodes)
        else:
            lane = (tasks.start_order - 1) % len(nodes)
        if nodes[lane] not in peers.capacities:
            by_node.setdefault(peers.me, []).append(tasks)
        elif assignment.distribution == "steal":
            by_node.setdefault(nodes[lane], []).append(tasks)
        else:
            by_node.setdefault(nodes[lane], []).append(replace(tasks, lane=lane))
    return by_node
