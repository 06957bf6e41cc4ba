"""One node under publishers, a subscriber and faults: promises P1 to P6."""

from collections import Counter
from unittest import mock

from simulation.clients import Client, follower, history, publish, publisher
from simulation.node import Node
from simulation.world import World
from tidelog.model.batch import Entry
from tidelog.model.event import Event
from tidelog.model.payload import decode_payload
from tidelog.model.settings import Settings


def run(seed, crashes=None):
    """With `crashes`, those are the only faults. Returns what happened, by kind."""
    with mock.patch("tidelog.actors.broker.dedup._RECENT_PUBLISHES", 2 + seed % 7):
        return Scenario(seed, crashes).run()


class Scenario:
    def __init__(self, seed, crashes):
        self.world = world = World(seed)
        random = world.random
        settings = Settings(
            name="a",
            write_timeout=0.2,
            queue_size=random.choice((2000, 1 << 20)),
            cache_size=random.choice((0, 4000, 1 << 20)),
            dedup_ids=500,
            segment_size=random.choice((1500, 5000)),
            segment_age=random.choice((0.5, 600)),
            retention_size=random.choice((None, None, 8000)),
        )
        self.node = node = Node(world, settings).start()
        self.ledger, self.live = [], []
        self.publishers = [Client(node) for _ in range(3)]
        for number, client in enumerate(self.publishers):
            client.begin(publisher(client, self.ledger, f"p{number}", 12 if crashes is None else 4))
        self.subscriber = Client(node)
        self.subscriber.begin(follower(self.subscriber, self.live))
        self.calm = crashes is not None
        if self.calm:
            node.crashes = dict(crashes)
            world.after(0.25, lambda: node.actors["writer"].pause(0.4))
        else:
            node.crash_chance = random.choice((0, 0.005, 0.03))
            node.error_chance = random.choice((0, 0, 0.03))
            node.stall_chance = random.choice((0, 0.3))
            world.lag_chance = random.choice((0, 0.01, 0.04))
            world.after(random.random() * 0.3, self.strike)

    def strike(self):
        if self.calm:
            return
        random, node = self.world.random, self.node
        match random.choice(("crash", "pause", "pause", "hang up", "step clock")):
            case "crash":
                node.crash(random.choice(("power", "all", *node.shells)))
            case "pause":
                node.actors[random.choice(("writer", *node.shells))].pause(random.random() * 0.6)
            case "hang up":
                random.choice(self.publishers).hang_up()
            case "step clock":
                node.clock_error = random.choice((0, 1.7e9, 1.8e9))
        self.world.after(random.random() * 0.6, self.strike)

    def run(self):
        world, node = self.world, self.node
        assert world.run(300, lambda: all(client.done for client in self.publishers))
        self.calm, node.crashes = True, {}
        node.crash_chance = node.error_chance = node.stall_chance = world.lag_chance = 0
        steps = node.steps
        world.run(1.2)

        client = Client(node, timeout_s=5)
        last = client.finish(publish(client, self.ledger, "last", "a", [Event(["last", ""])]))
        assert last.outcome == "acknowledged", "the node never recovered"
        node.cut_power()
        client = Client(node, timeout_s=5)
        replay = client.finish(history(client))
        cursor = last.receipts[0].cursor
        world.run(15, lambda: self.live and position(self.live[-1]) >= cursor)
        assert position(self.live[-1]) >= cursor, "the subscriber never caught up"

        check(self.ledger, self.live, replay, node)
        happened = Counter(attempt.outcome for attempt in self.ledger)
        happened.update(record.kind for record in node.audit)
        return happened + Counter({"disk steps": steps, "power cuts": node.boots})


def position(seen):
    return seen[1] if isinstance(seen, tuple) else seen.cursor


def check(ledger, live, replay, node):
    expiries = [seen for seen in live if isinstance(seen, tuple)]
    delivered = [seen for seen in live if not isinstance(seen, tuple)]
    retains = node.settings.retention_size is not None
    assert retains or not expiries, "a cursor expired, though nothing is ever removed"

    def expired(cursor):
        return any(start < cursor <= end for start, end in expiries)

    cursors = [event.cursor for event in delivered]
    assert cursors == sorted(set(cursors)), "live delivery repeated or went back"
    oldest = (replay[0].cursor if replay else "9") if retains else ""
    assert [e for e in delivered if e.cursor >= oldest] == [
        event for event in replay if not expired(event.cursor)
    ], "live delivery and replay differ"

    everything = {event.cursor: event for event in delivered + replay}
    stored = Counter(event.data[0] for event in everything.values())
    assert max(stored.values()) == 1, "an event was stored twice"
    ids = Counter((event.channel, event.id) for event in everything.values())
    assert retains or max(ids.values()) == 1, "an id was stored twice"

    entries = (change for change in node.beyond_promise if isinstance(change, Entry))
    excused = {decode_payload(entry.batch.payload).token for entry in entries}
    for attempt in ledger:
        found = [event.data[0] in stored for event in attempt.events]
        if attempt.outcome == "rejected" and attempt.token not in excused:
            assert not any(found), "a rejected event was delivered"
        assert len(set(found)) == 1 or expiries, "a batch was stored in part"
        for event, receipt in zip(attempt.events, attempt.receipts or ()):
            if not expired(receipt.cursor):
                assert receipt.cursor in everything, "an acknowledged event was lost"
                original = everything[receipt.cursor]
                assert original.id == receipt.id, "a receipt has another event's cursor"
                assert (original.data != event.data) == receipt.duplicate, "a receipt is wrong"
