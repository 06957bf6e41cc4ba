"""The client's own ZMTP, against libzmq's ROUTER."""

import resource
import signal
import socket
import threading
from contextlib import closing, contextmanager

import pytest

from tidelog.client import NodeUnavailableError
from tidelog.transport.directory.layout import NodeDirectory
from tidelog.transport.messages.client import Events
from tidelog.transport.messages.envelope import encode
from tidelog.transport.sockets import zeromq, zmtp
from tidelog.transport.sockets.direct import DirectConnection
from tidelog.transport.sockets.targets import ConnectionLostError, Local


@pytest.fixture
def directory(tmp_path):
    directory = NodeDirectory(tmp_path)
    directory.create()
    return directory


@pytest.fixture
def pair(directory):
    with (
        zeromq.serve_locally(directory, "broker") as router,
        closing(DirectConnection(Local(directory)).dial()) as connection,
    ):
        yield router, connection


@contextmanager
def listener(directory):
    """Stands for a node that is stopped."""
    with socket.socket(socket.AF_UNIX) as stopped, directory.endpoint("broker") as endpoint:
        stopped.bind(endpoint.removeprefix("ipc://"))
        stopped.listen()
        yield stopped


def reply(connection, id):
    while (body := connection.reply_to(id)) is None:
        pass
    return body


def test_messages_of_every_size_cross_and_stale_replies_are_passed_over(pair):
    router, connection = pair
    for size in (0, *range(220, 270), *range(16_330, 16_400), 5_000_000):
        body = Events(b"x" * size, "0", False, 0)
        assert connection.send(encode(2, body))
        while not router.poll(100):
            assert connection.reply_to(2) is None
        address, frame = zeromq.receive_from(router)
        zeromq.send_to(router, address, encode(1, Events(b"late", "0", False, 0)))
        zeromq.send_to(router, address, frame)
        assert reply(connection, 2) == body


def test_lost_node_is_noticed_by_a_wait_and_by_a_send(pair):
    router, connection = pair
    assert connection.reply_to(1) is None
    router.close()
    with pytest.raises(ConnectionLostError):
        reply(connection, 1)
    assert not connection.send(b"x")


def test_reply_that_trickles_in_over_many_ticks_is_whole(directory, monkeypatch):
    monkeypatch.setattr("tidelog.transport.sockets.direct.TICK_S", 0.001)
    body = Events(b"x" * 300, "0", False, 0)
    frame = encode(1, body)
    wire = zmtp.ROUTER_HANDSHAKE + b"\x02" + len(frame).to_bytes(8) + frame
    with closing(connection := DirectConnection(Local(directory))):
        near, far = socket.socketpair()
        connection._socket.close()
        connection._socket = near
        with far:
            for byte in wire:
                assert connection.reply_to(1) is None
                far.send(bytes([byte]))
            assert connection.reply_to(1) == body


@pytest.fixture
def stream_of_signals():
    """As a sampling profiler sends them. Each starts a blocked system call over."""
    done, waiter = threading.Event(), threading.get_ident()

    def interrupt():
        while not done.wait(0.01):
            signal.pthread_kill(waiter, signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, lambda *_: None)
    (thread := threading.Thread(target=interrupt)).start()
    yield
    done.set()
    thread.join()
    signal.signal(signal.SIGUSR1, previous)


@pytest.mark.timeout(20)
@pytest.mark.parametrize("size", [10, 5_000_000])
def test_node_that_neither_reads_nor_answers_leaves_the_caller_to_give_up(
    directory, stream_of_signals, size
):
    with closing(connection := DirectConnection(Local(directory))), listener(directory) as stopped:
        connection._socket.connect(stopped.getsockname())
        assert connection.send(bytes(size))
        assert [connection.reply_to(1) for _ in range(3)] == [None] * 3


def test_node_that_does_not_shake_hands_is_sent_no_request(directory):
    with listener(directory), pytest.raises(NodeUnavailableError):
        DirectConnection(Local(directory)).dial()


def test_running_out_of_descriptors_is_an_error_of_tidelog(directory):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with pytest.raises(NodeUnavailableError, match="Too many open files"):
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            DirectConnection(Local(directory))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("piece", [1, 9, 10, 11, 12, 13, 14, 1000])
def test_messages_are_the_same_however_reads_cut_them(piece):
    lookalike = zmtp.framed(b"abc")
    frames = [
        zmtp.framed(b"long"),
        b"\x00\x09" + b"and short",
        b"\x01\x09" + b"has more:",
        zmtp.framed(b"ignored"),
        b"\x04\x09" + b"\x04PING1234",
        zmtp.framed(b""),
        zmtp.framed(b"12345" + lookalike),
    ]
    unframer = zmtp.Unframer()
    assert unframer.add(zmtp.ROUTER_HANDSHAKE) == []
    reads = [frame[at : at + piece] for frame in frames for at in range(0, len(frame), piece)]
    found = [message for read in reads for message in unframer.add(read)]
    assert found == [b"long", b"and short", b"has more:", b"", b"12345" + lookalike]
