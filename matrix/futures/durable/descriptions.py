"""Describes calls and commands by all that may change their results."""

import os
import re
import secrets
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from functools import reduce
from hashlib import blake2b
from operator import xor
from types import FunctionType
from typing import Any, NamedTuple
from zlib import crc32

from msgspec import msgpack

from matrix.client.log import log
from matrix.futures.identity.calls import Identities, Unstable, is_lasting_variable
from matrix.futures.script.inherited import Inherited
from matrix.futures.submit.serialize import name_of
from matrix.model.job import JobSpec

_MAX_LINEAGE = 64
_MAX_WARNED = 100
_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")

Lineage = frozenset[int]


def digest(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()


def joined(lineages: Iterable[Lineage]) -> Lineage:
    whole = frozenset[int]().union(*lineages)
    return whole if len(whole) <= _MAX_LINEAGE else frozenset([hash_of(whole)])


def hash_of(lineage: Lineage) -> int:
    return reduce(xor, lineage)


class Description(NamedTuple):
    """A call as it was submitted. Its identity is this, and its parents."""

    text: bytes
    name: int
    version: int
    source: int
    """Its own part of a lineage."""
    inputs: Sequence[Future[Any]] = ()
    role: bytes | None = None
    """`text` with its function's name in place of the code, if that says which function it is."""


class Describer:
    """Whatever has no stable identity gets a random one, and a warning."""

    def __init__(
        self,
        cluster_dir: bytes,
        initializer: tuple[object, object] | None,
        inherited: Inherited | None = None,
    ) -> None:
        self._inherited = inherited = inherited or Inherited()
        self._identities = Identities(inherited)
        self._cluster_dir = cluster_dir
        self._warned: set[bytes] = set()
        self._own = self.value(initializer, b"the initializer") if initializer else b""
        self._function = initializer and initializer[0]
        self._initializer, self._version = b"", object()

    def setting(self, spec: JobSpec) -> bytes:
        """The options that may change a result. A project may move, with its cluster directory."""
        demand, files = spec.demand, (spec.stdout, spec.stderr, spec.inputs, spec.outputs)
        directory = os.path.relpath(spec.directory, self._cluster_dir)
        return digest(msgpack.encode((directory, sorted(spec.env.items()), demand.ranks, files)))

    def call(
        self, setting: bytes, function: object, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Description:
        inputs: dict[Future[Any], int] = {}
        name, version, role = 0, 0, None
        if self._function and self._version is not self._inherited.version:
            # Its arguments were pickled at the start, but its modules' globals only since.
            self._version = self._inherited.version
            self._initializer = self._own + self.value(self._function, b"the initializer")
        try:
            identity = self._identities.function(function)
            name = crc32(identity.name)
            if not identity.name.endswith(b"<lambda>"):  # Another lambda is no edit of this one.
                version = crc32(identity.version + self._initializer)
            head = identity.digest + self._initializer + setting
            arguments = self._identities.arguments(args, kwargs, inputs)
            text = head + arguments
            if version and type(function) is FunctionType and not function.__closure__:
                role = b"%b\0%b" % (identity.name, self._initializer + setting + arguments)
        except Unstable as error:
            head = text = self._random(b"calls of " + name_of(function), error)
        return Description(text, name, version, crc32(head), list(inputs), role)

    def command(self, spec: JobSpec, line: str) -> Description:
        """The variables that it names count, as the shell reads them."""
        names = (name for name in _VARIABLE.findall(line) if is_lasting_variable(name))
        values = [spec.environment.get(os.fsencode(name)) for name in names]
        text = self.setting(spec) + msgpack.encode((os.fsencode(line), values))
        version = crc32(text)
        name = crc32(msgpack.encode((spec.directory, spec.outputs))) if spec.outputs else version
        return Description(text, name, version, version)

    def value(self, thing: object, user: bytes) -> bytes:
        try:
            return self._identities.value(thing)
        except Unstable as error:
            return self._random(b"calls that use " + user, error)

    def _random(self, which: bytes, error: Unstable) -> bytes:
        if which not in self._warned and len(self._warned) < _MAX_WARNED:
            self._warned.add(which)
            message = "matrix: %s run every time, as %s has no identity that lasts from run to run."
            log.warning(message, which.decode(), error)
        return secrets.token_bytes(16)
