"""Where released tasks go first. An order or a distribution is only data on the lots."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from matrix.model.records import Deal, Job, Lot
from matrix.model.resources import Amount
from matrix.peers import Peers


def plan_deal(job: Job, tasks: int, capacities: Mapping[str, Amount]) -> Deal | None:
    spec = job.spec
    is_free = spec.distribution == "steal"
    is_dealt = not is_free or spec.order != "given"
    # The tasks of a graph, or of a job that grows, come a few at a time, and are left to thieves.
    if not tasks or (is_free and (job.has_parents or spec.entry)):
        return None
    if not (is_dealt or spec.max_running):
        return None
    needs = {name: spec.demand.need_alone(capacity) for name, capacity in capacities.items()}
    workers = {name: capacities[name] // need for name, need in needs.items() if need}
    if is_free and spec.max_running and spec.max_running <= max(workers.values(), default=0):
        return Deal("self", tasks, workers)  # One node can run them all, and so in their order.
    return Deal(spec.distribution, tasks, workers) if workers and is_dealt else None


def in_turn(lots: Iterable[Lot], turns: list[int]) -> list[Lot]:
    return [
        replace(lot, start=at, stop=at + 1, turn=turns[at])
        for lot in lots
        for at in range(lot.start, lot.stop)
    ]


def deal_out(peers: Peers, job: int, lots: list[Lot], deal: Deal) -> dict[str, list[Lot]]:
    """By node. The tasks of a worker that is gone stay here, for anyone."""
    if deal.distribution == "self":
        manager = peers.view.primary(peers.home_of(job))
        return {manager.name if manager and manager.name in peers.workers else peers.me: lots}
    # Round the nodes, so that each gets an even sample of the order.
    seats = range(max(deal.workers.values()))
    nodes = [name for seat in seats for name, count in deal.workers.items() if seat < count]
    hands: dict[str, list[Lot]] = {}
    for lot in lots:
        if deal.distribution == "block":
            worker = (lot.turn - 1) * len(nodes) // deal.tasks % len(nodes)
        else:
            worker = (lot.turn - 1) % len(nodes)
        if nodes[worker] not in peers.workers:
            hands.setdefault(peers.me, []).append(lot)
        elif deal.distribution == "steal":
            hands.setdefault(nodes[worker], []).append(lot)
        else:
            hands.setdefault(nodes[worker], []).append(replace(lot, worker=worker))
    return hands
