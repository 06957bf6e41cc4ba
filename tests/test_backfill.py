"""P7: two nodes that were apart end with the same events."""

import pytest

from support import wait_for
from support.nodes import link
from tidelog.client import Event, InvalidConfigError, NodeUnavailableError


def by_origin(node, origin):
    return [event.id for event in node.bus.read("*") if event.origin == origin]


def test_nodes_that_took_events_apart_hold_each_once_after_they_meet(start):
    a, b = start("a", listen=True), start("b")
    link(b, a)
    b.stop()
    from_a = [r.id for r in a.fill("x", 19_000, subject="p" * 100) + a.fill("y", 1000, size=1)]
    a.stop()
    b.start()
    from_b = [receipt.id for receipt in b.fill("x", 300, size=7)]
    a.start()

    b.bus.sync()

    for node in (a, b):
        assert (by_origin(node, "a"), by_origin(node, "b")) == (from_a, from_b)
        assert len(node.ids()) == 20_300
    assert b.peer("a")["backfill_requests"] > 1  # It took more than one page.


@pytest.mark.parametrize("restarted", ["a", "b"])
def test_reconnect_with_nothing_missing_asks_from_both_sides_and_gets_an_empty_page(
    start, restarted
):
    a, b = start("a", listen=True), start("b")
    link(b, a)
    a.fill("c", 10)
    b.fill("c", 10)
    a.bus.sync()
    stayed, left = (b, a) if restarted == "a" else (a, b)
    before = stayed.peer(left.name)

    left.restart()
    left.bus.sync()

    after, fresh = stayed.peer(left.name), left.peer(stayed.name)
    assert after["backfill_requests"] == before["backfill_requests"] + 1
    assert after["events_received"] == before["events_received"] == 10
    assert (fresh["backfill_requests"], fresh["backfill_answers"]) == (1, 1)
    assert (fresh["events_received"], fresh["behind"], fresh["unsent"]) == (0, 0, 0)


def test_live_events_follow_without_being_asked_for(start):
    a, b = start("a", listen=True), start("b")
    link(b, a)
    for source, target in ((a, b), (b, a), (a, b)):
        subscription = target.bus.subscribe("c")
        sent = Event(b"\0", type="t", subject="s", extensions={"k": 1})
        receipt = source.bus.publish("c", sent)
        (event,) = subscription.poll(timeout=20).events
        assert (event.id, event.origin, event.source) == (receipt.id, source.name, source.name)
        assert (event.data, event.type, event.subject, event.extensions) == (
            b"\0",
            "t",
            "s",
            {"k": 1},
        )


def test_event_published_on_both_nodes_is_delivered_once(start):
    a, b = start("a", listen=True), start("b")
    for node in (a, b):
        same, different = Event(1, "same", "app"), Event(node.name, "differs", "app")
        node.bus.publish_many("c", [same, different])
    link(b, a)
    a.bus.sync()
    assert (a.data(), b.data()) == ([1, "a", "b"], [1, "b", "a"])
    assert a.restart().data() == [1, "a", "b"]


def test_unlisted_key_gets_nothing(start):
    a, stranger = start("a", listen=True), start("stranger")
    a.bus.publish("c", "secret")
    stranger.bus.publish("c", "spam")
    stranger.process.add_peer("a", a.key, a.address)
    wait_for(lambda: "refused this key" in (stranger.peer("a")["problem"] or ""))
    assert (a.data(), stranger.data()) == (["secret"], ["spam"])
    (refusal,) = a.audit("key_refused")
    assert refusal["command"] == f"tidelog peer add NAME --key {stranger.key}"


def test_sync_names_the_peer_that_it_did_not_reach(start):
    a, b = start("a", listen=True), start("b")
    with pytest.raises(InvalidConfigError, match="no peer is listed"):
        b.bus.sync()
    link(b, a)
    a.stop()
    with pytest.raises(NodeUnavailableError, match="not level with a "):
        b.bus.sync(timeout=0.3)
    assert b.bus.status()["healthy"]
    assert (b.peer("a")["connected"], b.peer("a")["behind"]) == (False, None)
