"""The link's copy of what this node has committed, kept current by the broker's feed."""

from collections.abc import Callable

from msgspec.structs import replace

from ...model.dropped import Gone
from ...model.ranges import Inventory
from ...model.state import JournalState
from ...transport.messages.envelope import Body
from ...transport.messages.internal.link import Feed, Follow, Past, Store
from .outbox import Outbox
from .totals import Totals

_RETRY_S = 0.1


class Holdings:
    def __init__(self, outbox: Outbox, on_feed: Callable[[Feed, int], None]) -> None:
        """`on_feed` is also told the head before that news."""
        self._outbox, self._on_feed = outbox, on_feed
        self.head = 0
        self.held = Inventory()
        self.holes = Inventory()
        self.removed = JournalState()
        """Its `held` also has what was dropped, so it is all that can no longer be served."""
        self.dropped: dict[str, Gone] = {}
        self.superseded = Inventory()
        self.names: dict[int, str] = {}
        self.full: set[str] = set()
        self.totals = Totals()
        self.past = Past()
        self.is_known = False
        self._follow_at: float | None = 0.0
        self._pages: Feed | None = None
        """Those of a feed whose last page has not come."""
        self._stalled: list[Callable[[], None]] = []

    def kept_on(self, wanted: Callable[[str], bool]) -> Inventory:
        """What can still be served on these channels."""
        return self.held.on(wanted).minus(self.removed.held)

    def store(self, request: Store, then: Callable[[list[str] | None], None]) -> None:
        """Calls `then` with None if it did not commit, or else, once this copy has it, with the
        channels that were declined."""
        declined: list[str] = []
        self._ask(request, lambda: then(declined), lambda: then(None), declined)

    def catch_up(self, then: Callable[[], None], settle: bool = False) -> None:
        """Calls `then` once this copy has everything that was committed before now."""
        self._ask(Follow(False, settle), then, lambda: self._stalled.append(then))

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

    def _ask(
        self,
        request: Body,
        then: Callable[[], None],
        failed: Callable[[], None],
        declined: list[str] | None = None,
    ) -> None:
        def answered(reply: Body) -> None:
            if not isinstance(reply, Feed):
                failed()
                return
            if declined is not None:
                declined.extend(reply.declined)
            feed = self._pages = _joined(self._pages, reply)
            if reply.more:
                self.catch_up(then)
            else:
                self._pages = None
                self._take(feed)
                then()

        self._outbox.ask_broker(request, answered)

    def _take(self, feed: Feed) -> None:
        removed, dropped = feed.removed, feed.dropped
        if self.is_known:
            self.totals.add(feed.held)
            self.held.update(feed.held)
            self.holes.subtract(feed.held)
        else:  # It has everything, which would be slow to copy.
            self.held = feed.held
        for gone in (own.held for own in (removed, dropped) if own):
            self.totals.remove(gone, self.removed.held)
            self.removed.held.update(gone)
        if removed:
            self.removed.merge(replace(removed, held=Inventory()))
        if dropped:
            self.superseded.update(dropped.superseded)
            lasts = {
                name: self.dropped[name].last for name in dropped.channels if name in self.dropped
            }
            self.dropped |= dropped.channels
            # Those who hear of it want only the channels on which more has expired.
            dropped.channels = {
                n: own for n, own in dropped.channels.items() if own.last > lasts.get(n, 0)
            }
        self.holes.update(feed.holes.minus(self.held))
        if feed.superseded:
            self.superseded.update(feed.superseded)
            self.holes.subtract(feed.superseded)
        self.names |= feed.names
        for channel, is_full in feed.is_full.items():
            (self.full.add if is_full else self.full.discard)(channel)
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
    if feed.dropped and page.dropped:
        feed.dropped.merge(page.dropped)
    if feed.superseded and page.superseded:
        feed.superseded.update(page.superseded)
    feed.removed, feed.dropped = feed.removed or page.removed, feed.dropped or page.dropped
    feed.superseded = feed.superseded or page.superseded
    feed.names |= page.names
    feed.is_full |= page.is_full
    return feed
