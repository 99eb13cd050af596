"""Goes by ssh to the hosts that have a private part of the cluster directory."""

import atexit
import fcntl
import subprocess
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from matrix.cluster.bootstrap.process import python
from matrix.cluster.bootstrap.remote_commands import ssh
from matrix.daemon.epoch import Epoch, PrivatePart
from matrix.daemon.files import sync
from matrix.daemon.handshake import Channel, ChannelClosed
from matrix.daemon.part import Collect, Read, Remove
from matrix.model.errors import ClusterError

_AT_ONCE = 64
_EXIT_S = 10.0


class _Visit:
    def __init__(self, epoch: Epoch, name: str, away: PrivatePart) -> None:
        self._host = away.host
        self._said = tempfile.TemporaryFile()  # noqa: SIM115 - `close` closes it
        there = epoch.within(Path(away.part)).path
        process = self._process = subprocess.Popen(
            ssh(away.host, python("matrix.daemon.part", there, name)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._said,
        )
        assert process.stdin and process.stdout
        self.line = Channel.over_pipes(process.stdout, process.stdin)

    def remove(self, job: int | None) -> None:
        self.line.send(Remove(job))
        self.line.receive(type(None))

    def last_words(self) -> str:
        self._process.wait()
        self._said.seek(0)
        said = self._said.read().decode(errors="replace").strip().splitlines()
        return f"{self._host}: {said[-1] if said else 'no answer'}"

    def close(self) -> None:
        """The end of its input ends the far side, and ssh stays until that has exited."""
        with suppress(BrokenPipeError), self._said, self._process:
            try:
                self._process.communicate(timeout=_EXIT_S)
            except subprocess.TimeoutExpired:
                self._process.kill()


def collect_all(epoch: Epoch, *, accept_loss: bool) -> bool:
    """False if a daemon still lives."""
    with (epoch.path / "gathering").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        silent = _with_each(epoch, partial(_collect, epoch))
        if silent.keys() != epoch.away().keys():
            return False
        # The last view that a dead node has published. Those that it leaves out were evicted.
        view = epoch.view()
        said = [silent[name] for name in silent if view and name in view.by_name]
        if said and not accept_loss:
            raise ClusterError(
                "\n  ".join(["cannot reach hosts that hold records:", *said])
                + "\nTry again when they are back. If they are gone for good, or surely run no "
                "daemon, `matrix up --accept-loss` goes on with the other copies."
            )
        for name, away in epoch.away().items():
            with epoch.log(name).open("a") as log:
                print(f"matrix: {name}'s files are left in {away.host}:{away.part}", file=log)
            epoch.forget_away(name)
    return True


def _with_each(epoch: Epoch, act: Callable[[str, _Visit], None]) -> dict[str, str]:
    """Returns the nodes whose host could not be reached, with what ssh said."""

    def visit_one(name: str, away: PrivatePart) -> str | None:
        with closing(_Visit(epoch, name, away)) as visit:
            try:
                act(name, visit)
            except ChannelClosed:
                return visit.last_words() if name in epoch.away() else None
        return None

    away = epoch.away()
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        said = threads.map(visit_one, away, away.values())
        return {name: words for name, words in zip(away, said, strict=True) if words}


def _collect(epoch: Epoch, name: str, visit: _Visit) -> None:
    visit.line.send(Collect(stop=epoch.is_ordered_to_stop()))
    if visit.line.receive(bool):
        return
    _receive(visit.line, epoch.cluster_dir, epoch.path)
    if (heartbeat := epoch.heartbeat(name)) and not heartbeat.has_stopped:
        epoch.heartbeat_file(name).unlink()  # Or every reader would wait for it to stand still.
    epoch.forget_away(name)
    visit.remove(None)


def _receive(line: Channel, root: Path, beside: Path) -> None:
    """Each file appears whole."""
    with tempfile.TemporaryDirectory(dir=beside, prefix=".arriving-") as scratch:
        folders = set()
        for file in line.receive_files(Path(scratch)):
            home = root / file.relative_to(scratch)
            home.parent.mkdir(parents=True, exist_ok=True)
            file.replace(home)
            folders |= {home.parent, home.parent.parent}
        for folder in folders:
            sync(folder)


_visits: dict[PrivatePart, _Visit] = {}
"""Kept open, as a job's output is read file after file."""
_visiting = threading.Lock()


def read(epoch: Epoch, name: str, away: PrivatePart, output: Path) -> None:
    with _visiting:
        if away not in _visits:
            _visits[away] = _Visit(epoch, name, away)
            atexit.register(_visits[away].close)
        with suppress(ChannelClosed):  # Its reader reports it as lost.
            _visits[away].line.send(Read(int(output.parent.name), output.name))
            _receive(_visits[away].line, epoch.cluster_dir, epoch.path)


def remove_output(epoch: Epoch, job: int) -> None:
    _with_each(epoch, lambda _, visit: visit.remove(job))
