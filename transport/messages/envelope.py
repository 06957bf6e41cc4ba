"""The one envelope that every request and reply travels in, as a single MessagePack frame."""

from contextlib import suppress

import msgspec
from msgspec import Struct

from ...model.errors import UnsupportedError
from ...model.grants import RemoteClient
from .carrying import CarryReply, CarryRequest
from .catalog import CatalogMessage
from .client import ClientMessage, Failure
from .consumers import ConsumerMessage
from .internal import InternalMessage
from .joining import JoiningMessage
from .peer import PeerMessage

PROTOCOL = 1

Body = (
    ClientMessage
    | ConsumerMessage
    | CatalogMessage
    | PeerMessage
    | JoiningMessage
    | CarryRequest
    | CarryReply
    | InternalMessage
)


class Envelope(Struct, array_like=True, omit_defaults=True, gc=False):
    protocol: int
    """The oldest protocol that understands this message in full."""
    id: int
    """A reply has its request's id. A message that wants no reply has 0."""
    body: Body
    client: RemoteClient | None = None
    """Set by the peer link on a request that it passes on, and never taken from the network."""


class _Outside(Struct, array_like=True):
    protocol: int
    id: int


class UnreadableError(UnsupportedError):
    """A frame is no message that this release knows. `id` is 0 unless it can be answered."""

    def __init__(self, message: str, id: int) -> None:
        super().__init__(message)
        self.id = id


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Envelope).decode
_MALFORMED = (msgspec.DecodeError, UnicodeError, RecursionError, OverflowError)


def encode(id: int, body: Body, client: RemoteClient | None = None) -> bytes:
    return _encode(Envelope(PROTOCOL, id, body, client))


def decode(frame: bytes) -> Envelope:
    try:
        envelope = _decode(frame)
    except _MALFORMED as error:
        id = 0
        with suppress(*_MALFORMED):
            id = msgspec.msgpack.decode(frame, type=_Outside).id
        reason = f"a message is malformed, or from a later release: {error!s:.200}."
        raise UnreadableError(reason, id) from None
    if envelope.protocol > PROTOCOL:
        reason = f"a message needs protocol {envelope.protocol}, and this release has {PROTOCOL}."
        raise UnreadableError(f"{reason} Upgrade tidelog.", envelope.id)
    return envelope


def refuse(body: Body) -> Failure:
    return Failure.of(UnsupportedError(f"{type(body).__name__} is not accepted here."))
