"""What one link costs in bytes: with live readings, catching up, idle, failing and reconnecting."""

import random
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path

from events import TYPE, readings
from harness import Result, check_readings, running, unstarted
from pairs import Bridge, Nodes, bridge, is_level, nodes
from systems import Tidelog, wait_until
from wire import Wire, measure, namespace_command, side_by_side, whole_periods

from tidelog.client import Event
from tidelog.journal.clock import Uptime
from tidelog.journal.disk import LocalDisk
from tidelog.journal.journal import Journal
from tidelog.model.batch import Batch, Entry
from tidelog.model.payload import Payload
from tidelog.model.settings import Settings
from tidelog.transport.directory.keys import KeyPair, ensure_keys, format_key
from tidelog.transport.directory.layout import NodeDirectory

MINUTE_S, PING_S = 60, 300
MONTH_S = 30 * 24 * 3600
PERIODS = 2
SETTLE_S = 4
"""Long enough for the last report of progress to cross."""
LIMIT = "the limit"


def check_arrival(pair: Nodes | Bridge, count: int) -> None:
    wait_until(lambda: pair.arrived() >= count, "the readings")
    check_readings(pair, count)


def each_second() -> Iterator[tuple[dict, str]]:
    began = time.monotonic()
    for second, reading in enumerate(readings()):
        time.sleep(max(0, began + second - time.monotonic()))
        yield reading


def live_bytes(kind: Callable, wire: Wire, count: int = PING_S) -> float:
    warm_up, counts = 10, []
    with kind(wire) as pair:
        pair.join()
        for reading in islice(each_second(), warm_up + count + 1):
            counts.append(wire.carried())
            pair.publish(*reading)
        assert pair.arrived() >= warm_up + count - 1, "the readings did not cross as they came"
        check_arrival(pair, len(counts))
    return (counts[-1] - counts[warm_up]) / count


def live() -> Iterator[Result]:
    trials = {"tidelog": partial(live_bytes, nodes), "Mosquitto": partial(live_bytes, bridge)}
    yield Result("One reading a second, default flags", "B", side_by_side(trials), {"Mosquitto": 1})


def lingering_bytes(linger_s: float, periods: int, wire: Wire) -> float:
    def publish() -> int:
        walk, count = each_second(), 0
        while not is_over.is_set():
            pair.publish(*next(walk))
            count += 1
        return count

    with nodes(wire, ping=PING_S, linger=linger_s) as pair, ThreadPoolExecutor() as pool:
        pair.join()
        is_over = threading.Event()
        published = pool.submit(publish)
        try:
            figure = whole_periods(wire, linger_s, periods, pair.arrived)
        finally:
            is_over.set()
        count = published.result()
        pair.edge.client().bus.sync()
        check_arrival(pair, count)
    return figure


def linger() -> Iterator[Result]:
    figures = side_by_side(
        {
            "1m": partial(lingering_bytes, MINUTE_S, 5 * PERIODS),
            "5m": partial(lingering_bytes, 5 * MINUTE_S, PERIODS),
            "Mosquitto": partial(live_bytes, partial(bridge, ping=PING_S)),
        }
    )
    for flag, limit in (("1m", 25), ("5m", 19)):
        own = {"tidelog": figures[flag], "Mosquitto": figures["Mosquitto"], LIMIT: limit}
        yield Result(f"One reading a second, `--ping 5m --linger {flag}`", "B", own, {LIMIT: 1})


def backlog_bytes(kind: Callable, wire: Wire, count: int = 10_000) -> float:
    with kind(wire) as pair:
        for reading in islice(readings(), count):
            pair.publish(*reading)
        before = wire.carried()
        pair.join()
        check_arrival(pair, count)
        time.sleep(SETTLE_S)
        return (wire.carried() - before) / count


def backlog() -> Iterator[Result]:
    kinds = {"tidelog": nodes, "Mosquitto": bridge}
    figures = {name: measure(partial(backlog_bytes, kind)) for name, kind in kinds.items()}
    title = "Catch-up of 10,000 readings published one at a time"
    yield Result(title, "B", figures | {LIMIT: 22}, {LIMIT: 1})


def monthly_mb(wire: Wire, ping_s: float) -> float:
    return whole_periods(wire, ping_s, PERIODS) * MONTH_S / 1e6


def idle_mb(kind: Callable, ping_s: float, wire: Wire) -> float:
    with kind(wire, ping=ping_s) as pair:
        walk = readings()
        pair.join()
        pair.publish(*next(walk))
        check_arrival(pair, 1)
        figure = monthly_mb(wire, ping_s)
        pair.publish(*next(walk))
        check_arrival(pair, 2)
    return figure


def idle() -> Iterator[Result]:
    trials = {
        "tidelog": partial(idle_mb, nodes, PING_S),
        "Mosquitto, keepalive 5m": partial(idle_mb, bridge, PING_S),
        "Mosquitto, its default of 1m": partial(idle_mb, bridge, MINUTE_S),
    }
    yield Result("Idle, `--ping 5m`", "MB a month", side_by_side(trials) | {LIMIT: 3}, {LIMIT: 1})


def check_problem(edge: Tidelog, expected: str) -> None:
    (peer,) = edge.client().bus.status()["peers"]
    assert not peer["connected"] and expected in peer["problem"], peer


def refused_mb(ping_s: float, wire: Wire) -> float:
    with nodes(wire, ping=ping_s) as pair:
        pair.dial()
        figure = monthly_mb(wire, ping_s)
        check_problem(pair.edge, "refused this key")
    return figure


def unreachable_mb(ping_s: float, wire: Wire) -> float:
    """A listener with a full backlog answers no SYN, which costs more tries than a reset does."""
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as deaf,
        socket.create_connection(deaf.getsockname()),
        running(Tidelog) as edge,
    ):
        key, address = format_key(KeyPair.generate().public), "{}:{}".format(*deaf.getsockname())
        edge.process.add_peer("hub", key, address, ping=ping_s)
        figure = monthly_mb(wire, ping_s)
        check_problem(edge, "cannot be reached")
    return figure


def failing() -> Iterator[Result]:
    trials = {"A refused node": partial(refused_mb, PING_S)}
    if namespace_command():
        trials["An unreachable node"] = partial(unreachable_mb, PING_S)
    else:
        print("Skipped the unreachable node: it sends no TCP payload", file=sys.stderr)
    for who, figure in side_by_side(trials).items():
        figures = {"tidelog": figure, LIMIT: 20}
        yield Result(f"{who}, `--ping 5m`", "MB a month", figures, {LIMIT: 1})


def write_origins(path: Path, origins: int) -> None:
    """Writes a reading from each of many origins, which would otherwise take as many restarts."""
    directory, draw, entries = NodeDirectory(path), random.Random(1), []
    directory.create()
    ensure_keys(directory)
    for seq, (value, about) in enumerate(islice(readings(), origins), 1):
        event = Event(value, type=TYPE, subject=about)
        payload = Payload.of([event], f"t{seq}", "2026-01-01T00:00:00Z").encode()
        entries.append(Entry(seq, 1, 0, Batch("events", draw.getrandbits(63), "n", 1, 1, payload)))
    with closing(Journal(LocalDisk(path), Settings(), Uptime.of_this_machine(), print)) as journal:
        journal.settle()
        journal.append(1, entries)
        journal.confirm()


def reconnect_kb(wire: Wire, origins: int = 10_000) -> float:
    """The edge restarts, so it resumes from what its journal says and not from memory."""
    with unstarted(Tidelog) as edge, running(Tidelog, listen="127.0.0.1:0") as hub:
        write_origins(edge.folder, origins)
        edge.start()
        pair = Nodes(wire, edge, hub, {})
        pair.join()
        check_arrival(pair, origins)
        time.sleep(3 * SETTLE_S)  # How far each side has come is journalled every few seconds.
        edge.process.stop()
        before = wire.carried()
        edge.start()
        client = edge.client()
        wait_until(partial(is_level, client), "the link")
        time.sleep(SETTLE_S)
        figure = (wire.carried() - before) / 1000
        client.publish_one(*next(islice(readings(), origins, None)))
        check_arrival(pair, origins + 1)
    return figure


def reconnect() -> Iterator[Result]:
    figures = {"tidelog": measure(reconnect_kb), LIMIT: 4}
    yield Result("A reconnect with nothing missing, at 10,000 origins", "kB", figures, {LIMIT: 1})
