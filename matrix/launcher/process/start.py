"""From a job's description to the processes of one attempt."""

import os

from msgspec.structs import replace

from matrix.launcher.errors import start_error
from matrix.launcher.loop import Loop
from matrix.launcher.process.environment import Environment, NodeInfo, ProcessResources, Variables
from matrix.launcher.process.execution import Execution
from matrix.launcher.process.output import Capture, Spool, open_file
from matrix.launcher.process.programs import Programs, TooLong
from matrix.model.job import Destination
from matrix.model.launcher_messages import Attempt, Define, Slot
from matrix.model.outcome import INLINE_BYTES


class ProcessStarter:
    """Starts the attempts of one group. Whatever they share is worked out once.

    Any method may raise LaunchError or Starved. The caller must then discard the execution, which
    keeps what was opened for it.
    """

    def __init__(self, loop: Loop, node: NodeInfo, null: int, definition: Define) -> None:
        """`null` is /dev/null, open for reading and writing."""
        self._loop = loop
        self.node = node
        self._null = null
        self._group = definition.group
        self._job = job = definition.job
        self._spec = definition.spec
        self.output_dir = os.path.join(node.output_dir, b"%d" % job)
        self._environment = Environment(node, job, definition.spec)
        self._programs = Programs(self._environment)
        self._own_cpus = os.sched_getaffinity(0)
        # Attempt ids repeat on other nodes, and in a cluster that a task starts.
        self._mark_format = os.urandom(6).hex().encode() + b".%d"

    def new_execution(self, slot: Slot, attempt: Attempt) -> Execution:
        return Execution(self._group, self._spec, slot, attempt, self._mark_format % attempt.id)

    def open(self, execution: Execution) -> None:
        """Enter the attempt's directory, and open each stream whose pipe it has not inherited."""
        # First, because creating an output file's parents would hide a missing directory.
        self.enter_directory(execution)
        stderr, execution.stderr = self._open(execution, 2, self._spec.stderr, execution.stderr)
        execution.streams = (self._null, self._null, stderr)
        stdout, execution.stdout = self._open(execution, 1, self._spec.stdout, execution.stdout)
        if len(execution.files) == 2 and os.path.sameopenfile(stdout, stderr):
            # With an offset each, they would overwrite one another.
            stderr = stdout
        execution.streams = (self._null, stdout, stderr)

    def enter_directory(self, execution: Execution) -> None:
        """Change the launcher's directory for its children to inherit, as posix_spawn cannot.

        The directory is entered anew for each attempt, in case it was replaced since the last.
        """
        directory, pattern = self._spec.directory, self._spec.cwd
        if pattern is not None:
            attempt = execution.attempt
            directory = os.path.join(directory, pattern.fill(attempt.index, attempt.values))
        _enter(directory)
        if pattern is not None:
            # Only the kernel knows where ".." leads after a symbolic link.
            directory = os.getcwdb() if b".." in directory else os.path.normpath(directory)
        execution.directory = directory

    def locate(self, execution: Execution) -> bytes | None:
        """The file that `spawn` would execute, if there is one."""
        command, attempt = self._spec.command, execution.attempt
        index, values = attempt.index, attempt.values
        words = command.shortcut(index, values) or command.argv(index, values)
        if b"PATH" in self._spec.env:
            resources = ProcessResources(execution.slot.cores, (), ())
            self._environment.prepare(attempt, execution.directory, execution.mark, resources)
        return self._programs.remembered(words[0]) or self._programs.search(words[0])

    def spawn(self, execution: Execution, resources: ProcessResources) -> int:
        """Start the task's command once and return its pid, after `enter_directory`."""
        self._environment.prepare(execution.attempt, execution.directory, execution.mark, resources)
        self._pin(resources)
        try:
            return self._spawn(execution)
        finally:
            self._unpin(resources)

    def spawn_shell(
        self,
        execution: Execution,
        resources: ProcessResources,
        script: bytes,
        directory: bytes,
        variables: Variables,
    ) -> int:
        """Start /bin/sh in the execution, as if a process with these variables had submitted it."""
        spec = replace(self._spec, environment=dict(variables), env={})
        environment = Environment(self.node, self._job, spec)
        environment.prepare(execution.attempt, directory, execution.mark, resources)
        _enter(directory)
        self._pin(resources)
        try:
            return Programs(environment).start(
                [b"/bin/sh", b"-c", b" " + script], execution.streams
            )
        finally:
            self._unpin(resources)

    def _pin(self, resources: ProcessResources) -> None:
        """Pin the launcher, for its child to inherit.

        Pinning the child would race with its first fork, and with libraries that count its CPUs.
        """
        if resources.cpu_ids:
            try:
                os.sched_setaffinity(0, resources.cpu_ids)
            except OSError as error:
                cpus = b",".join(b"%d" % cpu for cpu in resources.cpu_ids)
                raise start_error(error, "run on the CPUs", cpus) from error

    def _unpin(self, resources: ProcessResources) -> None:
        if resources.cpu_ids:
            os.sched_setaffinity(0, self._own_cpus)

    def _open(
        self, execution: Execution, stream: int, destination: Destination, capture: Capture | None
    ) -> tuple[int, Capture | None]:
        """The descriptor that the task writes this stream to, and its Capture if it has one."""
        if capture is not None:
            return capture.writer, capture
        attempt = execution.attempt
        pieces, here = (
            (len(attempt.rank_map.pieces), attempt.rank_map.here) if attempt.rank_map else (1, 0)
        )
        if destination == "keep":
            try:
                capture = Capture(
                    self._loop, Spool(self.output_dir, INLINE_BYTES // pieces), attempt
                )
            except OSError as error:
                raise start_error(error, "capture output for", self.output_dir) from error
            return capture.writer, capture
        if destination == "none":
            return self._null, None
        path = os.path.join(self._spec.directory, destination.fill(attempt.index, attempt.values))
        execution.files[stream] = open_file(path, empty=here == 0, shared=pieces > 1)
        return execution.files[stream], None

    def _spawn(self, execution: Execution) -> int:
        command, attempt = self._spec.command, execution.attempt
        index, values = attempt.index, attempt.values
        words = command.shortcut(index, values)
        if words and (pid := self._programs.start_plain(words, execution.streams)):
            return pid
        argv = command.argv(index, values)
        try:
            return self._programs.start(argv, execution.streams)
        except TooLong:
            if argv[0] != b"bash" or argv[-2:-1] != [b"-c"]:
                raise
        if execution.script is None:
            execution.script = _in_file(argv[-1])
        # By way of the launcher's descriptor, so that the task inherits none.
        argv = [*argv[:-1], b". /proc/%d/fd/%d" % (os.getpid(), execution.script)]
        return self._programs.start(argv, execution.streams)


def _enter(directory: bytes) -> None:
    try:
        os.chdir(directory)
    except (OSError, ValueError) as error:
        raise start_error(error, "enter the directory", directory) from error


def _in_file(script: bytes) -> int:
    import tempfile  # Few launchers need it.

    try:
        with tempfile.TemporaryFile() as file:
            file.write(script)
            file.flush()
            return os.dup(file.fileno())
    except OSError as error:
        raise start_error(error, "store the script", script) from error
