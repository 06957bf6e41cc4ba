"""When each session next needs attention, so that a tick looks at no other."""

import heapq

_NEVER = float("inf")


class Agenda:
    def __init__(self) -> None:
        self._times: dict[int, float] = {}
        self._heap: list[tuple[float, int]] = []
        """It may have entries that a change to `_times` has outdated."""

    @property
    def next_at(self) -> float:
        while self._heap and self._times.get(self._heap[0][1]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else _NEVER

    def add(self, connection: int, at: float) -> None:
        """Of two times, the earlier counts."""
        if at < self._times.get(connection, _NEVER):
            if len(self._heap) > 2 * len(self._times) + 100:
                self._heap = sorted((at, other) for other, at in self._times.items())
            self._times[connection] = at
            heapq.heappush(self._heap, (at, connection))

    def take_due(self, now: float) -> list[int]:
        due = []
        while self.next_at <= now:
            due.append(connection := heapq.heappop(self._heap)[1])
            del self._times[connection]
        return due
