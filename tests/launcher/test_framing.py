import pytest

from matrix.launcher.framing import Frames, frame
from matrix.model.launcher_messages import Attempt, Feed, Kill, LauncherOrder, Lease, Slot

ORDERS = [Lease(1.5), Feed(1, [Slot(2, 1)], [Attempt(3, 4, 1, [b"\xff" * 300])]), Kill([])]


@pytest.mark.parametrize("size", [1, 2, 3, 7, 100, 1000])
def test_messages_survive_any_splitting_of_the_stream(size):
    stream = b"".join(map(frame, ORDERS))
    frames = Frames(LauncherOrder)
    parts = [stream[at : at + size] for at in range(0, len(stream), size)]
    assert [message for part in parts for message in frames.feed(part)] == ORDERS


def test_a_message_is_delivered_with_its_last_byte():
    frames = Frames(Lease)
    data = frame(Lease(2.0))
    assert frames.feed(data[:-1]) == []
    assert frames.feed(data[-1:]) == [Lease(2.0)]
    assert frames.feed(b"") == []
