"""Starts daemons on this machine."""

import itertools
import selectors
import subprocess
import sys
from contextlib import ExitStack, suppress

from msgspec import json

from matrix.cluster.founding import Founding
from matrix.daemon.epoch import Epoch
from matrix.model.errors import ClusterError
from matrix.model.settings import NodeSettings
from zht.view import Member

START_S = 120.0


def start_daemons(founding: Founding, nodes: list[NodeSettings]) -> None:
    """If this fails, the daemons see their standard input close, and exit."""
    epoch = founding.epoch
    with ExitStack() as pipes:
        daemons = {}
        for name, settings in zip(founding.names, nodes, strict=True):
            daemon = daemons[name] = _spawn(epoch, name, settings)
            assert daemon.stdin and daemon.stdout
            pipes.enter_context(daemon.stdin)
            pipes.enter_context(daemon.stdout)
        members = [_await_member(epoch, name, daemon) for name, daemon in daemons.items()]
        view = json.encode(founding.complete(members)) + b"\n"
        for daemon in daemons.values():
            assert daemon.stdin
            # One that has died since is a lost node like any other.
            with suppress(BrokenPipeError), daemon.stdin:
                daemon.stdin.write(view)


def unused_name(epoch: Epoch) -> str:
    """A name for a node that joins. Its log reserves it, and outlives its store."""
    for number in itertools.count():
        try:
            epoch.log(name := f"n{number}").touch(exist_ok=False)
        except FileExistsError:
            continue
        break
    return name


def _spawn(epoch: Epoch, name: str, settings: NodeSettings) -> subprocess.Popen[bytes]:
    arguments = [str(epoch.path), name, json.encode(settings).decode()]
    with epoch.log(name).open("ab") as log:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "matrix.daemon", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd="/",
            start_new_session=True,
        )


def _await_member(epoch: Epoch, name: str, daemon: subprocess.Popen[bytes]) -> Member:
    assert daemon.stdout
    with selectors.DefaultSelector() as selector:
        selector.register(daemon.stdout, selectors.EVENT_READ)
        line = daemon.stdout.readline() if selector.select(START_S) else b""
    if not line:
        daemon.kill()
        daemon.wait()
        said = epoch.log(name).read_text(errors="replace").strip()[-2000:]
        raise ClusterError(f"node {name} did not start:\n{said or 'it said nothing'}")
    return json.decode(line, type=Member)
