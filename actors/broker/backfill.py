"""The broker's side of backfill: it stores what the peer link pulled, and serves what peers ask.

The link learns what this node holds only from the feed, which is derived from commits. So what it
offers and what it asks for can never run ahead of the disk.
"""

from collections.abc import Callable

from ...model.batch import Change, Entry, Holes
from ...model.id_digests import fingerprints
from ...model.limits import MIB
from ...model.paging import BatchPager
from ...model.payload import decode_payload
from ...model.peer_record import PEERS
from ...model.ranges import Inventory
from ...model.settings import Settings
from ...model.units import counted
from ...transport.messages.client import Done
from ...transport.messages.envelope import Body
from ...transport.messages.internal import Feed, Follow, Store
from ...transport.messages.peer import Ask, Batches
from .committed import Committed, as_failure
from .draft import Draft
from .outbox import Caller, Outbox
from .queue import Write
from .write_path import WritePath

_MAX_PAGE_BYTES = 4 * MIB
_BACKFILL_PATIENCE = 10
"""Nobody waits for a page, so it gets this many write timeouts: a large one must fit some time."""


class BackfillWrite(Write):
    is_backfill = True

    def __init__(
        self,
        caller: Caller,
        request: Store,
        stored: Callable[[int], Body],
        now: float,
        timeout_s: float,
    ) -> None:
        size = sum(batch.size for batch in request.batches) + 1
        super().__init__(caller, size, now, timeout_s)
        self._request, self._stored = request, stored
        self._prints = [
            fingerprints(batch.channel, batch.origin_name, decode_payload(batch.payload))
            for batch in request.batches
        ]
        self.needs_ids = any(self._prints)

    def join(self, draft: Draft) -> Callable[[], Body] | Body:
        request, state, before = self._request, draft.committed.state, draft.head
        for batch, prints in zip(request.batches, self._prints, strict=True):
            draft.backfill(batch, prints)
        if holes := request.holes.minus(state.held).minus(state.holes):
            draft.changes.append(Holes(holes))
        draft.changes += request.controls
        events = draft.head - before
        # A batch that was passed over may be in this very group, so the page shares its fate.
        return (lambda: self._stored(events)) if draft.changes else self._stored(0)


class Backfill:
    def __init__(
        self, settings: Settings, committed: Committed, path: WritePath, outbox: Outbox
    ) -> None:
        self._committed, self._path, self._outbox = committed, path, outbox
        self._timeout_s = settings.write_timeout * _BACKFILL_PATIENCE
        self._unsent: Feed | None = None
        """What the link has not heard yet. None until its first feed."""
        self._follower: Caller | None = None

    def link_joined(self) -> None:
        self._unsent = self._follower = None

    def follow(self, caller: Caller, request: Follow) -> None:
        state = self._committed.state
        if self._unsent is None:
            removed, peers = self._committed.retained.removed, state.controls.get(PEERS, {})
            self._unsent = Feed(state.head, Inventory(), Inventory())
            self._outbox.reply(caller, Feed(state.head, state.held, state.holes, removed, peers))
        elif not request.wait or self._has_news():
            self._outbox.reply(caller, self._take_feed())
        else:
            self._follower = caller

    def _has_news(self) -> bool:
        feed = self._unsent
        return feed is not None and bool(feed.held or feed.holes or feed.removed)

    def _take_feed(self) -> Feed:
        feed = self._unsent or Feed(0, Inventory(), Inventory())
        feed.head = self._committed.state.head
        self._unsent = Feed(feed.head, Inventory(), Inventory())
        return feed

    def wake(self) -> None:
        if self._follower and self._has_news():
            follower, self._follower = self._follower, None
            self._outbox.reply(follower, self._take_feed())

    def on_commit(self, changes: list[Change]) -> None:
        for change in changes:
            if isinstance(change, Entry):
                if self._unsent is not None:
                    self._unsent.held.add(*change.batch.span)
            elif isinstance(change, Holes):
                if self._unsent is not None:
                    self._unsent.holes.update(change.missing)
                for channel in change.missing.channels:
                    events = change.missing.on(channel.__eq__).count()
                    lacking = counted(events, "event")
                    message = f"a peer no longer has {lacking} of {channel} that we lack"
                    self._outbox.audit("hole", message, channel=channel, events=events)

    def on_retained(self) -> None:
        if self._unsent is not None:
            self._unsent.removed = self._committed.retained.removed
            self.wake()

    def store(self, caller: Caller, request: Store, now: float) -> None:
        def stored(events: int) -> Body:
            self._path.counters.backfilled += events
            # A link that has since been replaced must not take its successor's news.
            is_current = self._outbox.is_from("peer-link", caller.address)
            return self._take_feed() if is_current else Done()

        self._path.submit(BackfillWrite(caller, request, stored, now, self._timeout_s))

    def serve(self, caller: Caller, ask: Ask) -> None:
        committed = self._committed
        ask.until = min(ask.until, committed.state.head)
        ask.after = min(max(ask.after, committed.retained.removed.head), ask.until)
        ask.max_bytes = min(ask.max_bytes, _MAX_PAGE_BYTES)
        pager = BatchPager(ask.wanted, ask.after, ask.max_bytes)
        if not ask.wanted or ask.after == ask.until:
            self._outbox.reply(caller, Batches(pager.encode(), ask.until, False))
        elif ask.after >= committed.window.reach:
            more = committed.window.fill(pager, ask.until)
            self._outbox.reply(caller, Batches(pager.encode(), pager.position, more))
        else:
            committed.read(ask, lambda page: self._pass_on(caller, page))

    def _pass_on(self, caller: Caller, page: Body) -> None:
        self._outbox.reply(caller, page if isinstance(page, Batches) else as_failure(page))
