"""What shows that each task has one result, and that a recorded success never ran again.

Every attempt draws a *token*, appends `KEY TOKEN` to a file as it starts, and gives the same as its
result. A user who is given a result has a *claim*, which must be its task's last start.
"""

from collections.abc import Collection, Iterable
from pathlib import Path

from bench.soak.bed import Failed
from tests.faults.support import lines


def check(starts: Path, claims: Iterable[str], keys: Collection[str]) -> int:
    """Returns how many starts there were beyond one for each key."""
    started = [line.split() for line in lines(starts)]
    last = dict(started)
    claimed = set()
    for key, token in map(str.split, claims):
        claimed.add(key)
        if [key, token] not in started:
            raise Failed(f"{starts.name}: no attempt of {key} gave the result {token}")
        if last[key] != token:
            raise Failed(f"{starts.name}: {key} ran again after its result {token} was recorded")
    if differing := claimed ^ set(keys):
        raise Failed(f"{starts.name}: results are missing or unasked for: {sorted(differing)}")
    return len(started) - len(keys)
