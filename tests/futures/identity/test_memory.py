"""What an executor remembers between one call and the next."""

import gc
import importlib
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from matrix.futures.identity.calls import Identities
from matrix.futures.identity.encoder import Encoder

SCRIPT = """
import collections, dataclasses, decimal, enum, functools, logging, pathlib, random, re
import numpy as np
import lib
K, ITEMS, TABLE, TAGS, EMPTY = 1, [1, [2]], {"a": 1, "b": 2}, {1}, []
FIXED = re.compile("a"), pathlib.Path("a"), decimal.Decimal(1), logging.getLogger("a")
FIXED += (np.float64(1),)
class Base: pass
class Other: pass
@dataclasses.dataclass
class Config(Base):
    rate: float = 1.0
class Colour(enum.Enum):
    RED = 1
CONFIG = Config(collections.namedtuple('Pair', 'a b')(1, 2))
def counter():
    count = 0
    def step():
        nonlocal count
        count += 1
    return step
step = counter()
def g(x=1, *, y=[]): return K
bound = functools.partial(g, y=2)
def f(): return bound, ITEMS, TABLE, TAGS, EMPTY, FIXED, CONFIG, Colour, step, lib.h(), len, np.sum
class Slotted:
    __slots__ = ("x",)
    def __hash__(self): return 0
OPAQUE = np.zeros(2), collections.deque(), random.Random(1), bytearray(1), Slotted()
def opaque(): return OPAQUE
"""
LIB = "LIMITS = [1]\ndef h(): return LIMITS"


@pytest.mark.parametrize(
    "change",
    [
        *("K = 2", "K = True", "del K", "len = abs", "def g(): pass\nbound = g"),
        *("ITEMS.append(1)", "ITEMS[1][0] = 3", "EMPTY.append(1)", "TAGS.add(2)"),
        *("ITEMS[1].insert(0, ITEMS.pop(0))", "TABLE['a'] = 3", "TABLE['a'] = TABLE.pop('a')"),
        *("g.__defaults__ = (2,)", "g.__kwdefaults__['y'].append(1)", "g.x = 1", "step()"),
        *("g.__code__ = (lambda x, *, y: 0).__code__", "bound.keywords['y'] = 3"),
        *("CONFIG.rate = 2.0", "CONFIG.new = 1", "Config.rate = 2.0", "Base.new = 1"),
        *("Config.__bases__ = (Other,)", "lib.h = g", "lib.LIMITS.append(2)", "lib = np"),
        *("OPAQUE[0][1] = 1", "OPAQUE[1].append(1)", "OPAQUE[2].random()", "OPAQUE[3][0] = 1"),
        "OPAQUE[4].x = 1",
    ],
)
def test_a_change_between_two_calls_is_seen(project, change):
    scope = project.load(SCRIPT, lib=LIB)
    function = scope["opaque" if "OPAQUE" in change else "f"]
    identities = Identities()
    before = identities.function(function), identities.value(function)
    exec(change, scope)
    after = identities.function(function), identities.value(function)
    assert after == (Identities().function(function), Identities().value(function))
    assert after[0].digest != before[0].digest
    assert after[1] != before[1]


@pytest.fixture
def encoded(monkeypatch):
    """Every object that is encoded."""
    things, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, x: things.append(x) or encode(self, x))
    return things


def test_an_unchanged_function_is_not_encoded_again(project, encoded):
    f, identities = project.load(SCRIPT, lib=LIB)["f"], Identities()
    first = identities.function(f)
    encoded.clear()
    assert identities.function(f) == first
    assert encoded == []


def test_a_new_closure_or_instance_does_not_have_its_program_encoded_again(project, encoded):
    scope, identities = (
        project.load(SCRIPT + "def make(i): return lambda: f(i)", lib=LIB),
        Identities(),
    )
    for number in range(2):
        encoded.clear()
        identities.function(scope["make"](number))
        identities.arguments((scope["Config"](number),), {}, {})
    assert scope["f"] not in encoded
    assert scope["Base"] not in encoded


def test_a_large_table_of_a_module_is_read_once(project, encoded):
    lib = "import numpy\nTABLE = numpy.zeros(100_000)\ndef f(): return TABLE"
    f, identities = project.load("from lib import f", lib=lib)["f"], Identities()
    identities.function(f)
    encoded.clear()
    identities.function(f)
    assert encoded == []


def test_a_large_global_is_not_kept_alive(project):
    scope = project.load("import numpy\nDATA = numpy.zeros(100_000)\ndef f(): return DATA.sum()")
    identities, data = Identities(), weakref.ref(scope["DATA"])
    identities.function(scope["f"])
    del scope["DATA"]
    gc.collect()
    assert data() is None


def test_a_module_that_is_edited_and_then_reloaded_has_three_identities(project, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    scope, identities = project.load("import lib\ndef f(): import lib", lib="K = 1"), Identities()
    imported = identities.function(scope["f"])
    project.write(lib="K = 22")
    edited = Identities().function(scope["f"])
    importlib.reload(scope["lib"])
    reloaded = identities.function(scope["f"])
    assert len({imported, edited, reloaded}) == 3
    assert reloaded == Identities().function(project.load("def f(): import lib")["f"])


@pytest.mark.slow
def test_a_long_chain_of_helpers_is_followed(project):
    def identity(constant):
        helpers = "".join(f"def f{n}(): return f{n + 1}()\n" for n in range(1200))
        return Identities().function(project.load(f"{helpers}f1200 = {constant}")["f0"])

    assert identity(1) != identity(2)


def test_threads_agree(project):
    f, identities = project.load(SCRIPT, lib=LIB)["f"], Identities()
    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(identities.function, [f] * 64)) == {Identities().function(f)}
