"""Requests and replies: two events on one channel, of which the second names the first."""

import math
from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import replace

from ..model.cursor import OLDEST, Cursor
from ..model.errors import (
    CursorExpiredError,
    InvalidCursorError,
    InvalidEventError,
    NodeUnavailableError,
    NoReplyError,
    TidelogError,
)
from ..model.event import CORRELATION, IN_REPLY_TO, Event, Receipt
from ..model.filter import Filter
from ..model.payload import own_extensions
from ..transport.messages.client import Locate
from ..transport.sockets.targets import ConnectionLostError
from .protocol import GIVE_UP, Call, Conversation, Flow
from .reading import BULK_EVENTS, Reading

T = TypeVar("T")

REPLY_TYPE = "reply"
PATIENCE_S = 2.0
"""How long past its timeout a request waits for its own node."""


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


def ending_by(
    deadline: float, clock: Callable[[], float], flow: Flow[T], patience_s: float = math.inf
) -> Flow[T]:
    """Past the deadline, `flow` tries nothing again, and waits `patience_s` for an answer."""
    try:
        step = next(flow)
        while True:
            if isinstance(step, Call):
                step.deadline = min(step.deadline, deadline + patience_s)
            elif clock() >= deadline:
                step = flow.send(GIVE_UP)
                continue
            try:
                result = yield step
            except (TidelogError, ConnectionLostError) as error:
                step = flow.throw(error)
            else:
                step = flow.send(result)
    except StopIteration as finished:
        outcome: T = finished.value
        return outcome


def await_reply(
    conversation: Conversation, channel: str, request: Event, receipt: Receipt, deadline: float
) -> Flow[Event]:
    """The reply, read raw. A request that was stored before has the reply that it got then."""
    clock, after = conversation.clock, _start_of(receipt)
    reading: Reading | None = None
    correlation = None if receipt.duplicate else request.extensions[CORRELATION]
    while True:
        is_behind = True
        try:
            if reading is None:
                opening = Reading(conversation, Locate(Filter(channel), after), raw=True)
                yield from opening.open()
                reading = opening
            yield from reading.fetch(BULK_EVENTS, deadline - clock())
            is_behind = reading.truncated
        except NodeUnavailableError:  # The request is stored, so that is no rejection.
            is_behind = False
        except CursorExpiredError as error:  # The reply may be among what is kept, or yet to come.
            reading, after = None, error.oldest_available_cursor
        except InvalidCursorError:  # The place before an epoch's first event is in another epoch.
            if reading or not receipt.duplicate or after == OLDEST:
                raise
            after = OLDEST
        for event in reading.hand_out() if reading else ():
            if event.cursor == receipt.cursor:  # Another sender's request may have the same id.
                correlation = event.extensions.get(CORRELATION, event.id)
            elif (
                event.extensions.get(IN_REPLY_TO) == receipt.id
                and event.cursor > receipt.cursor
                and correlation in (None, event.extensions.get(CORRELATION))
            ):
                return event
        if clock() >= deadline + (PATIENCE_S if is_behind else 0):
            raise NoReplyError(
                f"request {receipt.id} on {channel} got no reply in time, and has expired. See "
                "that a pool reads the channel, and that `tidelog status` shows its node connected."
            )


def _start_of(receipt: Receipt) -> str:
    """One that was stored earlier is read again, since its `correlationid` is not known."""
    place = Cursor.parse(receipt.cursor)
    return str(Cursor(place.seq - 1, place.epoch)) if receipt.duplicate else receipt.cursor
