"""The writer's side of packing: which job is out, and what comes of it."""

from contextlib import suppress
from dataclasses import dataclass

from ...journal.history.plan import MOST_FILES
from ...journal.journal import Journal
from ...model.audit import Audit, AuditRecord
from ...model.errors import JournalCorruptError
from ...model.files import FileName, Sealed
from ...transport.messages.internal.writer import Packed, PackingJob

_RETRY_S = 10.0
_AGEING_S = 60.0
"""Files grow old enough to merge with nothing else happening."""


@dataclass(slots=True)
class _Out:
    id: int
    files: list[Sealed]
    is_urgent: bool


class Packing:
    def __init__(self, audit: Audit) -> None:
        self._audit = audit
        self._out: _Out | None = None
        self._last_id = 0
        self._unpackable: set[FileName] = set()
        self._most_files = MOST_FILES
        self._planned_for: object = None
        self._plan_at = self._not_before = 0.0
        self._problem: str | None = None

    def forget(self) -> None:
        """The job that is out will not be reported."""
        self._out = self._planned_for = None

    def next_job(self, journal: Journal, term: int) -> PackingJob | None:
        """Making room comes before any other job."""
        now, urgent = journal.clock(), journal.retention.to_thin
        is_in_hand = self._out is not None and self._out.is_urgent
        if not urgent or is_in_hand:
            is_planned = journal.history.changes == self._planned_for and now < self._plan_at
            if (
                self._out
                or now < self._not_before
                or (is_planned and not journal.has_more_to_weigh)
            ):
                return None
        self._planned_for, self._plan_at = journal.history.changes, now + _AGEING_S
        planned, needs_summary = journal.plan_packing(self._unpackable, self._most_files)
        if not planned:
            return None
        self._last_id += 1
        self._out = _Out(self._last_id, planned, urgent is not None)
        shed = journal.history.shed_by(planned)
        return PackingJob(term, self._last_id, planned, needs_summary, shed, now)

    def finish(self, journal: Journal, packed: Packed) -> None:
        out = self._out
        if out is None or out.id != packed.job:
            return
        self.forget()
        if not all(file in journal.files for file in out.files):
            with suppress(OSError):  # Retention was quicker, so this only clears the pack away.
                journal.swap(out.files, None)
        elif packed.unpackable:
            self._unpackable.add(packed.unpackable)
            journal.retention.on_thinning_failed(out.files[0])
        elif packed.failure is None:
            try:
                journal.swap(out.files, packed.summary)
            except OSError as error:
                self._fail(journal, out, error.strerror or str(error))
            except JournalCorruptError:  # Only the new pack, which does not count yet.
                self._fail(journal, out, "the new pack was damaged or missing")
            else:
                self._most_files, self._problem = min(2 * self._most_files, MOST_FILES), None
        else:
            self._fail(journal, out, packed.failure.message)

    def _fail(self, journal: Journal, out: _Out, reason: str) -> None:
        """On a disk that is nearly full, a smaller pack may fit, and will make room for more."""
        self._most_files = max(1, len(out.files) // 2)
        if out.is_urgent:
            journal.retention.on_thinning_failed(out.files[0])
        if len(out.files) == 1 or out.files[0].name.is_pack:
            self._most_files, self._not_before = 2, journal.clock() + _RETRY_S
            if reason != self._problem:
                self._audit(AuditRecord("upkeep_failed", f"packing failed: {reason}"))
            self._problem = reason
