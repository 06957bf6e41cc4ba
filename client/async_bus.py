"""The asyncio client: the same API and the same protocol logic, awaited."""

import asyncio
from collections.abc import AsyncIterator, Callable, Generator
from typing import Any, Generic, Self, TypeVar

from ..model.event import DEFAULT_TYPE, Data, Event, Extensions, Page
from ..transport.sockets.targets import Target
from .async_driver import AsyncDriver
from .batching import Batching, make_row
from .flows import Duration, Flows, PathLike, find_target, seconds
from .methods import Client, method
from .pool.job import Job, make_job
from .protocol import Flow
from .publisher import Progress
from .reading import Reading

T = TypeVar("T")


def connect_async(
    dir_or_url: PathLike | None = None, timeout: Duration = 10.0, *, dir: PathLike | None = None
) -> "AsyncBus":
    """Like `connect`, for asyncio. A publish that is cancelled may or may not be stored."""
    return AsyncBus(find_target(dir_or_url, dir), timeout)


class AsyncBus(Client):
    def __init__(self, target: Target, timeout: Duration) -> None:
        self._flows, self._driver = Flows(target, timeout), AsyncDriver(target)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._flows.conversation.closed = True
        self._driver.connections.close()

    async def _run(self, flow: Flow[T]) -> T:
        return await self._driver.run(flow)

    def _subscription(self, opening: Flow[Reading[Data]]) -> "AsyncSubscription[Data]":
        return AsyncSubscription(self._driver, opening)

    def _history(self, reading: Reading[Data]) -> AsyncIterator[Event[Data]]:
        events = self._fetch_history(reading)
        return _Converted(reading, events) if reading.converter else events

    async def _fetch_history(self, reading: Reading) -> AsyncIterator[Event]:
        await self._run(reading.open(history_only=True))
        while await self._run(reading.fetch_history()):
            for event in reading.hand_out():
                yield event

    async def _work(self, job: Job) -> None:
        from .pool.launcher import run_pool_async

        await run_pool_async(job, self._flows)

    publish = method(Flows.publish, _run)
    publish_many = method(Flows.publish_many, _run)
    request = method(Flows.request, _run)
    reply = method(Flows.reply, _run)
    subscribe = method(Flows.subscribe, _subscription)
    read = method(Flows.read, _history)
    latest = method(Flows.latest, _run)
    work = method(make_job, _work)
    status = method(Flows.status, _run)
    consumers = method(Flows.consumers, _run)
    sync = method(Flows.sync, _run)

    def publisher(self, channel: str) -> "AsyncPublisher":
        """Batches and pipelines what it is sent, in order. All of it is on disk on exit."""
        return AsyncPublisher(self._driver, Batching(self._flows.conversation, channel))


class _Converted(AsyncIterator[Event[Data]]):
    """Unlike a generator, it goes on after it has raised."""

    def __init__(self, reading: Reading[Data], events: AsyncIterator[Event]) -> None:
        self._reading, self._events = reading, events

    async def __anext__(self) -> Event[Data]:
        return self._reading.convert(await anext(self._events))


class AsyncSubscription(Generic[Data]):
    """Its start is fixed when it is awaited or entered. A cancelled poll loses no event."""

    _reading: Reading[Data]

    def __init__(self, driver: AsyncDriver, opening: Flow[Reading[Data]]) -> None:
        self._driver = driver
        self._opening = opening
        self._opened: asyncio.Task[Reading[Data]] | None = None

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        self._opened = self._opened or asyncio.create_task(self._driver.run(self._opening))
        self._reading = await asyncio.shield(self._opened)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        (await self)._reading.close()

    @property
    def cursor(self) -> str:
        return self._reading.cursor

    async def poll(self, max_events: int = 100, timeout: Duration = 1.0) -> Page[Data]:
        reading = (await self)._reading
        return await self._driver.run(reading.poll(max_events, seconds("timeout", timeout)))

    async def commit(self, cursor: str | None = None) -> None:
        await self._driver.run((await self)._reading.commit(cursor))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event[Data]:
        # Not a generator: cancelling one step of a generator would end it for good.
        reading = (await self)._reading
        while not reading.is_closed():
            for event in reading.hand_out():
                return reading.convert(event)
            await self._driver.run(reading.follow())
        raise StopAsyncIteration


class AsyncPublisher(Progress):
    """A failure is raised by the next `send`, by `flush` and on exit."""

    def __init__(self, driver: AsyncDriver, batching: Batching) -> None:
        self._driver, self._batching = driver, batching
        self._task: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        is_interrupted = isinstance(error, asyncio.CancelledError | KeyboardInterrupt)
        if is_interrupted or (error and error is self._batching.failure):
            self._end()
        else:
            await self.close()

    async def send(
        self,
        data: Any = None,
        *,
        type: str = DEFAULT_TYPE,
        subject: str | None = None,
        id: str | None = None,
        source: str | None = None,
        time: str | None = None,
        datacontenttype: str | None = None,
        extensions: Extensions | None = None,
        ttl: Duration | None = None,
    ) -> None:
        """Takes what `publish` takes, and copies it. Waits only while a full batch is waiting."""
        row = make_row(data, id, source, type, subject, time, datacontenttype, extensions, ttl)
        batching = self._batching
        await self._wait(lambda: not batching.is_full or batching.closed)
        self._check_open()
        batching.add(row)
        if self._task is None:
            self._task = asyncio.create_task(self._store())
            self._task.add_done_callback(self._stored)

    async def flush(self) -> None:
        """Returns once everything sent is on disk."""
        await self._wait(lambda: self._task is None)
        self._batching.check()

    async def close(self) -> None:
        try:
            await self.flush()
        finally:
            self._end()

    def _end(self) -> None:
        self._batching.abandon()
        if self._task:
            self._task.cancel()

    async def _wait(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    async def _store(self) -> None:
        while self._batching.waiting:
            flow = self._batching.take()
            self._changed.set()
            await self._driver.run(flow)
        self._task = None

    def _stored(self, task: asyncio.Task[None]) -> None:
        if task.cancelled():
            self._task = None
            self._batching.abandon()
        elif error := task.exception():
            self._task, self._batching.failure, self._batching.closed = None, error, True
        self._changed.set()
