"""A policy's calls to the qsub, qstat and qdel of OpenPBS or PBS Professional."""

import re
from collections.abc import Sequence
from typing import Literal

from matrix.cluster.batch.submit import pbs_arguments
from matrix.cluster.batch.submit.programs import CallFailed, Programs
from matrix.cluster.batch.tools import seconds
from matrix.model.policies import ListedJob, Policy
from matrix.model.resources import CORES, GPUS, MEMORY

_STATES: dict[str, Literal["pending", "running", "ending", "ended"]] = {
    **dict.fromkeys("QHWT", "pending"),
    "E": "ending",
    **dict.fromkeys("FXC", "ended"),
}
"""A job in any other state may hold nodes, so it counts as running."""
_GONE = r"Unknown Job Id|Job has finished"


def command(policy: Policy, name: str, after: Sequence[str]) -> list[str]:
    options = pbs_arguments.parse(policy)
    minutes, rest = divmod(int(policy.time_s), 60)
    # Without -f, qsub leaves a process of its own behind.
    words = ["qsub", *pbs_arguments.words(options), "-f", "-N", name, "-S", "/bin/bash", "-V"]
    words += ["-o", "/dev/null", "-e", "/dev/null"]
    words += ["-l", f"walltime={minutes // 60:02}:{minutes % 60:02}:{rest:02}"]
    given, chunk = pbs_arguments.resources(options), _chunk(policy)
    if "select" not in given:
        words += ["-l", f"select={policy.nodes_each}{chunk}"]
    if "place" not in given:
        words += ["-l", "place=scatter" if chunk or "select" in given else "place=scatter:excl"]
    if policy.budget_s is not None:
        words += ["-r", "n"]
    if after:
        words += ["-W", f"depend=afterany:{':'.join(after)}"]
    return words


def _chunk(policy: Policy) -> str:
    node = policy.declared
    amounts = {":ncpus={}": node[CORES], ":mem={}kb": node[MEMORY] >> 10, ":ngpus={}": node[GPUS]}
    return "".join(pattern.format(count) for pattern, count in amounts.items() if count)


def submit(programs: Programs, words: Sequence[str], script: bytes) -> str:
    return programs.submit(words, script, r"(\d+(?:\.\S+)?)")


def trial(programs: Programs, policy: Policy, name: str, script: bytes) -> None:
    """PBS cannot test a request, so this submits a held job and deletes it."""
    try:
        id = submit(programs, [*command(policy, name, ()), "-h"], script)
    except CallFailed as error:
        if not error.answer.is_in_doubt:
            raise
        advice = f"If qstat shows a held job called {name}, delete it with qdel."
        raise CallFailed(f"{error}\n{advice}", is_in_doubt=True) from error
    try:
        cancel(programs, [id])
    except CallFailed as error:
        advice = f"A held job remains from testing the request. Delete it with `qdel {id}`."
        raise CallFailed(f"{error}\n{advice}", is_in_doubt=error.answer.is_in_doubt) from error


def list_jobs(programs: Programs, prefix: str, ids: Sequence[str | None]) -> list[ListedJob]:
    """A listing of all jobs is heavy on the server, so it is only for finding an unknown id."""
    wanted = [] if None in ids else list(filter(None, ids))
    # A long value continues on the next line, after a tab.
    text = programs.run(["qstat", "-f", *wanted], harmless=_GONE).replace("\n\t", "")
    jobs = []
    for record in re.split(r"(?m)^Job Id: *", text)[1:]:
        # The first of two wins: a value in Variable_List may have lines that look like fields.
        fields = dict(reversed(re.findall(r"(?m)^ +(\S+) = (.*?) *$", record)))
        if fields.get("Job_Name", "").startswith(prefix):
            jobs.append(_listed(record.split()[0], fields))
    return jobs


def _listed(id: str, fields: dict[str, str]) -> ListedJob:
    state, why = _STATES.get(fields.get("job_state", ""), "running"), ""
    if state == "pending":
        why = fields.get("comment", "")
    if fields.get("job_state") == "H" and not why:
        is_waiting = "afterany" in fields.get("depend", "") and fields.get("Hold_Types") == "s"
        why = "Dependency" if is_waiting else "Held"
    used_s = seconds(fields.get("resources_used.walltime", ""))
    return ListedJob(id, fields["Job_Name"], state, used_s, why)


def cancel(programs: Programs, ids: Sequence[str]) -> None:
    """qdel cannot spare a job that has started meanwhile. It refuses one that is ending."""
    programs.run(["qdel", *ids], harmless=rf"{_GONE}|Request invalid for state of job")
