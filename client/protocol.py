"""The client's side of every conversation with a node, free of I/O.

A flow is a generator. It yields what it needs done, is sent the reply or thrown what went wrong,
and returns its result. The blocking and asyncio clients differ only in how they drive it.
"""

import itertools
import os
from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

from msgspec import Struct

from ..model.cursor import OLDEST, Cursor, format_cursors
from ..model.errors import (
    ConflictError,
    InvalidConfigError,
    InvalidEventError,
    NodeUnavailableError,
    OutcomeUnknownError,
    TidelogError,
    TooFewCopiesError,
    TooLargeError,
    UnsupportedError,
)
from ..model.event import Receipt
from ..model.filter import check_channel
from ..model.limits import MAX_BATCH_BYTES
from ..model.payload import Payload
from ..model.units import counted, format_size
from ..model.version import VERSION
from ..transport.messages.client import (
    AwaitCopies,
    Copied,
    Failure,
    Hello,
    Publish,
    Stale,
    Stored,
    Welcome,
)
from ..transport.messages.envelope import Body
from ..transport.messages.features import COPIES
from ..transport.sockets.targets import ConnectionLostError

T = TypeVar("T")
Reply = TypeVar("Reply", bound=Body)

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.01, 0.1
_LONGEST_WAIT_S, _ANSWER_S = 30.0, 2.0
_MOST_COPIES = 1_000_000
_SAME_FOR_EVERY_TRY = (InvalidEventError.code, ConflictError.code)


class Call(Struct, gc=False):
    """Send a request and wait for its reply.

    The driver throws `NodeUnavailableError` or `ForbiddenError` if the request was not sent, and
    `ConnectionLostError` if it was, and no reply came by the deadline or before it was `abandoned`.
    """

    request: Body
    deadline: float
    to: str = "broker"
    abandoned: Callable[[], bool] | None = None
    meanwhile: Callable[[], None] | None = None
    """Work to do once the request is sent."""


class Pause(Struct, gc=False):
    """It may be answered with `GIVE_UP`."""

    seconds: float


GIVE_UP = object()

Flow = Generator[Call | Pause, Any, T]


class Conversation:
    """What one client remembers between calls. Threads may share it."""

    def __init__(self, timeout_s: float, clock: Callable[[], float]) -> None:
        self.timeout_s, self.clock = timeout_s, clock
        self.closed = False
        self._head: Cursor | None = None
        self._is_greeted = False
        self._stem = 0, ""
        self._publishes = itertools.count(1)

    def token(self) -> str:
        pid, stem = self._stem
        if pid != os.getpid():  # A forked child must not repeat its parent's tokens.
            _, stem = self._stem = os.getpid(), os.urandom(10).hex()
        return f"{stem}{next(self._publishes):x}"

    def pause(self, attempt: int, deadline: float) -> Flow[bool]:
        """Waits before another attempt. Returns False if there is no time for one."""
        left_s = deadline - self.clock()
        pause = Pause(min(_FIRST_PAUSE_S * attempt, _LONGEST_PAUSE_S, left_s))
        return left_s > 0 and (yield pause) is not GIVE_UP and self.clock() < deadline

    def offers(self, feature: str) -> Flow[bool]:
        """Asks anew each time, because a node can be upgraded while its clients run."""
        return feature in (yield from self.request(Hello(VERSION), Welcome)).features

    def require(self, feature: str) -> Flow[None]:
        if not (yield from self.offers(feature)):
            raise UnsupportedError(f"the node's release lacks {feature}. Upgrade tidelog there.")

    def request(
        self,
        request: Body,
        kind: type[Reply],
        wait_s: float = 0.0,
        abandoned: Callable[[], bool] | None = None,
        to: str = "broker",
        meanwhile: Callable[[], None] | None = None,
    ) -> Flow[Reply]:
        """For a request that is safe to repeat. `wait_s` is how long the node may hold it."""
        if feature := getattr(request, "feature", None):
            yield from self.require(feature)
        deadline = self.clock() + self.timeout_s
        for attempt in itertools.count(1):
            sent_at = self.clock()
            try:
                reply = yield Call(request, deadline + wait_s, to, abandoned, meanwhile)
                return expect(kind, reply)
            except ConnectionLostError:
                error = NodeUnavailableError("the node did not answer. See `tidelog status`.")
                if attempt == 1:  # The time that the node rightly held it was no outage.
                    deadline += min(wait_s, self.clock() - sent_at)
            except NodeUnavailableError as unavailable:
                error = unavailable
            if (abandoned and abandoned()) or not (yield from self.pause(attempt, deadline)):
                break
        raise error

    def publish(
        self,
        channel: str,
        payload: Payload,
        count: int,
        expected: str | None = None,
        is_dead: bool = False,
    ) -> Flow[Stored]:
        """Reports a rejection only if every try that was sent was rejected."""
        check_channel(channel)
        if expected is not None and expected != OLDEST:
            Cursor.parse(expected)
        encoded = payload.encode()
        if len(encoded) > MAX_BATCH_BYTES:
            raise TooLargeError(f"no node takes a batch of {format_size(len(encoded))}. Send less.")
        deadline = self.clock() + self.timeout_s
        if not self._is_greeted:
            self._head = (yield from self.request(Hello(VERSION), Welcome)).head
            self._is_greeted = True
        request = Publish(channel, count, encoded, self._head, False, expected, is_dead)
        cause: TidelogError = NodeUnavailableError("the node keeps restarting.")
        for attempt in itertools.count(1):
            try:
                reply = yield Call(request, deadline)
                if isinstance(reply, Stale):
                    request.since = self._head = reply.head
                    if attempt == 1:
                        continue
                else:
                    stored = expect(Stored, reply)
                    self._head = stored.head
                    return stored
            except (ConnectionLostError, OutcomeUnknownError) as error:
                request.retry = request.since is not None  # No node stores a try without one.
                cause = NodeUnavailableError(str(error) or "the node did not answer.")
            except NodeUnavailableError as error:
                cause = error
            except TidelogError as error:
                if not request.retry or error.code in _SAME_FOR_EVERY_TRY:
                    raise
                cause = NodeUnavailableError(
                    f"a try went unanswered, and the next met {error.code}."
                )
                if not error.retryable:
                    break
            if not (yield from self.pause(attempt, deadline)):
                break
        if not request.retry:
            raise cause
        ids = payload.ids(count)
        which = f"id {ids[0]}" if count == 1 else f"the same {count:,} ids"
        message = f"it may have been stored: {cause} Publishing {which} again is safe."
        raise OutcomeUnknownError(message, ids)

    def prepare_copies(self, copies: int) -> Flow[float]:
        """Refuses before anything is stored. Returns the publish's deadline."""
        if type(copies) is not int or not 0 < copies <= _MOST_COPIES:
            raise InvalidConfigError(f"copies: {copies!r} is not a count of nodes.")
        deadline = self.clock() + self.timeout_s
        yield from self.require(COPIES)
        return deadline

    def await_copies(
        self, channel: str, receipts: Sequence[Receipt], copies: int, deadline: float
    ) -> Flow[None]:
        """The events are stored, so whatever goes wrong now is no rejection."""
        cursors = [receipt.cursor for receipt in receipts]
        first, last = Cursor.parse(min(cursors)), Cursor.parse(max(cursors))
        found, cause = 1, "See `tidelog status`."
        for attempt in itertools.count(1):
            wait_s = min(max(0.0, deadline - self.clock()), _LONGEST_WAIT_S)
            request = AwaitCopies(channel, first, last, copies, wait_s)
            try:
                reply = yield Call(request, self.clock() + wait_s + _ANSWER_S)
                found = max(found, expect(Copied, reply).copies)
            except (ConnectionLostError, NodeUnavailableError):
                pass
            except TidelogError as error:
                cause = f"The wait ended with {error.code}: {error}"
                break
            if found >= copies:
                return
            if not (yield from self.pause(attempt, deadline)):
                break
        raise TooFewCopiesError(
            f"it is stored, but known to be on {counted(found, 'node')} and not {copies}. "
            f"Peers still get it when they can. {cause}",
            receipts,
            found,
        )


def expect(kind: type[Reply], reply: Body) -> Reply:
    if isinstance(reply, kind):
        return reply
    if isinstance(reply, Failure):
        raise reply.error()
    raise UnsupportedError(f"the node answered with {type(reply).__name__}. Upgrade tidelog.")


def receipts(ids: Sequence[str], stored: Stored) -> list[Receipt]:
    first, duplicates = stored.first, stored.duplicates
    new = range(len(ids) - len(duplicates))
    cursors = format_cursors(first.epoch, first.seq, new) if first else []
    if not duplicates:
        return list(map(Receipt, ids, cursors))
    next_cursor = iter(cursors).__next__
    return [
        Receipt(id, str(duplicates[at]), True) if at in duplicates else Receipt(id, next_cursor())
        for at, id in enumerate(ids)
    ]
