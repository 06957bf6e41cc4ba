"""What the supervisor is told."""

from typing import Literal

from ....model.audit import AuditRecord
from ..client import Failure, Message
from .broker import Role


class Beat(Message, tag=71):
    role: Role
    pid: int
    state: Literal["starting", "running", "stalled"]
    address: str | None = None
    dropped: int = 0
    """Audit records that the actor had no room for, since its last beat."""


class Fatal(Message, tag=72):
    """The node must stop, because a restart would meet the same failure."""

    failure: Failure


class Rename(Message, tag=123):
    """Asks the supervisor to run the node under this name from now on."""

    name: str


SupervisorMessage = Beat | Fatal | Rename | AuditRecord
