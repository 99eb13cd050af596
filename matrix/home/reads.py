"""Requests that only read a partition."""

from collections.abc import Sequence
from functools import cache

from msgspec import Raw, msgpack

from matrix.home import keys
from matrix.model.compression import inflated
from matrix.model.job import CHUNK_TASKS
from matrix.model.records import NO_RESULT, ChunkState, Result
from matrix.model.requests import (
    GetMany,
    GetResults,
    NewResults,
    Page,
    PeekResult,
    PollResults,
    Scan,
)
from zht.service import Early, Partition, Wait

PAGE_BYTES = 1 << 20


def scan(partition: Partition, request: Scan) -> Page:
    items: list[tuple[bytes, bytes]] = []
    size = 0
    for key, value in partition.scan(request.prefix, request.start):
        if size >= PAGE_BYTES:
            return Page(items, key)
        items.append((key, value))
        size += len(key) + len(value)
    return Page(items, None)


def get_many(partition: Partition, request: GetMany) -> list[bytes | None]:
    values: list[bytes | None] = []
    size = 0
    for key in request.keys:
        if size >= PAGE_BYTES:
            break
        values.append(value := partition.get(key))
        size += len(value or b"")
    return values


def poll_results(partition: Partition, request: PollResults, *, resent: bool) -> NewResults | Wait:
    key = keys.state(request.job, request.chunk)
    state = keys.load(partition, key, ChunkState)
    if state is None or state.version <= request.version:
        return NewResults(request.version, [], None) if resent else Wait(key)
    batches: list[bytes] = []
    size = 0
    for batch in range(request.first_batch, state.batches):
        if size >= PAGE_BYTES:
            return NewResults(request.version, batches, None)
        stored = partition.get(keys.results(request.job, request.chunk, batch))
        batches.append(inflated(stored or b""))
        size += len(batches[-1])
    return NewResults(state.version, batches, bytes(state.codes))


def peek_result(partition: Partition, request: PeekResult, *, resent: bool) -> Early | Wait:
    batch = partition.get(keys.results(request.job, request.chunk, 0))
    if batch is None and not resent:
        return Wait(keys.state(request.job, request.chunk))
    return Early(msgpack.encode(batch))


def get_results(partition: Partition, request: GetResults) -> Sequence[Raw | Result | None]:
    @cache
    def batch(number: int) -> list[Raw]:
        key = keys.results(request.job, request.chunk, number)
        return keys.load(partition, key, list[Raw]) or []

    state = keys.load(partition, keys.state(request.job, request.chunk), ChunkState)
    if state and not state.is_appended:
        stored = partition.scan(keys.results(request.job, request.chunk))
        batches = (msgpack.decode(inflated(one), type=list[Result]) for _, one in stored)
        last = {result.offset: result for results in batches for result in results}
        return list(map(last.get, request.offsets))
    positions = (state and state.result_positions) or []
    found = (positions[at] if at < len(positions) else NO_RESULT for at in request.offsets)
    return [None if at == NO_RESULT else batch(at // CHUNK_TASKS)[at % CHUNK_TASKS] for at in found]
