"""The parts of a cluster directory that lie on hosts which do not see it.

Such a node is *away*: it gets a private copy of the key and the settings, and takes its store with
it. It counts as alive until ssh finds it dead and brings its files home, so the directory is never
read, or used again, while some of it is missing. Most clusters have none, and never load `visits`.
"""

import shutil
from pathlib import Path

from matrix.cluster.directory import Directory
from matrix.daemon.epoch import Epoch, PrivatePart
from matrix.daemon.handshake import Channel


def send_away(epoch: Epoch, name: str, away: PrivatePart, line: Channel) -> None:
    root, store = epoch.cluster_dir, epoch.store(name)
    epoch.save_away(name, away)
    line.send_files(root, [root / "format", root / "key", epoch.settings_file, *store.glob("*")])
    # No stale copy stays behind: if the part is lost, that must show.
    shutil.rmtree(store, ignore_errors=True)


def gather(epoch: Epoch, *, accept_loss: bool = False) -> bool:
    """Bring home what the nodes that are away and dead have left. Says whether that was all."""
    if not epoch.away():
        return True
    from matrix.cluster.recovery import ssh_fetch

    return ssh_fetch.collect_all(epoch, accept_loss=accept_loss)


def fetch_output(file: Path, nodes: tuple[str, ...]) -> None:
    """Have a file of task output at home, if one of these nodes is away with it."""
    if file.exists() or (epoch := Directory(file.parents[2]).newest()) is None:
        return
    for name, away in epoch.away().items():
        if name in nodes and not file.exists():
            from matrix.cluster.recovery import ssh_fetch

            ssh_fetch.read(epoch, name, away, file)


def discard_output(directory: Directory, job: int) -> None:
    shutil.rmtree(directory.output(job), ignore_errors=True)
    if (epoch := directory.newest()) and epoch.away():
        from matrix.cluster.recovery import ssh_fetch

        ssh_fetch.remove_output(epoch, job)
