"""Tells history which functions and commands an executor runs, and asks it how long they take."""

import contextlib
import threading

from matrix.client.history.features import Kinds, call_features
from matrix.client.history.lookup import Subject, is_slow, predictor_of
from matrix.client.history.samples import KINDS_PER_JOB, History
from matrix.client.session import Session
from matrix.client.submit.submission import for_process
from matrix.model.errors import ClusterError
from matrix.model.job import Estimate, JobSpec
from matrix.planning.prediction import Predictor


class Estimates:
    def __init__(self, session: Session, job: int, base: JobSpec) -> None:
        self._session = session
        self._history = History(session)
        self._job = job
        self._kinds: dict[int, Kinds] = {}
        self._predictors: dict[bytes, Predictor | None] = {}
        self._recalling = threading.Lock()
        self.add_spec(0, base)

    def add_spec(self, number: int, spec: JobSpec) -> None:
        if number not in self._kinds:
            self._kinds[number] = Kinds(for_process(self._session, spec))

    def of(self, number: int, row: list[bytes]) -> Estimate | None:
        """`number` is that of its spec. The first task of a kind waits for the table."""
        kinds = self._kinds[number]
        kind = kinds.of(0, row)
        if kind not in self._predictors and len(self._predictors) < KINDS_PER_JOB:
            self._recall(kind)
        if (predictor := self._predictors.get(kind)) is None:
            return None
        spec = kinds.spec
        features = call_features(row) if spec.python else {}
        subject = Subject(predictor, features, kinds.likeness(0, row, features))
        return subject.estimate(spec.demand.cpus, spec.demand.ranks or 1)

    def _recall(self, kind: bytes) -> None:
        # A cluster that is lost is the link's to find and to report.
        with self._recalling, contextlib.suppress(ClusterError):
            self._predictors[kind] = None
            past = self._history.recall(kind)
            self._history.note([kind], self._job)
            self._history.flush()
            if is_slow(past.samples):
                self._predictors[kind] = predictor_of(past, ())
