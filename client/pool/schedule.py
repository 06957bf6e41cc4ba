"""Which event a free worker gets next, and how far the consumer's position may move.

Invariant: `position` never passes an unfinished event, and of each subject only the oldest
unfinished event is ever handed out. Events without a subject wait for nothing.
"""

import heapq
from collections import deque
from dataclasses import dataclass

from ...model.event import Event, Page
from ...model.limits import MIB

_MAX_UNFINISHED = 1000
_MAX_UNFINISHED_BYTES = 32 * MIB
_MAX_AHEAD = 100_000
_LONGEST_BACKOFF_S = 3600.0


@dataclass(slots=True, eq=False)
class Task:
    event: Event
    attempts: int = 0
    error: str = ""


class Schedule:
    def __init__(self, position: str, attempts: int, backoff_s: float) -> None:
        self.position = position
        self.given_up: deque[Task] = deque()
        """Each must be set aside, and then finished."""
        self._attempts, self._backoff_s = attempts, backoff_s
        self._cursors: deque[str] = deque()
        """Where the position may move to, in order."""
        self._unfinished: set[str] = set()
        self._bytes = 0
        self._ready: deque[Task] = deque()
        self._retries: list[tuple[float, str, Task]] = []
        self._behind: dict[str, deque[Task]] = {}
        """For each subject that has an event out, those that wait for it."""

    def has_room(self) -> bool:
        return (
            len(self._unfinished) < _MAX_UNFINISHED
            and self._bytes < _MAX_UNFINISHED_BYTES
            and len(self._cursors) < _MAX_AHEAD
        )

    def add(self, page: Page) -> None:
        """The events' data must still be encoded."""
        for event in page.events:
            task, subject = Task(event), event.subject
            self._cursors.append(str(event.cursor))
            self._unfinished.add(str(event.cursor))
            self._bytes += len(event.data)
            if subject in self._behind:
                self._behind[subject].append(task)
            else:
                self._ready.append(task)
                if subject is not None:
                    self._behind[subject] = deque()
        if not self._cursors or self._cursors[-1] != page.cursor:
            self._cursors.append(page.cursor)
        self._advance()

    def take(self, now: float) -> Task | None:
        if self._retries and self._retries[0][0] <= now:
            return heapq.heappop(self._retries)[2]
        return self._ready.popleft() if self._ready else None

    def next_retry_at(self) -> float:
        return self._retries[0][0] if self._retries else float("inf")

    def fail(self, task: Task, error: str, now: float) -> None:
        task.attempts, task.error = task.attempts + 1, error
        if task.attempts >= self._attempts:
            self.given_up.append(task)
        else:
            delay_s = min(self._backoff_s * 2 ** min(task.attempts - 1, 32), _LONGEST_BACKOFF_S)
            heapq.heappush(self._retries, (now + delay_s, str(task.event.cursor), task))

    def finish(self, task: Task) -> None:
        event = task.event
        self._unfinished.remove(str(event.cursor))
        self._bytes -= len(event.data)
        if event.subject is not None:
            if waiting := self._behind[event.subject]:
                self._ready.append(waiting.popleft())
            else:
                del self._behind[event.subject]
        self._advance()

    def _advance(self) -> None:
        while self._cursors and self._cursors[0] not in self._unfinished:
            self.position = self._cursors.popleft()
