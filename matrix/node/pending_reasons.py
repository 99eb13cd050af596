"""Says what a node's queued tasks of one job are waiting for."""

from matrix.model.resources import CORES, GPUS, MEMORY
from matrix.node.context import Context
from matrix.node.gangs.gangs import Gangs
from matrix.node.queues.run_queue import RunQueue

_NAMES = {CORES: "cores", MEMORY: "memory", GPUS: "GPUs"}


def waiting_for(context: Context, gangs: Gangs, share: RunQueue) -> str:
    if not share.is_fetched:
        return "the job's record, from its home"
    if context.shares.is_paused(share):
        return "`matrix up`: the job is paused on this temporary cluster"
    if not context.is_accepting:
        return "the node, which is draining, stopping or without a lease"
    if share.unplaceable_since is not None:
        return "more nodes: it no longer fits the cluster, and will fail as unplaceable"
    if not share.unparked:
        return "the next allocation: it would not finish in this one (see --restartable)"
    if context.shares.held.get(share.group):
        return "another node: this one is set aside, as the job's tasks fail here"
    if share.is_held:
        return "a sample to show whether this node is why the job's tasks fail"
    if not share.startable:
        return "their worker to finish its earlier tasks (--distribution)"
    if context.permits.startable(share) <= 0:
        return f"one of the job's {share.spec.max_running} running tasks to end (--jobs)"
    if context.runs.next_range(share) is None:
        return "the cluster to recover from the loss of a node"
    if share.is_wide:
        search = gangs.searches.get(share)
        cores = (share.spec.demand.ranks or 1) * share.spec.demand.cpus
        if search is not None and search.claims:
            return f"{cores} cores, claimed on {', '.join(search.claims)} as they come free"
        return f"{cores} cores on several nodes"
    if share.need is None:
        return "a larger node to have room"
    if short := context.ledger.free.short_of(share.need):
        return "free " + " and ".join(_NAMES.get(name, name) for name in short)
    return "tasks that are ahead of it"
