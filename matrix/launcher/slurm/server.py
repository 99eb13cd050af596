"""The launcher's answers to the wrappers of srun and sbatch, and to the ranks of tasks' steps."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from matrix.formats.srun import SrunRequest, read_request
from matrix.launcher.errors import LaunchError, StartFailure, stderr_line
from matrix.launcher.mpi import guards, layout
from matrix.launcher.mpi.scratch import Scratch
from matrix.launcher.process import tree
from matrix.launcher.process.execution import Execution
from matrix.launcher.process.tree import ProcessIdentity
from matrix.launcher.services import Services
from matrix.launcher.slurm import client, element, placement
from matrix.launcher.slurm.placement import StepResources, size_of
from matrix.launcher.slurm.ranks import StepRanks
from matrix.launcher.slurm.variables import OF_A_TASK, Changes
from matrix.model.quoting import quote

_Answer = bytes | Callable[[], bytes]
"""The text of an answer, or a call that makes it and needs the file system."""


class _PlacedStep(NamedTuple):
    """A Slurm step that was placed inside a task, and may still be running."""

    srun: ProcessIdentity | None
    execution: Execution
    counts: list[int]
    hostfile: bytes


class StepServer:
    def __init__(self, services: Services) -> None:
        self._node, self._supervisor = services.node, services.supervisor
        self._threads = services.threads
        self._ranks = StepRanks(self._node.name, self._supervisor)
        self._scratch = Scratch(services.threads)
        self._steps: list[_PlacedStep] = []
        self._socket = client.open_socket(self._node.step_address)
        self._socket.setblocking(False)
        services.loop.watch(self._socket.fileno(), self._on_request)

    def remove_scratch_files(self) -> None:
        self._scratch.clear()

    def _on_request(self) -> None:
        with suppress(BlockingIOError, ConnectionError):
            if received := client.receive(self._socket):
                request, pid, sender = received
                reply = partial(self._reply, sender)
                try:
                    answer = self._answer(request, tree.parent(pid))
                except StartFailure as failure:
                    reply(failure)
                    return
                if isinstance(answer, bytes):
                    reply(answer)
                else:
                    self._threads.run(partial(_text_or_failure, answer), reply)

    def _reply(self, sender: bytes, answer: bytes | StartFailure) -> None:
        if isinstance(answer, bytes):
            datagram = b"\0" + answer
        elif isinstance(answer, LaunchError):
            datagram = b"\1" + answer.stderr_line
        else:
            datagram = b"\1" + stderr_line("the node has run out of descriptors or memory")
        # The caller may have been killed.
        with suppress(BlockingIOError, ConnectionError):
            self._socket.sendto(datagram, sender)

    def _answer(self, request: bytes, caller: ProcessIdentity | None) -> _Answer:
        role, mark, place, count, *rest = request.split(b"\0")
        seen = dict(zip(client.VARIABLES, rest, strict=False))
        execution = self._supervisor.find(mark)
        if role == b"rank":
            changes = self._ranks.admit(execution, caller, int(place), int(count), seen)
            # Slurm reads the lines of a task prolog as they stand, with no quoting.
            return _as_shell(changes, quoted=bytes)
        if seen[b"SLURM_JOB_ID"] != os.environb[b"SLURM_JOB_ID"] or seen[b"SLURM_STEP_ID"]:
            return b""
        words = list(map(os.fsdecode, rest[len(seen) :]))
        if role == b"srun" and execution and (step := read_request(words)):
            return self._rewrite_srun(execution, caller, step, seen)
        return _as_shell(_of_the_job())

    def _rewrite_srun(
        self,
        execution: Execution,
        srun: ProcessIdentity | None,
        request: SrunRequest,
        seen: dict[bytes, bytes],
    ) -> _Answer:
        """Shell code that makes the wrapper's command into a step of the task's own."""
        is_first, rank_map = seen[b"MATRIX_RANK"] == b"0", execution.attempt.rank_map
        if _copies(execution) > 1 and request.ranks != 1 and not (request.is_sized and is_first):
            raise LaunchError(guards.launcher_in_each_rank("srun"))
        pieces = execution.step_pieces or [placement.piece_of(execution, self._node.step_address)]
        self._forget_ended_steps()
        others = [step.counts for step in self._steps if step.execution is execution]
        busy = [sum(each) for each in zip([0] * len(pieces), *others, strict=True)]
        own_ids = ["", os.environ["SLURM_JOB_ID"]]
        if script := execution.spec.script:
            own_ids.append(str(script.element_id(execution.attempt.index)))
            request = element.as_step(script, execution.attempt.index, request)
        is_placed = request.is_placed or request.job not in own_ids
        is_rank = rank_map is not None and execution.spec.demand.launch == "rank"
        code = _as_shell(guards.lifted()) if is_rank else b""
        if not is_placed and (counts := placement.place(request, pieces, busy)):
            hostfile = placement.hostfile(pieces, counts)
            self._scratch.hold(hostfile)
            self._steps.append(_PlacedStep(srun, execution, counts, hostfile))
            return lambda: (
                code
                + _within_task(
                    request,
                    placement.step_variables(pieces, counts, self._scratch.hostfile(hostfile)),
                )
            )
        if script:
            raise LaunchError(placement.outside_element(pieces))
        if rank_map and not request.is_sized:
            raise LaunchError(
                f"srun asks for what is outside this task's {size_of(pieces)}. Give the task "
                "--cpus or --gpus for it, or give srun a size of its own with -n."
            )
        if is_placed or request.nodelist:
            return code + _as_shell(_as_in_batch_script(request))
        changes = _as_in_batch_script(request)
        if not request.is_sized:
            changes |= {b"SLURM_NTASKS": b"1", b"SLURM_JOB_NUM_NODES": b"1"}
        note = (
            f"srun asks for more than this task's {size_of(pieces)}, so its step may share those "
            "of other tasks. Give the task --ranks, --cpus or --gpus."
        )
        return code + _as_shell(changes) + _echo(note)

    def _forget_ended_steps(self) -> None:
        steps, self._steps = self._steps, []
        for step in steps:
            if step.srun and tree.is_alive(step.srun):
                self._steps.append(step)
            else:
                self._scratch.release(step.hostfile)


def _text_or_failure(make: Callable[[], bytes]) -> bytes | StartFailure:
    try:
        return make()
    except StartFailure as failure:
        return failure


def _copies(execution: Execution) -> int:
    """How many copies of the task's command the attempt starts."""
    rank_map, launch = execution.attempt.rank_map, execution.spec.demand.launch
    if rank_map is None or launch == "once":
        return 1
    return layout.size(rank_map) if launch == "rank" else len(rank_map.pieces)


def _within_task(request: SrunRequest, changes: Changes) -> bytes:
    gpus_per_node = request.gpus_per_node
    if changes[b"SLURM_JOB_NUM_NODES"] == b"1":
        gpus_per_node = gpus_per_node or request.gpus
    wanted = StepResources(request.cpus, request.gpus_per_rank, gpus_per_node, request.splits_gpus)
    changes |= dict.fromkeys((b"SLURM_NTASKS_PER_NODE", b"SLURM_CPUS_PER_TASK"))
    changes[b"SLURM_MATRIX_PORTION"] = wanted.setting()
    if request.prolog:
        changes[b"SLURM_MATRIX_PROLOG"] = os.fsencode(request.prolog)
    options = b" ".join(quote(os.fsencode(option)) for option in request.other_options)
    code = b'shift %d\nset -- %b "$@"\n' % (request.option_words, options)
    if request.is_in_container:
        # The prolog would run inside the image, which has neither it nor our Python.
        changes[b"SLURM_TASK_PROLOG"] = changes[b"SLURM_MATRIX_PROLOG"]
        code += _echo(
            "srun's container keeps its ranks to this task's nodes, but not to its CPUs and GPUs"
        )
    return _as_shell(changes) + code


def _as_in_batch_script(request: SrunRequest) -> Changes:
    # SLURM_OVERLAP would outrank the option.
    return _of_the_job() | ({b"SLURM_OVERLAP": None} if request.is_exclusive else {})


def _echo(note: str) -> bytes:
    return b"echo %b >&2\n" % quote(f"matrix: {note}".encode())


def _of_the_job() -> Changes:
    return {name: os.environb.get(name) for name in OF_A_TASK}


def _as_shell(
    changes: Mapping[bytes, bytes | None], quoted: Callable[[bytes], bytes] = quote
) -> bytes:
    return b"".join(
        b"unset %b\n" % name if value is None else b"export %b=%b\n" % (name, quoted(value))
        for name, value in changes.items()
    )
