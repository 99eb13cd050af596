import random
from collections import defaultdict, deque
from functools import partial

import pytest

from matrix.launcher.mpi import piece_messages, pmi
from matrix.model.launcher_messages import Piece, RankMap

OUT = b"cmd=barrier_out rc=0\n"


def rank_map(ranks, here=0):
    return RankMap([Piece(f"n{n}", "host", count) for n, count in enumerate(ranks)], here, 1)


class World:
    """The servers of one attempt. Messages keep their order only between one pair of pieces."""

    def __init__(self, *ranks):
        self.answers = defaultdict(list)
        self.failures = []
        self.links = defaultdict(deque)
        self.servers = [
            pmi.PmiServer(
                rank_map(ranks, n),
                b"kvs",
                pmi.PmiCallbacks(self.reply, partial(self.send, n), self.fail),
            )
            for n in range(len(ranks))
        ]
        self.server_of = [
            s for s, count in zip(self.servers, ranks, strict=True) for _ in range(count)
        ]

    def reply(self, rank, answer):
        self.answers[rank].append(answer)

    def send(self, source, target, message):
        data = piece_messages.encode(message)
        assert len(data) < 1 << 20
        self.links[source, target].append(data)

    def fail(self, code, explanation):
        self.failures.append((code, explanation))

    def ask(self, rank, line):
        self.server_of[rank].on_data(rank, line + b"\n")
        return self.answers[rank].pop() if self.answers[rank] else None

    def busy_links(self):
        return [link for link, queue in self.links.items() if queue]

    def deliver(self, link):
        self.servers[link[1]].on_message(link[0], piece_messages.decode(self.links[link].popleft()))

    def settle(self):
        while links := self.busy_links():
            self.deliver(links[0])


def well_behaved_rank(world, rank, size, entered):
    """Yields wherever the others may run."""
    assert b"rc=0" in world.ask(rank, b"cmd=init pmi_version=1 pmi_subversion=1")
    for round_ in range(3):
        world.ask(rank, b"cmd=put kvsname=kvs key=%d-%d value=a b=%d" % (round_, rank, rank))
        yield
        entered[round_] += 1
        answer = world.ask(rank, b"cmd=barrier_in")
        while answer is None:
            yield
            answer = world.answers[rank].pop() if world.answers[rank] else None
        assert (answer, entered[round_]) == (OUT, size)
        for other in range(size):
            answer = world.ask(rank, b"cmd=get kvsname=kvs key=%d-%d" % (round_, other))
            assert answer == b"cmd=get_result rc=0 value=a b=%d\n" % other
    world.ask(rank, b"cmd=finalize")
    world.server_of[rank].on_success(rank)


@pytest.mark.parametrize("ranks", [(1,), (3,), (2, 1, 3)])
def test_barriers_wait_for_every_rank_and_publish_every_key_in_any_interleaving(ranks):
    for seed in range(200):
        world, entered, choose = World(*ranks), [0, 0, 0], random.Random(seed).choice
        running = [well_behaved_rank(world, r, sum(ranks), entered) for r in range(sum(ranks))]
        while steps := running + world.busy_links():
            if isinstance(step := choose(steps), tuple):
                world.deliver(step)
            elif next(step, "done") == "done":
                running.remove(step)
            assert not world.failures, seed


def test_a_request_may_arrive_a_byte_at_a_time_with_its_fields_in_any_order():
    world = World(1)
    for byte in b"extra=1  key=PMI_process_mapping cmd=get kvsname=kvs\n":
        world.servers[0].on_data(0, bytes([byte]))
    assert world.answers[0] == [b"cmd=get_result rc=0 value=(vector,(0,1,1))\n"]


def test_the_process_mapping_joins_equal_pieces_and_is_empty_when_too_long():
    assert pmi.process_mapping(rank_map([2, 2, 4, 4, 1])) == b"(vector,(0,2,2),(2,2,4),(4,1,1))"
    assert pmi.process_mapping(rank_map([1, 2] * 100)) == b""


def test_what_cannot_be_served_is_an_error_for_the_program_to_handle():
    world = World(1)
    for line in (
        b"cmd=get key=no",
        b"cmd=lookup_name service=s",
        b"cmd=put key=k value=" + b"v" * 2000,
    ):
        assert b" rc=-1 " in world.ask(0, line)
    assert not world.failures


def test_the_store_is_bounded_and_travels_in_small_messages(monkeypatch):
    monkeypatch.setattr(pmi, "STORE_BYTES", 4 << 20)
    world, value = World(1, 1), b"v" * pmi.VALUE_BYTES
    answers = [world.ask(1, b"cmd=put key=%0256d value=%b" % (n, value)) for n in range(2000)]
    assert b"rc=0" in answers[1000] and b"rc=-1" in answers[-1]
    for rank in (0, 1):
        world.ask(rank, b"cmd=barrier_in")
    world.settle()
    assert world.answers == {0: [OUT], 1: [OUT]}
    assert world.ask(0, b"cmd=get key=%0256d" % 1000).endswith(value + b"\n")


@pytest.mark.parametrize(
    ("lines", "code", "explanation"),
    [
        (b"cmd=abort exitcode=7", 7, "MPI_Abort"),
        (b"cmd=abort exitcode=-1", 255, "MPI_Abort"),
        (b"cmd=abort exitcode=0", 1, "MPI_Abort"),
        (b"cmd=abort exitcode=" + b"9" * 5000, 1, "MPI_Abort"),
        (b"cmd=init pmi_version=2 pmi_subversion=0", 1, "another PMI"),
        (b"mcmd=spawn\nnprocs=1", 1, "MPI_Comm_spawn"),
        (b"cmd=barrier_in\ncmd=barrier_in", 1, "broke the PMI protocol"),
        (b"cmd=put key=k", 1, "broke the PMI protocol"),
        (b"", 1, "broke the PMI protocol"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_abort_or_a_bad_request_fails_the_attempt_once(lines, code, explanation):
    world = World(2)
    world.ask(0, lines)
    [failure] = world.failures
    assert failure[0] == code and explanation in failure[1]


@pytest.mark.parametrize(("gone", "waiting"), [(0, 1), (0, 3), (2, 0), (2, 3)])
@pytest.mark.parametrize("exits_first", [True, False])
def test_a_barrier_that_can_never_complete_fails_the_attempt(gone, waiting, exits_first):
    world = World(2, 1, 1)
    steps = [
        partial(world.server_of[gone].on_success, gone),
        partial(world.ask, waiting, b"cmd=barrier_in"),
    ]
    for step in steps if exits_first else reversed(steps):
        assert not world.failures
        step()
        world.settle()
    assert set(world.failures) == {(1, f"rank {gone} exited while other ranks wait for it in MPI")}
