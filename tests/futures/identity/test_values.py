import argparse
import collections
import copy
import dataclasses
import datetime
import decimal
import io
import math
import multiprocessing
import pathlib
import pickle
import random
import socket
import sys
import threading
import tracemalloc
from concurrent.futures import Future

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from matrix.futures.identity.calls import Identities, Unstable

value = Identities().value
arguments = Identities().arguments
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=50)

Pair = collections.namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True)
class Frozen:
    content: object


class Holder:
    def __init__(self, content):
        self.content = content


class Tags(set):
    pass


# Few atoms, so that two values are often equal or nearly so.
atoms = st.sampled_from([None, 0, 1, 1.0, True, 0.0, -0.0, 1j, "", "1", "a" * 99, b"", b"1", 2**70])
keys = st.recursive(
    atoms,
    lambda inner: (
        st.lists(inner, max_size=3).map(tuple)
        | st.frozensets(inner, max_size=3)
        | inner.map(Frozen)
    ),
    max_leaves=4,
)
values = st.recursive(
    keys | st.sets(keys, max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)


def described(thing):
    """Equal just when no function can tell two values apart."""
    if isinstance(thing, set | frozenset):
        return type(thing), frozenset(map(described, thing))
    if isinstance(thing, list | tuple | dict):
        return type(thing), *map(described, thing.items() if isinstance(thing, dict) else thing)
    return (Frozen, described(thing.content)) if isinstance(thing, Frozen) else repr(thing)


def rebuilt(thing):
    """A copy that shares nothing, with its sets filled in the other order."""
    if isinstance(thing, set | frozenset):
        return type(thing)(map(rebuilt, reversed(list(thing))))
    if isinstance(thing, list | tuple | dict):
        return type(thing)(map(rebuilt, thing.items() if isinstance(thing, dict) else thing))
    return (
        Frozen(rebuilt(thing.content))
        if isinstance(thing, Frozen)
        else pickle.loads(pickle.dumps(thing))
    )


@seeded
@given(values, keys)
def test_equal_values_have_equal_identities(thing, shared):
    assert value([thing, shared, shared]) == value(rebuilt([thing, shared, shared]))


@seeded
@given(st.lists(values, min_size=2, max_size=6))
def test_unequal_values_have_unequal_identities(things):
    assert len(set(map(value, things))) == len(set(map(described, things)))


def samples():
    return [
        *(
            1,
            1.0,
            True,
            "1",
            b"1",
            bytearray(b"1"),
            memoryview(b"1"),
            0.0,
            -0.0,
            math.nan,
            "\udc80",
        ),
        *((), [], {}, set(), frozenset(), Tags(), Tags("a"), None, ..., NotImplemented, int, len),
        *(("a", "b"), ("ab",), (("a",), "b"), Pair("a", "b"), {"a": "b"}, {"b": "a"}),
        *({1: 1, 2: 2}, {2: 2, 1: 1}, collections.OrderedDict({1: 1, 2: 2})),
        *(collections.defaultdict(list), collections.defaultdict(set), collections.Counter("aab")),
        *(collections.deque([1]), collections.deque([1], 5), range(3), slice(3), {1: 1}.keys()),
        *(pathlib.Path("a"), pathlib.Path("b"), "a", decimal.Decimal("1.0"), decimal.Decimal(1)),
        *(datetime.datetime(2000, 1, 1), datetime.datetime(2000, 1, 1, tzinfo=datetime.UTC)),
        *(random.Random(1), random.Random(2), argparse.Namespace(a=1), argparse.Namespace(a=2)),
        *(Holder(1), Holder(2), Frozen(1), ValueError(1), io.BytesIO(b"1"), str.upper, list[int]),
    ]


def test_each_kind_of_value_has_an_identity_of_its_own():
    first, second = list(map(value, samples())), list(map(value, samples()))
    assert first == second
    assert len(set(first)) == len(first)


@pytest.mark.parametrize("make", [list, dict, set, bytearray, lambda: Holder(1)])
def test_one_mutable_object_twice_is_not_two_equal_ones(make):
    one = make()
    assert value([one, one]) != value([one, make()])


def test_a_member_of_a_set_may_be_met_again():
    def identity(again):
        holders = [Holder(number) for number in range(9)]
        return value([set(holders), again(holders)])

    assert identity(lambda all_: all_[3]) == identity(lambda all_: all_[3])
    assert identity(lambda all_: all_[3]) != identity(lambda _: Holder(3))


def test_cycles_are_told_apart():
    short, long, frozen, holder = [], [[]], Frozen(None), Holder(None)
    short.append(short)
    long[0].append(long)
    object.__setattr__(frozen, "content", (frozen,))
    holder.content = {holder}
    cycles = [short, long, frozen, holder]
    assert len(set(map(value, cycles))) == 4
    assert value(cycles) == value(copy.deepcopy(cycles))


def test_a_tuple_that_is_shared_at_every_level_is_read_once():
    def doubled(leaf):
        for _ in range(100):
            leaf = leaf, leaf
        return leaf

    assert value(doubled([1])) != value(doubled([2]))


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: frozenset([x]), Holder])
def test_deep_nesting_is_unstable(wrap):
    thing = None
    for _ in range(5000):
        thing = wrap(thing)
    with pytest.raises(Unstable, match=r"argument 1 \(a value that is nested too deeply"):
        arguments((thing,), {}, {})


def test_nested_sets_do_not_take_exponential_time():
    def nested(thing):
        for level in range(40):
            thing = frozenset([thing, (level,)])
        return thing

    assert value(nested(1)) != value(nested(2))


@pytest.mark.parametrize("kind", [bytes, bytearray, lambda size: memoryview(bytes(size))])
def test_a_large_buffer_is_not_copied(kind):
    data = kind(4_000_000)
    tracemalloc.start()
    arguments((data,), {}, {})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000


def test_keywords_count_by_name_and_not_by_order():
    assert arguments((), {"a": [1], "b": 2}, {}) == arguments((), {"b": 2, "a": [1]}, {})
    calls = [((1, 2), {}), ((1,), {"a": 2}), ((1,), {"b": 2}), (((1, 2),), {}), ((), {})]
    assert len({arguments(*call, {}) for call in calls}) == len(calls)


def test_a_future_stands_for_its_number():
    a, b, c = Future(), Future(), Future()
    futures = {}
    identity = arguments((Holder([b]),), {"y": {(1, a), (0, c)}, "x": b}, futures)
    assert futures[b] == 0 and futures.keys() == {a, b, c}
    others = {}
    assert identity == arguments((Holder([a]),), {"x": a, "y": {(0, b), (1, c)}}, others)
    assert others == {a: 0, b: futures[c], c: futures[a]}
    assert arguments((a, a), {}, {}) != arguments((a, b), {}, {})


def test_a_set_of_futures_is_unstable():
    with pytest.raises(Unstable, match="a set of futures"):
        arguments(({Future(), Future()},), {}, {})


def test_what_has_no_lasting_value_is_unstable():
    ends = multiprocessing.Pipe()
    with open(__file__) as text, open(__file__, "rb") as binary, socket.socket() as unconnected:
        for thing in (
            *(object(), text, binary, unconnected, threading.Lock(), threading.Event(), *ends),
            *((x for x in ()), multiprocessing.Lock(), random.SystemRandom(), sys._getframe()),
            Future(),
        ):
            with pytest.raises(Unstable):
                value([thing])


@pytest.mark.slow
def test_a_managers_proxy_is_unstable():
    with multiprocessing.get_context("spawn").Manager() as manager, pytest.raises(Unstable):
        value(manager.list())


def test_the_unstable_argument_is_named():
    with pytest.raises(Unstable) as error:
        arguments((1, threading.Lock()), {}, {})
    assert str(error.value) == "argument 2 (a _thread.lock)"
    with pytest.raises(Unstable) as error:
        arguments((1,), {"db": Holder([Frozen(object())])}, {})
    expected = "the argument 'db' (an object of class Holder, in which there is a bare object())"
    assert str(error.value) == expected
