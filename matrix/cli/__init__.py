"""The `matrix` command."""

import sys
from typing import NoReturn

INTERRUPTED = 130


def main() -> NoReturn:
    try:
        # Loading is most of a short command's life, so Ctrl-C often lands here.
        from matrix.cli.group import run

        status = run()
    except KeyboardInterrupt:
        status = INTERRUPTED
    sys.exit(status)
