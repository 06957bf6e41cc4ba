"""A pool's work for as long as it holds its consumer: fetch, hand out, set aside, commit."""

import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait

from msgspec.structs import replace

from ...model.consumers import DEAD_PREFIX
from ...model.errors import InvalidConfigError, TidelogError
from ...model.event import Event, Page
from ...model.payload import Payload
from ...transport.directory.orphans import reap_orphans
from ..driver import Driver
from ..reading import Reading
from .job import Job
from .lease import Lease
from .schedule import Schedule, Task
from .worker import Worker

log = logging.getLogger("tidelog")

_TICK_S = 0.1
_PAGE_EVENTS = 200
_COMMIT_INTERVAL_S = 0.1
_GRACE_S = 2.0
_LOAD_DEATHS_PER_WORKER = 3


class Dispatcher:
    def __init__(self, job: Job, driver: Driver, reading: Reading, lease: Lease) -> None:
        self._job, self._driver, self._reading, self._lease = job, driver, reading, lease
        self._schedule = Schedule(reading.cursor, job.attempts, job.backoff_s)
        self._dead_channel = DEAD_PREFIX + job.consumer
        self._committed, self._commit_at = reading.cursor, 0.0
        self._workers: list[Worker] = []
        self._load_deaths = 0
        self._pages: queue.Queue[Page | Exception] = queue.Queue(1)
        self._bell, self._ring = os.pipe()

    def run(self, is_stopping: Callable[[], bool]) -> None:
        """Returns when told to stop, or when another pool has taken the consumer."""
        fetcher = threading.Thread(target=self._fetch, name="fetch", daemon=True)
        fetcher.start()
        try:
            while not is_stopping() and self._lease.keep():
                self._take_pages()
                self._hand_out()
                self._collect()
                reap_orphans()
                if not is_stopping():  # The signal that stops the pool may have hit a handler too.
                    self._record()
            deadline = time.monotonic() + (_GRACE_S if is_stopping() else 0)
            while any(worker.task for worker in self._workers) and time.monotonic() < deadline:
                self._collect()
        finally:
            self._reading.close()
            for worker in self._workers:
                worker.kill()
            fetcher.join()
            os.close(self._bell)
            os.close(self._ring)
            with suppress(TidelogError):
                self._commit()

    def _fetch(self) -> None:
        reading = self._reading
        while not reading.is_closed():
            try:
                page: Page | Exception = self._driver.run(reading.poll(_PAGE_EVENTS, 5.0))
            except Exception as error:
                page = error
            while not reading.is_closed():
                with suppress(queue.Full):
                    self._pages.put(page, timeout=_TICK_S)
                    os.write(self._ring, b"!")
                    break

    def _take_pages(self) -> None:
        while self._schedule.has_room() and not self._pages.empty():
            page = self._pages.get()
            if isinstance(page, Page):
                events = [event for event in page.events if self._is_for_us(event)]
                self._schedule.add(replace(page, events=events))
            elif isinstance(page, TidelogError) and page.retryable:
                log.warning("waiting for the node: %s", page)
            else:
                raise page

    def _is_for_us(self, event: Event) -> bool:
        """Two pools on a wide pattern would pass a dead event back and forth for ever."""
        if self._job.filter.channel.startswith(DEAD_PREFIX):
            return event.channel != self._dead_channel
        return not str(event.channel).startswith(DEAD_PREFIX)

    def _hand_out(self) -> None:
        while len(self._workers) < self._job.processes:
            self._workers.append(Worker(self._job.code))
        for worker in self._workers:
            is_free = worker.is_loaded and not worker.task and self._lease.is_certain()
            if is_free and (task := self._schedule.take(time.monotonic())):
                worker.give(task)

    def _collect(self) -> None:
        retry_s = self._schedule.next_retry_at() - time.monotonic()
        sources: list[int | Connection] = [self._bell, *(worker.pipe for worker in self._workers)]
        ready = wait(sources, retry_s if 0 < retry_s < _TICK_S else _TICK_S)
        if self._bell in ready:
            os.read(self._bell, 4096)
        for worker in list(self._workers):
            # A handler's own children can keep the pipe open after the worker has died.
            if worker.pipe in ready or not worker.is_alive():
                task, worker.task = worker.task, None
                error = worker.receive().error
                if task and error:
                    self._schedule.fail(task, error, time.monotonic())
                    attempt = f"attempt {task.attempts} of {self._job.attempts}"
                    log.warning("event %r, %s: %r", task.event.id, attempt, error)
                elif task:
                    self._schedule.finish(task)
                if worker.pipe.closed:
                    self._workers.remove(worker)
                self._load_deaths = 0 if worker.is_loaded else self._load_deaths + 1
                if self._load_deaths > _LOAD_DEATHS_PER_WORKER * self._job.processes:
                    raise InvalidConfigError(f"handler: it cannot be loaded: {error}.")

    def _record(self) -> None:
        schedule = self._schedule
        try:
            if schedule.given_up:
                self._set_aside(schedule.given_up[0])
                schedule.finish(schedule.given_up.popleft())
            if time.monotonic() >= self._commit_at:
                self._commit()
        except TidelogError as error:
            if not error.retryable:
                raise

    def _commit(self) -> None:
        if (position := self._schedule.position) != self._committed:
            self._commit_at = time.monotonic() + _COMMIT_INTERVAL_S
            self._driver.run(self._reading.commit(position))
            self._committed = position

    def _set_aside(self, task: Task) -> None:
        """The event keeps its id, so setting it aside again after a crash is a duplicate."""
        event, conversation = task.event, self._reading.conversation
        why = {"error": task.error, "attempts": task.attempts, "fromchannel": str(event.channel)}
        dead = replace(event, extensions={**event.extensions, **why})
        if not self._job.filter.is_one_channel:  # Ids are unique only within a channel.
            dead.source = f"{event.channel}/{event.source}"[:4096]
        payload = Payload.of([dead], conversation.token(), "")
        self._driver.run(conversation.publish(self._dead_channel, payload, 1, is_dead=True))
        log.warning("event %r was set aside in %s", event.id, self._dead_channel)
