"""`tidelog bridge nats`: forwards channels to JetStream, in order, as CloudEvents.

The consumer moves only past events that JetStream has acknowledged. After any failure the bridge
sends everything since then again, on a new connection, and `Nats-Msg-Id` lets JetStream drop what
it already has. One connection keeps its order and can only lose a tail, so order holds.
"""

import asyncio
import signal
import ssl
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
from ..transport.directory import NodeDirectory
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


def run_bridge(directory: NodeDirectory, options: Options) -> None:
    if not is_name(options.prefix) or "" in options.prefix.split("."):
        raise InvalidConfigError(f"prefix: {options.prefix!r} cannot start a NATS subject.")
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
        self._limits: dict[str, int] = {}
        """For each subject in use, the largest message that will be taken."""
        self._unsent: list[Event] = []
        self._reported: Exception | None = None
        self._closed = asyncio.Event()
        self._state = ""

    async def run(self, directory: NodeDirectory) -> None:
        task, options = asyncio.current_task(), self._options
        assert task
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        async with (
            connect_async(directory.path) as bus,
            bus.subscribe(options.channel, consumer=options.consumer, raw=True) as events,
        ):
            while True:
                try:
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
        self._announce(f"waiting for {self._place}: {error or type(error).__name__}")

    def _announce(self, state: str) -> None:
        if state != self._state:
            self._state = state
            say(state)

    async def _connect_and_forward(self, events: AsyncSubscription) -> None:
        async def on_error(error: Exception) -> None:
            self._reported = error

        async def on_closed() -> None:
            closed.set()

        self._limits, self._reported, self._closed = {}, None, (closed := asyncio.Event())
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
        options, committed = self._options, None
        while not client.is_closed:
            self._announce(f"forwarding {options.channel} to {self._place}")
            self._unsent = self._unsent or (await events.poll(_PAGE_EVENTS, 1.0)).events
            while self._unsent:
                sent = await self._send(client, self._unsent)
                await events.commit(committed := self._unsent[sent - 1].cursor)
                del self._unsent[:sent]
            if events.cursor != committed:
                await events.commit(committed := events.cursor)

    async def _send(self, client: Client, events: list[Event]) -> int:
        """Returns how many JetStream has acknowledged: all, up to one that cannot be sent."""
        stream = client.jetstream()
        acknowledgements: list[asyncio.Future[Any]] = []
        try:
            for event in events:
                subject, body = _subject(self._options.prefix, event), to_json(event)
                try:
                    await self._check(client, subject, event, len(body) + _HEADER_BYTES)
                except TidelogError:
                    if not acknowledgements:
                        raise
                    break
                headers = {
                    "Content-Type": "application/cloudevents+json",
                    "Nats-Msg-Id": _id(event),
                }
                acknowledgements.append(await stream.publish_async(subject, body, headers=headers))
            async with asyncio.timeout(_ACK_TIMEOUT_S):
                for acknowledgement in acknowledgements:
                    while not acknowledgement.done():
                        if self._closed.is_set():
                            raise nats.errors.ConnectionClosedError
                        await asyncio.wait([acknowledgement], timeout=0.1)
                    acknowledgement.result()
        finally:
            for acknowledgement in acknowledgements:
                if not acknowledgement.cancel():
                    acknowledgement.exception()  # Only the first failure is of interest.
        return len(acknowledgements)

    async def _check(self, client: Client, subject: str, event: Event, size: int) -> None:
        """What would be refused is not sent, or later events would overtake it."""
        if subject not in self._limits:
            self._limits[subject] = await self._limit(client, subject)
        if size > self._limits[subject]:
            raise TooLargeError(
                f"event {event.id} on {event.channel} is {size:,} bytes, and {self._place} takes "
                f"{self._limits[subject]:,}. Raise max_payload or max_msg_size, or skip "
                f"it: tidelog consumer reset {self._options.consumer} --after {event.cursor}"
            )

    async def _limit(self, client: Client, subject: str) -> int:
        manager = client.jsm()
        for _ in range(_STREAM_LOOKUPS):
            try:
                info = await manager.stream_info(await manager.find_stream_name_by_subject(subject))
            except (nats.js.errors.NotFoundError, nats.js.errors.ServiceUnavailableError):
                await asyncio.sleep(_RETRY_S)
                continue
            own = info.config.max_msg_size or -1
            return min(own, client.max_payload) if own > 0 else client.max_payload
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
