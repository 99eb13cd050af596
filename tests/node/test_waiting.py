"""Tasks that submit tasks, and lend their cores while they wait for them."""

from fractions import Fraction

import pytest
from msgspec.structs import replace

from matrix.model.node_requests import Drain, GetStatus
from matrix.model.resources import CORES, GPUS, MEMORY, Amount, Demand
from matrix.model.states import StateCode
from matrix.node.local.waiting import BYTES_EACH
from matrix.simulation.fabric.nested import NestedUser, Tree, specs_by_depth
from matrix.simulation.fabric.values.executor import FUNCTION


class Nested:
    """One tree of tasks. It notes the most that have waited on any node."""

    def __init__(self, cluster, widths, seconds=0.01, demands=(), **spec):
        self.cluster, self.codes, self.most_waiting = cluster, None, 0
        specs = specs_by_depth(replace(FUNCTION, **spec), len(widths))
        specs[: len(demands)] = [replace(a, demand=b) for a, b in zip(specs, demands, strict=False)]
        self.tree = Tree(specs, widths, seconds)
        self._user = NestedUser(cluster.fabric, cluster.client, cluster.checker)
        cluster.client.run(self._run())
        cluster.world.run_while(lambda: not self.tree.job)
        cluster.behaviours[self.tree.job] = self._behave

    def _run(self):
        self.codes = yield from self._user.run(self.tree)

    def _behave(self, process):
        self.most_waiting = max(self.most_waiting, self.waiting(process.node))
        return self._user.behave(process)

    def waiting(self, node="n0"):
        return len(self.cluster.fabric.hosts[node].node.waiting)

    def until(self, condition):
        self.cluster.world.run_until("it is so", condition, 300)

    def finish(self):
        self.until(lambda: self.codes)
        assert self.codes == [StateCode.SUCCEEDED] * self.tree.total
        nodes = [host.node for host in self.cluster.fabric.up]
        self.until(lambda: all(node.slots.free == node.slots.capacity for node in nodes))


@pytest.mark.parametrize("nodes", [(1,), (2,), (1, 1)])
def test_the_tasks_that_wait_are_bounded_by_depth_and_not_by_width(simulated, nodes):
    nested = Nested(simulated(*nodes), [2] * 6)
    nested.finish()
    assert 5 <= nested.most_waiting <= 5 * nodes[0]


def test_a_task_that_waits_gives_up_its_permit(simulated):
    Nested(simulated(2, 2), [2, 2, 2], max_running=1).finish()


def test_beyond_the_bound_only_deeper_tasks_start(simulated):
    cluster = simulated({CORES: 2, MEMORY: 4 * BYTES_EACH}, {CORES: 1, GPUS: 1})
    demands = [Demand(cpus=2), Demand(per_node=Amount({GPUS: 1}))]
    nested = Nested(cluster, [6, 1], 5.0, demands)
    nested.until(lambda: nested.waiting() == 4)
    nested.finish()
    assert nested.most_waiting == 3  # As another started.


def test_a_reclaim_comes_before_the_tasks_of_any_priority(simulated):
    cluster = simulated(1)
    nested = Nested(cluster, [1, 1], 2.0)
    nested.until(lambda: len(cluster.checker.running) == 2)
    urgent = cluster.submit(10, 1.0, priority=5)
    nested.until(lambda: nested.codes)
    assert len(cluster.processes(urgent)) <= 2


def test_a_node_whose_tasks_all_wait_is_idle_and_steals(simulated):
    cluster = simulated(1, {CORES: 1, GPUS: 1})
    gpu = Demand(per_node=Amount({GPUS: 1}))
    nested = Nested(cluster, [1, 1], 30.0, [Demand(), gpu], entry="n0")
    nested.until(lambda: len(cluster.checker.running) == 2)
    status = cluster.do(cluster.client.ask("n0", GetStatus(None)))
    assert (status.free_cores, [one.cpus for one in status.running]) == (1, [0])
    other = cluster.submit(3, 1.0, entry="n1")
    cluster.finish(other, within_s=10)
    assert {process.node for process in cluster.processes(other)} == {"n0"}


def test_a_draining_node_resumes_its_tasks_and_leaves_their_children_to_others(simulated):
    cluster = simulated(1, 1, 1)
    nested = Nested(cluster, [1, 6], 1.0, max_running=2, entry="n0")
    nested.until(nested.waiting)
    cluster.do(cluster.client.ask("n0", Drain()))
    nested.finish()
    assert cluster.checker.starts[nested.tree.job, 1] == 1


def test_a_tree_finishes_although_a_node_dies(simulated):
    cluster = simulated(1, 1, 1)
    nested = Nested(cluster, [2] * 4, 0.1)
    nested.until(lambda: nested.waiting("n1") > 1)
    cluster.fabric.kill(cluster.fabric.hosts["n1"])
    nested.finish()


def test_the_last_of_the_memory_is_left_for_the_children(simulated):
    cluster = simulated({CORES: 2, MEMORY: 3 << 30}, {CORES: 1, GPUS: 1})
    demands = [Demand(memory_bytes=1 << 30), Demand(per_node=Amount({GPUS: 1}))]
    nested = Nested(cluster, [5, 1], 5.0, demands)
    nested.until(lambda: nested.waiting() == 2)
    cluster.world.run(3)
    assert nested.waiting() == 2
    nested.finish()


def test_a_node_says_so_if_waiting_tasks_keep_what_their_children_need(simulated):
    cluster = simulated({CORES: 2, GPUS: 1})
    nested = Nested(cluster, [1, 1], demand=Demand(per_node=Amount({GPUS: 1})))
    stalls = cluster.fabric.hosts["n0"].replica.membership.stalls
    nested.until(stalls.own)
    assert "keep their GPUs" in stalls.own().detail
    [queued] = cluster.queued(nested.tree.job)
    assert queued.reason == "GPUs, which the tasks that wait for them keep"


QUARTER = Demand(per_node=Amount.of_gpus(Fraction(1, 4)))


def test_a_task_that_waits_keeps_its_share_and_the_last_is_left_for_the_children(simulated):
    cluster = simulated({CORES: 1, GPUS: 1}, {CORES: 1, "licence": 1})
    nested = Nested(cluster, [5, 1], 5.0, [QUARTER, Demand(per_node=Amount({"licence": 1}))])
    nested.until(lambda: nested.waiting() == 3)
    cluster.world.run(3)
    assert nested.waiting() == 3
    nested.finish()


def test_a_node_says_so_if_the_share_of_a_waiting_task_keeps_a_gpu_from_its_child(simulated):
    cluster = simulated({CORES: 2, GPUS: 1})
    nested = Nested(cluster, [1, 1], demands=[QUARTER, Demand(per_node=Amount({GPUS: 1}))])
    stalls = cluster.fabric.hosts["n0"].replica.membership.stalls
    nested.until(stalls.own)
    assert "keep their GPUs" in stalls.own().detail


@pytest.mark.parametrize(
    ("kept", "urgent"),
    [
        (QUARTER, {"per_node": Amount({GPUS: 1})}),
        (QUARTER, {"per_node": Amount({GPUS: 1}), "ranks": 2, "ranks_per_node": 1}),
        (Demand(memory_bytes=1 << 30), {"memory_bytes": 4 << 30}),
    ],
    ids=["share", "gang", "memory"],
)
def test_a_task_that_needs_what_a_parent_keeps_does_not_hold_up_its_children(
    simulated, kept, urgent
):
    cluster = simulated(*[{CORES: 2, MEMORY: 4 << 30, GPUS: 1}] * urgent.get("ranks", 1))
    nested = Nested(cluster, [1, 20], 1.0, demand=kept)
    nested.until(lambda: len(cluster.checker.running) > 1)
    cluster.finish(cluster.submit(1, 1.0, demand=urgent, priority=1), within_s=60)
    nested.finish()


def test_functions_of_a_higher_priority_are_not_held_back_for_a_tree(simulated):
    cluster = simulated(1)
    nested = Nested(cluster, [1, 20], 0.05)
    nested.until(nested.waiting)
    cluster.finish(cluster.submit(1, 0.01, priority=1, python=FUNCTION.python))
    assert len(cluster.processes(nested.tree.job)) < 10
