"""No input within the limits stops, starves or fools a node. Each runs beside a steady client."""

import json
import os
import resource
import subprocess
import sys
from array import array
from contextlib import ExitStack, closing
from decimal import Decimal

import msgspec
import psutil
import pytest

from support import TIDELOG, only_error, tidelog, wait_for
from support.bystander import unharmed
from support.journals import filling
from support.nodes import link
from tidelog.client import Event, TooLargeError, UnsupportedError, connect
from tidelog.model.cursor import Cursor
from tidelog.model.filter import Filter
from tidelog.model.id_digests import fingerprints
from tidelog.model.paging import decode_slices
from tidelog.model.payload import Payload, decode_payload
from tidelog.model.steps import finish
from tidelog.transport.directory.keys import ensure_keys, format_key
from tidelog.transport.directory.layout import NodeDirectory
from tidelog.transport.messages.client import Failure, Poll, Publish, Stored
from tidelog.transport.messages.consumers import OpenConsumer
from tidelog.transport.messages.envelope import encode
from tidelog.transport.sockets.descriptors import raise_limit
from tidelog.transport.sockets.direct import DirectConnection
from tidelog.transport.sockets.targets import Local

pytestmark = pytest.mark.alone

NOW = "2001-01-01T00:00:00Z"


class Crowd:
    """Many requests on one connection, as many clients would make them."""

    def __init__(self, node, requests):
        self._connection = DirectConnection(Local(NodeDirectory(node.dir))).dial()
        self._count, self._replies = len(requests), {}
        for id, request in enumerate(requests):
            assert self._connection.send(encode(id, request))
        while self._connection.is_sending:
            self._collect()

    def _collect(self):
        self._replies |= {envelope.id: envelope.body for envelope in self._connection.arrivals()}
        return len(self._replies) == self._count

    def replies(self):
        with closing(self._connection):
            wait_for(self._collect, timeout=60)
        return [self._replies[id] for id in range(self._count)]


def head(node):
    return node.bus.status(channels=False)["head"]


def waiting_polls(node):
    waits = node.bus.status(channels=False)["waits"]
    return sum(wait["count"] for wait in waits if wait["request"] == "poll")


def data_of(page):
    return [event.data for part in decode_slices(page.slices) for event in part.events(True)]


def remote(node, tmp_path, **grants):
    (directory := NodeDirectory(tmp_path / "app")).create()
    node.process.add_client("app", format_key(ensure_keys(directory).public), **grants)
    return connect(f"tidelog://{node.address}/{node.key}", dir=directory.path)


@pytest.mark.parametrize("channel", ["scratch", "orders"])
def test_client_that_guesses_the_owners_next_token_cannot_swallow_its_publish(
    start, tmp_path, channel
):
    node = start(listen=True)
    with remote(node, tmp_path, read="orders", write=channel) as app, unharmed(node):
        node.bus.publish("orders", "first")
        guess = next(app.read("orders")).id.removesuffix("1-0") + "2"
        app._flows.conversation.token = lambda: guess
        since = Cursor.parse(app.publish(channel, "theirs").cursor)
        assert node.bus.publish("orders", "ours").id == f"{guess}-0"
        assert node.data("orders")[-1] == "ours"
        app._flows.conversation.token = lambda: "again"
        app.publish(channel, "theirs")
    # After the restart, a retry is looked for in the journal.
    retry = Publish("orders", 1, Payload.of([Event("retried")], "again", NOW).encode(), since, True)
    assert [type(reply) for reply in Crowd(node, [retry]).replies()] == [Stored]
    assert node.data("orders")[-1] == "retried"


def test_directory_with_more_state_than_one_message_holds_opens(start, release1):
    def open_consumers(dir):
        with connect(dir, timeout=60) as bus:
            bus.publish("c", type="000-" * 1024)
            for n in range(81):
                types = [f"{t:03d}-" * 1024 for t in range(256)]
                bus.subscribe("c", type=types, consumer=f"n{n:02d}")

    node = start(release=release1, segment_size="1GiB", write_timeout="60s")
    release1.call(open_consumers, node.dir)
    node.upgrade(write_timeout="2s")
    with unharmed(node):
        assert [(c["name"], c["lag"]) for c in node.bus.consumers()] == [
            (f"n{n:02d}", 1) for n in range(81)
        ]
        with pytest.raises(TooLargeError, match="at most 10,000 consumers, with 16 MiB"):
            node.bus.subscribe("c", consumer="new")
        tidelog("consumer", "remove", "n00", "--dir", node.dir)
    assert len(node.bus.consumers()) == 80


@pytest.mark.soak
def test_three_million_given_ids_load_and_duplicates_are_still_caught(start, tmp_path):
    with filling(tmp_path / "a") as journal:
        for n in range(30):
            stored = journal.add("c", Event(id=f"id-{n}"), *[Event()] * 99_999)
            payload = decode_payload(stored.batch.payload)
            ((_, print),) = finish(fingerprints("c", "a", payload))
            # Hashing three million would only make the test slow.
            digests = array("Q", print + os.urandom(32 * 100_000 - 24))
            seqs = array("Q", range(stored.seq, stored.seq + 100_000))
            if sys.byteorder == "little":
                seqs.byteswap()
            digests[3::4] = seqs
            stored.id_digests = digests.tobytes()
            journal.flush()
    node = start(dedup_ids=3_000_000)
    with unharmed(node), connect(node.dir, timeout=60) as bus:
        assert all(bus.publish("c", id=f"id-{n}").duplicate for n in range(30))
        assert not bus.publish("c", id="new").duplicate
        status = bus.status()
        assert status["healthy"] and status["counters"]["write_timeouts"] == 0


def test_costly_patterns_are_served_in_slices_and_past_the_limit_refused(start):
    node = start()
    with unharmed(node):
        node.bus.publish_many("c", [Event(n, type=f"{'a' * 200}{n}") for n in range(2000)])
        costly = [f"*a*a*{n}z*" for n in range(255)] + ["*1999"]
        assert node.data("c", type=costly) == [1999]
        absurd = Poll(Filter("c", ("*" * 2000 + "z",) * 256), "0", 1000)
        assert [reply.code for reply in Crowd(node, [absurd]).replies()] == ["too_large"]


def test_one_batch_wakes_a_thousand_subscribers_with_their_own_events(start):
    node = start()
    with unharmed(node):
        filters = [Filter("c", subject=str(n)) for n in range(1000)]
        crowd = Crowd(node, [Poll(filter, "0", 100, 30.0) for filter in filters])
        wait_for(lambda: waiting_polls(node) == 1000)
        node.bus.publish_many("c", [Event(n, subject=str(n % 1000)) for n in range(16_000)])
        pages = crowd.replies()
        assert list(map(data_of, pages)) == [list(range(n, 16_000, 1000)) for n in range(1000)]


@pytest.mark.soak
def test_hundred_thousand_channels_are_followed_listed_trimmed_and_offered(start, tmp_path):
    with filling(tmp_path / "a") as journal:
        for n in range(100_000):
            journal.add(f"device.{n}")
    node = start(listen=True)
    with unharmed(node):
        subscriptions = [node.bus.subscribe("device.*") for _ in range(40)]
        for n in range(5):
            node.bus.publish(f"device.{n}", n)
            assert all([e.data for e in s.poll(timeout=20).events] == [n] for s in subscriptions)
        assert len(node.bus.status()["channels"]) == 100_001
    tidelog("trim", "--before", "0s", "--dir", node.dir)
    with unharmed(node):
        assert {c["events"] for c in node.bus.status()["channels"][1:]} == {0}
        late = start("b")
        with unharmed(late):
            link(late, node, receive="device.1*")
            late.bus.sync(timeout=60)
            assert sum(record["events"] for record in late.audit("hole")) == 11_112


@pytest.mark.parametrize("shape", ["extensions", "times", "ids"])
def test_largest_batch_holds_up_no_other_publisher(start, shape):
    node, count = start(write_timeout="30s", max_batch_size="64MiB"), 500_000
    payload = Payload("t", b"[%b]" % b",".join([b"1"] * count), ("t",), (NOW,))
    if shape == "extensions":
        payload.extensions = (dict.fromkeys("abcdefghij", 1),) * count
    elif shape == "times":
        payload.time = tuple(f"2001-01-01T00:00:00.{n}Z" for n in range(count))
        payload.subject = tuple(map(str, range(count)))
    else:
        count = 100_000
        payload.data, payload.id = payload.data[: 2 * count] + b"]", tuple(map(str, range(count)))
    with unharmed(node):
        request = Publish("c", count, payload.encode(), Cursor.parse(head(node)))
        assert [type(reply) for reply in Crowd(node, [request]).replies()] == [Stored]
        assert len(node.data("c", subject="7")) == (shape == "times")
        assert node.data("c", last=1) == [1]


def test_thousand_consumers_are_listed_with_their_lags(start, tmp_path):
    with filling(tmp_path / "a") as journal:
        entries = [journal.add("c", Event(subject=str(n % 500))) for n in range(21_000)]
    node = start()
    opens = [
        OpenConsumer(
            f"n{n:03d}",
            Filter("c", subject=str(n // 2) if n % 2 else None),
            str(Cursor(entries[n].seq, entries[n].epoch)),
            0,
        )
        for n in range(1000)
    ]
    assert not any(isinstance(reply, Failure) for reply in Crowd(node, opens).replies())
    with unharmed(node):
        listed = json.loads(tidelog("consumer", "list", "--json", "--dir", node.dir).stdout)
    assert [consumer["lag"] for consumer in listed] == [
        sum(at > n for at in range(n // 2, 21_000, 500)) if n % 2 else 20_999 - n
        for n in range(1000)
    ]


@pytest.mark.soak
def test_more_local_clients_than_descriptors_take_turns_and_status_says_so(start):
    if raise_limit() < 3000:
        pytest.skip("this process may not open 1,100 connections")
    node = start()
    node.stop()
    command = ["sh", "-c", 'ulimit -n 1024 && exec "$@"', "-", TIDELOG, "start", "--dir", node.dir]
    subprocess.run(command, check=True, capture_output=True)
    node.process = Detached(node)
    with unharmed(node), ExitStack() as stack:
        buses = [stack.enter_context(connect(node.dir)) for _ in range(1100)]
        for n, bus in enumerate(buses * 2):
            bus.publish("c", n)
        assert node.data("c") == list(range(2200))
        (problem,) = node.bus.status()["problems"]
        assert "limit of 960 local connections" in problem and "ulimit -n" in problem


class Detached:
    """Stands for a node that `tidelog start` started."""

    def __init__(self, node):
        self.pid, self._dir = node.bus.status()["pid"], node.dir

    def stop(self):
        tidelog("stop", "--dir", self._dir)


def test_node_raises_its_own_limit_on_descriptors(start):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard))
    try:
        node = start()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    for actor in node.bus.status()["actors"].values():
        assert psutil.Process(actor["pid"]).rlimit(resource.RLIMIT_NOFILE) == (hard, hard)


def test_integer_of_a_million_digits_is_read_exactly(start):
    node, digits = start(), "7" * 1_000_000
    with unharmed(node):
        node.bus.publish_many("c", [Event(msgspec.Raw(digits)), Event(msgspec.Raw("7" * 5000))])
        huge, long = node.data("c")
    assert type(huge) is Decimal and str(huge) == digits
    assert type(long) is int and long == Decimal("7" * 5000)


def test_batch_of_a_later_release_is_unsupported_and_other_channels_read_on(start, tmp_path):
    with filling(tmp_path / "a") as journal:
        journal.add("c", Event("before"))
        batch = journal.add("c").batch
        batch.codec, batch.payload = 9, b"\xc1 not for this release"
        journal.add("d", Event("other"))
    assert only_error(tidelog("verify", "--dir", tmp_path / "a", status=1)).startswith(
        "unsupported"
    )
    node = start()
    with unharmed(node):
        for selection in ({}, {"type": "event"}):
            events = node.bus.read("c", **selection)
            assert next(events).data == "before"
            with pytest.raises(UnsupportedError, match="Upgrade tidelog"):
                next(events)
        assert node.data("d") == ["other"]
