"""The directory and the environment that tasks get."""

import os
from typing import NamedTuple, Self

from matrix.client.log import log

_SET_IN_PASSING = (
    *(b"MATRIX_", b"PYTEST_", b"KMP_", b"TF2_", b"TPU_", b"ENABLE_RUNTIME_UPTIME_TELEMETRY"),
    *(b"QT_QPA_", b"CUDA_MODULE_LOADING", b"TORCHINDUCTOR_CACHE_DIR", b"LINES", b"COLUMNS"),
)
"""The beginnings of variables that libraries set for themselves, as they will in a worker."""

variables: dict[bytes, bytes] = vars(os.environb)["_data"]
"""The dictionary behind `os.environ`, which is a hundred times quicker to compare."""


def directory_now() -> bytes | None:
    try:
        return os.getcwdb()
    except FileNotFoundError:
        return None


class Surroundings(NamedTuple):
    directory: bytes
    environment: dict[bytes, bytes]

    def now(self) -> Self:
        """If the current directory has been deleted, this one stays."""
        return self._replace(directory=directory_now() or self.directory, environment={**variables})

    def changed_variables(self, other: Self) -> list[str]:
        names = {name for name, _ in self.environment.items() ^ other.environment.items()}
        return sorted(os.fsdecode(name) for name in names if not name.startswith(_SET_IN_PASSING))


class DriftWarnings:
    """Warns once that the program has left its tasks' directory, and once for the environment."""

    def __init__(self) -> None:
        self._of_directory = self._of_environment = False

    def compare(self, kept: Surroundings, now: Surroundings) -> None:
        if not self._of_directory and now.directory != kept.directory:
            self._of_directory = True
            there = os.fsdecode(kept.directory)
            _warn(f"its directory, but tasks still start in {there}", "cwd")
        if not self._of_environment and (names := kept.changed_variables(now)):
            self._of_environment = True
            listed = ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
            _warn(f"{listed} in its environment, but tasks still get the old environment", "env")


def _warn(what: str, option: str) -> None:
    log.warning(
        "matrix: this program has changed %s. For later tasks to follow, call the executor's "
        "restart_workers(), or use options(%s=...).",
        what,
        option,
    )
