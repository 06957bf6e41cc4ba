"""Journals new holes at once, and what is known of each peer now and then."""

from collections.abc import Callable
from itertools import chain

from ...model.limits import MAX_NAME_LENGTH
from ...model.ranges import Inventory
from ...transport.messages.internal.link import Store
from .holdings import Holdings
from .outbox import Outbox
from .peer_book import PeerBook
from .session import Session

_INTERVAL_S, _SHORTEST_INTERVAL_S, _RETRY_S = 5.0, 0.05, 1.0
_AWAITED_INTERVAL_S = 1.0
"""Where a policy waits for a peer, nothing can go until the journal says that it has it."""
_MAX_HOLES, _MAX_SUPERSEDED = 200_000, 2_000_000


class Recorder:
    def __init__(self, outbox: Outbox, holdings: Holdings, book: PeerBook) -> None:
        self._outbox, self._holdings, self._book = outbox, holdings, book
        self.new_holes = Inventory()
        """Holes that are not in the journal yet."""
        self._names: dict[int, str] = {}
        self._superseded = Inventory()
        self._flushes: list[Callable[[], None]] = []
        self.wake_at = self._not_before = 0.0
        self._is_recording = False

    def found_holes(self, missing: Inventory, names: dict[int, str] | None = None) -> None:
        holdings = self._holdings
        if not missing:
            return
        holes = missing.minus(holdings.held).minus(holdings.holes).minus(holdings.superseded)
        if not holes:
            return
        # The state holds every hole, so no peer may add them without end.
        if sum(1 for _ in chain(holes, self.new_holes, holdings.holes)) > _MAX_HOLES:
            self._outbox.audit_rarely("hole", "there are more holes than can be recorded")
        else:
            self.new_holes.update(holes)
            for origin in holes.origins() - holdings.names.keys() if names else ():
                if names and 0 < len(name := names.get(origin, "")) <= MAX_NAME_LENGTH:
                    self._names[origin] = name

    def found_superseded(self, named: Inventory) -> None:
        known = self._holdings.superseded
        fresh = named.minus(self._holdings.held).minus(known)
        spans = (own.count_spans() for own in (fresh, known, self._superseded))
        if fresh and sum(spans) <= _MAX_SUPERSEDED:
            self._superseded.update(fresh)
            if fresh.overlaps(self._holdings.holes) or fresh.overlaps(self.new_holes):
                self.hurry()

    def on_traffic(self, session: Session, now: float) -> None:
        if self._book.on_traffic(session):
            self.wake_at = min(self.wake_at, now + _SHORTEST_INTERVAL_S)

    def hurry(self) -> None:
        """After a `sync` or a connection, a box may be switched off before the next interval."""
        self.wake_at = 0.0

    def flush(self, then: Callable[[], None]) -> None:
        """Calls `then` once the journal has what is known now, or has refused it."""
        self._book.note_all()
        self._flushes.append(then)
        self.hurry()

    def tick(self, now: float) -> float:
        if self._is_recording or not self._holdings.is_known:
            return float("inf")
        at = max(now if self.new_holes else self.wake_at, self._not_before)
        if now < at:
            return at
        self.wake_at = now + (_AWAITED_INTERVAL_S if self._book.is_awaited else _INTERVAL_S)
        holes = next(self.new_holes.pages(), Inventory())
        superseded = next(self._superseded.pages(), Inventory())
        # A bookmark passes holes, so it must not reach the journal before them.
        request = Store([], holes, self._book.changes(not self.new_holes), {}, superseded)
        request.names = {own: self._names[own] for own in holes.origins() & self._names.keys()}
        flushes, self._flushes = self._flushes, []

        def stored(declined: list[str] | None) -> None:
            self._is_recording, committed = False, declined is not None
            self._book.stored(request.controls, committed)
            if committed:
                self.new_holes.subtract(holes)
                self._superseded.subtract(superseded)
                self._names = self._names if self.new_holes else {}
                if self._superseded:
                    self.hurry()
            else:
                self._not_before = self._outbox.clock() + _RETRY_S
            for then in flushes:
                then()

        if holes or superseded or request.controls:
            self._is_recording = True
            self._holdings.store(request, stored)
        else:
            for then in flushes:
                then()
        return self.wake_at
