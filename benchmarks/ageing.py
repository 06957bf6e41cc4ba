"""A node that has run for a year, against one that has run for a tenth of it."""

import itertools
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

from events import TYPE, readings
from harness import Result, check_readings, medians, timed, unstarted
from past import SEGMENT_S, Past, given_id
from reading import MIB, settle
from systems import Tidelog

from tidelog.transport.directory.keys import ensure_keys
from tidelog.transport.directory.layout import NodeDirectory

SEGMENTS = {"a year": 50_000, "a tenth": 5000}
EACH = 10
STAGE = 5000
"""So many segments are written, and then packed by a node, before the next ones."""
IDLE_S = 5


class Aged:
    """A node with a past. Each trial returns milliseconds."""

    def __init__(self, server: Tidelog, segments: int) -> None:
        past = Past(server.folder, segments, EACH)
        self.server, self.count, self.ends_at = server, segments * EACH, past.ends_at
        self.serials = itertools.count(1)
        self.last_hour = list(itertools.islice(readings(), self.count - 6 * EACH, self.count))
        for _ in range(segments // STAGE):
            server.kill()
            past.write(STAGE)
            self.start()
            server.pack()

    def start(self) -> None:
        self.server.start(listen="127.0.0.1:0")
        self.bus = self.server.client().bus

    def publish_ms(self, channel: str, **options: str) -> float:
        began = time.perf_counter()
        assert not self.bus.publish(channel, 1, **options).duplicate
        return (time.perf_counter() - began) * 1000

    def since_ms(self) -> float:
        gone = (time.time() - self.ends_at) * EACH / SEGMENT_S
        began = time.perf_counter()
        found = [(event.data, event.subject) for event in self.bus.read("events", since="1h")]
        seconds = time.perf_counter() - began
        assert found == self.last_hour[-len(found) :]
        assert abs(len(self.last_hour) - gone - len(found)) < 2
        return seconds * 1000

    def status_ms(self) -> float:
        return timed(self.bus.status) * 1000

    def expect_ms(self) -> float:
        return self.publish_ms("events", subject=f"new-{next(self.serials)}", expect="0")

    def lookalike_ms(self) -> float:
        return self.publish_ms(
            "events", id=f"0f1e2d3c4b5a69788796a5b4c3d2e1f{next(self.serials):x}-1"
        )

    def restart_ms(self) -> float:
        self.server.kill()
        taken = timed(self.start) * 1000 + self.publish_ms("events", id=f"new-{next(self.serials)}")
        reading, about = self.last_hour[-1]
        old = given_id(self.count - 1)
        assert self.bus.publish("events", reading, id=old, type=TYPE, subject=about).duplicate
        return taken

    def reconnect_ms(self, peer: Tidelog) -> float:
        """From when a peer that lacks 100 events is told the address, until it has them."""
        for n in range(100):
            self.bus.publish("events", n)
        peer.start()
        client, source = peer.client(), self.server.process
        source.add_peer("peer", peer.process.key)
        settle(peer)
        began = time.perf_counter()
        peer.process.add_peer("source", source.key, source.address)
        client.bus.sync()
        seconds = time.perf_counter() - began
        assert [event.data for event in client.bus.read("events", last=100)] == list(range(100))
        assert client.count() == self.server.client().count()
        peer.process.remove_peer("source")
        source.remove_peer("peer")
        peer.kill()
        return seconds * 1000

    def copy_to(self, peer: Tidelog) -> None:
        """Gives it the same history, under a key of its own."""
        self.server.process.stop()
        directory = NodeDirectory(peer.folder)
        directory.create()
        ensure_keys(directory)
        leave_out = shutil.ignore_patterns(directory.key_file.name, directory.run.name)
        shutil.copytree(self.server.folder, peer.folder, ignore=leave_out, dirs_exist_ok=True)
        self.start()


def year() -> Iterator[Result]:
    def compared(title: str, unit: str, figures: dict[str, float]) -> Result:
        return Result(f"After a year: {title}", unit, figures, {"a tenth": 1.5})

    def tried(title: str, trial: Callable[[Aged], float], rounds: int) -> Result:
        trials = {name: partial(trial, node) for name, node in nodes.items()}
        return compared(title, "ms", medians(trials, rounds))

    with ExitStack() as stack:
        nodes = {
            name: Aged(stack.enter_context(unstarted(Tidelog)), segments)
            for name, segments in SEGMENTS.items()
        }
        for node in nodes.values():
            settle(node.server)
            check_readings(node.server.client(), node.count)
        os.sync()
        figures = {"tidelog": nodes["a year"].server.disk() / 1e6, "the limit": 25}
        yield Result("A year's store on disk", "MB", figures, {"the limit": 1})

        yield tried("`--since 1h`", Aged.since_ms, 15)
        yield tried("`status`", Aged.status_ms, 15)
        yield tried('`expect="0"` on a new subject', Aged.expect_ms, 15)
        yield tried("a publish with an id that looks generated", Aged.lookalike_ms, 15)
        figures = {name: node.server.memory() / MIB for name, node in nodes.items()}
        yield compared("memory (PSS, with shared pages halved)", "MiB", figures)

        for node in nodes.values():
            settle(node.server)
        before = {name: node.server.processor_s() for name, node in nodes.items()}
        time.sleep(IDLE_S)
        used = {name: node.server.processor_s() - before[name] for name, node in nodes.items()}
        yield compared("idle", "% of a core", {n: s * 100 / IDLE_S for n, s in used.items()})

        yield tried("start to first publish with an id", Aged.restart_ms, 5)

        peers = {node: stack.enter_context(unstarted(Tidelog)) for node in nodes.values()}
        for node, peer in peers.items():
            node.copy_to(peer)
        yield tried("a reconnect with 100 events missing", lambda n: n.reconnect_ms(peers[n]), 3)
