"""Why a store cannot be used."""


class StoreError(Exception):
    """The store is locked, closed, damaged, of another format, or cannot be written."""
