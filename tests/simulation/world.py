"""Time, processes and connections."""

import heapq
import itertools
from random import Random

from tidelog.model.limits import MAX_MESSAGE_BYTES
from tidelog.transport.messages.envelope import decode, encode


class Killed(BaseException):
    """Unwinds the code of a process that died in the middle of a disk operation."""


class World:
    def __init__(self, seed, max_message_bytes=MAX_MESSAGE_BYTES):
        self.random = Random(seed)
        self.max_message_bytes = max_message_bytes
        self.too_large = []
        """The kind of each message that cost a connection for its size."""
        self.now = 0.0
        self.lag_chance = 0.0
        self.running = None
        """The process that ran last."""
        self._events = []
        self._order = itertools.count()

    def clock(self):
        return self.now

    def chance(self, probability):
        return probability and self.random.random() < probability

    def at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._order), action, arguments))

    def after(self, delay, action, *arguments):
        self.at(self.now + delay, action, *arguments)

    def run(self, seconds, until=lambda: False):
        """Returns whether `until` came true."""
        end = self.now + seconds
        while self._events and self._events[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
            if until():
                return True
        self.now = end
        return False


class Process:
    """Runs what it is given in order, unless it is paused or dead."""

    def __init__(self, world):
        self.world = world
        self.alive = True
        self.ends = []
        self._backlog = None

    def run(self, action, *arguments):
        if self.alive and self.is_paused:
            self._backlog.append((action, arguments))
        elif self.alive:
            self.world.running = self
            try:
                action(*arguments)
            except Killed:
                assert not self.alive

    def after(self, delay, action, *arguments):
        self.world.after(delay, self.run, action, *arguments)

    @property
    def is_paused(self):
        return self._backlog is not None

    def pause(self, seconds):
        if not self.is_paused:
            self._backlog = []
            self.world.after(seconds, self._resume)

    def _resume(self):
        backlog, self._backlog = self._backlog, None
        for action, arguments in backlog:
            self.run(action, *arguments)

    def kill(self):
        self.alive = False
        for end in list(self.ends):
            end.close()


class End:
    """One end of a connection. Messages arrive in order, maybe very late; once either end has
    closed, any tail of them may be lost, and the rest still arrive. An end that meets one over the
    limit hangs up, and neither side is told why."""

    def __init__(self, process, on_message, on_close, latency):
        self.process, self.on_message, self.on_close = process, on_message, on_close
        self.latency = latency
        self.other = None
        self.open = True
        self.silent = self.deaf = False
        self.bytes_sent = 0
        self._last_arrival = 0.0
        process.ends.append(self)

    def send(self, id, body, client=None):
        if self.open and not self.silent:
            frame = encode(id, body, client)
            self.bytes_sent += len(frame)
            self._post(self._arrive, frame)

    def close(self):
        if self.open:
            self.open = False
            self.process.ends.remove(self)
            if not self.silent:
                self._post(self.other.process.run, self.other._closed_by_other)

    def _post(self, action, *arguments):
        world = self.process.world
        delay = world.random.random() * (1.0 if world.chance(world.lag_chance) else self.latency)
        self._last_arrival = max(self._last_arrival, world.now + delay)
        world.at(self._last_arrival, action, *arguments)

    def _arrive(self, frame):
        if not self.open and self.process.world.chance(0.3):
            self.other.deaf = True
        self.other.process.run(self.other._receive, frame)

    def _receive(self, frame):
        if not self.open or self.deaf:
            return
        world, envelope = self.process.world, decode(frame)
        if len(frame) <= world.max_message_bytes:
            self.on_message(envelope)
        else:
            world.too_large.append(type(envelope.body).__name__)
            self.close()
            self.on_close()

    def _closed_by_other(self):
        if self.open:
            self.open = False
            self.process.ends.remove(self)
            self.on_close()


def join(one, other):
    one.other, other.other = other, one
