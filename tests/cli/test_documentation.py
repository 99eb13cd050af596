"""The manual against the real command."""

import calendar
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import click
import pytest

from matrix.cli import group
from tests.deploy.beds import install_matrix, write_program
from tests.faults.support import kill_everything
from tests.mpis import installed

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("name", ["cli.md", "environment.md", "inputs.md", "workflows.md"])
@pytest.mark.slow
def test_each_example_prints_what_is_shown(here, name):
    page = (DOCS / name).read_text()
    for text, file in re.findall(r"```toml\n(# (\S+)\n.*?)```", page, re.DOTALL):
        (here.cwd / file).write_text(text)
    sessions = "".join(re.findall(r"```console\n(.*?)```", page, re.DOTALL))
    examples = re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", sessions, re.MULTILINE)
    assert examples
    for typed, shown in examples:
        script = f'matrix() {{ {sys.executable} -m matrix "$@"; }}; {typed} 2>&1'
        said = subprocess.check_output(
            ["bash", "-c", script], cwd=here.cwd, env=here.env, stdin=subprocess.DEVNULL, text=True
        )
        assert re.sub(r"(?m)^matrix: job .*\n", "", said) == shown


@pytest.mark.slow
def test_the_readmes_session_prints_what_is_shown(matrix):
    session = re.search(r"```console\n(.*?)```", (DOCS.parent / "README.md").read_text(), re.DOTALL)
    for month in calendar.month_abbr[1:]:
        (matrix.cwd / f"{month.lower()}.csv").write_text("a,b\n")
    install_matrix(matrix)
    script = re.sub(r"(?m)^(?!\$ ).*\n|^\$ ", "", session[1])
    ran = subprocess.run(
        ["bash", "-c", script], cwd=matrix.cwd, env=matrix.env, capture_output=True
    )
    shown = re.sub(r"(?m)^\$ .*\n", "", session[1])
    assert re.sub(r" in \S+s\b", "", ran.stderr.decode()) == re.sub(r" in \S+s\b", "", shown)


@pytest.mark.slow
def test_the_readmes_sample_is_quoted_and_the_rest_fills_a_window(matrix):
    readme = (DOCS.parent / "README.md").read_text()
    script = re.search(r"It learns from.*?```sh\n(.*?)```", readme, re.DOTALL)[1]
    (matrix.cwd / "commands.txt").write_text("".join(f"echo {n} >> ran\n" for n in range(60)))
    install_matrix(matrix)
    said = subprocess.check_output(["bash", "-ec", script], cwd=matrix.cwd, env=matrix.env)
    assert said.split()[-1] == b"met"
    assert sorted(map(int, (matrix.cwd / "ran").read_text().split())) == list(range(60))


@pytest.mark.slow
def test_the_commands_for_a_killed_nodes_store_bring_its_records_back(matrix):
    section = (DOCS / "deploy.md").read_text().split("### Copying a killed node's store back")[1]
    script = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1]
    matrix("up", "--stores", matrix.cwd / "disk")
    matrix("run", "echo", "kept")
    kill_everything(matrix)
    # From here on, only the stand-in for scp can see the node's disk.
    (matrix.cwd / "disk").rename(matrix.cwd / "gpu07")
    install_matrix(matrix)
    write_program(matrix.cwd / "bin/scp", 'cp "$1" "${2%%:*}/${2##*/}" "$3"')
    assert ".matrix/epochs/1/n0" in matrix("up", status=3).stderr
    subprocess.run(["bash", "-ec", script], cwd=matrix.cwd, env=matrix.env, check=True)
    matrix("up")
    assert matrix("logs", 1).stdout == "kept\n"


def test_every_option_is_documented():
    manual = set(re.findall(r"-[-\w]+", "".join(page.read_text() for page in DOCS.glob("*.md"))))
    commands = [
        getattr(import_module(f"matrix.cli.commands.{module}"), f"{name}_command")
        for name, module in group._MODULES.items()
    ]
    commands += [sub for each in commands for sub in getattr(each, "commands", {}).values()]
    options = [one for each in commands for one in each.params if isinstance(one, click.Option)]
    assert [one.opts for one in options if manual.isdisjoint(one.opts) and not one.hidden] == []


@pytest.mark.parametrize("name", ["python.md", "durable.md", "functions.md", "jobs.md"])
@pytest.mark.slow
def test_each_python_example_prints_what_its_comments_show(matrix, name):
    examples = re.findall(r"```python\n(.*?)```", (DOCS / name).read_text(), re.DOTALL)
    assert examples
    for source in examples:
        for library in {"dask", "joblib", "numpy", "mpi4py"}.intersection(
            re.findall(r"\w+", source)
        ):
            pytest.importorskip(library)
        if "mpi4py" in source:
            installed("mpirun.openmpi")
        said = subprocess.check_output(
            [sys.executable, "-c", source], cwd=matrix.cwd, env=matrix.env, text=True
        )
        assert set(re.findall(r"print\(.*\)  # (.*)", source)) <= set(said.splitlines())
