"""What has been dropped from files that are still there.

A dropped event is hidden from readers and peers at once, and packing gives its space back later.
Whole files that retention removes are counted by their summaries instead. `gone` joins the two.
"""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from .batch import Entry, Tally
from .ranges import Inventory
from .run import Block
from .state import JournalState
from .steps import parts


class Gone(Struct, array_like=True, gc=False):
    """What one channel has lost so far."""

    last: int = 0
    """The last sequence number that expired. One that was superseded does not count."""
    events: int = 0
    bytes: int = 0
    arrival_ms: int = 0
    """The latest among those that expired."""
    reach: int = 0
    """The last sequence number that went, for any reason."""
    is_ragged: bool = False
    """Some events before `reach` may have been kept."""
    serial: int = 0
    """Of the drop that last moved `last`."""
    untaken: int = 0
    """How many expired before any peer or consumer had taken them."""
    inherited_bytes: int = 0
    """Of events from release 1, which did not count them. They are counted as they are packed."""


class Dropped(Struct, array_like=True):
    """All that was dropped so far, or one drop: its events, and its channels' new totals."""

    serial: int = 0
    """How many drops there have been."""
    channels: dict[str, Gone] = {}
    held: Inventory = msgspec.field(default_factory=Inventory)
    superseded: Inventory = msgspec.field(default_factory=Inventory)
    """A part of `held`."""

    def merge(self, later: "Dropped") -> None:
        self.serial = max(self.serial, later.serial)
        self.channels.update(later.channels)
        self.held.update(later.held)
        self.superseded.update(later.superseded)

    def pages(self) -> Iterator["Dropped"]:
        """Cursors expire before their events are hidden. Only the last page has the serial."""
        serial = self.serial
        for names in parts(list(self.channels)):
            yield Dropped(channels={name: self.channels[name] for name in names})
        yield from (Dropped(superseded=page) for page in self.superseded.pages())
        yield from (Dropped(held=page) for page in self.held.pages())
        yield Dropped(serial)

    def hides(self, entry: Entry) -> bool:
        return self.held.has_any(*entry.batch.span)

    def rest_of(self, block: Block) -> Block:
        """A run stays one unless it has a dropped event."""
        if not self.held:
            return block
        if not isinstance(block, list):
            channels = set(block.labels.channel) if block.is_table else block.held().channels
            reach = max(self.channels.get(name, _NOTHING).reach for name in channels)
            if reach < block.run.seq or not block.held().overlaps(self.held):
                return block
            block = block.entries() if block.held().minus(self.held) else []
        return [entry for entry in block if not self.hides(entry)]


_NOTHING, _EMPTY = Gone(), Tally()


def gone(channel: str, removed: JournalState, dropped: Dropped) -> Gone:
    """A copy. Each of the two counts from the channel's start, so the further one holds.

    A file with an event of a ragged channel is removed only once that event has been dropped.
    """
    own = msgspec.structs.replace(dropped.channels.get(channel, _NOTHING))
    tally = removed.channels.get(channel, _EMPTY)
    if tally.last > own.reach and not own.is_ragged:
        own.last = own.reach = tally.last
        own.events, own.bytes, own.arrival_ms = tally.events, tally.bytes, tally.arrival_ms
    return own


def kept(tally: Tally, lost: Gone) -> tuple[int, int]:
    """A channel's events, and their bytes as published."""
    events = max(0, tally.events - lost.events)
    return events, max(0, tally.bytes + lost.inherited_bytes - lost.bytes) if events else 0
