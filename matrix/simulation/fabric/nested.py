"""A random user whose tasks submit tasks of the same job, and lend their cores while they wait."""

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import msgpack
from msgspec.structs import replace

from matrix.home import keys
from matrix.model import requests as r
from matrix.model.job import Chunk, JobSpec
from matrix.model.records import ChunkState, Job
from matrix.model.resources import Demand
from matrix.model.states import UNFINISHED, StateCode
from matrix.simulation.fabric.checker import ProcessChecker
from matrix.simulation.fabric.client import Script, SimulatedClient
from matrix.simulation.fabric.cluster import SimulatedCluster
from matrix.simulation.fabric.gpus import RandomGpus
from matrix.simulation.fabric.launcher import Behaviour, Process, Returned
from matrix.simulation.fabric.values.executor import FUNCTION
from matrix.simulation.fabric.world import Violation

FIRST_POLL_S, SLOWEST_POLL_S = 0.005, 0.2


@dataclass
class Tree:
    """A job's tasks. Each task's children are one chunk, which a second attempt finds again."""

    specs: list[JobSpec]
    """By depth."""
    widths: list[int]
    """By depth: how many children a task has. The first is the number of roots."""
    seconds: float
    """Of a leaf."""
    is_impatient: bool = False
    """Its tasks may reclaim early, and end without their cores."""
    job: int = 0
    chunks: dict[int, tuple[int, Chunk]] = field(default_factory=dict, repr=False)
    """With their numbers, by the parent's index. That of the roots is 0."""
    total: int = 0
    appending: int = 0
    is_closed: bool = False

    def children(self, parent: int, depth: int) -> tuple[int, Chunk]:
        if parent not in self.chunks:
            first, self.total = self.total + 1, self.total + self.widths[depth]
            chunk = Chunk([(first, self.total + 1, 1)], spec_id=depth)
            self.chunks[parent] = len(self.chunks), chunk
        return self.chunks[parent]


def specs_by_depth(base: JobSpec, levels: int) -> list[JobSpec]:
    return [replace(base, depth=depth) for depth in range(levels)]


class NestedUser:
    def __init__(
        self, cluster: SimulatedCluster, client: SimulatedClient, checker: ProcessChecker
    ) -> None:
        self._cluster = cluster
        self._world, self._random = cluster.world, cluster.world.random
        self._client = client
        self._checker = checker
        self.trees: dict[int, Tree] = {}

    def use(self, cores: int, gpus: RandomGpus, is_done: Callable[[], bool]) -> Script[None]:
        """`cores` is what every node has at least."""
        random = self._random
        while not is_done():
            tree, epoch = self._draw(cores), self._cluster.epoch
            tree.specs = gpus.for_tree(tree.specs)
            cancel_after_s = random.choice((None, None, None, random.uniform(0, 1)))
            codes = yield from self.run(tree, cancel_after_s)
            allowed = {StateCode.SUCCEEDED, StateCode.NODE_LOST}
            if cancel_after_s is not None or self._cluster.epoch != epoch:
                allowed.add(StateCode.CANCELLED)
            if not allowed.issuperset(codes):
                raise Violation(f"the nested tasks of job {tree.job} have the codes {codes}")
            yield random.uniform(0, 1)

    def run(self, tree: Tree, cancel_after_s: float | None = None) -> Script[list[int]]:
        """Returns the codes of all its tasks."""
        client, world = self._client, self._world
        tree.job = yield from client.new_job()
        self.trees[tree.job], home = tree, client.home_of(tree.job)
        world.note(f"job {tree.job}: {tree}")
        epoch = self._cluster.epoch
        job = Job(id=tree.job, spec=tree.specs[0], chunks=0, submitted=0, open_in_epoch=epoch)
        if not (yield from client.submit(job, [], dict(list(enumerate(tree.specs))[1:]))):
            return []
        roots = yield from self._append(tree, 0, 0)
        if cancel_after_s is not None:
            yield cancel_after_s
            yield from client.insist(home, r.Cancel(tree.job))
        yield from self._await(tree, roots, lambda: False)
        tree.is_closed = True
        while tree.appending:
            yield SLOWEST_POLL_S
        yield from client.insist(home, r.Close(tree.job, tree.total))
        codes = []
        for number in range(len(tree.chunks)):
            codes += yield from self._await(tree, number, lambda: False)
        return codes

    def behave(self, process: Process) -> Behaviour:
        tree = self.trees[process.job]
        if process.spec.depth + 1 == len(tree.specs) or tree.is_closed:
            return Behaviour(tree.seconds * self._random.uniform(0.2, 1.8))

        def call(then: Callable[[Returned], None]) -> None:
            self._client.run(self._be_parent(tree, process, then))

        return Behaviour(0, lingers_s=self._random.choice((0.0, 0.0, 1.0)), call=call)

    def _draw(self, cores: int) -> Tree:
        random = self._random
        base = replace(
            FUNCTION,
            priority=random.choice((0, 0, 1)),
            max_running=random.choice((None, None, 1, 2)),
            timeout_s=random.choice((None, 3600.0)),
        )
        specs = [
            replace(spec, demand=Demand(cpus=random.choice((1, 1, cores))))
            for spec in specs_by_depth(base, random.randint(2, 4))
        ]
        widths = [random.randint(1, 3) for _ in specs]
        return Tree(specs, widths, random.choice((0.005, 0.1, 0.5)), is_impatient=True)

    def _be_parent(
        self, tree: Tree, process: Process, then: Callable[[Returned], None]
    ) -> Script[None]:
        def does_so(chance: float) -> bool:
            return tree.is_impatient and self._random.random() < chance

        if not tree.is_closed:
            process.loans.lend(process)
            number = yield from self._append(tree, process.attempt.index, process.spec.depth + 1)
            if does_so(0.3):
                yield from self._reclaim(process)
                process.loans.lend(process)
            yield from self._await(tree, number, lambda: process.has_ended)
            if does_so(0.15):
                process.loans.reclaim(process, self._checker.on_resume)
                yield self._random.uniform(0, 0.001)
            elif not does_so(0.15):
                yield from self._reclaim(process)
        then(Returned(0))

    def _reclaim(self, process: Process) -> Script[None]:
        process.loans.reclaim(process, self._checker.on_resume)
        rest_s = FIRST_POLL_S / 4
        while process.is_lent and not process.has_ended:
            yield rest_s
            rest_s = min(2 * rest_s, SLOWEST_POLL_S)

    def _append(self, tree: Tree, parent: int, depth: int) -> Script[int]:
        (number, chunk), client = tree.children(parent, depth), self._client
        tree.appending += 1
        yield from client.insist(
            client.home_of(tree.job, number), r.Append(tree.job, number, chunk)
        )
        tree.appending -= 1
        return number

    def _await(self, tree: Tree, number: int, is_dead: Callable[[], bool]) -> Script[list[int]]:
        client, rest_s = self._client, FIRST_POLL_S
        while not is_dead():
            get = r.Get(keys.state(tree.job, number))
            stored = yield from client.insist(client.home_of(tree.job, number), get)
            if stored is None:
                raise Violation(f"chunk {number} of job {tree.job} is lost")
            codes = list(msgpack.decode(stored, type=ChunkState).codes)
            if set(codes).isdisjoint(UNFINISHED):
                return codes
            yield rest_s
            rest_s = min(2 * rest_s, SLOWEST_POLL_S)
        return []
