"""What an allocation policy asks of its batch system. These functions block."""

import os
from collections.abc import Sequence
from pathlib import Path

from matrix.cluster.batch.submit import pbs, pbs_arguments, slurm, slurm_arguments
from matrix.cluster.batch.submit.programs import CallFailed, Programs
from matrix.cluster.batch.submit.script import script
from matrix.cluster.directory import Directory
from matrix.model.policies import (
    BatchAnswer,
    BatchCall,
    CancelJobs,
    Done,
    Failed,
    Listed,
    ListJobs,
    Policy,
    SubmitJob,
    Submitted,
)

__all__ = ["check_arguments", "command", "perform", "script", "trial"]

_LOG_LINES, _LOG_BYTES = 5, 500


def perform(call: BatchCall, directory: Directory) -> BatchAnswer:
    """Whatever the batch system does is an answer, never an exception."""
    try:
        return _perform(call.policy, call.action, directory)
    except CallFailed as error:
        return error.answer


def command(
    policy: Policy, directory: Directory, name: str, after: Sequence[str] = ()
) -> list[str]:
    """It takes the script on stdin. Only the script names the directory."""
    words = slurm.command if policy.system == "slurm" else pbs.command
    return words(policy, name, after)


def check_arguments(policy: Policy) -> None:
    """Raise InputError for ARGS that would break the policy's bounds or its records."""
    check = slurm_arguments.check if policy.system == "slurm" else pbs_arguments.check
    check(policy)


def trial(policy: Policy, directory: Directory) -> Failed | None:
    """Why the batch system would refuse the policy's requests, if it would. Nothing runs."""
    name = f"matrix-{policy.name}-trial"  # It lacks the policy's prefix, so it is never listed.
    try_out = slurm.trial if policy.system == "slurm" else pbs.trial
    try:
        try_out(Programs(policy, directory), policy, name, script(policy, directory, name))
    except CallFailed as error:
        return error.answer
    return None


def _perform(
    policy: Policy, action: ListJobs | SubmitJob | CancelJobs, directory: Directory
) -> BatchAnswer:
    programs, is_slurm = Programs(policy, directory), policy.system == "slurm"
    match action:
        case SubmitJob(name, after):
            try:
                directory.allocation_log(name).parent.mkdir(mode=0o700, exist_ok=True)
            except OSError as error:
                return Failed(f"cannot make {error.filename!r} for the job's log: {error.strerror}")
            submit = slurm.submit if is_slurm else pbs.submit
            words = command(policy, directory, name, after)
            return Submitted(submit(programs, words, script(policy, directory, name)))
        case CancelJobs(ids):
            if ids:  # With no ids, scancel would cancel every pending job of the user.
                cancel = slurm.cancel if is_slurm else pbs.cancel
                cancel(programs, ids)
            return Done()
        case ListJobs(names):
            if is_slurm:
                jobs = slurm.list_jobs(programs, policy.prefix)
            else:
                jobs = pbs.list_jobs(programs, policy.prefix, list(names.values()))
            # Logs are read after the listing, so a job that has no log by then never started.
            alive = {job.name for job in jobs if job.state != "ended"}
            ends = {n: _end_of(directory.allocation_log(n)) for n in names if n not in alive}
            return Listed(jobs, {name: end for name, end in ends.items() if end is not None})


def _end_of(log: Path) -> str | None:
    try:
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_BYTES))
            text = file.read(_LOG_BYTES).decode(errors="replace")
    except FileNotFoundError:
        return None
    except OSError as error:  # The job may have started, and must then be charged.
        return f"cannot read its log: {error.strerror}"
    return "\n".join(text.strip().splitlines()[-_LOG_LINES:])
