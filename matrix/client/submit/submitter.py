"""What this process would pass on to a child, and so passes on to its tasks."""

import os

from matrix.model.process import ProcessState


def environment() -> dict[bytes, bytes]:
    return dict(os.environb)


def process_state() -> ProcessState:
    os.umask(umask := os.umask(0o077))
    return ProcessState(umask)
