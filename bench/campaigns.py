"""What it costs to find that nothing is stale, and to give each task options of its own."""

import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import matrix
from bench.harness import RUNS, Cluster, report, scratch, up

STEPS = (("in", "aligned"), ("aligned", "sorted"), ("sorted", "called"))
TASKS = 10_000
_RESUME = ("run", "--quiet", "--resume", "--workflow", "flow.toml")


def stale() -> None:
    """`--resume` with nothing to do, on samples of 3 steps, beside `snakemake --dry-run`."""
    if not (
        snakemake := shutil.which("snakemake", path=Path(sys.executable).parent)
        or shutil.which("snakemake")
    ):
        sys.exit("this needs snakemake")
    with scratch() as small, scratch() as large:
        _run_pipeline(small, 10_000)
        times = [(small.seconds(*_RESUME), _dry_run_s(snakemake, small.cwd)) for _ in range(3)]
        report("10,000 samples, s", [ours for ours, _ in times])
        report("Snakemake, s", [theirs for _, theirs in times])
        report("over Snakemake's time", [ours / theirs for ours, theirs in times])
        _run_pipeline(large, 100_000)
        growth = [large.seconds(*_RESUME) / small.seconds(*_RESUME) for _ in range(3)]
        report("100,000 samples over 10,000", growth, 1)
        with (small.cwd / "samples.csv").open("a") as sheet:
            sheet.write("new\n")
        (small.cwd / "in/new").touch()
        report("10,000 samples and a new one, s", [small.seconds(*_RESUME)])


def _run_pipeline(cluster: Cluster, samples: int) -> None:
    """Snakemake finds the files that MATRIX has made. With no records of its own it is fastest."""
    names = [f"s{number}" for number in range(samples)]
    for folder in ("in", *(written for _, written in STEPS)):
        (cluster.cwd / folder).mkdir()
    for name in names:
        (cluster.cwd / "in" / name).write_text(name)
    (cluster.cwd / "samples.csv").write_text("sample\n" + "".join(f"{name}\n" for name in names))
    flow = ""
    rules = 'rule all:\n  input: expand("called/{s}", s=open("samples.csv").read().split()[1:])\n'
    for read, written in STEPS:
        flow += f'[[task]]\nname = "{written}-{{sample}}"\nforeach = "samples.csv"\n'
        flow += f'inputs = "{read}/{{sample}}"\noutputs = "{written}/{{sample}}"\n'
        flow += f'command = "cp {read}/{{sample}} {written}/{{sample}}"\n'
        rules += f'rule {written}:\n  input: "{read}/{{s}}"\n  output: "{written}/{{s}}"\n'
        rules += '  shell: "cp {input} {output}"\n'
    (cluster.cwd / "flow.toml").write_text(flow)
    (cluster.cwd / "Snakefile").write_text(rules)
    cluster.run(*_RESUME)


def _dry_run_s(snakemake: str, directory: Path) -> float:
    began = time.perf_counter()
    done = subprocess.run([snakemake, "--dry-run"], cwd=directory, capture_output=True, check=True)
    assert b"Nothing to be done" in done.stdout + done.stderr
    return time.perf_counter() - began


def differing() -> None:
    """The rate of 10,000 `/bin/true` that all differ in `env` and memory, over alike ones."""
    ways: dict[str, Callable[[Cluster, list[tuple[int, int]]], float]] = {
        "a sheet": _sheet_s,
        "a workflow": _workflow_s,
        "shell()": _shell_s,
    }
    alike = [(0, 100 << 10)] * TASKS
    # In KiB, from 100 MiB to nearly 1 GiB, and in no order.
    different = [(number, (100 << 10) + number * 7919 % TASKS * 90) for number in range(TASKS)]
    with up(2, 2, "--mem", "8G") as cluster:
        for way, seconds in ways.items():
            times = [(seconds(cluster, alike), seconds(cluster, different)) for _ in range(RUNS)]
            report(f"{way}, alike, a second", [TASKS / same for same, _ in times], 0)
            report(f"{way}, differing over alike", [same / other for same, other in times])


def _sheet_s(cluster: Cluster, rows: list[tuple[int, int]]) -> float:
    (cluster.cwd / "rows.csv").write_text("n,mem\n" + "".join(f"{n},{mem}K\n" for n, mem in rows))
    own = (
        ("--env", "N={n}", "--mem", "{mem}")
        if rows[0] != rows[1]
        else ("--env", "N=0", "--mem", "100M")
    )
    return cluster.seconds("run", "--csv", "rows.csv", *own, "/bin/true")


def _workflow_s(cluster: Cluster, rows: list[tuple[int, int]]) -> float:
    tasks = (
        f'[[task]]\nname = "t{at}"\ncommand = "/bin/true"\nenv = {{ N = {n} }}\nmem = "{mem}K"\n'
        for at, (n, mem) in enumerate(rows)
    )
    (cluster.cwd / "flow.toml").write_text("".join(tasks))
    return cluster.seconds("run", "--workflow", "flow.toml")


def _shell_s(cluster: Cluster, rows: list[tuple[int, int]]) -> float:
    began = time.perf_counter()
    with matrix.Executor(cluster.cwd / ".matrix") as pool:
        if rows[0] == rows[1]:
            same = pool.options(env={"N": "0"}, mem="100M")
            futures = [same.shell("/bin/true") for _ in rows]
        else:
            own = (pool.options(env={"N": str(n)}, mem=mem << 10) for n, mem in rows)
            futures = [one.shell("/bin/true") for one in own]
    assert not any(future.result().returncode for future in futures)
    return time.perf_counter() - began
