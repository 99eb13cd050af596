"""The engine on LevelDB, through plyvel."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import ClassVar, Self

import plyvel

from novht import files, locks, manifest, scratch
from novht.engines import Change
from novht.errors import NO_SPACE, Damage

_OPEN_FILES = 74
"""LevelDB's minimum. LevelDB maps each open table, of 2 MB, into memory."""
_TABLE_BYTES = 2 << 20
_LINKS_AT_ONCE = 16


class LevelDB:
    FORMAT: ClassVar[int] = 1
    FAILURES: ClassVar[tuple[type[Exception], ...]] = (plyvel.Error, RuntimeError)
    """plyvel raises RuntimeError once the store is closed."""
    DROPS_LOG_AFTER_DAMAGE: ClassVar[bool] = False

    def __init__(self, db: plyvel.DB) -> None:
        self._db = db
        self._scans: set[object] = set()
        self._may_have_old_tables = False

    @classmethod
    def open(cls, directory: Path, *, is_filling: bool, has_locks: bool = True) -> Self:
        # Without its CURRENT file, LevelDB would begin a new store and delete the old tables.
        if not (directory / files.CURRENT).exists() and files.is_leveldb(os.listdir(directory)):
            raise Damage("its CURRENT file is missing")
        with nullcontext() if has_locks else locks.diverted(directory):
            try:
                return cls(_open(directory, is_filling=is_filling))
            except OSError as error:
                if not _remove_unfinished(directory, error):
                    raise
            try:
                return cls(_open(directory, is_filling=is_filling))
            except OSError as error:
                _remove_unfinished(directory, error)
                raise

    @classmethod
    def clone(cls, source: Path, target: Path) -> None:
        with ThreadPoolExecutor(_LINKS_AT_ONCE) as threads:
            links: list[Future[None]] = []
            _mirror(source, target, lambda *paths: links.append(threads.submit(_link, *paths)))
        for link in links:
            link.result()

    @classmethod
    def snapshot(cls, directory: Path) -> AbstractContextManager[Self]:
        """LevelDB locks and writes to whatever it opens, so this opens a scratch copy."""

        def open_mirror(mirror: Path) -> closing[Self]:
            _mirror(directory, mirror, os.symlink)
            return closing(cls.open(mirror, is_filling=False, has_locks=False))

        return scratch.wherever_it_fits(open_mirror)

    def get(self, key: bytes) -> bytes | None:
        value: bytes | None = self._db.get(key, verify_checksums=True)
        return value

    def scan(self, prefix: bytes, start: bytes) -> Generator[tuple[bytes, bytes], None, None]:
        # plyvel's other iterator takes a last table that it cannot read for the end of the store.
        with self._scanning(), closing(self._db.raw_iterator(verify_checksums=True)) as items:
            items.seek(max(prefix, start))
            while items.valid() and (key := items.key()).startswith(prefix):
                yield key, items.value()
                items.next()

    def write(self, changes: Sequence[Change]) -> None:
        batch = self._db.write_batch(sync=True)
        for key, value in changes:
            if value is None:
                batch.delete(key)
            else:
                batch.put(key, value)
        with _naming_lack_of_space():
            batch.write()

    def fill(self, items: Iterable[tuple[bytes, bytes]]) -> None:
        """Keys that come in order fill tables that do not overlap, and so need no compaction."""
        with _naming_lack_of_space():
            for key, value in items:
                self._db.put(key, value)

    def end_filling(self) -> None:
        self._flush()

    def compact(self) -> None:
        """A scan in progress keeps the old tables, and only a later flush deletes them."""
        self._db.compact_range(start=b"\x00", stop=b"\x02")
        self._may_have_old_tables = bool(self._scans)
        self._flush()

    def close(self) -> None:
        if self._may_have_old_tables and not self._db.closed:
            self._flush()
        self._db.close()

    @contextmanager
    def _scanning(self) -> Iterator[None]:
        self._scans.add(scan := object())
        try:
            yield
        finally:
            self._scans.remove(scan)

    def _flush(self) -> None:
        """Move all logs into synced tables, and delete the tables that nothing reads any more."""
        # This range is empty, but LevelDB flushes before it compacts any.
        self._db.compact_range(start=b"\x02", stop=b"\x03")


def _open(directory: Path, *, is_filling: bool) -> plyvel.DB:
    # With no filter, a get reads a block at every level, which may contain a large value.
    # Compression would be repeated at each compaction, and be most of its cost.
    with _naming_lack_of_space():
        return plyvel.DB(
            os.fsencode(directory),
            create_if_missing=True,
            paranoid_checks=True,
            compression=None,
            bloom_filter_bits=10,
            max_open_files=_OPEN_FILES,
            write_buffer_size=_TABLE_BYTES if is_filling else None,
        )


@contextmanager
def _naming_lack_of_space() -> Iterator[None]:
    """LevelDB gives no error number, but ends its message with the system's text for it."""
    try:
        yield
    except plyvel.IOError as error:
        for number in NO_SPACE:
            if os.fsdecode(error.args[0]).endswith(f": {os.strerror(number)}"):
                raise OSError(number, os.strerror(number)) from error
        raise


def _current_manifest(directory: Path) -> Path:
    name = os.fsdecode((directory / files.CURRENT).read_bytes()).removesuffix("\n")
    if not (name.startswith(files.MANIFEST) and name.removeprefix(files.MANIFEST).isdecimal()):
        raise Damage("its CURRENT file names no manifest")
    return directory / name


def _remove_unfinished(directory: Path, open_error: OSError) -> int:
    """Delete what opens and compactions that ran out of space have left. Returns its size.

    LevelDB does so only after an open has succeeded, which may need that very space.
    """
    # Only an open that got as far as writing has checked the manifest.
    if open_error.errno not in NO_SPACE:
        return 0
    freed = 0
    with suppress(OSError, ValueError):
        tables = manifest.tables_in(_current_manifest(directory).read_bytes())
        for file in directory.iterdir():
            if file.stem.isdecimal() and (
                (file.suffix == ".ldb" and int(file.stem) not in tables)
                or (file.suffix == ".log" and file.stat().st_size == 0)
            ):
                freed += file.stat().st_size
                file.unlink()
    return freed


def _mirror(source: Path, target: Path, link: Callable[[Path, Path], None]) -> None:
    """Link a store's files into `target`.

    LevelDB never changes a finished table. On opening, it replaces the manifest, the logs and
    CURRENT by new files. So nothing is written through a link.
    """
    for file in (_current_manifest(source), source / files.CURRENT):
        link(file, target / file.name)
    names = set(os.listdir(source))
    for file in map(Path, names):
        if file.suffix == ".log":
            link(source / file, target / file)
        elif file.suffix == ".ldb" or (file.suffix == ".sst" and f"{file.stem}.ldb" not in names):
            # LevelDB also reads tables named .sst, but writes only .ldb. Under its own name, the
            # link to a table that a crash left unfinished would be written through.
            link(source / file, target / file.with_suffix(".sst"))


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # The two are on different file systems, or on one that has no links.
        files.copy(source, target)
