"""What is shipped agrees with what is declared and documented."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from itertools import chain
from pathlib import Path

import pytest

import matrix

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
    for_users = [extras[name] for name in extras.keys() - {"test", "lint", "bench"}]
    declared = [line.partition(">=")[0] for line in chain(project["dependencies"], *for_users)]
    # Snakemake imports its plugins, which import only its interface packages.
    assert {name.replace("_", "-") for name in needed} | {"snakemake"} == set(declared)


def test_the_integrations_import_only_public_names():
    homes = "matrix/integrations", "hydra_plugins", "snakemake_executor_plugin_matrix"
    files = [file for home in homes for file in (ROOT / home).rglob("*.py")]
    used = {name for file in files for name in names_of_ours(ast.parse(file.read_text()))}
    assert {"matrix.Client", "matrix.Executor"} <= used
    public = {"matrix", *(f"matrix.{name}" for name in matrix.__all__)}
    assert {name for name in used - public if not name.startswith("matrix.integrations")} == set()


def names_of_ours(tree):
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                found = [alias.name for alias in aliases]
            case ast.ImportFrom(module=module, names=aliases):
                found = [f"{module}.{alias.name}" for alias in aliases]
            case ast.Attribute(value=ast.Name(id=module), attr=name):
                found = [f"{module}.{name}"]
            case _:
                found = []
        yield from (name for name in found if name.partition(".")[0] in ("matrix", "novht", "zht"))


def test_the_public_names_import_no_host_tool():
    script = "import sys, matrix.cli.commands.run; from matrix import *; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "matrix.jobs.client" in modules
    assert [name for name in modules if re.search("hydra|parsl|snakemake|submitit", name)] == []


@pytest.mark.parametrize("package", ["novht", "zht"])
def test_the_documented_example_runs(package, tmp_path):
    (example,) = [code for code in EXAMPLES if f"import {package}\n" in code]
    run = subprocess.run([sys.executable, "-c", example], cwd=tmp_path, capture_output=True)
    assert (run.returncode, run.stderr) == (0, b"")
