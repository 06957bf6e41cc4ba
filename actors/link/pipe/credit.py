"""How many bytes may be in flight: what the link moves in a round trip and a second and a half.

With more, they would wait in some modem's buffer, where nothing urgent can pass them. The rate is
measured from each frame that is answered at once: the bytes that were in flight with it, over the
time until its answer.
"""

from collections import deque
from typing import NamedTuple

from ....model.limits import KIB, MIB
from ....transport.sockets.fragments import FRAGMENT_BYTES

MOST_FRAMES = 200
"""In flight. One byte acknowledges them all."""

_QUEUE_S = 1.5
_LEAST, _FIRST, _MOST = 384, KIB, 2 * MIB
_GROWTH = 4
_STALE_S, _AFTER_IDLING = 10.0, 16 * KIB
"""A link that has idled may have become slower."""


class _Frame(NamedTuple):
    size: int
    sent_at: float | None
    """Unless its answer may be held back."""
    in_flight: int


class Credit:
    def __init__(self) -> None:
        self.in_flight = 0
        self.round_trip_s: float | None = None
        """The last one measured, with its wait in queues."""
        self._limit = _FIRST
        self._shortest_s = float("inf")
        self._frames: deque[_Frame] = deque()
        self._measured_at = 0.0

    def frame_bytes(self, now: float) -> int:
        """The most that the next frame may hold, or 0 if it must wait."""
        if now > self._measured_at + _STALE_S + (self.round_trip_s or 0):
            self._limit = min(self._limit, _AFTER_IDLING)
        if self.in_flight >= self._limit or len(self._frames) >= MOST_FRAMES:
            return 0
        return min(self._limit // 3, FRAGMENT_BYTES)

    def needs_answer(self, size: int) -> bool:
        """Whether a frame should be answered at once, to keep the next ones flowing."""
        return (
            self.round_trip_s is None
            or 2 * (self.in_flight + size) > self._limit
            or 2 * len(self._frames) > MOST_FRAMES
        )

    def on_sent(self, size: int, is_timed: bool, now: float) -> None:
        self.in_flight += size
        self._frames.append(_Frame(size, now if is_timed else None, self.in_flight))

    def on_acknowledged(self, count: int, now: float) -> None:
        if count > len(self._frames):
            raise ValueError("it acknowledges frames that were never sent")
        timed = None
        for _ in range(count):
            frame = self._frames.popleft()
            self.in_flight -= frame.size
            timed = timed if frame.sent_at is None else frame
        if timed and timed.sent_at is not None:
            self._measure(timed.in_flight, max(now - timed.sent_at, 1e-6))
            self._measured_at = now

    def _measure(self, size: int, took_s: float) -> None:
        self.round_trip_s, self._shortest_s = took_s, min(self._shortest_s, took_s)
        fitting = int(size / took_s * (self._shortest_s + _QUEUE_S))
        if took_s > self._shortest_s + _QUEUE_S:
            self._limit = max(min(self._limit, fitting), _LEAST)
        else:  # A few bytes prove little, however quick they were.
            self._limit = max(self._limit, min(fitting, _GROWTH * size, _MOST))
