"""The job of `Executor(resume=True)`, which a script opens anew each time that it runs."""

import contextlib
import os
import sys
import weakref
from concurrent.futures import BrokenExecutor

from msgspec import msgpack
from msgspec.structs import replace

from matrix.client.access import refuse_other_release
from matrix.client.log import log
from matrix.client.query.reader import JobReader, read_job
from matrix.client.session import Deadline, Session
from matrix.cluster.directory import Directory
from matrix.formats.wording import plural
from matrix.futures.arguments import ExecutorArguments
from matrix.futures.durable.calls import IdentifiedCalls
from matrix.futures.durable.descriptions import Describer
from matrix.futures.durable.earlier import EarlierCalls
from matrix.futures.durable.future import CallFuture
from matrix.futures.durable.rerun import Rerun
from matrix.futures.durable.stored import count_calls, script_identities
from matrix.futures.local import temporary_directories
from matrix.futures.own_job import OwnJob
from matrix.futures.submit.numbering import Numbering
from matrix.home import keys
from matrix.launcher.process import tree
from matrix.model import requests as r
from matrix.model.errors import ClusterError, InputError
from matrix.model.records import ScriptRun
from matrix.model.requests import ABSENT_S, PRESENCE_S
from zht.client.connection import ConnectionClosed

QUIET_TICKS = 4
"""A script that has made no call for so many of the link's ticks is taken to be waiting."""
_POLL_S = 0.01

_open = weakref.WeakSet["DurableJob"]()


class DurableJob(OwnJob):
    is_durable = True
    future_type = CallFuture

    def __init__(self, directory: Directory, arguments: ExecutorArguments) -> None:
        self._rerun: Rerun | None = None
        self._is_whole = True
        """The script has not been cut short."""
        self._is_awaited = True
        self._has_left = False
        self._made = self._quiet_ticks = self._told_of = self._told_of_unwanted = 0
        super().__init__(directory, arguments)
        _open.add(self)

    # Opening.

    def _take_id(self, session: Session) -> int:
        refuse_other_release(session, "a job cannot outlive its executor there")
        if session.directory.path in temporary_directories:
            log.warning("matrix: nothing can be resumed on a LocalCluster that has no dir=.")
        job = session.call(r.CATALOGUE, r.NewJob(self.arguments.name, True, is_durable=True))
        ours = (one for one in list(_open) if one.session.directory == session.directory)
        if not all(one._give_way() for one in ours if one.id == job):
            raise RuntimeError(
                f"{self.arguments.name!r} is job {job}, which another executor of this program has "
                "open. Call its shutdown(wait=False) first, or use another name."
            )
        reader = read_job(session, job)
        last = reader.job.run if reader else None
        if reader and last:
            _refuse_if_running(session, reader, last)
        self._run = last.number + 1 if last else 1
        return job

    def _commit(self) -> Numbering:
        session, process = self.session, tree.identity(os.getpid())
        assert process is not None
        program = os.path.basename(sys.argv[0]) if sys.argv[0] not in ("", "-", "-c") else "Python"
        printable = os.fsencode(program).decode(errors="replace")
        host, limit = os.uname().nodename, self.arguments.max_workers
        run = ScriptRun(self._run, printable, host, process, limit)
        try:
            record = session.call(self._home, r.Attach(replace(self._record(), run=run)))
        except InputError:
            self._is_closed = True  # It is another program's to close.
            raise
        reader = JobReader(session, record)
        identities = {}
        if self._run > 1:
            _await_fence(session, self.id, self._run)
            identities = script_identities(session, self.id)
        if identities:
            self._rerun = Rerun(self, reader, EarlierCalls(identities))
        directory, inherited = os.fsencode(session.directory.path), self.script.inherited
        describer = Describer(directory, self.arguments.initializer, inherited)
        self.calls = IdentifiedCalls(self, describer, self._rerun)
        if not identities:
            return Numbering()
        state = reader.state(last := max(identities))
        return Numbering(last + 1, state.first + len(state.codes), count_calls(identities))

    # While it is open.

    def before_new_calls(self) -> None:
        self._storage.files.hand_out()

    def _on_tick(self) -> None:
        super()._on_tick()
        if self._rerun is not None:
            made = sum(list(self._rerun.fates.values()))
            self._quiet_ticks = self._quiet_ticks + 1 if made == self._made else 0
            self._made = made
            if self._quiet_ticks == QUIET_TICKS:
                self.callbacks.post(self._on_quiet)

    def _on_quiet(self) -> None:
        """Errors are ignored here, as the link finds and reports a lost cluster."""
        with contextlib.suppress(ClusterError, InputError, ConnectionClosed):
            self._settle(is_waiting=bool(self.callbacks.unfinished), is_final=False)
            if not self._told_of:
                self._tell_of_found()

    def _settle(self, *, is_waiting: bool, is_final: bool) -> None:
        unwanted = (
            self._rerun.settle(is_waiting=is_waiting, is_final=is_final) if self._rerun else 0
        )
        count, self._told_of_unwanted = unwanted - self._told_of_unwanted, unwanted
        if count > 0:
            message = "matrix: %s: cancelled %s of an earlier run, which this run has not made."
            log.warning(message, self.arguments.name, plural(count, "unfinished call"))

    def _tell_of_found(self) -> None:
        if self._rerun and (made := (fates := self._rerun.fates.copy()).total()) > self._told_of:
            self._told_of = made
            found = f"found {fates['found']:,} of {plural(made, 'call')} done"
            adopted = f", and {fates['adopted']:,} under way" if fates["adopted"] else ""
            log.warning("matrix: %s: %s%s.", self.arguments.name, found, adopted)

    # Leaving.

    def shutdown(self, *, wait: bool, cancel_futures: bool = False) -> None:
        self._is_awaited = wait
        super().shutdown(wait=wait, cancel_futures=cancel_futures)

    def on_error(self, error: BaseException) -> None:
        self.interrupt()

    def interrupt(self) -> None:
        self._is_whole = False
        self._leave()

    def _at_exit(self) -> None:
        if not self._is_awaited:
            self._leave()
        super()._at_exit()

    def _give_way(self) -> bool:
        """This program opens the job again. Returns False if it still has a use for this run."""
        if not self._is_awaited or self.callbacks.broken_reason:
            self._leave()
        elif self.callbacks.unfinished or not self.callbacks.is_closing:
            return False
        self.callbacks.thread.join()
        return True

    def _leave(self) -> None:
        """The tasks go on, and their futures fail."""

        def let_go() -> None:
            if futures := list(self.callbacks.unfinished):
                self._has_left = True
                message = (
                    f"job {self.id} goes on without this program. Run that again for the results, "
                    f"or stop the job with `matrix cancel {self.id}`."
                )
                log.warning("matrix: %s", message)
                for future in futures:
                    self.callbacks.fail(future, BrokenExecutor(message))

        if os.getpid() == self._pid:
            self.callbacks.close()
            self.callbacks.post(let_go)

    def _on_broken(self, reason: str) -> None:
        again = f"What job {self.id} has finished is kept: run this program again to go on."
        super()._on_broken(f"{reason}\n{again}")

    def _close(self) -> None:
        self.outbox.drain()
        self._settle(is_waiting=False, is_final=self._is_whole)
        self._tell_of_found()
        self.session.call(self._home, r.Close(self.id, self._numbering.total, self._run))
        self._is_closed = True
        if self._is_whole and not self._has_left and (self._run == 1 or self._told_of):
            self._await_end()


def _refuse_if_running(session: Session, reader: JobReader, run: ScriptRun) -> None:
    """A program on another host counts as gone once it has been silent for a few seconds."""
    is_here, process = run.host == os.uname().nodename, tree.ProcessIdentity(*run.process)
    deadline = Deadline(session, 0 if is_here else ABSENT_S + PRESENCE_S)
    while reader.summary().is_open:
        if is_here and (process.pid == os.getpid() or not tree.is_alive(process)):
            return
        if not is_here and reader.id not in session.call(r.CATALOGUE, r.GetFollowedJobs()):
            return
        if is_here or deadline.has_passed():
            raise RuntimeError(
                f"{reader.job.spec.name!r} is job {reader.id}, which {run.program} (process "
                f"{process.pid} on {run.host}) has open. End that first, or use another name."
            )
        session.pause(PRESENCE_S / 4)


def _await_fence(session: Session, job: int, run: int) -> None:
    """From then on no partition takes a chunk of an earlier run, whose last may be on its way."""
    deadline, behind = Deadline(session), list(range(session.partitions))
    while True:
        releases = session.call_all([(one, r.Get(keys.release(job))) for one in behind])
        behind = [one for one, last in zip(behind, releases, strict=True) if _run_of(last) < run]
        if not behind:
            return
        deadline.check()
        session.pause(_POLL_S)


def _run_of(release: bytes | None) -> int:
    return msgpack.decode(release, type=r.Release).run if release else 0
