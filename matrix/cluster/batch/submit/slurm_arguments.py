"""Reading a policy's ARGS as sbatch would."""

import os

from matrix.cluster.batch.submit import refusals
from matrix.formats.sbatch import Option, read_options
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
    """Options that we do not know are passed on."""
    options: list[Option] = []
    for one in read_options(map(os.fsdecode, policy.arguments)):
        if isinstance(one, Option):
            if not one.name:
                raise _refusal(one.typed, "MATRIX does not know it. Type the option's long name.")
            options.append(one)
        elif one == ":":
            raise _refusal("`:`", "Add a policy for each sort of node instead.")
        elif options and options[-1].value is None:
            advice = f"If it is a value, type {options[-1].word}={one}. {refusals.SCRIPT}"
            raise _refusal(repr(one), advice)
        else:
            raise _refusal(repr(one), f"It would be taken for the script. {refusals.SCRIPT}")
    return options


def _refusal(typed: str, advice: str) -> InputError:
    return refusals.refusal("sbatch", typed, advice)
