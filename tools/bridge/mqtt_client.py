"""paho's client for one connection, driven by the asyncio loop and not by a thread of its own."""

import asyncio
import socket
import ssl
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import paho.mqtt.client as paho
from msgspec import Struct
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from ...model.limits import MIB
from .messages import Message
from .mqtt_decoding import mend_decoders
from .system import OutageError

KEEPALIVE_S = 30
_PATIENCE_S = 10.0
_PACKETS_PER_STEP = 200
_MOST_WAITING, _MOST_WAITING_BYTES = 10_000, 32 * MIB
"""Past either, the socket is not read. Nothing else bounds what comes at QoS 0."""
_LONGEST_PAUSE_S = 5.0
"""Answers and pings come on the same socket. So after this it is read, and messages let go."""


mend_decoders()


class Welcome(NamedTuple):
    reason: ReasonCode
    has_session: bool
    properties: Properties | None


class Delivery(Struct, gc=False):
    """paho's own message holds some hundred objects, which would keep the collector busy."""

    message: Message
    packet_id: int
    qos: int

    @classmethod
    def of(cls, given: paho.MQTTMessage) -> Self:
        try:
            topic = given.topic
        except UnicodeDecodeError as error:
            topic = error.object.decode(errors="replace")
        content_type = getattr(given.properties, "ContentType", "")
        attributes = dict(getattr(given.properties, "UserProperty", ()))
        message = Message(topic, bytes(given.payload), content_type, attributes)
        return cls(message, given.mid, given.qos)


class MqttClient:
    def __init__(
        self,
        client_id: str,
        is_v5: bool,
        takes: Callable[[Delivery], bool],
        on_loss: Callable[[], None],
    ) -> None:
        """A message that `takes` returns False for is left out of `waiting`.

        `on_loss` is called when messages at QoS 0 begin to be let go.
        """
        self.paho = paho.Client(
            CallbackAPIVersion.VERSION2,
            client_id,
            clean_session=None if is_v5 else False,
            protocol=MQTTProtocolVersion.MQTTv5 if is_v5 else MQTTProtocolVersion.MQTTv311,
            reconnect_on_failure=False,
            manual_ack=True,
        )
        self.paho.max_inflight_messages = 0
        self._takes, self._on_loss, self._loop = takes, on_loss, asyncio.get_running_loop()
        self.waiting: deque[Delivery] = deque()
        self._waiting_bytes = self._packets = 0
        self._arrived = asyncio.Event()
        self._paused_at: float | None = None
        self._lets_go = self._has_lost = self._is_owed = False
        """The broker sends what was let go at QoS 1 again, but only on a new connection."""
        self._replies: dict[int, Callable[[Any], None]] = {}
        """By packet id."""
        self._fd = -1
        self._lost = asyncio.Future[str]()
        self.complaint = ""
        """What paho logged as an error before the broker's first answer."""

    async def connect(self, host: str, port: int, **options: Any) -> Welcome:
        client, welcome = self.paho, asyncio.Future[Welcome]()

        def on_log(_: object, __: object, level: int, text: str) -> None:
            if level == paho.MQTT_LOG_ERR:
                self.complaint = text

        client.on_log, client.on_message = on_log, self._on_message
        client.on_connect = lambda _, __, flags, reason, properties: welcome.set_result(
            Welcome(reason, flags.session_present, properties)
        )
        client.on_publish = client.on_subscribe = client.on_unsubscribe = self._on_reply
        await asyncio.to_thread(client.connect, host, port, KEEPALIVE_S, **options)
        if not isinstance(connected := client.socket(), socket.socket):
            raise OutageError(self.complaint or "it closed the connection")
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._fd = connected.fileno()
        client.on_socket_close = lambda *_: self._forget_socket()
        client.on_disconnect = self._on_disconnect
        client.on_socket_register_write = lambda *_: self._loop.add_writer(self._fd, self._write)
        client.on_socket_unregister_write = self._stop_writing
        self._loop.add_reader(self._fd, self._read)
        self._loop.add_writer(self._fd, self._write)
        await self._await(welcome)
        client.on_log = None
        return welcome.result()

    def on_reply(self, packet_id: int, then: Callable[[Any], None]) -> None:
        self._replies[packet_id] = then

    async def reply_to(self, request: tuple[int, int | None]) -> list[ReasonCode]:
        reply = asyncio.Future[list[ReasonCode]]()
        self.on_reply(request[1] or 0, reply.set_result)
        await self._await(reply)
        return reply.result()

    async def take(self) -> list[Delivery]:
        if self._is_owed and not self.waiting:
            raise OutageError("asking again for the messages that there was no room for")
        await self._arrived.wait()
        messages, self._waiting_bytes = list(self.waiting), 0
        self.waiting.clear()
        self._arrived.clear()
        if not self._is_owed:
            self._lets_go = self._has_lost = False
        self._resume()
        return messages

    async def watch(self) -> None:
        while not self._lost.done():
            if self._paused_at and self._loop.time() > self._paused_at + _LONGEST_PAUSE_S:
                self._lets_go = True
                self._resume()
            self.paho.loop_misc()
            await asyncio.wait([self._lost], timeout=1)
        raise OutageError(self._lost.result())

    def close(self) -> None:
        self.paho.disconnect()
        self.paho.loop_write()
        self._forget_socket()
        if connected := self.paho.socket():
            connected.close()

    async def _await(self, reply: asyncio.Future[Any]) -> None:
        either = reply, self._lost
        await asyncio.wait(either, timeout=_PATIENCE_S, return_when=asyncio.FIRST_COMPLETED)
        if not reply.done():
            raise OutageError(self._lost.result() if self._lost.done() else "it does not answer")

    def _resume(self) -> None:
        if self._paused_at and self._fd >= 0:
            self._paused_at = None
            self._loop.add_reader(self._fd, self._read)
            self._loop.call_soon(self._read)

    def _read(self) -> None:
        """paho reads a packet at a time, and TLS may hold some that the socket no longer shows."""
        for _ in range(_PACKETS_PER_STEP):
            if self._paused_at or self._fd < 0:
                return
            before = self._packets
            try:
                self.paho.loop_read()
            except Exception as error:  # Its decoders raise all kinds.
                self._lose(f"it sent what is no MQTT: {error}")
                self._forget_socket()
            connected = self.paho.socket()
            is_held_back = isinstance(connected, ssl.SSLSocket) and connected.pending()
            if self._packets == before and not is_held_back:
                return
        self._loop.call_soon(self._read)

    def _write(self) -> None:
        self.paho.loop_write()
        if self._fd >= 0 and not self.paho.want_write():
            self._stop_writing()

    def _stop_writing(self, *_: object) -> None:
        self._loop.remove_writer(self._fd)

    def _on_message(self, _: object, __: object, message: paho.MQTTMessage) -> None:
        self._packets += 1
        if self._takes(delivery := Delivery.of(message)):
            (self._let_go if self._lets_go else self._keep)(delivery)

    def _keep(self, delivery: Delivery) -> None:
        self.waiting.append(delivery)
        self._waiting_bytes += len(delivery.message.payload)
        self._arrived.set()
        if len(self.waiting) >= _MOST_WAITING or self._waiting_bytes >= _MOST_WAITING_BYTES:
            self._paused_at = self._loop.time()
            self._loop.remove_reader(self._fd)

    def _let_go(self, delivery: Delivery) -> None:
        if delivery.qos:
            self._is_owed = True
        elif not self._has_lost:
            self._has_lost = True
            self._on_loss()

    def _on_reply(self, _: object, __: object, packet_id: int, reason: Any, ___: object) -> None:
        self._packets += 1
        if then := self._replies.pop(packet_id, None):
            then(reason)

    def _on_disconnect(
        self, _: object, __: object, flags: paho.DisconnectFlags, reason: ReasonCode, ___: object
    ) -> None:
        is_told = flags.is_disconnect_packet_from_server or reason == "Keep alive timeout"
        self._lose(str(reason).lower() if is_told else "it closed the connection")

    def _lose(self, reason: str) -> None:
        if not self._lost.done():
            self._lost.set_result(reason)

    def _forget_socket(self) -> None:
        if self._fd >= 0:
            self._loop.remove_reader(self._fd)
            self._loop.remove_writer(self._fd)
            self.paho.on_socket_register_write = self.paho.on_socket_unregister_write = None
            self._fd = -1
