"""The bridge from MQTT, beside a subscriber that does nothing with its messages."""

import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from events import data, encode, subject
from harness import Result, medians, running
from paho.mqtt.client import CallbackAPIVersion, Client, MQTTv5
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from systems import Server, Tidelog, program, wait_until

MESSAGES = 50_000
_SUBSCRIBER = "subscriber"


class Broker(Server):
    def start(self) -> None:
        lines = f"listener {self.port} 127.0.0.1", "allow_anonymous true", "max_queued_messages 0"
        (config := self.folder / "conf").write_text("\n".join([*lines, "set_tcp_nodelay true\n"]))
        self.launch(program("mosquitto"), "-c", config)

    def subscriber(self) -> Client:
        """It has a lasting session, and as many messages in flight as the bridge."""
        asked = Properties(PacketTypes.CONNECT)
        asked.SessionExpiryInterval, asked.ReceiveMaximum = 3600, 1000
        client = Client(CallbackAPIVersion.VERSION2, _SUBSCRIBER, protocol=MQTTv5)
        client.connect("127.0.0.1", self.port, clean_start=False, properties=asked)
        return client

    def fill(self) -> None:
        """The messages wait in the session, so no publisher competes for the processor."""
        subscriber = self.subscriber()
        subscriber.on_subscribe = lambda *_: subscriber.disconnect()
        subscriber.subscribe("site/#", 1)
        subscriber.loop_forever()
        sensor = Client(CallbackAPIVersion.VERSION2)
        sensor.connect("127.0.0.1", self.port)
        sensor.loop_start()
        for n in range(MESSAGES):
            topic = f"site/{subject(n) if n < MESSAGES - 1 else 'last'}"
            sent = sensor.publish(topic, encode(data(n)), 1)
            if n % 10 == 9:
                sent.wait_for_publish()
        wait_until(sent.is_published, "the last message")
        sensor.disconnect()
        sensor.loop_stop()


@contextmanager
def _filled() -> Iterator[Broker]:
    with running(Broker) as broker:
        broker.fill()
        yield broker


def _bare() -> float:
    def count(*_: object) -> None:
        nonlocal left
        if not (left := left - 1):
            client.disconnect()

    with _filled() as broker:
        left, began = MESSAGES, time.perf_counter()
        client = broker.subscriber()
        client.on_message = count
        client.loop_forever()
        return MESSAGES / (time.perf_counter() - began)


def _bridged() -> float:
    with _filled() as broker, running(Tidelog) as node:
        bus = node.client().bus
        command = Path(sys.executable).with_name("tidelog"), "bridge", "mqtt"
        place = f"127.0.0.1:{broker.port}", "--client-id", _SUBSCRIBER, "--dir", node.folder
        routes = "--consumer", "site", "--in", "site/#=events"
        with subprocess.Popen([*command, *place, *routes], stderr=subprocess.PIPE) as bridge:
            try:
                assert bridge.stderr.readline().startswith(b"connected")
                began = time.perf_counter()
                while [own.subject for own in bus.read("events", last=1)] != ["site/last"]:
                    time.sleep(0.05)
                took_s = time.perf_counter() - began
            finally:
                bridge.terminate()
        assert [event.data for event in bus.read("events")] == list(map(data, range(MESSAGES)))
        return MESSAGES / took_s


def mqtt_inbound() -> Iterator[Result]:
    figures = medians({"tidelog": _bridged, "bare paho": _bare})
    yield Result("MQTT at QoS 1, bridged to disk", "events/s", figures, {"bare paho": 0.5})
