"""What is in a value file, and how it is written and read.

A file is a list of *segments*: their number and their sizes, 8 bytes each, and then each segment
at a multiple of ALIGNMENT, so that an array can be used where it lies.
"""

import contextlib
import ctypes
import errno
import io
import itertools
import mmap
import os
import struct
import weakref
from collections.abc import Iterator, Sequence
from functools import partial

from matrix.launcher.output.space import check_headroom
from matrix.model.values import ValueFile

ALIGNMENT = 64
MAX_MAPPINGS = 16_384
"""A quarter of what Linux allows a process by default. Further files are read instead."""
_WRITE_BYTES = 16 << 20
"""Where space cannot be allocated ahead, this much is written between two looks at the disk."""
_COMPARE_BYTES = 256 * 1024
_HEAP_BYTES = 32 << 20
"""Below this, glibc's `malloc` reuses memory, which is quicker than any that is fresh."""
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x40 if os.uname().machine.startswith("ppc") else 0x4000
_COPY_ON_WRITE = mmap.MAP_PRIVATE | _MAP_NORESERVE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
_libc.mmap.restype = ctypes.c_void_p
_mappings = weakref.WeakSet[mmap.mmap]()

Segment = Sequence[memoryview]
"""To be written: the pieces that make it."""


def write(
    folder: str, writer: str, segments: Sequence[Segment], *, is_durable: bool = False
) -> ValueFile:
    """Write a new file, without syncing it. If that fails, nothing is left of it."""
    pieces = list(_laid_out(segments))
    file = ValueFile(f"{writer}-{os.urandom(12).hex()}", sum(map(len, pieces)), is_durable)
    path = f"{folder}/{file.name}"
    try:
        with _create(path) as stream:
            _fill(stream, pieces, file.size)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(path)
        if isinstance(error, OSError):
            what = f"cannot write a value of {file.size / 2**20:,.1f} MiB to {folder}"
            raise OSError(error.errno, f"{what}: {error.strerror}") from None
        raise
    return file


def holds(path: str, segments: Sequence[Segment]) -> bool:
    """Whether writing these segments would give the bytes that the file has."""
    block = bytearray(_COMPARE_BYTES)
    with open(path, "rb") as stream:
        for piece in _cut(list(_laid_out(segments)), _COMPARE_BYTES):
            if len(piece) != len(block):
                block = bytearray(len(piece))
            # Unlike a memoryview, a bytearray compares itself with memcmp.
            if stream.readinto(block) != len(block) or block != piece:
                return False
    return True


def mapped(path: str, size: int) -> list[memoryview]:
    """The file's segments, copy-on-write. The mapping ends with the last view of any of them."""
    with open_whole(path, size) as stream:
        if not spare_mappings():
            return read(stream)
        whole = map_file(stream.fileno(), size)
    [count] = struct.unpack_from("<Q", whole)
    sizes = struct.unpack_from(f"<{count}Q", whole, 8)
    return [whole[start : start + size] for start, size in zip(_starts(sizes), sizes, strict=True)]


def read(stream: io.BufferedReader) -> list[memoryview]:
    """A file's segments, each in memory of its own."""
    [count] = struct.unpack("<Q", stream.read(8))
    sizes = struct.unpack(f"<{count}Q", stream.read(8 * count))
    position, segments = 8 + 8 * count, []
    for start, size in zip(_starts(sizes), sizes, strict=True):
        stream.read(start - position)
        memory = _fresh_memory(size)
        if stream.readinto(memory) != size:
            raise OSError("the file of a large value ends early")
        segments.append(memoryview(memory))
        position = start + size
    return segments


def copy_of(data: memoryview) -> memoryview:
    if len(data) < _HEAP_BYTES:
        return memoryview(bytearray(data))
    memory = memoryview(_fresh_memory(len(data)))
    memory[:] = data
    return memory


def open_whole(path: str, size: int) -> io.BufferedReader:
    """Refuses a file that was cut short, as its mapping would kill the process with SIGBUS."""
    stream = open(path, "rb")  # noqa: SIM115
    if (found := os.fstat(stream.fileno()).st_size) != size:
        stream.close()
        raise OSError(f"the large value {path} has {found:,} bytes, and should have {size:,}")
    return stream


def spare_mappings() -> int:
    return max(0, MAX_MAPPINGS - len(_mappings))


def map_file(fd: int, size: int) -> memoryview:
    """`mmap.mmap` would keep a descriptor, so the file is laid over one that has none."""
    memory = mmap.mmap(-1, size, _COPY_ON_WRITE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if _libc.mmap(address, size, access, _COPY_ON_WRITE | _MAP_FIXED, fd, 0) != address:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot map a large value: {os.strerror(code)}")
    _mappings.add(memory)
    return memoryview(memory)


def _fresh_memory(size: int) -> mmap.mmap:
    """Unlike a bytearray, it has huge pages, and is not first filled with zeros under the GIL."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # The kernel may have no huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _starts(sizes: Sequence[int]) -> Iterator[int]:
    end = 8 + 8 * len(sizes)
    for size in sizes:
        yield (start := end + -end % ALIGNMENT)
        end = start + size


def _laid_out(segments: Sequence[Segment]) -> Iterator[memoryview]:
    sizes = [sum(map(len, segment)) for segment in segments]
    yield (header := memoryview(struct.pack(f"<{1 + len(sizes)}Q", len(sizes), *sizes)))
    end = len(header)
    for start, size, segment in zip(_starts(sizes), sizes, segments, strict=True):
        yield from itertools.chain([memoryview(bytes(start - end))], segment)
        end = start + size


def _cut(pieces: list[memoryview], most: int) -> Iterator[memoryview]:
    return (piece[at : at + most] for piece in pieces for at in range(0, len(piece), most))


def _create(path: str) -> io.BufferedWriter:
    private = partial(os.open, mode=0o600)
    try:
        return open(path, "xb", opener=private)
    except FileNotFoundError:
        folder = os.path.dirname(path)
        # Not `makedirs`, which would bring back a cluster directory that was deleted.
        for each in (os.path.dirname(folder), folder):
            with contextlib.suppress(FileExistsError):
                os.mkdir(each, 0o700)
        return open(path, "xb", opener=private)


def _fill(stream: io.BufferedWriter, pieces: list[memoryview], size: int) -> None:
    fd = stream.fileno()
    check_headroom(fd, size)
    if _allocate(fd, size):
        check_headroom(fd, 0)  # Another process may have counted on the same space.
        stream.writelines(pieces)
    else:
        for piece in _cut(pieces, _WRITE_BYTES):
            check_headroom(fd, len(piece))
            stream.write(piece)


def _allocate(fd: int, size: int) -> bool:
    """False if the file system cannot, where `posix_fallocate` would write to every block."""
    if _libc.fallocate(fd, 0, 0, size) == 0:
        return True
    if (code := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        raise OSError(code, os.strerror(code))
    return False
