"""Whether a cursor has expired, and where its reader can go on.

A cursor expires only if an event that its channels could match is gone, and the cursor that is
offered instead passes no event that is kept. So a reader may stand before events that it knows are
gone. It carries the number of the drops that it knows of, along with that of the repairs.
"""

from dataclasses import dataclass

from ...model.cursor import OLDEST, drops_in, drops_known, known_of, repairs_in, with_drops
from ...model.filter import Filter
from ...model.steps import Steps
from .committed import Committed


def told_by(cursor: str, known: int) -> int:
    """What a reader knows once it has accepted a cursor that `cursor_expired` may have offered."""
    return max(known, known_of(repairs_in(known), drops_in(cursor)))


@dataclass(slots=True)
class Start:
    seq: int
    known: int
    """The repairs and the drops that are older than this reader."""


@dataclass(slots=True)
class Expired:
    cause: str
    seq: int
    cursor: str
    """To resume after."""
    events: int = 0
    """At most so many were lost."""


class Expiry:
    def __init__(self, committed: Committed) -> None:
        self._committed, self._state = committed, committed.state
        self._retention = committed.retention

    def known_now(self) -> int:
        dropped = self._retention.dropped
        return known_of(self._state.repairs(), dropped.serial if dropped.held else 0)

    def start(self, filter: Filter, after: str, known: int) -> Steps[Start | Expired]:
        state, retention = self._state, self._retention
        floor = retention.floor
        if after == OLDEST:
            return Start(floor, self.known_now())
        seq, repairs = state.resolve(after), repairs_in(known)
        drops = drops_known(told_by(after, known))
        if seq < floor or (seq < retention.last_expired and drops < retention.drops):
            checked = retention.dropped.serial if seq < retention.last_expired else drops
            if expired := (yield from self._find_loss(filter, seq, drops)):
                return expired
            drops = max(drops, checked)
        gaps = [gap for gap in state.gaps if gap.repair > repairs]
        if any(seq < gap.last <= floor for gap in gaps):
            return self._damaged(floor, drops)
        seq = max(seq, floor)
        for gap in gaps:
            if gap.first - 1 <= seq < gap.last:
                return self._damaged(gap.last, drops)
        return Start(seq, known_of(repairs, drops))

    def _damaged(self, seq: int, drops: int) -> Expired:
        cursor = with_drops(self._state.cursor(seq), drops)
        return Expired("damage has destroyed events", seq, cursor)

    def _find_loss(self, filter: Filter, seq: int, drops: int) -> Steps[Expired | None]:
        retention, tallies = self._retention, self._state.channels
        is_lost, last, events = False, 0, 0
        clear = self._state.head  # Up to here, none of these channels keeps an event after `seq`.
        for names in self._committed.channels.near(filter):
            for name in names:
                if (tally := tallies.get(name)) and tally.last > seq and filter.covers(name):
                    lost = retention.gone(name)
                    if lost.last > seq:
                        is_lost |= lost.serial > drops or retention.is_removed(name, lost.last)
                        last = max(last, lost.last)
                        events += min(lost.last - seq, lost.events)
                    if lost.is_ragged or lost.reach < tally.last:
                        clear = min(clear, 0 if lost.is_ragged else lost.reach)
            yield
        if not is_lost:
            return None
        resume = max(seq, retention.floor, min(last, clear))
        cursor = with_drops(self._state.cursor(resume), retention.drops if resume < last else 0)
        return Expired("retention has removed events", resume, cursor, events)

    def lost_since(self, filter: Filter, since_ms: int) -> Steps[int | None]:
        """When the last event arrived that is gone, if that was after `since_ms`."""
        retention, last_ms = self._retention, 0
        if not (retention.floor or retention.drops):
            return None
        for names in self._committed.channels.near(filter):
            arrivals = (retention.gone(name).arrival_ms for name in names if filter.covers(name))
            last_ms = max([last_ms, *arrivals])
            yield
        return last_ms if last_ms >= max(since_ms, 1) else None
