import json
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from bench.soak.bed import MAX_NODES, Bed, Command, Failed
from bench.soak.faults import Faults
from bench.soak.growth import Growth
from bench.soak.leftovers import leftovers
from bench.soak.users import KINDS, PROGRAMS, User

SAMPLE_S = 3
SPARED_SHARE = 2 / 3


class Soak:
    def __init__(self, bed: Bed, seed: int) -> None:
        self._bed, self._faults = bed, Faults(bed, seed)
        self._users = [User(bed, self._faults, work) for work in KINDS]
        self._stop, self._has_users = threading.Event(), True
        self._counts: Counter[str] = Counter()
        self.problems: list[str] = []

    def run(self, seconds: float) -> None:
        bed, began = self._bed, time.monotonic()
        threads = [self._start(user.repeat, self._stop) for user in self._users]
        operator = self._start(self._operate)
        self._spare(began + SPARED_SHARE * seconds)
        self._faults.strike(began + seconds, self._stop, has_outages=True)
        self._stop.set()
        bed.say("the users finish their rounds")
        for thread in threads:
            thread.join()
        self._has_users = False
        operator.join()
        self._report()
        self.problems += leftovers(bed)

    def _spare(self, until: float) -> None:
        bed, over = self._bed, self._bed.evidence / "over"
        allocation = bed.start_spared_allocation()
        service = Command(bed, "service", (PROGRAMS / "service.py", over))
        growth = Growth(bed, allocation, service)
        faults = self._start(lambda: self._faults.strike(until, self._stop, has_outages=False))
        while faults.is_alive():
            growth.sample()
            faults.join(SAMPLE_S)
        self.problems += growth.report()
        over.touch()
        if service.wait():
            raise service.failure()
        self._counts["results of the spared executor"] = int(service.printed)
        bed.require("forget", "forget", "service")
        bed.slurm.run(f"scancel {allocation}")
        bed.say("nothing is spared from now on")

    def _operate(self) -> None:
        """Watches the limit on nodes, and resumes the policy if faults have paused it."""
        while self._has_users:
            time.sleep(SAMPLE_S)
            jobs = [job for job in self._bed.queue() if not job.is_spared]
            if (held := sum(job.nodes for job in jobs if job.state == "RUNNING")) > MAX_NODES:
                raise Failed(f"the policy holds {held} nodes: {jobs}")
            if not jobs:
                self._resume_if_paused()

    def _resume_if_paused(self) -> None:
        listing = Command(self._bed, "list", ("-m", "matrix", "alloc", "list", "--json"))
        if listing.wait() == 0 and (policy := json.loads(listing.printed))["state"] == "paused":
            self._bed.say(f"the policy is paused: {policy['reason']}")
            if "came to nothing" not in policy["reason"]:
                raise Failed(f"the policy is paused: {policy['reason']}")
            self._counts["pauses of the policy"] += 1
            Command(self._bed, "resume", ("-m", "matrix", "alloc", "resume", "slurm")).wait()

    def _start(self, work: Callable[..., None], *arguments: object) -> threading.Thread:
        def guarded() -> None:
            try:
                work(*arguments)
            except Exception as error:
                self.problems.append(f"{error}" if isinstance(error, Failed) else repr(error))
                self._stop.set()
                raise

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread

    def _report(self) -> None:
        self._counts["allocations"] = len(list(self._bed.directory.path.glob("allocations/*.log")))
        self._counts["of which reached their limit"] = len(self._bed.timed_out())
        self._counts["starts of the cluster"] = self._bed.directory.newest().number
        counts = {user.kind: user.counts for user in self._users}
        for name, each in (
            counts | {"faults": self._faults.counts, "in all": self._counts}
        ).items():
            print(f"{name}:", ", ".join(f"{what}: {n:,}" for what, n in each.items()), flush=True)


def main(minutes: str = "30", seed: str = "1") -> None:
    root = Path(tempfile.mkdtemp(prefix="matrix-soak-"))
    with closing(Bed(root)) as bed:
        bed.say(f"{minutes} minutes with seed {seed}, in {root}")
        bed.start()
        soak = Soak(bed, int(seed))
        try:
            soak.run(60 * float(minutes))
        except Failed as error:
            soak.problems.append(str(error))
    if soak.problems:
        sys.exit("\n".join(["FAILED", *soak.problems, f"The evidence is in {root}."]))
    shutil.rmtree(root)
    print("Nothing was lost or leaked.")


main(*sys.argv[1:])
