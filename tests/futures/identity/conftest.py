import importlib
import os
import subprocess
import sys
from textwrap import dedent

import pytest


class Project:
    """A folder with a user's modules."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, **modules):
        """A name with `__` in it is a path: `package__module`, or `package__` for its __init__."""
        for name, source in modules.items():
            path = self.folder / (
                name.replace("__", "/") + "__init__" * name.endswith("__") + ".py"
            )
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(dedent(source))

    def forget(self):
        for name, module in list(sys.modules.items()):
            where = vars(module).get("__file__") or vars(module).get("__path__")
            if str(self.folder) in str(where):
                del sys.modules[name]
        importlib.invalidate_caches()

    def load(self, script, **modules):
        """Runs a script here as if in a new interpreter, and returns its globals."""
        self.write(**modules)
        self.forget()
        scope = {"__name__": "__main__"}
        exec(dedent(script), scope)
        return scope

    def python(self, *arguments, seed, **variables):
        """The lines that a real interpreter prints."""
        env = {**os.environ, "PYTHONHASHSEED": str(seed), **variables}
        command = [sys.executable, "-B", *arguments]
        done = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    project = Project(tmp_path)
    yield project
    project.forget()
