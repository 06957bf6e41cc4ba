"""The blocking client."""

from collections.abc import Iterator
from typing import Generic, Self, TypeVar

from ..model.event import Data, Event, Page
from ..transport.sockets.targets import Target
from .batching import Batching
from .driver import Driver
from .flows import Duration, Flows, PathLike, find_target, seconds
from .methods import Client, method
from .pool.job import Job, make_job
from .protocol import Flow
from .publisher import Publisher
from .reading import Reading

T = TypeVar("T")


def connect(
    dir_or_url: PathLike | None = None, timeout: Duration = 10.0, *, dir: PathLike | None = None
) -> "Bus":
    """A client of the node in a directory, or at `tidelog://HOST:PORT/NODEKEY`.

    It connects on first use. Calls reconnect and retry by themselves until `timeout`. For a URL,
    `dir` is the directory that holds this client's own key.
    """
    return Bus(find_target(dir_or_url, dir), timeout)


class Bus(Client):
    """Threads may share one, and it keeps working after `fork`."""

    def __init__(self, target: Target, timeout: Duration) -> None:
        self._flows, self._driver = Flows(target, timeout), Driver(target)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Also ends this client's subscriptions and `work`, from any thread."""
        self._flows.conversation.closed = True
        self._driver.close()

    def _run(self, flow: Flow[T]) -> T:
        return self._driver.run(flow)

    def _subscription(self, opening: Flow[Reading[Data]]) -> "Subscription[Data]":
        return Subscription(self._driver, self._run(opening))

    def _history(self, reading: Reading[Data]) -> Iterator[Event[Data]]:
        return reading.converted(self._fetch_history(reading))

    def _fetch_history(self, reading: Reading) -> Iterator[Event]:
        self._run(reading.open(history_only=True))
        while self._run(reading.fetch_history()):
            yield from reading.buffer
            reading.buffer.clear()

    def _work(self, job: Job) -> None:
        from .pool.launcher import run_pool

        run_pool(job, self._flows)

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

    def publisher(self, channel: str) -> Publisher:
        """Batches and pipelines what it is sent, in order. All of it is on disk on exit."""
        return Publisher(self._driver, Batching(self._flows.conversation, channel))


class Subscription(Generic[Data]):
    """A filter and a cursor. One thread reads it at a time; any thread may close it."""

    def __init__(self, driver: Driver, reading: Reading[Data]) -> None:
        self._driver, self._reading = driver, reading

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._reading.close()

    @property
    def cursor(self) -> str:
        """Subscribing after this goes on from the last event handed out."""
        return self._reading.cursor

    def poll(self, max_events: int = 100, timeout: Duration = 1.0) -> Page[Data]:
        """Returns as soon as there are events, or an empty page at the timeout."""
        return self._driver.run(self._reading.poll(max_events, seconds("timeout", timeout)))

    def commit(self, cursor: str | None = None) -> None:
        """Durably moves the consumer on to `cursor`, or to the last event handed out."""
        self._driver.run(self._reading.commit(cursor))

    def __iter__(self) -> Iterator[Event[Data]]:
        """Follows until closed, and waits for a node that is away."""
        return self._reading.converted(self._follow())

    def _follow(self) -> Iterator[Event]:
        reading = self._reading
        while not reading.is_closed():
            yield from reading.hand_out()
            self._driver.run(reading.follow())
