"""Whether the jobs that a new one comes after have run anything since one of its successes.

Job ids are all the order that this needs, so no two hosts' clocks are compared.
"""

from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import NamedTuple

from matrix.client.query.reader import Table, read_job
from matrix.client.resume.runs import Origin, Run, origins_in
from matrix.model.errors import InputError
from matrix.model.job import JobSpec, Parent


class _Runs(NamedTuple):
    """The runs that a job's tasks stand for."""

    newest: int
    """The latest job in which one of them ran."""
    digest: int
    """It does not depend on their order, and those of two jobs can be added."""


class Upstream:
    def __init__(self, table: Table, spec: JobSpec) -> None:
        self._spec = spec
        self.reader = cache(partial(read_job, table))
        self._runs = cache(self._read_runs)
        self._why_job = cache(self._compare_jobs)
        self._origins = lru_cache(maxsize=64)(self._read_origins)

    def why_stale(self, run: Run, parents: Sequence[Parent]) -> str | None:
        for parent in parents:
            if parent.job is not None:
                job, index = self._origins(parent.job, parent.chunk)[parent.offset]
                if job > run.origin[0]:
                    return f"it comes after task {index} of job {job}, which is a later run"
        has_jobs = self._spec.after or self._spec.after_any
        return self._why_job(run.found_in, run.origin[0]) if has_jobs else None

    def _compare_jobs(self, found_in: int, ran_in: int) -> str | None:
        now = {*self._spec.after, *self._spec.after_any}
        for job in sorted(now):
            if (runs := self._runs(job)) and runs.newest > ran_in:
                return f"it comes after job {job}, which has later runs of its tasks"
        if (earlier := self.reader(found_in)) is None:
            return None
        spec = earlier.job.spec
        for job, generation in zip(spec.after_any, earlier.job.lineage.generations, strict=False):
            if (reader := self.reader(job)) and reader.job.generation > generation:
                return f"it comes after job {job}, which has been retried"
        then = {*spec.after, *spec.after_any}
        old, new = (list(map(self._runs, jobs)) for jobs in (then - now, now - then))
        digests = {sum(one.digest for one in some if one) for some in (old, new)}
        if then and all(old) and len(digests) > 1:
            return "the tasks of the jobs that it comes after have changed"
        return None

    def _read_runs(self, job: int) -> _Runs | None:
        if (reader := self.reader(job)) is None:
            return None
        newest = digest = 0
        for chunk in reader.chunks():
            origins = origins_in(reader, chunk)
            newest, digest = (
                max(newest, max(origins)[0]),
                digest + sum(map(hash, map(str, origins))),
            )
        return _Runs(newest, digest)

    def _read_origins(self, job: int, chunk: int) -> list[Origin]:
        if (reader := self.reader(job)) is None:
            raise InputError(f"job {job} has been forgotten")
        return origins_in(reader, chunk)
