import sys

from matrix.model.resources import Demand
from tests.launcher.harness import pattern

MIB = 1 << 20
PYTHON = f"{sys.executable} -Sc"


def hog(mebibytes, then="time.sleep(300)"):
    return f"{PYTHON} 'import os, time; held = b\"x\" * ({mebibytes} << 20); {then}'"


def limit(mebibytes):
    return Demand(memory_bytes=mebibytes * MIB)


def test_the_peak_of_a_tasks_largest_process_is_measured(daemon):
    assert 60 * MIB < daemon.run(hog(60, "pass") + "; true").max_rss_bytes < 100 * MIB


def test_a_small_task_is_not_charged_the_launchers_memory(daemon):
    assert daemon.run("true", "x").max_rss_bytes is None


def test_a_task_over_its_limit_fails_alone_and_is_told_why(daemon):
    bystander = daemon.start("sleep", "300", demand=limit(40))
    ended = daemon.end(daemon.start(f"echo mine >&2; {hog(60)}", demand=limit(40), grace_s=300))
    outcome = ended.outcome
    assert (outcome.reason, outcome.exit_code, ended.interrupted) == ("memory", 137, False)
    assert outcome.stderr.startswith(b"mine\nmatrix: killed for using ")
    assert b"limit of 40.0 MiB" in outcome.stderr
    assert outcome.max_rss_bytes > 40 * MIB
    assert bystander not in daemon.ended


def test_the_limit_covers_the_sum_of_a_tasks_processes_and_orphans(daemon):
    script = f"(setsid {hog(25)} &); {hog(25)}"
    outcome = daemon.run(script, demand=limit(45), stderr=pattern("err"))
    assert outcome.reason == "memory"
    assert (daemon.work / "err").read_bytes() == outcome.stderr != b""
    assert not daemon.launcher.children()


def test_pages_shared_between_processes_count_once(daemon):
    family = 'os.fork() and os.fork() and os.fork() and open("pid", "w").write(f"{os.getpid()}\\n")'
    sharing = daemon.start(hog(30, f"{family}; time.sleep(300)"), demand=limit(70))
    daemon.process("pid")
    # The polls that find this task over its limit also look at the first.
    assert daemon.run(hog(20), demand=limit(10)).reason == "memory"
    daemon.run("true")
    assert sharing not in daemon.ended
