"""Makes ZeroMQ sockets that encrypt, and that admit only the holders of a key."""

import zmq
from zmq.utils import z85

from zht.keys import Key

Socket = zmq.Socket[bytes]

_ZAP = "inproc://zeromq.zap.01"


class CurveSockets:
    """A context, with at most one server."""

    def __init__(self, key: Key, max_frame_bytes: int, queued_messages: int) -> None:
        self._secret, self._public = key.secret, key.public
        self._max_frame_bytes = max_frame_bytes
        self._queued_messages = queued_messages
        self.context: zmq.Context[Socket] = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, 16384)

    def server(self) -> tuple[Socket, Socket]:
        """A router, yet to be bound, and its authenticator, whose requests go to `authenticate`."""
        # With no authenticator, CURVE would encrypt but admit anyone.
        authenticator = self.context.socket(zmq.REP)
        authenticator.bind(_ZAP)
        router = self._socket(zmq.ROUTER)
        router.curve_server = True
        router.zap_domain = b"zht"
        router.set(zmq.ZAP_ENFORCE_DOMAIN, 1)
        router.backlog = 4096
        return router, authenticator

    def authenticate(self, authenticator: Socket, request: list[bytes]) -> None:
        version, request_id, _, _, _, mechanism, *credentials = request
        allowed = mechanism == b"CURVE" and credentials == [z85.decode(self._public)]
        status = b"200" if allowed else b"400"
        authenticator.send_multipart([version, request_id, status, b"", b"", b""])

    def dealer(self) -> Socket:
        """It is yet to be connected."""
        dealer = self._socket(zmq.DEALER)
        dealer.curve_serverkey = self._public
        dealer.reconnect_ivl_max = 1000
        # After a long partition TCP would retransmit only minutes later; reconnect instead.
        dealer.set(zmq.TCP_MAXRT, 10_000)
        dealer.connect_timeout = 3000
        return dealer

    def _socket(self, socket_type: int) -> Socket:
        socket = self.context.socket(socket_type)
        socket.curve_secretkey, socket.curve_publickey = self._secret, self._public
        socket.maxmsgsize = self._max_frame_bytes
        socket.sndhwm = socket.rcvhwm = self._queued_messages
        socket.linger = 0
        return socket


def bind(router: Socket, host: str, port: int) -> str:
    """Returns the address. Port 0 picks a free one."""
    try:
        router.bind(f"tcp://{host}:{port}")
    except zmq.ZMQError as error:
        where = f"{host}:{port}" if port else host
        cause = zmq.strerror(error.errno or 0)
        raise OSError(error.errno, f"cannot listen on {where}: {cause}") from error
    return router.get_string(zmq.LAST_ENDPOINT)
