"""The simulated platform, which all jobs share."""

from collections import deque

from matrix.formats.elastisim.topology import Platform, PlatformHost
from matrix.simulation.platform.clock import Event, Process, VirtualClock
from matrix.simulation.platform.sharing import FairSharing


class FifoResource:
    """Units, such as GPUs, that each serve one user at a time, first come, first served."""

    def __init__(self, clock: VirtualClock, size: int) -> None:
        self._clock = clock
        self._free = size
        self._queue: deque[Event] = deque()

    def use(self, seconds: float) -> Process:
        granted = Event()
        self._queue.append(granted)
        self._serve()
        try:
            yield granted
            yield self._clock.sleep(seconds)
        finally:
            if granted.has_fired:
                self._free += 1
                self._serve()
            else:
                self._queue.remove(granted)

    def _serve(self) -> None:
        if self._free and self._queue:
            self._free -= 1
            self._clock.fire(self._queue.popleft())


class SimulatedMachine:
    def __init__(self, platform: Platform, *, has_shared_nodes: bool) -> None:
        self.platform = platform
        self.has_shared_nodes = has_shared_nodes
        self.clock = VirtualClock()
        self.sharing = FairSharing(self.clock)
        self._gpus: dict[PlatformHost, tuple[FifoResource, FifoResource]] = {}

    def gpus(self, host: PlatformHost) -> tuple[FifoResource, FifoResource]:
        """A host's GPUs, and the one link between them."""
        if host not in self._gpus:
            self._gpus[host] = (
                FifoResource(self.clock, host.gpus.number),
                FifoResource(self.clock, 1),
            )
        return self._gpus[host]
