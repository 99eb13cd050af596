"""Numbers the chunks that a client appends to its job, and their tasks."""


class Numbering:
    """For a job's own client, which need not ask anybody."""

    def __init__(self, chunk: int = 0, index: int = 1, total: int = 0) -> None:
        self._chunk, self._index = chunk, index
        self.total = total
        """The tasks that the job's clients have sent."""

    def take(self) -> int | None:
        """The next chunk's number, or None if `refill` must come first."""
        self._chunk += 1
        return self._chunk - 1

    def refill(self) -> None:
        """Unlike the other methods, it may block."""

    def first_index(self, chunk: int, size: int) -> int:
        """It is called once for each chunk, in order."""
        self._index += size
        self.total += size
        return self._index - size
