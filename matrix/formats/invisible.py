"""Characters in a task's values that cannot be seen, and so make its failure a riddle."""

import os
import unicodedata
from collections.abc import Sequence

from matrix.formats.wording import abridged
from matrix.model.command import Command
from matrix.model.pattern import Pattern

_CONTROLS = {"\t": "tab", "\n": "newline", "\r": "carriage return", "\ufeff": "byte-order mark"}


def hint_for(command: Command, values: Sequence[bytes], *options: Pattern | None) -> str | None:
    """A sentence that points at the first such character in a value that the task uses."""
    script = command.shown or command.script
    patterns = [one for one in (*command.words, script, *options) if isinstance(one, Pattern)]
    used = {one.column for pattern in patterns for one in pattern.placeholders()}
    # A value that is itself the script may have any spaces around it.
    is_script = script is not None and not script.fill(0, [b""] * len(values)).strip()
    for column, typed in enumerate(values, 1):
        value = os.fsdecode(typed.strip(b" \t\n") if is_script else typed)
        if column in used and (problem := unseen_in(value)):
            return f"The value {abridged(value, 60)!r} {problem}. Values are passed as written."
    return None


def unseen_in(value: str) -> str | None:
    """Spaces, tabs and newlines count only at the ends. A name that is not UTF-8 is no problem."""
    for verb, character in (("ends in", value[-1:]), ("starts with", value[:1])):
        if character.isspace() or (character and _is_invisible(character)):
            return f"{verb} {_name(character)}"
    inside = () if value.isprintable() else filter(_is_invisible, value)
    return next((f"holds {_name(one)}" for one in inside), None)


def _is_invisible(character: str) -> bool:
    kind = unicodedata.category(character)
    return character not in " \t\n" and kind in ("Cc", "Cf", "Zs", "Zl", "Zp")


def _name(character: str) -> str:
    name = _CONTROLS.get(character) or unicodedata.name(character, "control character").lower()
    is_plain = character in " \t\n\r"
    return f"a {name}" if is_plain else f"U+{ord(character):04X} ({name})"
