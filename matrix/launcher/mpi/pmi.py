"""One piece's PMI-1 server, without I/O. The wire protocol is that of Flux RFC 13.

Every piece answers `get` from its own copy of the keys. A barrier gathers the new keys at piece 0
and spreads them from there, since PMI only promises that a key is visible after the next barrier.
"""

import re
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

from matrix.launcher.errors import printable
from matrix.launcher.mpi import layout
from matrix.launcher.mpi.piece_messages import Barrier, Gone, PieceMessage, Puts
from matrix.model.launcher_messages import RankMap

KEY_BYTES = 256
VALUE_BYTES = 1024
LINE_BYTES = 4096
STORE_BYTES = 64 * 1024 * 1024
"""The most that all of an attempt's ranks may put. Each piece may use its ranks' part of it."""
_ENTRY_OVERHEAD_BYTES = 128
_PAIRS_PER_MESSAGE = 512
"""Keeps a message of the longest keys and values under 1 MiB."""

_FIELD = re.compile(rb"(?<!\S)(?:value=(.*)|(\w+)=(\S*))")
"""A value may contain spaces, and runs to the end of the line."""
_UNSUPPORTED = {
    b"publish_name": b"publish_result",
    b"unpublish_name": b"unpublish_result",
    b"lookup_name": b"lookup_result",
}


class PmiCallbacks(NamedTuple):
    reply: Callable[[int, bytes], None]
    """Send an answer to a rank of this piece."""
    send: Callable[[int, PieceMessage], None]
    """Send a message to another piece."""
    fail: Callable[[int, str], None]
    """End the attempt with this exit code and explanation."""


class PmiServer:
    def __init__(self, rank_map: RankMap, name: bytes, callbacks: PmiCallbacks) -> None:
        """`name` is the same on every piece, and differs between attempts on the same hosts."""
        self._name = name
        self._callbacks = callbacks
        self._size = layout.size(rank_map)
        self._ranks = layout.local_ranks(rank_map)
        self._is_root = rank_map.here == 0
        self._neighbours = range(1, len(rank_map.pieces)) if self._is_root else range(1)
        self._room_bytes = STORE_BYTES * len(self._ranks) // self._size
        self._store = {b"PMI_process_mapping": process_mapping(rank_map)}
        self._unpublished: dict[bytes, bytes] = {}
        self._unread = dict.fromkeys(self._ranks, b"")
        self._initialized: set[int] = set()
        self.is_used = False
        """Whether a rank of this piece has sent `init`."""
        self._waiting: set[int] = set()
        self._waiting_pieces: set[int] = set()
        self._gone: int | None = None
        self._failed = False

    def on_data(self, rank: int, data: bytes) -> None:
        *lines, rest = (self._unread[rank] + data).split(b"\n")
        self._unread[rank] = rest[: LINE_BYTES + 1]
        for line in lines:
            if not self._failed:
                self._on_line(rank, line)
        if len(rest) > LINE_BYTES:
            self._refuse(rank, rest)

    def on_success(self, rank: int) -> None:
        """Note that a rank has exited with status 0, and all that it sent has been read."""
        if rank in self._initialized and self._size > 1:
            # The others may be waiting for it inside MPI, where no barrier of ours would show it.
            self._fail(1, f"rank {rank} exited without calling MPI_Finalize")
        else:
            self._on_gone(rank, source=None)

    def on_message(self, piece: int, message: PieceMessage) -> None:
        match message:
            case Puts(pairs):
                self._store |= pairs
                if self._is_root:
                    self._unpublished |= pairs
            case Barrier() if self._is_root:
                self._waiting_pieces.add(piece)
                self._advance()
            case Barrier():
                self._leave_barrier()
            case Gone(rank):
                self._on_gone(rank, source=piece)
            case _:
                raise AssertionError(message)

    def _on_line(self, rank: int, line: bytes) -> None:
        fields = {name or b"value": word or value for value, name, word in _FIELD.findall(line)}
        command = fields.get(b"cmd")
        if command == b"abort":
            code = fields.get(b"exitcode", b"")
            status = int(code) % 256 if re.fullmatch(rb"-?\d{1,10}", code) else 0
            self._fail(status or 1, f"rank {rank} called MPI_Abort")
        elif fields.get(b"mcmd") == b"spawn":
            self._fail(1, f"rank {rank} called MPI_Comm_spawn, which needs a start through mpiexec")
        elif rank in self._waiting or len(line) > LINE_BYTES:
            self._refuse(rank, line)
        elif command == b"init":
            self._init(rank, fields.get(b"pmi_version"))
        elif command == b"barrier_in":
            self._waiting.add(rank)
            self._advance()
        elif answer := self._answer(rank, command, fields):
            self._callbacks.reply(rank, b"cmd=%b\n" % answer)
        else:
            self._refuse(rank, line)

    def _init(self, rank: int, version: bytes | None) -> None:
        if version != b"1":
            self._fail(1, f"rank {rank} needs another PMI than version 1: run it through mpiexec")
        elif rank in self._initialized and self._size > 1:
            self._fail(1, f"rank {rank} started a second MPI program: run each through mpiexec")
        else:
            self._initialized.add(rank)
            self.is_used = True
            self._callbacks.reply(
                rank, b"cmd=response_to_init rc=0 pmi_version=1 pmi_subversion=1\n"
            )

    def _answer(self, rank: int, command: bytes | None, fields: dict[bytes, bytes]) -> bytes | None:
        match command:
            case b"get_maxes":
                limits = (KEY_BYTES, KEY_BYTES, VALUE_BYTES)
                return b"maxes rc=0 kvsname_max=%d keylen_max=%d vallen_max=%d" % limits
            case b"get_appnum":
                return b"appnum rc=0 appnum=0"
            case b"get_universe_size":
                return b"universe_size rc=0 size=%d" % self._size
            case b"get_my_kvsname":
                return b"my_kvsname rc=0 kvsname=" + self._name
            case b"put" if b"key" in fields and b"value" in fields:
                stored = self._put(fields[b"key"], fields[b"value"])
                return b"put_result rc=0" if stored else b"put_result rc=-1 msg=too_large"
            case b"get" if b"key" in fields:
                value = self._store.get(fields[b"key"])
                if value is None:
                    return b"get_result rc=-1 msg=key_not_found"
                return b"get_result rc=0 value=" + value
            case b"finalize":
                self._initialized.discard(rank)
                return b"finalize_ack rc=0"
            case bytes() if command in _UNSUPPORTED:
                return _UNSUPPORTED[command] + b" rc=-1 msg=unsupported"
        return None

    def _put(self, key: bytes, value: bytes) -> bool:
        cost = len(key) + len(value) + _ENTRY_OVERHEAD_BYTES
        if len(key) > KEY_BYTES or len(value) > VALUE_BYTES or cost > self._room_bytes:
            return False
        self._room_bytes -= cost
        self._store[key] = self._unpublished[key] = value
        return True

    def _advance(self) -> None:
        """Complete the barrier if it can be, after a rank or a piece has entered it."""
        self._check_for_deadlock()
        if len(self._waiting) < len(self._ranks):
            return
        if self._is_root and len(self._waiting_pieces) < len(self._neighbours):
            return
        messages: list[PieceMessage] = [*_batches(self._unpublished), Barrier()]
        self._unpublished = {}
        for piece in self._neighbours:
            for message in messages:
                self._callbacks.send(piece, message)
        if self._is_root:
            self._waiting_pieces.clear()
            self._leave_barrier()

    def _leave_barrier(self) -> None:
        waiting, self._waiting = self._waiting, set()
        for rank in sorted(waiting):
            self._callbacks.reply(rank, b"cmd=barrier_out rc=0\n")

    def _on_gone(self, rank: int, source: int | None) -> None:
        """Tell every piece now that a rank has exited: piece 0 may have ended by the next barrier.

        Gone never overtakes the end of a barrier that the rank took part in: piece 0 sent that end
        to every piece before the rank could leave.
        """
        if self._gone is None:
            self._gone = rank
            for piece in self._neighbours:
                if piece != source:
                    self._callbacks.send(piece, Gone(rank))
            self._check_for_deadlock()

    def _check_for_deadlock(self) -> None:
        if self._gone is not None and (self._waiting or self._waiting_pieces):
            self._fail(1, f"rank {self._gone} exited while other ranks wait for it in MPI")

    def _refuse(self, rank: int, line: bytes) -> None:
        self._fail(1, f"rank {rank} broke the PMI protocol with {printable(line)}")

    def _fail(self, exit_code: int, explanation: str) -> None:
        if not self._failed:
            self._failed = True
            self._callbacks.fail(exit_code, explanation)


def process_mapping(rank_map: RankMap) -> bytes:
    """Which ranks share a node, as (first node, nodes, ranks on each). Empty means unknown."""
    blocks, node = [], 0
    for ranks, alike in groupby(piece.ranks for piece in rank_map.pieces):
        nodes = len(list(alike))
        blocks.append(b"(%d,%d,%d)" % (node, nodes, ranks))
        node += nodes
    mapping = b"(vector,%b)" % b",".join(blocks)
    return mapping if len(mapping) < VALUE_BYTES else b""


def _batches(pairs: dict[bytes, bytes]) -> Iterator[Puts]:
    items = list(pairs.items())
    for start in range(0, len(items), _PAIRS_PER_MESSAGE):
        yield Puts(dict(items[start : start + _PAIRS_PER_MESSAGE]))
