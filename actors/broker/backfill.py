"""The broker's side of backfill: it stores what the link fetched, and serves what peers ask."""

from collections import Counter
from collections.abc import Callable
from typing import ClassVar

from msgspec import msgpack

from ...model.batch import Batch, Change, Entry, Fetched, Holes, PeerRun, Tally
from ...model.columns import decode_node_payload
from ...model.dropped import Dropped
from ...model.errors import CursorExpiredError, InvalidCursorError
from ...model.limits import KIB, MAX_NUMBER, MIB
from ...model.paging import NO_ITEMS, BatchPager, decode_inventory
from ...model.payload import ABSENT
from ...model.ranges import Inventory
from ...model.run import batches_in
from ...model.settings import Settings
from ...model.state import JournalState
from ...model.steps import Steps, parts
from ...model.units import counted
from ...transport.messages.client import Done
from ...transport.messages.envelope import Body
from ...transport.messages.internal.link import Feed, Follow, Store
from ...transport.messages.internal.reader import FindSpans, ReadBatches, SpansFound
from ...transport.messages.peer import Batches
from .committed import Committed
from .dedup import GivenIds
from .draft import Draft
from .feed import News
from .full import FullChannels
from .imports import Imports
from .originals import Searches
from .outbox import Caller, Outbox
from .queue import ID_WEIGHT, PEERS, Write
from .repeats import Repeats
from .tasks import Signal, Tasks, Work
from .write_path import WritePath

_MAX_PAGE_BYTES = 4 * MIB
_SMALL_ASK_BYTES = 16 * KIB
_NEAR_ENTRIES = 1000
_BATCHES_PER_STEP = 100
_HOLES_AUDITED = 10
_PATIENCE = 10
"""Nobody waits for a page, so it gets this many write timeouts: a large one must fit some time."""


class _Store:
    name: ClassVar[str] = "backfill"

    def __init__(
        self,
        request: Store,
        repeats: Repeats,
        imports: Imports,
        full: FullChannels,
        stored: Callable[[int, list[str]], Body],
    ) -> None:
        self._request, self._stored = request, stored
        self._repeats, self._imports = repeats, imports
        self._full, self._space = full, full.space
        self._declined: dict[str, int] = {}
        """For each channel, the size of the first batch that found no room."""
        self._fetched = list(enumerate(request.fetched()))
        self.weight = sum([one.size for _, one in self._fetched]) + 1
        self._events = 0

    def prepare(self) -> Work[None]:
        repeats, imports = self._repeats, self._imports
        for part in parts(self._fetched, _BATCHES_PER_STEP):
            for index, one in part:
                if imports.exist and imports.may_include(one):
                    for batch in batches_in(one):
                        yield from repeats.hash_generated(batch)
                        yield None
                if not isinstance(one, Batch):
                    continue
                if (payload := decode_node_payload(one.payload)).id != ABSENT:
                    yield from repeats.hash_given(index, one, payload)
            yield None
        self.weight += ID_WEIGHT * repeats.hashed
        yield from repeats.prepare()
        if self._space.is_tight:
            channels = dict[str, None]()
            for _, one in self._fetched:
                channels |= dict.fromkeys([one.channel] if isinstance(one, Batch) else one.channels)
            for channel in channels:
                yield from self._space.prepare(channel, self.weight)
                yield None

    def join(self, draft: Draft) -> Steps[Body | None]:
        request, before, self._declined = self._request, draft.head, {}
        repeats, imports = self._repeats, draft.imports
        for part in parts(self._fetched, _BATCHES_PER_STEP):
            for index, one in part:
                if imports.exist and imports.may_include(one):
                    yield from self._add_imported(draft, index, one)
                elif isinstance(one, Batch):
                    if (entry := self._add(draft, one)) and index in repeats.given:
                        yield from repeats.hide_given(draft, entry, index)
                elif self._fits(draft, one):
                    yield from draft.backfill_run(one)
                else:
                    for batch in batches_in(one):
                        self._add(draft, batch)
                    yield
            yield
        state = draft.state
        superseded = request.superseded.minus(state.held).minus(state.superseded)
        holes = request.holes.minus(state.held).minus(state.holes).minus(state.superseded)
        if holes or superseded:
            draft.changes.append(Holes(holes, request.names, superseded))
        draft.changes += request.controls
        self._events = draft.head - before
        # A batch that was passed over may be in this very group, so the page shares its fate.
        return None if draft.changes else self.committed()

    def _add_imported(self, draft: Draft, index: int, one: Fetched) -> Steps[None]:
        for batch in batches_in(one):
            if entry := self._add(draft, batch):
                yield from self._repeats.hide_generated(draft, entry)
                if index in self._repeats.given:
                    yield from self._repeats.hide_given(draft, entry, index)
            yield

    def _add(self, draft: Draft, batch: Batch) -> Entry | None:
        """Once a channel has declined one, it declines the rest, so that order is kept."""
        channel, size = batch.channel, len(batch.payload)
        if channel in self._declined or (
            self._space.is_tight
            and not draft.state.held.has_any(*batch.span)
            and self._space.refusal(channel, size, draft.bytes.get(channel, 0))
        ):
            self._declined.setdefault(channel, size)
            return None
        return draft.backfill(batch)

    def _fits(self, draft: Draft, run: PeerRun) -> bool:
        # The extra byte keeps a run from counting as one batch, which always fits.
        return not (self._declined or self._space.is_tight) or not any(
            name in self._declined or self._space.refusal(name, own.bytes, draft.bytes.get(name, 1))
            for name, own in run.tallies.items()
        )

    def committed(self) -> Body:
        for channel, size in self._declined.items():
            self._full.add(channel, size, is_needed=True)
        return self._stored(self._events, list(self._declined))

    def ended(self) -> None:
        self._repeats.end()


class Backfill:
    def __init__(
        self,
        settings: Settings,
        committed: Committed,
        ids: GivenIds,
        searches: Searches,
        path: WritePath,
        outbox: Outbox,
        tasks: Tasks,
        full: FullChannels,
    ) -> None:
        self._full, full.on_change = full, self._on_full
        self._committed, self._ids, self._path, self._outbox = committed, ids, path, outbox
        self._searches = searches
        self._timeout_s = settings.write_timeout * _PATIENCE
        self._news: News | None = None
        self._has_news = Signal(tasks, "commits")

    def link_joined(self) -> None:
        self._news = None

    def follow(self, request: Follow) -> Work[Feed]:
        if self._news is None:
            self._news = News(self._committed, self._path.epoch, self._full.sizes)
        news = self._news
        while request.wait and not news:
            yield from self._has_news.wait()
        return news.take()

    def on_commit(self, changes: list[Change]) -> None:
        if self._news is not None:
            self._news.on_commit(changes)
            self._has_news.give()
        for change in changes:
            if isinstance(change, Holes):
                self._audit_holes(change)

    def _audit_holes(self, holes: Holes) -> None:
        lacking = Counter[str]()
        for channel, _, start, stop in holes.missing:
            lacking[channel] = min(lacking[channel] + stop - start, MAX_NUMBER)
        for channel, events in lacking.most_common(_HOLES_AUDITED):
            message = f"a peer no longer has {counted(events, 'event')} of {channel} that we lack"
            self._outbox.audit("hole", message, channel=channel, events=events)
            del lacking[channel]
        if lacking:
            events, channels = (
                min(lacking.total(), MAX_NUMBER),
                counted(len(lacking), "other channel"),
            )
            message = f"a peer no longer has {counted(events, 'event')} of {channels} that we lack"
            self._outbox.audit("hole", message, channel=None, events=events)

    def on_removal(self, pages: list[JournalState]) -> None:
        if self._news is not None:
            self._news.on_removal(pages)
            self._has_news.give()

    def on_dropped(self, part: Dropped) -> None:
        if self._news is not None:
            self._news.on_dropped(part)
            self._has_news.give()

    def _on_full(self, channel: str, is_full: bool) -> None:
        if self._news is not None:
            self._news.on_full(channel, is_full)
            self._has_news.give()

    def store(self, caller: Caller, request: Store, now: float) -> None:
        news = self._news

        def stored(events: int, declined: list[str]) -> Body:
            self._path.counters.backfilled += events
            # A link that has since been replaced must not take its successor's news.
            if news is None or news is not self._news:
                return Done()
            feed = news.take()
            feed.declined = declined
            return feed

        imports = Imports(self._committed.state, self._ids.window)
        proposal = _Store(request, Repeats(self._ids, self._searches), imports, self._full, stored)
        self._path.submit(Write(proposal, [caller], PEERS, now, self._timeout_s))

    def serve(self, ask: ReadBatches) -> Work[Batches]:
        state, retention, after = self._committed.state, self._committed.retention, ask.after
        is_small = len(ask.wanted) + len(ask.offered or b"") <= _SMALL_ASK_BYTES
        page = yield from self._page(ask, is_small)
        if is_small and (after < retention.floor or retention.dropped.held):
            wanted = decode_inventory(ask.wanted)
            page.name_dropped(wanted, retention.dropped, state.head)
            if after < retention.floor:
                removed = wanted.shared_with(retention.removed.held).minus(retention.dropped.held)
                removed.update(page.expired or Inventory())
                page.expired = removed or None
        if ask.offered is not None and (
            page.expired or page.superseded or self._lacks(ask.offered)
        ):
            return Batches(NO_ITEMS, after, True)
        if page.superseded:
            page.superseded.head = state.head
        if page.expired:
            page.names = {
                own: state.names[own] for own in page.expired.origins() & state.names.keys()
            }
        return page

    def _lacks(self, offered: bytes) -> bool:
        dropped = self._committed.retention.dropped.held
        if not dropped or len(offered) > _SMALL_ASK_BYTES:
            return False
        return decode_inventory(offered).overlaps(dropped)

    def _page(self, ask: ReadBatches, is_small: bool) -> Work[Batches]:
        committed, is_push = self._committed, ask.offered is not None
        if is_push and ask.after < committed.retention.floor:
            return Batches(NO_ITEMS, ask.after, True)
        ask.until = min(ask.until, committed.state.head)
        ask.after = min(max(ask.after, committed.retention.floor), ask.until)
        ask.max_bytes = min(ask.max_bytes, _MAX_PAGE_BYTES)
        wanted = decode_inventory(ask.wanted) if is_small else None
        if ask.after == ask.until or (wanted is not None and not wanted):
            return Batches(NO_ITEMS, ask.until, False)
        window = committed.window
        # A push cannot stop short, as a page from the window does. And packs are quicker to send.
        is_far = (is_push or ask.takes_runs) and window.count_after(ask.after) > _NEAR_ENTRIES
        if wanted is None or ask.after < window.reach or is_far:
            return (yield from committed.read(ask, Batches, PEERS))
        offered = None if ask.offered is None else decode_inventory(ask.offered)
        pager = BatchPager(wanted, ask.after, ask.max_bytes, offered)
        more = yield from window.fill(pager, ask.until, ask.takes_runs)
        runs = msgpack.encode(pager.runs)
        return Batches(pager.encode(), pager.position, more, runs, pager.between)

    def find_spans(self, request: FindSpans) -> Work[SpansFound]:
        committed, after, witness = self._committed, request.after, request.witness
        if witness and (after > witness.seq or not committed.state.knows(witness)):
            raise InvalidCursorError("the bookmark is from another history.")
        tallies, none, changed = committed.state.channels, Tally(), list[str]()
        for names in parts(request.channels):
            changed += [name for name in names if tallies.get(name, none).last > after]
            yield None
        if not changed:
            return SpansFound(Inventory(), request.until)
        if after < committed.retention.floor:
            raise CursorExpiredError("retention has passed the bookmark.")
        request.channels = changed
        found = yield from committed.read(request, SpansFound, PEERS)
        for names in parts(changed) if committed.retention.drops else ():
            found.worn += [name for name in names if committed.retention.gone(name).last > after]
            yield None
        return found
