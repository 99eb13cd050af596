"""Keeps a running node's store on its own disk, with a link in its place in the epoch."""

import shutil
import tempfile
from pathlib import Path

from matrix.daemon.files import sync


def take_out(store: Path, disk: Path) -> None:
    disk.mkdir(parents=True, exist_ok=True)
    local = Path(tempfile.mkdtemp(dir=disk, prefix=f"matrix-{store.name}-"))
    if store.exists():
        _copy(store, local)
        # No stale copy stays behind: if this disk is lost, that must show.
        shutil.rmtree(store)
    store.symlink_to(local)
    sync(store.parent)


def put_back(store: Path) -> None:
    """It must be closed. If it never was taken out, nothing happens."""
    if store.is_symlink():
        local, draft = store.readlink(), store.with_suffix(".returning")
        _copy(local, draft)
        store.unlink()
        draft.rename(store)
        sync(store.parent)
        shutil.rmtree(local)


def _copy(source: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    for file in source.iterdir():
        sync(shutil.copyfile(file, target / file.name))
    sync(target)
    sync(target.parent)
