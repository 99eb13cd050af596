"""What is shipped agrees with what is declared and documented."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
EXAMPLES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/libraries.md").read_text(), re.DOTALL)


def imported_by(package):
    for file in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module.partition(".")[0]


@pytest.mark.slow
def test_the_dependencies_are_exactly_what_the_source_imports():
    imported = {name for package in PACKAGES for name in imported_by(package)}
    # These two have no wheel for some Pythons, and are then not installed.
    distributions = {"plyvel": ["plyvel"], "ortools": ["ortools"], **packages_distributions()}
    needed = {distributions[name][0] for name in imported - {*PACKAGES, *sys.stdlib_module_names}}
    project = PYPROJECT["project"]
    extras = project["optional-dependencies"]
    declared = [*project["dependencies"], *extras["dask"], *extras["joblib"], *extras["plan"]]
    assert needed == {line.partition(">=")[0] for line in declared}


@pytest.mark.parametrize("package", ["novht", "zht"])
def test_the_documented_example_runs(package, tmp_path):
    (example,) = [code for code in EXAMPLES if f"import {package}\n" in code]
    run = subprocess.run([sys.executable, "-c", example], cwd=tmp_path, capture_output=True)
    assert (run.returncode, run.stderr) == (0, b"")
