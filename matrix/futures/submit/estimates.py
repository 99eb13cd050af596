"""Tells history which functions and commands an executor runs, and asks it how long they take."""

import contextlib
import threading

from matrix.client.history.features import KindNamer, call_features, is_sized_by_history
from matrix.client.history.lookup import MeasuredTask, is_slow, predictor_of
from matrix.client.history.samples import KINDS_PER_JOB, History
from matrix.client.session import Session
from matrix.client.submit.submission import for_process
from matrix.model.errors import ClusterError
from matrix.model.estimate import Estimate
from matrix.model.job import JobSpec
from matrix.planning.prediction import Predictor


class Estimates:
    def __init__(self, session: Session, job: int) -> None:
        self._session = session
        self._history = History(session)
        self._job = job
        self._namers: dict[int, KindNamer] = {}
        self._predictors: dict[tuple[bytes, bool], Predictor | None] = {}
        """By kind, and by whether an option needs estimates even of quick tasks."""
        self._last_unpredicted: tuple[object, ...] = ()
        """The spec, name and flags of a function that has no predictor. A loop repeats them."""
        self._recalling = threading.Lock()

    def add_spec(self, spec_id: int, spec: JobSpec) -> None:
        if spec_id not in self._namers:
            self._namers[spec_id] = KindNamer(for_process(self._session, spec))

    def of(self, spec_id: int, row: list[bytes]) -> Estimate | None:
        """Blocks for the first task of each kind, to read that kind's history."""
        if (function := (spec_id, *row[:2])) == self._last_unpredicted:
            return None
        namer = self._namers[spec_id]
        kind = namer.of(0, row)
        key = kind, is_sized_by_history(namer.spec)
        if key not in self._predictors and len(self._predictors) < KINDS_PER_JOB:
            self._recall(*key)
        if (predictor := self._predictors.get(key)) is None:
            if namer.spec.python:
                self._last_unpredicted = function
            return None
        spec = namer.spec
        features = call_features(row) if spec.python else {}
        task = MeasuredTask(predictor, features, namer.likeness(0, row, features))
        return task.estimate(spec.demand.cpus, spec.demand.ranks or 1)

    def _recall(self, kind: bytes, is_needed: bool) -> None:
        with self._recalling:
            if (kind, is_needed) in self._predictors:
                return
            predictor = None
            with contextlib.suppress(ClusterError):  # The link finds and reports a lost cluster.
                earlier = self._history.recall(kind)
                self._history.add_job([kind], self._job)
                self._history.flush()
                if is_slow(earlier.samples) or (is_needed and earlier.samples):
                    predictor = predictor_of(earlier, ())
            self._predictors[kind, is_needed] = predictor
