"""Giving each piece the role that its job's way of launching asks for."""

from matrix.execution.loop import Loop
from matrix.execution.news import News
from matrix.execution.runs import Run
from matrix.execution.starting import Starter
from matrix.execution.supervisor import Supervisor
from matrix.execution.teams.detection import Lookout
from matrix.execution.teams.once import Once
from matrix.execution.teams.per_node import PerNode
from matrix.execution.teams.per_rank import PerRank
from matrix.execution.teams.roles import BaseRole, Services
from matrix.execution.teams.scratch import Scratch
from matrix.model.launching import Team
from matrix.model.resources import Launch

_ROLES: dict[Launch, type[BaseRole]] = {"rank": PerRank, "node": PerNode, "once": Once}


class Teams:
    """All that the launcher knows of this package."""

    def __init__(self, loop: Loop, supervisor: Supervisor, news: News) -> None:
        self._services = Services(loop, supervisor, news, Scratch(), Lookout(loop))

    def descriptors(self, launch: Launch, team: Team) -> int:
        """The most that a piece holds at once, beyond those of a plain run."""
        return _ROLES[launch].descriptors(team)

    def begin(self, starter: Starter, run: Run, team: Team) -> None:
        """If it raises LaunchError or Starved, it has started nothing."""
        role = run.role = _ROLES[run.spec.demand.launch](self._services, starter, run, team)
        role.begin()

    def tidy(self) -> None:
        """Remove every scratch file. No run may be left."""
        self._services.scratch.clear()
