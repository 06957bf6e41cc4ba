"""One node whose channels have policies, under the faults of `one_node`: promise P10."""

from collections import Counter

from msgspec.structs import replace

from simulation import one_node, policy_promises, promises
from simulation.clients import (
    CHANNELS,
    EVERYTHING,
    Client,
    Consumer,
    any_filter,
    channels,
    glancer,
    history,
    latest,
    publish,
    trim,
)
from simulation.fates import Fates
from simulation.journals import check_history
from tidelog.model.errors import InvalidConfigError
from tidelog.model.event import Event
from tidelog.model.policies import Policy

_SMALL_BATCH_BYTES = 100
_SETTLING_S = 25
"""Longer than any age, with a pause between sweeps and a retry."""


def run(seed, crashes=None):
    return one_node.run(seed, crashes, Scenario)


def any_policy(random, channel):
    return Policy(
        channel,
        age=random.choice((None, None, None, 0.3, 1.5)),
        size=random.choice((None, None, 1000, 3000)),
        latest=random.random() < 0.35,
        until_consumer=random.choice(((), (), ("c",), ("all",), ("all",), ("all", "c"))),
        until_peer=("absent",) * (random.random() < 0.05),
    )


class Scenario(one_node.Scenario):
    def __init__(self, seed, crashes):
        super().__init__(seed, crashes)
        world, node = self.world, self.node
        node.set_policies(any_policy(world.random, channel) for channel in CHANNELS)
        self.consumers = [self.consumer, Consumer("all", EVERYTHING)]
        self.others = [Client(node), Client(node)]
        self.others[0].begin(self.consumers[1].consume(self.others[0], (0.2, 1.5)[seed % 2]))
        self.glances = []
        self.others[1].begin(glancer(self.others[1], self.glances, pause_s=0.3))
        if seed % 3 == 0:
            world.after(world.random.random(), self.edit)
        if seed % 4 == 1:
            world.after(world.random.random() * 2, self.trim)

    def trim(self):
        if not self.calm:
            client = Client(self.node)
            client.begin(trim(client))
            self.world.after(self.world.random.random() * 3, self.trim)

    def settings(self):
        random = self.world.random
        return replace(
            super().settings(),
            retention_size=random.choice((None, None, 4000, 8000)),
            retention_age=random.choice((None, None, None, 0.7)),
        )

    def edit(self):
        """A bad edit is mended after a moment."""
        if self.calm:
            return
        world, node = self.world, self.node
        if world.chance(0.5):
            node.bad_edit = InvalidConfigError("the file is cut short.")
            world.after(world.random.random(), setattr, node, "bad_edit", None)
        else:
            node.set_policies([any_policy(world.random, world.random.choice(CHANNELS))])
        world.after(world.random.random() * 2, self.edit)

    def recover(self):
        """The consumers catch up, and the policies take effect. Then the power goes."""
        world, node = self.world, self.node
        self.others[0].kill()
        world.run(1.2)
        for consumer in self.consumers:
            self.ask(consumer.catch_up)
        world.run(3)
        self.others[1].kill()
        world.run(_SETTLING_S)
        self.fates().check_limits()
        for channel in CHANNELS:
            self.check_room(channel)
        node.cut_power()
        world.run(_SETTLING_S)

    def fates(self):
        return Fates(self.node, self.consumers)

    def check_room(self, channel):
        may_refuse = self.fates().may_refuse(channel, _SMALL_BATCH_BYTES)
        last = self.ask(publish, self.ledger, "last", channel, [Event([f"last:{channel}", ""])])
        self.ask(self.consumers[1].catch_up)
        is_full = last.error == "channel_full"
        assert may_refuse or not is_full, "a channel stayed full, though it had room"
        assert is_full or last.outcome == "acknowledged", "the node never recovered"

    def check(self):
        fates, node = self.fates(), self.node
        stored = [event for fate in fates.all for event in fate.events]
        policy_promises.check_refusals(self.ledger, fates)
        promises.check_publishes(self.ledger, stored, retains=True, excused=node.excused())
        fates.check_removals()
        for filter in (any_filter(self.world.random), EVERYTHING):
            policy_promises.check_kept(filter, self.ask(history, filter), fates)
        for channel in CHANNELS:
            expected = policy_promises.latest_of(fates.kept(channel))
            assert self.ask(latest, channel) == expected, "latest is not the last that is kept"
            for subject, event in expected.items():
                found = self.ask(latest, channel, subject)
                assert found == {subject: event}, "latest is not the last that is kept"
        policy_promises.check_glances(self.glances, fates)
        policy_promises.check_rows(self.ask(channels), fates)
        policy_promises.check_expectations(self.ledger, fates)
        head = stored[-1].cursor if stored else ""
        self.wait(30, lambda: all(f.cursor >= head for f in self.followers), "a reader fell behind")
        for follower in self.followers:
            policy_promises.check_follower(follower, fates)
        for consumer in self.consumers:
            promises.check_consumer(consumer.steps)
        check_history(node)
        return fates.counts() + Counter(a.error for a in self.ledger if a.error == "channel_full")
