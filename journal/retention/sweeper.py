"""The writer's side of sweeping: which channels need one, and whether its findings still hold.

A sweep costs a sync, so under steady traffic they come further and further apart. Whoever needs the
policies applied now asks for that.
"""

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice, takewhile
from math import inf

from msgspec.structs import replace

from ...model.arrivals import readings_of
from ...model.audience import Audience, furthest
from ...model.audit import Audit, AuditRecord
from ...model.dropped import Dropped, Gone, kept
from ...model.policies import Rule, Rules
from ...model.state import JournalState
from ...model.sweeps import Finding, Findings, Goal, Marks, Sweep
from ...model.taken import Claim
from ..history.history import History

_MOST_CHANNELS = 500
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S = 0.2, 10.0
_PAUSE_PER_CHANNEL_S = 0.001
_SWEEPS_PER_AGE = 100
_URGENT_EXCESS = 0.25
_RETRY_S = 10.0


@dataclass(slots=True)
class _Out:
    sweep: Sweep
    gone: dict[str, Gone]
    ticket: int
    """That of the last request to settle which it answers."""


class Sweeper:
    def __init__(
        self, history: History, state: JournalState, audience: Callable[[], Audience], audit: Audit
    ) -> None:
        self._history, self._state, self._audience, self._audit = history, state, audience, audit
        self.rules = Rules()
        self.settled = self._ticket = self._round = 0
        self._out: _Out | None = None
        self._marks: dict[str, Marks] = {}
        self._pending: dict[str, None] = {}
        """They become urgent together, once in each pause, whatever other sweeps there are."""
        self._urgent: dict[str, None] = {}
        self._held_back: dict[str, None] = {}
        """Those that could lose more once more is taken."""
        self._choosy: dict[str, list[Claim]] = {}
        """The claims with filters, which have left events behind a channel's marks."""
        self._to_pass: dict[str, int] = {}
        self._passed: dict[str, int] = {}
        """How far the node's retention has asked to come, and how far it has."""
        self._due_s: dict[str, float] = {}
        self._dues: list[tuple[float, str]] = []
        self._age_pause_s = self._pause_s = 0.0
        self._swept_at_s = self._aged_at_s = self._gathered_at_s = self._failed_at_s = -inf
        self._problems: set[str] = set()

    def configure(self, rules: Rules) -> None:
        self.rules, self._round, self._out = rules, self._round + 1, None
        self._marks, self._passed, self._choosy, self._due_s, self._dues = {}, {}, {}, {}, []
        self._urgent, self._held_back, self._to_pass, self._pause_s = {}, {}, {}, 0.0
        self._pending = dict.fromkeys(self._state.channels if rules.any_drops else ())
        self._gathered_at_s = -inf
        ages = (policy.age / _SWEEPS_PER_AGE for policy in rules.policies if policy.age)
        self._age_pause_s = min([_LONGEST_PAUSE_S, *ages])

    # Reasons to look

    def on_events(self, channels: Iterable[str], now_s: float) -> None:
        for channel in channels:
            rule = self.rules.of(channel)
            if rule.latest:
                self._pending[channel] = None
            if rule.age is not None and channel not in self._due_s:
                self._look_at(channel, now_s + rule.age)
            if rule.size is not None and (excess := self._excess(channel, rule)):
                is_urgent = excess > rule.size * _URGENT_EXCESS and channel not in self._held_back
                (self._urgent if is_urgent else self._pending)[channel] = None

    def _look_at(self, channel: str, due_s: float) -> None:
        if self._due_s.get(channel) != due_s:
            self._due_s[channel] = due_s
            heapq.heappush(self._dues, (due_s, channel))

    def on_taken(self) -> None:
        self._pending |= self._held_back
        self._held_back = {}

    def pass_over(self, channel: str, seq: int) -> bool:
        """The node's retention has come to `seq`. Returns whether all that can go has gone."""
        self._review_marks(channel)
        if self._passed.get(channel, 0) >= seq:
            return True
        self._to_pass[channel], self._urgent[channel] = seq, None
        return False

    def _review_marks(self, channel: str) -> None:
        """What a filter left out can go once its consumer is removed, or has another."""
        if choosy := self._choosy.get(channel):
            filters = {own.who: own.filter for own in self._awaited(channel)}
            if any(filters.get(own.who) != own.filter for own in choosy):
                del self._choosy[channel]
                self._marks.pop(channel, None)
                self._passed.pop(channel, None)

    def settle(self) -> int:
        """Once `settled` reaches the number returned, all that is due now has been dropped."""
        self._ticket += 1
        return self._ticket

    def has_failed(self, now_s: float) -> bool:
        return now_s < self._failed_at_s + _RETRY_S

    def _awaited(self, channel: str) -> list[Claim]:
        return self._audience().takers.awaited(channel, self.rules.of(channel))

    def _excess(self, channel: str, rule: Rule) -> int:
        size = kept(self._state.channels[channel], self._history.gone(channel))[1]
        return max(0, size - rule.size) if rule.size else 0

    # Sweeps

    def next_sweep(self, now_s: float) -> Sweep | None:
        if self._out:
            return None
        if self.has_failed(now_s):
            self.settled = self._ticket
            return None
        is_asked = self.settled < self._ticket
        if is_asked or now_s >= self._aged_at_s + self._age_pause_s:
            while self._dues and self._dues[0][0] <= now_s:
                due_s, channel = heapq.heappop(self._dues)
                if self._due_s.get(channel) == due_s:
                    del self._due_s[channel]
                    self._urgent[channel], self._aged_at_s = None, now_s
        pause_s = min(self._pause_s + len(self._pending) * _PAUSE_PER_CHANNEL_S, _LONGEST_PAUSE_S)
        if self._pending and (is_asked or now_s >= self._gathered_at_s + pause_s):
            self._urgent |= self._pending
            self._pending, self._gathered_at_s = {}, now_s
        channels = list(islice(self._urgent, _MOST_CHANNELS))
        for channel in channels:
            del self._urgent[channel]
        ticket = self.settled if self._urgent else self._ticket
        if not (goals := [goal for name in channels if (goal := self._goal(name, now_s))]):
            self.settled = ticket
            return None
        sweep = Sweep(goals, readings_of(self._state), now_s, self._round)
        self._out = _Out(sweep, {g.channel: self._history.gone(g.channel) for g in goals}, ticket)
        return sweep

    def _goal(self, channel: str, now_s: float) -> Goal | None:
        rule, passed = self.rules.of(channel), self._to_pass.pop(channel, 0)
        if not (rule.drops or passed):
            return None
        self._review_marks(channel)
        gone, known = self._history.gone(channel), self._marks.get(channel)
        start, marks = 0 if gone.is_ragged else gone.reach, known or Marks()
        goal = Goal(
            channel,
            Marks(max(start, marks.limited), max(start, marks.passed)),
            self._state.channels[channel].last,
            self._awaited(channel),
            furthest(self._audience().of(channel)),
            rule.age,
            self._aged(now_s - rule.age) if rule.age else 0,
            self._excess(channel, rule),
            passed,
            rule.latest,
            known is None,
        )
        if goal.until < goal.last or goal.choosy:
            self._held_back[channel] = None
        has_limit = goal.age_s is not None or goal.excess_bytes
        has_work = passed or rule.latest or (has_limit and goal.until > goal.marks.limited)
        return goal if has_work else None

    def _aged(self, before_s: float) -> int:
        old = takewhile(lambda file: file.closed_s <= before_s, self._history.files)
        return max((file.last_seq for file in old), default=0)

    def abandon(self, failed_at_s: float | None = None) -> None:
        """The sweep that is out has no findings, or none that will be dropped."""
        out, self._out = self._out, None
        for goal in out.sweep.goals if out else ():
            self._start_over(goal.channel)
        if failed_at_s is not None:
            self._failed_at_s = failed_at_s

    def _start_over(self, channel: str) -> None:
        self._marks.pop(channel, None)
        self._urgent[channel] = None

    def finish(
        self, sweep: Sweep, found: Findings, drop: Callable[[Dropped], None], now_s: float
    ) -> None:
        if (out := self._out) is None or out.sweep is not sweep:
            return
        goals = {goal.channel: goal for goal in sweep.goals if self._holds(goal, out)}
        totals = {
            name: _added(self._history.gone(name), goal, finding, self._history.dropped.serial + 1)
            for name, goal in goals.items()
            if (finding := found.channels[name]).reach
        }
        if totals:
            inventories = (own.on(goals.__contains__) for own in (found.held, found.superseded))
            drop(Dropped(0, totals, *inventories))
        is_steady = bool(totals) and now_s - self._swept_at_s < 2 * self._pause_s + 1
        self._pause_s = min(max(is_steady * 2 * self._pause_s, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)
        self._out, self._swept_at_s = None, now_s
        for goal in sweep.goals:
            if goal.channel in goals:
                self._note(goal, found.channels[goal.channel], found.is_partial, now_s)
            else:
                self._start_over(goal.channel)
        if not found.is_partial and len(goals) == len(sweep.goals):
            self.settled = max(self.settled, out.ticket)

    def _holds(self, goal: Goal, out: _Out) -> bool:
        """Not if retention has been there meanwhile, or what was taken has been withdrawn."""
        if self._history.gone(goal.channel).events != out.gone[goal.channel].events:
            return False
        before = {(claim.who, claim.filter): claim.position for claim in goal.claims}
        claims = self._awaited(goal.channel)
        return all(before.get((own.who, own.filter), inf) <= own.position for own in claims)

    def _note(self, goal: Goal, finding: Finding, is_partial: bool, now_s: float) -> None:
        channel = goal.channel
        self._marks[channel], self._choosy[channel] = finding.marks, goal.choosy
        if is_partial:
            self._urgent[channel] = None
        elif finding.due_s is not None:
            self._look_at(channel, finding.due_s)
        elif goal.age_s is not None and self._state.channels[channel].last > goal.last:
            self._look_at(channel, now_s)
        if goal.passed and not is_partial:
            self._passed[channel] = goal.passed
        if finding.problem and finding.problem not in self._problems:
            self._problems.add(finding.problem)
            message = f"{finding.problem} None of its events is superseded"
            self._audit(AuditRecord("limit_reached", message, {"channel": channel}))


def _added(gone: Gone, goal: Goal, finding: Finding, serial: int) -> Gone:
    return replace(
        gone,
        last=max(gone.last, finding.last),
        events=gone.events + finding.events,
        bytes=gone.bytes + finding.bytes,
        arrival_ms=max(gone.arrival_ms, finding.arrival_ms),
        reach=max(gone.reach, finding.reach),
        is_ragged=gone.is_ragged or goal.is_latest or bool(goal.choosy),
        serial=serial if finding.last else gone.serial,
        untaken=gone.untaken + finding.untaken,
    )
