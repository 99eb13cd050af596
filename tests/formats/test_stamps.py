import os
import shutil

import pytest

from matrix.formats.makers import Makers
from matrix.formats.stamps import WHOLE_BYTES, Stamper
from matrix.model.outcome import MISSING
from matrix.model.paths import absolute, input_query
from matrix.model.quoting import inside_glob


@pytest.fixture
def root(tmp_path):
    for name in ("d/a.fq", "d/sub/b.fq", "d/.hidden.fq", "c[1].txt"):
        (tmp_path / "[p]" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "[p]" / name).write_text("1")
    return tmp_path / "[p]"


def stamp(root, path, *outputs):
    query = input_query(bytes(root), path, outputs)
    return Stamper(bytes(root / ".matrix")).stamp(query)


@pytest.mark.parametrize(
    ("path", "seen"),
    [
        (b"d/a.fq", {"d/a.fq"}),
        (b"d", {"d/a.fq", "d/sub/b.fq", "d/.hidden.fq", "d/new.fq"}),
        (b"d/*.fq", {"d/a.fq", "d/new.fq"}),
        (b"*/**/*.fq", {"d/a.fq", "d/sub/b.fq", "d/new.fq"}),
        (b"d/s*", {"d/sub/b.fq"}),
        (b"c[1].txt", {"c[1].txt"}),
        (inside_glob(b"c[1].txt"), {"c[1].txt"}),
    ],
)
def test_a_stamp_changes_with_just_the_files_that_it_covers(root, path, seen):
    root = root.rename(root.with_name("p")) if path == b"c[1].txt" else root
    changed = set()
    for name in ("d/a.fq", "d/sub/b.fq", "d/.hidden.fq", "d/new.fq", "c[1].txt"):
        before = stamp(root, path)
        (root / name).write_text("2")
        changed |= {name} if stamp(root, path) != before else set()
    assert changed == seen
    assert (
        stamp(root, path) == stamp(shutil.copytree(root, root.with_name("copy")), path) != MISSING
    )


@pytest.mark.parametrize(
    "path",
    [
        b"no",
        b"no/such/file",
        b"d/*.bam",
        b"d/a.fq/x",
        b"x" * 5000,
        b"a/" * 1200 + b"x",
        b"*/" * 1200 + b"x",
        b"*/\0/*",
    ],
)
def test_what_is_not_there_is_missing(root, path):
    assert stamp(root, path) == MISSING


def test_a_small_file_is_known_by_its_contents_and_a_large_one_by_its_time_too(root):
    for size, is_kept in ((WHOLE_BYTES, True), (WHOLE_BYTES + 1, False)):
        (root / "f").write_bytes(b"x" * size)
        os.utime(root / "f", ns=(1, 1))
        before = stamp(root, b"f")
        os.utime(root / "f", ns=(2, 2))
        assert (stamp(root, b"f") == before) == is_kept
        (root / "f").write_bytes(b"x" * (size - 1) + b"y")
        os.utime(root / "f", ns=(1, 1))
        assert stamp(root, b"f") != before


def test_an_input_leaves_out_the_tasks_own_outputs_and_the_cluster_directory(root):
    before = stamp(root, b".", b"new/*.out"), stamp(root, b"d/*.fq", b"d/all.fq")
    for name in (".matrix/x", "new/a.out"):
        (root / name).parent.mkdir()
        (root / name).touch()
    assert stamp(root, b".", b"new/*.out") == before[0]
    (root / "d/all.fq").touch()
    assert stamp(root, b"d/*.fq", b"d/all.fq") == before[1]


def test_a_pipe_and_a_loop_of_links_hold_nothing_up(root):
    os.mkfifo(root / "d/pipe")
    (root / "d/loop").symlink_to(root)
    assert MISSING not in (stamp(root, b"d"), stamp(root, b"d/pipe"))


def test_a_directory_takes_in_those_that_it_links_to(root):
    (root / "data").mkdir()
    (root / "data/run").symlink_to("../d/sub")
    before = stamp(root, b"data")
    (root / "d/sub/b.fq").write_text("2")
    assert stamp(root, b"data") != before


def test_tasks_share_the_query_of_an_input_that_cannot_take_in_their_outputs():
    for output in (b"a.out", b"a.*.out"):
        assert input_query(b"/p", b"*.fa", [output]) == input_query(b"/p", b"*.fa", [])
    assert input_query(b"/p", b"*.fa", [b"a.*"]).without == (b"/p/a.*",)


def test_a_fingerprint_tells_a_file_that_was_written_again(root):
    stamper, path = Stamper(b""), absolute(bytes(root), b"d")
    before = stamper.fingerprint(path)
    assert stamper.fingerprint(path) == before
    os.utime(root / "d/sub/b.fq", ns=(1, 1))
    assert stamper.fingerprint(path) != before


@pytest.mark.parametrize(
    ("path", "makers"),
    [
        (b"/p/a.bam", [0]),
        (b"/p/*.bam", [0, 1]),
        (b"/p/index/x/1.bin", [2]),
        (b"/p/index/*.bin", [2]),
        (b"/p/parts/a.7", [3]),
        (b"/p/parts", [3]),
        (b"/p/deep/*_a", [4]),
        (b"/p/**/*.vcf", [4]),
        (b"/p", [0, 1, 2, 3, 4]),
        (b"/p/a.bam.bai", []),
        (b"/p/*.vcf", []),
    ],
)
def test_an_input_is_made_by_the_tasks_whose_outputs_it_meets(path, makers):
    outputs = (b"/p/a.bam", b"/p/b.bam", b"/p/index", b"/p/parts/a.*", b"/p/deep/x_a/y.vcf")
    assert Makers({one: at for at, one in enumerate(outputs)}, {path}).of(path) == makers
