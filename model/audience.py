"""All who are sent a channel, or read it, and how far each has come.

Those who get the same channels in the same way stand in one queue, so that looking at many channels
does not cost as much again for each peer and consumer.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property

from .filter import Filter, matches_any
from .peer_record import Route, Taken
from .policies import Priority
from .routes import Routes
from .taken import Claim, Takers

Queue = list[Claim]
"""The one that is furthest behind comes first."""
_Send = tuple[str, ...]


def furthest(queues: Iterable[Queue]) -> int | None:
    return max((queue[-1].position for queue in queues), default=None)


def _queue(claims: Iterable[Claim]) -> Queue:
    return sorted(claims, key=lambda claim: claim.position)


class _AlikePeers:
    """They have one route, and the same channels stand elsewhere than their lanes."""

    def __init__(self, members: dict[str, Taken]) -> None:
        self._members, self._sample = members, next(iter(members.values()))
        self.receive = self._sample.route.receive
        self._queues: dict[tuple[Priority | None, str | None], Queue] = {}

    def queue(self, channel: str) -> Queue:
        sample, members = self._sample, self._members.items()
        place = sample.route.lane_of(channel), channel if channel in sample.channels else None
        if place not in self._queues:
            self._queues[place] = _queue(Claim(f"peer {n}", own.of(channel)) for n, own in members)
        return self._queues[place]


class Audience:
    def __init__(self, takers: Takers) -> None:
        self.takers = takers
        self._receivers: dict[_Send, Routes[_AlikePeers]] = {}

    def of(self, channel: str) -> list[Queue]:
        filters, queues = self._consumers
        read = (queues[own] for own in filters.near(channel) if own.covers(channel))
        return [*self.peers_of(channel), *read]

    def peers_of(self, channel: str) -> Iterator[Queue]:
        for send in self._sends[0].near(channel):
            for peers in self._sent(send).near(channel) if matches_any(send, channel) else ():
                if matches_any(peers.receive, channel):
                    yield peers.queue(channel)

    def _sent(self, send: _Send) -> Routes[_AlikePeers]:
        if send not in self._receivers:
            alike: dict[tuple[Route, frozenset[str]], dict[str, Taken]] = {}
            for name in self._sends[1][send]:
                taken = self.takers.taken_by(name)
                alike.setdefault((taken.route, frozenset(taken.channels)), {})[name] = taken
            routes = self._receivers[send] = Routes()
            for peers in map(_AlikePeers, alike.values()):
                routes.add(peers, peers.receive)
        return self._receivers[send]

    @cached_property
    def _sends(self) -> tuple[Routes[_Send], dict[_Send, list[str]]]:
        routes, names = Routes[_Send](), dict[_Send, list[str]]()
        for name, peer in self.takers.peers.items():
            names.setdefault(peer.send, []).append(name)
        for send in names:
            routes.add(send, send)
        return routes, names

    @cached_property
    def _consumers(self) -> tuple[Routes[Filter], dict[Filter, Queue]]:
        routes, claims = Routes[Filter](), dict[Filter, list[Claim]]()
        for filter, claim in self.takers.consumers():
            claims.setdefault(Filter(filter.channel, within=filter.within), []).append(claim)
        for filter in claims:
            routes.add(filter, filter.patterns)
        return routes, {filter: _queue(own) for filter, own in claims.items()}
