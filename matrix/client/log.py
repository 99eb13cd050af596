"""Where a client's notices to the user go."""

from collections.abc import Callable


class _Log:
    """The logger `matrix.client`, which Python prints unless a program says otherwise."""

    def __init__(self) -> None:
        self.instead: Callable[[str], None] | None = None
        """The command line shows notices itself, and so need not load `logging`."""

    def warning(self, message: str, *arguments: object) -> None:
        if self.instead is not None:
            self.instead(message % arguments if arguments else message)
            return
        import logging

        logging.getLogger("matrix.client").warning(message, *arguments, stacklevel=2)


log = _Log()
