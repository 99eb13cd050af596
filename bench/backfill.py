"""`python -m bench.backfill FILE --estimates ...`: a batch trace under EASY backfill."""

import argparse
import gzip
import heapq
import json
import math
import re
import sys
import zlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

from matrix.model.errors import InputError
from matrix.model.resources import CORES, Amount
from matrix.planning.backfill import Usage, shadow
from matrix.planning.prediction import Predictor, Sample

SHORT_S = 10
"""Slowdown counts a shorter job as this long."""
_REQUEST = "requested time"


@dataclass(eq=False)
class Job:
    submitted: float
    seconds: float
    cores: int
    requested_s: float
    user: float
    expected_s: float = 0
    upper_s: float = 0
    started: float = math.nan

    def until(self, now: float) -> float:
        """Its end by the first of its estimate, bound and request that it has not passed."""
        lengths = (self.expected_s, self.upper_s, self.requested_s)
        return next(end for length in lengths if (end := self.started + length) > now)

    def sample(self) -> Sample:
        return Sample(self.seconds, {_REQUEST: self.requested_s}, self.shape())

    def shape(self) -> int:
        """A user's jobs with the same requests count as the same task."""
        return hash((self.cores, self.requested_s))


class Replay:
    """Predictions are made at submission, from the user's jobs that have ended by then."""

    def __init__(self, cores: int, estimates: str, *, shortest_first: bool) -> None:
        self._free = cores
        self._estimates = estimates
        self._order: Callable[[Job], float] = lambda job: job.expected_s * shortest_first
        self._queue: list[Job] = []
        self._running: list[tuple[float, int, Job]] = []
        self._starts = 0
        self._predictors: dict[float, Predictor] = {}

    def run(self, jobs: list[Job]) -> None:
        coming = deque(sorted(jobs, key=lambda job: job.submitted))
        while coming or self._running:
            next_end = self._running[0][0] if self._running else math.inf
            now = min(next_end, coming[0].submitted if coming else math.inf)
            while self._running and self._running[0][0] == now:
                self._on_end(heapq.heappop(self._running)[2])
            while coming and coming[0].submitted == now:
                self._on_submit(coming.popleft())
            self._schedule(now)

    def _on_submit(self, job: Job) -> None:
        job.expected_s = job.upper_s = job.requested_s
        if self._estimates == "exact":
            job.expected_s = job.seconds
        elif predictor := self._predictors.get(job.user):
            guess = predictor.seconds({_REQUEST: job.requested_s}, job.shape())
            job.expected_s = min(guess.value, job.requested_s)
            job.upper_s = min(guess.upper, job.requested_s)
            if self._estimates == "bounds":
                job.expected_s = job.upper_s
        self._queue.append(job)

    def _on_end(self, job: Job) -> None:
        self._free += job.cores
        if job.user in self._predictors:
            self._predictors[job.user].add(job.sample())
        elif self._estimates in ("predicted", "bounds"):
            self._predictors[job.user] = Predictor([job.sample()], [_REQUEST])

    def _schedule(self, now: float) -> None:
        while self._queue and self._queue[0].cores <= self._free:
            self._start(self._queue[0], now)
        if not (fitting := [job for job in self._queue[1:] if job.cores <= self._free]):
            return
        holds = [Usage(job.until(now), _cores(job.cores)) for _, _, job in self._running]
        at, left_over = shadow(now, _cores(self._free), holds, _cores(self._queue[0].cores))
        extra = left_over[CORES]
        for job in sorted(fitting, key=self._order):
            is_short = now + job.expected_s <= at
            if job.cores <= self._free and (is_short or job.cores <= extra):
                extra -= 0 if is_short else job.cores
                self._start(job, now)

    def _start(self, job: Job, now: float) -> None:
        self._queue.remove(job)
        self._free -= job.cores
        self._starts += 1
        job.started = now
        heapq.heappush(self._running, (now + job.seconds, self._starts, job))


def _cores(count: int) -> Amount:
    return Amount({CORES: count})


def read_trace(path: str) -> tuple[int, list[Job]]:
    """The machine's cores, and the jobs that fit it, ran, and requested a time."""
    try:
        opener = gzip.open if path.endswith(".gz") else open
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            text = file.read()
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    sizes = dict(re.findall(r"(?m)^\s*;\s*(MaxProcs|MaxNodes):\s*([1-9]\d{0,8})", text))
    if not (cores := int(sizes.get("MaxProcs") or sizes.get("MaxNodes") or 0)):
        raise InputError(f"{path} has neither MaxProcs nor MaxNodes in its header.")
    jobs = []
    for number, line in enumerate(text.splitlines(), 1):
        if words := line.partition(";")[0].split():
            job = _job(words, f"{path}, line {number}")
            if 0 < job.cores <= cores and job.seconds > 0:
                jobs.append(job)
    if not jobs:
        raise InputError(f"no job in {path} has processors, a run time and a requested time.")
    return cores, jobs


def _job(words: list[str], where: str) -> Job:
    try:
        _, submitted, _, seconds, given, _, _, asked, requested_s, _, _, user = (
            float(word) for word in words[:12]
        )
        if not math.isfinite(submitted + seconds + given + asked + requested_s + user):
            raise ValueError
    except ValueError:
        raise InputError(f"{where}: a job starts with 12 numbers.") from None
    cores = int(asked if asked > 0 else given)
    return Job(submitted, min(seconds, requested_s), cores, requested_s, user)


def mean_bounded_slowdown(jobs: list[Job]) -> float:
    return fmean(
        max(1, (job.started - job.submitted + job.seconds) / max(job.seconds, SHORT_S))
        for job in jobs
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="in the Standard Workload Format, perhaps gzipped")
    parser.add_argument(
        "--estimates", choices=["requested", "predicted", "bounds", "exact"], required=True
    )
    parser.add_argument(
        "--backfill",
        choices=["oldest", "shortest"],
        help="which job may pass first; by default shortest for predicted, as in EASY++",
    )
    given = parser.parse_args()
    backfill = given.backfill or ("shortest" if given.estimates == "predicted" else "oldest")
    try:
        cores, jobs = read_trace(given.file)
    except InputError as error:
        sys.exit(str(error))
    Replay(cores, given.estimates, shortest_first=backfill == "shortest").run(jobs)
    row = {"file": given.file, "estimates": given.estimates, "backfill": backfill}
    slowdown = round(mean_bounded_slowdown(jobs), 3)
    print(json.dumps({**row, "jobs": len(jobs), "mean_bounded_slowdown": slowdown}))


if __name__ == "__main__":
    main()
