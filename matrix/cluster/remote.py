"""Launches daemons on other hosts.

Only ssh gives each a stream of its own. Those of a batch system talk through the cluster
directory, which they have to share anyway.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial

from matrix.cluster import launchers
from matrix.cluster.crew import Recruit
from matrix.cluster.launch import Host, Launch, python
from matrix.daemon.epoch import Epoch
from matrix.daemon.files import allow_descriptors
from matrix.daemon.talk import Line
from matrix.formats.hosts import expand

_ENDED = re.compile(r"srun: error: (\S+): tasks? [\d,-]+: ")


class _Step(Launch):
    """All of a Slurm job's daemons. An srun for each would hold five ports on this host."""

    def runs_on(self, host: str) -> bool:
        ended = _ENDED.findall(super().said_on(host))
        return super().runs_on(host) and not any(host in expand(hosts) for hosts in ended)

    def said_on(self, host: str) -> str:
        """Daemons that fail together mostly say the same."""
        lines = dict.fromkeys(super().said_on(host).splitlines(keepends=True))
        return "".join(
            line for line in lines if not (ended := _ENDED.match(line)) or host in expand(ended[1])
        )


def recruit(epoch: Epoch, hosts: Mapping[str, Host], tidy: ExitStack) -> Iterator[Recruit]:
    """`hosts` have one launcher. `tidy` is closed when nobody talks to the daemons any more."""
    allow_descriptors()
    daemon = partial(python, "matrix.daemon", epoch.path)
    names = [host.name for host in hosts.values()]
    launcher = next(iter(hosts.values())).launcher
    if launcher == "ssh":
        for name, host in hosts.items():
            command = launchers.ssh(host.name, daemon("streams", name))
            launch = Launch(command, epoch.log(name), has_streams=True)
            tidy.callback(launch.dismiss)  # A daemon that has a view outlives its ssh.
            yield Recruit(name, host, launch, launch.line())
        return
    for file in (file for name in names for file in epoch.mail(name)):
        file.touch()
        tidy.callback(file.unlink, missing_ok=True)
    step = None
    if launcher == "srun":
        command, variables = launchers.srun(names, daemon("files")), launchers.srun_environment()
        step = _Step(command, epoch.path / "srun.err", has_streams=False, environment=variables)
    for name, host in hosts.items():
        log = epoch.log(name)
        launch = step or Launch(
            launchers.pbsdsh(host.index, daemon("files", host.name), log), log, has_streams=False
        )
        theirs, ours = epoch.mail(host.name)
        line = Line.over_files(ours, theirs, partial(launch.runs_on, host.name))
        yield Recruit(name, host, launch, line)
