"""Reading a table while other commands change it."""

from contextlib import nullcontext

import pytest

from matrix.client import tables
from matrix.client.query.jobs import NoJobs
from matrix.client.query.reader import JobReader
from matrix.model.errors import InputError
from tests.home.harness import commit_job


@pytest.fixture
def read_listings(monkeypatch):
    """Each read finds the next listing's jobs, of which only the records are still there."""
    monkeypatch.setattr(tables, "open_table", lambda directory: nullcontext(NoJobs()))

    def read_all(*listings):
        left = iter(listings)
        return tables.read_table(None, lambda t: [JobReader(t, j).summary() for j in next(left)])

    return read_all


def test_a_listing_is_read_again_if_a_job_is_forgotten_under_it(read_listings):
    assert read_listings([commit_job(1).job], []) == []


def test_a_job_that_stays_incomplete_is_an_error_and_no_loop(read_listings):
    with pytest.raises(InputError, match="job 1 has been forgotten"):
        read_listings(*[[commit_job(1).job]] * 2)
