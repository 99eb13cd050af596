"""Submits a job that the command then follows, and that Ctrl-C cancels."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from matrix.cli.interrupt import cancel_on_interrupt
from matrix.cli.render.summary import print_summary
from matrix.cli.render.terminal import say
from matrix.cli.temporary import connect_or_start, mention_paused
from matrix.client.query.reader import JobReader
from matrix.client.queue.submitting import mention_temporary
from matrix.client.resume.result import ResumeResult
from matrix.client.session import Session
from matrix.client.tables import reopening_reader
from matrix.cluster.directory import Directory
from matrix.model.records import Summary

if TYPE_CHECKING:
    from matrix.client.queue.watch import QueueWatch


Submit = Callable[[Session], tuple[JobReader, ResumeResult]]
Announce = Callable[[JobReader, ResumeResult], None]
"""Is called once the job is stored, and Ctrl-C would cancel it."""


class FollowedJob(NamedTuple):
    source: "Session | QueueWatch"
    reader: JobReader
    resumed: ResumeResult
    began: float
    while_running: ExitStack

    def conclude(self, summary: Summary, *, quiet: bool) -> int:
        """Prints the summary of the finished job, and returns the command's exit status."""
        self.while_running.close()
        seconds = time.monotonic() - self.began
        output_dir = self.source.directory.output(self.reader.id)
        return print_summary(self.reader, summary, output_dir, seconds, quiet=quiet)


@contextmanager
def in_cluster(
    directory: Directory,
    submit: Submit,
    announce: Announce,
    local_nodes: int | None,
    cores: int | None,
    no_pin: bool,
) -> Iterator[FollowedJob]:
    """In the one that is up, or else in a temporary one of this shape."""
    with connect_or_start(directory, local_nodes, cores, no_pin) as (session, paused):
        began = time.monotonic()
        submitted, resumed = submit(session)
        session.only_watch()
        with reopening_reader(session, submitted) as reader, ExitStack() as while_running:
            while_running.enter_context(cancel_on_interrupt(session, reader))
            announce(reader, resumed)
            mention_paused([job for job in paused if job not in resumed.superseded])
            if session.pilot is None:
                mention_temporary(session, reader.id, say)
            yield FollowedJob(session, reader, resumed, began, while_running)


@contextmanager
def in_queue(directory: Directory, submit: Submit, announce: Announce) -> Iterator[FollowedJob]:
    """For the allocations of the directory's policies."""
    from matrix.client.queue.agent import writing
    from matrix.client.queue.watch import QueueWatch

    with ExitStack() as while_running:
        with writing(directory, queues=True) as session:
            began = time.monotonic()
            submitted, resumed = submit(session)
            while_running.enter_context(cancel_on_interrupt(partial(writing, directory), submitted))
            announce(submitted, resumed)
        with QueueWatch(directory, owns=submitted.id) as watch:
            yield FollowedJob(watch, JobReader(watch, submitted.job), resumed, began, while_running)
