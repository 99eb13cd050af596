"""What `Client` and `Job` tell of jobs and tasks. The fields are those of --json."""

from dataclasses import dataclass

from matrix.model.outcome import Reason
from matrix.model.states import State


@dataclass(frozen=True, slots=True, kw_only=True)
class JobStatus:
    """A job's tasks, counted by state, as by `matrix status`."""

    job: int
    name: str | None
    total: int
    waiting: int
    ready: int
    running: int
    succeeded: int
    failed: int
    cancelled: int
    skipped: int
    command: str | None
    submitted: float
    held: bool

    @property
    def unfinished(self) -> int:
        """How many tasks have not ended."""
        return self.waiting + self.ready + self.running


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskStatus:
    """A task, as `matrix tasks` lists it. None stands for what is not known."""

    index: int
    name: str | None
    command: str | None
    input: list[str] | None
    state: State
    exit_code: int | None
    reason: Reason | None
    attempts: int
    nodes: list[str] | None
    cpus: int | None
    started: float | None
    ended: float | None
    seconds: float | None
    max_rss_bytes: int | None
    hosts: list[str] | None
    running_seconds: float | None
    memory_limit_bytes: int | None
    kind: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class TaskLogs:
    """What a task's last attempt printed. Both streams are None until an attempt has ended."""

    index: int
    stdout: str | None
    stderr: str | None
