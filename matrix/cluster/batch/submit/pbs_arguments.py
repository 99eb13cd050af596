"""Reading a policy's ARGS as qsub would."""

import getopt
import os
import re

from matrix.cluster.batch.submit import refusals
from matrix.model.errors import InputError
from matrix.model.policies import Policy

Options = list[tuple[str, str]]
"""As getopt returns them."""

_LETTERS = "a:A:c:C:e:fhIj:J:k:l:m:M:N:o:p:P:q:r:R:S:u:v:VW:Xz"
_REFUSED = {
    **dict.fromkeys(("-o", "-e", "-k"), refusals.OUTPUT),
    **dict.fromkeys(("-I", "-X", "-W block", "-W interactive", "-W pwd"), refusals.WAITING),
    **dict.fromkeys(("-l walltime", "-l min_walltime", "-l max_walltime"), refusals.TIME),
    **dict.fromkeys(("-l nodes", "-l nodect"), refusals.NODES),
    **dict.fromkeys(("-N", "-W job_name"), refusals.NAME),
    **dict.fromkeys(("-h", "-W hold_types"), refusals.HOLD),
    "-J": refusals.ARRAY,
    "-S": refusals.SCRIPT,
    "-u": refusals.USER,
    "-z": refusals.NO_ID,
    "-W depend": refusals.DEPENDENCY,
}
_SETTING = re.compile(r"""(?:"[^"]*"|'[^']*'|[^,])+""")


def check(policy: Policy) -> None:
    options = parse(policy)
    for option, value in options:
        for typed in (option, *(f"{option} {name}" for name in _settings(value))):
            if typed in _REFUSED:
                raise _refusal(typed, _REFUSED[typed])
        if option == "-r" and value != "n" and policy.budget_s is not None:
            raise _refusal(f"-r {value}", refusals.REQUEUE)
        if option == "-q" and "@" in value:
            advice = "MATRIX watches one server. Name it in $PBS_SERVER, and give -q only a queue."
            raise _refusal(f"-q {value}", advice)
    if (select := resources(options).get("select")) is not None:
        counts = (chunk.partition(":")[0].strip() for chunk in select.split("+"))
        chunks = sum(int(count) if count.isdecimal() else 1 for count in counts)
        if chunks != policy.nodes_each:
            raise InputError(
                f"-l select={select} does not agree with --nodes-each {policy.nodes_each}. "
                f"Give --nodes-each {chunks} before the `--`, or change the number of chunks."
            )


def parse(policy: Policy) -> Options:
    try:
        options, rest = getopt.getopt(list(map(os.fsdecode, policy.arguments)), _LETTERS)
    except getopt.GetoptError as error:
        raise InputError(f"qsub's {error.msg}. See `man qsub` of OpenPBS.") from error
    if rest:
        raise _refusal(repr(rest[0]), f"It would be taken for the script. {refusals.SCRIPT}")
    return options


def words(options: Options) -> list[str]:
    """These leave out a final `--`, which would make a command of the options that follow."""
    found = []
    for option, value in options:
        found += [option, value] if f"{option[1]}:" in _LETTERS else [option]
    return found


def resources(options: Options) -> dict[str, str]:
    return _settings(",".join(value for option, value in options if option == "-l"))


def _settings(text: str) -> dict[str, str]:
    """Of `a=1,b="2,3"`. PBS ignores the case of names."""
    parts = (setting.partition("=") for setting in _SETTING.findall(text))
    return {name.strip().lower(): value.strip(" \"'") for name, _, value in parts}


def _refusal(typed: str, advice: str) -> InputError:
    return refusals.refusal("qsub", typed, advice)
