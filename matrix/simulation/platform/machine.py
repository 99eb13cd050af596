"""The simulated platform, which all jobs share."""

from collections import deque

from matrix.formats.elastisim.topology import Host, Platform
from matrix.simulation.platform.clock import Clock, Process, Signal
from matrix.simulation.platform.sharing import Sharing


class Pool:
    """Things that each serve one user at a time, first come, first served."""

    def __init__(self, clock: Clock, size: int) -> None:
        self._clock = clock
        self._free = size
        self._line: deque[Signal] = deque()

    def hold(self, seconds: float) -> Process:
        turn = Signal()
        self._line.append(turn)
        self._serve()
        try:
            yield turn
            yield self._clock.sleep(seconds)
        finally:
            if turn.has_fired:
                self._free += 1
                self._serve()
            else:
                self._line.remove(turn)

    def _serve(self) -> None:
        if self._free and self._line:
            self._free -= 1
            self._clock.fire(self._line.popleft())


class Machine:
    def __init__(self, platform: Platform, *, has_shared_nodes: bool) -> None:
        self.platform = platform
        self.has_shared_nodes = has_shared_nodes
        self.clock = Clock()
        self.sharing = Sharing(self.clock)
        self._gpus: dict[Host, tuple[Pool, Pool]] = {}

    def gpus(self, host: Host) -> tuple[Pool, Pool]:
        """Its GPUs, and the one link between them."""
        if host not in self._gpus:
            self._gpus[host] = Pool(self.clock, host.gpus.number), Pool(self.clock, 1)
        return self._gpus[host]
