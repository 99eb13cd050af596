"""Tells history which functions and commands an executor runs, and asks it how long they take."""

import threading

from matrix.client.history import KINDS_PER_JOB, History
from matrix.client.session import Session
from matrix.client.survey import Subject, is_slow, predictor_of
from matrix.client.traits import Kinds, call_features
from matrix.model.job import Estimate, JobSpec
from matrix.planning.prediction import Predictor


class Estimates:
    def __init__(self, session: Session, job: int, base: JobSpec) -> None:
        self._history = History(session)
        self._job = job
        self._kinds = {0: Kinds(base)}
        self._predictors: dict[bytes, Predictor | None] = {}
        self._recalling = threading.Lock()

    def add_spec(self, number: int, spec: JobSpec) -> None:
        if number not in self._kinds:
            self._kinds[number] = Kinds(spec)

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
        with self._recalling:
            samples = self._history.recall(kind).samples
            self._history.note([kind], self._job)
            self._history.flush()
            self._predictors[kind] = predictor_of(samples, ()) if is_slow(samples) else None
