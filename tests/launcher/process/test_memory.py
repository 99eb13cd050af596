import sys

from matrix.launcher.process.pace import Pace
from matrix.model.launcher_messages import Kill
from matrix.model.resources import Demand
from tests.launcher.harness import eventually, pattern

MIB = 1 << 20
PYTHON = f"{sys.executable} -Sc"
COUNT_ROUNDS = """
from matrix.launcher.process import peaks
def sample_all(*arguments, real=peaks._sample_all):
    with open("{}", "a") as file:
        file.write(".")
    return real(*arguments)
peaks._sample_all = sample_all
"""


def hog(mebibytes, then="time.sleep(300)"):
    return f"{PYTHON} 'import os, time; held = b\"x\" * ({mebibytes} << 20); {then}'"


def limit(mebibytes):
    return Demand(memory_bytes=mebibytes * MIB)


def test_the_peak_of_a_tasks_largest_process_is_measured(daemon):
    assert 60 * MIB < daemon.run(hog(60, "pass") + "; true").max_rss_bytes < 100 * MIB


def test_the_peak_is_what_a_limit_is_held_to(start_daemon, tmp_path):
    daemon = start_daemon(patch=COUNT_ROUNDS.format(tmp_path / "rounds"))
    with open(daemon.work / "large", "wb") as file:
        file.truncate(80 * MIB)
    say = 'open("%s", "w").write(f"{os.getpid()}\\n"); time.sleep(300)'
    read = 'import mmap; m = mmap.mmap(os.open("large", 0), 0, prot=1); m.find(b"x"); '
    scripts = [
        f"{hog(30, say % 'left')} | {hog(30, say % 'right')}",
        hog(30, "os.fork() and os.fork() or time.sleep(300); " + say % "shared"),
        hog(30, read + say % "mapped"),
    ]
    attempts = [daemon.start(script) for script in scripts]
    for name in ("left", "right", "shared", "mapped"):
        daemon.process(name)
    (rounds := tmp_path / "rounds").write_text("")
    eventually(lambda: len(rounds.read_text()) >= 3)
    daemon.send(Kill(attempts))
    pipeline, shared, mapped = (daemon.end(one).outcome.max_rss_bytes / MIB for one in attempts)
    assert 60 < pipeline < 80
    assert 30 < shared < 45
    assert 30 < mapped < 45


def test_tasks_that_are_costly_to_measure_do_not_keep_others_from_being_measured():
    huge, small, growing = Pace(0.5), Pace(0.0001), Pace(0.004, is_rising=True)
    paces = [*[huge] * 30, small, growing]
    assert (small.rest_s(paces), growing.rest_s(paces)) == (0.2, 0.05)
    assert 30 * huge.cost_s / huge.rest_s(paces) <= 0.02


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
