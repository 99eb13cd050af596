"""What `--hosts` takes: hosts and their cores, as MPI, batch systems and parallel list them."""

import os
import re
from collections.abc import Iterator

from matrix.formats.hosts import MAX_HOSTS, expand, words_of
from matrix.formats.lines import Say, TextFile, say_nothing
from matrix.formats.wording import first_few
from matrix.model.errors import InputError

_MOST_CORES = 65536
_LIKELY_PORT = re.compile(r"22|[0-9]{4,}")
_BEFORE = re.compile(r"([0-9]+)[/*](.+)")
_AFTER = re.compile(r"(.+):([0-9]+)")
_COUNT = re.compile(r"(?:(?:slots|cpus?|cores|count|np|ncpus)=)?([0-9]+)", re.IGNORECASE)
_LIMIT = re.compile(r"max[-_]slots=([0-9]+)", re.IGNORECASE)
_QUANTITY = re.compile(r"[0-9]+(?:\.[0-9]+)?(?:[KMGT]i?B?)?")
_GRID_ENGINE = re.compile(r"\s*(\S+\s+[0-9]+)\s+\S+@\S+\s+(?:UNDEFINED|<NULL>|[0-9,:]+)\s*")

_Entry = tuple[str, int | None]


def read_hosts(given: str, say: Say = say_nothing) -> dict[str, int | None]:
    """Reads a list, or the file of that name if there is one. Each host has its cores, if given.

    A repeated host is one host, whose counts add up.
    """
    is_path = "/" in re.sub(r"(?<![^\s,])[0-9]+/", "", given) or os.path.isfile(given)
    entries = _in_file(TextFile(given, say=say)) if is_path else _expanded(_in_line(given))
    spellings: dict[str, str] = {}
    hosts: dict[str, int | None] = {}
    repeated: dict[str, None] = {}
    for count, (typed, cores) in enumerate(entries):
        if count == MAX_HOSTS:
            raise InputError(f"{given} names more than {MAX_HOSTS:,} hosts.")
        if (host := spellings.setdefault(typed.lower(), typed)) in hosts:
            repeated[host] = None
        hosts[host] = (hosts.get(host) or 0) + (cores or 0) or None
    if not hosts:
        raise InputError(f"{given!r} names no host.")
    if uncounted := [host for host in repeated if hosts[host] is None]:
        say(
            f"note: a repeated host gets one node, and its lines do not count its cores: "
            f"{first_few(uncounted)}. For 4 cores, write {uncounted[0]}:4, or add --cores 4."
        )
    return hosts


def _in_file(file: TextFile) -> Iterator[_Entry]:
    is_noted = False
    for number, line in enumerate(file.lines(), 1):
        try:
            entries = _in_line(os.fsdecode(line.partition(b"#")[0]))
            yield from _expanded(entries)
        except InputError as error:
            raise file.error(number, str(error)) from None
        if entries[1:] and not is_noted:
            # It may be a header, or have a host's address or state beside its name.
            is_noted, names = True, first_few([names for names, _ in entries])
            file.note(number, f"each word is taken as a host: {names}. A comment starts with #.")


def _expanded(entries: list[_Entry]) -> Iterator[_Entry]:
    return ((host, cores) for names, cores in entries for host in expand(names))


def _in_line(text: str) -> list[_Entry]:
    """Each entry may still be a range of hosts."""
    if grid_engine := _GRID_ENGINE.fullmatch(text):
        text = grid_engine[1]
    words = words_of("=".join(part.strip() for part in text.split("=")))
    if len(words) == 2 and words[0].isdecimal():
        words.reverse()  # As `uniq -c` prints them.
    entries: list[_Entry] = []
    # Open MPI's max_slots is the count only if there is no other.
    limits: dict[int, int] = {}
    for word in words:
        if count := _COUNT.fullmatch(word):
            if not entries or entries[-1][1] is not None:
                raise InputError(
                    f"{word[:80]!r} is neither a host nor the one count after a host. "
                    "For a range, write node[1-4]."
                )
            entries[-1] = entries[-1][0], _cores(count[1])
        elif entries and (limit := _LIMIT.fullmatch(word)):
            limits[len(entries) - 1] = _cores(limit[1])
        else:
            entries.append(_entry(word))
    return [(names, cores or limits.get(at)) for at, (names, cores) in enumerate(entries)]


def _entry(word: str) -> _Entry:
    if before := _BEFORE.fullmatch(word):
        return before[2], _cores(before[1])
    if after := _AFTER.fullmatch(word):
        if _LIKELY_PORT.fullmatch(after[2]):
            raise InputError(
                f"{word[:80]!r} may have a port, which belongs in ~/.ssh/config. "
                f"For cores, write '{after[1][:80]} slots={after[2][:9]}'."
            )
        return after[1], _cores(after[2])
    if "=" in word or _QUANTITY.fullmatch(word):
        raise InputError(
            f"{word[:80]!r} is not a count of cores, such as slots=4, so leave it out. "
            "Options for ssh belong in ~/.ssh/config."
        )
    return word, None


def _cores(digits: str) -> int:
    if len(digits) > 5 or not 1 <= int(digits) <= _MOST_CORES:
        raise InputError(f"a host has 1 to {_MOST_CORES:,} cores, not {digits[:40]}.")
    return int(digits)
