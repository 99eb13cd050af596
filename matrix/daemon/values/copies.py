"""Decides which of a node's value files must be copied where. It does no I/O.

A node *keeps* the files that it was started with or asked to persist, and those of which it has
accepted a copy. It answers for each being on its custodians, in every view. Other files in its
folders are not its concern: they may be half written, or be copies that a worker has fetched.

- The sender of a copy answers for the file in the sender's view. So the receiver looks at once
  only if its own view is later.
- A node that is draining refuses copies from earlier views, as it may have said that it is done.
- A copy is deleted only with all the others. A node that has a file has it for as long as it lives.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from matrix.daemon.values.placement import Placement, ValueNode
from matrix.model.values import Persist, ValueFile
from zht.view import View

MAX_REFUSALS = 3
"""After so many nodes have failed to take a file, no more are asked until the members change."""
REMEMBERED_REMOVALS = 65536
"""A copy that arrives even later stays until its job closes."""


class Copy(NamedTuple):
    """Its end goes to `on_copied`, `on_refused`, `on_missing` or `remove`."""

    job: int
    file: ValueFile
    to: ValueNode
    is_urgent: bool
    """A result waits for it."""


class Delete(NamedTuple):
    job: int
    files: list[ValueFile] | None
    """None is the job's whole folder."""


class Persisted(NamedTuple):
    order: int
    errors: dict[str, str]


class Repaired(NamedTuple):
    view: int
    errors: list[str]
    """One for each file of which no other node would take a copy."""


Action = Copy | Delete | Persisted | Repaired


@dataclass
class _Order:
    id: int
    left: int
    errors: dict[str, str] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class _Kept:
    job: int
    file: ValueFile
    present_on: set[str]
    """The nodes that are known to have it."""
    sending: frozenset[str] = frozenset()
    refusals: dict[str, str] = field(default_factory=dict)
    order: _Order | None = None


class Copies:
    """It lasts through all of a node's incarnations, as the node's disk does."""

    def __init__(self, me: str) -> None:
        self._me = me
        self.view = 0
        self._placement: Placement | None = None
        """None while this node is not a member."""
        self._kept: dict[int, dict[ValueFile, _Kept]] = {}
        self._unsettled: set[_Kept] = set()
        self._repair: int | None = None
        self._repair_errors: list[str] = []
        self._closed_jobs: set[int] = set()
        self._removed: OrderedDict[ValueFile, None] = OrderedDict()
        self._actions: list[Action] = []

    def take_actions(self) -> list[Action]:
        if self._repair is not None and not self._unsettled:
            self._actions.append(Repaired(self._repair, self._repair_errors))
            self._repair, self._repair_errors = None, []
        actions, self._actions = self._actions, []
        return actions

    # From the node.

    def on_view(self, view: View) -> None:
        self.view, before = view.number, self._placement
        placement = Placement(view) if self._me in view.by_name else None
        if not (before and placement and before.nodes == placement.nodes):
            self._placement = placement
            for kept in self._all_kept():
                kept.refusals.clear()
                if placement is None:  # It will miss removals, and learn of them by its offers.
                    kept.present_on = {self._me}
                self._review(kept)

    def forget_orders(self) -> None:
        """The incarnation that gave them has ended."""
        self._repair = None
        for kept in self._unsettled:
            kept.order = None

    def persist(self, order: Persist) -> None:
        files = {file for file in order.files if not self.is_removed(order.job, file)}
        if late := [file for file in order.files if file not in files]:
            self._actions.append(Delete(order.job, late))
        if not files:
            self._actions.append(Persisted(order.id, {}))
        waiting = _Order(order.id, len(files))
        for file in order.files:
            if file in files:
                kept = self._keep(order.job, file)
                kept.order = waiting
                self._review(kept)

    def inherit(self, job: int, files: list[ValueFile]) -> None:
        """The node has been started with these files of an earlier epoch."""
        for file in files:
            self._review(self._keep(job, file))

    def repair(self, view: int) -> None:
        """`on_view` has begun the work. Only the latest view gets an answer."""
        self._repair = view

    # From other nodes, and clients.

    def is_removed(self, job: int, file: ValueFile) -> bool:
        return self.is_closed(job) or file in self._removed

    def is_closed(self, job: int) -> bool:
        return job in self._closed_jobs

    def accepts_from(self, view: int) -> bool:
        stays = self._placement is not None and not self._placement.nodes[self._me].is_draining
        return stays or view > self.view

    def on_received(self, job: int, file: ValueFile, sender: str, view: int) -> None:
        kept = self._keep(job, file)
        kept.present_on.add(sender)
        if view < self.view or kept.sending:
            self._review(kept)

    def remove(self, job: int, files: list[ValueFile] | None) -> None:
        """Nobody needs these files, or any of the job's, ever again."""
        if files is None:
            self._closed_jobs.add(job)
        else:
            self._removed.update(dict.fromkeys(files))
            while len(self._removed) > REMEMBERED_REMOVALS:
                self._removed.popitem(last=False)
        for file in list(self._kept.get(job, ())) if files is None else files:
            self._drop(job, file, None)
        self._actions.append(Delete(job, files))

    # About a `Copy`.

    def is_wanted(self, copy: Copy) -> bool:
        kept = self._find(copy)
        return kept is not None and copy.to.name in kept.sending

    def on_copied(self, copy: Copy) -> None:
        if kept := self._find(copy):
            kept.present_on.add(copy.to.name)
            if kept.sending:
                self._review(kept)

    def on_refused(self, copy: Copy, reason: str) -> None:
        if (kept := self._find(copy)) and copy.to.name in kept.sending:
            kept.refusals[copy.to.name] = f"{copy.to} could not take a copy: {reason}"
            self._review(kept)

    def on_missing(self, copy: Copy, error: str) -> None:
        self._drop(copy.job, copy.file, error)

    def _find(self, copy: Copy) -> _Kept | None:
        return self._kept.get(copy.job, {}).get(copy.file)

    def _all_kept(self) -> Iterable[_Kept]:
        return (kept for files in self._kept.values() for kept in files.values())

    def _keep(self, job: int, file: ValueFile) -> _Kept:
        return self._kept.setdefault(job, {}).setdefault(file, _Kept(job, file, {self._me}))

    def _drop(self, job: int, file: ValueFile, error: str | None) -> None:
        if kept := self._kept.get(job, {}).pop(file, None):
            self._settle(kept, error)
            if not self._kept[job]:
                del self._kept[job]

    def _review(self, kept: _Kept) -> None:
        """Start the copies that the file lacks, and give up those that it no longer needs."""
        self._unsettled.add(kept)
        if self._placement is None:
            kept.sending = frozenset()
            return
        custodians = self._placement.custodians(kept.file, without=kept.refusals)
        if len(kept.refusals) >= MAX_REFUSALS:
            custodians = [
                node for node in custodians if node.name in {*kept.present_on, *kept.sending}
            ]
        lacking = [node for node in custodians if node.name not in kept.present_on]
        for node in lacking:
            if node.name not in kept.sending:
                self._actions.append(Copy(kept.job, kept.file, node, kept.order is not None))
        kept.sending = frozenset(node.name for node in lacking)
        if not lacking:
            is_alone = all(node.name == self._me for node in custodians)
            error = "; ".join(kept.refusals.values()) if is_alone else None
            if error and kept.order is None:
                self._repair_errors.append(error)
            self._settle(kept, error)

    def _settle(self, kept: _Kept, error: str | None) -> None:
        self._unsettled.discard(kept)
        order, kept.order = kept.order, None
        if order is not None:
            if error:
                order.errors[kept.file.name] = error
                self._drop(kept.job, kept.file, None)
            order.left -= 1
            if not order.left:
                self._actions.append(Persisted(order.id, order.errors))
