"""Polls that wait for events, and the task that finds them their pages after a commit.

Invariant: a waiter that has no page has been offered every entry up to `position(waiter)`.

Publishers are answered first, and waking follows in rounds, so it may lag behind the head. A round
costs nothing for those who wait on other channels or subjects.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

from ...model.batch import Entry, Stored
from ...model.errors import NodeUnavailableError
from ...model.filter import Filter, is_among
from ...model.limits import MIB
from ...model.paging import NO_ITEMS, EventPager, fill
from ...model.run import OpenRun
from ...model.steps import Steps, parts
from ...transport.messages.internal.reader import EventsRead
from .committed import Committed
from .outbox import OWNER
from .tasks import Tasks, Wait, Work

_FILTER_BYTES_PER_KEY = 16 * MIB
_LEFT = EventsRead(NO_ITEMS, 0, 0, False)


@dataclass(slots=True, eq=False)
class _Waiter:
    filter: Filter
    after: int
    max_events: int
    wait: Wait
    page: EventsRead | None = None


_BySubject = dict[str | None, dict[_Waiter, None]]


class Waiters:
    def __init__(self, committed: Committed, tasks: Tasks, most_local: int) -> None:
        self._committed, self._tasks, self._most_local = committed, tasks, most_local
        self._by_name: dict[str, _BySubject] = {}
        self._by_pattern: dict[str, _BySubject] = {}
        self._counts, self._bytes = Counter[str](), Counter[str]()
        self._offered = committed.state.head
        self._is_waking = False

    def wait(self, key: str, filter: Filter, max_events: int, deadline: float) -> Work[EventsRead]:
        """For a poll that nothing up to the head matches."""
        size = filter.size()
        if key == OWNER and self._counts[key] >= self._most_local:
            raise NodeUnavailableError(
                f"{self._most_local:,} local subscribers are waiting already, "
                "which is all that the node's limit on connections allows."
            )
        if self._bytes[key] + size > _FILTER_BYTES_PER_KEY:
            raise NodeUnavailableError("the filters of this client's waiting polls are too large.")
        waiter = _Waiter(filter, self._committed.state.head, max_events, Wait("events", deadline))
        channels = self._by_name if filter.is_one_channel else self._by_pattern
        subjects = channels.setdefault(filter.channel, {})
        subjects.setdefault(filter.subject, {})[waiter] = None
        self._counts[key] += 1
        self._bytes[key] += size
        try:
            yield waiter.wait
            return waiter.page or EventsRead(NO_ITEMS, 0, self._position(waiter), False)
        finally:
            waiter.page = _LEFT  # A round may still list it, and must not keep its page.
            self._counts[key] -= 1
            self._bytes[key] -= size
            del subjects[filter.subject][waiter]
            if not subjects[filter.subject]:
                del subjects[filter.subject]
                if not subjects:
                    del channels[filter.channel]

    def _position(self, waiter: _Waiter) -> int:
        return max(waiter.after, self._offered)

    def on_commit(self, entries: list[Stored]) -> None:
        if self._is_waking or not entries:
            return
        if self._by_name or self._by_pattern:
            self._is_waking = True
            self._tasks.start("wake", self._wake(entries))
        else:
            self._offered = entries[-1].last

    def _wake(self, entries: list[Stored]) -> Steps[None]:
        state, window = self._committed.state, self._committed.window
        while entries:
            yield from self._round(entries)
            self._offered = entries[-1].last
            entries = window.after(self._offered) if self._offered >= window.reach else []
        if self._offered < state.head:  # The window has moved on, so all must ask again.
            for subjects in [*self._by_name.values(), *self._by_pattern.values()]:
                for waiters in subjects.values():
                    for waiter in waiters:
                        self._give(waiter, EventsRead(NO_ITEMS, 0, self._position(waiter), True))
            self._offered = state.head
        self._is_waking = False

    def _give(self, waiter: _Waiter, page: EventsRead) -> None:
        if waiter.page is None:
            waiter.page = page
            self._tasks.wake(waiter.wait)

    def _round(self, entries: list[Stored]) -> Steps[None]:
        by_channel = defaultdict[str, list[Entry]](list)
        for entry in entries:
            if isinstance(entry, Entry):
                by_channel[entry.batch.channel].append(entry)
            elif self._by_pattern or not self._by_name.keys().isdisjoint(entry.channels):
                for single in OpenRun(entry.run).entries():
                    by_channel[single.batch.channel].append(single)
                yield
        for name in [name for name in by_channel if name in self._by_name]:
            if subjects := self._by_name.get(name):
                yield from self._offer(subjects, by_channel[name], entries[-1].last)
        for pattern, subjects in list(self._by_pattern.items()):
            matching: list[Entry] = []
            for names in parts(list(by_channel)):
                matching += [e for n in names if is_among(pattern, n) for e in by_channel[n]]
                yield
            if matching:
                matching.sort(key=lambda entry: entry.seq)
                yield from self._offer(subjects, matching, entries[-1].last)

    def _offer(self, subjects: _BySubject, entries: list[Entry], until: int) -> Steps[None]:
        """`entries` are the round's on the channels that these waiters named."""
        about: dict[str | None, list[Entry]] = defaultdict(list, {None: entries})
        if len(subjects) > (None in subjects):
            for entry in entries:
                for subject in subjects.keys() & self._committed.selector.columns(entry).subjects:
                    if subject is not None:
                        about[subject].append(entry)
                yield
        for subject, theirs in about.items():
            alike = defaultdict[tuple[Filter, int], list[_Waiter]](list)
            for waiters in parts(list(subjects.get(subject, ()))):
                for waiter in waiters:
                    if waiter.page is None and waiter.after < until:
                        alike[waiter.filter, self._position(waiter)].append(waiter)
                yield
            for waiters in alike.values():  # Pages can be large, so one is made at a time.
                if page := (yield from self._page(waiters[0], theirs, until)):
                    for waiter in waiters:
                        self._give(waiter, page)
                yield

    def _page(self, waiter: _Waiter, entries: list[Entry], until: int) -> Steps[EventsRead | None]:
        after = self._position(waiter)
        pager = EventPager(waiter.filter, after, waiter.max_events, self._committed.selector)
        is_whole = yield from fill(pager, (entry for entry in entries if entry.seq > after))
        position = until if is_whole else pager.position
        if not pager.items:
            return None
        return EventsRead(pager.encode(), len(pager.items), position, not is_whole)
