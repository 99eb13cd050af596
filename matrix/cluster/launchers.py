"""The command lines that run a program on another host."""

import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from matrix.cluster.machine import Grant

_FOR_PYTHON = ("LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH", "PYTHONUSERBASE")
_FOR_SRUN = ("SLURM_JOB_ID", "SLURM_CONF", "SLURM_CLUSTER_NAME", "SLURM_JWT", "SLURM_WORKING_CL")
_SSH = (
    *("ssh", "-T", "-x", "-a", "-o", "BatchMode=yes", "-o", "ConnectTimeout=20"),
    *("-o", "ServerAliveInterval=10", "-o", "ServerAliveCountMax=6"),
)
_SRUN = (
    *("srun", "--nodes=1", "--ntasks=1", "--job-name=matrix", "--export=ALL", "--chdir=/"),
    # All that the job has on the node, without keeping other steps from it.
    *("--whole", "--mem=0", "--overlap", "--cpu-bind=none", "--mpi=none"),
)


@dataclass(frozen=True)
class Host:
    """Where one node is to run."""

    name: str
    launcher: Literal["local", "ssh", "srun", "pbsdsh"]
    grant: Grant | None = None
    index: int = 0
    """Its first line in PBS's node file."""

    @property
    def has_streams(self) -> bool:
        """pbsdsh gives a program no input, and sends its output to the job's."""
        return self.launcher != "pbsdsh"

    def python(self, module: str, *arguments: object, log: Path | None = None) -> Sequence[str]:
        """Our interpreter, at the same path there. `log` is for a launcher without streams."""
        words = [sys.executable, "-P", "-m", module, *map(str, arguments)]
        # An environment module sets these, and neither ssh nor pbsdsh would carry them.
        needed = [f"{name}={os.environ[name]}" for name in _FOR_PYTHON if name in os.environ]
        script = shlex.join(["exec", "env", *needed, *words])
        match self.launcher:
            case "local":
                return words
            case "ssh":
                return [*_SSH, "--", self.name, script]
            case "srun":
                return [*_SRUN, f"--nodelist={self.name}", *words]
            case "pbsdsh":
                logged = f"{script} 2>>{shlex.quote(str(log))}"
                return ["pbsdsh", "-n", str(self.index), "--", "/bin/sh", "-c", logged]

    def environment(self) -> Mapping[str, str]:
        """srun reads its options from variables, and the job's are for steps of another shape."""
        return {
            name: value
            for name, value in os.environ.items()
            if self.launcher != "srun"
            or name.startswith(_FOR_SRUN)
            or not name.startswith(("SLURM_", "SRUN_"))
        }
