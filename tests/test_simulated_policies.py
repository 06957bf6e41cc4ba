"""Single situations with policies, on the simulation's clock."""

import errno
from unittest import mock

import pytest
from msgspec import msgpack

from simulation.clients import EVERYTHING, TIME, Client, Consumer, history, publish
from simulation.disk import failure
from simulation.node import Node
from simulation.world import World
from support import noise
from tidelog.actors.link.backfill import Backfill
from tidelog.journal.retention.sweeper import Sweeper
from tidelog.model.batch import Batch
from tidelog.model.errors import CursorExpiredError
from tidelog.model.event import Event
from tidelog.model.filter import Filter
from tidelog.model.payload import Payload
from tidelog.model.policies import Policy
from tidelog.model.ranges import Inventory
from tidelog.model.settings import Settings
from tidelog.transport.messages.internal.writer import Room
from tidelog.transport.messages.peer import Batches


def start(*policies, **settings):
    node = Node(World(1), Settings(**settings))
    node.set_policies(policies)
    return Client(node.start(), timeout_s=5)


def put(client, channel, data, subject=None):
    return client.finish(publish(client, [], "p", channel, [Event(data, subject=subject)]))


def test_consumer_that_commits_the_offered_cursor_goes_on_with_what_is_kept():
    client, consumer = start(Policy("brief", age=1)), Consumer("c", EVERYTHING)
    reading = client.finish(consumer.open(client))
    put(client, "lasting", "kept")
    put(client, "brief", "dropped")
    client.world.run(3)
    with pytest.raises(CursorExpiredError) as expired:
        client.finish(reading.poll(10, 0))
    client.finish(reading.commit(expired.value.oldest_available_cursor))
    reading = client.finish(consumer.open(client))
    assert [event.data for event in client.finish(reading.poll(10, 0)).events] == ["kept"]


def test_events_asked_for_just_before_their_channel_fills_are_not_taken_for_lost():
    full, nothing = set(), Inventory()
    backfill = Backfill(lambda channel: True, 5.0, full)
    backfill.on_offer(Inventory.of([("alarms", 1, 1, 2)]), 1, nothing, 0.0)
    backfill.ask(0.0, True, None)
    full.add("alarms")
    backfill.on_offer(Inventory.of([("alarms", 1, 2, 3)]), 2, nothing, 0.0)
    batch = Batch("alarms", 1, "a", 1, 1, Payload.of([Event()], "t", TIME).encode())
    backfill.on_answer(backfill.awaited, Batches(msgpack.encode([batch]), 1, False), 0.0)
    assert backfill.check_some(0.0) == backfill.begin_storing() == []
    assert not backfill.on_stored([], 0.0)
    assert (backfill.position, backfill.lacking()) == (0, 2)


def test_retention_passes_no_event_that_a_failed_sweep_left_behind():
    policies = Policy("logs", age=1), Policy("spared", until_consumer=("absent",))
    client = start(*policies, segment_size=2000, retention_age=5)
    put(client, "logs", "dropped")
    client.world.run(2)
    with mock.patch.object(Sweeper, "has_failed", return_value=True):
        for data in ("older", "newer"):
            put(client, "logs", data)
            put(client, "spared", noise(3000))
        client.world.run(10)
    client.world.run(15)
    assert client.finish(history(client, Filter("logs"))) == []


def test_late_word_of_a_replaced_writer_holds_up_no_publish():
    client = start(Policy("state", latest=True), retention_size=100_000)
    put(client, "logs", "first")
    replaced = client.node.dial(client, lambda envelope: None, lambda: None)
    replaced.send(0, Room(excess=5000, is_full=False))
    client.world.run(1)
    assert put(client, "logs", "second").outcome == "acknowledged"


@pytest.mark.parametrize("sync_fails", [False, True], ids=["before the sync", "after it failed"])
def test_drop_that_a_writer_died_over_outlives_a_power_cut_once_it_has_hidden_events(sync_fails):
    """The second copy has no room, or to mend that would make the drop durable too."""
    client = start()
    node, deaths = client.node, []
    put(client, "logs", "dropped")
    step = node.disk.step

    def faulty_step(operation, name):
        if name.startswith("state.copy"):
            raise failure(errno.ENOSPC)
        if (operation, name) == ("sync", "state") and not deaths:
            deaths.append(node.actors["writer"])
            if sync_fails:
                node.world.after(0, node.kill, "writer")
                raise failure(errno.EIO)
            node.crashes[node.steps + 1] = "writer"
        step(operation, name)

    node.disk.step = faulty_step
    node.set_policies([Policy("logs", age=1)])
    client.world.run(5)
    assert [writer.alive for writer in deaths] == [False]
    assert client.finish(history(client, Filter("logs"))) == []

    node.set_policies([Policy("logs")])  # Or it would be dropped anew.
    node.disk.files["state"].dirty.clear()  # Nothing that was not synced gets through.
    node.cut_power()
    client.world.run(2)
    assert client.finish(history(client, Filter("logs"))) == []
