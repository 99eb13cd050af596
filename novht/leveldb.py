"""The engine on LevelDB, through plyvel."""

import os
import shutil
import tempfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import ClassVar, Self

import plyvel

from novht import files
from novht.engines import Change
from novht.errors import Damage

_OPEN_FILES = 74
"""LevelDB's minimum. LevelDB maps each open table, of 2 MB, into memory."""
_TABLE_BYTES = 2 << 20


class LevelDB:
    FORMAT: ClassVar[int] = 1
    FAILURES: ClassVar[tuple[type[Exception], ...]] = (plyvel.Error, RuntimeError)
    """plyvel raises RuntimeError once the store is closed."""
    DROPS_LOG_AFTER_DAMAGE: ClassVar[bool] = False

    def __init__(self, db: plyvel.DB) -> None:
        self._db = db

    @classmethod
    def open(cls, directory: Path, *, is_filling: bool) -> Self:
        # Without its CURRENT file, LevelDB would begin a new store and delete the old tables.
        if files.is_leveldb(directory) and not (directory / files.CURRENT).exists():
            raise Damage("its CURRENT file is missing")
        # With no filter, a get reads a block at every level, which may contain a large value.
        # Compression would be repeated at each compaction, and be most of its cost.
        db = plyvel.DB(
            os.fsencode(directory),
            create_if_missing=True,
            paranoid_checks=True,
            compression=None,
            bloom_filter_bits=10,
            max_open_files=_OPEN_FILES,
            write_buffer_size=_TABLE_BYTES if is_filling else None,
        )
        return cls(db)

    @classmethod
    @contextmanager
    def snapshot(cls, directory: Path) -> Iterator[Self]:
        """LevelDB locks and writes to whatever it opens, so this opens a scratch copy."""
        with tempfile.TemporaryDirectory(prefix="novht-") as scratch:
            _mirror(directory, Path(scratch))
            with closing(cls.open(Path(scratch), is_filling=False)) as engine:
                yield engine

    def get(self, key: bytes) -> bytes | None:
        value: bytes | None = self._db.get(key, verify_checksums=True)
        return value

    def scan(self, prefix: bytes, start: bytes) -> Generator[tuple[bytes, bytes], None, None]:
        with self._db.iterator(prefix=prefix, verify_checksums=True) as items:
            if start > prefix:
                items.seek(start)
            yield from items

    def write(self, changes: Sequence[Change]) -> None:
        batch = self._db.write_batch(sync=True)
        for key, value in changes:
            if value is None:
                batch.delete(key)
            else:
                batch.put(key, value)
        batch.write()

    def fill(self, items: Iterable[tuple[bytes, bytes]]) -> None:
        """Keys that come in order fill tables that do not overlap, and so need no compaction."""
        for key, value in items:
            self._db.put(key, value)

    def end_filling(self) -> None:
        # This range is empty, but LevelDB first moves all its logs into synced tables.
        self._db.compact_range(start=b"\x02", stop=b"\x03")

    def compact(self) -> None:
        self._db.compact_range(start=b"\x00", stop=b"\x02")

    def close(self) -> None:
        self._db.close()


def _mirror(source: Path, scratch: Path) -> None:
    """Fill `scratch` with links to the tables, which never change, and copies of the rest."""
    shutil.copyfile(source / files.CURRENT, scratch / files.CURRENT)
    for file in source.iterdir():
        if file.suffix == ".ldb":
            # LevelDB also reads tables named .sst, but writes only .ldb. Under its own name, the
            # link to a table that a crash left unfinished would be written through.
            (scratch / file.name).with_suffix(".sst").symlink_to(file)
        elif file.suffix == ".log" or file.name.startswith("MANIFEST"):
            shutil.copyfile(file, scratch / file.name)
