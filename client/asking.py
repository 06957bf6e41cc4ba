"""Requests and replies: two events on one channel, of which the second names the first."""

from contextlib import suppress

from msgspec.structs import replace

from ..model.errors import InvalidEventError, NodeUnavailableError, NoReplyError
from ..model.event import CORRELATION, IN_REPLY_TO, Event, Receipt
from ..model.payload import own_extensions
from .protocol import Flow
from .reading import BULK_EVENTS, Reading

REPLY_TYPE = "reply"


def as_request(event: Event, token: str) -> Event:
    extensions = own_extensions(event.extensions) or {}
    if IN_REPLY_TO in extensions:
        raise InvalidEventError(f"a request cannot have {IN_REPLY_TO}, or no pool would run it.")
    return replace(event, extensions={CORRELATION: token} | extensions)


def as_reply(event: Event, request: Event) -> Event:
    if not (isinstance(request, Event) and request.channel and request.id):
        raise InvalidEventError("reply takes the event that was read, and then the data.")
    if IN_REPLY_TO in request.extensions:
        raise InvalidEventError(f"event {request.id} is itself a reply, and is not answered.")
    ties = {CORRELATION: request.extensions.get(CORRELATION, request.id), IN_REPLY_TO: request.id}
    extensions = (own_extensions(event.extensions) or {}) | ties
    return replace(event, subject=event.subject or request.subject, extensions=extensions)


def await_reply(reading: Reading, request: Event, receipt: Receipt, deadline: float) -> Flow[Event]:
    """A request that was stored before has the reply that it got then."""
    clock, is_open = reading.conversation.clock, False
    while True:
        is_last_look = clock() >= deadline
        with suppress(NodeUnavailableError):  # The request is stored, so that is no rejection.
            if not is_open:
                yield from reading.open()
                is_open = True
            yield from reading.fetch(BULK_EVENTS, deadline - clock())
        for event in reading.hand_out():
            is_tied = event.extensions.get(CORRELATION) == request.extensions[CORRELATION]
            if event.extensions.get(IN_REPLY_TO) == receipt.id and (is_tied or receipt.duplicate):
                return reading.convert(event)
        if is_last_look:
            raise NoReplyError(
                f"request {receipt.id} on {reading.filter.channel} got no reply in time, and has "
                "expired. See that a pool reads the channel, and that `tidelog status` shows its "
                "node connected."
            )
