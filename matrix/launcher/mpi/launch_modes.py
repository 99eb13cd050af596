"""Choosing a piece's launch mode from the job's --launch.

This is the entry to the package. Launchers import it only when an attempt has ranks.
"""

from matrix.launcher.loop import Loop
from matrix.launcher.mpi.base_mode import BaseLaunchMode, MpiServices
from matrix.launcher.mpi.detection import MpiDetector
from matrix.launcher.mpi.once import Once
from matrix.launcher.mpi.per_node import PerNode
from matrix.launcher.mpi.per_rank import PerRank
from matrix.launcher.mpi.scratch import Scratch
from matrix.launcher.process.execution import Execution
from matrix.launcher.process.start import ProcessStarter
from matrix.launcher.process.supervisor import Supervisor
from matrix.launcher.reports import Reporter
from matrix.model.launcher_messages import RankMap
from matrix.model.resources import Launch

_MODES: dict[Launch, type[BaseLaunchMode]] = {"rank": PerRank, "node": PerNode, "once": Once}


class LaunchModes:
    """Starts attempts that have ranks, on behalf of CommandRunner."""

    def __init__(self, loop: Loop, supervisor: Supervisor, reporter: Reporter) -> None:
        self._services = MpiServices(loop, supervisor, reporter, Scratch(), MpiDetector(loop))

    def descriptors(self, launch: Launch, rank_map: RankMap) -> int:
        """The most descriptors that a piece has open at once, beyond those of a plain command."""
        return _MODES[launch].descriptors(rank_map)

    def begin(self, starter: ProcessStarter, execution: Execution, rank_map: RankMap) -> None:
        """Start the piece. If this raises LaunchError or Starved, it has started nothing."""
        mode = execution.mode = _MODES[execution.spec.demand.launch](
            self._services, starter, execution, rank_map
        )
        mode.begin()

    def remove_scratch_files(self) -> None:
        """Remove every scratch file. No attempt may be running."""
        self._services.scratch.clear()
