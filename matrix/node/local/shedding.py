"""Which tasks of `--mem auto` to *shed*: to kill, as their node would run out of memory."""

from collections.abc import Container, Iterator, Sequence

from matrix.model.launcher_messages import MemoryReading


def victims(
    readings: Sequence[MemoryReading], limit_bytes: int, headroom_bytes: int, lent: Container[int]
) -> Iterator[tuple[MemoryReading, bool]]:
    """As few as keep the others within the limit, each with whether it `is_too_large`.

    A task with a `--mem` of its own counts for what it uses: room is made for it as it grows.
    """
    left = list(readings)
    while sum(map(_soon_bytes, left)) > limit_bytes:
        if not (auto := [one for one in left if one.is_auto]):
            return
        victim = min(auto, key=_cost)
        is_final = is_too_large(victim, left, limit_bytes, headroom_bytes, lent)
        if is_final and sum(one.used_bytes for one in left) <= limit_bytes:
            return  # No other attempt would do better, so it is not killed on a forecast.
        yield victim, is_final
        left.remove(victim)


def is_too_large(
    victim: MemoryReading,
    readings: Sequence[MemoryReading],
    limit_bytes: int,
    headroom_bytes: int,
    lent: Container[int],
) -> bool:
    """Whether it has as good as all of the node, so that waiting for others would not help.

    The tasks in `lent` slots will not end first: they may be waiting for this one.
    """
    others = (one for one in readings if one is not victim and one.slot not in lent)
    is_alone = sum(one.used_bytes for one in others) <= headroom_bytes
    return is_alone or victim.used_bytes > limit_bytes


def _soon_bytes(one: MemoryReading) -> int:
    """A task that is within its reservation is expected to stay so."""
    soon = one.used_bytes + one.rise_bytes
    return soon if one.excess_bytes else min(soon, one.reserved_bytes)


def _cost(one: MemoryReading) -> tuple[bool, float]:
    """The work that is lost for each byte, of those beyond its reservation if there are any."""
    return not one.excess_bytes, one.core_s / (one.excess_bytes or max(one.used_bytes, 1))
