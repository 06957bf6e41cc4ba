"""The writer's side of sweeping: which job is out, and who waits for what it finds."""

from msgspec import msgpack

from ...journal.journal import Journal
from ...model.sweeps import Findings, Sweep
from ...transport.messages.internal.writer import SweepJob, Swept


class Sweeping:
    def __init__(self) -> None:
        self._out: Sweep | None = None
        self._last_id = 0
        self._swept: Swept | None = None
        self._settling: dict[int, int | None] = {}
        """Each request's ticket, once it has one."""

    @property
    def is_asked(self) -> bool:
        return None in self._settling.values()

    def forget(self, journal: Journal | None) -> None:
        """The job that is out will not be reported."""
        self._out = self._swept = None
        self._settling = dict.fromkeys(self._settling)
        if journal:
            journal.retention.sweeper.abandon()

    def on_settle(self, id: int) -> None:
        self._settling[id] = None

    def cancel(self, id: int) -> None:
        self._settling.pop(id, None)

    def on_swept(self, swept: Swept) -> None:
        """Nothing can be dropped while a group is undecided, so it waits for `finish`."""
        if self._out and swept.job == self._last_id:
            self._swept = swept

    def finish(self, journal: Journal) -> None:
        sweep, swept = self._out, self._swept
        if sweep and swept:
            self._out = self._swept = None
            if swept.findings or swept.has_failed:
                found = msgpack.decode(swept.findings, type=Findings) if swept.findings else None
                journal.retention.on_swept(sweep, found)
            else:
                journal.retention.sweeper.abandon()

    def next_job(self, journal: Journal, term: int) -> SweepJob | None:
        sweeper = journal.retention.sweeper
        if self.is_asked:
            ticket = sweeper.settle()
            self._settling = {id: own or ticket for id, own in self._settling.items()}
        if not (sweep := sweeper.next_sweep(journal.clock())):
            return None
        self._out, self._swept, self._last_id = sweep, None, self._last_id + 1
        return SweepJob(term, self._last_id, msgpack.encode(sweep))

    def take_settled(self, journal: Journal) -> list[int]:
        reached = journal.retention.sweeper.settled
        settled = [id for id, ticket in self._settling.items() if ticket and ticket <= reached]
        for id in settled:
            del self._settling[id]
        return settled
