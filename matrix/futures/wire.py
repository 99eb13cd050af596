"""What an executor and its workers say to each other. Daemons carry it unread.

A *value* is a pickle, or a reference that leads to one. A call's row is its function's name, its
flags, then the values of its function, of its arguments and, if these mention futures, of the list
of those futures' values.
"""

import pickle
from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec import Struct, msgpack

from matrix.model.values import ValueFile

PROTOCOL = 5
ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None)})
"""Immutable, and pickled alike by pickle and by cloudpickle, which is slower to start."""

FROZEN = b"f"
"""Flag: the function refers to nothing mutable, so one copy serves every call."""
SLICE = b"g"
"""Flag: the arguments are a slice of a `map`'s items, and the answer is a `SliceResult`."""


class BlobRef(Struct, frozen=True, array_like=True):
    """A blob in the table. Its name is never reused, so a cached copy is never stale."""

    name: bytes
    size: int


class SegmentRef(Struct, frozen=True, array_like=True):
    """One segment of a value file."""

    file: ValueFile
    number: int


Stored = BlobRef | ValueFile


class Joined(Struct, frozen=True, array_like=True, tag=0):
    """The value that these parts make together. Other values may have some of the same parts."""

    parts: list[bytes | BlobRef | None]
    """None stands for the next of `segments`."""
    segments: list[SegmentRef] = []
    """Those that are no parts are the pickle's out-of-band buffers."""


class InFile(Struct, frozen=True, array_like=True, tag=2):
    """A result in a file of its own, whose segments are the pickle and its out-of-band buffers."""

    file: ValueFile


class ShellCall(Struct, frozen=True, array_like=True):
    """The arguments of `Executor.shell` that its `CompletedProcess` depends on."""

    args: str | list[str]
    check: bool
    text: bool


class ResultRef(Struct, frozen=True, array_like=True, tag=1):
    """Refers to the result of another task of the job."""

    chunk: int
    offset: int
    shell: ShellCall | None = None


class SliceResult(Struct, frozen=True, array_like=True, tag=3):
    """The answer for the first `done` items of a slice. It says this much with no download."""

    done: int
    seconds: float
    size: int
    value: bytes
    """Of a pair: the results up to the first failure, and its `PickledError` or None."""


class Globals(Struct, frozen=True, array_like=True):
    """Globals of the script that are pickled together, as they share objects or form a cycle."""

    names: tuple[str, ...]
    versions: tuple[bytes, ...]
    """One for each name. It changes when the submitter's object does, or one that it is made of."""
    value: bytes
    """Of a tuple of their objects."""
    uses: tuple[str, ...]
    """The other globals that they mention."""


class Scoped(Struct, frozen=True, array_like=True, tag=4):
    """A value, and what the worker must have before it is loaded."""

    value: bytes
    groups: tuple[Globals, ...]
    """Each comes after those that it uses."""
    overlay: tuple[str, ...] = ()
    """Globals that share objects with the value, and so are replaced for this call alone. If there
    are any, the value is of a tuple: their objects, and then the thing itself."""
    imports: bytes | None = None
    """The value of the `Imports` that the script has gained since its `WorkerSetup` was made."""


class Assignment(NamedTuple):
    """Of a module's global, or of an attribute of one of its classes or functions."""

    module: str
    path: tuple[str, ...]
    is_in_place: bool
    """Whether the object that the module has made is to take on the value's contents."""
    value: bytes


class ModuleSource(NamedTuple):
    file: str
    search_path: list[str] | None
    """A package's `__path__`."""
    source: bytes
    """Compressed."""
    code: bytes | None = None
    """Marshalled. It is there if the file had been edited since the module was loaded."""
    assignments: Sequence[Assignment] = ()
    """What the program has changed since it imported the module."""


class Imports(NamedTuple):
    path: list[str]
    modules: dict[str, ModuleSource]


class ScriptSetup(Struct, frozen=True, array_like=True):
    token: bytes
    """Random, so that no worker serves two runs of a script, or outlasts `restart_workers`."""
    argv: list[bytes]
    package: str | None
    module_names: list[str]
    modules: bytes | None
    """The value of the user's modules: a `ModuleSource` by name."""
    definitions: bytes | None
    """A `Scoped` value, for the names that a task looks up in `__main__` and does not mention."""


class WorkerSetup(Struct, frozen=True, array_like=True):
    path: list[bytes]
    initializer: bytes | None
    """The value of the initializer and its arguments."""
    folder: str | None = None
    """Of the job's value files, within the cluster directory. None if the daemons know none."""
    logging: bytes | None = None
    """What the client's logging and warnings would let through."""
    script: ScriptSetup | None = None


Reference = Joined | InFile | ResultRef | SliceResult | Scoped
_decode = msgpack.Decoder(Reference).decode


def reference_in(value: bytes) -> Reference | None:
    return None if value[0] == pickle.PROTO[0] else _decode(value)


def blobs_in(result: bytes) -> list[BlobRef]:
    """Those that a result's value names itself."""
    if (reference := reference_in(result)) is None:
        return []
    if isinstance(reference, SliceResult):
        return blobs_in(reference.value)
    parts = reference.parts if isinstance(reference, Joined) else ()
    return [part for part in parts if isinstance(part, BlobRef)]


inputs: list[object] = []
"""In a worker: the results of the futures among the arguments that are being unpickled."""


def input_at(position: int) -> object:
    """A future is pickled as a call of this."""
    return inputs[position]


def joblib_batch(batch: Callable[[], object]) -> object:
    """As an argument, more of a batch travels with its task than it would as a function."""
    return batch()
