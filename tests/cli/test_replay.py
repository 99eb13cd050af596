import json
import re
import shutil
import subprocess
import sys
from collections import Counter

import pytest

from tests.simulation.platform.support import cpu, delay, io, model, phase, sending, sequence

MB = 1_000_000
ASYNC = {"async": True}
EVERYTHING = model(
    phase(
        cpu("work", "all_ranks", **sending(12 * MB, "all_to_all"), coupled=True),
        cpu(MB, "root_only", **sending(6 * MB, "gather")),
        cpu(**sending(2 * MB, "master_worker")),
        sequence(cpu(**sending(3 * MB, "ring")), io("bb_write", MB, **ASYNC), iterations=2),
        cpu(**sending(3 * MB, "ring_clockwise")),
        cpu(**sending(3 * MB, "ring_counter_clockwise")),
        cpu(**sending([0, 0, 8 * MB, 0, 0, 0, 0, 2 * MB, 0], "matrix")),
        io("pfs_write", [MB, 0, 3 * MB], "vector", **ASYNC),
        io("pfs_write", 4 * MB, "even_ranks"),
        io("bb_read", 5 * MB, "odd_ranks"),
        cpu("1/0", name="Train") | {"type": "gpu"},
        delay(0.02, type="busy_wait", synchronized=True),
        iterations=2,
    ),
    on_init=phase(io("pfs_read", 4 * MB, "root_only"), cpu(**sending(4 * MB, "scatter"))),
)
# At half scale, two iterations count once and on_init half. Each rank sends and receives 4 in
# all-to-all and 4 in rings; the other terms are gather, master-worker, the matrix and scatter.
EXPECTED = {
    "flops": [1 + 1, 1, 1],
    "bytes_sent": [8 + 0 + 1 + 8 + 2, 8 + 3 + 0.5, 8 + 3 + 0.5 + 2],
    "bytes_received": [8 + 6 + 1, 8 + 0.5 + 2 + 1, 8 + 0.5 + 8 + 1],
    "bytes_read": [2, 5, 0],
    "bytes_written": [2 + 1 + 2, 2, 2 + 3 + 2],
}
REPLAY = ("replay", "m.json", "--ranks", "3", "--scale", "0.5", "--argument", "work=1e6*num_nodes")
SHAPE = ("--local-nodes", "2", "--cores", "2", "--json")


@pytest.fixture
def everything(matrix):
    (matrix.cwd / "m.json").write_text(json.dumps(EVERYTHING))
    return matrix


@pytest.mark.slow
def test_ranks_on_several_nodes_do_exactly_what_the_patterns_say(everything):
    done = everything(*REPLAY, *SHAPE)
    rows = list(map(json.loads, done.stdout.splitlines()))
    assert {key: [row[key] / MB for row in rows] for key in EXPECTED} == EXPECTED
    assert len({row["node"] for row in rows}) == 2
    assert "GPU tasks are simulated only" in done.stderr and "'Train'" in done.stderr
    assert {path.name for path in everything.cwd.iterdir()} == {"m.json", ".matrix"}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_the_kernel_saw_those_bytes(everything):
    """Counts what each rank's system calls returned, whatever the rank itself reports."""
    calls = "trace=write,sendto,sendmsg,bind,clone,clone3"
    strace = ["strace", "-ff", "-y", "-s", "16", "-e", calls, "-o", "trace"]
    if subprocess.run([*strace, "true"], cwd=everything.cwd).returncode:
        pytest.skip("processes may not be traced here")
    command = [*strace, sys.executable, "-m", "matrix", *REPLAY, *SHAPE]
    subprocess.run(command, cwd=everything.cwd, env=everything.env, check=True, timeout=150)
    traces = {path.suffix[1:]: path.read_text() for path in everything.cwd.glob("trace.*")}
    sent, written = Counter(), Counter()
    for trace in traces.values():
        if not (totals := re.search(r'write\(1<.*"\{\\"rank\\":(\d)', trace)):
            continue
        rank = int(totals[1])
        assert re.findall(r'bind\(.*"(.*)"', trace) == ["127.0.0.1"]
        # A rank sends to the two others. The first thing on each connection is its greeting.
        sends = re.findall(r"send(?:to|msg)\((\d+)<.* = (\d+)\n", trace)
        greeted = {descriptor for descriptor, size in sends if size == "20"}
        sent[rank] = sum(int(size) for descriptor, size in sends if descriptor in greeted) - 2 * 20
        for thread in re.findall(r"clone3?\(.* = (\d+)\n", trace):
            sizes = re.findall(r"write\(\d+</.*deleted.* = (\d+)\n", traces[thread])
            written[rank] += sum(map(int, sizes))
    assert [sent[rank] / MB for rank in range(3)] == EXPECTED["bytes_sent"]
    assert [written[rank] / MB for rank in range(3)] == EXPECTED["bytes_written"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ranks", 3], "task 1, flops: no argument is named 'work'.*\nGive it with --argument"),
        (["--ranks", 2, "--argument", "work=1"], "a matrix for 2 ranks has 4 numbers, not 9"),
        (["--ranks", 3, "--scale", "nan"], "'nan' is not a number above 0"),
    ],
)
@pytest.mark.slow
def test_bad_input_is_refused_before_a_cluster_starts(everything, arguments, message):
    assert re.search(message, everything("replay", "m.json", *arguments, status=2).stderr)
    assert not everything.dir.exists()
