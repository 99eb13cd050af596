"""Runs multi-node tasks on the cores that a search has found.

A gang's cores pass straight to the holder's next task of the same job. Giving them up each time
would idle them while the next task claimed them back, one small task at a time.
"""

import itertools
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from matrix.model.launcher_messages import RankMap
from matrix.model.outcome import Outcome
from matrix.model.peer_messages import (
    AbortPiece,
    ClaimReady,
    Offer,
    PieceEnded,
    PieceStarted,
    Relay,
    StartPiece,
    ToHolder,
    Unreserve,
)
from matrix.model.resources import CORES
from matrix.node.attempts.attempt import Run
from matrix.node.context import Context
from matrix.node.gangs.search import CoreSearch, Placement
from matrix.node.queues.run_queue import RunQueue

TENURE_S = 10.0
"""After this long a gang gives way, between two tasks, to waiting tasks of the same priority."""
MAX_SEARCHES = 8


class Gang:
    def __init__(
        self,
        context: Context,
        share: RunQueue,
        placement: Placement,
        on_end: Callable[["Gang"], None],
    ) -> None:
        self._context = context
        self._peers = context.peers
        self.share = share
        self.number = placement.gang
        self._on_end = on_end
        pieces = [self._peers.piece_on(name, ranks) for name, ranks in placement.pieces]
        self._rank_map = RankMap(pieces, 0, placement.port)
        self.nodes = tuple(piece.node for piece in pieces)
        capacities = [self._peers.capacity_of(name) for name in self.nodes]
        need = share.spec.demand.need
        self._widths = tuple(
            need(p.ranks, c)[CORES] for p, c in zip(pieces, capacities, strict=True)
        )
        self._departed: set[str] = set()
        self._formed_at = self._peers.clock.now
        self._is_new = True
        self._must_end = False
        self._run: Run | None = None
        self._endings: dict[int, PieceEnded] = {}
        """In the order in which they came."""
        context.shares.add_slots(share, 1)

    def start_next(self) -> None:
        context = self._context
        may_go_on = context.is_accepting and not self._must_end
        if runs := context.runs.begin(self.share, 1) if may_go_on else []:
            context.runs.clear(runs, self._launch)
        else:
            self.disband()

    def _launch(self, runs: list[Run]) -> None:
        if not runs or self._departed:
            for run in runs:
                self._context.runs.give_back(run)
            self.disband()
            return
        run = self._run = runs[0]
        run.nodes, run.kill = self.nodes, lambda _: self._abort()
        run.cpus, run.widths = sum(self._widths), self._widths
        self._endings = {}
        spec = self.share.spec if self._is_new else None
        self._is_new = False
        for here, name in enumerate(self.nodes):
            self._peers.send(
                name, StartPiece(self.number, run.attempt(replace(self._rank_map, here=here)), spec)
            )

    def on_started(self, started: PieceStarted) -> None:
        if self._run is not None:
            self._run.started = started.started

    def on_relay(self, relay: Relay) -> None:
        if relay.target < len(self.nodes) and relay.target not in self._endings:
            self._peers.send(self.nodes[relay.target], replace(relay, to_holder=False))

    def on_departures(self, names: list[str]) -> None:
        self._departed.update(names)
        self._must_end |= bool(names)
        for piece in map(self.nodes.index, names):
            if self._run is not None and piece not in self._endings:
                self.on_piece_ended(PieceEnded(self.number, piece, "lost", None, "outranked"))

    def on_piece_ended(self, ended: PieceEnded) -> None:
        was_well = all(map(_went_well, self._endings.values()))
        self._endings[ended.piece] = ended
        is_due = self._peers.clock.now - self._formed_at >= TENURE_S
        self._must_end |= ended.pressure == "outranked" or (ended.pressure == "wanted" and is_due)
        if len(self._endings) == len(self.nodes):
            self._conclude()
            self.start_next()
        elif was_well and not _went_well(ended):
            self._abort()

    def _abort(self) -> None:
        for piece, name in enumerate(self.nodes):
            if piece not in self._endings and name not in self._departed:
                self._peers.send(name, AbortPiece(self.number))

    def _conclude(self) -> None:
        """The first piece that went wrong decides; the others were probably ended by it."""
        runs, run, self._run = self._context.runs, self._run, None
        assert run is not None
        endings = list(self._endings.values())
        cause = next(itertools.filterfalse(_went_well, endings), endings[0])
        outcomes = [o for _, ended in sorted(self._endings.items()) if (o := ended.outcome)]
        self._must_end |= not _went_well(cause)
        # A rank fails as soon as its peer's node dies, long before that node is evicted.
        if any(ended.ending == "lost" for ended in endings):
            runs.lose(run)
        elif not outcomes:
            runs.give_back(run)
        else:
            merged = _merge(cause.outcome or outcomes[0], outcomes)
            more_output = tuple((outcome.stdout, outcome.stderr) for outcome in outcomes[1:])
            end = runs.finish if cause.ending == "finished" else runs.interrupt
            end(run, merged, more_output)

    def disband(self) -> None:
        for name in self.nodes:
            if name not in self._departed:
                self._peers.send(name, Unreserve(self.number))
        self._context.shares.add_slots(self.share, -1)
        self._on_end(self)


def _went_well(ended: PieceEnded) -> bool:
    return ended.ending == "finished" and ended.outcome is not None and not ended.outcome.reason


def _merge(cause: Outcome, outcomes: list[Outcome]) -> Outcome:
    return Outcome(
        cause.reason,
        cause.exit_code,
        min(outcome.started for outcome in outcomes),
        max(outcome.ended for outcome in outcomes),
        sum(outcome.max_rss_bytes or 0 for outcome in outcomes) or None,
        outcomes[0].stdout,
        outcomes[0].stderr,
    )


class Gangs:
    """Keeps one search going for each of the first few multi-node jobs in the queue."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._peers = context.peers
        self._numbers = itertools.count(1)
        self._gangs: dict[int, Gang] = {}
        self.searches: dict[RunQueue, CoreSearch] = {}
        self.free_cores: dict[str, int] = {}
        self._members = self._peers.view.members

    def on_view(self) -> None:
        before, self._members = self._members, self._peers.view.members
        gone = [m.name for m in before if not self._peers.view.has(m.name, m.incarnation)]
        for name in gone:
            self.free_cores.pop(name, None)
            for search in self.searches.values():
                search.on_departure(name)
        for gang in list(self._gangs.values()):
            gang.on_departures([name for name in gone if name in gang.nodes])

    def on_message(self, sender: str, message: ToHolder | Relay) -> None:
        gang = self._gangs.get(message.gang)
        search = next((s for s in self.searches.values() if s.gang == message.gang), None)
        match message:
            case Offer() if search:
                search.on_offer(sender, message)
            case ClaimReady() if search:
                search.on_vacant(sender)
            case PieceStarted() if gang:
                gang.on_started(message)
            case PieceEnded() if gang:
                gang.on_piece_ended(message)
            case Relay() if gang:
                gang.on_relay(message)

    def settle(self) -> None:
        context = self._context
        if not (self.searches or any(share.is_wide for share in context.shares.ready)):
            return
        wide = (
            share
            for share in context.shares.ready
            if share.is_wide
            and share.unplaceable_since is None
            and context.permits.startable(share) > 0
        )
        heads = {
            share: task_range
            for share in itertools.islice(wide, MAX_SEARCHES if context.is_accepting else 0)
            if (task_range := context.runs.next_range(share))
            and context.shares.inputs(share, task_range.chunk)
        }
        for share in [share for share in self.searches if share not in heads]:
            self.searches.pop(share).close()
        for share, task_range in heads.items():
            if share not in self.searches:
                on_found = partial(self._on_found, share)
                number = next(self._numbers)
                self.searches[share] = CoreSearch(
                    self._peers, number, share, task_range, self.free_cores, on_found
                )

    def _on_found(self, share: RunQueue, placement: Placement) -> None:
        del self.searches[share]
        is_permitted = self._context.permits.startable(share) > 0
        gang = self._gangs[placement.gang] = Gang(self._context, share, placement, self._on_end)
        if is_permitted:
            gang.start_next()
        else:
            gang.disband()

    def _on_end(self, gang: Gang) -> None:
        del self._gangs[gang.number]
        for name in gang.nodes:
            self.free_cores.pop(name, None)
