import pytest

from matrix.client.submit.identity import Identifier
from matrix.client.submit.size_classes import EXACT_SIZES, SpecTable
from matrix.client.submit.submission import NamedSpec
from matrix.model.command import Command, Pattern
from matrix.model.job import JobSpec, Limits


def identity(script, environment):
    environment = {name.encode(): value.encode() for name, value in environment.items()}
    command = Command(script=Pattern((script.encode(),)))
    spec = JobSpec(command=command, directory=b"/", environment=environment)
    return Identifier(spec).key(1, [], None, None).identity


@pytest.mark.parametrize(
    ("script", "counts"),
    [
        *(
            (one, True)
            for one in ("a $T", 'a "${T}"', "a ${T:-1}", "a $(((1+(2)) * T))", "sh -c 'a $T'")
        ),
        ("outer", True),
        *((one, False) for one in ("a T", "a $TT", "./outer", "a $SLURM_JOB_ID $TMPDIR $PATH")),
    ],
)
def test_a_variable_counts_if_the_command_or_a_function_that_it_calls_names_it(script, counts):
    functions = {"BASH_FUNC_outer%%": "() { inner; }", "BASH_FUNC_inner%%": "() { outer $T; }"}
    one, other = (
        identity(script, functions | dict.fromkeys(("T", "SLURM_JOB_ID", "TMPDIR", "PATH"), value))
        for value in "12"
    )
    assert (one != other) == counts


def test_a_path_that_is_made_from_the_batch_jobs_id_is_the_same_in_each():
    def scratch(job, path):
        return identity("a $WORK", {"SLURM_JOB_ID": job, "WORK": path})

    assert scratch("4711", "/work/4711") == scratch("4712", "/work/4712")
    assert scratch("4711", "/work/4711") != scratch("4712", "/other/4712")
    one, other = ({"TMPDIR": path, "WORK": path + "/w"} for path in ("/local/x", "/local/y"))
    assert identity("a $WORK", one) == identity("a $WORK", other)
    assert scratch("300", "300") != scratch("400", "400")


@pytest.mark.parametrize("name", ["TEMP", "HOST", "MODEL_PATH", "MATRIX_SIZE"])
def test_a_variable_counts_even_if_its_name_is_like_that_of_an_allocations(name):
    assert identity(f"a ${name}", {name: "1"}) != identity(f"a ${name}", {name: "2"})


def test_many_sizes_share_few_specs_which_ask_for_little_more_and_never_above_the_largest():
    table, base = SpecTable(), JobSpec(command=Command(), directory=b"/")
    sizes = [Limits(megabytes << 20) for megabytes in range(100, 10_000, 3)]
    added = [
        table.add(None, own, lambda own=own: NamedSpec(own.applied_to(base), "")) for own in sizes
    ]
    assert len(table.specs) < 100
    for number, (own, (spec_id, limits)) in enumerate(zip(sizes, added, strict=True)):
        spec = table.specs[spec_id].spec
        most = own.memory_bytes * (1 if number < EXACT_SIZES else 1.125)
        assert own.memory_bytes <= spec.demand.memory_bytes <= min(most, sizes[-1].memory_bytes)
        assert (limits.applied_to(spec) if limits else spec) == own.applied_to(base)


def test_a_variable_is_found_in_a_long_line_of_unclosed_parentheses():
    script = "((" * 500_000 + " $T\n((U + 1))"
    assert len({identity(script, one) for one in ({}, {"T": "1"}, {"U": "1"})}) == 3
