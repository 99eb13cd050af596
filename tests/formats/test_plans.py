import io
import json

import pytest

from matrix.formats.lines import TextFile
from matrix.formats.plans import MAX_BYTES, MAX_TASKS, read_problem
from matrix.model.errors import InputError
from tests.planning.moldable.support import machine, task

GOOD = task("é", 30, max_cores=16, fewest=2)
CLEAN = json.dumps(machine(8, 100, GOOD), indent=1, ensure_ascii=False)


def read(text):
    return read_problem(TextFile("-", io.BytesIO(text.encode() if isinstance(text, str) else text)))


def changed(**fields):
    return json.dumps(machine(8, 100, task("first", 1), GOOD | fields))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace(": 16,", ": 16.0,"),
        CLEAN.replace(": 30", ': "30"'),
        CLEAN.replace('"name"', '"note": null, "name"'),
    ],
)
def test_a_file_gives_the_same_problem_however_it_was_saved(text):
    problem = read(text)
    [one] = problem.tasks
    assert (problem.cores, problem.window_s) == (8, 100)
    assert (one.name, one.serial_s, one.widths) == ("é", 30, range(2, 9))


@pytest.mark.parametrize(
    ("fields", "narrowest"),
    [
        ({"memory_mb": 4097}, 3),
        ({"memory_mb": 4096, "memory_per_core_mb": 1024}, 4),
        ({"memory_mb": 0, "memory_per_core_mb": 2048}, 1),
        ({"serial_s": 500}, 5),
        ({"serial_s": 160, "serial_fraction": 0.5}, 4),
    ],
)
def test_memory_and_the_window_set_the_fewest_cores(fields, narrowest):
    assert read(changed(**fields)).tasks[1].widths == range(narrowest, 9)


REFUSALS = [
    (changed(serial_s=801), r"'é' can never run.* 8, it takes 100.125 s.*window is 100 s"),
    (changed(max_cores=1), "'é' can never run.*needs 4,096 MB per core.*has 2,048"),
    (changed(memory_per_core_mb=2048), "'é' can never run.*MB per core"),
    (changed(serial_s=0), "'é': serial_s is 0: expected"),
    (changed(serial_s=float("nan")), "'é': serial_s is NaN"),
    (changed(serial_s=10**400), "'é': serial_s is 1000"),
    (changed(serial_s="1,5"), "'é': serial_s is \"1,5\""),
    (changed(serial_fraction=2), "'é': serial_fraction is 2: expected .* <= 1"),
    (changed(max_cores=2.5), "'é': max_cores is 2.5"),
    (changed(max_cores=True), "'é': max_cores is true"),
    (changed(memory_mb=-1), "'é': memory_mb is -1"),
    (changed(memory_mb=None), "'é': memory_mb is null"),
    (changed(name=""), "task 2: name"),
    (changed(name=7), "task 2: name is 7"),
    (changed(name="first"), "tasks 1 and 2 are both 'first'"),
    (CLEAN.replace("serial_s", "Serial_s"), "'é'.*missing.* serial_s"),
    (CLEAN.replace('"name"', '"serial_s": 1, "name"'), "'é': 'serial_s' is given twice"),
    (CLEAN.replace('"cores": 8', '"cores": 0'), "input: cores is 0"),
    (CLEAN.encode("latin-1"), "not in UTF-8"),
    (CLEAN[:-1], "not valid JSON.*line 15"),
    (json.dumps(machine(8, 100, "a")), "task 1: expected object"),
    ("[]", "needs the keys cores, memory_mb, window_s, tasks"),
    ("", "not valid JSON"),
    ("[" * 100_000, "not valid JSON"),
    (json.dumps(machine(8, 100, *[{}] * (MAX_TASKS + 1))), "limit of 10,000 tasks"),
    (" " * (MAX_BYTES + 1), "limit of 8 MiB"),
]


@pytest.mark.parametrize(("text", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_bad_input_is_refused_with_its_cause(text, message):
    with pytest.raises(InputError, match=message):
        read(text)
