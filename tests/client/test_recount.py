from msgspec import msgpack

from matrix.client.query.reader import JobReader
from matrix.home import keys
from matrix.model.command import Command
from matrix.model.job import JobSpec
from matrix.model.records import ChunkState, Job, Summary
from matrix.model.states import StateCode


class FakeTable:
    partitions = 1

    def __init__(self, records):
        self._items = {key: msgpack.encode(record) for key, record in records.items()}

    def get(self, partition, key):
        return self._items.get(key)

    def scan(self, partition, prefix, start=b""):
        return (item for item in self._items.items() if item[0].startswith(prefix))


def state(generation, *codes):
    return ChunkState(bytearray(codes), generation)


def test_only_chunks_that_may_have_changed_since_their_counts_are_read():
    job = Job(
        id=1, spec=JobSpec(command=Command(), directory=b"/"), chunks=4, submitted=0, generation=1
    )
    records = {
        keys.summary(1): Summary(8),
        # These counts are final, so the chunk's state is not needed.
        keys.counts_by_stamp(1, 1): state(1, StateCode.SUCCEEDED, StateCode.FAILED).chunk_counts(0),
        keys.counts_by_stamp(1, 2): state(
            1, StateCode.SUCCEEDED, StateCode.PROCESSING
        ).chunk_counts(1),
        keys.state(1, 1): state(1, StateCode.SUCCEEDED, StateCode.SUCCEEDED),
        # These are from before the retry.
        keys.counts_by_stamp(1, 3): state(0, StateCode.FAILED, StateCode.FAILED).chunk_counts(2),
        keys.state(1, 2): state(1, StateCode.SUCCEEDED, StateCode.PROCESSING),
        # This chunk has sent no counts.
        keys.state(1, 3): state(1, StateCode.SUCCEEDED, StateCode.PROCESSING),
    }
    summary = JobReader(FakeTable(records), job).recount()
    assert (summary.succeeded, summary.failed, summary.behind) == (5, 1, 0)
