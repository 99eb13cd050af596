"""Workers and the program around them: its modules, directory, environment and managers."""

import multiprocessing
import os
import sys
from importlib import import_module

import pytest

import matrix
from matrix.futures.script import modules
from tests.futures.scripts import run

pytestmark = pytest.mark.slow

EDITING = """
import importlib, os, sys

def write(name, version):
    with open(f"{name}.py", "w") as file:
        file.write(f"VERSION = {version}\\ndef version(): return VERSION, {version}\\n")

def versions(pool, module):
    # Another variable takes another worker, which starts now.
    new = pool.options(env={"NEW": os.urandom(4).hex()})
    return {one.submit(module.version).result() for one in (pool, pool, new)}
"""


def test_workers_run_a_module_as_it_was_loaded_until_it_is_reloaded(local, tmp_path):
    source = """
write("mine", 1)
open("mine.py", "a").write("def dropped_by_the_reload(): pass")
import mine
write("mine", 22)
with Pool() as pool:
    print(versions(pool, mine))
    importlib.reload(mine)
    write("mine", 333)
    print(pool.submit(mine.version).result())
    pool.restart_workers()
    print(pool.submit(mine.version).result())
"""
    assert run(local, tmp_path, EDITING + source) == (["{(1, 1)}", "(22, 22)", "(333, 333)"], "")


def test_a_module_imported_midway_has_one_version_and_restarts_no_worker(local, tmp_path):
    source = """
with Pool() as pool:
    pool.submit(abs, 1).result()
    spec = pool._job.script.spec()
    os.makedirs("lib/package")
    sys.path.append("lib")
    write("lib/package/__init__", 0), write("lib/package/late", 1), write("lib/unloaded", 5)
    from package import late
    pool.submit(abs, 1).result()
    write("lib/package/late", 22)
    print(versions(pool, late), pool.submit(lambda: __import__("unloaded").VERSION).result())
    print(pool._job.script.spec() is spec)
    importlib.reload(late)
    print(versions(pool, late))
"""
    assert run(local, tmp_path, EDITING + source) == (["{(1, 1)} 5", "True", "{(22, 22)}"], "")


def test_an_edited_constant_reaches_workers_as_it_was_loaded(local, tmp_path):
    source = """
write("mine", 1)
import mine
text = open("mine.py").read()
open("mine.py", "w").write(text.replace("= 1", "= 2"))
with Pool() as pool:
    print(versions(pool, mine))
"""
    assert run(local, tmp_path, EDITING + source, flags=["-B"]) == (["{(1, 1)}"], "")


def test_an_edit_that_cannot_be_undone_is_told(local, tmp_path):
    source = """
write("mine", 1)
import mine
write("mine", 22)
with Pool() as pool:
    print(len(versions(pool, mine)))
"""
    lines, errors = run(local, tmp_path, EDITING + source, flags=["-B"])
    assert lines == ["1"]
    assert errors.count("mine.py has changed since it was imported") == 1


def test_sources_beyond_the_limit_are_left_out_and_named(tmp_path, monkeypatch, caplog):
    known = modules.UserModules()
    known.update()
    assert not {name.partition(".")[0] for name in known.sources} & {"matrix", "os", "pytest"}
    (tmp_path / "too_large.py").write_text("x = 1")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(modules, "MAX_SOURCE_BYTES", 0)
    import_module("too_large")
    try:
        assert not known.update()
    finally:
        del sys.modules["too_large"]
    assert "too_large" not in known.sources
    assert "too_large.py does not fit" in caplog.text


def wander(_=None):
    before = os.getcwd()
    os.chdir("/")
    return before


def test_each_call_and_each_item_starts_in_its_own_directory(pool):
    places = [pool.submit(wander) for _ in range(5)]
    assert {*(one.result() for one in places), *pool.map(wander, range(9), chunksize=3)} == {
        os.getcwd()
    }


def test_an_initializers_directory_holds_for_all_calls(local, tmp_path):
    with matrix.Executor(local.dir, initializer=os.chdir, initargs=[tmp_path]) as pool:
        assert {pool.submit(wander).result() for _ in range(5)} == {str(tmp_path.resolve())}


def test_tasks_follow_the_program_until_it_has_workers_and_then_it_is_warned(
    local, tmp_path, monkeypatch, caplog
):
    def seen():
        return pool.submit(lambda: (os.path.basename(os.getcwd()), os.environ["STEP"])).result()

    def move(name):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        monkeypatch.setenv("STEP", name)

    with matrix.Executor(local.dir) as pool:
        move("a")
        assert pool.shell("echo $STEP", text=True).result().stdout == "a\n"
        move("b")
        assert seen() == ("b", "b")
        monkeypatch.setenv("KMP_INIT_AT_FORK", "FALSE")
        assert seen() == ("b", "b") and not caplog.messages
        for name in "cde":
            move(name)
            assert seen() == ("b", "b")
        directory, variable = caplog.messages
        assert f"still start in {tmp_path.resolve()}/b" in directory and "STEP" in variable
        pool.restart_workers()
        assert seen() == ("e", "e")


def keep(lock):
    os.kept_lock = lock


def report(queue, shared):
    with os.kept_lock:
        shared["inner"].append(1)
    queue.put("done")
    return shared


def test_a_managers_proxies_are_arguments_results_and_initargs(local):
    with multiprocessing.Manager() as manager:
        queue = manager.Queue()
        with matrix.Executor(local.dir, initializer=keep, initargs=[manager.Lock()]) as pool:
            shared = pool.submit(report, queue, manager.dict(inner=(inner := manager.list())))
            assert (list(shared.result()["inner"]), list(inner), queue.get()) == ([1], [1], "done")
    with matrix.Executor(local.dir) as pool, pytest.raises(ConnectionError, match="shut down"):
        pool.submit(len, inner).result()


@pytest.mark.parametrize(
    "kind", ["Lock", "Queue", "SimpleQueue", "Event", "Pipe", "Value", "RawValue", "Array"]
)
def test_what_only_a_child_can_inherit_is_refused_with_advice(pool, kind):
    arguments = ("i", 1) if kind.endswith(("Value", "Array")) else ()
    with pytest.raises(RuntimeError, match=r"multiprocessing\.Manager\(\)"):
        pool.submit(id, getattr(multiprocessing, kind)(*arguments)).result()


def test_such_initargs_are_refused_at_once(local):
    with pytest.raises(RuntimeError, match=r"Lock can be shared only through inheritance"):
        matrix.Executor(local.dir, initializer=keep, initargs=[multiprocessing.Lock()])


def test_an_executor_that_is_shut_down_stores_nothing_more_of_its_script(
    local, tmp_path, monkeypatch
):
    (tmp_path / "late_and_large.py").write_text(f"TEXT = {os.urandom(50_000)!r}")
    with matrix.Executor(local.dir) as pool:
        pass
    monkeypatch.syspath_prepend(tmp_path)
    import_module("late_and_large")
    try:
        for use in (lambda: pool.options(retries=1).submit(abs, 1), pool.restart_workers):
            with pytest.raises(RuntimeError, match="after shutdown"):
                use()
    finally:
        del sys.modules["late_and_large"]
