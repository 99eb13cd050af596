"""A job's command, and how one task's values fill it in."""

import re
from collections.abc import Sequence

from msgspec import Struct

from matrix.model.pattern import Pattern
from matrix.model.quoting import quote, quote_always

__all__ = ["Command", "Pattern"]

_KEYWORDS = b"case coproc do done elif else esac fi for function if in select then time until while"
_BUILTINS = b"""
    . : alias bg bind break builtin caller cd command compgen complete compopt continue declare
    dirs disown echo enable eval exec exit export false fc fg getopts hash help history jobs kill
    let local logout mapfile popd printf pushd pwd read readarray readonly return set shift shopt
    source suspend test times trap true type typeset ulimit umask unalias unset wait
"""
_RESERVED = frozenset(_KEYWORDS.split())
_KNOWN_TO_BASH = _RESERVED.union(_BUILTINS.split())

# In a first word, "=" makes an assignment and "%" names a background job.
_PLAIN_WORDS = re.compile(rb"[ \t]*[\w@+:,./-]+(?:[ \t][\w@%+=:,./ \t-]*)?")

# Without --norc, bash reads ~/.bashrc when its environment suggests that sshd started it.
_BASH = (b"bash", b"--norc", b"-c")
_BASH_PIPEFAIL = (b"bash", b"--norc", b"-o", b"pipefail", b"-c")


class Command(Struct, frozen=True, omit_defaults=True):
    """Has either `words`, which are executed directly, or a `script` for bash."""

    words: tuple[bytes | Pattern, ...] = ()
    script: Pattern | None = None
    shown: Pattern | None = None
    """An equivalent script that is easier to read, for showing to the user."""
    pipefail: bool = True

    def argv(self, index: int, values: Sequence[bytes]) -> list[bytes]:
        """Returns the arguments to execute. A script is the last of them, and follows "-c"."""
        if self.script is None:
            return [
                word if isinstance(word, bytes) else word.fill(index, values) for word in self.words
            ]
        script = self.script.fill(index, values)
        if script.startswith((b"-", b"+")):
            script = b" " + script  # Or bash would take it for an option.
        return [*(_BASH_PIPEFAIL if self.pipefail else _BASH), script]

    def line(self, index: int, values: Sequence[bytes]) -> bytes:
        """Returns the task's command as a user would type it into bash."""
        if self.script is not None:
            return (self.shown or self.script).fill(index, values)
        program, *arguments = self.argv(index, values)
        is_syntax = program in _RESERVED or b"=" in program
        first = quote_always(program) if is_syntax else quote(program)
        return b" ".join([first, *map(quote, arguments)])

    def shortcut(self, index: int, values: Sequence[bytes]) -> list[bytes] | None:
        """Returns the script's words if it can be executed without a shell, and otherwise None.

        The caller must still check that the first word does not name a bash function.
        """
        if self.script is None:
            return None
        line = self.line(index, values)
        if not _PLAIN_WORDS.fullmatch(line):
            return None
        words = line.split()
        return None if words[0] in _KNOWN_TO_BASH else words

    def program(self) -> bytes | None:
        """Returns the program that every task executes directly, if there is one."""
        return self.words[0] if self.words and isinstance(self.words[0], bytes) else None
