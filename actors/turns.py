"""A queue in which askers take turns, so that one who asks for much holds up no other."""

from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")

_UNDER_WAY = 32


class Turns(Generic[T]):
    def __init__(self) -> None:
        self._queues: dict[str, deque[T]] = {}

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add(self, asker: str, item: T) -> None:
        self._queue(asker).append(item)

    def add_first(self, asker: str, item: T) -> None:
        self._queue(asker).appendleft(item)

    def add_unfinished(self, asker: str, item: T) -> None:
        """Work that has begun holds memory and files, so only the first few of a queue rotate."""
        self._queue(asker).insert(_UNDER_WAY // len(self._queues), item)

    def take(self) -> T:
        asker = next(iter(self._queues))
        queue = self._queues.pop(asker)
        item = queue.popleft()
        if queue:
            self._queues[asker] = queue
        return item

    def _queue(self, asker: str) -> deque[T]:
        queue = self._queues.get(asker)
        if queue is None:
            queue = self._queues[asker] = deque()
        return queue
