"""A rank's client of its launcher's PMI server, which gives the ranks barriers and shared keys."""

import socket


class PmiClient:
    """Calls block. None needs a deadline, because the launchers end all ranks when one is lost."""

    def __init__(self, descriptor: int) -> None:
        self._stream = socket.socket(fileno=descriptor).makefile("rw")
        self._ask("init pmi_version=1 pmi_subversion=1")
        self._space = f"kvsname={self._ask('get_my_kvsname')['kvsname']}"

    def put(self, key: str, value: str) -> None:
        """Store a value, which the other ranks can get after the next barrier."""
        self._ask(f"put {self._space} key={key} value={value}")

    def get(self, key: str) -> str:
        return self._ask(f"get {self._space} key={key}")["value"]

    def barrier(self) -> None:
        self._ask("barrier_in")

    def finalize(self) -> None:
        self._ask("finalize")

    def _ask(self, request: str) -> dict[str, str]:
        print(f"cmd={request}", file=self._stream, flush=True)
        fields = dict(word.partition("=")[::2] for word in self._stream.readline().split())
        if not fields or fields.get("rc", "0") != "0":
            raise ConnectionError(f"the launcher did not grant {request.split()[0]}")
        return fields
