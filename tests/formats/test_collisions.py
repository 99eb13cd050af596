import pytest

from matrix.formats.collisions import distinct_outputs
from matrix.model.errors import InputError
from tests.formats.support import read


def check(patterns, *values, **sources):
    work = read("p", *([":::", *values] if values else []), **sources)
    outputs = [text if text in ("keep", "none") else work.pattern(text) for text in patterns]
    return list(distinct_outputs(work.chunks, *outputs, directory=b"/work"))


@pytest.mark.parametrize(
    "patterns",
    [
        ["keep", "none"],
        ["{}.out", "{}.err"],
        ["{}.log", "./{}.log"],
        ["{#}.out", "/dev/null"],
        ["{#}-{/}", "/dev/null"],
    ],
)
def test_distinct_files_pass_through(patterns):
    assert check(patterns, "a/x", "b/x") == list(read("p", ":::", "a/x", "b/x").chunks)


@pytest.mark.parametrize(
    ("patterns", "values", "cause"),
    [
        (["all.log"], ["a", "b"], "tasks 1 and 2 would both write to /work/all.log"),
        (["keep", "{/.}.err"], ["a/x.fq", "y", "b/x.fa"], "tasks 1 and 3 .* /work/x.err"),
        (["{}"], ["a", "/work/b/../a"], "tasks 1 and 2"),
        (["{}", "{}.err"], ["a.err", "a"], "tasks 1 and 2"),
        (["{#}/../log"], ["a", "b"], "tasks 1 and 2"),
        (["{#}", "1{#}"], "abcdefghijk", "tasks 1 and 11"),
        (["{}"], [*map(str, range(3000)), "0"], "tasks 1 and 3001"),
    ],
)
def test_two_tasks_with_one_file_are_refused(patterns, values, cause):
    with pytest.raises(InputError, match=cause):
        check(patterns, *values)


def test_a_lone_task_may_have_a_fixed_name():
    assert len(check(["all.log", "all.log"])) == 1


def test_an_array_named_by_index_is_not_expanded(monkeypatch):
    monkeypatch.delattr("matrix.model.job.Chunk.tasks")
    assert sum(map(len, check(["{}.out", "{#}.err"], array="1-1000000"))) == 1_000_000
