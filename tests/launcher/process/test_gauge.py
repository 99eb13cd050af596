"""A launcher's readings of its tasks' memory, for `--mem auto`."""

from matrix.launcher.process.gauge import rest_s
from matrix.model.launcher_messages import Gauge, Shed
from matrix.model.resources import Demand
from tests.launcher.process.test_memory import MIB, hog

AUTO = Demand(is_memory_auto=True)


def start_auto(daemon, script):
    return daemon.slot(daemon.define(script, demand=AUTO), 1, memory_bytes=10 * MIB)


def gauged_once(daemon, is_wanted):
    while True:
        for report in daemon.receive():
            if report.gauged and is_wanted(report.gauged):
                return report.gauged


def test_all_tasks_are_read_with_shared_pages_counted_once_and_one_can_be_shed(daemon):
    daemon.send(Gauge(1000 * MIB))
    say = 'open("forked", "w").write(f"{os.getpid()}\\n"); time.sleep(300)'
    forks = start_auto(daemon, hog(40, f"os.fork() and os.fork() or time.sleep(300); {say}"))
    daemon.process("forked")
    plain = daemon.start(hog(30))

    def has_both(gauged):
        return sum(one.used_bytes > 30 * MIB for one in gauged.readings) == 2

    readings = {one.attempt: one for one in gauged_once(daemon, has_both).readings}
    assert 40 * MIB < readings[forks].used_bytes < 70 * MIB
    assert (readings[forks].is_auto, readings[plain].is_auto) == (True, False)
    daemon.send(Shed(forks))
    ended = daemon.end(forks)
    assert (ended.outcome.reason, ended.interrupted) == ("memory", False)
    assert b"its node was running out of memory" in ended.outcome.stderr


def test_a_launcher_past_its_room_sheds_with_no_order_and_only_a_task_of_auto(daemon):
    daemon.send(Gauge(70 * MIB))
    auto, plain = start_auto(daemon, hog(20)), daemon.start(hog(50))
    assert gauged_once(daemon, lambda gauged: gauged.shed is not None).shed == auto
    assert daemon.end(auto).outcome.reason == "memory"
    assert plain not in daemon.ended


def test_readings_come_faster_as_the_room_fills_at_a_bounded_cost():
    assert rest_s(0, 0.001) == 0.01 < rest_s(1 << 30, 0.001) <= rest_s(1 << 40, 0.001) == 0.2
    assert (rest_s(0, 1), rest_s(1 << 50, 1)) == (5, 30)
