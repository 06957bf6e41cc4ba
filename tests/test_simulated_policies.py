"""Single situations with policies, on the simulation's clock."""

import pytest

from simulation.clients import EVERYTHING, Client, Consumer, publish
from simulation.node import Node
from simulation.world import World
from tidelog.model.errors import CursorExpiredError
from tidelog.model.event import Event
from tidelog.model.policies import Policy
from tidelog.model.settings import Settings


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
