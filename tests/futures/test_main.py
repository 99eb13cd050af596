"""A worker has the script's `__main__`. What the standard pool can run is also run there."""

import os

import pytest

from matrix import LocalCluster
from tests.futures.scripts import STANDARD, environment, run

pytestmark = pytest.mark.slow

CALL = """
import itertools, operator, os

WAYS = itertools.cycle([[], [operator.call]])

def call(*words):
    "The function travels as a function and as an argument, by turns."
    return pool.submit(*next(WAYS), *words).result()
"""


@pytest.fixture(scope="module")
def single():
    """Its one worker makes all of a script's calls."""
    with LocalCluster(nodes=1, cores=1) as cluster:
        yield cluster


AS_IN_THE_STANDARD_POOL = """
import abc, concurrent.futures, contextlib, dataclasses, enum, functools, multiprocessing
import pickle, random, sys, threading, typing
from random import gauss, random as uniform

print("the script runs")
FORK = multiprocessing.get_context("fork")
setting, model, loads, seen, LOCK = None, None, 0, [], threading.Lock()
MISSING = object()
Name = typing.NewType("Name", str)
P, Ts = typing.ParamSpec("P"), typing.TypeVarTuple("Ts")

class Unset:
    def __reduce__(self):
        return "UNSET"

UNSET = Unset()

def is_unset(thing: typing.Callable[P, tuple[*Ts]], *_: P.args):
    return thing is UNSET and thing

class Color(enum.Enum):
    RED = 1

@dataclasses.dataclass
class Point:
    x: int
    color: Color = Color.RED
    made = 0

    @functools.cached_property
    def scaled(self):
        return self.x * setting

    class Error(Exception):
        pass

class Reader:
    def __call__(self):
        return setting

class OnlyInAFile:
    answer = 42

REGISTRY = {}

class Plugin(abc.ABC):
    def __init_subclass__(cls):
        REGISTRY[cls.__name__] = cls

class First(Plugin):
    pass

NODES = [Reader(), Reader()]
INDEX = {node: at for at, node in enumerate(NODES)}

def prepare(value):
    global setting
    setting = value
    seen.append("initializer")

def load_once():
    global model, loads
    if model is None:
        model, loads = threading.local(), loads + 1
    with LOCK:
        seen.append("call")
    Point.made += 1
    return loads, list(seen), Point.made

@functools.cache
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)

def misses():
    return fib.cache_info().misses

@functools.singledispatch
def kind(thing: Name):
    return "any"

@kind.register
def _(thing: int):
    return "int"

def times(x):
    return Point(x).scaled

def nested():
    with FORK.Pool(1) as inner:
        first = inner.map(times, [1, 2])
    with concurrent.futures.ProcessPoolExecutor(1, FORK) as inner:
        return first, inner.submit(Point, 3).result()

def repickle(point):
    return pickle.loads(pickle.dumps(point))

def from_file():
    with open("stored", "rb") as file:
        return pickle.load(file).answer

def by_string(name):
    return globals()[name](4)

def is_missing(x=MISSING):
    return x is MISSING

def count():
    return len(NODES)

def positions():
    return [INDEX[node] for node in NODES]

def plugins():
    return list(REGISTRY), issubclass(REGISTRY["First"], Plugin)

def fail():
    raise Point.Error("mine")

def draw():
    return gauss(0, 1), uniform()

def seeded():
    random.seed(1)
    return uniform()

with open("stored", "wb") as file:
    pickle.dump(OnlyInAFile(), file)
method = Point.__init__
with Pool(max_workers=1, initializer=prepare, initargs=[7]) as pool:
    print(pool.submit(Reader()).result(), call(Reader()), call(functools.partial(times, 2)))
    call(load_once), call(repickle, Point(1))
    print(call(load_once))
    print(call(fib, 30), call(fib, 30), call(misses), call(kind, 1), call(kind, ""))
    print(call(nested), call(repickle, Point(1)) == Point(1), Point.__init__ is method)
    print(call(from_file), call(by_string, "times"), call(is_missing), call(is_missing))
    print(call(count), call(positions), call(count), call(plugins))
    print(type(pool.submit(fail).exception()) is Point.Error)
    print(call(is_unset, UNSET) is UNSET)
    drawn = {x for _ in range(50) for x in call(draw)}
    print(len(drawn), call(seeded) == random.Random(1).random())
"""

EXPECTED = [
    "the script runs",
    "7 7 14",
    "(1, ['initializer', 'call', 'call'], 2)",
    "832040 832040 31 int any",
    "([7, 14], Point(x=3, color=<Color.RED: 1>)) True True",
    "42 28 True True",
    "2 [0, 1] 2 (['First'], True)",
    "True",
    "True",
    "100 True",
]

slow = pytest.mark.slow


@pytest.mark.parametrize(
    "how", ["file", *(pytest.param(how, marks=slow) for how in ("-m", "-c", "stdin"))]
)
def test_a_script_gives_what_it_gives_in_the_standard_pool(single, tmp_path, how):
    source = CALL + AS_IN_THE_STANDARD_POOL
    assert run(single, tmp_path, source, how=how, pool=STANDARD) == (EXPECTED, "")
    assert run(single, tmp_path, source, how=how) == (EXPECTED, "")


CHANGING = """
import functools, operator

LEVEL, table, draws, worker = 0, [], 0, None
UNCHANGED = []

def prepare():
    global worker
    worker = "set"

def helper():
    return "old"

HELPERS = [helper]

class Box:
    def show(self):
        return "old", LEVEL

@functools.cache
def cached():
    return LEVEL

def look(_=None):
    return LEVEL, len(table), worker, HELPERS[0](), cached()

def grow():
    UNCHANGED.append(LEVEL)
    return UNCHANGED

class Node:
    pass

NODES = [Node(), Node()]

with Pool(max_workers=1, initializer=prepare) as pool:
    gate = __import__("concurrent.futures").futures.Future()
    old = pool.submit(look, gate)
    call(grow), call(look), call(Box().show)
    LEVEL, worker = 1, "the client's"
    table.append(1)

    def helper():
        return "new"

    HELPERS = [helper]
    print(call(look), call(grow))
    gate.set_result(None)
    print(old.result(), call(look))

    first = Box()

    class Box:
        def show(self):
            return "new", LEVEL

    LEVEL = 2
    boxes = [pool.submit(Box) for _ in range(8)]
    print({pool.submit(operator.methodcaller("show"), box).result() for box in boxes})
    print(call(first.show), type(call(lambda x: x, first)) is type(first))
    print([call(lambda node=node: NODES.index(node)) for node in NODES])
"""


@slow
def test_each_call_sees_the_globals_of_its_submit_and_the_worker_keeps_the_others(single, tmp_path):
    assert run(single, tmp_path, CALL + CHANGING)[0] == [
        "(1, 1, 'set', 'new', 1) [0, 1]",
        "(0, 0, 'set', 'old', 0) (1, 1, 'set', 'new', 1)",
        "{('new', 2)}",
        "('old', 2) True",
        "[0, 1]",
    ]


@slow
def test_a_large_global_keeps_a_workers_changes_until_the_client_changes_it(single, tmp_path):
    pytest.importorskip("numpy")
    source = """
import numpy

DATA = numpy.zeros(100_000)

def add():
    DATA[0] += 1
    return int(DATA.sum())

with Pool(max_workers=1) as pool:
    call(add)
    pool._job._storage.sweeper.sweep()
    print(call(add))
    DATA[77_777] = 10
    print(call(add))
"""
    assert run(single, tmp_path, CALL + source)[0] == ["2", "11"]


@slow
def test_what_an_initializer_has_changed_stays_and_what_it_has_read_follows(single, tmp_path):
    source = """
import types

state, read = types.SimpleNamespace(ready=False), {"level": 0}

class Holder:
    model, other = None, 0

def prepare():
    state.ready = Holder.model = read["level"] == 0

def look():
    return state.ready, Holder.model, read["level"]

with Pool(initializer=prepare) as pool:
    print(call(look))
    state.other = Holder.other = read["level"] = 1
    print(call(look))

    class Holder:
        model = "redefined"

    print(call(look))
"""
    expected = ["(True, True, 0)", "(True, True, 1)", "(True, 'redefined', 1)"]
    assert run(single, tmp_path, CALL + source) == (expected, "")


@slow
def test_joblib_and_dask_see_what_the_initializer_has_set(local, tmp_path):
    pytest.importorskip("joblib"), pytest.importorskip("dask")
    source = """
        import dask, joblib

        setting = None

        def prepare():
            global setting
            setting = 5

        def add(x):
            return x + setting

        with Pool(initializer=prepare) as pool:
            with joblib.parallel_config(backend=pool.joblib_backend()):
                print(joblib.Parallel()(joblib.delayed(add)(x) for x in range(2)))
            for scheduler in (pool, pool.get):
                print(dask.delayed(add)(dask.delayed(add)(1)).compute(scheduler=scheduler))
    """
    assert run(local, tmp_path, source) == (["[5, 6]", "11", "11"], "")


@slow
def test_numpys_hidden_generator_is_not_copied_and_the_users_own_is(local, tmp_path):
    pytest.importorskip("scipy")
    source = """
        import functools, numpy, random, scipy.stats
        from numpy.random import rand

        frozen, rng = scipy.stats.norm(), numpy.random.default_rng()

        def draw(function):
            return rand(), frozen.rvs(), function()

        def own():
            return os.getpid(), rng.random()

        import os
        with Pool() as pool:
            hidden = functools.partial(numpy.random.normal, 0), frozen.rvs, rand, random.random
            draws = [pool.submit(draw, function) for function in hidden * 10]
            print(len({x for one in draws for x in one.result()}))
            print(len({pool.submit(function).result() for function in hidden * 5}))
            print(len({pool.submit(own).result() for _ in range(20)}))
            for seeded in (random.Random(1).random, numpy.random.RandomState(1).rand):
                print(pool.submit(seeded).result() == seeded())
    """
    lines, errors = run(local, tmp_path, source)
    assert lines == ["120", "20", "20", "True", "True"]
    assert errors.count("matrix:") == errors.count("random generator 'rng'") == 1


STORING = """
import dataclasses, pickle
from matrix.futures.pickles import Pickled

SCALE, connection = 3, None

@dataclasses.dataclass
class Point:
    x: int

    def scaled(self):
        return connection or self.x * SCALE

def stored():
    global connection
    connection = (x for x in "cannot be pickled")
    return b"".join(Pickled.of([Point(2), Point(3)], False).stream)
"""


@slow
def test_a_stored_result_has_the_readers_class_or_else_a_copy_of_the_writers(local, tmp_path):
    write = "with Pool() as pool: open('result', 'wb').write(pool.submit(stored).result())"
    run(local, tmp_path, STORING + write)
    read = "points = pickle.load(open('result', 'rb')); print(points, points[0].scaled())\n"
    later = STORING.replace("* SCALE", "* 100") + read + "print(points[0] == Point(2))"
    assert run(local, tmp_path, later)[0] == ["[Point(x=2), Point(x=3)] 200", "True"]
    in_worker = """
def check():
    return pickle.load(open("result", "rb"))[0] == Point(2)

with Pool() as pool:
    print(pool.submit(check).result())
"""
    assert run(local, tmp_path, STORING + in_worker)[0] == ["True"]
    other = "import pickle\n" + read + "print('Point' in globals())"
    assert run(local, tmp_path, other)[0] == ["[Point(x=2), Point(x=3)] 6", "False"]


@slow
def test_a_function_travels_on_from_a_worker(local, tmp_path):
    source = """
        import functools

        @functools.cache
        def double(n):
            return Wrapped(2 * n)

        class Wrapped(int):
            pass

        def outer():
            with Pool() as inner:
                return inner.submit(double, 4).result(), Wrapped

        with Pool() as pool:
            eight, cls = pool.submit(outer).result()
            print(eight, type(eight) is cls is Wrapped)
    """
    assert run(local, tmp_path, source) == (["8 True"], "")


@slow
def test_a_worker_sends_on_neither_its_initializers_globals_nor_its_connections(single, tmp_path):
    source = """
from matrix.futures.pickles import load, scope_of
from matrix.futures.submit.serialize import Packer
from matrix.futures.submit.uploads import Uploads

model = connection = None

def prepare():
    global model
    model = "large"

def child():
    return model, connection

def parent():
    global connection
    connection = (x for x in "cannot be pickled")
    value = Packer(Uploads(None)).function(child).value
    return {group.names: load(group.value, None) for group in scope_of(value, None)[:-1]}

with Pool(initializer=prepare) as pool:
    print(call(parent))
"""
    assert run(single, tmp_path, CALL + source) == (["{('connection',): (None,)}"], "")


@slow
def test_a_notebook_may_redefine_its_cells_and_autoreload_its_modules(local, tmp_path):
    pytest.importorskip("ipykernel")
    manager = pytest.importorskip("jupyter_client.manager")
    module = tmp_path / "mine.py"
    module.write_text("X = 0\n\n\ndef version():\n    return 1\n")
    kernel, client = manager.start_new_kernel(cwd=str(tmp_path), env=environment(local))

    def cell(code):
        printed = []
        reply = client.execute_interactive(
            code, timeout=120, output_hook=lambda m: printed.append(m["content"].get("text", ""))
        )
        assert reply["content"]["status"] == "ok", reply["content"]
        return "".join(printed).strip()

    try:
        cell("%load_ext autoreload\n%autoreload 2\nimport functools, matrix, mine")
        cell("pool = matrix.Executor()")
        for number in (1, 2):
            cell(f"class Box:\n    n = {number}\n@functools.cache\ndef make(): return Box(), Box.n")
            shown = cell("box, n = pool.submit(make).result(); print(type(box) is Box, n)")
            assert shown == f"True {number}"
        for number in (1, 22, 333):
            if number > 1:
                module.write_text(f"X = 0\n\n\ndef version():\n    return {number}\n")
                os.utime(module, (module.stat().st_mtime + number,) * 2)
            shown = cell("print(mine.version(), pool.submit(mine.version).result())")
            assert shown == f"{number} {number}"
        cell("pool.shutdown()")
        assert (
            cell("with matrix.Executor() as new: print(new.submit(mine.version).result())") == "333"
        )
    finally:
        client.stop_channels()
        kernel.shutdown_kernel()


FOUND_CLASSES = """
import dataclasses, typing

class Base:
    known = {}

    def __init_subclass__(cls):
        Base.known[cls.__name__] = cls

class Added(Base):
    size = 2

class Model: pass
class Unnamed(Model): pass

@dataclasses.dataclass
class Outer:
    inner: "Unnamed"

def sizes(): return [cls.size for cls in Base.known.values()], len(Base.__subclasses__())
def models(): return [cls.__name__ for cls in Model.__subclasses__()]
def hints(): return typing.get_type_hints(Outer)["inner"].__name__

for function in sizes, models, hints:
    with Pool() as pool:
        print(pool.submit(function).result())
"""


def test_classes_are_found_through_their_bases_and_annotations(local, tmp_path):
    assert run(local, tmp_path, FOUND_CLASSES) == (["([2], 1)", "['Unnamed']", "Unnamed"], "")
