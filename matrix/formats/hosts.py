"""Host lists, as Slurm writes them."""

import itertools
import math
import re

from matrix.model.errors import InputError

MAX_HOSTS = 65536

_WORD = re.compile(r"(?:\[[^\[\]]*\]|[^\s,])+")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_HOST = re.compile(r"(?:\w[\w.-]*@)?\w[\w.-]*", re.ASCII)
_COUNT = re.compile(r"([1-9][0-9]{0,8})(?:\(x([0-9]{1,5})\))?")
_MAX_WORD = 1 << 18


def words_of(text: str) -> list[str]:
    """Splits at spaces and commas, except inside brackets."""
    if len(text) > _MAX_WORD:
        raise InputError(f"a host list is at most {_MAX_WORD >> 10} KiB long.")
    return _WORD.findall(text)


def expand(text: str) -> list[str]:
    """Expands `a[01-03,7],b` in the order written, which is the one that Slurm's counts follow."""
    hosts: list[str] = []
    for word in words_of(text):
        parts = _BRACKETS.split(word)
        if not _HOST.fullmatch(plain := "0".join(parts[::2])) or len(plain) > 255:
            raise InputError(f"{word[:80]!r} is not a host, or a list such as node[01-16].")
        spans = [[_span(one, word) for one in inside.split(",")] for inside in parts[1::2]]
        count = math.prod(sum(len(numbers) for numbers, _ in each) for each in spans)
        if len(hosts) + count > MAX_HOSTS:
            raise InputError(f"{word[:80]!r} makes more than {MAX_HOSTS:,} hosts.")
        digits = [[f"{n:0{width}}" for numbers, width in each for n in numbers] for each in spans]
        hosts += itertools.starmap("{}".join(parts[::2]).format, itertools.product(*digits))
    return hosts


def _span(text: str, word: str) -> tuple[range, int]:
    """Returns the numbers of a range, and how many digits they are padded to."""
    match = _RANGE.fullmatch(text.strip())
    if match is None or not (numbers := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise InputError(f"{text[:40]!r} in {word[:80]!r} is not a number or a rising range.")
    return numbers, len(match[1])


def expand_counts(text: str) -> list[int]:
    """Expands Slurm's `72(x2),36` to [72, 72, 36]."""
    counts: list[int] = []
    for item in text.split(","):
        if (match := _COUNT.fullmatch(item)) is None or len(counts) > MAX_HOSTS:
            raise InputError(f"{text[:80]!r} is not a list of counts such as 72(x2),36.")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts
