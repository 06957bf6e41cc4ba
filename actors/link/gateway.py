"""Passes remote clients' requests to the broker, each with the grants that its key has now."""

from collections import Counter
from dataclasses import dataclass

from ...model.errors import ForbiddenError, NodeUnavailableError, OutcomeUnknownError
from ...model.grants import RemoteClient, Roster
from ...transport.messages.client import Failure, GetStatus, Hello, Locate, Poll, Publish
from ...transport.messages.consumers import Commit, Hold, OpenConsumer
from ...transport.messages.envelope import Body
from .outbox import Outbox

_ALLOWED = (Hello, Publish, Locate, Poll, GetStatus, OpenConsumer, Commit, Hold)
_MAX_OPEN = 2048
"""Well below what the socket to the broker holds, so that no reply on it is ever dropped."""


@dataclass(frozen=True, slots=True, eq=False)
class _Request:
    connection: int
    id: int
    client: RemoteClient
    is_write: bool


class Gateway:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._open: dict[_Request, None] = {}
        self._open_by_key: Counter[str] = Counter()

    def handle(self, connection: int, client: RemoteClient, id: int, body: Body) -> None:
        if not isinstance(body, _ALLOWED):
            error = ForbiddenError("only the node's owner may do that, on the node's own machine.")
            self._outbox.send(connection, id, Failure.of(error))
        elif len(self._open) >= _MAX_OPEN or self._open_by_key[client.key] >= _MAX_OPEN // 2:
            busy = NodeUnavailableError("too many requests are open. Try again.")
            self._outbox.send(connection, id, Failure.of(busy))
        else:
            request = _Request(connection, id, client, isinstance(body, Publish))
            self._open[request] = None
            self._open_by_key[client.key] += 1
            self._outbox.ask_broker(body, lambda reply: self._answer(request, reply), client)

    def _answer(self, request: _Request, reply: Body) -> None:
        if request in self._open:
            del self._open[request]
            self._open_by_key[request.client.key] -= 1
            self._outbox.send(request.connection, request.id, reply)

    def configure(self, roster: Roster) -> None:
        """A read that began under other grants must begin again."""
        changed = Failure.of(NodeUnavailableError("this client's grants have changed."))
        for request in list(self._open):
            if not request.is_write and roster.client(request.client.key) != request.client:
                self._answer(request, changed)

    def abandon(self) -> None:
        """The broker is gone, and with it any answer."""
        for request in list(self._open):
            kind = OutcomeUnknownError if request.is_write else NodeUnavailableError
            self._answer(request, Failure.of(kind("the node's broker stopped before it answered.")))
