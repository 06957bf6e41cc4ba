"""Many nodes on random links, with partitions, restarts and retention: promise P7."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from simulation.clients import Client, Follower, history, publish
from simulation.journals import changes_of, check_history, events_in
from simulation.links import Line, LinkedNode, connect
from simulation.scale import small_history
from simulation.world import World
from tidelog.client.protocol import Pause
from tidelog.model.batch import Entry
from tidelog.model.event import Event
from tidelog.model.settings import Settings
from tidelog.model.state import JournalState

CHANNELS = ("a", "b")


def join(one, other):
    random = one.world.random
    line = Line(random.choice((1e8, 1e8, 20_000, 1200)), random.choice((0.001, 0.025, 0.15, 1)))
    flags = {"ping": random.choice((None, None, 20)), "linger": random.choice((None, None, 2))}
    connect(one, other, line, budget=random.choice(((), (), ("4kB/s",))), **flags)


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
        LinkedNode(
            world,
            Settings(
                name=f"n{number}",
                cache_size=random.choice((0, 1 << 20)),
                dedup_ids=100,
                segment_size=random.choice((5000, 20_000)),
                retention_size=4000 if number >= size - forgetful else None,
            ),
            is_old=world.chance(0.15),
        )
        for number in range(size)
    ]
    keepers = nodes[: size - forgetful]
    for number, node in enumerate(nodes[1:], 1):  # Those that keep everything stay connected.
        join(*random.sample((node, random.choice(keepers[:number])), 2))
    for _ in range(size // 2):
        join(random.choice(nodes), random.choice(nodes))
    for node in nodes:
        node.clock_error = random.choice((0, 1.7e9, 1.9e9))
        if world.chance(0.2):
            change_priority(random, node)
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
        for line in node.lines.values():
            line.is_up = True
    # Long enough for a silent connection to be given up and replaced, and for thin lines to clear.
    world.run(130)

    histories = {}
    for node in nodes:
        client = Client(node, timeout_s=5)
        histories[node] = client.finish(history(client))
        check_history(node)
    return Outcome(ledger, keepers, live, histories, {node: Kept(node) for node in nodes})


def strike(random, nodes, channels=CHANNELS):
    kind, some = random.random(), random.sample(nodes, len(nodes) // 10 + 1)
    if kind < 0.55:
        for node in some:
            node.crash(random.choice(("power", "all", *node.shells)))
    elif kind < 0.65:
        change_priority(random, some[0], channels)
    elif kind < 0.8:
        for line in some[0].lines.values():
            line.cut()
    else:
        count = random.choice((1, 2, 3))
        sides = {node: random.randrange(count) for node in nodes}
        for node in nodes:
            for other, line in node.lines.items():
                line.is_up = sides[node] == sides[other]
                if not line.is_up:
                    line.forget()


def change_priority(random, node, channels=CHANNELS):
    node.set_priority(random.choice(channels), random.choice(("high", "low", None)))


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
