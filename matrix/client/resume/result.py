"""What `--resume` has done, and how the user is told."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from matrix.client.query.reader import JobReader
from matrix.formats.lines import Say
from matrix.formats.wording import listed, plural, printable

if TYPE_CHECKING:
    from matrix.client.resume.orphans import OrphanedJob


class ResumeResult(NamedTuple):
    tasks: int = 0
    """How many successes were inherited."""
    superseded: Sequence[int] = ()
    """The earlier jobs that were unfinished."""
    orphans: Sequence["OrphanedJob"] = ()
    without_output: int = 0
    """How many tasks had succeeded, but run again because their output is lost."""
    notes: Sequence[str] = ()
    is_shared: bool = False


def mention_doubts(without_output: int, notes: Iterable[str], say: Say) -> None:
    if without_output:
        say(
            f"the output of {plural(without_output, 'task')} that had succeeded is lost, as its "
            "file is short or gone. Without its output, a task does not count as done."
        )
    for note in notes:
        say("note: " + "\n".join(map(printable, note.rsplit("\n", 1))))


def say_resumed(reader: JobReader, resumed: ResumeResult, say: Say, *, quiet: bool) -> None:
    if not quiet:
        say(f"{resumed.tasks} already done, {reader.summary().total - resumed.tasks} to run")
        if resumed.is_shared:
            say(f"sharing job {reader.id}, with its options, as another `matrix run` is running it")
        if resumed.superseded:
            say(f"job {reader.id} supersedes unfinished jobs: {listed(resumed.superseded)}")
        if adopted := len(reader.job.adopted) * (not resumed.is_shared):
            say(f"{plural(adopted, 'running task')} adopted, and not started again")
    mention_doubts(resumed.without_output, resumed.notes, say)
    for later, job in resumed.orphans:
        spec = later.job.spec
        head = f"job {later.id} comes after job {job}, which is superseded"
        if job in spec.after or job in spec.after_each:
            option = "--after" if job in spec.after else "--after-each"
            say(
                f"{head}, so the tasks that needed it are skipped.\n"
                f"To run them, submit it again with --resume {option} {reader.id}."
            )
        else:
            say(f"{head} and so has ended. It does not wait for job {reader.id}.")
