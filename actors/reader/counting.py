"""Counts what waits for each of many readers, in one pass over the journal.

The pass keeps a running total for each filter. A reader's count is that total at the end, less the
total when the pass came by its position.
"""

from collections import Counter, defaultdict, deque
from functools import lru_cache
from itertools import compress, cycle, islice

from ...journal.replay import FloorMovedError, Replay, Search
from ...model.batch import Entry
from ...model.columns import labels_of
from ...model.errors import NodeUnavailableError, TidelogError
from ...model.filter import Filter, matches_any
from ...model.steps import STEP_ITEMS, Steps
from ...transport.messages.client import Failure
from ...transport.messages.internal.reader import Counted, CountEvents

_Kind = tuple[str, str | None]
"""A type and a subject."""


def count_events(replay: Replay, query: CountEvents) -> Steps[Counted]:
    counts: dict[int, int | Failure] = {}
    readers = deque(sorted(enumerate(query.readers), key=lambda reader: reader[1][1]))
    while readers:  # Damage spoils the count only for those that have not read past it.
        totals = _Totals([filter for _, (filter, _) in readers])
        passed: list[tuple[int, Filter, int]] = []
        try:
            yield from _pass(replay, query.until, readers, totals, passed)
        except (TidelogError, FloorMovedError) as error:
            cause = error if isinstance(error, TidelogError) else _RETENTION
            counts |= {number: Failure.of(cause) for number, _, _ in passed}
        else:
            counts |= {number: totals[filter] - before for number, filter, before in passed}
            counts |= {number: 0 for number, _ in readers}
            break
    return Counted([counts[number] for number in range(len(counts))])


_RETENTION = NodeUnavailableError("retention is under way. Try again.")


def _pass(
    replay: Replay,
    until: int,
    readers: deque[tuple[int, tuple[Filter, int]]],
    totals: "_Totals",
    passed: list[tuple[int, Filter, int]],
) -> Steps[None]:
    """Moves each reader from `readers` to `passed` as it comes by, with the total at that time."""

    def come_by() -> Steps[None]:
        yield from totals.settle()
        number, (filter, _) = readers.popleft()
        passed.append((number, filter, totals[filter]))

    position = readers[0][1][1]
    search = Search.of([filter for _, (filter, _) in readers])
    while readers and readers[0][1][1] == position:
        yield from come_by()
    for entries in replay.forward(position, until, search):
        for entry in entries:
            while readers and (stand := readers[0][1][1]) < entry.last:
                totals.add(entry, position, stand)
                position = stand
                yield from come_by()
            totals.add(entry, position, entry.last)
        if totals.is_full:
            yield from totals.settle()
        yield
    yield from totals.settle()


class _Totals:
    def __init__(self, filters: list[Filter]) -> None:
        self._totals = dict.fromkeys(filters, 0)
        self._by_name = defaultdict[str, list[Filter]](list)
        self._patterns: list[Filter] = []
        for filter in self._totals:
            group = self._by_name[filter.channel] if filter.is_one_channel else self._patterns
            group.append(filter)
        self._on = lru_cache(STEP_ITEMS)(self._filters_on)
        self._unsettled = defaultdict[str, Counter[_Kind]](Counter)
        self._size = 0
        self._opened: tuple[int, tuple[str, ...], tuple[str | None, ...]] = 0, (), ()

    def __getitem__(self, filter: Filter) -> int:
        return self._totals[filter]

    @property
    def is_full(self) -> bool:
        return self._size > 100 * STEP_ITEMS

    def _filters_on(self, channel: str) -> tuple[dict[str | None, list[Filter]], bool]:
        """By subject, and whether any looks inside a batch."""
        by_subject = defaultdict[str | None, list[Filter]](list)
        filters = [f for f in self._by_name.get(channel, []) + self._patterns if f.covers(channel)]
        for filter in filters:
            by_subject[filter.subject].append(filter)
        return by_subject, any(filter.types or filter.subject is not None for filter in filters)

    def add(self, entry: Entry, after: int, until: int) -> None:
        start, stop = max(0, after + 1 - entry.seq), until + 1 - entry.seq
        filters, looks_inside = self._on(entry.batch.channel)
        if start >= stop or not filters:
            return
        kinds = self._unsettled[entry.batch.channel]
        self._size -= len(kinds)
        if not looks_inside:
            kinds["", None] += stop - start - sum(start <= offset < stop for offset in entry.hidden)
        else:
            if self._opened[0] != entry.seq:
                labels = labels_of(entry.batch)
                self._opened = entry.seq, labels.type, labels.subject
            columns = (column[start:stop] if column[1:2] else column for column in self._opened[1:])
            events = islice(zip(*map(cycle, columns)), stop - start)
            hidden = set(entry.hidden)
            kinds.update(
                compress(events, (i not in hidden for i in range(start, stop)))
                if hidden
                else events
            )
        self._size += len(kinds)

    def settle(self) -> Steps[None]:
        for channel, kinds in self._unsettled.items():
            by_subject, _ = self._on(channel)
            types = defaultdict[str | None, Counter[str]](Counter)
            for (type, subject), count in kinds.items():
                for wanted in {subject, None} & by_subject.keys():
                    types[wanted][type] += count
            for subject, counts in types.items():
                for filter in by_subject[subject]:
                    self._totals[filter] += yield from _matching(filter, counts)
            yield
        self._unsettled.clear()
        self._size = 0


def _matching(filter: Filter, counts: Counter[str]) -> Steps[int]:
    if not filter.types:
        return counts.total()
    if not filter.wildcards():
        return sum(counts[type] for type in set(filter.types))
    total = 0
    for type, count in counts.items():
        total += count if matches_any(filter.types, type) else 0
        yield
    return total
