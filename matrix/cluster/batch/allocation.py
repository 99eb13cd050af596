"""The Slurm or PBS allocation that this process runs in."""

import math
import os
import shutil
import socket
from dataclasses import dataclass

from matrix.cluster.batch import pbs, slurm
from matrix.cluster.batch.detect import allocation_name
from matrix.cluster.batch.tools import short_name
from matrix.cluster.bootstrap.process import Host
from matrix.cluster.bootstrap.shape import Grant
from matrix.formats.wording import plural
from matrix.model.errors import ClusterError, InputError
from matrix.model.settings import Walltime

MARGIN_S = 60.0
"""Unless that is more than a quarter of the allocation."""
_CONTAINER_VARIABLES = {"APPTAINER_CONTAINER", "SINGULARITY_CONTAINER", "SHIFTER_RUNTIME"}


@dataclass(frozen=True)
class Allocation:
    hosts: list[Host]
    ends_at: float | None
    """In Unix time. None if it has no limit, or the batch system does not tell."""
    whole_s: float = math.inf

    def walltime(self, margin_s: float | None) -> Walltime | None:
        if self.ends_at is None:
            return None
        margin_s = min(MARGIN_S, self.whole_s / 4) if margin_s is None else margin_s
        if margin_s >= self.whole_s:
            raise InputError(f"--margin leaves nothing of the allocation's {self.whole_s:.0f}s.")
        return Walltime(self.ends_at - margin_s, self.whole_s - margin_s)

    def usable_hosts(self) -> list[Host]:
        """In a container, srun and pbsdsh are missing, or would start daemons outside it."""
        launcher = self.hosts[0].launcher
        has_launcher = shutil.which(launcher) is not None
        is_contained = not has_launcher or not _CONTAINER_VARIABLES.isdisjoint(os.environ)
        if is_contained and len(self.hosts) == 1 and (grant := self.grant_here()):
            return [Host(socket.gethostname(), "local", grant)]
        if has_launcher:
            return self.hosts
        raise ClusterError(
            f"{allocation_name()} has {plural(len(self.hosts), 'node')}, and there is no "
            f"{launcher} here to start daemons with.\nIf this is a container, run matrix outside "
            "it, and put the container in the tasks' command. To use only this host, add "
            "--local-nodes 1."
        )

    def grant_here(self) -> Grant | None:
        here = short_name(os.environ.get("SLURMD_NODENAME") or socket.gethostname())
        return next((host.grant for host in self.hosts if short_name(host.name) == here), None)


def find_allocation() -> Allocation | None:
    if (name := allocation_name()) is None:
        return None
    read_job = slurm.read_job if name.startswith("Slurm") else pbs.read_job
    try:
        return Allocation(*read_job())
    except (InputError, ValueError, OSError) as error:
        raise ClusterError(f"cannot read the nodes of {name}: {error}") from error
