"""Finding what a glob matches among many names, without trying them all."""

import bisect
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cached_property

_HEAD = re.compile(rb"[^*?[]*")
_TAIL = re.compile(rb"[^*?\]]*")


class NameIndex:
    """Only the names that begin as the glob does are tried, or those that end as it does."""

    def __init__(self, names: Iterable[bytes]) -> None:
        self._forwards = sorted(names)

    @cached_property
    def _backwards(self) -> list[bytes]:
        return sorted(name[::-1] for name in self._forwards)

    def starting_with(self, head: bytes) -> list[bytes]:
        span = _span(self._forwards, head)
        return self._forwards[span.start : span.stop]

    def candidates(self, glob: bytes) -> list[bytes]:
        """Sorted. They include every match."""
        head, tail = _start(_HEAD, glob), _start(_TAIL, glob[::-1])
        by_head = _span(self._forwards, head)
        if tail and len(by_head) > 16 and len(span := _span(self._backwards, tail)) < len(by_head):
            return sorted(self._backwards[at][::-1] for at in span)
        return self.starting_with(head)

    def matching(self, glob: bytes) -> list[bytes]:
        return [name for name in self.candidates(glob) if fnmatchcase(name, glob)]


def _start(fixed: re.Pattern[bytes], text: bytes) -> bytes:
    return match[0] if (match := fixed.match(text)) else b""


def _span(names: list[bytes], head: bytes) -> range:
    first = bisect.bisect_left(names, head)
    return range(first, bisect.bisect_right(names, head, first, key=lambda name: name[: len(head)]))
