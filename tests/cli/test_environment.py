"""A task against a child of the submitting shell, on a cluster that another shell started."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import PATIENCE_S, Matrix

REMAINING = {
    "MATRIX's variables": r"\$MATRIX_\w+|\$OMP_NUM_THREADS",
    "The node's variables": r"\$TMPDIR",
    "The shell": r"\$SHLVL",
    "Descriptors": r"descriptor \d+",
    "Session": "session",
    "CPUs": "Cpus_allowed",
    "`SIGPIPE` and `SIGXFSZ`": "SigIgn (13|25)",
    "Limits and niceness": "Max file size",
    "Credentials and containment": None,
    "Leftover processes": None,
}
"""Each row of the manual's list, with what it excuses here. None for what is not provoked here."""

NODES_SHELL = "umask 022; export TMPDIR=/tmp ONLY_ON_NODE=1; trap '' USR2; ulimit -f 9000000"
EVERY_SHELL = """
mkdir -p real; ln -sfn real link; cd link
unset LANG ${!LC_*}; export TMPDIR=$PWD ODD=$'a\\nb\\xff'
f() { :; }; export -f f; exec 7</dev/zero </dev/zero
"""
SHELLS = {
    "usual": "umask 077; ulimit -Sn 1000; ulimit -Ss 4000; trap '' HUP PIPE; export LC_CTYPE=C",
    "unusual": "umask 027; ulimit -n 300 -t 999 -v 9000000; trap '' INT USR1 XFSZ; renice 19 $$",
}
BLOCKING = "import os, signal, sys; signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGWINCH]);"
BLOCKING += "[signal.signal(n, signal.SIG_DFL) for n in (13, 25)]; os.execvp('bash', sys.argv[1:])"
PROBE = "tail -vn+1 /proc/self/status /proc/self/limits /proc/self/stat /proc/self/environ"
LISTING = "find /proc/self/cwd /proc/self/fd/ -type l -printf '%f %l\\n'"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    command = Matrix(tmp_path_factory.mktemp("cluster"))
    typed(command, f"{NODES_SHELL}; matrix up --local-nodes 2 --cores 1")
    yield command
    command.close()


def typed(command, script):
    script = f'matrix() {{ {sys.executable} -m matrix "$@"; }}\n{script}'
    ran = subprocess.run(
        [sys.executable, "-Sc", BLOCKING, "bash", "--norc", "-ec", script],
        cwd=command.cwd,
        env=command.env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=PATIENCE_S,
    )
    assert ran.returncode == 0, ran.stderr
    return ran


def facts(path):
    """What PROBE printed."""
    _, status, limits, stat, environment = re.split(
        r"\n?==> /proc/self/\w+ <==\n", path.read_text(errors="replace")
    )[:5]
    fields = dict(re.findall(r"(\w+):\s*(.*)", status))
    stat = stat.rpartition(")")[2].split()
    found = {name: fields[name] for name in ("Name", "Umask", "Uid", "Gid", "Cpus_allowed")}
    for name in ("SigIgn", "SigBlk"):
        # The C library keeps 32 and 33 for itself.
        numbers = set(range(1, 65)) - {32, 33}
        found |= {f"{name} {n}": int(fields[name], 16) >> (n - 1) & 1 for n in numbers}
    found |= {row[:25].strip(): row[25:].split() for row in limits.splitlines()}
    found |= {"session": stat[3], "niceness": stat[16]}
    return found | dict(f"${one}".split("=", 1) for one in environment.split("\0")[:-1])


def links(path):
    """What LISTING printed, less its own output and what `find` itself opened."""
    pairs = (line.split(" ", 1) for line in path.read_text().splitlines())
    return {
        name if name == "cwd" else f"descriptor {name}": target
        for name, target in pairs
        if name == "cwd" or target.startswith("/dev/")
    }


def rows_for(shell, task):
    """The rows of REMAINING that excuse the differences, and each difference that none does."""
    names = {name for name in shell.keys() | task.keys() if shell.get(name) != task.get(name)}
    rows = {row: pattern for row, pattern in REMAINING.items() if pattern}
    return {
        next((row for row, pattern in rows.items() if re.fullmatch(pattern, name)), None)
        or f"{name}: {shell.get(name)} in the shell, {task.get(name)} in the task"
        for name in names
    }


def test_the_manual_lists_the_same_differences():
    page = (Path(__file__).parents[2] / "docs/environment.md").read_text()
    section = page.split("## The differences that remain")[1].split("\n## ")[0]
    assert re.findall(r"(?m)^\| (.+?) \|", section)[1:] == list(REMAINING)


@pytest.mark.parametrize("shell", ["usual", pytest.param("unusual", marks=pytest.mark.slow)])
def test_a_task_is_like_a_child_of_the_submitting_shell(here, shell):
    typed(
        here,
        f"""{EVERY_SHELL}{SHELLS[shell]}
        {PROBE} >shell; matrix run {PROBE} >task
        {LISTING} >shell-links; matrix run {LISTING} >task-links""",
    )
    shell, task = (
        facts(here.cwd / "real" / name) | links(here.cwd / "real" / f"{name}-links")
        for name in ("shell", "task")
    )
    assert (task["$PWD"], task["SigBlk 28"]) == (str(here.cwd / "link"), 1)
    # Only a script has a new bash, and one core leaves no CPU to be kept from.
    provoked = {row for row, pattern in REMAINING.items() if pattern} - {"The shell", "CPUs"}
    assert rows_for(shell, task) - {"CPUs"} == provoked


EXECUTOR = f"""
import subprocess, matrix
def probe(name):
    with open(name, "w") as file:
        subprocess.run("{PROBE}".split(), stdout=file)
probe("program")
with matrix.Executor() as pool:
    pool.options(stdout="command").shell("{PROBE}".split()).result()
    pool.submit(probe, "function").result()
"""


@pytest.mark.slow
@pytest.mark.parametrize("shell", SHELLS)
def test_so_are_scripts_ranks_workflows_nested_jobs_and_an_executors_tasks(here, shell):
    (here.cwd / "flow.toml").write_text(f'[[task]]\nname = "probe"\ncommand = "{PROBE}"\n')
    (here.cwd / "program.py").write_text(EXECUTOR)
    ran = typed(
        here,
        f"""{EVERY_SHELL}{SHELLS[shell]}
        {PROBE} >shell
        matrix run '{PROBE} | cat' >script
        matrix run --ranks 2 --launch node {PROBE} >nodes
        matrix run --ranks 2 {PROBE} >ranks
        matrix run --ranks 2 --launch once {PROBE} >once
        matrix run --workflow ../flow.toml >workflow
        matrix run {sys.executable} -m matrix run {PROBE} >nested
        {sys.executable} ../program.py""",
    )
    assert re.search(rb"(?m)^some tasks, .* file size \(ulimit -f\): .*, not unlimited", ran.stderr)
    seen = {path.name: facts(path) for path in (here.cwd / "real").iterdir() if path.is_file()}
    assert "The shell" in rows_for(seen["shell"], seen["script"])
    for name in ("script", "workflow", "nested"):
        assert rows_for(seen["shell"], seen[name]) <= REMAINING.keys(), name
    for name in ("nodes", "ranks", "once"):
        # Ranks have many variables of their own.
        kept = {key: seen[name].get(key) for key in seen["shell"]}
        assert rows_for(seen["shell"], kept) <= REMAINING.keys(), name
    for name in ("command", "function"):
        # A program that starts another does not set this, as a shell does.
        task = seen[name] | {"$_": seen["program"]["$_"]}
        assert rows_for(seen["program"], task) <= REMAINING.keys(), name
