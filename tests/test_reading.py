"""P5 and P6: one cursor for live delivery and replay, and no silent gap."""

import threading
import time

import pytest

from support import wait_for
from tidelog.client import (
    CursorExpiredError,
    Event,
    InvalidCursorError,
    InvalidEventError,
    NodeUnavailableError,
    SubscriptionNotFoundError,
    connect,
)


def mixed(start, stop):
    types, subjects = ("order.placed", "order.paid", "refund"), ("alice", "bob", None, "alice2")
    return [Event(n, type=types[n % 3], subject=subjects[n % 4]) for n in range(start, stop)]


def alices_orders(start, stop):
    return [n for n in range(start, stop) if n % 3 != 2 and n % 4 == 0]


def test_live_cursor_resumes_after_kill_of_the_group_far_beyond_the_window(start):
    node = start(cache_size="16KiB", segment_size="64KiB")
    selection = {"type": "order.*", "subject": "alice"}
    with node.bus.subscribe("orders", **selection) as live:
        node.bus.publish_many("orders", mixed(0, 100))
        page = live.poll(max_events=5)
        assert [event.data for event in page.events] == alices_orders(0, 100)[:5]
        assert page.truncated
        for first in range(100, 30_000, 100):
            node.bus.publish_many("orders", mixed(first, first + 100))
            node.bus.publish("other", first, type="order.placed", subject="alice")

        node.restart()

        expected = alices_orders(0, 30_000)[5:]
        assert len(node.segment_numbers()) > 5
        assert node.data("orders", after=page.cursor, **selection) == expected
        node.bus.publish("orders", "new", type="order.paid", subject="alice")
        events = iter(live)
        assert [next(events).data for _ in range(len(expected) + 1)] == [*expected, "new"]


def test_waiting_subscription_carries_on_through_a_restart(start):
    node = start()
    subscription = node.bus.subscribe("c")
    seen = []
    follower = threading.Thread(target=lambda: seen.extend(e.data for e in subscription))
    follower.start()
    node.bus.publish("c", 1)
    wait_for(lambda: seen == [1])
    node.restart()
    node.bus.publish("c", 2)
    wait_for(lambda: seen == [1, 2])
    subscription.close()
    follower.join()


def test_window_and_journal_give_the_same_events(start):
    node = start()
    for first in range(0, 300, 7):
        node.bus.publish_many("a.x" if first % 2 else "a.y", mixed(first, first + 7))
    middle = list(node.bus.read("*"))[52].cursor
    selections = [
        {"channel": "*"},
        {"channel": "a.x", "after": middle},
        {"channel": "a.*", "type": ["refund", "*.paid"], "after": middle},
        {"channel": "*.y", "subject": "alice"},
    ]
    from_window = [list(node.bus.read(**selection)) for selection in selections]
    node.restart()
    assert all(from_window)
    assert [list(node.bus.read(**selection)) for selection in selections] == from_window


def test_cursor_older_than_window_and_journal_expires_with_one_that_works(start):
    node = start(cache_size="8KiB", segment_size="8KiB", retention_size="32KiB")
    receipts = node.fill("c", 20_000, size=100)
    node.restart(retention_size=None)

    with pytest.raises(CursorExpiredError) as caught:
        node.data("c", after=receipts[0].cursor)

    kept = node.data("c", after=caught.value.oldest_available_cursor)
    assert kept[0] > 1
    assert kept == list(range(kept[0], 20_000)) == node.data("c")
    assert node.bus.status()["channels"] == [{"name": "c", "events": len(kept)}]
    assert node.audit("cursor_expired")


def test_open_subscription_that_falls_behind_retention_is_told(start):
    node = start(segment_size="8KiB", retention_size="32KiB")
    slow = node.bus.subscribe("c")
    node.fill("c", 20_000, size=100)
    with pytest.raises(CursorExpiredError):
        slow.poll()


def test_retention_by_age_rolls_an_idle_segment_and_numbering_goes_on(start):
    node = start(segment_age="100ms", retention_age="300ms")
    head = node.fill("c", 10)[-1].cursor
    wait_for(lambda: node.data("c") == [])
    node.restart(retention_age=None)
    receipt = node.bus.publish("c", "next")
    assert receipt.cursor > head
    assert node.data("c", after=head) == ["next"]


def test_quiet_channel_does_not_expire_while_a_busy_one_passes_retention(start):
    node = start(segment_size="8KiB", retention_size="32KiB")
    cursor = node.bus.publish("quiet", 1).cursor
    node.fill("busy", 20_000, size=100)
    node.bus.publish("quiet", 2)
    assert node.data("quiet", after=cursor) == [2]
    with pytest.raises(CursorExpiredError):
        node.data("*", after=cursor)


def test_cursor_from_another_node_is_invalid(shared, start, channel):
    shared.fill(channel, 5)
    foreign = start("b").bus.publish(channel, 1).cursor
    with pytest.raises(InvalidCursorError):
        shared.data(channel, after=foreign)


@pytest.mark.parametrize(
    "cursor", ["", "1", "abc", "-1", 0, "1" * 33, "2" + "0" * 15 + "-" + "0" * 16]
)
def test_malformed_cursor_is_invalid(shared, cursor):
    with pytest.raises(InvalidCursorError):
        shared.bus.subscribe("c", after=cursor)


@pytest.mark.parametrize(
    "selection",
    [{"channel": "a b"}, {"type": ""}, {"type": 5}, {"subject": 5}, {"subject": "\udcff"}],
)
def test_malformed_filter_is_refused(shared, selection):
    with pytest.raises(InvalidEventError):
        shared.bus.subscribe(**{"channel": "c"} | selection)


def test_subscription_starts_from_when_it_was_made(shared, channel):
    shared.bus.publish(channel, "before")
    subscription = shared.bus.subscribe(channel)
    shared.bus.publish(channel, "after")
    assert [event.data for event in subscription.poll().events] == ["after"]


def test_page_may_end_inside_a_batch_and_says_truncated(shared, channel):
    shared.fill(channel, 10)
    page = shared.bus.subscribe(channel, after="0").poll(max_events=4)
    assert (len(page.events), page.truncated) == (4, True)
    shared.bus.publish("unrelated", 0)
    rest = shared.bus.subscribe(channel, after=page.cursor).poll(max_events=6)
    assert ([event.data for event in rest.events], rest.truncated) == ([4, 5, 6, 7, 8, 9], False)


def test_poll_that_matches_nothing_waits_and_still_advances(shared, channel):
    subscription = shared.bus.subscribe(channel, subject="nobody")
    head = shared.fill(channel, 10)[-1].cursor
    began = time.monotonic()
    page = subscription.poll(timeout="300ms")
    assert time.monotonic() - began >= 0.3
    assert (page.events, page.cursor, page.truncated) == ([], head, False)


def test_long_poll_returns_with_the_first_event(shared, channel):
    subscription = shared.bus.subscribe(channel)
    publisher = threading.Timer(0.1, shared.bus.publish, (channel, "hello"))
    publisher.start()
    assert [event.data for event in subscription.poll(timeout=600).events] == ["hello"]
    publisher.join()


def test_poll_pages_through_the_journal_by_itself(start):
    node = start(cache_size=0)
    for _ in range(600):
        node.bus.publish("c", "x" * 33_000, type="hay")
    node.bus.publish("c", "needle", type="pin")
    page = node.bus.subscribe("c", type="p*", after="0").poll(timeout=60)
    assert [event.data for event in page.events] == ["needle"]


def test_read_ends_at_the_head_that_it_began_with(shared, channel):
    shared.fill(channel, 5000, size=100)
    events = shared.bus.read(channel)
    first = next(events)
    shared.fill(channel, 10)
    assert [event.data for event in (first, *events)] == list(range(5000))


def test_closed_subscription_cannot_be_polled(shared):
    with shared.bus.subscribe("c") as subscription:
        pass
    with pytest.raises(SubscriptionNotFoundError):
        subscription.poll()


def test_poll_that_reaches_no_node_raises(start):
    node = start()
    with connect(node.dir, timeout=0.3) as bus:
        subscription = bus.subscribe("c")
        node.kill()
        with pytest.raises(NodeUnavailableError):
            subscription.poll(timeout=0.1)
