"""Backfill's decisions in the peer link, as scripts of messages with all that comes out."""

from msgspec import msgpack

from support.broker_script import payload
from support.link_script import Audited, LinkScript, Sent, ToBroker
from tidelog.model.batch import Batch
from tidelog.model.event import Event
from tidelog.model.grants import Peer
from tidelog.model.ranges import Inventory, RangeSet
from tidelog.transport.messages.client import Failure, Sync
from tidelog.transport.messages.internal.broker import Cancel
from tidelog.transport.messages.internal.link import Feed, Follow, Store
from tidelog.transport.messages.internal.reader import ReadBatches
from tidelog.transport.messages.peer import Ask, Batches, Greet, Notice

HUB = Peer("hub", "HUB", None, ("up*",), ("down*",))
FIRST_PAGE_BYTES = 128 * 1024


def events(channel, start, stop):
    return Inventory({channel: {7: RangeSet([start, stop])}})


def batch(first, size=0):
    return Batch("down", 7, "hub", first, 1, payload("t", Event(bytes(size))))


def page(position, *batches, truncated=False):
    return Batches(msgpack.encode(batches), position, truncated)


def connected():
    """The hub is on connection 1, all is quiet, and the next request to the broker has id 4."""
    script = LinkScript(HUB)
    script.open(1, HUB)
    script.receive(1, 0, Greet("9.0", 1, ("*",), ("*",)))
    script.from_broker(1, Feed(0))
    script.tick()
    script.from_broker(3, Feed(0))  # Its record of the hub is stored.
    return script


def asked_for(stop):
    script = connected()
    assert script.receive(1, 0, Notice(9, 0, 0, 0, events("down", 1, stop))) == []
    assert script.tick() == [
        Sent(1, 0, Notice(0, 0, stop - 1, stop - 1)),
        Sent(1, 1, Ask(events("down", 1, stop), 0, 9, FIRST_PAGE_BYTES)),
    ]
    return script


def test_page_is_stored_and_only_then_reported_to_the_peer():
    script = asked_for(2)
    assert script.receive(1, 1, page(9, batch(1))) == script.tick() == []
    assert script.tick() == [ToBroker(4, Store([batch(1)]))]
    assert script.tick(0.3) == []
    assert script.from_broker(4, Feed(1, events("down", 1, 2))) == []
    assert script.tick() == [Sent(1, 0, Notice(1, 9, 1, 0))]


def test_page_that_the_broker_rejects_is_stored_again_without_asking_again():
    script = asked_for(2)
    script.receive(1, 1, page(9, batch(1)))
    assert script.tick() + script.tick() == [ToBroker(4, Store([batch(1)]))]
    assert script.from_broker(4, Failure("journal_write_timeout", "")) == script.tick(0.1) == []
    assert script.tick(0.11) == [ToBroker(5, Store([batch(1)]))]


def test_feed_in_pages_counts_only_with_its_last_so_nothing_is_taken_for_a_hole():
    script = asked_for(3)
    script.receive(1, 1, page(9, batch(1), batch(2)))
    assert script.tick() + script.tick() == [ToBroker(4, Store([batch(1), batch(2)]))]
    first = Feed(0, events("down", 1, 2), more=True)
    assert script.from_broker(4, first) == [ToBroker(5, Follow(wait=False))]
    assert script.tick() == script.from_broker(5, Feed(2, events("down", 2, 3))) == []
    assert script.tick() == [Sent(1, 0, Notice(2, 9, 2, 0))]


def test_page_larger_than_was_asked_for_is_refused_and_asked_for_again():
    script = asked_for(3)
    script.receive(1, 1, page(9, batch(1, 100_000), batch(2, 100_000)))
    fault = "refused a page from hub: it is larger than was asked for"
    assert script.tick() == [Audited("page_refused", fault)]
    assert script.tick(1.0) == [
        Sent(1, 2, Ask(events("down", 1, 3), 0, 9, FIRST_PAGE_BYTES)),
    ]


def test_holes_are_recorded_a_page_at_a_time():
    script, gone = connected(), Inventory()
    for n in range(2500):
        gone.add(f"down{n}", 7, 1, 2)
    script.receive(1, 0, Notice(9, 0, 0, 0, gone=gone))
    sizes = []
    while stores := [effect for effect in script.tick() if isinstance(effect, ToBroker)]:
        (store,) = stores
        sizes.append(store.body.holes.count())
        script.from_broker(store.id, Feed(0, holes=store.body.holes))
    assert sizes == [1000, 1000, 500]


def test_ask_reaches_the_broker_cut_down_to_the_grants():
    script, wanted = connected(), events("up", 1, 5)
    wanted.add("secret", 7, 1, 5)
    assert script.receive(1, 8, Ask(wanted, 0, 9, 100)) == [
        ToBroker(4, ReadBatches(msgpack.encode(events("up", 1, 5)), 0, 9, 100))
    ]
    assert script.from_broker(4, page(9)) == [Sent(1, 8, page(9))]


def test_asks_of_a_peer_that_has_gone_are_withdrawn():
    script = connected()
    script.receive(1, 8, Ask(events("up", 1, 5), 0, 9, 100))
    assert script.close(1) == [ToBroker(0, Cancel(4))]


def test_sync_that_was_withdrawn_is_never_answered():
    script = LinkScript(HUB)
    for id in (50, 51):
        script.from_broker(id, Sync(None, 1.0))
    assert script.from_broker(0, Cancel(50)) == []
    assert [effect.id for effect in script.tick(1.0) if effect.id >= 50] == [51]
