"""Lists of numbers, as Slurm and Linux write those of CPUs and devices."""


def expand_numbers(text: str) -> list[int]:
    """`0-3,8`"""
    spans = (item.partition("-") for item in text.split(",") if item)
    return [n for first, _, last in spans for n in range(int(first), int(last or first) + 1)]
