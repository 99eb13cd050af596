"""Runs services on one partition's primary: answers, parked calls, and effect-once requests."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct, msgpack

from zht.effects import Effects
from zht.errors import Refused
from zht.messages import Origin, Reply, Request
from zht.replication.primary import Primary
from zht.service import Call, Early, Partition, Service, Wait

SESSIONS = 0
"""The service number under which callers' sessions are stored."""
SESSION_S = 3600.0
"""A session is forgotten after this much disuse, far beyond the life of any request."""
MAX_PARKED = 1 << 14


class DedupRecord(Struct, array_like=True):
    """One caller's effect-once requests: all below `floor` are over, and these were answered."""

    floor: int = 0
    answers: dict[int, bytes] = {}


class _Parked(NamedTuple):
    sender: Origin
    request: Request
    since: float


def _reply(sender: Origin, request: Request, body: bytes, refusal: str | None = None) -> Reply:
    return Reply(request.view, (sender.name, sender.incarnation), request.id, body, refusal)


class ServiceHost:
    def __init__(self, effects: Effects, primary: Primary, services: Mapping[int, Service]) -> None:
        self._effects = effects
        self.primary = primary
        self._services = {
            number: (service, Partition(primary, number, self._wake))
            for number, service in services.items()
        }
        self._sessions = Partition(primary, SESSIONS, self._wake)
        self._used_at = {key: effects.clock.now for key, _ in self._sessions.scan()}
        self._parked: dict[tuple[int, bytes], dict[tuple[Origin, int], _Parked]] = {}
        self._parked_count = 0
        self._woken: list[_Parked] = []
        self._sweeper = effects.clock.timer(self._sweep)
        self._sweeper.set(SESSION_S)

    def open(self) -> None:
        for service, partition in self._services.values():
            service.on_gain(partition)

    def close(self) -> None:
        self._sweeper.cancel()
        self.primary.close()
        for service, partition in self._services.values():
            service.on_loss(partition)

    def seal(self) -> None:
        while self._woken:
            sender, request, _ = self._woken.pop()
            self.on_request(sender, request)
        self.primary.seal()

    def on_request(self, sender: Origin, request: Request) -> None:
        if self.primary.is_full:
            return  # The caller's resending is the back-pressure.
        try:
            if request.floor is None:
                answer = self._handle(sender, request)
            else:
                answer = self._handle_once(sender, request, request.floor)
        except Refused as refusal:
            self._send_after_commit(sender, _reply(sender, request, b"", str(refusal)))
            return
        if isinstance(answer, Wait):
            self._park(answer.topic, sender, request)
        elif isinstance(answer, Early):
            self._effects.send(sender.address, _reply(sender, request, answer.body))
        else:
            self._send_after_commit(sender, _reply(sender, request, answer))

    def _handle(self, sender: Origin, request: Request) -> bytes | Wait | Early:
        if request.service not in self._services:
            raise Refused(f"no service has the number {request.service}")
        service, partition = self._services[request.service]
        return service.on_call(partition, Call(sender.name, request.body, request.resent))

    def _handle_once(self, sender: Origin, request: Request, floor: int) -> bytes | Wait | Early:
        key = msgpack.encode((sender.name, sender.incarnation))
        stored = self._sessions.get(key)
        session = DedupRecord() if stored is None else msgpack.decode(stored, type=DedupRecord)
        if request.id < session.floor:
            raise Refused("the caller has moved on")
        if request.id in session.answers:
            return session.answers[request.id]
        answer = self._handle(sender, request)
        if isinstance(answer, bytes):
            session.floor = max(session.floor, floor)
            session.answers = {n: kept for n, kept in session.answers.items() if n >= session.floor}
            session.answers[request.id] = answer
            self._sessions.put(key, msgpack.encode(session))
            self._used_at[key] = self._effects.clock.now
        return answer

    def _send_after_commit(self, sender: Origin, reply: Reply) -> None:
        self.primary.after_commit(lambda: self._effects.send(sender.address, reply))

    def _park(self, topic: bytes, sender: Origin, request: Request) -> None:
        """A call that finds no room is merely slower: it is handled again at each resend."""
        if self._parked_count < MAX_PARKED:
            calls = self._parked.setdefault((request.service, topic), {})
            self._parked_count += (sender, request.id) not in calls
            calls[sender, request.id] = _Parked(sender, request, self._effects.clock.now)
            self._sweeper.set_within(3 * self._effects.timing.resend_s)

    def _wake(self, service: int, topic: bytes) -> None:
        if calls := self._parked.pop((service, topic), None):
            self._parked_count -= len(calls)
            self._woken += calls.values()
            self.primary.after_commit(lambda: None)

    def _sweep(self) -> None:
        """Forget the calls that are no longer resent, and the sessions no longer used."""
        now = self._effects.clock.now
        patience_s = 3 * self._effects.timing.resend_s
        self._parked = {
            topic: live
            for topic, calls in self._parked.items()
            if (live := {k: call for k, call in calls.items() if now - call.since < patience_s})
        }
        self._parked_count = sum(map(len, self._parked.values()))
        for key in [key for key, used_at in self._used_at.items() if now - used_at >= SESSION_S]:
            del self._used_at[key]
            self._sessions.remove(key)
        self._sweeper.set(patience_s if self._parked else SESSION_S)
