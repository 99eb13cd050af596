"""docs/cli.md against the real command."""

import re
import subprocess
import sys
from pathlib import Path

import click

from matrix.cli.running import run_command

PAGE = (Path(__file__).parents[2] / "docs/cli.md").read_text()


def test_each_example_prints_what_is_shown(here):
    sessions = "".join(re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL))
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
