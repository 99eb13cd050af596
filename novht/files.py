"""A store's directory, handled without LevelDB."""

import contextlib
import shutil
from pathlib import Path

_FLOOR = "FLOOR"


def has_data(directory: Path) -> bool:
    return any(
        file.suffix in (".ldb", ".log") and file.stem.isdigit() for file in directory.iterdir()
    )


def read_floor(directory: Path) -> int:
    """The number of a commit that the store is known to have reached, or -1."""
    try:
        return int((directory / _FLOOR).read_bytes())
    except (FileNotFoundError, ValueError):
        return -1


def write_floor(directory: Path, commit: int) -> None:
    """It needs no sync and may fail: an old, torn or missing floor is only a lower one."""
    with contextlib.suppress(OSError):
        (directory / _FLOOR).write_bytes(b"%d" % commit)


def mirror(source: Path, scratch: Path) -> None:
    """Fill `scratch` with links to the tables, which never change, and copies of the rest."""
    write_floor(scratch, read_floor(source))
    shutil.copyfile(source / "CURRENT", scratch / "CURRENT")
    for file in source.iterdir():
        if file.suffix == ".ldb":
            # LevelDB also reads tables named .sst, but writes only .ldb. Under its own name, the
            # link to a table that a crash left unfinished would be written through.
            (scratch / file.name).with_suffix(".sst").symlink_to(file)
        elif file.suffix == ".log" or file.name.startswith("MANIFEST"):
            shutil.copyfile(file, scratch / file.name)
