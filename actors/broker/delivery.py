"""Answers polls: from the window if that reaches back far enough, and otherwise through the reader.

Both fill the same pager with the same filter, so a subscriber cannot tell which answered. The
broker keeps nothing about a subscriber but the poll that is waiting right now.
"""

from collections.abc import Callable

from ...model.cursor import OLDEST
from ...model.errors import CursorExpiredError, NodeUnavailableError, TidelogError
from ...model.filter import Filter
from ...model.limits import MAX_TAIL_ENTRIES
from ...model.paging import NO_ITEMS, EventPager
from ...model.steps import Steps
from ...transport.messages.client import Events, Locate, Located, Poll
from ...transport.messages.internal import EventsRead, FindLast, FindSince, Found, ReadEvents
from .committed import Committed, RetentionUnderWayError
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

    def locate(self, caller: Caller, request: Locate) -> Work[Located]:
        committed, state = self._committed, self._committed.state
        seq, head, repairs = state.head, state.head, state.repairs()
        if request.after is not None:
            seq, repairs = yield from self.start(request.filter, request.after, 0)
        elif request.since_ms is not None or request.last:
            query = (
                FindLast(request.filter, request.last or 0, head)
                if request.since_ms is None
                else FindSince(request.since_ms, head)
            )
            found = yield from committed.read(query, Found, caller.key)
            seq = found.seq - 1 if found.seq else head
        return Located(str(state.cursor(seq)), head, repairs)

    def poll(self, caller: Caller, request: Poll) -> Work[Events]:
        state, filter = self._committed.state, request.filter
        after, repairs = yield from self.start(filter, request.after, request.repairs)
        goal = state.head if request.until is None else max(after, min(state.head, request.until))
        # A page stops at a gap, so that the next poll can name it.
        gaps = [gap for gap in state.gaps if gap.repair > repairs]
        until = min([goal] + [gap.first - 1 for gap in gaps if gap.first > after])
        try:
            page = yield from self._read(
                caller, ReadEvents(filter, after, until, request.max_events, request.takes_tables)
            )
        except RetentionUnderWayError:
            return Events(NO_ITEMS, request.after, True, repairs)
        page.truncated |= until < goal
        if request.wait_s and not page.count and not page.truncated:
            page = yield from self._wait(caller, request, page.position)
        elif not self._outbox.has_room(caller, page.slices):
            raise NodeUnavailableError("too many pages are waiting to be read. Try again.")
        return Events(page.slices, str(state.cursor(page.position)), page.truncated, repairs)

    def _read(self, caller: Caller, query: ReadEvents) -> Work[EventsRead]:
        committed, filter, after = self._committed, query.filter, query.after
        # The window is quicker to go through than all the channels that a pattern could match.
        is_in_window = "*" in filter.channel and after >= committed.window.reach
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

    def start(self, filter: Filter, after: str, repairs: int) -> Steps[tuple[int, int]]:
        """Where reading starts, and how many repairs are older than this reader."""
        state, retention = self._committed.state, self._committed.retention
        floor = retention.floor
        if after == OLDEST:
            return floor, state.repairs()
        seq, gaps = state.resolve(after), [gap for gap in state.gaps if gap.repair > repairs]
        if seq < floor:
            removed = retention.removed.channels
            if (yield from self._committed.channels.have_events(removed, filter, seq)):
                raise self._expired(filter, after, retention.floor, "retention has removed events")
            if any(seq < gap.last <= floor for gap in gaps):
                raise self._expired(filter, after, floor, "damage has destroyed events")
            seq = floor
        for gap in gaps:
            if gap.first - 1 <= seq < gap.last:
                raise self._expired(filter, after, gap.last, "damage has destroyed events")
        return seq, repairs

    def _expired(self, filter: Filter, after: str, seq: int, cause: str) -> TidelogError:
        oldest = str(self._committed.state.cursor(seq))
        message = f"cannot read {filter.channel} after {after}: {cause}"
        self._outbox.audit(CursorExpiredError.code, message, channel=filter.channel, cursor=after)
        return CursorExpiredError(f"{message}. Resume after {oldest}.", oldest)
