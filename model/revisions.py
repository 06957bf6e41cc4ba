"""Which event is each subject's latest.

Of stamped events it is the one with the highest stamp, and the origin breaks a tie. That is the
same on every node. An event of release 1 has no stamp, and is the latest if it came after that one.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import cycle
from math import inf
from typing import NamedTuple

from .batch import Entry
from .columns import labels_of
from .errors import TooLargeError
from .limits import MAX_SUBJECTS
from .run import Block, OpenRun

_Key = tuple[str, str]
"""A channel and a subject."""


class Revision(NamedTuple):
    stamp: int
    origin_id: int
    seq: int
    batch: int
    """The first sequence number of its batch."""


def lasts_in(entry: Entry) -> dict[str | None, int]:
    """The last event of each subject. Hidden ones count, or nodes that hide others would differ."""
    subjects = labels_of(entry.batch).subject
    return dict(zip(subjects, range(entry.last + 1 - len(subjects), entry.last + 1), strict=True))


class Revisions:
    """Is shown a journal's blocks in order."""

    def __init__(self, covers: Callable[[str], bool]) -> None:
        self.through = 0
        self.fallen: list[int] | None = None
        """If a list: the stamped batches that were some subject's latest, and are no longer."""
        self.first_to_beat_a_later: float = inf
        """Once this event has expired, one that it beat may be the latest that is kept."""
        self._covers = covers
        self._stamped: dict[_Key, Revision] = {}
        self._unstamped: dict[_Key, int] = {}
        self._delivered: dict[_Key, Revision] = {}
        """What a hidden latest beat. It is still needed, since other reads skip the latest."""
        self._subjects_won = Counter[int]()
        self._latest: set[int] = set()
        self._order: list[int] = []
        """All of `_latest`, rising, and some that have left it."""

    def __len__(self) -> int:
        return len(self._latest)

    def __contains__(self, seq: object) -> bool:
        return seq in self._latest

    def after(self, seq: int) -> int | None:
        order = self._order
        rest = (order[at] for at in range(bisect_right(order, seq), len(order)))
        return next((own for own in rest if own in self._latest), None)

    def is_needed(self, entry: Entry) -> bool:
        if entry.batch.stamp:
            return entry.seq in self._subjects_won
        return not self._latest.isdisjoint(lasts_in(entry).values())

    def add(self, block: Block, until: int) -> None:
        """Raises `TooLargeError`. What has been added already is passed over."""
        if not isinstance(block, list):
            run = block.run
            if self.through < run.seq and run.last <= until and _is_in_order(block):
                for key, revision in _lasts_in_table(block):
                    self.enter(key, revision)
                self.through = run.last
                return
            block = block.entries()
        for entry in block:
            if self.through < entry.seq <= until:
                self.add_entry(entry)

    def add_entry(self, entry: Entry) -> None:
        batch = entry.batch
        if self._covers(batch.channel):
            stamp, hidden = batch.stamp, set(entry.hidden)
            for subject, seq in sorted(lasts_in(entry).items(), key=lambda item: item[1]):
                revision = Revision(stamp, batch.origin_id, seq, entry.seq)
                self.enter((batch.channel, subject), revision, seq - entry.seq in hidden)
        self.through = entry.last

    def enter(
        self, given: tuple[str, str | None], revision: Revision, is_hidden: bool = False
    ) -> None:
        channel, subject = given
        if subject is None or not self._covers(channel):
            return
        key, best = (channel, subject), self._stamped.get((channel, subject))
        if revision.stamp and best and revision < best:
            self.first_to_beat_a_later = min(self.first_to_beat_a_later, best.seq)
            return
        if len(self._latest) >= MAX_SUBJECTS and not (best or key in self._unstamped):
            raise TooLargeError(f"{channel} has more than {MAX_SUBJECTS:,} subjects.")
        self._latest.discard(self._unstamped.pop(key, best.seq if best else 0))
        self._latest.add(revision.seq)
        self._order.append(revision.seq)
        if len(self._order) > 2 * len(self._latest) + 100:
            self._order = sorted(self._latest)
        if not revision.stamp:
            self._unstamped[key] = revision.seq
            return
        self._stamped[key] = revision
        self._subjects_won[revision.batch] += 1
        if best and is_hidden and key not in self._delivered:
            self._delivered[key] = best
        elif best:
            self._lose(best)
        if not is_hidden and key in self._delivered:
            self._lose(self._delivered.pop(key))

    def _lose(self, revision: Revision) -> None:
        self._subjects_won[revision.batch] -= 1
        if not self._subjects_won[revision.batch]:
            del self._subjects_won[revision.batch]
            if self.fallen is not None:
                self.fallen.append(revision.batch)

    def forget(self, entry: Entry) -> None:
        """It has expired."""
        for subject, seq in lasts_in(entry).items():
            key = entry.batch.channel, subject or ""
            self._latest.discard(seq)
            if self._unstamped.get(key) == seq:
                del self._unstamped[key]
            elif (best := self._stamped.get(key)) and best.seq == seq:
                self._lose(self._stamped.pop(key))
            elif (beaten := self._delivered.get(key)) and beaten.seq == seq:
                self._lose(self._delivered.pop(key))


def _is_in_order(run: OpenRun) -> bool:
    """Whether it is a table of single events, each of which beats all before it."""
    return run.is_table and len(run.stamps) == run.run.count and not any(run.batches.is_late)


def _lasts_in_table(run: OpenRun) -> Iterator[tuple[tuple[str, str | None], Revision]]:
    labels, origins, seqs = run.labels, run.batches.origin_id, run.seqs
    keys = zip(cycle(labels.channel), cycle(labels.subject))
    for key, at in sorted(dict(zip(keys, range(len(seqs)))).items(), key=lambda item: item[1]):
        yield key, Revision(run.stamps[at], origins[at % len(origins)], seqs[at], seqs[at])
