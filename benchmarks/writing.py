"""Workloads that write."""

import itertools
import multiprocessing
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack

from events import data
from harness import (
    WORK,
    Result,
    beside,
    check_stored,
    medians,
    percentile,
    publish_each,
    running,
    timed,
)
from systems import JetStream, PackedRedis, Redis, Server, SQLite, Tidelog, program

SLOW_SYNC = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <unistd.h>
#define SLOW(name) int name(int fd) { \\
    usleep(2000); return ((int (*)(int))dlsym(RTLD_NEXT, #name))(fd); }
SLOW(fsync)
SLOW(fdatasync)
"""


def rates(
    counts: dict[type[Server], int],
    write: Callable[..., float],
    environment: dict | None = None,
    in_order: bool = True,
) -> dict[str, float]:
    """`write(server, client, numbers)` returns the seconds that it took."""
    with ExitStack() as stack:
        trials, written = {}, {}
        for kind, count in counts.items():
            server = stack.enter_context(running(kind, environment))
            client = server.client()
            stack.callback(getattr(client, "close", int))
            written[client] = 0

            def trial(server=server, client=client, count=count) -> float:
                first, written[client] = written[client], written[client] + count
                return count / write(server, client, range(first, first + count))

            trials[kind.name] = trial
        figures = medians(trials)
        for client, count in written.items():
            check_stored(client, count, in_order)
        return figures


def one_at_a_time(server: Server, client, numbers: range) -> float:
    return timed(publish_each, client, numbers)


def single() -> Iterator[Result]:
    figures = rates(dict.fromkeys((Tidelog, Redis, JetStream, SQLite), 2000), one_at_a_time)
    yield Result("One publisher, one event at a time", "events/s", figures, {"Redis": 0.6})


def busy_cores() -> Iterator[Result]:
    def burn() -> None:
        while True:
            pass

    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            stack.enter_context(beside(burn))
        figures = rates({Tidelog: 1000, Redis: 1000}, one_at_a_time)
    yield Result("The same, with every core busy", "events/s", figures, {"Redis": 0.33})


def slow_sync() -> Iterator[Result]:
    WORK.mkdir(parents=True, exist_ok=True)
    compile = program("gcc"), "-shared", "-fPIC", "-x", "c", "-", "-o", WORK / "slow.so", "-ldl"
    subprocess.run(compile, input=SLOW_SYNC, text=True, check=True)
    figures = rates(
        {Tidelog: 300, Redis: 300}, one_at_a_time, {"LD_PRELOAD": str(WORK / "slow.so")}
    )
    yield Result(
        "The same on a quiet machine, with 2 ms more for each sync",
        "events/s",
        figures,
        {"Redis": 0.9},
    )


def sixteen() -> Iterator[Result]:
    def publisher(server: Server, numbers: range, barrier) -> None:
        client = server.client()
        publish_each(client, numbers[:1])
        barrier.wait()
        publish_each(client, numbers[1:])
        barrier.wait()

    def together(server: Server, _, numbers: range) -> float:
        barrier = multiprocessing.Barrier(17, timeout=120)
        with ExitStack() as stack:
            for first in range(16):
                stack.enter_context(beside(publisher, server, numbers[first::16], barrier))
            barrier.wait()
            return timed(barrier.wait) * len(numbers) / (len(numbers) - 16)

    figures = rates({Tidelog: 12_000, Redis: 12_000, JetStream: 4000}, together, in_order=False)
    yield Result("16 such publishers", "events/s", figures, {"Redis": 0.65, "JetStream": 2})


def batch() -> Iterator[Result]:
    counts = {
        Tidelog: 100_000,
        Redis: 50_000,
        JetStream: 3000,
        SQLite: 100_000,
        PackedRedis: 100_000,
    }
    figures = rates(counts, lambda _, client, numbers: timed(client.publish_batches, numbers))
    yield Result("Batches of 1,000", "events/s", figures, {"Redis": 3})


def stream() -> Iterator[Result]:
    counts = {Tidelog: 300_000, Redis: 50_000}
    figures = rates(counts, lambda _, client, numbers: timed(client.publish_stream, numbers))
    yield Result("bus.publisher, against pipelines", "events/s", figures, {"Redis": 6})


def latency() -> Iterator[Result]:
    def subscriber(server: Server, pipe) -> None:
        for _ in server.client().follow():
            pipe.send(time.perf_counter())

    delays: dict[str, list[float]] = {"tidelog": [], "Redis": []}
    with ExitStack() as stack:
        pairs = {}
        for kind in (Tidelog, Redis):
            server, (near, far) = stack.enter_context(running(kind)), multiprocessing.Pipe()
            stack.enter_context(beside(subscriber, server, far))
            pairs[kind.name] = server.client(), near
        for _, (name, (client, pipe)) in itertools.product(range(5), pairs.items()):
            for n in range(300):
                time.sleep(0.002)
                began = time.perf_counter()
                client.publish_one(data(n), "probe")
                delays[name].append((pipe.recv() - began) * 1000)
    figures = {name: statistics.median(samples) for name, samples in delays.items()}
    yield Result("Publish to subscriber, median", "ms", figures, {"Redis": 1.6})
    figures = {name: percentile(samples, 0.99) for name, samples in delays.items()}
    yield Result("Publish to subscriber, p99", "ms", figures)
