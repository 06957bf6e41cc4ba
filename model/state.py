"""Everything that follows from a journal's records. A checkpoint is one of these."""

from bisect import bisect_right
from operator import itemgetter
from typing import assert_never

import msgspec
from msgspec import Struct

from .batch import Change, Control, Entry, Gap, Holes
from .cursor import Cursor
from .errors import InvalidCursorError
from .filter import Filter
from .ranges import Inventory


class End(Struct, frozen=True, order=True, array_like=True, gc=False):
    """Where a run of whole groups ends on disk."""

    segment: int
    offset: int


class Tally(Struct, array_like=True, gc=False):
    last: int = 0
    """The channel's last sequence number."""
    events: int = 0
    """How many events it has delivered, those that retention removed included."""


class JournalState(Struct, tag=0, array_like=True):
    head: int = 0
    epochs: list[tuple[int, int]] = []
    """For each epoch that wrote an event: its first sequence number, and the epoch."""
    channels: dict[str, Tally] = {}
    held: Inventory = msgspec.field(default_factory=Inventory)
    """Every event that this journal has held. Retention takes nothing out of it."""
    holes: Inventory = msgspec.field(default_factory=Inventory)
    gaps: list[Gap] = []
    controls: dict[str, dict[str, bytes]] = {}
    id_digest_bytes: int = 0

    def apply(self, change: Change) -> None:
        if isinstance(change, Entry):
            self._append(change)
        elif isinstance(change, Control):
            table = self.controls.setdefault(change.table, {})
            if change.value is None:
                table.pop(change.key, None)
            else:
                table[change.key] = change.value
        elif isinstance(change, Holes):
            self.holes.update(change.missing.minus(self.held))
        elif isinstance(change, Gap):
            self.gaps.append(change)
            self.head = change.last
        else:
            assert_never(change)

    def _append(self, entry: Entry) -> None:
        batch = entry.batch
        if not self.epochs or self.epochs[-1][1] != entry.epoch:
            self.epochs.append((entry.seq, entry.epoch))
        tally = self.channels.get(batch.channel)
        if tally is None:
            tally = self.channels[batch.channel] = Tally()
        self.head = tally.last = entry.seq + batch.count - 1
        tally.events += batch.count - len(entry.hidden)
        self.id_digest_bytes += len(entry.id_digests)
        self.held.add(*batch.span)
        if self.holes.channels:
            self.holes.discard(*batch.span)

    def copy(self) -> "JournalState":
        return msgspec.msgpack.decode(msgspec.msgpack.encode(self), type=JournalState)

    def repairs(self) -> int:
        return max((gap.repair for gap in self.gaps), default=0)

    def last_seq(self, filter: Filter) -> int:
        """The last sequence number in any of the filter's channels."""
        names = self.channels if "*" in filter.channel else self.channels.keys() & {filter.channel}
        return max((self.channels[name].last for name in names if filter.covers(name)), default=0)

    def cursor(self, seq: int) -> Cursor:
        index = bisect_right(self.epochs, seq, key=itemgetter(0))
        return Cursor(seq, self.epochs[index - 1][1] if index else 0)

    def knows(self, cursor: Cursor) -> bool:
        """Whether `cursor` is a place in this history."""
        return 0 <= cursor.seq <= self.head and self.cursor(cursor.seq) == cursor

    def resolve(self, text: str) -> int:
        """The sequence number of a cursor from this history."""
        cursor = Cursor.parse(text)
        # The epochs of a gap may have been lost with it.
        if self.knows(cursor) or any(gap.first <= cursor.seq <= gap.last for gap in self.gaps):
            return cursor.seq
        lasts = [first - 1 for first, _ in self.epochs[1:]] + [self.head]
        for (_, epoch), last in zip(self.epochs, lasts, strict=False):
            if epoch == cursor.epoch and last < cursor.seq:
                valid = str(Cursor(last, epoch))
                raise InvalidCursorError(
                    f"cursor {text} is from a part of this node's history that a restore erased. "
                    f"Resume after {valid}, the last event that both histories share.",
                    valid,
                )
        raise InvalidCursorError(
            f"cursor {text} is from another node, or from a history that a restore erased. "
            'Start again from "0", or from a cursor that this node gave.'
        )
