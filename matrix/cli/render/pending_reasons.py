"""Says in words what a task waits for, or why it was skipped."""

from matrix.client.query.parents import Ancestry, BlockingParent
from matrix.client.query.reader import STATES, JobReader, TaskRecord
from matrix.formats.wording import printable
from matrix.model.job import CHUNK_TASKS
from matrix.model.states import StateCode

PARENTS_SHOWN = 5
_ENDINGS = {"cancelled": "was cancelled", "skipped": "was skipped"}


def label(task: TaskRecord) -> str:
    return f"task {task.index}" + (f" ({printable(task.name)})" if task.name else "")


class PendingReasons:
    def __init__(self, reader: JobReader) -> None:
        self._job = reader.id
        self._after = reader.job.spec.after
        self._adopted = reader.job.adopted
        self._ancestry = Ancestry(reader)
        self._jobs = self._ancestry.blocking_jobs(reader.id)

    def of_every_task(self, code: int) -> str | None:
        """Returns the reason that all waiting or skipped tasks share, if it is an earlier job."""
        if code == StateCode.WAITING:
            awaited = (
                f"job {job} to {'succeed' if job in self._after else 'end'}" for job in self._jobs
            )
            return "for " + " and ".join(awaited) if self._jobs else None
        reasons = [
            f"job {job} {'did not succeed' if summary else 'has been forgotten'}"
            for job, summary in self._jobs.items()
            if summary is None or summary.is_finished
        ]
        return " and ".join(reasons) or None

    def of(self, task: TaskRecord) -> str:
        if reason := self.of_every_task(task.code):
            return reason
        adopted = self._adopted.get(task.chunk * CHUNK_TASKS + task.offset)
        if adopted and task.code == StateCode.WAITING:
            return f"for its attempt in job {adopted.job}, which it has adopted"
        found = self._ancestry.blocking_parents(self._job, task.chunk, task.offset)
        if task.code == StateCode.WAITING:
            names = [self._name(one) for one in found[:PARENTS_SHOWN]]
            return f"for {_joined(names, len(found))}" if found else "about to be released"
        if not (ended := [one for one in found if one.has_ended]):
            return "what it came after had not succeeded; `matrix retry` looks again"
        reason = _joined([self._ending(one) for one in ended[:PARENTS_SHOWN]], len(ended))
        origin = self._ancestry.origin(ended[0])
        if origin.code != StateCode.SKIPPED and origin not in ended[:PARENTS_SHOWN]:
            reason += f", because {self._ending(origin)}"
        return reason

    def _name(self, parent: BlockingParent) -> str:
        task = self._ancestry.task(parent)
        elsewhere = "" if parent.job == self._job else f" of job {parent.job}"
        return (label(task) if task else "an unknown task") + elsewhere

    def _ending(self, parent: BlockingParent) -> str:
        state = "is gone" if parent.code is None else STATES[parent.code]
        return f"{self._name(parent)} {_ENDINGS.get(state, state)}"


def _joined(shown: list[str], total: int) -> str:
    return ", ".join(shown) + (f" and {total - len(shown):,} more" if total > len(shown) else "")
