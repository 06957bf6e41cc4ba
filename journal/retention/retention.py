"""Applies the node's own limits, and `trim`, to the oldest files.

Invariant: no event goes that a policy spares.

A file with nothing spared is removed whole, and that needs neither space nor reading. From any
other the rest is dropped, and packing then thins it. What has been done is all in the journal, so
each pass starts from the oldest file and remembers nothing that matters.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice, takewhile
from typing import TYPE_CHECKING

from ...model.audience import Audience, furthest
from ...model.audit import Audit
from ...model.batch import Change, Control, Stored, Tally
from ...model.dropped import Dropped, Gone
from ...model.files import FileName, Sealed
from ...model.grants import Roster
from ...model.policies import Rules
from ...model.settings import Settings
from ...model.state import JournalState
from ...model.status import Trimmed
from ...model.sweeps import Findings, Sweep
from ...model.taken import Takers
from . import limits
from .sweeper import Sweeper

if TYPE_CHECKING:
    from ..journal import Journal

_INTERVAL_S = 0.1
_RETRY_S = 10.0
_REST_PER_WORK = 20
_WORTH_THINNING = 1 / 8
_SMALLEST_TAIL = 1 / 16
"""Of the cap. When spared events fill the rest, the tail is sealed at this size."""
_LOSERS_NAMED = 50


@dataclass(slots=True, eq=False)
class Trimming:
    """One `trim`, and what has come of it so far."""

    before_ms: int
    last_segment: int
    is_done: bool = False
    segments: int = 0
    bytes: int = 0
    events: int = 0
    losers: set[str] = field(default_factory=set)
    spared: set[str] = field(default_factory=set)
    """Channels."""

    def outcome(self) -> Trimmed:
        names = sorted(self.losers), sorted(self.spared)[:_LOSERS_NAMED]
        return Trimmed(self.segments, self.bytes, self.events, *names)


class _Outcome(Enum):
    """Of one file that is due to go."""

    FREE = auto()
    CHANGED = auto()
    WAITS = auto()
    """For the reader."""
    STAYS = auto()


class Retention:
    def __init__(self, journal: "Journal", settings: Settings, audit: Audit) -> None:
        self._journal, self._history, self._settings = journal, journal.history, settings
        self.sweeper = Sweeper(self._history, journal.state, self.audience, audit)
        self.roster = Roster()
        self.is_paused = False
        """While it is not known what the policies are."""
        self.is_full = False
        """Spared events alone fill the cap."""
        self.to_thin: Sealed | None = None
        self._is_stuck = False
        self._audience: Audience | None = None
        self._trimmings: list[Trimming] = []
        self._cannot_thin: dict[FileName, float] = {}
        self._passed_for: object = None
        self._pass_at_s = 0.0

    def configure(self, roster: Roster) -> None:
        if roster.policies != self.roster.policies:
            self.sweeper.configure(Rules(roster.policies))
        self.roster = roster
        self._on_taken()

    def audience(self) -> Audience:
        self._audience = self._audience or Audience(Takers(self.roster.peers, self._journal.state))
        return self._audience

    def on_commit(self, changes: list[Change]) -> None:
        if any(isinstance(change, Control) for change in changes):
            self._on_taken()
        if self.sweeper.rules.any_drops:
            stored = (change for change in changes if isinstance(change, Stored))
            channels = {name: None for own in stored for name in own.channels}
            self.sweeper.on_events(channels, self._journal.clock())

    def _on_taken(self) -> None:
        self._audience = self._passed_for = None
        self.sweeper.on_taken()

    def on_swept(self, sweep: Sweep, found: Findings | None) -> None:
        """With nothing `found`, the reader could not do it."""
        self._passed_for, self._pass_at_s, now_s = None, 0.0, self._journal.clock()

        def drop(dropped: Dropped) -> None:
            assert found
            for name, gone in dropped.channels.items():
                if found.channels[name].last:
                    self._note_losers(name, gone.last, found.channels[name].events)
            self._journal.drop(dropped, found.places)

        try:
            if found is None:
                self.sweeper.abandon(now_s)
            else:
                self.sweeper.finish(sweep, found, drop, now_s)
        except OSError:
            self.sweeper.abandon(now_s)
            raise

    def on_packed(self, files: Sequence[Sealed], saved_bytes: int) -> None:
        if self.to_thin in files:
            self.to_thin, self._pass_at_s = None, 0.0
        for trimming in self._trimmings:
            trimming.bytes += max(0, saved_bytes)

    def on_thinning_failed(self, file: Sealed) -> None:
        self._cannot_thin[file.name] = self._journal.clock() + _RETRY_S
        self._passed_for, self.to_thin, self._pass_at_s = None, None, 0.0

    def trim(self, before_ms: int) -> Trimming:
        """It is done at once, unless a policy spares something and the reader has to help."""
        self._trimmings.append(trimming := Trimming(before_ms, self._journal.end.segment))
        self._passed_for, self._pass_at_s = None, 0.0
        try:
            self.apply(self._journal.clock())
        except BaseException:
            self.cancel_trims()
            raise
        return trimming

    def cancel_trims(self) -> None:
        self._trimmings = []

    def excess(self, size: int) -> int:
        """By how much a journal of this size is over its cap while the reader is making room."""
        if self.is_paused and not self.sweeper.rules.any_spares:  # It may be for long.
            return 0
        cap = self._settings.retention_size
        return max(0, size - cap) if cap and self._is_selective and not self._is_stuck else 0

    @property
    def _is_selective(self) -> bool:
        return self.sweeper.rules.any_spares or self._history.has_ragged

    @property
    def _is_over(self) -> bool:
        cap = self._settings.retention_size
        return bool(cap and self._journal.size > cap)

    # Passes

    def apply(self, now_s: float, is_due: bool = False) -> None:
        """It rests between passes, but not over the cap: one rest can take in many writes."""
        journal, is_over = self._journal, self._is_over
        is_urgent = is_due or (is_over and not (self._is_selective and self._is_stuck))
        if self.is_paused or (now_s < self._pass_at_s and not is_urgent):
            return
        self._pass_at_s = now_s + _INTERVAL_S
        circumstances = self._circumstances(now_s)
        if circumstances != self._passed_for or (is_over and self._is_tail_worth_sealing()):
            self._passed_for = None
            while self._pass(now_s):
                pass
            # As the pass left them, or the next file to be due would look like the last.
            self._passed_for = self._circumstances(now_s)
            if self._passed_for == circumstances:  # Each commit of a consumer asks for another.
                rest_s = min(_REST_PER_WORK * (journal.clock() - now_s), _RETRY_S)
                self._pass_at_s = max(self._pass_at_s, now_s + rest_s)

    def _circumstances(self, now_s: float) -> object:
        too_old = limits.count_expired(self._settings, self._journal.files, 0, now_s)
        return self._history.changes, self._is_over, too_old, now_s // _RETRY_S

    def _pass(self, now_s: float) -> bool:
        """Returns whether it changed something, and must start again."""
        journal, settings, files = self._journal, self._settings, self._journal.files
        trimmed = self._count_trimmed()
        due = max(trimmed, limits.count_expired(settings, files, journal.size, now_s))
        self.to_thin, is_over = None, self._is_over
        self.is_full &= is_over
        if due and not self._is_selective:
            self._remove_oldest(due)
            return True
        unswept = set[str]()
        for number, file in enumerate(files if is_over else files[:due]):
            outcome = self._free(file, unswept, is_urgent=is_over or number < trimmed, now_s=now_s)
            if outcome is _Outcome.FREE:
                self._remove_oldest(1)
            if outcome is _Outcome.WAITS:
                self._is_stuck = not self._history.has_summary(file)
                return False
            if outcome is not _Outcome.STAYS:
                return True
        is_trimmed = any(own.last_segment == journal.end.segment for own in self._trimmings)
        if (is_trimmed and trimmed == len(files) and self._is_tail_trimmed()) or (
            is_over and self._is_tail_worth_sealing()
        ):
            journal.roll()
            return True
        self._is_stuck = self.is_full = is_over and self._is_selective
        for trimming in self._trimmings:
            trimming.is_done = True
        self._trimmings = []
        return False

    def _count_trimmed(self) -> int:
        counts = [0]
        for own in self._trimmings:
            files = [file for file in self._journal.files if file.name.first <= own.last_segment]
            counts.append(limits.count_before(files, own.before_ms))
        return max(counts)

    def _is_tail_trimmed(self) -> bool:
        tail = self._journal.tail
        return not tail.is_empty and any(tail.arrival_ms < own.before_ms for own in self._trimmings)

    def _is_tail_worth_sealing(self) -> bool:
        tail, cap = self._journal.tail, self._settings.retention_size or 0
        return self._is_selective and not tail.is_empty and tail.end >= cap * _SMALLEST_TAIL

    def _free(self, file: Sealed, unswept: set[str], is_urgent: bool, now_s: float) -> _Outcome:
        """All that could go from the files before it has gone, but on the `unswept` channels, whose
        sweep has failed. It adds its own to those."""
        history, is_oldest = self._history, file is self._history.files[0]
        if not history.has_summary(file):  # It is of format 1, and packing comes to it first.
            return _Outcome.WAITS
        if (wear := history.wear(file)).is_all_dropped:
            return _Outcome.FREE if is_oldest else self._empty(file, wear.left)
        contents, free, to_sweep = wear.contents, list[str](), dict[str, int]()
        for name in (live := wear.live_channels):
            rule, last = self.sweeper.rules.of(name), contents.channels[name].last
            claims, gone = self.audience().takers.awaited(name, rule), history.gone(name)
            until = min([last, *(claim.position for claim in claims)])
            is_choosy = rule.latest or gone.is_ragged or any(claim.filter for claim in claims)
            needs_sweep = is_choosy or name in unswept
            if until == last and not needs_sweep:
                free.append(name)
            if until > file.header.head and (
                needs_sweep or until < last or gone.reach > file.header.head
            ):
                to_sweep[name] = until
        if is_oldest and len(free) == len(live):
            return _Outcome.FREE
        if whole := [name for name in free if name not in to_sweep]:
            self._drop_whole(file, contents, whole)
            return _Outcome.CHANGED
        unswept |= {name for name, seq in to_sweep.items() if not self.sweeper.pass_over(name, seq)}
        if unswept and not self.sweeper.has_failed(now_s):
            return _Outcome.WAITS
        for trimming in self._trimmings:
            trimming.spared.update(live)
        is_worth_it = not file.name.is_pack or wear.dropped >= wear.left * _WORTH_THINNING
        if is_urgent and is_worth_it and now_s >= self._cannot_thin.get(file.name, 0):
            self.to_thin = file
            return _Outcome.WAITS
        return _Outcome.STAYS

    def _empty(self, file: Sealed, weight_left: int) -> _Outcome:
        if file.name.is_pack and not weight_left:
            return _Outcome.STAYS
        self._journal.empty(file)
        return _Outcome.CHANGED

    # Losses

    def _drop_whole(self, file: Sealed, contents: JournalState, channels: list[str]) -> None:
        dropped = Dropped(held=contents.held.on(set(channels).__contains__))
        for name in channels:
            gone, tally = self._history.gone(name), contents.channels[name]
            gone.untaken += self._note_loss(name, tally, file.header.head)
            gone.last = gone.reach = tally.last
            gone.events, gone.bytes = gone.events + tally.events, gone.bytes + tally.bytes
            gone.arrival_ms, gone.serial = tally.arrival_ms, self._history.dropped.serial + 1
            dropped.channels[name] = gone
        self._journal.drop(dropped, [file.last_seq])

    def _remove_oldest(self, count: int) -> None:
        history, untaken = self._history, dict[str, int]()
        is_watched = self._trimmings or self.audience().takers.has_any
        for file in history.files[:count] if is_watched else ():
            for name, tally in history.contents(file).channels.items():
                if tally.last > (gone := history.gone(name)).reach:
                    lost = self._note_loss(name, tally, max(file.header.head, gone.reach))
                    untaken[name] = untaken.get(name, 0) + lost
        for file in self._journal.remove_oldest(count):
            for trimming in self._trimmings:
                trimming.segments += file.name.last + 1 - file.name.first
                trimming.bytes += file.size
        totals = {name: history.gone(name) for name, lost in untaken.items() if lost}
        for name, gone in totals.items():
            gone.untaken += untaken[name]
            # The broker can hear of this drop before the removal, and must expire cursors by it.
            if gone.last > history.dropped.channels.get(name, Gone()).last:
                gone.serial = history.dropped.serial + 1
        if totals and self._history.log.through >= 0:
            with suppress(OSError):  # It is only a count.
                self._journal.drop(Dropped(channels=totals))

    def _note_loss(self, channel: str, tally: Tally, after: int) -> int:
        """Returns how many nobody had taken. Where some were, they are taken to lie evenly."""
        taken = self._note_losers(channel, tally.last, min(tally.events, tally.last - after))
        share = max(0, tally.last - max(taken, after)) / (tally.last - after)
        return min(-int(-tally.events * share), max(0, tally.last - max(taken, after)))

    def _note_losers(self, channel: str, last: int, events: int) -> int:
        """Returns how far anyone has taken the channel."""
        queues = self.audience().of(channel)
        for trimming in self._trimmings:
            trimming.events += events
            behind = (c.who for own in queues for c in takewhile(lambda c: c.position < last, own))
            unnamed = (who for who in behind if who not in trimming.losers)
            trimming.losers.update(islice(unnamed, _LOSERS_NAMED - len(trimming.losers)))
        return last if (taken := furthest(queues)) is None else taken
