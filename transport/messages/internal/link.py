"""Between the broker and the peer link."""

from collections.abc import Sequence
from typing import Self

import msgspec

from ....model.batch import Batch, Control, Fetched, PeerRun
from ....model.cursor import Cursor
from ....model.dropped import Dropped
from ....model.ranges import Inventory
from ....model.state import JournalState
from ..client import Message


class Follow(Message, tag=61):
    """Asks for a `Feed`: right now, or once there is news."""

    wait: bool
    settle: bool = False
    """First drops all that is due, so that it is not offered."""


class Past(msgspec.Struct, array_like=True):
    """How a link finds the journal."""

    peers: dict[str, bytes] = {}
    """What was last recorded about each."""
    head: Cursor = Cursor(0, 0)
    epoch: int = 0
    """This broker's, and so the origin of what is published here from now on."""


class Feed(Message, tag=62):
    """What was committed since the last feed. A link's first feed has everything.

    A large one comes in pages, and means nothing until the last of them.
    """

    head: int
    held: Inventory = msgspec.field(default_factory=Inventory)
    holes: Inventory = msgspec.field(default_factory=Inventory)
    removed: JournalState | None = None
    """What retention has removed since."""
    past: Past | None = None
    """In the first feed."""
    more: bool = False
    dropped: Dropped | None = None
    superseded: Inventory | None = None
    """What a peer has named as such, and this node has not held."""
    names: dict[int, str] = {}
    """Of origins."""
    is_full: dict[str, bool] = {}
    """Channels that have begun or ceased to take no events."""
    declined: list[str] = []
    """In the answer to a `Store`: the channels of which it did not take all."""


class Store(Message, tag=63):
    """Answered, once it has committed, with a `Feed`."""

    batches: list[Batch]
    holes: Inventory = msgspec.field(default_factory=Inventory)
    controls: list[Control] = []
    runs: dict[int, PeerRun] = {}
    """By their places among all that was fetched. One list cannot hold both kinds."""
    superseded: Inventory = msgspec.field(default_factory=Inventory)
    names: dict[int, str] = {}

    @classmethod
    def of(cls, fetched: Sequence[Fetched]) -> Self:
        runs = {at: one for at, one in enumerate(fetched) if isinstance(one, PeerRun)}
        return cls([one for one in fetched if isinstance(one, Batch)], runs=runs)

    def fetched(self) -> list[Fetched]:
        fetched: list[Fetched] = [*self.batches]
        for at, run in self.runs.items():
            fetched.insert(at, run)
        return fetched


class PageTaken(Message, tag=74):
    """The link has read an `Events`, so those bytes no longer wait in the socket between them."""

    size: int


LinkMessage = Follow | Feed | Store | PageTaken
