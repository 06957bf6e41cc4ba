"""Answers polls: from the window if that reaches back far enough, and otherwise through the reader.

Both fill the same pager with the same filter, so a subscriber cannot tell which answered. The
broker keeps nothing about a subscriber but the poll that is waiting right now.
"""

from collections.abc import Callable

from ...model.cursor import OLDEST, repairs_in
from ...model.errors import CursorExpiredError, NodeUnavailableError
from ...model.filter import Filter
from ...model.limits import MAX_TAIL_ENTRIES
from ...model.paging import NO_ITEMS, EventPager
from ...model.steps import Steps
from ...transport.messages.client import Events, Locate, Located, Poll, PollLatest
from ...transport.messages.internal.reader import (
    EventsRead,
    FindLast,
    FindSince,
    Found,
    ReadEvents,
    ReadLatest,
)
from .committed import Committed, RetentionUnderWayError
from .expiry import Expired, Expiry, Start
from .outbox import Caller, Outbox
from .tasks import Work
from .waiters import Waiters

_MAX_WAIT_S = 30.0


class Delivery:
    def __init__(
        self, committed: Committed, waiters: Waiters, outbox: Outbox, clock: Callable[[], float]
    ) -> None:
        self._committed, self._waiters = committed, waiters
        self._outbox, self._clock = outbox, clock
        self.expiry = Expiry(committed)

    def locate(self, caller: Caller, request: Locate) -> Work[Located]:
        committed, state = self._committed, self._committed.state
        start, head, lost_ms = Start(state.head, self.expiry.known_now()), state.head, None
        if request.after is not None:
            start = yield from self.start(request.filter, request.after, 0)
        elif request.since_ms is not None or request.last:
            query = (
                FindLast(request.filter, request.last or 0, head)
                if request.since_ms is None
                else FindSince(request.since_ms, head)
            )
            found = yield from committed.read(query, Found, caller.key)
            start.seq = found.seq - 1 if found.seq else head
        if request.since_ms is not None:
            lost_ms = yield from self.expiry.lost_since(request.filter, request.since_ms)
        return Located(str(state.cursor(start.seq)), head, start.known, lost_ms)

    def poll(self, caller: Caller, request: Poll) -> Work[Events]:
        state, retention, filter = self._committed.state, self._committed.retention, request.filter
        drops = retention.dropped.serial
        start = yield from self.start(filter, request.after, request.repairs)
        after = start.seq
        goal = state.head if request.until is None else max(after, min(state.head, request.until))
        until = self._before_gap(start, goal)
        try:
            page = yield from self._read(
                caller, ReadEvents(filter, after, until, request.max_events, request.takes_tables)
            )
        except RetentionUnderWayError:
            return Events(NO_ITEMS, request.after, True, start.known)
        if retention.drops != drops and (yield from self._has_expired(filter, start)):
            return Events(NO_ITEMS, request.after, True, start.known)  # The page may have a gap.
        page.truncated |= until < goal
        if request.wait_s and not page.count and not page.truncated:
            page = yield from self._wait(caller, request, page.position)
        else:
            self._check_room(caller, page)
        return Events(page.slices, str(state.cursor(page.position)), page.truncated, start.known)

    def poll_latest(self, caller: Caller, request: PollLatest) -> Work[Events]:
        committed, state, filter = self._committed, self._committed.state, request.filter
        if request.until is not None and request.after != OLDEST:  # What has expired is not latest.
            start = Start(state.resolve(request.after), self.expiry.known_now())
        else:
            start = yield from self.start(filter, request.after, request.repairs)
        while True:
            drops, head = committed.retention.dropped.serial, state.head
            until = self._before_gap(start, head)
            page = EventsRead(NO_ITEMS, 0, until, False)
            if (yield from self.has_news(filter, start.seq)):
                query = ReadLatest(filter, start.seq, until, request.max_events)
                try:
                    page = yield from committed.read(query, EventsRead, caller.key)
                except RetentionUnderWayError:
                    return Events(NO_ITEMS, request.after, True, start.known)
            if drops != committed.retention.drops:  # A successor may have come after `until`.
                if request.until is None and (yield from self._has_expired(filter, start)):
                    return Events(NO_ITEMS, request.after, True, start.known)
                page.truncated = True
            page.truncated |= until < head
            if page.count or page.truncated or not request.wait_s:
                break
            start.seq, page = page.position, (yield from self._wait(caller, request, page.position))
            if not (page.count or page.truncated):
                break
            request.wait_s = 0.0
        self._check_room(caller, page)
        return Events(page.slices, str(state.cursor(page.position)), page.truncated, start.known)

    def _before_gap(self, start: Start, goal: int) -> int:
        """A page stops at a gap, so that the next poll can name it."""
        gaps = (gap for gap in self._committed.state.gaps if gap.repair > repairs_in(start.known))
        return min([goal] + [gap.first - 1 for gap in gaps if gap.first > start.seq])

    def _has_expired(self, filter: Filter, start: Start) -> Steps[bool]:
        after = str(self._committed.state.cursor(start.seq))
        return isinstance((yield from self.expiry.start(filter, after, start.known)), Expired)

    def _check_room(self, caller: Caller, page: EventsRead) -> None:
        if not self._outbox.has_room(caller, page.slices):
            raise NodeUnavailableError("too many pages are waiting to be read. Try again.")

    def _read(self, caller: Caller, query: ReadEvents) -> Work[EventsRead]:
        committed, filter, after = self._committed, query.filter, query.after
        # The window is quicker to go through than all the channels that a pattern could match.
        is_in_window = not filter.is_one_channel and after >= committed.window.reach
        if after == query.until or not (is_in_window or (yield from self.has_news(filter, after))):
            return EventsRead(NO_ITEMS, 0, query.until, False)
        # So far behind, it reads packs, which are quicker than entries one by one.
        is_far = query.takes_tables and committed.window.count_after(after) > MAX_TAIL_ENTRIES
        if after < committed.window.reach or is_far:
            return (yield from committed.read(query, EventsRead, caller.key))
        pager = EventPager(filter, after, query.max_events, committed.selector)
        more = yield from committed.window.fill(pager, query.until, query.takes_tables)
        return EventsRead(pager.encode(), len(pager.items), pager.position, more)

    def _wait(self, caller: Caller, request: Poll, position: int) -> Work[EventsRead]:
        if position == self._committed.state.head:  # Else it moved while the page was being read.
            deadline = self._clock() + min(request.wait_s, _MAX_WAIT_S)
            page = yield from self._waiters.wait(
                caller.key, request.filter, request.max_events, deadline
            )
            if self._outbox.has_room(caller, page.slices):
                return page
        return EventsRead(NO_ITEMS, 0, position, True)

    def has_news(self, filter: Filter, after: int) -> Steps[bool]:
        """Whether one of the filter's channels has an event after `after`."""
        return self._committed.channels.have_events(self._committed.state.channels, filter, after)

    def start(self, filter: Filter, after: str, known: int) -> Steps[Start]:
        if isinstance(start := (yield from self.expiry.start(filter, after, known)), Start):
            return start
        message = f"cannot read {filter.channel} after {after}: {start.cause}"
        self._outbox.audit(CursorExpiredError.code, message, channel=filter.channel, cursor=after)
        raise CursorExpiredError(f"{message}. Resume after {start.cursor}.", start.cursor)
