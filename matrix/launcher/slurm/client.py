"""client.py srun|sbatch|rank [ARGUMENT...]

Puts one request to a launcher, and prints the answer. It runs by itself, from a wrapper or from a
task prolog, and so imports only the standard library.

A request is one datagram: the caller's role (srun, sbatch or rank), the attempt's mark, the rank's
place among those of its piece and their number, the values of VARIABLES, and the first arguments,
with NULs between them. The answer is one byte of exit status, and text: the changes to make after
0, else the reason.
"""

import os
import socket
import struct
import sys
from itertools import accumulate

VARIABLES = (
    *(b"SLURM_JOB_ID", b"SLURM_STEP_ID", b"SLURM_NTASKS", b"SLURM_MATRIX_PORTION"),
    *(b"MATRIX_RANK", b"OMP_NUM_THREADS", b"MATRIX_DEFAULT_THREADS", b"PMI_FD", b"PMIX_RANK"),
    b"SLURM_NODEID",
)
DATAGRAM_BYTES = 128 * 1024
_ARGUMENT_BYTES = 64 * 1024
_TIMEOUT_S = 120.0
_CREDENTIALS = struct.Struct("iII")


def open_socket(address: bytes) -> socket.socket:
    """Open an abstract socket, which needs no file system. The kernel picks an empty address."""
    endpoint = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    endpoint.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    endpoint.bind(address and b"\0" + address)
    return endpoint


def receive(endpoint: socket.socket) -> tuple[bytes, int, bytes] | None:
    """A datagram, with its sender's pid and address. None if it is another user's."""
    data, control, _, sender = endpoint.recvmsg(
        DATAGRAM_BYTES, socket.CMSG_SPACE(_CREDENTIALS.size)
    )
    pid, uid, _ = _CREDENTIALS.unpack(control[0][2])
    return (data, pid, sender) if uid == os.getuid() and sender else None


def main() -> int:
    role, *arguments = map(os.fsencode, sys.argv[1:])
    route = route_of_rank() if role == b"rank" else _route_of_task()
    if route is None:
        return 0
    address, *fields = route
    fields += (os.environb.get(name, b"") for name in VARIABLES)
    sizes = accumulate(len(word) + 1 for word in arguments)
    fields += (word for word, size in zip(arguments, sizes, strict=True) if size < _ARGUMENT_BYTES)
    try:
        answer = _ask(address, b"\0".join([role, *fields]))
    except OSError as error:
        if role != b"rank" and isinstance(error, ConnectionRefusedError):
            return 0  # The variables have travelled to another host, or outlived their task.
        answer = f"\1matrix: the launcher of this task does not answer: {error}\n".encode()
    status, text = answer[0], answer[1:]
    if status and role != b"rank":
        sys.stderr.buffer.write(text)
    else:
        # A task prolog has no standard error, and asks Slurm to print.
        sys.stdout.buffer.write(b"print " * status + text)
    return status


def _route_of_task() -> list[bytes]:
    return [os.environb[b"SLURM_MATRIX_LAUNCHER"], os.environb.get(b"MATRIX_MARK", b""), b"0", b"1"]


def route_of_rank() -> list[bytes] | None:
    """The address, mark, place and count for this rank's request.

    None if the rank is not on the task's nodes, or is of another job.
    """
    job, *pieces = os.environb[b"SLURM_MATRIX_PIECES"].split()
    here = os.environb[b"SLURMD_NODENAME"]
    routes = [
        [address, mark, b"%d" % place, count]
        for node, count, address, mark in (piece.split(b",") for piece in pieces)
        if node == here
        for place in range(int(count))
    ]
    if job != os.environb[b"SLURM_JOB_ID"] or not routes:
        return None
    # For the launcher, nodes count in the order of the task's pieces.
    nodes = list(dict.fromkeys(piece.partition(b",")[0] for piece in pieces))
    os.environb[b"SLURM_NODEID"] = b"%d" % nodes.index(here)
    return routes[int(os.environb[b"SLURM_LOCALID"]) % len(routes)]


def _ask(address: bytes, request: bytes) -> bytes:
    with open_socket(b"") as endpoint:
        endpoint.settimeout(_TIMEOUT_S)
        endpoint.connect(b"\0" + address)
        endpoint.send(request)
        if (answer := receive(endpoint)) is None:
            raise ConnectionRefusedError("another user has its address")
        return answer[0]


if __name__ == "__main__":
    sys.exit(main())
