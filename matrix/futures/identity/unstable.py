"""What has no value that outlasts its process."""

_STATELESS = {
    *("_thread.lock", "_thread.RLock", "_thread._local", "multiprocessing.synchronize.SemLock"),
    *("threading.Barrier", "threading.Condition", "threading.Event", "threading.Semaphore"),
    *("concurrent.futures._base.Executor", "multiprocessing.pool.Pool", "logging.Handler"),
}
_HANDLES = _STATELESS | {
    *("_io.TextIOWrapper", "threading.Thread", "multiprocessing.connection._ConnectionBase"),
    *("multiprocessing.managers.BaseProxy", "multiprocessing.shared_memory.ShareableList"),
    "multiprocessing.shared_memory.SharedMemory",
}


class Unstable(Exception):
    """Something has no identity that another run could recognise. The text names it."""

    def __init__(self, what: str, cause: str = "") -> None:
        super().__init__(what)
        self.cause = cause or what
        """The innermost thing at fault."""

    @classmethod
    def of(cls, thing: object) -> "Unstable":
        kind = type(thing)
        if kind is object:
            return cls("a bare object()")
        name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
        return cls(f"{'an' if name[0] in 'aeiou' else 'a'} {name}")

    def inside(self, thing: object) -> "Unstable":
        holder = f"an object of class {type(thing).__name__}"
        return Unstable(f"{holder}, in which there is {self.cause}", self.cause)

    def at(self, place: str) -> "Unstable":
        return Unstable(f"{place} ({self})", self.cause)


def base_names(kind: type) -> list[str]:
    """Lets a table name classes without importing their modules."""
    return [f"{base.__module__}.{base.__name__}" for base in kind.__mro__]


def is_handle(kind: type) -> bool:
    """Whether its instances stand for something outside them, even if they can be pickled."""
    return kind is object or not _HANDLES.isdisjoint(base_names(kind))


def is_stateless(kind: type) -> bool:
    """Whether it is a handle on which no result depends, however it was made."""
    return kind is object or not _STATELESS.isdisjoint(base_names(kind))
