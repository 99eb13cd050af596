"""Sends what the program has changed in its modules, and tells of changes that come too late."""

import contextlib
import copy
import operator
import time
from collections.abc import Iterator
from typing import Any

from matrix.client.log import log
from matrix.futures.namespace import script_globals
from matrix.futures.pickles import Pickled
from matrix.futures.script.call_pickler import CallPickler, referring_to
from matrix.futures.script.changes import ABSENT, ChangedGlobals, is_watched, value_at
from matrix.futures.script.inherited import NOT_SENT, Inherited
from matrix.futures.script.literals import is_same
from matrix.futures.script.writes import GlobalPath, Text
from matrix.futures.submit.serialize import Packer
from matrix.futures.sweeper import Handle
from matrix.futures.wire import ATOMS, Assignment

MAX_GLOBAL_BYTES = 64 << 20
_WATCHED_BYTES = 64 * 1024
_CHECKING_S, _CHECKING_SHARE = 0.02, 0.002
"""Looking for later changes may take this long at a stretch, and this share of the time."""


class ModuleGlobals:
    """The globals of the user's modules, as the workers of one spec have them."""

    def __init__(self, packer: Packer, handles: list[Handle], warned: set[GlobalPath]) -> None:
        self._packer, self._handles, self._warned = packer, handles, warned
        self.assignments: dict[str, list[Assignment]] = {}
        """By the module after whose import they are made."""
        self._texts: dict[str, Text] = {}
        self._sent: dict[GlobalPath, object] = {}
        self._owners: list[tuple[GlobalPath, Any, dict[str, Any]]] = []
        """Each module and class, its attributes, and a copy of them."""
        self._states: list[tuple[GlobalPath, object, bytes]] = []
        self._allowance, self._checked = _CHECKING_S, 0.0

    def take(self, texts: dict[str, Text], inherited: Inherited | None) -> None:
        """Adds the modules that are new, as they are now, and notes what workers will see."""
        if not (new := [name for name in texts if name not in self._texts]):
            return
        self._texts |= texts
        changes = ChangedGlobals(self._texts, new, list(self._sent))
        with referring_to(changes.untouched()):
            sent = {target: self._send(target, changes) for target in changes.found}
        seen = changes.literals | sent
        owners = self._watch(new, seen)
        if inherited:
            self._keep(owners, seen, inherited)

    def _value(self, target: GlobalPath) -> Any:
        return value_at(self._texts, target)

    def _send(self, target: GlobalPath, changes: ChangedGlobals) -> object:
        """Returns the value, or NOT_SENT."""
        value = self._value(target)
        try:
            _pickled(value, MAX_GLOBAL_BYTES)
            stored = self._packer.value(value, self._handles)
        except Exception as error:
            if target not in self._warned:
                self._warned.add(target)
                message = "matrix: tasks get %s as its module makes it, and not as it is here: %s."
                log.warning(f"{message} Set it in an initializer.", str(target), error)
            return NOT_SENT
        self._sent[target] = value
        # A module that writes to it would otherwise do so for a second time.
        for module in {target.module, *changes.writers_of(target)}:
            assignment = Assignment(*target, not changes.found[target], stored)
            self.assignments.setdefault(module, []).append(assignment)
        return value

    def _watch(self, new: list[str], seen: dict[GlobalPath, Any]) -> dict[GlobalPath, Any]:
        """Returns the attributes of the modules, and of the classes that have any of `seen`."""
        owners = {GlobalPath(name, ()): self._texts[name].scope for name in new}
        for target, value in seen.items():
            if value is not NOT_SENT and type(live := self._value(target)) not in ATOMS:
                with contextlib.suppress(Exception):
                    self._states.append((target, live, _pickled(live, _WATCHED_BYTES)))
            outer = GlobalPath(target.module, target.path[:-1])
            if outer.path and issubclass(type(owner := self._value(outer)), type):
                owners[outer] = vars(owner)
        self._owners += [(target, live, dict(live)) for target, live in owners.items()]
        return owners

    def _keep(
        self, owners: dict[GlobalPath, Any], seen: dict[GlobalPath, Any], inherited: Inherited
    ) -> None:
        copies = {target: {} if target.path else dict(live) for target, live in owners.items()}
        memo: dict[int, Any] = {id(NOT_SENT): NOT_SENT}
        for (module, path), value in seen.items():
            with contextlib.suppress(Exception):
                value = copy.deepcopy(value, memo)
            copies.get(GlobalPath(module, path[:-1]), {})[path[-1]] = value
            if (module, path) in self._sent:
                inherited.assigned.setdefault(module, {})[path] = value
                for name in self._packer.globals.names_used_by(
                    self._sent[GlobalPath(module, path)]
                ):
                    with contextlib.suppress(Exception):
                        inherited.script[name] = copy.deepcopy(script_globals()[name], memo)
        for target, attributes in copies.items():
            inherited.keep(self._value(target) if target.path else owners[target], attributes)

    def warn_of_changes(self) -> None:
        """Warns only once. It looks less often if looking would slow the program."""
        if not self._owners:
            return
        start = time.monotonic()
        earned = (start - self._checked) * _CHECKING_SHARE
        self._allowance, self._checked = min(_CHECKING_S, self._allowance + earned), start
        if self._allowance > 0:
            used = time.thread_time()
            if target := next(self._changes(), None):
                self._owners = []
                log.warning(
                    "matrix: this program has changed %s, but tasks still get its old value. For "
                    "later tasks to follow, call the executor's restart_workers().",
                    str(target),
                )
            self._allowance -= time.thread_time() - used

    def _changes(self) -> Iterator[GlobalPath]:
        for (module, path), live, before in self._owners:
            now = dict(live)
            if len(now) != len(before) or not all(map(operator.is_, now.values(), before.values())):
                for name, value in now.items():
                    old = before.get(name, ABSENT)
                    is_kept = old is value or (type(value) in ATOMS and is_same(value, old))
                    if not is_kept and is_watched(name, value):
                        yield GlobalPath(module, (*path, name))
        for target, value, state in self._states:
            with contextlib.suppress(Exception):
                if _pickled(value, _WATCHED_BYTES) == state:
                    continue
            yield target


def _pickled(value: object, limit: int) -> bytes:
    """Empty if it is too large to watch. Raises if it cannot be sent."""
    CallPickler(pickled := Pickled(has_files=False, limit=limit)).dump(value)
    return b"".join(pickled.stream) if pickled.size <= _WATCHED_BYTES else b""
