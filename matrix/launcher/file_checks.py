"""Stamps files for a client. It takes no slot, so a busy node answers as soon as an idle one."""

from functools import lru_cache, partial

from matrix.formats.stamps import Stamper
from matrix.launcher.process.environment import NodeInfo
from matrix.launcher.reports import Reporter
from matrix.launcher.threads import Threads, waiting_to
from matrix.model.launcher_messages import Stamp

THREADS = 16


class FileChecker:
    def __init__(self, threads: Threads, reporter: Reporter, node: NodeInfo) -> None:
        self._threads = threads
        self._reporter = reporter
        self._stamper_of = lru_cache(maxsize=1)(lambda check: Stamper(node.cluster_dir))

    def stamp(self, order: Stamp) -> None:
        look = partial(_look, self._stamper_of(order.check), order)
        self._threads.run(look, partial(self._reporter.stamped, order))


def _look(stamper: Stamper, order: Stamp) -> list[int]:
    stamps = []
    for query in order.queries:
        waiting_to("look at", query.path)
        stamps.append(stamper.stamp(query))
    return stamps
