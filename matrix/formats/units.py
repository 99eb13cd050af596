"""Cores, GPUs, ranks, durations and sizes. The last two need a unit: tools' defaults differ."""

import math
import re
from fractions import Fraction

from matrix.model.errors import InputError

_NUMBER = r"([0-9]{1,18}(?:\.[0-9]{1,18})?|\.[0-9]{1,18})"

_SECONDS = {
    name: seconds
    for seconds, names in {
        Fraction(1, 1000): "ms",
        Fraction(1): "s sec secs second seconds",
        Fraction(60): "m min mins minute minutes",
        Fraction(3600): "h hr hrs hour hours",
        Fraction(86400): "d day days",
    }.items()
    for name in names.split()
}
_AMOUNT = re.compile(rf"{_NUMBER} *([a-z]+) *")
_CLOCK = re.compile(r"(?:([0-9]{1,9})-)?([0-9]{1,9}):([0-5][0-9]):([0-5][0-9])")
_SIZE = re.compile(rf"{_NUMBER} *(?:b|([kmgtp])(?:i?b)?)")
_CPUS = re.compile(r"\+?([0-9]{1,9})(?: *- *([0-9]{1,9}))?")
_DECIMAL = r"(?:[0-9]{1,30}\.?|[0-9]{0,30}\.[0-9]{1,60})(?:e[-+]?[0-9]{1,3})?"
_GPUS = re.compile(rf"\+?(?:{_DECIMAL}|[0-9]{{1,30}}/[1-9][0-9]{{0,30}})")
_LEAST_SHARE = Fraction(1, 1000)
_MOST_GPUS = 2**31 - 1


def parse_cpus(text: str) -> tuple[int, int | None]:
    """Returns the fewest cores in "4" or "1-16", and the most if that is a larger number."""
    if (cpus := _CPUS.fullmatch(text.strip())) is None:
        raise InputError(f"{text!r} is not a whole number, or a range such as 1-16.")
    least, most = map(int, cpus.groups(cpus[1]))
    if least < 1:
        raise InputError("it is at least 1.")
    if most < least:
        raise InputError(f"a range starts with its least: write {max(most, 1)}-{least}.")
    return least, most if most > least else None


def parse_gpu_amount(text: str) -> int | Fraction:
    """Whole devices in "2" or "2.0", or a share of one in "0.25" or "1/3"."""
    spelled = text.strip().lower()
    if re.fullmatch(r"[0-9]+,[0-9]+", spelled):
        raise InputError(
            f"{text!r} has a comma. Write a share with a point, as in 0.25. "
            "Tasks ask for a number of GPUs, not for their ids."
        )
    if not _GPUS.fullmatch(spelled):
        raise InputError(
            f"{text!r} is not a number of GPUs. Give 0 or more whole ones, as in 2, "
            "or a share of one, as in 0.25."
        )
    typed = Fraction(spelled)
    # This undoes a float's rounding: 0.30000000000000004 is 3/10, and 0.1666667 is 1/6.
    gpus = typed.limit_denominator(10**6)
    if typed and gpus < _LEAST_SHARE:
        raise InputError(f"{text!r} is too small: a share of a GPU is at least 0.001. 0 is none.")
    if gpus > _MOST_GPUS:
        raise InputError(f"it is at most {_MOST_GPUS}.")
    if gpus > 1 and gpus.denominator > 1:
        raise InputError(
            f"{text!r} is neither whole GPUs nor a share of one. Ask for {math.ceil(gpus)}, "
            "or for less than 1."
        )
    return gpus if gpus.denominator > 1 else int(gpus)


def ranks_on(nodes: int, ranks: int | None, each: int | None) -> int:
    """Returns the ranks of a task that takes whole nodes, perhaps with `each` on a node."""
    ranks = ranks or nodes * (each or 1)
    if ranks < nodes or (each and -(-ranks // each) != nodes):
        placed = f" at {each} per node" if each else ""
        raise InputError(f"{ranks} ranks{placed} do not make {nodes} nodes.")
    return ranks


def parse_duration(text: str) -> float:
    """Seconds in "90s", "1.5h", "1h30m" or Slurm's "[DAYS-]HH:MM:SS"."""
    spelled = text.strip().lower()
    if clock := _CLOCK.fullmatch(spelled):
        days, hours, minutes, seconds = map(int, clock.groups("0"))
        return float(((days * 24 + hours) * 60 + minutes) * 60 + seconds)
    amounts = _AMOUNT.findall(spelled)
    if not amounts or _AMOUNT.sub("", spelled) or any(unit not in _SECONDS for _, unit in amounts):
        raise InputError(
            f"{text!r} is not a duration. Give a number and a unit (ms, s, m, h or d), "
            "as in 90s or 1h30m, or HH:MM:SS."
        )
    return float(sum(Fraction(number) * _SECONDS[unit] for number, unit in amounts))


def parse_size(text: str) -> int:
    """Bytes in "4G", "1.5GiB" or "512mb". As in Slurm, every unit is a power of 1024."""
    size = _SIZE.fullmatch(text.strip().lower())
    if size is None:
        raise InputError(
            f"{text!r} is not a size. Give a number and a unit (B, K, M, G or T), as in 4G."
        )
    number, prefix = size.groups("b")
    return round(Fraction(number) * (1 << 10 * "bkmgtp".index(prefix)))
