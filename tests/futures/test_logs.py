"""What a function logs and warns reaches the client."""

import logging
import logging.handlers
import os
import queue
import signal
import subprocess
import sys
import threading
import warnings

import pytest

import matrix
from matrix.futures.logs import client_settings
from tests.conftest import until
from tests.futures.gates import block, started

pytestmark = pytest.mark.slow

log = logging.getLogger("sweep.step")


class Drift(UserWarning):
    def __init__(self, *, by):
        super().__init__(f"drifted by {by}")
        self.by = by


@pytest.fixture
def fresh(local):
    """For functions that configure their workers."""
    with matrix.Executor(local.dir, max_workers=1) as executor:
        yield executor


def test_records_arrive_once_before_the_result_at_the_current_levels(pool, caplog, capsys):
    def work(number):
        log.debug("hidden")
        log.info("step %d", number)
        logging.warning("late %d", number)
        return os.getpid()

    pid = pool.submit(work, 1).result()
    [record] = caplog.records
    assert (record.name, record.args, record.process) == ("root", (1,), pid)
    assert (record.pathname, record.funcName) == (__file__, "work")
    caplog.set_level(logging.INFO, "sweep")
    list(pool.map(work, [2]))
    assert caplog.messages == ["late 1", "step 2", "late 2"]
    assert capsys.readouterr() == ("", "")


def test_a_record_may_hold_anything(pool, caplog, capsys):
    def work():
        items = [1]
        log.error("%s %s", items, threading.Lock(), extra={"lock": threading.Lock(), "at": [2]})
        items.append(2)
        log.error("%d", "no number", [])
        try:
            raise Drift(by=threading.Lock())
        except Drift:
            log.exception("failed")

    pool.submit(work).result()
    first, second = caplog.records
    assert first.getMessage().startswith("[1] <unlocked")
    assert first.lock.startswith("<unlocked") and first.at == [2]
    assert second.exc_info[0] is Drift and "raise Drift(by=" in caplog.text
    assert "--- Logging error ---" in capsys.readouterr().err


def test_a_filter_that_raises_does_not_break_the_executor(pool, capsys, monkeypatch):
    monkeypatch.setattr(log, "filters", [lambda record: 1 / 0])
    assert pool.submit(log.error, "lost").result() is None
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_a_long_log_arrives_whole_beside_a_large_result(pool, caplog):
    def work():
        for number in range(1500):
            log.error("%d", number)
        return bytes(300_000)

    assert len(pool.submit(work).result()) == 300_000
    assert caplog.messages == list(map(str, range(1500)))


def test_an_endless_log_loses_its_middle_and_says_how_much(pool, caplog):
    pool.submit(lambda: [log.error("%d %s", n, "x" * 100_000) for n in range(200)]).result()
    [gap] = [record for record in caplog.records if record.name == "matrix.client"]
    numbers = [record.args[0] for record in caplog.records if record is not gap]
    assert (numbers[0], numbers[-1]) == (0, 199) and len(numbers) < 100
    assert f"so {200 - len(numbers)} records or warnings are dropped" in gap.getMessage()


def test_fused_calls_keep_their_records(pool, caplog):
    def step(number):
        log.error("%d", number)
        return number + 1

    last = 0
    for _ in range(200):
        last = pool.submit(step, last)
    assert last.result() == 200
    until(lambda: len(caplog.records) == 200)
    assert sorted(map(int, caplog.messages)) == list(range(200))


def test_a_functions_own_handlers_work_and_no_file_gets_a_record_twice(fresh, tmp_path, caplog):
    def work():
        logging.basicConfig(filename=tmp_path / "both", level=logging.DEBUG, format="%(message)s")
        log.debug("detail")
        log.error("trouble")

    logging.root.addHandler(handler := logging.FileHandler(tmp_path / "both"))
    try:
        fresh.submit(work).result()
    finally:
        logging.root.removeHandler(handler)
        handler.close()
    assert (tmp_path / "both").read_text() == "detail\ntrouble\n"
    assert caplog.messages == ["trouble"]


def test_a_record_that_a_function_keeps_or_sends_itself_is_left_to_it(fresh, caplog):
    def work():
        logging.getLogger("kept").propagate = False
        logging.getLogger("kept.below").error("kept")
        log.addHandler(logging.handlers.QueueHandler(sent := queue.Queue()))
        log.error("sent")
        return sent.qsize()

    assert fresh.submit(work).result() == 1
    assert not caplog.records


def test_warnings_pass_the_clients_filters(pool):
    def work():
        for _ in range(2):
            warnings.warn(Drift(by=3), stacklevel=1)
        warnings.warn("old", DeprecationWarning, stacklevel=1)

    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        pool.submit(work).result()
        assert [one.category for one in seen] == [Drift, Drift, DeprecationWarning]
        assert (seen[0].message.by, seen[0].filename) == (3, __file__)
        seen.clear()
        warnings.filterwarnings("ignore", "drifted", module=__name__)
        pool.submit(work).result()
        assert [str(one.message) for one in seen] == ["old"]


def test_a_warning_that_is_an_error_is_raised_where_it_happens(pool, tmp_path):
    def work():
        warnings.warn("harmless", stacklevel=1)
        warnings.warn(Drift(by=1), stacklevel=1)
        (tmp_path / "went-on").touch()

    with warnings.catch_warnings():
        warnings.simplefilter("error", Drift)
        warnings.filterwarnings("ignore", "harmless")
        assert pool.submit(work).exception().by == 1
    assert not (tmp_path / "went-on").exists()


def test_what_libraries_do_as_they_are_imported_needs_no_new_workers():
    with warnings.catch_warnings():
        before = client_settings()
        warnings.filterwarnings("ignore", "dtype size changed")
        warnings.simplefilter("always", Drift, append=True)
        logging.getLogger("library").setLevel(logging.root.level)
        assert client_settings() is before
        warnings.simplefilter("error")
        assert client_settings() != before


@pytest.mark.parametrize("ending", ["crash", "kill"])
def test_a_call_that_dies_keeps_its_last_warnings(fresh, caplog, tmp_path, ending):
    def work():
        for number in range(500):
            log.error("%d", number)
        if ending == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        block(tmp_path)

    fresh.submit(log.error, "earlier").result()
    future = fresh.submit(work)
    if ending == "kill":
        until(lambda: started(tmp_path))
        fresh.kill(future)
    until(future.done)
    earlier, notice, *last = caplog.messages
    assert (earlier, last[-2:]) == ("earlier", ["498", "499"]) and "did not end" in notice


def test_a_file_for_standard_error_gets_warnings_as_it_would_at_home(pool, tmp_path, caplog):
    def work():
        log.error("trouble")
        warnings.warn("careful", stacklevel=1)

    pool.options(stderr=tmp_path / "err").submit(work).result()
    first, second, _ = (tmp_path / "err").read_text().splitlines()
    assert first == "trouble" and second.endswith("UserWarning: careful")
    assert caplog.messages == ["trouble"]


def test_what_a_tasks_own_tasks_log_and_warn_goes_on_up(pool, caplog):
    def child():
        log.error("deep")
        warnings.warn(Drift(by=2), stacklevel=1)

    with pytest.warns(Drift) as seen:
        pool.submit(lambda: matrix.current_executor().submit(child).result()).result()
    assert (caplog.messages, len(seen)) == (["deep"], 1)


SCRIPT = """
import logging, multiprocessing, sys, warnings
import matrix

def configure():
    logging.basicConfig(format="worker: %(message)s")

def work(word):
    logging.warning(word)
    warnings.warn("careful")

def fork():
    child = multiprocessing.get_context("fork").Process(target=logging.error, args=["forked"])
    child.start()
    child.join()

def nest(cluster):
    with matrix.Executor(cluster) as inner:
        inner.submit(logging.info, "nested").result()

with matrix.Executor(sys.argv[1]) as pool:
    pool.submit(work, "bare").result()
    logging.basicConfig(level=logging.INFO, format="client: %(message)s")
    pool.submit(work, "configured").result()
    pool.submit(nest, sys.argv[1]).result()
    pool.submit(fork).result()
with matrix.Executor(sys.argv[1], initializer=configure) as pool:
    pool.submit(work, "own").result()
"""


def test_a_scripts_terminal_shows_everything_once(local, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script, local.dir], capture_output=True, text=True)
    assert done.stderr.splitlines() == [
        "WARNING:root:bare",
        f"{script}:10: UserWarning: careful",
        '  warnings.warn("careful")',
        "client: configured",
        "client: nested",
        "ERROR:root:forked",
        "worker: own",
    ]
