"""An executor reads each kind's history once, whichever threads submit."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from matrix.futures.submit import estimates
from matrix.model.job import Command, JobSpec, Python
from tests.conftest import PATIENCE_S

ROW = [b"simulate", b"", b"function", b"arguments"]


def test_a_call_that_comes_while_its_history_is_being_read_gets_an_estimate_too(monkeypatch):
    reading, has_come, recalled = threading.Event(), threading.Event(), []

    class History:
        add_job = flush = __init__ = lambda *_: None

        def recall(self, kind):
            recalled.append(kind)
            reading.set()
            assert has_come.wait(PATIENCE_S)
            return SimpleNamespace(samples=[SimpleNamespace(seconds=60.0)])

    class AnnouncingLock:
        lock = threading.Lock()

        def __enter__(self):
            if reading.is_set():
                has_come.set()
            self.lock.acquire()

        def __exit__(self, *_):
            self.lock.release()

    monkeypatch.setattr(estimates, "History", History)
    monkeypatch.setattr(estimates, "for_process", lambda session, spec: spec)
    monkeypatch.setattr(estimates, "predictor_of", lambda *_: "predictor")
    monkeypatch.setattr(estimates, "call_features", lambda row: {})
    task = SimpleNamespace(estimate=lambda *_: "estimate")
    monkeypatch.setattr(estimates, "MeasuredTask", lambda *_: task)
    known = estimates.Estimates(None, 1)
    known._recalling = AnnouncingLock()
    spec = JobSpec(command=Command((b"worker",)), directory=b"/", python=Python(b"python", b""))
    known.add_spec(0, spec)

    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(known.of, 0, ROW)
        assert reading.wait(PATIENCE_S)
        try:
            second = known.of(0, ROW)
        finally:
            has_come.set()
    assert [first.result(), second, known.of(0, ROW)] == ["estimate"] * 3
    assert len(recalled) == 1
