"""Reads ahead in a thread, so that a pool never waits for the node while it has work."""

import queue
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Generic, TypeVar

from ...model.errors import TidelogError
from ...model.event import Page
from ..driver import Driver
from ..reading import Reading
from .logs import log

T = TypeVar("T")

TICK_S = 0.1
_POLL_S = 5.0


class Bell:
    """Wakes a dispatcher that waits on its workers' pipes. Ringing a closed one does nothing."""

    def __init__(self) -> None:
        self.heard, self._rung = socket.socketpair()
        self._lock = threading.Lock()
        self._rung.setblocking(False)

    def ring(self) -> None:
        with self._lock, suppress(OSError):
            self._rung.send(b"!")

    def close(self) -> None:
        with self._lock:
            self.heard.close()
            self._rung.close()


class Feed(Generic[T]):
    """Runs a generator one item ahead of whoever takes from it."""

    def __init__(self, items: Iterator[T], bell: Bell) -> None:
        self._items, self._bell = items, bell
        self._queue: queue.Queue[T | Exception] = queue.Queue(1)
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="tidelog-feed", daemon=True)
        self._thread.start()

    def take(self) -> T | None:
        """Raises what the generator raised."""
        if self._queue.empty():
            return None
        if isinstance(item := self._queue.get(), Exception):
            raise item
        return item

    def close(self) -> None:
        """The generator must be about to yield or end."""
        self._is_closed = True
        with suppress(queue.Empty):
            self._queue.get_nowait()
        self._thread.join()

    def _run(self) -> None:
        try:
            for item in self._items:
                if not self._put(item):
                    break
        except Exception as error:
            self._put(error)

    def _put(self, item: T | Exception) -> bool:
        while not self._is_closed:
            with suppress(queue.Full):
                self._queue.put(item, timeout=TICK_S)
                self._bell.ring()
                break
        return not self._is_closed


def pages_of(
    driver: Driver, reading: Reading, most: int, nudge: threading.Event | None
) -> Iterator[tuple[Page, float]]:
    """Each page, and when it was asked for.

    With `nudge`, no poll waits at the node, so an empty page shows that nothing was there at that
    time. The next is asked for a tick later, or as soon as `nudge` is set.
    """
    while not reading.is_closed():
        asked_at = time.monotonic()
        try:
            page = driver.run(reading.poll(most, 0.0 if nudge else _POLL_S))
        except TidelogError as error:
            if reading.is_closed():
                return
            if not error.retryable:
                raise
            log.warning("waiting for the node: %s", error)
            continue
        yield page, asked_at
        if nudge and not (page.events or page.truncated):
            nudge.wait(TICK_S)
            nudge.clear()
