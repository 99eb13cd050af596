"""Says what `--resume` has done."""

from collections.abc import Iterable

from matrix.client.query.reader import JobReader
from matrix.client.resume.inherit import ResumeResult
from matrix.formats.lines import Say
from matrix.formats.wording import listed, plural, printable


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
    for later, job in resumed.stranded:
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
