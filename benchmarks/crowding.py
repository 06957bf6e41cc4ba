"""What tidelog costs when idle, crowded or run from a shell. These compare it with itself."""

import asyncio
import os
import statistics
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from events import batches, data, encode
from harness import Result, beside, medians, percentile, publish_each, running, timed
from reading import MILLION, settle
from systems import Server, Tidelog

from tidelog.client import Bus, connect_async

TIDELOG = Path(sys.executable).with_name("tidelog")


def idle() -> Iterator[Result]:
    with running(Tidelog, listen="127.0.0.1:0") as a, running(Tidelog) as b:
        a.process.add_peer("b", b.process.key)
        b.process.add_peer("a", a.process.key, a.process.address)
        b.client().bus.sync()
        settle(a)
        before = a.processor_s()
        time.sleep(10)
        figures = {"tidelog": (a.processor_s() - before) * 10, "the limit": 1}
    yield Result("An idle node with a peer", "% of a core", figures, {"the limit": 1})


def crowded() -> Iterator[Result]:
    def wait(server: Server) -> None:
        bus = server.client().bus
        for n in range(100):
            where = (
                {"channel": f"quiet.{n}"} if n % 2 else {"channel": "events", "subject": f"x{n}"}
            )
            threading.Thread(target=list, args=(bus.subscribe(**where),)).start()
        bus.publish("ready")
        while threading.active_count() > 100:
            time.sleep(0.1)
        os._exit(1)

    with running(Tidelog) as alone, running(Tidelog) as busy, beside(wait, busy) as waiters:
        clients = {"crowded": busy.client(), "alone": alone.client()}
        for n in range(1000):
            clients["crowded"].bus.publish(f"quiet.{n}")
        assert clients["crowded"].bus.subscribe("ready", after="0").poll(timeout=60).events
        seconds = medians(
            {n: partial(timed, publish_each, c, range(2000)) for n, c in clients.items()}
        )
        assert waiters.is_alive()
    figures = {name: 2000 / taken for name, taken in seconds.items()}
    yield Result("One publisher beside 100 waiting polls and 1,000 channels", "events/s", figures)


def pattern_subscribers() -> Iterator[Result]:
    def follow(server: Server) -> None:
        bus = server.client().bus
        for _ in range(40):
            threading.Thread(target=deque, args=(bus.subscribe("device.*"), 0)).start()
        bus.publish("ready")
        threading.Event().wait()

    async def fill(server: Server, channels: int) -> None:
        async with connect_async(server.folder, timeout=60) as bus:
            for numbers in batches(range(channels)):
                await asyncio.gather(*(bus.publish(f"device.{n}") for n in numbers))

    def median_ms(bus: Bus) -> float:
        return statistics.median(timed(bus.publish, f"device.{n}", n) for n in range(300)) * 1000

    with ExitStack() as stack:
        trials = {}
        for channels in (100_000, 1000):
            server = stack.enter_context(running(Tidelog))
            asyncio.run(fill(server, channels))
            stack.enter_context(beside(follow, server))
            bus = server.client().bus
            assert bus.subscribe("ready", after="0").poll(timeout=60).events
            settle(server)
            trials[f"{channels:,} channels"] = partial(median_ms, bus)
        figures = medians(trials)
    yield Result(
        "A publish beside 40 subscribers of a pattern", "ms", figures, {"1,000 channels": 2}
    )


def during_replay() -> Iterator[Result]:
    def replay(server: Server) -> None:
        while True:
            assert sum(1 for _ in server.client().replay()) >= MILLION

    def p99_ms(client) -> float:
        return (
            percentile([timed(client.publish_one, data(n), "x") for n in range(3000)], 0.99) * 1000
        )

    with running(Tidelog) as server:
        client = server.client()
        client.publish_batches(range(MILLION))
        settle(server)
        alone = p99_ms(client)
        with beside(replay, server) as reader:
            figures = {"during a replay": p99_ms(client), "alone": alone}
            assert reader.is_alive()
    yield Result("Publish p99 during a full replay", "ms", figures)


def commands() -> Iterator[Result]:
    def run(*words: object) -> None:
        subprocess.run(list(map(str, words)), check=True, stdout=subprocess.DEVNULL)

    with running(Tidelog) as server:
        publish, here, figures = (TIDELOG, "publish"), ("--dir", server.folder), {}
        for name, count in (("1M lines", MILLION), ("100,000 lines", MILLION // 10)):
            file = server.folder.parent / "rows.jsonl"
            with file.open("wb") as lines:
                lines.writelines(encode(data(n)) + b"\n" for n in range(count))
            figures[name] = count / timed(run, *publish, f"c{count}", "--file", file, *here)
        counts = {c["name"]: c["events"] for c in server.client().bus.status()["channels"]}
        assert counts == {f"c{count}": count for count in (MILLION, MILLION // 10)}
        yield Result("publish --file", "events/s", figures, {"100,000 lines": 0.9})
        settle(server)
        trials = {"tidelog": (*publish, "c", 1, *here), "bare Python": (sys.executable, "-c", "")}
        seconds = medians({name: partial(timed, run, *words) for name, words in trials.items()}, 9)
    yield Result("tidelog publish, start to end", "ms", {n: s * 1000 for n, s in seconds.items()})
