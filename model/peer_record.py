"""What a node keeps in its journal about a peer, as a control record.

Without it a reconnect costs a full offer, the peer says what is spent, and nothing counts as taken.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Annotated, Self

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from .cursor import Cursor
from .exchange import Exchange
from .filter import matches_any
from .limits import MAX_NAME_LENGTH, MAX_NUMBER
from .policies import Policy, Priority, agreed_priority, priorities_in_use
from .terms import Terms

PEERS = "peers"
MOST_EXCEPTIONS = 1000
MOST_PROBLEMS, LONGEST_PROBLEM = 5, 300

_Count = Annotated[int, Meta(ge=0, le=MAX_NUMBER)]


class Condition(Struct, frozen=True, array_like=True):
    """What a node says of itself."""

    name: Annotated[str, Meta(max_length=MAX_NAME_LENGTH)] = ""
    problems: Annotated[
        tuple[Annotated[str, Meta(max_length=LONGEST_PROBLEM)], ...], Meta(max_length=MOST_PROBLEMS)
    ] = ()


class Bookmark(Struct, frozen=True, array_like=True):
    """This node holds, or has as a hole, all that the peer could send it up to `position`."""

    position: _Count
    witness: Cursor
    """At or after the position. A journal that has it is the one that the position is in."""
    grants: _Count
    """A checksum of the patterns that decided what the peer could send, and for one lane's
    bookmark of the priorities too."""


class Spending(Struct, frozen=True, array_like=True):
    """What a link's budgets have been charged, by the link's own clock."""

    clock_s: Annotated[float, Meta(ge=0, le=1e11)] = 0.0
    slots: Annotated[tuple[tuple[float, _Count, _Count], ...], Meta(max_length=1024)] = ()
    """A budget's period, the number of a slot of time, and the bytes in it."""


class MeterState(Struct, frozen=True, array_like=True):
    sent: int = 0
    received: int = 0
    spending: Spending = Spending()
    boot: bytes = b""
    uptime_s: float = 0.0


class Route(Struct, frozen=True, array_like=True):
    """Which channels a connection sent, and in which lanes."""

    our_send: tuple[str, ...] = ()
    their_receive: tuple[str, ...] = ()
    our_policies: tuple[Policy, ...] = ()
    their_policies: tuple[Policy, ...] = ()

    @property
    def receive(self) -> tuple[str, ...]:
        """What the peer takes. Until it has said, it may want anything."""
        return self.their_receive if self.our_send else ("*",)

    def lane_of(self, channel: str) -> Priority | None:
        if matches_any(self.our_send, channel) and matches_any(self.their_receive, channel):
            return agreed_priority(channel, self.our_policies, self.their_policies)
        return None


class Taken(Struct, frozen=True, array_like=True):
    """Up to which sequence number the peer has had each channel's events on its own disk."""

    route: Route = Route()
    lanes: dict[Priority, int] = {}
    channels: dict[str, int] = {}
    """Those that stand elsewhere than their lane."""
    events: int = 0
    """How many that are, of all that this node has held on the channels that it sends the peer."""

    def of(self, channel: str) -> int:
        if channel in self.channels:
            return self.channels[channel]
        lane = self.route.lane_of(channel)
        return self.lanes.get(lane, 0) if lane else 0

    def lowest(self) -> int:
        """A lane that has never reported has taken nothing."""
        in_use = priorities_in_use(self.route.our_policies + self.route.their_policies)
        return min([*(self.lanes.get(lane, 0) for lane in in_use), *self.channels.values()])

    def highest(self) -> int:
        return max([*self.lanes.values(), *self.channels.values()], default=0)

    def raised(self, lane: Priority, seq: int, stalled: Collection[str], stalled_seq: int) -> Self:
        """The peer has come to `seq` in a lane, and on the `stalled` channels to `stalled_seq`."""
        top, channels = max(seq, self.lanes.get(lane, 0)), dict[str, int]()
        for name, own in self.channels.items():
            if self.route.lane_of(name) != lane or (own := max(own, seq)) != top:
                channels[name] = own
        channels |= {name: max(self.of(name), stalled_seq) for name in stalled}
        return replace(self, lanes=self.lanes | {lane: top}, channels=channels)

    def placed(self, seqs: dict[str, int]) -> Self:
        """These channels stand exactly there. Too many exceptions lower their lanes instead."""
        lanes, channels = self.lanes, self.channels | seqs
        if len(channels) > MOST_EXCEPTIONS:
            lowest = min(channels.values())
            lanes, channels = {lane: min(seq, lowest) for lane, seq in lanes.items()}, {}
        return replace(self, lanes=lanes, channels=channels)

    def rerouted(self, route: Route, channels: Iterable[str]) -> Self:
        """`channels` are all that have ever had an event."""
        seqs = {name: self.of(name) for name in channels} if self.lanes else {}
        in_lane = {name: route.lane_of(name) for name in seqs}
        counts = Counter((lane, seqs[name]) for name, lane in in_lane.items() if lane)
        lanes = dict(reversed([pair for pair, _ in counts.most_common()]))
        others = {
            n: seqs[n] for n, lane in in_lane.items() if seqs[n] != (lanes[lane] if lane else 0)
        }
        return replace(self, route=route, lanes=lanes, channels={}).placed(others)


class PeerRecord(Struct, frozen=True, array_like=True):
    key: str
    position: int = 0
    """The lowest of `taken`. Release 1 had only this, which does not say of which channels."""
    audited: int = 0
    """Retention has been checked against what is taken up to this sequence number."""
    last_seen: float | None = None
    bookmark: Bookmark | None = None
    their_terms: Terms = Terms()
    meter: MeterState = MeterState()
    taken: Taken = Taken()
    condition: Condition = Condition()
    exchange: Exchange = Exchange()
    high_bookmark: Bookmark | None = None
    """Of the high lane alone, if that is ahead. No budget holds back what it would offer again."""

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)


def decode_peer_records(encoded: dict[str, bytes]) -> dict[str, PeerRecord]:
    """One that cannot be read counts as absent."""
    records = {}
    for name, record in encoded.items():
        with suppress(msgspec.DecodeError):
            records[name] = msgspec.msgpack.decode(record, type=PeerRecord)
    return records
