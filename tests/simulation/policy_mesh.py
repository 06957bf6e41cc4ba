"""A few nodes whose channels have policies, under the faults of `mesh`: promises P7 and P10.

The nodes form a tree, with a few links across. Each keeps `alarms` until its parent has them, and
the root until its consumer has, which starts late. So the channel fills from the root outwards.
Most keep only the latest of `state`, and some limit `logs`.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import count
from math import inf

from simulation import policy_promises
from simulation.clients import (
    EVERYTHING,
    Client,
    Consumer,
    Follower,
    channels,
    history,
    latest,
    publish,
)
from simulation.fates import Fates
from simulation.journals import check_history
from simulation.links import LinkedNode
from simulation.mesh import Kept, change_priority, join, strike
from simulation.scale import small_history
from simulation.world import World
from tidelog.client.protocol import Pause
from tidelog.model.event import Event
from tidelog.model.filter import Filter
from tidelog.model.policies import Policy
from tidelog.model.ranges import Inventory
from tidelog.model.settings import Settings

CHANNELS = ALARMS, STATE, LOGS = "alarms", "state", "logs"
SUBJECTS = "door", "valve", "pump"

_YEAR_S = 365 * 86_400
_PUBLISHES = 25
_SETTLING_S = 130
"""Long enough for a silent connection to be given up and replaced, and for thin lines to clear."""
_QUIET_S = 40


def run(seed, size=None):
    """Returns what happened, by kind."""
    with small_history(seed):
        scenario = Scenario(World(seed), size or 2 + seed % 3)
        scenario.play()
        return scenario.check()


def make_node(world, name, parent):
    random = world.random
    settings = Settings(
        name=name,
        cache_size=random.choice((0, 1 << 20)),
        dedup_ids=100,
        segment_size=random.choice((3000, 20_000)),
        retention_size=random.choice((None, None, 12_000)),
    )
    node = LinkedNode(world, settings, is_old=world.chance(0.1))
    node.clock_error = 1.7e9 + random.choice((-3, 0, 0, 5)) * _YEAR_S
    taker = {"until_peer": (parent.name,)} if parent else {"until_consumer": ("pager",)}
    limit = random.choice(({}, {}, {"age": 2.0}, {"size": 1500}))
    is_latest = bool(settings.retention_size) or world.chance(0.8)
    node.set_policies(
        [
            Policy(ALARMS, size=random.choice((None, 1000, 1000, 3000)), **taker),
            Policy(STATE, latest=is_latest, until_peer=random.choice(((), (), ("*",)))),
            Policy(LOGS, **limit),
        ]
    )
    if world.chance(0.3):
        change_priority(random, node, CHANNELS)
    return node


def talker(client, ledger):
    random, name, numbers = client.world.random, client.node.name, count()
    for _ in range(_PUBLISHES):
        yield Pause(random.random())
        padding = random.randbytes(random.choice((0, 150))).hex()
        events = [
            Event([f"{name}:{next(numbers)}", padding], subject=random.choice(SUBJECTS))
            for _ in range(random.choice((1, 1, 1, 3)))
        ]
        yield from publish(client, ledger, name, random.choice(CHANNELS), events)


@dataclass
class Watcher:
    """Asks for the latest of `state`, again and again."""

    labels: dict = field(default_factory=lambda: defaultdict(list))
    """For each subject, all that was its latest in turn."""

    def watch(self, client):
        while True:
            yield Pause(client.world.random.random() * 3)
            found = yield from latest(client, STATE)
            for subject in sorted({*self.labels, *found}):
                label = found[subject].data[0] if subject in found else None
                if self.labels[subject][-1:] != [label]:
                    self.labels[subject].append(label)

    def check(self):
        for labels in self.labels.values():
            assert None not in labels, "a subject lost its latest"
            assert len(labels) == len(set(labels)), "a loser became latest again"


class Scenario:
    def __init__(self, world, size):
        self.world, random = world, world.random
        self.nodes, self.ledger = [make_node(world, "n0", None)], []
        for number in range(1, size):
            parent = random.choice(self.nodes)
            self.nodes.append(make_node(world, f"n{number}", parent))
            join(*random.sample((self.nodes[-1], parent), 2))
        for _ in range(random.choice((0, 1, 2))):
            join(*random.sample(self.nodes, 2))
        self.pager = Consumer("pager", Filter(ALARMS))
        self.followers = {
            node: Follower(Filter(random.choice(("*", STATE)))) for node in self.nodes
        }
        self.latest_followers = {
            node: Follower(Filter(STATE), is_latest=True) for node in self.nodes
        }
        self.watchers = {node: Watcher() for node in self.nodes}

    def begin(self, node, flow, *arguments):
        client = Client(node, timeout_s=5)
        return client.begin(flow(client, *arguments))

    def ask(self, node, flow, *arguments):
        client = Client(node, timeout_s=5)
        return client.finish(flow(client, *arguments))

    def play(self):
        world, nodes = self.world, self.nodes
        talkers, watching = [], []
        for node in nodes:
            talkers.append(self.begin(node.start(), talker, self.ledger))
            watching.append(self.begin(node, self.watchers[node].watch))
            self.begin(node, self.followers[node].follow)
            self.begin(node, self.latest_followers[node].follow)
        world.after(world.random.random() * 15, self.begin, nodes[0], self.pager.consume, 1.0)
        while not all(client.done for client in talkers):
            world.run(world.random.random() * 3)
            strike(world.random, nodes, CHANNELS)
        for node in nodes:
            for line in node.lines.values():
                line.is_up = True
        world.run(15)
        for client in watching:
            client.kill()
        world.run(_SETTLING_S)
        while world.now < self.last_write_at() + _QUIET_S:  # A slow line may still be at work.
            world.run(_QUIET_S)

    def last_write_at(self):
        return max(at for node in self.nodes for at in node.witness.written_at.values())

    def check(self):
        fates = {node: Fates(node, [self.pager]) for node in self.nodes}
        states = {node: Kept(node).state for node in self.nodes}
        policy_promises.check_refusals(self.ledger, *fates.values())
        for node, own in fates.items():
            own.peers = {peer.name: fates[peer] for peer in node.peers}
            own.check_removals()
        for node, own in fates.items():
            for peer in node.peers:
                check_link(own, fates[peer], states[peer])
        self.check_latest(fates, states)
        for node, own in fates.items():
            own.check_limits()
            policy_promises.check_kept(EVERYTHING, self.ask(node, history), own)
            policy_promises.check_follower(self.followers[node], own)
            policy_promises.check_rows(self.ask(node, channels), own)
            check_history(node)

        happened = Counter(attempt.error or attempt.outcome for attempt in self.ledger)
        for node, own in fates.items():
            happened += own.counts()
            happened["events never fetched, as superseded"] += states[node].superseded.count()
            happened["holes"] += states[node].holes.count()
            happened["times that a node was full"] += sum(
                record.kind == "channel_full" for record in node.audit
            )
        return happened

    def check_latest(self, fates, states):
        found = [labels_of(self.ask(node, latest, STATE)) for node in self.nodes]
        assert all(own == found[0] for own in found), f"latest differs between nodes: {found}"
        has_old_node = any(node.is_old for node in self.nodes)  # It calls them holes.
        for node, own in fates.items():
            check_writes_win(own, found[0])
            has_hole = STATE in states[node].holes.channels
            assert has_old_node or not has_hole, "a superseded event left a hole"
            followed = {event.subject: event for event in self.latest_followers[node].events}
            assert labels_of(followed) == found[0], "a follower of the latest ended elsewhere"
            for subject in found[0]:
                alone = labels_of(self.ask(node, latest, STATE, subject))
                assert alone == {subject: found[0][subject]}, "latest differs for one subject"
            self.watchers[node].check()


def labels_of(latest):
    return {subject: event.data[0] for subject, event in latest.items()}


def check_writes_win(fates, winners, channel=STATE):
    """It goes by the order in the writer's own journal, and not by stamps."""
    seen = set()
    for event in (event for fate in fates.by_channel[channel] for event in fate.events):
        assert event.subject in winners, "a subject lost its latest"
        is_own = event.origin == fates.node.name
        assert not (is_own and winners[event.subject] in seen), "a write lost to what it had seen"
        seen.add(event.data[0])


def check_link(fates, their_fates, their_state, carries=lambda channel: True):
    """The peer has had all that this node keeps, and can name what has expired. With no alarm
    removed before the parent had it, every alarm has thus come to the root."""
    kept = Inventory.of(fate.entry.batch.span for fate in fates.kept()).on(carries)
    lacking = kept.minus(their_state.held)
    if their_fates.policy(STATE).latest:
        lacking.subtract(their_state.superseded)
    assert not lacking, f"a node lacks what its peer keeps: {list(lacking)}"
    expired = Inventory.of(fate.entry.batch.span for fate in fates.all if fate.expired_at < inf)
    silent = expired.on(carries).minus(their_state.held).minus(their_state.holes)
    assert not silent.minus(their_state.superseded), "an event is missing, and not named"
