"""Counts, durations and long texts, as people read them."""

from collections.abc import Sequence

_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160))}


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def first_few(items: Sequence[str]) -> str:
    return ", ".join(items[:5]) + ", ..." * (len(items) > 5)


def shortened(text: str, letters: int) -> str:
    return text if len(text) <= letters else text[: letters - 3] + "..."


def abridged(name: str, letters: int) -> str:
    """Shortens a name by cutting out its middle, since similar names differ at their ends."""
    if len(name) <= letters:
        return name
    head = (letters - 3) // 3
    return f"{name[:head]}...{name[len(name) - (letters - 3 - head) :]}"


def duration(seconds: float) -> str:
    """Formats a wait, for which tenths of a second are enough."""
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{seconds:02}s"


def age(seconds: float) -> str:
    """Formats how long ago something was, in the largest unit of which two have passed."""
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{int(seconds // length)}{unit}"
    return f"{int(max(0, seconds))}s"


def size(count: float) -> str:
    """Formats bytes of memory as --mem takes them."""
    return f"{count / 2**30:.1f}G" if count >= 2**30 else f"{count / 2**20:.0f}M"


def data_size(count: float) -> str:
    """As `size`, for amounts that may be well under a megabyte."""
    return size(count) if count >= 2**20 else f"{count / 2**10:.0f}K"


def offset(seconds: float) -> str:
    """Says how one clock stands to another."""
    return f"{duration(abs(seconds))} {'ahead' if seconds > 0 else 'behind'}"


def measured(seconds: float) -> str:
    """Formats a duration to about three figures, at any magnitude."""
    if seconds < 0.0009995:
        return f"{seconds * 1e6:.0f}us" if seconds >= 1e-6 else "0s"
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g}ms"
    return f"{seconds:.3g}s" if seconds < 59.95 else duration(seconds)


def printable(text: str | bytes, width: int | None = None) -> str:
    """Returns the text on one line, with the characters that a terminal would obey escaped."""
    if isinstance(text, bytes):
        text = text.decode(errors="backslashreplace")
    text = text.translate(_ESCAPES)
    return text if width is None else shortened(text, width)


def listed(jobs: Sequence[object]) -> str:
    """Names the last ten, which are the newest."""
    return "..., " * (len(jobs) > 10) + ", ".join(map(str, jobs[-10:]))
