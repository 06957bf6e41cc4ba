"""The reader: answers the broker's queries from the journal, up to the committed end.

Askers take turns, and so do the queries of each, so no long scan or crowd holds back another.
"""

import time
from collections.abc import Callable
from contextlib import suppress

from ...journal.disk import Disk, LocalDisk
from ...journal.replay import FloorMovedError, Replay
from ...model.columns import Selector
from ...model.errors import JournalCorruptError, TidelogError
from ...model.run import BadRunError
from ...model.steps import Steps, advance
from ...transport.messages.client import Failure
from ...transport.messages.envelope import Body, encode
from ...transport.messages.internal.broker import Cancel
from ...transport.messages.internal.reader import Chore, FloorMoved, Read
from ...transport.messages.internal.writer import DroppedPage
from ...transport.sockets.targets import ConnectionLostError
from ...transport.sockets.zeromq import NOBLOCK
from ..heartbeat import Heartbeat
from ..process import Launch, join_broker
from ..tuning import give_back_memory
from ..turns import Turns
from .background import Background
from .latest import Latest
from .queries import answer

_TICK_S = 0.4
_SLICE_S = 0.001
_SLICE_STEPS = 64


class Reader:
    def __init__(
        self, disk: Disk, send: Callable[[int, Body], object], clock: Callable[[], float]
    ) -> None:
        self._replay, self._selector = Replay(disk), Selector()
        self._latest = Latest(self._replay, self._selector)
        self._send, self._clock = send, clock
        self._background = Background(disk, self._replay, clock)
        self._open: dict[int, tuple[str, Steps[Body]]] = {}
        self._turns = Turns[int]()

    @property
    def busy(self) -> bool:
        return bool(self._turns)

    def handle(self, id: int, message: Body) -> None:
        if isinstance(message, Read):
            self._open[id] = message.asker, self._answer(message)
            self._turns.add(message.asker, id)
        elif isinstance(message, Cancel):
            self._open.pop(message.id, None)
        elif isinstance(message, DroppedPage):
            with suppress(FloorMovedError, JournalCorruptError, OSError):  # Queries meet it again.
                self._replay.learn_drops(message.drops, message.part)

    def _answer(self, message: Read) -> Steps[Body]:
        try:
            self._replay.advance(message.oldest_segment, message.end)
            self._replay.learn_drops(message.drops)
            if isinstance(message.query, Chore):
                return self._background.go_on(message.query)
            return (yield from answer(self._replay, self._selector, self._latest, message.query))
        except FloorMovedError:
            return FloorMoved()
        except TidelogError as error:
            return Failure.of(error)
        except (OSError, BadRunError) as error:
            return Failure.of(JournalCorruptError(f"the journal cannot be read: {error}."))

    def work(self) -> None:
        """Gives the next query its turn."""
        id, until = self._turns.take(), self._clock() + _SLICE_S
        if id not in self._open:
            return
        asker, steps = self._open[id]
        try:
            advance(steps, _SLICE_STEPS, lambda: self._clock() > until)
        except StopIteration as finished:
            del self._open[id]
            self._send(id, finished.value)
        else:
            self._turns.add_unfinished(asker, id)

    def rest(self) -> None:
        self._selector.forget()

    def broker_lost(self) -> None:
        self._open.clear()
        self._background.forget()
        self._replay.forget_drops()
        self._turns = Turns()


def run(launch: Launch, heartbeat: Heartbeat) -> None:
    disk = LocalDisk(launch.directory.path, heartbeat)
    reader = Reader(disk, lambda id, body: broker and broker.send(encode(id, body)), time.monotonic)
    while broker := join_broker(launch, heartbeat, _TICK_S):
        heartbeat.ready()
        has_worked = False
        with suppress(ConnectionLostError):
            while not heartbeat.stopping:
                heartbeat.turns += 1
                if envelope := broker.receive(NOBLOCK if reader.busy else 0):
                    reader.handle(envelope.id, envelope.body)
                elif reader.busy:
                    reader.work()
                    has_worked = True
                elif has_worked:
                    reader.rest()
                    give_back_memory()
                    has_worked = False
        reader.broker_lost()
        broker.close()
