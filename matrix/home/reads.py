"""Requests that only read a partition."""

from functools import cache

from msgspec import Raw, msgpack

from matrix.home import keys
from matrix.model.compression import inflated
from matrix.model.job import CHUNK_TASKS
from matrix.model.records import ChunkState
from matrix.model.requests import GetResults, NewResults, Page, PeekResult, PollResults, Scan
from zht.service import Early, Partition, Wait

PAGE_BYTES = 1 << 20


def page(partition: Partition, scan: Scan) -> Page:
    items: list[tuple[bytes, bytes]] = []
    size = 0
    for key, value in partition.scan(scan.prefix, scan.start):
        if size >= PAGE_BYTES:
            return Page(items, key)
        items.append((key, value))
        size += len(key) + len(value)
    return Page(items, None)


def collect(partition: Partition, request: PollResults, *, resent: bool) -> NewResults | Wait:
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


def peek(partition: Partition, request: PeekResult, *, resent: bool) -> Early | Wait:
    batch = partition.get(keys.results(request.job, request.chunk, 0))
    if batch is None and not resent:
        return Wait(keys.state(request.job, request.chunk))
    return Early(msgpack.encode(batch))


def fetch(partition: Partition, request: GetResults) -> list[Raw | None]:
    @cache
    def batch(number: int) -> list[Raw]:
        key = keys.results(request.job, request.chunk, number)
        return keys.load(partition, key, list[Raw]) or []

    state = keys.load(partition, keys.state(request.job, request.chunk), ChunkState)
    places = (state and state.places) or []
    found = (places[offset] if offset < len(places) else -1 for offset in request.offsets)
    return [batch(at // CHUNK_TASKS)[at % CHUNK_TASKS] if at >= 0 else None for at in found]
