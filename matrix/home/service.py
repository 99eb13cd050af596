"""The service that zht hosts for MATRIX: routes each request to the home that it is for."""

from typing import NamedTuple

from msgspec import DecodeError, msgpack

from matrix.home import keys, reads
from matrix.home.catalogue import Catalogue
from matrix.home.chunks import ChunkHome
from matrix.home.dependencies import Watches
from matrix.home.jobs import JobHome
from matrix.home.permits import Lender
from matrix.model import requests as r
from matrix.model.peer_messages import Expect, Holdings, Watch
from matrix.model.records import Lot
from matrix.peers import Peers
from zht.errors import Refused
from zht.service import Call, Early, Partition, Wait

_decode = msgpack.Decoder(r.HomeRequest).decode


class _Home(NamedTuple):
    jobs: JobHome
    chunks: ChunkHome


class HomeService:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._homes: dict[int, _Home] = {}
        self._catalogue: Catalogue | None = None
        self.watches = Watches(peers)
        self.on_view()

    def on_view(self) -> None:
        self.lender = Lender(self._peers)
        self.watches.on_view()
        self._reported: set[str] = set()
        self._expected: set[str] | None = None
        self._held: dict[tuple[int, int], list[Lot]] = {}
        for home in self._homes.values():
            home.jobs.on_view()

    def on_holdings(self, node: str, holdings: Holdings) -> None:
        for job, lots in holdings.lots.items():
            for lot in lots:
                self._held.setdefault((job, lot.chunk), []).append(lot)
        self._reported.add(node)
        self._recover()

    def on_expect(self, expect: Expect) -> None:
        self._expected = set(expect.reporters)
        self._recover()

    @property
    def _has_every_report(self) -> bool:
        return self._expected is not None and self._reported >= self._expected

    def _recover(self) -> None:
        if self._has_every_report:
            self.lender.open()
            for home in self._homes.values():
                home.chunks.recover(self._held)

    def on_watch(self, node: str, watch: Watch) -> None:
        self.watches.on_watch(node, watch)
        if watch.is_wanted and (
            home := self._homes.get(self._peers.home_of(watch.job, watch.chunk))
        ):
            home.chunks.publish(watch.job, watch.chunk)

    def on_gain(self, partition: Partition) -> None:
        home = _Home(
            JobHome(partition, self._peers), ChunkHome(partition, self._peers, self.watches)
        )
        self._homes[partition.number] = home
        home.jobs.on_gain()
        home.chunks.on_gain()
        for job, chunk in self.watches.watched_in(partition.number):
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

    def on_call(self, partition: Partition, call: Call) -> bytes | Wait | Early:
        try:
            request: r.HomeRequest = _decode(call.body)
        except (DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise Refused(f"malformed request: {error}") from error
        answer = self._route(partition, call, request)
        return answer if isinstance(answer, Wait | Early) else msgpack.encode(answer)

    def _route(self, partition: Partition, call: Call, request: r.HomeRequest) -> object:
        jobs, chunks = self._homes[partition.number]
        match request:
            case r.Record():
                chunks.record(request)
            case r.Tallies():
                jobs.on_tallies(request)
            case r.Await():
                return jobs.wait(request, resent=call.resent)
            case r.Get():
                return partition.get(request.key)
            case r.Scan():
                return reads.page(partition, request)
            case r.Append():
                chunks.append(request)
            case r.Collect():
                return reads.collect(partition, request, resent=call.resent)
            case r.Glimpse():
                return reads.glimpse(partition, request, resent=call.resent)
            case r.Fetch():
                return reads.fetch(partition, request)
            case r.Describe():
                return jobs.describe(request)
            case r.Dismiss():
                return chunks.dismiss(request)
            case r.PutKinds():
                jobs.put_kinds(request)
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
            case r.Starting():
                chunks.starting(request)
            case r.Commit():
                jobs.commit(request)
            case r.Cancel():
                jobs.cancel(request)
            case r.Retry():
                jobs.retry(request)
            case r.SetAside():
                jobs.set_aside(request)
            case r.Forget():
                jobs.forget(request)
            case r.Erase():
                _erase(partition, request)
            case _ if self._catalogue is None or partition.number != r.CATALOGUE:
                raise Refused("this partition is not the catalogue")
            case r.NewJob():
                return self._catalogue.new_job(request)
            case r.Attend():
                return self._catalogue.attend(call.caller, request)
            case r.Leave():
                return self._catalogue.leave(call.caller)
            case r.Remember(entry=bytes(entry)):
                partition.put(keys.HISTORY + request.name, entry)
            case r.Remember():
                partition.remove(keys.HISTORY + request.name)
            case r.Owned():
                return self._catalogue.owned()
        return None


def _erase(partition: Partition, request: r.Erase) -> None:
    job = request.job
    if request.only_blobs:
        prefixes = [keys.blob(job)]
    elif partition.get(keys.record(job)) is None:
        prefixes = [keys.everything(job), keys.open_chunk(job, 0)[:-4], keys.name(job)]
    else:
        raise Refused(f"job {job} has not been forgotten")
    for prefix in prefixes:
        for key in [key for key, _ in partition.scan(prefix)]:
            partition.remove(key)
