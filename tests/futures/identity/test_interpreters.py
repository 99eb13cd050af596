"""Identities are equal in real interpreters that share nothing but the program."""

from textwrap import dedent

import pytest

LIB = """
import functools, logging, threading
from random import gauss
LOCK, LOG, NAMES = threading.Lock(), logging.getLogger(__name__), {"a", "b", "c", "d"}
@functools.cache
def noisy(x):
    with LOCK:
        return gauss(0, 1), LOG, x in NAMES
class Lazy:
    @functools.cached_property
    def double(self): return 2 * self.area()
"""
DEFINITIONS = """
import abc, argparse, collections, dataclasses, enum, functools, typing
import lib
T = typing.TypeVar("T")
class Colour(enum.Enum):
    RED, GREEN, BLUE = "r", "g", "b"
class Shape(lib.Lazy, abc.ABC, typing.Generic[T]):
    @abc.abstractmethod
    def area(self) -> "float": ...
def helper(x): return x in {"p", "q", "r", "s"} and lib.noisy(x)
@dataclasses.dataclass(frozen=True)
class Square(Shape[int]):
    side: typing.Optional[int] = 1
    tags: frozenset = frozenset("abcdef")
    check: typing.Callable = helper
    def area(self): return super().area() or self.side ** 2
class Point(typing.NamedTuple):
    x: int = 0
class Slotted:
    __slots__ = ("a", "b")
def f(x):
    import json, later
    return Square(x), Colour.RED, Point(), Slotted
things = [
    f, functools.partial(f, {"x", "y", "z"}), Square(2).area, {Square(n) for n in range(9)},
    set(Colour), {Colour, Square, Point, helper, f}, argparse.Namespace(only={"a", "b", ("c",)}),
]
"""
REPORT = """
from matrix.futures.identity.calls import Identities
for thing in things:
    print(Identities().function(thing) if callable(thing) else Identities().value(thing))
"""


@pytest.fixture
def project(project):
    project.write(lib=LIB, later="raise SystemExit('imported')")
    return project


def test_the_seed_file_name_and_way_of_running_do_not_count(project):
    spaced = DEFINITIONS.replace("\n", "\n\n# A comment.\n")
    project.write(one=DEFINITIONS + REPORT, other=spaced + "lib.noisy(1)" + REPORT)
    first = project.python("one.py", seed=1)
    assert len(set(first)) == 7
    assert project.python("-m", "other", seed=2) == first


@pytest.mark.slow
def test_processes_agree_on_what_cloudpickle_sends(project):
    send = "import cloudpickle, sys\nopen(sys.argv[1], 'wb').write(cloudpickle.dumps(things))"
    receive = """
        import pickle, sys
        for name in sys.argv[1:]:
            things = pickle.load(open(name, 'rb'))
    """
    project.write(client=DEFINITIONS + send, worker=dedent(receive) + REPORT)
    project.python("client.py", "first", seed=1)
    project.python("client.py", "second", seed=2)
    fresh = project.python("worker.py", "first", seed=3)
    assert len(set(fresh)) == 7
    assert project.python("worker.py", "second", "second", seed=4) == fresh


IN_WORKERS = """
import os, sys
from matrix import Executor
from matrix.futures.identity.calls import Identities
def start():
    global CONNECTION
    CONNECTION = open(os.devnull), os.getpid()
def child(): return CONNECTION, f
def parent(things):
    return os.getpid(), [Identities().function(child), *map(Identities().value, things)]
with Executor(sys.argv[1], initializer=start) as pool:
    pid, identities = pool.submit(parent, things).result()
print(pid, identities, sep="\\n")
"""


@pytest.mark.slow
def test_the_workers_of_two_runs_agree(project, local):
    project.write(script=DEFINITIONS + IN_WORKERS)
    first, second = (project.python("script.py", local.dir, seed=seed) for seed in (1, 2))
    assert first[0] != second[0]
    assert first[1] == second[1]


@pytest.mark.slow
def test_the_cells_of_a_notebook_do_not_count(project):
    pytest.importorskip("IPython")
    notebook = """
        import sys
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        for cell in sys.argv[1:]:
            shell.run_cell(cell, store_history=True).raise_error()
    """
    project.write(notebook=notebook)
    home = {"IPYTHONDIR": str(project.folder)}
    first = project.python("notebook.py", DEFINITIONS, REPORT, seed=1, **home)
    assert len(set(first)) == 7
    cells = "x = 1", DEFINITIONS, "# Again.\n" + DEFINITIONS + REPORT
    assert project.python("notebook.py", *cells, seed=2, **home) == first


# Each makes `things` from K, which must count.
LIBRARIES = {
    "pydantic": """
        import pydantic
        class Inner(pydantic.BaseModel, frozen=True):
            tags: frozenset[str] = frozenset("abcd")
        class Model(pydantic.BaseModel):
            a: int = pydantic.Field(1, gt=0)
            b: str = "b"
            inner: Inner = Inner()
            @pydantic.field_validator("a")
            @classmethod
            def scaled(cls, a): return a * K
        class Checked(pydantic.BaseModel):
            a: int = pydantic.Field(9, gt=K)
        things = [Model, Model(a=2, b="c", inner=Inner()), Checked()]
    """,
    "attrs": """
        import attrs
        @attrs.frozen
        class Config:
            rate: int = attrs.field(default=K, validator=attrs.validators.gt(0))
        things = [Config, Config(5)]
    """,
    "numba": """
        import numba
        @numba.njit
        def kernel(x): return x * K
        things = [kernel, lambda x: kernel(x)]
    """,
    "scipy": """
        import numpy, scipy.special, scipy.stats
        from scipy.stats import norm
        things = [[norm(0, K)], lambda: norm.cdf(K), [scipy.special.erf, K]]
        things.append(numpy.vectorize(lambda: K))
    """,
    "sklearn": """
        import joblib, numpy, warnings
        from joblib.parallel import ThreadingBackend
        from sklearn.ensemble import RandomForestClassifier
        from sklearn.model_selection import GridSearchCV
        from matrix.futures.identity.calls import Identities
        things = []
        class Recorder(ThreadingBackend):
            def submit(self, batch, callback=None):
                things.extend(Identities().value(call) for call in batch.items)
                return super().submit(batch, callback)
        joblib.register_parallel_backend("recorder", Recorder)
        warnings.filterwarnings("ignore", str(hash("seed")))
        X, y = numpy.random.default_rng(K).random((20, 3)), numpy.arange(20) % 2
        forest = RandomForestClassifier(2, random_state=0, n_jobs=1)
        with joblib.parallel_config("recorder"):
            search = GridSearchCV(forest, {"max_depth": [1, 2]}, cv=2, n_jobs=2).fit(X, y)
        assert len(things) == 4
        things = [*sorted(things), search.best_estimator_]
    """,
}


@pytest.mark.slow
@pytest.mark.parametrize("library", LIBRARIES)
def test_what_is_made_with_a_library_is_recognised(project, library):
    pytest.importorskip(library, reason=f"needs {library}")
    project.write(script="import sys\nK = int(sys.argv[1])" + dedent(LIBRARIES[library]) + REPORT)
    first = project.python("script.py", "1", seed=1)
    assert project.python("script.py", "1", seed=2) == first != []
    assert set(project.python("script.py", "2", seed=1)).isdisjoint(first)
