"""What is sent to workers as source is what an identity takes for the user's code."""

import sys
from importlib import import_module

import pytest

from matrix.futures.identity.modules import library_version
from matrix.futures.script.modules import UserModules


@pytest.mark.parametrize(
    ("folder", "link", "is_own"),
    [
        ("project", None, True),
        ("site-packages", None, False),
        ("dist-packages", None, False),
        ("project", "site-packages", True),
        ("store/site-packages", "site-packages", False),
        ("wheel", "site-packages", False),
    ],
)
def test_a_module_is_sent_or_else_has_a_version(tmp_path, monkeypatch, folder, link, is_own):
    (package := tmp_path / folder / "some_package").mkdir(parents=True)
    (package / "__init__.py").write_text("x = 1")
    if not is_own:
        (tmp_path / folder / "some_package-1.0.dist-info").mkdir()
    if link:
        (tmp_path / link).mkdir()
        (tmp_path / link / package.name).symlink_to(package)
    monkeypatch.syspath_prepend(tmp_path / (link or folder))
    import_module(package.name)
    try:
        (modules := UserModules()).update()
        assert (package.name in modules.sources) == is_own
        assert (library_version(package.name) is None) == is_own
    finally:
        del sys.modules[package.name]
