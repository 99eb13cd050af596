"""What is recorded of an attempt that has ended."""

from matrix.model.launcher_messages import Ended
from matrix.model.outcome import Outcome, TaskOutput
from matrix.model.records import Result
from matrix.node.attempts.attempt import LiveAttempt
from matrix.node.queues.run_queue import NO_EFFORT, Effort
from matrix.peers import Peers

WORTH_A_COMMIT_S = 0.02
"""A task that took this long is worth recording by itself, if others may be waiting for it."""
_WORTH_A_CPU_MODEL_S = 0.1

MoreOutput = tuple[tuple[TaskOutput, TaskOutput], ...]


def is_plain(ended: Ended) -> bool:
    """Whether it is a quick success that has to do with no file."""
    outcome = ended.outcome
    has_files = outcome.files or outcome.value_file or ended.read
    is_quick = outcome.ended - outcome.started <= WORTH_A_COMMIT_S
    return is_quick and not (outcome.reason or ended.interrupted or has_files)


def result_of(
    peers: Peers,
    attempt: LiveAttempt,
    code: int,
    outcome: Outcome,
    more_output: MoreOutput,
    effort: Effort = NO_EFFORT,
    moved_bytes: int = 0,
) -> Result:
    task, runner = attempt.task, attempt.runner
    is_short = outcome.ended - outcome.started < _WORTH_A_CPU_MODEL_S
    return Result(
        offset=task.start,
        generation=task.generation,
        code=code,
        attempts=task.attempts + 1,
        nodes=runner.nodes,
        cpus=runner.cpus,
        outcome=outcome,
        more_output=more_output,
        steals=effort.steals,
        backoffs=effort.backoffs,
        widths=runner.widths,
        hosts=peers.host_names(runner.nodes),
        limits=attempt.overridden,
        moved_bytes=moved_bytes,
        cpu_model="" if is_short else peers.cpu_model(runner.nodes),
        times_shed=task.shortage.times if task.shortage else 0,
    )
