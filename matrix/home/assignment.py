"""Where released tasks go first. An order or a distribution is only data on the ranges."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from matrix.model.records import Assignment, Job, TaskRange
from matrix.model.resources import Amount
from matrix.peers import Peers


def plan_assignment(job: Job, tasks: int, capacities: Mapping[str, Amount]) -> Assignment | None:
    spec = job.spec
    is_free = spec.distribution == "steal"
    is_dealt = not is_free or spec.order != "given"
    # The tasks of a graph, or of an open job, come a few at a time, and are left to thieves.
    if not tasks or (is_free and (job.has_parents or spec.entry)):
        return None
    if not (is_dealt or spec.max_running):
        return None
    needs = {name: spec.demand.need_alone(capacity) for name, capacity in capacities.items()}
    workers = {name: capacities[name] // need for name, need in needs.items() if need}
    if is_free and spec.max_running and spec.max_running <= max(workers.values(), default=0):
        return Assignment(
            "self", tasks, workers
        )  # One node can run them all, and so in their order.
    return Assignment(spec.distribution, tasks, workers) if workers and is_dealt else None


def with_start_orders(ranges: Iterable[TaskRange], start_orders: list[int]) -> list[TaskRange]:
    return [
        replace(task_range, start=at, stop=at + 1, start_order=start_orders[at])
        for task_range in ranges
        for at in range(task_range.start, task_range.stop)
    ]


def assign(
    peers: Peers, job: int, ranges: list[TaskRange], assignment: Assignment
) -> dict[str, list[TaskRange]]:
    """By node. The tasks of a worker that is gone stay here, for anyone."""
    if assignment.distribution == "self":
        manager = peers.view.primary(peers.home_of(job))
        return {manager.name if manager and manager.name in peers.capacities else peers.me: ranges}
    # Round the nodes, so that each gets an even sample of the order.
    slots = range(max(assignment.lanes.values()))
    nodes = [name for slot in slots for name, count in assignment.lanes.items() if slot < count]
    hands: dict[str, list[TaskRange]] = {}
    for task_range in ranges:
        if assignment.distribution == "block":
            lane = (task_range.start_order - 1) * len(nodes) // assignment.tasks % len(nodes)
        else:
            lane = (task_range.start_order - 1) % len(nodes)
        if nodes[lane] not in peers.capacities:
            hands.setdefault(peers.me, []).append(task_range)
        elif assignment.distribution == "steal":
            hands.setdefault(nodes[lane], []).append(task_range)
        else:
            hands.setdefault(nodes[lane], []).append(replace(task_range, lane=lane))
    return hands
