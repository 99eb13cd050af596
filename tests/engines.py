"""Chooses novht's engine as a user does: by whether plyvel can be imported."""

import os
import sys
from importlib.util import find_spec

import pytest

HAS_PLYVEL = find_spec("plyvel") is not None
needs_plyvel = pytest.mark.skipif(not HAS_PLYVEL, reason="plyvel is not installed")


def without(module, scratch):
    """The variable that hides a module from a new process."""
    (hiding := scratch / f"without-{module}").mkdir(exist_ok=True)
    (hiding / f"{module}.py").write_text(f"raise ImportError('No module named {module}')")
    paths = filter(None, [str(hiding), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(paths)}


def hide_plyvel(monkeypatch, scratch):
    """From this process and its children."""
    monkeypatch.setenv("PYTHONPATH", without("plyvel", scratch)["PYTHONPATH"])
    monkeypatch.setitem(sys.modules, "plyvel", None)
    monkeypatch.delitem(sys.modules, "novht.leveldb", raising=False)
