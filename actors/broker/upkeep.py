"""Has the reader pack, sweep and index, a slice at a time, giving way to publishes."""

from contextlib import suppress

from ...model.errors import TidelogError
from ...transport.messages.client import Failure
from ...transport.messages.internal.reader import Chore, Index, Pack, Progress, RunSweep
from ...transport.messages.internal.writer import Packed, PackingJob, SweepJob, Swept
from .committed import Committed, RetentionUnderWayError
from .questions import UPKEEP, Questions
from .tasks import Task, Tasks, Wait, Work

_INTERVAL_S = 1.0
_REST_PER_WORK = 2
_LONGEST_REST_S = 0.1


class Upkeep:
    def __init__(self, committed: Committed, tasks: Tasks, questions: Questions) -> None:
        self._committed, self._tasks, self._questions = committed, tasks, questions
        self._running: dict[type, Task] = {}
        self._jobs = 0
        self._files_changed = True
        tasks.start("index", self._keep_indexed())

    def on_job(self, job: PackingJob | SweepJob) -> None:
        """The writer has one job of each kind out at a time, so any earlier one is void."""
        if earlier := self._running.get(type(job)):
            self._tasks.cancel(earlier)
        self._jobs += 1
        if isinstance(job, SweepJob):
            self._running[SweepJob] = self._tasks.start("sweep", self._sweep(job, self._jobs))
        else:
            self._running[PackingJob] = self._tasks.start("pack", self._pack(job, self._jobs))

    def on_removal(self) -> None:
        self._files_changed = True

    def _pack(self, job: PackingJob, number: int) -> Work[None]:
        try:
            packed = (yield from self._in_slices(Pack(number, job))).outcome
            assert isinstance(packed, Packed)
        except TidelogError as error:
            packed = Packed(job.term, job.id, Failure.of(error))
        if packed.unpackable and packed.failure:
            self._committed.note_failure(packed.failure)
        with suppress(TidelogError):
            yield from self._questions.ask("writer", packed, UPKEEP)
        self._files_changed = True

    def _sweep(self, job: SweepJob, number: int) -> Work[None]:
        try:
            swept = (yield from self._in_slices(RunSweep(number, job))).outcome
            assert isinstance(swept, Swept)
        except TidelogError as error:
            swept = Swept(job.term, job.id, None, not isinstance(error, RetentionUnderWayError))
        with suppress(TidelogError):
            yield from self._questions.ask("writer", swept, UPKEEP)

    def _keep_indexed(self) -> Work[None]:
        """Has the reader do now what requests would otherwise wait for."""
        indexed = -1
        while True:
            head, changed = self._committed.state.head, self._files_changed
            if changed or indexed != head:
                indexed, self._files_changed = head, False
                # Whoever needs the index will meet the same failure, and be told.
                with suppress(TidelogError):
                    yield from self._in_slices(Index(changed))
            yield Wait("time", self._tasks.clock() + _INTERVAL_S)

    def _in_slices(self, query: Chore) -> Work[Progress]:
        committed, clock = self._committed, self._tasks.clock
        while True:
            end, began_at = committed.end, clock()
            progress = yield from committed.read(query, Progress, UPKEEP)
            if progress.is_done:
                return progress
            if committed.end != end:
                rest_s = min(_REST_PER_WORK * (clock() - began_at), _LONGEST_REST_S)
                yield Wait("publishes", clock() + rest_s)
