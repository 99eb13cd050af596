"""Running the batch system's programs as `matrix alloc add` would have, whoever calls."""

import os
import re
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress

from matrix.cluster.batch.submit.environment import for_batch_system
from matrix.cluster.directory import Directory
from matrix.model.policies import CALL_S, Failed, Policy

_MESSAGE_CHARACTERS = 1000
_LOST_ANSWER = re.compile(
    r"timed out|connection reset|zero bytes were transmitted|(send|receive) failure"
    r"|unexpected message received|end of file",
    re.IGNORECASE,
)
"""How Slurm and PBS say that a request may have arrived, although its answer did not."""


class CallFailed(Exception):
    def __init__(self, message: str, *, is_in_doubt: bool = False) -> None:
        if len(message := message.strip()) > _MESSAGE_CHARACTERS:
            message = "..." + message[3 - _MESSAGE_CHARACTERS :]  # The verdict comes last.
        super().__init__(message)
        self.answer = Failed(message, is_in_doubt)


class Programs:
    def __init__(self, policy: Policy, directory: Directory) -> None:
        is_there = os.path.isdir(policy.directory)
        self._cwd = policy.directory if is_there else os.fsencode(directory.path)
        # qsub takes PBS_O_WORKDIR from PWD.
        self._environment = for_batch_system(policy.environment) | {b"PWD": self._cwd}

    def run(
        self,
        words: Sequence[str],
        stdin: bytes = b"",
        *,
        harmless: str | None = None,
        fatal: str | None = None,
    ) -> str:
        """Its stdout, or CallFailed. Two patterns for stderr overrule its exit status.

        It has succeeded if every line has a match for `harmless`, and failed if any has `fatal`.
        """
        status, stdout, stderr = self._run(words, stdin)
        if status < 0:
            raise CallFailed(f"{stderr}\n{words[0]} died of signal {-status}.", is_in_doubt=True)
        if status == 0 and not (fatal and re.search(fatal, stderr)):
            return stdout
        lines = [line for line in stderr.splitlines() if line.strip()]
        if harmless and lines and all(re.search(harmless, line) for line in lines):
            return stdout
        message = stderr or stdout.strip() or f"{words[0]} exited with status {status}."
        raise CallFailed(message, is_in_doubt=bool(_LOST_ANSWER.search(message)))

    def submit(self, words: Sequence[str], script: bytes, id_line: str) -> str:
        """The job's id, which is the group in `id_line`. A site's wrapper may print other lines."""
        stdout = self.run(words, script)
        ids: set[str] = set(re.findall(rf"(?m)^{id_line}[ \t\r]*$", stdout))
        if len(ids) != 1:
            message = f"{words[0]} succeeded, but printed {stdout.strip()!r} instead of a job id."
            raise CallFailed(message, is_in_doubt=True)
        return ids.pop()

    def _run(self, words: Sequence[str], stdin: bytes) -> tuple[int, str, str]:
        try:
            process = subprocess.Popen(
                words,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                cwd=self._cwd,
                env=self._environment,
                start_new_session=True,
            )
        except OSError as error:
            if isinstance(error, FileNotFoundError) and error.filename == words[0]:
                raise CallFailed(
                    f"there is no {words[0]} on this host, in the PATH of `matrix alloc add`."
                ) from error
            raise CallFailed(f"cannot run {words[0]}: {error}") from error
        with process:
            try:
                stdout, stderr = process.communicate(stdin, timeout=CALL_S)
            except subprocess.TimeoutExpired as error:
                said = _text(error.stderr or b"").strip()
                message = f"{said}\n{words[0]} did not finish in {CALL_S:g}s, and was killed."
                raise CallFailed(message, is_in_doubt=True) from error
            finally:
                if process.returncode is None:
                    # The whole group, or the child of a site's wrapper could submit much later.
                    with suppress(ProcessLookupError, PermissionError):
                        os.killpg(process.pid, signal.SIGKILL)
        return process.returncode, _text(stdout), _text(stderr).strip()


def _text(output: bytes) -> str:
    return output.decode(errors="replace")
