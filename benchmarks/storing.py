"""What it costs to keep readings: space, delay while they are packed, and wear."""

import os
import sys
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from events import readings
from harness import WORK, Result, check_readings, percentile, running, timed, unstarted
from metering import check_arrival
from pairs import bridge
from past import SEGMENT_S, Past
from reading import settle
from systems import Server, SQLite, Tidelog
from wire import Loopback

WINDOW_S = 40
STEADY_S = 30
"""The part of the window that comes before the roll."""


def readings_on_disk() -> Iterator[Result]:
    count = 30_000
    with running(Tidelog) as server:
        client = server.client()
        for reading in islice(readings(), count):
            client.publish_one(*reading)
        server.pack()
        settle(server)
        check_readings(server.client(), count)
        figures = {"tidelog": server.disk() / count, "the limit": 30}
    with bridge(Loopback()) as pair:
        for reading in islice(readings(), count):
            pair.publish(*reading)
        figures["Mosquitto"] = pair.saved_bytes() / count
        pair.join()
        check_arrival(pair, count)
    yield Result("Disk per reading published alone, packed", "B", figures, {"the limit": 1})


def during_packing() -> Iterator[Result]:
    """A day of a reading a second waits to be packed, and a client publishes until it is."""
    segments, each = 144, 600
    walk = islice(readings(), segments * each, None)

    def delays_ms(count: int) -> list[float]:
        return [timed(client.publish_one, *reading) * 1000 for reading in islice(walk, count)]

    with unstarted(Tidelog) as server:
        Past(server.folder, segments, each).write(segments)
        os.sync()
        last, first = server.segments()[-2], next(walk)
        server.start()
        client, busy, deadline = server.client(), [], time.monotonic() + 120
        client.publish_one(*first)
        while (server.folder / "journal" / last).exists():
            assert time.monotonic() < deadline, "packing makes no headway beside a publisher"
            busy += delays_ms(20)
        assert len(busy) >= 500, "packing was over too soon to tell"
        server.pack()
        settle(server)
        client = server.client()
        quiet = delays_ms(5000)
        check_readings(client, segments * each + 1 + len(busy) + len(quiet))
    figures = {"while packing": percentile(busy, 0.99), "quiet": percentile(quiet, 0.99)}
    yield Result("Publish p99 while a backlog is packed", "ms", figures, {"quiet": 3})


def device_counters() -> dict[str, int]:
    """Of the whole device under `WORK`, so nothing else should be writing to it."""
    number = WORK.stat().st_dev
    block = Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}").resolve()
    whole = block.parent if (block / "partition").exists() else block  # Only it counts flushes.
    fields = (whole / "stat").read_text().split()
    return {"bytes": int(fields[6]) * 512, "flushes": int(fields[15])}


def wear(server: Server) -> list[dict[str, int]]:
    """The counters at the start of the window, after its steady part, and at its end."""
    client, walk = server.client(), readings()
    client.publish_one(*next(walk))
    began = time.monotonic()
    os.sync()
    counters = [device_counters()]
    for second in range(1, WINDOW_S + 1):
        client.publish_one(*next(walk))
        time.sleep(max(0, began + second - time.monotonic()))
        if second == STEADY_S:
            counters.append(device_counters())
    os.sync()  # What was written but left in the cache counts too.
    counters.append(device_counters())
    check_readings(client, WINDOW_S + 1)
    return counters


def device() -> Iterator[Result]:
    """One roll and its packing fall in 40 s, where a node has one in ten minutes.

    So each figure is also given with the window's steady part stretched to make ten minutes.
    """
    try:
        if not device_counters()["flushes"]:
            raise OSError("it is never sent a flush")
    except (OSError, IndexError) as error:
        print(f"Skipped `device`: no counters for the disk of {WORK}: {error}", file=sys.stderr)
        return
    with running(Tidelog, segment_age=STEADY_S + 2) as server:
        counters = {"tidelog": wear(server)}
        assert server.segments() == ["000000000002.seg"], "one segment should have been packed"
    with running(SQLite) as server:
        counters["SQLite"] = wear(server)
    for what, unit in (("bytes", "B a second"), ("flushes", "a second")):
        measured, stretched = {}, {}
        for name, (start, middle, end) in counters.items():
            total, steady = end[what] - start[what], (middle[what] - start[what]) / STEADY_S
            measured[name] = total / WINDOW_S
            stretched[name] = (total + steady * (SEGMENT_S - WINDOW_S)) / SEGMENT_S
        title = f"Device {what} at a reading a second, with a roll and a pack in {WINDOW_S} s"
        yield Result(title, unit, measured, {"SQLite": 1.2})
        yield Result(
            "The same, worked out for one in ten minutes", unit, stretched, {"SQLite": 1.2}
        )
