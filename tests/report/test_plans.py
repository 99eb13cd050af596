import io
import json
from itertools import combinations

import pytest

from matrix.formats.lines import TextFile
from matrix.formats.plans import read_problem
from matrix.planning.moldable.search import start
from matrix.report.plans import boxes
from tests.planning.moldable.support import instance


def test_boxes_cover_each_tasks_cores_and_never_overlap():
    text = json.dumps(instance(0)[0]).encode()
    schedule = start(read_problem(TextFile("-", io.BytesIO(text))))
    drawn = list(boxes(schedule))
    area = sum(box.rows * (box.end - box.start) for box in drawn)
    assert area == pytest.approx((1 - schedule.idle) * schedule.problem.capacity)
    assert all(0 <= box.row < box.row + box.rows <= 64 for box in drawn)
    for a, b in combinations(drawn, 2):
        share_cores = a.row < b.row + b.rows and b.row < a.row + a.rows
        assert not (share_cores and a.start < b.end and b.start < a.end)
