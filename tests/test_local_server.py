"""The socket for local clients, with real connections."""

import socket
import time
from contextlib import ExitStack, closing

import pytest
import zmq

from support import wait_for
from tidelog.transport.directory.layout import NodeDirectory
from tidelog.transport.sockets import local_clients, local_server, zeromq, zmtp
from tidelog.transport.sockets.local_server import LocalServer

MB = 1_000_000


class Served:
    def __init__(self, path, stack):
        self.directory, self._stack = NodeDirectory(path), stack
        self.directory.create()
        self.server = LocalServer(self.directory, "broker")
        stack.callback(self.server.close)

    def connect(self):
        client = self._stack.enter_context(socket.socket(socket.AF_UNIX))
        with self.directory.endpoint("broker") as endpoint:
            client.connect(endpoint.removeprefix("ipc://"))
        client.sendall(zmtp.DEALER_HANDSHAKE)
        return client

    def asking(self, message=b"?"):
        client = self.connect()
        client.sendall(zmtp.framed(message))
        return client

    def next(self):
        deadline = time.monotonic() + 20
        while not (incoming := self.server.receive(0.01)):
            assert time.monotonic() < deadline
        return incoming


@pytest.fixture
def served(tmp_path, monkeypatch):
    monkeypatch.setattr(local_server, "MAX_LOCAL_CONNECTIONS", 8)
    monkeypatch.setattr(local_clients, "_BUFFERED_BYTES", 4 * MB)
    monkeypatch.setattr(local_clients, "_STUCK_S", 0.2)
    with ExitStack() as stack:
        yield Served(tmp_path, stack)


def test_libzmq_takes_it_for_a_router_and_its_leaving_is_reported(served):
    with closing(zeromq.local_dealer()) as dealer, served.directory.endpoint("broker") as endpoint:
        dealer.connect(endpoint)
        wait_for(lambda: served.server.receive(0.01) or zeromq.is_connected(dealer))
        for size in (0, 255, 256, 3 * MB):
            dealer.send_multipart([bytes(size), b"a second frame is not ours"])
            address, message = served.next()
            served.server.send(address, message + b"!")
            while not dealer.poll(0, zmq.POLLIN):
                assert served.server.receive(0.01) is None
            assert dealer.recv() == bytes(size) + b"!"
    assert served.next() == (address, None)


@pytest.mark.parametrize(
    "data", [b"GET / HTTP/1.1\r\n", zmtp.DEALER_HANDSHAKE + b"\2\1" + bytes(7)]
)
def test_stranger_or_oversized_message_ends_its_own_connection_only(served, data):
    with socket.socket(socket.AF_UNIX) as stranger, served.directory.endpoint("broker") as endpoint:
        stranger.connect(endpoint.removeprefix("ipc://"))
        stranger.sendall(data)
        assert served.next()[1] is None
    served.asking()
    assert served.next()[1] == b"?"


def test_at_its_limit_it_closes_the_longest_idle_and_never_one_that_waits(served):
    addresses = [(served.asking(), served.next()[0])[1] for _ in range(8)]
    assert served.server.problems() == []
    served.asking(b"ninth")
    assert wait_for(lambda: served.server.receive(0.01) or served.server.problems()) == [
        "the broker is at its limit of 8 local connections, so clients take turns. Use fewer"
    ]
    for address in (addresses[5], addresses[2]):
        served.server.send(address, b"!")
    assert served.next() == (addresses[5], None)
    assert served.next()[1] == b"ninth"


def test_client_that_never_reads_is_closed_once_its_replies_fill_the_room(served):
    served.asking()
    address, _ = served.next()
    served.server.send(address, bytes(5 * MB))
    assert served.server.room() < 0
    assert served.next() == (address, None)
    assert served.server.room() == 4 * MB


def test_large_requests_take_turns_and_a_stuck_one_loses_its_turn(served):
    stuck, waiting = served.connect(), served.connect()
    message = zmtp.framed(bytes(3 * MB))
    for client in (stuck, waiting):
        client.sendall(message[:1000])
        while served.server.has_input():
            served.server.receive(0)
    served.asking(b"small")
    assert served.next()[1] == b"small"
    assert served.next()[1] is None and stuck.recv(1000) == zmtp.ROUTER_HANDSHAKE
    waiting.setblocking(False)
    rest, incoming = memoryview(message)[1000:], None
    while not incoming:
        rest = rest[waiting.send(rest[:100_000]) :]
        incoming = served.server.receive(0.01)
    assert incoming[1] == bytes(3 * MB)
