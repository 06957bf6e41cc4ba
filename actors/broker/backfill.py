"""The broker's side of backfill: it stores what the link fetched, and serves what peers ask."""

from collections import Counter
from collections.abc import Callable
from typing import ClassVar

from msgspec import msgpack

from ...model.batch import Batch, Change, Holes
from ...model.columns import decode_node_payload
from ...model.errors import CursorExpiredError, InvalidCursorError
from ...model.id_digests import Fingerprints, fingerprints
from ...model.limits import KIB, MAX_NUMBER, MIB
from ...model.paging import NO_ITEMS, BatchPager, decode_inventory
from ...model.payload import ABSENT
from ...model.ranges import Inventory
from ...model.settings import Settings
from ...model.state import JournalState, Tally
from ...model.steps import Steps, parts
from ...model.units import counted
from ...transport.messages.client import Done
from ...transport.messages.envelope import Body
from ...transport.messages.internal import Feed, FindSpans, Follow, ReadBatches, SpansFound, Store
from ...transport.messages.peer import Batches
from .committed import Committed
from .dedup import GivenIds
from .draft import Draft
from .feed import News
from .outbox import Caller, Outbox
from .queue import ID_WEIGHT, PEERS, Write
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

    def __init__(self, request: Store, ids: GivenIds, stored: Callable[[int], Body]) -> None:
        self._request, self._ids, self._stored = request, ids, stored
        self._fetched = list(enumerate(request.fetched()))
        self.weight = sum([one.size for _, one in self._fetched]) + 1
        self._prints: dict[int, Fingerprints] = {}
        self._events = 0

    def prepare(self) -> Work[None]:
        for part in parts(self._fetched, _BATCHES_PER_STEP):
            for index, batch in part:
                if not isinstance(batch, Batch):
                    continue
                if (payload := decode_node_payload(batch.payload)).id != ABSENT:
                    prints = yield from fingerprints(batch.channel, batch.origin_name, payload)
                    self._prints[index] = prints
                    self.weight += ID_WEIGHT * len(prints)
            yield None
        if self._prints:
            yield from self._ids.wait_until_loaded()

    def join(self, draft: Draft) -> Steps[Body | None]:
        request, before = self._request, draft.head
        for part in parts(self._fetched, _BATCHES_PER_STEP):
            for index, batch in part:
                if not isinstance(batch, Batch):
                    yield from draft.backfill_run(batch)
                elif (entry := draft.backfill(batch)) and index in self._prints:
                    yield from draft.hide_known(entry, self._prints[index])
            yield
        if holes := request.holes.minus(draft.state.held).minus(draft.state.holes):
            draft.changes.append(Holes(holes))
        draft.changes += request.controls
        self._events = draft.head - before
        # A batch that was passed over may be in this very group, so the page shares its fate.
        return None if draft.changes else self.committed()

    def committed(self) -> Body:
        return self._stored(self._events)

    def ended(self) -> None:
        pass


class Backfill:
    def __init__(
        self,
        settings: Settings,
        committed: Committed,
        ids: GivenIds,
        path: WritePath,
        outbox: Outbox,
        tasks: Tasks,
    ) -> None:
        self._committed, self._ids, self._path, self._outbox = committed, ids, path, outbox
        self._timeout_s = settings.write_timeout * _PATIENCE
        self._news: News | None = None
        self._has_news = Signal(tasks, "commits")

    def link_joined(self) -> None:
        self._news = None

    def follow(self, request: Follow) -> Work[Feed]:
        if self._news is None:
            self._news = News(self._committed, self._path.epoch)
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

    def store(self, caller: Caller, request: Store, now: float) -> None:
        news = self._news

        def stored(events: int) -> Body:
            self._path.counters.backfilled += events
            # A link that has since been replaced must not take its successor's news.
            return news.take() if news is not None and news is self._news else Done()

        proposal = _Store(request, self._ids, stored)
        self._path.submit(Write(proposal, [caller], PEERS, now, self._timeout_s))

    def serve(self, ask: ReadBatches) -> Work[Batches]:
        retention, expired = self._committed.retention, None
        if ask.after < retention.floor and len(ask.wanted) <= _SMALL_ASK_BYTES:
            expired = decode_inventory(ask.wanted).shared_with(retention.removed.held)
        page = yield from self._page(ask)
        page.expired = expired or None
        return page

    def _page(self, ask: ReadBatches) -> Work[Batches]:
        committed, is_push = self._committed, ask.offered is not None
        if is_push and ask.after < committed.retention.floor:
            return Batches(NO_ITEMS, ask.after, True)
        ask.until = min(ask.until, committed.state.head)
        ask.after = min(max(ask.after, committed.retention.floor), ask.until)
        ask.max_bytes = min(ask.max_bytes, _MAX_PAGE_BYTES)
        is_small = len(ask.wanted) + len(ask.offered or b"") <= _SMALL_ASK_BYTES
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
        return (yield from committed.read(request, SpansFound, PEERS))
