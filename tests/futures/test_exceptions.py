"""An exception comes back as itself."""

import dataclasses
import errno
import json
import linecache
import pickle
import subprocess
import sys
import threading
import traceback
import urllib.error

import pytest

from matrix.futures.exceptions import PickledError

pytestmark = pytest.mark.slow


class Picky(Exception):
    def __init__(self, first, second, *, code):
        super().__init__(f"{first} {second}")
        self.code = code


class Prefixed(Exception):
    def __init__(self, message):
        super().__init__(f"bad: {message}")


class Missing(KeyError, FileNotFoundError):
    def __init__(self, *, path):
        FileNotFoundError.__init__(self, errno.ENOENT, "gone", path)


class Slotted(Exception):
    __slots__ = ("empty", "place")

    def __new__(cls, *, place):
        return super().__new__(cls)

    def __init__(self, *, place):
        self.place = place


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


class Several(ExceptionGroup):
    def __new__(cls, errors, code):
        return super().__new__(cls, "several", errors)

    def __init__(self, errors, code):
        self.code = code


class Slim(Exception):
    def __reduce__(self):
        return Slim, ("slim",)


class BadlyReduced(Picky):
    def __reduce__(self):
        return BadlyReduced, ()


class Bomb:
    def __reduce__(self):
        return int, ("not a number",)


def sent(error):
    return pickle.loads(pickle.dumps(PickledError.of(error))).exception()


@pytest.mark.parametrize(
    ("error", "fields"),
    [
        (Picky("two", "words", code=3), "code"),
        (Prefixed("once"), ""),
        (Missing(path="/x"), "errno filename"),
        (Slotted(place=None), "place"),
        (Frozen(4), "code"),
        (BadlyReduced("two", "words", code=3), "code"),
        (OSError(errno.ENOENT, "gone", "a", None, "b"), "errno strerror filename filename2"),
        (OSError("plain"), "errno"),
        (BlockingIOError(errno.EAGAIN, "later", 7), "characters_written"),
        (UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), "object start end reason"),
        (SyntaxError("bad", ("f.py", 1, 2, "a b")), "lineno offset text"),
        (ImportError("no", name="a", path="b"), "name path msg"),
        (NameError("no", name="a"), "name"),
        (SystemExit(3), "code"),
        (StopIteration(5), "value"),
        (json.JSONDecodeError("bad", "{", 1), "pos doc"),
        (subprocess.CalledProcessError(returncode=2, cmd="x", output=b"o"), "returncode stdout"),
        (urllib.error.HTTPError("url", 404, "gone", {}, None), "code reason"),
    ],
    ids=lambda one: type(one).__name__,
)
def test_its_class_text_and_fields_are_kept(error, fields):
    back = sent(error)
    assert (type(back), str(back), back.args) == (type(error), str(error), error.args)
    for name in fields.split():
        assert getattr(back, name) == getattr(error, name)


def test_groups_notes_causes_and_cycles_are_kept():
    inner = Picky("two", "words", code=3)
    inner.add_note("inner")
    group = Several([inner, ExceptionGroup("more", [Prefixed("once")])], 7)
    group.add_note("outer")
    inner.__cause__, inner.related = Frozen(1), {"group": group}
    group.__cause__, group.__context__ = Prefixed("cause"), inner
    back = sent(group)
    first, more = back.exceptions
    assert (type(back), back.code, back.__notes__) == (Several, 7, ["outer"])
    assert (first.code, first.__notes__, first.__cause__) == (3, ["inner"], Frozen(1))
    assert first.related["group"] is back and back.__context__ is first
    assert str(more.exceptions[0]) == "bad: once"
    assert str(back.__cause__.__cause__) == "bad: cause"


def test_a_chain_may_be_deeper_than_the_stack():
    error = KeyError(0)
    for number in range(1, 1500):
        error, error.__context__ = KeyError(number), error
    back = sent(error)
    while back.__context__:
        back = back.__context__
    assert back.args == (0,)


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_it_stays_small_on_its_way_up_through_nested_tasks(is_wrapped):
    error = KeyError("deep")
    error.__cause__ = ValueError("root")
    for level in range(16):
        if is_wrapped:
            error, error.__cause__ = KeyError(level), error
        error = sent(error)
    assert len(pickle.dumps(PickledError.of(error))) < 50_000
    while error.__cause__:
        error = error.__cause__
    assert error.args == ("root",)


def test_a_class_that_says_how_it_is_pickled_is_obeyed():
    error = Slim("fat")
    error.add_note("noted")
    back = sent(error)
    assert (back.args, back.__notes__) == (("slim",), ["noted"])


@pytest.mark.parametrize("bad", [threading.Lock(), Bomb()], ids=["to pickle", "to unpickle"])
def test_only_what_is_impossible_becomes_text_and_the_traceback_says_so(bad):
    error = ValueError("fine", bad)
    error.bad, error.good = bad, [1]
    back = sent(error)
    assert (type(back), back.good) == (ValueError, [1])
    assert (back.args, back.bad) == (("fine", repr(bad)), repr(bad))
    assert "ValueError's bad cannot be pickled" in str(back.__cause__)


def test_a_class_that_only_the_worker_has_is_replaced_by_one_with_its_name_and_base(monkeypatch):
    pickled = PickledError.of(error := Missing(path="/x"))
    monkeypatch.delattr(sys.modules[__name__], "Missing")
    back = pickled.exception()
    assert isinstance(back, KeyError) and type(back).__name__ == "Missing"
    assert str(back) == str(error)
    assert "Missing cannot be unpickled here" in str(back.__cause__)


def test_a_class_of_the_script_is_caught_by_its_name(pool):
    scope = {"__name__": "__main__"}
    lines = [
        "class Own(Exception):",
        "    def __init__(self, a, *, b): self.b = b",
        "    def __len__(self): return 0",
        "def fail(b): raise Own(1, b=b)",
    ]
    exec("\n".join(lines), scope)
    for read in pool.submit(scope["fail"], 2).result, pool.map(scope["fail"], [2]).__next__:
        with pytest.raises(scope["Own"]) as caught:
            read()
        assert caught.value.b == 2


def test_source_that_only_the_client_has_is_in_the_traceback(pool, monkeypatch):
    lines = [
        "def fail():\n",
        "    try:\n",
        "        return 1 / 0  # first\n",
        "    except Exception as error:\n",
        "        raise ExceptionGroup('all', [error]) from None  # second\n",
    ]
    monkeypatch.setitem(linecache.cache, "<cell 1>", (0, None, lines, "<cell 1>"))
    exec(compile("".join(lines), "<cell 1>", "exec"), scope := {"__name__": "__main__"})
    error = pool.submit(scope["fail"]).exception()
    assert error.__cause__.tb.count("# first") == error.__cause__.tb.count("# second") == 1
    assert "worker" not in "".join(traceback.format_exception(error))


def test_source_that_the_worker_has_is_there_once(pool):
    text = pool.submit(lambda: 1 / 0).exception().__cause__.tb
    assert text.count("lambda: 1 / 0") == 1
