"""The journal, as the reader sees it: committed entries only, found through the indexes.

No walk shows a dropped event, unless its search asks for those.

A walk yields one block at a time, and now and then an empty one, so that its caller can turn to
other readers. It goes by sequence number and keeps its file open, so packing does not disturb it.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import repeat
from typing import Self, TypeVar

from ..model.batch import Entry, Stored
from ..model.dropped import Dropped
from ..model.errors import JournalCorruptError
from ..model.files import FileName, Header
from ..model.filter import Filter
from ..model.id_digests import digests_until
from ..model.limits import MAX_NUMBER
from ..model.ranges import Inventory
from ..model.run import Block, blocks_of
from ..model.state import End
from ..model.steps import Steps
from .disk import Disk
from .files import MissingFileError, covering, list_all, segment_file
from .history.index import BadSheetError, Index
from .history.keys import Needs, filter_needs, inventory_needs, token_keys
from .history.pack import Pack, open_file
from .mark_and_fence import read_mark
from .record import RunList
from .state_log import COPIES, StateLog
from .tail.blocks import BlockCache, Blocks
from .tail.segment import HEADER_BYTES, Segment

T = TypeVar("T")
P = TypeVar("P")

_NO_ENTRIES: list[Entry] = []
_CACHED_LISTS = 16
_LISTINGS = 4
"""A folder that is listed while a pack is swapped in can seem to lack both the old and the new."""


class FloorMovedError(Exception):
    """Retention removed what a walk was about to read."""


@dataclass(frozen=True, slots=True)
class Search:
    """Rules out stretches of the journal. What remains must still be filtered."""

    in_history: Needs = ()
    in_segments: Needs = ()
    """A block must have one channel, type, subject or token from each of these."""
    worthwhile: Callable[[Inventory], bool] = lambda held: True
    """Of a segment, by what it holds."""
    since_ms: int = 0
    with_dropped: bool = False
    """As far as packing has left them."""

    @classmethod
    def of(cls, filters: Collection[Filter]) -> Self:
        """For the events that any of `filters` selects."""
        keys, channels = (
            filter_needs(filters),
            {own for filter in filters for own in filter.patterns},
        )
        needs: list[Collection[str]] = []
        if all(filter.subject is not None for filter in filters):
            needs.append({filter.subject or "" for filter in filters})
        if all(filter.types and not filter.wildcards() for filter in filters):
            needs.append({type for filter in filters for type in filter.types})
        if not any("*" in channel for channel in channels):
            return cls(
                keys, [*needs, channels], lambda held: not channels.isdisjoint(held.channels)
            )
        if len(filters) > 1:
            return cls(keys, needs)
        (filter,) = filters
        return cls(keys, needs, lambda held: any(map(filter.covers, held.channels)))

    @classmethod
    def of_batches(cls, wanted: Inventory) -> Self:
        return cls(inventory_needs(wanted), [wanted.channels], lambda held: held.overlaps(wanted))

    @classmethod
    def of_tokens(cls, channel: str, tokens: Collection[str]) -> Self:
        return cls([token_keys(tokens)], [tokens, [channel]], with_dropped=True)


def _tables_only(block: Block) -> Block:
    return block if isinstance(block, list) or block.is_table else block.entries()


def _pausing(steps: Steps[T], nothing: P) -> Generator[P, None, T]:
    try:
        while True:
            next(steps)
            yield nothing
    except StopIteration as finished:
        result: T = finished.value
        return result


class Replay:
    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self._names: list[FileName] = []
        self._headers: dict[FileName, Header] = {}
        self._arrivals_ms: dict[FileName, int] = {}
        self._pack_bytes: dict[FileName, int] = {}
        self._run_lists: dict[FileName, RunList] = {}
        self._blocks = BlockCache(disk)
        self._index: Index | None = None
        self._oldest, self._end = 0, End(0, 0)
        self.dropped = Dropped()
        self._loaded_drops, self._must_load_drops = 0, True

    # Drops

    def learn_drops(self, drops: int, part: Dropped | None = None) -> None:
        """The first that it hears of are read from the state log. Later ones come in parts."""
        if drops > self._loaded_drops and self._must_load_drops:
            logs = [StateLog.read(self._disk, path, MAX_NUMBER) for path in COPIES]
            if not (whole := [log for log in logs if log.drops >= drops]):
                raise logs[0].corrupt(self._disk, COPIES[0])
            # A later drop may have failed, even if both copies show it. Or it holds, and its parts
            # went out before this reader was there.
            log = min(whole, key=lambda log: log.drops)
            self.dropped = log.dropped(drops)
            self._loaded_drops = self.dropped.serial
            # A reader that was sent one part is sent all that follow.
            self._must_load_drops = not part and any(own.drops > self._loaded_drops for own in logs)
        if drops < self._loaded_drops:
            raise FloorMovedError
        if part and drops > self._loaded_drops:
            self.dropped.merge(part)

    def forget_drops(self) -> None:
        self.dropped, self._loaded_drops, self._must_load_drops = Dropped(), 0, True

    # Files

    def advance(self, oldest: int, end: End) -> None:
        """Learns the oldest segment kept, and the committed end."""
        self._end = max(self._end, end)
        if oldest > self._oldest:
            self._oldest = oldest
            self.relist()
        while self._names[-1].last < self._end.segment:
            self._names.append(segment_file(self._names[-1].last + 1))

    def relist(self) -> None:
        newest = max(self._oldest, self._end.segment)
        names = covering(list_all(self._disk), self._oldest, newest)
        self._names = [name for name in names if name.first <= newest]
        kept = set(self._names)
        for cache in (self._headers, self._arrivals_ms, self._pack_bytes, self._run_lists):
            for name in cache.keys() - kept:
                del cache[name]
        self._blocks.keep({name.first for name in kept if not name.is_pack})

    def _settled(self, look: Callable[[], T]) -> T:
        """Looks again if the writer has replaced a file since the folder was listed.

        The mark can name a removal that failed, so it counts only if a new listing does not help.
        """
        for listing in range(_LISTINGS):
            with suppress(MissingFileError):
                return look()
            if listing and (mark := read_mark(self._disk)) and mark.oldest_segment > self._oldest:
                self._oldest = mark.oldest_segment
            self.relist()
        return look()

    def _open(self, name: FileName) -> Pack | Segment:
        opened = open_file(self._disk, name)
        self._headers[name] = opened.header
        if isinstance(opened, Pack):
            self._arrivals_ms[name], self._pack_bytes[name] = opened.arrival_ms, opened.size
        return opened

    def _header(self, name: FileName) -> Header:
        if name not in self._headers:
            self._open(name).file.close()
        return self._headers[name]

    def floor(self) -> int:
        """The last sequence number that retention has removed."""
        return self._settled(lambda: self._header(self._names[0]).head)

    def _open_at(self, seq: int) -> tuple[Pack | Segment, Header | None]:
        """The file that holds `seq`, and the header of the next if there is one."""

        def look() -> tuple[Pack | Segment, Header | None]:
            names = self._names
            at = len(names)
            if self._header(names[-1]).head >= seq:
                at = bisect_left(names, seq, key=lambda name: self._header(name).head)
            if at == 0:
                raise FloorMovedError
            if names[at - 1].edition > self.dropped.serial:
                raise FloorMovedError  # It lacks events that nobody has been told are gone.
            following = self._header(names[at]) if at < len(names) else None
            return self._open(names[at - 1]), following

        return self._settled(look)

    def run_list(self, pack: Pack) -> RunList:
        runs = self._run_lists.pop(pack.name, None) or pack.run_list()
        self._run_lists[pack.name] = runs
        if len(self._run_lists) > _CACHED_LISTS:
            del self._run_lists[next(iter(self._run_lists))]
        return runs

    def _segment_blocks(self, segment: Segment, following: Header | None) -> Steps[Blocks]:
        if following:
            return self._blocks.of(segment, following.previous_size, is_sealed=True)
        if segment.number < self._end.segment:  # It was sealed since the walk opened it.
            return self._blocks.of(segment, segment.file.size(), is_sealed=True)
        # Retention can leave only a segment that nothing was committed to yet.
        end = self._end.offset if segment.number == self._end.segment else HEADER_BYTES
        return self._blocks.of(segment, end, is_sealed=False)

    # The index

    def index(self) -> Index:
        floor = self.floor()
        if self._index is None:
            self._index = Index(self._disk, floor, self.stamp_at)
        self._index.set_floor(floor)
        return self._index

    def stamp_at(self, seq: int) -> int | None:
        """What tells this history from any other that has come as far as `seq`."""
        with suppress(JournalCorruptError, FloorMovedError):
            for entries in self.forward(seq - 1, seq, Search(with_dropped=True)):
                if entries:
                    return entries[0].epoch
        log = StateLog.read(self._disk, COPIES[0], MAX_NUMBER) if self.dropped.held else StateLog()
        if log.through >= 0 and seq <= (state := log.state()).head:
            return state.cursor(seq).epoch
        return None

    def thinned_bytes(self) -> int | None:
        """The size of all packs, if any of them may lack dropped events."""

        def look() -> int:
            packs = [name for name in self._names if name.is_pack and self._header(name)]
            return sum(self._pack_bytes[name] for name in packs)

        return self._settled(look) if any(name.edition for name in self._names) else None

    def packed_runs(self, after: int) -> Generator[tuple[Pack, RunList, int], None, None]:
        """From `after` up to the first segment that has events."""
        while True:
            opened, following = self._open_at(after + 1)
            with opened:
                if not isinstance(opened, Pack):
                    return
                runs = self.run_list(opened)
                for number in range(bisect_right(runs.lasts, after), len(runs.lasts)):
                    yield opened, runs, number
            if following is None:
                return
            after = following.head

    def _find(self, needs: Needs, seq: int, step: int) -> Steps[int]:
        """The nearest place to `seq`, in the direction of `step`, where a match may be.

        A walk can still be in a file that retention has removed. The index has forgotten that one.
        """
        if needs and self.floor() < seq <= (index := self.index()).last:
            with suppress(BadSheetError):
                last = index.last
                hit = yield from index.find(needs, seq, step)
                return hit if hit is not None else last + 1 if step > 0 else 0
        return seq

    def index_recent(self) -> Steps[None]:
        """Finds the blocks of what was written lately, so that no search has to wait for that."""
        opened, _ = self._open_at(MAX_NUMBER)
        with opened:
            if isinstance(opened, Segment):
                yield from self._segment_blocks(opened, None)

    # Walks

    def forward(self, after: int, until: int, search: Search) -> Iterator[list[Entry]]:
        """The entries that end after sequence number `after` and start by `until`, in order."""
        for block in self.blocks(after, until, search, expand=True):
            assert isinstance(block, list)
            yield block

    def blocks(
        self, after: int, until: int, search: Search, expand: bool
    ) -> Generator[Block, None, None]:
        """Like `forward`. A run that is not expanded may reach past either end."""
        for block in self._all_blocks(after, until, search, expand):
            rest = block if search.with_dropped else self.dropped.rest_of(block)
            if rest is not block and isinstance(rest, list):
                rest = [entry for entry in rest if entry.last > after and entry.seq <= until]
            if block:  # A merge can join the next run to what has just been passed.
                after = block[-1].last if isinstance(block, list) else block.run.last
            yield rest

    def _all_blocks(self, after: int, until: int, search: Search, expand: bool) -> Iterator[Block]:
        position = max(after, self._before(search.since_ms)) if search.since_ms else after
        while position < until:
            opened, following = self._open_at(position + 1)
            with opened:
                if isinstance(opened, Pack):
                    position = yield from self._runs(opened, position, until, search, expand)
                else:
                    for stored in self._stored(opened, following, position, search, 1):
                        for block in blocks_of(one for one in stored if one.seq <= until):
                            if expand and not isinstance(block, list):
                                block = block.between(position, until)
                            yield block
                        if stored and stored[-1].last >= until:
                            return
            if following is None:
                return
            position = max(position, following.head)
            yield []

    def _before(self, since_ms: int) -> int:
        """The last sequence number of the packs at the start in which all arrived before then."""

        def look() -> int:
            for name in self._names:
                head = self._header(name).head
                if self._arrivals_ms.get(name, since_ms) >= since_ms:
                    break
            return head

        return self._settled(look)

    def _runs(
        self, pack: Pack, after: int, until: int, search: Search, expand: bool
    ) -> Generator[Block, None, int]:
        """Returns how far nothing more can match, which may be far past this pack."""
        runs, position = self.run_list(pack), after
        while position < until and (at := bisect_right(runs.lasts, position)) < len(runs.lasts):
            hit = yield from _pausing(self._find(search.in_history, runs.seqs[at], 1), _NO_ENTRIES)
            position = max(runs.lasts[at], hit - 1)
            if hit > runs.lasts[at] or runs.arrivals_ms[at] < search.since_ms:
                continue
            with pack.opened(runs, at) as run:
                block: Block = run
                if expand:
                    block = run.between(after, until)
                elif not run.is_table:
                    _ = run.only_entry  # Here a fault has a place.
            yield block
        return position

    def backward(self, until: int, search: Search) -> Iterator[tuple[Block, int]]:
        """From sequence number `until` to the floor, with entries newest first.

        Each block comes with how far it counts: a merge can join a run to one that was passed.
        """
        for block, counts_until in self._all_backward(until, search):
            rest = self.dropped.rest_of(block)
            is_expanded = isinstance(rest, list) and not isinstance(block, list)
            yield rest[::-1] if is_expanded and isinstance(rest, list) else rest, counts_until

    def _all_backward(self, until: int, search: Search) -> Iterator[tuple[Block, int]]:
        while True:
            seq = yield from _pausing(self._find(search.in_history, until, -1), (_NO_ENTRIES, 0))
            if seq <= self.floor():
                return
            opened, following = self._open_at(seq)
            counts_until, until = until, opened.header.head
            with opened:
                if isinstance(opened, Segment):
                    for stored in self._stored(opened, following, 0, search, -1):
                        yield from zip(map(_tables_only, blocks_of(stored)), repeat(counts_until))
                    continue
                runs = self.run_list(opened)
                if (at := bisect_right(runs.seqs, seq) - 1) >= 0:
                    until = runs.seqs[at] - 1
                    with opened.opened(runs, at) as run:
                        block = _tables_only(run)
                    yield block, counts_until

    def _stored(
        self, segment: Segment, following: Header | None, after: int, search: Search, step: int
    ) -> Iterator[Sequence[Stored]]:
        yield []
        if following and following.previous_arrival_ms < search.since_ms:
            return
        blocks = yield from _pausing(self._segment_blocks(segment, following), _NO_ENTRIES)
        if not (blocks.damaged or search.worthwhile(blocks.held)):
            return
        numbers = blocks.having(after, search.in_segments)
        for number in numbers if step > 0 else reversed(list(numbers)):
            if blocks.arrivals_ms[number] < search.since_ms and number not in blocks.damaged:
                continue
            entries = []
            try:
                for record in segment.records(blocks.offsets[number], blocks.offsets[number + 1]):
                    if isinstance(record.body, Stored) and record.body.last > after:
                        entries.append(record.body)
            except JournalCorruptError:
                if step > 0:
                    yield entries  # What lies before the damage is good.
                raise
            yield entries[::step]

    def id_digests(self, until: int) -> Iterator[bytes]:
        """Those up to `until`, some at a time, the newest first."""
        while until > self.floor():
            opened, following = self._open_at(until)
            with opened:
                if isinstance(opened, Pack):
                    runs = self.run_list(opened)
                    for at in reversed(range(bisect_right(runs.seqs, until))):
                        if runs.digest_bytes[at]:
                            yield digests_until(opened.run(runs, at).id_digests, until)
                else:
                    blocks = yield from _pausing(self._segment_blocks(opened, following), b"")
                    yield digests_until(bytes(blocks.id_digests), until)
            until = opened.header.head
            yield b""
