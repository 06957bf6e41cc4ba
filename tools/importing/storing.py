"""Stores rows in order while the next are read, and gets past one that the node refuses."""

from collections import deque
from typing import Self

from ...client import Bus
from ...model.errors import TidelogError
from ...model.event import Event
from .rows import BadRowError, Rejects

_REFUSALS = "invalid_event", "too_large", "unregistered_event_type", "lifecycle_violation"
"""What a node says of one event, while it would take the next."""
_ROWS_AT_ONCE = 500


class Storing:
    def __init__(self, bus: Bus, channel: str, rejects: Rejects) -> None:
        self._bus, self._channel, self._rejects = bus, channel, rejects
        self.published = self.duplicates = self._last_line = 0
        self.cursor: str | None = None
        self._rows: deque[tuple[int, Event, bytes]] = deque()
        """Sent, and not known to be stored."""
        self._open()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if self._is_open and not isinstance(error, KeyboardInterrupt):
                self.flush()
        finally:
            if self._is_open:
                self._out.__exit__(kind, error, traceback)
            self._settle()

    @property
    def line(self) -> int:
        """The first that is not known to be stored."""
        return self._rows[0][0] if self._rows else self._last_line + 1

    def add(self, line: int, event: Event, written: bytes) -> None:
        self._rows.append((line, event, written))
        try:
            self._out.send(event)
        except TidelogError as error:
            self._get_past(error)
        if len(self._rows) % _ROWS_AT_ONCE == 0:
            # A rejected row has all after it sent again, so then few may wait.
            (self.flush if self._rejects.file else self._settle)()

    def flush(self) -> None:
        while self._rows:
            try:
                self._out.flush()
            except TidelogError as error:
                self._get_past(error)
            self._settle()

    def _open(self) -> None:
        self._out, self._is_open = self._bus.publisher(self._channel), True
        self._before = self.published, self.duplicates

    def _settle(self) -> None:
        out, had = self._out, self.published + self.duplicates
        self.published = self._before[0] + out.published
        self.duplicates = self._before[1] + out.duplicates
        self.cursor = out.cursor or self.cursor
        for _ in range(self.published + self.duplicates - had):
            self._last_line = self._rows.popleft()[0]

    def _get_past(self, error: TidelogError) -> None:
        while True:
            self._is_open = False
            try:
                self._out.close()
            except TidelogError as earlier:
                error = earlier
            self._settle()
            if error.code not in _REFUSALS:
                raise error
            self._last_line, _, written = self._rows.popleft()
            self._rejects.add(BadRowError(self._last_line, str(error), type(error)), written)
            self._open()
            try:
                for _, event, _ in self._rows:
                    self._out.send(event)
                return
            except TidelogError as later:
                error = later
