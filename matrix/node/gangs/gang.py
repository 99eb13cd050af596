"""A gang: the reservations on which this node, as their holder, runs one job's multi-node tasks.

A gang's cores pass straight to the holder's next task of the same job. Giving them up each time
would idle them while the next task claimed them back, one small task at a time.
"""

import itertools
from collections.abc import Callable

from msgspec.structs import replace

from matrix.model.launcher_messages import RankMap
from matrix.model.outcome import UNTOUCHED, FileStamps, Outcome, merged_caveats
from matrix.model.peer_messages import (
    AbortPiece,
    PieceEnded,
    PieceStarted,
    PieceToPiece,
    StartPiece,
    Unreserve,
)
from matrix.model.resources import CORES
from matrix.node.attempts.attempt import LiveAttempt
from matrix.node.attempts.attempts import Attempts
from matrix.node.gangs.search import Reserved
from matrix.node.queues.run_queue import RunQueue
from matrix.node.queues.run_queues import RunQueues
from matrix.node.state import NodeState
from matrix.peers import Peers

TIME_SLICE_S = 10.0
"""After this long a gang gives way, between two tasks, to waiting tasks of the same priority."""


class Gang:
    def __init__(
        self,
        peers: Peers,
        state: NodeState,
        queues: RunQueues,
        attempts: Attempts,
        queue: RunQueue,
        reserved: Reserved,
        on_released: Callable[["Gang"], None],
    ) -> None:
        self._peers = peers
        self._state = state
        self._queues = queues
        self._attempts = attempts
        self._queue = queue
        self._spec = queue.spec
        """Any override gives the queue another, and so ends the gang after its present task."""
        self._on_released = on_released
        self.number = reserved.gang
        pieces = [peers.piece_on(name, ranks) for name, ranks in reserved.pieces]
        self._rank_map = RankMap(pieces, 0, reserved.port)
        self.nodes = tuple(piece.node for piece in pieces)
        need = queue.spec.demand.need
        self.widths = tuple(need(p.ranks, peers.capacity_of(p.node))[CORES] for p in pieces)
        self.cpus = sum(self.widths)
        self.auto_bytes = 0
        self._departed: set[str] = set()
        self._formed_at = peers.clock.now
        self._has_sent_spec = False
        self._must_end = False
        self._attempt: LiveAttempt | None = None
        """From when its pieces are told to start until the last has ended."""
        self._endings: dict[int, PieceEnded] = {}
        """By piece, in the order in which they came."""
        queues.add_slots(queue, 1)

    def start_next(self) -> None:
        self._must_end |= self._queue.spec is not self._spec
        may_go_on = self._state.is_accepting and not self._must_end
        if attempts := self._attempts.begin(self._queue, 1, self) if may_go_on else []:
            self._attempts.launch_when_recorded(attempts, self._launch)
        else:
            self.release()

    def _launch(self, attempts: list[LiveAttempt]) -> None:
        if not attempts or self._departed:
            self._attempts.give_back(attempts)
            self.release()
            return
        [attempt] = attempts
        self._attempt, self._endings = attempt, {}
        spec = None if self._has_sent_spec else self._spec
        self._has_sent_spec = True
        for here, name in enumerate(self.nodes):
            piece = attempt.for_launcher(replace(self._rank_map, here=here))
            self._peers.send(name, StartPiece(self.number, piece, spec))

    def kill(self, attempt: int) -> None:
        if self._attempt is not None:
            self._abort_pieces()

    def on_started(self, started: PieceStarted) -> None:
        if self._attempt is not None:
            self._attempts.on_started(self._attempt, started.started, started.inputs)

    def on_forwarded(self, message: PieceToPiece) -> None:
        if message.target < len(self.nodes) and message.target not in self._endings:
            self._peers.send(self.nodes[message.target], replace(message, to_holder=False))

    def on_departures(self, names: list[str]) -> None:
        self._departed.update(names)
        self._must_end |= bool(names)
        for piece in map(self.nodes.index, names):
            if self._attempt is not None and piece not in self._endings:
                self.on_piece_ended(PieceEnded(self.number, piece, "lost", None, "outranked"))

    def on_piece_ended(self, ended: PieceEnded) -> None:
        is_first_failure = all(map(_succeeded, self._endings.values())) and not _succeeded(ended)
        self._endings[ended.piece] = ended
        is_due = self._peers.clock.now - self._formed_at >= TIME_SLICE_S
        self._must_end |= ended.pressure == "outranked" or (ended.pressure == "wanted" and is_due)
        if len(self._endings) == len(self.nodes):
            self._conclude()
            self.start_next()
        elif is_first_failure:
            self._abort_pieces()

    def release(self) -> None:
        for name in self.nodes:
            if name not in self._departed:
                self._peers.send(name, Unreserve(self.number))
        self._queues.add_slots(self._queue, -1)
        self._on_released(self)

    def _abort_pieces(self) -> None:
        for piece, name in enumerate(self.nodes):
            if piece not in self._endings and name not in self._departed:
                self._peers.send(name, AbortPiece(self.number))

    def _conclude(self) -> None:
        """The first piece that went wrong decides, as it probably made the others end."""
        attempt, self._attempt = self._attempt, None
        assert attempt is not None
        endings = list(self._endings.values())
        cause = next(itertools.filterfalse(_succeeded, endings), endings[0])
        outcomes = [o for _, ended in sorted(self._endings.items()) if (o := ended.outcome)]
        self._must_end |= not _succeeded(cause)
        # A rank fails as soon as its peer's node dies, long before that node is evicted.
        if any(ended.ending == "lost" for ended in endings):
            self._attempts.lose(attempt)
        elif not outcomes:
            self._attempts.give_back([attempt])
        else:
            merged = _merge(_blamed(cause.outcome or outcomes[0], outcomes[0]), outcomes)
            more_output = tuple((outcome.stdout, outcome.stderr) for outcome in outcomes[1:])
            end = self._attempts.finish if cause.ending == "finished" else self._attempts.interrupt
            end(attempt, merged, more_output)


def _succeeded(ended: PieceEnded) -> bool:
    return ended.ending == "finished" and ended.outcome is not None and not ended.outcome.reason


def _blamed(earliest: Outcome, first_piece: Outcome) -> Outcome:
    """Any rank's exception ends the first piece, and other ranks may crash of that sooner."""
    has_exception = first_piece.reason and first_piece.value
    return first_piece if has_exception and earliest.reason in ("exit", "signal") else earliest


def _merge(cause: Outcome, outcomes: list[Outcome]) -> Outcome:
    return Outcome(
        cause.reason,
        cause.exit_code,
        min(outcome.started for outcome in outcomes),
        max(outcome.ended for outcome in outcomes),
        max(outcome.max_rss_bytes or 0 for outcome in outcomes) or None,
        outcomes[0].stdout,
        outcomes[0].stderr,
        (cause if cause.reason else outcomes[0]).value,
        files=_merge_files(outcomes),
        caveats=merged_caveats([outcome.caveats for outcome in outcomes if outcome.caveats]),
        value_file=outcomes[0].value_file,
        log=outcomes[0].log,
    )


def _merge_files(outcomes: list[Outcome]) -> FileStamps | None:
    """Any piece may write an output. Of those that saw it written, the last to end knows best."""
    by_end = sorted(outcomes, key=lambda outcome: outcome.ended)
    if not (seen := [outcome.files for outcome in by_end if outcome.files]):
        return None
    written = {
        path: stamp for one in seen for path, stamp in one.outputs.items() if stamp > UNTOUCHED
    }
    return FileStamps((outcomes[0].files or seen[0]).inputs, seen[-1].outputs | written)
