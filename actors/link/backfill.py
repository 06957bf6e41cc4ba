"""The half of a lane that asks.

Invariant: this node holds, or has named as a hole, all that the peer offered up to `position` in
the peer's journal. Pages and pushes come in that journal's order and are stored in it, which keeps
each origin's order and keeps a reply after what it answers.
"""

from collections import deque
from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass
from itertools import islice

from msgspec.structs import replace

from ...model.batch import Batch, Fetched
from ...model.limits import KIB, MAX_NUMBER, MIB
from ...model.peer_record import MOST_EXCEPTIONS
from ...model.ranges import Inventory, Span
from ...model.steps import Steps, advance, finish
from ...transport.messages.peer import Ask, Batches, Crossing, Declined, Superseded
from .pages import MAX_OPENED_BYTES, check_page, find_fault, open_page, without
from .pushes import PUSH_BYTES, Pushes

TURN_S = 1.0
"""A peer that takes longer than this for a page no longer makes others wait."""

ASK_RETRY_S = 1.0
LARGEST_PAGE = 2 * MIB

_PAGE_S = 4 * TURN_S
_STORE_RETRY_S = 0.2
_STEPS_PER_TURN = 200
_REASK_S = 60.0
_OVERDUE_S = 90.0
_FIRST_PAGE, _SMALL_PAGE = 8 * KIB, 32 * KIB
"""What has arrived of a page is lost when a box is switched off, so the first is soon over."""
_FIRST_OLD_PAGE = 128 * KIB
_NEVER = float("inf")


@dataclass(slots=True)
class OpenAsk:
    """One page, from the ask until it has committed."""

    id: int
    ask: Ask
    asked_at: float
    answer: Batches | Crossing | None = None
    """Says where the page ends, which may be known long before it is all here."""
    answered_at: float = 0.0
    batches: list[Fetched] | None = None
    """The page's good batches, once it has been checked."""
    checking: Steps[list[str]] | None = None
    is_storing: bool = False


@dataclass(slots=True)
class _Pushed:
    batches: list[Batch]
    head: int
    admitted_at: float
    is_storing: bool = False


class Backfill:
    """Others read its fields, and set only `is_standby`."""

    def __init__(
        self, receives: Callable[[str], bool], ping_s: float | None, full: Container[str] = ()
    ) -> None:
        """`ping_s` is None for a peer of release 1. `full` has the channels that take nothing."""
        self.receives, self._ping_s, self._full = receives, ping_s, full
        self.wanted = Inventory()
        self.pushes = Pushes()
        self.seen: int | None = None
        self.position = 0
        self.asks: deque[OpenAsk] = deque()
        """In order. In a catch-up, one page is made while another crosses and a third is stored."""
        self.is_slow = self.was_answered = False
        self.is_standby = False
        """A newer connection to the same node does the asking and the pushing."""
        self.asked_at = -_NEVER
        self._due_since: float | None = None
        self.retry_at = 0.0
        self.problem: str | None = None
        # Places in the peer's journal: position <= _resume <= _covered <= _their_head.
        self._resume = 0
        """Where the next page starts. It passes what is refused, which `position` does not."""
        self._their_head = 0
        self._covered = 0
        """What the peer has up to here is held, a hole, wanted or refused."""
        self._pushed: _Pushed | None = None
        self._refused = Inventory()
        """What is wanted on channels that are full, or had a bad batch. It waits, so other channels
        need not."""
        self._superseded: Superseded | None = None
        """What the peer has named as such, until its successors are here."""
        self._unfinished: Ask | None = None
        """The last ask, if its page stopped short."""
        self._reask_at = self._arrived_at = 0.0
        self._retry_s = ASK_RETRY_S
        self._page_bytes = _FIRST_PAGE if ping_s else _FIRST_OLD_PAGE
        self._last_id = 0

    def lacking(self) -> int:
        lacking = self.wanted, self._refused, self.pushes.lacking
        return min(sum(inventory.count() for inventory in lacking), MAX_NUMBER)

    def not_offered(self, committed: Inventory) -> Inventory:
        """Of what has just been committed: what the peer has not shown to have."""
        rest = committed.minus(self.wanted)
        return rest.minus(self.pushes.lacking) if self.pushes.lacking else rest

    # What waits

    def _is_refused(self, channel: str) -> bool:
        return channel in self._refused.channels or channel in self._full

    def _refuse(self, channels: Container[str]) -> None:
        refused = self.wanted.on(channels.__contains__)
        self.wanted.subtract(refused)
        self._refused.update(refused)

    def declined(self) -> Declined | None:
        if not (self._refused and self._ping_s):
            return None
        origins = self._refused.channels.items()
        firsts = ((name, id, own.bounds[0]) for name, of in origins for id, own in of.items())
        spans = [(*first, first[2] + 1) for first in islice(firsts, MOST_EXCEPTIONS)]
        return Declined(Inventory.of(spans), self.position if next(firsts, None) else self._resume)

    def full_channels(self) -> list[str]:
        return [channel for channel in self._refused.channels if channel in self._full]

    def on_room(self, channel: str, now: float) -> None:
        if channel in self._refused.channels:
            self._reask_at = min(self._reask_at, now)

    def on_superseded(self, named: Superseded) -> None:
        if spans := named.spans.on(self.receives):
            self.on_commit(spans)
            before = self._superseded or Superseded(Inventory(), 0)
            before.spans.update(spans)
            self._superseded = Superseded(before.spans, max(before.head, named.head))

    def take_superseded(self) -> Inventory | None:
        if not (named := self._superseded) or self.position < named.head:
            return None
        self._superseded = None
        return named.spans

    # Offers

    def start_at(self, position: int) -> None:
        self.position = self._resume = self._covered = position

    def on_offer(self, offered: Inventory, head: int, held: Inventory, now: float) -> None:
        self._note_offer(offered.count(), head)
        lacking = offered.minus(held).on(self.receives) if offered else offered
        if self.pushes or self._pushed:
            self._line_up(list(lacking), now)
        else:
            self._want(lacking)
            self._covered = head
            self._settle()

    def on_push(self, push: Batches, head: int, held: Inventory, now: float) -> Inventory:
        """Returns its spans, or raises `ValueError`. A bad batch counts as offered."""
        batches = [one for one in finish(open_page(push, PUSH_BYTES)) if isinstance(one, Batch)]
        has_room = self.pushes.has_room(batches)
        placed: list[tuple[int, bool, Span | Batch]] = [
            (gap[0], False, gap[1:]) for gap in push.between
        ]
        for number, batch in enumerate(batches):
            is_kept = has_room and not finish(find_fault(batch, self.receives))
            placed.append((number, True, batch if is_kept else batch.span))
        lacking, named, count = list[Span | Batch](), Inventory(), 0
        for _, _, item in sorted(placed, key=lambda place: place[:2]):
            channel, _, start, stop = span = item.span if isinstance(item, Batch) else item
            if not 0 < start < stop <= MAX_NUMBER:
                raise ValueError("a number is out of range")
            count += stop - start
            named.add(*span)
            if self.receives(channel) and not held.has_all(span):
                lacking.append(item)
        self._note_offer(count, head)
        self._line_up(lacking, now)
        return named

    def _note_offer(self, count: int, head: int) -> None:
        self.seen, self._their_head = min((self.seen or 0) + count, MAX_NUMBER), head

    def _line_up(self, items: list[Span | Batch], now: float) -> None:
        self.pushes.add(items, self._their_head, now)
        if not self.pushes and self._pushed:
            self._pushed.head = self._their_head
        elif not self.pushes:
            self._covered = self._their_head
            self._settle()

    def _want(self, lacking: Inventory) -> None:
        """A channel waits as a whole. Pages leave it out, so what stayed wanted would seem lost."""
        self.wanted.update(lacking)
        if refused := set(filter(self._is_refused, lacking.channels)):
            self._refuse(refused)

    def on_commit(self, committed: Inventory) -> None:
        for lacking in (self.wanted, self._refused, self.pushes.lacking):
            lacking.subtract(committed)
        self._settle()

    def _settle(self) -> None:
        if not self.wanted:
            self._resume, self._unfinished, self._due_since = self._covered, None, None
        if not self._refused:
            self.position = self._resume

    def pushed_since(self, wanted: Inventory) -> float | None:
        """When a push came that makes asking another peer for `wanted` needless, for now."""
        if not self.pushes.lacking.overlaps(wanted):
            return None
        pushed = self._pushed
        if pushed and any(wanted.has_any(*batch.span) for batch in pushed.batches):
            return pushed.admitted_at
        return self.pushes.arrived_at(wanted)

    def admit_pushes(self, now: float) -> None:
        """Once all that came before them is stored."""
        while self.pushes and not (self.wanted or self._pushed):
            wanted, batches, head = self.pushes.take(now)
            refused = [batch.span for batch in batches if self._is_refused(batch.channel)]
            if batches:
                self.pushes.lacking.subtract(Inventory.of(refused))
                self._want(Inventory.of(refused))
                good = [batch for batch in batches if batch.channel not in self._refused.channels]
                self._pushed = _Pushed(good, head, now)
                return
            self._covered = head or self._covered
            self._settle()
            if not wanted:
                return
            self._want(wanted)

    # Asks

    @property
    def awaited(self) -> OpenAsk | None:
        return self.asks[-1] if self.asks and self.asks[-1].answer is None else None

    def wake_at(self, now: float) -> float:
        if now < self.retry_at:
            return self.retry_at
        is_next = self.pushes and not (self.wanted or self._pushed)
        reask_at = self._reask_at if self._reask_at > now else _NEVER
        return min(self.pushes.wake_at if is_next else _NEVER, reask_at)

    def is_due(self, now: float) -> bool:
        """It asks on every connect, even if nothing seems to be missing."""
        if self.seen is None or self.is_standby or now < self.retry_at:
            return False
        if self.asks:
            answer, most = self.asks[-1].answer, 3 if self._ping_s and not self.is_slow else 2
            return len(self.asks) < most and answer is not None and answer.truncated
        return bool(self.wanted) or now >= self._reask_at

    def due_since(self, now: float) -> float:
        """When it began to wait for its turn."""
        self._due_since = now if self._due_since is None else self._due_since
        return self._due_since

    def ask(
        self, now: float, is_alone: bool, begun: Crossing | None, budget_left: int | None = None
    ) -> tuple[int, Ask]:
        """`is_alone` if no other peer can bring any of it, so that the last ask still holds."""
        ahead = self.asks[-1].answer if self.asks else None
        if ahead is None and now >= self._reask_at:
            self._want_refused_again(now)
        self._last_id, self.asked_at, self._due_since = self._last_id + 1, now, None
        after, size = ahead.position if ahead else self._resume, self._page_bytes
        if budget_left is not None:
            size = min(size, max(budget_left // 3, _FIRST_PAGE))
        last, self._unfinished = self._unfinished, None
        is_open = last and self._refused.channels.keys().isdisjoint(last.wanted.channels)
        if last and is_open and is_alone and self._ping_s and after < last.until:
            ask = Ask(last.wanted, after, last.until, size, goes_on=True)
        else:
            ask = Ask(self.wanted.copy(), after, self._their_head, size)
        ask.begun = begun if begun and after < begun.position <= ask.until else None
        self.asks.append(OpenAsk(self._last_id, ask, now))
        return self._last_id, replace(ask, wanted=Inventory()) if ask.goes_on else ask

    def _want_refused_again(self, now: float) -> None:
        self._reask_at = _NEVER if self._ping_s else now + _REASK_S
        if again := self._refused.on(lambda channel: channel not in self._full):
            self.wanted.update(again)
            self._refused.subtract(again)
            self._resume, self._unfinished = self.position, None

    def on_refusal(self, reason: str, now: float) -> None:
        """The peer could not answer the last ask. The page before it is good, and is stored."""
        self.asks.pop()
        self._retry_later(f"it cannot serve backfill: {reason:.500}", now)

    def _retry_later(self, problem: str, now: float) -> None:
        self.problem, self.retry_at, self._unfinished = problem, now + self._retry_s, None
        self._retry_s = min(2 * self._retry_s, max(ASK_RETRY_S, self._ping_s or 0))

    def on_answer(self, asked: OpenAsk, answer: Batches | Crossing, now: float) -> list[str]:
        """Returns what was wrong with it."""
        if not asked.ask.after + answer.truncated <= answer.position <= asked.ask.until:
            return self.refuse_page("its position does not move towards the end", now)
        self.was_answered, asked.answered_at = True, now
        asked.answer, self._unfinished = answer, asked.ask if answer.truncated else None
        if isinstance(answer, Batches):
            self.on_page(asked, answer, now)
        return []

    def on_page(self, asked: OpenAsk, page: Batches, now: float) -> None:
        assert asked.answer
        self.is_slow = now - max(asked.asked_at, self._arrived_at) > TURN_S
        # A long round trip is a reason for larger pages, so where it can be told it does not count.
        began_at = asked.answered_at if self._ping_s else asked.asked_at
        self._adapt(now - max(began_at, self._arrived_at), asked.answer.truncated)
        asked.checking, self._arrived_at = self._check(asked, page, now), now

    def _adapt(self, took_s: float, was_full: bool) -> None:
        size = self._page_bytes
        if was_full and (took_s < TURN_S or size < _SMALL_PAGE):
            self._page_bytes = min(size * 4, LARGEST_PAGE)
        elif was_full and took_s < _PAGE_S / 2:
            self._page_bytes = min(size * 2, LARGEST_PAGE)
        elif took_s > _PAGE_S:
            self._page_bytes = max(size // 2, min(size, _SMALL_PAGE))

    def check_some(self, now: float) -> list[str] | None:
        """Goes on checking a page. Returns what is wrong with it so far, or None if none waits."""
        asked = next((asked for asked in self.asks if asked.batches is None), None)
        if asked is None or asked.checking is None:
            return None
        try:
            advance(asked.checking, _STEPS_PER_TURN)
        except StopIteration as finished:
            asked.checking = None
            faults: list[str] = finished.value
            if faults:
                self.problem = f"a page was refused: {faults[-1]}"
            return faults
        except ValueError as error:
            return self.refuse_page(str(error), now)
        return []

    def _check(self, asked: OpenAsk, page: Batches, now: float) -> Steps[list[str]]:
        """Leaves the page's good batches in `asked`. Returns what was wrong with the others, or
        raises `ValueError` if all of it is bad."""
        # How large a stored run is when opened, its sender can only estimate.
        most_bytes = MAX_OPENED_BYTES if self._ping_s else asked.ask.max_bytes
        good, faults = yield from check_page(
            page, most_bytes, self.receives, self._refused.channels, asked.ask.wanted
        )
        if faults:
            self._refuse(faults)
            self._reask_at = min(self._reask_at, now + max(_REASK_S, self._ping_s or 0))
        asked.batches = good
        return list(faults.values())

    def refuse_page(self, fault: str, now: float) -> list[str]:
        self._give_up(f"a page was refused: {fault}", now)
        return [fault]

    def check_overdue(self, now: float) -> None:
        """For release 1. Call it on a notice, which would have queued behind a slow page."""
        if (asked := self.awaited) and now > asked.asked_at + _OVERDUE_S:
            self._give_up("it did not answer an ask", now)

    def _give_up(self, problem: str, now: float) -> None:
        """Gives up every ask but one that the broker already has."""
        self.asks = deque(asked for asked in self.asks if asked.is_storing)
        self._retry_later(problem, now)
        self._reask_at = min(self._reask_at, self.retry_at)

    # Storing

    def begin_storing(self) -> Sequence[Fetched] | None:
        """What is next, if it is ready. Say how it went with `on_stored` or `on_not_stored`."""
        first = self.asks[0] if self.asks else None
        if any(own and own.is_storing for own in (self._pushed, first)):
            return None
        ready = self._pushed or first
        if ready is None or ready.batches is None:
            return None
        ready.is_storing = True
        if ready is first and self._refused:  # The page before may have filled a channel.
            return list(without(ready.batches, self._refused.channels))
        return ready.batches

    def on_not_stored(self, now: float) -> None:
        self.retry_at = now + _STORE_RETRY_S
        if self._pushed and self._pushed.is_storing:
            self._pushed.is_storing = False
        else:
            self.asks[0].is_storing = False

    def on_stored(self, declined: Collection[str], now: float) -> Inventory:
        """Returns what the peer turned out not to have any more."""
        lost = Inventory()
        if declined:
            self._refuse(set(declined))
            self._page_bytes = min(self._page_bytes, _SMALL_PAGE)
        if (pushed := self._pushed) and pushed.is_storing:
            # The broker passes over a batch of which it holds a part.
            passed = Inventory.of(b.span for b in pushed.batches).shared_with(self.pushes.lacking)
            self.pushes.lacking.subtract(passed)
            self._refused.update(passed.on(set(declined).__contains__))
            self._want(passed)
            self._pushed, self._covered = None, pushed.head or self._covered
        else:
            asked = self.asks.popleft()
            assert asked.answer
            self._resume = max(self._resume, min(asked.answer.position, self._covered))
            if not asked.answer.truncated and self.wanted:
                lost = asked.ask.wanted.shared_with(self.wanted)
                self.wanted.subtract(lost)
        for channel in declined:
            if channel not in self._full:  # It has had room again since.
                self.on_room(channel, now)
        if not self._refused:
            self.problem, self._retry_s = None, ASK_RETRY_S
        self._settle()
        return lost
