"""The files to which a launcher appends its tasks' large output. Only threads write to them."""

import errno
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from matrix.launcher.errors import printable
from matrix.launcher.output.space import SpaceWait, check_headroom
from matrix.launcher.threads import waiting_to
from matrix.model.outcome import OutputFile

_MOST_BLOCKS = os.sysconf("SC_IOV_MAX")


class OutputDirectory:
    """`output` in the cluster directory.

    The cluster directory is reached by a descriptor. So output follows it when it is moved, and
    does not bring it back when it is deleted.
    """

    def __init__(self, path: bytes, node: bytes) -> None:
        self.path = path
        self.node = os.fsdecode(node)
        self.space = SpaceWait()
        self._parent: int | None = None
        self._name = path
        with suppress(OSError):
            self._parent = os.open(os.path.dirname(path), os.O_PATH | os.O_DIRECTORY)
            self._name = os.path.basename(path)

    def open(self, job: int, name: str, *, at_least: int) -> int:
        """A file that has been cut shorter counts as gone: a write would fill the gap with NULs."""
        fd = os.open(self._place(job, name), os.O_WRONLY, dir_fd=self._parent)
        if os.fstat(fd).st_size < at_least:
            os.close(fd)
            raise FileNotFoundError(errno.ENOENT, "its file has been cut short")
        return fd

    def create(self, job: int, name: str) -> int:
        flags = os.O_WRONLY | os.O_CREAT
        create = partial(os.open, self._place(job, name), flags, 0o666, dir_fd=self._parent)
        with suppress(FileNotFoundError):
            return create()
        for directory in (self._name, self._place(job, "")):
            with suppress(FileExistsError):
                os.mkdir(directory, dir_fd=self._parent)
        return create()

    def read(self, job: int, stretch: OutputFile) -> bytes:
        waiting_to("read a file in", b"%b/%d" % (self.path, job))
        with open(self._place(job, stretch.name), "rb", opener=self._opener) as file:
            data = os.pread(file.fileno(), stretch.size, stretch.offset)
        if len(data) < stretch.size:
            raise FileNotFoundError(errno.ENOENT, "its file has been cut short")
        return data

    def remove(self, job: int, name: str) -> None:
        os.unlink(self._place(job, name), dir_fd=self._parent)

    def _opener(self, place: str, flags: int) -> int:
        return os.open(place, flags, dir_fd=self._parent)

    def _place(self, job: int, name: str) -> bytes:
        return b"%b/%d/%b" % (self._name, job, os.fsencode(name))


class JobFile:
    """A file of one job's stretches, which one thread at a time may use.

    A finished stretch is never touched again, for a later job may have a hard link to the file.
    It is open only while a stretch is unfinished, so `matrix forget` frees its space at once.
    """

    def __init__(self, directory: OutputDirectory, job: int) -> None:
        self._directory = directory
        self._job = job
        self._name = self._new_name()
        self._fd: int | None = None
        self._start = self._end = 0
        """The bounds of the unfinished stretch."""

    def append(self, blocks: Sequence[bytes], *, is_last: bool) -> OutputFile | str:
        """Returns the stretch so far, which other hosts can now read, or else why it is lost."""
        path = b"%b/%d" % (self._directory.path, self._job)
        write = partial(self._write, blocks, is_last)
        try:
            self._end += self._directory.space.repeat(write, "write to", path)
        except OSError as error:
            self.drop_stretch()
            return f"cannot write to {printable(path)}: {error.strerror}"
        stretch = OutputFile(self._name, self._end - self._start, self._start)
        if is_last:
            self._start = self._end
        return stretch

    def drop_stretch(self) -> None:
        """Give back the space of the unfinished stretch, if possible. This is the last call."""
        waiting_to("truncate a file in", b"%b/%d" % (self._directory.path, self._job))
        with suppress(OSError):
            try:
                if self._fd is None:
                    self._fd = self._directory.open(self._job, self._name, at_least=self._start)
                os.ftruncate(self._fd, self._start)
            finally:
                self._close()
        if not self._start:
            with suppress(OSError):
                self._directory.remove(self._job, self._name)
        # An NFS client or a copy fetched by ssh may have the dropped bytes, and would take them
        # for the next stretch's. So that one goes to another file.
        self._name, self._start, self._end = self._new_name(), 0, 0

    def _write(self, blocks: Sequence[bytes], is_last: bool) -> int:
        """Returns the size. A repeat after a failure writes the same bytes to the same place."""
        if self._fd is None:
            self._fd = self._open()
        size = sum(map(len, blocks))
        check_headroom(self._fd, size)
        written = os.pwritev(self._fd, blocks[:_MOST_BLOCKS], self._end)
        while written < size:
            written += os.pwrite(self._fd, b"".join(blocks)[written:], self._end + written)
        # NFS sends the data, and reports what it could not store, when any descriptor is closed.
        # That must happen while we still have the data.
        if is_last:
            self._close()
        else:
            os.close(os.dup(self._fd))
        return size

    def _open(self) -> int:
        if self._end:
            try:
                return self._directory.open(self._job, self._name, at_least=self._end)
            except FileNotFoundError:
                if self._end > self._start:
                    raise
            # Under the old name, the deleted stretches would be read as this file's bytes.
            self._name, self._start, self._end = self._new_name(), 0, 0
        return self._directory.create(self._job, self._name)

    def _close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)

    def _new_name(self) -> str:
        # A node's name recurs in every epoch, and in every launcher of the node.
        return f"{self._directory.node}.{os.urandom(8).hex()}"
