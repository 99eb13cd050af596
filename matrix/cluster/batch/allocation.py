"""The Slurm or PBS allocation that this process runs in."""

import os
import shutil
import socket
from collections.abc import Callable
from dataclasses import dataclass

from matrix.cluster.batch import pbs, slurm
from matrix.cluster.batch.detect import allocation_name
from matrix.cluster.batch.tools import TimeLimit, short_name
from matrix.cluster.bootstrap.process import NodeHost
from matrix.cluster.bootstrap.shape import Allotment
from matrix.daemon.clock import ClusterClock
from matrix.formats.wording import duration, plural
from matrix.model.errors import ClusterError, InputError
from matrix.model.policies import default_margin_s
from matrix.model.settings import Walltime

_EARLY_S, _LATE_S = 5.0, 300.0
"""A job that seems to run before its start, or after its end, by more is timed by a wrong clock."""
_CONTAINER_VARIABLES = {"APPTAINER_CONTAINER", "SINGULARITY_CONTAINER", "SHIFTER_RUNTIME"}


@dataclass(frozen=True)
class Allocation:
    hosts: list[NodeHost]
    limit: TimeLimit | None
    """None if the allocation has no limit, or the batch system does not tell."""

    def walltime(
        self, margin_s: float | None, clock: ClusterClock, say: Callable[[str], None]
    ) -> Walltime | None:
        """Call this as soon as the allocation is found: the time used is that of then."""
        if self.limit is None:
            return None
        used_s, total_s = self.limit
        if not -_EARLY_S <= used_s <= total_s + _LATE_S:
            say(
                f"by this host's clock {allocation_name()} is not running, so all its "
                f"{duration(total_s)} are taken to remain. If less does, use a longer --margin."
            )
            used_s = 0
        margin_s = default_margin_s(total_s) if margin_s is None else margin_s
        if margin_s >= total_s:
            raise InputError(f"--margin leaves nothing of the allocation's {total_s:.0f}s.")
        return Walltime(clock.now + total_s - max(0, used_s) - margin_s, total_s - margin_s)

    def usable_hosts(self) -> list[NodeHost]:
        """In a container, srun and pbsdsh are missing, or would start daemons outside it."""
        program = self.hosts[0].start_method
        has_program = shutil.which(program) is not None
        is_contained = not has_program or not _CONTAINER_VARIABLES.isdisjoint(os.environ)
        if is_contained and len(self.hosts) == 1 and (allotment := self.allotment_here()):
            return [NodeHost(socket.gethostname(), "local", allotment)]
        if has_program:
            return self.hosts
        raise ClusterError(
            f"{allocation_name()} has {plural(len(self.hosts), 'node')}, and there is no "
            f"{program} here to start daemons with.\nIf this is a container, run matrix outside "
            "it, and put the container in the tasks' command. To use only this host, add "
            "--local-nodes 1."
        )

    def allotment_here(self) -> Allotment | None:
        here = short_name(os.environ.get("SLURMD_NODENAME") or socket.gethostname())
        return next((host.allotment for host in self.hosts if short_name(host.name) == here), None)


def find_allocation() -> Allocation | None:
    if (name := allocation_name()) is None:
        return None
    read_job = slurm.read_job if name.startswith("Slurm") else pbs.read_job
    try:
        return Allocation(*read_job())
    except (InputError, ValueError, OSError) as error:
        raise ClusterError(f"cannot read the nodes of {name}: {error}") from error
