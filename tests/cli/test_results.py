import csv
import io

import pytest

from tests.cli.campaigns import RESUME, save, write

OWN = ["state", "seconds", "max_rss_bytes", "host", "output"]


@pytest.mark.slow
def test_a_row_has_the_sheets_cells_and_the_keys_of_the_last_line(here):
    lines = [
        '{""loss"": 0.5, ""tags"": [1]}',
        '{""loss"": NaN, ""rate"": 2, ""=x"": ""@y""}',
        "=1+1",
    ]
    cells = zip(("=cmd()", "-1.5", "+x"), lines, strict=True)
    write(here, **{"s.csv": "rate,line\n" + "".join(f'{a},"{b}"\n' for a, b in cells)})
    here("run", "--csv", "s.csv", "echo first; echo {line}; test {#} != 3", status=1)
    rows = here.json("results", "last")
    assert list(rows[0]) == ["rate", "line", *OWN, "loss", "tags", "output_rate", "=x"]
    assert [(row["rate"], row["state"], row["loss"]) for row in rows] == [
        ("=cmd()", "succeeded", 0.5),
        ("-1.5", "succeeded", "NaN"),
        ("+x", "failed", None),
    ]
    assert rows[2]["output"] == "first\n=1+1"
    done = here("results", "last", "--csv")
    sheet = list(csv.DictReader(io.StringIO(done.stdout)))
    assert [row["rate"] for row in sheet] == ["'=cmd()", "-1.5", "'+x"]
    assert (sheet[0]["tags"], sheet[1]["'=x"], sheet[2]["line"]) == ("[1]", "'@y", "'=1+1")
    assert "rate is output_rate" in done.stderr
    assert here("results", "last", 3).stdout.splitlines()[1].split()[:3] == ["+x", "=1+1", "failed"]


@pytest.mark.slow
def test_a_workflows_rows_have_names_and_read_files_of_stdout(here):
    write(here, **{"s.csv": "name,state\nx,TX\n"})
    each = {
        "name": "a-{name}",
        "foreach": "s.csv",
        "command": "echo {state}",
        "stdout": "{name}.log",
    }
    save(here, {"name": "first"}, each)
    here("run", *RESUME)
    first, second = here.json("results", "last")
    assert (first["task_name"], first["name"], first["output"]) == ("first", None, "")
    wanted = {
        "name": "x",
        "state": "TX",
        "task_name": "a-x",
        "matrix_state": "succeeded",
        "output": "TX",
    }
    assert second.items() >= wanted.items()
    here("run", "echo", ":::", "a", ":::", "b")
    assert list(here.json("results", "last")[0].items())[:2] == [("input_1", "a"), ("input_2", "b")]
