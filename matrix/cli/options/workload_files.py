"""What `simulate` and `replay` share: telling their files apart, and a workflow's figures."""

import re
from collections.abc import Sequence
from pathlib import Path

from matrix.cli.options import common as o
from matrix.cli.options import values as v
from matrix.cli.render.terminal import Row, line, show
from matrix.formats.tables import aligned
from matrix.formats.wording import measured, plural
from matrix.model.errors import InputError
from matrix.planning.timed import TimedJob


def _parse_scale(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?", text) or not 0 < float(text) <= 1e9:
        raise InputError(f"{text!r} is not a number above 0 and up to 1e9, such as 0.001 or 1e-6.")
    return float(text)


SCALE = v.Parsed("F", _parse_scale)
_WORKFLOW = re.compile(rb'"workflow"\s*:\s*\{')
_TOML_TASK = re.compile(rb"^\W{0,3}\[\[task\]\]", re.MULTILINE)
_HEAD_BYTES = 1 << 20


def is_workflow(file: Path, *, if_piped: bool) -> bool:
    """Whether the file has a "workflow" key near its start, which none of ElastiSim's has.

    A pipe can be read only once, so for a pipe this returns `if_piped`.
    """
    if file.is_fifo():
        return if_piped
    try:
        with file.open("rb") as opened:
            head = opened.read(_HEAD_BYTES).replace(b"\0", b"")
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}.") from None
    if _TOML_TASK.search(head):
        raise InputError(
            f"{file} has no run times. Run it once with `matrix run --workflow`, and then use "
            "`matrix simulate --job last`."
        )
    return _WORKFLOW.search(head) is not None


def refuse_options(what: str, *flags: str) -> None:
    for flag in o.typed():
        if flag in flags:
            raise InputError(f"{flag} does not apply to {what}.")


def show_figures(
    job: TimedJob, cores: Sequence[int], makespan_s: float, more: Row, *, as_json: bool
) -> None:
    """Prints a workflow's figures. `cores` has each node's count, and `more` extra JSON fields."""
    work_per_core_s = job.work_s(max(cores)) / sum(cores)
    efficiency = work_per_core_s / makespan_s
    if as_json:
        figures = {
            "tasks": len(job.tasks),
            "makespan_s": makespan_s,
            "efficiency": efficiency,
            "critical_path_s": job.critical_path_s,
            "work_per_core_s": work_per_core_s,
        }
        show([{**more, **figures}], (), as_json=True)
        return
    rows = [
        ("tasks", f"{len(job.tasks):,}"),
        ("makespan", measured(makespan_s)),
        ("efficiency", f"{efficiency:.1%} of {plural(sum(cores), 'core')}"),
        ("critical path", measured(job.critical_path_s)),
        ("work per core", measured(work_per_core_s)),
    ]
    line("\n".join(aligned(rows, gap=3)))
