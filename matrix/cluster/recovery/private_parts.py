"""The parts of a cluster directory that lie on hosts which do not see it.

A node on such a host has a *private part*: its store, and a copy of the key and the settings. The
node counts as alive until an ssh fetch finds it dead and brings its files back, so the directory is
never read, or used again, while some of it is missing. Most clusters have no private part, and
never import `ssh_fetch`.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from matrix.cluster.directory import Directory
from matrix.daemon.epoch import Epoch, PrivatePart, values_of
from matrix.model.errors import ClusterError

if TYPE_CHECKING:
    from matrix.daemon.handshake import Channel


class HostUnreachable(ClusterError):
    """The host of a private part does not answer ssh."""


def deal_values(epoch: Epoch, jobs: list[int], nodes: list[str]) -> dict[str, list[Path]]:
    """By node: each value file of these jobs, once. The node sees to its other copies."""
    from matrix.daemon.values.folder import durable_files_in

    folders = (values_of(epoch.cluster_dir, job) for job in jobs if nodes)
    paths = [folder / file.name for folder in folders for file in durable_files_in(folder)]
    return {name: paths[at :: len(nodes)] for at, name in enumerate(nodes)}


def send(
    epoch: Epoch, name: str, part: PrivatePart, channel: "Channel", values: list[Path]
) -> None:
    import shutil

    root, store = epoch.cluster_dir, epoch.store(name)
    epoch.save_private_part(name, part)
    files = [root / "format", root / "key", epoch.settings_file, *store.glob("*"), *values]
    channel.send_files(root, files)
    # No stale copy stays behind: if the part is lost, that must show.
    shutil.rmtree(store, ignore_errors=True)


def fetch_private_parts(epoch: Epoch, *, accept_loss: bool = False) -> bool:
    """Fetch the private parts of dead nodes. Returns whether no private part remains."""
    if not epoch.private_parts():
        return True
    from matrix.cluster.recovery import ssh_fetch

    return ssh_fetch.fetch_all(epoch, accept_loss=accept_loss)


def fetch_output(file: Path, size: int, nodes: tuple[str, ...]) -> bool:
    """Extend our copy of an output file from the private part of one of these nodes.

    It is asked for only while the copy has less than `size` bytes. Returns whether there is a copy.
    """
    if (epoch := Directory(file.parents[2]).newest()) is None:
        return False
    for name, part in epoch.private_parts().items():
        if name in nodes and (start := _size(file)) < size:
            from matrix.cluster.recovery import ssh_fetch

            if not ssh_fetch.fetch_output(epoch, name, part, file, start):
                raise HostUnreachable(
                    f"some tasks' output is on {part.host}, which cannot be reached. Try again "
                    "when it is back. If not, run `matrix down` and `matrix up --accept-loss`."
                )
    return _size(file) > 0


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except FileNotFoundError:
        return 0


def discard_files(directory: Directory, job: int) -> None:
    """Its output and its values."""
    import shutil

    for folder in directory.output(job), directory.values(job):
        shutil.rmtree(folder, ignore_errors=True)
    if (epoch := directory.newest()) and epoch.private_parts():
        from matrix.cluster.recovery import ssh_fetch

        ssh_fetch.remove_files(epoch, job)
