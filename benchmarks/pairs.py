"""An edge that dials a hub and sends it readings: two nodes, or two Mosquitto brokers.

Either pair has `join`, which brings the link up, `publish` at the edge, and `arrived` and `stored`
at the hub.
"""

import select
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from events import TYPE, decode, encode
from harness import running
from paho.mqtt.client import CallbackAPIVersion, Client
from systems import Server, Tidelog, program, wait_until
from wire import Wire


class Nodes:
    def __init__(self, wire: Wire, edge: Server, hub: Server, flags: dict[str, float]) -> None:
        self.edge, self.hub, self._flags = edge, hub, flags
        self._address = wire.route(hub.process.address)
        self._source, self._sink = edge.client(), hub.client()
        self.publish = self._source.publish_one
        self.arrived, self.stored = self._sink.count, self._sink.stored

    def dial(self) -> None:
        self.edge.process.add_peer("hub", self.hub.process.key, self._address, **self._flags)

    def join(self) -> None:
        self.hub.process.add_peer("edge", self.edge.process.key)
        self.dial()
        wait_until(lambda: is_level(self._source), "the link")


def is_level(client) -> bool:
    """Whether a node and its peers lack nothing. Unlike `sync`, asking costs the link no bytes."""
    peers = client.bus.status()["peers"]
    return bool(peers) and all(peer["behind"] == peer["unsent"] == 0 for peer in peers)


@contextmanager
def nodes(wire: Wire, **flags: float) -> Iterator[Nodes]:
    with running(Tidelog) as edge, running(Tidelog, listen="127.0.0.1:0") as hub:
        yield Nodes(wire, edge, hub, flags)


class Mosquitto(Server):
    """It drops nothing, and has no limit on what is in flight, so that packets can be full."""

    def start(self, *lines: str) -> None:
        self.socket = self.folder / "socket"
        common = "user root", "allow_anonymous true", f"listener 0 {self.socket}"
        unlimited = "max_queued_messages 0", "max_inflight_messages 0"
        config = self.folder / "mosquitto.conf"
        config.write_text("\n".join([*common, *unlimited, *lines, ""]))
        command = [program("mosquitto"), "-c", config]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL, process_group=0)
        wait_until(lambda: self.process.poll() is not None or self.socket.exists(), "Mosquitto")
        assert self.process.poll() is None, "mosquitto did not start"

    def client(self) -> Client:
        client = Client(CallbackAPIVersion.VERSION2, transport="unix")
        client.connect(str(self.socket), keepalive=0)
        drive(client, client.is_connected)
        return client


def drive(client: Client, is_done: Callable[[], bool]) -> None:
    """paho's own loop wakes itself through TCP on loopback, which would count as the link's."""
    while not is_done() and (own := client.socket()):
        select.select([own], [own] if client.want_write() else [], [])
        client.loop_read()
        client.loop_write()


class Bridge:
    """QoS 1 with no TLS and no notifications. The topic is only the type and the subject."""

    def __init__(self, wire: Wire, edge: Mosquitto, hub: Mosquitto, ping: float) -> None:
        self._edge, self._hub, self._messages = edge, hub, []
        edge.start(
            "persistence true",
            f"persistence_location {edge.folder}",
            "connection hub",
            f"address {wire.route(f'127.0.0.1:{hub.port}')}",
            f"topic {TYPE}/# out 1",
            "remote_clientid edge",
            "cleansession false",
            "notifications false",
            f"keepalive_interval {ping:.0f}",
            "restart_timeout 1",
        )
        self._source = edge.client()

    def join(self) -> None:
        """The edge is held until the subscriber is there, or the hub would drop what came first."""
        self._edge.process.send_signal(signal.SIGSTOP)
        self._hub.start(f"listener {self._hub.port} 127.0.0.1")
        sink, granted = self._hub.client(), []
        sink.on_message = lambda _, __, message: self._messages.append(message)
        sink.on_subscribe = lambda *answer: granted.append(answer)
        sink.subscribe(f"{TYPE}/#", qos=1)
        drive(sink, lambda: bool(granted))
        threading.Thread(target=drive, args=(sink, lambda: False), daemon=True).start()
        self._edge.process.send_signal(signal.SIGCONT)

    def publish(self, value: dict, about: str) -> None:
        sent = self._source.publish(f"{TYPE}/{about}", encode(value), qos=1)
        drive(self._source, sent.is_published)

    def saved_bytes(self) -> int:
        """What waits at the edge, once it is told to save it. It renames the file when done."""
        saved = self._edge.folder / "mosquitto.db"
        self._edge.process.send_signal(signal.SIGUSR1)
        wait_until(saved.exists, "Mosquitto's file")
        return saved.stat().st_size

    def arrived(self) -> int:
        return len(self._messages)

    def stored(self) -> Iterator[tuple]:
        for message in self._messages:
            assert message.qos == 1
            yield *message.topic.split("/"), decode(message.payload)


@contextmanager
def bridge(wire: Wire, ping: float = 60) -> Iterator[Bridge]:
    # Not in the checkout, because a socket's path must be short.
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        edge, hub = (Mosquitto(Path(folder, name)) for name in ("edge", "hub"))
        for broker in (edge, hub):
            stack.callback(broker.kill)
        yield Bridge(wire, edge, hub, ping)
