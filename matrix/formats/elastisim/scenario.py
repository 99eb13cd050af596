"""Reading a configuration, and the platform, jobs and application models that it names."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from matrix.formats.elastisim.application import ApplicationModel, read_application
from matrix.formats.elastisim.fields import Fields, read_object, shown
from matrix.formats.elastisim.formulas import Variables
from matrix.formats.elastisim.platform import read_platform
from matrix.formats.elastisim.topology import Platform
from matrix.model.errors import InputError

MIN_INTERVAL_S = 1e-9

JobType = Literal["rigid", "moldable", "malleable", "evolving", "adaptive"]
_TYPES: tuple[JobType, ...] = get_args(JobType)


class Bounds(NamedTuple):
    least: int
    most: int


@dataclass(frozen=True)
class ScenarioJob:
    where: str
    type: JobType
    submit_s: float
    walltime_s: float
    """0 for no limit."""
    nodes: Bounds
    gpus_per_node: Bounds
    application: ApplicationModel
    arguments: Variables


@dataclass(frozen=True)
class Policy:
    """When the scheduler is called, and what it may do."""

    on_submit: bool
    on_finalize: bool
    on_scheduling_point: bool
    on_reconfiguration: bool
    interval_s: float
    min_interval_s: float
    oversubscribes: bool
    clips_requests: bool
    grace_s: float


@dataclass(frozen=True)
class Scenario:
    origin: str
    policy: Policy
    platform: Platform
    jobs: list[ScenarioJob]
    """In order of submission. A job's id is its index in this list."""
    shows_progress: bool


def read_scenario(path: Path, root: Path | None = None) -> Scenario:
    """Paths in the files start at the working directory. With `root`, all start there instead."""
    configuration = read_object(path)
    if "jobs_file" not in configuration:
        raise configuration.error(
            "jobs_file", "it is missing. Give the configuration, which names the other files."
        )
    policy, files = _policy(configuration), _Files(path, root)
    platform = read_platform(files.find(configuration, "platform_file"))
    listing = read_object(files.find(configuration, "jobs_file"))
    jobs = [
        _job(Fields(f"{listing.where}, jobs[{place}]", job), files)
        for place, job in enumerate(listing.items("jobs"))
    ]
    jobs.sort(key=lambda job: job.submit_s)
    return Scenario(
        str(path), policy, platform, jobs, configuration.flag("show_progress_bar", True)
    )


def _policy(configuration: Fields) -> Policy:
    policy = Policy(
        configuration.flag("schedule_on_job_submit", False),
        configuration.flag("schedule_on_job_finalize", False),
        configuration.flag("schedule_on_scheduling_point", False),
        configuration.flag("schedule_on_reconfiguration", False),
        configuration.number("scheduling_interval", 0.0),
        configuration.number("min_scheduling_interval", 0.0),
        configuration.flag("allow_oversubscription", False),
        configuration.flag("clip_evolving_requests", True),
        configuration.number("job_kill_grace_period", 0.0),
    )
    if 0 < policy.interval_s < MIN_INTERVAL_S:
        raise configuration.wrong("scheduling_interval", f"0 or at least {MIN_INTERVAL_S:g}")
    if not policy.interval_s and not (policy.on_submit and policy.on_finalize):
        raise configuration.error(
            "scheduling_interval",
            "it must be above 0 unless schedule_on_job_submit and schedule_on_job_finalize are "
            "both true.",
        )
    return policy


class _Files:
    def __init__(self, configuration: Path, root: Path | None) -> None:
        self._configuration = configuration
        self._root = root
        self._applications: dict[str, ApplicationModel] = {}

    def find(self, fields: Fields, key: str) -> Path:
        name = fields.text(key)
        relative = name.lstrip("/")
        path = self._root / relative if self._root else Path(name)
        if os.path.exists(path):
            return path
        above = self._configuration.absolute().parents
        roots = [root for root in above if os.path.isfile(root / relative)]
        hint = (
            f"Try --root {os.path.relpath(roots[0])}" if roots else "--root says where paths start."
        )
        raise fields.error(key, f"there is no file {str(path)!r}. {hint}")

    def application(self, job: Fields) -> ApplicationModel:
        if (name := job.text("application_model")) not in self._applications:
            self._applications[name] = read_application(self.find(job, "application_model"))
        return self._applications[name]


def _job(job: Fields, files: _Files) -> ScenarioJob:
    type = job.choice("type", _TYPES)
    if type == "rigid":
        size, gpus = job.whole("num_nodes", 1), job.whole("num_gpus_per_node", 0, 0)
        bounds = Bounds(size, size), Bounds(gpus, gpus)
    else:
        size, gpus = job.whole("num_nodes_min", 1), job.whole("num_gpus_per_node_min", 0, 0)
        bounds = (
            Bounds(size, job.whole("num_nodes_max", size)),
            Bounds(gpus, job.whole("num_gpus_per_node_max", gpus, gpus)),
        )
    application = files.application(job)
    if type != "rigid" and (payload := application.listed_payload):
        raise InputError(
            f"{payload.where}: a {payload.pattern} is only for rigid jobs, "
            f"and {job.where} is {type}."
        )
    times = job.number("submit_time"), job.number("walltime", 0.0)
    return ScenarioJob(job.where, type, *times, *bounds, application, _arguments(job))


def _arguments(job: Fields) -> Variables:
    if not isinstance(arguments := job.get("arguments", {}), dict):
        raise job.wrong("arguments", "an object")
    for name, value in arguments.items():
        if not isinstance(value, float | str):
            raise job.error(
                "arguments", f"{name[:60]!r} must be a number or a string, not {shown(value)}."
            )
    return arguments
