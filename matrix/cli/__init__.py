"""The `matrix` command."""

import atexit
import gc
import os
import sys
from contextlib import suppress
from typing import NoReturn

INTERRUPTED = 130


def main() -> NoReturn:
    returned: list[int] = []
    atexit.register(_skip_teardown, returned)  # First, so that it runs after all the others.
    gc.disable()  # Until the command's modules are loaded.
    try:
        # Loading is most of a short command's life, so Ctrl-C often lands here.
        from matrix.cli.group import run

        status = run()
    except KeyboardInterrupt:
        status = INTERRUPTED
    returned.append(status)
    sys.exit(status)


def _skip_teardown(returned: list[int]) -> None:
    """Python would now free every module and object, which takes a tenth of a short command."""
    with suppress(OSError, ValueError):  # Python then flushes again, and tells of the failure.
        for status in returned:
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            os._exit(status)


def cancel() -> NoReturn:
    """`matrix-cancel 1 2` is `matrix cancel 1,2`, for tools that take a program and add ids."""
    import subprocess

    jobs = sys.argv[1:]
    if not jobs or any(job.startswith("-") for job in jobs):
        print("Usage: matrix-cancel JOB...  For more, see `matrix cancel --help`.", file=sys.stderr)
        sys.exit(2)
    try:
        # In a child, which goes on when Snakemake loses patience after 2 s and kills this process.
        status = subprocess.call([sys.executable, "-P", "-m", "matrix", "cancel", ",".join(jobs)])
    except KeyboardInterrupt:
        status = INTERRUPTED
    sys.exit(status)
