"""Why a store cannot be used."""

import errno

NO_SPACE = (errno.ENOSPC, errno.EDQUOT)


class StoreError(Exception):
    """The store is locked, closed, damaged, of another format, or cannot be written."""


class StoreFull(StoreError):
    """The disk or the quota is full. Nothing is lost, and the store can be opened again."""


class MissingEngine(StoreError):
    """This Python lacks the store's engine. The store itself may be intact."""


class Damage(Exception):
    """An engine's own check failed. `Store` adds which store it was."""


def lack_of_space(error: BaseException | None) -> str | None:
    """The system's words for it, if that is what the error is."""
    if isinstance(error, StoreFull):
        error = error.__cause__
    return error.strerror if isinstance(error, OSError) and error.errno in NO_SPACE else None
