"""What a lane held when it started, until that has been offered.

An offer that is cut is lost, and one of many channels and origins can outlast every connection. So
on a fragile link it is made a stretch of the journal at a time, each longer than the last, and the
peer's bookmark moves on after each.
"""

from dataclasses import dataclass
from itertools import islice

from ...model.peer_record import Bookmark
from ...model.ranges import Inventory
from ...transport.messages.internal.reader import FindSpans

FIRST_SPANS = 16
_GROWTH = 4
_OTHER_ORIGINS = 16


def has_more_spans(inventory: Inventory, count: int) -> bool:
    return any(islice(inventory, count, None))


def since_the_last_of(older: Inventory, spans: Inventory) -> Inventory:
    """The spans that come after all that their origins have in `older`."""
    return Inventory.of(
        span
        for span in spans
        if not ((own := older.ranges(*span[:2])) and own.bounds[-1] > span[2])
    )


def worth_naming(superseded: Inventory, offered: Inventory) -> Inventory:
    """Every restart of a writer leaves a superseded span behind for ever. So that naming them costs
    no more with age, an offer names those of its own origins, and of a few of the newest others."""
    named = Inventory()
    for channel, own in offered.channels.items():
        origins = superseded.channels.get(channel, {})
        first = len(origins) - _OTHER_ORIGINS - 2 * len(own)
        for rank, (id, ranges) in enumerate(origins.items()):
            for start, stop in ranges if id in own or rank >= first else ():
                named.add(channel, id, start, stop)
    return named


@dataclass(slots=True)
class FirstOffer:
    channels: list[str]
    """Those whose events have all expired too, or a bookmark could hide that."""
    rest: Inventory
    """What neither side has offered yet."""
    position: int
    until: int
    most_spans: int | None
    """In the next stretch. None if that is all there is up to `until`."""
    stretch: Inventory | None = None
    """The one up to `position`, until it is in a notice."""
    is_due: bool = False
    """The peer has what it could get of the last stretch."""

    def search(self, bookmark: Bookmark | None) -> FindSpans:
        after, witness = (
            (bookmark.position, bookmark.witness) if bookmark else (self.position, None)
        )
        return FindSpans(self.channels, after, self.until, witness, self.most_spans)

    def cut(self, spans: Inventory, position: int) -> None:
        assert self.most_spans
        self.stretch, self.position = spans.shared_with(self.rest), position
        self.rest.subtract(self.stretch)
        self.most_spans *= _GROWTH
