"""Many partitions are scanned at once, and give what they would one by one."""

import pytest

from matrix.client.query.read_ahead import scan_all
from matrix.model.requests import Page

ITEMS = {0: [], 1: [(b"a", b"1")], 2: [(b"a", b"2"), (b"b", b"3"), (b"c", b"4")]}
ALL = [item for items in ITEMS.values() for item in items]


class Stores:
    partitions = len(ITEMS)

    def __init__(self):
        self.scanned = []

    def scan(self, partition, prefix, start=b""):
        self.scanned.append(partition)
        return (item for item in ITEMS[partition] if item[0] >= start)


class Cluster(Stores):
    """A page holds one item."""

    def call_all(self, requests):
        found = (ITEMS[partition] for partition, _ in requests)
        return [Page(items[:1], items[1][0] if items[1:] else None) for items in found]


class StoppedCluster(Stores):
    def call_all(self, requests):
        return None


@pytest.mark.parametrize(
    ("table", "in_turn"), [(Cluster(), [2]), (Stores(), [0, 1, 2]), (StoppedCluster(), [0, 1, 2])]
)
def test_only_what_the_first_pages_lack_is_scanned_in_turn(table, in_turn):
    assert list(scan_all(table, range(table.partitions), b"")) == ALL
    assert table.scanned == in_turn
