"""A job's folder of value files, on one host."""

import shutil
from contextlib import suppress
from pathlib import Path

from matrix.daemon.files import names_in, sync
from matrix.model.values import ValueFile


def partial_copy(path: Path) -> Path:
    """Where this host's readers gather a file. It has its own name only once it is whole."""
    return path.with_name(f".{path.name}")


def sync_value(path: Path) -> None:
    """Syncs the file, its name, and the names of the folders that may have been made for it."""
    for each in path, *path.parents[:3]:
        sync(each)


def durable_files_in(folder: Path) -> list[ValueFile]:
    """The folder must be a durable job's."""
    files = []
    for name in sorted(names_in(folder)):
        with suppress(FileNotFoundError):
            if not name.startswith("."):
                files.append(ValueFile(name, (folder / name).stat().st_size, is_durable=True))
    return files


def delete_values(folder: Path, files: list[ValueFile] | None) -> None:
    """None is the whole folder. Whatever cannot be deleted is left for the next epoch."""
    if files is None:
        shutil.rmtree(folder, ignore_errors=True)
    for file in files or ():
        try:
            (folder / file.name).unlink()
        except OSError:
            with suppress(OSError):  # A reader may have been killed as it fetched the file.
                partial_copy(folder / file.name).unlink()
