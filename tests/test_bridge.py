"""The bridge, against a real nats-server on loopback."""

import asyncio
import json
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress

import nats
import pytest

from support import TIDELOG, only_error, tidelog, wait_for

SERVER = shutil.which("nats-server") or shutil.which("nats-server", path="/usr/sbin")
pytestmark = pytest.mark.skipif(not SERVER, reason="needs nats-server")


class Nats:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.folder, self.url, self.process = folder, f"nats://127.0.0.1:{self.port}", None

    def start(self, *flags):
        place = "-a", "127.0.0.1", "-p", str(self.port), "-sd", self.folder
        self.process = subprocess.Popen([SERVER, "-js", *place, *flags], stderr=subprocess.DEVNULL)

        def listens():
            with suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.port)):
                return True

        wait_for(listens)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def use(self, action):
        async def main():
            async with await nats.connect(self.url) as client:
                return await action(client.jetstream())

        return asyncio.run(main())

    def add_stream(self, subjects="tidelog.>", **config):
        self.use(lambda stream: stream.add_stream(name="all", subjects=[subjects], **config))

    def count(self):
        return self.use(lambda stream: stream.stream_info("all")).state.messages

    def messages(self):
        async def fetch(stream):
            count, messages = (await stream.stream_info("all")).state.messages, []
            config = nats.js.api.ConsumerConfig(ack_policy="none")
            pull = await stream.pull_subscribe("", stream="all", config=config)
            while len(messages) < count:
                messages += await pull.fetch(min(1000, count - len(messages)), timeout=20)
            return [(message.subject, json.loads(message.data)) for message in messages]

        return self.use(fetch)


@pytest.fixture
def server(tmp_path):
    server = Nats(tmp_path / "nats")
    yield server
    server.kill()


def bridge(node, url, *flags):
    return "bridge", "nats", url, "--channel", "*", "--consumer", "hq", "--dir", node.dir, *flags


@contextmanager
def bridging(*arguments):
    with subprocess.Popen(
        [TIDELOG, *bridge(*arguments)], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def lag(node):
    return next((consumer["lag"] for consumer in node.bus.consumers()), None)


def test_every_event_arrives_once_in_order_though_bridge_and_server_are_killed(start, server):
    node = start()
    server.start()
    server.add_stream()
    server.kill()
    ids = [receipt.id for receipt in node.fill("a.b", 12_000, subject="s") + node.fill("c..", 1)]

    with bridging(node, server.url) as first:
        assert first.stderr.readline().startswith("waiting for nats://127.0.0.1")
        assert lag(node) == len(ids)
        server.start()
        wait_for(lambda: server.count() > 1200)
    assert lag(node) > 0
    with bridging(node, server.url) as second:
        wait_for(lambda before=server.count(): server.count() > before + 1200)  # noqa: B008
        server.kill()
        assert lag(node) > 0
        node.restart()
        server.start()
        wait_for(lambda: lag(node) == 0, timeout=60)
        second.terminate()
        assert second.wait() == 0

    messages = server.messages()
    assert [event["id"] for _, event in messages] == ids
    assert (messages[0][0], messages[-1][0]) == ("tidelog.a.b", "tidelog.c._._")
    assert {"specversion": "1.0", "subject": "s", "data": 0}.items() <= messages[0][1].items()


def test_missing_stream_and_oversized_event_are_named_and_nothing_is_skipped(start, server):
    node = start()
    server.start()
    receipts = [node.bus.publish("c", data) for data in ("small", "x" * 5000, "after")]
    command = bridge(node, server.url, "--prefix", "edge")
    error = tidelog(*command, status=1).stderr.splitlines()[-1]
    assert "no JetStream stream" in error and "edge.c" in error

    server.add_stream("edge.>", max_msg_size=2000)
    error = tidelog(*command, status=1).stderr.splitlines()[-1]
    assert error.startswith(f"error: too_large: event {receipts[1].id} on c")
    assert (server.count(), lag(node)) == (1, 2)

    tidelog(*error.partition("tidelog ")[2].split(), "--dir", node.dir)
    with bridging(node, server.url, "--prefix", "edge"):
        wait_for(lambda: lag(node) == 0)
    assert [event["data"] for _, event in server.messages()] == ["small", "after"]


def test_nothing_overtakes_an_event_that_a_full_stream_refused(start, server):
    node, sent = start(), ["first", "x" * 3000, "small"]
    server.start()
    server.add_stream(max_bytes=2000, discard="new")
    for data in sent:
        node.bus.publish("c", data)
    with bridging(node, server.url) as process:
        assert any("maximum bytes" in line for line in process.stderr)
        wait_for(lambda: lag(node) == 2)
        assert server.count() == 1
        server.use(lambda stream: stream.update_stream(name="all", subjects=["tidelog.>"]))
        wait_for(lambda: lag(node) == 0)
    assert [event["data"] for _, event in server.messages()] == sent


def test_bridge_may_start_before_the_node(start, server):
    node = start()
    node.bus.publish("c", 1)
    node.kill()
    server.start()
    server.add_stream()
    with bridging(node, server.url) as process:
        assert process.stderr.readline().startswith("waiting for the node")
        node.start()
        wait_for(lambda: server.count() == 1)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_password_and_tls(start, server, tmp_path):
    node, cert, key = start(), tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    names = "-addext", "subjectAltName=IP:127.0.0.1", "-out", cert, "-keyout", key
    subprocess.run(["openssl", *request.split(), *names], check=True, capture_output=True)
    node.bus.publish("c", 1)
    server.start()
    server.add_stream()
    assert "TLS" in only_error(tidelog(*bridge(node, server.url, "--tls-ca", cert), status=1))
    server.kill()
    verifying = "--tlsverify", "--tlscert", cert, "--tlskey", key, "--tlscacert", cert
    server.start("--user", "u", "--pass", "sesame", *verifying)
    tls = "--tls-ca", cert, "--tls-cert", cert, "--tls-key", key

    def url(password):
        return f"tls://u:{password}@127.0.0.1:{server.port}"

    assert "TLS" in only_error(tidelog(*bridge(node, url("sesame")), status=1))
    error = only_error(tidelog(*bridge(node, url("mistaken"), *tls), status=1))
    assert error.startswith("forbidden") and "mistaken" not in error
    with bridging(node, url("sesame"), *tls):
        wait_for(lambda: lag(node) == 0)
