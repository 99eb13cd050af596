import itertools
import os

import psutil
import pytest

from matrix.model.gpu_shares import WHOLE
from matrix.model.launcher_messages import Attempt, Feed, Slot
from tests.launcher.harness import eventually, exists, pattern
from tests.launcher.workers.conftest import Calls


def call_in(daemon, group, slot, source):
    daemon.work_off(Feed(group, [slot], [Attempt(slot.id, 1, 1, [f"result = {source}".encode()])]))
    return daemon.ended[slot.id].outcome.value.decode().split()


def test_a_worker_outlives_its_group_and_serves_no_other(calls):
    group = calls.define()
    worker = calls.worker(group)
    calls.redefine(group)
    assert calls.worker(calls.define()) != worker
    assert calls.worker(group) == worker


def test_a_worker_has_the_jobs_directory_and_the_slots_threads(calls, daemon):
    group = calls.define(env={b"COLOUR": pattern("red")})
    source = "' '.join([os.getcwd(), *map(os.getenv, ['OMP_NUM_THREADS', 'COLOUR', 'MATRIX_JOB'])])"
    assert call_in(daemon, group, Slot(1, 3), source) == [str(daemon.work), "3", "red", str(group)]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_a_reused_worker_moves_all_its_threads_to_the_new_slot(calls, daemon):
    group = calls.define("import threading as t; thread = t.Timer(600, int); thread.start()")
    affinities = "*os.sched_getaffinity(0), *os.sched_getaffinity(thread.native_id)"
    source = f"'%d %d %d' % (os.getpid(), {affinities})"
    one, other, *_ = os.sched_getaffinity(0)
    pid, *cpus = call_in(daemon, group, Slot(1, 1, (one,)), source)
    assert cpus == [str(one)] * 2
    assert call_in(daemon, group, Slot(2, 1, (other,)), source) == [pid, str(other), str(other)]


def test_a_slot_on_cpus_that_are_gone_fails_its_call(calls, daemon):
    group = calls.define()
    calls.worker(group)
    assert daemon.end(daemon.slot(group, 1, cpu_ids=(100_000,))).outcome.reason == "launch"


def test_a_worker_is_reused_only_with_its_own_gpus(calls, daemon):
    group = calls.define()
    source = "f\"{os.getpid()} {os.environ['CUDA_VISIBLE_DEVICES']}\""
    slots = [Slot(n, 1, gpu_ids=(gpu,)) for n, gpu in enumerate("010", 1)]
    first, second, third = (call_in(daemon, group, slot, source) for slot in slots)
    assert (first[1], second[1]) == ("0", "1")
    assert first == third


def test_an_idle_worker_gives_up_its_gpu_to_a_command(calls, daemon):
    [pid] = call_in(daemon, calls.define(), Slot(100, 1, gpu_ids=("0",)), "os.getpid()")
    worker = psutil.Process(int(pid))
    daemon.end(daemon.slot(daemon.define("true"), 1, gpu_ids=("0",)))
    eventually(lambda: not exists(worker))


def test_idle_workers_stay_on_a_shared_gpu_while_it_has_room_for_them(calls, daemon):
    ids = itertools.count(100)

    def worker(group, quarters):
        share = quarters * WHOLE // 4
        slot = Slot(next(ids), 1, gpu_ids=("0",), gpu_share=share)
        return psutil.Process(int(call_in(daemon, group, slot, "os.getpid()")[0]))

    first, second, third = (calls.define() for _ in range(3))
    recent, oldest = worker(first, 2), worker(second, 2)
    assert worker(first, 2) == recent and exists(oldest)
    small = worker(third, 1)
    eventually(lambda: not exists(oldest))
    assert worker(first, 2) == recent
    daemon.end(daemon.slot(daemon.define("true"), 1, gpu_ids=("0",)))
    eventually(lambda: not (exists(recent) or exists(small)))


def test_the_longest_idle_of_too_many_workers_exits_in_good_order(calls):
    setup = "import atexit; atexit.register(note, 'exited')"
    oldest, *others = [calls.worker(calls.define(setup)) for _ in range(5)]
    eventually(lambda: not exists(oldest))
    assert calls.notes("exited") == [str(oldest.pid)]
    assert all(map(exists, others))


def test_an_idle_worker_is_ended_after_a_while_even_if_a_thread_remains(start_daemon, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from matrix.launcher.workers import pool\npool.IDLE_S = pool.EXIT_S = 0.1"
    )
    calls = Calls(start_daemon(prelude=f"export PYTHONPATH={tmp_path}:$PYTHONPATH"))
    group = calls.define("import threading; threading.Timer(600, int).start()")
    pid = int(calls.call(group, "result = os.getpid()").value)
    eventually(lambda: not psutil.pid_exists(pid))


def test_workers_end_with_their_launcher(calls, daemon):
    idle = calls.worker(calls.define())
    calls.feed(calls.define(), "note('busy'); wait_for('never')")
    busy = daemon.process("busy")
    assert daemon.close() == 0
    assert not exists(idle)
    assert not exists(busy)


@pytest.mark.slow
def test_an_idle_worker_shelters_no_commands_orphan_and_keeps_its_own(calls, daemon):
    group = calls.define()
    calls.call(group, "os.system('sleep 600 & echo $! >own')")
    own = daemon.process("own")
    daemon.run(
        "setsid env -i sh -c 'echo $$ >stray; exec sleep 600' >/dev/null 2>&1 &"
        " until [ -s stray ]; do sleep 0.01; done"
    )
    assert not psutil.pid_exists(daemon.pid("stray"))
    assert exists(own)
