"""Launches daemons on other hosts.

Only ssh gives each a stream of its own. Those of a batch system talk through the cluster
directory, which they have to share anyway.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack
from functools import partial

from matrix.cluster.batch import slurm
from matrix.cluster.bootstrap import remote_commands
from matrix.cluster.bootstrap.daemons import START_S, StartingDaemon
from matrix.cluster.bootstrap.process import Host, Launch, python
from matrix.daemon.epoch import Epoch
from matrix.daemon.files import allow_descriptors
from matrix.daemon.handshake import Channel
from matrix.formats.hosts import expand

_ENDED = re.compile(r"srun: error: (\S+): tasks? [\d,-]+: ")


class _Step(Launch):
    """A Slurm job's daemons, in one step. An srun for each would hold five ports on this host."""

    def runs_on(self, host: str) -> bool:
        ended = _ENDED.findall(super().said_on(host))
        return super().runs_on(host) and not any(host in expand(hosts) for hosts in ended)

    def said_on(self, host: str) -> str:
        """Daemons that fail together mostly say the same."""
        lines = dict.fromkeys(super().said_on(host).splitlines(keepends=True))
        return "".join(
            line for line in lines if not (ended := _ENDED.match(line)) or host in expand(ended[1])
        )


def recruit(epoch: Epoch, hosts: Mapping[str, Host], tidy: ExitStack) -> Iterator[StartingDaemon]:
    """`hosts` have one launcher. `tidy` is closed when nobody talks to the daemons any more."""
    allow_descriptors()
    daemon = partial(python, "matrix.daemon", epoch.path)
    names = [host.name for host in hosts.values()]
    launcher = next(iter(hosts.values())).launcher
    if launcher == "ssh":
        for name, host in hosts.items():
            command = remote_commands.ssh(host.name, daemon("streams", name))
            launch = Launch(command, epoch.log(name), has_streams=True)
            tidy.callback(launch.dismiss)  # A daemon that has a view outlives its ssh.
            yield StartingDaemon(name, host, launch, launch.line())
        return
    for file in (file for name in names for file in epoch.mail(name)):
        file.touch()
        tidy.callback(file.unlink, missing_ok=True)
    steps = _start_steps(epoch, hosts.values(), daemon("files")) if launcher == "srun" else {}
    for name, host in hosts.items():
        log = epoch.log(name)
        launch = steps.get(host.name) or Launch(
            remote_commands.pbsdsh(host.index, daemon("files", host.name), log),
            log,
            has_streams=False,
        )
        theirs, ours = epoch.mail(host.name)
        line = Channel.over_files(ours, theirs, partial(launch.runs_on, host.name))
        yield StartingDaemon(name, host, launch, line)


def _start_steps(epoch: Epoch, hosts: Collection[Host], daemon: list[str]) -> dict[str, _Step]:
    """By host. Nodes with GPUs and nodes with none cannot be in one step."""

    def start(names: list[str], command: list[str], *, has_gpus: bool) -> _Step:
        words = remote_commands.srun(names, command)
        variables = remote_commands.srun_environment(has_gpus=has_gpus)
        return _Step(words, epoch.path / "srun.err", has_streams=False, environment=variables)

    names = [host.name for host in hosts]
    with_gpus = [host.name for host in hosts if slurm.has_gpus(host)]
    # This empty step is also step 0, which Slurm's libpmi kills if a task aborts through it.
    trial = start((with_gpus or names)[:1], ["true"], has_gpus=bool(with_gpus))
    if trial.await_exit(START_S) != 0 and with_gpus:
        # Slurm 22.05 refuses GPUs to all steps of an --exclusive job on nodes that differ.
        with_gpus = []
        start(names[:1], ["true"], has_gpus=False).await_exit(START_S)
    steps: dict[str, _Step] = {}
    if with_gpus:
        steps = dict.fromkeys(with_gpus, start(with_gpus, daemon, has_gpus=True))
    if others := [name for name in names if name not in steps]:
        steps |= dict.fromkeys(others, start(others, daemon, has_gpus=False))
    return steps
