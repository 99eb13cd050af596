"""Takes what a function logs and warns to the client's handlers."""

from matrix.futures.worker.values import WorkerValues


def client_settings() -> bytes | None:
    """For `WorkerSetup.logging`."""
    return None


class LogCapture:
    def __init__(self, settings: bytes | None, values: WorkerValues) -> None:
        pass

    def take(self) -> bytes | None:
        """The `Outcome.log` of the call that has just ended."""
        return None
