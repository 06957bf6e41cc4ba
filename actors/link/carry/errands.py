"""Requests that take the link several steps, each written as a generator.

An errand yields None to give way. To wait, it yields a function that starts something, and is
resumed with whatever that reports. What it returns or raises answers the broker.
"""

from collections import deque
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, TypeVar

from ....model.errors import NodeUnavailableError, TidelogError
from ....transport.messages.client import Failure
from ....transport.messages.envelope import Body
from ..outbox import Outbox

T = TypeVar("T")

Errand = Generator[Callable[[Callable[..., None]], object] | None, Any, T]

_MOST_ERRANDS = 16
_STEPS_PER_TURN = 200


class Errands:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._open: dict[int, Errand[Body]] = {}
        self._ready: deque[tuple[int, object]] = deque()

    def begin(self, id: int, errand: Errand[Body]) -> None:
        if len(self._open) >= _MOST_ERRANDS:
            error = NodeUnavailableError("too many `sync --via` are running at once. Try again.")
            self._outbox.answer_broker(id, Failure.of(error))
        else:
            self._open[id] = errand
            self._resume(id)

    def cancel(self, id: int) -> None:
        self._open.pop(id, None)

    def work(self) -> None:
        for _ in range(_STEPS_PER_TURN):
            if not self._ready:
                return
            self._step(*self._ready.popleft())

    @property
    def has_work(self) -> bool:
        return bool(self._ready)

    def _resume(self, id: int, result: object = None) -> None:
        self._ready.append((id, result))

    def _step(self, id: int, result: object) -> None:
        if id not in self._open:
            return
        try:
            start = self._open[id].send(result)
        except StopIteration as finished:
            self._end(id, finished.value)
        except TidelogError as error:
            self._end(id, Failure.of(error))
        else:
            if start is None:
                self._resume(id)
            else:
                start(partial(self._resume, id))

    def _end(self, id: int, answer: Body) -> None:
        del self._open[id]
        self._outbox.answer_broker(id, answer)


def ask_broker(outbox: Outbox, query: Body, kind: type[T]) -> Errand[T]:
    reply = yield partial(outbox.ask_broker, query)
    if isinstance(reply, Failure):
        raise reply.error()
    assert isinstance(reply, kind)
    return reply
