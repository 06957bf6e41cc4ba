"""The blocking client's own ZMTP, against libzmq's ROUTER."""

import socket
from contextlib import closing

import pytest

from tidelog.client import NodeUnavailableError
from tidelog.transport import sockets
from tidelog.transport.direct import DirectConnection
from tidelog.transport.directory import NodeDirectory
from tidelog.transport.envelope import encode
from tidelog.transport.messages import Events
from tidelog.transport.targets import ConnectionLostError, Local


@pytest.fixture
def directory(tmp_path):
    directory = NodeDirectory(tmp_path)
    directory.create()
    return directory


@pytest.fixture
def pair(directory):
    with (
        sockets.serve_locally(directory, "broker") as router,
        closing(DirectConnection(Local(directory)).dial()) as connection,
    ):
        yield router, connection


def reply(connection, id):
    while (body := connection.reply_to(id)) is None:
        pass
    return body


def test_messages_of_every_size_cross_and_stale_replies_are_passed_over(pair):
    router, connection = pair
    for size in (0, *range(220, 270), *range(16_330, 16_400), 5_000_000):
        body = Events(b"x" * size, "0", False, 0)
        assert connection.send(encode(2, body))
        address, frame = sockets.receive_from(router)
        sockets.send_to(router, address, encode(1, Events(b"late", "0", False, 0)))
        sockets.send_to(router, address, frame)
        assert reply(connection, 2) == body


def test_lost_node_is_noticed_by_a_wait_and_by_a_send(pair):
    router, connection = pair
    assert connection.reply_to(1) is None
    router.close()
    with pytest.raises(ConnectionLostError):
        reply(connection, 1)
    assert not connection.send(b"x")


def test_reply_that_trickles_in_over_many_ticks_is_whole(directory):
    body = Events(b"x" * 300, "0", False, 0)
    frame = encode(1, body)
    wire = b"\x02" + len(frame).to_bytes(8) + frame
    with closing(connection := DirectConnection(Local(directory))):
        near, far = socket.socketpair()
        near.setblocking(False)
        connection._socket.close()
        connection._socket = near
        with far:
            for byte in wire:
                assert connection.reply_to(1) is None
                far.send(bytes([byte]))
            assert connection.reply_to(1) == body


def test_node_that_does_not_shake_hands_is_sent_no_request(directory):
    with socket.socket(socket.AF_UNIX) as stopped, directory.endpoint("broker") as endpoint:
        stopped.bind(endpoint.removeprefix("ipc://"))
        stopped.listen()
        with pytest.raises(NodeUnavailableError):
            DirectConnection(Local(directory)).dial()
