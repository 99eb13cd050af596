"""Records how many cores each pilot in an allocation has held, and for how long."""

from msgspec import msgpack
from msgspec.structs import replace

from matrix.home import keys
from matrix.model.policies import Holding
from matrix.model.resources import CORES
from matrix.peers import Peers
from zht.service import Partition

LAG, LEAST_LAG_S, MOST_LAG_S = 0.02, 1.0, 60.0
"""Nobody may be left to record a pilot's end, so its record is rewritten as it ages."""


class Holdings:
    def __init__(self, partition: Partition, peers: Peers) -> None:
        self._partition = partition
        self._peers = peers
        self._recorded: dict[str, Holding] = {}
        """By pilot, of those that are present."""

    def __bool__(self) -> bool:
        return bool(self._recorded)

    def update(self, *, is_last: bool = False) -> None:
        now, pilots = self._peers.unix_time, self._peers.pilots
        for name in sorted(self._recorded.keys() - pilots.keys()):
            self._put(replace(self._recorded.pop(name), ended=now))
        for name, (pilot, capacities) in pilots.items():
            if pilot.allocation is None or pilot.began_at is None:
                continue
            cores = sum(each[CORES] for each in capacities.values())
            known = self._recorded.get(name) or keys.load(self._partition, _key(name), Holding)
            if known is not None:
                self._recorded[name] = known
                lag_s = min(max(LAG * (now - known.began), LEAST_LAG_S), MOST_LAG_S)
                if cores <= known.cores and now - known.ended < lag_s and not is_last:
                    continue
                cores = max(cores, known.cores)
            self._recorded[name] = Holding(name, pilot.allocation, cores, pilot.began_at, now)
            self._put(self._recorded[name])

    def _put(self, holding: Holding) -> None:
        self._partition.put(_key(holding.pilot), msgpack.encode(holding))


def _key(pilot: str) -> bytes:
    return keys.HOLDINGS + pilot.encode()
