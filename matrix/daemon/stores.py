"""A node's store in the cluster directory: its format, and moving it to the node's own disk."""

import shutil
import tempfile
from pathlib import Path

from matrix.daemon.files import save, sync
from novht.engines import for_new_store


def declare_format(cluster_dir: Path) -> None:
    """Raise the directory's format to that of the stores which this process would create.

    Call this before creating one. A release that cannot read a store takes it for lost, and
    `--accept-loss` would delete it, so that release must refuse the whole directory.
    """
    file, needed = cluster_dir / "format", for_new_store().FORMAT
    if int(file.read_bytes()) < needed:
        save(file, b"%d\n" % needed, durable=True)


def take_out(store: Path, disk: Path) -> None:
    """Move the store to the node's own disk, and leave a symbolic link in its place."""
    disk.mkdir(parents=True, exist_ok=True)
    local = Path(tempfile.mkdtemp(dir=disk, prefix=f"matrix-{store.name}-"))
    if store.exists():
        _copy(store, local)
        # No stale copy stays behind: if this disk is lost, that must show.
        shutil.rmtree(store)
    store.symlink_to(local)
    sync(store.parent)


def put_back(store: Path) -> None:
    """Undo `take_out`, if that was done. The store must be closed."""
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
