"""Takes an exception apart, and puts it together in another process.

Pickle would call the class with `args`, which suits few `__init__`s, and would lose everything over
one attribute. So no `__init__` is called, and each attribute has a pickle of its own.
"""

import contextlib
import copy
import copyreg
import io
import pickle
import reprlib
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any, NamedTuple

from matrix.futures.errors import RemoteTraceback
from matrix.futures.picklers import ResultPickler
from matrix.futures.wire import PROTOCOL

_LINKS = "__cause__", "__context__", "__suppress_context__"
"""In this order, as setting the first also sets the last."""
_SHOWN_BYTES = 64 * 1024
"""The `repr` of something larger may take long, and is rarely needed."""
_MEMBERS = {"message", "exceptions"}
"""Of a group, which gets them when it is made."""


class PickledPart(NamedTuple):
    pickled: bytes | None
    text: str
    """Stands in for it if it cannot be pickled or unpickled."""


class ExceptionParts(NamedTuple):
    """One exception. Its parts refer to any other by its position in the list of all."""

    classes: list[PickledPart]
    """Its own, and then those that it inherits from."""
    text: str
    whole: bytes | None
    """Its pickle, if its class has its own way to make one."""
    group: tuple[str, list[int]] | None
    args: list[PickledPart]
    fields: dict[str, PickledPart]
    """What is kept outside `__dict__`: slots, and such as `errno`."""
    attributes: dict[str, PickledPart]


def take_apart(error: BaseException) -> list[ExceptionParts]:
    """The first is `error`. The others are those that it leads to."""
    found = _Found()
    found.position_of(error)
    return [found.parts_of(one) for one in found.errors]  # The list grows meanwhile.


def put_together(parts: list[ExceptionParts]) -> tuple[BaseException, list[str]]:
    """The first exception, and in words whatever had to be replaced."""
    assembly = _Assembly(parts)
    for position in range(len(parts)):
        assembly.fill(position)
    return assembly.made(0), assembly.losses


def part_of(thing: object) -> PickledPart:
    """For something that belongs to no exception."""
    return _part(thing, _dump(thing, lambda _: None))


def _part(thing: object, pickled: bytes | None) -> PickledPart:
    is_large = pickled is not None and len(pickled) > _SHOWN_BYTES
    return PickledPart(pickled, _text(object.__repr__ if is_large else _SHORT.repr, thing))


def value_of(part: PickledPart) -> object:
    try:
        return pickle.loads(part.pickled or b"")
    except Exception:
        return part.text


class _Found:
    def __init__(self) -> None:
        self.errors: list[BaseException] = []
        self._positions: dict[int, int] = {}

    def position_of(self, error: BaseException) -> int:
        if id(error) not in self._positions:
            self._positions[id(error)] = len(self.errors)
            self.errors.append(error)
        return self._positions[id(error)]

    def parts_of(self, error: BaseException) -> ExceptionParts:
        classes = [one for one in type(error).__mro__ if issubclass(one, BaseException)]
        named = [
            PickledPart(self._dump(one), f"{one.__module__}:{one.__qualname__}") for one in classes
        ]
        links = {name: getattr(error, name) for name in _LINKS}
        if isinstance(error.__cause__, RemoteTraceback):
            # The new traceback has its text. To keep both would double that at each nested task.
            links["__cause__"] = error.__cause__.__cause__
        fields = {name: self._part(link) for name, link in links.items()}
        group = None
        if isinstance(error, BaseExceptionGroup):
            group = error.message, list(map(self.position_of, error.exceptions))
        if whole := _pickles_itself(error) and self._dump(error, is_whole=True):
            args, attributes = [], {"__notes__": error.__notes__} if _has_notes(error) else {}
        else:
            fields |= {name: self._part(thing) for name, thing in _fields_of(error)}
            args, attributes = list(map(self._part, error.args)), vars(error)
        own = {name: self._part(thing) for name, thing in attributes.items()}
        return ExceptionParts(named, _text(str, error), whole or None, group, args, fields, own)

    def _part(self, thing: object) -> PickledPart:
        return _part(thing, self._dump(thing))

    def _dump(self, thing: object, *, is_whole: bool = False) -> bytes | None:
        def position_of(one: object) -> int | None:
            is_other = isinstance(one, BaseException) and not (is_whole and one is thing)
            return self.position_of(one) if is_other else None  # type: ignore[arg-type]

        return _dump(thing, position_of)


def _dump(thing: object, position_of: Callable[[object], int | None]) -> bytes | None:
    try:
        _PartPickler(file := io.BytesIO(), position_of).dump(thing)
    except Exception:
        return None
    return file.getvalue()


class _PartPickler(ResultPickler):
    def __init__(self, file: io.BytesIO, position_of: Callable[[object], int | None]) -> None:
        self._position_of = position_of
        super().__init__(file, PROTOCOL)

    def persistent_id(self, thing: object) -> int | None:
        return self._position_of(thing)


class _PartUnpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, made: Callable[[int], BaseException]) -> None:
        self._made = made
        super().__init__(io.BytesIO(pickled))

    def persistent_load(self, position: int) -> BaseException:
        return self._made(position)


class _Assembly:
    def __init__(self, parts: list[ExceptionParts]) -> None:
        self._parts = parts
        self._made: dict[int, BaseException] = {}
        self.losses: list[str] = []

    def made(self, position: int) -> BaseException:
        """It may lack its attributes so far, as those may lead back to it."""
        if position not in self._made:
            self._made[position] = self._make(self._parts[position])
        return self._made[position]

    def fill(self, position: int) -> None:
        error, parts = self.made(position), self._parts[position]
        if parts.whole is None:
            args = tuple([self._value(error, "argument", part) for part in parts.args])
            with contextlib.suppress(AttributeError):
                BaseException.__setattr__(error, "args", args)
        for name, part in parts.fields.items():
            with contextlib.suppress(Exception):  # Its class may have made it read-only.
                BaseException.__setattr__(error, name, self._value(error, name, part))
        for name, part in parts.attributes.items():
            vars(error)[name] = self._value(error, name, part)

    def _make(self, parts: ExceptionParts) -> BaseException:
        if parts.whole is not None:
            with contextlib.suppress(Exception):
                if isinstance(error := self._load(parts.whole), BaseException):
                    return error
        args = (parts.group[0], list(map(self.made, parts.group[1]))) if parts.group else ()
        own = parts.classes[0]
        for part in parts.classes:
            with contextlib.suppress(Exception):
                cls = self._load(part.pickled)
                if part is own and parts.whole is None:
                    return _blank(cls, args)
                error = _blank(_stand_in(own.text, cls, parts.text), args)
                self.losses.append(f"{own.text} cannot be unpickled here: this is a {part.text}")
                return error
        raise AssertionError("BaseException is among the classes")

    def _value(self, error: BaseException, name: str, part: PickledPart) -> object:
        try:
            return self._load(part.pickled)
        except Exception:
            title = type(error).__name__
            self.losses.append(f"{title}'s {name} cannot be pickled, so it is text: {part.text}")
            return part.text

    def _load(self, pickled: bytes | None) -> Any:
        return _PartUnpickler(pickled or b"", self.made).load()


_SHORT = reprlib.Repr()
_SHORT.maxother = _SHORT.maxstring = 200


def _text(show: Callable[[Any], str], thing: object) -> str:
    try:
        return show(thing)
    except Exception:
        return object.__repr__(thing)


def _has_notes(error: BaseException) -> bool:
    return "__notes__" in vars(error)


def _pickles_itself(error: BaseException) -> bool:
    """Whether its class says how it is pickled, in a way that works."""
    cls = type(error)
    own = (vars(one) for one in cls.__mro__ if one.__module__ != "builtins")
    hooks = {"__reduce__", "__reduce_ex__", "__setstate__"}
    # Dask has tblib register a reducer for every class, which loses such fields as `code`.
    reducer = copyreg.dispatch_table.get(cls)
    is_registered = reducer and "tblib" not in str(getattr(reducer, "__module__", ""))
    if not is_registered and all(map(hooks.isdisjoint, own)):
        return False
    try:
        return isinstance(copy.copy(error), BaseException)
    except Exception:
        return False


def _fields_of(error: BaseException) -> Iterator[tuple[str, object]]:
    if isinstance(error, OSError) and hasattr(error, "characters_written"):
        yield "characters_written", error.characters_written
    for cls in type(error).__mro__:
        for name, field in vars(cls).items():
            if type(field) is not MemberDescriptorType or not hasattr(error, name):
                continue
            thing = getattr(error, name)
            # A built-in field that is unset reads as None, but prints otherwise. `obj` may be huge.
            is_built_in = cls.__module__ == "builtins"
            if not is_built_in or not (thing is None or name in ("obj", *_MEMBERS, *_LINKS)):
                yield name, thing


def _blank(cls: type[BaseException], args: tuple[object, ...]) -> BaseException:
    """Only a `__new__` that is written in C is called."""
    makers: Iterator[Any] = (one.__new__ for one in cls.__mro__ if "__new__" in vars(one))
    for make in makers:
        if isinstance(make, BuiltinFunctionType):
            with contextlib.suppress(TypeError):  # Of several bases, only one has its layout.
                error: BaseException = make(cls, *args)
                return error
    raise TypeError(f"{cls} cannot be made without its arguments")


def _stand_in(title: str, base: type[BaseException], text: str) -> type[BaseException]:
    module, _, qualified = title.partition(":")
    body = {"__module__": module, "__qualname__": qualified, "__str__": lambda self: text}
    return type(qualified.rpartition(".")[2], (base,), body)
