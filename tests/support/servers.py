"""Other systems' real servers, on loopback."""

import asyncio
import json
import shutil
import socket
import subprocess
from contextlib import suppress

import nats
import pytest

from support import wait_for


def program(name):
    found = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    return found or pytest.skip(f"needs {name}")


def certificate(folder):
    """It is its own authority, and names 127.0.0.1."""
    cert, key = folder / "cert.pem", folder / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = "-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key
    subprocess.run([program("openssl"), *request.split(), *names], check=True, capture_output=True)
    return cert, key


class Server:
    scheme = ""

    def __init__(self, folder, port):
        folder.mkdir()
        self.folder, self.port, self.process = folder, port, None
        self.url = f"{self.scheme}://127.0.0.1:{self.port}"
        self.config, self.log = folder / "conf", folder / "log"

    def launch(self, *command):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(list(map(str, command)), stderr=log)

        def listens():
            assert self.process.poll() is None, self.log.read_text()
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.port)):
                return True

        wait_for(listens)
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def stop(self):
        self.process.terminate()
        self.process.wait()


class Mosquitto(Server):
    scheme = "mqtt"
    KEEPS_ALL = "persistence true", "autosave_interval 1", "max_queued_messages 0"

    def start(self, *lines):
        """Without lines, it has those that it had."""
        if lines or not self.config.exists():
            place = f"listener {self.port} 127.0.0.1", f"persistence_location {self.folder}/"
            # Run by root, it would become a user who cannot write the folder.
            common = "user root", "allow_anonymous true", "sys_interval 1", "set_tcp_nodelay true"
            self.config.write_text("\n".join([*place, *common, *lines, ""]))
        return self.launch(program("mosquitto"), "-c", self.config)

    def has_saved(self, payload):
        with suppress(FileNotFoundError):
            return payload in (self.folder / "mosquitto.db").read_bytes()


class Nats(Server):
    scheme = "nats"

    def start(self, *flags):
        place = "-a", "127.0.0.1", "-p", self.port, "-sd", self.folder
        return self.launch(program("nats-server"), "-js", *place, *flags)

    def start_with(self, config=None):
        """Without a `config`, it has the one that it had. Its store is `$STORE`."""
        if config:
            config = config.replace("$STORE", f'"{self.folder}"')
            self.config.write_text(f"listen: 127.0.0.1:{self.port}\n{config}")
        return self.launch(program("nats-server"), "-c", self.config)

    def use(self, action, **options):
        async def main():
            async with await nats.connect(self.url, allow_reconnect=False) as client:
                return await action(client.jetstream(**options))

        return asyncio.run(main())

    def insist(self, action, **options):
        """A cluster may be holding an election."""

        def attempt():
            with suppress(nats.errors.Error, TimeoutError):
                return [self.use(action, timeout=2, **options)]

        return wait_for(attempt, 90)[0]

    def add_stream(self, subjects="tidelog.>", name="all", **config):
        self.insist(lambda stream: stream.add_stream(name=name, subjects=[subjects], **config))

    def publish(self, subject, *payloads, headers=None):
        async def send(stream):
            for payload in payloads:
                await stream.publish(subject, payload, headers=headers)

        self.use(send)

    def publish_raw(self, subject, headers, payload):
        """As bytes that no library has checked."""
        sizes = len(headers), len(headers + payload)
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall(b'CONNECT {"headers":true,"verbose":false}\r\n')
            connection.sendall(b"HPUB %b r %d %d\r\n%b\r\n" % (subject, *sizes, headers + payload))
            connection.sendall(b"PING\r\n")
            with connection.makefile("rb") as answers:
                assert b"PONG\r\n" in answers

    def count(self, name="all"):
        return self.insist(lambda stream: stream.stream_info(name)).state.messages

    def messages(self, name="all"):
        async def fetch(stream):
            count, messages = (await stream.stream_info(name)).state.messages, []
            config = nats.js.api.ConsumerConfig(ack_policy="none")
            pull = await stream.pull_subscribe("", stream=name, config=config)
            while len(messages) < count:
                messages += await pull.fetch(min(1000, count - len(messages)), timeout=20)
            return [(message.subject, json.loads(message.data)) for message in messages]

        return self.insist(fetch)


def start_cluster(servers, ports):
    routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in ports)
    for server, port in zip(servers, ports):
        server.start_with(
            f"server_name: s{port}\njetstream {{ store_dir: $STORE }}\n"
            f"cluster {{ name: c, listen: 127.0.0.1:{port}, routes: [{routes}] }}"
        )
