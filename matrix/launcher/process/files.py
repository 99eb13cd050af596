"""Looks at an attempt's inputs and outputs, before and after it runs. Only threads call this."""

import glob
import time
from collections.abc import Callable

from matrix.formats.stamps import Stamper
from matrix.launcher.errors import LaunchError, printable
from matrix.launcher.loop import clock
from matrix.launcher.threads import waiting_to
from matrix.model.job import JobSpec
from matrix.model.launcher_messages import Attempt
from matrix.model.outcome import MISSING, UNTOUCHED, FileStamps, Stamps
from matrix.model.paths import FileQuery, absolute, input_query, paths_of, shown
from matrix.model.pattern import Pattern

LATE_S = 5.0
"""How long a file that another host wrote may take to show here."""
TICK_S = 1.0
"""Some file systems keep their times in whole seconds."""


class TaskFiles:
    def __init__(self, spec: JobSpec, attempt: Attempt, cluster_dir: bytes) -> None:
        task = attempt.index, attempt.values
        self._directory, self._cluster_dir = spec.directory, cluster_dir
        self._inputs, self._outputs = paths_of(spec.inputs, *task), paths_of(spec.outputs, *task)
        streams = [to for to in (spec.stdout, spec.stderr) if isinstance(to, Pattern)]
        exempt = {*self._inputs, *map(glob.escape, paths_of(streams, *task))}
        self._to_write = [] if spec.restartable else [p for p in self._outputs if p not in exempt]
        """The outputs that count only if this attempt writes them, as an earlier may have begun."""
        self._is_retry = attempt.number > 1
        self._before: Stamps = {}
        self.inputs: Stamps | None = None
        self.stamps: FileStamps | None = None

    def before_start(self, check: Callable[[], None]) -> None:
        """`check` raises once the attempt has been withdrawn."""
        inputs = self._await(self._inputs, self._stamp_input, check)
        for path, stamp in inputs.items():
            if stamp == MISSING:
                raise LaunchError(f"its input {printable(shown(path))} is missing")
        self.inputs, stamper = inputs, Stamper(self._cluster_dir)
        self._before = {path: self._fingerprint(stamper, path) for path in self._to_write}
        if self._is_retry and any(self._before.values()):
            time.sleep(TICK_S)  # Or a rewritten file might look just like the last attempt's.

    def after_exit(self) -> None:
        outputs, inputs = self._await(self._outputs, self._stamp_output), self.inputs or {}
        # A file that the task changes in place is up to date as the task leaves it.
        in_place = {path: outputs[path] for path in inputs.keys() & outputs.keys()}
        self.stamps = FileStamps(inputs | in_place, outputs)

    def _await(
        self,
        paths: list[bytes],
        look: Callable[[Stamper, bytes], int],
        check: Callable[[], None] = lambda: None,
    ) -> Stamps:
        stamps, began = dict.fromkeys(paths, MISSING), clock()
        while True:
            stamper, waited_s = Stamper(self._cluster_dir), clock() - began
            for path in paths:
                waiting_to("look at", path)
                stamps[path] = look(stamper, path)
            paths = [path for path in paths if stamps[path] <= UNTOUCHED]
            if not paths or waited_s >= LATE_S:
                return stamps
            time.sleep(0.01 + waited_s / 10)
            check()

    def _stamp_input(self, stamper: Stamper, path: bytes) -> int:
        return stamper.stamp(input_query(self._directory, path, self._outputs))

    def _stamp_output(self, stamper: Stamper, path: bytes) -> int:
        if (before := self._before.get(path)) and self._fingerprint(stamper, path) == before:
            return UNTOUCHED
        return stamper.stamp(FileQuery(absolute(self._directory, path)))

    def _fingerprint(self, stamper: Stamper, path: bytes) -> int:
        waiting_to("look at", path)
        return stamper.fingerprint(absolute(self._directory, path))
