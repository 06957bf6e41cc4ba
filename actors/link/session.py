"""One connection to a peer, and its lanes. Which lane a channel is in never changes in a session.

A session keeps nothing that matters once it ends. The next one offers everything again, or all
that came after the peer's bookmark.
"""

from collections.abc import Callable, Container
from functools import lru_cache
from zlib import crc32

from msgspec import msgpack

from ...model.cursor import Cursor
from ...model.filter import is_name, matches_any
from ...model.grants import Peer
from ...model.peer_record import Bookmark, Route
from ...model.policies import Policy, Priority
from ...model.terms import Agreement, Terms
from ...transport.messages.envelope import Body, encode
from ...transport.messages.features import FEATURES, LANES
from ...transport.messages.peer import Greet, Opening
from .lane import Lane, Pace
from .outbox import Outbox
from .pipe.meter import Meter, cost
from .pipe.pipe import Pipe

OLD_SILENCE_S = 10.0

_NEVER = float("inf")


def _checksum(*parts: tuple[str | Policy, ...]) -> int:
    """Those of the side that receives come first."""
    return crc32(msgpack.encode(parts))


def opening_of(greet: Greet) -> Opening | None:
    return greet.opening if LANES in greet.features and LANES in FEATURES else None


class Session:
    def __init__(
        self,
        connection: int,
        peer: Peer,
        terms: Terms,
        greet: Greet,
        has_dialled: bool,
        meter: Meter,
        outbox: Outbox,
        full: Container[str] = (),
    ) -> None:
        self.connection, self.peer, self.instance = connection, peer, greet.instance
        self.has_dialled, self._meter, self._outbox = has_dialled, meter, outbox
        self.features = frozenset(FEATURES).intersection(greet.features)
        """Those that both sides have."""
        self.opened_at = self.heard_at = now = outbox.clock()
        self.serving: set[int] = set()
        """The requests to the broker that its asks have become."""
        ours, theirs = peer.send + peer.receive, greet.send + greet.receive
        self.patterns = theirs if "*" in ours else ours
        """Every channel that flows either way matches one."""
        self.their_bookmarks: dict[Priority, Bookmark] = {}
        self.is_fragile = False
        self.pipe: Pipe | None = None
        """None for release 1."""
        paces: dict[Priority, Pace] = {"normal": Pace()}
        agreement = Agreement(Terms(), Terms())
        if opening := opening_of(greet):
            agreement = Agreement(terms, opening.terms)
            self.pipe = Pipe(meter, agreement.ping_s, has_dialled, now)
            paces = {
                own: Pace(
                    agreement.ping_s, agreement.linger_s * (own != "high"), opening.is_only_source
                )
                for own in agreement.priorities
            }
            outward = greet.receive, peer.send
            of_all, of_high = opening.bookmark, opening.high_bookmark
            if of_all and of_all.grants == _checksum(*outward):
                self.their_bookmarks = dict.fromkeys(paces, of_all)
            priorities = opening.terms.policies, terms.policies
            if of_high and of_high.grants == _checksum(*outward, *priorities):
                self.their_bookmarks["high"] = of_high
        inward = peer.receive, greet.send
        self._grants = _checksum(*inward)
        self._high_grants = _checksum(*inward, agreement.ours.policies, agreement.theirs.policies)
        self.route = Route(
            peer.send, greet.receive, agreement.ours.policies, agreement.theirs.policies
        )
        self.is_outdated = False
        """The peer has restarted, maybe from a backup, so this says nothing of what it has."""
        self._priority = priority_of = lru_cache(4096)(agreement.priority)

        def flows(
            own: Priority, one: tuple[str, ...], other: tuple[str, ...]
        ) -> Callable[[str], bool]:
            return lru_cache(4096)(
                lambda name: (
                    matches_any(one, name)
                    and matches_any(other, name)
                    and is_name(name)
                    and priority_of(name) == own
                )
            )

        self.lanes = {
            own: Lane(
                own,
                flows(own, peer.send, greet.receive),
                flows(own, peer.receive, greet.send),
                pace,
                full,
            )
            for own, pace in paces.items()
        }

    def lane_of(self, channel: str) -> Lane:
        return self.lanes[self._priority(channel)]

    # Sending

    def send(
        self, lane: Lane, id: int, body: Body, is_dense: bool = False, is_news: bool = True
    ) -> None:
        if self.pipe:
            self.pipe.send(lane.priority, encode(id, body), is_dense, is_news)
        else:
            self._meter.count(sent=cost(self._outbox.send(self.connection, id, body)))

    def is_clear(self, lane: Lane) -> bool:
        """Until the last message has left, news gathers for the next."""
        return not (self.pipe and self.pipe.waiting_messages(lane.priority))

    def pump(self, now: float) -> None:
        for frame in self.pipe.frames(now) if self.pipe else ():
            self._outbox.put(self.connection, frame)

    def heard(self, size: int) -> None:
        self.heard_at = self._outbox.clock()
        self._meter.count(received=cost(size))

    # Time

    def silence(self, now: float) -> str | None:
        """Why the connection must be taken for dead, if it must."""
        if self.pipe is None:
            is_dead, seconds = now >= self.heard_at + OLD_SILENCE_S, OLD_SILENCE_S
        else:
            is_dead, seconds = now >= self.pipe.dead_at, self.pipe.patience_s
        return f"nothing was heard for {seconds:.0f} seconds" if is_dead else None

    def wake_at(self, now: float) -> float:
        times = [self.pipe.wake_at if self.pipe else self.heard_at + OLD_SILENCE_S]
        for lane in self.lanes.values():
            times += lane.backfill.wake_at(now), lane.notice_at if self.is_clear(lane) else _NEVER
        return min(times)

    # All lanes together

    def has_reported(self) -> bool:
        """In any lane. While a budget is spent, only the high one can."""
        return any(lane.has_reported for lane in self.lanes.values())

    def unsent(self) -> int | None:
        counts = [lane.unsent() for lane in self.lanes.values()]
        return None if None in counts else sum(filter(None, counts))

    def behind(self) -> int | None:
        if not all(lane.is_started and lane.has_their_offer for lane in self.lanes.values()):
            return None
        return sum(lane.backfill.lacking() for lane in self.lanes.values())

    def problem(self) -> str | None:
        for lane in self.lanes.values():
            if full := lane.backfill.full_channels():
                return (
                    f"this node has no room on {', '.join(full):.300}, so the peer keeps the rest"
                )
            if lane.backfill.problem:
                return lane.backfill.problem
            if declined := [channel for channel in lane.declined if lane.sends(channel)]:
                return f"it is full on {', '.join(declined):.300}, or refuses it at present"
        return None

    def bookmark(self) -> Bookmark | None:
        return _bookmark(list(self.lanes.values()), self._grants)

    def high_bookmark(self, of_all: Bookmark | None) -> Bookmark | None:
        lane = self.lanes.get("high")
        if lane is None or (of_all and lane.backfill.position == of_all.position):
            return None
        return _bookmark([lane], self._high_grants)


def _bookmark(lanes: list[Lane], grants: int) -> Bookmark | None:
    start, position = lanes[0].their_start, min(lane.backfill.position for lane in lanes)
    if start is None or not position or not all(lane.has_reported for lane in lanes):
        return None
    witness = start.head if position <= start.head.seq else Cursor(position, start.epoch)
    return Bookmark(position, witness, grants)
