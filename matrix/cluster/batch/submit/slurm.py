"""A policy's calls to sbatch, squeue and scancel."""

import os
import re
from collections.abc import Sequence
from typing import Literal

from matrix.cluster.batch.submit import slurm_arguments
from matrix.cluster.batch.submit.programs import Programs
from matrix.cluster.batch.tools import seconds
from matrix.model.policies import ListedJob, Policy

_PENDING = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_ENDED = (
    *("COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "BOOT_FAIL"),
    *("DEADLINE", "OUT_OF_MEMORY"),
)
_STATES: dict[str, Literal["pending", "running", "ending", "ended"]] = {
    **dict.fromkeys(_PENDING, "pending"),
    **dict.fromkeys(("COMPLETING", "STAGE_OUT"), "ending"),
    **dict.fromkeys(_ENDED, "ended"),
}
"""A job in any other state may hold nodes, so it counts as running."""


def command(policy: Policy, name: str, after: Sequence[str]) -> list[str]:
    options = slurm_arguments.parse(policy)
    words = ["sbatch", *(option.word for option in options), "--parsable", f"--job-name={name}"]
    words += [f"--nodes={policy.nodes_each}", f"--time={policy.time_s / 60:.0f}", "--no-kill"]
    # sbatch reads #PBS and #BSUB lines even after a command, and so in --setup.
    words += ["--output=/dev/null", "--ignore-pbs"]
    if not any(option.sizes_the_job for option in options):
        words.append("--exclusive")
    if policy.budget_s is not None:
        words.append("--no-requeue")
    if after:
        words.append(f"--dependency=afterany:{':'.join(after)}")
    return words


def submit(programs: Programs, words: Sequence[str], script: bytes) -> str:
    return programs.submit(words, script, r"(?:Submitted batch job )?(\d+)(?:;\S+)?")


def trial(programs: Programs, policy: Policy, name: str, script: bytes) -> None:
    programs.run([*command(policy, name, ()), "--test-only"], script)


def list_jobs(programs: Programs, prefix: str) -> list[ListedJob]:
    words = ["squeue", "--noheader", "--all", "--states=all", f"--user={os.getuid()}"]
    # squeue exits with 0 when it cannot look up the user.
    rows = programs.run([*words, "--format=%i %T %M %j %r"], fatal=r"Invalid user|slurm_load_jobs")
    jobs = []
    for id, code, used, name, reason in re.findall(
        rf"(?m)^(\d+) (\S+) (\S+) ({re.escape(prefix)}\S*) ?(.*)$", rows
    ):
        state = _STATES.get(code, "running")
        why = reason if state == "pending" and reason != "None" else ""
        jobs.append(ListedJob(id, name, state, seconds(used), why))
    return jobs


def cancel(programs: Programs, ids: Sequence[str]) -> None:
    programs.run(
        ["scancel", "--state=PENDING", *ids],
        harmless=r"Invalid job id specified|already completing or completed",
    )
