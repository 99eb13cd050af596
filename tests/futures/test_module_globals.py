"""Workers see what the program has put in the globals of its modules, as forked ones would."""

import pytest

from tests.futures.scripts import STANDARD, run

pytestmark = pytest.mark.slow

MODULES = {
    "config.py": """
import dataclasses, os, pathlib

LR, SEED = 0.1, 0
EPOCHS = 2**3
SCALED = EPOCHS * 10
PARAMS = {"lr": 0.1, "layers": [1]}
MIXED = {"lr": 0.1, "home": os.environ.get("HOME")}
DATA = pathlib.Path("data")
ROOT = os.environ.get("NO_SUCH_VARIABLE", "root")
SMALL = {"width": 1}
CURRENT = SMALL
MODE = None
REGISTRY, ORDER = {}, []

@dataclasses.dataclass
class Options:
    depth: int = 1

class Defaults:
    WIDTH = 1

    def __init__(self):
        self.size = 1

    def load(self, size):
        self.size = size

options, defaults = Options(), Defaults()
PID = os.getpid()
FACTS = {}
FACTS["pid"] = os.getpid()
MISSING = object()
TABLE = {"default": MISSING}
BORN = []
JOINED = os.path.join("a", "b")

class Hooked:
    def __init_subclass__(cls):
        BORN.append(os.getpid())

class Child(Hooked):
    pass
LATER = None

def _start():
    global LATER
    LATER = os.getpid()

_start()

def reset():
    global PID
    PID = 0

def setup(mode):
    global MODE, ROOT, NEW
    MODE, ROOT, NEW = mode, "elsewhere", [mode]

def register(function):
    REGISTRY[function.__name__] = function
    ORDER.append(function.__name__)
    return function

def seen(params=PARAMS):
    return (
        LR, EPOCHS, SCALED, params, MIXED["lr"], str(DATA), ROOT, SMALL, CURRENT, MODE, NEW, EXTRA,
        options, Defaults.WIDTH, defaults.size, sorted(REGISTRY), ORDER,
        JOINED, TABLE["other"] is TABLE["default"] is MISSING,
    )

def is_own():
    return PID == FACTS["pid"] == LATER == BORN[0] == os.getpid()
""",
    "early.py": """
import config
from config import EPOCHS, PARAMS
STEPS = config.EPOCHS + 1
def seen(epochs=EPOCHS): return EPOCHS, STEPS, epochs, PARAMS is config.PARAMS
""",
    "plugin.py": """
import config
@config.register
def model(): return "model"
""",
}
MODULES["late.py"] = MODULES["early.py"]

CHANGES = """
import pathlib
import config, early, plugin
from config import options

def triple(x): return 3 * x

def main():
    config.LR = 0.5
    given = {"EPOCHS": 3, "DATA": pathlib.Path("other"), "EXTRA": 1, "JOINED": ""}
    for name, value in given.items():
        setattr(config, name, value)
    config.PARAMS["layers"].append(2)
    mixed = config.MIXED
    mixed["lr"] = 0.2
    config.TABLE["other"] = config.MISSING
    config.CURRENT = {"width": 9}
    config.Defaults.WIDTH = 4
    config.ACTIVATION = triple
    options.depth = 5
    config.defaults.load(6)
    with Pool() as pool:
        config.setup("fast")
        import late
        for function in (plugin.model, config.seen, early.seen, late.seen):
            print(pool.submit(function).result())
        print(pool.submit(activate, 2).result())

def activate(x): return config.ACTIVATION(x)

main()
"""


@pytest.fixture
def folder(tmp_path):
    for name, source in MODULES.items():
        (tmp_path / name).write_text(source)
    return tmp_path


def durable(folder):
    name = folder.name
    return f"import matrix; Pool = lambda **k: matrix.Executor(name={name!r}, resume=True, **k)\n"


@pytest.mark.parametrize("how", ["file", "-c"])
def test_workers_see_what_forked_ones_would(local, folder, how):
    expected = run(local, folder, CHANGES, pool=STANDARD)
    assert expected[0][2:] == ["(8, 9, 8, True)", "(3, 4, 3, True)", "6"]
    assert run(local, folder, CHANGES, how=how) == expected


def test_what_a_module_computes_at_import_is_the_workers_own(local, folder):
    source = """
import config
config.EPOCHS = 1
with Pool() as pool:
    print(pool.submit(config.is_own).result())
"""
    assert run(local, folder, source) == (["True"], "")


def test_a_change_that_cannot_travel_is_told_once(local, folder):
    source = """
import config
config.MODE = (x for x in ())
def seen(): return config.MODE, config.EPOCHS
with Pool() as pool:
    for config.EPOCHS in (1, 2, 3):
        __import__(["early", "late", "colorsys"][config.EPOCHS - 1])
        print(pool.submit(seen).result())
    pool.restart_workers()
    print(pool.submit(seen).result())
"""
    lines, errors = run(local, folder, source)
    assert lines == ["(None, 1)"] * 3 + ["(None, 3)"]
    unsent, late = errors.splitlines()
    assert "config.MODE as its module makes it" in unsent and "changed config.EPOCHS" in late


SWEEP = """
import os, config
def seen(_):
    return config.EPOCHS, config.PARAMS["lr"], config.Defaults.WIDTH, os.environ["STEP"]
with Pool() as pool:
    for step in STEPS:
        config.EPOCHS = config.PARAMS["lr"] = config.Defaults.WIDTH = step
        os.environ["STEP"] = str(step)
        print(*pool.submit(seen, step).result())
"""


def test_a_durable_call_is_stored_under_the_values_that_it_saw(local, folder):
    def sweep(*steps):
        return run(local, folder, SWEEP.replace("STEPS", repr(steps)), pool=durable(folder))[0]

    assert sweep(1, 2) == ["1 1 1 1"] * 2
    assert sweep(2) == ["2 2 2 2"]


def test_a_durable_call_that_imports_a_module_depends_on_what_was_assigned_there(local, folder):
    source = """
import config
config.EPOCHS = VALUE
def seen():
    import early
    return early.STEPS
with Pool() as pool:
    print(pool.submit(seen).result())
"""
    for value in (1, 2):
        lines, _ = run(local, folder, source.replace("VALUE", str(value)), pool=durable(folder))
        assert lines == [str(value + 1)]


def test_a_durable_call_is_stored_under_the_code_that_it_ran(local, folder):
    (folder / "mine.py").write_text("def f(): return 1\n")
    source = """
import mine
with Pool() as pool:
    if EDITS:
        open("mine.py", "w").write("def f(): return 22\\n")
        pool.restart_workers()
    print(pool.submit(mine.f).result())
open("mine.py", "w").write("def f(): return 1\\n")
"""
    for edits, result in (("True", "22"), ("False", "1")):
        lines, _ = run(local, folder, source.replace("EDITS", edits), pool=durable(folder))
        assert lines == [result]


def test_a_value_that_workers_cannot_load_is_told_and_fails_a_durable_call(local, folder):
    source = """
import config
class Broken:
    def __reduce__(self): return int, ("broken",)
config.MODE = Broken()
def seen(): return config.MODE
with Pool() as pool:
    print([repr(one.exception() or one.result())[:10] for one in map(pool.submit, [seen] * 3)])
"""
    lines, errors = run(local, folder, source)
    assert lines == [str(["None"] * 3)] and "config.MODE as its module makes it" in errors
    assert run(local, folder, source, pool=durable(folder))[0] == [str(["ValueError"] * 3)]


def test_what_a_package_does_to_itself_at_import_is_not_sent(local, tmp_path):
    (package := tmp_path / "library").mkdir()
    (package / "__init__.py").write_text("from . import core, plugin")
    (package / "core.py").write_text(
        "PIDS = []\n"
        "class Base:\n"
        "    kinds = []\n"
        "    def __init_subclass__(cls): cls.kinds.append(cls)\n"
    )
    (package / "plugin.py").write_text(
        "import os\nfrom . import core\ncore.PIDS.append(os.getpid())\nclass A(core.Base): pass"
    )
    source = """
import os, library
def seen(): return library.core.PIDS == [os.getpid()], len(library.core.Base.kinds)
with Pool() as pool:
    print(pool.submit(seen).result())
"""
    assert run(local, tmp_path, source) == (["(True, 1)"], "")


def test_a_function_of_the_script_in_a_module_gives_no_stale_result(local, folder):
    source = """
import config
def mine(): return K
def through_module(_): return config.MODE()
def with_import():
    import config
    return K
config.MODE = mine
with Pool() as pool:
    for K in STEPS:
        first = pool.options(env={"NEW": str(K)}).submit(with_import).result()
        print(first, pool.submit(through_module, K).result())
"""
    for steps, expected in (("(1, 2)", ["1 1", "2 1"]), ("(2,)", ["2 2"])):
        lines, _ = run(local, folder, source.replace("STEPS", steps), pool=durable(folder))
        assert lines == expected
