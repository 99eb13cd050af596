"""The parts of a launcher that commands, ranks and function calls all use."""

from typing import NamedTuple

from matrix.launcher.loop import Loop
from matrix.launcher.output.writer import OutputWriter
from matrix.launcher.process.descriptors import DescriptorBudget
from matrix.launcher.process.environment import NodeInfo
from matrix.launcher.process.supervisor import Supervisor
from matrix.launcher.reports import Reporter
from matrix.launcher.threads import Threads


class Services(NamedTuple):
    loop: Loop
    node: NodeInfo
    null: int
    """/dev/null, open for reading and writing."""
    reporter: Reporter
    supervisor: Supervisor
    budget: DescriptorBudget
    threads: Threads
    writer: OutputWriter
