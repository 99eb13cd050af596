"""Chooses a store's engine. Each is imported only when needed, as a Python may lack either."""

import shlex
import sys
from pathlib import Path

from novht import files
from novht.engine import Engine
from novht.errors import MissingEngine


def for_new_store() -> type[Engine]:
    try:
        return _leveldb("a new store")
    except MissingEngine:
        return _sqlite("without plyvel, a new store")


def of_store(directory: Path) -> type[Engine] | None:
    """The engine that wrote it, or None if the directory holds no store."""
    if files.is_sqlite(directory):
        return _sqlite(f"the store {directory}")
    if files.is_leveldb(directory):
        return _leveldb(f"the store {directory}")
    return None


def _leveldb(store: str) -> type[Engine]:
    try:
        from novht.leveldb import LevelDB
    except ImportError as error:
        raise MissingEngine(
            f"{store} needs LevelDB, and this Python cannot import plyvel ({error}). Install it:\n"
            f"  {shlex.quote(sys.executable)} -m pip install plyvel\n"
            "Past Python 3.12, or off x86-64, plyvel has no wheel: first install g++, the Python "
            "headers and libleveldb-dev (leveldb-devel on RHEL)."
        ) from error
    return LevelDB


def _sqlite(store: str) -> type[Engine]:
    try:
        from novht.sqlite.database import SQLite
    except ImportError as error:
        raise MissingEngine(
            f"{store} needs SQLite, and this Python cannot import sqlite3 ({error}). Use a Python "
            "that has it, or install libsqlite3-dev (sqlite-devel on RHEL) and rebuild this one."
        ) from error
    return SQLite
