"""The secret that admits a process to a cluster."""

import os
import struct
from pathlib import Path
from typing import Self

import zmq
from msgspec import Struct
from zmq.utils import z85


class Key(Struct, frozen=True):
    """A CURVE key pair. Every node and client uses the same one, and nodes admit no other."""

    secret: bytes

    def __repr__(self) -> str:
        return "Key()"

    def __rich_repr__(self) -> list[tuple[str, object]]:
        return []

    def __post_init__(self) -> None:
        try:
            is_valid = len(z85.decode(self.secret)) == 32
        except (KeyError, ValueError, struct.error):
            is_valid = False
        if not is_valid:
            raise ValueError("a key is 40 characters of Z85")

    @classmethod
    def generate(cls) -> Self:
        return cls(zmq.curve_keypair()[1])

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            return cls(Path(path).read_bytes().strip())
        except ValueError:
            raise ValueError(f"{path} does not hold a key") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a new file that only its owner can read."""
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(self.secret + b"\n")

    @property
    def public(self) -> bytes:
        return zmq.curve_public(self.secret)
