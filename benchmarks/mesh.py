"""What backfill costs on the wire: `make bench-mesh`.

Every link runs through a relay on loopback that counts TCP payload in both directions. That
includes CURVE's framing and handshakes, and leaves out TCP and IP headers.
"""

import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tidelog.client import Bus, Event, Node, connect, start_node
from tidelog.journal.clock import Uptime
from tidelog.journal.disk import LocalDisk
from tidelog.journal.journal import Journal
from tidelog.model.batch import Batch, Entry
from tidelog.model.payload import Payload
from tidelog.model.settings import Settings
from tidelog.tools.chaos.proxy import Proxy
from tidelog.transport.directory.keys import ensure_keys
from tidelog.transport.directory.layout import NodeDirectory

CHANNEL = "readings"
SETTLE_S = 0.3
"""Long enough for the last progress notices to cross."""


def event() -> Event:
    return Event({"text": "x" * 245}, type="reading.taken", subject="probe-4")


@dataclass
class Mesh:
    nodes: list[Node]
    buses: list[Bus]
    links: list[Proxy]
    traffic: list[int]

    def settle(self) -> int:
        """Returns the bytes that crossed since the last call, once all have the same events."""
        while len({str(bus.status()["channels"]) for bus in self.buses}) > 1:
            time.sleep(0.01)
        time.sleep(SETTLE_S)
        total = sum(self.traffic)
        self.traffic.clear()
        return total


@contextmanager
def full_mesh(size: int, origins: int = 0) -> Iterator[Mesh]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        mesh = Mesh([], [], [], [])
        for number in range(size):
            directory = Path(folder, str(number))
            write_origins(directory, origins)
            node = start_node(directory, name=f"n{number}", listen="127.0.0.1:0")
            mesh.nodes.append(stack.enter_context(node))
            mesh.buses.append(stack.enter_context(connect(directory)))
        for one, other in itertools.combinations(mesh.nodes, 2):
            link = Proxy(lambda node=other: node.address, lambda b: mesh.traffic.append(len(b)))
            stack.callback(link.stop)
            mesh.links.append(link)
            other.add_peer(f"n{one.dir.name}", one.key)
            one.add_peer(f"n{other.dir.name}", other.key, link.address)
        for bus in mesh.buses:
            bus.sync()
        mesh.settle()
        yield mesh


def write_origins(path: Path, origins: int) -> None:
    """Writes an event from each of many origins, which would otherwise take as many restarts."""
    directory = NodeDirectory(path)
    directory.create()
    ensure_keys(directory)
    payload, draw = Payload.of([event()], "t", "2026-01-01T00:00:00Z").encode(), random.Random(1)
    batches = (Batch(CHANNEL, draw.getrandbits(63), "n", 1, 1, payload) for _ in range(origins))
    with closing(Journal(LocalDisk(path), Settings(), Uptime.of_this_machine(), print)) as journal:
        journal.settle()
        if origins:
            journal.append(1, [Entry(seq, 1, 0, batch) for seq, batch in enumerate(batches, 1)])
            journal.confirm()


def copies(mesh: Mesh, publishers: int, batch: int, rounds: int, pause_s: float = 0.0) -> str:
    for _ in range(rounds):
        for bus in mesh.buses[:publishers]:
            bus.publish_many(CHANNEL, [event() for _ in range(batch)])
        time.sleep(pause_s)
    per_event = mesh.settle() / (rounds * publishers * batch)
    payload = Payload.of([event()] * batch, "0" * 22, "2026-01-01T00:00:00.000000Z").encode()
    one_copy_each = len(payload) / batch * (len(mesh.nodes) - 1)
    return f"{per_event:,.0f} | {per_event / one_copy_each:.2f}"


def with_origins(origins: int) -> str:
    with full_mesh(2, origins) as mesh:
        with mesh.links[0].closed():
            time.sleep(SETTLE_S)
            mesh.settle()
        mesh.buses[0].sync()
        reconnect = mesh.settle()
        subscription, delays = mesh.buses[1].subscribe(CHANNEL), []
        for _ in range(30):
            began = time.perf_counter()
            mesh.buses[0].publish(CHANNEL, event())
            assert subscription.poll(timeout=10).events
            delays.append(time.perf_counter() - began)
            time.sleep(0.1)
        live = mesh.settle() / len(delays)
        return f"{origins:,} | {reconnect:,} | {live:,.0f} | {statistics.median(delays) * 1000:.1f}"


def main() -> None:
    print("| Full mesh of five | Bytes per event | Times one copy per node |\n|---|---|---|")
    with full_mesh(5) as mesh:
        print("| Batches of 100, one publisher |", copies(mesh, 1, 100, 200), "|")
        print("| Batches of 100, all five publish |", copies(mesh, 5, 100, 40), "|")
        print("| Single events, one publisher, flat out |", copies(mesh, 1, 1, 2000), "|")
        print("| Single events, all five, flat out |", copies(mesh, 5, 1, 400), "|")
        print("| Single events, 5 a second |", copies(mesh, 1, 1, 25, 0.2), "|")
    print("\n| Origins | Reconnect, bytes | Live event, bytes | Its delay, ms |\n|---|---|---|---|")
    for origins in (10, 10_000):
        print("|", with_origins(origins), "|")
    with full_mesh(2) as mesh:
        time.sleep(15 - SETTLE_S)
        print(f"\nAn idle link: {mesh.settle() / 15:.0f} bytes a second")


if __name__ == "__main__":
    main()
