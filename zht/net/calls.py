"""The calling side of requests: routes each in one hop, and resends it until it is answered."""

import itertools
from collections.abc import Callable, Sequence

from msgspec import Struct

from zht.effects import Effects
from zht.errors import Refused, Unreachable
from zht.messages import MAX_BODY_BYTES, AskView, Reply, Request
from zht.view import View

Answer = bytes | Refused | Unreachable
Target = int | str
"""A partition, or the name of a node."""


class _OpenCall(Struct):
    target: Target
    service: int
    body: bytes
    floor: int | None
    deadline: float
    on_answer: Callable[[Answer], None]
    sent_at: float = 0.0


class Caller:
    def __init__(self, effects: Effects, view: View | None, seeds: Sequence[str] = ()) -> None:
        """`seeds` are the addresses to ask for a view, if `view` is None."""
        self._effects = effects
        self.view = view
        self._seeds = seeds
        self._ids = itertools.count(1)
        self._open: dict[int, _OpenCall] = {}
        self._open_once: dict[Target, dict[int, None]] = {}
        """For each target, the ids of the unanswered once-only requests, in order."""
        self._resender = effects.clock.timer(self._resend)

    def call(
        self,
        target: Target,
        service: int,
        body: bytes,
        on_answer: Callable[[Answer], None],
        *,
        timeout_s: float,
        once: bool = False,
    ) -> None:
        """With `once`, the request takes effect at most once however often it is delivered."""
        if len(body) > MAX_BODY_BYTES:
            on_answer(Refused(f"a request may have {MAX_BODY_BYTES} bytes, not {len(body)}"))
            return
        request_id = next(self._ids)
        floor = None
        if once:
            earlier = self._open_once.setdefault(target, {})
            earlier[request_id] = None
            floor = next(iter(earlier))
        deadline = self._effects.clock.now + timeout_s
        call = self._open[request_id] = _OpenCall(target, service, body, floor, deadline, on_answer)
        self._send(request_id, call, resent=False)
        self._resender.set_within(min(timeout_s, self._effects.timing.resend_s))

    def on_reply(self, reply: Reply) -> None:
        me = self._effects.me
        if reply.caller == (me.name, me.incarnation) and reply.id in self._open:
            self._finish(reply.id, reply.body if reply.refusal is None else Refused(reply.refusal))

    def on_view(self, view: View) -> None:
        known = self.view
        if known is None or (view.number > known.number and view.partitions == known.partitions):
            self.view = view
            for request_id, call in self._open.items():
                self._send(request_id, call, resent=False)

    def ask_for_view(self) -> None:
        if self.view is None:
            for address in self._seeds:
                self._effects.send(address, AskView(0))
        else:
            members = self.view.members
            for member in self._effects.random.sample(members, min(3, len(members))):
                self._effects.send(member.address, AskView(self.view.number))

    def abandon(self, reason: str) -> None:
        """Fail every open call."""
        for request_id in list(self._open):
            self._finish(request_id, Unreachable(reason))

    def _send(self, request_id: int, call: _OpenCall, *, resent: bool) -> None:
        call.sent_at = self._effects.clock.now
        if self.view is None:
            return
        if isinstance(call.target, str):
            member, partition = self.view.by_name.get(call.target), None
        else:
            member, partition = self.view.primary(call.target), call.target
        if member is not None:
            if resent:
                self._effects.note_overdue(member.name)
            request = Request(
                self.view.number, request_id, partition, call.service, call.body, call.floor, resent
            )
            self._effects.send(member.address, request)

    def _finish(self, request_id: int, answer: Answer) -> None:
        call = self._open.pop(request_id)
        if call.floor is not None:
            del self._open_once[call.target][request_id]
        call.on_answer(answer)

    def _resend(self) -> None:
        now = self._effects.clock.now
        resend_s = self._effects.timing.resend_s
        overdue = False
        for request_id, call in list(self._open.items()):
            if call.deadline <= now:
                noun = "node" if isinstance(call.target, str) else "partition"
                self._finish(
                    request_id, Unreachable(f"{noun} {call.target} did not answer in time")
                )
            elif now - call.sent_at >= 0.75 * resend_s:
                self._send(request_id, call, resent=True)
                overdue = True
        if overdue:
            self.ask_for_view()
        if self._open:
            soonest = min(call.deadline for call in self._open.values())
            self._resender.set_within(min(max(soonest - now, 0.001), resend_s / 2))
