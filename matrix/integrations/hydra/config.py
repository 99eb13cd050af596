"""The options under `hydra.launcher`."""

from dataclasses import dataclass, field
from typing import Any

SWEEP_OPTIONS = ("dir", "name", "max_workers")
"""These go to `Executor`. The others go to `Executor.options`, for each job."""


@dataclass
class LauncherConf:
    """None leaves an option at MATRIX's default. MATRIX checks those that take several types."""

    _target_: str = "hydra_plugins.matrix_launcher.MatrixLauncher"

    dir: str | None = None
    name: str | None = None
    max_workers: int | None = None

    cpus: int = 1
    mem: Any = None
    gpus: Any = None
    resource: dict[str, int] = field(default_factory=dict)
    ranks: int | None = None
    ranks_per_node: int | None = None
    nodes: int | None = None
    launch: str | None = None
    timeout: Any = None
    grace: Any = None
    retries: int = 0
    restartable: bool = False
    priority: int = 0
    kind: str | None = None
    stream: bool = True
