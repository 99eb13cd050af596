"""A replay as a job of one multi-node task."""

import os
import sys
from pathlib import Path

from msgspec import json

from matrix.client.query.output import JobOutput, OutputLost
from matrix.client.query.reader import JobReader
from matrix.model.command import Command
from matrix.model.errors import ClusterError
from matrix.model.job import JobSpec
from matrix.model.resources import Demand
from matrix.replay.plan import VARIABLE, RankTotals, ReplayPlan


def job_spec(plan: ReplayPlan, ranks_per_node: int | None) -> JobSpec:
    return JobSpec(
        command=Command((os.fsencode(sys.executable), b"-P", b"-m", b"matrix.replay")),
        directory=os.getcwdb(),
        environment={**os.environb, VARIABLE.encode(): json.encode(plan)},
        name="replay",
        demand=Demand(ranks=plan.ranks, ranks_per_node=ranks_per_node),
    )


def rank_totals(reader: JobReader, output_dir: Path) -> list[RankTotals]:
    """The totals that the ranks of a successful replay printed, by rank."""
    (result,) = (task.result for task in reader.tasks() if task.result)
    try:
        with JobOutput(output_dir) as output:
            printed = b"".join(output.read(result, "stdout"))
    except OutputLost as error:
        raise ClusterError(f"job {reader.id}: {error}") from None
    return sorted(json.Decoder(RankTotals).decode_lines(printed), key=lambda each: each.rank)
