"""`matrix alloc add`, `list`, `pause`, `resume` and `remove`."""

import json
import math
import os
import re
import shlex
import sys
from typing import Literal

import click

from matrix.cli.options import common as o
from matrix.cli.options import values as v
from matrix.cli.options.shape import (
    idle_option,
)
from matrix.cli.render.allocations import show_policies
from matrix.cli.render.terminal import line, say, write
from matrix.client import access
from matrix.client.query.allocations import read_policies
from matrix.client.query.jobs import unfinished_jobs
from matrix.client.queue import policies
from matrix.client.session import Session
from matrix.client.startup import BRIEF
from matrix.client.submit.fit import Supply
from matrix.client.tables import read_table
from matrix.cluster.batch.submit import calls
from matrix.cluster.directory import Directory
from matrix.formats.wording import duration, listed, plural, printable
from matrix.model.errors import ClusterError, InputError
from matrix.model.policies import BY_USER, MAX_ALLOCATIONS, Policy, PolicyState
from matrix.model.resources import CORES, GPUS, MEMORY, Amount


def _parse_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,31}", text):
        raise InputError(f"{text!r} is not a name of up to 32 letters, digits, `_`, `.` and `-`.")
    return text


_NAME = v.Parsed("NAME", _parse_name)
_name_argument = click.argument("name", type=_NAME)


@click.group("alloc")
def alloc_command() -> None:
    """Let MATRIX ask Slurm or PBS for allocations while tasks are queued."""


@alloc_command.command("add")
@click.argument("system", type=click.Choice(["slurm", "pbs"], case_sensitive=False))
@click.argument("arguments", nargs=-1, metavar="[-- ARGS]")
@click.option("--time", "time_s", type=v.POSITIVE_DURATION, required=True, help="Of an allocation.")
@click.option("--max-nodes", type=v.POSITIVE, required=True, help="The most that run at once.")
@click.option("--name", type=_NAME, help="[default: slurm or pbs, with a number if that is taken]")
@click.option(
    "--nodes-each", type=v.POSITIVE, default=1, show_default=True, help="Nodes of an allocation."
)
@idle_option
@click.option("--budget", type=v.POSITIVE_DURATION, help="Node-hours in all, as in 200h.")
@click.option("--setup", default="", metavar="TEXT", help="Shell commands that run first.")
@click.option("--cores", type=v.CORE_COUNT, help="What a node has, until one has been seen.")
@click.option("--mem", type=v.SIZE, help="Likewise.")
@click.option("--gpus", type=v.GPU_COUNT, help="Likewise.")
@click.option("--dry-run", is_flag=True, help="Print the batch script, and change nothing.")
@o.common
def add_command(
    directory: Directory,
    as_json: bool,
    system: Literal["slurm", "pbs"],
    arguments: tuple[str, ...],
    time_s: float,
    max_nodes: int,
    name: str | None,
    nodes_each: int,
    idle: float,
    budget: float | None,
    setup: str,
    cores: int | None,
    mem: int | None,
    gpus: int | None,
    dry_run: bool,
) -> None:
    """Add an allocation policy. ARGS go to sbatch or qsub.

    From then on `submit`, `run` and Python executors leave their tasks to its allocations.

    \b
      matrix alloc add slurm --time 1h --max-nodes 8 -- --partition short
      matrix alloc add slurm --name gpu --time 4h --max-nodes 2 --gpus 4 -- -p gpu --gres gpu:4
    """
    declared = {CORES: cores, MEMORY: mem, GPUS: gpus}
    policy = Policy(
        name=name or _unused_name(directory, system),
        token=os.urandom(3).hex(),
        system=system,
        time_s=_whole_limit(system, time_s),
        max_nodes=max_nodes,
        nodes_each=nodes_each,
        idle_s=idle,
        budget_s=budget,
        declared=Amount({what: count for what, count in declared.items() if count is not None}),
        setup=os.fsencode(setup),
        arguments=tuple(map(os.fsencode, arguments)),
        python=os.fsencode(sys.executable),
        directory=os.getcwdb(),
        environment=dict(os.environb),
    )
    _check(policy)
    if dry_run:
        _print_script(policy, directory, as_json=as_json)
        return
    directory.create()
    if refusal := calls.trial(policy, directory):
        raise InputError(f"the policy is not added: {refusal.message}")
    with access.require(directory, BRIEF, queues=True) as session:
        state = policies.add(session, policy)
        if state.is_paused and not state.jobs:
            policies.remove(session, policy.name)
            raise InputError(f"the policy is not added: {state.reason}")
        _report(session, policy.name, state, as_json=as_json)
        _mention_jobs(session)


def _unused_name(directory: Directory, system: str) -> str:
    names = (system, *(f"{system}-{number}" for number in range(2, 100)))
    return next((name for name in names if not directory.policy_mark(name).exists()), system)


def _whole_limit(system: str, time_s: float) -> float:
    """Slurm counts in minutes, and PBS in seconds. Both round up."""
    unit_s = 60 if system == "slurm" else 1
    if (limit_s := math.ceil(time_s / unit_s) * unit_s) != time_s:
        say(f"--time is rounded up to {duration(limit_s)}")
    return float(limit_s)


def _check(policy: Policy) -> None:
    if policy.chains < 1:
        raise InputError("--nodes-each is more than --max-nodes.")
    if policy.chains > MAX_ALLOCATIONS:
        raise InputError(
            f"a policy runs at most {MAX_ALLOCATIONS:,} allocations at once. Raise --nodes-each."
        )
    if policy.budget_s is not None and policy.budget_s < policy.cost_s:
        raise InputError(
            f"--budget is less than one allocation, which may take {policy.cost_s / 3600:.4g} "
            "node-hours."
        )
    calls.check_arguments(policy)
    has_select = any(b"select=" in argument for argument in policy.arguments)
    if policy.system == "pbs" and not (policy.declared[CORES] or has_select):
        say("PBS gives one core of each node, unless you ask for more with --cores")


def _print_script(policy: Policy, directory: Directory, *, as_json: bool) -> None:
    name = f"{policy.prefix}1"
    command, script = calls.command(policy, directory, name), calls.script(policy, directory, name)
    if as_json:
        line(json.dumps({"command": command, "script": os.fsdecode(script)}))
    else:
        write(script + f"# Submitted with: {printable(shlex.join(command))}\n".encode())


def _mention_jobs(session: Session) -> None:
    """A policy runs every unfinished job, also one that was forgotten about long ago."""
    supply, runnable = Supply(session), []
    for reader in unfinished_jobs(session):
        try:
            for spec in reader.specs():
                supply.refuse_misfit(spec)
        except InputError as error:
            why = str(error).partition("\n")[0]
            say(f"job {reader.id} needs another policy, or will fail: {why}")
        else:
            runnable.append(reader.id)
    if runnable:
        say(f"unfinished jobs that will run: {listed(runnable)}")


def _report(session: Session, name: str, state: PolicyState, *, as_json: bool) -> None:
    pending, running = sum(j.is_pending for j in state.jobs), sum(j.is_running for j in state.jobs)
    say(
        f"policy {name} is {'paused' if state.is_paused else 'active'}, with "
        f"{plural(pending, 'allocation')} pending and {running} running"
        + (f"\n{state.reason}" if state.reason and state.reason != BY_USER else "")
    )
    if as_json:
        show_policies([one for one in read_policies(session) if one[0].name == name], as_json=True)


@alloc_command.command("list")
@o.common
def list_command(directory: Directory, as_json: bool) -> None:
    """List the policies, and their allocations."""
    found = []
    if directory.has_policy:
        found = read_table(directory, lambda table: policies.current(table, directory))
    show_policies(found, as_json=as_json)
    if not found:
        say(f"{directory.path} has no policy. `matrix alloc add` makes one.")


def _refuse_unknown(directory: Directory, name: str) -> None:
    if not directory.policy_mark(name).exists():
        raise InputError(f"there is no policy {name}. `matrix alloc list` shows them.")


def _pause(session: Session, name: str) -> PolicyState:
    state = policies.change(session, name, "pause")
    if ids := [job.id or job.name for job in state.jobs if job.is_pending]:
        raise ClusterError(
            f"policy {name} is paused, but these jobs could not be cancelled: {', '.join(ids)}.\n"
            "Repeat the command, or cancel them yourself."
        )
    return state


@alloc_command.command("pause")
@_name_argument
@o.common
def pause_command(directory: Directory, as_json: bool, name: str) -> None:
    """Ask for no more allocations, and cancel the pending ones. Running ones go on."""
    _refuse_unknown(directory, name)
    with access.require(directory, BRIEF, queues=True) as session:
        _report(session, name, _pause(session, name), as_json=as_json)


@alloc_command.command("resume")
@_name_argument
@o.common
def resume_command(directory: Directory, as_json: bool, name: str) -> int:
    """Ask for allocations again."""
    _refuse_unknown(directory, name)
    with access.require(directory, BRIEF, queues=True) as session:
        state = policies.change(session, name, "resume")
        _report(session, name, state, as_json=as_json)
    return int(state.is_paused)


@alloc_command.command("remove")
@_name_argument
@o.common
def remove_command(directory: Directory, as_json: bool, name: str) -> None:
    """Pause a policy, and delete it."""
    _refuse_unknown(directory, name)
    with access.require(directory, BRIEF, queues=True) as session:
        if not any(policy.name == name for policy, _ in read_policies(session)):
            directory.policy_mark(name).unlink()  # An `add` or a `remove` was interrupted.
            say(f"policy {name} is removed")
            return
        running = sum(job.is_running for job in _pause(session, name).jobs)
        last_seen = [one for one in read_policies(session) if one[0].name == name]
        policies.remove(session, name)
    going_on = f". {plural(running, 'allocation')} will go on until idle" * bool(running)
    say(f"policy {name} is removed{going_on}")
    if as_json:
        show_policies(last_seen, as_json=True)
