"""Starts daemons on other hosts.

Only ssh gives each daemon streams of its own. Under a batch system the handshake goes through files
in the cluster directory, which those hosts have to share anyway.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from matrix.cluster.batch import slurm
from matrix.cluster.bootstrap.daemons import StartingDaemon
from matrix.cluster.bootstrap.process import ChildProcess, NodeHost
from matrix.cluster.liveness import START_S
from matrix.daemon import remote_commands
from matrix.daemon.epoch import STARTER, Epoch
from matrix.daemon.files import allow_descriptors
from matrix.daemon.handshake import Channel
from matrix.daemon.interpreter import python
from matrix.formats.hosts import expand

_ENDED = re.compile(r"srun: error: (\S+): tasks? [\d,-]+: ")


class _SrunStep(ChildProcess):
    """A Slurm job's daemons, in one step. An srun for each would take five ports on this host."""

    def runs_on(self, host: str) -> bool:
        ended = _ENDED.findall(super().output_on(host))
        return super().runs_on(host) and not any(host in expand(hosts) for hosts in ended)

    def output_on(self, host: str) -> str:
        """Without repeated lines: daemons that fail together mostly print the same."""
        lines = dict.fromkeys(super().output_on(host).splitlines(keepends=True))
        return "".join(
            line for line in lines if not (ended := _ENDED.match(line)) or host in expand(ended[1])
        )


def spawn_daemons(
    epoch: Epoch, starter: str, hosts: Mapping[str, NodeHost], cleanup: ExitStack
) -> Iterator[StartingDaemon]:
    """All `hosts` have the same start method. Close `cleanup` when the handshakes are over."""
    allow_descriptors()
    daemon_command = partial(python, "matrix.daemon", epoch.path)
    names = [host.name for host in hosts.values()]
    method = next(iter(hosts.values())).start_method
    if method == "ssh":
        for name, host in hosts.items():
            command = remote_commands.ssh(host.name, daemon_command("streams", name))
            process = ChildProcess(command, epoch.log(name), has_streams=True)
            cleanup.callback(process.terminate)  # A daemon that has a view outlives its ssh.
            yield StartingDaemon(name, host, process, process.channel())
        return
    for file in (file for name in names for file in epoch.handshake_files(starter, name)):
        file.touch()
        cleanup.callback(file.unlink, missing_ok=True)
    suffix = starter.removeprefix(STARTER)
    in_step, errors = daemon_command(f"files{suffix}"), epoch.path / f"srun{suffix}.err"
    steps = _start_steps(hosts.values(), in_step, errors) if method == "srun" else {}
    for name, host in hosts.items():
        log = epoch.log(name)
        process = steps.get(host.name) or ChildProcess(
            remote_commands.pbsdsh(host.index, [*in_step, host.name], log),
            log,
            has_streams=False,
        )
        theirs, ours = epoch.handshake_files(starter, host.name)
        channel = Channel.over_files(ours, theirs, partial(process.runs_on, host.name))
        yield StartingDaemon(name, host, process, channel)


def _start_steps(
    hosts: Collection[NodeHost], daemon_command: list[str], errors: Path
) -> dict[str, _SrunStep]:
    """By host. Nodes with GPUs and nodes with none cannot be in one step."""

    def start(names: list[str], command: list[str], *, has_gpus: bool) -> _SrunStep:
        words = remote_commands.srun(names, command)
        variables = remote_commands.srun_environment(has_gpus=has_gpus)
        return _SrunStep(words, errors, has_streams=False, environment=variables)

    names = [host.name for host in hosts]
    with_gpus = [host.name for host in hosts if slurm.has_gpus(host)]
    # This empty step is also step 0, which Slurm's libpmi kills if a task aborts through it.
    empty_step = start((with_gpus or names)[:1], ["true"], has_gpus=bool(with_gpus))
    if empty_step.await_exit(START_S) != 0 and with_gpus:
        # Slurm 22.05 refuses GPUs to all steps of an --exclusive job on nodes that differ.
        with_gpus = []
        start(names[:1], ["true"], has_gpus=False).await_exit(START_S)
    steps: dict[str, _SrunStep] = {}
    if with_gpus:
        steps = dict.fromkeys(with_gpus, start(with_gpus, daemon_command, has_gpus=True))
    if others := [name for name in names if name not in steps]:
        steps |= dict.fromkeys(others, start(others, daemon_command, has_gpus=False))
    return steps
