"""Reads the table straight from the stores, so that a check needs no cluster and disturbs none."""

from typing import TypeVar

from msgspec import msgpack

from matrix.home import keys
from matrix.model.policies import Policy, PolicyState
from matrix.model.records import ChunkState, Summary
from matrix.model.requests import CATALOGUE, SERVICE, home_of
from matrix.simulation.fabric.cluster import SimulatedCluster
from zht.disk import service_prefix
from zht.replication.snapshot import best_copies

T = TypeVar("T")


class Records:
    def __init__(self, cluster: SimulatedCluster) -> None:
        self._cluster = cluster

    def last_job(self) -> int:
        return self._copies(CATALOGUE, keys.LAST_ID, int)[0] or 0

    def has_policy(self, policy: Policy) -> bool:
        return self._copies(CATALOGUE, keys.policy(policy.name), Policy)[0] is not None

    def state(self, policy: Policy) -> PolicyState:
        found = self._copies(CATALOGUE, keys.policy_state(policy.name), PolicyState)
        return found[0] or PolicyState()

    def summary(self, job: int) -> Summary | None:
        return self._copies(self._home_of(job, 0), keys.summary(job), Summary)[0]

    def is_finished(self, job: int) -> bool:
        return (summary := self.summary(job)) is not None and summary.is_finished

    def codes(self, job: int, chunk: int) -> list[set[int]]:
        """For each task, the codes that the chunk's copies have."""
        states = self._copies(self._home_of(job, chunk), keys.state(job, chunk), ChunkState)
        return list(map(set, zip(*(one.codes if one else b"" for one in states), strict=False)))

    def _home_of(self, job: int, chunk: int) -> int:
        return home_of(job, chunk, self._cluster.view.partitions)

    def _copies(self, partition: int, key: bytes, type: type[T]) -> list[T | None]:
        """First the one that a new epoch would begin with."""
        stores, key = self._cluster.directory.stores, service_prefix(partition, SERVICE) + key
        found = (stores[one].get(key) for one in best_copies(self._cluster.view, partition, stores))
        return [None if stored is None else msgpack.decode(stored, type=type) for stored in found]
