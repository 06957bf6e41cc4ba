"""What must be true of the fleet at the end of its year, beyond what `Fates` judges."""

from collections import defaultdict
from dataclasses import dataclass
from math import inf

from simulation import promises
from simulation.clients import Attempt
from simulation.fates import Fates
from simulation.fleet.layout import CONFIG, PING_BYTES
from simulation.journals import check_history
from simulation.mesh import Kept, check_order
from tidelog.model.terms import Terms

_GRACE_S = 0.3
_GREETING_BYTES, _ALARM_BYTES = 3600, 1200
"""With their frames' headers. A greeting brings the offers and asks of the high lane."""


class Life:
    """What a node's disk says, up to the end of the year or to its replacement by a backup."""

    def __init__(self, node, consumers=()):
        self.node, self.fates, self.kept = node, Fates(node, consumers), Kept(node)
        self.stored = [event for fate in self.fates.all for event in fate.events]

    def check(self):
        """P1 to P4, the order of P7, and what policies may remove."""
        node = self.node
        promises.check_publishes(node.ledger, self.stored, True, node.excused())
        assert node.slowest_answer_s <= node.settings.write_timeout + _GRACE_S, (
            f"a publish was answered late: after {node.slowest_answer_s:.1f} s on {node.name}"
        )
        fillers = (self.fates.by_span[entry.batch.span] for entry in self.kept.fillers)
        late = {event.data[0] for fate in fillers for event in fate.events}
        check_order([event for event in self.stored if event.channel != CONFIG], late)
        self.fates.check_removals()
        check_history(node)


class Arrivals:
    """When the hub first had each batch, in any of its lives. It stands in for its `Fates`."""

    def __init__(self, lives):
        fates = [fate for life in reversed(lives) for fate in life.fates.all]
        self.by_span = {fate.entry.batch.span: fate for fate in fates}
        self._times = {fate.events[0].data[0]: fate.written_at for fate in fates}

    def time_of(self, attempt):
        return self._times.get(attempt.events[0].data[0], inf)


@dataclass
class Deadline:
    """For a publish to reach the hub."""

    attempt: Attempt
    seconds: float
    complaint: str

    def check(self, arrivals):
        attempt = self.attempt
        took_s = arrivals.time_of(attempt) - attempt.ended_at
        assert not attempt.receipts or took_s <= self.seconds, (
            f"{self.complaint}: {attempt.events[0].data[0]} took {took_s:.1f} s"
        )


def check_grants(hub, lives):
    """P8. Whatever a node has from another has passed the hub."""
    for life in lives:
        for event in (event for event in life.stored if event.origin != life.node.name):
            grants = {peer.name: peer for peer in hub.peers.values()}
            if life.node is hub:
                allowed = grants[event.origin].receive if event.origin in grants else ()
            else:
                allowed = grants[life.node.name].send if life.node.name in grants else ()
            assert event.channel in allowed, (
                f"an event crossed without a grant: {event.data[0]}, to {life.node.name}"
            )


def check_budget(gateway, hub):
    """No stretch of the budget's period has more, but for what is never held back."""
    terms, line = Terms.of(gateway.peers[hub]), gateway.lines[hub]
    (budget,) = terms.budgets
    changes = defaultdict(int)
    alarms = (a.began_at for a in gateway.ledger if a.channel.startswith("alarms."))
    for at, size in (
        *line.log,
        *((at, -_GREETING_BYTES) for at in line.opened_at),
        *((at, -_ALARM_BYTES) for at in alarms),
    ):
        changes[at] += size
        changes[at + budget.period_s] -= size
    spent, allowed = 0, budget.size + PING_BYTES * (budget.period_s / terms.ping_s + 1)
    for at in sorted(changes):
        spent += changes[at]
        assert spent <= allowed, f"a budget was overrun: {spent} bytes from {gateway.name}"
