"""What `submitit.JobEnvironment()` gives in a job, from the variables that its script exports."""

import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, NoReturn

from submitit import JobEnvironment

OWNER = "SUBMITIT_MATRIX_OWNER"
OWNER_VARIABLES = ("MATRIX_DIR", "MATRIX_JOB", "MATRIX_TASK")
STARTED = "SUBMITIT_MATRIX_STARTED"
"""The host's uptime as the attempt began."""
PORT = "SUBMITIT_MATRIX_PORT"
"""What MATRIX gave as MASTER_PORT."""
STOPPED = 128 + signal.SIGTERM


class MatrixJobEnvironment(JobEnvironment):
    _env: ClassVar[dict[str, str]] = {
        "job_id": "SUBMITIT_MATRIX_JOB_ID",
        "array_job_id": "SUBMITIT_MATRIX_ARRAY_JOB_ID",
        "array_task_id": "SUBMITIT_MATRIX_ARRAY_TASK_ID",
        "num_tasks": "SUBMITIT_MATRIX_NTASKS",
        "num_nodes": "SUBMITIT_MATRIX_NODES",
        "node": "SUBMITIT_MATRIX_NODE",
        "global_rank": "SUBMITIT_MATRIX_RANK",
        "local_rank": "SUBMITIT_MATRIX_LOCAL_RANK",
    }

    def activated(self) -> bool:
        # An ordinary task that a submitit job has submitted inherits all that job's variables.
        task = " ".join(os.environ.get(name, "") for name in OWNER_VARIABLES)
        return super().activated() and os.environ.get(OWNER) == task

    @property
    def hostnames(self) -> Sequence[str]:
        if self.num_nodes == 1:
            return [self.hostname]
        of_ranks = Path(os.environ["MATRIX_HOSTFILE"]).read_text().split()
        return of_ranks[:: self.num_tasks // self.num_nodes]

    def _requeue(self, countdown: int) -> NoReturn:
        """MATRIX runs the task again: as an interrupted one, or else with one of its retries."""
        raise SystemExit(STOPPED)
