"""`copies` in a mesh with crashes, cuts, narrow grants and retention: no count is too high."""

from collections import Counter

from msgspec.structs import replace

from simulation.clients import Client, publish
from simulation.journals import events_of
from simulation.links import LinkedNode
from simulation.mesh import CHANNELS, join, strike
from simulation.scale import small_history
from simulation.world import World
from tidelog.client.protocol import Pause
from tidelog.model.errors import TooFewCopiesError
from tidelog.model.event import Event
from tidelog.model.settings import Settings


def copier(client, counts):
    node, random, conversation = client.node, client.world.random, client.conversation
    for number in range(8):
        yield Pause(random.random() * 2)
        channel, event = random.choice(CHANNELS), Event([f"{node.name}:{number}", "x" * 300])
        attempt = yield from publish(client, [], node.name, channel, [event])
        if attempt.receipts:
            copies, deadline = random.choice((2, 3, 4)), conversation.clock() + 6
            try:
                yield from conversation.await_copies(channel, attempt.receipts, copies, deadline)
            except TooFewCopiesError as error:
                copies = error.copies
            holders = [own for own in (node, *node.peers) if has_stored(own, event)]
            assert len(holders) >= copies, "a node was counted that lacks the event"
            counts[f"waits that ended with {copies} copies"] += 1


def has_stored(node, event):
    return any(own.data == event.data for own in events_of(node))


def run(seed, size=5):
    """Returns how often each count of copies was given."""
    with small_history(seed):
        world, counts = World(seed), Counter()
        random = world.random
        nodes = [
            LinkedNode(
                world,
                Settings(
                    name=f"n{number}",
                    segment_size=2000,
                    retention_size=random.choice((None, 1000)),
                    dedup_ids=100,
                ),
                is_old=world.chance(0.15),
            )
            for number in range(size)
        ]
        for _ in range(2 * size):
            join(*random.sample(nodes, 2))
        for node in nodes:
            for other, peer in node.peers.items():
                narrowed = {random.choice(("send", "receive")): (random.choice(CHANNELS),)}
                node.peers[other] = replace(peer, **narrowed) if world.chance(0.2) else peer
            node.start()
        world.run(1)
        clients = [Client(node, timeout_s=5) for node in nodes]
        for client in clients:
            client.begin(copier(client, counts))
        while not all(client.done for client in clients):
            world.run(random.random() * 6)
            strike(random, nodes)
        return counts
