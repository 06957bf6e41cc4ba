"""A group while it is being formed.

Duplicates and overlap are judged here, against what is committed and what is already in the group.
A draft changes nothing outside itself, so a group that is revoked leaves no trace, and its numbers
are free again.
"""

from ...model.batch import Batch, Change, Control, Entry
from ...model.id_digests import KEY_BYTES, make_digest
from ...model.payload import Payload
from ...model.ranges import Inventory
from ...transport.messages.client import Publish
from .committed import Committed

Fingerprints = list[tuple[int, bytes]]


class Draft:
    def __init__(self, committed: Committed, epoch: int, name: str, arrival_ms: int) -> None:
        self.committed = committed
        self.changes: list[Change] = []
        self.head = committed.state.head
        self._epoch, self._name, self._arrival_ms = epoch, name, arrival_ms
        self._next_numbers: dict[str, int] = {}
        self._backfilled = Inventory()
        self._controls: dict[tuple[str, str], bytes | None] = {}
        self._ids: dict[bytes, int] = {}
        """The group's own digests, under both their key and their whole fingerprint."""

    def control(self, table: str, key: str) -> bytes | None:
        committed = self.committed.state.controls.get(table, {}).get(key)
        return self._controls.get((table, key), committed)

    def set_control(self, control: Control) -> None:
        self._controls[control.table, control.key] = control.value
        self.changes.append(control)

    def duplicates(self, prints: Fingerprints, generated: dict[bytes, int]) -> dict[int, int]:
        """For each event of a local publish whose id is taken: the `seq` of the original."""
        originals: dict[int, int] = {}
        own: dict[bytes, int] = {}
        for offset, fingerprint in prints:
            key = fingerprint[:KEY_BYTES]
            if seq := own.get(key) or self._find(key) or generated.get(key):
                originals[offset] = seq
            else:
                own[key] = self.head + 1 + offset - len(originals)
        return originals

    def publish(
        self, request: Publish, payload: Payload, prints: Fingerprints, left_out: dict[int, int]
    ) -> Entry:
        """Numbers a local publish. Its duplicates are cut out, so no peer ever sees them."""
        channel, count, encoded = request.channel, request.count, request.payload
        if left_out:
            kept = [offset for offset in range(count) if offset not in left_out]
            places = {offset: place for place, offset in enumerate(kept)}
            prints = [(places[offset], print) for offset, print in prints if offset in places]
            count, encoded = len(kept), payload.select(kept).encode()
        first = self._next_numbers.get(channel)
        if first is None:
            held = self.committed.state.held.ranges(channel, self._epoch)
            first = held.bounds[-1] if held else 1
        self._next_numbers[channel] = first + count
        entry = self._add(Batch(channel, self._epoch, self._name, first, count, encoded), prints)
        if left_out:
            entry.left_out = left_out
        return entry

    def backfill(self, batch: Batch, prints: Fingerprints) -> Entry | None:
        """Adds a peer's batch, unless it is held. Events already delivered from elsewhere hide."""
        span = batch.span
        if self.committed.state.held.has_any(*span) or self._backfilled.has_any(*span):
            return None
        if batch.origin_id == self._epoch:
            return None  # Only this broker numbers that origin.
        self._backfilled.add(*span)
        hidden = {offset for offset, fingerprint in prints if self._find(fingerprint)}
        entry = self._add(batch, [print for print in prints if print[0] not in hidden])
        if hidden:
            entry.hidden = tuple(sorted(hidden))
        return entry

    def _find(self, prefix: bytes) -> int | None:
        return self.committed.ids.find(prefix) or self._ids.get(prefix)

    def _add(self, batch: Batch, prints: Fingerprints) -> Entry:
        entry = Entry(self.head + 1, self._epoch, self._arrival_ms, batch)
        if prints:
            entry.id_digests = b"".join([make_digest(print, entry.seq + i) for i, print in prints])
            for offset, fingerprint in prints:
                self._ids[fingerprint] = self._ids[fingerprint[:KEY_BYTES]] = entry.seq + offset
        self.changes.append(entry)
        self.head += batch.count
        return entry
