"""Everything that the peer link's state machines do to the world, they do through this."""

from collections.abc import Callable
from typing import Protocol

from ...journal.clock import Uptime
from ...model.audit import AuditRecord, Detail
from ...model.errors import NodeUnavailableError, TooLargeError
from ...model.grants import RemoteClient
from ...model.paging import SMALL_PAGE_BYTES
from ...transport.messages.client import Events, Failure
from ...transport.messages.envelope import Body
from ...transport.messages.internal.broker import Cancel
from ...transport.messages.internal.link import PageTaken

_AUDIT_INTERVAL_S = 60.0
_AUDITS_PER_INTERVAL = 100


class Wires(Protocol):
    """Connections are numbered by the shell, and a number is never used twice."""

    def send(self, connection: int, id: int, body: Body) -> int:
        """Delivers in order, or else reports the connection as closed. Returns the size.

        Raises `NodeUnavailableError` for a page that there is no room for, and sends none of it.
        """

    def put(self, connection: int, frame: bytes) -> None:
        """Like `send`, for a pipe's frame."""

    def redial(self, name: str) -> None:
        """Ends the pause before this peer is next dialled, if there is one."""

    def key_of(self, connection: int) -> str: ...
    def close(self, connection: int) -> None: ...
    def to_broker(self, id: int, body: Body, client: RemoteClient | None) -> None:
        """Raises `TooLargeError` for a message that would end the connection to the broker."""

    def audit(self, record: AuditRecord) -> None: ...


class Outbox:
    def __init__(
        self, wires: Wires, clock: Callable[[], float], wall: Callable[[], float], uptime: Uptime
    ) -> None:
        self.put, self.redial, self.close = wires.put, wires.redial, wires.close
        self.clock, self.wall, self.uptime = clock, wall, uptime
        self._wires = wires
        self._requests: dict[int, Callable[[Body], None]] = {}
        self._last_id = 0
        self._audited: set[tuple[str, str]] = set()
        self._forget_at = 0.0

    def send(self, connection: int, id: int, body: Body, instead: Body | None = None) -> int:
        """A page that finds no room is replaced with `instead`, or else with the refusal."""
        try:
            return self._wires.send(connection, id, body)
        except NodeUnavailableError as error:
            self.audit_limit(error, self._wires.key_of(connection))
            return self._wires.send(connection, id, instead or Failure.of(error))

    def ask_broker(
        self, body: Body, then: Callable[[Body], None], client: RemoteClient | None = None
    ) -> int:
        """Returns the request's id."""
        id = self._last_id = self._last_id + 1
        self._requests[id] = then
        try:
            self._wires.to_broker(id, body, client)
        except TooLargeError as error:  # It was within the limit as it came, and has grown since.
            self.broker_answered(id, Failure.of(error))
        return id

    def cancel(self, id: int) -> None:
        """Withdraws a request to the broker. A write goes on all the same."""
        if self._requests.pop(id, None):
            self._wires.to_broker(0, Cancel(id), None)

    def broker_answered(self, id: int, body: Body) -> None:
        if isinstance(body, Events) and len(body.slices) > SMALL_PAGE_BYTES:
            self._wires.to_broker(0, PageTaken(len(body.slices)), None)
        if then := self._requests.pop(id, None):
            then(body)

    def answer_broker(self, id: int, body: Body) -> None:
        self._wires.to_broker(id, body, None)

    def audit(self, kind: str, message: str, **details: Detail) -> None:
        self._wires.audit(AuditRecord(kind, message, details))

    def audit_rarely(self, kind: str, message: str, **details: Detail) -> None:
        """For what others can cause at will, and so could flood the audit with."""
        if (now := self.clock()) >= self._forget_at:
            self._audited.clear()
            self._forget_at = now + _AUDIT_INTERVAL_S
        if (kind, message) not in self._audited and len(self._audited) < _AUDITS_PER_INTERVAL:
            self._audited.add((kind, message))
            self.audit(kind, message, **details)

    def audit_limit(self, error: NodeUnavailableError, key: str) -> None:
        self.audit_rarely("limit_reached", f"refused {key}: {error}", key=key)
