"""The blocking client."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import Any, Self

from ..model.cursor import OLDEST
from ..model.errors import NodeUnavailableError, SubscriptionNotFoundError
from ..model.event import DEFAULT_TYPE, Event, Extensions, Page, Receipt
from . import operations
from .driver import Driver
from .operations import Duration, PathLike, seconds
from .protocol import Conversation
from .reading import BULK_EVENTS, LONGEST_POLL_S, Moment, Reading, Types, make_filter, make_start

log = logging.getLogger("tidelog")


def connect(
    dir_or_url: PathLike | None = None, timeout: Duration = 10.0, *, dir: PathLike | None = None
) -> "Bus":
    """A client of the node in a directory, or at `tidelog://HOST:PORT/NODEKEY`.

    It connects on first use. Calls reconnect and retry by themselves until `timeout`. For a URL,
    `dir` is the directory that holds this client's own key.
    """
    return Bus(dir_or_url, timeout, dir)


class Bus:
    """Threads may share one, and it keeps working after `fork`."""

    def __init__(
        self, dir_or_url: PathLike | None, timeout: Duration, dir: PathLike | None
    ) -> None:
        self._driver = Driver(operations.find_target(dir_or_url, dir))
        self._conversation = Conversation(seconds("timeout", timeout), time.monotonic)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._conversation.closed = True
        self._driver.close()

    def publish(
        self,
        channel: str,
        data: Any = None,
        *,
        type: str = DEFAULT_TYPE,
        subject: str | None = None,
        id: str | None = None,
        source: str | None = None,
        time: str | None = None,
        datacontenttype: str | None = None,
        extensions: Extensions | None = None,
        expect: str | None = None,
    ) -> Receipt:
        """Returns once the event is on disk. `data` is any JSON value or bytes, or an `Event`."""
        event = Event(data, id, source, type, subject, time, datacontenttype, extensions or {})
        flow = operations.publish(self._conversation, channel, [operations.unwrap(event)], expect)
        return self._driver.run(flow)[0]

    def publish_many(
        self, channel: str, events: Iterable[Event], *, expect: str | None = None
    ) -> list[Receipt]:
        """Stores all of the events or none, here and on every peer."""
        return self._driver.run(operations.publish(self._conversation, channel, events, expect))

    def subscribe(
        self,
        channel: str,
        *,
        type: Types = None,
        subject: str | None = None,
        after: str | None = None,
        since: Moment | None = None,
        last: int | None = None,
        raw: bool = False,
    ) -> "Subscription":
        """Starts from now, unless told otherwise. The start is fixed before this returns."""
        start = make_start(make_filter(channel, type, subject), after, since, last)
        reading = Reading(self._conversation, start, raw)
        self._driver.run(reading.open())
        return Subscription(self._driver, reading)

    def read(
        self,
        channel: str,
        *,
        type: Types = None,
        subject: str | None = None,
        after: str | None = None,
        since: Moment | None = None,
        last: int | None = None,
        raw: bool = False,
    ) -> Iterator[Event]:
        """The events stored by now, from the oldest kept unless told otherwise."""
        if after is None and since is None and last is None:
            after = OLDEST
        start = make_start(make_filter(channel, type, subject), after, since, last)
        return self._history(Reading(self._conversation, start, raw))

    def _history(self, reading: Reading) -> Iterator[Event]:
        self._driver.run(reading.open(history_only=True))
        while reading.truncated:
            self._driver.run(reading.fetch(BULK_EVENTS, 0))
            yield from reading.buffer
            reading.buffer.clear()

    def status(self) -> dict[str, Any]:
        """What `tidelog status --json` prints."""
        return self._driver.run(operations.status(self._conversation, self._driver.pool.target))

    def sync(self, peer: str | None = None, timeout: Duration = 60.0) -> dict[str, Any]:
        """Returns once this node and `peer`, or every peer, hold all that the other had."""
        return self._driver.run(operations.sync(self._conversation, peer, timeout))


class Subscription:
    """A filter and a cursor. One thread reads it at a time; any thread may close it."""

    def __init__(self, driver: Driver, reading: Reading) -> None:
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

    def poll(self, max_events: int = 100, timeout: Duration = 1.0) -> Page:
        """Returns as soon as there are events, or an empty page at the timeout."""
        return self._driver.run(self._reading.poll(max_events, seconds("timeout", timeout)))

    def __iter__(self) -> Iterator[Event]:
        """Follows until closed, and waits for a node that is away."""
        reading = self._reading
        while not reading.is_closed():
            if reading.buffer:
                event = reading.buffer.popleft()
                reading.handed = event.cursor
                yield event
                continue
            try:
                self._driver.run(reading.fetch(BULK_EVENTS, LONGEST_POLL_S))
            except SubscriptionNotFoundError:
                return
            except NodeUnavailableError as error:
                log.warning("still waiting to read %s: %s", reading.filter.channel, error)
