"""`bus.publisher`: a thread stores each batch while the caller fills the next."""

import atexit
import os
import threading
import weakref
from typing import Any, Self

from ..model.errors import InvalidConfigError
from ..model.event import DEFAULT_TYPE, Extensions
from .batching import Batching, make_row
from .driver import Driver
from .flows import Duration

_open: "weakref.WeakSet[Publisher]" = weakref.WeakSet()


def _after_fork() -> None:
    for publisher in _open:
        publisher._after_fork()


os.register_at_fork(after_in_child=_after_fork)


class Progress:
    """How far a publisher has got."""

    _batching: Batching

    @property
    def published(self) -> int:
        return self._batching.published

    @property
    def duplicates(self) -> int:
        return self._batching.duplicates

    @property
    def cursor(self) -> str | None:
        """The cursor of the last event that it is done with."""
        return self._batching.cursor

    def _check_open(self) -> None:
        self._batching.check()
        if self._batching.closed:
            raise InvalidConfigError("the publisher is closed. Open another.")


class Publisher(Progress):
    """Threads may share one. A failure is raised by the next `send`, by `flush` and on exit."""

    def __init__(self, driver: Driver, batching: Batching) -> None:
        self._driver, self._batching = driver, batching
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._thread = threading.Thread(target=self._store, name="publisher", daemon=True)
        self._thread.start()
        self._is_forked = False
        _open.add(self)
        atexit.register(self._close_at_exit)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt) or (error and error is self._batching.failure):
            self._end()
        else:
            self.close()

    def send(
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
        with self._lock:
            if batching.is_full or batching.closed:
                self._changed.wait_for(lambda: not batching.is_full or batching.closed)
                self._check_open()
            if not batching.waiting:
                self._changed.notify_all()
            batching.add(row)

    def flush(self) -> None:
        """Returns once everything sent is on disk."""
        with self._lock:
            self._changed.wait_for(self._batching.is_settled)
        self._batching.check()

    def close(self) -> None:
        try:
            self.flush()
        finally:
            self._end()

    def _close_at_exit(self) -> None:
        if not self._is_forked:
            with self._lock:
                self._changed.wait_for(self._batching.is_settled)
            self._end()

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._is_forked = self._batching.closed = True
        self._batching.failure = InvalidConfigError(
            "a publisher cannot cross a fork. Open another."
        )

    def _end(self) -> None:
        atexit.unregister(self._close_at_exit)
        with self._lock:
            self._batching.abandon()
            self._changed.notify_all()

    def _store(self) -> None:
        batching = self._batching
        while True:
            with self._lock:
                self._changed.notify_all()
                self._changed.wait_for(lambda: batching.waiting or batching.closed)
                if batching.failure or not batching.waiting:
                    return
                flow = batching.take()
                self._changed.notify_all()
            try:
                self._driver.run(flow)
            except Exception as error:
                batching.failure, batching.closed = error, True
