"""Makes each job of a sweep a task of one `Executor`."""

import concurrent.futures
import contextlib
import functools
import logging
import os
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import (
    JobReturn,
    JobRuntime,
    JobStatus,
    configure_log,
    filter_overrides,
    setup_globals,
)
from hydra.errors import CompactHydraException
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict

import matrix
from matrix.integrations.hydra import worker
from matrix.integrations.hydra.config import SWEEP_OPTIONS

log = logging.getLogger(__name__)


class SweepJob(NamedTuple):
    title: str
    config: DictConfig
    pool: "matrix.Executor"
    """With this job's options."""
    has_ranks: bool


class SweepLauncher(Launcher):
    def __init__(self, **options: Any) -> None:
        self._sweep_options = {name: options.get(name) for name in SWEEP_OPTIONS}

    def setup(
        self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig
    ) -> None:
        self._context = hydra_context
        self._function = task_function
        self._config = config

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> Sequence[JobReturn]:
        setup_globals()
        settings = self._config.hydra
        configure_log(settings.hydra_logging, settings.verbose)
        for handler in logging.root.handlers:
            handler.addFilter(_is_of_this_process)
        Path(settings.sweep.dir).mkdir(parents=True, exist_ok=True)
        # Every job's options are checked before the first job starts.
        jobs = [self._prepare(*one) for one in enumerate(job_overrides, initial_job_idx)]
        app = worker.App.of(self._function, self._context)
        log.info(f"Launching {len(jobs)} jobs as tasks of MATRIX job {self._pool.job}")
        futures: dict[concurrent.futures.Future[Any], SweepJob] = {}
        try:
            for job in jobs:
                log.info(f"\t{job.title}")
                with _refusing(job.title):
                    future = job.pool.submit(worker.hydra_job, app, job.config, job.has_ranks)
                futures[future] = job
            ended = concurrent.futures.as_completed(futures)
            outcomes = {future: _outcome(futures[future], future) for future in ended}
        except BaseException:
            self._pool.kill(*futures)
            raise
        return [outcomes[future] for future in futures]

    @functools.cached_property
    def _pool(self) -> "matrix.Executor":
        """One for all batches. Hydra never closes a launcher: this closes as it is dropped."""
        options: dict[str, Any] = dict(self._sweep_options)
        options["name"] = options["name"] or self._kind()
        try:
            return matrix.Executor(**options, max_tasks_per_child=1)
        except (ValueError, concurrent.futures.BrokenExecutor) as error:
            raise CompactHydraException(f"matrix: {error}") from None

    def _prepare(self, number: int, overrides: Sequence[str]) -> SweepJob:
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        with open_dict(config):
            config.hydra.job.id = config.hydra.job.num = number
        title = f"#{number} : {' '.join(filter_overrides(overrides))}".removesuffix(" : ")
        options = _launcher_options(config)
        for name, of_sweep in self._sweep_options.items():
            if options.pop(name, None) != of_sweep:
                raise CompactHydraException(
                    f"matrix: job {title} has its own hydra.launcher.{name}, but a sweep has only "
                    "one. Set it on the command line, or in the primary config."
                )
        options.setdefault("kind", self._kind())
        with _refusing(title):
            if isinstance(mem := options.get("mem"), int) and 0 < mem < 2**20:
                raise ValueError(f"mem={mem} would be bytes. Give a unit, as in mem={mem}G.")
            pool = self._pool.options(**options)
        return SweepJob(title, config, pool, has_ranks="ranks" in options or "nodes" in options)

    def _kind(self) -> str:
        name: str = getattr(self._function, "__name__", type(self._function).__name__)
        return f"{JobRuntime().get('name')}.main" if name == "main" else name


@contextlib.contextmanager
def _refusing(title: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise CompactHydraException(f"matrix: hydra.launcher of job {title}: {error}") from None


def _is_of_this_process(record: logging.LogRecord) -> bool:
    """The executor replays its workers' records, which `hydra.job_logging` has dealt with."""
    return record.process in (os.getpid(), None)


def _launcher_options(config: DictConfig) -> dict[str, Any]:
    """Those that are set, as they are for this job."""
    current = HydraConfig.instance()
    of_sweep = current.cfg
    current.set_config(config)  # For `${hydra:...}`.
    try:
        options: Any = OmegaConf.to_container(config.hydra.launcher, resolve=True)
    finally:
        current.cfg = of_sweep
    return {name: one for name, one in options.items() if one is not None and name != "_target_"}


def _outcome(job: SweepJob, future: concurrent.futures.Future[Any]) -> JobReturn:
    try:
        result = future.result()
    except Exception as error:
        # A sweeper shows only the first failure, and only once the whole batch has ended.
        log.error(f"Job {job.title} failed:\n{_described(error)}")
        return _failure(job.config, error.with_traceback(None))
    outcome: JobReturn = result[0] if isinstance(result, list) else result
    return outcome


def _described(error: Exception) -> str:
    """A job's own exception has the worker's traceback as its cause."""
    remote = getattr(error.__cause__, "tb", None)
    return (remote or "".join(traceback.format_exception_only(error))).strip('"\n')


def _failure(config: DictConfig, error: Exception) -> JobReturn:
    outcome = JobReturn(
        overrides=list(config.hydra.overrides.task),
        cfg=OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]),
        hydra_cfg=OmegaConf.masked_copy(config, "hydra"),
        task_name=config.hydra.job.name,
        status=JobStatus.FAILED,
    )
    outcome.return_value = error
    return outcome
