"""What is left once the users have forgotten their jobs and gone home."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from bench.harness import wait_until
from bench.soak.bed import Bed
from matrix.cluster.recovery.snapshot import Snapshot
from matrix.daemon.epoch import EVENT_EPOCHS
from matrix.home import keys

QUIET_S = 120
"""For allocations to leave as idle, and for the jobs that were to follow them to be cancelled."""
_KEPT = re.compile(
    r"format|key|reserve|policies|output|values|allocations(/[^/]+\.log)?|(epochs|events)(/\d+(/.*)?)?"
)


def leftovers(bed: Bed) -> Iterator[str]:
    """Slurm's queue must empty with nobody typing. Only then is the policy removed."""
    yield from _lingering("Slurm's queue", bed.queue)
    bed.require("remove", "alloc", "remove", "slurm")
    yield from _lingering("processes", lambda: [one.cmdline() for one in bed.newcomers()])
    yield from _files(bed)
    yield from _records(bed)
    for log in bed.directory.path.rglob("*.log"):
        if b"Traceback" in log.read_bytes():
            yield f"{log} has a traceback"


def _lingering(what: str, find: Callable[[], list]) -> Iterator[str]:
    with suppress(TimeoutError):
        wait_until(lambda: not find(), QUIET_S, 1)
    if found := find():
        yield f"left in {what}: {found}"


def _files(bed: Bed) -> Iterator[str]:
    root = bed.directory.path
    names = (str(path.relative_to(root)) for path in root.rglob("*"))
    found = {
        "the cluster directory": [name for name in names if not _KEPT.fullmatch(name)],
        # A Snakemake that is killed leaves a folder of its own.
        "TMPDIR": [one.name for one in bed.tmp.iterdir() if not one.name.startswith("snakemake")],
        "/dev/shm": [path.name for path in bed.shm.iterdir()],
        "the working directory": [path.name for path in bed.shared.glob("slurm-*")],
    }
    yield from (f"left in {place}: {sorted(left)}" for place, left in found.items() if left)
    for folder, most in ("epochs", 1), ("events", EVENT_EPOCHS):
        if (count := len(list((root / folder).iterdir()))) > most:
            yield f"{count} folders are left in {folder}"


def _records(bed: Bed) -> Iterator[str]:
    with Snapshot(bed.directory.bootstrapped()) as table:
        found = [key for number in range(table.partitions) for key, _ in table.scan(number, b"")]
    if left := [key for key in found if keys.job_in(key) is not None]:
        yield f"{len(left)} records of forgotten jobs are left, such as {left[:10]}"
