"""Everything that the broker's state machines do to the world, they do by leaving it here."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from ...model.audit import AuditRecord, Detail
from ...model.errors import TidelogError
from ...model.limits import MIB
from ...model.paging import SMALL_PAGE_BYTES
from ...transport.messages.client import Events, Failure
from ...transport.messages.envelope import Body
from ...transport.messages.internal.broker import Role

FENCE = b"fence"
SUPERVISOR = b"supervisor"
"""Two addresses that the shell serves itself."""

OWNER = ""
"""Stands for the key of a local client."""

_LINK_BYTES = 16 * MIB


class Caller(Struct, frozen=True, gc=False):
    """Where a reply goes, and whose it is."""

    address: bytes
    id: int
    key: str = OWNER


class Send(Struct, frozen=True, gc=False):
    address: bytes
    id: int
    body: Body


class Outbox:
    def __init__(self, local_room: Callable[[], int]) -> None:
        """`local_room` is how many more bytes may wait for local clients to read them."""
        self._local_room = local_room
        self._sends: list[Send] = []
        self._actors: dict[Role, bytes] = {}
        self._joined_at: dict[Role, float] = {}
        self._local_bytes = self._link_bytes = 0
        """Of large pages: those that are still in here, and those that the link has not read."""

    def take(self) -> list[Send]:
        sends, self._sends, self._local_bytes = self._sends, [], 0
        return sends

    def reply(self, caller: Caller, body: Body) -> None:
        if isinstance(body, Events) and len(body.slices) > SMALL_PAGE_BYTES:
            if caller.key == OWNER:
                self._local_bytes += len(body.slices)
            else:
                self._link_bytes += len(body.slices)
        self._sends.append(Send(caller.address, caller.id, body))

    def fail(self, caller: Caller, error: TidelogError) -> None:
        self.reply(caller, Failure.of(error))

    def has_room(self, caller: Caller, slices: bytes) -> bool:
        """One commit can have a page for each of a thousand readers, and not all fit at once."""
        if len(slices) <= SMALL_PAGE_BYTES:
            return True
        if caller.key == OWNER:
            return self._local_bytes < self._local_room()
        return self._link_bytes < _LINK_BYTES

    def page_taken(self, size: int) -> None:
        self._link_bytes = max(0, self._link_bytes - size)

    def tell(self, role: Role | Literal["fence"], body: Body, id: int = 0) -> None:
        if address := FENCE if role == "fence" else self._actors.get(role):
            self._sends.append(Send(address, id, body))

    def audit(self, kind: str, message: str, **details: Detail) -> None:
        self._sends.append(Send(SUPERVISOR, 0, AuditRecord(kind, message, details)))

    def address_of(self, role: Role) -> bytes | None:
        return self._actors.get(role)

    def joined(self, role: Role, address: bytes, at: float) -> bool:
        """Returns False if a later connection has taken the role already."""
        if at < self._joined_at.get(role, at):
            return False
        self._actors[role], self._joined_at[role] = address, at
        if role == "peer-link":
            self._link_bytes = 0
        return True
