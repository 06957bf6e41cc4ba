"""What the core asks of another system. An adapter knows its protocol, and decides nothing else.

An adapter never reconnects or resends. When anything fails, the core closes the connection and
makes a new one, so no acknowledgement outlives the connection that it belongs to.
"""

from asyncio import Future
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from ...model.event import Event
from .messages import Message
from .routes import Routes


class OutageError(Exception):
    """The connection is of no more use, and a new one may do better."""


class RefusedError(Exception):
    """The other system did not take an event, and may take it later."""


class UnsendableError(Exception):
    """It can never take this event."""


Answer = Exception | None
"""None if the other system has accepted the event."""


class Source(Protocol):
    """A sequence of messages, which the other system keeps until they are acknowledged."""

    @property
    def backlog(self) -> int:
        """How many are known to wait, besides those handed out."""

    async def receive(self) -> list[Message]:
        """The next ones, in order. It waits for at least one."""

    async def acknowledge(self) -> None:
        """Confirms those that `receive` last handed out."""


class Connection(Protocol):
    @property
    def sources(self) -> Sequence[Source]: ...

    @property
    def window(self) -> int:
        """How many events may be unanswered."""

    async def send(self, event: Event, route: str) -> Future[Answer]:
        """Sends to `route`, the TOPIC or prefix of one. It may also raise the answer."""

    async def watch(self) -> None:
        """Raises once the connection is lost."""


class System(Protocol):
    routes: Routes
    has_one_pattern: bool
    """Whether its consumer reads a plain pattern, as other commands do, and not a list."""
    stops_at_a_gap: bool
    """Whether it is an error that retention took events before they were sent."""

    @property
    def address(self) -> str:
        """The server that is dialled, without any password."""

    def connect(self) -> AbstractAsyncContextManager[Connection]:
        """Raises `OutageError`, or a `TidelogError` if only the user can help."""
