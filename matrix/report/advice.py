"""Advice on what to try next. It states its figures, and is given only if they are large."""

import heapq
import statistics
from collections.abc import Iterable

from matrix.formats.wording import measured
from matrix.report.balance import Balance, Lane
from matrix.report.facts import Facts

WORTH_S = 1.0
"""A shorter job is not worth tuning."""
WORTH_SHARE = 0.1
"""A gain of less than this fraction of the job's time is not worth advice."""
SHORT_TASK_S = 0.1


def longest_first(durations: Iterable[float], lanes: int) -> float:
    """The time that it takes if the longest task left always goes to the first idle lane."""
    free_at = [0.0] * lanes
    for duration in sorted(durations, reverse=True):
        heapq.heapreplace(free_at, free_at[0] + duration)
    return max(free_at)


def advise(facts: Facts, balance: Balance) -> list[str]:
    has_succeeded = not any(n for state, n in facts.states.items() if state != "succeeded")
    memory = facts.memory.advice(
        lambda task: facts.name_of(task).number, has_succeeded=has_succeeded
    )
    return [*_on_time(facts, balance), *filter(None, [memory])]


def _on_time(facts: Facts, balance: Balance) -> list[str]:
    if balance.seconds < WORTH_S or not facts.is_reorderable:
        return []
    used = [lane for lane in balance.lanes if lane.is_used]
    found = (_tail(facts, balance, used), _unused(facts, balance, used), _gaps(balance, used))
    return list(filter(None, found))


def _tail(facts: Facts, balance: Balance, used: list[Lane]) -> str | None:
    """The tail is the largest idle corner of the timeline that takes half the lanes or more."""
    attempts, total = balance.attempts, balance.seconds
    corners = list(enumerate(sorted(lane.last for lane in used), 1))[(len(used) - 1) // 2 :]
    idle, begins = max(corners, key=lambda corner: corner[0] * (total - corner[1]))
    if total - begins < WORTH_SHARE * total:
        return None
    if (slowest := attempts.slowest[0]).seconds > (1 - WORTH_SHARE) * total:
        return (
            f"Task {facts.name_of(slowest.task).number} alone took {slowest.seconds / total:.0%} "
            "of the time, so no order can help: split it, or give it more cores."
        )
    spans_nodes = any(len(one.nodes) > 1 for one in attempts.slowest)
    if attempts.widths != {attempts.lane_cores} or spans_nodes:
        return None  # The estimate is valid only for tasks that take one lane each.
    best = longest_first(attempts.seconds, len(used)) + sum(one.gaps for one in used) / len(used)
    if best > (1 - WORTH_SHARE) * total:
        return None
    ends = (end - attempts.began for node in attempts.nodes.values() for end in node.ends)
    late = sum(end > begins for end in ends)
    return (
        f"The last {'task' if late == 1 else f'{late:,} tasks'} took {1 - begins / total:.0%} of "
        f"the time, while {idle:,} of {len(used):,} workers were idle. Longest first, the job "
        f"would take about {measured(best)}: {_remedy(facts)}."
    )


def _remedy(facts: Facts) -> str:
    is_sorted = facts.order in ("size", "longest")
    if facts.distribution in ("block", "cyclic"):
        return "try `--distribution steal`" + " with `--order size`" * (not is_sorted)
    if facts.batch > 1:
        return "try `--batch 1`" + " with `--order size`" * (not is_sorted)
    if facts.order == "longest":
        return "this run's times will improve the next one's predictions"
    if facts.order == "size":
        return "size was a poor guide to time, so try `--order longest`"
    return "try `--order size`, or `--order longest`"


def _unused(facts: Facts, balance: Balance, used: list[Lane]) -> str | None:
    lanes, tasks = len(balance.lanes), len(balance.attempts.seconds)
    if facts.max_running and facts.max_running < min(tasks, lanes / 2) and len(used) < lanes:
        return f"`--jobs {facts.max_running}` kept most of the {lanes:,} workers idle."
    if len(used) <= lanes / 2:
        why = "they are all that its tasks need" if tasks <= len(used) else None
        why = why or "memory, GPUs or other jobs may have kept it from the rest"
        return f"The job used {len(used):,} of {lanes:,} workers: {why}."
    each = balance.attempts.lane_cores
    if (spare := balance.cores - lanes * each) >= WORTH_SHARE * balance.cores:
        return (
            f"Tasks of {each} cores leave {spare:,} of the {balance.cores:,} cores unused: "
            "choose a `--cpus` that divides a node's."
        )
    return None


def _gaps(balance: Balance, used: list[Lane]) -> str | None:
    present = sum(lane.last - lane.first for lane in used)
    between = sum(lane.gaps for lane in used)
    mean = statistics.fmean(balance.attempts.seconds)
    # Gaps far longer than any start are waits for something else, which larger tasks do not cure.
    is_overhead = between / len(balance.attempts.seconds) < SHORT_TASK_S
    if mean < SHORT_TASK_S and is_overhead and between > 3 * WORTH_SHARE * present:
        return (
            f"Tasks took {measured(mean)} on average, and workers spent {between / present:.0%} of "
            "their time between them: give each task more to do."
        )
    return None
