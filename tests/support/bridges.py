"""`tidelog bridge` as a process, and a device that speaks MQTT."""

import subprocess
import threading

from paho.mqtt.client import CallbackAPIVersion, Client, MQTTv5
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from support import TIDELOG, only_error, tidelog, wait_for


class Bridge:
    def __init__(self, node, system, url, *flags, name="site", program=TIDELOG, **options):
        self.node, self.name, self.process = node, name, None
        self.program, self._options = program, options
        self.command = "bridge", system, url, "--consumer", name, "--dir", node.dir, *flags
        self._log = node.dir.with_name(f"{node.name}-{id(self)}.log")

    def start(self):
        with self._log.open("w") as log:
            command = [self.program, *self.command]
            self.process = subprocess.Popen(command, stderr=log, **self._options)
        return self

    def connect(self):
        self.start().wait_until_it_says("connected to")
        return self

    def refusal(self):
        """Of a bridge that cannot start."""
        return only_error(tidelog(*self.command, status=1, **self._options))

    def last_words(self):
        """Of one that stops by itself."""
        return tidelog(*self.command, status=1).stderr.splitlines()[-1].removeprefix("error: ")

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            assert "Traceback" not in self.said(), self.said()

    def stop(self):
        self.process.terminate()
        assert self.process.wait() == 0, self.said()

    def said(self):
        return self._log.read_text()

    def wait_until_it_says(self, text, times=1, timeout=30):
        def has_said():
            is_running = self.process.poll() is None
            assert is_running or text in self.said(), self.said()
            return self.said().count(text) >= times

        wait_for(has_said, timeout)

    def status(self):
        bridges = self.node.bus.status()["bridges"]
        return next((own for own in bridges if own["name"] == self.name), {})

    def lag(self):
        """Of its consumer."""
        consumers = self.node.bus.consumers()
        return next((own["lag"] for own in consumers if own["name"] == self.name), None)


class Device:
    """It has a lasting session, and dials again by itself."""

    def __init__(self, broker, name, filter=None):
        self.received, subscribed = [], threading.Event()
        client = self.client = Client(CallbackAPIVersion.VERSION2, name, protocol=MQTTv5)
        client.reconnect_delay_set(0.1, 0.5)
        client.on_message = lambda _, __, message: self.received.append(message)
        client.on_subscribe = lambda *_: subscribed.set()
        lasting = _properties(PacketTypes.CONNECT, SessionExpiryInterval=3600)
        client.connect("127.0.0.1", broker.port, clean_start=False, properties=lasting)
        client.loop_start()
        wait_for(client.is_connected)
        if filter:
            client.subscribe(filter, 1)
            wait_for(subscribed.is_set)

    def send(self, topic, *payloads, retain=False, **properties):
        """Returns once the broker has them."""
        wait_for(self.client.is_connected)
        described = _properties(PacketTypes.PUBLISH, **properties)
        sent = [self.client.publish(topic, own, 1, retain, described) for own in payloads]
        wait_for(lambda: all(own.is_published() for own in sent), 60)

    def heard(self):
        return [(message.topic, message.payload) for message in self.received]

    def close(self):
        self.client.disconnect()
        self.client.loop_stop()


def _properties(packet, **values):
    properties = Properties(packet)
    for name, value in values.items():
        object.__setattr__(properties, name, value)  # Unchecked, as a device's may be.
    return properties
