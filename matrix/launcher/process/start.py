"""From a job's description to the processes of one attempt."""

import os

from msgspec.structs import replace

from matrix.launcher.errors import blame
from matrix.launcher.loop import Loop
from matrix.launcher.process.environment import Environment, Share, Site, Variables
from matrix.launcher.process.output import Capture, Spool, open_file
from matrix.launcher.process.programs import Programs, TooLong
from matrix.launcher.process.runs import Run
from matrix.model.job import Destination
from matrix.model.launcher_messages import Attempt, Define, Slot
from matrix.model.outcome import INLINE_BYTES


class Starter:
    """Starts the attempts of one group. Whatever they share is worked out once.

    Any step may raise LaunchError or Starved. The run then still holds what it had opened.
    """

    def __init__(self, loop: Loop, site: Site, null: int, definition: Define) -> None:
        """`null` is /dev/null, open for reading and writing."""
        self._loop = loop
        self.site = site
        self._null = null
        self._group = definition.group
        self._job = job = definition.job
        self._spec = definition.spec
        self.blob_dir = os.path.join(site.output_dir, b"%d" % job)
        self._environment = Environment(site, job, definition.spec)
        self._programs = Programs(self._environment)
        self._own_cpus = os.sched_getaffinity(0)
        # Attempt ids repeat on other nodes, and in a cluster that a task starts.
        self._mark_format = os.urandom(6).hex().encode() + b".%d"

    def new_run(self, slot: Slot, attempt: Attempt) -> Run:
        return Run(self._group, self._spec, slot, attempt, self._mark_format % attempt.id)

    def open(self, run: Run) -> None:
        """Enter its directory and open its streams, unless it has inherited their pipes."""
        # First, because creating an output file's parents would hide a missing directory.
        self.enter_directory(run)
        stderr, run.stderr = self._open(run, 2, self._spec.stderr, run.stderr)
        run.streams = (self._null, self._null, stderr)
        stdout, run.stdout = self._open(run, 1, self._spec.stdout, run.stdout)
        if len(run.files) == 2 and os.path.sameopenfile(stdout, stderr):
            # With an offset each, they would overwrite one another.
            stderr = stdout
        run.streams = (self._null, stdout, stderr)

    def enter_directory(self, run: Run) -> None:
        """Children inherit it: posix_spawn cannot change directory.

        It is entered anew for each attempt, in case it was replaced since the last.
        """
        directory, pattern = self._spec.directory, self._spec.cwd
        if pattern is not None:
            directory = os.path.join(directory, pattern.fill(run.attempt.index, run.attempt.values))
        _enter(directory)
        if pattern is not None:
            # Only the kernel knows where ".." leads after a symbolic link.
            directory = os.getcwdb() if b".." in directory else os.path.normpath(directory)
        run.directory = directory

    def locate(self, run: Run) -> bytes | None:
        """The file that `spawn` would execute, if there is one."""
        command, index, values = self._spec.command, run.attempt.index, run.attempt.values
        words = command.shortcut(index, values) or command.argv(index, values)
        if b"PATH" in self._spec.env:
            share = Share(run.slot.cores, (), ())
            self._environment.prepare(run.attempt, run.directory, run.mark, share)
        return self._programs.remembered(words[0]) or self._programs.search(words[0])

    def spawn(self, run: Run, share: Share) -> int:
        """Start the task's command once. The run's directory must be the one last entered."""
        self._environment.prepare(run.attempt, run.directory, run.mark, share)
        self._pin(share)
        try:
            return self._spawn(run)
        finally:
            self._unpin(share)

    def spawn_shell(
        self, run: Run, share: Share, script: bytes, directory: bytes, variables: Variables
    ) -> int:
        """Start /bin/sh inside the run, as if a process with these variables had submitted it."""
        spec = replace(self._spec, environment=dict(variables), env={})
        environment = Environment(self.site, self._job, spec)
        environment.prepare(run.attempt, directory, run.mark, share)
        _enter(directory)
        self._pin(share)
        try:
            return Programs(environment).start([b"/bin/sh", b"-c", b" " + script], run.streams)
        finally:
            self._unpin(share)

    def _pin(self, share: Share) -> None:
        """Pin the launcher, for its child to inherit.

        Pinning the child would race with its first fork, and with libraries that count its CPUs.
        """
        if share.cpu_ids:
            try:
                os.sched_setaffinity(0, share.cpu_ids)
            except OSError as error:
                cpus = b",".join(b"%d" % cpu for cpu in share.cpu_ids)
                raise blame(error, "run on the CPUs", cpus) from error

    def _unpin(self, share: Share) -> None:
        if share.cpu_ids:
            os.sched_setaffinity(0, self._own_cpus)

    def _open(
        self, run: Run, stream: int, destination: Destination, capture: Capture | None
    ) -> tuple[int, Capture | None]:
        """The descriptor that the task writes to."""
        if capture is not None:
            return capture.writer, capture
        attempt = run.attempt
        pieces, here = (
            (len(attempt.rank_map.pieces), attempt.rank_map.here) if attempt.rank_map else (1, 0)
        )
        if destination == "keep":
            try:
                capture = Capture(self._loop, Spool(self.blob_dir, INLINE_BYTES // pieces), attempt)
            except OSError as error:
                raise blame(error, "capture output for", self.blob_dir) from error
            return capture.writer, capture
        if destination == "none":
            return self._null, None
        path = os.path.join(self._spec.directory, destination.fill(attempt.index, attempt.values))
        run.files[stream] = open_file(path, empty=here == 0, shared=pieces > 1)
        return run.files[stream], None

    def _spawn(self, run: Run) -> int:
        command, index, values = self._spec.command, run.attempt.index, run.attempt.values
        words = command.shortcut(index, values)
        if words and (pid := self._programs.start_plain(words, run.streams)):
            return pid
        argv = command.argv(index, values)
        try:
            return self._programs.start(argv, run.streams)
        except TooLong:
            if argv[0] != b"bash" or argv[-2:-1] != [b"-c"]:
                raise
        if run.script is None:
            run.script = _in_file(argv[-1])
        # By way of the launcher's descriptor, so that the task inherits none.
        argv = [*argv[:-1], b". /proc/%d/fd/%d" % (os.getpid(), run.script)]
        return self._programs.start(argv, run.streams)


def _enter(directory: bytes) -> None:
    try:
        os.chdir(directory)
    except (OSError, ValueError) as error:
        raise blame(error, "enter the directory", directory) from error


def _in_file(script: bytes) -> int:
    import tempfile  # Few launchers need it.

    try:
        with tempfile.TemporaryFile() as file:
            file.write(script)
            file.flush()
            return os.dup(file.fileno())
    except OSError as error:
        raise blame(error, "store the script", script) from error
