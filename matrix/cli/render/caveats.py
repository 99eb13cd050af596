"""What a job's closing summary must say even if every task has succeeded."""

from collections.abc import Iterator

from matrix.cli.render.pending_reasons import label
from matrix.cli.render.terminal import say
from matrix.client.query.reader import JobReader, TaskRecord
from matrix.formats.caveats import HOW_TO_WAIT, killed_in_words, unmet_in_words
from matrix.formats.wording import plural, printable
from matrix.model.outcome import Caveats

TASKS_SHOWN = 5


def mention_caveats(reader: JobReader) -> None:
    """It reads the results only of chunks whose counts show a caveat."""
    counts = reader.all_counts()
    killed = _killed(reader, sorted(one.chunk for one in counts if one.with_killed))
    unmet = _unmet(reader, sorted(one.chunk for one in counts if one.with_unmet))
    shed = _shed(reader, sorted(one.chunk for one in counts if one.with_shed))
    for message in filter(None, (killed, unmet, shed)):
        say(message)


def _shed(reader: JobReader, chunks: list[int]) -> str:
    results = ((task.index, task.result) for task in reader.tasks(chunks))
    indexes = [index for index, one in results if one and one.times_shed and not one.origin]
    if not indexes:
        return ""
    which = ", ".join(map(str, indexes[:TASKS_SHOWN])) + ", ..." * (len(indexes) > TASKS_SHOWN)
    return (
        f"job {reader.id}: {plural(len(indexes), 'task')} ran again with more memory ({which}), as "
        "a node was running out. That used no retry."
    )


def _killed(reader: JobReader, chunks: list[int]) -> str:
    lines, tasks = [], 0
    for task, its in _with_caveats(reader, chunks):
        if its.killed and (tasks := tasks + 1) <= TASKS_SHOWN:
            lines.append(f"  {label(task)}: {printable(killed_in_words(its.killed))}")
    if not tasks:
        return ""
    if tasks > TASKS_SHOWN:
        lines.append(f"  and {plural(tasks - TASKS_SHOWN, 'more task')}")
    heading = f"job {reader.id}: killed the processes that {plural(tasks, 'task')} left running"
    return "\n".join([f"{heading}. Their work may be missing.", *lines, HOW_TO_WAIT])


def _unmet(reader: JobReader, chunks: list[int]) -> str:
    """One example will do: it is the node that falls short, and so for all of its tasks."""
    for task, its in _with_caveats(reader, chunks):
        if its.unmet:
            return (
                f"job {reader.id}: some tasks, such as {label(task)}, {unmet_in_words(its.unmet)}"
            )
    return ""


def _with_caveats(reader: JobReader, chunks: list[int]) -> Iterator[tuple[TaskRecord, Caveats]]:
    for task in reader.tasks(chunks):
        if task.result and task.result.outcome.caveats:
            yield task, task.result.outcome.caveats
