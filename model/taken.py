"""Who has taken which events. An event is taken up to a sequence number, channel by channel."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from msgspec import Struct

from .consumers import CONSUMERS, Consumer, decode_consumer
from .cursor import Cursor
from .filter import Filter, matches_any
from .grants import Peer
from .peer_record import PEERS, Taken, decode_peer_records
from .policies import EVERYONE, Rule
from .routes import Routes
from .state import JournalState


class Claim(Struct, frozen=True, array_like=True, gc=False):
    """How much of one channel a peer or a consumer has taken."""

    who: str
    """Such as `peer hub` or `consumer billing`."""
    position: int
    filter: Filter | None = None
    """If it takes only some types, or one subject. It never takes the other events."""


class Takers:
    """The listed peers and the consumers, as of one moment. It decodes only what is asked for."""

    def __init__(self, peers: Sequence[Peer], state: JournalState) -> None:
        self.peers = {peer.name: peer for peer in peers}
        self._peer_records = state.controls.get(PEERS, {})
        self._consumer_records = state.controls.get(CONSUMERS, {})
        self._taken: dict[str, Taken] = {}
        self._consumers: dict[str, Consumer] = {}

    @property
    def has_any(self) -> bool:
        return bool(self.peers or self._consumer_records)

    def awaited(self, channel: str, rule: Rule) -> list[Claim]:
        """Of those that the rule names. A name that fits nobody has taken nothing."""
        claims: dict[str, Claim] = {}
        for kind, names, everyone, claim in (
            ("peer", rule.until_peer, self._peers_of, self._of_peer),
            ("consumer", rule.until_consumer, self._consumers_of, self._of_consumer),
        ):
            for name in names:
                found = list(everyone(channel)) if name == EVERYONE else [claim(name, channel)]
                claims |= {own.who: own for own in found or [Claim(f"{kind} {name}", 0)]}
        return list(claims.values())

    def taken_by(self, name: str) -> Taken:
        if name not in self._taken:
            record = decode_peer_records({name: self._peer_records.get(name, b"")}).get(name)
            peer = self.peers.get(name)
            self._taken[name] = (
                record.taken if record and peer and record.key == peer.key else Taken()
            )
        return self._taken[name]

    def consumers(self) -> Iterator[tuple[Filter, Claim]]:
        """Each claim is to the channels that its filter covers."""
        return ((self._consumer(name).filter, self._claim(name)) for name in self._consumer_records)

    def _peers_of(self, channel: str) -> Iterator[Claim]:
        for name in self._peer_routes.near(channel):
            if matches_any(self.peers[name].send, channel):
                yield self._of_peer(name, channel)

    def _consumers_of(self, channel: str) -> Iterator[Claim]:
        for name in self._consumer_routes.near(channel):
            if self._consumer(name).filter.covers(channel):
                yield self._of_consumer(name, channel)

    def _of_peer(self, name: str, channel: str) -> Claim:
        return Claim(f"peer {name}", self.taken_by(name).of(channel))

    def _of_consumer(self, name: str, channel: str) -> Claim:
        if name in self._consumer_records and self._consumer(name).filter.covers(channel):
            return self._claim(name)
        return Claim(f"consumer {name}", 0)

    def _claim(self, name: str) -> Claim:
        who, consumer = f"consumer {name}", self._consumer(name)
        filter = consumer.filter
        is_choosy = bool(filter.types) or filter.subject is not None
        return Claim(who, Cursor.parse(consumer.cursor).seq, filter if is_choosy else None)

    def _consumer(self, name: str) -> Consumer:
        if name not in self._consumers:
            self._consumers[name] = decode_consumer(self._consumer_records[name])
        return self._consumers[name]

    @cached_property
    def _peer_routes(self) -> Routes[str]:
        routes = Routes[str]()
        for name, peer in self.peers.items():
            routes.add(name, peer.send)
        return routes

    @cached_property
    def _consumer_routes(self) -> Routes[str]:
        routes = Routes[str]()
        for name in self._consumer_records:
            routes.add(name, self._consumer(name).filter.patterns)
        return routes
