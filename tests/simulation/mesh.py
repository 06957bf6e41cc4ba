"""Many nodes on random links, with partitions, restarts and retention: promise P7."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass

from simulation.clients import Client, Follower, history, publish
from simulation.journals import changes_of, check_history, events_in
from simulation.node import Member, Node
from simulation.scale import small_history
from simulation.world import End, World, join
from tidelog.actors.link.core import Link
from tidelog.actors.link.outbox import Outbox
from tidelog.client.protocol import Pause
from tidelog.model.batch import Entry
from tidelog.model.event import Event
from tidelog.model.grants import Peer, Roster
from tidelog.model.paging import decode_batches
from tidelog.model.settings import Settings
from tidelog.model.state import JournalState
from tidelog.transport.messages.peer import Batches

CHANNELS = ("a", "b")


class LinkShell(Member):
    role = "peer-link"

    def __init__(self, node):
        super().__init__(node)
        self.core = None
        self.wires, self._numbers, self._dialled = {}, itertools.count(1), {}
        self._tick_at = float("inf")
        self.audit = node.audit.append
        self.after(0.1, self._dial)

    def on_join(self):
        peers = tuple(Peer(n.name, n.name, None, ("*",), ("*",)) for n in self.node.neighbours)
        outbox = Outbox(self, self.world.clock, lambda: self.world.now + self.node.clock_error)
        self.core = Link(Roster(peers), self.node.boots, outbox)
        self._tick()

    def on_lost(self):
        self.core.shut_down("its broker is restarting")
        self.core = None

    def on_message(self, envelope):
        self.core.from_broker(envelope.id, envelope.body)
        self._tick()

    def to_broker(self, id, body, client):
        Member.send(self, id, body, client)

    def send(self, connection, id, body):
        if end := self.wires.get(connection):
            end.send(id, body)

    def close(self, connection):
        if end := self.wires.pop(connection, None):
            end.close()

    def _tick(self, planned=None):
        if planned is not None and planned != self._tick_at:
            return
        if self.core:
            at = max(self.core.tick(self.world.now), self.world.now + 0.001)
            if planned is not None or not self.world.now < self._tick_at <= at:
                self._tick_at = at
                self.world.at(at, self.run, self._tick, at)

    def _dial(self):
        self.after(1.0, self._dial)
        for other in self.node.dials:
            far = other.actors["peer-link"]
            is_up = self._dialled.get(other) in self.wires
            if self.core and far.alive and far.core and not is_up and self.node.side == other.side:
                self._dialled[other], near_end = self._attach(other)
                number, far_end = far._attach(self.node)
                join(near_end, far_end)
                far.core.opened(number, self.node.name, dialled=False)
                self.core.opened(self._dialled[other], other.name, dialled=True)

    def _attach(self, other):
        number = next(self._numbers)

        def on_message(envelope):
            if isinstance(envelope.body, Batches):
                for batch in decode_batches(envelope.body.batches):
                    other.served[batch.span].add(self.node)
            if self.core:
                self.core.heard(number)
                self.core.received(number, envelope.id, envelope.body)
                self._tick()

        def on_close():
            if self.wires.pop(number, None) and self.core:
                self.core.closed(number, "closed")

        end = self.wires[number] = End(self, on_message, on_close, self.node.latency)
        end.far = other
        return number, end


class MeshNode(Node):
    shells = Node.shells | {"peer-link": LinkShell}

    def __init__(self, world, settings):
        super().__init__(world, settings)
        self.neighbours, self.dials = [], []
        self.served = defaultdict(set)
        """For a batch's span, the nodes that had it from this one."""
        self.side = 0
        self.latency = world.random.choice((0.002, 0.05, 0.3))
        self.clock_error = world.random.choice((0, 1.7e9, 1.9e9))


def connect(one, other):
    if one is not other and other not in one.dials:
        one.dials.append(other)
        for near, far in ((one, other), (other, one)):
            if far not in near.neighbours:
                near.neighbours.append(far)


def talker(client, ledger, seen, count):
    """Publishes events, most of them replies to the last that its node delivered."""
    random, name = client.world.random, client.node.name
    for number in range(count):
        yield Pause(random.random() * 4)
        heard = seen[-1] if seen else None
        channel = heard.channel if heard and random.random() < 0.7 else random.choice(CHANNELS)
        answers = heard.data[0] if heard and heard.channel == channel else None
        events = [Event([f"{name}:{number}:{n}", answers]) for n in range(random.choice((1, 3)))]
        yield from publish(client, ledger, name, channel, events)


def run(seed, size=12, forgetful=None):
    """Returns what happened, by kind."""
    return check(play(seed, size, forgetful))


def play(seed, size, forgetful):
    with small_history(seed):
        return play_in(World(seed), size, forgetful)


def play_in(world, size, forgetful):
    random = world.random
    if forgetful is None:
        forgetful = random.choice((0, size // 4))
    nodes = [
        MeshNode(
            world,
            Settings(
                name=f"n{number}",
                cache_size=random.choice((0, 1 << 20)),
                dedup_ids=100,
                segment_size=random.choice((5000, 20_000)),
                retention_size=4000 if number >= size - forgetful else None,
            ),
        )
        for number in range(size)
    ]
    keepers = nodes[: size - forgetful]
    for number, node in enumerate(nodes[1:], 1):  # Those that keep everything stay connected.
        connect(*random.sample((node, random.choice(keepers[:number])), 2))
    for _ in range(size // 2):
        connect(random.choice(nodes), random.choice(nodes))
    for node in nodes:
        node.start()

    ledger, live, talkers = [], {}, []
    for node in random.sample(nodes, min(size, 15)):
        listener, talking = Client(node), Client(node, timeout_s=5)
        listener.begin(live.setdefault(node, Follower()).follow(listener))
        talkers.append(talking.begin(talker(talking, ledger, live[node].events, 6)))

    while not all(client.done for client in talkers):
        world.run(random.random() * 2)
        strike(random, nodes)
    for node in nodes:
        node.side = 0
    world.run(25)  # Long enough for a silent connection to be given up and replaced.

    histories = {}
    for node in nodes:
        client = Client(node, timeout_s=5)
        histories[node] = client.finish(history(client))
        check_history(node)
    return Outcome(ledger, keepers, live, histories, {node: Kept(node) for node in nodes})


def strike(random, nodes):
    if random.random() < 0.7:
        for node in random.sample(nodes, len(nodes) // 10 + 1):
            node.crash(random.choice(("power", "all", *node.shells)))
        return
    sides = random.choice((1, 2, 3))
    for node in nodes:
        node.side = random.randrange(sides)
    for node in nodes:
        for end in node.actors["peer-link"].wires.values():
            end.silent |= end.far.side != node.side


class Kept:
    """What a node's journal says."""

    def __init__(self, node):
        self.state = JournalState()
        self.fillers = []
        """The entries that were stored where the journal had a hole."""
        for change in changes_of(node):
            if isinstance(change, Entry) and self.state.holes.has_any(*change.batch.span):
                self.fillers.append(change)
            self.state.apply(change)


@dataclass
class Outcome:
    ledger: list
    keepers: list
    live: dict
    histories: dict
    kept: dict

    def channels_with_filled_holes(self):
        return {entry.batch.channel for kept in self.kept.values() for entry in kept.fillers}


def check(outcome):
    ledger, keepers, histories = outcome.ledger, outcome.keepers, outcome.histories
    first = outcome.kept[keepers[0]].state
    labels = {node: [event.data[0] for event in events] for node, events in histories.items()}
    everything = set(labels[keepers[0]])
    for node, held in labels.items():
        assert len(held) == len(set(held)), "an event was delivered twice"
        assert node not in keepers or set(held) == everything, "the nodes did not converge"
        state = outcome.kept[node].state
        known = state.held.copy()
        known.update(state.holes)
        assert not first.held.minus(state.held), "a node lacks what its peers can serve"
        assert not first.holes.minus(known), "a hole was not passed on"

    lost = 0
    for attempt in ledger:
        found = {event.data[0] in everything for event in attempt.events}
        assert len(found) == 1, "a batch was stored in part"
        assert not (attempt.outcome == "rejected" and True in found), "a rejected event was seen"
        if attempt.outcome == "acknowledged" and False in found:
            assert attempt.node not in {node.name for node in keepers}, "an event was lost"
            lost += len(attempt.events)
    assert first.holes.count() >= lost, "an event is missing, and not named"

    late = find_late({node: kept.fillers for node, kept in outcome.kept.items()})
    for node, events in histories.items():
        check_order(events, late[node])
        if node in keepers and node in outcome.live:
            assert outcome.live[node].events == events, "live delivery and replay differ"

    happened = Counter(attempt.outcome for attempt in ledger)
    happened.update(record.kind for node in histories for record in node.audit)
    happened["packs"] = sum(node.tally["rename pack.tmp"] for node in histories)
    happened["events delivered"] = sum(map(len, histories.values()))
    happened["events that filled a hole"] = sum(map(len, late.values()))
    return happened


def find_late(fillers):
    """For each node, the labels of the events that may come after their successors: each filled
    a hole there, or was passed on from a node where it did."""
    late = defaultdict(set)
    for start, entries in fillers.items():
        for entry in entries:
            labels, nodes = {event.data[0] for event in events_in(entry)}, [start]
            for node in nodes:
                if not labels <= late[node]:
                    late[node] |= labels
                    nodes += node.served[entry.batch.span]
    return late


def check_order(events, late):
    places = {event.data[0]: place for place, event in enumerate(events)}
    highest = defaultdict(list)
    for place, event in enumerate(events):
        (label, answers), origin = event.data, (event.channel, event.origin)
        number = [*map(int, label.split(":")[1:])]
        assert number > highest[origin] or label in late, "an origin's order was lost"
        highest[origin] = max(highest[origin], number)
        assert places.get(answers, -1) < place or answers in late, (
            "a reply came before what it answers"
        )
