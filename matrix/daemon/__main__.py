"""`python -m matrix.daemon EPOCH_DIR streams NAME`, or `files HOST`, as a starter launches it.

They talk over its standard streams or, if the launcher carries none, through two files.
"""

import os
import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from matrix.daemon.epoch import STARTER, Epoch
from matrix.daemon.handshake import Channel, ChannelClosed, Greeting, Hello, Orders, Search, Target
from matrix.daemon.machine import survey
from matrix.daemon.process import serve
from matrix.launcher.slurm.daemon_step import leave_step
from matrix.model.errors import ClusterError
from zht.view import Member, View

STARTER_SILENCE_S = 120.0
"""Well beyond the time for which NFS may go on showing a file that has been replaced."""


def _search(line: Channel, epoch: Epoch, search: Search) -> Orders:
    from matrix.daemon.addresses import Beacon, addresses, probe

    beacon = Beacon(addresses(search.listen))
    line.send(Hello(survey(), os.path.exists(epoch.path / search.mark), tuple(beacon.targets)))
    line.send(list(probe(line.receive(list[Target])).items()))
    orders = line.receive(Orders)
    beacon.close()
    return orders


def _make_part(line: Channel, epoch: Epoch, part: Path) -> Epoch:
    part.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if part.parent.stat().st_uid != os.geteuid():  # Its owner could put another key in our way.
        raise ClusterError(f"{part.parent} belongs to another user. Choose your own with --dir.")
    part.mkdir(mode=0o700)
    try:
        line.receive_files(part)
        epoch.within(part).mark_as_part()
    except BaseException:
        shutil.rmtree(part)  # Nobody would come for half a part, and it has the key.
        raise
    return epoch.within(part)


def _meet(line: Channel, log: Path, member: Member) -> View:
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


def _watch_starter(epoch: Epoch) -> Callable[[], bool]:
    """Says whether it is still there. One on another host that is killed only stops beating."""
    last, since = epoch.heartbeat(STARTER), time.monotonic()

    def is_there() -> bool:
        nonlocal last, since
        if (heartbeat := epoch.heartbeat(STARTER)) != last:
            last, since = heartbeat, time.monotonic()
        is_silent = time.monotonic() - since >= STARTER_SILENCE_S
        return (heartbeat is None or heartbeat.may_be_alive) and not (
            is_silent or epoch.is_superseded()
        )

    return is_there


def _line_over_files(epoch: Epoch, host: str) -> Channel:
    ours, theirs = epoch.mail(host)
    if not os.path.exists(ours):
        raise ClusterError(
            f"this host does not see {epoch.cluster_dir}. The next allocation could not continue "
            "its work: choose a --dir on a shared file system."
        )
    return Channel.over_files(ours, theirs, _watch_starter(epoch))


def main(path: str, medium: str, who: str) -> None:
    os.chdir("/")
    epoch = Epoch(Path(path))
    line = _line_over_files(epoch, who) if medium == "files" else Channel.over_standard_streams()
    greeting = line.receive(Greeting)
    leave_step(greeting.variables)
    if greeting.search:
        orders = _search(line, epoch, greeting.search)
    else:
        line.send(Hello(survey()))
        orders = line.receive(Orders)
    if orders.part is not None:
        epoch = _make_part(line, epoch, Path(orders.part))
    serve(epoch, greeting.name, orders.settings, partial(_meet, line, epoch.log(greeting.name)))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except ChannelClosed:
        sys.exit("the command that was starting this cluster has gone")
    except (ClusterError, OSError) as error:
        sys.exit(f"matrix: {error}")
