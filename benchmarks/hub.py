"""What peers cost a hub in processor time. It is a real node, and only its processes count."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import tomlkit
from events import TYPE, readings
from harness import Result, beside, unstarted
from pairs import is_level
from spokes import MOST_SPOKES, run_spokes
from systems import Server, Tidelog, wait_until

from tidelog.model.grants import Peer
from tidelog.transport.directory.keys import KeyPair, format_key
from tidelog.transport.directory.layout import NodeDirectory

RATE = 20
PING_S = 60
LEAD_S = 5
"""Reports of progress follow an event by a few seconds, so a load takes this long to be steady."""


def channel(number: int) -> str:
    return f"site-{number}"


class Fleet:
    """The spokes take turns to send the hub a reading, or to be sent one."""

    def __init__(self, hub: Server, size: int, orders: list[Connection]) -> None:
        self._hub, self._size, self._orders, self._client = hub, size, orders, hub.client()
        self._walk, self._sent_in, self._sent_out = readings(), 0, 0
        wait_until(partial(is_level, self._client), "the spokes")
        for _ in range(size):  # A channel's first event, and a connection's, cost more.
            self.send_in()
            self.send_out()
        self._check_arrival()
        time.sleep(2 * LEAD_S)

    def send_in(self) -> None:
        process, spoke = divmod(self._sent_in % self._size, MOST_SPOKES)
        self._orders[process].send((spoke, next(self._walk)))
        self._sent_in += 1

    def send_out(self) -> None:
        value, about = next(self._walk)
        name = channel(self._sent_out % self._size)
        self._client.bus.publish(name, value, type=TYPE, subject=about)
        self._sent_out += 1

    def _taken(self) -> list[int]:
        for orders in self._orders:
            orders.send(None)
        return [count for orders in self._orders for count in orders.recv()]

    def _check_arrival(self) -> None:
        due = [len(range(spoke, self._sent_out, self._size)) for spoke in range(self._size)]
        wait_until(lambda: self._taken() == due, "the spokes' readings")
        wait_until(lambda: self._client.count() == self._sent_in + self._sent_out, "the hub's")

    def idle_percent(self) -> float:
        used, began = self._hub.processor_s(), time.monotonic()
        time.sleep(PING_S)
        share = (self._hub.processor_s() - used) / (time.monotonic() - began)
        assert is_level(self._client), "not every spoke is still there"
        return 100 * share

    def event_ms(self, send: Callable[[], None], seconds: int) -> float:
        """All that the hub does meanwhile is charged to the events."""

        def load(count: int) -> None:
            began = time.monotonic()
            for n in range(1, count + 1):
                send()
                time.sleep(max(0, began + n / RATE - time.monotonic()))
            assert time.monotonic() < began + count / RATE + 1, "the hub did not keep up"

        load(LEAD_S * RATE)
        before = self._hub.processor_s()
        load(seconds * RATE)
        used = self._hub.processor_s() - before
        self._check_arrival()
        return used / (seconds * RATE) * 1000


@contextmanager
def fleet(size: int) -> Iterator[Fleet]:
    """Each spoke dials the hub, and shares one channel with it that no other is granted."""
    keys = [KeyPair.generate() for _ in range(size)]
    grants = [{"send": (c,), "receive": (c,), "ping": PING_S} for c in map(channel, range(size))]
    peers = {f"spoke-{n}": {"key": format_key(keys[n].public), **grants[n]} for n in range(size)}
    with unstarted(Tidelog) as hub, ExitStack() as stack:
        NodeDirectory(hub.folder).config_file.write_text(tomlkit.dumps({"peers": peers}))
        hub.start(listen="127.0.0.1:0")
        node, orders = hub.process, []
        parties = [(k, Peer("hub", node.key, node.address, **g)) for k, g in zip(keys, grants)]
        for first in range(0, size, MOST_SPOKES):
            ours, theirs = Pipe()
            stack.enter_context(beside(run_spokes, parties[first : first + MOST_SPOKES], theirs))
            orders.append(ours)
        yield Fleet(hub, size, orders)


def hub() -> Iterator[Result]:
    inward, outward = {}, {}
    with fleet(1000) as many:
        idle = {"tidelog": many.idle_percent(), "the limit": 3}
        inward["1,000 peers"] = many.event_ms(many.send_in, 1000 // RATE)
        outward["1,000 peers"] = many.event_ms(many.send_out, 1000 // RATE)
    with fleet(10) as few:
        inward["10 peers"] = few.event_ms(few.send_in, 15)
        outward["10 peers"] = few.event_ms(few.send_out, 15)
    for way, figures in (("from", inward), ("to", outward)):
        title = f"A hub's processor time for an event {way} a peer, at {RATE} a second"
        yield Result(title, "ms", figures, {"10 peers": 2})
    yield Result("The hub idle, 1,000 peers at `--ping 1m`", "% of a core", idle, {"the limit": 1})
