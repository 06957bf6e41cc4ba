"""A channel as `tidelog channel list` shows it."""

from collections.abc import Iterator, Sequence

from msgspec import Struct, structs

from .batch import Tally
from .dropped import Gone, kept
from .filter import Filter
from .policies import Rule
from .taken import Claim

Reader = tuple[Filter, int]
"""Stands for the number of events that a filter selects after a place."""


class ChannelRow(Struct):
    name: str
    events: int
    bytes: int
    policy: Rule
    waiting: int = 0
    """Events that are spared because someone has not taken them."""
    waiting_for: dict[str, int] = {}
    dropped_untaken: int = 0


class Waiting:
    """Makes a row. What waits must be counted in the journal: answer `readers` with `fill`."""

    def __init__(
        self, name: str, tally: Tally, lost: Gone, rule: Rule, claims: Sequence[Claim]
    ) -> None:
        self.row = ChannelRow(name, *kept(tally, lost), rule, dropped_untaken=lost.untaken)
        self.readers: list[Reader] = []
        self._counted: list[Claim] = []
        for claim in claims:
            if claim.position <= (0 if lost.is_ragged else lost.reach):
                self._note(claim, self.row.events)
            elif claim.filter:
                filter = structs.replace(claim.filter, channel=name)
                self.readers += (filter, 0), (filter, claim.position)
                self._counted.append(claim)
            elif claim.position < tally.last:
                self.readers.append((Filter(name), claim.position))
                self._counted.append(claim)

    def fill(self, counts: Iterator[int]) -> None:
        for claim in self._counted:
            count = next(counts)
            # What its filter does not select, it never takes.
            self._note(claim, self.row.events - count + next(counts) if claim.filter else count)

    def _note(self, claim: Claim, events: int) -> None:
        if events > 0:
            self.row.waiting_for[claim.who] = events
            self.row.waiting = max(self.row.waiting, events)
