"""Apps with ranks. As under Parsl's MPI executor, one runs once, and starts its ranks itself.

A function with ranks would be called in every rank, so the app travels in a file to a command.
"""

from __future__ import annotations

import os
import pickle
import shutil
import sys
import tempfile
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from subprocess import CompletedProcess
from typing import Any

import cloudpickle
from parsl.app.errors import RemoteExceptionWrapper

import matrix
from matrix.integrations.parsl.apps import App

_RUN = f"import sys, {__name__} as mpi; mpi.run(*sys.argv[1:])"


class MpiCall:
    def __init__(self, run_dir: str, app: App, args: object, kwargs: object) -> None:
        # The app's pickle is inside the other, as it needs `sys.path` to be set first.
        call = pickle.dumps((sys.path, sys.argv, cloudpickle.dumps((app, args, kwargs))))
        self._folder = Path(tempfile.mkdtemp(prefix="matrix-mpi-", dir=os.path.abspath(run_dir)))
        (self._folder / "call").write_bytes(call)

    def submit(self, pool: matrix.Executor, launcher: str, launcher_options: str) -> Future[Any]:
        try:
            future = pool.shell(
                [sys.executable, "-P", "-c", _RUN, self._folder, launcher, launcher_options],
                check=False,
            )
        except BaseException:
            self.remove()
            raise
        return future

    def result(self, command: Future[CompletedProcess[bytes]]) -> Any:
        """The app's value, or its exception in Parsl's wrapper."""
        if (ended := command.result()).returncode and (self._folder / "error").exists():
            return self._load("error")
        ended.check_returncode()
        return self._load("result")

    def remove(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _load(self, name: str) -> Any:
        return pickle.loads((self._folder / name).read_bytes())


def run(folder: str, launcher: str, launcher_options: str) -> None:
    """In the task, on its first node."""
    os.environ.update(_variables(launcher, launcher_options))
    Path(folder, "error").unlink(missing_ok=True)  # An earlier attempt's.
    sys.path[:], sys.argv[:], call = pickle.loads(Path(folder, "call").read_bytes())
    try:
        app, args, kwargs = pickle.loads(call)
        Path(folder, "result").write_bytes(cloudpickle.dumps(app(*args, **kwargs)))
    except Exception as error:
        wrapper = RemoteExceptionWrapper(type(error), error, error.__traceback__)
        Path(folder, "error").write_bytes(cloudpickle.dumps(wrapper))
        sys.exit(1)


def _variables(launcher: str, launcher_options: str) -> Mapping[str, str]:
    """A launcher needs no list of hosts here: MATRIX has told it where the ranks go."""
    hosts = Path(os.environ["MATRIX_HOSTFILE"]).read_text().split()
    nodes = list(dict.fromkeys(hosts))
    arguments = f"-n {len(hosts)} {launcher_options}".strip()
    return {
        "PARSL_MPI_PREFIX": f"{launcher} {arguments}",
        "PARSL_MPIEXEC_PREFIX": f"mpiexec {arguments}",
        "PARSL_SRUN_PREFIX": f"srun {arguments}",
        "PARSL_MPI_NODELIST": ",".join(nodes),
        "PARSL_NUM_NODES": str(len(nodes)),
        "PARSL_NUM_RANKS": str(len(hosts)),
        "PARSL_RANKS_PER_NODE": str(max(map(hosts.count, nodes))),
    }
