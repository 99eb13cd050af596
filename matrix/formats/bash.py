"""Enough of bash's grammar to tell what surrounds each hole in a script.

Values reach a script in variables, which bash never parses. So a script that this module misreads
may print a variable's name where its value belongs, but its quotes cannot be closed by a value.
"""

import re
from dataclasses import dataclass, field
from typing import Literal

from matrix.model.errors import InputError

HOLE = b"\0"
"""Stands for a value. No script can contain it."""

Context = Literal["bare", "single", "double", "ansi", "document", "expansion", "unexpanded"]
"""Outside quotes; in '...', "...", $'...' or a here-document; in ${...} or $((...)); and where a
variable might not be expanded, as in {1..9}."""

_OPERATOR = re.compile(rb"<<<|<<-|<<|[<>]&|&>>?|>[>|]|<>|[<>](?!\()|[;&|()\n]")
_BLANKS = re.compile(rb"(?:[ \t]|\\\n)*")
_WORD_ENDS = b" \t\n;&|()<>"
_LEADING_KEYWORDS = frozenset(b"! { do elif else if then time until while".split())
_COMPARISONS = frozenset(b"-eq -ne -lt -le -gt -ge".split())
_ASSIGNMENT = re.compile(rb"\w+(?:\[.*\])?\+?=", re.DOTALL)
_SUBSCRIPT = re.compile(rb"\w*\[(?:[^][\n]|\[[^][]*\])*\](?=\+?=)")
_RANGE = re.compile(rb"\{[-\w\0]+(?:\.\.[-\w\0]+){1,2}\}")
_EVALUATES_ARGUMENTS = re.compile(rb"let |(?:declare|local|typeset) (?:-\w+ )*-\w*i")
_NAME_BEFORE_HOLE = re.compile(rb"\w+\0")
_BACKQUOTED = re.compile(rb"((?:[^\\`]|\\.)*)`", re.DOTALL)
_DELIMITER_QUOTES = re.compile(rb"""\\(.)|\$?'([^']*)'|\$?"([^"]*)\"""", re.DOTALL)
_LINE = re.compile(rb"[^\n]*\n?")
_CONTINUED_LINE = re.compile(rb"(?:\\.|[^\n])*\n?", re.DOTALL)


@dataclass
class Hole:
    context: Context
    arithmetic: bool = False
    """Bash may evaluate the value here, and evaluating text can run commands."""
    starts_command: bool = False
    may_form_syntax: bool = False
    """Even letters and digits could join the text around the hole to form syntax."""
    opaque: bool = False
    """No quoting that is written in place of the hole is sure to protect a value."""


def find_holes(script: bytes) -> list[Hole]:
    """Returns the holes in order. Raises InputError for a hole that no variable can fill."""
    scanner = _Scanner(script)
    scanner.commands()
    return scanner.holes


@dataclass
class _Statement:
    """Where the scanner is in a list of commands."""

    words: list[bytes] = field(default_factory=list)
    """The words of the current command, from its name on."""
    operand: list[Hole] = field(default_factory=list)
    """The holes of the last word."""
    in_test: bool = False
    open: list[bytes] = field(default_factory=list)
    """Each "(" and "case" not yet closed. A case's patterns end in a ")" that closes nothing."""
    documents: list[tuple[bytes, bytes]] = field(default_factory=list)
    """The operator and delimiter of each here-document that starts on the next line."""


class _Scanner:
    """Each method consumes one construct. Those that return holes return the construct's own,
    without those of commands nested in it."""

    def __init__(self, text: bytes) -> None:
        self.text = text
        self.at = 0
        self.holes: list[Hole] = []
        self._subscript_end = 0

    def commands(self, *, nested: bool = False) -> None:
        state = _Statement()
        while self.at < len(self.text):
            if self._match(_BLANKS):
                continue
            if self._take(b"#"):
                self._comment()
            elif self._arithmetic(b"(("):
                state.words = []
            elif (operator := self._match(_OPERATOR)) is None:
                self._command_word(state)
            elif operator == b")" and nested and not state.open:
                return
            else:
                self._operator(operator, state)
        if nested:
            raise _unclosed("$(")

    def _operator(self, operator: bytes, state: _Statement) -> None:
        if b"<" in operator or b">" in operator:
            self._redirection(operator, state)
            return
        if operator == b"(":
            state.open.append(operator)
        elif operator == b")" and state.open[-1:] == [b"("]:
            state.open.pop()
        elif operator == b"\n":
            while state.documents:
                self._document(*state.documents.pop(0))
        state.words = []

    def _redirection(self, operator: bytes, state: _Statement) -> None:
        self._match(_BLANKS)
        target, holes = self._word()
        if operator in (b"<<", b"<<-"):
            if HOLE in target:
                raise _misplaced("in a here-document's delimiter", "Use a fixed delimiter.")
            state.documents.append((operator, target))
        for hole in holes:
            # Bash expands the target of ">&" a second time if it is not a number.
            hole.arithmetic |= operator in (b">&", b"<&")

    def _command_word(self, state: _Statement) -> None:
        word, holes = self._word()
        words = state.words
        compared = state.in_test and bool(words) and words[-1] in _COMPARISONS
        evaluated = _EVALUATES_ARGUMENTS.match(b" ".join([*words[:4], b""])) is not None
        for hole in holes:
            hole.arithmetic |= compared or evaluated
            hole.starts_command = not words and not _ASSIGNMENT.match(word)
            hole.may_form_syntax |= hole.starts_command or state.in_test
        if state.in_test and word in _COMPARISONS:
            for hole in state.operand:
                hole.arithmetic = True
        state.operand = holes

        if state.in_test:
            state.in_test = word != b"]]"
        elif not words:
            if word in _LEADING_KEYWORDS or _ASSIGNMENT.match(word):
                return
            state.in_test = word == b"[["
            if word == b"case" and self._peek() in b" \t":
                state.open.append(word)
            elif word == b"esac" and state.open[-1:] == [b"case"]:
                state.open.pop()
        words.append(word)
        if (words[0], len(words)) in ((b"case", 3), (b"function", 2)):
            state.words = []  # A keyword may follow "case WORD in" and "function NAME".

    def _word(self) -> tuple[bytes, list[Hole]]:
        start = self.at
        if subscript := _SUBSCRIPT.match(self.text, start):
            self._subscript_end = subscript.end()
        holes: list[Hole] = []
        while self.at < len(self.text):
            if self._take(b"<(") or self._take(b">("):
                self.commands(nested=True)
            elif self._peek() in _WORD_ENDS:
                break
            elif sequence := self._match(_RANGE):
                holes += [self._hole("unexpanded") for _ in range(sequence.count(HOLE))]
            elif self._take(b"$'"):
                holes += self._quoted("ansi", b"'")
            elif self._take(b"'"):
                holes += self._quoted("single", b"'")
            elif self._take(b'"'):
                holes += self._quoted("double", b'"')
            else:
                holes += self._step("bare")
        word = self.text[start : self.at]
        touches_syntax = self._peek() in (b"<", b">", b"(")
        for hole in holes:
            hole.may_form_syntax = touches_syntax or bool(re.search(rb"[~[{]", word))
        return word, holes

    def _quoted(self, context: Context, closer: bytes) -> list[Hole]:
        holes: list[Hole] = []
        while not self._take(closer):
            if self.at >= len(self.text):
                raise _unclosed(closer.decode())
            holes += self._step(context)
        return holes

    def _step(self, context: Context) -> list[Hole]:
        """Consumes one character, escape or expansion."""
        character = self._peek()
        self.at += 1
        if character == HOLE:
            return [self._hole(context)]
        if character == b"\\" and context != "single":
            if self._peek() == HOLE:
                raise _misplaced("after a backslash", "Remove the backslash, or double it.")
            self.at += 1
        elif context not in ("single", "ansi"):
            if character == b"$":
                return self._dollar(context)
            if character == b"`":
                self._backquotes(context)
        return []

    def _dollar(self, context: Context) -> list[Hole]:
        if self._peek() == HOLE:
            raise _misplaced("after a $", "For a dollar sign before the value, write \\$.")
        if self._match(_NAME_BEFORE_HOLE):
            hole = self._hole(context)
            hole.opaque = True
            return [hole]
        if self._take(b"{"):
            self._expansion(b"", b"}")
        elif self._take(b"["):
            self._expansion(b"[", b"]")
        elif not self._arithmetic(b"((") and not self._take(b"$") and self._take(b"("):
            self.commands(nested=True)
        return []

    def _arithmetic(self, opener: bytes) -> bool:
        """Consumes nothing if the parentheses turn out to be subshells, as in ((a); b)."""
        start, known = self.at, len(self.holes)
        if self._take(opener):
            self._expansion(b"(", b")")
            if self._take(b")"):
                return True
        self.at = start
        del self.holes[known:]
        return False

    def _expansion(self, opener: bytes, closer: bytes) -> None:
        while not self._take(closer):
            if self.at >= len(self.text):
                raise _unclosed((opener or b"${").decode())
            after_colon = self.text[self.at - 1 : self.at] == b":"
            if opener and self._take(opener):
                self._expansion(opener, closer)
            elif (is_ansi := self._take(b"$'")) or self._take(b"'"):
                # Whether these quote anything depends on the operator and on the quotes outside.
                for hole in self._quoted("ansi" if is_ansi else "single", b"'"):
                    hole.arithmetic = hole.opaque = True
                    hole.context = "unexpanded"
            else:
                quoted = self._take(b'"')
                for hole in self._quoted("double", b'"') if quoted else self._step("expansion"):
                    hole.arithmetic = True
                    hole.opaque |= after_colon  # ${text:-1} is a default, not an offset.

    def _backquotes(self, context: Context) -> None:
        body = self._match(_BACKQUOTED)
        if body is None:
            raise _unclosed("`")
        escape = rb'\\([$`\\"])' if context == "double" else rb"\\([$`\\])"
        inner = _Scanner(re.sub(escape, rb"\1", body[:-1]))
        inner.commands()
        self._adopt(inner)

    def _document(self, operator: bytes, written: bytes) -> None:
        delimiter = _DELIMITER_QUOTES.sub(rb"\1\2\3", written)
        is_literal = delimiter != written
        body = b""
        while line := self._match(_LINE if is_literal else _CONTINUED_LINE):
            bare = line.replace(b"\\\n", b"") if not is_literal else line
            if (bare.lstrip(b"\t") if operator == b"<<-" else bare).rstrip(b"\n") == delimiter:
                break
            body += line
        if HOLE not in body:
            return
        if is_literal:
            raise _misplaced(
                "in a here-document whose delimiter is quoted",
                "Unquote the delimiter, or pass the value as an argument.",
            )
        inner = _Scanner(body)
        while inner.at < len(body):
            inner._step("document")
        self._adopt(inner)

    def _comment(self) -> None:
        comment = self.text[self.at :].partition(b"\n")[0]
        if HOLE in comment:
            raise _misplaced("in a comment", "Remove it, or quote the # that starts the comment.")
        self.at += len(comment)

    def _hole(self, context: Context) -> Hole:
        arithmetic = context in ("expansion", "unexpanded") or self.at <= self._subscript_end
        self.holes.append(Hole(context, arithmetic))
        return self.holes[-1]

    def _adopt(self, inner: "_Scanner") -> None:
        for hole in inner.holes:
            hole.opaque = True
        self.holes += inner.holes

    def _peek(self) -> bytes:
        return self.text[self.at : self.at + 1]

    def _take(self, token: bytes) -> bool:
        found = self.text.startswith(token, self.at)
        if found:
            self.at += len(token)
        return found

    def _match(self, pattern: re.Pattern[bytes]) -> bytes | None:
        found = pattern.match(self.text, self.at)
        if found is None:
            return None
        self.at = found.end()
        return found[0]


def _misplaced(where: str, fix: str) -> InputError:
    return InputError(
        f"the command has a placeholder {where}, where bash cannot take a value.\n"
        f"{fix} For the braces themselves, double them: {{{{}}}}."
    )


def _unclosed(opener: str) -> InputError:
    return InputError(f"the command opens {opener} and never closes it. Close it, or escape it.")
