"""One node under publishers, readers, a consumer and faults: promises P1 to P6."""

from collections import Counter
from unittest import mock

from simulation import promises
from simulation.clients import (
    EVERYTHING,
    Client,
    Consumer,
    Follower,
    any_filter,
    history,
    publish,
    publisher,
)
from simulation.journals import check_history, events_of
from simulation.node import Node
from simulation.scale import small_history
from simulation.world import World
from tidelog.model.errors import JournalCorruptError
from tidelog.model.event import Event
from tidelog.model.settings import Settings

MESSAGE_BYTES, PAGE_BYTES = 15_000, 6000
"""Scaled down together, so that a run's history fits in neither."""


def run(seed, crashes=None, scenario=None):
    """With `crashes`, those are the only faults. Returns what happened, by kind."""
    with (
        mock.patch("tidelog.actors.broker.dedup._RECENT_PUBLISHES", 2 + seed % 7),
        mock.patch("tidelog.model.paging.PAGE_BYTES", PAGE_BYTES),
        small_history(seed),
    ):
        try:
            return (scenario or Scenario)(seed, crashes).run()
        except JournalCorruptError as error:
            raise AssertionError(f"the journal was damaged: {error}") from error


class Scenario:
    def __init__(self, seed, crashes):
        self.world = world = World(seed, MESSAGE_BYTES)
        random = world.random
        self.node = node = Node(world, self.settings()).start()
        self.calm = crashes is not None
        self.ledger = []
        self.publishers = [Client(node) for _ in range(3)]
        for number, client in enumerate(self.publishers):
            client.begin(publisher(client, self.ledger, f"p{number}", 4 if self.calm else 12))
        rest_s = (0, 0.1, 0, 0.5)[seed % 4]
        self.followers = [Follower(rest_s=rest_s), Follower(any_filter(random))]
        self.readers = [Client(node) for _ in self.followers]
        for follower, client in zip(self.followers, self.readers):
            client.begin(follower.follow(client))
        self.consumer, self.consuming = Consumer("c", any_filter(random)), Client(node)
        self.consuming.begin(self.consumer.consume(self.consuming, pause_s=0.4))
        if self.calm:
            node.crashes = dict(crashes)
            world.after(0.1, lambda: node.actors["writer"].pause(0.4))
        else:
            node.crash_chance = random.choice((0, 0.005, 0.03))
            node.error_chance = random.choice((0, 0, 0.03))
            node.stall_chance = random.choice((0, 0.3))
            world.lag_chance = random.choice((0, 0.01, 0.04))
            world.after(random.random() * 0.3, self.strike)

    def settings(self):
        random = self.world.random
        return Settings(
            name="a",
            write_timeout=0.2,
            queue_size=random.choice((2000, 1 << 20)),
            cache_size=random.choice((0, 4000, 1 << 20)),
            dedup_ids=500,
            segment_size=random.choice((1500, 5000)),
            segment_age=random.choice((0.5, 600)),
            retention_size=random.choice((None, None, 4000)),
        )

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
                random.choice((*self.publishers, *self.readers, self.consuming)).hang_up()
            case "step clock":
                node.clock_error = random.choice((0, 1.7e9, 1.8e9))
        self.world.after(random.random() * 0.6, self.strike)

    def wait(self, seconds, condition, complaint):
        world = self.world
        world.run(seconds, lambda: world.too_large or condition())
        assert not world.too_large, f"a message was over the limit: {world.too_large}"
        assert condition(), complaint

    def ask(self, flow, *arguments):
        client = Client(self.node, timeout_s=5)
        client.begin(flow(client, *arguments))
        self.wait(30, lambda: client.done, "a client never got its answer")
        return client.result

    def run(self):
        world, node = self.world, self.node
        self.wait(300, lambda: all(c.done for c in self.publishers), "a publisher never finished")
        world.run(0.3)  # The faults go on while the last segments are packed and indexed.
        self.calm, node.crashes = True, {}
        node.crash_chance = node.error_chance = node.stall_chance = world.lag_chance = 0
        steps, tally = node.steps, node.tally.copy()
        self.consuming.kill()
        self.recover()

        happened = self.check()
        happened.update(attempt.outcome for attempt in self.ledger)
        happened.update(record.kind for record in node.audit)
        happened["acknowledged as expected"] = sum(
            bool(a.expect and a.receipts) for a in self.ledger
        )
        happened["commits"] = sum(step == "committed" for step, _ in self.consumer.steps)
        happened["events filtered live"] = len(self.followers[1].events)
        return happened + tally + Counter({"disk steps": steps, "power cuts": node.boots})

    def recover(self):
        self.world.run(1.2)
        last = self.ask(publish, self.ledger, "last", "mail", [Event(["last", ""])])
        assert last.outcome == "acknowledged", "the node never recovered"
        self.node.cut_power()
        self.ask(self.consumer.open)

    def check(self):
        """Returns counts of what it found."""
        filters = any_filter(self.world.random), self.followers[1].filter, EVERYTHING
        replays = [(filter, self.ask(history, filter)) for filter in filters]
        node, (_, replay), head = self.node, replays[-1], self.ledger[-1].receipts[0].cursor
        stored, retains = events_of(node), node.settings.retention_size is not None
        promises.check_publishes(self.ledger, stored, retains, node.excused())
        for filter, events in replays:
            promises.check_replay(filter, events, stored, replay, retains)
        promises.check_expectations(self.ledger, stored, replay)
        promises.check_consumer(self.consumer.steps)
        self.wait(15, lambda: all(f.cursor >= head for f in self.followers), "a reader fell behind")
        for follower in self.followers:
            promises.check_live(follower, stored, retains)
        check_history(node)
        return Counter()
