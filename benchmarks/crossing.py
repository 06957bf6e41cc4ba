"""How many times an event crosses to each node of a full mesh, told from the bytes on its links.

Events are random bytes, large enough to outweigh what nodes say about them. The bytes for each node
that takes an event are divided by those between two nodes, where it can cross only once. Offers and
reports are in the count, so the ratio can only overstate the crossings.
"""

import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import combinations

from harness import Result, running
from metering import SETTLE_S
from pairs import is_level
from systems import Tidelog, wait_until
from wire import Wire, measure

EVENT_BYTES = 8000
WORKLOADS = {
    "all five publish flat out": (5, 400, 0),
    "one publishes flat out": (1, 2000, 0),
    "one publishes five a second": (1, 100, 0.2),
}
"""How many nodes publish, how many events each, and the pause after each event."""


def bytes_for_each_taker(
    size: int, publishers: int, count: int, pause_s: float, wire: Wire
) -> float:
    def publish(client) -> list[bytes]:
        values = [os.urandom(EVENT_BYTES) for _ in range(count)]
        for value in values:
            client.publish_one(value, "probe")
            time.sleep(pause_s)
        return values

    with ExitStack() as stack:
        servers = [stack.enter_context(running(Tidelog, listen="127.0.0.1:0")) for _ in range(size)]
        for (m, one), (n, other) in combinations(enumerate(s.process for s in servers), 2):
            other.add_peer(f"n{m}", one.key)
            one.add_peer(f"n{n}", other.key, wire.route(other.address))
        clients = [server.client() for server in servers]
        wait_until(lambda: all(map(is_level, clients)), "the mesh")
        before = wire.carried()
        with ThreadPoolExecutor(size) as pool:
            sent = sorted(value for own in pool.map(publish, clients[:publishers]) for value in own)
        wait_until(lambda: all(client.count() >= len(sent) for client in clients), "the events")
        time.sleep(SETTLE_S)
        carried = wire.carried() - before
        for client in clients:
            assert sorted(value for _, _, value in client.stored()) == sent
    return carried / len(sent) / (size - 1)


def mesh() -> Iterator[Result]:
    for name, workload in WORKLOADS.items():
        figures = {
            "tidelog": measure(partial(bytes_for_each_taker, 5, *workload)),
            "two nodes": measure(partial(bytes_for_each_taker, 2, *workload)),
        }
        title = f"A full mesh of five, single events of 8 kB: {name}"
        yield Result(title, "B a node", figures, {"two nodes": 1.2})
