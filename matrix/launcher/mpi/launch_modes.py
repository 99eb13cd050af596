"""Giving each piece the role that its job's way of launching asks for."""

from matrix.launcher.loop import Loop
from matrix.launcher.mpi.base_mode import BaseLaunchMode, MpiServices
from matrix.launcher.mpi.detection import MpiDetector
from matrix.launcher.mpi.once import Once
from matrix.launcher.mpi.per_node import PerNode
from matrix.launcher.mpi.per_rank import PerRank
from matrix.launcher.mpi.scratch import Scratch
from matrix.launcher.process.execution import Execution
from matrix.launcher.process.start import Starter
from matrix.launcher.process.supervisor import Supervisor
from matrix.launcher.reports import Reporter
from matrix.model.launcher_messages import RankMap
from matrix.model.resources import Launch

_MODES: dict[Launch, type[BaseLaunchMode]] = {"rank": PerRank, "node": PerNode, "once": Once}


class LaunchModes:
    """All that the launcher knows of this package."""

    def __init__(self, loop: Loop, supervisor: Supervisor, reporter: Reporter) -> None:
        self._services = MpiServices(loop, supervisor, reporter, Scratch(), MpiDetector(loop))

    def descriptors(self, launch: Launch, rank_map: RankMap) -> int:
        """The most that a piece holds at once, beyond those of a plain run."""
        return _MODES[launch].descriptors(rank_map)

    def begin(self, starter: Starter, execution: Execution, rank_map: RankMap) -> None:
        """If it raises LaunchError or Starved, it has started nothing."""
        mode = execution.mode = _MODES[execution.spec.demand.launch](
            self._services, starter, execution, rank_map
        )
        mode.begin()

    def remove_scratch_files(self) -> None:
        """Remove every scratch file. No run may be left."""
        self._services.scratch.clear()
