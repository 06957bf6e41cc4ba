"""Whatever comes through the port, a node's memory and descriptors hold, and others are served."""

import resource
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import psutil
import pytest

from support import wait_for
from support.nodes import group_members, link, steady_load, wait_for_progress
from tidelog.client import NodeUnavailableError, connect
from tidelog.model.filter import Filter
from tidelog.model.limits import MAX_MESSAGE_BYTES, MIB
from tidelog.model.ranges import Inventory
from tidelog.transport.directory.keys import ensure_keys, format_key, parse_key
from tidelog.transport.directory.layout import NodeDirectory
from tidelog.transport.messages.client import Events, Hello, Poll, Publish, Welcome
from tidelog.transport.messages.envelope import encode
from tidelog.transport.messages.peer import Ask, Greet
from tidelog.transport.sockets import fragments, zeromq
from tidelog.transport.sockets.connection import Connection
from tidelog.transport.sockets.descriptors import raise_limit
from tidelog.transport.sockets.targets import Remote

LARGE = {"max_event_size": "64MiB", "max_batch_size": "64MiB", "write_timeout": "60s"}
GROWTH_BYTES = 400 * MIB
"""What one key may add to a node in these tests. Each asks it to hold far more."""


class Caller:
    """A key, with ordinary clients and bare connections."""

    def __init__(self, node, home, stack):
        self._node, self._home, self._stack = node, home, stack
        directory = NodeDirectory(home)
        directory.create()
        self._keys = ensure_keys(directory)
        self.key = format_key(self._keys.public)

    def bus(self, timeout=60, address=None):
        url = f"tidelog://{address or self._node.address}/{self._node.key}"
        return self._stack.enter_context(connect(url, timeout, dir=self._home))

    def dial(self):
        """A connection that takes in next to nothing unless it is read."""
        connection = Connection(Remote(self._node.address, parse_key(self._node.key), self._keys))
        connection.socket.rcvhwm, connection.socket.rcvbuf = 1, 65536
        return self._stack.enter_context(closing(connection.dial()))


@pytest.fixture
def caller(tmp_path):
    raise_limit()
    with ExitStack() as stack:

        def caller(node, name, is_peer=False):
            made = Caller(node, tmp_path / name, stack)
            if is_peer:
                node.process.add_peer(name, made.key)
            else:
                node.process.add_client(name, made.key, read="*", write="*")
            return made

        yield caller


def ask(connection, body):
    connection.send(encode(1, body))
    return wait_for(lambda: connection.reply_to(1))


def begin_to_publish(connection, size):
    """Sends all but the last fragment, and returns that."""
    *most, last = fragments.split(encode(1, Publish("c", 1, bytes(size), None)))
    assert all(zeromq.send(connection.socket, fragment) for fragment in most)
    return last


def limits_reached(node):
    return " ".join(record["message"] for record in node.audit("limit_reached"))


def assert_no_actor_died(node):
    assert not any(actor["restarts"] for actor in node.bus.status()["actors"].values())


@contextmanager
def unharmed(node):
    """A steady publisher succeeds, no actor dies, and memory stays within its bound."""
    members = list(map(psutil.Process, group_members(node.process.pid)))

    def size():
        return sum(process.memory_info().rss for process in members)

    def sample():
        while is_running:
            sizes.append(size())
            time.sleep(0.02)

    sizes, is_running = [size()], True
    with ThreadPoolExecutor(1) as pool, steady_load(node, publishers=1) as (ledger,):
        pool.submit(sample)
        try:
            yield
            wait_for_progress(ledger, 5)
        finally:
            is_running = False
    assert {outcome for _, outcome in ledger} == {"stored"}
    assert max(sizes) - sizes[0] < GROWTH_BYTES
    assert_no_actor_died(node)


@pytest.mark.soak
def test_key_that_never_reads_is_bounded_and_recovers_while_others_are_served(start, caller):
    node = start(listen=True, **LARGE)
    deaf, other, data = caller(node, "deaf"), caller(node, "other"), bytes(8 * MIB)
    node.bus.publish("c", data)
    with unharmed(node):
        connections = [deaf.dial() for _ in range(80)]
        for connection in connections:
            connection.send(encode(1, Poll(Filter("c"), "0", 1)))
        assert [event.data for event in other.bus().read("c")] == [data]
        assert all(connection.socket.poll(20_000) for connection in connections)
        assert [event.data for event in deaf.bus().read("c")] == [data]
    assert f"{deaf.key}: this key is at its limit of 96 MiB of replies" in limits_reached(node)
    assert other.key not in limits_reached(node) and len(node.audit("limit_reached")) <= 2


@pytest.mark.soak
def test_peer_that_asks_and_never_reads_is_bounded(start, caller):
    node, honest = start(listen=True, **LARGE), start("honest")
    deaf, wanted = caller(node, "deaf", is_peer=True), Inventory()
    node.bus.publish("c", bytes(8 * MIB))
    wanted.add("c", int(node.bus.status()["head"][-16:], 16), 1, 2)
    with unharmed(node):
        for answers in range(16, 96, 16):
            connection = deaf.dial()
            connection.send(encode(0, Greet("9.0", answers, (), ("c",))))  # None replaces another.
            while node.peer("deaf")["backfill_answers"] < answers:
                assert connection.send(encode(1, Ask(wanted, 0, 1, MIB)))
        link(honest, node, channel="c")
        wait_for(lambda: honest.ids("c") == node.ids("c"))
    assert "96 MiB of replies" in limits_reached(node)


@pytest.mark.soak
def test_messages_that_never_end_are_bounded_and_give_way(start, caller):
    node = start(listen=True, **LARGE)
    mute, other = caller(node, "mute"), caller(node, "other")
    with unharmed(node):
        unfinished = []
        for _ in range(14):
            connection = mute.dial()
            unfinished.append((connection, begin_to_publish(connection, 40 * MIB)))
        other.bus().publish("c", bytes(MIB))
        mute.bus().publish("c", bytes(20 * MIB))
        replies = []
        for connection, last in unfinished:
            zeromq.send(connection.socket, last)
            replies.append(wait_for(lambda c=connection: c.reply_to(1)))
            assert isinstance(ask(connection, Hello("9.0")), Welcome)
    refusals = [
        reply.message for reply in replies if getattr(reply, "code", "") == "node_unavailable"
    ]
    assert refusals and all("96 MiB of messages that are still arriving" in r for r in refusals)


@pytest.mark.soak
def test_largest_message_passes_and_larger_ones_are_refused(start, caller, proxy):
    node = start(listen=True, **LARGE)
    client, data = caller(node, "app"), bytes(63 * MIB)
    slow, peer = proxy(node, lambda _: time.sleep(0.0005)), start("peer", **LARGE)
    link(peer, node, slow.address)
    bus = client.bus(address=slow.address)
    bus.publish("c", data)
    assert [event.data for event in bus.read("c")] == [data]
    peer.bus.sync(timeout=60)
    assert peer.data() == [data]
    connection = client.dial()
    room = MAX_MESSAGE_BYTES - (len(encode(1, Publish("c", 1, bytes(MIB), None))) - MIB)
    for request, limit in (
        (Publish("c", 1, bytes(room + 1), None), "80 MiB"),
        (Publish("c", 1, bytes(room), None), "80 MiB"),  # The link adds the grants to it.
        (Hello("x" * 2 * MIB), "2 MiB"),
    ):
        assert ask(connection, request).message == f"the limit for this message is {limit}."
    assert_no_actor_died(node)


@pytest.fixture
def cramped(start):
    """A node whose peer link runs under `ulimit -n 1024`."""
    node = start(listen=True)
    psutil.Process(node.process.pid).rlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    node.wait_until_replaced("peer-link", node.kill_actor("peer-link"))
    return node


@pytest.mark.soak
def test_key_has_900_connections_and_past_its_limit_only_it_is_refused(cramped, caller):
    busy, other = caller(cramped, "busy"), caller(cramped, "other")
    connections = []
    while isinstance(reply := ask(connection := busy.dial(), Hello("9.0")), Welcome):
        connections.append(connection)
        assert len(connections) <= 1024
    assert len(connections) >= 900 and reply.code == "node_unavailable"
    with pytest.raises(NodeUnavailableError, match=f"limit of {len(connections)} connections"):
        busy.bus(timeout=1).publish("c", 1)

    for connection in connections:
        connection.send(encode(1, Poll(Filter("c"), "0", 1, 30.0)))
    other.bus().publish("c", 2)
    for connection in connections:
        assert isinstance(wait_for(lambda c=connection: c.reply_to(1)), Events)
    connections.pop().close()
    busy.bus().publish("c", 3)
    assert cramped.data() == [2, 3]


def test_connections_that_send_nothing_lock_no_one_out_and_show_in_status(cramped, start, caller):
    dials_in, is_dialled = start("in"), start("out", listen=True)
    pid, (host, port) = cramped.pid("peer-link"), cramped.address.split(":")
    with ExitStack() as crowd:
        for _ in range(1100):
            crowd.enter_context(socket.create_connection((host, port)))
        wait_for(lambda: "send nothing" in str(cramped.bus.status()["problems"]))
        wait_for(lambda: psutil.Process(pid).num_fds() < 1000)
        caller(cramped, "app").bus(timeout=5).publish("c", 1)
        link(dials_in, cramped)
        link(cramped, is_dialled)
        wait_for(lambda: dials_in.data() == is_dialled.data() == [1])
        cramped.wait_until_replaced("broker", cramped.kill_actor("broker"))
        caller(cramped, "later").bus().publish("c", 2)
    wait_for(lambda: cramped.bus.status()["healthy"])
    assert cramped.pid("peer-link") == pid


def test_requests_of_connections_that_ended_stop_counting(start, caller):
    node = start(listen=True)
    client = caller(node, "app")
    leaving, staying = client.dial(), client.dial()
    for id in range(2, 1026):
        leaving.send(encode(id, Poll(Filter("c"), "0", 1, 30.0)))
    assert "limit of 1,024 open requests" in ask(leaving, Hello("9.0")).message
    leaving.close()
    wait_for(lambda: isinstance(ask(staying, Hello("9.0")), Welcome))
