"""The columns of tasks in a table, and nodes as the rows that tables and --json show."""

from pathlib import Path

from matrix.cli.render.terminal import Row
from matrix.daemon.epoch import Epoch
from matrix.formats.places import by_number, short_host
from matrix.formats.wording import size
from matrix.model.resources import CORES, GPUS, MEMORY
from matrix.model.settings import ClusterSettings
from matrix.peers import pilot_of, settings_of
from zht.view import Member, View

TASK_COLUMNS = (
    *("index", "state", "exit_code", "reason", "attempts"),
    *("nodes", "hosts", "seconds", "command"),
)


def for_table(task: Row) -> Row:
    """A running task's seconds are those so far. A host is named once, for all its nodes."""
    hosts, memory = task["hosts"], task["max_rss_bytes"]
    return {
        **task,
        "hosts": list(map(short_host, dict.fromkeys(hosts))) if isinstance(hosts, list) else None,
        "seconds": seconds_so_far(task),
        "memory": size(memory) if isinstance(memory, int) else None,
    }


def seconds_so_far(task: Row) -> object:
    return task["running_seconds" if task["state"] == "running" else "seconds"]


def node_columns(nodes: list[Row]) -> tuple[str, ...]:
    is_renamed = any(node["slurm_node"] not in (None, node["host"]) for node in nodes)
    has_several = len({node["allocation"] for node in nodes}) > 1
    where = ("name", "host", *["slurm_node"] * is_renamed)
    return (*where, "pid", "state", "cores", "gpus", *["allocation"] * has_several)


def node_rows(epoch: Epoch, view: View, *, is_up: bool) -> list[Row]:
    nodes = {
        gone.member.name: (gone.member, "lost" if gone.lost else "left") for gone in view.departed
    }
    heartbeats = epoch.heartbeats()
    for member in view.members:
        heartbeat = heartbeats.get(member.name)
        # With no majority, or no space for a new view, a dead node stays in the last one.
        if is_up and (heartbeat is None or heartbeat.may_be_alive):
            state = "draining" if member.draining else "up"
        else:
            state = "left" if heartbeat is not None and heartbeat.has_stopped else "lost"
        nodes[member.name] = (member, state)
    ordered = sorted(nodes, key=by_number)
    private = {name: epoch.within(Path(one.part)) for name, one in epoch.private_parts().items()}
    cluster = epoch.settings()
    return [_node_row(private.get(name, epoch), cluster, *nodes[name]) for name in ordered]


def _node_row(epoch: Epoch, cluster: ClusterSettings, member: Member, state: str) -> Row:
    settings, pilot = settings_of(member), pilot_of(member, cluster)
    return {
        "name": member.name,
        "host": member.host,
        "pid": settings.pid,
        "state": state,
        "cores": settings.capacity[CORES],
        "memory_bytes": settings.capacity[MEMORY],
        "gpus": settings.capacity[GPUS],
        "state_dir": str(epoch.store(member.name)),
        "log": str(epoch.log(member.name)),
        "slurm_node": settings.slurm_node,
        "allocation": pilot.allocation,
        "stops_at": pilot.stops_at if pilot.walltime else None,
    }
