"""How fast an empty node catches up over loopback, beside a Redis replica."""

import time
from collections.abc import Iterator
from functools import partial

from harness import Result, check_stored, medians, publish_each, running
from reading import settle
from systems import Redis, Server, Tidelog


def tidelog_catch_up_rate(source: Server, count: int) -> float:
    with running(Tidelog) as copy:
        client = copy.client()
        source.process.add_peer("copy", copy.process.key)
        began = time.perf_counter()
        copy.process.add_peer("source", source.process.key, source.process.address)
        client.bus.sync()
        seconds = time.perf_counter() - began
        check_stored(client, count)
    return count / seconds


def redis_catch_up_rate(source: Server, count: int) -> float:
    with running(Redis) as copy:
        client = copy.client()
        began = time.perf_counter()
        client.redis.replicaof("127.0.0.1", source.port)
        while True:  # Like a node, the replica is done when it has the events on its own disk.
            info = client.redis.info()
            is_writing = info["aof_rewrite_in_progress"] or info["aof_rewrite_scheduled"]
            if info["master_link_status"] == "up" and not is_writing:
                break
            time.sleep(0.002)
        seconds = time.perf_counter() - began
        check_stored(client, count)
    return count / seconds


def catch_up_rates(ours: Server, count: int) -> dict[str, float]:
    with running(Redis) as redis:
        redis.client().publish_batches(range(count))  # It stores them alike either way.
        for server in (ours, redis):
            settle(server)
        trials = {"tidelog": (tidelog_catch_up_rate, ours), "Redis": (redis_catch_up_rate, redis)}
        return medians({name: partial(*trial, count) for name, trial in trials.items()}, 3)


def speed() -> Iterator[Result]:
    with running(Tidelog, listen="127.0.0.1:0", cache_size=0) as ours:
        publish_each(ours.client(), range(40_000))
        figures = catch_up_rates(ours, 40_000)
    yield Result("Catch-up of 40,000 events written singly", "events/s", figures, {"Redis": 1.5})
    with running(Tidelog, listen="127.0.0.1:0") as ours:
        ours.client().publish_batches(range(200_000))
        figures = catch_up_rates(ours, 200_000)
    yield Result("Catch-up of 200,000 written in batches", "events/s", figures, {"Redis": 2})
