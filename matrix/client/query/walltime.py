"""What the end of an allocation means for a job."""

from matrix.client.query.follow import is_paused
from matrix.client.query.reader import read_job
from matrix.client.session import Session
from matrix.cluster.liveness import Patience
from matrix.model.errors import ClusterError, OutOfTime
from matrix.model.records import Job, ScriptRun
from matrix.model.settings import Pilot
from zht.view import View

HOW_TO_CONTINUE = "Finished work is kept: `matrix run --resume` or `matrix up` continues the rest."
ALLOCATION_ENDING = "the allocation is ending, and tasks remain."


def script_of(run: ScriptRun) -> str:
    return "its Python program" if run.program == "Python" else run.program


def how_to_continue(job: Job) -> str:
    """Empty for the job of an executor that is not durable, as nothing continues that."""
    if job.run is not None:
        return f"Finished work is kept: run {script_of(job.run)} again, or `matrix up`, to go on."
    return HOW_TO_CONTINUE if job.open_in_epoch is None else ""


def advised(trouble: str, advice: str) -> str:
    return f"{trouble}\n{advice}".rstrip()


class PilotCheck:
    """Tells a client that waits for a job when its nodes have gone, and the cluster has not."""

    def __init__(self, session: Session, job: int, advice: str = "") -> None:
        self._advice = advice
        self._session = session
        self._job = job
        self._checked: View | None = None
        self._patience: Patience | None = None

    def check(self) -> None:
        session, pilot = self._session, self._session.pilot
        if session.view is self._checked:
            return
        view = session.view
        if pilot and pilot.allocation and pilot.idle_s is None and pilot.name not in session.pilots:
            self._on_own_gone(pilot, view)
            return
        is_all_temporary = all(one.pilot.is_temporary for one in session.pilots.values())
        if is_all_temporary and view.departed:
            reader = read_job(session, self._job)  # Its eligibility may have grown.
            if reader and is_paused(session, reader):
                trouble = (
                    f"the nodes that ran job {self._job} have left, and those of the other "
                    "allocations run only their own jobs."
                )
                raise OutOfTime(advised(trouble, self._advice))
        self._checked, self._patience = view, None

    def _on_own_gone(self, pilot: Pilot, view: View) -> None:
        nodes = self._session.nodes_of(pilot)
        has_left = any(gone.member.name in nodes and not gone.lost for gone in view.departed)
        # If they stopped as the last, a newcomer may have gone on and evicted them.
        is_cut_off = any(
            one and one.is_cut_off for one in map(self._session.epoch.heartbeat, nodes)
        )
        if has_left or is_cut_off or not nodes.isdisjoint(view.by_name):
            raise OutOfTime(advised(ALLOCATION_ENDING, self._advice))
        self._patience = self._patience or Patience(self._session.patience_s)
        if self._patience.has_run_out():  # Evicted nodes that are alive would have joined again.
            raise ClusterError(advised(f"the nodes of {pilot.allocation} are lost.", self._advice))
