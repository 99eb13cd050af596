"""Turns a value into bytes that depend on nothing but the value.

Every encoding delimits itself, and a long one is replaced by its hash. A mutable object is
numbered when first met and is its number from then on, which covers aliasing and cycles.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from itertools import pairwise
from typing import Any, NamedTuple

from matrix.futures.identity.bytecode import hashed, plain
from matrix.futures.identity.guards import Guards
from matrix.futures.identity.links import AnyLink, SourceLink
from matrix.futures.identity.unstable import Unstable, is_stateless
from matrix.futures.script.inherited import Inherited

PLAIN = frozenset({int, float, complex, bool, str, type(None)})
_SHORT = 64


class Rule(NamedTuple):
    """How to encode the instances of a class."""

    encode: Callable[["Encoder", Any], bytes]
    is_mutable: bool = False


class Encoder:
    """Good for one pass over one or more values."""

    def __init__(
        self,
        rule_for: Callable[[Any], Rule],
        provider: str | None = None,
        futures: dict[Future[Any], int] | None = None,
        inherited: Inherited | None = None,
    ) -> None:
        self.inherited = inherited
        self._rule_for = rule_for
        self.provider = provider
        """That of the value that is being encoded, as in links.py."""
        self._futures = futures
        self.guards = Guards()
        self.links: dict[object, tuple[int, AnyLink]] = {}
        self.mutables: dict[int, tuple[int, object]] = {}
        """By address. Keeping each object alive keeps its address from being reused."""
        self._immutables: dict[int, tuple[bytes, object]] = {}
        self._open: dict[int, int] = {}
        """The immutable objects that are being encoded, each with its depth."""
        self.size = 0
        """About how many bytes were hashed."""
        self.reads_environment = False
        self.variables: set[str] = set()
        """The strings met that may be names of environment variables."""

    def encode(self, thing: object) -> bytes:
        if type(thing) in PLAIN:
            return self.tagged(b"=", plain(thing))
        address = id(thing)
        if address in self.mutables:
            return b"@" + plain(self.mutables[address][0])
        if address in self._immutables:
            return self._immutables[address][0]
        if address in self._open:
            self.mutables[address] = len(self.mutables), thing
            return b"^" + plain(self._open[address])
        encode, is_mutable = self._rule_for(type(thing))
        if is_mutable:
            self.mutables[address] = len(self.mutables), thing
            return encode(self, thing)
        numbered = len(self.mutables)
        self._open[address] = len(self._open)
        encoded = encode(self, thing)
        del self._open[address]
        if len(self.mutables) == numbered:  # So encoding it again would give the same bytes.
            self._immutables[address] = encoded, thing
        return encoded

    def in_workers(self, owner: object) -> dict[str, Any] | None:
        """What workers have in a module's dictionary or in a class, if ours may differ from it."""
        return self.inherited.attributes_of(owner) if self.inherited else None

    def tagged(self, tag: bytes, *encodings: bytes) -> bytes:
        joined = plain(tag) + b"".join(encodings)
        self.size += len(joined)
        return b"(" + joined + b")" if len(joined) <= _SHORT else b"#" + hashed(joined)

    def sequence(self, tag: bytes, items: Sequence[object]) -> bytes:
        """The sequence itself is not numbered or guarded, so it may be made for the occasion."""
        if PLAIN.issuperset(map(type, items)):
            return self.tagged(tag, plain(list(items)))
        return self.tagged(tag, *[self.encode(item) for item in items])

    def mapping(self, tag: bytes, entries: Mapping[Any, object]) -> bytes:
        """Like a sequence, it is not numbered or guarded."""
        return self.sequence(tag, [*entries, *entries.values()])

    def unordered(self, tag: bytes, items: Collection[object]) -> bytes:
        if PLAIN.issuperset(map(type, items)):
            return self.tagged(tag, plain(sorted(map(plain, items))))
        trials = sorted([(*self._try(item), item) for item in items], key=lambda trial: trial[0])
        if any(one[0] == other[0] and one[1] for one, other in pairwise(trials)):
            raise Unstable("a set of futures, which has no order")
        return self.sequence(tag, [item for _, _, item in trials])

    def _try(self, item: object) -> tuple[bytes, bool]:
        """Its encoding if it came next, and whether it has a new future. Leaves no numbers."""
        futures = {} if self._futures is None else self._futures
        tables: list[dict[Any, Any]] = [futures, self.links, self.mutables, self._immutables]
        lengths = list(map(len, tables))
        trial = self.encode(item), len(futures) > lengths[0]
        if list(map(len, tables[:-1])) != lengths[:-1]:
            for table, length in zip(tables, lengths, strict=True):
                while len(table) > length:
                    table.popitem()
        return trial

    def buffer(self, tag: bytes, data: bytes | bytearray | memoryview) -> bytes:
        self.size += len(data)
        return self.tagged(tag, hashed(data))

    def future(self, future: Future[Any]) -> bytes:
        if self._futures is None:
            return self.unstable(future)
        return self.tagged(b"future", plain(self._futures.setdefault(future, len(self._futures))))

    def link(self, link: AnyLink, label: object = None) -> bytes:
        """The label puts the links in a set in order."""
        number, _ = self.links.setdefault(link.key(), (len(self.links), link))
        return self.tagged(b"link", plain((label, number)))

    def settled(self, items: Sequence[object]) -> bytes:
        """Encodes what is not changed once a definition is made, and so needs no guards."""
        inner = Encoder(self._rule_for, self.provider)
        inner.links, inner._open = self.links, self._open
        return inner.sequence(b"settled", items)

    def unstable(self, thing: object) -> bytes:
        """Raises, unless a worker makes its own by running a module, whose source then counts."""
        if self.provider is None:
            raise Unstable.of(thing)
        source = b"" if is_stateless(type(thing)) else self.link(SourceLink(self.provider))
        return self.tagged(b"unshipped", plain(type(thing).__qualname__), source)
