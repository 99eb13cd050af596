"""Stands in for the daemons of several nodes: it forwards for pieces and aborts them together."""

import select
from collections.abc import Callable, Sequence
from pathlib import Path

from matrix.model.launcher_messages import Ended, FromPiece, Kill, Piece, RankMap
from matrix.model.outcome import Outcome
from matrix.model.resources import Demand, Launch
from tests.launcher.harness import PATIENCE_S, Daemon

PORT = 29517


class Task:
    """One attempt of a task with ranks. Its pieces start one by one, or all with `start`."""

    def __init__(
        self,
        daemons: Sequence[Daemon],
        ranks: Sequence[int],
        words: Sequence[str],
        *,
        launch: Launch = "rank",
        cpus: int = 1,
        memory_bytes: int = 0,
        slots: Sequence[dict] = (),
        **options,
    ) -> None:
        demand = Demand(ranks=sum(ranks), cpus=cpus, memory_bytes=memory_bytes, launch=launch)
        self.daemons = daemons[: len(ranks)]
        self.jobs = [daemon.define(*words, demand=demand, **options) for daemon in self.daemons]
        self.attempts: dict[int, int] = {}
        """By piece."""
        self.ended: dict[int, Ended] = {}
        """By piece, in the order of their ends."""
        self.forwarded = 0
        self._is_killed = False
        self._cpus = cpus
        self._slots = slots or [{}] * len(ranks)
        self._pieces = [Piece(d.name, "127.0.0.1", n) for d, n in zip(daemons, ranks, strict=False)]
        self._undelivered: list[tuple[int, int, bytes]] = []

    def start(self, *pieces: int) -> "Task":
        for piece in pieces or range(len(self._pieces)):
            self.attempts[piece] = self.daemons[piece].slot(
                self.jobs[piece],
                self._cpus * self._pieces[piece].ranks,
                rank_map=RankMap(self._pieces, piece, PORT),
                **self._slots[piece],
            )
        self._deliver()
        return self

    def kill(self) -> None:
        self._is_killed = True
        for piece, attempt in self.attempts.items():
            self.daemons[piece].send(Kill([attempt]))

    def until(self, condition: Callable[[], object]) -> None:
        for _ in range(PATIENCE_S * 1000):
            if condition():
                return
            ready, _, _ = select.select([daemon.socket for daemon in self.daemons], [], [], 0.001)
            for piece, daemon in enumerate(self.daemons):
                if daemon.socket in ready:
                    self._receive(piece)
        raise AssertionError(f"the condition never held: {self.ended}")

    def finish(self) -> list[Outcome]:
        self.until(lambda: len(self.ended) == len(self._pieces))
        return [self.ended[piece].outcome for piece in range(len(self._pieces))]

    def failure(self) -> Outcome:
        """The first failure that a piece came to by itself."""
        self.finish()
        return next(
            e.outcome for e in self.ended.values() if e.outcome.reason and not e.interrupted
        )

    def output(self) -> str:
        """The standard output of a task that must succeed."""
        outcomes = self.finish()
        assert not any(e.outcome.reason or e.interrupted for e in self.ended.values()), outcomes
        return b"".join(outcome.stdout for outcome in outcomes).decode()

    def _receive(self, piece: int) -> None:
        for report in self.daemons[piece].receive():
            if self.attempts.get(piece) in report.returned:
                assert self._is_killed, "only a Kill may overtake a start"
                self.ended[piece] = Ended(self.attempts[piece], Outcome(None, 0, 0, 0), True)
            for attempt, target, data in report.to_forward:
                assert len(data) < 1 << 20 and target != piece
                if attempt == self.attempts.get(piece):
                    self.forwarded += 1
                    self._undelivered.append((piece, target, data))
            self._deliver()
            for ended in report.ended:
                if ended.attempt == self.attempts.get(piece):
                    self.ended[piece] = ended
                    if ended.outcome.reason:
                        self.kill()

    def _deliver(self) -> None:
        messages, self._undelivered = self._undelivered, []
        for source, target, data in messages:
            if target in self.attempts:
                self.daemons[target].send(FromPiece(self.attempts[target], source, data))
            else:
                self._undelivered.append((source, target, data))


class Cluster:
    """Its launchers are started as they are needed, and share a working directory."""

    def __init__(self, start_daemon: Callable[..., Daemon], root: Path, scratch: Path) -> None:
        self.work = root / "work"
        self.work.mkdir()
        self.scratch = scratch
        self.prelude = ""
        self.daemons: list[Daemon] = []
        self._start_daemon = start_daemon

    def define(self, ranks: Sequence[int], *words: str, **options) -> Task:
        """`ranks` has the number for each piece."""
        prelude = f"export TMPDIR={self.scratch}\n{self.prelude}"
        for number in range(len(self.daemons), len(ranks)):
            self.daemons.append(self._start_daemon(name=f"n{number}", prelude=prelude))
        return Task(self.daemons, ranks, words, **options)

    def start(self, ranks: Sequence[int], *words: str, **options) -> Task:
        return self.define(ranks, *words, **options).start()
