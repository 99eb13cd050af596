import io
import os
import tracemalloc
from pathlib import Path

import pytest

from matrix.formats import chunking
from matrix.formats.lines import MAX_LINE_BYTES
from matrix.model.job import CHUNK_BYTES, CHUNK_TASKS
from tests.formats.support import lines, output, read, refusal, rows, tasks

TASK_LISTS = Path(__file__).resolve().parents[3] / "shared" / "data" / "tasklists"
BOM = b"\xef\xbb\xbf"


class Endless(io.RawIOBase):
    def __init__(self, unit):
        self.unit = unit

    def read(self, size):
        return self.unit * (size // len(self.unit))


def test_a_command_with_no_source_is_one_task_and_leaves_standard_input_alone():
    stdin = io.BytesIO(b"a\nb\n")
    assert tasks(read("hostname", stdin=stdin)) == [(1, [])]
    assert stdin.tell() == 0


def test_lists_multiply_and_paired_lists_advance_together():
    Path("numbers").write_bytes(b"1\n2\n")
    got = lines("p", ":::", "a", "b", "::::+", "numbers", ":::", "x", "y")
    assert got == ["p a 1 x", "p a 1 y", "p b 2 x", "p b 2 y"]


def test_each_comes_before_the_other_lists():
    assert lines("p", ":::", "x", "y", each=("-",), stdin=b"a\n") == ["p a x", "p a y"]


def test_with_no_command_each_value_or_piped_line_is_one():
    assert output(":::", "echo a | tr a b", "echo {}") == b"b\n{}\n"
    assert output(stdin=b"echo a\n# note\necho b\n") == b"a\nb\n"


@pytest.mark.parametrize(
    "saved",
    [
        b"echo {} a\necho \xff\n",
        b"echo {} a\necho \xff",
        BOM + b"echo {} a\r\necho \xff\r\n",
        BOM + b"# title\r\n\r\necho {} a\r\n \t\r\n  # note\r\n" + BOM + b"echo \xff\r\n\r\n",
        b"echo {} a\recho \xff\r",
    ],
)
def test_a_task_list_gives_the_same_tasks_however_it_was_saved(saved):
    Path("list").write_bytes(saved)
    assert tasks(read(file="list")) == [(1, [b"echo {} a"]), (2, [b"echo \xff"])]


def test_values_keep_their_spaces_and_hashes_but_blank_lines_are_skipped():
    assert rows("p", each=("-",), stdin=BOM + b" a \r\n\r\n#b\r\n") == [[b" a "], [b"#b"]]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_with_a_mark_is_read_wherever_a_read_ends(encoding):
    value = "é\u010a😀"
    stdin = ("\ufeff" + f"{value}\r\n" * 12_000).encode(encoding)
    assert rows("p", each=("-",), stdin=stdin) == rows(stdin=stdin) == [[value.encode()]] * 12_000
    assert "damaged UTF-16" in refusal(stdin=stdin[:-1])


def test_names_that_are_not_utf_8_pass_byte_for_byte_wherever_a_read_ends():
    values = [b"caf\xe9", "é".encode(), b"\xed\xa0\x80", b"\xff\xfe", b"\xe2\x82"] * 5000
    assert rows("p", each=("-",), stdin=b"\n".join(values)) == [[value] for value in values]


def test_between_nuls_every_byte_is_data():
    values = [BOM + b"a\r\n", b"", b"\xff\xfe", b" "]
    stdin = b"\0".join(values) + b"\0"
    assert rows("p", each=("-",), null=True, stdin=stdin) == [[value] for value in values]


@pytest.mark.parametrize("padding", range(3))
def test_line_numbers_are_right_wherever_a_read_ends(padding):
    stdin = b"x" * padding + b"a\r\n" * 50_000 + b"b\0\r\n"
    assert "line 50001: it holds a NUL" in refusal(stdin=stdin)


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ("echo a\n".encode("utf-32"), "line 1: it holds a NUL"),
        (b"echo a\nb\0c\n", "line 2: it holds a NUL"),
        (b"echo a\n\n#DISBATCH BARRIER\n", "line 3: #DISBATCH"),
        (b"echo \\\\\nsim \\\r\n  --fast\n", "line 2: it ends in a backslash"),
        (b"a\n" + b"x" * (MAX_LINE_BYTES + 1) + b"\nb\n", "line 2: it is longer than the limit"),
    ],
    ids=["utf-32", "nul", "disbatch", "continued", "long"],
)
def test_a_list_that_would_be_misread_is_refused_with_its_line(saved, cause):
    Path("list").write_bytes(saved)
    assert refusal(file="list").startswith(f"list, {cause}")


def test_a_line_at_the_limit_is_read_and_an_endless_one_is_refused():
    longest = b"x" * MAX_LINE_BYTES
    assert rows(stdin=longest + b"\r\nb") == [[longest], [b"b"]]
    assert "longer than the limit" in refusal(stdin=Endless(b"x"))


@pytest.mark.parametrize(
    ("words", "options", "cause"),
    [
        ([], {}, "nothing to run"),
        ([], {"file": "absent"}, "cannot read absent: No such file"),
        ([], {"file": "."}, "cannot read .: Is a directory"),
        (["p"], {"files": "absent", "allow_empty": True}, "cannot list absent"),
        (["p"], {"each": ("-",)}, "standard input is a terminal"),
        (["p", "::::", "-"], {"each": ("-",), "stdin": b"a"}, "only once"),
        (["p", "::::"], {}, "needs a file's name"),
        (["p", ":::+", "a"], {}, "Start the first with :::"),
        (["p", ":::", "a", "b", ":::+", "1"], {}, "starts with '1' ends after 1"),
        (["p", ":::", "a\0"], {}, "NUL"),
        (["p", ":::", "a"], {"array": "1"}, "--array and ::: both"),
        (["p"], {"csv": "a", "each": ("b",)}, "--csv and --each both"),
        (["p"], {"file": "list"}, "use --each list"),
        ([], {"files": "."}, "--files needs a command"),
        (["p"], {"null": True, "stdin": b"a\0"}, "add --each -"),
    ],
)
def test_sources_that_make_no_sense_are_refused(words, options, cause):
    assert cause in refusal(*words, **options)


@pytest.mark.parametrize(
    ("words", "options"),
    [
        (["p", ":::"], {}),
        (["p", ":::", "a", "::::", "-"], {"stdin": b""}),
        ([], {"stdin": b"# nothing\n\n"}),
        (["p {a}"], {"csv": "-", "stdin": b"a,b\n"}),
        (["p"], {"files": "*.absent"}),
    ],
)
def test_an_empty_source_is_an_error_unless_allowed(words, options):
    assert "--allow-empty" in refusal(*words, **options)
    assert rows(*words, **options, allow_empty=True) == []


def test_files_are_the_regular_ones_in_byte_order():
    os.makedirs("d[1]/sub")
    names = [b"-n", b".hidden", b"B", b"a b\n", b"\xff"]
    for name in names:
        Path(os.fsdecode(b"d[1]/" + name)).touch()
    os.symlink("nowhere", "d[1]/dangling")
    os.mkfifo("d[1]/pipe")
    assert rows("p", files="d[1]") == [[b"d[1]/" + name] for name in names]


def test_a_pattern_finds_files_at_any_depth():
    os.makedirs("d/sub.fq")
    for name in ("b.fq", "d/a.fq", "d/a.txt"):
        Path(name).touch()
    assert lines("p", files="**/*.fq") == ["p b.fq", "p d/a.fq"]


def test_chunks_close_by_count_or_by_size_and_indexes_run_on():
    stdin = b"a\n" * (CHUNK_TASKS + 1) + b"x" * CHUNK_BYTES + b"\nb\n"
    assert [chunk.indexes for chunk in read(stdin=stdin).chunks] == [
        [(1, CHUNK_TASKS + 1, 1)],
        [(CHUNK_TASKS + 1, CHUNK_TASKS + 3, 1)],
        [(CHUNK_TASKS + 3, CHUNK_TASKS + 4, 1)],
    ]


@pytest.mark.parametrize("lists", [[], [":::", "x", "y"]])
def test_an_endless_list_is_streamed_in_little_memory(lists):
    tracemalloc.start()
    try:
        chunks = read("p", *lists, each=("-",), stdin=Endless(b"some/file.txt\n")).chunks
        count = sum(len(next(chunks)) for _ in range(50))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert count == 50 * CHUNK_TASKS
    assert peak < 2_000_000


def test_too_large_a_product_is_refused_before_any_task_is_made():
    Path("values").write_bytes(b"a\n" * 10_001)
    assert "at most 100,000,000" in refusal("p", "::::", "values", "values")
    assert "at most 100,000,000" in refusal("p", *[":::", "0", "1"] * 27)


def test_a_pipe_is_refused_when_it_passes_the_limit(monkeypatch):
    monkeypatch.setattr(chunking, "MAX_TASKS", 5000)
    assert "at most 5,000" in refusal(stdin=Endless(b"true\n"))


@pytest.mark.skipif(not TASK_LISTS.is_dir(), reason="other tools' task lists are not at hand")
class TestOtherToolsLists:
    @pytest.mark.parametrize(
        ("name", "count"),
        [("helloworld_multi", 600), ("helloworld_multi_output", 300), ("hostname", 49)],
    )
    def test_identical_lines_are_each_a_task(self, name, count):
        path = TASK_LISTS / "tacc-launcher" / name
        got = lines(file=str(path))
        assert len(got) == count
        assert got == [line for line in path.read_text().splitlines() if line.strip()]

    @pytest.mark.parametrize(
        ("name", "line"),
        [
            ("4KTasksRep", 1),
            ("DBtasksOneBadOneLeaky", 2),
            ("DCPTTasks", 1),
            ("GPUTasks", 1),
            ("barrierCheckFail", 11),
            ("latePETask", 3),
        ],
    )
    def test_directives_do_not_pass_as_comments(self, name, line):
        assert f"line {line}: #DISBATCH" in refusal(file=str(TASK_LISTS / "disbatch" / name))
