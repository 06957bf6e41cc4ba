"""`tidelog bridge nats`: the adapter for JetStream.

Outbound, `Nats-Msg-Id` lets JetStream drop what is sent again. One connection keeps its order and
can only lose a tail, so order holds unless the server refuses one message and takes the next. What
it may refuse is therefore never pipelined.

Inbound, a plain message's id comes from its place in its stream, so the node drops a redelivery.
"""

import asyncio
import logging
import re
import ssl
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote

import msgspec
import nats.errors
import nats.js.errors
from msgspec import Struct
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js import JetStreamContext
from nats.js.api import AckPolicy, ConsumerConfig, DiscardPolicy, StreamConfig

from ...model.cloudevents import STRUCTURED, to_json
from ...model.errors import ForbiddenError, InvalidConfigError, TooLargeError
from ...model.event import Event
from ...model.filter import is_name
from ...model.units import format_time
from ...transport.directory.layout import NodeDirectory
from .member import Member
from .messages import VIA, Message
from .reporting import Reporter
from .routes import Routes, Syntax
from .run import run_bridge
from .servers import Security, Server, parse_servers, tls_failure
from .system import Answer, OutageError, RefusedError

SYNTAX = Syntax(
    ".", "*", ">", False, (), re.compile(r"((\*|[^.*> ]+)\.)*(\*|>|[^.*> ]+)"), "cmd.*=commands.{1}"
)
_PORTS = {"nats": 4222, "tls": 4222, "ws": 80, "wss": 443}
_DEFAULT_PREFIX = "tidelog"
_VIA_HEADER = "Tidelog-Bridge"
_HEADER_BYTES = 128
_WINDOW, _PULLED = 500, 200
_PATIENCE_S = 5.0
_STREAM_LOOKUPS = 6
"""A server that has just started may not have its streams back yet."""
_TLS_FAILURES = (
    ssl.SSLError,
    nats.errors.SecureConnRequiredError,
    nats.errors.SecureConnWantedError,
)
_FAILURES = (OSError, TimeoutError, nats.errors.Error)
_NO_ANSWER = (nats.errors.NoRespondersError, nats.js.errors.NoStreamResponseError, TimeoutError)


def bridge_nats(
    directory: NodeDirectory,
    url: str,
    consumer: str,
    channel: str | None,
    ins: Sequence[str],
    prefix: str,
    domain: str | None,
    creds: str | None,
    **security: str | None,
) -> None:
    member = Member.of(directory, consumer)
    if not is_name(prefix) or "" in prefix.split("."):
        raise InvalidConfigError(f"prefix: {prefix!r:.220} cannot start a NATS subject.")
    if domain is not None and not re.fullmatch(r"[^.*>\s]+", domain):
        raise InvalidConfigError(f"domain: {domain!r:.220} cannot name a JetStream domain.")
    routes = Routes.parse(SYNTAX, ins, [] if channel is None else [(channel, prefix)])
    logging.getLogger("asyncio").setLevel(logging.ERROR)  # It warns of how nats-py ends TLS.
    system = _Nats(member, routes, parse_servers(url, _PORTS), domain, creds, Security(**security))
    run_bridge(member, system, Reporter(member, "nats"))


class _Nats:
    has_one_pattern = stops_at_a_gap = True

    def __init__(
        self,
        member: Member,
        routes: Routes,
        servers: list[Server],
        domain: str | None,
        creds: str | None,
        security: Security,
    ) -> None:
        self.member, self.routes, self.domain = member, routes, domain
        self.has_found_streams = False
        """Until then, a missing stream is a mistake and not an outage."""
        login = next((own for own in servers if own.user), servers[0])
        self._given = [
            own if own.user else replace(own, user=login.user, password=login.password)
            for own in servers
        ]
        self._servers, self._server = deque(self._given), self._given[0]
        self._password, self._has_connected = security.password(), False
        self._options: dict[str, Any] = {
            "tls": security.tls(any(own.scheme in ("tls", "wss") for own in servers)),
            "user_credentials": creds and _checked(creds),
        }

    @property
    def address(self) -> str:
        return str(self._server)

    @asynccontextmanager
    async def connect(self) -> AsyncIterator["_Connection"]:
        """Each time it tries the next of the servers that were given, or that one has named."""
        self._server = self._servers[0]
        self._servers.rotate(-1)
        connection = await self._dial(self._server)
        try:
            self._has_connected = True
            self._learn_of_others(connection.client)
            with connection.translating():
                await connection.open_sources()
            yield connection
        finally:
            with suppress(*_FAILURES):
                await asyncio.wait_for(connection.close(), 1)

    async def _dial(self, server: Server) -> "_Connection":
        try:
            return await self._log_in(server, decodes=True)
        except ForbiddenError:  # Release 1 took a `%` in a password as it stood.
            if "%" not in f"{server.user}{server.password}":
                raise
            return await self._log_in(server, decodes=False)

    async def _log_in(self, server: Server, decodes: bool) -> "_Connection":
        user, password = (
            unquote(own) if own and decodes else own for own in (server.user, server.password)
        )
        password = self._password if password is None else password
        has_both = user is not None and password is not None
        login = {"user": user, "password": password} if has_both else {"token": user or password}
        # A server names the others by their addresses, which a certificate seldom has.
        name = None if server in self._given else self._given[0].host
        connection = _Connection(self, server)
        try:
            await connection.dial(tls_hostname=name, **login, **self._options)
        except _FAILURES as error:
            cause = connection.reported or error
            if isinstance(cause, _TLS_FAILURES) and not self._has_connected:
                raise tls_failure(server, cause) from None
            raise connection.translate(cause) from None
        return connection

    def _learn_of_others(self, client: Client) -> None:
        known = {(own.host, own.port) for own in self._servers}
        for other in client.discovered_servers:
            if other.hostname and other.port and (other.hostname, other.port) not in known:
                self._servers.append(replace(self._server, host=other.hostname, port=other.port))


def _checked(creds: str) -> str:
    try:
        if b"NKEY SEED" in Path(creds).read_bytes():
            return creds
    except OSError as error:
        raise InvalidConfigError(f"creds: cannot read {creds}: {error.strerror}.") from None
    raise InvalidConfigError(f"creds: {creds} is not a NATS credentials file.")


class _Names(Struct):
    streams: list[str] | None = None
    error: dict[str, Any] | None = None


class _Connection:
    window = _WINDOW

    def __init__(self, system: _Nats, server: Server) -> None:
        self._system, self._server, self.client = system, server, Client()
        self.sources: list[_Puller] = []
        self.reported: Exception | None = None
        """The client hands a refusal to its error callback, and not to whoever waits."""
        self._failed = asyncio.Event()
        self._streams: dict[str, StreamConfig] = {}
        """By subject."""

    async def dial(self, **options: Any) -> None:
        async def on_error(error: Exception) -> None:
            self.reported = error
            self._failed.set()

        async def on_closed() -> None:
            self._failed.set()

        await self.client.connect(
            str(self._server),
            name="tidelog bridge",
            allow_reconnect=False,  # The client's own buffer could put a resend out of order.
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
            ping_interval=20,
            error_cb=on_error,
            closed_cb=on_closed,
            **options,
        )
        self.reported = None
        self._failed.clear()
        self.jetstream = self.client.jetstream(domain=self._system.domain, timeout=_PATIENCE_S)

    async def close(self) -> None:
        if not self._failed.is_set():
            await self.client.flush()
        await self.client.close()

    async def watch(self) -> None:
        await self._failed.wait()
        raise self.translate(self.client.last_error or nats.errors.ConnectionClosedError())

    def translate(self, error: BaseException) -> Exception:
        error = self.reported or error
        if "violation" in str(error).lower():
            return ForbiddenError(
                f"{self._server} refused the credentials or the subject: {error}."
            )
        if isinstance(error, _NO_ANSWER) and self.client.is_connected:
            return OutageError(
                "JetStream does not answer. It may lack a quorum, be turned off, "
                "or have another --domain"
            )
        return OutageError(str(error) or type(error).__name__)

    @contextmanager
    def translating(self) -> Iterator[None]:
        try:
            yield
        except _FAILURES as error:
            raise self.translate(error) from None

    async def _streams_for(self, subject: str, remedy: str) -> list[str]:
        """Only an answer says that there is none. Without a quorum, no answer comes."""
        api = f"$JS.{self._system.domain}.API" if self._system.domain else "$JS.API"
        question = msgspec.json.encode({"subject": subject})
        for _ in range(_STREAM_LOOKUPS):
            reply = await self.client.request(f"{api}.STREAM.NAMES", question, _PATIENCE_S)
            names = msgspec.json.decode(reply.data, type=_Names)
            if names.error:
                raise OutageError(names.error.get("description"))
            if names.streams:
                self._system.has_found_streams = True
                return names.streams
            await asyncio.sleep(0.5)
        problem = (
            f"no JetStream stream on {self._server} takes the subject {subject}. "
            f"Create one with the subjects {remedy}, or name its domain with --domain."
        )
        raise (OutageError if self._system.has_found_streams else InvalidConfigError)(problem)

    async def open_sources(self) -> None:
        for filter in self._system.routes.subscriptions():
            for stream in await self._streams_for(filter, filter):
                self.sources.append(await _Puller.open(self, self._system.member, stream, filter))

    async def send(self, event: Event, route: str) -> asyncio.Future[Answer]:
        # NATS allows no empty part in a subject.
        subject = ".".join([route, *(part or "_" for part in str(event.channel).split("."))])
        body, headers = (
            to_json(event),
            {"Content-Type": STRUCTURED, "Nats-Msg-Id": _id(event, route)},
        )
        if self._system.routes.inward:
            headers[_VIA_HEADER] = self._system.member.identity
        answer = asyncio.Future[Answer]()
        with self.translating():
            stream = self._streams.get(subject) or await self._look_up(subject, route)
            self._check_size(event, len(body) + _HEADER_BYTES * (len(headers) - 1), stream)
            sent = await self.jetstream.publish_async(subject, body, headers=headers)
            sent.add_done_callback(lambda _: answer.set_result(self._answer(sent)))
            if stream.discard == DiscardPolicy.NEW and (
                refusal := await asyncio.wait_for(asyncio.shield(answer), 2 * _PATIENCE_S)
            ):
                raise refusal
        return answer

    def _answer(self, sent: asyncio.Future[Any]) -> Answer:
        error = nats.errors.ConnectionClosedError() if sent.cancelled() else sent.exception()
        if isinstance(error, nats.js.errors.APIError) and error.err_code == 10077:  # It is full.
            return RefusedError(f"{self._server} refuses an event: {error.description}")
        return self.translate(error) if error else None

    async def _look_up(self, subject: str, prefix: str) -> StreamConfig:
        name, *_ = await self._streams_for(subject, f"{prefix}.>")
        stream = self._streams[subject] = (await self.jetstream.stream_info(name)).config
        if stream.no_ack:
            raise InvalidConfigError(
                f"the stream {name} has no_ack, so it never says that it has an event. "
                "Turn that off, or use another --prefix."
            )
        return stream

    def _check_size(self, event: Event, size: int, stream: StreamConfig) -> None:
        own = stream.max_msg_size or -1
        largest = min(own, self.client.max_payload) if own > 0 else self.client.max_payload
        if size > largest:
            raise TooLargeError(
                f"event {event.id} on {event.channel} is {size:,} bytes, and {self._server} takes "
                f"{largest:,}. Raise max_payload or max_msg_size, or skip it: "
                f"tidelog consumer reset {self._system.member.name} --after {event.cursor}"
            )


def _id(event: Event, prefix: str) -> str:
    """The same on every node that holds the event, so several may bridge one channel.

    With the default prefix it is also the same as in release 1.
    """
    parts = [event.channel, event.source, event.id, event.type, event.subject, event.time]
    parts += [event.data] if prefix == _DEFAULT_PREFIX else [event.data, prefix]
    return blake2b(msgspec.json.encode(parts), digest_size=16).hexdigest()


class _Puller:
    """A durable pull consumer of one stream.

    JetStream sends newer messages while it waits to redeliver older ones. So whenever a delivery
    may have been missed, nothing is handed out until all that is unacknowledged is in hand.
    """

    def __init__(self, connection: _Connection, pull: JetStreamContext.PullSubscription) -> None:
        self._connection, self._pull = connection, pull
        self._in_hand: dict[int, Msg] = {}
        """By their sequence in the stream."""
        self._deliveries = self.backlog = 0
        self._is_in_step = True

    @classmethod
    async def open(cls, connection: _Connection, member: Member, stream: str, filter: str) -> Self:
        digest = blake2b(f"{member.identity} {filter}".encode(), digest_size=8).hexdigest()
        name, jetstream = f"{member.name.replace('.', '_')[:15]}-{digest}", connection.jetstream
        try:
            await jetstream.consumer_info(stream, name)
        except nats.js.errors.NotFoundError:
            config = ConsumerConfig(
                durable_name=name,
                filter_subject=filter,
                ack_policy=AckPolicy.EXPLICIT,
                ack_wait=_PATIENCE_S,
                max_ack_pending=_PULLED,
            )
            try:
                await jetstream.add_consumer(stream, config)
            except nats.js.errors.BadRequestError as error:
                raise InvalidConfigError(
                    f"the stream {stream} refuses a consumer of {filter}: {error.description}."
                ) from None
        return cls(connection, await jetstream.pull_subscribe_bind(name, stream))

    async def receive(self) -> list[Message]:
        with self._connection.translating():
            while not (self._in_hand and self._is_in_step):
                await self._fetch(1, _PATIENCE_S if self._is_in_step else 1.0)
                if self._in_hand and (self.backlog or not self._is_in_step):
                    await self._fetch(_PULLED, 0.5)
                if not (self._in_hand and self._is_in_step):  # This also finds a deleted consumer.
                    info = await self._pull.consumer_info()
                    self._is_in_step = len(self._in_hand) >= (info.num_ack_pending or 0)
        return [_message(self._in_hand[seq]) for seq in sorted(self._in_hand)]

    async def _fetch(self, most: int, wait_s: float) -> None:
        with suppress(TimeoutError):
            for message in await self._pull.fetch(most, wait_s):
                about = message.metadata
                self._is_in_step &= about.sequence.consumer == self._deliveries + 1
                self._deliveries, self.backlog = about.sequence.consumer, about.num_pending
                self._in_hand[about.sequence.stream] = message

    async def acknowledge(self) -> None:
        with self._connection.translating():
            for message in self._in_hand.values():
                await message.ack()
        self._in_hand = {}


def _message(message: Msg) -> Message:
    """A stream that is made anew repeats its sequence numbers, and not their times."""
    about = message.metadata
    headers = {name.lower(): value for name, value in (message.headers or {}).items()}
    attributes = {name[3:]: unquote(own) for name, own in headers.items() if name[:3] == "ce-"}
    if via := headers.get(_VIA_HEADER.lower()):
        attributes[VIA] = via
    stored_at = about.timestamp.timestamp()
    return Message(
        message.subject,
        message.data,
        headers.get("content-type") or attributes.pop("datacontenttype", ""),
        attributes,
        f"{about.sequence.stream}-{round(stored_at * 1e6)}",
        f"nats/{about.stream}",
        format_time(stored_at),
    )
