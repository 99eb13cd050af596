import pytest

from matrix.formats.sizes import InputSizes
from matrix.formats.sources import Sources, read_work
from matrix.model.job import JobSpec


@pytest.fixture
def size(tmp_path):
    (tmp_path / "d" / "e").mkdir(parents=True)
    (tmp_path / "d" / "loop").symlink_to(tmp_path)
    for name, count in {"a": 1, "b.txt": 20, "d/x": 300, "d/e/y": 4000}.items():
        (tmp_path / name).write_bytes(b"." * count)

    def of(words, budget=100):
        work = read_work(words, Sources(), environment={}, stdin=None)
        spec = JobSpec(command=work.command, directory=bytes(tmp_path))
        return InputSizes(budget).size(spec, *next(next(work.chunks).tasks()))

    return of


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["cat", ":::", "a", ":::", "b.txt"], 21),
        (["tar", "c", ":::", "d"], 4300),
        (["cat a {}.txt", ":::", "b"], 20),
        (["cat", "a", ":::", "7"], None),
        ([":::", "ls d; cat a d/x > b.txt"], 301),
        (["cat", "b.txt"], 20),
        (["cat", ":::", "", ":::", "x" * 5000, ":::", "/dev/null"], None),
    ],
)
def test_a_task_is_as_large_as_the_files_that_it_names(size, words, expected):
    assert size(words) == expected


def test_a_directory_beyond_the_budget_has_no_size(size):
    assert size(["tar", "c", ":::", "d"], budget=2) is None
