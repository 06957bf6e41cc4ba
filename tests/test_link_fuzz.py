"""A listed peer whose words are garbled can end its own connection, and harm nothing else.

Both sides are whole simulated nodes, so what the link lets through also meets a broker and a disk.
FUZZ_SEEDS=1000 runs more of it.
"""

import os
from random import Random
from unittest import mock

import msgspec
import pytest

from simulation.clients import Client, history, publish
from simulation.links import Line, LinkedNode, LinkShell, connect
from simulation.world import World
from support import noise
from tidelog.actors.link import serving
from tidelog.actors.link.core import Link
from tidelog.actors.link.pipe.pipe import Pipe
from tidelog.model.event import Event
from tidelog.model.settings import Settings
from tidelog.transport.sockets import fragments

SEEDS = int(os.environ.get("FUZZ_SEEDS", 10))
NUMBERS = 0, 1, -1, 2, 255, 2**31, 2**62 - 1, 2**62, 2**63, 2**64 - 1, -(2**63)
FLOATS = 0.0, 0.1, 1e11, 1e300, float("inf"), float("nan")
OTHERS = None, True, "", "*", "c", "high", "not a name", b"", b"\x90", b"\xc1", [], [[]], {}


def garble_bytes(data, random):
    at = random.randrange(len(data) + 1) if random.random() < 0.7 else random.randrange(4)
    junk = random.randbytes(random.choice((0, 1, 1, 1, 9)))
    return data[:at] + junk + data[at + random.choice((len(junk), len(junk), 1, len(data))) :]


def places(value):
    """Every container in `value`, with each of its keys."""
    for key in range(len(value)) if isinstance(value, list) else list(value):
        yield value, key
        if isinstance(value[key], list | dict):
            yield from places(value[key])


def garble(message, random):
    """Changes one value, and mostly to one of its own kind, so that the message still decodes."""
    try:
        root = [msgspec.msgpack.decode(message)]
    except (msgspec.DecodeError, ValueError, TypeError):
        return garble_bytes(message, random)
    holder, key = random.choice(list(places(root)))
    value = holder[key]
    if random.random() < 0.1:
        holder[key] = random.choice(NUMBERS + FLOATS + OTHERS)
    elif isinstance(value, bool):
        holder[key] = not value
    elif isinstance(value, int):
        holder[key] = random.choice((*NUMBERS, *[value // 2, min(value + 1, 2**63)] * 4))
    elif isinstance(value, float):
        holder[key] = random.choice(FLOATS)
    elif isinstance(value, bytes):
        holder[key] = garble(value, random)
    elif isinstance(value, list):
        holder[key] = random.choice(([], value[:-1], value * 2, value[::-1]))
    elif isinstance(value, dict):
        holder[key] = random.choice(({}, {"c": {}}, {"c": {1: [[]]}}, {"c": {-1: [[1, 2**62]]}}))
    else:
        holder[key] = random.choice(OTHERS)
    return msgspec.msgpack.encode(root[0])


class Garbler:
    """Spoils some of what one node says, at one layer."""

    def __init__(self, node, layer, random, monkeypatch):
        self.node, self.random, self.chance = node, random, 0.0
        self._is_speaking = False

        def run(shell, *call):
            self._is_speaking = shell.node is node
            real(shell, *call)

        real = LinkShell.run
        monkeypatch.setattr(LinkShell, "run", run)
        getattr(self, f"_in_{layer}")(monkeypatch)

    def _is_due(self, weight=1.0):
        return self._is_speaking and self.random.random() < self.chance * weight

    def _in_frames(self, monkeypatch):
        def put(shell, connection, frame):
            for _ in range(
                self.random.choice((0, 1, 1, 1, 2)) if (due := self._is_due(0.3)) else 1
            ):
                real(shell, connection, garble_bytes(frame, self.random) if due else frame)

        real = LinkShell.put
        monkeypatch.setattr(LinkShell, "put", put)

    def _in_messages(self, monkeypatch):
        def send(pipe, priority, message, *rest, **flags):
            if self._is_due():
                message = garble(message, self.random)
            if self._is_due(0.2):
                priority = self.random.choice(("high", "normal", "low"))
            if self._is_due(0.3):  # Outside the pipe, as release 1 would say it.
                for wire in self.node.actors["peer-link"].wires.values():
                    for fragment in fragments.split(garble(message, self.random)):
                        wire.put(fragment)
            real(pipe, priority, message, *rest, **flags)

        real = Pipe.send
        monkeypatch.setattr(Pipe, "send", send)

    def _in_pages(self, monkeypatch):
        """Before their digest is taken, so that they are opened."""

        def hold(departures, key, page):
            return real(departures, key, garble(page, self.random) if self._is_due(4) else page)

        real = serving.Departures.hold
        monkeypatch.setattr(serving.Departures, "hold", hold)

    def _in_plain_messages(self, monkeypatch):
        """The greeting, and all that release 1 says."""

        def split(message):
            return real(garble(message, self.random) if self._is_due(3) else message)

        real = fragments.split
        monkeypatch.setattr(fragments, "split", split)


def put(node, channel, events):
    client = Client(node, timeout_s=5)
    client.finish(publish(client, [], "p", channel, events))


def ids(node, channel):
    client = Client(node, timeout_s=5)
    return [event.id for event in client.finish(history(client)) if event.channel == channel]


@pytest.mark.parametrize("layer", ["frames", "messages", "pages", "plain_messages"])
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.soak) for n in range(2, SEEDS))]
)
def test_garbled_peer_crashes_nothing_and_other_peers_are_served(layer, seed, monkeypatch):
    world, random = World(seed), Random(seed)
    hub, honest = (LinkedNode(world, Settings(name=name)) for name in ("hub", "honest"))
    odd = LinkedNode(world, Settings(name="odd"), layer == "plain_messages" and seed % 3 == 0)
    odd.priorities["alarms"] = "high"
    flags = {"send": ("c*", "alarms"), "budget": ("1GB/1h",), "ping": "2s"}
    line = connect(odd, hub, Line(1e6, 0.005), **flags)
    connect(honest, hub, send=("own",), receive=("own",))
    garbler = Garbler(odd, layer, random, monkeypatch)
    for node in (hub, honest, odd):
        node.start()
    world.run(1)

    if seed % 2:  # With many channels, first offers start at bookmarks, or come in stretches.
        line.is_up = False
        line.cut()
        for number in range(60):
            put(random.choice((odd, hub)), f"c{number}", [Event(number)])
        line.is_up = True
    garbler.chance = 0.15
    for turn in range(30):
        size, count = random.choice(((10, 1), (10, 1), (10, 300), (3000, 1), (50_000, 3)))
        events = [Event(noise(size, turn) if size > 10 else n) for n in range(count)]
        put(random.choice((odd, odd, hub)), random.choice(("c", "c", "alarms")), events)
        if random.random() < (0.7 if layer in ("pages", "plain_messages") else 0.2):
            line.cut()
        world.run(random.choice((0, 0.02, 0.3, 1.5)))
    garbler.chance = 0.0

    # Whatever the hub has journalled of all that, it must start with and go on from.
    with mock.patch.object(Link, "tick", autospec=True, side_effect=Link.tick) as tick:
        world.run(6)
    assert tick.call_count < 5000, "a link is spinning"
    hub.kill_all(0.1)
    world.run(1)
    for node in (hub, honest):
        put(node, "own", [Event(node.name)])
    world.run(12)
    assert sorted(ids(hub, "own")) == sorted(ids(honest, "own"))
    assert len(ids(hub, "own")) == 2
    assert hub.actors["peer-link"].core.mesh.book.peers["odd"].sessions
