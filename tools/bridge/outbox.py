"""The events on their way out, and how far the consumer may move.

Invariant: `position` passes no event that the other system has not accepted.

After a failure events go one at a time until one is accepted, so that nothing more overtakes a
refused one. What was accepted meanwhile is remembered, and is not sent again.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from ...model.event import Event


@dataclass(slots=True, eq=False)
class Sending:
    event: Event
    route: str
    after: str
    """The position that is reached once all before this is done."""
    is_done: bool = False


class Outbox:
    def __init__(self, position: str) -> None:
        self._end = position
        self._sendings: deque[Sending] = deque()
        self._is_wary = False

    def __len__(self) -> int:
        return len(self._sendings)

    @property
    def position(self) -> str:
        return self._sendings[0].after if self._sendings else self._end

    def add(self, events: Iterable[tuple[Event, list[str]]], end: str) -> None:
        """A page of events, each with its routes, and the cursor that the page ends at."""
        for event, routes in events:
            self._sendings += (Sending(event, route, self._end) for route in routes)
            self._end = str(event.cursor)
        self._end = end

    def due(self, window: int) -> list[Sending]:
        waiting = (own for own in self._sendings if not own.is_done)
        return list(islice(waiting, 1 if self._is_wary else window))

    def settle(self, done: list[Sending], has_failed: bool) -> None:
        self._is_wary = has_failed
        for sending in done:
            sending.is_done = True
        while self._sendings and self._sendings[0].is_done:
            self._sendings.popleft()
