"""The task that this process is running, if it is a worker."""

import os
from typing import Protocol

from matrix.model.job import MAX_DEPTH, JobSpec
from matrix.model.launcher_messages import Attempt


class Children(Protocol):
    def end(self, *, has_failed: bool) -> None:
        """The call has returned or raised."""


# Read as the worker starts, since a function may change the environment.
cluster_dir, job = os.environ.get("MATRIX_DIR"), os.environ.get("MATRIX_JOB", "")
spec: JobSpec | None = None
"""None outside a worker, and under daemons of the first release."""
attempt: Attempt | None = None
"""Of the call in progress."""
children: Children | None = None
"""Set once that call has asked for its executor."""


def depth_of_children() -> int:
    if spec is not None and spec.depth >= MAX_DEPTH:
        raise RecursionError(f"tasks may submit tasks to a depth of {MAX_DEPTH}, and no deeper")
    return spec.depth + 1 if spec else 0
