"""The half of a session that asks.

Invariant: this node holds, or has named as a hole, all that the peer offered up to `position` in
the peer's journal. Pages come in that journal's order and are stored in it, which keeps each
origin's order and keeps a reply after what it answers.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from ...model.batch import Batch
from ...model.errors import TidelogError
from ...model.limits import KIB, MAX_NUMBER, MIB
from ...model.paging import decode_batches
from ...model.ranges import Inventory
from ...model.steps import Steps
from ...model.validation import check_batch
from ...transport.messages.peer import Ask, Batches

TURN_S = 1.0
"""A peer that takes longer than this for a page no longer makes others wait."""

ASK_RETRY_S = 1.0

_STORE_RETRY_S = 0.2
_STEPS_PER_TURN = 200
_REASK_S = 60.0
_OVERDUE_S = 90.0
_SMALLEST_PAGE, _FIRST_PAGE, _LARGEST_PAGE = 32 * KIB, 128 * KIB, 2 * MIB


@dataclass(slots=True)
class OpenAsk:
    """One page, from the ask until it has committed."""

    id: int
    ask: Ask
    asked_at: float
    page: Batches | None = None
    batches: list[Batch] | None = None
    """The page's good batches, once it has been checked."""
    checking: Steps[list[str]] | None = None
    is_storing: bool = False


class Backfill:
    """Others read its fields. Only its own methods change them, or an `OpenAsk`."""

    def __init__(self, receives: Callable[[str], bool]) -> None:
        self.receives = receives
        self.wanted = Inventory()
        self.seen: int | None = None
        self.their_head = 0
        self.position = 0
        self.asks: deque[OpenAsk] = deque()
        """In order. The next page of a catch-up crosses while the one before it is stored."""
        self.is_slow = False
        self.asked_at = float("-inf")
        self.retry_at = 0.0
        self.problem: str | None = None
        self._refused = Inventory()
        """What is wanted on channels that had a bad batch. It waits, so other channels need not."""
        self._resume = 0
        self._reask_at = 0.0
        self._page_bytes = _FIRST_PAGE
        self._last_id = 0

    def lacking(self) -> int:
        return min(self.wanted.count() + self._refused.count(), MAX_NUMBER)

    def on_offer(self, offered: Inventory, head: int, held: Inventory) -> None:
        self.seen = min((self.seen or 0) + offered.count(), MAX_NUMBER)
        self.their_head = head
        for span in offered.minus(held).on(self.receives) if offered else ():
            (self._refused if span[0] in self._refused.channels else self.wanted).add(*span)
        self._settle()

    def on_commit(self, committed: Inventory) -> None:
        self.wanted.subtract(committed)
        self._refused.subtract(committed)
        self._settle()

    def _settle(self) -> None:
        if not self.wanted:
            self._resume = self.their_head
        if not self._refused:
            self.position = self._resume

    @property
    def awaited(self) -> OpenAsk | None:
        return self.asks[-1] if self.asks and self.asks[-1].page is None else None

    def is_due(self, now: float) -> bool:
        """It asks on every connect and on a slow timer, even if nothing seems to be missing."""
        if self.seen is None or now < self.retry_at:
            return False
        if self.asks:
            page = self.asks[0].page
            return len(self.asks) == 1 and page is not None and page.truncated
        return bool(self.wanted) or now >= self._reask_at

    def ask(self, now: float) -> OpenAsk:
        after = self.asks[0].page.position if self.asks and self.asks[0].page else None
        if after is None and now >= self._reask_at:
            self._reask_at = now + _REASK_S
            if self._refused:
                self.wanted.update(self._refused)
                self._refused, self._resume = Inventory(), self.position
        self._last_id += 1
        self.asked_at = now
        after = self._resume if after is None else after
        ask = Ask(self.wanted.copy(), after, self.their_head, self._page_bytes)
        self.asks.append(OpenAsk(self._last_id, ask, now))
        return self.asks[-1]

    def on_refusal(self, reason: str, now: float) -> None:
        """The peer could not answer the last ask. The page before it is good, and is stored."""
        self.asks.pop()
        self.problem, self.retry_at = f"it cannot serve backfill: {reason:.500}", now + ASK_RETRY_S

    def on_page(self, asked: OpenAsk, page: Batches, now: float) -> list[str]:
        """Returns what was wrong with it."""
        if not asked.ask.after + page.truncated <= page.position <= asked.ask.until:
            return self._refuse_page("its position does not move towards the end", now)
        self._adapt(now - asked.asked_at, page.truncated)
        asked.page, asked.checking = page, self._check(asked, page)
        return []

    def begin_storing(self) -> list[Batch] | None:
        """The first page, if it is checked. Say how it went with `on_stored` or `on_not_stored`."""
        if not self.asks or (first := self.asks[0]).batches is None or first.is_storing:
            return None
        first.is_storing = True
        return first.batches

    def check_some(self, now: float) -> list[str] | None:
        """Goes on checking a page. Returns what is wrong with it so far, or None if none waits."""
        asked = next((asked for asked in self.asks if asked.checking), None)
        if asked is None or asked.checking is None:
            return None
        try:
            for _ in range(_STEPS_PER_TURN):
                next(asked.checking)
        except StopIteration as finished:
            asked.checking = None
            faults: list[str] = finished.value
            if faults:
                self.problem = f"a page was refused: {faults[-1]}"
            return faults
        except ValueError as error:
            return self._refuse_page(str(error), now)
        return []

    def _check(self, asked: OpenAsk, page: Batches) -> Steps[list[str]]:
        """Leaves the page's good batches in `asked`. Returns what was wrong with the others, or
        raises `ValueError` if all of it is bad."""
        try:
            batches = decode_batches(page.batches)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ValueError(f"it is malformed: {error}") from None
        if len(batches) > 1 and sum([batch.size for batch in batches]) > asked.ask.max_bytes:
            raise ValueError("it is larger than was asked for")
        good = []
        faults: dict[str, str] = {}
        for batch in batches:
            if batch.channel not in faults and batch.channel not in self._refused.channels:
                if fault := (yield from self._fault(batch, asked.ask.wanted)):
                    faults[batch.channel] = f"a batch on {batch.channel!r:.220} {fault}"
                else:
                    good.append(batch)
            yield
        if faults:
            refused = self.wanted.on(faults.__contains__)
            self.wanted.subtract(refused)
            self._refused.update(refused)
        asked.batches = good
        return list(faults.values())

    def _fault(self, batch: Batch, wanted: Inventory) -> Steps[str | None]:
        if not self.receives(batch.channel):
            return "is on a channel that was not granted"
        if not wanted.has_any(*batch.span):
            return "was not asked for"
        try:
            yield from check_batch(batch)
        except TidelogError as error:
            return f"is refused as {error.code}: {error}"
        return None

    def _refuse_page(self, fault: str, now: float) -> list[str]:
        self._give_up(f"a page was refused: {fault}", now + ASK_RETRY_S)
        return [fault]

    def _adapt(self, took_s: float, was_full: bool) -> None:
        self.is_slow = took_s > TURN_S
        if took_s > 4 * TURN_S:
            self._page_bytes = max(self._page_bytes // 2, _SMALLEST_PAGE)
        elif was_full and took_s < TURN_S:
            self._page_bytes = min(self._page_bytes * 2, _LARGEST_PAGE)

    def on_not_stored(self, now: float) -> None:
        self.asks[0].is_storing, self.retry_at = False, now + _STORE_RETRY_S

    def on_stored(self) -> Inventory:
        """Returns what the peer turned out not to have any more."""
        asked = self.asks.popleft()
        assert asked.page
        self._resume = max(self._resume, asked.page.position)
        lost = Inventory()
        if not asked.page.truncated and self.wanted:
            lost = asked.ask.wanted.minus(asked.ask.wanted.minus(self.wanted))
            self.wanted.subtract(lost)
        if not self._refused:
            self.problem = None
        self._settle()
        return lost

    def check_overdue(self, now: float) -> None:
        """Call it on a notice, which would have queued behind a page that was merely slow."""
        if (asked := self.awaited) and now > asked.asked_at + _OVERDUE_S:
            self._give_up("it did not answer an ask", now)

    def _give_up(self, problem: str, retry_at: float) -> None:
        """Gives up every ask but one that the broker already has."""
        self.asks = deque(asked for asked in self.asks if asked.is_storing)
        self.problem, self.retry_at = problem, retry_at
        self._reask_at = min(self._reask_at, retry_at)
