"""agent.py DIRECTORY [-OPTION...] HOST COMMAND...

The calling end of the remote shell: it asks the launcher behind DIRECTORY to run COMMAND in the
piece that the host file calls HOST, and exits as the command did. It runs inside the task, by
itself, and so imports only the standard library.

A request is the host, the command, the directory and the environment, each ended by a NUL, and
then the end of the stream. The answer is one byte of exit status, and text for standard error.
"""

import os
import socket
import sys
from itertools import dropwhile

SOCKET = "socket"
UNREACHABLE = 255
"""As ssh exits when the failure is not the command's."""


def main() -> int:
    directory, *arguments = map(os.fsencode, sys.argv[1:])
    words = list(dropwhile(lambda word: word.startswith(b"-"), arguments))
    if len(words) < 2:
        os.write(2, b"matrix: the remote shell needs a host and a command\n")
        return UNREACHABLE
    del os.environb[b"LD_LIBRARY_PATH"]
    if libraries := os.environb.pop(b"MATRIX_TASK_LIBRARIES"):
        os.environb[b"LD_LIBRARY_PATH"] = libraries
    variables = map(b"=".join, os.environb.items())
    fields = [words[0], b" ".join(words[1:]), os.getcwdb(), *variables]
    try:
        answer = _ask(directory, b"".join(field + b"\0" for field in fields))
    except OSError as error:
        advice = "it serves only a running task, on its first node"
        os.write(2, f"matrix: the remote shell failed: {error.strerror}; {advice}\n".encode())
        return UNREACHABLE
    os.write(2, answer[1:])
    return answer[0] if answer else UNREACHABLE


def _ask(directory: bytes, request: bytes) -> bytes:
    # The whole path may be too long for a socket's address.
    os.chdir(directory)
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(SOCKET)
        connection.sendall(request)
        connection.shutdown(socket.SHUT_WR)
        return connection.makefile("rb").read()


if __name__ == "__main__":
    sys.exit(main())
