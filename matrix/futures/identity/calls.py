"""The identities of functions and arguments, which are equal in every run that makes the call."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from matrix.futures.identity.bytecode import hashed, plain
from matrix.futures.identity.encoder import PLAIN, Encoder
from matrix.futures.identity.environment import is_lasting_variable
from matrix.futures.identity.graph import LARGE_BYTES, Definition, DefinitionGraph, remember
from matrix.futures.identity.guards import Guards
from matrix.futures.identity.rules import rule_for
from matrix.futures.identity.unstable import Unstable
from matrix.futures.identity.wrappers import code_of, qualified_name
from matrix.futures.script.inherited import Inherited

__all__ = ["FunctionIdentity", "Identities", "Unstable", "is_lasting_variable"]

_MAX_FUNCTIONS = 256
_TOO_DEEP = "a value that is nested too deeply"


class FunctionIdentity(NamedTuple):
    name: bytes
    """The module and qualified name of the user's function, seen through its wrappers."""
    version: bytes
    """A hash of its code, its defaults, and all that it uses of the user's modules and globals."""
    digest: bytes
    """The same, with its closure, a partial's arguments, a method's object and the environment."""


@dataclass(slots=True)
class _KnownFunction:
    function: object
    identity: FunctionIdentity
    guards: Guards
    unguarded: list[Definition]

    def is_current(self) -> bool:
        return self.guards.hold() and (
            not self.unguarded or all(map(Definition.is_same_again, self.unguarded))
        )


class Identities:
    """One for each executor. Any thread may use it, and every method may raise Unstable."""

    def __init__(self, inherited: Inherited | None = None) -> None:
        self._graph = DefinitionGraph(inherited or Inherited())
        self._functions: dict[int, _KnownFunction] = {}

    def function(self, fn: object) -> FunctionIdentity:
        known = self._functions.get(id(fn))
        try:
            if known is not None and known.is_current():
                return known.identity
            return self._identify(fn)
        except RecursionError:
            raise Unstable(_TOO_DEEP) from None

    def _identify(self, fn: object) -> FunctionIdentity:
        whole, code = Encoder(rule_for), Encoder(rule_for)
        encoded, layers = whole.encode(fn), b"".join(code_of(code, fn))
        program = self._graph.program(whole)
        used = program if list(code.links) == list(whole.links) else self._graph.program(code)
        version, digest = hashed(layers + used.digest), program.identity(encoded, whole)
        identity = FunctionIdentity(qualified_name(fn), version, digest)
        if whole.guards.are_complete and whole.size <= LARGE_BYTES and not program.is_large:
            whole.guards.extend(program.guards)
            known = _KnownFunction(fn, identity, whole.guards, program.unguarded)
            remember(self._functions, id(fn), known, _MAX_FUNCTIONS)
        return identity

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
            return self._graph.program(encoder).identity(encoded, encoder)
        except RecursionError:
            raise Unstable(_TOO_DEEP) from None
