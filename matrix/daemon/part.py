"""`python -m matrix.daemon.part EPOCH_DIR NAME`: serves the files of a node's private part.

It answers requests on its standard streams, over ssh, whether or not the node's daemon is alive.
"""

import os
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from matrix.daemon.epoch import Epoch, events_of, values_of
from matrix.daemon.files import names_in
from matrix.daemon.handshake import Channel, ChannelClosed
from zht.effects import Timing

STOP_S = 30.0
_POLL_S = 0.02
_BLOCK_BYTES = 1 << 20


class FetchAll(Struct, frozen=True, tag="Collect"):
    """The answer is whether the daemon is alive. If it is not, all of its files follow."""

    stop: bool
    known_values: frozenset[str] = frozenset()
    """The names of value files that need not be sent."""


class FetchOutput(Struct, frozen=True, tag="Read"):
    """The answer is an OutputBlock for each block of the file from `start` on, and then None."""

    job: int
    name: str
    start: int = 0


class OutputBlock(Struct, frozen=True):
    data: bytes
    start: int = 0
    """Where the answer's first block belongs. The first release always sends the whole file."""


class RemoveFiles(Struct, frozen=True, tag="Remove"):
    job: int | None
    """The job whose output and values to remove. None removes the whole part."""


def _is_alive(epoch: Epoch, name: str) -> bool:
    if (heartbeat := epoch.heartbeat(name)) is None or not heartbeat.may_be_alive:
        return False
    if not heartbeat.is_local:  # The host has rebooted, or only looks different to this login.
        time.sleep(Timing(epoch.settings().lease_s).silence_s)
    return heartbeat.is_local or epoch.heartbeat(name) != heartbeat


def _send_all(channel: Channel, epoch: Epoch, name: str, request: FetchAll) -> None:
    if request.stop:
        epoch.order_stop()
        deadline = time.monotonic() + STOP_S
        while _is_alive(epoch, name) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
    channel.send(is_alive := _is_alive(epoch, name))
    if not is_alive:
        store, values = epoch.store(name), epoch.cluster_dir.glob("values/*/[!.]*")
        files = [
            *epoch.path.glob("views/*.json"),
            *epoch.path.glob("view-*.json"),
            *epoch.path.glob(f"{name}.*"),
            *(store / file for file in names_in(store)),
            *epoch.cluster_dir.glob("output/*/*"),
            *(file for file in values if file.name not in request.known_values),
            *events_of(epoch.cluster_dir, epoch.number).glob("*"),
        ]
        channel.send_files(epoch.cluster_dir, filter(Path.is_file, files))


def _send_output(channel: Channel, output: Path, start: int) -> None:
    """Only as far as the file goes now, as it may grow faster than it can be sent."""
    with suppress(FileNotFoundError), output.open("rb") as file:
        left = os.fstat(file.fileno()).st_size - file.seek(start)
        while left > 0 and (data := file.read(min(left, _BLOCK_BYTES))):
            channel.send(OutputBlock(data, start))
            left -= len(data)
    channel.send(None)


def main(path: str, name: str) -> None:
    epoch, channel = Epoch(Path(path)), Channel.over_standard_streams()
    part = epoch.cluster_dir
    if not epoch.is_part:
        # It may have had the only record of a view, so the other copies cannot be trusted blindly.
        sys.exit(f"{part} is gone")
    while True:
        match channel.receive(FetchAll | FetchOutput | RemoveFiles):  # type: ignore[arg-type]
            case FetchAll() as request:
                _send_all(channel, epoch, name, request)
            case FetchOutput(job, file, start):
                _send_output(channel, part / "output" / str(job) / file, start)
            case RemoveFiles(None):
                shutil.rmtree(os.path.realpath(epoch.store(name)), ignore_errors=True)
                shutil.rmtree(part, ignore_errors=True)
                channel.send(None)
            case RemoveFiles(int(job)):
                for folder in part / "output" / str(job), values_of(part, job):
                    shutil.rmtree(folder, ignore_errors=True)
                channel.send(None)


if __name__ == "__main__":
    with suppress(ChannelClosed):
        main(*sys.argv[1:])
