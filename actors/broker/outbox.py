"""Everything that the broker's state machines do to the world, they do by leaving it here."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from ...model.audit import AuditRecord, Detail
from ...model.errors import NodeUnavailableError, TidelogError
from ...transport.messages.client import Failure
from ...transport.messages.envelope import Body
from ...transport.messages.internal import Role

FENCE = b"fence"
SUPERVISOR = b"supervisor"
"""Two addresses that the shell serves itself."""

_MAX_OPEN_REQUESTS = 2048
_REQUEST_TIMEOUT_S = 60.0


class Caller(Struct, frozen=True, gc=False):
    """Where a reply goes."""

    address: bytes
    id: int


class _Request(Struct):
    role: Role
    body: Body
    then: Callable[[Body], None]
    deadline: float


class Outbox:
    def __init__(self, send: Callable[[bytes, int, Body], object], clock: Callable[[], float]):
        self._send = send
        self._clock = clock
        self._actors: dict[Role, bytes] = {}
        self._joined_at: dict[Role, float] = {}
        self._requests: dict[int, _Request] = {}
        self._last_id = 0

    def reply(self, caller: Caller, body: Body) -> None:
        self._send(caller.address, caller.id, body)

    def fail(self, caller: Caller, error: TidelogError) -> None:
        self.reply(caller, Failure.of(error))

    def tell(self, role: Role | Literal["fence"], body: Body) -> None:
        if address := FENCE if role == "fence" else self._actors.get(role):
            self._send(address, 0, body)

    def audit(self, kind: str, message: str, **details: Detail) -> None:
        self._send(SUPERVISOR, 0, AuditRecord(kind, message, details))

    def ask(
        self, role: Role, body: Body, then: Callable[[Body], None], patience_s: float = 0.0
    ) -> None:
        """Calls `then` once, with the reply or a `Failure`. A restarted actor is asked again."""
        if len(self._requests) >= _MAX_OPEN_REQUESTS:
            then(Failure.of(NodeUnavailableError("the node is too busy to answer. Try again.")))
            return
        self._last_id += 1
        deadline = self._clock() + _REQUEST_TIMEOUT_S + patience_s
        self._requests[self._last_id] = _Request(role, body, then, deadline)
        if address := self._actors.get(role):
            self._send(address, self._last_id, body)

    def answered(self, address: bytes, id: int, body: Body) -> None:
        request = self._requests.get(id)
        if request and self._actors.get(request.role) == address:
            del self._requests[id]
            request.then(body)

    def joined(self, role: Role, address: bytes, at: float) -> bool:
        """Returns False if a later connection has taken the role already."""
        if at < self._joined_at.get(role, at):
            return False
        self._actors[role], self._joined_at[role] = address, at
        for id, request in self._requests.items():
            if request.role == role:
                self._send(address, id, request.body)
        return True

    def is_from(self, role: Role, address: bytes) -> bool:
        return self._actors.get(role) == address

    def tick(self, now: float) -> None:
        for id in [id for id, request in self._requests.items() if request.deadline <= now]:
            request = self._requests.pop(id)
            reason = f"the {request.role} did not answer. See `tidelog status`."
            request.then(Failure.of(NodeUnavailableError(reason)))
