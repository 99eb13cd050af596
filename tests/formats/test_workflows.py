import codecs
import io
from pathlib import Path

import pytest

from matrix.formats.lines import TextFile
from matrix.formats.workflows import WorkflowTask, read_workflow
from matrix.model.errors import InputError

CLEAN = b'''[[task]]
name = "b"
command = """
echo {}
echo 2"""
after = "a"
ranks-per-node = 2

[[task]]
name = "a"
command = "true"
'''


def read(text):
    return read_workflow(TextFile("-", io.BytesIO(text)), ("cpus", "ranks_per_node"))


def task(name, *lines):
    return "\n".join(["[[task]]", f"name = {name!r}", "command = 'true'", *lines, ""])


@pytest.mark.parametrize(
    "text", [CLEAN, codecs.BOM_UTF8 + CLEAN.replace(b"\n", b"\r\n"), CLEAN.replace(b"\n", b"\r")]
)
def test_a_file_gives_the_same_tasks_however_it_was_saved(text):
    workflow = read(text)
    assert workflow.tasks == [
        WorkflowTask("b", b"echo {}\necho 2", [1], {"ranks_per_node": 2}),
        WorkflowTask("a", b"true", [], {}),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            task("x", "after='a'") + task("a", "after='b'") + task("b", "after='a'"),
            ": 'a' after 'b' after 'a'",
        ),
        (task("a", "after='a'"), "cycle.*'a' after 'a'"),
        (
            "".join(task(f"t{n}", f"after='t{(n + 1) % 99}'") for n in range(99)),
            "'t10' after 87 more after 't98' after 't0'",
        ),
        (task("align") + task("b", "after='aling'"), "task 'b'.*'aling'.*mean 'align'"),
        (task("align") + task("b", "after='ALIGN'"), "mean 'align'"),
        ('[[task]]\nname = "a\\nb"', "task 1: a name is 1 to 200 printable"),
        (task("a") + task("b") + task("a"), "tasks 1 and 3 are both 'a'"),
        (task("a", "cpu = 2"), "task 'a'.*'cpu'.*mean 'cpus'"),
        (task("a", "depends-on = []"), "mean 'after'"),
        (task("a", "jobs = 2"), "no key 'jobs'. Its keys are name, command, after, cpus"),
        (task("a", "ranks-per-node = 1", "ranks_per_node = 2"), "given twice"),
        (task("a", "after = [1]"), "task 'a': after takes names"),
        (task(7), "task 1: name takes a string"),
        ("[[task]]\nnmae = 'a'", "task 1.*mean 'name'"),
        ("[[task]]\nname = 'a'", "task 'a': it has no command"),
        ("[[task]]\nname = 'a'\ncommand = ['ls']", "command takes a string"),
        ('[[task]]\nname = "a"\ncommand = "\\u0000"', "NUL"),
        ("[[tasks]]\nname = 'a'", "mean 'task'"),
        ("[task]\nname = 'a'", "double brackets"),
        ("[[task]]\nname = a", "not valid TOML.*line 2"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("\n# caf\udce9", "line 2.*UTF-8"),
    ],
    ids=lambda value: ascii(value[-30:]),
)
def test_a_mistake_is_refused_with_its_place(text, message):
    with pytest.raises(InputError, match=message):
        read(text.encode(errors="surrogateescape"))


def test_foreach_finds_the_header_by_the_columns_in_any_key_and_says_so():
    Path("s.csv").write_text("Run 7\nid,n\nA,1\n#B,2\n")
    text = task("t-{#}", "foreach = 's.csv'", "env = { N = '{n}' }", "stdout = '{name}.log'")
    said = []
    file = TextFile("-", io.BytesIO(text.encode()), say=said.append)
    [only] = read_workflow(file, ("env", "stdout")).tasks
    assert only.row.values[:2] == [b"A", b"1"]
    assert "skipped 1 line" in said[0]
    assert "skipped 1 comment" in said[1]


@pytest.mark.parametrize(
    ("saved", "keys", "names"),
    [
        ("id,n\nx,kg\nA,1\n", "header = 1", ["t-x", "t-A"]),
        ("a;b,c\nA;B,C\n", 'sep = ";"', ["t-A"]),
    ],
)
def test_a_refusal_of_a_foreach_sheet_names_the_key_that_gets_round_it(saved, keys, names):
    Path("s.csv").write_text(saved)
    text = task("t-{1}", "foreach = 's.csv'")
    with pytest.raises(InputError, match=keys):
        read(text.encode())
    assert [one.name for one in read((text + keys).encode()).tasks] == names


def test_sep_and_header_need_foreach():
    with pytest.raises(InputError, match="describe the sheet of foreach"):
        read(task("a", "header = 2").encode())
