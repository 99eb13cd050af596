"""The backups' and learners' side of replication. They store bytes and run no service."""

from zht import disk
from zht.effects import Effects
from zht.messages import GetPosition, Origin, PositionReply, Replicate, Replicated


class Backups:
    """This node's backup copies during one view. Sequence numbers start again in each view."""

    def __init__(self, effects: Effects, store: disk.StoreReader) -> None:
        self._effects = effects
        self._store = store
        self._received: dict[int, int] = {}

    def on_get_position(self, primary: Origin, query: GetPosition) -> None:
        def answer() -> None:
            position = disk.read_position(self._store, query.partition)
            self._effects.send(
                primary.address, PositionReply(query.view, query.partition, position)
            )

        self._effects.write([], then=answer)

    def on_replicate(self, primary: Origin, batch: Replicate) -> None:
        def acknowledge() -> None:
            ack = Replicated(batch.view, batch.partition, batch.sequence)
            self._effects.send(primary.address, ack)

        is_new = batch.sequence > self._received.get(batch.partition, 0)
        if is_new:
            self._received[batch.partition] = batch.sequence
        if batch.changes is None:
            acknowledge()
            return
        writes: list[disk.Write] = []
        if is_new:
            if batch.page is not None:
                if batch.sequence == 1:
                    writes.append(disk.Clear(disk.partition_prefix(batch.partition)))
                prefix = disk.data_prefix(batch.partition)
                writes += ((prefix + key, value) for key, value in batch.page)
            writes += disk.batch_writes(batch.partition, batch.view, batch.sequence, batch.changes)
        # A repeat is answered through the disk too: the first may not be synced yet.
        self._effects.write(writes, then=acknowledge)
