"""What one launcher's commands and workers share."""

from typing import NamedTuple

from matrix.execution.descriptors import Budget
from matrix.execution.environment import Site
from matrix.execution.loop import Loop
from matrix.execution.news import News
from matrix.execution.supervisor import Supervisor


class Parts(NamedTuple):
    loop: Loop
    site: Site
    null: int
    """/dev/null, open for reading and writing."""
    news: News
    supervisor: Supervisor
    budget: Budget
