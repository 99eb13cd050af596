"""What a chunk stores of each of its calls, for a rerun to know it by."""

import struct
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from matrix.client.session import Session
from matrix.home import keys
from matrix.model.job import FIRST_CHILD_CHUNK
from matrix.model.records import Result
from matrix.model.requests import Get, Scan
from matrix.model.states import StateCode

_RECORD = struct.Struct("<16sIII8s??")
RECORD_BYTES = _RECORD.size


class CallRecord(NamedTuple):
    key: bytes
    """Equal only for the same call. The other fields tell which calls a rerun has outdated."""
    name: int
    """A hash of its function's name, or of its command's outputs."""
    version: int
    """A hash of its function's code, or of its command."""
    lineage: int
    """A hash of its function and its ancestors' functions, with all that they had captured."""
    family: bytes
    """Like `key`, but equal after an edit of its function. Its children are filed under this."""
    may_fail: bool
    is_text: bool
    """These two are a command's `check=False` and `text`."""

    def __bytes__(self) -> bytes:
        return _RECORD.pack(*self)


def is_finished_work(result: Result, *, may_fail: bool) -> bool:
    has_exited = result.code == StateCode.FAILED and result.outcome.reason == "exit"
    return result.code == StateCode.SUCCEEDED or (may_fail and has_exited)


def record_at(identities: bytes, offset: int) -> CallRecord:
    return CallRecord(*_RECORD.unpack_from(identities, offset * RECORD_BYTES))


def versions_in(identities: bytes) -> set[tuple[int, int]]:
    """Each is a name and a version."""
    return {record[1:3] for record in _RECORD.iter_unpack(identities)}


def keys_in(identities: bytes) -> Iterator[bytes]:
    return (record[0] for record in _RECORD.iter_unpack(identities))


def script_identities(session: Session, job: int) -> dict[int, bytes]:
    """By chunk, for the calls of the job's script. The job's home may not know of them all yet."""
    prefix, found = keys.identities(job), dict[int, bytes]()
    pages = session.call_all([(partition, Scan(prefix)) for partition in range(session.partitions)])
    for partition, page in enumerate(pages):
        rest = session.scan(partition, prefix, page.next) if page.next else ()
        found |= dict(of_script(chain(page.items, rest)))
    return found


def of_script(items: Iterable[tuple[bytes, bytes]]) -> Iterator[tuple[int, bytes]]:
    for key, identities in items:
        if (chunk := keys.chunk_in(key)) >= FIRST_CHILD_CHUNK:
            return
        yield chunk, identities


def identities_of(session: Session, job: int, chunks: list[int]) -> dict[int, bytes]:
    """By chunk, for those of the `chunks` that exist."""
    requests = [(session.home_of(job, one), Get(keys.identities(job, one))) for one in chunks]
    answers = zip(chunks, session.call_all(requests), strict=True)
    return {chunk: identities for chunk, identities in answers if identities}


def count_calls(identities: Mapping[int, bytes]) -> int:
    return sum(map(len, identities.values())) // RECORD_BYTES
