"""The service that zht hosts for MATRIX: routes each request to the home that it is for."""

from typing import NamedTuple

from msgspec import msgpack

from matrix.home import keys, reads
from matrix.home.adoption import AdoptedCounts
from matrix.home.catalogue import Catalogue
from matrix.home.chunks import ChunkHome
from matrix.home.dependencies import DependencyTracker
from matrix.home.jobs import JobHome
from matrix.home.permits import PermitServer
from matrix.model import requests as r
from matrix.model.peer_messages import (
    ActiveJob,
    ChunkCodes,
    ExpectHeldTasks,
    HeldTasks,
    OverridesSeen,
    ParentsFinished,
    PermitRequest,
    Surveyed,
    WatchChunk,
)
from matrix.model.records import ChunkId, TaskRange
from matrix.peers import Peers
from zht.errors import Refused
from zht.net.wire import MALFORMED
from zht.service import Early, Partition, ServiceCall, Wait

_decode = msgpack.Decoder(r.HomeRequest).decode


class _Home(NamedTuple):
    jobs: JobHome
    chunks: ChunkHome


class HomeService:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._homes: dict[int, _Home] = {}
        self._catalogue: Catalogue | None = None
        self._dependencies = DependencyTracker(peers)
        self.on_view()

    def on_view(self) -> None:
        self._permit_server = PermitServer(self._peers, self._permit_limit)
        self._dependencies.on_view()
        if self._catalogue is not None:
            self._catalogue.on_view()
        self._reported: set[str] = set()
        """The nodes whose HeldTasks have arrived in this view."""
        self._expected: set[str] | None = None
        """The nodes that sent HeldTasks here, once the coordinator has named them."""
        self._held: dict[ChunkId, list[TaskRange]] = {}
        for home in self._homes.values():
            home.jobs.on_view()

    def on_held_tasks(self, node: str, report: HeldTasks) -> None:
        for job, ranges in report.ranges.items():
            for tasks in ranges:
                self._held.setdefault((job, tasks.chunk), []).append(tasks)
        self._reported.add(node)
        self._recover()

    def on_expect(self, expect: ExpectHeldTasks) -> None:
        self._expected = set(expect.reporters)
        self._recover()

    @property
    def _has_every_report(self) -> bool:
        return self._expected is not None and self._reported >= self._expected

    def _recover(self) -> None:
        if self._has_every_report:
            self._permit_server.open()
            for home in self._homes.values():
                home.chunks.recover(self._held)

    def on_watch(self, node: str, watch: WatchChunk) -> None:
        self._dependencies.on_watch(node, watch)
        home = self._homes.get(self._peers.home_of(watch.job, watch.chunk))
        if watch.is_wanted and home:
            home.chunks.publish(watch.job, watch.chunk)

    def on_chunk_codes(self, codes: ChunkCodes) -> None:
        self._dependencies.on_codes(codes)

    def on_parents_finished(self, node: str, finished: ParentsFinished) -> None:
        if home := self._homes.get(self._peers.home_of(finished.job, finished.chunk)):
            home.chunks.on_parents_finished(node, finished)

    def on_permit_request(self, node: str, request: PermitRequest) -> None:
        self._permit_server.on_request(node, request)

    def on_overrides_seen(self, node: str, seen: OverridesSeen) -> None:
        if home := self._homes.get(self._peers.home_of(seen.job)):
            home.jobs.announcements.on_seen(node, seen)
            self._permit_server.lend_all()

    def _permit_limit(self, job: int, submitted: int) -> int:
        home = self._homes.get(self._peers.home_of(job))
        return home.jobs.permit_limit(job, submitted) if home else 0

    def active_jobs(self) -> list[ActiveJob] | None:
        """None while some partition of which this node is the primary is not open yet."""
        view, me = self._peers.view, self._peers.me
        if len(self._homes) < sum(copies[0] == me for copies in view.copies):
            return None
        return [job for home in self._homes.values() for job in home.jobs.active_jobs()]

    def on_surveyed(self, node: str, surveyed: Surveyed) -> None:
        if self._catalogue is not None:
            self._catalogue.pilots.on_surveyed(node, surveyed)

    def on_gain(self, partition: Partition) -> None:
        adopted = AdoptedCounts(self._peers, lambda: self._permit_server.lend_all())
        home = _Home(
            JobHome(partition, self._peers, adopted),
            ChunkHome(partition, self._peers, self._dependencies),
        )
        self._homes[partition.number] = home
        home.jobs.on_gain()
        home.chunks.on_gain()
        self._permit_server.lend_all()
        for job, chunk in self._dependencies.watched_in(partition.number):
            home.chunks.publish(job, chunk)
        if self._has_every_report:
            home.chunks.recover(self._held)
        if partition.number == r.CATALOGUE:
            self._catalogue = Catalogue(partition, self._peers)

    def on_loss(self, partition: Partition) -> None:
        for home in self._homes.pop(partition.number):
            home.on_loss()
        if partition.number == r.CATALOGUE and self._catalogue is not None:
            self._catalogue.on_loss()
            self._catalogue = None

    def on_call(self, partition: Partition, call: ServiceCall) -> bytes | Wait | Early:
        try:
            request: r.HomeRequest = _decode(call.body)
        except MALFORMED as error:
            raise Refused(f"malformed request: {error}") from error
        answer = self._route(partition, call, request)
        return answer if isinstance(answer, Wait | Early) else msgpack.encode(answer)

    def _route(self, partition: Partition, call: ServiceCall, request: r.HomeRequest) -> object:
        jobs, chunks = self._homes[partition.number]
        match request:
            case r.RecordResults():
                chunks.record_results(request)
            case r.PutCounts():
                jobs.put_counts(request)
            case r.PollSummary():
                return jobs.poll_summary(request, resent=call.resent)
            case r.Get():
                return partition.get(request.key)
            case r.Scan():
                return reads.scan(partition, request)
            case r.Append():
                chunks.append(request)
            case r.PollResults():
                return reads.poll_results(partition, request, resent=call.resent)
            case r.PeekResult():
                return reads.peek_result(partition, request, resent=call.resent)
            case r.GetResults():
                return reads.get_results(partition, request)
            case r.GetSpec():
                return jobs.get_spec(request)
            case r.GetMany():
                return reads.get_many(partition, request)
            case r.CancelWaiting():
                return chunks.cancel_waiting(request)
            case r.PutSpecs():
                jobs.put_specs(request)
            case r.AddSpec():
                return jobs.add_spec(request)
            case r.ReserveChunks():
                return jobs.families.reserve(request)
            case r.AddInnerJob():
                jobs.families.add_inner(request)
            case r.CancelIfOpen():
                jobs.cancel_if_open(request)
            case r.Attach():
                return jobs.attach(request)
            case r.MarkOutdated():
                chunks.mark_outdated(request)
            case r.Close():
                jobs.close(request)
            case r.PutBlob(data=bytes(data)):
                partition.put(keys.blob(request.job, request.name), data)
            case r.PutBlob():
                partition.remove(keys.blob(request.job, request.name))
            case r.PutChunks():
                chunks.put(request)
            case r.Release():
                chunks.release(request)
            case r.RecordStart():
                chunks.record_start(request)
            case r.Commit():
                if request.only_chunk is not None:
                    chunks.put(r.PutChunks(request.job.id, {0: request.only_chunk}))
                jobs.commit(request)
            case r.Cancel():
                jobs.cancel(request)
            case r.Retry():
                jobs.retry(request)
            case r.Override():
                jobs.override(request)
            case r.PollOverrides():
                return jobs.poll_overrides(request, resent=call.resent)
            case r.CloseWindow():
                jobs.close_window(request)
            case r.Widen():
                jobs.widen(request)
            case r.ExcludeNode():
                jobs.exclude_node(request)
            case r.Forget():
                jobs.forget(request)
            case r.Erase():
                _erase(partition, request)
            case _ if self._catalogue is None or partition.number != r.CATALOGUE:
                raise Refused("this partition is not the catalogue")
            case r.NewJob():
                return self._catalogue.new_job(request)
            case r.PutOutlines():
                self._catalogue.put_outlines(request)
            case r.SetSettled():
                self._catalogue.set_settled(request)
            case r.ClientPresent():
                return self._catalogue.pilots.on_present(call.caller, request)
            case r.ClientLeaves():
                return self._catalogue.pilots.on_leave(call.caller, request)
            case r.PutHistory(entry=bytes(entry)):
                partition.put(keys.HISTORY + request.name, entry)
            case r.PutHistory():
                partition.remove(keys.HISTORY + request.name)
            case r.GetFollowedJobs():
                return self._catalogue.clients.followed_jobs()
            case r.AddPolicy():
                self._catalogue.policies.add(request.policy)
            case r.SetPolicy():
                self._catalogue.policies.set(request)
            case r.NextCall():
                return self._catalogue.pilots.next_call(call.caller, request)
        return None


def _erase(partition: Partition, request: r.Erase) -> None:
    job = request.job
    if request.only_blobs:
        prefixes = [keys.blob(job)]
    elif partition.get(keys.record(job)) is None:
        prefixes = [keys.job_prefix(job), keys.active_chunk(job), keys.name(job), keys.outline(job)]
        prefixes.append(keys.durable(job))
    else:
        raise Refused(f"job {job} has not been forgotten")
    for prefix in prefixes:
        for key in [key for key, _ in partition.scan(prefix)]:
            partition.remove(key)
