from matrix.simulation.fabric.linearizability import Invocation, is_linearizable
from zht.table import Append, Insert, Lookup


def read(value, at):
    return Invocation(Lookup(b"k"), at, at + 1, value)


def test_a_read_may_see_either_side_of_a_write_that_overlaps_it():
    write = Invocation(Insert(b"k", b"1"), 0, 10)
    assert is_linearizable([write, read(None, 1), read(b"1", 3)])
    assert not is_linearizable([write, read(b"1", 1), read(None, 3)])


def test_an_answered_write_is_seen():
    assert not is_linearizable([Invocation(Insert(b"k", b"1"), 0, 1), read(None, 2)])


def test_an_unanswered_write_takes_effect_once_or_never():
    append = Invocation(Append(b"k", b"1"), 0)
    assert is_linearizable([append, read(None, 1)])
    assert is_linearizable([append, read(None, 1), read(b"1", 3)])
    assert not is_linearizable([append, read(b"11", 1)])
