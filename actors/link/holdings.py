"""The link's copy of what this node has committed, kept current by the broker's feed."""

from collections.abc import Callable

from ...model.ranges import Inventory
from ...model.state import JournalState
from ...transport.messages.envelope import Body
from ...transport.messages.internal import Feed, Follow, Past, Store
from .outbox import Outbox

_RETRY_S = 0.1


class Holdings:
    def __init__(self, outbox: Outbox, on_feed: Callable[[Feed, int], None]) -> None:
        """`on_feed` is also told the head before that news."""
        self._outbox, self._on_feed = outbox, on_feed
        self.head = 0
        self.held = Inventory()
        self.holes = Inventory()
        self.removed = JournalState()
        self.past = Past()
        self.is_known = False
        self._follow_at: float | None = 0.0
        self._pages: Feed | None = None
        """Those of a feed whose last page has not come."""
        self._stalled: list[Callable[[], None]] = []

    def store(self, request: Store, then: Callable[[bool], None]) -> None:
        """Calls `then` with whether it committed, and if so only once this copy has it."""
        self._ask(request, lambda: then(True), lambda: then(False))

    def catch_up(self, then: Callable[[], None]) -> None:
        """Calls `then` once this copy has everything that was committed before now."""
        self._ask(Follow(wait=False), then, lambda: self._stalled.append(then))

    def tick(self, now: float, pause_s: float) -> float:
        """Follows the broker, pausing between feeds so that each gathers more. Returns when to
        call again."""

        def pause(seconds: float) -> None:
            self._follow_at = self._outbox.clock() + seconds

        if self._follow_at is not None and now >= self._follow_at:
            self._follow_at = None
            self._ask(Follow(wait=True), lambda: pause(pause_s), lambda: pause(_RETRY_S))
            stalled, self._stalled = self._stalled, []
            for then in stalled:
                self.catch_up(then)
        return float("inf") if self._follow_at is None else self._follow_at

    def _ask(self, request: Body, then: Callable[[], None], failed: Callable[[], None]) -> None:
        def answered(reply: Body) -> None:
            if not isinstance(reply, Feed):
                failed()
                return
            feed = self._pages = _joined(self._pages, reply)
            if reply.more:
                self.catch_up(then)
            else:
                self._pages = None
                self._take(feed)
                then()

        self._outbox.ask_broker(request, answered)

    def _take(self, feed: Feed) -> None:
        if self.is_known:
            self.held.update(feed.held)
            self.holes.subtract(feed.held)
            self.removed.merge(feed.removed or JournalState())
        else:  # It has everything, which would be slow to copy.
            self.held, self.removed = feed.held, feed.removed or self.removed
        self.holes.update(feed.holes.minus(self.held))
        after, self.head = self.head, feed.head
        self.past, self.is_known = feed.past or self.past, True
        self._on_feed(feed, after)


def _joined(feed: Feed | None, page: Feed) -> Feed:
    if feed is None:
        return page
    feed.head, feed.past = page.head, page.past or feed.past
    feed.held.update(page.held)
    feed.holes.update(page.holes)
    if feed.removed and page.removed:
        feed.removed.merge(page.removed)
    feed.removed = feed.removed or page.removed
    return feed
