"""Runs a node's searches for plans, each in a process of its own, which is this module.

A thread would hold the interpreter's lock, and so slow down the node's loop.
"""

import asyncio
import logging
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

from msgspec import msgpack

from matrix.daemon.interpreter import python
from matrix.planning.moldable.replan import Plan, PlanOrder, replan

PATIENCE_S = 30.0
"""How long a search may take beyond its own time, as to load Python from a slow file system."""

log = logging.getLogger("matrix")


def start_search(order: PlanOrder, on_planned: Callable[[Plan | None], None]) -> None:
    """Calls back on the loop, with None if the search has failed."""
    searching = asyncio.get_running_loop().run_in_executor(None, _run, order)
    searching.add_done_callback(lambda done: on_planned(done.result()))


def _run(order: PlanOrder) -> Plan | None:
    try:
        answer = subprocess.run(
            python("matrix.daemon.searches"),
            input=msgpack.encode(order, enc_hook=lambda widths: (widths.start, widths.stop)),
            stdout=subprocess.PIPE,
            timeout=order.seconds + PATIENCE_S,
            check=True,
        )
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("--fill goes without a plan for now: %s", error)
        return None
    return msgpack.decode(answer.stdout, type=Plan)


def _as_range(_: type, ends: Any) -> range:
    return range(*ends)


def main() -> None:
    order = msgpack.decode(sys.stdin.buffer.read(), type=PlanOrder, dec_hook=_as_range)
    deadline = time.monotonic() + order.seconds
    for plan in replan(order):  # noqa: B007 - the last one is the answer
        if time.monotonic() >= deadline:
            break
    sys.stdout.buffer.write(msgpack.encode(plan))


if __name__ == "__main__":
    main()
