"""Makes the calls that the policies' home asks for, as matrix.client.queue.agent does."""

import math
from collections.abc import Callable

from matrix.client.queue.agent import SETTLE_S
from matrix.model.policies import STALE_CALL_S, BatchAnswer, BatchCall, SubmitJob
from matrix.model.requests import CATALOGUE, Assigned, NextCall
from matrix.simulation.fabric.allocations.batch_calls import BatchCalls
from matrix.simulation.fabric.allocations.command import Command
from matrix.simulation.fabric.client import Script

_POLL_S = 0.05

Trap = Callable[[Command, bool], None]
"""Is called before and after each submission, with the agent and whether it has submitted."""


class Agent:
    def __init__(
        self, command: Command, calls: BatchCalls, trap: Trap, *, is_on_node: bool
    ) -> None:
        self._command = command
        self._world = command.world
        self._calls = calls
        self._trap = trap
        self._is_on_node = is_on_node

    def serve(self, since: float | None = None) -> Script[Assigned]:
        command, done, submitted = self._command, None, None
        pilot = command.pilot.name if command.pilot else None
        while True:
            asked_at = self._world.now
            request = NextCall(done, pilot, self._is_on_node, since, submitted)
            assigned = yield from command.ask(CATALOGUE, request)
            done = submitted = None
            if (call := assigned.call) is None:
                return assigned
            if self._world.now - asked_at < STALE_CALL_S:
                done, submitted = (call.number, (yield from self._perform(call))), call.submits

    def settle(self) -> Script[None]:
        since, began = (yield from self.serve(math.inf)).now, self._world.now
        while not (yield from self.serve(since)).is_settled:
            if (waited_s := self._world.now - began) > SETTLE_S:
                self._world.note("the policies have yet to catch up")
                break
            yield _POLL_S + waited_s / 20

    def _perform(self, call: BatchCall) -> Script[BatchAnswer]:
        if is_submission := isinstance(call.action, SubmitJob):
            self._trap(self._command, False)
            yield 0.0  # The agent may be dead now.
        answer = yield from self._calls.perform(call, is_on_node=self._is_on_node)
        if is_submission:
            self._trap(self._command, True)
        return answer
