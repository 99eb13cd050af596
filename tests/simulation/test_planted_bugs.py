"""The fault simulation can fail: each protocol bug planted here is caught by some seed."""

from contextlib import suppress

import pytest
from msgspec.structs import replace

from matrix.daemon.values.copies import Copies
from matrix.daemon.values.placement import Placement
from matrix.futures.results.collector import Collector
from matrix.home import jobs, transitions
from matrix.home.allocations import batch_jobs, chains, policies
from matrix.home.allocations.policies import PolicyHome
from matrix.home.chunks import ChunkHome
from matrix.home.permits import PermitServer
from matrix.home.pipelining import PipelinedTasks
from matrix.home.service import HomeService
from matrix.model.gpu_shares import WHOLE, GpuShare
from matrix.model.policies import Prospect, SubmitJob
from matrix.model.records import Eligibility
from matrix.model.resources import Amount
from matrix.node.attempts import reruns
from matrix.node.attempts.attempts import Attempts
from matrix.node.fill import plans as fill_plans
from matrix.node.fill.job import FilledJob
from matrix.node.fill.windows import Windows
from matrix.node.gangs.reservations import Reservations
from matrix.node.health.stalls import StallWatch
from matrix.node.lifecycle import Lifecycle
from matrix.node.local import memory_guard, slots
from matrix.node.local.exits import DelayedReports
from matrix.node.local.slots import SlotAllocator
from matrix.node.node import Node
from matrix.node.output import Exit
from matrix.node.queues.outgoing import OutgoingGrants
from matrix.node.queues.parents import UnrecordedParents
from matrix.node.queues.permits import Permits
from matrix.node.queues.result_batch import ResultBatch
from matrix.node.queues.run_queue import RunQueue
from matrix.node.queues.run_queues import RunQueues
from matrix.node.queues.walltime import WalltimeLimit
from matrix.node.reconciliation import Reconciliation
from matrix.node.stealing import victim
from matrix.node.values import NodeValues
from matrix.peers import Peers
from matrix.simulation.fabric.allocations import campaign
from matrix.simulation.fabric.chaos import run_seed
from matrix.simulation.fabric.world import Violation
from zht.membership import failover, protocol, relays
from zht.membership.breaks import Breaks
from zht.membership.leases import Leases
from zht.membership.mandate import Mandate
from zht.membership.paxos import Proposer
from zht.membership.protocol import Membership
from zht.membership.stalls import Stalls
from zht.net.links import Links
from zht.replication.primary import Primary
from zht.replication.rescue import Rescue
from zht.replication.service_host import ServiceHost
from zht.view import View

SEEDS = 2000

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def wrap(patch, owner, name, change):
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *arguments: change(original, *arguments))


def requests_are_not_deduplicated(patch):
    patch.setattr(
        ServiceHost, "_handle_once", lambda self, sender, request, _: self._handle(sender, request)
    )


def answers_do_not_wait_for_the_copies(patch):
    patch.setattr(Primary, "after_commit", lambda self, then: then())


def a_minority_is_a_quorum(patch):
    patch.setattr(View, "is_quorum", lambda self, names: bool(self.by_name.keys() & set(names)))


def a_lease_outlasts_the_wait_for_it(patch):
    def on_answer(original, self, voter, granted):
        before = self.until
        original(self, voter, granted)
        self.until += 3 * (self.until != before)

    wrap(patch, Leases, "on_answer", on_answer)


def a_proposer_ignores_what_was_accepted(patch):
    def choose(original, self):
        self._promises = {
            voter: type(promise)(promise.view, promise.ballot, None, promise.suspects)
            for voter, promise in self._promises.items()
        }
        return original(self)

    wrap(patch, Proposer, "_choose", choose)


def a_grant_from_an_old_view_is_accepted(patch):
    patch.setattr(Links, "_open", lambda self, name, parcel: self._deliver(name, parcel.body))


def recovery_does_not_wait_for_every_report(patch):
    patch.setattr(HomeService, "_has_every_report", property(lambda self: bool(self._reported)))


def permits_are_lent_before_every_node_has_reported(patch):
    def on_request(original, self, node, borrow):
        self._is_open = True
        original(self, node, borrow)

    wrap(patch, PermitServer, "on_request", on_request)


def a_dead_holder_keeps_its_cores(patch):
    patch.setattr(Reservations, "on_view", lambda self: None)


def a_victim_keeps_what_was_stolen(patch):
    def take(original, queue, count):
        queue.tasks.add(taken := original(queue, count))
        return taken

    wrap(patch, victim, "_take", take)


def a_freed_slot_is_not_given_back(patch):
    wrap(patch, SlotAllocator, "release", lambda free, self, slot: slot.id % 7 and free(self, slot))


def an_exit_counts_before_the_daemon_has_its_signal(patch):
    patch.setattr(DelayedReports, "_delay_s", lambda self, ended: 0.0)


def an_evicted_node_does_not_rejoin(patch):
    patch.setattr(Lifecycle, "_on_eviction", lambda self, table: Exit())


def a_poll_for_results_skips_a_batch(patch):
    def on_polled(original, self, chunk, new):
        chunk.batches += bool(new.batches)
        original(self, chunk, new)

    wrap(patch, Collector, "_on_polled", on_polled)


def an_executor_misses_the_counts_that_announce_results(patch):
    patch.setattr(Collector, "_consider", lambda self, chunk: None)


def a_voter_blames_a_stall_that_it_shares(patch):
    patch.setattr(
        Stalls, "hung", lambda self, view: [n for n, waited in self.stores().items() if waited > 12]
    )


def a_hung_node_is_never_suspected(patch):
    patch.setattr(Stalls, "hung", lambda self, view: [])


def a_blocked_node_does_not_pass_its_lease_on(patch):
    def settle_blocked(original, self, blocked_s, received):
        return replace(original(self, blocked_s, received), orders={})

    wrap(patch, Node, "settle_blocked", settle_blocked)


def a_silent_launcher_is_left_alone(patch):
    patch.setattr(StallWatch, "take_silent", lambda self: ())


def a_failover_forgets_that_mandates_outlast_it(patch):
    patch.setattr(protocol, "handover_s", lambda timing: timing.silence_s)


def a_voter_needs_no_mandate(patch):
    patch.setattr(Mandate, "is_valid", True)


def an_evicted_primary_goes_on_committing(patch):
    patch.setattr(Membership, "may_commit", lambda self: True)


def a_failover_waits_until_the_leases_have_ended(patch):
    patch.setattr(failover, "_HURRIED_PINGS", 4.0)


def a_rescue_drops_the_end_of_a_partition(patch):
    def on_batch(original, self, batch):
        original(self, batch._replace(writes=batch.writes[:-1]))

    wrap(patch, Rescue, "_on_batch", on_batch)


def a_node_returns_before_its_break_has_healed(patch):
    patch.setattr(Breaks, "is_still_apart", False)


def permits_beyond_a_lowered_limit_are_used_again(patch):
    def on_new_limit(original, self, job, limit):
        original(self, job, limit)
        self._jobs[job].is_declared_anew = False

    wrap(patch, Permits, "on_new_limit", on_new_limit)


def new_limits_go_to_the_old_slots(patch):
    def set_spec(original, self, stored):
        original(self, stored)
        self.definition = self.group

    wrap(patch, RunQueue, "set_spec", set_spec)


# With each bug, a seed that catches it. The search goes on if that one no longer does.
BUGS = {
    requests_are_not_deduplicated: 5,
    answers_do_not_wait_for_the_copies: 9,
    a_minority_is_a_quorum: 14,
    a_lease_outlasts_the_wait_for_it: 14,
    a_proposer_ignores_what_was_accepted: 12,
    a_grant_from_an_old_view_is_accepted: 108,
    recovery_does_not_wait_for_every_report: 0,
    permits_are_lent_before_every_node_has_reported: 166,
    a_dead_holder_keeps_its_cores: 33,
    a_victim_keeps_what_was_stolen: 0,
    a_freed_slot_is_not_given_back: 0,
    an_exit_counts_before_the_daemon_has_its_signal: 279,
    an_evicted_node_does_not_rejoin: 3,
    a_poll_for_results_skips_a_batch: 3,
    an_executor_misses_the_counts_that_announce_results: 5,
    a_voter_blames_a_stall_that_it_shares: 425,
    a_hung_node_is_never_suspected: 17,
    a_blocked_node_does_not_pass_its_lease_on: 955,
    a_silent_launcher_is_left_alone: 89,
    a_failover_forgets_that_mandates_outlast_it: 62,
    a_voter_needs_no_mandate: 62,
    an_evicted_primary_goes_on_committing: 49,
    a_failover_waits_until_the_leases_have_ended: 313,
    a_rescue_drops_the_end_of_a_partition: 247,
    a_node_returns_before_its_break_has_healed: 248,
    permits_beyond_a_lowered_limit_are_used_again: 271,
    new_limits_go_to_the_old_slots: 15,
}


def first_seed_that_catches(plant, start):
    with pytest.MonkeyPatch.context() as patch:
        plant(patch)
        for seed in range(start, start + SEEDS):
            try:
                # A crash would fail the seed too, but it is the checks that are tested here.
                with suppress(LookupError, ValueError):
                    run_seed(seed, may_have_calls=False)
            except Violation:
                return seed
    return None


@pytest.mark.parametrize("plant", BUGS, ids=lambda plant: plant.__name__)
def test_a_seed_fails_with_the_bug_and_passes_without(plant):
    seed = first_seed_that_catches(plant, BUGS[plant])
    assert seed is not None
    run_seed(seed, may_have_calls=False)


def a_result_is_recorded_before_its_file_is_persisted(patch):
    def persist(original, self, job, files, then):
        original(self, job, files, lambda errors: None)
        then({})

    wrap(patch, NodeValues, "persist", persist)


def a_thief_gets_a_call_before_its_parent_is_recorded(patch):
    patch.setattr(OutgoingGrants, "send", lambda self, peer, grant: self._peers.send(peer, grant))


def a_dropped_call_is_recorded_apart_from_its_dependants(patch):
    def split(original, self):
        self._has_deleted, record = False, self.record
        if len(record.results) < 2:
            return original(self)
        kept = self.request({"": ""}).results
        first = ResultBatch(replace(record, results=kept[:1]))
        return first, ResultBatch(replace(record, results=kept[1:], closed=[], unfinished=[]))

    wrap(patch, ResultBatch, "split", split)


def a_value_is_dropped_after_its_first_reader(patch):
    def add(original, self, key, inputs, result):
        original(self, key, inputs._replace(dependants=dict.fromkeys(inputs.dependants, 1)), result)

    wrap(patch, UnrecordedParents, "add", add)


def a_call_is_recorded_although_its_parent_was_not_kept(patch):
    wrap(patch, transitions, "admit_pipelined", lambda admit, state, at, _: admit(state, at, ()))


def a_home_cancels_a_call_that_it_has_granted_ahead(patch):
    def cancel_waiting(original, self, request):
        with pytest.MonkeyPatch.context() as inner:
            inner.setattr(ChunkHome, "_held_ahead", lambda self, job, chunk: ())
            return original(self, request)

    wrap(patch, ChunkHome, "cancel_waiting", cancel_waiting)


def a_new_view_forgets_the_calls_that_were_granted_ahead(patch):
    wrap(patch, PipelinedTasks, "on_reconciled", lambda original, self, held: original(self, ()))


def a_new_view_forgets_the_leaves_of_fused_calls(patch):
    patch.setattr(Attempts, "held", lambda self: ((one.queue.job, one.task) for one in self))


def values_get_no_new_copies_in_a_new_view(patch):
    patch.setattr(Copies, "_all_kept", lambda self: ())


def a_value_is_persisted_on_its_own_node_alone(patch):
    patch.setattr(Placement, "custodians", lambda self, file, without: self.ranking(file)[:1])


# With each bug, a seed whose executors catch it, and what its check then says.
VALUE_BUGS = {
    a_result_is_recorded_before_its_file_is_persisted: (6, "its file is not persisted"),
    a_thief_gets_a_call_before_its_parent_is_recorded: (6, "misses the value"),
    a_dropped_call_is_recorded_apart_from_its_dependants: (0, "recorded apart"),
    a_value_is_dropped_after_its_first_reader: (6, "misses the file"),
    a_call_is_recorded_although_its_parent_was_not_kept: (1302, "recorded before its parent"),
    a_home_cancels_a_call_that_it_has_granted_ahead: (117, "says that it is cancelled"),
    a_new_view_forgets_the_calls_that_were_granted_ahead: (18, "hold"),
    a_new_view_forgets_the_leaves_of_fused_calls: (276, "hold"),
    values_get_no_new_copies_in_a_new_view: (654, "two copies"),
    a_value_is_persisted_on_its_own_node_alone: (66, "two copies"),
}


def a_task_that_waits_keeps_its_permit(patch):
    def slots_of(original, self, job):
        return original(self, job) + sum(queue.lent for queue in self.of_job(job))

    wrap(patch, RunQueues, "slots_of", slots_of)


def a_task_goes_on_without_a_permit(patch):
    patch.setattr(Permits, "may_resume", lambda self, queue: True)


def a_task_goes_on_with_cpus_that_are_not_free(patch):
    wrap(patch, SlotAllocator, "resume", lambda f, self, slot: replace(f(self, slot), cpu_ids=(0,)))


LENDING_BUGS = {
    a_task_that_waits_keeps_its_permit: (16, "in vain"),
    a_task_goes_on_without_a_permit: (16, "tasks at once"),
    a_task_goes_on_with_cpus_that_are_not_free: (4, "promised a core"),
}


def an_earlier_run_appends_behind_the_fence(patch):
    def append(original, self, request):
        original(self, replace(request, run=request.run and 1 << 30))

    wrap(patch, ChunkHome, "append", append)


def a_withdrawn_task_is_subtracted_again_and_again(patch):
    def with_counts(original, job, summary, old, new):
        return original(job, summary, replace(old, withdrawn=0), new)

    wrap(patch, jobs, "with_counts", with_counts)


DURABLE_BUGS = {
    an_earlier_run_appends_behind_the_fence: (134, "behind the fence"),
    a_withdrawn_task_is_subtracted_again_and_again: (14, "in vain"),
}


def a_gpu_is_idle_once_any_of_its_shares_has_ended(patch):
    def release(original, self, slot):
        original(self, slot)
        self._pinning.release((), slot.gpu_ids)

    wrap(patch, SlotAllocator, "release", release)


def a_share_goes_to_the_fullest_gpu_even_if_it_has_no_room(patch):
    def take(original, self, need, room):
        return original(self, need, Amount({}, [GpuShare(WHOLE, s.gpu) for s in room.gpu_shares]))

    wrap(patch, SlotAllocator, "_take_with_share", take)
    patch.setattr(slots, "best_fit", lambda parts, room: min(room, default=None))


GPU_BUGS = {
    a_gpu_is_idle_once_any_of_its_shares_has_ended: (13, "beyond its whole"),
    a_share_goes_to_the_fullest_gpu_even_if_it_has_no_room: (1, "beyond its whole"),
}


def tasks_with_no_reservation_are_left_out_of_a_nodes_memory(patch):
    def victims(original, readings, *more):
        return original([one for one in readings if one.reserved_bytes], *more)

    wrap(patch, memory_guard, "victims", victims)


def a_shed_task_runs_again_with_what_it_had(patch):
    def after_shedding(original, task, had_bytes, most_cpus):
        return original(task, 0, most_cpus)

    wrap(patch, reruns, "after_shedding", after_shedding)


def a_shed_task_has_failed(patch):
    patch.setattr(reruns.MemoryReruns, "plan", lambda self, attempt, outcome: None)


MEMORY_BUGS = {
    tasks_with_no_reservation_are_left_out_of_a_nodes_memory: (335, "sheds no task"),
    a_shed_task_runs_again_with_what_it_had: (65, "no more memory"),
    a_shed_task_has_failed: (17, "blamed for a fault"),
}


def the_end_of_a_window_kills_nothing(patch):
    def act(original, self):
        self._open = set()
        original(self)

    wrap(patch, Windows, "act", act)


def a_task_starts_whatever_is_left_of_its_window(patch):
    patch.setattr(FilledJob, "needed_s", lambda *_: 0.01)
    patch.setattr(fill_plans, "has_room_to_spare", lambda *_: True)


FILL_BUGS = {
    the_end_of_a_window_kills_nothing: (188, "beyond its window"),
    a_task_starts_whatever_is_left_of_its_window: (20, "without the time that it needs"),
}


def a_silent_relay_is_not_bypassed(patch):
    patch.setattr(Membership, "_bypass_relay", lambda self: None)


def a_relay_is_always_in_touch(patch):
    patch.setattr(relays, "_IN_TOUCH_PINGS", 1000)


def a_relay_does_not_wait_for_its_members_reports(patch):
    def on_sent(original, self, node, sent):
        served = self._peers.view.relays.served_by(self._peers.me)
        if not served:
            original(self, node, sent)
        elif node == self._peers.me:
            original(self, node, replace(sent, others={member.name: () for member in served}))

    wrap(patch, Reconciliation, "on_sent", on_sent)


RELAY_BUGS = {
    a_silent_relay_is_not_bypassed: (4, "lost their leases"),
    a_relay_is_always_in_touch: (179, "lost their leases"),
    a_relay_does_not_wait_for_its_members_reports: (88, "hold"),
}


@pytest.mark.parametrize(
    ("plant", "start", "words", "step"),
    [
        pytest.param(plant, start, words, step, id=plant.__name__)
        # One seed in `step` has the users that catch these bugs.
        for bugs, step in [
            (VALUE_BUGS, 3),
            (LENDING_BUGS, 6),
            (DURABLE_BUGS, 12),
            (GPU_BUGS, 6),
            (MEMORY_BUGS, 6),
            (FILL_BUGS, 12),
            (RELAY_BUGS, 7),
        ]
        for plant, (start, words) in bugs.items()
    ],
)
def test_a_seed_with_calls_fails_with_the_bug_and_passes_without(plant, start, words, step):
    seed = first_that_says(words, plant, run_seed, range(start, start + SEEDS, step))
    assert seed is not None
    run_seed(seed)


def a_job_is_submitted_before_it_is_recorded(patch):
    def next_action(original, self, entry, request):
        with pytest.MonkeyPatch.context() as inner:
            inner.setattr(self, "_save", lambda entry, state: setattr(entry, "state", state))
            return original(self, entry, request)

    wrap(patch, PolicyHome, "_next_action", next_action)


def a_name_is_given_out_again(patch):
    def after_listing(original, *arguments):
        state = original(*arguments)
        return replace(state, made=state.made if state.jobs else 0)

    wrap(patch, batch_jobs, "after_listing", after_listing)


def a_chain_ignores_its_dependency(patch):
    def next_action(original, *arguments):
        action = original(*arguments)
        return replace(action, after=()) if isinstance(action, SubmitJob) else action

    wrap(patch, PolicyHome, "_next_action", next_action)


def the_budget_ignores_pending_jobs(patch):
    def can_afford(original, policy, state):
        return original(policy, replace(state, jobs=[j for j in state.jobs if not j.is_pending]))

    wrap(patch, batch_jobs, "can_afford_another", can_afford)


def a_running_allocation_has_no_successor(patch):
    def next_position(original, policy, state, target):
        link = original(policy, state, target)
        return None if link and link.after else link

    wrap(patch, chains, "next_position", next_position)


def failed_allocations_are_not_counted(patch):
    patch.setattr(batch_jobs, "_failed", lambda state, job, what: state)


def one_failed_allocation_pauses_a_policy(patch):
    patch.setattr(batch_jobs, "FAILURES", 1)


def successors_stay_when_the_work_is_done(patch):
    patch.setattr(chains, "unwanted", lambda policy, state, target: [])


def every_poll_of_an_agent_brings_a_listing(patch):
    patch.setattr(policies, "LIST_S", 5.0)


def a_policy_asks_for_tasks_of_any_size(patch):
    patch.setattr(Prospect, "of", lambda policy, state: Prospect("", (policy.declared,), 3, 1e3))


def a_pilot_takes_the_whole_cluster_with_it(patch):
    patch.setattr(Lifecycle, "_heirs", lambda self: [])
    patch.setattr(Lifecycle, "on_no_heir", lambda self: self.stop("cluster"))


def a_gang_takes_cores_of_any_pilot(patch):
    def on_view(original, self):
        original(self)
        self.own_capacities = self.capacities

    wrap(patch, Peers, "on_view", on_view)
    patch.setattr(Lifecycle, "_heirs", heirs)


def heirs(lifecycle):
    peers = lifecycle._peers
    return [name for name in peers.others if peers.pilot_of(name) != peers.pilot]


def any_pilot_runs_any_job(patch):
    patch.setattr(
        Eligibility, "admits", lambda self, pilot, job, present: pilot.allocation is not None
    )


def a_task_starts_however_little_time_is_left(patch):
    patch.setattr(WalltimeLimit, "_must_wait", lambda *_: False)


# With each bug, a campaign's seed that catches it, and what its check then says.
CAMPAIGN_BUGS = {
    a_job_is_submitted_before_it_is_recorded: (0, "the policy's record does not"),
    a_name_is_given_out_again: (0, "submitted twice"),
    a_chain_ignores_its_dependency: (0, "exceeds --max-nodes"),
    the_budget_ignores_pending_jobs: (45, "exceeded its budget"),
    a_running_allocation_has_no_successor: (1, "had stalled"),
    failed_allocations_are_not_counted: (31, "goes on after"),
    one_failed_allocation_pauses_a_policy: (9, "no ground to pause"),
    successors_stay_when_the_work_is_done: (0, "still has jobs"),
    every_poll_of_an_agent_brings_a_listing: (0, "listings within"),
    a_policy_asks_for_tasks_of_any_size: (12, "have no use"),
    a_pilot_takes_the_whole_cluster_with_it: (13, "restarts"),
    a_gang_takes_cores_of_any_pilot: (16, "spans allocations"),
    any_pilot_runs_any_job: (4, "runs on"),
    a_task_starts_however_little_time_is_left: (12, "starts too late"),
}


def first_that_says(words, plant, run, seeds):
    with pytest.MonkeyPatch.context() as patch:
        plant(patch)
        for seed in seeds:
            try:
                run(seed)
            except Violation as violation:
                if words in str(violation):
                    return seed
    return None


@pytest.mark.parametrize("plant", CAMPAIGN_BUGS, ids=lambda plant: plant.__name__)
def test_a_campaign_fails_with_the_bug_and_passes_without(plant):
    start, words = CAMPAIGN_BUGS[plant]
    seed = first_that_says(words, plant, campaign.run_seed, range(start, start + 300))
    assert seed is not None
    campaign.run_seed(seed)
