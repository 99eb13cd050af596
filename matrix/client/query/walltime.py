"""What the end of an allocation means for a job."""

from matrix.client.session import Session
from matrix.client.stopping import nodes_of
from matrix.cluster.liveness import Patience
from matrix.model.errors import ClusterError, OutOfTime
from matrix.model.records import Job
from matrix.model.requests import GetStatus

HOW_TO_CONTINUE = "Finished work is kept: `matrix run --resume` or `matrix up` continues the rest."
ALLOCATION_ENDING = f"the allocation is ending, and tasks remain.\n{HOW_TO_CONTINUE}"


class PilotCheck:
    """Tells a client whose job is for its own pilot when that has gone, and the cluster has not."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._patience: Patience | None = None

    def check(self) -> None:
        session, owner = self._session, self._session.eligibility.owner
        if session.pilot is None or owner is None or owner in session.pilots:
            self._patience = None
            return
        nodes, view = nodes_of(session, session.pilot), session.view
        has_left = any(gone.member.name in nodes and not gone.lost for gone in view.departed)
        if has_left or not nodes.isdisjoint(view.by_name):
            raise OutOfTime(ALLOCATION_ENDING)
        self._patience = self._patience or Patience(session.patience_s)
        if self._patience.has_run_out():  # Evicted nodes that are alive would have joined again.
            raise ClusterError(
                f"the nodes of {session.pilot.allocation} are lost.\n{HOW_TO_CONTINUE}"
            )


def is_out_of_time(session: Session, job: Job) -> bool:
    """Whether the job and those it waits for run nothing, and have no time to start anything."""
    spec, queued = job.spec, []
    for each in {job.id, *spec.after, *spec.after_any, *spec.after_each}:
        statuses = session.ask_nodes(GetStatus(each))
        is_running = any(run.job == each for one in statuses.values() for run in one.running)
        if is_running or statuses.keys() != session.view.by_name.keys():
            return False
        queued += [queue for status in statuses.values() for queue in status.queued]
    return bool(queued) and all(queue.is_out_of_time for queue in queued)
