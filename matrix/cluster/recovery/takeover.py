"""Gives a new epoch clones of the last epoch's stores, so that a start need not read the table.

That can be done only if each node is to have the partitions that its namesake had. So no copy is
ever given up unread, and damage that is passed on in one can still be healed from the other.
"""

import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import cache

from msgspec import msgpack

from matrix.cluster.recovery import left_stores
from matrix.cluster.recovery.carryover import Inheritance, Items, is_carried
from matrix.daemon.epoch import Epoch
from matrix.home import keys
from matrix.model.records import Job
from matrix.model.requests import CATALOGUE, SERVICE, home_of
from novht import Store, StoreError, StoreFull, engines
from zht.disk import service_prefix
from zht.replication.snapshot import are_alike, best_copies, leftovers
from zht.view import View

SCRUB_BYTES = 2 << 20
"""A start reads whole partitions until it has read this much."""
_ITEM_BYTES = 256
"""What an item counts for, besides its value."""
_STRIDE = 79
"""From one epoch's first partition to the next's. It is prime, so all get a turn, and near the
golden section of 128, so the turns are evenly spread."""
_COMPACT_BYTES = 1 << 20
"""A store from which more garbage is removed gives the space back at once."""
_AT_ONCE = 16


def take_over(last: Epoch, view: View, epoch: Epoch, placed: View) -> Inheritance | None:
    """`view` is the last epoch's last, and `placed` has the new epoch's copies.

    Returns None, and leaves no store, if the new stores have to be seeded instead.
    """
    if list(map(set, view.copies)) != list(map(set, placed.copies)):
        return None
    names = sorted({name for copies in view.copies for name in copies})
    left_stores.bring_back(last, left_stores.elsewhere(last, names))
    try:
        if engines.of_store(last.store(names[0])) is not engines.for_new_store():
            return None
        with ThreadPoolExecutor(_AT_ONCE) as threads, _clones(last, epoch, names, threads) as all_:
            table = _ClonedTable(view, all_)
            inheritance = table.inheritance()
            table.scrub(first=epoch.number * _STRIDE, unfinished=inheritance.unfinished)
            list(threads.map(table.commit, names))
            return inheritance
    except StoreFull:
        raise
    except (StoreError, OSError):
        # Seeding reads every copy, and so finds which are good, or says what is wrong.
        for name in names:
            shutil.rmtree(epoch.store(name), ignore_errors=True)
        return None


@contextmanager
def _clones(
    last: Epoch, epoch: Epoch, names: list[str], threads: ThreadPoolExecutor
) -> Iterator[dict[str, Store]]:
    clones = {one: threads.submit(Store.clone, last.store(one), epoch.store(one)) for one in names}
    try:
        yield {name: clone.result() for name, clone in clones.items()}
    finally:
        wait(clones.values())
        opened = [clone.result() for clone in clones.values() if not clone.exception()]
        list(threads.map(Store.close, opened))


class _ClonedTable:
    """Reads the clones, and gathers the changes that make them fit for a new epoch."""

    def __init__(self, view: View, stores: dict[str, Store]) -> None:
        self._view = view
        self._stores = stores
        self._partitions = range(view.partitions)
        self._copies = [best_copies(view, one, stores) for one in self._partitions]
        self._changes: dict[str, dict[bytes, bytes | None]] = {name: {} for name in stores}
        self._garbage_bytes = dict.fromkeys(stores, 0)
        self._record = cache(self._read_record)

    def inheritance(self) -> Inheritance:
        last_job = self._get(CATALOGUE, keys.LAST_ID)
        active = (key for one in self._partitions for key, _ in self._scan(one, keys.ACTIVE_JOBS))
        unfinished = sorted(keys.job_in(key) or 0 for key in active)
        return Inheritance(msgpack.decode(last_job) if last_job else 0, unfinished)

    def scrub(self, first: int, unfinished: list[int]) -> None:
        """Read some partitions whole: those that need it, and others in turn from `first` on."""
        records = filter(None, map(self._record, unfinished))
        cut_short = (job for job in records if job.open_in_epoch is not None and job.run is None)
        blobs = [keys.blob(job.id) for job in cut_short]
        left = SCRUB_BYTES
        for step in self._partitions:
            partition = (first + step) % len(self._partitions)
            if (
                left > 0
                or not are_alike(self._view, partition, self._stores)
                or any(next(self._scan(partition, prefix), None) for prefix in blobs)
            ):
                left -= self._scrub(partition)

    def _scrub(self, partition: int) -> int:
        """Make every copy equal to the best, less its garbage. Returns what that had to read."""
        copies = {name: dict(self._scan(partition, b"", name)) for name in self._copies[partition]}
        best = copies[self._copies[partition][0]]
        wanted: Items = {key: best[key] for key in best if is_carried(key, self._record)}
        prefix = service_prefix(partition, SERVICE)
        for name, items in copies.items():
            for key in items.keys() - wanted.keys():
                self._changes[name][prefix + key] = None
                self._garbage_bytes[name] += len(items[key])
            for key, value in wanted.items():
                if items.get(key) != value:
                    self._changes[name][prefix + key] = value
        return sum(_ITEM_BYTES + len(value) for value in best.values())

    def commit(self, name: str) -> None:
        store = self._stores[name]
        changes = self._changes[name] | dict.fromkeys(leftovers(self._view, name, SERVICE, store))
        with store.batch() as batch:
            for key, value in changes.items():
                if value is None:
                    batch.remove(key)
                else:
                    batch.put(key, value)
        if self._garbage_bytes[name] > _COMPACT_BYTES:
            with suppress(StoreFull):  # The store is complete, and `forget` may be waiting for it.
                store.compact()

    def _read_record(self, job: int) -> Job | None:
        stored = self._get(home_of(job, 0, len(self._partitions)), keys.record(job))
        return None if stored is None else msgpack.decode(stored, type=Job)

    def _get(self, partition: int, key: bytes) -> bytes | None:
        best = self._stores[self._copies[partition][0]]
        return best.get(service_prefix(partition, SERVICE) + key)

    def _scan(self, partition: int, prefix: bytes, name: str = "") -> Iterator[tuple[bytes, bytes]]:
        """From the best copy, unless another is named."""
        outer = service_prefix(partition, SERVICE)
        for key, value in self._stores[name or self._copies[partition][0]].scan(outer + prefix):
            yield key[len(outer) :], value
