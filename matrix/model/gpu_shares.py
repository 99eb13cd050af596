"""Shares of single GPUs, and how they are packed. All sums are in whole numbers of parts."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct

WHOLE = 9_009_000_000
"""The parts of one GPU. Every number up to 16 divides it, and so does a million."""
ANY_GPU = ""


class GpuShare(Struct, frozen=True, array_like=True, order=True, gc=False):
    parts: int
    gpu: str = ANY_GPU
    """The device's id, once one has been chosen."""


GpuShares = tuple[GpuShare, ...]
"""Sorted, with at most one for each id, so that equal amounts compare equal."""


class Gpus(NamedTuple):
    """The GPUs of an `Amount`. Whole ones are all alike, but a shared one has an identity.

    As room, `shares` are what is left of each shared device, even if that is nothing. Room with
    fewer than no `whole` ones is overdrawn, and has no place for any share.
    """

    whole: int
    shares: GpuShares

    def plus(self, other: "Gpus") -> "Gpus":
        """The shares of one device merge, and make it whole again when the last is back."""
        unplaced, placed = [], dict[str, int]()
        for share in self.shares + other.shares:
            if share.gpu == ANY_GPU:
                unplaced.append(share)
            else:
                placed[share.gpu] = placed.get(share.gpu, 0) + share.parts
        partial = [GpuShare(parts, gpu) for gpu, parts in placed.items() if parts != WHOLE]
        whole = self.whole + other.whole + len(placed) - len(partial)
        return Gpus(whole, tuple(sorted(unplaced + partial)))

    def minus(self, need: "Gpus") -> "Gpus":
        """Takes the largest share first. One that no shared device has room for opens another."""
        whole, left = self.whole - need.whole, list(self.shares)
        for share in reversed(need.shares):
            if source := _source(share, left):
                left.remove(source)
            else:
                whole, source = whole - 1, GpuShare(WHOLE)
            left.append(GpuShare(source.parts - share.parts, share.gpu or source.gpu))
        return Gpus(whole, tuple(sorted(left)))

    def times(self, need: "Gpus", most: int) -> int:
        """How many times, up to `most`, there is room for `need`, which has a share."""
        if self.whole < 0:
            return 0
        if len(need.shares) == 1 and not need.whole:
            parts = need.shares[0].parts
            on_shared = sum(left.parts // parts for left in self.shares)
            return min(most, on_shared + self.whole * (WHOLE // parts))
        count, room = 0, self
        while count < most and (room := room.minus(need)).whole >= 0:
            count += 1
        return count

    def within(self, later: "Gpus") -> "Gpus":
        """Where a task may go now, if it must also fit into the room that there is `later`.

        A device that is not shared by then may stand for any that is whole or has no id then.
        Several may stand for the same one, so the result is exact only for the next task.
        """
        limits = {left.gpu: left.parts for left in later.shares}
        otherwise = WHOLE if later.whole > 0 else limits.get(ANY_GPU, 0)
        limits[ANY_GPU] = otherwise
        shares = [
            GpuShare(min(left.parts, limits.get(left.gpu, otherwise)), left.gpu)
            for left in self.shares
        ]
        if self.whole > 0 and 0 < otherwise < WHOLE:
            shares.append(GpuShare(otherwise))
        return Gpus(min(self.whole, later.whole), tuple(sorted(shares)))


def best_fit(parts: int, room: Iterable[GpuShare]) -> GpuShare | None:
    """What is left of the fullest device that has room for so many parts."""
    return min((left for left in room if left.parts >= parts), default=None)


def _source(share: GpuShare, room: list[GpuShare]) -> GpuShare | None:
    if share.gpu == ANY_GPU:
        return best_fit(share.parts, room)
    own = next((left for left in room if left.gpu == share.gpu), None)
    return own or best_fit(share.parts, (left for left in room if left.gpu == ANY_GPU))


def as_decimal(parts: int) -> str:
    """As in "0.25" or "2". It is rounded down, so that the shares of a device never exceed 1."""
    whole, millionths = divmod(parts * 10**6 // WHOLE, 10**6)
    return f"{whole}.{millionths:06}".rstrip("0").rstrip(".")
