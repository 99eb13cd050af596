"""Lists of CPUs and devices, as Slurm and Linux write them.

The daemon and the reader of allocations both use this, and it loads no other reader.
"""


def expand_numbers(text: str) -> list[int]:
    """Expands `0-3,8` to [0, 1, 2, 3, 8]."""
    spans = (item.partition("-") for item in text.split(",") if item)
    return [n for first, _, last in spans for n in range(int(first), int(last or first) + 1)]
