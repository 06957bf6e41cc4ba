"""What the broker has asked other actors. One that restarts is asked again."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from ...model.errors import NodeUnavailableError
from ...transport.messages.envelope import Body
from ...transport.messages.internal.broker import Cancel, Role
from .outbox import Outbox
from .tasks import Tasks, Wait, Work

WRITES = "writes"
UPKEEP = "upkeep"
"""The askers for what a write needs to know, and for packing. Readers cannot use up their share."""

_MAX_PER_ASKER = 1024
_MAX_IN_ALL = 2048
"""With the share of writes, well below what a socket holds, so that none is ever dropped."""
_TIMEOUT_S = 60.0


@dataclass(slots=True)
class _Question:
    role: Role
    body: Body
    wait: Wait


class Questions:
    def __init__(self, outbox: Outbox, tasks: Tasks) -> None:
        self._outbox, self._tasks = outbox, tasks
        self._open: dict[int, _Question] = {}
        self._by_asker = Counter[str]()
        self._last_id = 0

    def ask(self, role: Role, body: Body, asker: str, patience_s: float = 0.0) -> Work[Body]:
        if self._by_asker[asker] >= _MAX_PER_ASKER or (
            len(self._open) >= _MAX_IN_ALL and asker not in (WRITES, UPKEEP)
        ):
            raise NodeUnavailableError(f"too many requests wait for the {role}. Try again.")
        id = self._last_id = self._last_id + 1
        wait = Wait(f"the {role}", self._tasks.clock() + _TIMEOUT_S + patience_s)
        self._open[id] = _Question(role, body, wait)
        self._by_asker[asker] += 1
        self._outbox.tell(role, body, id)
        try:
            reply: Body | None = yield wait
        finally:
            self._by_asker[asker] -= 1
            if self._open.pop(id, None):
                self._outbox.tell(role, Cancel(id))
        if reply is None:
            raise NodeUnavailableError(f"the {role} did not answer. See `tidelog status`.")
        return reply

    def ask_briefly(
        self, role: Role, body: Body, asker: str, timeout_s: float
    ) -> Work[Body | None]:
        """For what can be done without."""
        with suppress(NodeUnavailableError):
            return (yield from self.ask(role, body, asker, timeout_s - _TIMEOUT_S))
        return None

    def answered(self, address: bytes, id: int, body: Body) -> None:
        question = self._open.get(id)
        if question and self._outbox.address_of(question.role) == address:
            del self._open[id]
            self._tasks.wake(question.wait, body)

    def ask_again(self, role: Role) -> None:
        for id, question in self._open.items():
            if question.role == role:
                self._outbox.tell(role, question.body, id)
