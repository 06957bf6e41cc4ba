"""A pool's work for as long as it holds its consumer: hand out, time, set aside and save."""

import select
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass

from ...model.errors import ConflictError, InvalidConfigError, TidelogError
from ...model.ledger import MAX_RUNNING, Running
from ...model.limits import MAX_NAME_LENGTH
from ...model.units import format_duration
from ..driver import Driver
from ..flows import Flows
from ..reading import Reading
from .bookkeeper import Bookkeeper
from .calls import Outcome, encode_order
from .feed import TICK_S, Bell
from .intake import EventIntake, LetterIntake
from .job import Job
from .lease import Lease, for_now
from .letters import DeadChannel
from .logs import log
from .schedule import LEAST_WINDOW, MOST_WINDOW, Schedule, Task
from .worker import Worker

_CLEANUP_S = 5.0
"""From interrupting a handler to killing it."""
_STUCK_S = 60.0
_LOAD_DEATHS_PER_WORKER = 3
_NEVER = float("inf")


@dataclass(frozen=True, slots=True)
class Host:
    """What a pool needs of the process that it runs in."""

    start_worker: Callable[[], Worker]
    is_stopping: Callable[[], bool]
    tidy: Callable[[], None] = lambda: None


@dataclass(slots=True)
class _Call:
    tasks: list[Task]
    began_at: float
    interrupted_at: float = _NEVER
    is_timed_out: bool = False
    """If it was interrupted, and not for this reason, the pool is stopping."""
    is_stuck: bool = False

    def __str__(self) -> str:
        first = f"event {self.tasks[0].event.id!r}"
        return first if len(self.tasks) == 1 else f"a batch of {len(self.tasks):,} from {first}"


class Dispatcher:
    def __init__(
        self, job: Job, host: Host, driver: Driver, flows: Flows, reading: Reading, lease: Lease
    ) -> None:
        self._job, self._host, self._lease = job, host, lease
        self._books = Bookkeeper(driver, flows.conversation, lease)
        window = min(max(2 * job.batch * job.workers, LEAST_WINDOW), MOST_WINDOW)
        self._schedule = Schedule(
            reading.cursor, self._books.inherited, job.attempts, job.backoff_s, window
        )
        self._dead, self._bell = DeadChannel(job, driver, flows), Bell()
        self._events = EventIntake(job, driver, reading, self._schedule, self._bell)
        self._letters = LetterIntake(self._dead, self._schedule, self._bell)
        self._calls: dict[Worker, _Call | None] = {}
        self._load_deaths = 0
        self._last_ended_at = time.monotonic()
        self._is_deposed = self._has_failed = False

    def run(self) -> bool:
        """Returns True once drained, and False at a stop or when another pool has taken over."""
        with ExitStack() as stack:
            for part in (self._bell, self._events, self._letters):
                stack.enter_context(closing(part))
            stack.callback(self._leave)
            self._letters.begin(self._books.letters.asked)
            try:
                if self._work():
                    return not self._is_deposed
            except TidelogError:
                self._wind_down_after_failure()
                raise
            self._wind_down()
        return False

    def _work(self) -> bool:
        """Whether it ended for being drained."""
        while not self._host.is_stopping() and self._holds_consumer():
            self._take_in()
            if self._job.drain and self._is_drained():
                with for_now():
                    self._save(is_final=True)
                    return True
            self._hand_out()
            self._attend(_NEVER)
        return False

    def _wind_down(self) -> None:
        """The consumer is held until the last handler has ended, so a standby overlaps none."""
        cut_at = time.monotonic() + self._job.grace_s
        if self._running() and self._holds_consumer():
            grace = format_duration(self._job.grace_s)
            log.info("stopping: running jobs have %s to finish", grace)
        while any(self._calls.values()):
            self._attend(cut_at if self._holds_consumer() else 0.0)
        while self._holds_consumer() and self._set_aside():
            pass

    def _wind_down_after_failure(self) -> None:
        """Running jobs have their grace, so what may have failed is not done again meanwhile."""
        self._has_failed = True
        for worker in [worker for worker, call in self._calls.items() if not call]:
            worker.kill()
            del self._calls[worker]
        with suppress(TidelogError):
            self._wind_down()

    def _leave(self) -> None:
        for worker, call in self._calls.items():
            worker.kill()
            if call:
                self._schedule.put_back(call.tasks)
        with suppress(TidelogError):
            self._books.save(self._schedule, [], is_final=True)

    def _holds_consumer(self) -> bool:
        self._is_deposed = self._is_deposed or not self._lease.keep(self._running)
        return not self._is_deposed

    @property
    def _may_write(self) -> bool:
        return not (self._is_deposed or self._has_failed)

    def _is_drained(self) -> bool:
        if not self._schedule.is_empty or self._letters.is_reading:
            return False
        self._books.letters.resolve(self._schedule.resolved)
        if self._books.letters.asked.bounds and self._letters.can_begin:
            self._letters.begin(self._books.letters.asked)
            return False
        return self._events.is_level(since=self._last_ended_at)

    # Handing out

    def _take_in(self) -> None:
        self._events.fill()
        if self._letters.can_begin and self._lease.take_news_of_retries():
            with for_now():
                self._letters.begin(self._books.refresh().letters.asked)
        self._letters.fill()

    def _hand_out(self) -> None:
        while len(self._calls) < self._job.workers:
            self._calls[self._host.start_worker()] = None
        begun, now = dict[Worker, _Call](), time.monotonic()
        for worker, call in self._calls.items():
            is_free = worker.is_loaded and not call and self._lease.is_certain()
            if is_free and (tasks := self._schedule.take(now, self._job.batch)):
                begun[worker] = _Call(tasks, now)
        self._calls |= begun
        is_retry = any(call.tasks[0].tries > 1 for call in begun.values())
        must_save = bool(begun) and self._books.must_save_before(len(begun), is_retry)
        try:
            if must_save or self._books.is_due(self._schedule):
                self._save()
            # The save may have taken long.
            while begun and not self._is_deposed and self._lease.is_certain():
                call = begun.pop(worker := next(iter(begun)))
                call.began_at = time.monotonic()
                with suppress(OSError):  # `receive` will find it dead.
                    worker.pipe.send_bytes(encode_order([task.event for task in call.tasks]))
        finally:
            for worker, call in begun.items():
                self._schedule.put_back(call.tasks)
                self._calls[worker] = None

    def _save(self, is_final: bool = False) -> None:
        try:
            self._books.save(self._schedule, self._running(), is_final)
        except ConflictError:
            self._is_deposed = True

    def _running(self) -> list[Running]:
        now, calls = time.monotonic(), filter(None, self._calls.values())
        return [
            Running(
                str(call.tasks[0].event.id)[:MAX_NAME_LENGTH],
                call.tasks[0].event.cursor,
                len(call.tasks),
                call.tasks[0].tries,
                now - call.began_at,
                call.is_stuck,
            )
            for call in sorted(calls, key=lambda call: call.began_at)[:MAX_RUNNING]
        ]

    # Waiting for handlers

    def _attend(self, cut_at: float) -> None:
        has_set_aside = self._may_write and self._set_aside()
        retry_s = self._schedule.next_retry_at() - time.monotonic()
        ready = self._wait(0 if has_set_aside else retry_s if 0 < retry_s < TICK_S else TICK_S)
        for worker in list(self._calls):
            # A handler's own children can keep the pipe open after the worker has died.
            if worker.pipe.fileno() in ready or not worker.is_alive():
                self._on_outcome(worker, worker.receive())
            elif call := self._calls[worker]:
                self._keep_time(worker, call, cut_at)
        self._host.tidy()
        if cut_at != _NEVER and self._may_write and self._books.is_due(self._schedule):
            self._save()

    def _wait(self, timeout_s: float) -> set[int]:
        poller, bell = select.poll(), self._bell.heard
        for fd in (bell.fileno(), *(worker.pipe.fileno() for worker in self._calls)):
            poller.register(fd, select.POLLIN)
        ready = {fd for fd, _ in poller.poll(timeout_s * 1000)}
        if bell.fileno() in ready:
            bell.recv(4096)
        return ready

    def _keep_time(self, worker: Worker, call: _Call, cut_at: float) -> None:
        now, limit_s = time.monotonic(), self._job.job_timeout_s
        if call.interrupted_at == _NEVER:
            call.is_timed_out = limit_s is not None and now - call.began_at >= limit_s
            if call.is_timed_out or now >= cut_at:
                call.interrupted_at = now
                worker.interrupt()
        elif now >= call.interrupted_at + _CLEANUP_S:
            worker.kill()
            if worker.pipe.closed:
                self._on_outcome(worker, Outcome("it had to be killed", was_interrupted=True))
            else:
                log.warning("%s goes on, though its time is up. Waiting for it", call)
                call.interrupted_at = now + _STUCK_S
                worker.interrupt()  # The first may have come before the handler had begun.
        if limit_s is None and not call.is_stuck and now - call.began_at >= _STUCK_S:
            call.is_stuck = True
            log.warning("%s has run for %s, with no job_timeout", call, format_duration(_STUCK_S))

    def _on_outcome(self, worker: Worker, outcome: Outcome) -> None:
        call, self._calls[worker] = self._calls[worker], None
        if call:
            if call.interrupted_at != _NEVER:
                worker.kill()  # What the handler started must not run beside the next try.
            self._books.on_call_ended(was_retry=call.tasks[0].tries > 1)
            self._settle(call, outcome)
            self._last_ended_at = time.monotonic()
        if worker.pipe.closed:
            del self._calls[worker]
        self._load_deaths = 0 if worker.is_loaded else self._load_deaths + 1
        if self._load_deaths > _LOAD_DEATHS_PER_WORKER * self._job.workers:
            raise InvalidConfigError(f"handler: it cannot be loaded: {outcome.error}.")

    def _settle(self, call: _Call, outcome: Outcome) -> None:
        schedule, tasks, now = self._schedule, call.tasks, time.monotonic()
        error, trace = outcome.error, _printable(outcome.traceback)
        is_ended = call.interrupted_at != _NEVER and (outcome.was_interrupted or error)
        if is_ended and call.is_timed_out:
            error = (
                f"it ran past its job_timeout of {format_duration(self._job.job_timeout_s or 0)}"
            )
        elif is_ended or (outcome.was_signalled and self._host.is_stopping()):
            why = "the pool has lost its consumer" if self._is_deposed else "the pool is stopping"
            if is_ended and not self._is_deposed:
                why += f", and its grace of {format_duration(self._job.grace_s)} is over"
            log.warning("%s was cut short, and will run again: %s%s", call, why, trace)
            schedule.put_back(tasks)
            return
        if error and len(tasks) > 1:
            log.warning("%s failed, so each will run alone: %r%s", call, error, trace)
            schedule.put_back(tasks, alone=tasks)
        elif error:
            attempt = f"attempt {tasks[0].tries} of {max(tasks[0].tries, self._job.attempts)}"
            log.warning("%s, %s: %r%s", call, attempt, error, trace)
            schedule.fail(tasks[0], error, now)
        else:
            refused = {tasks[own.index]: own for own in outcome.refusals}
            if refused:
                schedule.pass_over(tasks)
            schedule.finish([task for task in tasks if task not in refused])
            for task, refusal in refused.items():
                log.warning("event %r is not run: %r", task.event.id, refusal.error)
                task.tries -= not refusal.is_try
                schedule.fail(task, refusal.error, now, is_final=True)

    def _set_aside(self) -> bool:
        """One event at a time, so that the handlers are looked after in between."""
        schedule = self._schedule
        if schedule.given_up:
            with for_now():
                self._books.letters.resolve(schedule.resolved)
                self._dead.set_aside(schedule.given_up[0], self._books.letters)
                schedule.finish([schedule.given_up.popleft()])
                return True
        return False


def _printable(traceback: str) -> str:
    """On lines of its own. It may quote an event, so nothing is left that a terminal would obey."""
    letters = (c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in traceback)
    return "\n" + "".join(letters) if traceback else ""
