"""A raw ZeroMQ socket, to send a test's own server what no client would send."""

import zmq
from zmq.utils.monitor import recv_monitor_message

from tests.conftest import PATIENCE_S, until
from zht.messages import AskView, Decided, Origin
from zht.net import wire

CLIENT = Origin("visitor", 0, "")
ASK_VIEW = next(wire.pack(0, CLIENT, [AskView(0)]))
REFUSED = (
    zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_DISCONNECTED
)


class RawSocket:
    """With no `secret`, the socket does not encrypt."""

    def __init__(self, address, server_public=None, public=None, secret=None):
        self._context = zmq.Context()
        self.socket = self._context.socket(zmq.DEALER)
        if secret:
            self.socket.curve_serverkey = server_public
            self.socket.curve_publickey, self.socket.curve_secretkey = public, secret
        self._monitor = self.socket.get_monitor_socket(REFUSED | zmq.EVENT_HANDSHAKE_SUCCEEDED)
        self.socket.connect(address)

    @classmethod
    def with_key(cls, servers):
        key = servers.key
        return cls(servers.addresses[0], key.public, key.public, key.secret)

    def next_event(self):
        assert self._monitor.poll(1000 * PATIENCE_S)
        return recv_monitor_message(self._monitor)["event"]

    def send(self, *messages, sender=CLIENT):
        for frame in wire.pack(0, sender, messages):
            self.socket.send(frame)

    def receive(self, message_type):
        """The next message of this type, or None if there is none for a moment."""
        while self.socket.poll(200):
            for message in wire.unpack(0, self.socket.recv())[1]:
                if isinstance(message, message_type):
                    return message
        return None

    def ask_for_view(self, servers):
        def ask():
            servers.check()
            self.socket.send(ASK_VIEW)
            return self.receive(Decided)

        return until(ask, "the server to answer").decided

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._context.destroy(linger=0)
