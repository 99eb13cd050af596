"""The values of Slurm's options, in Slurm's own units and patterns."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from matrix.model.errors import InputError
from matrix.model.pattern import Pattern, Placeholder

_COUNT = re.compile(r"0*([0-9]{1,9})")
_TIME = re.compile(r"(?:([0-9]{1,4})-)?([0-9]{1,7}(?::[0-9]{1,7}){0,2})")
_MEMORY = re.compile(r"([0-9]{1,9})(?:([kmgt])b?)?")
_FIELD = re.compile(rb"%([0-9]{0,9})([%A-Za-z])")
_MOST_DIGITS = 10
_NO_INDEX = 4294967294
"""What Slurm writes for %a outside an array."""

Fields = Mapping[bytes, bytes | int | Placeholder]
"""What the letters in the pattern of a file's name stand for."""


def parse_count(text: str) -> int:
    if not (count := _COUNT.fullmatch(text)) or not int(count[1]):
        raise InputError(f"{text!r} is not a whole number above 0.")
    return int(count[1])


def parse_nodes(text: str) -> tuple[int, int]:
    """The least and the most in "2" or "2-4"."""
    least, _, most = text.partition("-")
    return parse_count(least), parse_count(most or least)


def parse_time(text: str) -> float | None:
    """Seconds, rounded up to a minute as Slurm does. None if there is no limit."""
    if text.lower() in ("unlimited", "infinite", "-1"):
        return None
    if not (time := _TIME.fullmatch(text)):
        raise InputError(
            f"{text!r} is no time of Slurm's: MINUTES, MM:SS, HH:MM:SS or DAYS-HH[:MM[:SS]]."
        )
    numbers = list(map(int, time[2].split(":")))
    units = (3600, 60, 1) if time[1] or len(numbers) == 3 else (60, 1)
    seconds = int(time[1] or 0) * 86400 + sum(map(int.__mul__, numbers, units))
    return -(-seconds // 60) * 60.0 or None


def parse_megabytes(text: str) -> int:
    if not (size := _MEMORY.fullmatch(text.lower())):
        raise InputError(f"{text!r} is no size of Slurm's: a whole number, and K, M, G or T.")
    kilobytes = int(size[1]) << 10 * "kmgt".index(size[2] or "m")
    if kilobytes >> 50:
        raise InputError(f"{text!r} is too large.")
    return -(-kilobytes // 1024)


class GpuRequest(NamedTuple):
    number: int
    others: list[str]
    """What else was asked for, in words."""


def parse_gpus(text: str) -> GpuRequest:
    """Reads "2" or "a100:2"."""
    return parse_gres(",".join(f"gpu:{item}" for item in text.split(",")))


def parse_gres(text: str) -> GpuRequest:
    """Reads "gpu", "gpu:2" or "gpu:a100:2,scratch:10G"."""
    number, others = 0, []
    for item in text.split(",") if text.lower() != "none" else ():
        name, *parts = item.removeprefix("gres:").removeprefix("gres/").split(":")
        if name != "gpu":
            others.append(f"--gres={item}")
            continue
        count = _COUNT.fullmatch(parts[-1]) if parts else None
        models = parts[:-1] if count else parts
        if len(models) > 1 or not all(model[:1].isalnum() for model in models):
            raise InputError(f"{item!r} is not gpu[:TYPE][:NUMBER].")
        number += int(count[1]) if count else 1
        others += (f"the GPU type {model}" for model in models)
    return GpuRequest(number, others)


def job_fields(
    job: int, element: int | Placeholder, index: int | Placeholder | None, name: bytes, user: bytes
) -> Fields:
    """The fields that are alike for a script and its steps. `index` is None outside an array."""
    ids: Fields = {b"A": job, b"j": element, b"J": element, b"%": b"%"}
    return {**ids, b"a": _NO_INDEX if index is None else index, b"x": name, b"u": user}


def file_pattern(text: bytes, fields: Fields) -> Pattern:
    """Compiles the value of --output or --error. A letter that is no field stays as it is."""
    if b"\\" in text:  # It turns the pattern off.
        return Pattern((text.replace(b"\\", b""),))
    fragments: list[bytes | Placeholder] = []
    end = 0
    for field in _FIELD.finditer(text):
        value = fields.get(field[2], field[0])
        digits = min(int(field[1] or 0), _MOST_DIGITS)
        fragments += (text[end : field.start()], _padded(value, digits))
        end = field.end()
    return Pattern(tuple(filter(None, (*fragments, text[end:]))))


def _padded(value: bytes | int | Placeholder, digits: int) -> bytes | Placeholder:
    if isinstance(value, Placeholder):
        return replace(value, digits=digits)
    return value if isinstance(value, bytes) else b"%0*d" % (digits, value)
