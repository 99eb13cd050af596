"""A process that is a new daemon, or runs some elsewhere."""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from matrix.cluster.bootstrap.shape import Grant
from matrix.daemon.handshake import Channel

_EXIT_S = 5.0


@dataclass(frozen=True)
class Host:
    """Where one node is to run."""

    name: str
    launcher: Literal["local", "ssh", "srun", "pbsdsh"]
    grant: Grant | None = None
    index: int = 0
    """Its first line in PBS's node file."""


def python(module: str, *arguments: object) -> list[str]:
    """Our interpreter, which other hosts have at the same path."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


class Launch:
    def __init__(
        self,
        command: Sequence[str],
        log: Path,
        *,
        has_streams: bool,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._log = log
        with log.open("ab") as file:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE if has_streams else subprocess.DEVNULL,
                stdout=subprocess.PIPE if has_streams else file,
                stderr=file,
                cwd="/",
                env=environment,
                start_new_session=True,
            )

    def line(self) -> Channel:
        assert self._process.stdin and self._process.stdout
        return Channel.over_pipes(self._process.stdout, self._process.stdin)

    def runs_on(self, host: str) -> bool:
        return self._process.poll() is None

    def said_on(self, host: str) -> str:
        return self._log.read_text(errors="replace")

    def await_exit(self, within_s: float = _EXIT_S) -> int | None:
        """Its exit status, unless it is still running."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(within_s)
        return None

    def dismiss(self) -> None:
        """A daemon that has no view yet exits when its line ends."""
        self._process.terminate()
        if self._process.stdin:
            with suppress(BrokenPipeError):
                self._process.stdin.close()
        self.await_exit()
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with suppress(BrokenPipeError):
                pipe.close()
