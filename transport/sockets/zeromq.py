"""ZeroMQ sockets, set up so that their surprises cannot reach the code above.

A dialling socket here is one connection and no more: it never redials, and holds nothing back while
it is down. So a request never reaches a restarted process by accident, and whoever owns the socket
knows when a reply can no longer come.
"""

import os
import struct
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import zmq

from ...model.limits import KIB, MAX_MESSAGE_BYTES
from ..directory.keys import KeyPair
from ..directory.layout import NodeDirectory
from .fragments import FRAGMENT_BYTES

Socket = zmq.Socket[bytes]

# Plain integers, and the methods of the socket's base class, skip several microseconds of Python.
NOBLOCK = int(zmq.NOBLOCK)
_MORE = int(zmq.SNDMORE | zmq.NOBLOCK)
_EVENTS, _POLLIN, _POLLOUT = int(zmq.EVENTS), int(zmq.POLLIN), int(zmq.POLLOUT)
_RCVMORE = int(zmq.RCVMORE)
_base: Any = zmq.backend.Socket
_send, _get = _base.send, _base.get

_NETWORK_FRAMES = 2 * MAX_MESSAGE_BYTES // FRAGMENT_BYTES
_LOCAL_FRAMES = 4096
_ZAP_DOMAIN = b"tidelog"
_CONTEXT_DESCRIPTORS = 8

HANDSHAKE_S = 60.0
"""It takes a kilobyte and five round trips, on however thin a link."""

LINK_FRAMES = 4
"""What ZeroMQ may queue for each of a node's connections, each way. No key is charged for these."""

_contexts: dict[int, zmq.Context[Socket]] = {}
_starting: dict[int, threading.Lock] = {}


def context() -> zmq.Context[Socket]:
    """This process's context. One that was inherited through `fork` delivers nothing."""
    pid = os.getpid()
    if pid not in _contexts:
        with _starting.setdefault(pid, threading.Lock()):
            if pid not in _contexts:
                _contexts[pid] = _start_context()
    return _contexts[pid]


def _start_context() -> zmq.Context[Socket]:
    """libzmq starts its threads with the first socket, and aborts if they get no descriptors."""
    require_descriptors(_CONTEXT_DESCRIPTORS)
    started = zmq.Context()
    started.socket(zmq.PAIR).close()
    return started


def require_descriptors(count: int) -> None:
    """Raises `OSError` unless that many are free. libzmq's own threads cannot report it."""
    with ExitStack() as held:
        for _ in range(count):
            held.callback(os.close, os.open(os.devnull, os.O_RDONLY))


def _socket(kind: int, network: bool) -> Socket:
    socket = context().socket(kind)
    socket.linger = 0
    socket.maxmsgsize = FRAGMENT_BYTES + KIB if network else MAX_MESSAGE_BYTES
    socket.handshake_ivl = int(HANDSHAKE_S * 1000)
    socket.sndhwm = _NETWORK_FRAMES if network else _LOCAL_FRAMES
    if kind == zmq.ROUTER:
        socket.router_mandatory = True
    else:
        socket.immediate = True
        socket.reconnect_ivl = -1
    return socket


def serve_locally(directory: NodeDirectory, name: str) -> Socket:
    """Binding replaces whatever socket is there, so hold the lock first."""
    socket = _socket(zmq.ROUTER, network=False)
    socket.backlog = 1024
    with directory.endpoint(name) as endpoint:
        socket.bind(endpoint)
    return socket


def local_dealer() -> Socket:
    return _socket(zmq.DEALER, network=False)


def network_router(keys: KeyPair) -> Socket:
    """Admits no one unless a `Gate` says so, even after the gate has closed."""
    socket = _socket(zmq.ROUTER, network=True)
    socket.curve_server = True
    socket.curve_secretkey = keys.secret
    socket.zap_domain = _ZAP_DOMAIN
    socket.set(zmq.ZAP_ENFORCE_DOMAIN, 1)
    socket.tcp_keepalive = 1
    socket.hwm = LINK_FRAMES
    return socket


def network_dealer(keys: KeyPair, server_key: bytes) -> Socket:
    socket = _socket(zmq.DEALER, network=True)
    socket.curve_serverkey = server_key
    socket.curve_publickey = keys.public
    socket.curve_secretkey = keys.secret
    # An id that cannot be guessed cannot be taken over to receive someone else's late replies.
    socket.routing_id = b"t" + os.urandom(15)
    socket.ipv6 = True
    return socket


def send(socket: Socket, frame: bytes) -> bool:
    """False if the connection is gone, or has no room."""
    try:
        _send(socket, frame, NOBLOCK)
    except zmq.Again:
        return False
    return True


def send_to(router: Socket, address: bytes, frame: bytes) -> bool:
    try:
        _send(router, address, _MORE)
        _send(router, frame, NOBLOCK)
    except zmq.ZMQError as error:
        if error.errno not in (zmq.EAGAIN, zmq.EHOSTUNREACH):
            raise
        return False
    return True


def receive_from(router: Socket) -> tuple[bytes, bytes] | None:
    """A sender's address and its frame, or None if nothing came within the socket's timeout."""
    try:
        address = router.recv()
    except zmq.Again:
        return None
    frame = router.recv()
    skip_rest(router)
    return address, frame


def skip_rest(socket: Socket) -> None:
    """Every message is one frame. Anything more is not ours."""
    while _get(socket, _RCVMORE):
        socket.recv()


def is_connected(dealer: Socket) -> bool:
    return bool(_get(dealer, _EVENTS) & _POLLOUT)


def is_quiet(dealer: Socket) -> bool:
    """Connected, with nothing to read. Any change after this one look wakes its descriptor."""
    return bool(_get(dealer, _EVENTS) == _POLLOUT)


def is_readable(socket: Socket) -> bool:
    return bool(_get(socket, _EVENTS) & _POLLIN)


class Watch:
    """Tells what happens to a socket's connections: unless asked for more, how they end."""

    _REASONS = (
        (zmq.EVENT_HANDSHAKE_FAILED_AUTH, "refused"),
        (zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL, "handshake"),
        (zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL, "handshake"),
        (zmq.EVENT_DISCONNECTED, "disconnected"),
        (zmq.EVENT_CLOSED, "unreachable"),
    )

    def __init__(self, watched: Socket, events: int | None = None) -> None:
        self._watched = watched
        address = f"inproc://watch-{os.urandom(8).hex()}"
        watched.monitor(address, events or sum(event for event, _ in self._REASONS))
        self.socket = context().socket(zmq.PAIR)
        self.socket.linger = 0
        self.socket.rcvhwm = 0  # If this queue could fill, it would stop all of ZeroMQ's I/O.
        self.socket.connect(address)

    def events(self) -> Iterator[tuple[int, int]]:
        """Each event since the last call, with its value: for most, a connection's descriptor."""
        while is_readable(self.socket):
            yield struct.unpack("=HI", self.socket.recv_multipart()[0])

    def ending(self) -> str | None:
        """The most telling reason among the events since the last call, if there were any."""
        events = {event for event, _ in self.events()}
        return next((reason for event, reason in self._REASONS if event in events), None)

    def close(self) -> None:
        self._watched.disable_monitor()
        self.socket.close()


def explain_ending(ending: str, address: str, own_key: str, command: str) -> str:
    """Why a dial failed, and what to do. `command` is the one that would list this key."""
    if ending == "refused":
        return f"{address} refused this key. There, run: tidelog {command} add NAME --key {own_key}"
    if ending == "handshake":
        return f"the handshake with {address} failed. Check that the key given for it is its own"
    if ending == "no node":
        return f"{address} took the connection, but no node answered. Check what it relays to"
    if ending == "disconnected":
        return f"{address} closed the connection"
    return f"{address} cannot be reached"
