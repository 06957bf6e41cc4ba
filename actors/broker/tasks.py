"""Work that cannot be done in one step: it is long, or it has to wait.

A task is a generator. It yields None to give way, or a `Wait` to sleep until it is woken or the
wait's deadline passes. What it returns or raises is its caller's reply. A task whose caller has
gone is closed, so its `finally` clauses are all the cancelling that it needs.

While a task is away, everything may change but the entries and pages that it holds.
"""

import heapq
import itertools
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from ...model.errors import NodeUnavailableError, TidelogError
from ...transport.messages.client import Failure
from ...transport.messages.envelope import Body
from ..turns import Turns
from .outbox import Caller, Outbox

T = TypeVar("T")

NEVER = float("inf")

_SLICE_S = 0.001
_SLICE_STEPS = 1000
_MAX_REQUESTS = 32_768


@dataclass(slots=True, eq=False)
class Wait:
    what: str
    """Completes "waiting for", in `status` and in errors."""
    deadline: float = NEVER
    task: "Task | None" = None


Work = Generator[Wait | None, Any, T]
"""A `Wait` is answered with what woke it, or with None at its deadline."""


@dataclass(slots=True, eq=False)
class Task:
    name: str
    asker: str
    """Askers take turns."""
    work: Work[Body | None]
    began_at: float
    caller: Caller | None = None
    wait: Wait | None = None
    waited_for: str | None = None
    woken_with: object = None
    is_over: bool = False


class Tasks:
    def __init__(self, outbox: Outbox, clock: Callable[[], float]) -> None:
        self._outbox, self.clock = outbox, clock
        self._ready = Turns[Task]()
        self._requests: dict[bytes, dict[int, Task]] = {}
        self._request_count = 0
        self._deadlines: list[tuple[float, int, Wait]] = []
        self._order = itertools.count()
        self._sleeping = 0

    @property
    def has_work(self) -> bool:
        return bool(self._ready)

    @property
    def next_deadline(self) -> float:
        return self._deadlines[0][0] if self._deadlines else NEVER

    def requests(self) -> Iterator[Task]:
        for tasks in self._requests.values():
            yield from tasks.values()

    def serve(self, caller: Caller, name: str, work: Work[Body | None]) -> None:
        self.withdraw(caller.address, caller.id)
        if self._request_count >= _MAX_REQUESTS:
            raise NodeUnavailableError(f"{_MAX_REQUESTS:,} requests are open already. Try again.")
        task = Task(name, caller.key, work, self.clock(), caller)
        self._requests.setdefault(caller.address, {})[caller.id] = task
        self._request_count += 1
        self._ready.add(task.asker, task)

    def start(self, name: str, work: Work[None]) -> Task:
        """For the broker's own work, which has no caller and takes turns under its name."""
        self._ready.add(name, task := Task(name, name, work, self.clock()))
        return task

    def begin(self, name: str, asker: str, work: Work[None]) -> Task | None:
        """Like `start`, with the first slice run at once. None if that was all of it."""
        task = Task(name, asker, work, now := self.clock())
        self._run(task, now)
        return None if task.is_over else task

    def work(self) -> None:
        """Runs one slice."""
        while self._ready:
            if not (task := self._ready.take()).is_over:
                self._run(task, self.clock())
                return

    def _run(self, task: Task, now: float) -> None:
        value, task.woken_with, until = task.woken_with, None, now + _SLICE_S
        reply: Body | None
        try:
            for _ in range(_SLICE_STEPS):
                if wait := task.work.send(value):
                    self._sleep(task, wait)
                    return
                value = None
                if self.clock() > until:
                    break
            self._ready.add_unfinished(task.asker, task)
            return
        except StopIteration as finished:
            reply = finished.value
        except TidelogError as error:
            if task.caller is None:
                raise
            reply = Failure.of(error)
        self._end(task)
        if task.caller and reply is not None:
            self._outbox.reply(task.caller, reply)

    # Waiting

    def _sleep(self, task: Task, wait: Wait) -> None:
        task.wait, task.waited_for, wait.task = wait, wait.what, task
        self._sleeping += 1
        if wait.deadline < NEVER:
            if len(self._deadlines) > 2 * self._sleeping + 1000:
                self._deadlines = [item for item in self._deadlines if item[2].task]
                heapq.heapify(self._deadlines)
            heapq.heappush(self._deadlines, (wait.deadline, next(self._order), wait))

    def wake(self, wait: Wait, value: object = True) -> None:
        """Does nothing if the wait has ended already."""
        if task := wait.task:
            task.wait = wait.task = None
            task.woken_with = value
            self._sleeping -= 1
            self._ready.add_first(task.asker, task)

    def tick(self, now: float) -> None:
        deadlines = self._deadlines
        while deadlines and (deadlines[0][0] <= now or deadlines[0][2].task is None):
            self.wake(heapq.heappop(deadlines)[2], None)

    # Cancelling

    def withdraw(self, address: bytes, id: int) -> None:
        if (tasks := self._requests.get(address)) and (task := tasks.get(id)):
            self.cancel(task)

    def withdraw_all(self, address: bytes) -> None:
        for task in list(self._requests.get(address, {}).values()):
            self.cancel(task)

    def hand_over(self, caller: Caller) -> None:
        """Lets the running task pass its request on. It may still raise, but not reply."""
        self._forget(caller)

    def cancel(self, task: Task) -> None:
        if not task.is_over:
            if task.wait:
                task.wait.task = None
                task.wait = None
                self._sleeping -= 1
            self._end(task)
            task.work.close()

    def _end(self, task: Task) -> None:
        task.is_over = True
        caller = task.caller
        if caller and self._requests.get(caller.address, {}).get(caller.id) is task:
            self._forget(caller)

    def _forget(self, caller: Caller) -> None:
        self._request_count -= 1
        del self._requests[caller.address][caller.id]
        if not self._requests[caller.address]:
            del self._requests[caller.address]


class Signal:
    """Something that any number of tasks can wait for."""

    def __init__(self, tasks: Tasks, what: str) -> None:
        self._tasks, self._what = tasks, what
        self._waits: dict[Wait, None] = {}

    def wait(self, deadline: float = NEVER) -> Work[bool]:
        """Returns False if the deadline came first."""
        wait = Wait(self._what, deadline)
        self._waits[wait] = None
        try:
            return bool((yield wait))
        finally:
            del self._waits[wait]

    def give(self) -> None:
        for wait in reversed(self._waits):  # Each goes to the front, so the oldest ends up first.
            self._tasks.wake(wait)
