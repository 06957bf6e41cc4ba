"""Cuts what the lanes have to say into frames, and decides which goes next.

A lane has messages, and the parts of pages. Each kind arrives in order, and a page's parts come
after the message that announced it. Messages go before parts, so that an ask never waits behind a
page that crosses the other way. Higher lanes go before lower ones, which keep a small share.

A frame's header has the flags below, how many frames with data have arrived since the last frame
was sent, and a stamp. An answer is any frame, so on a quiet link it waits a while for one that has
something to say.
"""

import struct
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from ....model.compression import Stream
from ....model.policies import PRIORITIES, Priority
from ....transport.sockets.fragments import FRAGMENT_BYTES
from .credit import MOST_FRAMES, Credit, stamp
from .meter import SHARE, Meter, cost

_HEADER = struct.Struct("<BBH")
_ANSWER_BYTES = cost(_HEADER.size)
_FRAME, _ANSWER_NOW, _ANSWER_SOON, _COMPRESSED, _LAST, _PART, _LANE = 128, 64, 32, 16, 8, 4, 3

ANSWER_DELAY_S = 3.0
FIRST_PATIENCE_S = 60.0
"""Until a round trip has been measured."""
_PATIENCE_S, _PATIENCE_ROUND_TRIPS = 7.0, 4
_LOWER_SHARE = 1 / 7
"""What a lane that waits earns, for each byte of a higher one."""
_NEVER = float("inf")


def is_frame(fragment: bytes) -> bool:
    """The greetings, a goodbye, and all that release 1 says are plain fragments instead."""
    return len(fragment) >= _HEADER.size and bool(fragment[0] & _FRAME)


class Piece(NamedTuple):
    priority: Priority
    is_part: bool
    data: bytes
    is_last: bool


@dataclass(slots=True)
class _Item:
    rest: memoryview
    flags: int


@dataclass(slots=True)
class _Lane:
    number: int
    messages: deque[_Item] = field(default_factory=deque)
    parts: deque[_Item] = field(default_factory=deque)
    earned: float = 0.0


class Pipe:
    def __init__(self, meter: Meter, ping_s: float, has_dialled: bool, now: float) -> None:
        self._meter, self._credit, self._stream = meter, Credit(), Stream()
        self._lanes = {priority: _Lane(number) for number, priority in enumerate(PRIORITIES)}
        self._answer_delay_s = min(ANSWER_DELAY_S, ping_s)
        # One ping and its answer tell both sides, so the other pings only if that does not come.
        self._ping_s = ping_s if has_dialled else ping_s + min(ping_s / 3, 3 * ANSWER_DELAY_S)
        self._ping_at = now + self._ping_s
        self._answer_at = self._refill_at = _NEVER
        self._arrived = 0
        self._awaited = 0
        """How many frames must be acknowledged, to cover all that asked for an answer."""
        self._waiting_since: float | None = None

    def send(self, priority: Priority, message: bytes, is_dense: bool, is_news: bool) -> None:
        """A dense message is not compressed. One that is no news needs no answer."""
        flags = _COMPRESSED * (not is_dense) | _ANSWER_SOON * is_news
        self._lanes[priority].messages.append(_Item(memoryview(message), flags))

    def send_parts(self, priority: Priority, page: memoryview) -> None:
        self._lanes[priority].parts.append(_Item(page, _PART | _ANSWER_SOON))

    def waiting_messages(self, priority: Priority) -> int:
        return len(self._lanes[priority].messages)

    def waiting_pages(self, priority: Priority) -> int:
        return len(self._lanes[priority].parts)

    def ping(self, now: float) -> None:
        self._ping_at = now

    def discard(self) -> None:
        for lane in self._lanes.values():
            lane.messages.clear()
            lane.parts.clear()

    # Time

    @property
    def patience_s(self) -> float:
        round_trip_s = self._credit.round_trip_s
        if round_trip_s is None:
            return FIRST_PATIENCE_S
        return _PATIENCE_S + _PATIENCE_ROUND_TRIPS * round_trip_s

    @property
    def dead_at(self) -> float:
        """A router may have forgotten the connection long ago, whatever `ping` is."""
        return _NEVER if self._waiting_since is None else self._waiting_since + self.patience_s

    @property
    def wake_at(self) -> float:
        ping_at = self._ping_at if self._waiting_since is None else _NEVER
        return min(self._answer_at, self._refill_at, ping_at, self.dead_at)

    def owes_answer(self, now: float) -> bool:
        return now >= self._answer_at

    # Frames

    def receive(self, frame: bytes, now: float) -> Piece | None:
        """Raises `ValueError` for one that no node would send."""
        (flags, acknowledged, stamped), data = _HEADER.unpack_from(frame), frame[_HEADER.size :]
        self._credit.on_acknowledged(acknowledged, stamped, now)
        self._awaited = max(0, self._awaited - acknowledged)
        self._waiting_since, self._ping_at = now if self._awaited else None, now + self._ping_s
        if flags & (_ANSWER_NOW | _ANSWER_SOON):
            delay_s = 0 if flags & _ANSWER_NOW else self._answer_delay_s
            self._answer_at = min(self._answer_at, now + delay_s)
        if not data:
            return None
        self._arrived += 1
        if self._arrived > MOST_FRAMES or flags & _LANE >= len(PRIORITIES):
            raise ValueError("it exceeds its credit, or has no lane")
        if flags & _COMPRESSED:
            data = self._stream.decompress(data, FRAGMENT_BYTES)
        return Piece(PRIORITIES[flags & _LANE], bool(flags & _PART), data, bool(flags & _LAST))

    def frames(self, now: float) -> list[bytes]:
        """All that may leave now."""
        frames, self._refill_at = [], _NEVER
        while frame := self._next_frame(now):
            frames.append(frame)
        if self._waiting_since is None and now >= self._ping_at:
            frames.append(self._frame(_ANSWER_NOW, b"", now))
        elif self.owes_answer(now):
            frames.append(self._frame(0, b"", now))
        return frames

    def _next_frame(self, now: float) -> bytes | None:
        waiting = [lane for lane in self._lanes.values() if lane.messages or lane.parts]
        if not waiting or not (most := self._credit.frame_bytes(now)):
            return None
        left, in_flight = self._meter.left(), self._credit.in_flight
        sizes = {lane.number: self._affordable(lane, most, left, now) for lane in waiting}
        if not (ready := [lane for lane in waiting if sizes[lane.number]]):
            return None
        lane = next((lane for lane in ready[:0:-1] if lane.earned >= sizes[lane.number]), ready[0])
        flags, data = self._cut(lane, sizes[lane.number])
        size = cost(_HEADER.size + len(data))
        lane.earned = max(0.0, lane.earned - size)
        for lower in ready:
            lower.earned += size * _LOWER_SHARE * (lower.number > lane.number)
        is_tight = left is not None and left < 8 * (in_flight + size)
        if is_tight or self._credit.needs_answer(len(data)):
            flags |= _ANSWER_NOW
        self._credit.on_sent(len(data), bool(flags & _ANSWER_NOW), now)
        return self._frame(flags, data, now)

    def _affordable(self, lane: _Lane, most: int, left: int | None, now: float) -> int:
        """The other side may be sending too, so each takes only a share of what is left."""
        size = min(most, len((lane.messages or lane.parts)[0].rest))
        if left is None or lane is self._lanes["high"]:
            return size
        credit = self._credit
        room = int((left - credit.in_flight) * SHARE) - credit.frames_in_flight * 2 * _ANSWER_BYTES
        # Headers grow with the data, so those of `room` bytes are enough for any less.
        fitting = room - (cost(room) - room) - _ANSWER_BYTES if room > 0 else 0
        if fitting >= min(size, self._meter.least_frame()):
            return min(size, fitting)
        self._refill_at = now + self._meter.refill_s()
        return 0

    def _cut(self, lane: _Lane, size: int) -> tuple[int, bytes]:
        queue = lane.messages or lane.parts
        item = queue[0]
        piece, item.rest = item.rest[:size], item.rest[size:]
        if not item.rest:
            queue.popleft()
        data = self._stream.compress(piece) if item.flags & _COMPRESSED else bytes(piece)
        return item.flags | lane.number | _LAST * (not item.rest), data

    def _frame(self, flags: int, data: bytes, now: float) -> bytes:
        if flags & (_ANSWER_NOW | _ANSWER_SOON):
            self._awaited = self._credit.frames_in_flight if data else self._awaited
            self._waiting_since = now if self._waiting_since is None else self._waiting_since
        frame = _HEADER.pack(_FRAME | flags, self._arrived, stamp(now)) + data
        self._arrived, self._answer_at = 0, _NEVER
        self._meter.count(sent=cost(len(frame)))
        return frame
