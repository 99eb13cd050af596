from pathlib import Path

import pytest

from tests.formats.support import lines, read, refusal, rows, tasks

COMMAND = ("align", "{sample id}", "{reads/.}")


@pytest.mark.parametrize(
    "saved",
    [
        "sample id,reads\nÅ1,d/a.fq\nB,d/b.fq\n",
        "\ufeffsample id,reads\r\nÅ1,d/a.fq\r\nB,d/b.fq",
        "sample id,reads\rÅ1,d/a.fq\rB,d/b.fq\r",
        "\n,\nsample id,reads\n\nÅ1,d/a.fq\n,\n  \nB,d/b.fq\n\n",
        "sample id;reads\nÅ1;d/a.fq\nB;d/b.fq\n",
        "sep=;\nsample id;reads\nÅ1;d/a.fq\nB;d/b.fq\n",
        "#sample id\treads\nÅ1\td/a.fq\nB\td/b.fq\n",
        '"sample id","reads"\n"Å1","d/a.fq"\n"B", "d/b.fq"\n',
        " SAMPLE_ID , Reads \nÅ1 , d/a.fq\n B,d/b.fq \n",
        "reads,note,SampleID\nd/a.fq,,Å1\nd/b.fq,x;y,B\n",
        "sample id,reads,,\nÅ1,d/a.fq,,\nB,d/b.fq\n",
        ",sample id,reads\n0,Å1,d/a.fq\n1,B,d/b.fq\n",
        "sample id;reads;mass, kg\nÅ1;d/a.fq;1,5\nB;d/b.fq;2\n",
        "sample id\treads\tmass, kg\nÅ1\td/a.fq\t1,5\nB\td/b.fq\t2,5\n",
    ],
)
def test_a_sheet_gives_the_same_tasks_however_it_was_saved(saved):
    assert lines(*COMMAND, csv="-", stdin=saved.encode()) == ["align 'Å1' a", "align B b"]


def test_quoted_cells_arrive_exactly():
    stdin = b'a,b\r\n" x, ""y"" ","one\r\n\r\ntwo"\r\n\xff,\r\n'
    assert rows("p", csv="-", stdin=stdin) == [[b' x, "y" ', b"one\n\ntwo"], [b"\xff", b""]]


def test_a_sheet_may_have_one_column():
    assert lines("p {id}", csv="-", stdin=b'id\na\n"b,c"\n') == ["p a", "p b,c"]


def test_an_exact_name_wins_over_a_loose_one_and_over_a_suffix():
    work = read("p", csv="-", stdin=b"n,N,km/,mass (kg)\n1,2,3,4\n")
    assert work.pattern("{n} {N} {km/} {Mass (kg)} {2}").fill(*tasks(work)[0]) == b"1 2 3 4 2"


def test_braces_that_look_like_a_column_must_be_one_or_be_doubled():
    stdin = b"id\na\n"
    assert "write {{print}}" in refusal("awk '{print}' {id}", csv="-", stdin=stdin)
    got = lines("awk '{{print}} {print $1}' {id} ${id}", csv="-", stdin=stdin)
    assert got == ["awk '{print} {print $1}' a ${id}"]


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ("sample id,reads\nA,a\nB\n", "sheet, line 3: the row has 1 cell, but the header"),
        ('sample id,reads\n"A\nA",a\n\nB,b,c\n', "sheet, line 5: the row has 3 cells"),
        ("sample id,reads,reads\nA,a,b\n", "line 1: the header has 2 columns named 'reads'"),
        ("sample id,Reads,READS\nA,a,b\n", "could mean 'Reads' or 'READS' (sheet, line 1)"),
        ("Run 7\nsample id,reads\nA,a\n", "(sheet, line 1) has 'Run 7'. If that line is a title"),
        ("Run 7,May\nsample id,reads\nA,a\n", "If that line is a title"),
        ("sample id,reads\nA,a\nsample id,reads\n", "line 3: it repeats the header"),
        ('sample id,reads\n"A,a\nB,b\n', "line 2: the row cannot be read"),
        ("sample id;reads,x\nA;a,x\n", "line 1: the cells could be separated by commas or"),
        ("sample id,reads,n\nA,a,1\nTotal,,1\n", "line 3: it looks like a row of totals"),
        ("sample id,reads,mass\n,,kg\nA,a,1.5\n", "line 2: it looks like a row of units (kg)"),
        ("sample id,reads,v\nid,path,[m/s]\nA,a,1e3\n", "line 2: it looks like a row of units"),
        ("sample id;reads;c;n\n;;µg/mL;-\nA;a;1,5;2\n", "line 2: it looks like a row of units"),
        ("sample id,reads,n\n,,-\nA,a,1\n", "line 2: it looks like a row of units (-)"),
        ("1,2.5\n3,4\n", "line 1: the header is all numbers"),
        ("\n\n", "sheet is empty"),
    ],
)
def test_a_sheet_that_would_be_misread_is_refused_with_its_line_and_cause(saved, cause):
    Path("sheet").write_text(saved)
    assert cause in refusal(*COMMAND, csv="sheet")


@pytest.mark.parametrize("title", [b"Run 7\n", b"Run 7;;\n", b"Run 7\n\n"])
def test_a_title_is_refused_even_if_no_column_is_named(title):
    assert "If line 1 is a title" in refusal("p {1}", csv="-", stdin=title + b"a;b;c\n1;2;3\n")


@pytest.mark.parametrize("first", ["A,-,2", "A,auto,all", "A,NA,", "A,m,2", "g,1,2"])
def test_a_first_row_with_a_word_among_numbers_is_a_task(first):
    stdin = f"id,depth,n\n{first}\nB,1,2\n".encode()
    assert rows("p", csv="-", stdin=stdin)[0] == first.encode().split(b",")


def test_utf_16_is_refused_by_name():
    assert "UTF-16" in refusal(*COMMAND, csv="-", stdin="sample id\treads\n".encode("utf-16"))
