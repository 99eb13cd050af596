"""The hash of tasks' identities, kinds and outlines."""

# This is `hashlib.blake2b`. Importing `hashlib` would also load OpenSSL, which that does not use.
from _blake2 import blake2b

__all__ = ["blake2b"]
