"""The link's copy of what this node has committed, kept current by the broker's feed."""

from collections.abc import Callable

from ...model.ranges import Inventory
from ...model.state import JournalState
from ...transport.messages.envelope import Body
from ...transport.messages.internal import Feed, Follow, Store
from .outbox import Outbox

_RETRY_S = 0.1


class Holdings:
    def __init__(self, outbox: Outbox, on_feed: Callable[[Feed, bool], None]) -> None:
        """`on_feed` is also told whether the news came from a peer."""
        self._outbox, self._on_feed = outbox, on_feed
        self.head = 0
        self.held = Inventory()
        self.holes = Inventory()
        self.removed = JournalState()
        self.is_known = False
        self._follow_at: float | None = 0.0
        self._stalled: list[Callable[[], None]] = []

    def store(self, request: Store, then: Callable[[bool], None]) -> None:
        self._outbox.ask_broker(request, lambda reply: then(self._take(reply, relayed=True)))

    def catch_up(self, then: Callable[[], None]) -> None:
        """Calls `then` once this copy has everything that was committed before now."""

        def answered(reply: Body) -> None:
            if self._take(reply, relayed=False):
                then()
            else:
                self._stalled.append(then)

        self._outbox.ask_broker(Follow(wait=False), answered)

    def tick(self, now: float, pause_s: float) -> float:
        """Follows the broker, pausing between feeds so that each gathers more. Returns when to
        call again."""

        def answered(reply: Body) -> None:
            taken = self._take(reply, relayed=False)
            self._follow_at = self._outbox.clock() + (pause_s if taken else _RETRY_S)

        if self._follow_at is not None and now >= self._follow_at:
            self._follow_at = None
            self._outbox.ask_broker(Follow(wait=True), answered)
            stalled, self._stalled = self._stalled, []
            for then in stalled:
                self.catch_up(then)
        return float("inf") if self._follow_at is None else self._follow_at

    def _take(self, feed: Body, relayed: bool) -> bool:
        if not isinstance(feed, Feed):
            return False
        self.head, self.is_known = feed.head, True
        self.held.update(feed.held)
        self.holes.subtract(feed.held)
        self.holes.update(feed.holes.minus(self.held))
        self.removed = feed.removed or self.removed
        self._on_feed(feed, relayed)
        return True
