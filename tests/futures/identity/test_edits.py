"""Which edits of a program change the identity of its function `f`."""

import re
import sys

import pytest

from matrix.futures.identity.calls import Identities, Unstable

# In each program, <old|new> is the edit, and a line "# name.py" starts a module.
CHANGES = {
    "code": "def f(x): return x <+|-> 1",
    "type of a constant": "def f(): return <1|1.0>",
    "sign of zero": "def f(): return <0.0|-0.0>",
    "set constant": "def f(x): return x in {'a', '<b|c>'}",
    "name of a parameter": "def f(<a|b>): pass",
    "default": "def f(x=<1|2>): pass",
    "keyword default": "def f(*, x=[<1|2>]): pass",
    "attribute": "def f(): pass\nf.scale = <1|2>",
    "inner function": "def f(): return lambda: [<1|2> for _ in ()]",
    "global of an inner function": "K = <1|2>\ndef f(): return lambda: K",
    "global of an inner class": "K = <1|2>\ndef f():\n class C: k = K",
    "helper's helper": "def h(): return <1|2>\ndef g(): return h()\ndef f(): return g()",
    "mutual recursion": "def g(): return f() + <1|2>\ndef f(): return g()",
    "swapped helpers": "a, b = <abs, len|len, abs>\ndef f(): return a(b)",
    "helper in a table": "T = {'a': [lambda: <1|2>]}\ndef f(): return T",
    "shadowed builtin": "<size|len> = abs\ndef f(x): return len(x)",
    "aliased globals": "A = []\nB = <A|[]>\ndef f(): return A, B",
    "decorator": "def d(g): return lambda: g() + <1|2>\n@d\ndef f(): pass",
    "decorated": "def d(g): return lambda: g()\n@d\ndef f(): return <1|2>",
    "cached": "import functools\n@functools.cache\ndef f(): return <1|2>",
    "library's decorator": """
import contextlib
@contextlib.contextmanager
def g(): yield <1|2>
def f(): return g()""",
    "registered overload": """
import functools
@functools.singledispatch
def g(x): pass
@g.register
def _(x: int): return <1|2>
def f(): return g(1)""",
    "method": "class C:\n def m(self): return <1|2>\ndef f(): return C()",
    "base": "class B: k = <1|2>\nclass C(B): pass\ndef f(): return C()",
    "metaclass": "class M(type): k = <1|2>\nclass C(metaclass=M): pass\ndef f(): return C",
    "property": "class C:\n p = property(lambda self: <1|2>)\ndef f(): return C()",
    "static method": "class C:\n s = staticmethod(lambda: <1|2>)\ndef f(): return C()",
    "class of an instance": "class C: k = <1|2>\nc = C()\ndef f(): return c",
    "callable object": "class C:\n def __call__(self): return <1|2>\nf = C()",
    "sibling of a bound method": "class C:\n k = <1|2>\n def m(self): pass\nf = C().m",
    "dataclass field": """
from dataclasses import dataclass, field
@dataclass
class C: x: list = field(default_factory=lambda: [<1|2>])
def f(): return C()""",
    "enum value": "import enum\nclass E(enum.Enum): A = <1|2>\ndef f(): return E.A",
    "enum member's attribute": """
import enum
class E(enum.Enum):
    A = 1, <1|2>
    def __new__(cls, value, mass):
        member = object.__new__(cls)
        member._value_, member.mass = value, mass
        return member
def f(): return E.A.mass""",
    "namedtuple": "import collections\nN = collections.namedtuple('N', '<a|b>')\nf = lambda: N",
    "library function": "from math import <sin|cos> as g\ndef f(): return g(1)",
    "hidden generator's method": "from random import <gauss|uniform> as g\nf = lambda: g(0, 1)",
    "seeded generator": "import random\ng = random.Random(<1|2>).random\nf = lambda: g()",
    "module's function": "import lib\ndef f(): return lib.g()\n# lib.py\ndef g(): return <1|2>",
    "module's constant": "from lib import f\n# lib.py\nK = <1|2>\ndef f(): return K",
    "package": "import pkg.sub\nf = lambda: pkg.sub.K\n# pkg__.py\n# pkg__sub.py\nK = <1|2>",
    "getattr of a module": "import lib\nf = lambda n: getattr(lib, n)\n# lib.py\nK = <1|2>",
    "module's __getattr__": "import lib\nf = lambda: lib.K\n# lib.py\n"
    "def __getattr__(name):\n if name == 'K': return <1|2>\n raise AttributeError",
    "globals()": "from lib import f\n# lib.py\nK = <1|2>\ndef f(n): return globals()[n]",
    "own module": "from lib import f\n# lib.py\nimport sys\nK = <1|2>\n"
    "def f(): return sys.modules[__name__].K",
    "sys.modules": "import sys, lib\nf = lambda: sys.modules['lib'].K\n# lib.py\nK = <1|2>",
    "import in the body": "def f(): import lib\n# lib.py\nraise SystemExit(<1|2>)",
    "import of an import": "def f(): import lib\n# lib.py\nimport base\n# base.py\nK = <1|2>",
    "relative import": "from pkg.one import f\n# pkg__.py\n# pkg__one.py\n"
    "def f(): from . import two\n# pkg__two.py\nK = <1|2>",
    "namespace package": "def f(): from ns.a import b\n# ns__a__b.py\nK = <1|2>",
    "import_module": "import importlib\nf = lambda: importlib.import_module('lib')\n"
    "# lib.py\nK = <1|2>",
    "what made a connection": "from lib import f\n# lib.py\nimport sqlite3\n"
    "DB = sqlite3.connect(':memory:', timeout=<1|2>)\nDB.close()\ndef f(): return DB",
    "annotation": "class C: k = <1|2>\ndef f(x: C): pass",
}

BOUND_DATA = {
    "closure": "def make(k): return lambda: k\nf = make(<1|2>)",
    "partial": "import functools\nf = functools.partial(lambda x: x, <1|2>)",
    "partial's keyword": "import functools\nf = functools.partial(lambda x: x, x=<1|2>)",
    "self": "class C:\n def m(self): pass\nc = C()\nc.k = <1|2>\nf = c.m",
    "callable's state": "class C:\n def __call__(self): pass\nf = C()\nf.k = <1|2>",
    "builtin's self": "f = '<a|b>'.join",
}

NO_CHANGES = {
    "comments and lines": "<|# A\n\n>def f():\n<|  # B\n\n> class C: k = 1\n return C",
    "other function": "def g(): return <1|2>\ndef f(): pass",
    "global named as an attribute": "size = <1|2>\ndef f(x): return x.size",
    "order of a set constant": "def f(x): return x in {<'a', 'b', 8, 0|0, 8, 'b', 'a'>}",
    "order of methods": "class C:\n <a = 1; b = 2|b = 2; a = 1>\nf = lambda: C",
    "rest of a module": "import lib\nf = lambda: lib.g()\n# lib.py\ndef g(): pass\nK = <1|2>",
    "rest of a package": "import pkg.sub\nf = lambda: pkg.sub.K\n"
    "# pkg__.py\nJ = <1|2>\n# pkg__sub.py\nK = 1",
    "comment in a module": "def f(): import lib\n# lib.py\n<|#\n\n>def g(): pass",
    "importing it first": "<|import lib>\ndef f(): import lib\n# lib.py\nK = 1",
    "filling a cache": "import functools\ng = functools.cache(lambda x: x)\n<|g(1)>\nf = lambda: g",
    "dispatching": "import functools\nf = functools.singledispatch(lambda x: x)\n<|f(1)>",
    "drawing a number": (
        "from random import gauss, random\n<|random()>\nf = lambda: (gauss, random)"
    ),
    "pickling an instance": (
        "import copy\nclass C: pass\n<|copy.copy(C()), C.__annotations__>\nf = C"
    ),
    "combining flags": "import enum\nE = enum.Flag('E', 'A B')\n<|~E.A ^ E.A>\nf = lambda: E",
    "a module's handles": """
from lib import f
<|f()>
# lib.py
import concurrent.futures, logging, multiprocessing, queue, sys, threading
LOCK, LOG, MISSING, HERE = threading.RLock(), logging.getLogger("lib"), object(), threading.local()
MORE = queue.Queue(), threading.Event(), concurrent.futures.ThreadPoolExecutor()
class C: lock = threading.Lock()
def f(x=MISSING, out=sys.stderr):
    LOG.debug("once"), LOCK.acquire(), setattr(HERE, "x", 1), C, MORE
def other(): return <1|2>""",
}


def identities(project, program):
    """Of `f`, before and after the edit."""
    for side in r"\1", r"\2":
        text = re.sub(r"<([^<|]*)\|([^>]*)>", side, program)
        script, *rest = re.split(r"(?m)^# (\w+)\.py$", text)
        scope = project.load(script, **dict(zip(rest[::2], rest[1::2], strict=True)))
        yield Identities().function(scope["f"])


@pytest.mark.parametrize("edit", CHANGES)
def test_editing_what_a_function_uses_makes_a_new_version(project, edit):
    before, after = identities(project, CHANGES[edit])
    assert before.name == after.name
    assert before.version != after.version
    assert before.digest != after.digest


@pytest.mark.parametrize("edit", CHANGES)
def test_a_program_that_runs_again_has_the_same_identity(project, edit):
    before, after = identities(project, re.sub(r"<([^<|]*)\|[^>]*>", r"\1", CHANGES[edit]))
    assert before == after


@pytest.mark.parametrize("edit", BOUND_DATA)
def test_bound_data_changes_the_digest_alone(project, edit):
    before, after = identities(project, BOUND_DATA[edit])
    assert before[:2] == after[:2]
    assert before.digest != after.digest


@pytest.mark.parametrize("edit", NO_CHANGES)
def test_editing_anything_else_changes_nothing(project, edit):
    before, after = identities(project, NO_CHANGES[edit])
    assert before == after


@pytest.mark.parametrize("argument", ["g", "C", "C()", "[{1: C().m}]", "{g, C}"])
def test_code_among_the_arguments_counts(project, argument):
    def identity(constant):
        source = f"def g(): return {constant}\nclass C:\n def m(self): g()\nx = {argument}"
        return Identities().arguments((project.load(source)["x"],), {}, {})

    assert identity(1) == identity(1) != identity(2)


def test_an_argument_may_share_a_list_with_a_function_beside_it(project):
    scope = project.load("A = []\ndef g(): A.append(1)")
    assert Identities().value((scope["g"], scope["A"])) != Identities().value((scope["g"], []))


@pytest.mark.parametrize(
    "wrapped", ["g", "partial(partial(g, 1), 2)", "cache(g)", "wraps(g)(lambda: g())"]
)
def test_the_name_is_that_of_the_wrapped_function(project, wrapped):
    scope = project.load(f"from functools import *\ndef g(*x): pass\nf = {wrapped}")
    assert Identities().function(scope["f"]).name == b"__main__.g"


def test_a_method_is_named_with_its_class(project):
    scope = project.load("from lib import C", lib="class C:\n def m(self): pass")
    assert Identities().function(scope["C"]().m).name == b"lib.C.m"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("def g(): x\ndef f(): g()", "the global 'x' of g (a _thread.lock)"),
        ("def f(y=x): pass", "a default or attribute of f (a _thread.lock)"),
        ("f = (lambda y: lambda: y)(x)", "the variable 'y' of <lambda>.<locals>.<lambda> (a _th"),
        ("class f: y = x", "the attribute 'y' of the class f (a _thread.lock)"),
        ("def f(n): __import__(n)", "the module that f imports by a computed name"),
    ],
)
def test_what_makes_a_function_unstable_is_named(project, script, message):
    scope = project.load(f"import threading\nx = threading.Lock()\n{script}")
    with pytest.raises(Unstable, match=re.escape(message)):
        Identities().function(scope["f"])


@pytest.mark.parametrize("distribution", ["lib", "another_name"])
def test_a_library_goes_by_its_version(project, monkeypatch, distribution):
    def identity(place, version, constant):
        site = project.folder / place / "site-packages"
        (info := site / f"{distribution}-{version}.dist-info").mkdir(parents=True)
        (info / "RECORD").write_text("lib.py,,\n")
        (site / "lib.py").write_text(f"def g(): return {constant}")
        monkeypatch.syspath_prepend(site)
        scope = project.load("from lib import g\ndef f(): g()")
        assert sys.modules["lib"].g() == constant
        return Identities().function(scope["f"])

    assert identity("a", "1.0", 1) == identity("b", "1.0", 2) != identity("c", "1.1", 1)


@pytest.mark.parametrize(
    "script",
    [
        "import os\ndef f(): return os.environ['RATE'], os.getenv('SLURM_JOB_ID')",
        "from os import environ as e\nNAME = 'RATE'\ndef f(): return e.get(NAME)",
        "from os import getenv as e\ndef g(name): return e(name)\ndef f(): return g('RATE')",
        "def f(): import lib",
    ],
)
def test_the_environment_variables_that_a_function_names_count(project, monkeypatch, script):
    f = project.load(script, lib="import os\nRATE = os.environ['RATE']")["f"]
    identities = Identities()
    monkeypatch.setenv("RATE", "1")
    before = identities.function(f)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("UNRELATED", "7")
    assert Identities().function(f) == before
    monkeypatch.setenv("RATE", "2")
    after = identities.function(f)
    assert (after.version, after.digest == before.digest) == (before.version, False)
