"""The daemons that are being started, each at the end of a line."""

import subprocess
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

from matrix.cluster.launchers import Host
from matrix.daemon.epoch import Epoch
from matrix.daemon.talk import Hangup, Line
from matrix.model.errors import ClusterError

T = TypeVar("T")

START_S = 120.0
_EXIT_S = 5.0


class Recruit:
    def __init__(self, epoch: Epoch, name: str, host: Host) -> None:
        self.name = name
        self.host = host
        self._log = epoch.log(name)
        words: list[object] = [epoch.path, name]
        if not host.has_streams:
            words.append("files")
            for file in epoch.mail(name):
                file.touch()
        with self._log.open("ab") as log:
            process = self._process = subprocess.Popen(
                host.python("matrix.daemon", *words, log=self._log),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if host.has_streams else log,
                stderr=log,
                cwd="/",
                env=host.environment(),
                start_new_session=True,
            )
        if process.stdin and process.stdout:
            self.line = Line.over_pipes(process.stdout, process.stdin)
        else:
            theirs, ours = epoch.mail(name)
            self.line = Line.over_files(ours, theirs, lambda: process.poll() is None)

    def __str__(self) -> str:
        return self.name if self.host.launcher == "local" else f"{self.name} on {self.host.name}"

    def failure(self, what: str) -> ClusterError:
        self.dismiss()
        said = self._log.read_text(errors="replace").strip()[-2000:]
        return ClusterError(f"node {self} {what}:\n{said or 'it said nothing'}")

    def release(self) -> None:
        """A daemon outlives its ssh, but srun and pbsdsh take theirs with them."""
        if self.host.launcher == "ssh":
            self.dismiss()

    def dismiss(self) -> None:
        """A daemon that has no view yet exits when its line ends."""
        self._process.terminate()
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_S)
        self._process.kill()
        self._process.wait()

    def await_exit(self) -> None:
        """Its line may end before its last words have reached the log."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_S)

    def close(self) -> None:
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with suppress(BrokenPipeError):
                pipe.close()


class Crew:
    def __init__(self, recruits: list[Recruit], threads: ThreadPoolExecutor) -> None:
        self.recruits = recruits
        self._threads = threads

    def ask(self, talk: Callable[[Recruit], T], within_s: float | None = START_S) -> dict[str, T]:
        """With all of them at once. The first that fails ends the wait for the others."""
        talks = {one: self._threads.submit(talk, one) for one in self.recruits}
        wait(talks.values(), within_s, FIRST_EXCEPTION)
        for recruit, future in talks.items():
            if future.done() and (error := future.exception()):
                if not isinstance(error, Hangup):
                    raise error
                recruit.await_exit()
                raise recruit.failure("did not start")
        for recruit, future in talks.items():
            if not future.done():
                raise recruit.failure(f"did not start within {within_s:.0f}s")
        return {recruit.name: future.result() for recruit, future in talks.items()}


@contextmanager
def launch(epoch: Epoch, names: Sequence[str], hosts: Sequence[Host]) -> Iterator[Crew]:
    """If the block fails, no daemon that it has not given a view stays."""
    recruits: list[Recruit] = []
    with ExitStack() as pipes, ThreadPoolExecutor(len(hosts)) as threads:
        try:
            for name, host in zip(names, hosts, strict=True):
                recruits.append(Recruit(epoch, name, host))
                pipes.callback(recruits[-1].close)
            yield Crew(recruits, threads)
        except BaseException:
            with ThreadPoolExecutor(len(hosts)) as others:
                others.map(Recruit.dismiss, recruits)
            raise
        for recruit in recruits:
            recruit.release()
