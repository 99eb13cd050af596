"""The identities of functions and arguments, which are equal in every run that makes the call."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from matrix.futures.identity.bytecode import hashed, plain
from matrix.futures.identity.encoder import PLAIN, Encoder
from matrix.futures.identity.graph import LARGE_BYTES, DefinitionGraph, Piece, combine
from matrix.futures.identity.guards import Guards
from matrix.futures.identity.rules import rule_for
from matrix.futures.identity.unstable import Unstable
from matrix.futures.identity.wrappers import code_of, qualified_name

__all__ = ["FunctionIdentity", "Identities", "Unstable"]

_MAX_FUNCTIONS = 256
_TOO_DEEP = "a value that is nested too deeply"


class FunctionIdentity(NamedTuple):
    name: bytes
    """The module and qualified name of the user's function, seen through its wrappers."""
    version: bytes
    """Of its code and defaults, and all that it uses from the user's modules and globals."""
    digest: bytes
    """Of those, and the data in its closure, a partial's arguments and a method's object."""


@dataclass(slots=True)
class _KnownFunction:
    function: object
    identity: FunctionIdentity
    guards: Guards
    unguarded: list[Piece]


class Identities:
    """One for each executor. Any thread may use it, and every method may raise Unstable."""

    def __init__(self) -> None:
        self._graph = DefinitionGraph()
        self._functions: dict[int, _KnownFunction] = {}

    def function(self, fn: object) -> FunctionIdentity:
        known = self._functions.get(id(fn))
        try:
            if known and known.guards.hold() and all(map(Piece.is_same_again, known.unguarded)):
                return known.identity
            return self._identify(fn)
        except RecursionError:
            raise Unstable(_TOO_DEEP) from None

    def _identify(self, fn: object) -> FunctionIdentity:
        encoder = Encoder(rule_for)
        encoded = encoder.encode(fn)
        program = self._graph.program(encoder)
        identity = FunctionIdentity(
            qualified_name(fn), self._version(fn), combine(encoded, encoder, program)
        )
        if encoder.guards.are_complete and encoder.size <= LARGE_BYTES:
            encoder.guards.extend(program.guards)
            if len(self._functions) >= _MAX_FUNCTIONS:
                self._functions.clear()
            known = _KnownFunction(fn, identity, encoder.guards, program.unguarded)
            self._functions[id(fn)] = known
        return identity

    def _version(self, fn: object) -> bytes:
        encoder = Encoder(rule_for)
        encoded = b"".join(code_of(encoder, fn))
        return hashed(encoded + self._graph.program(encoder).digest)

    def arguments(
        self, args: tuple[object, ...], kwargs: dict[str, object], futures: dict[Future[Any], int]
    ) -> bytes:
        """Canonical bytes. Each future is added to `futures`, and stands for its number there."""
        if not kwargs and PLAIN.issuperset(map(type, args)):
            return plain(args)
        names = sorted(kwargs)
        try:
            return b"#" + self._digest([*args, *map(kwargs.get, names)], futures) + plain(names)
        except Unstable as error:
            raise self._blame(args, kwargs) or error.at("the arguments") from None

    def _blame(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Unstable | None:
        places = {f"argument {number}": thing for number, thing in enumerate(args, 1)}
        places |= {f"the argument {name!r}": thing for name, thing in kwargs.items()}
        for place, thing in places.items():
            try:
                self._digest([thing], {})
            except Unstable as error:
                return error.at(place)
        return None

    def value(self, thing: object) -> bytes:
        return self._digest([thing], None)

    def _digest(self, things: list[object], futures: dict[Future[Any], int] | None) -> bytes:
        encoder = Encoder(rule_for, futures=futures)
        try:
            encoded = encoder.sequence(b"", things)
            if not encoder.links:
                return hashed(encoded)
            return combine(encoded, encoder, self._graph.program(encoder))
        except RecursionError:
            raise Unstable(_TOO_DEEP) from None
