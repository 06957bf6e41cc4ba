"""The reader: answers the broker's queries from the journal, up to the committed end.

Queries take turns, a block at a time, so one long scan holds back no other.
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress

from ..journal.disk import Disk, LocalDisk
from ..journal.replay import FloorMovedError, Replay
from ..model.errors import JournalCorruptError, TidelogError
from ..transport.messages.client import Failure
from ..transport.messages.envelope import Body, encode
from ..transport.messages.internal import FloorMoved, Read
from ..transport.sockets.targets import ConnectionLostError
from ..transport.sockets.zeromq import NOBLOCK
from .heartbeat import Heartbeat
from .process import Launch, join_broker
from .queries import Task, answer

_TICK_S = 0.4
_STEPS_PER_TURN = 4
_RUNNING_TASKS = 32


class Reader:
    def __init__(self, disk: Disk, send: Callable[[int, Body], object]) -> None:
        self._replay = Replay(disk)
        self._send = send
        self._running: deque[tuple[int, Task]] = deque()
        self._waiting: deque[tuple[int, Task]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting)

    def handle(self, id: int, message: Body) -> None:
        if isinstance(message, Read):
            self._waiting.append((id, self._task(message)))

    def _task(self, message: Read) -> Task:
        self._replay.advance(message.oldest_segment, message.end)
        return (yield from answer(self._replay, message.query))

    def work(self) -> None:
        """Gives the next query its turn."""
        # Each running query holds a file and part of a page, so their number is bounded.
        if self._waiting and len(self._running) < _RUNNING_TASKS:
            self._running.appendleft(self._waiting.popleft())
        id, task = self._running.popleft()
        try:
            for _ in range(_STEPS_PER_TURN):
                next(task)
        except StopIteration as finished:
            self._send(id, finished.value)
        except FloorMovedError:
            self._send(id, FloorMoved())
        except TidelogError as error:
            self._send(id, Failure.of(error))
        except OSError as error:
            self._send(id, Failure.of(JournalCorruptError(f"the journal cannot be read: {error}.")))
        else:
            self._running.append((id, task))

    def broker_lost(self) -> None:
        self._running.clear()
        self._waiting.clear()


def run(launch: Launch, heartbeat: Heartbeat) -> None:
    disk = LocalDisk(launch.directory.path, heartbeat)
    reader = Reader(disk, lambda id, body: broker and broker.send(encode(id, body)))
    while broker := join_broker(launch, heartbeat, _TICK_S):
        heartbeat.ready()
        with suppress(ConnectionLostError):
            while not heartbeat.stopping:
                heartbeat.turns += 1
                if envelope := broker.receive(NOBLOCK if reader.busy else 0):
                    reader.handle(envelope.id, envelope.body)
                if reader.busy:
                    reader.work()
        reader.broker_lost()
        broker.close()
