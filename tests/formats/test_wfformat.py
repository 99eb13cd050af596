import json

import pytest

from matrix.formats.wfformat import RecordedTask, read_wfformat
from matrix.model.errors import InputError


def document():
    specified = [
        {"id": "b1", "name": "SORT", "parents": ["a1"], "inputFiles": ["x", "y", "x"]},
        {"id": "a1", "name": "a_ID1", "children": ["b1", "c1"]},
        {"id": "c1"},
    ]
    executed = [
        {"id": "a1", "runtimeInSeconds": 2, "command": {"program": "cut"}, "machines": ["m"]},
        {"id": "b1", "runtimeInSeconds": 0.5, "command": {"program": "sort x\n"}, "coreCount": 4.0},
        {"id": "c1", "runtimeInSeconds": 0, "memoryInBytes": 9},
    ]
    files = [{"id": "x", "sizeInBytes": 10}, {"id": "y", "sizeInBytes": 5}]
    specification = {"tasks": specified, "files": files}
    return {"workflow": {"specification": specification, "execution": {"tasks": executed}}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_specification_and_execution_are_joined_by_id(tmp_path, encoding):
    (path := tmp_path / "w.json").write_text(json.dumps(document()), encoding)
    assert read_wfformat(str(path)) == [
        RecordedTask("b1", "SORT", [1], 0.5, 4, None, 15, None),
        RecordedTask("a1", "cut", [], 2.0, 1, None, 0, "m"),
        RecordedTask("c1", "c1", [1], 0.0, 1, 9, 0, None),
    ]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"parents": ["a1"]', '"parents": ["z"]', "task 'b1' names 'z'"),
        ('{"id": "c1"}', '{"id": "c1", "children": ["a1"]}', "waits for itself"),
        ('{"id": "c1"}', '{"id": "a1"}', "'a1' is twice"),
        ('"c1", "runtime', '"d1", "runtime', "'c1' is not in execution.tasks"),
        ('"y", "x"]', '"z"]', "'b1' reads 'z'"),
        ("0.5", "-1", r"tasks\[1\].runtimeInSeconds"),
        ("0.5", '"nan"', r"tasks\[1\].runtimeInSeconds"),
        ('"specification"', '"jobs"', "WfFormat 1.5.*specification"),
        ("}}}", "}}", "truncated"),
        pytest.param('"name"', '"x": ' + "[" * 1_000_000, "recursion|Stack overflow", id="deep"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, old, new, said):
    (path := tmp_path / "w.json").write_text(json.dumps(document()).replace(old, new))
    with pytest.raises(InputError, match=said):
        read_wfformat(str(path))
