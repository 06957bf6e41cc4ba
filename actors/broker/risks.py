"""Finds the consumers that retention nears or has overtaken, for `status` and the audit."""

from contextlib import suppress

from msgspec.structs import replace

from ...model.consumers import CONSUMERS, Consumer, consumers_after
from ...model.dropped import kept
from ...model.errors import TidelogError
from ...model.policies import NEAR
from ...model.settings import Settings
from ...model.status import RISKS, ConsumerAtRisk
from ...transport.messages.internal.reader import FindLast, Found
from ...transport.messages.internal.writer import GetOutlook, Prospects
from .committed import Committed
from .expiry import Expired, Expiry
from .outbox import Outbox
from .questions import UPKEEP, Questions
from .space import Space
from .tasks import Signal, Tasks, Wait, Work

_INTERVAL_S, _SHORTEST_PAUSE_S = 2.0, 0.2
_REST_PER_WORK = 20
_CHANNELS_SEARCHED = 100
_MOST_SHOWN, _MOST_AUDITED = 1000, 20
_AUDIT_S = 600.0
_NOTHING_NEAR = Prospects(0, {}, None)


class Risks:
    def __init__(
        self,
        settings: Settings,
        committed: Committed,
        space: Space,
        outbox: Outbox,
        tasks: Tasks,
        questions: Questions,
    ) -> None:
        self._committed, self._space, self._expiry = committed, space, Expiry(committed)
        self._outbox, self._questions, self._clock = outbox, questions, tasks.clock
        self._has_limit = bool(settings.retention_age or settings.retention_size)
        self._states: dict[str, str] = {}
        self._audited: set[tuple[str, str]] = set()
        self._forget_at = 0.0
        self.on_loss = Signal(tasks, "time")
        tasks.start("risks", self._watch())

    def consumers(self) -> list[ConsumerAtRisk]:
        return [ConsumerAtRisk(*item) for item in self._states.items()][:_MOST_SHOWN]

    def _watch(self) -> Work[None]:
        while True:
            began_at = self._clock()
            with suppress(TidelogError):
                yield from self._look()
            now, retention = self._clock(), self._committed.retention
            losses = retention.floor, retention.drops
            yield Wait("time", now + _SHORTEST_PAUSE_S + min(_REST_PER_WORK * (now - began_at), 60))
            if losses == (retention.floor, retention.drops):
                yield from self.on_loss.wait(now + _INTERVAL_S)

    def _look(self) -> Work[None]:
        committed, prospects, states = self._committed, _NOTHING_NEAR, dict[str, str]()
        has_limit = self._has_limit or self._space.limits.rules.any_drops
        has_loss = committed.retention.floor or committed.retention.drops or committed.state.gaps
        if committed.state.controls.get(CONSUMERS) and (has_limit or has_loss):
            if has_limit:
                reply = yield from self._questions.ask("writer", GetOutlook(False), UPKEEP)
                prospects = reply if isinstance(reply, Prospects) else prospects
            for name, consumer in consumers_after(committed.state, None):
                start = yield from self._expiry.start(
                    consumer.filter, consumer.cursor, consumer.repairs
                )
                if isinstance(start, Expired):
                    states[name] = "overtaken"
                elif has_limit and (yield from self._is_near(consumer, start.seq, prospects)):
                    states[name] = "near"
                yield None
        self._audit(states)
        self._states = states

    def _is_near(self, consumer: Consumer, seq: int, prospects: Prospects) -> Work[bool]:
        committed, filter, searched = self._committed, consumer.filter, 0
        for names in committed.channels.near(filter):
            for name in names:
                tally = committed.state.channels.get(name)
                if not (tally and tally.last > seq and filter.covers(name)):
                    continue
                if (near := self._near(name, prospects)) > seq:
                    query = FindLast(replace(filter, channel=name), 1, near)
                    if ((yield from committed.read(query, Found, UPKEEP)).seq or 0) > seq:
                        return True
                    if (searched := searched + 1) > _CHANNELS_SEARCHED:
                        return False
            yield None
        return False

    def _near(self, channel: str, prospects: Prospects) -> int:
        """The last sequence number of the channel that a limit is near."""
        rule, tally = self._space.limits.rules.of(channel), self._committed.state.channels[channel]
        near = max(
            0 if rule.latest else prospects.near, prospects.near_by_age.get(rule.age or 0, 0)
        )
        size = kept(tally, lost := self._committed.retention.gone(channel))[1]
        if rule.size and (excess := size - rule.size * (1 - NEAR)) > 0:
            near = max(near, lost.last + 1 + int((tally.last - lost.last) * excess / size))
        claims = self._space.takers().awaited(channel, rule) if near else ()
        return min([near, tally.last, *(claim.position for claim in claims)])

    def _audit(self, states: dict[str, str]) -> None:
        if (now := self._clock()) >= self._forget_at:
            self._audited, self._forget_at = set(), now + _AUDIT_S
        new = [item for item in states.items() if self._states.get(item[0]) != item[1]]
        for name, state in [item for item in new if item not in self._audited][:_MOST_AUDITED]:
            self._audited.add((name, state))
            message = RISKS[state].format(name)
            self._outbox.audit("consumer_at_risk", message, consumer=name, state=state)
