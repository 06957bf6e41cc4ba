"""What two nodes say to each other. Both sides speak the same messages, whichever dialled.

Release 1 has the fields up to the first that says otherwise. The rest mean something only if both
sides listed `lanes`.
"""

import msgspec
from msgspec import Struct

from ...model.cursor import Cursor
from ...model.dropped import Dropped
from ...model.paging import NO_ITEMS
from ...model.peer_record import Bookmark, Condition, Spending
from ...model.ranges import Inventory
from ...model.terms import Terms
from .client import Count, Message


class Opening(Struct, array_like=True):
    terms: Terms = Terms()
    spending: Spending = Spending()
    bookmark: Bookmark | None = None
    is_only_source: bool = False
    """The sender has no other peer for these channels, so relayed events are pushed too."""
    is_fragile: bool = False
    """The last connection ended too soon, so first offers are made a stretch at a time."""
    condition: Condition = Condition()
    high_bookmark: Bookmark | None = None


class Greet(Message, tag=30):
    version: str
    instance: int
    """Drawn when a node starts, so that two nodes with one key can be told apart."""
    send: tuple[str, ...]
    receive: tuple[str, ...]
    features: tuple[str, ...] = ()
    """Not in release 1."""
    opening: Opening | None = None


class Superseded(Struct, array_like=True):
    """Events that are not served, and are no hole once the receiver has come to `head`."""

    spans: Inventory
    head: Count


class Declined(Struct, array_like=True):
    """What the sender of a notice does not ask for at present, though it lacks it."""

    firsts: Inventory
    """The first event of each channel and origin."""
    passed: Count
    """Its position, but for these channels."""


class Batches(Message, tag=33):
    """A page."""

    batches: bytes
    position: Count
    truncated: bool
    runs: bytes = NO_ITEMS
    """Not in release 1. Their batches come before the others."""
    between: list[tuple[Count, str, int, Count, Count]] = []
    """In a push: each span that is only offered, after how many of the batches it stands."""
    expired: Inventory | None = None
    """Wanted, and passed over since retention took it. The last page of an ask tells that too."""
    superseded: Superseded | None = None
    names: dict[int, str] = {}
    """Of the origins in `expired`."""

    def name_dropped(self, wanted: Inventory, dropped: Dropped, head: int) -> None:
        if dropped.held and (missed := wanted.shared_with(dropped.held)):
            superseded = missed.shared_with(dropped.superseded)
            self.superseded = Superseded(superseded, head) if superseded else None
            self.expired = missed.minus(superseded) or None


class Start(Struct, array_like=True):
    position: Count
    """What lies up to here is not offered, because the receiver's bookmark covers it."""
    head: Cursor
    epoch: int
    """Of every event after `head`."""


class Notice(Message, tag=31):
    """What changed in a lane since the last notice. To release 1, an empty one is a ping."""

    head: Count
    """With this notice, the sender has offered all that it holds up to this place."""
    position: Count
    """The sender holds all that the receiver offered up to this place in the receiver's journal."""
    seen: Count | None
    """How many events the sender has been offered, once it has had a notice..."""
    lacking: Count
    """...and how many of those it still lacks."""
    offered: Inventory = msgspec.field(default_factory=Inventory)
    gone: Inventory = msgspec.field(default_factory=Inventory)
    """Events that the sender knows of, and cannot serve."""
    flush: Count = 0
    """Asks for a notice that covers all that the receiver has committed by now."""
    flushed: Count = 0
    push: Batches | None = None
    """Not in release 1. The answer to the standing ask: an offer with its batches."""
    start: Start | None = None
    """In a lane's first notice."""
    wants_all: bool = False
    """With a flush: offer all on the channels that flow one way, whatever the bookmark said."""
    is_stretch: bool = False
    """More of the first offer follows, once the receiver has this much."""
    superseded: Superseded | None = None
    names: dict[int, str] = {}
    """Of the origins in `gone`."""
    declined: Declined | None = None
    """In every notice, for as long as it holds."""
    wants_holes: bool = False
    """With a flush: say `holes` in each notice, until one has caught up with this one."""
    holes: dict[str, Count] | None = None
    """How many events the sender has as holes, on the channels with the most."""


class Crossing(Message, tag=86):
    """Answers an ask with a page whose bytes follow in parts."""

    position: Count
    truncated: bool
    digest: bytes
    skipped: Count
    """The parts start after this many bytes, which the receiver has."""


class Ask(Message, tag=32):
    """Asks for the `wanted` batches that lie between two places in the responder's journal."""

    wanted: Inventory
    after: Count
    until: Count
    max_bytes: Count
    goes_on: bool = False
    """Not in release 1. `wanted` is empty, and stands for that of the lane's last ask."""
    begun: Crossing | None = None
    """A page that a cut interrupted, with as much `skipped` as has arrived."""


class Bye(Message, tag=34):
    reason: str


class NewCondition(Message, tag=120):
    """Not in release 1. It replaces the one in the sender's `Opening`."""

    condition: Condition


PeerMessage = Greet | Notice | Ask | Batches | Crossing | Bye | NewCondition
