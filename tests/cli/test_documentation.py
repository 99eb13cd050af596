"""docs/cli.md and docs/workflows.md against the real command."""

import re
import subprocess
import sys
from pathlib import Path

import click
import pytest

from matrix.cli.running import run_command

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "cli.md").read_text()


@pytest.mark.parametrize("name", ["cli.md", "workflows.md"])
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


def test_every_option_of_run_is_documented():
    options = [one for one in run_command.params if isinstance(one, click.Option)]
    assert [one.name for one in options if not any(f"`{flag}" in PAGE for flag in one.opts)] == []
