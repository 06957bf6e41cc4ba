"""`tidelog bridge nats`: the adapter for JetStream.

Outbound, `Nats-Msg-Id` lets JetStream drop what is sent again. One connection keeps its order and
can only lose a tail, so order holds unless the server refuses one message and takes the next. What
it may refuse is therefore never pipelined.
"""

import asyncio
import logging
import re
import ssl
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from hashlib import blake2b
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
import nats.errors
import nats.js.errors
from msgspec import Struct
from nats.aio.msg import Msg
from nats.js.api import DiscardPolicy, StreamConfig

from ...model.cloudevents import STRUCTURED, to_json
from ...model.errors import ForbiddenError, InvalidConfigError, TooLargeError
from ...model.event import Event
from ...model.filter import is_name
from ...transport.directory.layout import NodeDirectory
from .member import Member
from .nats_client import FAILURES, PATIENCE_S, NatsClient, outage
from .nats_pull import VIA_HEADER, Puller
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
_HEADER_BYTES = 128
_WINDOW = 500
_STREAM_IS_FULL = 10077
_STREAM_LOOKUPS = 6
"""A server that has just started may not have its streams back yet."""
_TLS_FAILURES = (
    ssl.SSLError,
    nats.errors.SecureConnRequiredError,
    nats.errors.SecureConnWantedError,
)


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
        client = await self._dial(self._server)
        try:
            self._has_connected = True
            self._learn_of_others(client)
            connection = _Connection(self, client)
            with client.translating():
                await connection.open()
            yield connection
        finally:
            with suppress(*FAILURES):
                await asyncio.wait_for(client.close(), 1)

    async def _dial(self, server: Server) -> NatsClient:
        try:
            return await self._log_in(server, decodes=True)
        except ForbiddenError:  # Release 1 took a `%` in a password as it stood.
            if not server.may_be_encoded:
                raise
            return await self._log_in(server, decodes=False)

    async def _log_in(self, server: Server, decodes: bool) -> NatsClient:
        user, password = server.login(decodes)
        password = self._password if password is None else password
        has_both = user is not None and password is not None
        login = {"user": user, "password": password} if has_both else {"token": user or password}
        # A server names the others by their addresses, which a certificate seldom has.
        name = None if server in self._given else self._given[0].host
        client = NatsClient(server, self.domain)
        try:
            await client.connect(tls_hostname=name, **login, **self._options)
        except FAILURES as error:
            cause = client.reported or error
            if isinstance(cause, _TLS_FAILURES) and not self._has_connected:
                raise tls_failure(server, cause) from None
            raise client.translate(cause) from None
        return client

    def _learn_of_others(self, client: NatsClient) -> None:
        known = {(own.host, own.port) for own in self._servers}
        for other in client.nats.discovered_servers:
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


class _Receipt(Struct):
    stream: str = ""
    error: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if not (self.stream or self.error):
            raise ValueError("it is not from JetStream")


class _Connection:
    window = _WINDOW

    def __init__(self, system: _Nats, client: NatsClient) -> None:
        self._system, self._client, self._server = system, client, client.server
        self.watch = client.watch
        self.sources: list[Puller] = []
        self._streams: dict[str, StreamConfig] = {}
        """By subject."""
        self._inbox, self._numbers = client.nats.new_inbox(), count()
        self._answers: dict[str, asyncio.Future[Answer]] = {}
        """By the subject that each will come on."""

    async def open(self) -> None:
        if self._system.routes.outward:
            await self._client.nats.subscribe(f"{self._inbox}.*", cb=self._on_reply)
        for filter in self._system.routes.subscriptions():
            for stream in await self._streams_for(filter, filter):
                self.sources.append(Puller(self._client, self._system.member, stream, filter))
                await self.sources[-1].open()

    async def _streams_for(self, subject: str, remedy: str) -> list[str]:
        """Only an answer says that there is none. Without a quorum, no answer comes."""
        api, question = self._client.api, msgspec.json.encode({"subject": subject})
        for _ in range(_STREAM_LOOKUPS):
            reply = await self._client.nats.request(f"{api}.STREAM.NAMES", question, PATIENCE_S)
            names = msgspec.json.decode(reply.data, type=_Names)
            if names.error:
                raise outage(names.error.get("err_code"), names.error.get("description"))
            if names.streams:
                self._system.has_found_streams = True
                return names.streams
            await asyncio.sleep(0.5)
        problem = (
            f"no JetStream stream on {self._server} takes the subject {subject}. "
            f"Create one with the subjects {remedy}, or name its domain with --domain."
        )
        raise (OutageError if self._system.has_found_streams else InvalidConfigError)(problem)

    async def send(self, event: Event, route: str) -> asyncio.Future[Answer]:
        # NATS allows no empty part in a subject.
        subject = ".".join([route, *(part or "_" for part in str(event.channel).split("."))])
        body, headers = (
            to_json(event),
            {"Content-Type": STRUCTURED, "Nats-Msg-Id": _id(event, route)},
        )
        if self._system.routes.inward:
            headers[VIA_HEADER] = self._system.member.identity
        answer, reply = asyncio.Future[Answer](), f"{self._inbox}.{next(self._numbers)}"
        with self._client.translating():
            stream = self._streams.get(subject) or await self._look_up(subject, route)
            self._check_size(event, len(body) + _HEADER_BYTES * (len(headers) - 1), stream)
            self._answers[reply] = answer
            await self._client.nats.publish(subject, body, reply, headers)
            if stream.discard == DiscardPolicy.NEW and (
                refusal := await asyncio.wait_for(asyncio.shield(answer), 2 * PATIENCE_S)
            ):
                raise refusal
        return answer

    async def _on_reply(self, reply: Msg) -> None:
        """nats-py's `publish_async` makes a refusal an error of the whole connection."""
        with suppress(msgspec.DecodeError, UnicodeError):  # A plain subscriber may reply too.
            if answer := self._answers.get(reply.subject):
                answer.set_result(self._answer(reply))
                del self._answers[reply.subject]

    def _answer(self, reply: Msg) -> Answer:
        if (reply.headers or {}).get("Status") == "503":
            return self._client.translate(nats.errors.NoRespondersError())
        receipt = msgspec.json.decode(reply.data, type=_Receipt)
        if receipt.error is None:
            return None
        refusal = f"{self._server} refuses an event: {receipt.error.get('description')}"
        if (code := receipt.error.get("err_code")) != _STREAM_IS_FULL:
            return outage(code, refusal)
        self._streams.clear()  # Whoever makes room may change their settings.
        return RefusedError(refusal)

    async def _look_up(self, subject: str, prefix: str) -> StreamConfig:
        name, *_ = await self._streams_for(subject, f"{prefix}.>")
        stream = self._streams[subject] = (await self._client.jetstream.stream_info(name)).config
        if stream.no_ack:
            raise InvalidConfigError(
                f"the stream {name} has no_ack, so it never says that it has an event. "
                "Turn that off, or use another --prefix."
            )
        return stream

    def _check_size(self, event: Event, size: int, stream: StreamConfig) -> None:
        own = stream.max_msg_size or -1
        largest = (
            min(own, self._client.nats.max_payload) if own > 0 else self._client.nats.max_payload
        )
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
