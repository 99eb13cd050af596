"""Giving each piece the role that its job's way of launching asks for."""

from matrix.launcher.loop import Loop
from matrix.launcher.mpi.detection import Lookout
from matrix.launcher.mpi.once import Once
from matrix.launcher.mpi.per_node import PerNode
from matrix.launcher.mpi.per_rank import PerRank
from matrix.launcher.mpi.roles import BaseRole, Services
from matrix.launcher.mpi.scratch import Scratch
from matrix.launcher.process.runs import Run
from matrix.launcher.process.start import Starter
from matrix.launcher.process.supervisor import Supervisor
from matrix.launcher.reports import News
from matrix.model.launcher_messages import RankMap
from matrix.model.resources import Launch

_ROLES: dict[Launch, type[BaseRole]] = {"rank": PerRank, "node": PerNode, "once": Once}


class LaunchModes:
    """All that the launcher knows of this package."""

    def __init__(self, loop: Loop, supervisor: Supervisor, news: News) -> None:
        self._services = Services(loop, supervisor, news, Scratch(), Lookout(loop))

    def descriptors(self, launch: Launch, rank_map: RankMap) -> int:
        """The most that a piece holds at once, beyond those of a plain run."""
        return _ROLES[launch].descriptors(rank_map)

    def begin(self, starter: Starter, run: Run, rank_map: RankMap) -> None:
        """If it raises LaunchError or Starved, it has started nothing."""
        role = run.role = _ROLES[run.spec.demand.launch](self._services, starter, run, rank_map)
        role.begin()

    def tidy(self) -> None:
        """Remove every scratch file. No run may be left."""
        self._services.scratch.clear()
