"""`python -m matrix.daemon EPOCH_DIR NAME [files]`, as a cluster's starter launches it.

They talk over its standard streams or, if the launcher carries none, through two files.
"""

import os
import sys
from functools import partial
from pathlib import Path

from matrix.daemon.addresses import Beacon, Target, addresses, probe
from matrix.daemon.epoch import STARTER, Epoch
from matrix.daemon.machine import survey
from matrix.daemon.process import serve
from matrix.daemon.talk import Greeting, Hangup, Hello, Line, Orders
from matrix.execution.steps import leave_step
from matrix.model.errors import ClusterError
from matrix.model.settings import NodeSettings
from zht.view import Member, View


def _prepare(line: Line, epoch: Epoch) -> tuple[Epoch, NodeSettings]:
    greeting = line.receive(Greeting)
    leave_step(greeting.variables)
    beacon = Beacon([] if greeting.is_near else addresses(greeting.listen))
    line.send(Hello(survey(), os.path.exists(epoch.path / greeting.mark), beacon.targets))
    line.send(list(probe(line.receive(list[Target])).items()))
    orders = line.receive(Orders)
    beacon.close()
    if orders.part is not None:
        part = Path(orders.part)
        part.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        part.mkdir(mode=0o700)
        line.receive_files(part)
        epoch = epoch.within(part)
        epoch.mark_as_part()
    return epoch, orders.settings


def _meet(line: Line, log: Path, member: Member) -> View:
    line.send(member)
    view = line.receive(View)
    # Whatever launched us may go as soon as we have answered.
    with log.open("ab") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    line.send(None)
    with open(os.devnull, "r+b") as null:
        os.dup2(null.fileno(), sys.stdin.fileno())
        os.dup2(null.fileno(), sys.stdout.fileno())
    return view


def _is_starting(epoch: Epoch) -> bool:
    starter = epoch.beat(STARTER)
    return (starter is None or starter.may_be_alive) and not epoch.is_superseded()


def main(path: str, name: str, uses_files: str = "") -> None:
    os.chdir("/")
    epoch = Epoch(Path(path))
    line = Line.over_standard_streams()
    if uses_files:
        line = Line.over_files(*epoch.mail(name), partial(_is_starting, epoch))
    epoch, settings = _prepare(line, epoch)
    serve(epoch, name, settings, partial(_meet, line, epoch.log(name)))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except Hangup:
        sys.exit("the command that was starting this cluster has gone")
    except (ClusterError, OSError) as error:
        sys.exit(f"matrix: {error}")
