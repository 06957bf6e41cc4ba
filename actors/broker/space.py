"""Whether a channel has room: `channel_full`, and holding writes while retention catches up.

A channel with a size is full if dropping all that has been taken would still leave no room. So the
reader weighs its oldest taken events, and only as many as the next writes need.
"""

from dataclasses import dataclass

from ...model.batch import Change, Control
from ...model.dropped import kept
from ...model.errors import ChannelFullError
from ...model.grants import Roster
from ...model.limits import MIB
from ...model.policies import Rule, Rules
from ...model.settings import Settings
from ...model.taken import Claim, Takers
from ...model.units import format_exact_size
from ...transport.messages.internal.reader import Weighed, WeighTaken
from ...transport.messages.internal.writer import Room
from .committed import Committed
from .questions import WRITES
from .queue import WriterQueue
from .tasks import Signal, Tasks, Work

_SLACK = 1 / 32
"""Of the cap. A write that will be spared goes on until the journal is over it by this much."""
_WEIGHED_AHEAD = MIB
_NAMED = 5


class Limits:
    """What the writer has said of policies and of room."""

    def __init__(self, tasks: Tasks) -> None:
        self.roster: Roster | None = None
        self.rules = Rules()
        self.room = Room(0, False)
        self.made_room = Signal(tasks, "retention to make room")

    def configure(self, roster: Roster) -> None:
        self.roster = roster
        if roster.policies != self.rules.policies:
            self.rules = Rules(roster.policies)

    def on_room(self, room: Room) -> None:
        self.room = room
        self.made_room.give()


@dataclass(slots=True)
class _Released:
    claims: list[Claim]
    bytes: int
    """At least so much of all that the channel ever had is gone, or taken by all of these."""
    is_all: bool


class Space:
    def __init__(
        self, settings: Settings, committed: Committed, limits: Limits, queue: WriterQueue
    ) -> None:
        self._cap, self._committed, self.limits = settings.retention_size or 0, committed, limits
        self._queue = queue
        self._takers: tuple[Roster | None, Takers] | None = None
        self._released: dict[str, _Released] = {}

    def takers(self) -> Takers:
        roster = self.limits.roster
        if self._takers is None or self._takers[0] is not roster:
            self._takers = roster, Takers(roster.peers if roster else (), self._committed.state)
        return self._takers[1]

    def on_commit(self, changes: list[Change]) -> None:
        if any(isinstance(change, Control) for change in changes):
            self._takers = None

    @property
    def is_tight(self) -> bool:
        """If not, nothing else here need be called."""
        return self.limits.rules.any_spares or self.limits.room.excess > 0

    def prepare(self, channel: str, size: int) -> Work[None]:
        """Call it before `refusal`."""
        limits = self.limits
        while limits.room.excess > self._cap * _SLACK * limits.rules.of(channel).spares:
            yield from limits.made_room.wait()
        yield from self.weigh(channel, max(size, self._queue.bytes))

    def weigh(self, channel: str, size: int) -> Work[None]:
        committed, rule = self._committed, self.limits.rules.of(channel)
        while rule.size and rule.waits and (need := self._lack(channel, rule, size)):
            claims, known = self.takers().awaited(channel, rule), self._released.get(channel)
            if known and known.is_all and known.claims == claims:
                return
            lost, tally = committed.retention.gone(channel), committed.state.channels[channel]
            after = 0 if lost.is_ragged else lost.reach
            until = min(tally.last, *(claim.position for claim in claims))
            enough = need + self._released_bytes(channel, rule) - lost.bytes + _WEIGHED_AHEAD
            found = 0
            if until == tally.last and not any(claim.filter for claim in claims):
                found, enough = kept(tally, lost)[1], 1 << 62
            elif until > after:
                query = WeighTaken(channel, claims, after, until, enough)
                found = (yield from committed.read(query, Weighed, WRITES)).bytes
            is_all = found < enough and committed.retention.gone(channel).bytes == lost.bytes
            self._released[channel] = _Released(claims, lost.bytes + found, is_all)

    def refusal(self, channel: str, size: int, drafted: int) -> ChannelFullError | None:
        """`drafted` is what the group has of this channel already."""
        rule = self.limits.rules.of(channel)
        if rule.spares and self.limits.room.is_full:
            return ChannelFullError(
                f"events that policies spare fill retention_size ({format_exact_size(self._cap)}), "
                f"so {channel} takes no more, and nothing was stored. Raise it, or see "
                "`tidelog channel list` for what is spared."
            )
        if not (rule.size and rule.waits and self._lack(channel, rule, size, drafted)):
            return None
        last = tally.last if (tally := self._committed.state.channels.get(channel)) else 0
        claims = self.takers().awaited(channel, rule)
        behind = [own.who for own in claims if own.position < last or own.filter or drafted]
        return ChannelFullError(
            f"{channel} has its {format_exact_size(rule.size)} of events that wait for "
            f"{', '.join(behind[:_NAMED])}{' and others' * (len(behind) > _NAMED)}, so nothing "
            "was stored. Try again once they are taken, or raise its --size."
        )

    def _lack(self, channel: str, rule: Rule, size: int, drafted: int = 0) -> int:
        """At most by how much `size` more bytes would not fit. One batch always does."""
        assert rule.size
        waiting = drafted
        if tally := self._committed.state.channels.get(channel):
            lost = self._committed.retention.gone(channel)
            waiting += kept(tally, lost)[1]
            if waiting + size > rule.size:
                taken = self._released_bytes(channel, rule) - lost.bytes
                waiting = max(drafted, waiting - taken)
        return max(0, waiting + size - rule.size) if waiting else 0

    def _released_bytes(self, channel: str, rule: Rule) -> int:
        gone_bytes = self._committed.retention.gone(channel).bytes
        if known := self._released.get(channel):
            before = {(own.who, own.filter): own.position for own in known.claims}
            claims = self.takers().awaited(channel, rule)
            if all(before.get((own.who, own.filter), 1 << 62) <= own.position for own in claims):
                return max(gone_bytes, known.bytes)
            del self._released[channel]
        return gone_bytes
