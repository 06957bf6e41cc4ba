"""Which events a free worker gets next, and what the node must keep for the next pool.

Invariant: `position` never passes an unfinished event. Of each subject, only the oldest unfinished
event is handed out, with those that directly follow it if they share its batch. Events without a
subject wait for nothing.

Only an event that runs alone can fail. A batch that fails counts against none of its events, and
each of them runs alone from then on.

A try that was running when its pool died counts. It may have been a bystander's, so the last tries
of such events do not run beside each other, and a death is final only for an event that has spent
its tries, and more of them than any that ran beside it.
"""

import heapq
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from ...model.cursor import Cursor
from ...model.event import Event, Page
from ...model.ledger import Ledger, Stage, Stretch
from ...model.limits import MAX_NUMBER, MIB
from ...model.ranges import RangeSet

LEAST_WINDOW, MOST_WINDOW = 1000, 5000
_WINDOW_BYTES = 32 * MIB
_LONGEST_BACKOFF_S = 3600.0
_FATAL = "the pool died while it was running"


@dataclass(slots=True, eq=False)
class Task:
    event: Event
    seq: int
    covers: tuple[int, int] | None = None
    """For a dead letter, the range that is resolved once it is finished."""
    before: str = ""
    """For any other, where the position stays until then."""
    number: int = 0
    """Counts the events that were read, so neighbours have nothing finished between them."""
    tries: int = 0
    stage: Stage = Stage.WAITING
    """When it is not running."""
    is_running: bool = False
    runs_alone: bool = False
    error: str = ""
    next: "Task | None" = None
    """Of its subject."""
    holds_subject: bool = True

    @property
    def rank(self) -> int:
        """A dead letter was asked for, and waits for no backlog."""
        return self.seq - MAX_NUMBER if self.covers else self.seq

    def stretch(self) -> Stretch:
        stage = Stage.RUNNING if self.is_running else self.stage
        return Stretch(self.seq, self.seq, 1, self.tries, stage)


class _Window:
    """Unfinished tasks, in the order in which they were read."""

    def __init__(self, most: int) -> None:
        self.tasks: dict[int, Task] = {}
        self._most, self._bytes = most, 0

    def has_room(self) -> bool:
        return len(self.tasks) < self._most and self._bytes < _WINDOW_BYTES

    def add(self, task: Task) -> None:
        self.tasks[task.seq] = task
        self._bytes += len(task.event.data)

    def remove(self, task: Task) -> None:
        del self.tasks[task.seq]
        self._bytes -= len(task.event.data)


class Schedule:
    def __init__(
        self,
        position: str,
        ledger: Ledger,
        attempts: int,
        backoff_s: float,
        window: int = LEAST_WINDOW,
    ) -> None:
        self.events, self.letters = _Window(window), _Window(window)
        self.given_up: deque[Task] = deque()
        """Each must be set aside, and then finished."""
        self.resolved = RangeSet()
        """The dead letters that are finished."""
        self.changes = 0
        """Rises with whatever the node should hear of."""
        self._attempts, self._backoff_s = attempts, backoff_s
        self._read_to, self._read = position, 0
        self._reached = ledger.reached
        unfinished, retried = _after_a_stop(ledger, attempts)
        self._inherited = deque(unfinished)
        self._inherited_letters = {stretch.first: stretch for stretch in retried}
        """Both are what the last pool left, and this one has not read yet."""
        self._ready: list[tuple[int, Task]] = []
        self._retries: list[tuple[float, int, Task]] = []
        self._last_of: dict[str, Task] = {}
        self._suspect: Task | None = None
        """The orphan that is having its last try."""
        self._other_suspects: list[Task] = []

    @property
    def position(self) -> str:
        oldest = next(iter(self.events.tasks.values()), None)
        return oldest.before if oldest else self._read_to

    @property
    def is_empty(self) -> bool:
        return not (self.events.tasks or self.letters.tasks)

    def ledger(self) -> Ledger:
        unfinished = [*_stretches(self.events.tasks.values()), *self._inherited]
        retried = [task.stretch() for task in self.letters.tasks.values() if task.tries]
        return Ledger(self._reached, unfinished, [*retried, *self._inherited_letters.values()])

    # What comes in. The events' data must still be encoded.

    def add(self, page: Page) -> None:
        self.changes += page.cursor != self._read_to
        for event in page.events:
            self._read += 1
            task = Task(event, Cursor.parse(event.cursor).seq, None, self._read_to, self._read)
            self._read_to = event.cursor
            if task.seq > self._reached.seq:
                self._line_up(task, None)
            elif stretch := self._inherit(task.seq):
                self._line_up(task, stretch)
        self._read_to, end = page.cursor, Cursor.parse(page.cursor)
        self._forget_before(end.seq + 1)
        if end.seq > self._reached.seq:
            self._reached = end

    def add_letter(self, event: Event, covers: tuple[int, int]) -> None:
        task = Task(event, covers[1] - 1, covers)
        self._line_up(task, self._inherited_letters.pop(task.seq, None))

    def end_letters(self, asked: RangeSet) -> None:
        """All that was asked for is finished, or was not there to be read."""
        for start, stop in asked:
            self.resolved.add(start, stop)
        self._inherited_letters.clear()
        self.changes += 1

    def _inherit(self, seq: int) -> Stretch | None:
        self._forget_before(seq)
        if not self._inherited or seq < (stretch := self._inherited[0]).first:
            return None
        self._inherited[0] = replace(stretch, first=seq + 1, events=max(0, stretch.events - 1))
        return stretch

    def _forget_before(self, seq: int) -> None:
        while self._inherited and self._inherited[0].last < seq:
            self._inherited.popleft()

    def _line_up(self, task: Task, past: Stretch | None) -> None:
        if past:
            task.tries, task.stage, task.runs_alone = past.tries, past.stage, past.tries > 0
        self._window_of(task).add(task)
        subject = task.event.subject
        if subject in self._last_of:
            self._last_of[subject].next = task
        else:
            self._make_ready(task)
        if subject is not None:
            self._last_of[subject] = task

    def _window_of(self, task: Task) -> _Window:
        return self.letters if task.covers else self.events

    def _make_ready(self, task: Task) -> None:
        if task.stage is Stage.FATAL:
            task.error = _FATAL
            self.given_up.append(task)
        else:
            heapq.heappush(self._ready, (task.rank, task))

    # What goes out

    def take(self, now: float, most: int = 1) -> list[Task]:
        """The tasks for one call of the handler, each of which has then begun a try."""
        while self._retries and self._retries[0][0] <= now:
            self._make_ready(heapq.heappop(self._retries)[2])
        if (first := self._first_ready()) is None:
            return []
        tasks = [first] if most == 1 or first.runs_alone else self._batch_from(first, most)
        for task in tasks:
            task.tries, task.is_running = task.tries + 1, True
        self.changes += 1
        return tasks

    def next_retry_at(self) -> float:
        return self._retries[0][0] if self._retries else float("inf")

    def _first_ready(self) -> Task | None:
        while self._ready:
            _, task = heapq.heappop(self._ready)
            if task.stage is not Stage.ORPHANED or task.tries + 1 < self._attempts:
                return task
            if self._suspect is None:
                self._suspect = task
                return task
            self._other_suspects.append(task)
        return None

    def _batch_from(self, first: Task, most: int) -> list[Task]:
        tasks, ready = [first], self._ready
        followers: list[tuple[int, Task]] = []
        while len(tasks) < most:
            if (follower := tasks[-1].next) and not follower.runs_alone:
                heapq.heappush(followers, (follower.rank, follower))
            heaps = [heap for heap in (ready, followers) if heap and not heap[0][1].runs_alone]
            if not heaps:
                break
            tasks.append(heapq.heappop(min(heaps, key=lambda heap: heap[0][0]))[1])
        return tasks

    # How a call ends

    def finish(self, tasks: Sequence[Task]) -> None:
        self.pass_over(tasks)
        for task in tasks:
            self._window_of(task).remove(task)
            if task.covers:
                self.resolved.add(*task.covers)

    def pass_over(self, tasks: Sequence[Task]) -> None:
        """None of these will run again, so their subjects go on."""
        for task in tasks:
            if task.next and not task.next.is_running:
                self._make_ready(task.next)
            elif task.holds_subject and not task.next and task.event.subject is not None:
                del self._last_of[task.event.subject]
            task.next, task.holds_subject = None, False
            self._end_try(task)

    def fail(self, task: Task, error: str, now: float, is_final: bool = False) -> None:
        self._end_try(task)
        task.error, task.stage, task.runs_alone = error, Stage.WAITING, True
        if is_final or task.tries >= self._attempts:
            self.given_up.append(task)
        else:
            delay_s = min(self._backoff_s * 2 ** min(task.tries - 1, 32), _LONGEST_BACKOFF_S)
            heapq.heappush(self._retries, (now + delay_s, task.rank, task))

    def put_back(self, tasks: Sequence[Task], alone: Iterable[Task] = ()) -> None:
        """Their try does not count. From now on, those in `alone` join no batch."""
        followers = {task.next for task in tasks}
        for task in alone:
            task.runs_alone = True
        for task in tasks:
            self._end_try(task)
            task.tries -= 1
            if task not in followers:
                self._make_ready(task)

    def _end_try(self, task: Task) -> None:
        task.is_running = False
        self.changes += 1
        if task is self._suspect:
            self._suspect = None
            while self._other_suspects:
                self._make_ready(self._other_suspects.pop())


def _after_a_stop(ledger: Ledger, attempts: int) -> tuple[list[Stretch], list[Stretch]]:
    """What is running there is what its pool died in, or else what it ran shortly before."""
    running = [own for own in (*ledger.unfinished, *ledger.retried) if own.stage is Stage.RUNNING]
    most = max([attempts, *(own.tries for own in running)])
    # A pool saves between the end of a retry and its next call, however busy it is.
    is_sure = ledger.is_exact or most > 1
    has_culprit = is_sure and sum(own.events for own in running if own.tries == most) == 1

    def judge(stretch: Stretch) -> Stretch:
        if stretch.stage is not Stage.RUNNING:
            return stretch
        is_fatal = has_culprit and stretch.tries == most
        return replace(stretch, stage=Stage.FATAL if is_fatal else Stage.ORPHANED)

    return list(map(judge, ledger.unfinished)), list(map(judge, ledger.retried))


def _stretches(tasks: Iterable[Task]) -> Iterator[Stretch]:
    stretch, number = None, 0
    for task in tasks:
        own = task.stretch()
        is_next, number = task.number == number + 1, task.number
        if stretch and is_next and (own.tries, own.stage) == (stretch.tries, stretch.stage):
            stretch.last, stretch.events = task.seq, stretch.events + 1
            continue
        if stretch:
            yield stretch
        stretch = own
    if stretch:
        yield stretch
