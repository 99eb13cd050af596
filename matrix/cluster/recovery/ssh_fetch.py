"""Fetches files by ssh from the hosts that have a private part of the cluster directory."""

import atexit
import fcntl
import os
import shutil
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from matrix.daemon.epoch import Epoch, PrivatePart
from matrix.daemon.files import sync
from matrix.daemon.handshake import ChannelClosed
from matrix.daemon.interpreter import python
from matrix.daemon.part import FetchAll, FetchOutput, OutputBlock, RemoveFiles
from matrix.daemon.remote_commands import ssh
from matrix.daemon.remote_process import RemoteProcess
from matrix.model.errors import ClusterError

_AT_ONCE = 64


class _SshSession(RemoteProcess):
    """An ssh to one host, with `matrix.daemon.part` at the other end."""

    def __init__(self, epoch: Epoch, name: str, part: PrivatePart) -> None:
        self._host = part.host
        remote_epoch = epoch.within(Path(part.part)).path
        super().__init__(ssh(part.host, python("matrix.daemon.part", remote_epoch, name)))

    def remove(self, job: int | None) -> None:
        self.channel.send(RemoveFiles(job))
        self.channel.receive(type(None))

    def extend(self, output: Path, start: int) -> None:
        self.channel.send(FetchOutput(int(output.parent.name), output.name, start))
        block_or_end: Any = OutputBlock | None
        if block := self.channel.receive(block_or_end):
            with _extending(output) as copy:
                copy.seek(block.start)
                while block:
                    copy.write(block.data)
                    block = self.channel.receive(block_or_end)

    def error(self) -> str:
        return f"{self._host}: {super().error()}"


def fetch_all(epoch: Epoch, *, accept_loss: bool) -> bool:
    """Returns False if the daemon of a private part is still alive.

    Several clients may do this at once: a dead node's files no longer change, so each installs the
    same bytes. The lock only saves them the transfer, where the file system has locks.
    """
    with (epoch.path / "gathering").open("a") as lock:
        with suppress(OSError):  # Lustre without `flock` gives ENOSYS, and NFS may give ENOLCK.
            fcntl.flock(lock, fcntl.LOCK_EX)
        unreachable = _with_each(epoch, partial(_fetch_part, epoch))
        if unreachable.keys() != epoch.private_parts().keys():
            return False
        # The last view that a dead node has published. Nodes that are not in it were evicted.
        view = epoch.view()
        errors = [unreachable[name] for name in unreachable if view and name in view.by_name]
        if errors and not accept_loss:
            raise ClusterError(
                "\n  ".join(["cannot reach hosts that hold records:", *errors])
                + "\nTry again when they are back. If they are gone for good, or surely run no "
                "daemon, `matrix up --accept-loss` goes on with the other copies."
            )
        for name, part in epoch.private_parts().items():
            with epoch.log(name).open("a") as log:
                print(f"matrix: {name}'s files are left in {part.host}:{part.part}", file=log)
            with suppress(FileNotFoundError):
                epoch.forget_private_part(name)
    return True


def _with_each(epoch: Epoch, act: Callable[[str, _SshSession], None]) -> dict[str, str]:
    """Run `act` for each private part. Returns ssh's error for each node that was unreachable."""

    def with_one(name: str, part: PrivatePart) -> str | None:
        with closing(_SshSession(epoch, name, part)) as session:
            try:
                act(name, session)
            except ChannelClosed:
                return session.error() if name in epoch.private_parts() else None
        return None

    parts = epoch.private_parts()
    with ThreadPoolExecutor(_AT_ONCE) as threads:
        errors = threads.map(with_one, parts, parts.values())
        return {name: error for name, error in zip(parts, errors, strict=True) if error}


def _fetch_part(epoch: Epoch, name: str, session: _SshSession) -> None:
    known = frozenset(file.name for file in epoch.cluster_dir.glob("values/*/[!.]*"))
    session.channel.send(FetchAll(epoch.is_ordered_to_stop(), known))
    if session.channel.receive(bool):
        return
    try:
        with tempfile.TemporaryDirectory(dir=epoch.path, prefix=".arriving-") as scratch:
            files = session.channel.receive_files(Path(scratch))
            # A part is removed only after it is forgotten. If it is not yet, we have all of it.
            if name not in epoch.private_parts():
                return
            _install(files, Path(scratch), epoch.cluster_dir)
        if (heartbeat := epoch.heartbeat(name)) and not heartbeat.has_stopped:
            # Or every reader would wait for it to stand still.
            epoch.heartbeat_file(name).unlink(missing_ok=True)
        epoch.forget_private_part(name)
    except FileNotFoundError:
        if name in epoch.private_parts():
            raise
        return  # Another client was quicker, and may even have deleted the epoch by now.
    session.remove(None)


def _install(files: list[Path], scratch: Path, root: Path) -> None:
    """Each file appears whole, unless it is output of which we have a beginning."""
    folders = set()
    for file in files:
        target = root / file.relative_to(scratch)
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_relative_to(root / "output") and target.exists():
            with file.open("rb") as whole, _extending(target) as copy:
                shutil.copyfileobj(whole, copy)
            sync(target)
        else:
            file.replace(target)
        folders |= {target.parent, target.parent.parent}
    for folder in folders:
        sync(folder)


def _extending(output: Path) -> BinaryIO:
    """Open our copy of an output file, which is always a beginning of the original.

    It is written in place, as a resumed job may have a link to it, and is never cut short. So
    clients that fetch it at the same time only write the same bytes to the same places.
    """
    output.parent.mkdir(parents=True, exist_ok=True)
    return open(os.open(output, os.O_WRONLY | os.O_CREAT, 0o600), "wb")


_sessions: dict[PrivatePart, _SshSession] = {}
"""Kept open, as a job's output is fetched again and again while it grows."""
_sessions_lock = threading.Lock()


def fetch_output(epoch: Epoch, name: str, part: PrivatePart, output: Path, start: int) -> bool:
    """Add what the original has beyond our copy's `start` bytes. Returns whether it answered."""
    with _sessions_lock:
        if part not in _sessions:
            _sessions[part] = _SshSession(epoch, name, part)
            atexit.register(_sessions[part].close)
        try:
            _sessions[part].extend(output, start)
        except BaseException as error:
            # The rest of this answer would be taken for the answer about another file.
            atexit.unregister(_sessions[part].close)
            _sessions.pop(part).close()
            if not isinstance(error, ChannelClosed):
                raise
        return part in _sessions


def remove_files(epoch: Epoch, job: int) -> None:
    _with_each(epoch, lambda _, session: session.remove(job))
