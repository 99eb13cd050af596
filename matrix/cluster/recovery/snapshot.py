"""The table as a stopped cluster left it, read from snapshots of its stores."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Self

from matrix.daemon.epoch import Epoch
from matrix.model.errors import ClusterError
from matrix.model.requests import SERVICE
from novht import Store, StoreError, StoreFull
from novht.errors import MissingEngine
from zht.disk import service_prefix
from zht.replication.snapshot import best_copies


class MissingPartition(ClusterError):
    pass


class Snapshot:
    def __init__(self, epoch: Epoch) -> None:
        view = epoch.view()
        if view is None:
            raise ClusterError(f"{epoch.cluster_dir} was restarted meanwhile: try again")
        self._view = view
        self.partitions = view.partitions
        self.problems: dict[str, str] = {}
        """By node, what is wrong with each store that cannot be used."""
        self._stores: dict[str, Store] = {}
        self._sources: dict[int, list[str]] = {}
        self._open = ExitStack()
        for name in sorted({name for copies in view.copies for name in copies}):
            try:
                self._stores[name] = self._open.enter_context(Store.snapshot(epoch.store(name)))
            except (MissingEngine, StoreFull) as error:
                # It must not go into `problems`: `--accept-loss` gives those stores up.
                self._open.close()
                raise ClusterError(str(error)) from error
            except StoreError as error:
                self.problems[name] = str(error)

    def get(self, partition: int, key: bytes) -> bytes | None:
        while True:
            name = self._source(partition)
            try:
                return self._stores[name].get(service_prefix(partition, SERVICE) + key)
            except StoreError as error:
                self._drop_source(partition, name, error)

    def scan(
        self, partition: int, prefix: bytes, start: bytes = b""
    ) -> Iterator[tuple[bytes, bytes]]:
        """All items come from one copy: two may differ in a batch that was not acknowledged."""
        outer = service_prefix(partition, SERVICE)
        while True:
            name = self._source(partition)
            try:
                items = self._stores[name].scan(outer + prefix, outer + start)
                return iter([(key[len(outer) :], value) for key, value in items])
            except StoreError as error:
                self._drop_source(partition, name, error)

    def _source(self, partition: int) -> str:
        if partition not in self._sources:
            readable = {}
            for name in self._stores.keys() & self._view.copies[partition]:
                try:
                    best_copies(self._view, partition, {name: self._stores[name]})
                    readable[name] = self._stores[name]
                except StoreError as error:
                    self.problems[name] = str(error)
            self._sources[partition] = best_copies(self._view, partition, readable)
        if not self._sources[partition]:
            reasons = "\n".join(f"  {self.problems[name]}" for name in self._view.copies[partition])
            raise MissingPartition(f"every copy of partition {partition} is gone:\n{reasons}")
        return self._sources[partition][0]

    def _drop_source(self, partition: int, name: str, error: StoreError) -> None:
        self.problems[name] = str(error)
        self._sources[partition].remove(name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()
