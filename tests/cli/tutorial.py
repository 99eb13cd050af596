"""What docs/tutorial.md tells its reader to save and to type."""

import re
from pathlib import Path
from typing import NamedTuple

LAPTOP, SLURM = (
    (Path(__file__).parents[2] / "docs/tutorial.md").read_text().split("\n## On Slurm\n")
)


class Example(NamedTuple):
    typed: str
    shown: str


def examples(text):
    sessions = "".join(re.findall(r"```console\n(.*?)```", text, re.DOTALL))
    found = re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", sessions)
    assert found
    return [Example(*one) for one in found]


def save_scripts(directory):
    """Each script of the laptop's half names its file in a comment on its first line."""
    for text, name in re.findall(r"```\w+\n(# (\S+)\n.*?)```", LAPTOP, re.DOTALL):
        (directory / name).write_text(text)
