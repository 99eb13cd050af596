"""From a job's description to the processes of one attempt."""

import os
import tempfile
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from matrix.launcher.errors import LaunchError, start_error
from matrix.launcher.output.redirects import open_redirect
from matrix.launcher.output.space import SpaceWait
from matrix.launcher.process.environment import Environment, NodeInfo, ProcessResources, Variables
from matrix.launcher.process.execution import Execution
from matrix.launcher.process.files import TaskFiles
from matrix.launcher.process.inheritance import TaskInheritance
from matrix.launcher.process.programs import FoundPrograms, Programs, TooLong
from matrix.launcher.process.spawn import Descriptors, Start
from matrix.launcher.slurm.element import on_first_node
from matrix.launcher.threads import waiting_to
from matrix.model.command import Pattern
from matrix.model.launcher_messages import Attempt, Define, Slot


class ProcessStarter:
    """Starts the attempts of one group. Whatever they share is worked out once.

    Only `new_execution` is for the loop. The other methods call the file system, on several threads
    at once, and may raise a StartFailure. The execution keeps what was opened for it.
    """

    def __init__(self, node: NodeInfo, definition: Define) -> None:
        self.node = node
        self._group = definition.group
        self._job = job = definition.job
        self._spec = definition.spec
        self._environment = Environment(node, job, definition.spec)
        self._inheritance = TaskInheritance(definition.spec.process)
        self._logical_directory: bytes | None = None
        self._found: FoundPrograms = {}
        self._space = SpaceWait()
        self._own_cpus = os.sched_getaffinity(0)
        streams = ((2, self._spec.stderr), (1, self._spec.stdout))
        self._redirected = [(stream, to) for stream, to in streams if isinstance(to, Pattern)]
        # Attempt ids repeat on other nodes, and in a cluster that a task starts.
        self._mark_format = os.urandom(6).hex().encode() + b".%d"

    def new_execution(self, slot: Slot, attempt: Attempt) -> Execution:
        mark = self._mark_format % attempt.id
        return Execution(self._group, self._spec, slot, attempt, mark, self._inheritance.unmet)

    def has_redirects(self) -> bool:
        return bool(self._redirected)

    def open(self, execution: Execution, start: Start) -> None:
        """Work out the attempt's directory, look at its files, and open those of its streams."""
        directory, pattern = self._spec.directory, self._spec.cwd
        if pattern is not None:
            attempt = execution.attempt
            directory = os.path.join(directory, pattern.fill(attempt.index, attempt.values))
            if b".." in directory:
                # Only the file system knows where ".." leads after a symbolic link.
                check_directory(directory)
                directory = os.path.realpath(directory)
            directory = os.path.normpath(directory)
        execution.directory = directory
        if self._spec.inputs or self._spec.outputs:
            execution.files = TaskFiles(self._spec, execution.attempt, self.node.cluster_dir)
            execution.files.before_start(start.check)
        if self._redirected:
            has_umask = self._inheritance.enter_umask()
            try:
                # Failing that, the files are at least as private as the submitter's would be.
                withheld = 0 if has_umask else self._inheritance.state.umask
                self._open_redirects(execution, start, withheld)
            finally:
                self._inheritance.leave_umask()

    def run(self, execution: Execution, start: Start) -> None:
        """Start the one process of an attempt without ranks, or a worker."""
        slot = execution.slot
        self.open(execution, start)
        self.spawn(execution, start, ProcessResources(slot.cores, slot.cpu_ids, slot.gpu_ids))

    def locate(self, execution: Execution, start: Start) -> bytes | None:
        """The file that `spawn` would execute, if there is one, as the task would name it."""
        command, attempt = self._spec.command, execution.attempt
        index, values = attempt.index, attempt.values
        words = command.shortcut(index, values) or command.argv(index, values)
        directory = execution.directory
        prepared = self._environment.for_search(attempt)
        programs = Programs(start, self._found, prepared, directory, (), self._inheritance)
        return programs.remembered(words[0]) or programs.search(words[0])

    def spawn(
        self,
        execution: Execution,
        start: Start,
        resources: ProcessResources,
        more: Descriptors = (),
    ) -> None:
        """Start the task's command once, after `open`. It inherits its streams, and `more`."""
        directory = execution.directory
        pwd = directory if directory == self._logical_directory else self._pwd(directory)
        prepared = self._environment.prepare(execution.attempt, pwd, execution.mark, resources)
        descriptors = execution.streams() + more
        programs = Programs(start, self._found, prepared, directory, descriptors, self._inheritance)
        self._pin(resources)
        try:
            self._spawn(execution, programs)
        except LaunchError:
            # The child enters the directory, and its error does not say which step failed.
            check_directory(directory)
            raise
        finally:
            self._unpin(resources)

    def spawn_shell(
        self,
        execution: Execution,
        resources: ProcessResources,
        script: bytes,
        directory: bytes,
        variables: Variables,
        start: Start,
    ) -> None:
        """Start /bin/sh in the execution, as if a process with these variables had submitted it."""
        spec = replace(self._spec, environment=dict(variables), env={}, cwd=None)
        environment = Environment(self.node, self._job, spec)
        prepared = environment.prepare(
            execution.attempt, self._pwd(directory), execution.mark, resources
        )
        programs = Programs(start, {}, prepared, directory, execution.streams(), self._inheritance)
        check_directory(directory)
        self._pin(resources)
        try:
            programs.start([b"/bin/sh", b"-c", b" " + script])
        finally:
            self._unpin(resources)

    def _pwd(self, directory: bytes) -> bytes:
        """The directory, by way of the symbolic links that the submitter's shell had followed."""
        base = self._spec.directory
        if self._logical_directory is None:
            self._logical_directory = _logical(base, self._spec.environment.get(b"PWD", base))
        if self._logical_directory != base and (directory + b"/").startswith(base + b"/"):
            return self._logical_directory + directory[len(base) :]
        return directory

    def _pin(self, resources: ProcessResources) -> None:
        """Pin this thread, for its child to inherit.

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

    def _open_redirects(self, execution: Execution, start: Start, withheld: int) -> None:
        attempt, rank_map = execution.attempt, execution.attempt.rank_map
        pieces, here = (len(rank_map.pieces), rank_map.here) if rank_map else (1, 0)
        # The launchers of the other pieces write to the same file.
        appends = self._spec.append or pieces > 1
        may_create = partial(_may_create, execution.directory, start)
        for stream, pattern in self._redirected:
            if self._spec.script and rank_map:
                pattern = on_first_node(pattern, rank_map)
            path = os.path.join(self._spec.directory, pattern.fill(attempt.index, attempt.values))
            start.check()
            file = open_redirect(
                path, self._space, withheld, appends=appends, may_create=may_create
            )
            execution.redirects[stream], execution.fds[stream] = file, file.fd
            # Not O_TRUNC: by the time a stalled open returns, a rerun may have filled the file.
            if not (here or self._spec.append):
                file.empty(start.check)
        if len(execution.redirects) == 2 and os.path.sameopenfile(*execution.fds[1:]):
            # With an offset each, they would overwrite one another.
            execution.fds[1] = execution.fds[2]

    def _spawn(self, execution: Execution, programs: Programs) -> None:
        command, attempt = self._spec.command, execution.attempt
        index, values = attempt.index, attempt.values
        words = command.shortcut(index, values)
        if words and programs.start_plain(words):
            return
        argv = command.argv(index, values)
        try:
            programs.start(argv)
        except TooLong:
            if argv[0] != b"bash" or argv[-2:-1] != [b"-c"]:
                raise
            if execution.script is None:
                execution.script = _in_file(argv[-1])
            # By way of the launcher's descriptor, so that the task inherits none.
            programs.start([*argv[:-1], b". /proc/%d/fd/%d" % (os.getpid(), execution.script)])


def check_directory(directory: bytes) -> None:
    """Raise what entering the directory would."""
    waiting_to("enter", directory)
    try:
        os.stat(os.path.join(directory, b"."))
    except (OSError, ValueError) as error:
        raise start_error(error, "enter the directory", directory) from error


def _logical(directory: bytes, pwd: bytes) -> bytes:
    """`pwd` if it names the directory on this node. A program's chdir leaves PWD stale."""
    if pwd != directory and os.path.isabs(pwd) and pwd == os.path.normpath(pwd):
        waiting_to("enter", pwd)
        with suppress(OSError, ValueError):
            if os.path.samefile(pwd, directory):
                return pwd
    return directory


def _may_create(directory: bytes, start: Start) -> None:
    start.check()
    # Creating an output file's parents would hide a missing directory.
    check_directory(directory)


def _in_file(script: bytes) -> int:
    waiting_to("store a script in", os.environb.get(b"TMPDIR", b"/tmp"))
    try:
        with tempfile.TemporaryFile() as file:
            file.write(script)
            file.flush()
            return os.dup(file.fileno())
    except OSError as error:
        raise start_error(error, "store the script", script) from error
