"""Checks that one key's history could have come from a single register."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from zht import table


@dataclass
class Invocation:
    operation: table.Operation | table.Watch
    called: float
    answered: float = math.inf
    """Infinite if it never was: it may then take effect at any later time, or never."""
    result: table.Result = None


def is_linearizable(history: Sequence[Invocation]) -> bool:
    """Searches the orders that real time allows, and remembers the dead ends."""
    stack: list[tuple[frozenset[int], bytes | None]] = [(frozenset(range(len(history))), None)]
    seen = set(stack)
    while stack:
        left, value = stack.pop()
        deadline = min((history[number].answered for number in left), default=math.inf)
        if deadline == math.inf:
            return True
        for number in left:
            event = history[number]
            if event.called <= deadline:
                result, after = _apply(event.operation, value)
                state = (left - {number}, after)
                if (event.answered == math.inf or event.result == result) and state not in seen:
                    seen.add(state)
                    stack.append(state)
    return False


def _apply(
    operation: table.Operation | table.Watch, value: bytes | None
) -> tuple[table.Result, bytes | None]:
    match operation:
        case table.Lookup():
            return value, value
        case table.Watch():
            return (table.Refusal("unchanged") if value == operation.seen else value), value
        case table.Insert():
            return None, operation.value
        case table.Remove():
            return value is not None, None
        case table.Append():
            return None, (value or b"") + operation.value
        case table.CompareSwap():
            return (True, operation.value) if value == operation.expected else (False, value)
