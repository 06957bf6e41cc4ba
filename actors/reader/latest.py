"""The reader's queries for each subject's latest event.

One subject of one channel is sought backwards through the index. For more, a channel is read once,
and what was learnt is kept and brought up to date, so that later pages and polls cost little.
"""

from collections.abc import Container, Iterator, Sequence
from contextlib import closing, suppress
from math import inf

from msgspec.structs import replace

from ...journal.replay import Replay, Search
from ...model.batch import Entry
from ...model.columns import Selector
from ...model.errors import TooLargeError
from ...model.filter import Filter
from ...model.limits import MAX_SUBJECTS
from ...model.paging import NO_ITEMS, EventPager, offer_block
from ...model.revisions import Revision, Revisions, lasts_in
from ...model.run import Block, OpenRun
from ...model.steps import Steps, finish
from ...transport.messages.internal.reader import EventsRead, ReadLatest

_BLOCKS_PER_PAGE = 512
_MOST_FILTERS = 256


class _LatestPager(EventPager):
    """An event that is hidden here as a duplicate is the latest all the same."""

    def __init__(self, query: ReadLatest, latest: Container[int], selector: Selector) -> None:
        super().__init__(query.filter, query.after, query.max_events, selector)
        self._latest, self._takes_all = latest, False

    def _in_entry(self, entry: Entry) -> Steps[Sequence[int]]:
        offsets = yield from super()._in_entry(replace(entry, hidden=()))
        return [at for at in offsets if entry.seq + at in self._latest]

    def _in_table(self, table: OpenRun, until: int) -> Steps[Sequence[int]]:
        offsets = yield from table.offsets(self._filter, self.position, until, with_hidden=True)
        return [at for at in offsets if table.seqs[at] in self._latest]


class _Known(Revisions):
    """What has been learnt for one filter."""

    def __init__(self, filter: Filter, replay: Replay) -> None:
        super().__init__(filter.covers)
        self._replay = replay
        self._checked: tuple[int, int, float] | None = None

    def may_lack_a_latest(self) -> bool:
        """Whether an event may have expired, and left behind one that it beat.

        It is never so the first time, or under steady drops no learning would come to an end.
        """
        floor, dropped = self._replay.floor(), self._replay.dropped
        first, before = self.first_to_beat_a_later, self._checked
        self._checked = floor, dropped.serial, first
        if before in (None, self._checked) or first == inf:
            return False
        lasts = (own.last for name, own in dropped.channels.items() if self._covers(name))
        return max([floor, *lasts]) >= first


class Latest:
    def __init__(self, replay: Replay, selector: Selector) -> None:
        self._replay, self._selector = replay, selector
        self._known: dict[Filter, _Known] = {}
        """The one that was used last comes last."""

    def read(self, query: ReadLatest) -> Steps[EventsRead]:
        filter = query.filter
        if filter.subject is None or not filter.is_one_channel:
            revisions = yield from self._learn(replace(filter, types=()), query.until)
            if revisions.through < query.until:
                return EventsRead(NO_ITEMS, 0, query.after, True)
            return (yield from self._page(query, revisions))
        only = Revisions(filter.covers)
        if seq := (yield from self.find(filter.channel, filter.subject, query.until)):
            only.enter((filter.channel, filter.subject), Revision(0, 0, seq, seq))
        return (yield from self._page(query, only))

    def find(self, channel: str, subject: str, until: int) -> Steps[int | None]:
        filter, best, unstamped = Filter(channel, (), subject), None, 0
        for block, counts_until in self._replay.backward(until, Search.of([filter])):
            for revision, is_late in _revisions_in(block, filter, counts_until):
                if not revision.stamp:
                    unstamped = unstamped or revision.seq
                elif best is None or revision > best:
                    best = revision
                if best is None or (revision.stamp and not is_late):
                    return max(unstamped, best.seq if best else 0)
            yield
        return max(unstamped, best.seq) if best else None

    def _learn(self, filter: Filter, until: int) -> Steps[Revisions]:
        """Goes some way towards `until`."""
        if (known := self._known.pop(filter, None)) is not None:
            self._known[filter] = known
            with suppress(TooLargeError):  # It still counts subjects that have expired.
                if (yield from self._go_on(filter, known, until)):
                    return known
        known = self._known[filter] = _Known(filter, self._replay)
        yield from self._go_on(filter, known, until)
        return known

    def _go_on(self, filter: Filter, revisions: _Known, until: int) -> Steps[bool]:
        """Returns whether what is known still holds."""
        after, blocks = max(revisions.through, self._replay.floor()), 0
        for block in self._replay.blocks(after, until, Search.of([filter]), expand=False):
            revisions.add(block, until)
            if (blocks := blocks + bool(block)) > _BLOCKS_PER_PAGE:
                break
            yield
        else:
            revisions.through = max(revisions.through, until)
        while len(self._known) > _MOST_FILTERS or (
            len(self._known) > 1 and sum(map(len, self._known.values())) > MAX_SUBJECTS
        ):
            del self._known[next(iter(self._known))]
        return revisions.through < until or not revisions.may_lack_a_latest()

    def _page(self, query: ReadLatest, revisions: Revisions) -> Steps[EventsRead]:
        pager, until, is_full = _LatestPager(query, revisions, self._selector), query.until, False
        for _ in range(_BLOCKS_PER_PAGE):
            seq = revisions.after(max(pager.position, self._replay.floor()))
            if seq is None or seq > until:
                pager.position, is_full = until, seq is not None
                break
            pager.position = seq - 1
            with closing(self._replay.blocks(seq - 1, until, Search(), expand=False)) as blocks:
                for block in blocks:
                    if block:
                        is_full = not (yield from offer_block(pager, block, until, True))
                        break
                    yield
                else:
                    pager.position = until
            if is_full:
                break
            yield
        return EventsRead(
            pager.encode(), len(pager.items), pager.position, is_full or pager.position < until
        )


def _revisions_in(block: Block, filter: Filter, until: int) -> Iterator[tuple[Revision, bool]]:
    """Of one subject, newest first. With each, whether an earlier one may beat it."""
    if not isinstance(block, list):
        if not (offsets := finish(block.offsets(filter, 0, until, with_hidden=True))):
            return
        if len(block.stamps) == block.run.count:
            origins, are_late = block.batches.origin_id, block.batches.is_late
            for at in reversed(offsets):
                seq, origin_id = block.seqs[at], origins[at % len(origins)]
                yield Revision(block.stamps[at], origin_id, seq, seq), are_late[at % len(are_late)]
            return
        block = block.entries()[::-1]
    for entry in block:
        batch = entry.batch
        if (
            batch.channel == filter.channel
            and entry.seq <= until
            and filter.subject in (lasts := lasts_in(entry))
        ):
            yield (
                Revision(batch.stamp, batch.origin_id, lasts[filter.subject], entry.seq),
                entry.is_late,
            )
