"""What can be published, and P4: once."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime

import pytest

from support import wait_for
from tidelog.client import Event, InvalidEventError, TooLargeError
from tidelog.model.cursor import Cursor
from tidelog.model.payload import Payload
from tidelog.transport.directory.layout import NodeDirectory
from tidelog.transport.messages.client import Publish
from tidelog.transport.messages.envelope import encode
from tidelog.transport.sockets.connection import Connection
from tidelog.transport.sockets.targets import Local


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def test_attributes_have_defaults(shared, channel):
    receipt = shared.bus.publish(channel, {"total": 12})
    (event,) = shared.bus.read(channel)
    assert (event.id, event.cursor, receipt.duplicate) == (receipt.id, receipt.cursor, False)
    assert (event.source, event.origin, event.channel) == ("a", "a", channel)
    assert (event.type, event.subject, event.extensions) == ("event", None, {})
    assert abs((datetime.fromisoformat(event.time) - datetime.now(UTC)).total_seconds()) < 120


def test_events_come_back_as_they_were_given(shared, channel):
    values = [None, True, 10**40, -0.1, "é\n\0", [], {"a": [{}]}, b"", b"\0\xff", nested(200)]
    time = "2001-02-03T04:05:06.700+08:00"
    given = [
        Event(value, f"id{n}", "src", f"t{n % 2}", "s", time, "x/y", {"n": n, "ok": True, "s": "1"})
        for n, value in enumerate(values)
    ]
    receipts = shared.bus.publish_many(channel, given[:-2])
    receipts += [shared.bus.publish(channel, event) for event in given[-2:]]
    for event, receipt in zip(given, receipts, strict=True):
        event.channel, event.cursor, event.origin = channel, receipt.cursor, "a"
    assert list(shared.bus.read(channel)) == given


def test_placement_extensions_are_discarded(shared, channel):
    shared.bus.publish(channel, 1, extensions={"cursor": "x", "origin": "y", "channel": "z"})
    assert [(e.extensions, e.origin) for e in shared.bus.read(channel)] == [({}, "a")]


@pytest.mark.parametrize(
    "fields",
    [
        {"data": math.nan},
        {"data": {"a": [math.inf]}},
        {"data": object()},
        {"data": "\ud800"},
        {"data": nested(201)},
        {"data": nested(100_000)},
        {"type": ""},
        {"type": None},
        {"id": 5},
        {"subject": "x" * 5000},
        {"time": "yesterday"},
        {"time": "2026-02-30T00:00:00Z"},
        {"extensions": {"Upper": 1}},
        {"extensions": {"id": 1}},
        {"extensions": {"a": [1]}},
        {"extensions": {"a": 10**30}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_one_bad_event_stores_none_of_its_batch(shared, channel, fields):
    with pytest.raises(InvalidEventError):
        shared.bus.publish_many(channel, [Event("good"), Event(**fields)])
    assert shared.data(channel) == []


@pytest.mark.parametrize("name", ["", "_reserved", "a b", "a*", "é", "x" * 201, "a\n", None])
def test_bad_channel_name_is_refused(shared, name):
    with pytest.raises(InvalidEventError):
        shared.bus.publish(name, 1)


def test_attributes_beside_a_whole_event_are_refused_and_not_dropped(shared, channel):
    with pytest.raises(InvalidEventError):
        shared.bus.publish(channel, Event(1), id="x")


def test_size_limits(shared, channel):
    shared.bus.publish(channel, bytes(2**20))
    for too_much in ([Event(bytes(2**20 + 1))], [Event("x" * 2**20)], [Event(bytes(2**20))] * 17):
        with pytest.raises(TooLargeError):
            shared.bus.publish_many(channel, too_much)
    with pytest.raises(TooLargeError):
        shared.bus.publish_many(channel, [Event(id="x")] * 100_001)
    assert len(shared.data(channel)) == 1


def test_duplicate_has_the_originals_cursor(shared, channel):
    first = shared.bus.publish(channel, 1, id="x")
    again = shared.bus.publish(channel, 2, id="x")
    assert (again.duplicate, again.cursor) == (True, first.cursor)
    assert not shared.bus.publish(channel, 3, id="x", source="elsewhere").duplicate
    assert not shared.bus.publish(channel + "2", 4, id="x").duplicate
    assert shared.data(channel) == [1, 3]


def test_duplicates_are_left_out_of_a_batch(shared, channel):
    shared.bus.publish(channel, "old", id="a")
    events = [Event(1, "a"), Event(2), Event(3, "b"), Event(4, "b"), Event(5)]
    receipts = shared.bus.publish_many(channel, events)
    assert [receipt.duplicate for receipt in receipts] == [True, False, False, True, False]
    assert shared.data(channel) == ["old", 2, 3, 5]
    cursors = {event.id: event.cursor for event in shared.bus.read(channel)}
    assert [cursors[receipt.id] for receipt in receipts] == [r.cursor for r in receipts]


def test_generated_ids_that_are_given_again_are_duplicates(start):
    node = start(segment_size="4KiB")
    receipts = node.fill("c", 40, size=1) + node.fill("c", 40)
    node.fill("c", 3000, size=100)
    for _ in range(2):
        again = node.bus.publish_many("c", [Event(id=receipt.id) for receipt in receipts])
        assert [(r.cursor, r.duplicate) for r in again] == [(r.cursor, True) for r in receipts]
        node.restart()
    assert not node.bus.publish("other", id=receipts[0].id).duplicate


def test_racing_publishes_of_one_id_store_it_once(shared, channel):
    with ThreadPoolExecutor(8) as pool:
        receipts = list(pool.map(lambda n: shared.bus.publish(channel, id=str(n // 8)), range(400)))
    assert sum(not receipt.duplicate for receipt in receipts) == 50
    assert sorted(shared.ids(channel), key=int) == [str(n) for n in range(50)]


def test_window_of_given_ids_survives_restarts_and_ignores_generated_ones(start):
    node = start(dedup_ids=100, segment_size="4KiB")
    for first in range(0, 150, 10):
        node.bus.publish_many("c", [Event(id=str(n)) for n in range(first, first + 10)])
    node.fill("c", 5000)
    node.restart()
    assert all(r.duplicate for r in node.bus.publish_many("c", [Event(id="50"), Event(id="149")]))
    assert not node.bus.publish("c", id="49").duplicate


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_client_works_on_both_sides_of_a_fork(shared, channel):
    shared.bus.publish(channel, "before")
    if (child := os.fork()) == 0:
        try:
            shared.bus.publish(channel, "child")
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    shared.bus.publish(channel, "parent")
    assert shared.data(channel) == ["before", "child", "parent"]
    assert len(set(shared.ids(channel))) == 3


@pytest.mark.parametrize("is_retry", [False, True])
def test_try_that_arrives_after_its_ids_were_published_again_is_a_duplicate(start, is_retry):
    node = start()
    payload = Payload.of([Event(1), Event(2)], "0" * 21, "2001-01-01T00:00:00Z")
    delayed = Publish("c", 2, payload.encode(), Cursor(0, 0), is_retry)
    node.bus.publish("c", 1, id=payload.ids(2)[0])
    if is_retry:
        node.restart()
    with closing(Connection(Local(NodeDirectory(node.dir))).dial()) as connection:
        connection.send(encode(1, delayed))
        assert list(wait_for(connection.receive).body.duplicates) == [0]
    assert node.ids() == payload.ids(2)
