"""Steering the mpirun of Open MPI, MPICH and Intel MPI to a task's slots, by variables alone."""

import os
from collections.abc import Collection, Sequence
from itertools import count

from matrix.launcher.process.gpus import gpu_variables
from matrix.model.launcher_messages import RankMap

_OWN_GPUS = os.path.join(os.path.dirname(os.fsencode(os.path.abspath(__file__))), b"own-gpus")
_BATCH_SYSTEMS = b"^slurm,tm,pbs,lsf,gridengine,alps,pals"
"""Open MPI's components for these would give the task the whole allocation, and start daemons
outside its slots."""


def host_names(rank_map: RankMap) -> list[str]:
    """A different name for every piece.

    Hydra and Open MPI's mpirun would both merge pieces on one host, and start all their ranks in
    one slot. So the later ones get aliases, as do IPv6 addresses, which a host file cannot contain.
    An alias is only ever given to our remote shell. It is a loopback address so that nothing is
    asked of DNS.
    """
    hosts = {piece.host for piece in rank_map.pieces}
    aliases = (f"127.77.{n // 254}.{n % 254 + 1}" for n in count())
    unused = (alias for alias in aliases if alias not in hosts)
    names: dict[str, None] = {}
    for piece in rank_map.pieces:
        names[next(unused) if piece.host in names or ":" in piece.host else piece.host] = None
    return list(names)


def merged_names(rank_map: RankMap, names: list[str]) -> list[str]:
    """Host names for Open MPI 5, whose daemons go by their real host's name and not by an alias.

    Two daemons on one host would mix up their ranks' messages, so the first piece on each host
    starts all of that host's ranks.
    """
    first: dict[str, str] = {}
    return [first.setdefault(p.host, name) for p, name in zip(rank_map.pieces, names, strict=True)]


def variables(
    rank_map: RankMap,
    names: list[str],
    *,
    hostfile: bytes,
    merged_hostfile: bytes,
    shell: bytes,
    scratch: bytes,
    users: Collection[bytes],
) -> dict[bytes, bytes | None]:
    """`scratch` is this piece's own directory, and `users` names the variables the user has set."""
    settings: dict[bytes, bytes | None] = {
        b"HYDRA_HOST_FILE": hostfile,
        b"HYDRA_RMK": b"user",
        b"HYDRA_LAUNCHER": b"rsh",
        b"HYDRA_LAUNCHER_EXEC": shell,
        # The remote shell carries the environment. Hydra would impose piece 0's GPUs on the rest.
        b"HYDRA_ENV": b"none",
        b"I_MPI_HYDRA_HOST_FILE": hostfile,
        b"I_MPI_HYDRA_BOOTSTRAP": b"rsh",
        b"I_MPI_HYDRA_BOOTSTRAP_EXEC": shell,
        b"I_MPI_HYDRA_BRANCH_COUNT": b"0",
        b"I_MPI_JOB_RESPECT_PROCESS_PLACEMENT": b"0",
        b"I_MPI_PIN": b"0",
        # Recent Slurm exports an option of srun in these.
        b"HYDRA_LAUNCHER_EXTRA_ARGS": None,
        b"I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS": None,
        b"HYDRA_BOOTSTRAP": None,
        b"OMPI_MCA_hwloc_base_binding_policy": b"none",
        b"OMPI_MCA_orte_default_hostfile": hostfile,
        b"PRTE_MCA_prte_default_hostfile": merged_hostfile,
        b"PRTE_MCA_hwloc_default_binding_policy": b"none",
        b"PRTE_MCA_rmaps_default_mapping_policy": b"slot",
    }
    # Open MPI 4, then 5.
    for prefix, runtime, plm in [(b"OMPI_MCA_", b"orte", b"rsh"), (b"PRTE_MCA_", b"prte", b"ssh")]:
        parameters = {
            b"ras": _BATCH_SYSTEMS,
            b"plm": _BATCH_SYSTEMS,
            b"plm_%b_agent" % plm: shell,
            b"plm_%b_disable_qrsh" % plm: b"1",
            # Only piece 0 takes calls from the remote shell.
            b"plm_%b_no_tree_spawn" % plm: b"1",
            # On a daemon's command line, piece 0's settings would override those of its own piece.
            b"plm_%b_pass_environ_mca_params" % plm: b"0",
            # If a detached daemon died before reporting in, mpirun would wait for ever.
            runtime + b"_leave_session_attached": b"1",
            b"plm_%b_num_concurrent" % plm: b"%d" % (len(names) + 1),
            # Or a host that is listed once would get a rank for each of its cores.
            runtime + b"_set_default_slots": b"1",
            runtime + b"_keep_fqdn_hostnames": b"1",
        }
        if prefix + runtime + b"_tmpdir_base" not in users:
            # Daemons on one host would race to create and remove one session directory.
            parameters[runtime + b"_tmpdir_base"] = scratch
        settings |= {prefix + name: value for name, value in parameters.items()}
    if names != [piece.host for piece in rank_map.pieces]:
        settings[b"HYDRA_HOSTNAME_PROPAGATION"] = b"0"
    if rank_map.here and names[rank_map.here] != rank_map.pieces[rank_map.here].host:
        # Shared memory is named by host and local rank, which this piece shares with another.
        for component in (b"btl_vader", b"btl_sm", b"osc_sm", b"osc_rdma"):
            settings[b"OMPI_MCA_%b_backing_directory" % component] = scratch
    if all(piece.host == "localhost" or piece.host.startswith("127.") for piece in rank_map.pieces):
        settings |= _over_loopback(users)
    return settings


def intel_gpu_variables(rank_map: RankMap, gpu_ids: Sequence[str]) -> dict[bytes, bytes]:
    """Intel's Hydra has no setting against imposing piece 0's GPUs on the rest.

    Hydra leaves alone a variable that piece 0 lacks, and can run a tool in front of each rank.
    """
    if not rank_map.here:
        return {b"I_MPI_GTOOL": _OWN_GPUS + b":all"}
    own = {b"MATRIX_NODE": rank_map.pieces[rank_map.here].node.encode(), **gpu_variables(gpu_ids)}
    settings = (name + b"=" + value for name, value in own.items() if value)
    return {b"MATRIX_PIECE_VARIABLES": b" ".join(settings)}


def _over_loopback(users: Collection[bytes]) -> dict[bytes, bytes]:
    """Open MPI avoids loopback between nodes, but loopback may be all that this machine has."""
    settings = {} if b"HYDRA_IFACE" in users else {b"HYDRA_IFACE": b"lo"}
    if b"OMPI_MCA_btl_tcp_if_include" not in users and b"OMPI_MCA_btl_tcp_if_exclude" not in users:
        settings[b"OMPI_MCA_btl_tcp_if_include"] = b"lo"
    return settings
