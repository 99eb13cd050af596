"""Dask's disk shuffles, with each task run twice, and sharing nothing with the others."""

import pickle
from collections.abc import Mapping

import cloudpickle
import dask
import dask.bag
import dask.dataframe as dd
import numpy as np
import pandas as pd
import partd
import pytest
from dask._task_spec import Task, TaskRef, convert_legacy_graph
from dask.local import nested_get
from dask.order import order

from matrix.futures.graphs import shuffles

pytestmark = pytest.mark.slow

FRAME = pd.DataFrame({"key": np.arange(300) * 7 % 23, "value": np.arange(300)}).assign(
    label=lambda frame: pd.Categorical(frame.key.astype(str))
)


@pytest.fixture(params=[32, 2], ids=["direct", "staged"])
def twice_and_apart(request, monkeypatch):
    """Sets such a scheduler, and checks that no reader takes more shards than it should."""
    monkeypatch.setattr(shuffles, "FAN", request.param)
    seen = []

    def get(graph, keys, **_):
        graph = graph if isinstance(graph, Mapping) else graph.__dask_graph__()
        nodes, values = shuffles.without_partd(convert_legacy_graph(graph)), {}
        for key in sorted(nodes, key=order(nodes).get):
            for _ in range(2):
                inputs = {one: pickle.loads(values[one]) for one in nodes[key].dependencies}
                values[key] = cloudpickle.dumps(nodes[key](inputs))
            if "barrier" not in str(key):
                seen.append(sum(isinstance(one, shuffles.Shards) for one in inputs.values()))
        return nested_get(keys, {key: pickle.loads(value) for key, value in values.items()})

    with dask.config.set(scheduler=get):
        yield
    assert 1 <= max(seen) <= request.param + 1


@pytest.mark.parametrize(("before", "after"), [(5, 5), (1, 3), (2, 9)])
def test_a_dataframe_keeps_each_row_once(twice_and_apart, before, after):
    shuffled = dd.from_pandas(FRAME, npartitions=before).shuffle("key", npartitions=after)
    parts = dask.compute(*shuffled.to_delayed())
    assert sum(part.key.nunique() for part in parts) == FRAME.key.nunique()
    pd.testing.assert_frame_equal(pd.concat(parts).sort_index(), FRAME)


def test_empty_partitions_and_unwanted_parts_are_left_out(twice_and_apart):
    frame = dd.from_pandas(FRAME, npartitions=3)
    shuffled = frame[frame.value >= 100].shuffle("key")
    with dask.config.set(scheduler="sync"):
        expected = shuffled.partitions[1].compute().sort_index()
    assert len(expected)
    pd.testing.assert_frame_equal(shuffled.partitions[1].compute(), expected)


def test_a_merge_has_two_shuffles(twice_and_apart):
    left = dd.from_pandas(FRAME[["key", "value"]], npartitions=4)
    merged = left.merge(left.assign(value=left.value + 1), on="value", broadcast=False)
    assert sorted(merged.compute().value) == list(range(1, 300))


@pytest.mark.parametrize(("before", "after"), [(5, 5), (1, 1), (3, 1)])
def test_a_bag_keeps_each_item_once(twice_and_apart, before, after):
    bag = dask.bag.from_sequence(range(50), npartitions=before).map(abs)
    groups = bag.groupby(lambda number: number % 7, npartitions=after).map(list)
    assert sorted(groups.compute()) == [[rest, list(range(rest, 50, 7))] for rest in range(7)]


def test_a_p2p_shuffle_is_refused():
    pytest.importorskip("distributed")
    shuffled = dd.from_pandas(FRAME, npartitions=2).shuffle("key", shuffle_method="p2p")
    with pytest.raises(NotImplementedError, match='"p2p"'):
        shuffles.without_partd(convert_legacy_graph(shuffled.optimize().__dask_graph__()))


def test_an_unknown_use_of_partd_is_refused():
    nodes = {"store": Task("store", partd.File), "user": Task("user", print, TaskRef("store"))}
    with pytest.raises(NotImplementedError, match=r"'user' uses a partd store.*\"tasks\""):
        shuffles.without_partd(nodes)
