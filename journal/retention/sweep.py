"""The reader's side of a sweep: it finds what each channel's policy lets go, and changes nothing.

Invariant: nothing is found that one of its channel's claims has not taken.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ...model.arrivals import arrived_s
from ...model.batch import Entry
from ...model.columns import Selector
from ...model.errors import TooLargeError
from ...model.ranges import Span
from ...model.revisions import Revisions, lasts_in
from ...model.steps import Steps, parts
from ...model.sweeps import Finding, Findings, Sweep
from ..channel_walk import Bounds, untaken_events, walk_channels
from ..replay import Replay

_MOST_ENTRIES = 50_000
"""For each walk of one sweep. The writer asks again for the rest."""


class _Piece(NamedTuple):
    """What dropping a batch needs to know of it."""

    seq: int
    span: Span
    events: int
    bytes: int

    @classmethod
    def of(cls, entry: Entry) -> "_Piece":
        batch = entry.batch
        return cls(entry.seq, batch.span, batch.count - len(entry.hidden), len(batch.payload))


class _Latest:
    """What is remembered of a channel that keeps only each subject's latest."""

    def __init__(self) -> None:
        self.revisions = Revisions(lambda _: True)
        self.revisions.fallen = []
        self.judged = 0
        self.standing: dict[int, _Piece] = {}
        """Up to `judged`: the batches that stay only because they are some subject's latest."""
        self.problem: str | None = None


class Sweeps:
    def __init__(self, replay: Replay) -> None:
        self._replay, self._round = replay, 0
        self._latest: dict[str, _Latest] = {}

    def find(self, sweep: Sweep) -> Steps[Findings]:
        if sweep.round != self._round:
            self._latest, self._round = {}, sweep.round
        for goal in sweep.goals:
            if goal.is_latest and (goal.is_fresh or goal.channel not in self._latest):
                self._latest[goal.channel] = _Latest()
        return _Search(self._replay, sweep, self._latest).run()


class _Search:
    def __init__(self, replay: Replay, sweep: Sweep, latest: dict[str, _Latest]) -> None:
        self._replay, self._sweep, self._selector = replay, sweep, Selector()
        self._goals = {goal.channel: goal for goal in sweep.goals}
        self._latest = {name: latest[name] for name, goal in self._goals.items() if goal.is_latest}
        self._found = Findings({name: Finding(goal.marks) for name, goal in self._goals.items()})

    def run(self) -> Steps[Findings]:
        """What is superseded goes first, so that it does not count against a size."""
        yield from self._learn_revisions()
        yield from self._supersede()
        if not self._found.is_partial:
            yield from self._apply_limits()
            yield from self._apply_retention()
        return self._found

    def _walk(self, bounds: Bounds, reached: dict[str, int]) -> Iterator[Entry | None]:
        """Leaves in `reached` how far each channel is settled. One that the caller takes out of
        `bounds` stops short of the entry at hand."""
        ends, count = {name: until for name, (_, until) in bounds.items()}, 0
        for entry in walk_channels(self._replay, bounds):
            if entry is None:
                yield None
                continue
            channel = entry.batch.channel
            if entry.last > ends[channel]:  # A consumer stands within it.
                del bounds[channel]
            elif not self._found.held.has_any(*entry.batch.span):
                yield entry
            if channel in bounds:
                reached[channel] = entry.last
            else:
                ends[channel] = entry.seq - 1
            if (count := count + 1) >= _MOST_ENTRIES:
                self._found.is_partial = True
                return
        reached |= ends

    def _is_taken(self, entry: Entry) -> bool:
        claims = self._goals[entry.batch.channel].claims
        return not any(untaken_events(entry, claim, self._selector) for claim in claims)

    # Latest

    def _learn_revisions(self) -> Steps[None]:
        bounds = {
            name: (latest.revisions.through, self._goals[name].last)
            for name, latest in self._latest.items()
            if not latest.problem
        }
        for entry in walk_channels(self._replay, bounds):
            if entry is None:
                yield
                continue
            latest = self._latest[entry.batch.channel]
            try:
                latest.revisions.add_entry(entry)
            except TooLargeError as error:
                latest.problem = str(error)
                del bounds[entry.batch.channel]
        for name, latest in self._latest.items():
            latest.revisions.through = self._goals[name].last
            self._found.channels[name].problem = latest.problem

    def _supersede(self) -> Steps[None]:
        working = {name: latest for name, latest in self._latest.items() if not latest.problem}
        for name, latest in working.items():
            if self._goals[name].until < latest.judged:  # What was taken has been withdrawn.
                latest.judged, latest.standing = 0, {}
            fallen, latest.revisions.fallen = latest.revisions.fallen or [], []
            for part in parts(fallen):
                for piece in filter(None, [latest.standing.pop(seq, None) for seq in part]):
                    self._take(piece, is_superseded=True)
                yield
        bounds = {name: (own.judged, self._goals[name].until) for name, own in working.items()}
        reached: dict[str, int] = {}
        for entry in self._walk(bounds, reached):
            if entry is None:
                yield
            elif entry.batch.stamp and None not in lasts_in(entry) and self._is_taken(entry):
                latest = working[entry.batch.channel]
                if latest.revisions.is_needed(entry):
                    latest.standing[entry.seq] = _Piece.of(entry)
                else:
                    self._take(_Piece.of(entry), is_superseded=True)
        for name, seq in reached.items():
            working[name].judged = seq

    # Limits

    def _apply_limits(self) -> Steps[None]:
        found, reached = self._found.channels, dict[str, int]()
        bounds = {
            name: (goal.marks.limited, goal.until)
            for name, goal in self._goals.items()
            if goal.age_s is not None or goal.excess_bytes > found[name].bytes
        }
        for entry in self._walk(bounds, reached):
            if entry is None:
                yield
                continue
            name = entry.batch.channel
            goal, due_s = self._goals[name], self._due_s(entry)
            # The newest batch stays whatever its size, or it would go as soon as it came.
            is_excess = goal.excess_bytes > found[name].bytes and entry.last < goal.last
            if is_excess or (due_s is not None and due_s <= self._sweep.now_s):
                self._expire(entry, is_spared=False)
            else:
                found[name].due_s = due_s
                del bounds[name]
        for name, seq in reached.items():
            found[name].marks.limited = max(seq, found[name].marks.limited)

    def _due_s(self, entry: Entry) -> float | None:
        goal, now_s = self._goals[entry.batch.channel], self._sweep.now_s
        if goal.age_s is None:
            return None
        if entry.last <= goal.aged:
            return now_s
        arrived = arrived_s(self._sweep.readings, entry.seq, entry.arrival_ms)
        return (now_s if arrived is None else arrived) + goal.age_s

    def _apply_retention(self) -> Steps[None]:
        goals, reached = self._goals.items(), dict[str, int]()
        bounds = {name: (goal.marks.passed, min(goal.passed, goal.until)) for name, goal in goals}
        for entry in self._walk(bounds, reached):
            if entry is None:
                yield
            else:
                latest = self._latest.get(entry.batch.channel)
                is_needed = latest and (latest.problem or latest.revisions.is_needed(entry))
                self._expire(entry, is_spared=bool(is_needed))
        for name, seq in reached.items():
            marks = self._found.channels[name].marks
            marks.passed = max(seq, marks.passed)

    # What is found

    def _expire(self, entry: Entry, is_spared: bool) -> None:
        if is_spared or not self._is_taken(entry):
            return
        name, piece = entry.batch.channel, _Piece.of(entry)
        finding, taken = self._found.channels[name], self._goals[name].taken
        self._take(piece, is_superseded=False)
        finding.last = max(finding.last, entry.last)
        finding.arrival_ms = max(finding.arrival_ms, entry.arrival_ms)
        finding.untaken += 0 if taken is None else max(0, min(entry.last - taken, piece.events))
        if latest := self._latest.get(name):
            latest.standing.pop(entry.seq, None)
            latest.revisions.forget(entry)

    def _take(self, piece: _Piece, is_superseded: bool) -> None:
        found, (name, _, start, stop) = self._found, piece.span
        finding = found.channels[name]
        found.held.add(*piece.span)
        found.places.add(piece.seq)
        finding.events += piece.events
        finding.bytes += piece.bytes
        finding.reach = max(finding.reach, piece.seq + stop - start - 1)
        if is_superseded:
            found.superseded.add(*piece.span)
