"""Ends the workers of a finished job, so that their memory is free and their files are flushed."""

import time

from matrix.client.session import Session
from matrix.model.node_requests import EndWorkers

PATIENCE_S = 3.0
"""A launcher sends SIGTERM to a worker that takes longer to exit, and needs no client for that."""
FIRST_POLL_S, SLOWEST_POLL_S = 0.005, 0.1


def end_workers(session: Session, job: int) -> None:
    nodes = list(session.view.by_name) if session.has_our_format else []
    deadline, rest_s = time.monotonic() + PATIENCE_S, FIRST_POLL_S
    while nodes and (left_s := deadline - time.monotonic()) > 0:
        answers = session.ask_nodes(EndWorkers(job), left_s, nodes)
        if nodes := [name for name, answer in answers.items() if answer != []]:
            time.sleep(rest_s)
            rest_s = min(2 * rest_s, SLOWEST_POLL_S)
