import json
from functools import reduce

import pytest

from matrix.formats.elastisim.application import read_application
from matrix.formats.elastisim.scenario import read_scenario
from matrix.model.errors import InputError
from tests.simulation.platform.support import cpu, delay, io, job, model, phase, sequence, write


def test_root_is_where_every_path_starts_and_is_suggested(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path.parent)
    path = write(tmp_path, job(1, delay(1)))
    assert len(read_scenario(path, tmp_path).jobs) == 1
    with pytest.raises(InputError, match=f"platform_file: .* Try --root {tmp_path.name}$"):
        read_scenario(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_encoding_line_ends_and_letter_case_make_no_difference(tmp_path, encoding):
    path = tmp_path / "model.json"
    text = json.dumps(model(phase(io("pfs_read", 5, "root_only", **{"async": True}))), indent=1)
    path.write_text(text)
    clean = read_application(path)
    path.write_text(text.upper().replace("TRUE", "true"), encoding, newline="\r\n")
    assert read_application(path) == clean


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (job(1, {"type": "fpga"}), "model0.json, phase 1, task 1, type: it must be one of cpu"),
        (job(1, cpu(name="Solve")), "task 1 'Solve': a cpu task needs flops, bytes or both"),
        (job(1, sequence(delay(1), cpu(bytes=1))), "task 1.2, communication_pattern: it is miss"),
        (job(1, cpu(1, "ring")), 'computation_pattern: it must be one of .*, not "ring"'),
        (job(1, cpu(-1)), "flops: it must be a number from 0"),
        (job(1, cpu(float("nan"))), "flops: it must be a number from 0"),
        (job(1, cpu(True)), "flops: it must be a number or a formula, not true"),
        (job(1, cpu([[1]], "vector")), "flops: a vector is one flat list"),
        (job(1, cpu("1 +")), "task 1, flops: the formula needs a number"),
        (job(1, io("bb_read", 1, **{"async": "no"})), "async: it must be true or false"),
        (job(1, 7), "task 1: it must be a JSON object, not 7"),
        (job(1, reduce(lambda t, _: sequence(t), range(33), delay(1))), "the limit of 32"),
        (job((1, 2), cpu([1], "vector"), type="moldable"), "a vector is only for rigid jobs"),
        (job(0), r"jobs.json, jobs\[0\], num_nodes: it must be a whole number of at least 1"),
        (job((3, 2), type="Malleable"), "num_nodes_max: it must be a whole number of at least 3"),
        (job(1, at="noon"), "submit_time: it must be a number"),
        (job(1, arguments={"a": [1]}), "arguments: 'a' must be a number or a string"),
        (job(1, application_model="a\0b"), "application_model: there is no file"),
    ],
)
def test_an_error_names_the_file_the_task_and_the_field(tmp_path, given, message):
    with pytest.raises(InputError, match=message):
        read_scenario(write(tmp_path, given), tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{\n"a": 1,}', "line 2, column .*: it is not JSON"),
        (b"[" * 1_000_000, "nests too deeply"),
        (b'{"a": "\xe9"}', "is not Unicode text"),
        (b'{"phases": []}', "jobs_file: it is missing"),
        (b'{"jobs_file": "j"}', "scheduling_interval: it must be above 0 unless"),
    ],
    ids=lambda case: str(case)[:20],
)
def test_a_file_that_is_no_configuration_is_explained(tmp_path, content, message):
    (path := tmp_path / "c.json").write_bytes(content)
    with pytest.raises(InputError, match=f"c.json.*{message}"):
        read_scenario(path)
