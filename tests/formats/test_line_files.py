from pathlib import Path

import pytest

from matrix.formats.invisible import hint_for
from tests.formats.support import notes, read, refusal, rows, tasks


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("./sim > out-$LAUNCHER_JID\n" * 3, "line 1: $LAUNCHER_JID is set by TACC's launcher"),
        ('true\necho "${DISBATCH_TASKID}"\n', "line 2: $DISBATCH_TASKID is set by disBatch"),
        ("echo $((SGE_TASK_ID - 1))\n", "$SGE_TASK_ID is set by a Grid Engine array"),
        ("cd run1\n./sim\ncd ../run2\n./sim\n", "line 1: 'cd run1' has no effect"),
        ("./a\nexport N=4\n./b\n", "line 2: 'export N=4' has no effect"),
        ("module load gcc; cd x\n./a\n", "has no effect"),
        ("source env.sh\n./a\n", "has no effect"),
        ("conda activate x\n./a\n", "has no effect"),
        ('OUT="a b"\n./a\n', "has no effect"),
    ],
)
def test_commands_that_need_another_launcher_or_one_shell_get_one_note(text, cause):
    [note] = notes(stdin=text.encode())
    assert cause in note


@pytest.mark.parametrize(
    "text",
    [
        "cd run1 && ./sim\ncd run2; ./sim\nN=4 ./sim\nsetup x\n./a\n",
        "source a.sh\nsource b.sh\n",
        "LAUNCHER_JID=1; echo $LAUNCHER_JID $MATRIX_TASK\n# $LAUNCHER_JID\n",
        "$LAUNCHER_DIR/tool\n",
    ],
)
def test_commands_that_stand_alone_get_none(text, monkeypatch):
    monkeypatch.setenv("LAUNCHER_DIR", "/opt/launcher")
    assert notes(stdin=text.encode()) == []


def test_a_space_at_the_end_of_a_listed_value_is_noted_once():
    Path("list").write_text("a b\n \nc.txt \nd.txt \n")
    assert notes("p", each=("list",)) == [
        "note: list, line 3: 'c.txt ' ends in a space. Values are passed as written."
    ]


def hint(*words):
    work = read(*words)
    [(_, values)] = tasks(work)
    return hint_for(work.command, values)


@pytest.mark.parametrize(
    ("value", "wanted"),
    [
        ("a.txt ", "'a.txt ' ends in a space"),
        ("\ta.txt", r"'\ta.txt' starts with a tab"),
        ("a.txt\r", "ends in a carriage return"),
        ("a\xa0b.txt", r"'a\xa0b.txt' holds U+00A0 (no-break space)"),
        ("a.txt\u200b", "ends in U+200B (zero width space)"),
        ("\x1b[0ma.txt", "starts with U+001B (control character)"),
    ],
)
def test_the_hint_points_at_a_character_that_cannot_be_seen(value, wanted):
    assert wanted in hint("cat", "-n", ":::", "fine", ":::", value)
    assert wanted in hint("cat {2} | wc", ":::", "fine", ":::", value)


def test_ordinary_values_get_no_hint():
    for value in ("a b.txt", "", "Å\té\n1", b"\xff\xa0"):
        assert hint("cat", ":::", value) is None


def test_a_space_that_the_task_never_sees_gets_no_hint():
    assert hint("cat {1}", ":::", "a", ":::", "b ") is None
    work = read("pwd {#}", ":::", "dir ")
    assert "ends in a space" in hint_for(work.command, [b"dir "], work.pattern("{}"))
    assert hint(":::", " false ") is None
    assert "no-break space" in hint(":::", "ls\xa0-l")


def test_a_long_file_is_looked_at_to_its_end():
    plain = b"./sim --seed 1234567890\n" * 9000
    said = notes(stdin=plain + b"cd x\n" + b"# why\n" * 30000 + plain + b"./a $HQ_ENTRY\n")
    assert "line 9001: 'cd x'" in said[0] and "line 48002: $HQ_ENTRY" in said[1]
    assert "line 9001: it ends in a backslash" in refusal(stdin=plain + b"./a \\\n")
    assert len(rows(stdin=plain + b" \n" + plain)) == 18000
    assert "line 9002: ' a'" in notes("p", each=("-",), stdin=plain + b"\n a\n")[0]
