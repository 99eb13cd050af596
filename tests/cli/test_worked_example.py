"""The chained jobs of docs/ordering.md, as they stand on the page."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "ordering.md").read_text()


@pytest.mark.slow
def test_organise_archive_and_process_print_what_is_shown(here):
    for text, name in re.findall(r"```sh\n(# (\S+)\n.*?)```", PAGE, re.DOTALL):
        (here.cwd / name).write_text(text)
    [session] = re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL)
    typed = re.findall(r"(?m)^\$ (.*)", session)
    script = "\n".join([f'matrix() {{ {sys.executable} -m matrix "$@"; }}', *typed])
    said = subprocess.check_output(
        ["bash", "-ec", script], cwd=here.cwd, env=here.env, stdin=subprocess.DEVNULL, text=True
    )
    assert said == re.sub(r"(?m)^\$ .*\n", "", session)
