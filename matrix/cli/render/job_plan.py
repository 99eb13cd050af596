"""Makes the first plan for `matrix plan --job`, and says what it rests on."""

from collections import Counter
from dataclasses import replace

from matrix.cli.render.terminal import say
from matrix.client.query.running import running_tasks
from matrix.client.query.unfinished import JobNodes, nodes_for, read_unfinished
from matrix.client.tables import open_job, open_table
from matrix.cluster.directory import Directory
from matrix.formats.plans import MAX_TASKS
from matrix.formats.wording import first_few, listed, plural, printable, size
from matrix.model.resources import CORES, GPUS, MEMORY, Amount
from matrix.planning.cluster_plan import ClusterPlan, first_plan

_UNKNOWN = 1 << 60
"""A policy's node has more than this of whatever nobody has seen or declared."""


def plan_job(
    directory: Directory, job: str, window_s: float, cores: int | None
) -> tuple[ClusterPlan, int]:
    """Returns the job's id too."""
    with open_table(directory) as table, open_job(table, job) as reader:
        tasks, found = read_unfinished(table, reader), nodes_for(table, directory, reader)
        summary = reader.summary()
        running = sum(its_job == reader.id for its_job, _, _ in running_tasks(table))
    if cores is not None:
        largest = max(found.nodes, key=lambda node: node.capacity[CORES])
        node = largest._replace(capacity=largest.capacity.with_count(CORES, cores))
        found = JobNodes([node], "as --cores says")
    max_running = reader.job.overrides.applied_to(reader.job.spec, 0).max_running
    plan = first_plan(tasks.predicted, found.nodes, window_s, max_running)
    plan = replace(plan, left_out={**plan.left_out, **tasks.left_out})
    if not plan.tasks:
        say(f"job {reader.id} has no unfinished task, so there is nothing to plan")
        return plan, reader.id
    jobs = f"job{'s' * (len(tasks.jobs) > 1)} {listed(tasks.jobs)}"
    say(f"planning {plural(plan.tasks, 'task')} from {plural(tasks.runs, 'run')} in {jobs}")
    used = [node.capacity for node in found.nodes if node.name in plan.schedules]
    sorts = Counter(map(_described, used)).most_common()
    nodes = first_few([f"{plural(count, 'node')} ({sort})" for sort, count in sorts])
    say(f"on {nodes} {found.source}" + (f", with --jobs {max_running}" if max_running else ""))
    if plan.tasks == MAX_TASKS < (unfinished := summary.total - summary.done):
        say(f"a plan has at most {MAX_TASKS:,} tasks: these are the first of {unfinished:,}")
    if running:
        say(f"the plan starts with idle nodes, and has the {running:,} now running start again")
    if summary.waiting and (earlier := sorted(reader.job.spec.earlier_jobs)):
        say(f"the plan starts once the jobs that this one waits for have ended: {listed(earlier)}")
    _say_left_out(plan)
    return plan, reader.id


def _described(capacity: Amount) -> str:
    parts = [plural(capacity[CORES], "core")]
    if 0 < capacity[MEMORY] < _UNKNOWN:
        parts.append(size(capacity[MEMORY]))
    if 0 < capacity[GPUS] < _UNKNOWN:
        parts.append(plural(capacity[GPUS], "GPU"))
    return ", ".join(parts)


def _say_left_out(plan: ClusterPlan) -> None:
    by_reason: dict[str, list[str]] = {}
    for name, why in plan.left_out.items():
        by_reason.setdefault(why, []).append(printable(name, 40))
    for why, names in by_reason.items():
        say(f"cannot place {plural(len(names), 'task')} ({first_few(names)}): {why}")
