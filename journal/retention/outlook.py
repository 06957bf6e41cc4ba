"""Looks ahead: which events go next, and how long the node can do without its peers.

All of it is estimated from the summaries of the newest files, at the rate that they show.
"""

from collections.abc import Iterator
from math import inf
from typing import TYPE_CHECKING

from ...model.audience import furthest
from ...model.batch import Tally
from ...model.policies import NEAR
from ...model.state import JournalState
from ...model.status import Forecast
from . import limits

if TYPE_CHECKING:
    from ..journal import Journal

_RECENT_FILES, _RECENT_S = 8, 3600.0
_SHORTEST_SAMPLE_S = 1.0
_MOST_CHANNELS = 1000


class Outlook:
    def __init__(self, journal: "Journal") -> None:
        self._journal, self._settings, self._now_s = journal, journal.settings, journal.clock()

    def _stretches(self) -> Iterator[tuple[int, int, float, float]]:
        """For each file with events: the sequence numbers and the times that it lies between."""
        journal, head = self._journal, self._journal.removed.head
        for file in journal.files:
            yield head, file.last_seq, file.header.opened_s, file.closed_s
            head = file.last_seq
        yield head, journal.state.head, *journal.tail_times_s

    def _arrived_s(self, seq: int) -> float:
        for after, last, opened_s, closed_s in self._stretches():
            if after < last >= seq:
                return opened_s + (closed_s - opened_s) * max(0, seq - after) / (last - after)
        return self._now_s

    def _older_than(self, age_s: float) -> int:
        at_s, seq = self._now_s - age_s, 0
        for after, last, opened_s, closed_s in self._stretches():
            if at_s < closed_s:
                share = (at_s - opened_s) / (closed_s - opened_s) if at_s > opened_s else 0
                return after + int((last - after) * share)
            seq = last
        return seq

    # What goes next

    def near_for_node(self) -> int:
        """The last sequence number that the node's own limits are near."""
        journal, settings = self._journal, self._settings
        size = journal.size + int((settings.retention_size or 0) * NEAR)
        files = journal.files[: limits.count_expired(settings, journal.files, size, -inf)]
        by_age = settings.retention_age and self._older_than(settings.retention_age * (1 - NEAR))
        return max([int(by_age or 0), *(file.last_seq for file in files)])

    def near_by_age(self) -> dict[float, int]:
        ages = {policy.age for policy in self._journal.retention.roster.policies if policy.age}
        return {age: self._older_than(age * (1 - NEAR)) for age in ages}

    # The forecast

    def forecast(self) -> Forecast | None:
        """The first loss if every peer were out of reach from now on. None if nothing bounds it."""
        recent, seconds, disk_rate = self._recent()
        free_bytes = self._journal.free_bytes()
        busiest = sorted(recent.channels.items(), key=lambda item: -item[1].bytes)
        total = sum(tally.bytes for _, tally in busiest) or 1
        audience, rules = self._journal.retention.audience(), self._journal.retention.sweeper.rules
        spared = sum(tally.bytes for name, tally in busiest if rules.of(name).waits) / total
        forecasts = []
        for name, tally in busiest[:_MOST_CHANNELS]:
            if (taken := furthest(audience.peers_of(name))) is None:
                continue
            oldest = max(taken, self._journal.history.gone(name).last) + 1
            is_level = oldest > self._journal.state.channels[name].last
            waited_s = 0 if is_level else self._now_s - self._arrived_s(oldest)
            for limit, outcome, span_s in self._limits(name, tally, seconds, disk_rate, spared):
                forecasts.append(Forecast(max(0, round(span_s - waited_s)), name, limit, outcome))
            if self._fills_disk(free_bytes, disk_rate, spared):
                forecasts.append(Forecast(round(free_bytes / disk_rate), name, "disk", "rejects"))
        return min(forecasts, key=lambda forecast: forecast.seconds, default=None)

    def _limits(
        self, channel: str, recent: Tally, seconds: float, disk_rate: float, spared: float
    ) -> Iterator[tuple[str, str, float]]:
        """Each with what it does, and how many seconds of traffic it holds."""
        rule, settings = self._journal.retention.sweeper.rules.of(channel), self._settings
        outcome = "rejects" if rule.until_peer else "drops"
        if rule.size and recent.bytes:
            yield "size", outcome, rule.size * seconds / recent.bytes
        if rule.until_peer:
            if settings.retention_size and spared:
                yield "retention_size", outcome, settings.retention_size / disk_rate / spared
            return
        if rule.age:
            yield "age", outcome, rule.age
        if settings.retention_age and not rule.latest:
            yield "retention_age", outcome, settings.retention_age
        if settings.retention_size and not rule.latest:
            yield "retention_size", outcome, settings.retention_size * (1 - NEAR) / disk_rate

    def _fills_disk(self, free_bytes: int, disk_rate: float, spared: float) -> bool:
        settings = self._settings
        by_age = (
            disk_rate * settings.retention_age if settings.retention_age and not spared else inf
        )
        return min(settings.retention_size or inf, by_age) > self._journal.size + free_bytes

    def _recent(self) -> tuple[JournalState, float, float]:
        """What has come lately, in how many seconds, and its bytes a second on disk."""
        journal, recent = self._journal, JournalState()
        files = [f for f in journal.files[-_RECENT_FILES:] if f.closed_s > self._now_s - _RECENT_S]
        if len(journal.state.channels) > _MOST_CHANNELS:  # Their summaries would be slow to read.
            files = []
        packed = published = 0
        for file in files:
            recent.absorb(contents := journal.history.contents(file))
            if file.name.is_pack and not file.shed:
                packed += file.size
                published += sum(tally.bytes for tally in contents.channels.values())
        recent.absorb(journal.tail.summary.contents())
        since_s = files[0].header.opened_s if files else journal.tail_times_s[0]
        seconds = max(self._now_s - since_s, _SHORTEST_SAMPLE_S)
        total = sum(tally.bytes for tally in recent.channels.values())
        return recent, seconds, max(1, total * (packed / published if published else 1)) / seconds
