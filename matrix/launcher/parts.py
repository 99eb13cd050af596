"""What one launcher's commands and workers share."""

from typing import NamedTuple

from matrix.launcher.loop import Loop
from matrix.launcher.process.descriptors import Budget
from matrix.launcher.process.environment import Site
from matrix.launcher.process.supervisor import Supervisor
from matrix.launcher.reports import News


class Parts(NamedTuple):
    loop: Loop
    site: Site
    null: int
    """/dev/null, open for reading and writing."""
    news: News
    supervisor: Supervisor
    budget: Budget
