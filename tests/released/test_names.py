"""A program that was written against a release still finds every name, and every argument."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from matrix.daemon.epoch import FORMAT
from tests.released.names import public_names

ADDED = set()
"""The lines that names.py prints beyond the last release's. The next release must keep them."""


def released(number):
    return Path(__file__).with_name(f"names-{number}.txt").read_text().splitlines()


def is_kept(line, today):
    """Arguments may follow the released ones, if they have defaults."""
    extended = re.escape(line.removesuffix(")")) + r"(?:(?:, |(?<=\())(?:\*|\w+=[^,]+))+\)"
    return line in today or any(re.fullmatch(extended, other) for other in today)


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_the_released_names_and_their_arguments_are_kept(number):
    today = set(public_names())
    assert [line for line in released(number) if not is_kept(line, today)] == []


def test_no_name_or_argument_becomes_public_by_accident():
    assert set(public_names()) - set(released(FORMAT)) - ADDED == set()


@pytest.mark.parametrize(
    "module",
    [
        "matrix.replay.__main__",  # Stored jobs run it.
        "matrix.futures.worker",  # A launcher runs it with the Python of a client of any release.
        "matrix.futures.errors",  # Pickles of TaskError and DependencyError name it.
        "matrix.futures.exception_parts",  # This and the next four are in durable jobs' pickles.
        "matrix.futures.exceptions",
        "matrix.futures.namespace",
        "matrix.futures.reducers",
        "matrix.futures.wire",
        "matrix.integrations.submitit.attempt",  # Stored jobs run it.
        "matrix.integrations.submitit.files",  # This and the next are in submitit's pickles.
        "matrix.integrations.submitit.job",
        "matrix.simulation.fabric.__main__",  # The manual runs it.
    ],
)
def test_a_module_that_is_named_outside_the_source_is_still_there(module):
    if "submitit" in module:
        pytest.importorskip("submitit")
    assert find_spec(module) is not None
