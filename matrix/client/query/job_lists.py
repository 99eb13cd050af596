"""Finds several jobs that a user names at once, as in `1,2,7`."""

from collections.abc import Callable
from typing import TypeVar

from matrix.client.log import log
from matrix.client.query.jobs import find_job, find_job_id, job_names
from matrix.client.query.reader import JobReader, Table

T = TypeVar("T")


def find_jobs(table: Table, typed: str) -> list[JobReader]:
    """Each once, in the order given. Raises unless every one of them is there."""
    return list({one.id: one for one in _find_each(table, typed, find_job)}.values())


def find_job_ids(table: Table, typed: str) -> list[int]:
    """As `find_jobs`, by the rule of `find_job_id`."""
    return list(dict.fromkeys(_find_each(table, typed, find_job_id)))


def _find_each(table: Table, typed: str, find: Callable[[Table, str], T]) -> list[T]:
    """A name may have commas in it, and then wins over the list that it looks like."""
    parts = [part.strip() for part in typed.split(",") if part.strip()]
    if "," not in typed or not parts:
        return [find(table, typed)]
    if typed not in (names := set(job_names(table).values())):
        return [find(table, part) for part in parts]
    if all(part.isdecimal() or part == "last" or part in names for part in parts):
        log.warning(
            "matrix: %s is taken as a job's name. For the list, end it with a comma.", typed
        )
    return [find(table, typed)]
