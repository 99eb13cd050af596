"""Which of a job's tasks `--resume` would run."""

from collections import deque
from collections.abc import Sequence

from matrix.client.files import StampCollector
from matrix.client.query.reader import Table
from matrix.client.resume.earlier import EarlierJobs
from matrix.client.resume.new_tasks import new_tasks
from matrix.client.resume.plan import ResumePlan, select_redo
from matrix.client.session import Session
from matrix.client.submit.description import JobDescription
from matrix.client.submit.submission import lineage_of
from matrix.client.tables import current_summary
from matrix.cluster.directory import Directory
from matrix.model.job import CHUNK_TASKS
from matrix.quote.tasks import ListedTasks


def left_to_run(
    table: Table,
    directory: Directory,
    description: JobDescription,
    tasks: ListedTasks,
    redo: Sequence[str],
) -> tuple[list[int], list[int]]:
    """Returns the tasks' places, and the unfinished jobs that `--resume` would supersede.

    A task that is running counts as left.
    """
    specs = description.ordering.specs
    session = table if isinstance(table, Session) and table.has_our_format else None
    lineage = lineage_of(directory, specs[0], description.workflow)
    with new_tasks(specs, lineage, description.resource_columns) as new:
        deque(new.register(tasks.chunks), maxlen=0)
        earlier, files = (
            EarlierJobs(table, new, may_write=False),
            StampCollector(directory, session),
        )
        unsettled = earlier.unsettled(also=())
        unfinished = [one.id for one in unsettled if not current_summary(table, one).is_finished]
        plan = ResumePlan(table, directory, new, earlier, files, {}, select_redo(new, redo))
        positions = (divmod(at, CHUNK_TASKS) for at, _ in plan.to_run(with_why=False))
        return [tasks.firsts[chunk] + offset for chunk, offset in positions], unfinished
