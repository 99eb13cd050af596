"""Grants a call before its parents are recorded, to the node that ran them.

Nothing here is stored. Such a call stays WAITING in the table although it has a holder, so if that
node dies with the parents' results, the call is simply waiting for them again. Its home learns from
reconciliation which waiting calls have holders, and until then must assume that any may.
"""

from collections.abc import Container, Iterable, Mapping

from msgspec.structs import replace

from matrix.home.assignment import nearest, with_input_files
from matrix.home.dependencies import Dependants
from matrix.model.peer_messages import Grant, RecordParents
from matrix.model.records import ChunkState, TaskRange
from matrix.model.states import Crashes, StateCode
from matrix.model.values import ValueFile
from matrix.peers import Peers


class PipelinedTasks:
    """Those of one chunk."""

    def __init__(self, peers: Peers, waiting: Dependants, fused: Mapping[int, int]) -> None:
        self._peers = peers
        self._waiting = waiting
        self._fused = fused
        self.parents = waiting.pipelined
        self._dependants: dict[int, list[int]] = {}
        for offset, parents in self.parents.items():
            for parent in parents:
                self._dependants.setdefault(parent, []).append(offset)
        self._known_in = 0
        """The number of the view of which the next three tell."""
        self._granted: set[int] = set()
        self._finished: dict[int, tuple[str, ValueFile | None]] = {}
        """By offset: the node that holds a parent's result, and its value file."""
        self._hurried: set[int] = set()
        self._suspects: set[int] = set()
        """See `on_recovered`."""

    @property
    def held(self) -> Container[int]:
        """The offsets of the waiting tasks that may have a holder."""
        return self._granted if self._is_reconciled else self.parents

    def under_way(self, state: ChunkState) -> set[int]:
        """Those that are `held`, and the fused calls to which a worker may have gone on.

        To cancel one of the latter would skip its dependants, which may be running already.
        """
        offsets = {at for at in self.parents if at in self.held}
        for parent, call in sorted(self._fused.items()):
            code = state.codes[parent]
            if code == StateCode.PROCESSING or (code == StateCode.WAITING and parent in offsets):
                offsets.add(call)
        return offsets

    @property
    def _is_reconciled(self) -> bool:
        return self._known_in == self._peers.view.number

    def on_reconciled(self, held: Iterable[TaskRange]) -> None:
        self._known_in, self._finished, self._hurried = self._peers.view.number, {}, set()
        self._granted = {offset for tasks in held for offset in range(tasks.start, tasks.stop)}

    def follow(self, earlier: "PipelinedTasks", state: ChunkState) -> None:
        """A retry has begun. The calls that it has not revived may still have their holders."""
        self._known_in, self._suspects = earlier._known_in, earlier._suspects
        generations = state.generations
        self._granted = {at for at in earlier._granted if generations.get(at) != state.generation}

    def on_recovered(self, ranges: Iterable[TaskRange]) -> None:
        """These may have been on a lost node, and so may their dependants, unknown to the table.

        One of those may have killed it. So they wait for records, and their starts are recorded.
        """
        crashed = (tasks for tasks in ranges if tasks.crashes is not Crashes.NONE)
        lost = {offset for tasks in crashed for offset in range(tasks.start, tasks.stop)}
        for offset, parents in sorted(self.parents.items()) if lost else ():
            if offset not in self._granted and not lost.isdisjoint(parents):
                lost.add(offset)
                self._suspects.add(offset)

    def with_crashes(self, ranges: list[TaskRange]) -> list[TaskRange]:
        if not self._suspects:
            return ranges
        return [
            replace(task, crashes=Crashes.RECOVERED) if task.start in self._suspects else task
            for tasks in ranges
            for task in tasks.tasks()
        ]

    def on_finished(
        self, node: str, files: Mapping[int, ValueFile | None], state: ChunkState
    ) -> None:
        self._finished |= {offset: (node, file) for offset, file in files.items()}
        self.advance({one for parent in files for one in self._dependants.get(parent, ())}, state)

    def advance(self, offsets: Iterable[int], state: ChunkState) -> None:
        """Each of these calls whose parents have all finished belongs with most of its input.

        It is granted if all its unrecorded parents are there. Otherwise the others are hurried.
        """
        job, chunk = self._waiting.chunk
        grants: dict[str, list[TaskRange]] = {}
        hurry: dict[str, list[int]] = {}
        for offset in sorted(offsets) if self._is_reconciled else ():
            is_free = offset not in self._granted and state.codes[offset] == StateCode.WAITING
            if not (is_free and self._waiting.is_held_up_only_by(offset, self._finished.keys())):
                continue
            holders, files = self._inputs_of(offset)
            target = nearest(files, offset, preferred=set(holders.values()))
            is_suspect = offset in self._suspects
            elsewhere = {at for at, node in holders.items() if is_suspect or node != target}
            if not elsewhere:
                self._granted.add(offset)
                history = state.generations.get(offset, 0), state.attempts.get(offset, 0)
                spec_id = state.spec_id_at(offset)
                task = TaskRange(chunk, offset, offset + 1, *history, spec_id=spec_id)
                grants.setdefault(target, []).append(with_input_files(task, files))
            for parent in sorted(elsewhere - self._hurried):
                hurry.setdefault(holders[parent], []).append(parent)
            self._hurried |= elsewhere
        for node, tasks in grants.items():
            self._peers.send(node, Grant({job: tasks}))
        for node, parents in hurry.items():
            self._peers.send(node, RecordParents(job, chunk, parents))

    def _inputs_of(self, offset: int) -> tuple[dict[int, str], list[ValueFile]]:
        """The holder of each unrecorded parent, and the files of all its parents."""
        holders, files = {}, list(self._waiting.input_files.get(offset, ()))
        for parent in sorted(self._waiting.unrecorded[offset]):
            holders[parent], file = self._finished[parent]
            files += [file] if file and file.size else []
        return holders, files
