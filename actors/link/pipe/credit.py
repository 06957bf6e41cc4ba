"""How many bytes may be in flight: what the link moves in a round trip and a moment more.

With more, they would wait in some modem's buffer, where nothing urgent can pass them and a cut
loses them. The rate is measured from each frame that is answered at once: the bytes that were in
flight with it, over the time until its answer.

That answer may itself wait behind what the peer sends, which is no reason to send less. So every
frame is stamped with its sender's clock, and how much later than usual it arrives is allowed for.
"""

from collections import deque
from typing import NamedTuple

from ....model.limits import KIB, MIB
from ....transport.sockets.fragments import FRAGMENT_BYTES

MOST_FRAMES = 200
"""In flight. One byte acknowledges them all."""

_QUEUE_S = 0.3
_THIN_QUEUE_S, _THIN_QUEUE_BYTES = 1.5, 4 * KIB
"""On a thin link the moment is longer, or frames would be mostly headers."""
_STAMP_S, _STAMPS = 0.01, 1 << 16
_DRIFT = 0.001
"""More than any two clocks have."""
_LEAST, _FIRST, _MOST = 384, KIB, 2 * MIB
_GROWTH = 4
_STALE_S, _AFTER_IDLING = 10.0, 16 * KIB
"""A link that has idled may have become slower."""


def stamp(now: float) -> int:
    return int(now / _STAMP_S) % _STAMPS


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
        self._measured_at = self._heard_at = 0.0
        self._usual_lag: float | None = None
        """In stamps, between the peer's clock at sending and ours at arrival."""

    @property
    def frames_in_flight(self) -> int:
        return len(self._frames)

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

    def on_acknowledged(self, count: int, their_stamp: int, now: float) -> None:
        delayed_s = self._delay_s(their_stamp, now)
        if count > len(self._frames):
            raise ValueError("it acknowledges frames that were never sent")
        timed = None
        for _ in range(count):
            frame = self._frames.popleft()
            self.in_flight -= frame.size
            timed = timed if frame.sent_at is None else frame
        if timed and timed.sent_at is not None:
            self._measure(timed.in_flight, max(now - timed.sent_at, 1e-6), delayed_s)
            self._measured_at = now

    def _delay_s(self, their_stamp: int, now: float) -> float:
        lag, drift = stamp(now) - their_stamp, (now - self._heard_at) * _DRIFT / _STAMP_S
        usual = lag if self._usual_lag is None else self._usual_lag + drift
        excess = max(0.0, (lag - usual + _STAMPS / 2) % _STAMPS - _STAMPS / 2)
        self._usual_lag, self._heard_at = lag - excess, now
        return excess * _STAMP_S

    def _measure(self, size: int, took_s: float, delayed_s: float) -> None:
        self.round_trip_s, self._shortest_s = took_s, min(self._shortest_s, took_s)
        rate = size / took_s
        queue_s = min(max(_THIN_QUEUE_BYTES / rate, _QUEUE_S), _THIN_QUEUE_S)
        allowed_s = self._shortest_s + delayed_s + queue_s
        if took_s > allowed_s:
            self._limit = max(min(self._limit, int(rate * allowed_s)), _LEAST)
        else:  # A few bytes prove little, however quick they were.
            self._limit = max(self._limit, min(int(rate * allowed_s), _GROWTH * size, _MOST))
