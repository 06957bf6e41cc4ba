"""Answers polls: from the window if that reaches back far enough, and otherwise through the reader.

Both fill the same pager with the same filter, so a subscriber cannot tell which answered. The
broker keeps nothing about a subscriber but the poll that is waiting right now.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from ...model.batch import Change, Entry
from ...model.cursor import OLDEST
from ...model.errors import CursorExpiredError, TidelogError
from ...model.filter import Filter
from ...model.paging import EventPager
from ...model.payload import decode_payload
from ...transport.messages.client import Events, Locate, Located, Poll
from ...transport.messages.envelope import Body
from ...transport.messages.internal import (
    EventsRead,
    FindLast,
    FindSince,
    FloorMoved,
    Found,
    ReadEvents,
)
from .committed import Committed, as_failure
from .outbox import Caller, Outbox

_MAX_WAIT_S = 30.0
_MAX_WAITING = 10_000
_NO_SLICES = EventPager(Filter("*"), 0, 0).encode()
_ANY = "*"


@dataclass(slots=True, eq=False)
class _Waiter:
    """A poll for which nothing up to the head matches."""

    caller: Caller
    request: Poll
    deadline: float


class Delivery:
    def __init__(self, committed: Committed, outbox: Outbox, clock: Callable[[], float]) -> None:
        self._committed, self._outbox, self._clock = committed, outbox, clock
        self._waiting: dict[tuple[str, str | None], dict[_Waiter, None]] = {}
        """By channel and subject, so a commit costs nothing for those who wait on others."""
        self._waiting_count = 0
        self.next_deadline = float("inf")

    def locate(self, caller: Caller, request: Locate) -> None:
        state, filter = self._committed.state, request.filter
        filter.check()
        head = state.head

        def answer(seq: int, repairs: int) -> None:
            self._outbox.reply(caller, Located(str(state.cursor(seq)), head, repairs))

        def found(reply: Body) -> None:
            if isinstance(reply, Found):
                answer(reply.seq - 1 if reply.seq else head, state.repairs())
            else:
                self._outbox.reply(caller, as_failure(reply))

        if request.after is not None:
            answer(*self.start(filter, request.after, 0))
        elif request.since_ms is not None:
            self._committed.read(FindSince(request.since_ms, head), found)
        elif request.last:
            self._committed.read(FindLast(filter, request.last, head), found)
        else:
            answer(head, state.repairs())

    def poll(self, caller: Caller, request: Poll) -> None:
        committed, filter = self._committed, request.filter
        filter.check()
        after, request.repairs = self.start(filter, request.after, request.repairs)
        goal = committed.state.head
        if request.until is not None:
            goal = max(after, min(goal, request.until))
        # A page stops at a gap, so that the next poll can name it.
        gaps = [gap for gap in committed.state.gaps if gap.repair > request.repairs]
        until = min([goal] + [gap.first - 1 for gap in gaps if gap.first > after])

        def answer(page: Body) -> None:
            if isinstance(page, EventsRead):
                page.truncated |= until < goal
                self._answer(caller, request, page)
            elif isinstance(page, FloorMoved):
                self._outbox.reply(caller, Events(_NO_SLICES, request.after, True, request.repairs))
            else:
                self._outbox.reply(caller, page)

        if after == until or committed.state.last_seq(filter) <= after:
            answer(EventsRead(_NO_SLICES, 0, until, False))
        elif after >= committed.window.reach:
            pager = EventPager(filter, after, request.max_events)
            more = committed.window.fill(pager, until)
            answer(EventsRead(pager.encode(), len(pager.items), pager.position, more))
        else:
            committed.read(ReadEvents(filter, after, until, request.max_events), answer)

    def start(self, filter: Filter, after: str, repairs: int) -> tuple[int, int]:
        """Where reading starts, and how many repairs are older than this reader."""
        state, removed = self._committed.state, self._committed.retained.removed
        if after == OLDEST:
            return removed.head, state.repairs()
        seq, gaps = state.resolve(after), [gap for gap in state.gaps if gap.repair > repairs]
        if seq < removed.head:
            if removed.last_seq(filter) > seq:
                raise self._expired(filter, after, removed.head, "retention has removed events")
            if any(seq < gap.last <= removed.head for gap in gaps):
                raise self._expired(filter, after, removed.head, "damage has destroyed events")
            seq = removed.head
        for gap in gaps:
            if gap.first - 1 <= seq < gap.last:
                raise self._expired(filter, after, gap.last, "damage has destroyed events")
        return seq, repairs

    def _expired(self, filter: Filter, after: str, seq: int, cause: str) -> TidelogError:
        oldest = str(self._committed.state.cursor(seq))
        message = f"cannot read {filter.channel} after {after}: {cause}"
        self._outbox.audit(CursorExpiredError.code, message, channel=filter.channel, cursor=after)
        return CursorExpiredError(f"{message}. Resume after {oldest}.", oldest)

    def _answer(self, caller: Caller, request: Poll, page: EventsRead) -> None:
        state = self._committed.state
        if request.wait_s and not page.count and not page.truncated:
            if page.position < state.head:
                page.truncated = True  # The head moved while the reader was looking.
            elif self._waiting_count < _MAX_WAITING:
                self._wait(
                    _Waiter(caller, request, self._clock() + min(request.wait_s, _MAX_WAIT_S))
                )
                return
        cursor = str(state.cursor(page.position))
        self._outbox.reply(caller, Events(page.slices, cursor, page.truncated, request.repairs))

    # Waiting polls

    def _wait(self, waiter: _Waiter) -> None:
        self._waiting.setdefault(_group(waiter.request.filter), {})[waiter] = None
        self._waiting_count += 1
        self.next_deadline = min(self.next_deadline, waiter.deadline)

    def _wake(self, waiter: _Waiter, slices: bytes, position: int, truncated: bool) -> None:
        key = _group(waiter.request.filter)
        del self._waiting[key][waiter]
        if not self._waiting[key]:
            del self._waiting[key]
        self._waiting_count -= 1
        cursor = str(self._committed.state.cursor(position))
        self._outbox.reply(waiter.caller, Events(slices, cursor, truncated, waiter.request.repairs))

    def on_commit(self, changes: list[Change]) -> None:
        if not self._waiting:
            return
        entries = [change for change in changes if isinstance(change, Entry)]
        if not entries:
            return
        pages: dict[Filter, tuple[bytes, int, bool] | None] = {}
        for key in self._waiting.keys() & _groups(entries):
            for waiter in list(self._waiting[key]):
                filter = waiter.request.filter
                if filter not in pages:
                    pager = EventPager(filter, entries[0].seq - 1, waiter.request.max_events)
                    whole = all(map(pager.offer, entries))
                    pages[filter] = (
                        (pager.encode(), pager.position, not whole) if pager.items else None
                    )
                if page := pages[filter]:
                    self._wake(waiter, *page)

    def tick(self, now: float) -> None:
        if now < self.next_deadline:
            return
        self.next_deadline = float("inf")
        for waiter in [waiter for waiters in self._waiting.values() for waiter in waiters]:
            if waiter.deadline <= now:
                self._wake(waiter, _NO_SLICES, self._committed.state.head, False)
            else:
                self.next_deadline = min(self.next_deadline, waiter.deadline)


def _group(filter: Filter) -> tuple[str, str | None]:
    return _ANY if _ANY in filter.channel else filter.channel, filter.subject


def _groups(entries: list[Entry]) -> set[tuple[str, str | None]]:
    """Every group of waiters that `entries` could have events for."""
    groups: set[tuple[str, str | None]] = set()
    for entry in entries:
        subjects = None, *decode_payload(entry.batch.payload).subject
        groups.update(product((entry.batch.channel, _ANY), subjects))
    return groups
