"""The launcher's answers to the wrappers of srun and sbatch, and to the ranks of tasks' steps."""

import os
import shlex
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from matrix.execution import processes
from matrix.execution.environment import thread_variables
from matrix.execution.errors import LaunchError, Starved, blame, line
from matrix.execution.gpus import gpu_variables
from matrix.execution.parts import Parts
from matrix.execution.processes import Identity
from matrix.execution.runs import Phase, Run
from matrix.execution.slurm import client, placement
from matrix.execution.slurm.options import Request, read_request
from matrix.execution.slurm.placement import StepPiece
from matrix.execution.slurm.variables import OF_A_TASK, Changes
from matrix.execution.teams import guards, layout
from matrix.execution.teams.scratch import Scratch
from matrix.formats.wording import plural


class _Step(NamedTuple):
    """One that may still be running."""

    srun: Identity | None
    run: Run
    counts: list[int]
    hostfile: bytes


class Server:
    def __init__(self, parts: Parts) -> None:
        self._site, self._supervisor = parts.site, parts.supervisor
        self._scratch = Scratch()
        self._steps: list[_Step] = []
        self._socket = client.open_socket(parts.site.address)
        self._socket.setblocking(False)
        parts.loop.watch(self._socket.fileno(), self._on_request)

    def close(self) -> None:
        self._scratch.clear()

    def _on_request(self) -> None:
        # The caller may have been killed.
        with suppress(BlockingIOError, ConnectionError):
            if received := client.receive(self._socket):
                request, pid, sender = received
                self._socket.sendto(self._answer(request, processes.parent(pid)), sender)

    def _answer(self, request: bytes, caller: Identity | None) -> bytes:
        try:
            kind, mark, place, count, *rest = request.split(b"\0")
            seen = dict(zip(client.VARIABLES, rest, strict=False))
            run = self._supervisor.find(mark)
            if kind == b"rank":
                return b"\0" + self._admit(run, caller, int(place), int(count), seen)
            if seen[b"SLURM_JOB_ID"] != os.environb[b"SLURM_JOB_ID"] or seen[b"SLURM_STEP_ID"]:
                return b"\0"
            words = list(map(os.fsdecode, rest[len(seen) :]))
            if kind == b"srun" and run and (step := read_request(words)):
                return b"\0" + self._direct(run, caller, step, seen)
            return b"\0" + _as_shell(_of_the_job())
        except LaunchError as error:
            return b"\1" + error.line
        except Starved:
            return b"\1" + line("the node has run out of descriptors or memory")

    def _direct(
        self, run: Run, srun: Identity | None, request: Request, seen: dict[bytes, bytes]
    ) -> bytes:
        """Shell code that makes the wrapper's command into a step of the task's own."""
        is_first = seen[b"MATRIX_RANK"] == b"0"
        if _copies(run) > 1 and request.ranks != 1 and not (request.is_sized and is_first):
            raise LaunchError(guards.launcher_in_each_rank("srun"))
        pieces = run.step_pieces or [placement.piece_of(run, self._site.address)]
        self._forget_ended_steps()
        others = [step.counts for step in self._steps if step.run is run]
        busy = [sum(each) for each in zip([0] * len(pieces), *others, strict=True)]
        if request.names_nodes or not (counts := placement.place(request, pieces, busy)):
            return _leave_to_slurm(request, pieces)
        hostfile = placement.hostfile(pieces, counts)
        changes = placement.step_variables(pieces, counts, self._scratch.take_hostfile(hostfile))
        self._steps.append(_Step(srun, run, counts, hostfile))
        changes |= {
            b"SLURM_NTASKS_PER_NODE": None,
            b"SLURM_CPUS_PER_TASK": None,
            b"SLURM_MATRIX_SPLIT_GPUS": b"%d" % request.gpus_per_rank
            if request.splits_gpus
            else None,
            b"SLURM_MATRIX_PROLOG": os.fsencode(request.prolog) or None,
        }
        # In a heterogeneous job these would outrank the plain names.
        groups = (
            name for name in os.environb if name.endswith((b"_HET_GROUP_0", b"_PACK_GROUP_0"))
        )
        changes |= {name: None for name in groups if name.rsplit(b"_", 3)[0] in changes}
        options = shlex.join(request.other_options)
        rewrite = f'shift {request.option_words}\nset -- {options} "$@"\n'
        return _as_shell(changes) + os.fsencode(rewrite)

    def _forget_ended_steps(self) -> None:
        steps, self._steps = self._steps, []
        for step in steps:
            if step.srun and processes.is_alive(step.srun):
                self._steps.append(step)
            else:
                self._scratch.return_hostfile(step.hostfile)

    def _admit(
        self,
        run: Run | None,
        rank: Identity | None,
        place: int,
        count: int,
        seen: dict[bytes, bytes],
    ) -> bytes:
        """Take the rank into the run, and give what its task prolog is to print."""
        if run is None or rank is None or run.phase is not Phase.RUNNING:
            raise LaunchError("the task that started this step has ended")
        self._supervisor.adopt(run, rank)
        share = layout.rank_share(run.seat, count, place, {})
        try:
            # Slurm binds the first rank of every step to the same CPU, so even unpinned ones move.
            processes.pin([rank.pid], share.cpu_ids or os.sched_getaffinity(0))
        except OSError as error:
            raise blame(error, "pin a rank of", b"srun") from error
        changes: Changes = dict.fromkeys((b"SLURM_HOSTFILE", b"SLURM_TASK_PROLOG"))
        changes |= {
            b"MATRIX_NODE": self._site.node,
            b"MATRIX_CPUS": b"%d" % share.cores,
            b"SLURM_CPUS_PER_TASK": b"%d" % share.cores,
        }
        if seen[b"OMP_NUM_THREADS"] == seen[b"MATRIX_DEFAULT_THREADS"]:
            changes |= thread_variables(share.cores)
        if gpus := share.gpu_ids:
            if split := seen[b"SLURM_MATRIX_SPLIT_GPUS"]:
                # It has the GPUs for each rank, or 0 for equal parts, which ranks may share.
                first = place * int(split) or place * len(gpus) // count
                gpus = gpus[first : first + (int(split) or len(gpus) // count or 1)]
            changes |= gpu_variables(gpus)
        if seen[b"SLURM_NTASKS"] != b"1":
            changes |= guards.for_step(
                has_pmi=bool(seen[b"PMI_FD"]), has_pmix=bool(seen[b"PMIX_RANK"])
            )
        return b"".join(
            b"unset %b\n" % name if value is None else b"export %b=%b\n" % (name, value)
            for name, value in changes.items()
        )


def _copies(run: Run) -> int:
    """Of the task's command."""
    team, launch = run.attempt.team, run.spec.demand.launch
    if team is None or launch == "once":
        return 1
    return layout.size(team) if launch == "rank" else len(team.pieces)


def _leave_to_slurm(request: Request, pieces: Iterable[StepPiece]) -> bytes:
    """The step runs as it would from the batch script."""
    changes = _of_the_job()
    if request.is_exclusive:
        changes[b"SLURM_OVERLAP"] = None  # It would outrank the option.
    if request.names_nodes:
        return _as_shell(changes)
    cores, gpus, nodes = zip(*((p.cores, p.gpus, p.node) for p in pieces), strict=True)
    has = f"{plural(sum(cores), 'core')} and {plural(sum(gpus), 'GPU')}"
    note = (
        f"matrix: srun asks for more than this task's {has} on {plural(len(set(nodes)), 'node')},"
        " so its step may share those of other tasks. Give the task --ranks, --cpus or --gpus."
    )
    return _as_shell(changes) + f"echo {shlex.quote(note)} >&2\n".encode()


def _of_the_job() -> Changes:
    return {name: os.environb.get(name) for name in OF_A_TASK}


def _as_shell(changes: Changes) -> bytes:
    lines = (
        b"unset %b\n" % name
        if value is None
        else b"export %b=%b\n" % (name, os.fsencode(shlex.quote(os.fsdecode(value))))
        for name, value in changes.items()
    )
    return b"".join(lines)
