"""The srun of a batch script on a cluster that is not under Slurm. It runs inside the task.

It starts the ranks of its own node. For the others it has the remote shell, or for an MPI program
mpirun, call it again with the same arguments, and with a variable that says which ranks to start.
"""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from matrix.formats.hosts import expand_counts
from matrix.formats.slurm_values import file_pattern, job_fields
from matrix.formats.srun import SrunRequest, read_request
from matrix.launcher.mpi import detection, guards
from matrix.launcher.process import gpus
from matrix.launcher.slurm import placement
from matrix.launcher.slurm.placement import StepPiece
from matrix.launcher.slurm.variables import (
    SCRIPT_WRAPPERS,
    Changes,
    spelled_counts,
    stream_identities,
)
from matrix.model.errors import InputError

_SRUN = os.fsdecode(os.path.join(SCRIPT_WRAPPERS, b"srun"))
_WHICH_RANKS = "MATRIX_STEP_RANKS"
"""A node's number, or "mpi" for the rank that mpirun has started. Then the step's number, which is
the pid of its first srun, and the ranks of each node."""
_NEEDS_SLURM = {
    *("bcast", "epilog", "export", "input", "multi-prog", "prolog", "pty", "task-epilog"),
    "test-only",
}
_MPIRUNS = ("mpirun", "mpiexec", "mpirun.openmpi", "mpiexec.hydra")
_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)


def main(words: list[str]) -> int:
    _restore_environment()
    try:
        with ExitStack() as stack:
            which, number, *counts = os.environ.pop(_WHICH_RANKS, f"all {os.getpid()}").split()
            return _Step(words, int(number), list(map(int, counts)), stack).run(which)
    except InputError as error:
        print(f"matrix: srun: {error}", file=sys.stderr)
        return 1
    except OSError as error:
        where = f"{os.fsdecode(error.filename)}: " if error.filename else ""
        print(f"matrix: srun: {where}{error.strerror}", file=sys.stderr)
        return 2


def _restore_environment() -> None:
    """Undo what was set for our interpreter, and what that has set for its locale."""
    if b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
        os.environ.pop("LC_CTYPE", None)
    del os.environ["LD_LIBRARY_PATH"]
    if libraries := os.environ.pop("MATRIX_TASK_LIBRARIES"):
        os.environ["LD_LIBRARY_PATH"] = libraries


def _beyond_us(request: SrunRequest, program: str) -> str | None:
    """What in the command only Slurm can do, if anything."""
    if program.startswith("-"):  # An unknown option has ended the reading.
        return program
    if request.is_in_container or request.prolog:
        return "a task prolog" if request.prolog else "a container"
    wanted = (name for name, value in request.others.items() if value.upper() != "ALL")
    return next((f"--{name}" for name in wanted if name in _NEEDS_SLURM), None)


class _Step:
    def __init__(self, words: list[str], number: int, counts: list[int], stack: ExitStack) -> None:
        """`counts` has the ranks of each node, or is empty if they have yet to be placed."""
        if (request := read_request(words)) is None:
            raise InputError("it names no program, or has a wrong number.")
        self._words, self._number, self._stack = words, number, stack
        self._options, argv = request.others, words[request.option_words :]
        self._argv = argv[1:] if argv[0] == "--" and argv[1:] else argv
        if what := _beyond_us(request, self._argv[0]):
            raise InputError(f"{what} needs Slurm, and this cluster was not started under it.")
        cpus, gpus_per_rank = map(int, os.environ["SLURM_MATRIX_RANK_SIZE"].split())
        self._request = request.with_gpus_per_rank(gpus_per_rank)
        self._nodes = os.environ["SLURM_JOB_NODELIST"].split(",")
        self._counts = counts or self._place(cpus)
        self._children: list[subprocess.Popen[bytes]] = []

    def _place(self, cpus: int) -> list[int]:
        request, gpus_each = self._request, int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
        sizes = expand_counts(os.environ["SLURM_JOB_CPUS_PER_NODE"])
        pieces = [
            StepPiece(node, cores // cpus, cores, gpus_each, False, b"", b"")
            for node, cores in zip(self._nodes, sizes, strict=True)
        ]
        is_elsewhere = request.is_placed or request.job not in ("", os.environ["SLURM_JOB_ID"])
        if is_elsewhere or not (counts := placement.place(request, pieces, [0] * len(pieces))):
            raise InputError(placement.outside_element(pieces))
        return counts

    def _asking_for(self, which: object) -> Changes:
        words = map(str, (which, self._number, *self._counts))
        return {_WHICH_RANKS.encode(): " ".join(words).encode()}

    def run(self, which: str) -> int:
        """Returns the highest exit status of the ranks, as srun does."""
        for number in _PASSED_ON:
            signal.signal(number, self._pass_on)
        if which == "mpi":
            self._start_rank_of_mpirun()
        elif which != "all":
            self._start_ranks(int(which))
        else:
            os.chdir(self._options.get("chdir", "."))
            self._empty_files()
            if mpirun := self._mpirun():
                self._start_mpirun(*mpirun)
            else:
                self._start_everywhere()
        codes = [child.wait() for child in self._children]
        return max(code if code >= 0 else 128 - code for code in codes)

    def _pass_on(self, number: int, frame: object) -> None:
        for child in self._children:
            child.send_signal(number)

    def _start(self, argv: list[str], changes: Changes, **streams: IO[bytes] | int | None) -> None:
        merged = {**os.environb, **changes}
        variables = {name: value for name, value in merged.items() if value is not None}
        # A rank inherits its socket to mpirun.
        self._children.append(
            subprocess.Popen(argv, env=variables, close_fds=False, **streams)  # type: ignore[call-overload]
        )

    def _mpirun(self) -> tuple[str, Changes] | None:
        """The mpirun that the ranks need and its guards, if they need one."""
        mpi = detection.mpi_of_program(os.fsencode(shutil.which(self._argv[0]) or ""))
        if not mpi and self._options.get("mpi", os.environ.get("SLURM_MPI_TYPE", "none")) == "none":
            return None
        for path in filter(None, map(shutil.which, _MPIRUNS)):
            flavour = detection.flavour_of_mpirun(os.fsencode(path))
            if not (mpi and flavour) or (mpi == "Open MPI") == (flavour != "Hydra"):
                return path, dict(guards.for_mpirun(flavour)) if flavour else {}
        raise InputError(f"without Slurm, {self._argv[0]} needs the mpirun of its MPI on the PATH.")

    def _start_mpirun(self, path: str, changes: Changes) -> None:
        changes |= self._asking_for("mpi")
        # srun would not mind, and containers often have no other user.
        changes[b"OMPI_ALLOW_RUN_AS_ROOT"] = changes[b"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"] = b"1"
        changes[b"OMPI_MCA_rmaps_base_oversubscribe"] = b"1"
        changes[b"PRTE_MCA_rmaps_default_mapping_policy"] = b"slot:oversubscribe"
        self._start([path, "-n", str(sum(self._counts)), _SRUN, *self._words], changes)

    def _start_rank_of_mpirun(self) -> None:
        rank, local_rank, local_ranks = (
            int(os.environ.get(f"OMPI_COMM_WORLD_{of_open_mpi}") or os.environ[of_hydra])
            for of_open_mpi, of_hydra in (
                ("RANK", "PMI_RANK"),
                ("LOCAL_RANK", "MPI_LOCALRANKID"),
                ("LOCAL_SIZE", "MPI_LOCALNRANKS"),
            )
        )
        self._start_rank(rank, local_rank, local_ranks, int(os.environ["SLURM_NODEID"]), {})

    def _start_everywhere(self) -> None:
        for node, count in enumerate(self._counts):
            if node and count:
                self._start_remotely(node)
        self._start_ranks(0)

    def _start_remotely(self, node: int) -> None:
        """A remote command writes to the task's streams. If ours differ, files carry it here."""
        script = f"exec {shlex.join([_SRUN, *self._words])}"
        of_task = os.environb[b"SLURM_MATRIX_STREAMS"].split()
        for fd, stream in ((1, sys.stdout.buffer), (2, sys.stderr.buffer)):
            if stream_identities([fd]) != of_task[fd - 1]:
                file = tempfile.NamedTemporaryFile(dir=os.environ["MATRIX_DIR"], prefix="srun-")  # noqa: SIM115
                self._stack.enter_context(file)
                self._stack.callback(_copy, file.name, stream)
                path = shlex.quote(file.name)
                refusal = "matrix: srun: to redirect it, the nodes must share the cluster directory"
                script = (
                    f"test -e {path} || {{ echo {refusal} >&2; exit 1; }}; {script} {fd}>>{path}"
                )
        shell = [os.environ["MATRIX_REMOTE_SHELL"], self._nodes[node], script]
        self._start(shell, self._asking_for(node))

    def _start_ranks(self, node: int) -> None:
        first, count = sum(self._counts[:node]), self._counts[node]
        place = sum(map(bool, self._counts[:node]))
        alone = sum(self._counts) == 1
        changes: Changes = {} if alone else dict(guards.for_step(has_pmi=False, has_pmix=False))
        for local_rank in range(count):
            self._start_rank(first + local_rank, local_rank, count, place, changes)

    def _start_rank(self, rank: int, local_rank: int, count: int, node: int, more: Changes) -> None:
        request, counts = self._request, list(filter(None, self._counts))
        nodes = ",".join(name for name, n in zip(self._nodes, self._counts, strict=True) if n)
        numbers = {
            b"PROCID": rank,
            b"LOCALID": local_rank,
            b"NODEID": node,
            **dict.fromkeys((b"NTASKS", b"NPROCS", b"STEP_NUM_TASKS"), sum(counts)),
            **dict.fromkeys((b"NNODES", b"STEP_NUM_NODES"), len(counts)),
            **({b"CPUS_PER_TASK": request.cpus} if request.cpus else {}),
        }
        changes = more | {b"SLURM_" + name: b"%d" % number for name, number in numbers.items()}
        changes |= {b"SLURM_STEP_NODELIST": nodes.encode(), b"SLURM_TASK_PID": None}
        for name in (b"SLURM_TASKS_PER_NODE", b"SLURM_STEP_TASKS_PER_NODE"):
            changes[name] = spelled_counts(counts)
        if request.splits_gpus and (named := gpus.named_gpus()):
            used = named[0][: request.gpus_per_rank * count or None]
            changes |= gpus.gpu_variables(placement.part(used, local_rank, count))
        stdin = subprocess.DEVNULL if rank else None
        with self._stream("output", rank, node) as out, self._stream("error", rank, node) as err:
            self._start(self._argv, changes, stdin=stdin, stdout=out, stderr=err)

    def _stream(self, option: str, rank: int, node: int) -> IO[bytes]:
        """Where a rank's standard output or error goes."""
        path = self._file(option, rank, node) or self._file("output", rank, node)
        target = open(path or os.dup(1 if option == "output" else 2), "ab" if path else "wb", 0)  # noqa: SIM115
        if "label" not in self._options:
            return target
        reader, writer = os.pipe()
        label = b"%*d: " % (len(str(sum(self._counts) - 1)), rank)
        thread = threading.Thread(target=_label, args=(label, reader, target))
        thread.start()
        self._stack.callback(thread.join)
        return open(writer, "wb")

    def _file(self, option: str, rank: int, node: int) -> bytes | None:
        text, given = self._options.get(option, "all"), os.environb
        if text in ("all", "none"):
            return None if text == "all" else os.fsencode(os.devnull)
        element, index = int(given[b"SLURM_JOB_ID"]), given.get(b"SLURM_ARRAY_TASK_ID")
        job = int(given.get(b"SLURM_ARRAY_JOB_ID", element))
        name, user = given[b"SLURM_JOB_NAME"], given[b"SLURM_JOB_USER"]
        fields = job_fields(job, element, int(index) if index else None, name, user)
        used = [one for one, count in zip(self._nodes, self._counts, strict=True) if count]
        fields = {**fields, b"t": rank, b"n": node, b"N": used[node % len(used)].encode()}
        fields = {**fields, b"s": self._number, b"J": b"%d.%d" % (element, self._number)}
        return file_pattern(os.fsencode(text), fields).fill(0, ())

    def _empty_files(self) -> None:
        """Once, before any rank starts, as ranks may share a file."""
        if self._options.get("open-mode", "").startswith("a"):
            return
        nodes = (at for at, count in enumerate(filter(None, self._counts)) for _ in range(count))
        for rank, node in enumerate(nodes):
            for path in filter(None, (self._file(one, rank, node) for one in ("output", "error"))):
                open(path, "wb").close()


def _label(label: bytes, reader: int, target: IO[bytes]) -> None:
    with open(reader, "rb") as lines, target:
        for line in lines:
            target.write(label + line)


def _copy(path: str, stream: IO[bytes]) -> None:
    with open(path, "rb") as file:
        shutil.copyfileobj(file, stream)
    stream.flush()
