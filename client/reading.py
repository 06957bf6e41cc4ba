"""A reader's place in the journal. The client holds it, so a node's restart is invisible."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Generic

from ..model.cursor import OLDEST, Cursor
from ..model.errors import (
    InvalidConfigError,
    InvalidCursorError,
    InvalidEventError,
    NodeUnavailableError,
    SubscriptionNotFoundError,
    TidelogError,
)
from ..model.event import Data, Event, Page
from ..model.filter import Filter
from ..model.limits import MAX_MESSAGE_BYTES
from ..model.paging import decode_slices
from ..model.units import format_time, to_the_second
from ..transport.messages.client import Done, Events, Locate, Located, Poll, PollLatest
from ..transport.messages.consumers import Commit, OpenConsumer
from ..transport.messages.features import LISTS, POLICIES
from .models import Model, converter_for
from .period import Moment, Period, milliseconds, timestamp
from .protocol import Conversation, Flow

Types = str | Iterable[str] | None
Channels = str | Iterable[str]

BULK_EVENTS = 1000
"""Larger pages are slower: once decoded, they no longer fit the processor's cache."""
LONGEST_POLL_S = 10.0


def make_filter(channel: Channels, type: Types, subject: str | None) -> Filter:
    is_several = isinstance(channel, Iterable) and not isinstance(channel, str | bytes)
    names = [*channel] if is_several else [channel]
    for name in names:
        if not isinstance(name, str):
            raise InvalidEventError(f"{name!r:.220} is not a channel name or pattern. Use text.")
    # A consumer's order is no change.
    channel = ",".join(sorted({*re.split(", *", ",".join(names))}))  # type: ignore[arg-type]
    types = tuple(type) if isinstance(type, Iterable) and not isinstance(type, str) else (type,)
    filter = Filter(channel, () if type is None else types, subject)  # type: ignore[arg-type]
    filter.check()
    return filter


def make_start(
    filter: Filter, after: str | None, since: Moment | None, last: int | None, default: str | None
) -> Locate:
    if [after, since, last].count(None) < 2:
        raise InvalidConfigError("after, since and last each say where to start. Give only one.")
    if [after, since, last].count(None) == 3:
        after = default
    if after is not None and not isinstance(after, str):
        raise InvalidCursorError(f'{after!r} is not a cursor. A cursor is a string, such as "0".')
    if last is not None and not (isinstance(last, int) and 0 <= last < 1 << 62):
        raise InvalidConfigError(f"last: {last!r} is not a count of events.")
    since_ms = None if since is None else milliseconds(timestamp("since", since))
    return Locate(filter, after, since_ms, last)


def make_commit(consumer: str, cursor: str) -> Commit:
    if cursor == OLDEST:
        raise InvalidCursorError("a commit never moves back. See `tidelog consumer reset`.")
    Cursor.parse(cursor)
    return Commit(consumer, cursor)


def _slices_of(page: Events) -> bytes:
    if not page.is_compressed:
        return page.slices
    from ..model.compression import decompress  # Importing zstd would slow down every command.

    return decompress(page.slices, MAX_MESSAGE_BYTES)


def _warn(message: str) -> None:
    import logging

    logging.getLogger("tidelog").warning("%s", message)


class Reading(Generic[Data]):
    def __init__(
        self,
        conversation: Conversation,
        start: Locate,
        raw: bool,
        consumer: str | None = None,
        latest: bool = False,
        model: Model[Data] = None,
        period: Period | None = None,
    ) -> None:
        """With `raw`, JSON data is not parsed: it stays `msgspec.Raw`, exactly as written."""
        self.conversation, self._start, self._period = conversation, start, period
        self.converter = converter_for(model, raw)
        """If there is one, what is handed out has yet to pass through `convert`."""
        self._parse = not (raw or self.converter)
        self.filter, self._consumer = start.filter, consumer
        self._kind = PollLatest if latest else Poll
        self._subjects: set[tuple[str | None, str | None]] | None = None
        """Those handed out, if each may be only once."""
        if latest and (start.since_ms is not None or start.last is not None):
            raise InvalidConfigError("latest does not go with since or last.")
        self.buffer: deque[Event] = deque()
        """Fetched, and not handed out yet."""
        self.handed: str | None = None
        self.truncated = True
        self._closed = False
        self._fetched = OLDEST
        self._repairs = 0
        self._until: int | None = None
        self._slices: bytes | None = None
        self._failure: TidelogError | None = None

    @property
    def cursor(self) -> str:
        return (self.buffer and self.handed) or self._fetched

    def close(self) -> None:
        self._closed = True

    def is_closed(self) -> bool:
        return self._closed or self.conversation.closed

    def open(self, history_only: bool = False) -> Flow[None]:
        if self._kind is PollLatest:
            yield from self.conversation.require(POLICIES)
        if len(self.filter.patterns) > 1:
            yield from self.conversation.require(LISTS)
        located = yield from self.conversation.request(self._start, Located)
        if located.lost_ms:
            _warn(
                f"some events of {self.filter.channel} from that time are gone. The last of them "
                f"arrived at {to_the_second(format_time(located.lost_ms / 1000))}."
            )
        if self._consumer is not None:
            opening = OpenConsumer(self._consumer, self.filter, located.cursor, located.repairs)
            located = yield from self.conversation.request(opening, Located)
        self._repairs = located.repairs
        if history_only:
            self._until = yield from self._locate_end(located)
            self._subjects = set() if self._kind is PollLatest else None
        # To a reader of history, "0" is whatever is oldest when the first page is read.
        if self._consumer or not (history_only and self._start.after == OLDEST):
            self._fetched = located.cursor

    def _locate_end(self, start: Located) -> Flow[int]:
        period = self._period
        if not period or period.clock == "event" or period.until == float("inf"):
            return start.head
        locate = Locate(self.filter, since_ms=milliseconds(period.until))
        end = yield from self.conversation.request(locate, Located)
        return max(Cursor.parse(own.cursor).seq for own in (start, end))

    def fetch(self, max_events: int, wait_s: float) -> Flow[None]:
        """Asks for one page. It may be empty, and still move the cursor."""
        yield from self._request(max_events, max(0.0, min(wait_s, LONGEST_POLL_S)))
        self._decode()

    def fetch_history(self) -> Flow[bool]:
        """Decodes one page while the node reads the next. Returns False once all is handed out."""
        if self._failure:
            raise self._failure
        if not self.truncated:
            self._decode()
            return bool(self.buffer)
        try:
            yield from self._request(BULK_EVENTS, 0.0)
        except TidelogError as error:
            self._decode()  # What came before the failure is handed out first.
            self._failure = error
        return True

    def _request(self, max_events: int, wait_s: float) -> Flow[None]:
        poll = self._kind(
            self.filter, self._fetched, max_events, wait_s, self._repairs, self._until, True
        )
        try:
            page = yield from self.conversation.request(
                poll, Events, wait_s, self.is_closed, meanwhile=self._decode
            )
        except NodeUnavailableError:
            self._check_open()
            raise
        self._decode()
        self.handed, self._fetched, self._slices = self._fetched, page.cursor, _slices_of(page)
        self._repairs, self.truncated = page.repairs, page.truncated

    def _decode(self) -> None:
        slices, self._slices = self._slices, None
        for part in decode_slices(slices) if slices else ():
            events = part.events(self._parse)
            if self._period and self._period.clock == "event":
                events = list(filter(self._period.has_time_of, events))
            if (subjects := self._subjects) is not None:  # One may be revised between two pages.
                events = [own for own in events if (own.channel, own.subject) not in subjects]
                subjects.update((own.channel, own.subject) for own in events)
            self.buffer += events

    def follow(self) -> Flow[None]:
        """Like `fetch`, for a reader that waits out an absent node and ends when closed."""
        try:
            self._check_open()
            yield from self.fetch(BULK_EVENTS, LONGEST_POLL_S)
        except SubscriptionNotFoundError:
            pass
        except NodeUnavailableError as error:
            _warn(f"waiting for the node: {error}")

    def hand_out(self) -> Iterator[Event]:
        while self.buffer and not self._closed:
            event = self.buffer.popleft()
            self.handed = event.cursor
            yield event

    def convert(self, event: Event) -> Event[Data]:
        return self.converter(event) if self.converter else event

    def converted(self, events: Iterator[Event]) -> Iterator[Event[Data]]:
        """Unlike a generator, a `map` goes on after it has raised."""
        return map(self.converter, events) if self.converter else events

    def commit(self, cursor: str | None) -> Flow[None]:
        if self._consumer is None:
            raise InvalidConfigError("consumer: only a subscription that names one can commit.")
        cursor = self.cursor if cursor is None else cursor
        yield from self.conversation.request(make_commit(self._consumer, cursor), Done)

    def poll(self, max_events: int, timeout_s: float) -> Flow[Page[Data]]:
        self._check_open()
        if not isinstance(max_events, int) or max_events < 1:
            raise InvalidConfigError(f"max_events: {max_events!r} is not a positive count.")
        clock, buffer = self.conversation.clock, self.buffer
        deadline = clock() + timeout_s
        while not buffer:
            yield from self.fetch(min(max_events, 1 << 30), deadline - clock())
            if clock() >= deadline:
                break
        count = min(max_events, len(buffer))
        events = self._take_fitting(count) if self.converter else self._take(count)
        return Page(events, self.cursor, bool(buffer) or self.truncated)

    def _take(self, count: int) -> list[Event]:
        events = [self.buffer.popleft() for _ in range(count)]
        if events:
            self.handed = events[-1].cursor
        return events

    def _take_fitting(self, count: int) -> list[Event]:
        """An event that does not fit ends the page. The next poll raises, and passes it."""
        events: list[Event] = []
        try:
            for event in islice(self.buffer, count):
                events.append(self.convert(event))
        except InvalidEventError:
            if not events:
                self._take(1)
                raise
        self._take(len(events))
        return events

    def _check_open(self) -> None:
        if self.is_closed():
            raise SubscriptionNotFoundError("the subscription was closed. Subscribe again.")
