"""Follows links to all of the user's program that a value uses, and remembers what it found."""

from typing import TypeVar

from matrix.futures.identity.bytecode import hashed, plain
from matrix.futures.identity.definitions import encode_link
from matrix.futures.identity.encoder import Encoder
from matrix.futures.identity.environment import encode_variables
from matrix.futures.identity.guards import Guards
from matrix.futures.identity.links import AnyLink, GlobalLink
from matrix.futures.identity.rules import rule_for
from matrix.futures.script.inherited import Inherited

LARGE_BYTES = 256 * 1024
"""Remembering a value keeps it alive, so a larger one is remembered only if a module holds it."""
_MAX_DEFINITIONS, _MAX_PROGRAMS = 16384, 256

K = TypeVar("K")
V = TypeVar("V")


class Definition:
    """What one link stands for."""

    def __init__(self, link: AnyLink, inherited: Inherited) -> None:
        encoder = Encoder(rule_for, link.provider, inherited=inherited)
        self.link, self._inherited = link, inherited
        encoder.guards.attribute(inherited, "version")
        self.encoded = encode_link(encoder, link)
        if source := inherited.edited.get(link.provider or ""):
            self.encoded += hashed(source)
        self.links = {key: target for key, (_, target) in encoder.links.items()}
        self.mutables = encoder.mutables
        self.guards = encoder.guards
        self.variables = encoder.variables
        self.reads_environment = encoder.reads_environment
        self.is_large = encoder.size > LARGE_BYTES
        if self.is_large and link.provider and isinstance(link, GlobalLink):
            # A worker has its own copy, so a change inside ours is not worth looking for.
            self.is_large = False
            self.guards = Guards()
            self.guards.entry(link.scope, link.name)
            self.guards.attribute(inherited, "version")

    def is_same_again(self) -> bool:
        again = Definition(self.link, self._inherited)
        return again.encoded == self.encoded and list(again.links) == list(self.links)


class Program:
    """All the definitions that some links lead to, in the order in which they were reached."""

    def __init__(self, definitions: list[Definition], inherited: Inherited) -> None:
        self._definitions = definitions
        """They keep alive the objects whose addresses are in keys."""
        self.is_large = any(definition.is_large for definition in definitions)
        self.unguarded = [one for one in definitions if not one.guards.are_complete]
        self.guards = Guards()
        for definition in definitions:
            if definition.guards.are_complete:
                self.guards.extend(definition.guards)
        addresses = dict.fromkeys(address for one in definitions for address in one.mutables)
        self._numbers = {address: number for number, address in enumerate(addresses)}
        self.digest = self._digest()
        self._environment = encode_variables(self._variables(), self.guards, inherited)

    def _digest(self) -> bytes:
        definitions = self._definitions
        positions = {one.link.key(): at for at, one in enumerate(definitions)}
        targets = [[positions[key] for key in one.links] for one in definitions]
        aliases = [[self._numbers[address] for address in one.mutables] for one in definitions]
        return hashed(plain([[one.encoded for one in definitions], targets, aliases]))

    def _variables(self) -> set[str]:
        """One function may name the variable that another reads."""
        if not any(definition.reads_environment for definition in self._definitions):
            return set()
        return {name for definition in self._definitions for name in definition.variables}

    def is_current(self) -> bool:
        return self.guards.hold() and all(map(Definition.is_same_again, self.unguarded))

    def identity(self, encoded: bytes, encoder: Encoder) -> bytes:
        """The hash of a value that links to this program, and may share mutable objects with it."""
        shared = encoder.mutables.keys() & self._numbers.keys()
        aliases = sorted([(encoder.mutables[at][0], self._numbers[at]) for at in shared])
        return hashed(encoded + self.digest + self._environment + plain(aliases))


class DefinitionGraph:
    """Needs no lock: an entry is complete when it is stored, and is checked at every use."""

    def __init__(self, inherited: Inherited) -> None:
        self._inherited = inherited
        self._definitions: dict[object, Definition] = {}
        self._programs: dict[object, Program] = {}

    def program(self, encoder: Encoder) -> Program:
        """All that the links lead to which this encoder has met."""
        key = tuple(encoder.links)
        program = self._programs.get(key)
        if program is None or not program.is_current():
            self._programs.pop(key, None)
            program = Program(
                self._follow([link for _, link in encoder.links.values()]), self._inherited
            )
            if not program.is_large:
                remember(self._programs, key, program, _MAX_PROGRAMS)
        return program

    def _follow(self, queue: list[AnyLink]) -> list[Definition]:
        definitions = []
        reached = {link.key() for link in queue}
        for link in queue:
            definitions.append(definition := self._definition(link))
            queue += [target for key, target in definition.links.items() if key not in reached]
            reached.update(definition.links)
        return definitions

    def _definition(self, link: AnyLink) -> Definition:
        definition = self._definitions.get(link.key())
        if definition is None or not definition.guards.hold():
            definition = Definition(link, self._inherited)
            if definition.guards.are_complete and not definition.is_large:
                remember(self._definitions, link.key(), definition, _MAX_DEFINITIONS)
        return definition


def remember(cache: dict[K, V], key: K, value: V, limit: int) -> None:
    if len(cache) >= limit:
        cache.clear()
    cache[key] = value
