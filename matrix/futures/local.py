"""`matrix.LocalCluster`."""

import atexit
import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import Self

from matrix.client import access, shutdown
from matrix.client.log import log
from matrix.client.startup import Startup
from matrix.cluster.bootstrap.shape import Shape
from matrix.cluster.directory import Directory
from matrix.futures.options import whole
from matrix.futures.results.downloads import keep_results_of
from matrix.launcher.process import tree
from matrix.model.errors import InputError
from matrix.model.settings import ClusterSettings

temporary_directories: set[Path] = set()
"""Those of this program's open clusters that are deleted with them."""


class LocalCluster:
    """Real daemons on this machine, until it is closed or this process ends.

    `cores` is per node, and may exceed what the machine has. Without a `dir`, its records are kept
    in a temporary directory, and deleted with it.
    """

    def __init__(
        self, nodes: int = 1, cores: int | None = None, *, dir: str | os.PathLike[str] | None = None
    ) -> None:
        try:
            shape = Shape(whole("nodes", nodes), None if cores is None else whole("cores", cores))
        except InputError as error:
            raise ValueError(str(error)) from None
        self.dir = Path(tempfile.mkdtemp(prefix="matrix-") if dir is None else dir).absolute()
        directory = Directory(self.dir)
        started: list[list[int]] = []
        # Temporary, so that it stops by itself if this process is killed.
        settings = ClusterSettings(is_temporary=True, keeper=tree.identity(os.getpid()))
        with contextlib.ExitStack() as stack:
            if dir is None:
                stack.callback(shutil.rmtree, self.dir, ignore_errors=True)
                temporary_directories.add(self.dir)
                stack.callback(temporary_directories.discard, self.dir)
            startup = Startup(shape, settings, on_started=started.append)
            with contextlib.ExitStack() as present:
                session = present.enter_context(access.require(directory, startup))
                if not (started or _is_left_over(session.settings)):
                    raise ValueError(
                        f"a cluster is already up in {self.dir}. Join it with Executor."
                    )
                stack.callback(shutdown.stop, directory)
                if not started:
                    log.warning(
                        "matrix: took over the cluster that a program left in %s.", self.dir
                    )
                    stack.push(present.pop_all())  # Its daemons watch for that program, not for us.
            self._resources = stack.pop_all()
        self._pid = os.getpid()
        atexit.register(self.close)

    def close(self) -> None:
        """Stop the daemons, and whatever they are running."""
        atexit.unregister(self.close)
        if os.getpid() == self._pid:
            keep_results_of(self.dir)
            self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _is_left_over(settings: ClusterSettings) -> bool:
    """The program that made it has died, and its jobs have kept it up."""
    return settings.keeper is not None and not tree.is_alive(tree.ProcessIdentity(*settings.keeper))
