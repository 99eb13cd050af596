"""Reads sbatch's options as its getopt_long does."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from matrix.model.errors import InputError

_FLAGS = {
    *("contiguous", "help", "hold", "ignore-pbs", "no-requeue", "overcommit", "oversubscribe"),
    *("parsable", "quiet", "reboot", "spread-job", "test-only", "usage", "use-min-nodes"),
    *("verbose", "version", "wait"),
    # These may have a value, but only in the same word.
    *("exclusive", "get-user-env", "nice", "no-kill", "propagate", "requeue"),
}
_SHORT = {
    pair[0]: pair[2:]
    for pair in (
        *("a=array", "A=account", "b=begin", "B=extra-node-info", "c=cpus-per-task"),
        *("C=constraint", "d=dependency", "D=chdir", "e=error", "F=nodefile", "G=gpus", "h=help"),
        *("H=hold", "i=input", "J=job-name", "k=no-kill", "L=licenses", "m=distribution"),
        *("M=clusters", "n=ntasks", "N=nodes", "o=output", "O=overcommit", "p=partition", "q=qos"),
        *("Q=quiet", "s=oversubscribe", "S=core-spec", "t=time", "v=verbose", "V=version"),
        *("w=nodelist", "W=wait", "x=exclude"),
    )
}
_SIZES = {
    *("ntasks", "ntasks-per-node", "tasks-per-node", "ntasks-per-socket", "ntasks-per-gpu"),
    *("cpus-per-task", "cpus-per-gpu", "mincpus", "extra-node-info"),
    *("sockets-per-node", "cores-per-socket", "mem", "mem-per-cpu", "mem-per-gpu"),
    *("gres", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task", "tres-per-task"),
    *("exclusive", "oversubscribe"),
}
"""The options that say what a job gets of a node."""
_KNOWN = {
    *(*_FLAGS, *_SHORT.values(), *_SIZES),
    *("cluster", "comment", "export", "open-mode", "time-min", "uid", "wrap"),
}
"""Sites and later releases have more options."""


class Option(NamedTuple):
    typed: str
    name: str
    """The long name, which may be abbreviated. Empty if the letter is not known."""
    value: str | None

    @property
    def meanings(self) -> set[str]:
        if self.name in _KNOWN:
            return {self.name}
        return {known for known in _KNOWN if self.name and known.startswith(self.name)}

    @property
    def word(self) -> str:
        """With each value in its option's word, sbatch can take no word for the script."""
        return f"--{self.name}" if self.value is None else f"--{self.name}={self.value}"

    @property
    def sizes_the_job(self) -> bool:
        return not _SIZES.isdisjoint(self.meanings)


def read_options(arguments: Iterable[str]) -> Iterator[Option | str]:
    """Yields the options, and each word that is neither an option nor the value of one."""
    words = deque(arguments)
    while words:
        word = words.popleft()
        name, equals, value = word[2:].partition("=")
        if word.startswith("--") and name:
            option = Option(f"--{name}", name, value if equals else None)
            yield option if equals else _with_value(option, words)
        elif word.startswith("-") and word[1:2] not in ("", "-"):
            yield from _short_options(word[1:], words)
        else:
            yield word


def _short_options(letters: str, words: deque[str]) -> Iterator[Option]:
    for index, letter in enumerate(letters, 1):
        option = Option(f"-{letter}", _SHORT.get(letter, ""), None)
        if index < len(letters) and (option.name not in _FLAGS or option.name == "no-kill"):
            yield option._replace(value=letters[index:])
            return
        yield _with_value(option, words)


def _with_value(option: Option, words: deque[str]) -> Option:
    """Take the next word, if it is the option's value."""
    if not option.meanings:
        has_value = bool(words) and not words[0].startswith("-") and words[0] != ":"
    else:
        has_value = not option.meanings <= _FLAGS
    if has_value and not words:
        raise InputError(f"sbatch's {option.typed} needs a value.")
    return option._replace(value=words.popleft()) if has_value else option
