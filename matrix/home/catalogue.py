"""The catalogue: lists the jobs, and has the parts that look after clients and allocations."""

from msgspec import msgpack
from msgspec.structs import replace

from matrix.home import keys
from matrix.home.allocations.pilots import PilotWatch
from matrix.home.allocations.policies import PolicyHome
from matrix.home.clients import Clients
from matrix.model.records import Outline
from matrix.model.requests import NewJob, PutOutlines, SetSettled
from matrix.peers import Peers
from zht.service import Partition


class Catalogue:
    def __init__(self, partition: Partition, peers: Peers) -> None:
        self._partition = partition
        self.clients = Clients(peers)
        self.policies = PolicyHome(partition, peers)
        self.pilots = PilotWatch(partition, peers, self.clients, self.policies)

    def on_loss(self) -> None:
        self.pilots.on_loss()

    def on_view(self) -> None:
        self.clients.on_view()
        self.pilots.on_view()

    def new_job(self, request: NewJob) -> int:
        name = msgpack.encode(request.name)
        for key, stored in self._partition.scan(keys.DURABLE) if request.is_durable else ():
            if stored == name:
                return keys.job_in(key) or 0
        job = (keys.load(self._partition, keys.LAST_ID, int) or 0) + 1
        self._partition.put(keys.LAST_ID, msgpack.encode(job))
        self._partition.put(keys.name(job), name)
        if request.is_durable:
            self._partition.put(keys.durable(job), name)
        if request.is_open or request.outline:
            self._partition.put(keys.outline(job), msgpack.encode(request.outline or Outline()))
        return job

    def put_outlines(self, request: PutOutlines) -> None:
        for job, outline in request.outlines.items():
            if self._partition.get(keys.name(job)) is not None:
                self._partition.put(keys.outline(job), msgpack.encode(outline))

    def set_settled(self, request: SetSettled) -> None:
        if outline := keys.load(self._partition, keys.outline(request.job), Outline):
            changed = replace(outline, is_settled=request.is_settled)
            self._partition.put(keys.outline(request.job), msgpack.encode(changed))
