"""Shows a job's output and progress until it is finished."""

import json
from typing import TYPE_CHECKING

from matrix.cli.render.progress import display
from matrix.cli.render.summary import mention_held
from matrix.cli.render.task_output import OutputPrinter
from matrix.cli.render.terminal import line
from matrix.client.query.follow import Interest, follow
from matrix.client.query.out_of_time import TimeCheck
from matrix.client.query.reader import JobReader, TaskRecord
from matrix.client.query.rows import task_row
from matrix.client.query.time_left import TimeLeft
from matrix.client.session import Session
from matrix.client.waiting import session_of
from matrix.cluster.diagnosis import Stopped
from matrix.model.errors import OutOfTime
from matrix.model.job import CHUNK_TASKS
from matrix.model.records import Summary
from matrix.model.states import StateCode

if TYPE_CHECKING:
    from matrix.client.queue.watch import QueueWatch


class JobMonitor:
    def __init__(
        self,
        session: "Session | QueueWatch",
        reader: JobReader,
        *,
        quiet: bool,
        tag: bool = False,
        as_json: bool = False,
        line_buffer: bool = False,
    ) -> None:
        self._session = session
        self._reader = reader
        self._printer = OutputPrinter(session.directory.output(reader.id), tag=tag)
        self._quiet = quiet
        self._as_json = as_json
        self._own_nodes: set[str] = set()
        self._live = None
        if line_buffer:
            from matrix.cli.render.line_buffer import LineBuffer

            self._live = LineBuffer(reader, self._printer, tag=tag)

    @property
    def has_lost_output(self) -> bool:
        return self._printer.has_lost_output

    def watch(self, interest: Interest, done_before: int = 0) -> Summary:
        with self._printer:
            return self._watch(interest, done_before)

    def _watch(self, interest: Interest, done_before: int) -> Summary:
        # Under a policy, the nodes to come are unknown, and no allocation's end is the job's.
        session = self._session if isinstance(self._session, Session) else None
        forecast = TimeLeft(session, self._reader).left_s if session else lambda _: None
        check = TimeCheck(session, self._reader).check if session else lambda _: None
        progress = display(self._reader.id, done_before, quiet=self._quiet, forecast=forecast)
        live = self._live
        if live and interest == "in-order":
            live.only_after(None)
        mention_held(self._reader.job)
        try:
            every_s = live.every_s if live else None
            for summary, tasks in follow(
                self._session, self._reader, interest, every_s, check=check
            ):
                for task in tasks:
                    if self._is_shown(task):
                        progress.hide()
                        self._print(task)
                    if live and interest == "in-order":
                        live.only_after(task)
                if live and not summary.is_finished and (current := session_of(self._session)):
                    nodes = [name for name in current.view.by_name if not self._ran_elsewhere(name)]
                    live.poll(current, nodes, progress.hide)
                progress.update(summary)
        except (Stopped, OutOfTime):
            if live:
                live.close()
            raise
        finally:
            progress.hide()
        if live:
            live.close()
        if self._as_json and interest != "in-order":
            for task in self._reader.without_results():
                self._print(task)
        return summary

    def _is_shown(self, task: TaskRecord) -> bool:
        if self._quiet and task.code == StateCode.SUCCEEDED:
            return False
        if task.result and task.result.origin is None and self._ran_elsewhere(task.result.nodes[0]):
            return False
        if self._as_json:
            return True
        # What an earlier job ran has been printed before.
        is_adopted = task.chunk * CHUNK_TASKS + task.offset in self._reader.job.adopted
        result = task.result
        return result is not None and (result.origin is None or is_adopted) and result.has_output

    def _ran_elsewhere(self, node: str) -> bool:
        """Of a job that allocations share, each `run` prints what its own nodes have run."""
        session = self._session
        if node in self._own_nodes or not isinstance(session, Session):
            return False
        if session.pilot is None or session.eligibility.owner is None or session.owns is None:
            return False
        self._own_nodes = session.nodes_of(session.pilot)
        return node not in self._own_nodes

    def _print(self, task: TaskRecord) -> None:
        if self._as_json:
            line(json.dumps(task_row(self._reader.job, task, {})))
        elif self._live:
            self._live.finish(task)
        else:
            self._printer.print(task, "stdout", err=False)
            self._printer.print(task, "stderr", err=True)
