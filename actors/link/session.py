"""One connection to a peer: what each side has offered the other, and how far each has taken it.

A session keeps nothing that matters once it ends. The next one starts by offering everything again.
"""

from collections.abc import Callable
from functools import lru_cache

from ...model.filter import is_name, matches_any
from ...model.grants import Peer
from ...model.ranges import Inventory
from ...transport.messages.features import FEATURES
from ...transport.messages.internal import Feed
from ...transport.messages.peer import Greet, Notice
from .backfill import Backfill
from .holdings import Holdings

PING_S = 3.0
SILENCE_S = 10.0

_RELAY_DELAY_S = 0.1
"""In a mesh the origin's own offer usually comes first, and makes this one needless."""
_PROGRESS_DELAY_S = 0.25


def _both(ours: tuple[str, ...], theirs: tuple[str, ...]) -> Callable[[str], bool]:
    return lru_cache(4096)(
        lambda name: is_name(name) and matches_any(ours, name) and matches_any(theirs, name)
    )


class Session:
    def __init__(self, connection: int, peer: Peer, greet: Greet, now: float) -> None:
        self.connection, self.peer, self.instance = connection, peer, greet.instance
        self.features = frozenset(FEATURES).intersection(greet.features)
        """Those that both sides have."""
        self.sends = _both(peer.send, greet.receive)
        self.backfill = Backfill(_both(peer.receive, greet.send))
        self.opened_at = self.heard_at = now
        self.is_started = False
        self.notice_at = float("inf")
        self.serving: set[int] = set()
        """The requests to the broker that its asks have become."""
        self.their_last: Notice | None = None
        self._offer = Inventory()
        self._gone = Inventory()
        self._ours_alone = Inventory()
        """On channels that only flow this way: what we hold, and the peer has not shown to."""
        self._shown = Inventory()
        """What the peer offered before this session had started."""
        self._offered = 0
        self._flush = self.flush_asked = self._flushed = 0
        self._sync_head = 0
        """The peer waits to hear that we have come this far."""
        self._told: tuple[int, int | None] | None = None

    @property
    def taken(self) -> int:
        """The peer holds all that it may have from this journal, up to this sequence number."""
        return self.their_last.position if self.their_last else 0

    def unsent(self) -> int | None:
        last = self.their_last
        if last is None or last.seen is None:
            return None
        return max(0, last.lacking + self._offered - last.seen) + self._offer.count()

    def has_all_of(self, channel: str) -> bool:
        """Whether being level means that the peer has all that we have on `channel`."""
        if self.sends(channel):
            return True
        return self.backfill.receives(channel) and channel not in self._ours_alone.channels

    def _only_receives(self, channel: str) -> bool:
        return self.backfill.receives(channel) and not self.sends(channel)

    def start(self, holdings: Holdings, now: float) -> None:
        expired = holdings.removed.held.on(self.sends)
        self._offer = holdings.held.on(self.sends).minus(expired)
        self._gone = holdings.holes.on(self.sends)
        self._gone.update(expired)
        self._ours_alone = holdings.held.on(self._only_receives).minus(self._shown)
        self.is_started, self._shown = True, Inventory()
        self.hurry(now)

    def on_feed(self, feed: Feed, relayed: bool, now: float) -> None:
        if self.is_started:
            # What we wanted from this peer, it has.
            if news := feed.held.on(self.sends).minus(self.backfill.wanted):
                self._offer.update(news)
                self.hurry(now + _RELAY_DELAY_S * relayed)
            self._ours_alone.update(feed.held.on(self._only_receives).minus(self.backfill.wanted))
            if feed.holes:
                self._gone.update(feed.holes.on(self.sends))
                self.hurry(now + _RELAY_DELAY_S)
        self.backfill.on_commit(feed.held)
        self.note_progress(now)

    def on_notice(self, notice: Notice, held: Inventory, now: float) -> None:
        self._offer.subtract(notice.offered)
        for theirs in (notice.offered, notice.gone):
            if self.is_started:
                self._ours_alone.subtract(theirs)
            else:
                self._shown.update(theirs)
        self.backfill.check_overdue(now)
        self.backfill.on_offer(notice.offered, notice.head, held)
        notice.offered = notice.gone = Inventory()
        if self.their_last is None or notice.flush > self.their_last.flush:
            self._sync_head = notice.head
        self.their_last = notice
        self.note_progress(now)

    def note_progress(self, now: float) -> None:
        if self._told != (self.backfill.position, self.backfill.seen):
            is_awaited = self._told is not None and self._told[0] < self._sync_head
            self.hurry(now if is_awaited else now + _PROGRESS_DELAY_S)

    def request_flush(self, now: float) -> int:
        """Once the peer's `flushed` reaches the number returned, it has offered all it had."""
        self._flush += 1
        self.hurry(now)
        return self._flush

    def flushed(self, number: int, now: float) -> None:
        self._flushed = max(self._flushed, number)
        self.hurry(now)

    def hurry(self, at: float) -> None:
        if self.is_started:
            self.notice_at = min(self.notice_at, at)

    def notice(self, head: int, now: float) -> Notice:
        backfill, offer, gone = self.backfill, self._offer, self._gone
        self._offer, self._gone = Inventory(), Inventory()
        self._offered += offer.count()
        self._told, self.notice_at = (backfill.position, backfill.seen), now + PING_S
        progress = backfill.position, backfill.seen, backfill.lacking()
        return Notice(head, *progress, offer, gone, self._flush, self._flushed)
