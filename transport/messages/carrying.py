"""What a parcel holds, and what `sync --via` and the peer link say to each other about one.

A parcel is a cover and then pages. The command seals and moves bytes, and the link decides what
they mean. It remembers nothing between two requests, so each is safe to repeat. Whatever grows with
the node is encoded, since the broker only passes it on.
"""

from typing import Annotated

from msgspec import Meta, Struct

from ...model.exchange import FileId, Lineage
from ...model.limits import MAX_PATTERNS
from ...model.peer_record import Condition
from ...model.policies import Priority
from ...model.ranges import Inventory
from ...model.terms import Terms
from .client import Count, Message


class Cover(Struct, array_like=True):
    """Of one parcel. It is also the receipt for all that came the other way."""

    lineage: Lineage
    """It ends with this parcel."""
    echo: FileId | None
    receive: Annotated[tuple[str, ...], Meta(max_length=MAX_PATTERNS)]
    terms: Terms
    condition: Condition
    held: Inventory
    """All that the sender has had, on the channels of `receive`."""
    enclosed: Inventory
    """What the pages hold, if they all fitted."""
    assumed: Inventory
    """Left out, since the receiver is thought to have it."""
    gone: Inventory
    """Known of, and cannot be sent."""
    superseded: Inventory
    names: dict[int, str]
    """Of the origins in `assumed` and `gone`."""

    def __post_init__(self) -> None:
        if not self.lineage:
            raise ValueError("it has no lineage")


class _ForPeer(Message):
    name: str
    key: str


# Taking a parcel in


class OpenParcel(_ForPeer, tag=130):
    cover: bytes


class ParcelOpened(Message, tag=131):
    lacking: int
    """How many of the enclosed events are new here."""
    missed: int
    """How many were assumed, and are not here."""
    gone: int
    """How many are not here, and no longer there."""


class StorePage(_ForPeer, tag=132):
    page: bytes
    refused: list[str]
    """The channels on which an earlier page was not taken whole. Order forbids taking more."""


class PageStored(Message, tag=133):
    events: int
    faults: dict[str, str]
    """By channel."""
    full: list[str]


class CloseParcel(_ForPeer, tag=134):
    """After as many of its pages as could be read."""

    cover: bytes
    refused: list[str]


class ParcelClosed(Message, tag=135):
    lacking: int
    """As at the opening, but for the refused channels."""
    shown: bytes | None
    """What it shows the peer to have, for `PlanParcel`. None if a later one has been read."""


# Making one


class Shown(Struct, array_like=True):
    held: Inventory
    is_complete: bool


class PlanParcel(_ForPeer, tag=136):
    shown: bytes | None
    earlier: list[bytes]
    """The covers of our parcels for this peer that are still in the folder."""


class Load(Struct, array_like=True):
    """The part of a parcel that has one priority."""

    priority: Priority
    wanted: bytes
    events: int
    until: int


class ParcelPlanned(Message, tag=137):
    cover: bytes
    loads: list[Load]
    replaces: list[bool]
    """For each earlier parcel. One stays if it has events that this node can no longer send."""


class ReadPage(_ForPeer, tag=138):
    load: Load
    after: Count
    max_bytes: Count
    takes_runs: bool
    """A stored run goes whole, whatever `max_bytes` is."""


class PageRead(Message, tag=139):
    page: bytes
    events: int
    position: int
    truncated: bool


CarryRequest = OpenParcel | StorePage | CloseParcel | PlanParcel | ReadPage
CarryReply = ParcelOpened | PageStored | ParcelClosed | ParcelPlanned | PageRead
