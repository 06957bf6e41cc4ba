"""Passes remote clients' requests to the broker, each with the grants that its key has now.

A request counts against its key's limits until the broker is known to be done with it, even if its
connection has ended. So coming and going cannot fill the socket of a broker that is slow to read.
"""

from collections import Counter
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from ...model.compression import compress
from ...model.errors import ForbiddenError, NodeUnavailableError, OutcomeUnknownError
from ...model.grants import RemoteClient, Roster
from ...model.limits import MIB
from ...model.paging import NO_ITEMS
from ...model.version import VERSION
from ...transport.messages.client import (
    AwaitCopies,
    Events,
    Failure,
    GetStatus,
    Hello,
    Locate,
    Poll,
    Publish,
)
from ...transport.messages.consumers import Commit, GetBooks, Hold, OpenConsumer, SaveLedger
from ...transport.messages.envelope import Body
from .outbox import Outbox
from .quota import Quota

MAX_REQUEST_BYTES = 2 * MIB
"""For all but a publish. The largest filter is half of this."""
KEY_REQUESTS = 1024
NODE_REQUESTS = 2048
"""Well below what the socket to the broker holds, so that no reply on it is ever dropped."""

_OF_CONSUMERS = (OpenConsumer, Commit, Hold, GetBooks, SaveLedger)
_ALLOWED = (Hello, Publish, AwaitCopies, Locate, Poll, GetStatus, *_OF_CONSUMERS)
_WAITED_S = 1.0
_WORTH_COMPRESSING = 256


@dataclass(slots=True, eq=False)
class _Request:
    connection: int
    id: int
    client: RemoteClient
    size: int
    is_write: bool
    asked_at: float
    empty_page: Events | None = None
    """For a poll, the answer that makes its client ask for the same again."""
    takes_compressed: bool = False
    broker_id: int = 0


def _compressed(page: Events) -> Events:
    if len(page.slices) < _WORTH_COMPRESSING:
        return page
    slices = compress(page.slices)
    return (
        replace(page, slices=slices, is_compressed=True) if len(slices) < len(page.slices) else page
    )


class Gateway:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._open: dict[int, dict[_Request, None]] = {}
        """By connection."""
        self._quota = Quota("open requests")
        self._count_by_key: Counter[str] = Counter()
        self._count = 0
        self._withdrawn: list[_Request] = []
        self._is_confirming = False

    def handle(self, connection: int, client: RemoteClient, id: int, body: Body, size: int) -> None:
        if not isinstance(body, _ALLOWED):
            error = ForbiddenError("only the node's owner may do that, on the node's own machine.")
            self._outbox.send(connection, id, Failure.of(error))
        elif busy := self._refusal(client.key, size):
            self._outbox.audit_limit(busy, client.key)
            self._outbox.send(connection, id, Failure.of(busy))
        else:
            is_write = isinstance(body, Publish)
            request = _Request(connection, id, client, size, is_write, self._outbox.clock())
            if isinstance(body, Poll):
                request.empty_page = Events(NO_ITEMS, body.after, True, body.repairs)
                request.takes_compressed = body.takes_tables
            self._open.setdefault(connection, {})[request] = None
            self._count += 1
            self._count_by_key[client.key] += 1
            self._quota.take(client.key, size)
            answered = partial(self._answered, request)
            request.broker_id = self._outbox.ask_broker(body, answered, client)

    def _refusal(self, key: str, size: int) -> NodeUnavailableError | None:
        if self._count_by_key[key] >= KEY_REQUESTS:
            cause = f"this key is at its limit of {KEY_REQUESTS:,}"
        elif self._count >= NODE_REQUESTS:
            cause = f"the node is at its limit of {NODE_REQUESTS:,}"
        else:
            return None if self._quota.has_room(key, size) else self._quota.refusal(key, size)
        return NodeUnavailableError(f"{cause} open requests. Try again.")

    def _answered(self, request: _Request, reply: Body) -> None:
        self._release(request)
        self._answer(request, reply)

    def _answer(self, request: _Request, reply: Body) -> None:
        requests = self._open.get(request.connection, {})
        if request in requests:
            del requests[request]
            # A client counts the wait against its timeout, and would not retry after a refusal.
            has_waited = self._outbox.clock() - request.asked_at >= _WAITED_S
            instead = request.empty_page if has_waited else None
            if request.takes_compressed and isinstance(reply, Events):
                reply = _compressed(reply)
            self._outbox.send(request.connection, request.id, reply, instead)

    def _release(self, request: _Request) -> None:
        self._count -= 1
        self._count_by_key[request.client.key] -= 1
        self._quota.give_back(request.client.key, request.size)

    def _requests(self) -> list[_Request]:
        return [request for requests in self._open.values() for request in requests]

    def closed(self, connection: int) -> None:
        """A write cannot be withdrawn, and counts until it is answered."""
        self._withdraw([r for r in self._open.pop(connection, ()) if not r.is_write])

    def configure(self, roster: Roster) -> None:
        """A read that began under other grants must begin again."""
        changed = Failure.of(NodeUnavailableError("this client's grants have changed."))
        stale = [
            request
            for request in self._requests()
            if not request.is_write and roster.client(request.client.key) != request.client
        ]
        for request in stale:
            self._answer(request, changed)
        self._withdraw(stale)

    def _withdraw(self, requests: list[_Request]) -> None:
        for request in requests:
            self._outbox.cancel(request.broker_id)
        self._withdrawn += requests
        if self._withdrawn and not self._is_confirming:
            # The broker reads in order, so its welcome shows that it has read all that came before.
            withdrawn, self._withdrawn, self._is_confirming = self._withdrawn, [], True
            self._outbox.ask_broker(Hello(VERSION), lambda _: self._confirmed(withdrawn))

    def _confirmed(self, withdrawn: list[_Request]) -> None:
        for request in withdrawn:
            self._release(request)
        self._is_confirming = False
        self._withdraw([])

    def abandon(self) -> None:
        """The broker is gone, and with it any answer."""
        for request in self._requests():
            kind = OutcomeUnknownError if request.is_write else NodeUnavailableError
            self._answer(request, Failure.of(kind("the node's broker stopped before it answered.")))
