"""The reader's side of packing, sweeping and indexing. Each request runs one slice."""

from collections.abc import Callable
from contextlib import suppress

from msgspec import msgpack

from ...journal.disk import Disk, staged
from ...journal.files import MissingFileError
from ...journal.history.indexing import update_index
from ...journal.history.packing import Thinning, UnpackableError, pack, pack_name
from ...journal.replay import Replay
from ...journal.retention.sweep import Sweeps
from ...model.errors import JournalWriteFailedError
from ...model.state import JournalState
from ...model.steps import Steps, advance
from ...model.sweeps import Sweep
from ...transport.messages.client import Failure
from ...transport.messages.internal.reader import Chore, Index, Pack, Progress, RunSweep
from ...transport.messages.internal.writer import Packed, PackingJob, SweepJob, Swept

_SLICE_S = 0.005
_SLICE_STEPS = 200


class Background:
    def __init__(self, disk: Disk, replay: Replay, clock: Callable[[], float]) -> None:
        self._disk, self._replay, self._clock = disk, replay, clock
        self._jobs: dict[type, tuple[Pack | RunSweep, Steps[Packed | Swept]]] = {}
        """At most one of each kind."""
        self._indexing: Steps[None] | None = None
        self._files_changed = True
        self._sweeps = Sweeps(replay)

    def forget(self) -> None:
        self._jobs, self._indexing = {}, None

    def go_on(self, chore: Chore) -> Progress:
        """What fails is over, and the next request begins it anew."""
        if isinstance(chore, Index):
            self._files_changed |= chore.files_changed and self._indexing is None
            indexing, self._indexing = self._indexing or self._index(), None
            progress = self._run(indexing)
            self._indexing = None if progress.is_done else indexing
            return progress
        before, steps = self._jobs.pop(type(chore), (None, None))
        if before is None or steps is None or before.number != chore.number:
            if isinstance(before, Pack):
                with suppress(OSError):
                    self._disk.remove(staged(pack_name(before.job.files).path))
            steps = self._pack(chore.job) if isinstance(chore, Pack) else self._sweep(chore.job)
        progress = self._run(steps)
        if not progress.is_done:
            self._jobs[type(chore)] = chore, steps
        return progress

    def _run(self, steps: Steps[Packed | Swept | None]) -> Progress:
        until = self._clock() + _SLICE_S
        try:
            advance(steps, _SLICE_STEPS, lambda: self._clock() > until)
        except StopIteration as finished:
            return Progress(True, finished.value)
        return Progress(False)

    def _index(self) -> Steps[None]:
        yield from self._replay.index_recent()
        if self._files_changed or self._replay.index().has_shrunk:
            yield from update_index(self._replay)
            self._files_changed = False

    def _sweep(self, job: SweepJob) -> Steps[Swept]:
        findings = yield from self._sweeps.find(msgpack.decode(job.sweep, type=Sweep))
        return Swept(job.term, job.id, msgpack.encode(findings))

    def _pack(self, job: PackingJob) -> Steps[Packed]:
        summary = JournalState() if job.needs_summary else None
        thinning = Thinning(self._replay.dropped, job.shed, job.made_s)
        try:
            yield from pack(self._disk, job.files, summary, thinning)
        except UnpackableError as error:
            # A file that is missing is no damage if retention took it, which the writer knows.
            is_missing = isinstance(error.cause, MissingFileError)
            failure = None if is_missing else Failure.of(error.cause)
            return Packed(job.term, job.id, failure, error.name)
        except OSError as error:
            return Packed(job.term, job.id, Failure.of(JournalWriteFailedError(error.strerror)))
        return Packed(job.term, job.id, summary=summary and summary.contents())
