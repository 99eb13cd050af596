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
_MAX_PIECES, _MAX_PROGRAMS = 16384, 256

K = TypeVar("K")
V = TypeVar("V")


class Piece:
    """What one link stands for."""

    def __init__(self, link: AnyLink, inherited: Inherited) -> None:
        encoder = Encoder(rule_for, link.home, inherited=inherited)
        self.link, self._inherited = link, inherited
        encoder.guards.attribute(inherited, "version")
        self.encoded = encode_link(encoder, link)
        if source := inherited.edited.get(link.home or ""):
            self.encoded += hashed(source)
        self.links = {key: target for key, (_, target) in encoder.links.items()}
        self.mutables = encoder.mutables
        self.guards = encoder.guards
        self.variables = encoder.variables
        self.reads_environment = encoder.reads_environment
        self.is_large = encoder.size > LARGE_BYTES
        if self.is_large and link.home and isinstance(link, GlobalLink):
            # A worker has its own copy, so a change inside ours is not worth looking for.
            self.is_large = False
            self.guards = Guards()
            self.guards.entry(link.scope, link.name)
            self.guards.attribute(inherited, "version")

    def is_same_again(self) -> bool:
        again = Piece(self.link, self._inherited)
        return again.encoded == self.encoded and list(again.links) == list(self.links)


class Program:
    """All the pieces that some links lead to, in the order in which they were reached."""

    def __init__(self, pieces: list[Piece], inherited: Inherited) -> None:
        self._pieces = pieces
        """They keep alive the objects whose addresses are in keys."""
        self.is_large = any(piece.is_large for piece in pieces)
        self.unguarded = [piece for piece in pieces if not piece.guards.are_complete]
        self.guards = Guards()
        for piece in pieces:
            if piece.guards.are_complete:
                self.guards.extend(piece.guards)
        addresses = dict.fromkeys(address for piece in pieces for address in piece.mutables)
        self._numbers = {address: number for number, address in enumerate(addresses)}
        self.digest = self._digest()
        self._environment = encode_variables(self._variables(), self.guards, inherited)

    def _digest(self) -> bytes:
        positions = {piece.link.key(): at for at, piece in enumerate(self._pieces)}
        targets = [[positions[key] for key in piece.links] for piece in self._pieces]
        aliases = [[self._numbers[address] for address in piece.mutables] for piece in self._pieces]
        return hashed(plain([[piece.encoded for piece in self._pieces], targets, aliases]))

    def _variables(self) -> set[str]:
        """One function may name the variable that another reads."""
        if not any(piece.reads_environment for piece in self._pieces):
            return set()
        return {name for piece in self._pieces for name in piece.variables}

    def is_current(self) -> bool:
        return self.guards.hold() and all(map(Piece.is_same_again, self.unguarded))

    def identity(self, encoded: bytes, encoder: Encoder) -> bytes:
        """Of the value that links to this program, which may share mutable objects with it."""
        shared = encoder.mutables.keys() & self._numbers.keys()
        aliases = sorted([(encoder.mutables[at][0], self._numbers[at]) for at in shared])
        return hashed(encoded + self.digest + self._environment + plain(aliases))


class DefinitionGraph:
    """Needs no lock: an entry is complete when it is stored, and is checked at every use."""

    def __init__(self, inherited: Inherited) -> None:
        self._inherited = inherited
        self._pieces: dict[object, Piece] = {}
        self._programs: dict[object, Program] = {}

    def program(self, encoder: Encoder) -> Program:
        """Of the links that this encoder has met."""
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

    def _follow(self, queue: list[AnyLink]) -> list[Piece]:
        pieces = []
        reached = {link.key() for link in queue}
        for link in queue:
            pieces.append(piece := self._piece(link))
            queue += [target for key, target in piece.links.items() if key not in reached]
            reached.update(piece.links)
        return pieces

    def _piece(self, link: AnyLink) -> Piece:
        piece = self._pieces.get(link.key())
        if piece is None or not piece.guards.hold():
            piece = Piece(link, self._inherited)
            if piece.guards.are_complete and not piece.is_large:
                remember(self._pieces, link.key(), piece, _MAX_PIECES)
        return piece


def remember(cache: dict[K, V], key: K, value: V, limit: int) -> None:
    if len(cache) >= limit:
        cache.clear()
    cache[key] = value
