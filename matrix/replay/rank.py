"""One rank's part of a replay. It waits for the others exactly where a simulated rank does."""

import asyncio
import os
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from matrix.replay import load
from matrix.replay.mesh import Address, Mesh
from matrix.replay.plan import RankTotals, ReplayPlan
from matrix.replay.pmi_client import PmiClient
from matrix.simulation.platform.steps import Barrier, Join, TaskStep, leaves, walk

COUPLED_SLICES = 16
"""A coupled task advances in this many parts, and no rank starts one before all ended the last."""
MAX_ASYNC = 16
"""The most transfers under way at once. A further one waits for the oldest."""


class _Flows(NamedTuple):
    """Bytes, by the rank at the other end."""

    out: dict[int, int]
    into: dict[int, int]


class Rank:
    def __init__(self, plan: ReplayPlan, pmi: PmiClient, rank: int, node: str) -> None:
        self._plan = plan
        self._pmi = pmi
        self._rank = rank
        self._totals = RankTotals(rank, node)
        self._mesh = Mesh(rank)
        self._stages = plan.program().stages
        steps = [step for stage in self._stages if stage.repeats for step in leaves(stage.steps)]
        self._flows = {step: self._own_flows(step) for step in steps}
        self._storage = {
            name: load.ScratchFiles(directory, self._largest(steps, f"{name}_read"))
            for name, directory in (("pfs", os.fsdecode(plan.pfs)), ("bb", tempfile.gettempdir()))
        }

    async def run(self, host: str) -> RankTotals:
        # A thread for each transfer, one to compute, and one to wait at a barrier.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(MAX_ASYNC + 2))
        await self._connect(host)
        await self._barrier()
        began = time.perf_counter()
        begun: list[asyncio.Task[None]] = []
        for stage in self._stages:
            for _ in range(stage.repeats):
                if stage.has_barrier:
                    await _join(begun, len(begun))
                    await self._barrier()
                await self._do_steps(stage.steps, begun)
        self._totals.seconds = time.perf_counter() - began
        self._mesh.close()
        return self._totals

    def _scaled(self, amount: float) -> int:
        return round(amount * self._plan.scale)

    def _largest(self, steps: list[TaskStep], task_type: str) -> int:
        sizes = (step.work[self._rank] for step in steps if step.task.kind == task_type)
        return self._scaled(max(sizes, default=0))

    def _own_flows(self, step: TaskStep) -> _Flows:
        flows, me = _Flows({}, {}), self._rank
        for sources, targets, size in step.flows:
            if me in sources:
                flows.out.update((rank, self._scaled(size)) for rank in targets if rank != me)
            if me in targets:
                flows.into.update((rank, self._scaled(size)) for rank in sources if rank != me)
        return flows

    async def _connect(self, host: str) -> None:
        address = await self._mesh.listen(host, backlog=max(self._plan.ranks, 100))
        self._pmi.put(f"rank{self._rank}", str(address))
        await self._barrier()
        targets = {rank for flows in self._flows.values() for rank in flows.out}
        await self._mesh.connect(
            {rank: Address.parse(self._pmi.get(f"rank{rank}")) for rank in targets},
            {rank for flows in self._flows.values() for rank in flows.into},
        )

    async def _barrier(self) -> None:
        await asyncio.to_thread(self._pmi.barrier)

    async def _do_steps(self, steps: Sequence[TaskStep], begun: list[asyncio.Task[None]]) -> None:
        for step in walk(steps):
            if isinstance(step, Barrier):
                await self._barrier()
            elif isinstance(step, Join):
                await _join(begun, step.steps)
            elif step.task.is_async:
                if len(begun) >= MAX_ASYNC:
                    await begun[-MAX_ASYNC]
                begun.append(asyncio.create_task(self._do(step)))
            else:
                await self._do(step)

    async def _do(self, step: TaskStep) -> None:
        work, task_type = step.work[self._rank] if step.work else 0.0, step.task.kind
        match task_type.split("_"):
            case ["idle"]:
                await asyncio.sleep(work * self._plan.scale)
            case ["busy", "wait"]:
                await asyncio.to_thread(load.spin, work * self._plan.scale)
            case [store, "read"]:
                read = await asyncio.to_thread(self._storage[store].read, self._scaled(work))
                self._totals.bytes_read += read
            case [store, "write"]:
                written = await asyncio.to_thread(self._storage[store].write, self._scaled(work))
                self._totals.bytes_written += written
            case _ if step.task.is_coupled:
                await self._coupled(self._scaled(work), self._flows[step])
            case _:
                computing = asyncio.create_task(self._compute(self._scaled(work)))
                if step.task.traffic:
                    await self._barrier()
                    await self._exchange(self._flows[step])
                    await self._barrier()
                await computing

    async def _coupled(self, flops: int, flows: _Flows) -> None:
        await self._barrier()
        for n in range(COUPLED_SLICES):
            parts = ({rank: _slice(size, n) for rank, size in way.items()} for way in flows)
            await asyncio.gather(self._compute(_slice(flops, n)), self._exchange(_Flows(*parts)))
            await self._barrier()

    async def _compute(self, flops: int) -> None:
        done = await asyncio.to_thread(load.compute, flops)
        self._totals.flops += done

    async def _exchange(self, flows: _Flows) -> None:
        sent, received = await asyncio.gather(
            asyncio.gather(*(self._mesh.send(*flow) for flow in flows.out.items())),
            asyncio.gather(*(self._mesh.receive(*flow) for flow in flows.into.items())),
        )
        self._totals.bytes_sent += sum(sent)
        self._totals.bytes_received += sum(received)


def _slice(total: int, n: int) -> int:
    return total * (n + 1) // COUPLED_SLICES - total * n // COUPLED_SLICES


async def _join(begun: list[asyncio.Task[None]], count: int) -> None:
    for _ in range(count):
        await begun.pop()
