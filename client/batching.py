"""The state of `bus.publisher`, free of I/O and of threads.

One batch is on its way while the next fills, so batches grow with the load, and nothing can
overtake. After a failure nothing more is sent: what was stored is exactly the first
`published + duplicates` events.
"""

import time as clock
from typing import Any

from msgspec.structs import astuple

from ..model.cursor import Cursor
from ..model.data import BINARY
from ..model.encoding import encode_data
from ..model.errors import OutcomeUnknownError, TidelogError, WriterQueueFullError
from ..model.event import Event, Extensions
from ..model.filter import check_channel
from ..model.limits import MIB
from ..model.payload import Payload, Row, own_extensions
from ..model.units import counted, format_time
from ..transport.messages.client import Stored
from .flows import Duration, unwrap, with_ttl
from .protocol import Conversation, Flow

_BATCH_BYTES = MIB
_EVENT_BYTES = 64


def make_row(
    data: Any,
    id: str | None,
    source: str | None,
    type: str,
    subject: str | None,
    time: str | None,
    kind: str | None,
    extensions: Extensions | None,
    ttl: Duration | None = None,
) -> Row:
    if isinstance(data, Event) or ttl is not None:
        event = Event(data, id, source, type, subject, time, kind, extensions or {})
        event = with_ttl(unwrap(event), ttl)
        data, id, source, type, subject, time, kind, extensions, *_ = astuple(event)
    if extensions:
        extensions = own_extensions(extensions)
    if isinstance(data, BINARY):
        return b"null", type, time, subject, id, source, kind, extensions or None, bytes(data)
    return encode_data(data), type, time, subject, id, source, kind, extensions or None, None


class Batching:
    def __init__(self, conversation: Conversation, channel: str) -> None:
        check_channel(channel)
        self._conversation, self._channel = conversation, channel
        self.waiting: list[Row] = []
        self.is_full = False
        self.published = self.duplicates = 0
        self.cursor: str | None = None
        self.failure: BaseException | None = None
        self.closed = self._is_reported = False
        self._taken = self._bytes = 0
        self._began = 0.0

    def add(self, row: Row) -> None:
        if not self.waiting:
            self._began = clock.time()
        self.waiting.append(row)
        self._bytes += len(row[-1] or row[0]) + _EVENT_BYTES
        if row[-2]:
            self._bytes += len(str(row[-2]))
        if self._bytes >= _BATCH_BYTES:
            self.is_full = True

    def _unsettled(self) -> int:
        return self._taken + len(self.waiting) - self.published - self.duplicates

    def is_settled(self) -> bool:
        return self.failure is not None or not self._unsettled()

    def check(self) -> None:
        if self.failure:
            self._is_reported = True
            raise self.failure

    def abandon(self) -> None:
        """Stops at once. What is not known to be stored must not be forgotten in silence."""
        self.closed = True
        if not self.is_settled():
            left = self._unsettled()
            self.failure = OutcomeUnknownError(
                f"the publisher was interrupted, and its last {counted(left, 'event')} "
                "may not be stored."
            )
        self.waiting = []
        if self.failure and not self._is_reported:
            import logging

            self._is_reported = True
            logging.getLogger("tidelog").error("publishing to %s: %s", self._channel, self.failure)

    def take(self) -> Flow[None]:
        """Takes what is waiting, and returns the flow that stores it."""
        events, self.waiting = self.waiting, []
        self._taken, self._bytes, self.is_full = self._taken + len(events), 0, False
        return self._store_all(events, format_time(self._began))

    def _store_all(self, events: list[Row], now: str) -> Flow[None]:
        try:
            yield from self._store(events, now)
        except TidelogError as error:
            done = self.published + self.duplicates
            error.add_note(f"The publisher stored {counted(done, 'event')}, and then stopped.")
            raise

    def _store(self, events: list[Row], now: str) -> Flow[None]:
        try:
            stored = yield from self._publish(
                Payload.of_rows(events, self._conversation.token(), now), len(events)
            )
        except TidelogError as error:
            if error.retryable or len(events) == 1:
                raise
            # Either the batch is too large for this node, or one event is at fault.
            yield from self._store(events[: len(events) // 2], now)
            yield from self._store(events[len(events) // 2 :], now)
            return
        new, first = len(events) - len(stored.duplicates), stored.first
        last = stored.duplicates.get(len(events) - 1)
        self.cursor = str(last or (first and Cursor(first.seq + new - 1, first.epoch)))
        self.duplicates += len(stored.duplicates)
        self.published += new

    def _publish(self, payload: Payload, count: int) -> Flow[Stored]:
        conversation, attempt = self._conversation, 0
        deadline = conversation.clock() + conversation.timeout_s
        while True:
            try:
                return (yield from conversation.publish(self._channel, payload, count))
            except WriterQueueFullError:
                if not (yield from conversation.pause(attempt := attempt + 1, deadline)):
                    raise
