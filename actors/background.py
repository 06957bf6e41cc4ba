"""The reader's side of packing and indexing. Each request from the broker runs one slice."""

from collections.abc import Callable

from ..journal.disk import Disk
from ..journal.files import MissingFileError
from ..journal.history.indexing import update_index
from ..journal.history.packing import UnpackableError, pack
from ..journal.replay import Replay
from ..model.errors import JournalWriteFailedError
from ..model.state import JournalState
from ..model.steps import Steps, advance
from ..transport.messages.client import Failure
from ..transport.messages.internal import Index, Pack, Packed, PackingJob, Progress

_SLICE_S = 0.005
_SLICE_STEPS = 200


class Background:
    def __init__(self, disk: Disk, replay: Replay, clock: Callable[[], float]) -> None:
        self._disk, self._replay, self._clock = disk, replay, clock
        self._packing: tuple[int, Steps[Packed]] | None = None
        self._indexing: Steps[None] | None = None
        self._files_changed = True

    def forget(self) -> None:
        self._packing = self._indexing = None

    def go_on(self, query: Pack | Index) -> Progress:
        """What fails is over, and the next request begins it anew."""
        if isinstance(query, Index):
            self._files_changed |= query.files_changed and self._indexing is None
            indexing, self._indexing = self._indexing or self._index(), None
            progress = self._run(indexing)
            self._indexing = None if progress.is_done else indexing
            return progress
        if self._packing is None or self._packing[0] != query.number:
            self._packing = query.number, self._pack(query.job)
        packing, self._packing = self._packing, None
        progress = self._run(packing[1])
        self._packing = None if progress.is_done else packing
        return progress

    def _run(self, steps: Steps[Packed] | Steps[None]) -> Progress:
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

    def _pack(self, job: PackingJob) -> Steps[Packed]:
        summary = JournalState() if job.needs_summary else None
        try:
            yield from pack(self._disk, job.files, summary)
        except UnpackableError as error:
            # A file that is missing is no damage if retention took it, which the writer knows.
            is_missing = isinstance(error.cause, MissingFileError)
            failure = None if is_missing else Failure.of(error.cause)
            return Packed(job.term, job.id, failure, error.name)
        except OSError as error:
            return Packed(job.term, job.id, Failure.of(JournalWriteFailedError(error.strerror)))
        return Packed(job.term, job.id, summary=summary and summary.contents())
