"""Journals new holes at once, and what is known of each peer now and then."""

from itertools import chain

from ...model.ranges import Inventory
from ...transport.messages.internal import Store
from .holdings import Holdings
from .outbox import Outbox
from .peer_book import PeerBook
from .session import Session

_INTERVAL_S, _SHORTEST_INTERVAL_S, _RETRY_S = 5.0, 0.05, 1.0
_MAX_HOLES = 200_000


class Recorder:
    def __init__(self, outbox: Outbox, holdings: Holdings, book: PeerBook) -> None:
        self._outbox, self._holdings, self._book = outbox, holdings, book
        self.new_holes = Inventory()
        """Holes that are not in the journal yet."""
        self.wake_at = self._not_before = 0.0
        self._is_recording = False

    def found_holes(self, missing: Inventory) -> None:
        holdings = self._holdings
        if not (missing and (holes := missing.minus(holdings.held).minus(holdings.holes))):
            return
        # The state holds every hole, so no peer may add them without end.
        if sum(1 for _ in chain(holes, self.new_holes, holdings.holes)) > _MAX_HOLES:
            self._outbox.audit_rarely("hole", "there are more holes than can be recorded")
        else:
            self.new_holes.update(holes)

    def on_traffic(self, session: Session, now: float) -> None:
        if self._book.on_traffic(session):
            self.wake_at = min(self.wake_at, now + _SHORTEST_INTERVAL_S)

    def hurry(self) -> None:
        """After a `sync` or a connection, a box may be switched off before the next interval."""
        self.wake_at = 0.0

    def tick(self, now: float) -> float:
        if self._is_recording or not self._holdings.is_known:
            return float("inf")
        at = max(now if self.new_holes else self.wake_at, self._not_before)
        if now < at:
            return at
        self.wake_at = now + _INTERVAL_S
        holes = next(self.new_holes.pages(), Inventory())
        # A bookmark passes holes, so it must not reach the journal before them.
        request = Store([], holes, self._book.changes(not self.new_holes))

        def stored(committed: bool) -> None:
            self._is_recording = False
            self._book.stored(request.controls, committed)
            if committed:
                self.new_holes.subtract(request.holes)
            else:
                self._not_before = self._outbox.clock() + _RETRY_S

        if request.holes or request.controls:
            self._is_recording = True
            self._holdings.store(request, stored)
        return self.wake_at
