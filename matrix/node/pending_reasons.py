"""Says in words what the tasks of one run queue are waiting for, for `matrix explain`."""

from matrix.formats.wording import duration
from matrix.model.resources import CORES, GPUS, MEMORY, Amount
from matrix.node.attempts.attempts import Attempts
from matrix.node.gangs.gangs import Gangs
from matrix.node.local.slots import SlotAllocator
from matrix.node.local.waiting import WaitingTasks
from matrix.node.queues.permits import Permits
from matrix.node.queues.run_queue import QueueState, RunQueue, Standing
from matrix.node.state import NodeState

_NAMES = {CORES: "cores", MEMORY: "memory", GPUS: "GPUs"}


def pending_reason(
    queue: RunQueue,
    awaited: Amount | None,
    state: NodeState,
    slots: SlotAllocator,
    permits: Permits,
    attempts: Attempts,
    gangs: Gangs,
    waiting: WaitingTasks,
    now: float,
) -> str:
    """`awaited` is what its next task could not get, which may be more than its job asks for."""
    if queue.state is QueueState.FETCHING:
        return "the job's record, from its home"
    if queue.overrides.is_held:
        return f"`matrix release {queue.job}`: the job is held"
    if queue.state is QueueState.PAUSED:
        if queue.placement.is_hopeless:
            return "a node that can run it: none is here, and no policy can get one"
        if queue.placement.is_admitted or queue.eligibility.is_queued:
            return "an allocation that can run it, by `matrix work` or `matrix alloc`"
        return "`matrix up`: the job is paused on this temporary cluster"
    if not state.is_accepting:
        return "the node, which is draining, stopping or without a lease"
    if queue.unplaceable_since is not None:
        return "more nodes: it no longer fits the cluster, and will fail as unplaceable"
    if queue.fill and queue.fill.awaits_plan:
        return "the plan of --fill"
    if queue.fill and queue.is_deferred:
        if queue.could_finish_deferred(now):
            return "room in the plan of --fill, which has left it out"
        return f"more time than --fill has left: it may take {duration(queue.deferred_s)}"
    if queue.is_deferred:
        if queue.placement.has_time_for(queue.deferred_s, now):
            return "a node with more time left than this one"
        source = "history guesses that " if queue.spec.timeout_s is None else "by its --timeout "
        return (
            f"the next allocation: {source}it may take {duration(queue.deferred_s)}, and no node "
            "has that much time left (see --restartable)"
        )
    if queue.standing is Standing.EXCLUDED:
        return "another node: this one is set aside, as the job's tasks fail here"
    if queue.standing is Standing.CHECKING:
        return "a sample to show whether this node is why the job's tasks fail"
    if not queue.startable:
        return "their worker to finish its earlier tasks (--distribution)"
    if permits.startable(queue) <= 0:
        return f"one of the job's {queue.spec.max_running} running tasks to end (--jobs)"
    if attempts.next_range(queue) is None:
        return "the cluster to recover from the loss of a node"
    if queue.is_multi_node:
        cores = (queue.spec.demand.ranks or 1) * queue.spec.demand.cpus
        if claimed := gangs.claimed_for(queue):
            return f"{cores} cores, claimed on {', '.join(claimed)} as they come free"
        return f"{cores} cores on several nodes"
    if queue.need is None:
        is_fit = queue.spec.demand.need_alone(slots.capacity) is not None
        return f"{'a node of another allocation' if is_fit else 'a larger node'} to have room"
    if kept := waiting.shut_out(queue):
        return f"{resources_in_words(kept)}, which the tasks that wait for them keep"
    if short := slots.free.short_of(awaited or queue.need):
        return f"free {resources_in_words(short)}"
    if not waiting.room_for(queue):
        return f"some of the {len(waiting)} tasks here that wait for other tasks to end"
    return "tasks that are ahead of it"


def resources_in_words(names: list[str]) -> str:
    return " and ".join(_NAMES.get(name, name) for name in names)
