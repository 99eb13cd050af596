"""Lists of values, and their products and pairings."""

import os
from collections.abc import Iterator, Sequence
from itertools import chain, islice, product, zip_longest
from math import prod
from typing import BinaryIO

from msgspec import Struct
from msgspec.structs import replace

from matrix.formats.chunking import check_task_count
from matrix.formats.lines import Say, TextFile, say_nothing
from matrix.model.errors import InputError
from matrix.model.job import MAX_TASKS

SEPARATORS = (":::", ":::+", "::::", "::::+")


class ValueList(Struct, frozen=True):
    source: TextFile | list[bytes]
    paired: bool = False
    """This list advances with the list before it, instead of multiplying it."""

    def values(self) -> Iterator[bytes]:
        if not isinstance(self.source, TextFile):
            return iter(self.source)
        from matrix.formats.line_files import read_values

        return read_values(self.source)

    @property
    def name(self) -> str:
        if isinstance(self.source, TextFile):
            return self.source.name
        if not self.source:
            return "the list after :::"
        return f"the list that starts with {os.fsdecode(self.source[0])!r}"


def split_lists(
    words: Sequence[str], stdin: BinaryIO | None, *, null: bool, say: Say
) -> tuple[Sequence[str], list[ValueList]]:
    """Returns the command's words, and the lists that follow them."""
    starts = [at for at, word in enumerate(words) if word in SEPARATORS]
    lists: list[ValueList] = []
    for start, stop in zip(starts, [*starts[1:], len(words)], strict=False):
        separator, items = words[start], words[start + 1 : stop]
        paired = separator.endswith("+")
        if not separator.startswith("::::"):
            if any("\0" in item for item in items):
                raise InputError(
                    f"a value after {separator} holds a NUL byte, which no task can be given."
                )
            lists.append(ValueList([os.fsencode(item) for item in items], paired))
        elif items:
            lists += [ValueList(TextFile(path, stdin, null, say), paired) for path in items]
        else:
            raise InputError(f"{separator} needs a file's name after it. Values follow :::.")
    return words[: starts[0]] if starts else words, lists


def combine(lists: list[ValueList], *, are_commands: bool) -> Iterator[list[bytes]]:
    """Each task's values, with the last list varying fastest.

    The first list and those paired with it are streamed. The others repeat, so they are kept.
    """
    first = lists[0]
    if first.paired:
        raise InputError(":::+ pairs a list with the one before it. Start the first with :::.")
    if sum(isinstance(one.source, TextFile) and one.source.path == "-" for one in lists) > 1:
        raise InputError("standard input can be read only once. Put the other list in a file.")
    groups: list[list[ValueList]] = []
    for one in lists:
        if one.paired:
            groups[-1].append(one)
        else:
            groups.append([one])

    inner = [list(_pair(group)) for group in groups[1:]]
    _check_size(first, prod(map(len, inner)))
    if len(lists) == 1:
        source = first.source
        if are_commands and isinstance(source, TextFile):
            from matrix.formats.line_files import read_commands

            return ([command] for command in read_commands(source))
        return ([value] for value in first.values())
    return (list(chain(outer, *others)) for outer in _pair(groups[0]) for others in product(*inner))


def _pair(group: list[ValueList]) -> Iterator[tuple[bytes, ...]]:
    for count, row in enumerate(zip_longest(*(one.values() for one in group))):
        if None in row:
            longer = next(one for one, value in zip(group, row, strict=True) if value is not None)
            raise InputError(
                f"paired lists must be of equal length, but {group[row.index(None)].name} ends "
                f"after {count:,} and {longer.name} goes on. For their product, leave out the +."
            )
        yield row


def _check_size(first: ValueList, repeats: int) -> None:
    """Refuses too many tasks before any is made, unless the first list can be read only once."""
    source = first.source
    if not isinstance(source, TextFile):
        check_task_count(len(source) * repeats)
    elif source.can_reread() and os.path.getsize(source.path) * repeats > MAX_TASKS:
        enough = MAX_TASKS // repeats + 1
        values = ValueList(replace(source, say=say_nothing)).values()
        check_task_count(sum(1 for _ in islice(values, enough)) * repeats)
    elif repeats > MAX_TASKS:
        check_task_count(repeats)
