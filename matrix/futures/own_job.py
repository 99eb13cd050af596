"""The job that an executor makes for itself, from its commit to its close."""

import atexit
import contextlib
import os
import sys
import threading
import time

from matrix.client import access
from matrix.client.session import Session
from matrix.client.startup import Startup
from matrix.client.workers import end_workers
from matrix.cluster.directory import Directory
from matrix.futures import current, waiting
from matrix.futures.arguments import ExecutorArguments
from matrix.futures.job import OpenJob
from matrix.futures.script.script import Script
from matrix.futures.submit.numbering import Numbering
from matrix.futures.submit.specs import FIRST_VALUE, Specs
from matrix.futures.watchdog import Watchdog
from matrix.launcher.process.state import own_state
from matrix.model import requests as r
from matrix.model.command import Command
from matrix.model.errors import ClusterError, InputError
from matrix.model.job import JobSpec, Python
from matrix.model.process import ProcessState
from matrix.model.records import Job, Layout


class OwnJob(OpenJob):
    script: Script

    def __init__(self, directory: Directory, arguments: ExecutorArguments) -> None:
        self.arguments = arguments
        self._run = 0
        self._is_closed = False
        """There is nothing left for the watchdog to do."""
        # First, as connecting to a large cluster raises the limit on open files.
        process = own_state()
        with contextlib.ExitStack() as stack:
            if access.goes_to_queue(directory):
                from matrix.client.queue.agent import anchored

                session = stack.enter_context(anchored(directory))
            else:
                session = stack.enter_context(access.require(directory, Startup()))
            super().__init__(session, self._take_id(session), stack, keeps_values=self.is_durable)
            watchdog = Watchdog(directory, self.id, self._run)
            stack.callback(lambda: watchdog.release(is_job_closed=self._is_closed))
            folder = self._storage.folder_for_workers
            self.script = Script(self.packer, self._blank(process), arguments.initializer, folder)
            self.specs = Specs(session, self.id, self.script.spec(), is_first=self._run <= 1)
            self._numbering = self._commit()
            session.announce_presence(owns=self.id)
            self._start(stack, self._numbering, self._run or None)
            self._resources = stack.pop_all()
        atexit.register(self._at_exit)

    def _blank(self, process: ProcessState) -> JobSpec:
        arguments, takes_spec = self.arguments, self.session.has_our_format
        if arguments.max_calls:
            access.refuse_other_release(self.session, "it knows no max_tasks_per_child")
        executable = os.fsencode(sys.executable)
        return JobSpec(
            command=Command((FIRST_VALUE,)),
            directory=b"",
            name=arguments.name,
            process=process,
            max_running=arguments.max_workers,
            python=Python(executable, b"", takes_spec, arguments.max_calls, self._run),
            depth=current.depth_of_children(),
        )

    def _take_id(self, session: Session) -> int:
        return session.call(r.CATALOGUE, r.NewJob(self.arguments.name, is_open=True))

    def _record(self) -> Job:
        return Job(
            id=self.id,
            spec=self.specs.base,
            chunks=0,
            submitted=time.time(),
            has_parents=True,
            open_in_epoch=self.session.epoch.number,
            eligibility=self.session.eligibility,
        )

    def _commit(self) -> Numbering:
        session = self.session
        session.call(self._home, r.Commit(self._record(), Layout([], [])))
        if session.has_our_format and access.is_in_task_of(session.directory):
            # The watchdog is among the task's processes, and would be killed with them.
            outer, call = int(os.environ["MATRIX_JOB"]), current.attempt
            inner = r.AddInnerJob(outer, call.position if call else None, self.id)
            session.call(session.home_of(outer), inner)
        return Numbering()

    def shutdown(self, *, wait: bool, cancel_futures: bool = False) -> None:
        if os.getpid() != self._pid:
            return
        self.callbacks.close()
        if cancel_futures:
            self._control.wait_for_start(self.callbacks.unfinished)
            self.cancel_all(only_queued=True)
        if wait and threading.current_thread() is not self.callbacks.thread:
            try:
                with waiting.waiting():
                    self.callbacks.thread.join()
            except KeyboardInterrupt:
                self.interrupt()
                raise

    def on_error(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.interrupt()

    def interrupt(self) -> None:
        """Ctrl-C reaches a local pool's workers by itself, and must be passed on to ours."""
        if os.getpid() == self._pid:
            self.callbacks.close()
            self.cancel_all(only_queued=False)

    def _at_exit(self) -> None:
        if isinstance(error := getattr(sys, "last_value", None), BaseException):
            self.on_error(error)
        self.shutdown(wait=True)

    def _end(self) -> None:
        """Every future has its result, so a cluster that is lost now costs the user nothing."""
        try:
            with self._resources, contextlib.suppress(ClusterError, InputError):
                self.script.close()
                self._downloads.keep()
                self._storage.sweeper.stop()
                try:
                    if self.callbacks.broken_reason is None:
                        self._close()
                finally:
                    if not self.is_durable:
                        self._storage.remove_files()
        finally:
            atexit.unregister(self._at_exit)

    def _close(self) -> None:
        self.outbox.drain()
        self.session.call(self._home, r.Close(self.id, self._numbering.total))
        self._await_end()
        self._storage.remove_blobs()
        self._is_closed = self.callbacks.broken_reason is None

    def _await_end(self) -> None:
        """A temporary cluster stops when we leave only if it knows that the job has ended."""
        summary = self.session.call(self._home, r.PollSummary(self.id))
        while summary and not summary.is_finished and self.callbacks.broken_reason is None:
            summary = self.session.call(self._home, r.PollSummary(self.id, summary.version))
        end_workers(self.session, self.id)
