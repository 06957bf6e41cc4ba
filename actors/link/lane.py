"""The channels of one priority in a session: what each side has offered, and how far each is.

Release 1 has one lane, in which all news is offered and then asked for. Otherwise the peer's ask
stands: what was published here is pushed with its offer, for as long as the peer keeps up.
"""

from collections import Counter, deque
from collections.abc import Callable, Collection, Container, Iterable
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

from msgspec import msgpack

from ...model.limits import MAX_NUMBER
from ...model.policies import Priority
from ...model.ranges import Inventory
from ...model.terms import DEFAULT_PING_S
from ...transport.messages.internal.reader import ReadBatches, SpansFound
from ...transport.messages.peer import Declined, Notice, Start, Superseded
from .backfill import Backfill
from .first_offer import FirstOffer, since_the_last_of, worth_naming
from .holdings import Holdings
from .pipe.pipe import ANSWER_DELAY_S
from .pushes import PUSH_BYTES, STANDING_BYTES

_RELAY_DELAY_S = 0.1
"""In a mesh the origin's own offer usually comes first, and makes this one needless."""
_STANDBY_DELAY_S = 1.0
_OLD_REPORT_DELAY_S = 0.25
_CHANNELS_WITH_HOLES = 20
_STALE_EVENTS = 1000
"""A lane with no news says so after this many in others, so that the peer's bookmark moves on."""
_NEVER = float("inf")


@dataclass(frozen=True, slots=True)
class Pace:
    ping_s: float | None = None
    """None for release 1."""
    linger_s: float = 0.0
    pushes_relayed: bool = False


class _Progress(NamedTuple):
    position: int
    seen: int | None
    lacking: int


@dataclass(slots=True)
class Push:
    """A notice, and how to read the batches that can stand in for its offer."""

    notice: Notice
    read: ReadBatches


class Lane:
    def __init__(
        self,
        priority: Priority,
        sends: Callable[[str], bool],
        receives: Callable[[str], bool],
        pace: Pace,
        full: Container[str] = (),
    ) -> None:
        self.priority, self.sends, self._pace = priority, sends, pace
        self.backfill = Backfill(receives, pace.ping_s, full)
        self.their_last: Notice | None = None
        self.their_start: Start | None = None
        self.their_wanted = msgpack.encode(Inventory())
        """Of the peer's last ask."""
        self.is_started = False
        self.is_reading = False
        """The next notice waits for the broker, and no other may pass it."""
        self.first_offer: FirstOffer | None = None
        """No news passes it."""
        self._was_asked = False
        self._start: Start | None = None
        self._origin_id: int | None = None

        # What the next notice with news will say.
        self._opening, self._gone = Inventory(), Inventory()
        self._offer, self._carried = Inventory(), Inventory()
        self._superseded = Inventory()
        """It is no news by itself."""
        self._news_after = 0
        """A place before all that `_offer` and `_carried` name."""
        self._news_at = self._report_at = _NEVER

        # What was said, and what came of it.
        self._head = self._offered = self._taken = 0
        self._pushed: deque[tuple[int, int]] = deque()
        """Each push that the peer has not reported: its head and its size."""
        self._is_peer_behind = False
        self._told: _Progress | None = None
        self._told_declined: Declined | None = None
        self._untold_bytes = 0

        # For `sync`.
        self._flush = self._flush_asked = self._flushed = 0
        self._wants_all = self._owes_all = self._wants_holes = self._owes_holes = False
        self.their_holes: dict[str, int] = {}
        self._awaited_head = 0
        """The peer waits to hear that we have come this far."""
        self._ours_alone = Inventory()
        """On channels that only flow this way: what we hold, and the peer has not shown to."""
        self._shown = Inventory()
        """What the peer offered before this lane had started."""

    # How far the peer has come

    @property
    def _has_news(self) -> bool:
        return any((self.first_offer, self._opening, self._offer, self._carried, self._gone))

    @property
    def has_reported(self) -> bool:
        return self.their_last is not None and self.their_last.seen is not None

    @property
    def has_their_offer(self) -> bool:
        return self.their_last is not None and not self.their_last.is_stretch

    @property
    def has_opened(self) -> bool:
        """Whether both first offers have crossed whole, and an ask after each."""
        is_ours_over = self._was_asked and not self.first_offer
        return is_ours_over and self.has_their_offer and self.backfill.was_answered

    def taken(self, head: int) -> int:
        """The peer holds all that it may have in this lane, up to this place in our journal."""
        if last := self.their_last:
            is_level = (last.seen, last.lacking) == (self._offered, 0) and not self._has_news
            self._taken = max(self._taken, head if is_level and self.is_started else last.position)
        return self._taken

    @property
    def declined(self) -> Collection[str]:
        """The channels on which the peer asks for nothing at present."""
        last = self.their_last
        return last.declined.firsts.channels if last and last.declined else ()

    def passed(self, head: int) -> int:
        """Like `taken`, for the channels that the peer has not declined."""
        last = self.their_last
        return max(self.taken(head), last.declined.passed if last and last.declined else 0)

    def taken_of(self, channel: str, head: int) -> int:
        return self.taken(head) if channel in self.declined else self.passed(head)

    def unsent(self) -> int | None:
        last = self.their_last
        if last is None or last.seen is None or self.first_offer:
            return None
        unoffered = sum(own.count() for own in (self._opening, self._offer, self._carried))
        return max(0, last.lacking + self._offered - last.seen) + unoffered

    def has_all_of(self, channel: str) -> bool:
        """Whether being level means that the peer has all that we have on `channel`."""
        if self.sends(channel):
            return True
        return self.backfill.receives(channel) and channel not in self._ours_alone.channels

    def _only_receives(self, channel: str) -> bool:
        return self.backfill.receives(channel) and not self.sends(channel)

    # Our journal

    def start(self, holdings: Holdings, now: float) -> Inventory:
        """Makes the first offer, and returns all that it names but for holes."""
        known, past = holdings.held.on(self.sends), holdings.past
        self._offer_all(known, holdings)
        self._name_superseded(holdings.superseded.on(self.sends).minus(self._opening))
        self._gone.update(holdings.holes.on(self.sends))
        self._ours_alone = holdings.held.on(self._only_receives).minus(self._shown)
        self.is_started, self._shown = True, Inventory()
        self._start = Start(0, past.head, past.epoch) if self._pace.ping_s else None
        self._origin_id = past.epoch
        self.hurry(now)
        return known

    def _offer_all(self, known: Inventory, holdings: Holdings) -> None:
        kept = known.minus(holdings.removed.held)
        self._opening.update(kept)
        self._name_gone(known.minus(kept), holdings)

    def _name_gone(self, gone: Inventory, holdings: Holdings) -> None:
        superseded = gone.shared_with(holdings.superseded) if holdings.superseded else Inventory()
        self._gone.update(gone.minus(superseded))
        self._name_superseded(superseded)

    def _name_superseded(self, superseded: Inventory) -> None:
        """To release 1 they are holes."""
        (self._superseded if self._pace.ping_s else self._gone).update(superseded)

    @property
    def opening_spans(self) -> int:
        return self._opening.count_spans() + self._superseded.count_spans()

    def hold_back(self, known: Inventory, holdings: Holdings, most_spans: int | None) -> FirstOffer:
        """Keeps the first offer until a search has cut it down."""
        if most_spans:
            self._superseded = worth_naming(self._superseded, self._opening)
        ends = holdings.removed.head, holdings.head
        self.first_offer = FirstOffer([*known.channels], self._opening, *ends, most_spans)
        self._opening = Inventory()
        return self.first_offer

    def resume(self, position: int, found: SpansFound, holdings: Holdings) -> None:
        """The peer's bookmark holds, so it knows of all that went before that."""
        assert self._start and self.first_offer
        self._start.position, self._gone = position, self._gone.on(set(found.worn).__contains__)
        self._gone.update(holdings.holes.on(self.sends))
        older = self.first_offer.rest.minus(found.spans)
        self._superseded = since_the_last_of(older, worth_naming(self._superseded, found.spans))

    def on_worn(self, channels: Collection[str], holdings: Holdings) -> None:
        """No search finds what was dropped since the lane started, so it is named as gone."""
        assert self.first_offer
        rest = self.first_offer.rest
        gone = rest.on(set(channels).__contains__).shared_with(holdings.removed.held)
        rest.subtract(gone)
        self._name_gone(gone, holdings)

    def on_found(self, found: SpansFound | None, now: float) -> None:
        """With nothing `found`, all the rest is offered."""
        first = self.first_offer
        assert first
        if found and found.position < first.until:
            first.cut(found.spans, found.position)
        else:
            self._opening.update(found.spans.shared_with(first.rest) if found else first.rest)
            self.first_offer = None
        self.hurry(now)

    def on_commit(self, committed: Inventory, after: int, now: float) -> None:
        """All of it lies after `after`."""
        if self.is_started:
            self.taken(after)
            self._superseded.subtract(committed)  # The peer would not ask for what is named so.
            fresh = self.backfill.not_offered(committed)
            self._ours_alone.update(fresh.on(self._only_receives))
            if news := fresh.on(self.sends):
                self._add_news(news, after, now)
        self.backfill.on_commit(committed)
        self.note_progress(now)

    def _add_news(self, news: Inventory, after: int, now: float) -> None:
        is_standby = self.backfill.is_standby
        if not (self._offer or self._carried):
            self._news_after = after
        delay_s = _STANDBY_DELAY_S if is_standby else _RELAY_DELAY_S
        for span in news:
            is_first = not is_standby and (span[1] == self._origin_id or self._pace.pushes_relayed)
            (self._carried if is_first and self._pace.ping_s else self._offer).add(*span)
            delay_s = 0.0 if is_first else delay_s
        if self._is_peer_behind:
            delay_s = ANSWER_DELAY_S
        if not self.first_offer:
            self.hurry(now + delay_s + self._pace.linger_s)

    def on_holes(self, holes: Inventory, now: float) -> None:
        if self.is_started and (gone := holes.on(self.sends)):
            self._gone.update(gone)
            self.hurry(now + _RELAY_DELAY_S + self._pace.linger_s)

    def on_superseded(self, named: Inventory, now: float) -> None:
        if self.is_started and self._pace.ping_s:
            self._superseded.update(named.on(self.sends))
        else:
            self.on_holes(named, now)

    def on_served(self, is_truncated: bool, now: float) -> None:
        """While the peer catches up, news would only wait there, and take bytes from its pages."""
        if self._is_peer_behind and not is_truncated and self._has_news:
            self.hurry(now + self._pace.linger_s)
        self._is_peer_behind = is_truncated and self._pace.ping_s is not None
        self._was_asked = True
        if self.first_offer:
            self.first_offer.is_due |= not is_truncated

    # The peer's notices

    def on_notice(self, notice: Notice, held: Inventory, now: float) -> None:
        """Raises `ValueError` for a push that cannot be read."""
        backfill = self.backfill
        if self._pace.ping_s is None:
            notice.push = notice.start = notice.superseded = notice.declined = None
            notice.is_stretch = False
            backfill.check_overdue(now)
        if notice.start and self.their_last is None:
            self.their_start = notice.start
            backfill.start_at(min(notice.start.position, notice.head))
        if notice.push:
            notice.offered = backfill.on_push(notice.push, notice.head, held, now)
        else:
            backfill.on_offer(notice.offered, notice.head, held, now)
        if notice.superseded:
            backfill.on_superseded(notice.superseded)
        self._note_theirs(notice)
        if self.their_last is None or notice.flush > self._flush_asked:
            self._awaited_head, self._flush_asked = notice.head, notice.flush
            self._owes_all |= notice.wants_all and self._pace.ping_s is not None
        elif not self.has_their_offer:
            self._awaited_head = notice.head
        self._owes_holes |= notice.wants_holes and self._pace.ping_s is not None
        if notice.holes is not None:
            named_holes = islice(notice.holes.items(), _CHANNELS_WITH_HOLES)
            self.their_holes = {name: events for name, events in named_holes if self.sends(name)}
        notice.offered, notice.gone, notice.push = Inventory(), Inventory(), None
        notice.superseded, notice.names, self.their_last = None, {}, notice
        passed = notice.declined.passed if notice.declined else notice.position
        has_the_rest = notice.declined is not None and passed >= self._head
        self._is_peer_behind &= notice.lacking > 0 and not has_the_rest
        is_level = (notice.seen, notice.lacking) == (self._offered, 0) or has_the_rest
        if self.first_offer:
            self.first_offer.is_due |= is_level
        while self._pushed and (is_level or self._pushed[0][0] <= passed):
            self._pushed.popleft()
        self.note_progress(now)

    def _note_theirs(self, notice: Notice) -> None:
        """What the peer has shown to have need not be offered to it."""
        if notice.offered:
            for own in (self._opening, self._offer, self._carried):
                own.subtract(notice.offered)
            if self.first_offer:
                self.first_offer.rest.subtract(notice.offered)
        named = [notice.superseded.spans] if notice.superseded else []
        for theirs in (notice.offered, notice.gone, *named):
            if self.is_started:
                self._ours_alone.subtract(theirs)
            else:
                self._shown.update(theirs)

    # Flushes

    def request_flush(self, now: float, for_sync: bool) -> int:
        """Once the peer's `flushed` reaches the number returned, it has offered all it had."""
        self._flush += 1
        self._wants_holes |= for_sync and self._pace.ping_s is not None
        if for_sync and self._ours_alone and self._pace.ping_s:
            self._wants_all = self.their_start is None or self.their_start.position > 0
        self.hurry(now)
        return self._flush

    @property
    def is_flushing(self) -> bool:
        return self._flush > (self.their_last.flushed if self.their_last else 0)

    @property
    def flush_owed(self) -> int:
        """The peer's last flush, or 0 if that has been done."""
        return self._flush_asked if self._flush_asked > self._flushed else 0

    def flushed(self, number: int, holdings: Holdings, now: float) -> None:
        if self._owes_all:
            one_way = holdings.held.on(lambda c: self.sends(c) and not self.backfill.receives(c))
            self._offer_all(one_way, holdings)
        self._flushed, self._owes_all = number, False
        self.hurry(now)

    # Our notices

    def hurry(self, at: float) -> None:
        if self.is_started:
            self._news_at = min(self._news_at, at)

    def _progress(self) -> _Progress:
        return _Progress(self.backfill.position, self.backfill.seen, self.backfill.lacking())

    def note_progress(self, now: float, stored_bytes: int = 0) -> None:
        """The peer hears of it at once only if it waits to, or its credit runs low."""
        told, backfill = self._told, self.backfill
        if told is None:
            return
        self._untold_bytes += stored_bytes
        has_moved = (told.position, told.seen) != (backfill.position, backfill.seen)
        has_declined = self._told_declined != backfill.declined()
        has_moved |= has_declined
        is_awaited = has_moved and (told.position < self._awaited_head or told.seen is None)
        if self._pace.ping_s is None:
            if has_moved:
                self.hurry(now if told.position < self._awaited_head else now + _OLD_REPORT_DELAY_S)
        elif is_awaited or self._untold_bytes >= PUSH_BYTES:
            self._report_at = now
        elif self._report_at == _NEVER and (
            has_declined or told.seen != backfill.seen or told.lacking != backfill.lacking()
        ):
            self._report_at = now + min(ANSWER_DELAY_S, self._pace.ping_s)

    @property
    def notice_at(self) -> float:
        return _NEVER if self.is_reading else min(self._news_at, self._report_at)

    def can_ride_along(self, head: int) -> bool:
        """Whether it has something to say that is not worth a packet of its own."""
        is_stale = not self._has_news and head > self._head + _STALE_EVENTS
        return (
            self._told is not None
            and not self.is_reading
            and (self._report_at < _NEVER or is_stale)
        )

    def notice(self, head: int, now: float, holes: Iterable[Inventory] = ()) -> Notice | Push:
        """News that may linger is left out of one that is sent for the sake of a report."""
        made = self._notice(head, now)
        notice = made.notice if isinstance(made, Push) else made
        notice.declined = self._told_declined = self.backfill.declined()
        notice.wants_holes, self._wants_holes = self._wants_holes, False
        if self._owes_holes:
            notice.holes = self._count_holes(holes)
            is_done = notice.flushed >= self._flush_asked and notice.position >= self._awaited_head
            self._owes_holes = not is_done
        return made

    def _count_holes(self, holes: Iterable[Inventory]) -> dict[str, int]:
        counts = Counter[str]()
        for channel, _, start, stop in chain(*(own.on(self.backfill.receives) for own in holes)):
            counts[channel] = min(counts[channel] + stop - start, MAX_NUMBER)
        return dict(counts.most_common(_CHANNELS_WITH_HOLES))

    def _notice(self, head: int, now: float) -> Notice | Push:
        self._told, self._untold_bytes, self._report_at = self._progress(), 0, _NEVER
        if self.first_offer:
            return self._stretch(self.first_offer)
        if now < self._news_at and self._has_news:
            return Notice(self._head, *self._told, flush=self._flush, flushed=self._flushed)
        offer, carried, gone, self._head = self._offer, self._carried, self._gone, head
        notice = Notice(head, *self._told, offer, gone, self._flush, self._flushed)
        notice.start, notice.wants_all = self._start, self._wants_all
        if self._superseded:
            notice.superseded, self._superseded = Superseded(self._superseded, head), Inventory()
        has_credit = sum(size for _, size in self._pushed) < STANDING_BYTES
        push = None
        is_declined = any(channel in carried.channels for channel in self.declined)
        if (
            carried
            and has_credit
            and not (self._opening or self._start or self._is_peer_behind or is_declined)
        ):
            read = ReadBatches(msgpack.encode(carried), self._news_after, head, PUSH_BYTES)
            read.offered = msgpack.encode(offer)
            push = Push(notice, read)
        offer.update(carried)
        offer.update(self._opening)
        self._offered += offer.count()
        self._opening, self._gone = Inventory(), Inventory()
        self._offer, self._carried = Inventory(), Inventory()
        self._start, self._wants_all = None, False
        self._news_at = _NEVER if self._pace.ping_s else now + DEFAULT_PING_S
        return push or notice

    def _stretch(self, first: FirstOffer) -> Notice:
        """It says that nothing is flushed, since not all is offered."""
        notice = Notice(first.position, *self._progress(), flush=self._flush, is_stretch=True)
        if first.stretch is not None:
            notice.offered, first.stretch, first.is_due = first.stretch, None, False
            self._offered += notice.offered.count()
        notice.gone, notice.start, notice.wants_all = self._gone, self._start, self._wants_all
        self._gone, self._start, self._wants_all = Inventory(), None, False
        self._head, self._news_at = first.position, _NEVER
        return notice

    def on_pushed(self, head: int, size: int) -> None:
        self._pushed.append((head, size))
