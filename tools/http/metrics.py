"""A node's status, as Prometheus reads it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate
from typing import Any

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from ...model.status import SYNC_BOUNDS_S, BridgeStatus, Counters, NodeStatus, PeerStatus

_COUNTERS = {
    "published": ("events_published", "Events stored for local and remote clients."),
    "backfilled": ("events_backfilled", "Events stored from peers."),
    "duplicates": ("events_duplicate", "Events that were left out as duplicates."),
    "write_timeouts": ("write_timeouts", "Writes rejected as journal_write_timeout."),
    "write_failures": ("write_failures", "Writes rejected as journal_write_failed."),
    "queue_full": ("queue_full", "Writes rejected as writer_queue_full."),
    "channel_full": ("channel_full", "Writes rejected as channel_full."),
}
_GAUGES = {
    "healthy": "1 unless `tidelog status` names a problem.",
    "queue_bytes": "What is waiting for the disk.",
    "journal_bytes": "The size of the journal.",
    "disk_free_bytes": "Free space where the journal is.",
}
_PEER_GAUGES = {
    "connected": "1 while the peer is connected.",
    "behind": "Events that the peer has and this node lacks.",
    "unsent": "Events that this node has and the peer lacks.",
    "untaken": "Like unsent, and also known while the peer is away.",
    "budget_left_bytes": "What the tightest of the link's budgets has left.",
}
_RISKS = {
    "near": "1 if retention will soon remove events that the consumer has not read.",
    "overtaken": "1 if it has.",
}
_PEER_COUNTERS = {
    "bytes_sent": "Bytes to the peer, with an estimate for headers.",
    "bytes_received": "Bytes from the peer, with an estimate for headers.",
}

_BRIDGE_GAUGES = {
    "connected": "1 while the bridge is connected.",
    "lag": "Events and messages that are known to wait to cross.",
}
_BRIDGE_COUNTERS = {
    "received": "Messages that the node has.",
    "sent": "Events that the other system accepted.",
    "set_aside": "Dead letters.",
    "losses": "Lost sessions, and reports of drops by the broker or by retention.",
}


@dataclass(frozen=True)
class Snapshot(Collector):
    status: NodeStatus | None
    consumers: list[dict[str, Any]]

    def collect(self) -> Iterator[Metric]:
        status = self.status
        yield GaugeMetricFamily("tidelog_up", "1 if the node answered.", status is not None)
        if status is None:
            return
        for name, help in _GAUGES.items():
            if (value := getattr(status, name)) is not None:
                yield GaugeMetricFamily(f"tidelog_{name}", help, value)
        missing = sum(hole.events for hole in status.holes)
        yield GaugeMetricFamily("tidelog_hole_events", "Events known to be missing.", missing)
        if status.counters:
            yield from _write_path(status.counters)
        restarts = CounterMetricFamily("tidelog_actor_restarts", "Restarts.", labels=["actor"])
        for role, actor in status.actors.items():
            restarts.add_metric([role], actor.restarts)
        yield restarts
        memory = ((role, actor.rss_bytes) for role, actor in status.actors.items())
        yield _by("actor", "rss_bytes", "Resident memory.", memory)
        yield _by(
            "channel", "events", "Events kept.", ((c.name, c.events) for c in status.channels)
        )
        for name, help in _PEER_GAUGES.items():
            yield _by(
                "peer", name, help, ((peer.name, getattr(peer, name)) for peer in status.peers)
            )
        seen = ((peer.name, _timestamp(peer.last_seen)) for peer in status.peers)
        yield _by("peer", "last_seen_timestamp_seconds", "When the peer was last heard.", seen)
        yield from _totals("peer", _PEER_COUNTERS, status.peers)
        lags = ((own["name"], own["backlog"] or own["lag"]) for own in self.consumers)
        yield _by("consumer", "lag", "Events that the consumer has not read, lost ones too.", lags)
        risks = {own.name: own.state for own in status.consumers_at_risk}
        for state, help in _RISKS.items():
            flags = ((own["name"], risks.get(own["name"]) == state) for own in self.consumers)
            yield _by("consumer", f"retention_{state}", help, flags)
        yield from _bridges(status.bridges)
        if status.forecast:
            help = "How long the node can be offline before it drops or rejects what no peer has."
            yield GaugeMetricFamily("tidelog_offline_seconds", help, status.forecast.seconds)


def _write_path(counters: Counters) -> Iterator[Metric]:
    for field, (name, help) in _COUNTERS.items():
        yield CounterMetricFamily(f"tidelog_{name}", help, getattr(counters, field))
    buckets = zip([*map(str, SYNC_BOUNDS_S), "+Inf"], accumulate(counters.syncs_within))
    help = "From sending a group to the writer until it is synced."
    yield HistogramMetricFamily("tidelog_sync_seconds", help, list(buckets), counters.sync_seconds)


def _bridges(bridges: list[BridgeStatus]) -> Iterator[Metric]:
    for name, help in _BRIDGE_GAUGES.items():
        yield _by("bridge", name, help, ((own.name, getattr(own, name)) for own in bridges))
    problems = ((own.name, own.problem is not None) for own in bridges)
    yield _by("bridge", "problem", "1 if `tidelog status` names a problem of the bridge.", problems)
    yield from _totals("bridge", _BRIDGE_COUNTERS, bridges)


def _totals(
    label: str, fields: dict[str, str], rows: Sequence[PeerStatus | BridgeStatus]
) -> Iterator[Metric]:
    for field, help in fields.items():
        family = CounterMetricFamily(f"tidelog_{label}_{field}", help, labels=[label])
        for row in rows:
            family.add_metric([row.name], getattr(row, field))
        yield family


def _timestamp(time: str | None) -> float | None:
    return datetime.fromisoformat(time).timestamp() if time else None


def _by(label: str, name: str, help: str, values: Iterable[tuple[str, float | None]]) -> Metric:
    family = GaugeMetricFamily(f"tidelog_{label}_{name}", help, labels=[label])
    for key, value in values:
        if value is not None:
            family.add_metric([key], value)
    return family
