from pathlib import Path

import pytest

from tests.formats.support import lines, notes, read, refusal, rows, tasks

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
        "sample id,reads,note,note\nÅ1,d/a.fq,x,y\nB,d/b.fq,x,y\n",
        "sample id,reads\nÅ1,d/a.fq\nsample id,reads\nB,d/b.fq\n",
        # Comments
        '# batch two\nsample id,reads\n#a,a.fq\nÅ1,d/a.fq\n  # 5,"\nB,d/b.fq\n# end,\n',
        "# sample id, reads\nsample id,reads\nÅ1,d/a.fq\nB,d/b.fq\n",
        "##format=2\n#sample id\treads\n#a\ta.fq\nÅ1\td/a.fq\nB\td/b.fq\n",
        "# a, b, c\nsample id;reads\n# d, e\nÅ1;d/a.fq\nB;d/b.fq\n",
        "sample id,reads\n#100307,a.fq\nÅ1,d/a.fq\nB,d/b.fq\n",
        pytest.param(
            "sample id,reads\n" + "#a,a.fq\n" * 500 + "Å1,d/a.fq\nB,d/b.fq\n", id="many comments"
        ),
        # Lines above the header
        "Run 7\nsample id,reads\nÅ1,d/a.fq\nB,d/b.fq\n",
        '"Run" 7, May\nReads;2\n;\nsample id;reads\nÅ1;d/a.fq\nB;d/b.fq\n',
        "Who,What\nsample id,reads\nÅ1,d/a.fq\nB,d/b.fq\n",
        "```csv\nsample id,reads\nÅ1,d/a.fq\nB,d/b.fq\n```\n",
        "[Header],\nDate,1/2/24\n,\n[Reads],\n151,\n[Data],\nSample_ID,Reads\nÅ1,d/a.fq\nB,d/b.fq\n",
        # Spaces, and R
        "sample_id   reads\n  Å1 \td/a.fq \nB d/b.fq\n",
        "# sample_id reads\nÅ1 d/a.fq\nB d/b.fq\n",
        "# sample_id, reads\nsample_id reads\nÅ1 d/a.fq\nB d/b.fq\n",
        "The sample_id and reads\nsample_id reads\nÅ1 d/a.fq\nB d/b.fq\n",
        '"sample id" "reads"\n"1" "Å1" "d/a.fq"\n"2" "B" "d/b.fq"\n',
        '"sample id","reads"\n"x","Å1","d/a.fq"\n"y","B","d/b.fq"\n',
        "sample_id reads\n1 Å1 d/a.fq\n2 B d/b.fq\n",
        "sample id\treads\nx\tÅ1\td/a.fq\ny\tB\td/b.fq\n",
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
        ("sample id,reads,reads\nA,a,b\n", "(sheet, line 1). Write {2/.} or {3/.}."),
        ("sample id,Reads,READS\nA,a,b\n", "could mean 'Reads' or 'READS' (sheet, line 1)"),
        ("Run 7\nsample id,read\nA,a\n", "(sheet, line 2) are 'sample id', 'read'."),
        ("Sample ID x,Reads\nA 1 2,a\n", "{sample id} names no column"),
        ('sample id,reads\n"A,a\nB,b\n', "line 2: the row cannot be read"),
        ("sample id,reads,n\nA,a,1\nTotal,,1\n", "line 3: it looks like a row of totals"),
        ("sample id,reads,mass\n,,kg\nA,a,1.5\n", "line 2: it looks like a row of units (kg)"),
        ("sample id,reads,v\nid,path,[m/s]\nA,a,1e3\n", "line 2: it looks like a row of units"),
        ("sample id;reads;c;n\n;;µg/mL;-\nA;a;1,5;2\n", "line 2: it looks like a row of units"),
        ("sample id,reads,n\n,,-\nA,a,1\n", "line 2: it looks like a row of units (-)"),
        ("1,2.5\n3,4\n", "--header none"),
        ("\n\n", "sheet is empty"),
    ],
)
def test_a_sheet_that_would_be_misread_is_refused_with_its_line_and_cause(saved, cause):
    Path("sheet").write_text(saved)
    assert cause in refusal(*COMMAND, csv="sheet")


@pytest.mark.parametrize("title", [b"Run 7\n", b"Run 7;;\n", b"Run 7\n\n"])
def test_a_title_is_refused_if_no_column_is_named(title):
    assert "--header LINE" in refusal("p {2}", csv="-", stdin=title + b"a;b;c\n1;2;3\n")
    assert "If line 1 is a title" in refusal("p {1}", csv="-", stdin=title + b"a;b;c\n1;2;3\n")


@pytest.mark.parametrize("first", ["A,-,2", "A,auto,all", "A,NA,", "A,m,2", "g,1,2"])
def test_a_first_row_with_a_word_among_numbers_is_a_task(first):
    stdin = f"id,depth,n\n{first}\nB,1,2\n".encode()
    assert rows("p", csv="-", stdin=stdin)[0] == first.encode().split(b",")


def cells(command, saved, **options):
    found = rows(command, csv="-", stdin=saved.encode(), **options)
    return [b"|".join(row).decode() for row in found]


ILLUMINA = (
    "[Header]\nSample_ID,a key\nRunName,x\n\n[BCLConvert_Data]\nSample_ID,Index\nA,ACGT\n\n"
    "[Cloud_Data]\nSample_ID,Project\nA,p\n"
)


@pytest.mark.parametrize(
    ("command", "saved", "wanted"),
    [
        ("p {strain}", "strain,site\nN2,a\n101,b\n102,c\n", ["N2|a", "101|b", "102|c"]),
        ("p {chrom}", "chrom\nM\n1\n2\n", ["M", "1", "2"]),
        ("p {id}", 'id,n\n"#a",1\nb,#2\n', ["#a|1", "b|#2"]),
        ("p {c}", "c\n#ff0000\n# dull\n#000000\nred\n", ["#ff0000", "#000000", "red"]),
        ("p {c}", "c,n\n#N/A,1\n#old,2\nb,3\n", ["#N/A|1", "b|3"]),
        ("p {tag}", "tag,n\n#1,a\n# later\n#2,b\n", ["#1|a", "#2|b"]),
        ("p {id}", 'id,text\na,"x\n# y"\n', ["a|x\n# y"]),
        ("p {1}", "#id,n\na,1\n", ["a|1"]),
        ("p {1}", "# batch two\nid,n\na,1\n", ["a|1"]),
        ("p {1}", "sample id\nA 1\n", ["A 1"]),
        ("p {sample id}", "sample id\nA 1\n", ["A 1"]),
        ("p {2}", "# batch two\nsample id\nA 1\n", ["A|1"]),
        ("p {x}", '"x"\n"1" "a"\n"2" "b"\n', ["1|a", "2|b"]),
        ("p {sample}", "Sample\nsample,n\nA,1\n", ["A|1"]),
        ("p {sample}", "Sample sheet\nsample, n\nA, 1\n", ["A|1"]),
        ("p {type}", "type,n\nType,1\n", ["Type|1"]),
        ("p {type}", "#id,type\na,type\n", ["a|type"]),
        ("p {n}", "#columns: id,n\nid,n\nA,1\n", ["A|1"]),
        ("p {mass (kg)}", "Run 7\nid,mass (kg)\nA,1\n", ["A|1"]),
        ("p {année}", "id,anne\u0301e\nA,1\n", ["A|1"]),
        ("p {sample_id}", ILLUMINA, ["A|ACGT"]),
        ("p {1}", ILLUMINA, ["A|ACGT"]),
        ("p {project}", ILLUMINA, ["A|p"]),
    ],
)
def test_the_columns_that_are_used_decide_how_a_sheet_is_read(command, saved, wanted):
    assert cells(command, saved) == wanted


def test_an_options_pattern_finds_the_header_too():
    assert cells("p", "Run 7\nid,n\nA,1\n", patterns=["{id}.log"]) == ["A|1"]


@pytest.mark.parametrize(
    ("saved", "note"),
    [
        ("# x\nid,n\n#a,1\nb,2\n", "line 1 and below: skipped 2 comments."),
        ("Run 7\n\nMay\nid,n\nb,2\n", "line 4: it is the header, so skipped 2 lines above it."),
        ("id,n\na,1\nid,n\nb,2\n", "line 3: skipped 1 repeat of the header."),
        ("id,n\n#a,1\n", "line 2: took # as data, in 1 task."),
        ("id,n\n#A12345,1\nB12345,2\n", "line 2: took # as data, in 1 task."),
        pytest.param("id\n" + "red\n" * 150 + "#ff0000\n", "line 152: took # as data", id="late"),
        ("id,n\na,1\nTotal,1\n", "line 3: made 1 task of what may be totals."),
        ("id n\n1 a 1\n", "line 1: the header is one cell short"),
        ("[Data]\nid,n\na,1\n[More]\n", "line 4: the table ends at '[More]'."),
    ],
)
def test_whatever_is_skipped_or_guessed_is_noted(saved, note):
    assert any(note in one for one in notes("p {id}", csv="-", stdin=saved.encode()))


def test_a_plain_sheet_gets_no_note():
    assert notes("p {c}", csv="-", stdin=b"c,n\n\n#ff0000,1\n#000000,2\n") == []


@pytest.mark.parametrize(
    ("saved", "options", "wanted"),
    [
        ("id,n\nx,kg\nA,1\n", {"header": "1"}, ["x|kg", "A|1"]),
        ("id,n\nA,1\nTotal,\n", {"header": "1"}, ["A|1", "Total|"]),
        ("a;b,c\n1;2,3\n", {"sep": ";"}, ["1|2,3"]),
        ("a;b,c\n1;2,3\n", {"sep": ","}, ["1;2|3"]),
        ('"x"\n"a" 5\n"b" 6\n', {"sep": "space", "header": "1"}, ["a|5", "b|6"]),
        ("id,n\nx,A,1\ny,B,2\n", {"sep": ",", "header": "1"}, ["x|A|1", "y|B|2"]),
    ],
)
def test_a_refusal_that_rests_on_a_guess_names_its_way_round(saved, options, wanted):
    refused = refusal("p {1}", csv="-", stdin=saved.encode()).replace("'", "")
    assert all(f"--{flag} {value}" in refused for flag, value in options.items())
    assert cells("p {1}", saved, **options) == wanted


@pytest.mark.parametrize(
    ("saved", "options", "wanted"),
    [
        ("id,n\n#a,1\n# why\nid,n\nb,2\n", {"header": "1"}, ["#a|1", "id|n", "b|2"]),
        ('"Run 7\n\nid;n\nA;1\n', {"header": "3"}, ["A|1"]),
        pytest.param("x\n" * 999 + "id,n\nA,1\n", {"header": "1000"}, ["A|1"], id="far down"),
        ("# why\n1,\n3,4\n", {"header": "none"}, ["1|", "3|4"]),
        ("#ff0000 1\nred 2\n", {"header": "none"}, ["#ff0000|1", "red|2"]),
        ("\n", {"header": "none", "allow_empty": True}, []),
        ("a|b\n1,5|2\n", {"sep": "|"}, ["1,5|2"]),
        ("a b\tc\n1 2\t3\n", {"sep": "space"}, ["1|2|3"]),
        ("a b\tc\n1 2\t3\n", {"sep": "\\t"}, ["1 2|3"]),
    ],
)
def test_sep_and_header_are_obeyed(saved, options, wanted):
    assert cells("p {2}", saved, **options) == wanted


def test_decimal_commas_in_a_single_column_are_not_taken_for_row_names():
    saved = "mass\n1,5\n2,5\n"
    assert "--sep CHAR" in refusal("p {mass}", csv="-", stdin=saved.encode())
    assert cells("p {mass}", saved, sep=";") == ["1,5", "2,5"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sep": ",,"}, "--sep takes one character"),
        ({"sep": '"'}, "--sep takes one character"),
        ({"header": "0"}, "--header takes the number"),
        ({"header": ":"}, "--header takes the number"),
        ({"header": "2"}, "line 2: it is empty"),
        ({"header": "9"}, "line 9: the file ends before it"),
        ({"header": "none"}, "{id} names no column"),
        ({"csv": None, "each": ("-",), "sep": ","}, "--sep applies to --csv"),
        ({"csv": None, "header": "1"}, "--header applies to --csv"),
    ],
)
def test_a_wrong_sep_or_header_is_refused(options, cause):
    assert cause in refusal("p {id}", stdin=b"id\n\na\n", **{"csv": "-", **options})


def test_excels_unicode_text_is_read():
    stdin = "sample id\treads\r\nÅ1\td/a.fq\r\n".encode("utf-16")
    assert lines(*COMMAND, csv="-", stdin=stdin) == ["align 'Å1' a"]
