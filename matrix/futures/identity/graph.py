"""Follows links to all of the user's program that a value uses, and remembers what it found."""

from dataclasses import dataclass

from matrix.futures.identity.bytecode import hashed, plain
from matrix.futures.identity.definitions import encode_link
from matrix.futures.identity.encoder import Encoder
from matrix.futures.identity.guards import Guards
from matrix.futures.identity.links import AnyLink, GlobalLink
from matrix.futures.identity.rules import rule_for

LARGE_BYTES = 64 * 1024
_MAX_PIECES, _MAX_PROGRAMS = 16384, 256


class Piece:
    """What one link stands for."""

    def __init__(self, link: AnyLink) -> None:
        encoder = Encoder(rule_for, link.home)
        self.link = link
        self.encoded = encode_link(encoder, link)
        self.links = {key: target for key, (_, target) in encoder.links.items()}
        self.mutables = encoder.mutables
        self.guards = encoder.guards
        if link.home and isinstance(link, GlobalLink) and encoder.size > LARGE_BYTES:
            # A worker has its own copy, so a change inside ours is not worth looking for.
            self.guards = Guards()
            self.guards.entry(link.scope, link.name)

    def is_same_again(self) -> bool:
        again = Piece(self.link)
        return again.encoded == self.encoded and list(again.links) == list(self.links)


@dataclass(slots=True)
class Program:
    """All the pieces that some links lead to."""

    digest: bytes
    pieces: list[Piece]
    mutables: dict[int, int]
    """The number of each mutable object in them, by its address."""
    guards: Guards
    unguarded: list[Piece]

    def is_current(self) -> bool:
        return self.guards.hold() and all(map(Piece.is_same_again, self.unguarded))


class DefinitionGraph:
    """Needs no lock: an entry is complete when it is stored, and is checked at every use."""

    def __init__(self) -> None:
        self._pieces: dict[object, Piece] = {}
        self._programs: dict[object, Program] = {}

    def program(self, encoder: Encoder) -> Program:
        """Of the links that this encoder has met."""
        key = tuple(encoder.links)
        program = self._programs.get(key)
        if program is None or not program.is_current():
            program = self._follow([link for _, link in encoder.links.values()])
            if len(self._programs) >= _MAX_PROGRAMS:
                self._programs.clear()
            self._programs[key] = program
        return program

    def _follow(self, queue: list[AnyLink]) -> Program:
        program = Program(b"", [], {}, Guards(), [])
        positions = {link.key(): position for position, link in enumerate(queue)}
        rows = []
        for link in queue:
            piece = self._piece(link)
            for key, target in piece.links.items():
                if key not in positions:
                    positions[key] = len(queue)
                    queue.append(target)
            numbers = [
                program.mutables.setdefault(at, len(program.mutables)) for at in piece.mutables
            ]
            rows.append((piece.encoded, [positions[key] for key in piece.links], numbers))
            program.pieces.append(piece)
            if piece.guards.are_complete:
                program.guards.extend(piece.guards)
            else:
                program.unguarded.append(piece)
        program.digest = hashed(plain(rows))
        return program

    def _piece(self, link: AnyLink) -> Piece:
        piece = self._pieces.get(link.key())
        if piece is None or not (piece.guards.are_complete and piece.guards.hold()):
            if len(self._pieces) >= _MAX_PIECES:
                self._pieces.clear()
            piece = self._pieces[link.key()] = Piece(link)
        return piece


def combine(encoded: bytes, encoder: Encoder, program: Program) -> bytes:
    """The identity of a value, given its encoding and the program that it links to."""
    common = encoder.mutables.keys() & program.mutables.keys()
    aliases = sorted((encoder.mutables[at][0], program.mutables[at]) for at in common)
    return hashed(encoded + program.digest + plain(aliases))
