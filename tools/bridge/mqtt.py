"""`tidelog bridge mqtt`: the adapter for an MQTT broker.

The broker keeps a session for the bridge, and in it every QoS 1 message until that is acknowledged.
QoS 2 would be less safe, since paho confirms it while the message is only in memory.
"""

import asyncio
import re
import ssl
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import quote

import msgspec
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from ...model.cloudevents import attributes_of, body_of
from ...model.conformance import as_string
from ...model.errors import ForbiddenError, InvalidConfigError, UnsupportedError
from ...model.event import PLACEMENT, Event
from ...model.expiry import EXPIRY, expires_at, has_expired
from ...transport.directory.layout import NodeDirectory
from ..common.terminal import say
from .member import Member
from .messages import VIA, Message
from .mqtt_client import Delivery, MqttClient, Welcome
from .mqtt_session import Session
from .reporting import Reporter
from .routes import Routes, Syntax
from .run import run_bridge
from .servers import Security, Server, parse_servers, tls_failure
from .system import Answer, OutageError, RefusedError, UnsendableError

SYNTAX = Syntax(
    "/",
    "+",
    "#",
    True,
    ("$",),
    re.compile(r"(?!\$share/|$)((\+|[^/+#]*)/)*(\+|#|[^/+#]*)"),
    "site/+/alarm=alarms.{1}",
)
_PORTS = {"mqtt": 1883, "mqtts": 8883}
_DROPPED = "$SYS/broker/publish/messages/dropped"
_FOR_EVER = 0xFFFFFFFF
_RECEIVE_MOST, _SEND_MOST, _SEND_MOST_V3 = 1000, 100, 10
_MOST_LEVELS, _MOST_TEXT_BYTES = 200, 65_535
_REFUSED_LOGIN = ("Not authorized", "Bad user name or password", "Banned")
_NEVER_ACCEPTED = ("Topic name invalid", "Payload format invalid", "Packet too large")


def bridge_mqtt(
    directory: NodeDirectory,
    url: str,
    consumer: str,
    ins: Sequence[str],
    outs: Sequence[str],
    client_id: str | None,
    protocol: str | None,
    **security: str | None,
) -> None:
    member = Member.of(directory, consumer)
    _check_text("the client id or a route", client_id, *ins, *outs)
    routes, reporter = Routes.parse(SYNTAX, ins, map(_parse_out, outs)), Reporter(member, "mqtt")
    server, *others = parse_servers(url, _PORTS)
    if others or server.path:
        raise InvalidConfigError("the URL should name one broker and no topic: mqtt://HOST:1883.")
    system = _Mqtt(member, routes, reporter, server, Security(**security))
    system.client_id, system.protocol = client_id or member.identity, protocol
    run_bridge(member, system, reporter)


def _check_text(what: str, *texts: str | None) -> None:
    with suppress(UnicodeError):
        if all(len(own.encode()) <= _MOST_TEXT_BYTES for own in texts if own):
            return
    raise InvalidConfigError(f"{what} is not UTF-8, or is over {_MOST_TEXT_BYTES:,} bytes.")


def _parse_out(text: str) -> tuple[str, str]:
    pattern, _, topic = text.partition("=")
    if not topic or topic != _topic(topic, None) or topic.startswith("$"):
        raise InvalidConfigError(
            f"out: {text!r:.220} does not end with a topic, which has no '+' or '#'. "
            "Write it like 'commands=site/commands'."
        )
    return pattern, topic


def _text(text: str) -> str:
    """A broker hangs up on what CloudEvents forbids too, and some clients on a U+FEFF."""
    return as_string(text).replace("\ufeff", quote("\ufeff"))


def _topic(route: str, subject: str | None) -> str:
    topic = _text(f"{route}/{subject}" if subject else route)
    *levels, last = topic.replace("+", "%2B").replace("#", "%23").split("/", _MOST_LEVELS - 1)
    return "/".join([*levels, last.replace("/", "%2F")])


class _Mqtt:
    has_one_pattern = stops_at_a_gap = False
    client_id: str
    protocol: str | None
    """None is 5, until the broker refuses that."""

    def __init__(
        self, member: Member, routes: Routes, reporter: Reporter, server: Server, security: Security
    ) -> None:
        self.routes, self.address, self._server = routes, str(server), server
        self.identity, self.session = member.identity, Session(member, reporter)
        self._tls, self._has_connected = security.tls(server.scheme == "mqtts"), False
        self._password = server.password or security.password()
        if self._password and not server.user:
            raise InvalidConfigError("a password needs a user, as in mqtt://USER@HOST.")
        _check_text("the user or password", server.user, self._password)
        self._decodes = True

    @asynccontextmanager
    async def connect(self) -> AsyncIterator["_Connection"]:
        if self.protocol == "3.1.1":
            self._refuse_echoes()
        connection = _Connection(self, self.protocol != "3.1.1")
        try:
            await connection.begin(await self._log_in(connection))
            yield connection
        finally:
            await connection.close()

    def _refuse_echoes(self) -> None:
        for filter, _ in self.routes.inward:
            for _, topic in self.routes.outward:
                if SYNTAX.union(filter, f"{topic}/#"):
                    raise InvalidConfigError(
                        f"--in {filter} would take back what --out sends to {topic}, and with MQTT "
                        "3.1.1 nothing tells that from a device's message. Use topics apart."
                    )

    async def _log_in(self, connection: "_Connection") -> Welcome:
        client, server, options = connection.client, self._server, dict[str, Any]()
        if server.user:
            user, password = server.login(self._decodes)
            client.paho.username_pw_set(user, password or self._password)
        if self._tls:
            client.paho.tls_set_context(self._tls)
        if connection.is_v5:
            asked = {"SessionExpiryInterval": _FOR_EVER, "ReceiveMaximum": _RECEIVE_MOST}
            options = {"clean_start": False, "properties": _properties(PacketTypes.CONNECT, asked)}
        try:
            welcome = await client.connect(server.host, server.port, **options)
        except (OSError, OutageError) as error:
            raise self._explain(error, client.complaint) from None
        if welcome.reason == "Unsupported protocol version":
            if self.protocol:
                raise UnsupportedError(f"{server} lacks MQTT {self.protocol}. See --protocol.")
            say(f"warning: {server} lacks MQTT 5, so events leave without their attributes")
            self.protocol = "3.1.1"
            raise OutageError("trying MQTT 3.1.1")
        if str(welcome.reason) in _REFUSED_LOGIN:
            if self._decodes and server.may_be_encoded and not self._has_connected:
                self._decodes = False
                raise OutageError("trying the login without percent-decoding it")
            raise ForbiddenError(f"{server} refused the login: {str(welcome.reason).lower()}.")
        if welcome.reason.is_failure:
            raise OutageError(str(welcome.reason).lower())
        self._has_connected = True
        return welcome

    def _explain(self, error: Exception, complaint: str) -> Exception:
        if self._has_connected:
            return OutageError(error)
        if isinstance(error, ssl.SSLError) or "[SSL" in complaint:
            return tls_failure(self._server, complaint or error)
        if isinstance(error, OutageError | ConnectionResetError):
            lacking = "a client certificate" if self._tls else "TLS"
            return OutageError(f"{error}. Check whether it wants {lacking}, or --protocol 3.1.1")
        return OutageError(error)


def _properties(packet: int, values: Mapping[str, object]) -> Properties:
    properties = Properties(packet)  # type: ignore[no-untyped-call]
    for name, value in values.items():
        setattr(properties, name, value)
    return properties


class _Connection:
    def __init__(self, system: _Mqtt, is_v5: bool) -> None:
        self._system, self.is_v5, self._is_open = system, is_v5, False
        self.client = MqttClient(system.client_id, is_v5, self._takes, system.session.on_overflow)
        self.sources, self.watch = [self], self.client.watch
        self.window, self._largest_packet = _SEND_MOST_V3, 1 << 28
        self._handed_out: list[Delivery] = []

    async def begin(self, welcome: Welcome) -> None:
        limits, address = welcome.properties, self._system.address
        if getattr(limits, "MaximumQoS", 1) < 1:
            raise UnsupportedError(f"{address} lacks QoS 1, so it cannot confirm a message.")
        if self.is_v5:
            self.window = min(_SEND_MOST, getattr(limits, "ReceiveMaximum", _SEND_MOST))
        self._largest_packet = getattr(limits, "MaximumPacketSize", self._largest_packet)
        self._is_open = True
        had = self._system.session.resume(welcome.has_session)
        wanted = self._system.routes.subscriptions()
        # With 3.1.1, subscribing again would bring the retained messages again.
        for filter in wanted if self.is_v5 else sorted({*wanted} - {*had}):
            await self._subscribe(filter)
        if unwanted := sorted({*had} - {*wanted}):
            await self.client.reply_to(self.client.paho.unsubscribe(unwanted))
        self._system.session.on_subscribed(wanted)
        if wanted and not self._system.routes.channels_for(_DROPPED):
            self.client.paho.subscribe(_DROPPED)

    async def _subscribe(self, filter: str) -> None:
        once = SubscribeOptions.RETAIN_SEND_IF_NEW_SUB
        how = SubscribeOptions(1, noLocal=True, retainHandling=once) if self.is_v5 else 1
        (granted,) = await self.client.reply_to(self.client.paho.subscribe((filter, how)))  # type: ignore[arg-type]
        if granted.value != 1:
            raise ForbiddenError(
                f"{self._system.address} refuses {filter} at QoS 1: {str(granted).lower()}."
            )

    async def close(self) -> None:
        if self._is_open:  # Once this is answered, the broker has read every acknowledgement.
            with suppress(OutageError, TimeoutError):
                unsubscribing = self.client.paho.unsubscribe("tidelog/leaving")
                await asyncio.wait_for(self.client.reply_to(unsubscribing), 1)
        self.client.close()

    # Inbound

    @property
    def backlog(self) -> int:
        return len(self.client.waiting)

    def _takes(self, delivery: Delivery) -> bool:
        if delivery.message.topic != _DROPPED:
            return True
        if self._is_open and (count := delivery.message.payload).isdigit():
            self._system.session.on_dropped(int(count[:18]))
        return bool(delivery.qos or self._system.routes.channels_for(_DROPPED))

    async def receive(self) -> list[Message]:
        self._handed_out = await self.client.take()
        return [own.message for own in self._handed_out]

    async def acknowledge(self) -> None:
        for delivery in self._handed_out:
            self.client.paho.ack(delivery.packet_id, delivery.qos)

    # Outbound

    async def send(self, event: Event, route: str) -> asyncio.Future[Answer]:
        if has_expired(event, time.time()):
            raise UnsendableError(f"it expired at {event.extensions[EXPIRY]}, before it was sent.")
        topic, (content_type, payload) = _topic(route, event.subject), body_of(event)
        properties = self._describe(event, content_type, topic) if self.is_v5 else None
        size = len(topic.encode()) + len(payload) + 9
        size += len(properties.pack()) if properties else 0  # type: ignore[no-untyped-call]
        if size > self._largest_packet or len(topic.encode()) > _MOST_TEXT_BYTES:
            raise UnsendableError(
                f"it is {size:,} bytes, and the broker takes {self._largest_packet:,}."
            )
        answer = asyncio.Future[Answer]()
        sent = self.client.paho.publish(topic, payload, 1, properties=properties)
        self.client.on_reply(sent.mid, lambda reason: answer.set_result(_answer(topic, reason)))
        return answer

    def _describe(self, event: Event, content_type: str, topic: str) -> Properties:
        attributes = attributes_of(event)
        for name in ("datacontenttype", *PLACEMENT):
            attributes.pop(name, None)
        if self._system.routes.channels_for(topic):  # Not every broker honours `noLocal`.
            attributes[VIA] = self._system.identity
        pairs = [
            (name, _text(own) if isinstance(own, str) else msgspec.json.encode(own).decode())
            for name, own in attributes.items()
        ]
        if any(len(own.encode()) > _MOST_TEXT_BYTES for _, own in pairs):
            raise UnsendableError(f"an attribute is over MQTT's {_MOST_TEXT_BYTES:,} bytes.")
        values: dict[str, object] = {"UserProperty": pairs, "ContentType": _text(content_type)}
        if (expiry := expires_at(event)) is not None:  # The broker may keep it for a device.
            values["MessageExpiryInterval"] = min(max(int(expiry - time.time()), 1), _FOR_EVER)
        return _properties(PacketTypes.PUBLISH, values)


def _answer(topic: str, reason: ReasonCode) -> Answer:
    if not reason.is_failure:
        return None
    refusal = f"the broker refuses a message to {topic:.200}: {str(reason).lower()}"
    return UnsendableError(refusal) if str(reason) in _NEVER_ACCEPTED else RefusedError(refusal)
