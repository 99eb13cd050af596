"""A rough reading of a line of shell: enough to guess at its files and programs, not to run it."""

import os
import re
from collections.abc import Iterator
from itertools import dropwhile, islice

MAX_WORDS = 256
"""Words after this many are not looked at."""

_SYNTAX = re.compile(rb"""['"\\|&;<>()\n]""")
_TOKEN = re.compile(rb"""([|&;(\n])|(>[>|&]?\s?)?((?:[^\s'"\\|&;<>()]+|'[^']*'|"[^"]*"|\\.)+)""")
_QUOTED = re.compile(rb"""'([^']*)'|"([^"]*)"|\\(.)""")
_ASSIGNMENT = re.compile(rb"\w+=")
_SCRIPT = re.compile(rb".*\.(?:py|sh|[rR]|pl|jl|js|rb|m|jar)")
_SUBCOMMAND = re.compile(rb"[a-z][a-z_-]+")
_DIGITS = re.compile(rb"[0-9]+")
_MPIRUN = re.compile(rb"(?:mpirun|mpiexec|orterun)(?:\.\w+)?")
_COMMENT = re.compile(rb"(?:^|\s)#.*")
_PREFIX = re.compile(
    rb"(?:.*/)?(?:time|env|exec|nice|nohup|timeout|stdbuf)|\w+=.*|-.*|[0-9.]+[smhd]?", re.DOTALL
)
"""Programs that run the rest of the command, and their options."""


def commands_of(line: bytes) -> Iterator[list[bytes]]:
    """The words of each command in it, less the files that output is redirected to."""
    if not _SYNTAX.search(line):
        yield line.split()[:MAX_WORDS]
        return
    words: list[bytes] = []
    for token in islice(_TOKEN.finditer(line), MAX_WORDS):
        if token[3] and not token[2]:
            words.append(_QUOTED.sub(lambda quoted: quoted[quoted.lastindex or 0], token[3]))
        elif token[1] and words:
            yield words
            words = []
    if words:
        yield words


def arguments_of(line: bytes) -> set[bytes]:
    """Returns the arguments of the line's commands. Of `--in=a.txt`, only `a.txt` is kept."""
    return {word.rpartition(b"=")[2] for words in commands_of(line) for word in words[1:]}


def programs_of(line: bytes) -> bytes:
    """Returns the line's programs without their data, as in `bwa mem; gzip`."""
    programs = []
    for words in commands_of(line):
        while words and _ASSIGNMENT.match(words[0]):
            del words[0]
        kept = words[:1] + [word for word in words[1:3] if _SCRIPT.fullmatch(word)][:1]
        if words[2:] and not kept[1:] and b"/" not in words[0] and _SUBCOMMAND.fullmatch(words[1]):
            kept = words[:2]
        programs.append(_DIGITS.sub(b"#", b" ".join(kept)))
    return b"; ".join(filter(None, programs))


def starts_mpi(line: bytes) -> bool:
    """Whether one of the line's commands starts MPI ranks, as mpirun and srun do."""
    commands = commands_of(_COMMENT.sub(b"", line))
    return any(_starts_ranks(list(dropwhile(_PREFIX.fullmatch, words))) for words in commands)


def _starts_ranks(words: list[bytes]) -> bool:
    program = os.path.basename(words[0]) if words else b""
    if words[1:] == [b"--version"]:
        return False
    if program == b"srun":
        from matrix.formats.srun import read_request

        # Each rank of a task may start a step of one.
        request = read_request([*map(os.fsdecode, words[1:]), "PROGRAM"])
        return request is None or request.ranks != 1
    return bool(_MPIRUN.fullmatch(program))
