"""Everything that follows from a journal's records. A summary of some of them is one too."""

from bisect import bisect_right
from collections.abc import Iterator
from operator import itemgetter
from typing import assert_never

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from .batch import Change, Control, Entry, Gap, Holes, PeerRun, Tally
from .cursor import Cursor
from .errors import InvalidCursorError
from .ranges import Inventory
from .steps import STEP_BYTES, parts


class End(Struct, frozen=True, order=True, array_like=True, gc=False):
    """Where a run of whole groups ends on disk."""

    segment: int
    offset: int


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
    names: dict[int, str] = {}
    """Of origins."""
    superseded: Inventory = msgspec.field(default_factory=Inventory)
    """What a peer has named as such, and this node has not held."""

    def apply(self, change: Change) -> None:
        if isinstance(change, Entry):
            self._append(change)
        elif isinstance(change, PeerRun):
            self.absorb(_summary_of(change))
        elif isinstance(change, Control):
            table = self.controls.setdefault(change.table, {})
            if change.value is None:
                table.pop(change.key, None)
            else:
                table[change.key] = change.value
        elif isinstance(change, Holes):
            self.names |= change.names
            self._lack(change.missing, change.superseded)
        elif isinstance(change, Gap):
            self.gaps.append(change)
            self.head = change.last
        else:
            assert_never(change)

    def _lack(self, missing: Inventory, superseded: Inventory) -> None:
        self.superseded.update(superseded.minus(self.held))
        self.holes.subtract(superseded)
        self.holes.update(missing.minus(self.held).minus(self.superseded))

    def _append(self, entry: Entry) -> None:
        batch = entry.batch
        if not self.epochs or self.epochs[-1][1] != entry.epoch:
            self.epochs.append((entry.seq, entry.epoch))
        tally = self.channels.get(batch.channel)
        if tally is None:
            tally = self.channels[batch.channel] = Tally()
        self.head = tally.last = entry.seq + batch.count - 1
        tally.events += batch.count - len(entry.hidden)
        tally.bytes += len(batch.payload)
        tally.stamp, tally.arrival_ms = max(tally.stamp, batch.stamp), entry.arrival_ms
        self.id_digest_bytes += len(entry.id_digests)
        self.names[batch.origin_id] = batch.origin_name
        self.held.add(*batch.span)
        if self.holes.channels or self.superseded.channels:
            self.holes.discard(*batch.span)
            self.superseded.discard(*batch.span)

    def note(self, change: Change) -> None:
        """Like `apply`, for a summary: it keeps a removed control, as an empty one."""
        if isinstance(change, Control):
            self.controls.setdefault(change.table, {})[change.key] = change.value or b""
        else:
            self.apply(change)

    def absorb(self, summary: "JournalState") -> None:
        """Has the effect of applying the changes that `summary` noted."""
        self.head = max(self.head, summary.head)
        self.id_digest_bytes += summary.id_digest_bytes
        for first, epoch in summary.epochs:
            if not self.epochs or self.epochs[-1][1] != epoch:
                self.epochs.append((first, epoch))
        for name, tally in summary.channels.items():
            before = self.channels.get(name) or Tally()
            totals = tally.events + before.events, tally.bytes + before.bytes
            stamp = max(tally.stamp, before.stamp)
            self.channels[name] = Tally(tally.last, *totals, stamp, tally.arrival_ms)
        self.names |= summary.names
        self.held.update(summary.held)
        self.holes.subtract(summary.held)
        self.superseded.subtract(summary.held)
        self._lack(summary.holes, summary.superseded)
        self.gaps += summary.gaps
        for name, records in summary.controls.items():
            table = self.controls.setdefault(name, {})
            for key, record in records.items():
                if record:
                    table[key] = record
                else:
                    table.pop(key, None)

    def contents(self) -> "JournalState":
        """The part that is about stored events, which is all that matters once they are removed."""
        return JournalState(
            self.head, [], self.channels, self.held, id_digest_bytes=self.id_digest_bytes
        )

    def copy(self) -> "JournalState":
        return msgspec.msgpack.decode(msgspec.msgpack.encode(self), type=JournalState)

    def repairs(self) -> int:
        return max((gap.repair for gap in self.gaps), default=0)

    def after(self, floor: int) -> "JournalState":
        """For a state of what retention removed: what is news to someone who knew it at `floor`."""
        channels = {name: tally for name, tally in self.channels.items() if tally.last > floor}
        held = {name: own for name, own in self.held.channels.items() if name in channels}
        news = Inventory(held) if floor else self.held
        return JournalState(self.head, [], channels, news, id_digest_bytes=self.id_digest_bytes)

    def pages(self) -> Iterator["JournalState"]:
        """Parts of a bounded size, which `merge` puts together. Only the last has the head."""
        for epochs in parts(self.epochs):
            yield JournalState(epochs=list(epochs))
        for names in parts(list(self.channels)):
            yield JournalState(channels={name: self.channels[name] for name in names})
        yield from (JournalState(held=page) for page in self.held.pages())
        yield from (JournalState(holes=page) for page in self.holes.pages())
        yield from (JournalState(superseded=page) for page in self.superseded.pages())
        for origins in parts(list(self.names)):
            yield JournalState(names={origin: self.names[origin] for origin in origins})
        for table, records in self.controls.items():
            page, size = {}, 0
            for key, record in records.items():
                page[key], size = record, size + len(key) + len(record)
                if size > STEP_BYTES:
                    yield JournalState(controls={table: page})
                    page, size = {}, 0
            yield JournalState(controls={table: page})
        yield JournalState(self.head, gaps=self.gaps, id_digest_bytes=self.id_digest_bytes)

    def merge(self, page: "JournalState") -> None:
        """Heads, channels and held events only grow, so their pages may come late, or twice."""
        self.head = max(self.head, page.head)
        self.id_digest_bytes = max(self.id_digest_bytes, page.id_digest_bytes)
        self.epochs += page.epochs
        self.gaps += page.gaps
        for name, tally in page.channels.items():
            if tally.last >= self.channels.get(name, tally).last:
                self.channels[name] = tally
        self.held.update(page.held)
        self.holes.update(page.holes)
        self.superseded.update(page.superseded)
        self.names |= page.names
        for table, records in page.controls.items():
            self.controls.setdefault(table, {}).update(records)

    def cursor(self, seq: int) -> Cursor:
        if self.epochs and seq >= self.epochs[-1][0]:
            return Cursor(seq, self.epochs[-1][1])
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


def _summary_of(stored: PeerRun) -> JournalState:
    channels = {
        name: replace(tally, last=stored.seq + tally.last, arrival_ms=stored.arrival_ms)
        for name, tally in stored.tallies.items()
    }
    epochs = [(stored.seq, stored.epoch)]
    return JournalState(stored.last, epochs, channels, stored.held, names=stored.names)
