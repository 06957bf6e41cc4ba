"""A group while it is being formed.

Duplicates and overlap are judged here, against what is committed and what is already in the group.
A draft changes nothing outside itself, so a group that is revoked or abandoned leaves no trace, and
its numbers are free again. Nothing commits while there is one.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from msgspec.structs import replace

from ...model.batch import PLAIN, Batch, Change, Control, Entry, PeerRun, Stored
from ...model.id_digests import KEY_BYTES, Fingerprints, make_digest
from ...model.ranges import Inventory
from ...model.run import OpenRun
from ...model.stamps import next_stamp, stamped
from ...model.state import JournalState
from ...model.steps import Steps, parts
from .dedup import IdWindow
from .expectation import LastSeqs, note_last_seqs
from .imports import Imports

_FEW_IDS = 10
"""These take hardly longer than a pause would. The caller pauses between batches."""


class Draft:
    def __init__(
        self,
        state: JournalState,
        ids: IdWindow,
        epoch: int,
        name: str,
        arrival_ms: int,
        clock: Sequence[Control] = (),
    ) -> None:
        """`clock` goes before its first event."""
        self.state = state
        self.changes: list[Change] = []
        self.head = state.head
        self._epoch, self._name, self._arrival_ms = epoch, name, arrival_ms
        self._committed_ids, self._clock = ids, clock
        self.bytes: dict[str, int] = {}
        """Of each channel's payloads."""
        self._stamps: dict[str, int] = {}
        self._next_numbers: dict[str, int] = {}
        self._backfilled = Inventory()
        self._controls: dict[tuple[str, str], bytes | None] = {}
        self._ids: dict[bytes, int] = {}
        """The group's own digests, under both their key and their whole fingerprint."""
        self._last_seqs: LastSeqs = {}
        self._last_seqs_cover = 0

    @cached_property
    def imports(self) -> Imports:
        return Imports(self.state, self._committed_ids)

    def control(self, table: str, key: str) -> bytes | None:
        return self._controls.get((table, key), self.state.controls.get(table, {}).get(key))

    def controls(self, table: str) -> dict[str, bytes | None]:
        """What this group sets or removes in `table`."""
        return {key: value for (own, key), value in self._controls.items() if own == table}

    def set_control(self, control: Control) -> None:
        self._controls[control.table, control.key] = control.value
        self.changes.append(control)

    def last_seq(self, channel: str, subject: str | None) -> int:
        """Of this group's events on `channel` about `subject`, or about any. 0 if it has none."""
        for change in self.changes[self._last_seqs_cover :]:
            if isinstance(change, Stored):
                note_last_seqs(change, self._last_seqs)
        self._last_seqs_cover = len(self.changes)
        return self._last_seqs.get(channel, {}).get(subject, 0)

    def duplicates(
        self, prints: Fingerprints, generated: Mapping[bytes, int]
    ) -> Steps[dict[int, int]]:
        """For each event of a local publish whose id is taken: the `seq` of the original."""
        yield from self._committed_ids.file()
        originals: dict[int, int] = {}
        own: dict[bytes, int] = {}
        for part in parts(prints):
            for offset, fingerprint in part:
                key = fingerprint[:KEY_BYTES]
                if seq := own.get(key) or self._find(key) or generated.get(key):
                    originals[offset] = seq
                else:
                    own[key] = self.head + 1 + offset - len(originals)
            yield
        return originals

    def publish(self, channel: str, count: int, payload: bytes) -> Entry:
        """Numbers a local publish."""
        first = self._next_numbers.get(channel)
        if first is None:
            held = self.state.held.ranges(channel, self._epoch)
            first = held.bounds[-1] if held else 1
        self._next_numbers[channel] = first + count
        extras = stamped(stamp := next_stamp(self._highest(channel), self._arrival_ms))
        return self._add(
            Batch(channel, self._epoch, self._name, first, count, payload, PLAIN, extras), stamp
        )

    def backfill(self, batch: Batch) -> Entry | None:
        """Adds a peer's batch, unless it is held."""
        span = batch.span
        if self.state.held.has_any(*span) or self._backfilled.has_any(*span):
            return None
        if batch.origin_id == self._epoch:
            return None  # Only this broker numbers that origin.
        self._backfilled.add(*span)
        return self._add(batch, batch.stamp)

    def backfill_run(self, checked: PeerRun) -> Steps[None]:
        """Adds it whole if it can, and otherwise those of its batches that are not held."""
        held = checked.held
        is_ours = any(self._epoch in origins for origins in held.channels.values())
        if is_ours or held.overlaps(self.state.held) or held.overlaps(self._backfilled):
            for entry in OpenRun(checked.run).entries():
                self.backfill(entry.batch)
        else:
            self._backfilled.update(held)
            is_late = any(own <= self._highest(name) for name, own in checked.first_stamps.items())
            arrived = self._epoch, self._arrival_ms
            run = replace(checked.run, seq=self.head + 1, arrived=arrived, is_late=is_late)
            self._append(replace(checked, run=run), checked.count)
            for name, tally in checked.tallies.items():
                self._count(name, tally.bytes, tally.stamp)
        yield

    def hide_known(
        self, entry: Entry, prints: Fingerprints, originals: Mapping[bytes, int]
    ) -> Steps[Fingerprints]:
        """Hides a peer's events that were already delivered from elsewhere. Returns the others."""
        if not self._committed_ids.is_filed:
            yield from self._committed_ids.file()
        hidden, visible = [], []
        for part in parts(prints):
            for offset, fingerprint in part:
                if self._find(fingerprint) or fingerprint in originals:
                    hidden.append(offset)
                else:
                    visible.append((offset, fingerprint))
            if len(part) > _FEW_IDS:
                yield
        if hidden:
            entry.hidden = tuple(sorted([*entry.hidden, *hidden]))
        return visible

    def remember(self, entry: Entry, prints: Fingerprints, tokens: Collection[str]) -> Steps[None]:
        """`tokens` are those whose generated ids it gives again."""
        if prints and tokens and (control := self.imports.add(entry, tokens)):
            self.set_control(control)
        digests = []
        for part in parts(prints):
            for offset, fingerprint in part:
                self._ids[fingerprint] = self._ids[fingerprint[:KEY_BYTES]] = entry.seq + offset
                digests.append(make_digest(fingerprint, entry.seq + offset))
            if len(part) > _FEW_IDS:
                yield
        entry.id_digests = b"".join(digests)

    def _find(self, prefix: bytes) -> int | None:
        return self._committed_ids.find(prefix) or self._ids.get(prefix)

    def _add(self, batch: Batch, stamp: int) -> Entry:
        entry = Entry(self.head + 1, self._epoch, self._arrival_ms, batch)
        entry.is_late = not self._count(batch.channel, len(batch.payload), stamp) and stamp > 0
        self._append(entry, batch.count)
        return entry

    def _append(self, stored: Stored, count: int) -> None:
        if self._clock:
            self.changes += self._clock
            self._clock = ()
        self.changes.append(stored)
        self.head += count

    def _highest(self, channel: str) -> int:
        if stamp := self._stamps.get(channel):
            return stamp
        return tally.stamp if (tally := self.state.channels.get(channel)) else 0

    def _count(self, channel: str, size: int, stamp: int) -> bool:
        """Returns whether the stamp is the channel's highest so far."""
        self.bytes[channel] = self.bytes.get(channel, 0) + size
        if is_highest := stamp > self._highest(channel):
            self._stamps[channel] = stamp
        return is_highest
