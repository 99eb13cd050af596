"""`python -m matrix.daemon EPOCH_DIR streams NAME`, or `files HOST`, as a starter runs it.

The handshake goes over the standard streams or, under srun and pbsdsh, through two files. For a
later pilot, `files` has the suffix that its starter's name has.
"""

import os
import shutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from matrix.daemon.clock import ClusterClock
from matrix.daemon.epoch import STARTER, Epoch
from matrix.daemon.handshake import (
    Channel,
    ChannelClosed,
    Endpoint,
    Greeting,
    Hello,
    NodeSetup,
    RemoteChecks,
)
from matrix.daemon.machine import survey
from matrix.daemon.process import serve
from matrix.launcher.slurm.daemon_step import leave_step
from matrix.model.errors import ClusterError
from zht.view import Member, View

STARTER_SILENCE_S = 120.0
"""Well beyond the time for which NFS may go on showing a file that has been replaced."""


def _run_checks(channel: Channel, epoch: Epoch, checks: RemoteChecks, hello: Hello) -> NodeSetup:
    from matrix.daemon.addresses import Beacon, addresses, probe

    beacon = Beacon(addresses(checks.listen))
    sees_mark = os.path.exists(epoch.path / checks.mark)
    channel.send(replace(hello, sees_mark=sees_mark, endpoints=tuple(beacon.endpoints)))
    channel.send(list(probe(channel.receive(list[Endpoint])).items()))
    setup = channel.receive(NodeSetup)
    beacon.close()
    return setup


def _make_part(channel: Channel, epoch: Epoch, part: Path) -> Epoch:
    part.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if part.parent.stat().st_uid != os.geteuid():  # Its owner could swap in another key.
        raise ClusterError(f"{part.parent} belongs to another user. Choose your own with --dir.")
    part.mkdir(mode=0o700)
    try:
        channel.receive_files(part)
        epoch.within(part).mark_as_part()
    except BaseException:
        shutil.rmtree(part)  # Nobody would fetch half a part, and it contains the key.
        raise
    return epoch.within(part)


def _get_first_view(channel: Channel, epoch: Epoch, member: Member) -> View:
    channel.send(member)
    view_or_none: Any = View | None
    view: View = channel.receive(view_or_none) or epoch.views.first()
    # The ssh or srun that started us may exit as soon as we have answered.
    with epoch.log(member.name).open("ab") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    channel.send(None)
    with open(os.devnull, "r+b") as null:
        os.dup2(null.fileno(), sys.stdin.fileno())
        os.dup2(null.fileno(), sys.stdout.fileno())
    return view


def _watch_starter(epoch: Epoch, starter: str) -> Callable[[], bool]:
    """Returns a function that says whether the starter is still there.

    A starter that is killed on another host shows only by its heartbeat standing still.
    """
    last, since = epoch.heartbeat(starter), time.monotonic()

    def is_there() -> bool:
        nonlocal last, since
        if (heartbeat := epoch.heartbeat(starter)) != last:
            last, since = heartbeat, time.monotonic()
        is_silent = time.monotonic() - since >= STARTER_SILENCE_S
        return (heartbeat is None or heartbeat.may_be_alive) and not (
            is_silent or epoch.is_superseded()
        )

    return is_there


def _channel_over_files(epoch: Epoch, starter: str, host: str) -> Channel:
    ours, theirs = epoch.handshake_files(starter, host)
    if not os.path.exists(ours):
        raise ClusterError(
            f"this host does not see {epoch.cluster_dir}. The next allocation could not continue "
            "its work: choose a --dir on a shared file system."
        )
    return Channel.over_files(ours, theirs, _watch_starter(epoch, starter))


def main(path: str, medium: str, who: str) -> None:
    os.chdir("/")
    epoch = Epoch(Path(path))
    if medium.startswith("files"):
        channel = _channel_over_files(epoch, STARTER + medium.removeprefix("files"), who)
    else:
        channel = Channel.over_standard_streams()
    greeting = channel.receive(Greeting)
    leave_step(greeting.variables)
    hello = Hello(survey(), ClusterClock.of_wall_clock().boot_time)
    if greeting.checks:
        setup = _run_checks(channel, epoch, greeting.checks, hello)
    else:
        channel.send(hello)
        setup = channel.receive(NodeSetup)
    if setup.part is not None:
        epoch = _make_part(channel, epoch, Path(setup.part))
    serve(epoch, greeting.name, setup.settings, partial(_get_first_view, channel, epoch))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except ChannelClosed:
        sys.exit("the command that was starting this cluster has gone")
    except (ClusterError, OSError) as error:
        sys.exit(f"matrix: {error}")
