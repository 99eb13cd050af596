"""From a job's description to the leader of one attempt."""

import os
from contextlib import suppress

from matrix.execution import linux
from matrix.execution.environment import Environment, Site
from matrix.execution.errors import LaunchError, blame
from matrix.execution.loop import Loop
from matrix.execution.output import Capture, open_file
from matrix.execution.programs import Programs, TooLong
from matrix.execution.runs import Run
from matrix.execution.spawn import Streams
from matrix.model.job import Destination, JobSpec
from matrix.model.launching import Attempt, Seat


class Starter:
    """Starts the attempts of one job. Whatever they share is worked out once."""

    def __init__(self, loop: Loop, site: Site, null: int, job: int, spec: JobSpec) -> None:
        """`null` is /dev/null, open for reading and writing."""
        self._loop = loop
        self._null = null
        self._job = job
        self._spec = spec
        self._blob_dir = os.path.join(site.output_dir, b"%d" % job)
        self._environment = Environment(site, job, spec)
        self._programs = Programs(self._environment)
        # Attempt ids repeat on other nodes, and in a cluster that a task starts.
        self._mark_format = os.urandom(6).hex().encode() + b".%d"

    def start(self, seat: Seat, attempt: Attempt) -> Run:
        """Raises LaunchError or Starved, and then holds nothing."""
        spec = self._spec
        run = Run(self._job, spec, seat, attempt, self._mark_format % attempt.id)
        files: dict[int, int] = {}
        try:
            # First, because creating an output file's parents would hide a missing directory.
            directory = self._enter_directory(attempt)
            stderr, run.stderr = self._open(2, spec.stderr, attempt, files)
            stdout, run.stdout = self._open(1, spec.stdout, attempt, files)
            if len(files) == 2 and os.path.sameopenfile(stdout, stderr):
                # With an offset each, they would overwrite one another.
                stderr = stdout
            self._environment.prepare(attempt, directory, run.mark)
            run.leader = self._spawn(run, (self._null, stdout, stderr))
        except Exception as error:
            run.discard()
            if isinstance(error, LaunchError) and 2 in files:
                with suppress(OSError):
                    os.write(files[2], error.line)
            raise
        finally:
            for fd in files.values():
                os.close(fd)
        return run

    def _enter_directory(self, attempt: Attempt) -> bytes:
        """The child inherits it: posix_spawn cannot change directory.

        It is entered anew for each attempt, in case it was replaced since the last.
        """
        directory, pattern = self._spec.directory, self._spec.cwd
        if pattern is not None:
            directory = os.path.join(directory, pattern.fill(attempt.index, attempt.values))
        try:
            os.chdir(directory)
            if pattern is None:
                return directory
            # Only the kernel knows where ".." leads after a symbolic link.
            return os.getcwdb() if b".." in directory else os.path.normpath(directory)
        except (OSError, ValueError) as error:
            raise blame(error, "enter the directory", directory) from error

    def _open(
        self, stream: int, destination: Destination, attempt: Attempt, files: dict[int, int]
    ) -> tuple[int, Capture | None]:
        """The descriptor that the task writes to. If it is a file, it is added to `files`."""
        if destination == "keep":
            try:
                capture = Capture(self._loop, self._blob_dir, attempt)
            except OSError as error:
                raise blame(error, "capture output for", self._blob_dir) from error
            return capture.writer, capture
        if destination == "none":
            return self._null, None
        name = destination.fill(attempt.index, attempt.values)
        files[stream] = open_file(os.path.join(self._spec.directory, name))
        return files[stream], None

    def _spawn(self, run: Run, streams: Streams) -> int:
        command, index, values = self._spec.command, run.attempt.index, run.attempt.values
        words = command.shortcut(index, values)
        if words and (pid := self._programs.start_plain(words, streams)):
            return pid
        argv = command.argv(index, values)
        try:
            return self._programs.start(argv, streams)
        except TooLong:
            if argv[0] != b"bash" or argv[-2:-1] != [b"-c"]:
                raise
        run.script = _in_memory(argv[-1])
        # By way of the launcher's descriptor, so that the task inherits none.
        argv = [*argv[:-1], b". /proc/%d/fd/%d" % (os.getpid(), run.script)]
        return self._programs.start(argv, streams)


def _in_memory(script: bytes) -> int:
    try:
        with open(linux.memfd(b"script"), "wb") as file:
            file.write(script)
            return os.dup(file.fileno())
    except OSError as error:
        raise blame(error, "store the script", script) from error
