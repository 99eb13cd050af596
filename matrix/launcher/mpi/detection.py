"""Recognising MPI programs, and which MPI they use, from files and from running processes."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from typing import Literal, NamedTuple

from matrix.launcher.loop import NEVER, Loop, Timer, clock
from matrix.launcher.mpi import elf
from matrix.launcher.mpi.guards import Mpirun
from matrix.launcher.process import tree
from matrix.launcher.process.execution import Execution, ExecutionState
from matrix.launcher.threads import Threads, waiting_to

Mpi = Literal["Open MPI", "Cray MPICH", "MPICH or a relative"]

_LIBRARIES: dict[Mpi, re.Pattern[bytes]] = {
    # Open MPI numbers its library in tens. MPICH and its relatives have libmpi.so.12.
    "Open MPI": re.compile(rb"libmpi(\.so\.[2-9]0|_mpifh\.so|_usempi\w*\.so)"),
    "Cray MPICH": re.compile(rb"libmpi(ch|fort|chf90)?_(cray|gnu|intel|nvidia|amd|aocc)\w*\.so"),
    "MPICH or a relative": re.compile(rb"libmpi(ch)?(fort)?(_abi)?\.so"),
}
_INIT = re.compile(rb"(?i)\0mpi_init(_thread)?(_f08)?_*\0")

MIN_INTERVAL_S, MAX_INTERVAL_S = 0.02, 1.0


class MpiProcess(NamedTuple):
    mpi: Mpi
    program: bytes
    variables: dict[bytes, bytes]
    libraries: set[bytes]
    """The name of each library that it has loaded, up to the first dot."""

    @property
    def has_own_launcher(self) -> bool:
        """Whether Hydra, a PMIx server or torchrun has started it."""
        marks = (b"MPI_LOCALNRANKS", b"PMIX_RANK", b"TORCHELASTIC_RUN_ID")
        return any(name in self.variables for name in marks)

    @property
    def has_wrong_launcher(self) -> bool:
        """Whether it is one of several ranks that the mpirun of another MPI has started."""
        variables = self.variables
        by_open_mpi = variables.get(b"OMPI_COMM_WORLD_SIZE", b"1") != b"1"
        if self.mpi != "Open MPI":
            return by_open_mpi and b"libpmix" not in self.libraries
        if by_open_mpi:
            # Version 4 knows only its own mpirun, unless it has been guarded.
            is_told = b"OMPI_MCA_orte_launch" in variables or b"OMPI_MCA_schizo" in variables
            return b"libopen-rte" in self.libraries and not is_told
        return variables.get(b"PMI_SIZE", b"1") != b"1" and b"PMIX_RANK" not in variables


def mpi_of_program(path: bytes) -> Mpi | None:
    """The MPI that a program is linked to. None unless the program also calls MPI_Init."""
    waiting_to("read", path)
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return _mpi_of_file(path, (status.st_ino, status.st_ctime_ns))


@lru_cache(maxsize=64)
def _mpi_of_file(path: bytes, version: tuple[int, int]) -> Mpi | None:
    mpi = _mpi_among(elf.needed_libraries(path))
    return mpi if mpi and _INIT.search(elf.dynamic_names(path)) else None


def spawns_ranks(path: bytes) -> bool:
    return b"\0mpi_comm_spawn" in elf.dynamic_names(path).lower()


def flavour_of_mpirun(path: bytes) -> Mpirun | None:
    """Which MPI's mpirun this is. None for any other program, and for a site's own script."""
    if not os.path.basename(path).startswith((b"mpirun", b"mpiexec", b"orterun")):
        return None
    libraries = {name.partition(b".")[0] for name in elf.needed_libraries(path)}
    if b"libopen-rte" in libraries:
        return "Open MPI 4"
    if libraries & {b"libopen-pal", b"libprrte", b"libpmix"}:
        return "Open MPI 5"
    hydra = os.path.join(os.path.dirname(os.path.realpath(path)), b"mpiexec.hydra")
    return "Hydra" if os.path.exists(hydra) else None


def loaded_library(pid: int) -> tuple[Mpi, bytes] | None:
    """The MPI that a process has loaded, and the path of its library."""
    paths = {os.path.basename(path): path for path in tree.mapped_files(pid)}
    mpi = _mpi_among(paths)
    return mpi and (mpi, paths[min(filter(_LIBRARIES[mpi].match, paths))])


def _mpi_among(libraries: Iterable[bytes]) -> Mpi | None:
    names = set(libraries)
    return next((mpi for mpi, known in _LIBRARIES.items() if any(map(known.match, names))), None)


def _mpi_processes(leader: int) -> Iterator[MpiProcess]:
    """The MPI processes among the first and last few descendants of `leader`.

    Only those are examined, because an mpirun may have hundreds of children that are all alike.
    """
    pids = tree.trees([leader])
    for pid in dict.fromkeys(pids[:4] + pids[-4:]):
        files = tree.mapped_files(pid)
        libraries = [os.path.basename(file) for file in files]
        if mpi := _mpi_among(libraries):
            # Many libraries are linked to an MPI that most of their users never start.
            program = tree.program(pid)
            if any(b"/mpi4py/MPI." in file for file in files) or mpi_of_program(program):
                entries = (entry.partition(b"=") for entry in tree.environment(pid))
                variables = {name: value for name, _, value in entries}
                stems = {name.partition(b".")[0] for name in libraries}
                yield MpiProcess(mpi, program, variables, stems)


class _Watch(NamedTuple):
    due: float
    """When the leader's descendants are next examined."""
    leader: int
    on_found: Callable[[MpiProcess], None]


class MpiDetector:
    """Finds the MPI programs that scripts start, by polling a leader's descendants ever less often.

    A program that ends between two polls is missed, so this only backs up guards.py.
    """

    def __init__(self, loop: Loop, threads: Threads) -> None:
        self._threads = threads
        self._timer = Timer(loop, self._examine)
        self._watched: dict[Execution, _Watch] = {}

    def watch(
        self, execution: Execution, leader: int, on_found: Callable[[MpiProcess], None]
    ) -> None:
        now = clock()
        due = now + min(max(MIN_INTERVAL_S, (now - execution.started) / 2), MAX_INTERVAL_S)
        self._watched[execution] = _Watch(due, leader, on_found)
        self._timer.fire_by(due)

    def forget(self, execution: Execution) -> None:
        self._watched.pop(execution, None)

    def _examine(self) -> None:
        for execution, (due, leader, on_found) in list(self._watched.items()):
            if execution.state is not ExecutionState.RUNNING or leader not in execution.leaders:
                self.forget(execution)
            elif clock() < due:
                self._timer.fire_by(due)
            else:
                # On a thread, because it reads the programs' files.
                self._watched[execution] = _Watch(NEVER, leader, on_found)
                self._threads.run(
                    partial(list, _mpi_processes(leader)), partial(self._on_found, execution)
                )

    def _on_found(self, execution: Execution, processes: list[MpiProcess]) -> None:
        if watch := self._watched.get(execution):
            self.watch(execution, watch.leader, watch.on_found)
            for process in processes:
                watch.on_found(process)
