"""The one exchange that an invitation's key may have with the node that made it."""

from typing import Annotated

from msgspec import Meta

from ...model.grants import Peer
from .client import Message

MAX_REDEEM_BYTES = 2048

_Short = Annotated[str, Meta(max_length=256)]


class Redeem(Message, tag=121):
    key: _Short
    """The joiner's own."""
    name: _Short | None
    attempt: Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")] | None
    """Random, and the same in each repeat, which tells a repeat from a copy of the directory.
    None from a node that already lists the inviter."""


class Joined(Message, tag=122):
    inviter: str
    """Its name."""
    listed: Peer
    """The joiner, as the inviter lists it."""


JoiningMessage = Redeem | Joined
