"""The production HomeService of node `a`, driven one event at a time with no I/O.

Each step of `Home` returns, in order, all that left the node because of it:

    assert home.request(Release(1)) == []
    assert home.commit() == [To("a", Grant(...)), DONE]

The cluster has nodes a, b and c of two cores each, and four partitions, all with `a` as primary.
Job 1 and its chunk 0 are in partition 1, its chunk 1 in partition 2, and so on. The test plays
every other party, the job's home included when the chunk's is under test. So nothing that the node
sends, even to itself, arrives unless the test delivers it.
"""

from dataclasses import dataclass

from msgspec import msgpack
from msgspec.structs import replace

from matrix.home.service import HomeService
from matrix.model import peer_messages as p
from matrix.model import requests as r
from matrix.model.command import Command
from matrix.model.job import Chunk, JobSpec
from matrix.model.outcome import Outcome
from matrix.model.records import ChunkCounts, Eligibility, Job, Layout, Result, TaskRange
from matrix.model.resources import CORES, GPUS, Amount
from matrix.model.settings import ClusterSettings, NodeSettings
from matrix.model.states import StateCode
from matrix.peers import decode_answer, pilot_of, pilots_in, settings_of
from zht.clock import Clock
from zht.errors import Refused
from zht.membership.placement import failover_view
from zht.service import Early, ServiceCall, Wait
from zht.view import Departure, Member, View

NODES = ("a", "b", "c")
PARTITIONS = 4
BEGAN = 1_000_000.0
"""The cluster's time at the start of a test."""


@dataclass
class To:
    """A peer message."""

    node: str
    message: p.PeerMessage


@dataclass
class Ask:
    """A request that the node makes of a partition's home."""

    partition: int
    request: r.Request


@dataclass
class Answer:
    value: object


@dataclass
class Refusal:
    reason: str


DONE = Answer(None)
ANYONE = Eligibility()
QUEUED = Eligibility(is_queued=True)


class RecordingPeers:
    """Stands in for Peers."""

    me = "a"
    is_large = False
    has_keeper = False
    prospects = ()
    blocked_at = float("-inf")

    def __init__(self, cluster, members):
        self.cluster = cluster
        self.clock = Clock(0.0)
        self.view = View(1, members, (("a",),) * PARTITIONS, ((),) * PARTITIONS, 1)
        self.output = []
        self.unanswered = []

    @property
    def unix_time(self):
        return BEGAN + self.clock.now

    @property
    def capacities(self):
        return {m.name: settings_of(m).capacity for m in self.view.members if not m.draining}

    @property
    def pilots(self):
        return pilots_in(self.view, self.cluster)

    def pilot_of(self, name):
        return pilot_of(self.view.by_name[name], self.cluster)

    def home_of(self, job, chunk=0):
        return r.home_of(job, chunk, PARTITIONS)

    def host_names(self, names):
        return tuple(self.view.by_name[name].host for name in names)

    def send(self, name, message):
        sent = msgpack.decode(msgpack.encode(message), type=p.AnyPeerMessage)
        self.output.append(To(name, sent))

    def broadcast(self, message):
        for name in self.view.by_name:
            self.send(name, message)

    def call(self, partition, request, then):
        self.output.append(Ask(partition, request))
        self.unanswered.append((request, then))


class MemoryPartition:
    """Stands in for zht's Partition. Reads see writes at once, and `commit` makes them last."""

    def __init__(self, number, committed):
        self.number = number
        self.committed = committed
        self._items = dict(committed)
        self._after_commit = []
        self.long_polls = {}
        self.woken = []

    def get(self, key):
        return self._items.get(key)

    def scan(self, prefix=b"", start=b""):
        return (
            (k, v) for k, v in sorted(self._items.items()) if k.startswith(prefix) and k >= start
        )

    def put(self, key, value):
        self._items[key] = value

    def remove(self, key):
        self._items.pop(key, None)

    def wake(self, topic):
        self.woken += self.long_polls.pop(topic, [])

    def after_commit(self, then):
        self._after_commit.append(then)

    def linger(self, seconds):
        pass

    def commit(self):
        while self.woken:
            self.woken.pop(0)()
        self.committed = dict(self._items)
        callbacks, self._after_commit = self._after_commit, []
        for then in callbacks:
            then()


class Home:
    """It starts in view 1, with reconciliation over.

    The node's requests that have no answer to give (Release, PutCounts) are acknowledged at the end
    of each step, unless `acknowledges` is turned off.
    """

    def __init__(self, members=(), **settings):
        members = tuple(members or map(member, NODES))
        self.peers = RecordingPeers(ClusterSettings(**settings), members)
        self.acknowledges = True
        self._start([{} for _ in range(PARTITIONS)])
        assert self.reconcile() == []

    def request(self, request, *, partition=None, caller="client", resent=False):
        """`request` may be bytes, which are sent as they are."""
        where = self._partitions[_partition_of(request) if partition is None else partition]
        body = request if isinstance(request, bytes) else msgpack.encode(request)
        self._handle(where, request, ServiceCall(caller, body, resent))
        return self._take_output()

    def message(self, sender, message):
        match message:
            case p.HeldTasks():
                self._service.on_held_tasks(sender, message)
            case p.ExpectHeldTasks():
                self._service.on_expect(message)
            case p.WatchChunk():
                self._service.on_watch(sender, message)
            case p.ChunkCodes():
                self._service.on_chunk_codes(message)
            case p.ParentsFinished():
                self._service.on_parents_finished(sender, message)
            case p.PermitRequest():
                self._service.on_permit_request(sender, message)
            case p.OverridesSeen():
                self._service.on_overrides_seen(sender, message)
            case p.Surveyed():
                self._service.on_surveyed(sender, message)
            case _:
                raise TypeError(f"homes get no {message}")
        return self._take_output()

    def answer(self, request, value):
        """Answer one of the node's own requests."""
        at = [asked for asked, _ in self.peers.unanswered].index(request)
        self.peers.unanswered.pop(at)[1](value)
        return self._take_output()

    def commit(self):
        """Every copy of every partition confirms what has been written."""
        for partition in self._partitions:
            partition.commit()
        return self._take_output()

    def advance(self, seconds):
        self.peers.clock.advance(self.peers.clock.now + seconds)
        return self._take_output()

    def new_view(self, *, lost=None, joined=None):
        """The node stays primary. Reconciliation is still to come."""
        return self.change_members(lost=[lost], joined=[member(joined)] if joined else [])

    def change_members(self, *, lost=(), left=(), draining=(), joined=()):
        """As `new_view`, for any number of nodes. `joined` has members, and the others names."""
        self._next_view(lost, left, draining, joined)
        self._service.on_view()
        return self._take_output()

    def failover_view(self):
        """The node stays primary, and the directory makes it the only voter."""
        self.peers.view = failover_view(self.peers.view, self.peers.view.by_name["a"])
        self._service.on_view()
        return self._take_output()

    def fail_over(self, *, epoch=None, lost=()):
        """Another primary, also called `a`, starts in a new view with only what was committed."""
        for partition in self._partitions:
            self._service.on_loss(partition)
        self.peers.unanswered.clear()
        self.peers.cluster = replace(self.peers.cluster, epoch=epoch or self.peers.cluster.epoch)
        self._next_view(lost)
        self._start([partition.committed for partition in self._partitions])
        return self._take_output()

    def give_up(self, partition):
        """The node closes a partition, though the view still has it as the primary."""
        self._service.on_loss(self._partitions[partition])

    def active_jobs(self):
        """What the node would tell a survey."""
        return self._service.active_jobs()

    def stored(self, prefix, kind):
        """The catalogue's committed records whose keys begin so."""
        items = sorted(self._partitions[r.CATALOGUE].committed.items())
        return [msgpack.decode(value, type=kind) for key, value in items if key.startswith(prefix)]

    # Shorthands for several steps.

    def reconcile(self, **held):
        """These nodes report these ranges of job 1, and the coordinator expects no others."""
        output = []
        for node, ranges in held.items():
            output += self.message(node, p.HeldTasks({1: ranges}))
        return output + self.message("a", p.ExpectHeldTasks(list(held)))

    def committed(self, request, **options):
        """Asserts that nothing leaves before the commit, and returns what leaves after it."""
        assert self.request(request, **options) == []
        return self.commit()

    def given(self, *requests):
        """Set a test's scene, with steps that other tests check."""
        for request in requests:
            assert isinstance((self.request(request) + self.commit())[-1], Answer)

    def read(self, request):
        [answer] = self.committed(request)
        return answer.value

    def codes(self, chunk=0):
        """The states of the tasks in a chunk of job 1, as a client reads them."""
        return list(self.read(r.PollResults(1, chunk, -1, 0)).codes)

    def assert_silent(self):
        assert self.commit() + self.advance(1.0) + self.commit() == []

    def _start(self, stored):
        self._service = HomeService(self.peers)
        self._partitions = [MemoryPartition(number, items) for number, items in enumerate(stored)]
        for partition in self._partitions:
            self._service.on_gain(partition)

    def _next_view(self, lost=(), left=(), draining=(), joined=()):
        view = self.peers.view
        gone = [Departure(m, lost=m.name in lost) for m in view.members if m.name in (*lost, *left)]
        draining = {*draining, *(m.name for m in view.members if m.draining)}
        members = view.members_after(gone, draining, joined)
        self.peers.view = replace(
            view, number=view.number + 1, members=members, departed=(*view.departed, *gone)
        )

    def _handle(self, partition, request, call):
        """As zht does: an answer waits for the commit unless it is Early, and a Wait for a wake."""

        def after_commit(answer):
            partition.after_commit(lambda: self.peers.output.append(answer))

        try:
            outcome = self._service.on_call(partition, call)
        except Refused as refusal:
            after_commit(Refusal(str(refusal)))
            return
        if isinstance(outcome, Wait):
            polls = partition.long_polls.setdefault(outcome.topic, [])
            polls.append(lambda: self._handle(partition, request, call))
        elif isinstance(outcome, Early):
            self.peers.output.append(Answer(decode_answer(request, outcome.body)))
        else:
            after_commit(Answer(decode_answer(request, outcome)))

    def _take_output(self):
        peers = self.peers
        while self.acknowledges and (
            plain := [each for each in peers.unanswered if each[0].answer is None]
        ):
            peers.unanswered.remove(plain[0])
            plain[0][1](None)
        output, peers.output = peers.output, []
        return output


def member(name, pilot=None, *, cores=2, gpus=0):
    """With no `pilot` it is of the first one, which the cluster's settings describe."""
    settings = NodeSettings(capacity=Amount({CORES: cores, GPUS: gpus}), pilot=pilot)
    return Member(name, 1, "", f"host-{name}", msgpack.encode(settings))


def _partition_of(request):
    match request:
        case r.Commit(job=job) | r.Attach(job=job):
            return r.home_of(job.id, 0, PARTITIONS)
        case r.PutChunks():
            number = next(iter(request.chunks))
        case r.Append():
            number = request.number
        case r.RecordStart():
            number = request.task_range.chunk
        case _ if isinstance(request, r.CatalogueRequest):
            return r.CATALOGUE
        case _:
            number = getattr(request, "chunk", 0)
    return r.home_of(request.job, number, PARTITIONS)


# Values, all of job 1.


def chunk(size, **fields):
    return Chunk([(0, size, 1)], **fields)


def spec(**options):
    return JobSpec(command=Command((b"true",)), directory=b"/", **options)


def commit_job(*sizes, open_in_epoch=None, has_parents=False, eligibility=ANYONE, **options):
    """The Commit of a job with chunks of these sizes."""
    job = Job(
        id=1,
        spec=spec(**options),
        chunks=len(sizes),
        submitted=0.0,
        open_in_epoch=open_in_epoch,
        has_parents=has_parents,
        eligibility=eligibility,
    )
    return r.Commit(job, Layout([sum(sizes[:n]) for n in range(len(sizes))], list(sizes)))


def task(offset, chunk=0, **history):
    return TaskRange(chunk, offset, offset + 1, **history)


def grant(*ranges, to="a", inputs=None):
    return To(to, p.Grant({1: list(ranges)}, inputs=inputs))


def to_all(message):
    return [To(node, message) for node in NODES]


def active(job=1, eligibility=ANYONE, *, has_ready=True, may_grow=False):
    return p.ActiveJob(job, eligibility, has_ready, may_grow)


def result(offset, code=StateCode.SUCCEEDED, *, generation=0, node="a"):
    outcome = (
        Outcome(None, 0, 0.0, 1.0) if code == StateCode.SUCCEEDED else Outcome("exit", 1, 0, 1)
    )
    return Result(offset, generation, int(code), 1, (node,), 1, outcome)


def record(*results, chunk=0):
    return r.RecordResults(1, chunk, list(results))


def put_counts(version, *, size, chunk=0, **counts):
    return r.PutCounts(1, [ChunkCounts(chunk, version, size=size, **counts)])


def counts(version, **fields):
    """A chunk's counts on their way to the job's home."""
    return Ask(1, put_counts(version, **fields))
