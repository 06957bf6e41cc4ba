"""`tidelog bridge nats`: forwards channels to JetStream, in order, as CloudEvents.

The consumer moves only past events that JetStream has acknowledged. After any failure the bridge
sends everything since then again, on a new connection, and `Nats-Msg-Id` lets JetStream drop what
it already has. One connection keeps its order and can only lose a tail, so order holds, unless the
server refuses one message and takes the next. What it may refuse is therefore never pipelined.
"""

import asyncio
import logging
import signal
import ssl
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Any

import msgspec
import nats
import nats.errors
import nats.js.errors
from nats.aio.client import Client
from nats.js.api import DiscardPolicy

from ..client import (
    AsyncSubscription,
    Event,
    ForbiddenError,
    InvalidConfigError,
    TidelogError,
    TooLargeError,
    connect_async,
)
from ..model.cloudevents import to_json
from ..model.filter import is_name
from ..transport.directory.layout import NodeDirectory
from .terminal import say

_PAGE_EVENTS = 500
_ACK_TIMEOUT_S = 10.0
_RETRY_S = 0.5
_STREAM_LOOKUPS = 6
"""A server that has just started may not have its streams back yet."""
_HEADER_BYTES = 128
_TLS_FAILURES = (
    ssl.SSLError,
    nats.errors.SecureConnRequiredError,
    nats.errors.SecureConnWantedError,
)
_OUTAGES = (OSError, TimeoutError, nats.errors.Error)


@dataclass(frozen=True, slots=True)
class Options:
    server: str
    channel: str
    consumer: str
    prefix: str
    creds: str | None
    tls_ca: str | None
    tls_cert: str | None
    tls_key: str | None


@dataclass(frozen=True, slots=True)
class _Stream:
    largest_message: int
    refuses_when_full: bool


def run_bridge(directory: NodeDirectory, options: Options) -> None:
    directory.require()
    if not is_name(options.prefix) or "" in options.prefix.split("."):
        raise InvalidConfigError(f"prefix: {options.prefix!r} cannot start a NATS subject.")
    logging.getLogger("asyncio").setLevel(logging.ERROR)  # It warns of how nats-py ends TLS.
    with suppress(asyncio.CancelledError):
        asyncio.run(_Bridge(options).run(directory))


def _security(options: Options) -> dict[str, Any]:
    security: dict[str, Any] = {}
    try:
        if options.creds:
            if b"NKEY SEED" not in Path(options.creds).read_bytes():
                raise InvalidConfigError(f"creds: {options.creds} is not a NATS credentials file.")
            security["user_credentials"] = options.creds
        if options.tls_ca or options.tls_cert or options.server.startswith("tls://"):
            security["tls"] = ssl.create_default_context(cafile=options.tls_ca)
        if options.tls_cert:
            security["tls"].load_cert_chain(options.tls_cert, options.tls_key)
    except OSError as error:
        raise InvalidConfigError(f"a credentials or TLS file cannot be used: {error}.") from None
    return security


class _Bridge:
    def __init__(self, options: Options) -> None:
        self._options, self._security = options, _security(options)
        self._place = options.server.rpartition("@")[2]  # Without any password.
        self._streams: dict[str, _Stream] = {}
        """By subject."""
        self._unsent: deque[Event] = deque()
        self._taken: str | None = None
        """JetStream has everything up to this cursor."""
        self._committed: str | None = None
        self._reported: Exception | None = None
        self._closed = asyncio.Event()
        self._state = ""

    async def run(self, directory: NodeDirectory) -> None:
        task, options = asyncio.current_task(), self._options
        assert task
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        events = None
        async with connect_async(directory.path) as bus:
            while True:
                try:
                    events = events or await bus.subscribe(
                        options.channel, consumer=options.consumer, raw=True
                    )
                    await self._commit(events)
                    await self._connect_and_forward(events)
                except TidelogError as error:
                    if not error.retryable:
                        raise
                    self._announce(f"waiting for the node: {error}")
                except _OUTAGES as error:
                    self._on_outage(self._reported or error)
                await asyncio.sleep(_RETRY_S)

    def _on_outage(self, error: Exception) -> None:
        if isinstance(error, _TLS_FAILURES):
            raise InvalidConfigError(
                f"TLS with {self._place} failed: {error}. Check the --tls flags."
            )
        if "violation" in str(error).lower():
            raise ForbiddenError(f"{self._place} refused the credentials or the subject: {error}.")
        if "invalid" in str(error) and "url" in str(error):
            raise InvalidConfigError("the server's URL should be like nats://HOST:4222.")
        self._announce(f"waiting for {self._place}: {str(error) or type(error).__name__}")

    def _announce(self, state: str) -> None:
        if state != self._state:
            self._state = state
            say(state)

    async def _connect_and_forward(self, events: AsyncSubscription) -> None:
        async def on_error(error: Exception) -> None:
            self._reported = error

        async def on_closed() -> None:
            closed.set()

        self._streams, self._reported, self._closed = {}, None, (closed := asyncio.Event())
        client = await nats.connect(
            self._options.server,
            name="tidelog bridge",
            allow_reconnect=False,  # The client's own buffer could put a resend out of order.
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
            error_cb=on_error,
            closed_cb=on_closed,
            **self._security,
        )
        self._reported = None
        try:
            await self._forward(client, events)
        finally:
            with suppress(*_OUTAGES):
                await asyncio.wait_for(client.close(), 1)

    async def _forward(self, client: Client, events: AsyncSubscription) -> None:
        while not client.is_closed:
            if not self._unsent:
                self._announce(f"forwarding {self._options.channel} to {self._place}")
                self._unsent += (await events.poll(_PAGE_EVENTS, 1.0)).events
            if self._unsent:
                await self._send(client)
            if not self._unsent:
                self._taken = events.cursor
            await self._commit(events)

    async def _commit(self, events: AsyncSubscription) -> None:
        if self._taken != self._committed:
            await events.commit(self._taken)
            self._committed = self._taken

    async def _send(self, client: Client) -> None:
        """Sends what is waiting, up to an event that cannot be sent."""
        jetstream = client.jetstream()
        pending: deque[asyncio.Future[Any]] = deque()
        try:
            for event in list(self._unsent):
                subject, body = _subject(self._options.prefix, event), to_json(event)
                try:
                    stream = await self._stream_for(client, subject, event, len(body))
                except TidelogError:
                    if event is self._unsent[0]:
                        raise
                    break
                headers = {
                    "Content-Type": "application/cloudevents+json",
                    "Nats-Msg-Id": _id(event),
                }
                pending.append(await jetstream.publish_async(subject, body, headers=headers))
                if stream.refuses_when_full:
                    await self._await_acknowledgements(pending)
            await self._await_acknowledgements(pending)
        finally:
            for acknowledgement in pending:
                if not acknowledgement.cancel():
                    acknowledgement.exception()  # Only the first failure is of interest.

    async def _await_acknowledgements(self, pending: deque[asyncio.Future[Any]]) -> None:
        async with asyncio.timeout(_ACK_TIMEOUT_S):
            while pending:
                while not pending[0].done():
                    # The client hands a refusal to its error callback, not to the future.
                    if self._reported or self._closed.is_set():
                        raise nats.errors.ConnectionClosedError
                    await asyncio.wait([pending[0]], timeout=0.1)
                pending.popleft().result()
                self._taken = self._unsent.popleft().cursor

    async def _stream_for(self, client: Client, subject: str, event: Event, size: int) -> _Stream:
        """Raises if the event would be refused."""
        if subject not in self._streams:
            self._streams[subject] = await self._look_up(client, subject)
        stream, size = self._streams[subject], size + _HEADER_BYTES
        if size > stream.largest_message:
            raise TooLargeError(
                f"event {event.id} on {event.channel} is {size:,} bytes, and {self._place} takes "
                f"{stream.largest_message:,}. Raise max_payload or max_msg_size, or skip "
                f"it: tidelog consumer reset {self._options.consumer} --after {event.cursor}"
            )
        return stream

    async def _look_up(self, client: Client, subject: str) -> _Stream:
        manager = client.jsm()
        for _ in range(_STREAM_LOOKUPS):
            try:
                info = await manager.stream_info(await manager.find_stream_name_by_subject(subject))
            except (nats.js.errors.NotFoundError, nats.js.errors.ServiceUnavailableError):
                await asyncio.sleep(_RETRY_S)
                continue
            own = info.config.max_msg_size or -1
            largest = min(own, client.max_payload) if own > 0 else client.max_payload
            return _Stream(largest, info.config.discard == DiscardPolicy.NEW)
        raise InvalidConfigError(
            f"no JetStream stream on {self._place} takes the subject {subject}. "
            f"Create one with the subjects {self._options.prefix}.>"
        )


def _subject(prefix: str, event: Event) -> str:
    """NATS allows no empty part in a subject."""
    return ".".join([prefix, *(part or "_" for part in str(event.channel).split("."))])


def _id(event: Event) -> str:
    """The same on every node that holds the event, so several may bridge one channel."""
    identity = event.channel, event.source, event.id, event.type, event.subject, event.time
    return blake2b(msgspec.json.encode([*identity, event.data]), digest_size=16).hexdigest()
