"""Cancels an executor's job, or closes a durable one, if its process dies, however it does.

A shell waits on a pipe that only the client has open. The kernel closes it, so a client that is
merely paused, or keeps the GIL, is never taken for dead.
"""

import contextlib
import os
import subprocess
import sys

from matrix.client import access
from matrix.client.control import cancel
from matrix.client.query.reader import read_job
from matrix.client.queue.agent import Agent
from matrix.cluster.diagnosis import RecordsLost
from matrix.cluster.directory import Directory
from matrix.daemon.interpreter import python
from matrix.futures.durable.stored import count_calls, script_identities
from matrix.futures.storage import Storage, identity_of
from matrix.model.requests import Close

_pipes: set[int] = set()


def _close_pipes() -> None:
    """A forked child must not keep its dead parent's job alive."""
    while _pipes:
        os.close(_pipes.pop())


os.register_at_fork(after_in_child=_close_pipes)


class Watchdog:
    def __init__(self, directory: Directory, job: int, run: int) -> None:
        """`run` is 0 unless the job is durable."""
        theirs, self._pipe = os.pipe()
        _pipes.add(self._pipe)
        canceller = python(__name__, directory.path, identity_of(directory), job, run)
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r word || exec "$@"', "matrix-watcher", *canceller],
            stdin=theirs,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        os.close(theirs)

    def release(self, *, is_job_closed: bool) -> None:
        """Let the watchdog go. It ends the job first, unless that has been done."""
        if is_job_closed:
            with contextlib.suppress(BrokenPipeError):
                os.write(self._pipe, b"\n")
        _pipes.remove(self._pipe)
        os.close(self._pipe)
        if is_job_closed:
            self._process.wait()


def _end(directory: Directory, identity: str, job: int, run: int) -> None:
    """With no cluster up there is nothing to do: the next start does the same.

    A cluster that cannot read some records may yet go on, so this tries for as long as that is up.
    """
    while identity_of(directory) == identity:
        with contextlib.suppress(RecordsLost), access.open_session(directory) as session:
            if session is not None and run and read_job(session, job):
                total = count_calls(script_identities(session, job))
                session.call(session.home_of(job), Close(job, total, run))
            elif session is not None and not run:
                if reader := read_job(session, job):
                    cancel(session, reader)
                storage = Storage(session, job)
                storage.remove_files()
                storage.remove_blobs(always_compact=True)
                if directory.has_policy and session.has_our_format:
                    Agent(session).settle()  # The allocations that it has asked for may be pending.
            return


if __name__ == "__main__":
    _end(Directory.find(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
