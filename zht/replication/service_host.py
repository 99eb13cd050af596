"""Runs services on one partition's primary: answers, long polls, and once-only requests."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct, msgpack

from zht.effects import Effects
from zht.errors import Refused
from zht.messages import Origin, Reply, Request
from zht.replication.primary import Primary
from zht.service import Early, Partition, Service, ServiceCall, Wait

DEDUP_SERVICE = 0
"""The service number under which each caller's DedupRecord is stored."""
DEDUP_EXPIRY_S = 3600.0
"""A DedupRecord is removed after this much disuse, far beyond the life of any request."""
MAX_LONG_POLLS = 1 << 14


class DedupRecord(Struct, array_like=True):
    """What keeps one caller's once-only requests from taking effect twice."""

    floor: int = 0
    """The caller no longer waits for any request with a lower id."""
    answers: dict[int, bytes] = {}
    """The answer to each request from `floor` on that has taken effect, by id."""


class _LongPoll(NamedTuple):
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
        self._dedup_records = Partition(primary, DEDUP_SERVICE, self._wake)
        self._used_at = {key: effects.clock.now for key, _ in self._dedup_records.scan()}
        self._long_polls: dict[tuple[int, bytes], dict[tuple[Origin, int], _LongPoll]] = {}
        self._long_poll_count = 0
        self._woken: list[_LongPoll] = []
        self._sweeper = effects.clock.timer(self._sweep)
        self._sweeper.set(DEDUP_EXPIRY_S)

    def open(self) -> None:
        for service, partition in self._services.values():
            service.on_gain(partition)

    def close(self) -> None:
        self._sweeper.cancel()
        self.primary.close()
        for service, partition in self._services.values():
            service.on_loss(partition)

    def flush(self) -> None:
        while self._woken:
            sender, request, _ = self._woken.pop()
            self.on_request(sender, request)
        self.primary.flush()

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
            self._add_long_poll(answer.topic, sender, request)
        elif isinstance(answer, Early):
            self._effects.send(sender.address, _reply(sender, request, answer.body))
        else:
            self._send_after_commit(sender, _reply(sender, request, answer))

    def _handle(self, sender: Origin, request: Request) -> bytes | Wait | Early:
        if request.service not in self._services:
            raise Refused(f"no service has the number {request.service}")
        service, partition = self._services[request.service]
        return service.on_call(partition, ServiceCall(sender.name, request.body, request.resent))

    def _handle_once(self, sender: Origin, request: Request, floor: int) -> bytes | Wait | Early:
        key = msgpack.encode((sender.name, sender.incarnation))
        stored = self._dedup_records.get(key)
        record = DedupRecord() if stored is None else msgpack.decode(stored, type=DedupRecord)
        if request.id < record.floor:
            raise Refused("the caller has moved on")
        if request.id in record.answers:
            return record.answers[request.id]
        answer = self._handle(sender, request)
        if isinstance(answer, bytes):
            record.floor = max(record.floor, floor)
            record.answers = {n: kept for n, kept in record.answers.items() if n >= record.floor}
            record.answers[request.id] = answer
            self._dedup_records.put(key, msgpack.encode(record))
            self._used_at[key] = self._effects.clock.now
        return answer

    def _send_after_commit(self, sender: Origin, reply: Reply) -> None:
        self.primary.after_commit(lambda: self._effects.send(sender.address, reply))

    def _add_long_poll(self, topic: bytes, sender: Origin, request: Request) -> None:
        """A long poll beyond the limit is merely slower: it is handled again at each resend."""
        if self._long_poll_count < MAX_LONG_POLLS:
            calls = self._long_polls.setdefault((request.service, topic), {})
            self._long_poll_count += (sender, request.id) not in calls
            calls[sender, request.id] = _LongPoll(sender, request, self._effects.clock.now)
            self._sweeper.set_within(3 * self._effects.timing.resend_s)

    def _wake(self, service: int, topic: bytes) -> None:
        if calls := self._long_polls.pop((service, topic), None):
            self._long_poll_count -= len(calls)
            self._woken += calls.values()
            self.primary.after_commit(lambda: None)

    def _sweep(self) -> None:
        """Forget the long polls that are no longer resent, and the DedupRecords no longer used."""
        now = self._effects.clock.now
        expiry_s = 3 * self._effects.timing.resend_s
        self._long_polls = {
            topic: live
            for topic, calls in self._long_polls.items()
            if (live := {k: call for k, call in calls.items() if now - call.since < expiry_s})
        }
        self._long_poll_count = sum(map(len, self._long_polls.values()))
        expired = [key for key, used_at in self._used_at.items() if now - used_at >= DEDUP_EXPIRY_S]
        for key in expired:
            del self._used_at[key]
            self._dedup_records.remove(key)
        self._sweeper.set(expiry_s if self._long_polls else DEDUP_EXPIRY_S)
