"""Finds the line of a failed program's output that tells what went wrong.

Programs seldom end with that line. A stack trace, a usage text or a launcher's notice follows it.
So each line gets a weight, and of the last few the highest wins, or the latest among equals.
"""

import re
from collections.abc import Iterator
from enum import IntEnum
from itertools import takewhile
from typing import NamedTuple

RECENT_LINES = 10
"""An error that is followed by so many plain lines is one that the program has survived."""
_LINES, _LETTERS = 2000, 1000
_PARAGRAPH_LINES = 4


class Weight(IntEnum):
    FILLER = 0
    """Advice that would suit any failure, or the heading of a stack trace."""
    DETAIL = 1
    """It belongs to another line: it is indented, or a frame of a stack."""
    ENDING = 2
    """It says only that something has ended, as the exit status does."""
    PLAIN = 3
    COMPLAINT = 4
    """It has a word such as "cannot" or "failed"."""
    ERROR = 5
    """It is labelled as an error, as in "ValueError: " or "[ERROR]"."""


class TellingLines(NamedTuple):
    lines: list[str]
    weight: Weight
    """That of the telling line."""


class _Line(NamedTuple):
    text: str
    weight: Weight


_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|\([0-B])")
_RULE = re.compile(r"\s*([-=*%#_])\1{19,}")
_WORD = re.compile(r"[^\W_]")
_USAGE = re.compile(r"(?i)\s*usage ?(:|$)")
_SNAKEMAKE = re.compile(
    r"(RuleException|WorkflowError):$|CalledProcessError in file|At least one job did not"
    r"|Building DAG|Using shell:|Select jobs to|Execute \d+ jobs|Shutting down, this"
    r"|Exiting because a job|Storing output in|Elapsed time: "
)
"""What the Snakemake around a job prints, whatever has gone wrong."""
_PATTERNS = {
    # The first that matches decides.
    r"^matrix: |^ +(what\(\)|Error|ERROR|FATAL):": Weight.ERROR,
    r"^  |^ [\[\d]|^#\d+ |^\[[\w.-]+:\d+\] (\[ ?\d+\]|\*\*\*)": Weight.DETAIL,
    r"(?i)(back|stack ?)trace|^traceback": Weight.FILLER,
    r"(?i)exit(ed with)? (code|status)|non-zero|error \d+$|stop \d+$|halted|\b(abort|exit)ing\b"
    r"|mpi_abort|terminated\.$": Weight.ENDING,
    r"(?i)^(\S+ ){0,4}\W?warn(ing)?\b": Weight.PLAIN,
    # In "test error: 0.03" it is a figure.
    r"(?i:error|exception|fatal|panic)(\[\w+\])? ?[:\]](?! *[-+.\de]+($|[,%]))|^ ?Error\b"
    r"|\b(ERROR|FATAL|CRITICAL)\b|\w(Error|Exception)($| in file)|\bpanicked at": Weight.ERROR,
    r"(?i)(?<!\bno )(?<!\b0 )\b(errors?\b(?! ?[:=]? *[-+.]?\d)|fail(ed|ure)\b|can(not|'t)\b|unable"
    r"|could(n't| not)|invalid|illegal|unknown|unrecogni[sz]ed|denied|missing|no (such|space)"
    r"|not (found|enough)|out of memory|segmentation fault)": Weight.COMPLAINT,
    r"(?i)--help|for (more|further) information|^node\.js v": Weight.FILLER,
}
_WEIGHTS = [(re.compile(pattern), weight) for pattern, weight in _PATTERNS.items()]


def find_telling(output: str, count: int) -> TellingLines:
    """The telling line, with what follows it and then what precedes it, up to `count` lines."""
    if not (lines := list(_weighed(_shown(output)))):
        return TellingLines([], Weight.FILLER)
    at = _telling(lines)
    (text, weight), rest = lines[at], lines[at + 1 :]
    if text.endswith(":") and rest:
        text = f"{text} {rest.pop(0).text.strip()}"
    after = [line.text for line in rest if line.weight not in (Weight.FILLER, Weight.ENDING)]
    shown = [*(line.text for line in lines[:at]), text, *after[: count - 1]][-count:]
    return TellingLines([text.strip()] if count == 1 else shown, weight)


def _telling(lines: list[_Line]) -> int:
    plain = [at for at, line in enumerate(lines) if line.weight == Weight.PLAIN]
    first = plain[-RECENT_LINES] if len(plain) >= RECENT_LINES else 0
    return max(range(first, len(lines)), key=lambda at: (lines[at].weight, at))


def _shown(output: str) -> list[str]:
    """The lines as a terminal would leave them: no colours, and a progress bar's last state."""
    lines = _ESCAPE.sub("", output).split("\n")[-_LINES:]
    return [line.rstrip().rpartition("\r")[2][:_LETTERS].expandtabs() for line in lines]


def _weighed(lines: list[str]) -> Iterator[_Line]:
    """Leaves out the lines that have no letter or digit, and Snakemake's."""
    is_usage = is_traceback = False
    for text, is_advice in _unboxed(lines):
        if not _WORD.search(text) or _SNAKEMAKE.match(text):
            continue
        weight = _weight(text)
        if is_traceback and not text[0].isspace():
            weight = Weight.ERROR  # Python ends with the exception, whatever its class is called.
        elif (is_usage or is_advice) and weight < Weight.ERROR:
            weight = Weight.FILLER
        elif _USAGE.match(text):
            weight, is_usage = Weight.ENDING, True
        is_traceback = text.startswith('  File "') or (is_traceback and text[0].isspace())
        yield _Line(text, weight)


def _weight(text: str) -> Weight:
    return next((weight for pattern, weight in _WEIGHTS if pattern.search(text)), Weight.PLAIN)


def _unboxed(lines: list[str]) -> Iterator[tuple[str, bool]]:
    """Says of each line whether it is advice: what follows the message, in a box of two rules.

    The message is the box's first paragraph, which becomes one line.
    """
    rules = [at for at, line in enumerate(lines) if _RULE.fullmatch(line)]
    del rules[: len(rules) % 2]  # Launchers speak last, so theirs must be paired.
    done = 0
    for top, bottom in zip(rules[::2], rules[1::2], strict=True):
        message = list(takewhile(bool, lines[top + 1 : bottom]))
        if 0 < len(message) <= _PARAGRAPH_LINES and not any(one[0] == " " for one in message):
            yield from ((line, False) for line in (*lines[done:top], " ".join(message)))
            yield from ((line, True) for line in lines[top + 1 + len(message) : bottom])
            done = bottom
    yield from ((line, False) for line in lines[done:])
