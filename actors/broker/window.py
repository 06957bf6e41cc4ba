"""The most recent entries, kept in memory so that readers who keep up never touch the disk."""

from bisect import bisect_right
from collections import deque
from operator import attrgetter

from ...model.batch import PeerRun, Stored
from ...model.dropped import Dropped
from ...model.paging import Pager, offer_block
from ...model.run import blocks_of
from ...model.steps import Steps

_ENTRY_BYTES, _NUMBER_BYTES = 850, 100
"""What Python's objects add."""
_ENTRIES_PER_PAGE = 2000


class Window:
    """Holds every entry after `reach`. A new broker's starts at the journal's head."""

    def __init__(self, reach: int, max_bytes: int, max_age_s: float, dropped: Dropped) -> None:
        self.reach, self._dropped = reach, dropped
        self._max_bytes, self._max_age_s = max_bytes, max_age_s
        self._entries: deque[Stored] = deque()
        self._added_at: deque[float] = deque()
        self._bytes = 0

    def add(self, entry: Stored, now: float) -> None:
        self._entries.append(entry)
        self._added_at.append(now)
        self._bytes += _size(entry)
        while self._bytes > self._max_bytes:
            self._drop()

    def expire(self, now: float, floor: int) -> None:
        while self._entries and (now - self._added_at[0] > self._max_age_s or self.reach < floor):
            self._drop()

    def _drop(self) -> None:
        entry = self._entries.popleft()
        self._added_at.popleft()
        self._bytes -= _size(entry)
        self.reach = entry.last

    def count_after(self, position: int) -> int:
        return len(self._entries) - bisect_right(self._entries, position, key=attrgetter("last"))

    def after(self, position: int) -> list[Stored]:
        """The first entries that end after `position`, which must be within reach."""
        entries = self._entries
        first = bisect_right(entries, position, key=attrgetter("last"))
        return [entries[at] for at in range(first, min(len(entries), first + _ENTRIES_PER_PAGE))]

    def fill(self, pager: Pager, until: int, takes_runs: bool) -> Steps[bool]:
        """Returns whether the page stops short of `until`."""
        entries = self.after(pager.position)
        wanted = bisect_right(entries, until, key=attrgetter("seq"))
        for block in blocks_of(entries[:wanted]):
            if (rest := self._dropped.rest_of(block)) is not block and isinstance(rest, list):
                rest = [own for own in rest if own.last > pager.position and own.seq <= until]
            if not (yield from offer_block(pager, rest, until, takes_runs)):
                return True
            if not isinstance(block, list):
                yield
        pager.position = until if wanted < _ENTRIES_PER_PAGE else min(entries[-1].last, until)
        return pager.position < until


def _size(entry: Stored) -> int:
    if isinstance(entry, PeerRun):  # Waking its readers expands it.
        return entry.size + _ENTRY_BYTES * (entry.count if entry.run.batches else 1)
    numbers = len(entry.left_out) + len(entry.hidden)
    return entry.batch.size + len(entry.id_digests) + _ENTRY_BYTES + numbers * _NUMBER_BYTES
