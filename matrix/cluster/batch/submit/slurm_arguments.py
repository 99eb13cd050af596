"""Reading a policy's ARGS as sbatch would."""

import os
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from matrix.cluster.batch.submit import refusals
from matrix.model.errors import InputError
from matrix.model.policies import Policy

_CLUSTER = "MATRIX watches one Slurm cluster. Run `matrix alloc add` on the cluster that you want."
_REFUSED = {
    **dict.fromkeys(("time", "time-min"), refusals.TIME),
    **dict.fromkeys(("clusters", "cluster"), _CLUSTER),
    **dict.fromkeys(("output", "error"), refusals.OUTPUT),
    **dict.fromkeys(("quiet", "help", "usage", "version"), refusals.NO_ID),
    "nodes": refusals.NODES,
    "job-name": refusals.NAME,
    "array": refusals.ARRAY,
    "dependency": refusals.DEPENDENCY,
    "wrap": refusals.SCRIPT,
    "wait": refusals.WAITING,
    "hold": refusals.HOLD,
    "test-only": refusals.DRY_RUN,
    "uid": refusals.USER,
}
_SIZES = {
    *("ntasks", "ntasks-per-node", "tasks-per-node", "ntasks-per-socket", "ntasks-per-gpu"),
    *("cpus-per-task", "cpus-per-gpu", "mincpus", "extra-node-info"),
    *("sockets-per-node", "cores-per-socket", "mem", "mem-per-cpu", "mem-per-gpu"),
    *("gres", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task", "tres-per-task"),
    *("exclusive", "oversubscribe"),
}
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
_KNOWN = {*_REFUSED, *_SIZES, *_FLAGS, *_SHORT.values(), "comment"}
"""Sites and later releases have more options. Those are passed on."""


class Option(NamedTuple):
    typed: str
    name: str
    """The long name, which may be abbreviated."""
    value: str | None

    @property
    def meanings(self) -> set[str]:
        if self.name in _KNOWN:
            return {self.name}
        return {known for known in _KNOWN if known.startswith(self.name)}

    @property
    def word(self) -> str:
        """With each value in its option's word, sbatch can take no word for the script."""
        return f"--{self.name}" if self.value is None else f"--{self.name}={self.value}"

    @property
    def sizes_the_job(self) -> bool:
        return not _SIZES.isdisjoint(self.meanings)


def check(policy: Policy) -> None:
    refused = _REFUSED | ({} if policy.budget_s is None else {"requeue": refusals.REQUEUE})
    for option in parse(policy):
        if meanings := option.meanings & refused.keys():
            raise _refusal(option.typed, refused[min(meanings)])
        value = option.value or ""
        if "no-kill" in option.meanings and value:
            raise _refusal(option.word, "MATRIX outlives the loss of a node. Leave it out.")
        # sbatch would lower the number of nodes to that of the tasks.
        if option.name == "ntasks" and value.isdecimal() and int(value) < policy.nodes_each:
            advice = f"That is too few for {policy.nodes_each} nodes. Use --ntasks-per-node."
            raise _refusal(option.word, advice)
    for name in ("SBATCH_CLUSTERS", "SLURM_CLUSTERS"):
        if policy.environment.get(name.encode()):
            raise _refusal(f"${name}", f"{_CLUSTER} There, first type `unset {name}`.")


def parse(policy: Policy) -> list[Option]:
    words, options = deque(map(os.fsdecode, policy.arguments)), []
    while words:
        word = words.popleft()
        name, equals, value = word[2:].partition("=")
        if word.startswith("--") and name:
            option = Option(f"--{name}", name, value if equals else None)
            options.append(option if equals else _with_value(option, words))
        elif word.startswith("-") and word[1:2] not in ("", "-"):
            options += _short_options(word[1:], words)
        elif word == ":":
            raise _refusal("`:`", "Add a policy for each sort of node instead.")
        elif options and options[-1].value is None:
            advice = f"If it is a value, type {options[-1].word}={word}. {refusals.SCRIPT}"
            raise _refusal(repr(word), advice)
        else:
            raise _refusal(repr(word), f"It would be taken for the script. {refusals.SCRIPT}")
    return options


def _short_options(letters: str, words: deque[str]) -> Iterator[Option]:
    for index, letter in enumerate(letters):
        if letter not in _SHORT:
            raise _refusal(f"-{letter}", "MATRIX does not know it. Type the option's long name.")
        option, rest = Option(f"-{letter}", _SHORT[letter], None), letters[index + 1 :]
        if rest and (option.name not in _FLAGS or option.name == "no-kill"):
            yield option._replace(value=rest)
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


def _refusal(typed: str, advice: str) -> InputError:
    return refusals.refusal("sbatch", typed, advice)
