"""A job's value files on the nodes' own disks, where no directory is shared."""

import errno
import fcntl
import math
import os
import random
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from matrix.client.log import log
from matrix.client.session import Deadline, Session
from matrix.cluster.diagnosis import Stopped
from matrix.cluster.recovery.private_parts import fetch_private_parts
from matrix.daemon.values import messages as m
from matrix.daemon.values.arrivals import open_to_extend, require_room, sync_open
from matrix.daemon.values.copies import MAX_REFUSALS
from matrix.daemon.values.folder import partial_copy, sync_value
from matrix.daemon.values.placement import COPIES, Placement, ValueNode
from matrix.daemon.values.transfers import GivenUp, Transfers
from matrix.formats.wording import first_few
from matrix.model.errors import ClusterError
from matrix.model.values import CLIENT, ValueFile
from zht.client.connection import ConnectionClosed

SILENCE_S = 2.0
"""Then a reader turns to the next node. It loses nothing by that, and may come back."""


class RemoteValues:
    def __init__(self, session: Session, job: int) -> None:
        self._session = session
        self._job = job
        self._transfers = Transfers(session.directory.key())
        weakref.finalize(self, self._transfers.close)
        self._placed = session.view.number, Placement(session.view)
        self._silent: set[str] = set()
        """The nodes that did not answer the last read. They are asked last."""

    def push(self, file: ValueFile, path: Path) -> None:
        """Returns when its custodians in one view have it. They answer for it in later views."""
        holders: set[str] = set()
        refusals: dict[str, str] = {}
        while True:
            view, placement = self._placement()
            custodians = placement.custodians(file, without=refusals)
            lacking = [node for node in custodians if node.name not in holders]
            wanted = min(COPIES, len(placement.custodians(file)))
            if len(custodians) < wanted or (lacking and len(refusals) >= MAX_REFUSALS):
                raise OSError(f"a large argument could not be kept: {'; '.join(refusals.values())}")
            if not lacking:
                return
            node, offer = lacking[0], m.WriteBlock(self._job, file, 0, CLIENT, view)
            watch = partial(self._watch_custodian, node, Deadline(self._session))
            with suppress(GivenUp):
                match self._transfers.send(node.address, offer, path, watch):
                    case m.DiskFailed(reason):
                        refusals[node.name] = f"{node} could not take a copy: {reason}"
                    case m.Removed():
                        return
                    case None:
                        holders.add(node.name)

    def fetch(self, file: ValueFile, path: Path) -> bool:
        """Copy it to `path`, unless another process here does. False if no node has it."""
        try:
            self._check()
            return self._fetch(file, path)
        except Stopped:
            fetch_private_parts(self._session.epoch)  # The nodes' files come home with their parts.
            return path.exists()

    def remove(self, files: list[ValueFile] | None) -> None:
        """All nodes are told, as any may have fetched a copy."""
        step = m.FILES_PER_REMOVAL
        batches = (
            [None] if files is None else [files[n : n + step] for n in range(0, len(files), step)]
        )
        nodes = {node.address: node for node in self._placement()[1].nodes.values()}
        watches = {address: partial(self._watch, node) for address, node in nodes.items()}
        with suppress(ClusterError):  # The nodes' files go with their parts.
            for batch in batches:
                for address in self._transfers.remove(m.RemoveValues(self._job, batch), watches):
                    del watches[address]
            members = self._session.view.by_name
            silent = [str(n) for at, n in nodes.items() if at not in watches and n.name in members]
            if silent and files is None:
                log.warning(
                    "matrix: these nodes did not answer, and may still have large values of job "
                    "%d: %s. `matrix forget %d` deletes them.",
                    *(self._job, first_few(silent), self._job),
                )

    def _fetch(self, file: ValueFile, path: Path) -> bool:
        scratch = partial_copy(path)
        with _sole_writer(scratch) as target:
            try:
                if not path.exists():
                    require_room(path, file.size - target.tell())
                    if not self._read(file, target):
                        return False
                    target.flush()
                    if file.is_durable:  # This host's node may later take it for a copy to keep.
                        sync_open(target)
                    with suppress(FileNotFoundError):  # It has been removed meanwhile.
                        scratch.replace(path)
                        if file.is_durable:
                            sync_value(path)
            finally:
                if _is_at(target, scratch):
                    scratch.unlink(missing_ok=True)
        return path.exists()

    def _read(self, file: ValueFile, target: BinaryIO) -> bool:
        """A node never gives up a copy, so the file is gone if no member of a view has it."""
        deadline, reached = Deadline(self._session), target.tell()
        while True:
            placement, silent, failures = self._placement()[1], [], []
            for node in self._sources(placement, file):
                watch = partial(self._watch, node, limit_s=SILENCE_S)
                try:
                    ending = self._transfers.fetch(node.address, self._job, file, target, watch)
                except GivenUp:
                    self._silent.add(node.name)
                    silent.append(f"{node} ({node.address})")
                    continue
                self._silent.discard(node.name)
                if ending is None or isinstance(ending, m.Removed):
                    return ending is None
                if isinstance(ending, m.DiskFailed):
                    failures.append(f"{node} cannot read {file.name}: {ending.reason}")
            self._session.refresh_view()
            if target.tell() > reached or self._placement()[1].nodes != placement.nodes:
                deadline, reached = Deadline(self._session), target.tell()
            elif not silent:
                if failures:
                    raise OSError(errno.EIO, "; ".join(failures))
                return False
            elif deadline.has_passed():
                raise ClusterError(f"a large value is out of reach on {first_few(silent)}")

    def _sources(self, placement: Placement, file: ValueFile) -> list[ValueNode]:
        """The custodians come first, in any order, so that they share the readers."""
        custodians = placement.custodians(file)
        random.SystemRandom().shuffle(custodians)  # The user's own generator may be seeded.
        nodes = dict.fromkeys([*custodians, *placement.ranking(file)])
        return sorted(nodes, key=lambda node: node.name in self._silent)

    def _placement(self) -> tuple[int, Placement]:
        placed, view = self._placed, self._session.view
        if placed[0] != view.number:
            placed = self._placed = view.number, Placement(view)
        return placed

    def _check(self) -> None:
        try:
            self._session.check()
        except ConnectionClosed:
            raise ClusterError("the nodes' large values are out of reach after a close") from None

    def _watch(self, node: ValueNode, silent_s: float, limit_s: float = math.inf) -> None:
        self._check()
        if silent_s > limit_s or node.name not in self._session.view.by_name:
            raise GivenUp

    def _watch_custodian(self, node: ValueNode, deadline: Deadline, silent_s: float) -> None:
        self._watch(node, silent_s)
        if self._placement()[1].nodes.get(node.name) != node:  # It has begun to drain.
            raise GivenUp
        if deadline.has_passed() and silent_s > self._session.patience_s:
            raise ClusterError(f"{node} does not take large values at {node.address}")


@contextmanager
def _sole_writer(path: Path) -> Iterator[BinaryIO]:
    """Waits for any other writer. That has a deadline, and one that is killed leaves its bytes."""
    while True:
        with open_to_extend(path) as file:
            with suppress(OSError):  # Where there are no locks, each reader fetches for itself.
                fcntl.flock(file, fcntl.LOCK_EX)
            if _is_at(file, path):
                file.seek(0, os.SEEK_END)
                yield file
                return


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False
