"""What became of each batch on one node, and whether its channel's policy allowed that.

The rules are written apart from the node's own, so that the two cannot be wrong together. Every
policy in the simulation names one channel in full.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property
from math import inf

from simulation.journals import changes_of, events_in
from simulation.promises import selects
from simulation.witness import Removal
from tidelog.model.batch import Entry
from tidelog.model.policies import Policy

_DRAFTING_S = 0.05
"""An event's time of arrival is taken at most so long before its group is sent to the writer."""


@dataclass
class Fate:
    entry: Entry
    written_at: float
    removal: Removal | None
    is_superseded: bool

    def __str__(self):
        return f"{self.events[0].data[0]} on {self.channel}"

    @property
    def channel(self):
        return self.entry.batch.channel

    @cached_property
    def events(self):
        return events_in(self.entry)

    @property
    def gone_at(self):
        return self.removal.at if self.removal else inf

    @property
    def expired_at(self):
        return inf if self.is_superseded else self.gone_at

    @property
    def subjects(self):
        return {event.subject for event in self.events}

    @property
    def rank(self):
        """Of two batches with one subject, the higher is the later."""
        return self.entry.batch.stamp, self.entry.batch.origin_id


class Fates:
    """The node must be at rest."""

    def __init__(self, node, consumers=()):
        self.node, self._consumers = node, {consumer.name: consumer for consumer in consumers}
        self.all = [self._fate(own) for own in changes_of(node) if isinstance(own, Entry)]
        self.by_span = {fate.entry.batch.span: fate for fate in self.all}
        self.by_channel = defaultdict(list)
        for fate in self.all:
            self.by_channel[fate.channel].append(fate)
        self.peers = {}
        """The fates on each listed peer, by its name."""

    def _fate(self, entry):
        witness, span = self.node.witness, entry.batch.span
        removal = next((own for own in witness.removals if own.gone.has_any(*span)), None)
        is_superseded = bool(removal) and removal.superseded.has_any(*span)
        return Fate(entry, witness.written_at[entry.seq], removal, is_superseded)

    def kept(self, channel=None):
        fates = self.by_channel.get(channel, []) if channel else self.all
        return [fate for fate in fates if not fate.removal]

    def policy(self, channel):
        return self.node.policies.get(channel, Policy(channel))

    def counts(self):
        counts = Counter()
        for fate in (fate for fate in self.all if fate.removal):
            cause = "superseded" if fate.is_superseded else "expired"
            counts[f"events {cause}"] += len(fate.events)
        return counts

    # Nothing goes that must stay

    def check_removals(self):
        assert not self.node.witness.returned, "a dropped event came back"
        for fate in (fate for fate in self.all if fate.removal):
            policies = self.node.policies_between(fate.removal.after, fate.removal.at)
            channel = fate.channel
            objections = [
                self._objection(fate, own.get(channel, Policy(channel))) for own in policies
            ]
            assert not all(objections), f"{objections[-1]}: {fate}"

    def _objection(self, fate, policy):
        at = fate.gone_at
        if not self._has_consumers(fate, policy, at):
            return "an event was removed before its consumer had it"
        if not self._has_peers(fate, policy, at):
            return "an event was removed before its peer had it"
        if fate.is_superseded:
            is_beaten = policy.latest and self._is_beaten(fate, at)
            return None if is_beaten else "an event was superseded by nothing"
        if self._is_too_old(fate, policy, at) or self._is_over_size(fate, policy):
            return None
        settings = self.node.settings
        if not (settings.retention_size or settings.retention_age or self.node.is_trimmed):
            return "an event was removed within its limits"
        if policy.latest and not self._is_beaten(fate, at, fate.subjects - {None}):
            return "retention removed a subject's latest"
        return None

    def _has_consumers(self, fate, policy, at):
        for consumer in map(self._consumers.get, policy.until_consumer):
            position = consumer.position_at(at) if consumer else ""
            if not all(e.cursor <= position and selects(consumer.filter, e) for e in fate.events):
                return False
        return True

    def _has_peers(self, fate, policy, at):
        for name in self.peers if "*" in policy.until_peer else policy.until_peer:
            there = name in self.peers and self.peers[name].by_span.get(fate.entry.batch.span)
            if not (there and there.written_at <= at):
                return False
        return True

    def _is_beaten(self, fate, at, subjects=None):
        rivals = self.by_channel[fate.channel]
        later = (own.subjects for own in rivals if own.rank > fate.rank and own.written_at <= at)
        return (fate.subjects if subjects is None else subjects) <= set().union(*later) - {None}

    def _is_too_old(self, fate, policy, at):
        arrived_at = self.node.witness.proposed_at[fate.entry.seq]
        return policy.age is not None and at - arrived_at >= policy.age - _DRAFTING_S

    def _is_over_size(self, fate, policy):
        """What went in the same step counts, unless it is older."""
        there = (
            own
            for own in self.by_channel[fate.channel]
            if own.entry.seq <= fate.removal.head
            and (
                own.gone_at > fate.gone_at
                or (own.gone_at == fate.gone_at and own.entry.seq >= fate.entry.seq)
            )
        )
        return policy.size is not None and size_of(there) > policy.size

    # Nothing stays that must go

    def check_limits(self):
        """Call it once the policies have had time."""
        for fate in (fate for fate in self.kept() if not self._waits(fate)):
            policy, size = self.policy(fate.channel), size_of(self.kept(fate.channel))
            assert policy.age is None, f"an event outlived its age: {fate}"
            is_newest = fate is self.by_channel[fate.channel][-1]
            assert is_newest or size <= (policy.size or inf), f"a channel is too large: {fate}"
            is_beaten = policy.latest and self._is_beaten(fate, inf)
            assert not is_beaten, f"a superseded event stayed: {fate}"

    def may_refuse(self, channel, size):
        """Whether what is spared can leave no room for a batch of this size."""
        waiting = size_of(filter(self._waits, self.kept(channel)))
        if waiting and waiting + size > (self.policy(channel).size or inf):
            return True
        spared = (own for own in self.kept() if self._waits(own) or self.policy(own.channel).latest)
        return bool(self.node.settings.retention_size) and any(spared)

    def _waits(self, fate):
        policy = self.policy(fate.channel)
        return not (self._has_consumers(fate, policy, inf) and self._has_peers(fate, policy, inf))


def size_of(fates):
    return sum(len(fate.entry.batch.payload) for fate in fates)
