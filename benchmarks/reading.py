"""Workloads on a store that is already large."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import islice

from events import SUBJECTS, TYPE, batches, data, subject
from harness import Result, check_stored, medians, publish_each, running, timed
from systems import JetStream, Redis, Server, SQLite, Tidelog

from tidelog.client import Event
from tidelog.model.limits import MAX_TAIL_ENTRIES

MILLION = 1_000_000
MIB = 1 << 20
SOUGHT = range(9)
"""The subjects that are looked up, a new one in each round."""


def replay_rate(client, count: int) -> float:
    began = time.perf_counter()
    total = sum(value["n"] for value in islice(client.replay(), count))
    seconds = time.perf_counter() - began
    assert total == sum(range(count))
    return count / seconds


def subject_among_ten_million(n: int) -> str:
    """Those that are sought come a tenth as often, so each still has 100 events, evenly spread."""
    is_surplus = n % SUBJECTS in SOUGHT and n // SUBJECTS % 10
    return subject(n + len(SOUGHT) if is_surplus else n)


def find_ms(client, stored: int, subjects: Iterator[int]) -> float:
    first, began = next(subjects), time.perf_counter()
    found = [value["n"] for value in client.replay(subject(first))]
    seconds = time.perf_counter() - began
    assert found == list(range(first, stored, stored // 100))
    return seconds * 1000


def latest_ms(client, stored: int, subjects: Iterator[int]) -> float:
    first, began = next(subjects), time.perf_counter()
    (event,) = client.bus.latest("events", subject=subject(first)).values()
    seconds = time.perf_counter() - began
    assert event.data["n"] == range(first, stored, stored // 100)[-1]
    return seconds * 1000


def no_latest_ms(client, subjects: Iterator[int]) -> float:
    """The worst case, since the search goes back to the start."""
    name, began = f"absent-{next(subjects)}", time.perf_counter()
    assert not client.bus.latest("events", subject=name)
    return (time.perf_counter() - began) * 1000


def recovery_s(server: Server) -> float:
    def recover() -> None:
        server.kill()
        server.start()
        server.client().publish_one(data(0), "after")

    before, seconds = server.client().count(), timed(recover)
    assert server.client().count() == before + 1
    return seconds


def settle(server: Server) -> None:
    """Waits for background work: an index, or the rewrite of an append-only file."""
    while True:
        used = sum(sum(process.cpu_times()[:2]) for process in server.processes())
        time.sleep(1.2)
        if abs(sum(sum(process.cpu_times()[:2]) for process in server.processes()) - used) < 0.05:
            return


def large() -> Iterator[Result]:
    with ExitStack() as stack:
        ours, redis, sqlite = (stack.enter_context(running(k)) for k in (Tidelog, Redis, SQLite))
        clients = {server.name: server.client() for server in (ours, redis, sqlite)}
        for client in clients.values():
            client.publish_batches(range(MILLION))
        jetstream = stack.enter_context(running(JetStream, syncing=False))
        nats = stack.enter_context(closing(jetstream.client()))
        nats.fill(range(MILLION))
        for server in (ours, redis, jetstream):
            settle(server)

        trials = {name: partial(replay_rate, client, MILLION) for name, client in clients.items()}
        figures = medians(trials | {"JetStream": partial(replay_rate, nats, 100_000)}, 3)
        yield Result("Replay of 1M events, parsed", "events/s", figures, {"Redis": 2})

        pair = {"tidelog": clients["tidelog"], "JetStream": nats}
        figures = medians({n: partial(find_ms, c, MILLION, iter(SOUGHT)) for n, c in pair.items()})
        yield Result("One subject's 100 events among 1M", "ms", figures, {"JetStream": 1})

        figures = {server.name: server.memory() / MIB for server in (ours, redis, jetstream)}
        yield Result("Memory (PSS) at 1M", "MiB", figures | {"the limit": 150}, {"the limit": 1})

        ours.kill()  # Two nodes would share pages, and PSS would charge each with half.
        ten = stack.enter_context(running(Tidelog))
        client = ten.client()
        client.publish_batches(range(10 * MILLION), subject_among_ten_million)
        settle(ten)
        replay_rate(client, 10 * MILLION)  # As at 1M, memory is measured after the reader's work.
        figures = {"tidelog": ten.memory() / MIB, "the limit": 150}
        yield Result("Memory (PSS) at 10M", "MiB", figures, {"the limit": 1})

        ours.start()
        sizes = {"at 10M": (client, 10 * MILLION), "at 1M": (ours.client(), MILLION)}
        figures = medians({name: partial(replay_rate, *size) for name, size in sizes.items()}, 3)
        yield Result("Replay at ten times the size", "events/s", figures, {"at 1M": 0.9})
        figures = medians({n: partial(find_ms, *size, iter(SOUGHT)) for n, size in sizes.items()})
        yield Result("One subject's 100 events among 10M", "ms", figures, {"at 1M": 2})
        trials = {name: partial(latest_ms, *size, iter(SOUGHT)) for name, size in sizes.items()}
        yield Result("`latest` of one subject", "ms", medians(trials, 9), {"at 1M": 2})
        trials = {name: partial(no_latest_ms, own[0], iter(SOUGHT)) for name, own in sizes.items()}
        yield Result("`latest` of a subject with no event", "ms", medians(trials, 9), {"at 1M": 2})

        servers = {"tidelog": ours, "Redis": redis, "at 10M": ten}
        figures = medians({name: partial(recovery_s, server) for name, server in servers.items()})
        pair = {"at 10M": figures.pop("at 10M"), "at 1M": figures["tidelog"]}
        yield Result("kill -9 to first acknowledgement, 1M", "s", figures, {"Redis": 1})
        yield Result("The same at ten times the size", "s", pair, {"at 1M": 1.5})

        ours.pack()
        redis.rewrite()
        settle(ours)
        replay_rate(ours.client(), MILLION)
        figures = {
            server.name: server.disk() / MILLION for server in (ours, redis, jetstream, sqlite)
        }
        with running(Redis, rewrites=False) as plain:
            plain.client().publish_batches(range(MILLION // 10))
            figures["Redis, never rewritten"] = plain.disk() / (MILLION // 10)
        yield Result("Disk per event, packed or rewritten", "B", figures, {"Redis": 0.5})


def dedup_memory() -> Iterator[Result]:
    used = []
    for given in (False, True):
        with running(Tidelog) as server:
            bus = server.client().bus
            for batch in batches(range(1_200_000)):
                ids = [f"order-{n}" if given else None for n in batch]
                bus.publish_many(
                    "events", [Event(data(n), id, type=TYPE) for n, id in zip(batch, ids)]
                )
            settle(server)
            used.append(server.memory() / MIB)
    figures = {"tidelog": used[1] - used[0], "the limit": 80}
    yield Result("What a full dedup window adds", "MiB", figures, {"the limit": 1})


def written_singly() -> Iterator[Result]:
    count = 40_000
    with running(Tidelog, cache_size=0) as ours, running(Redis) as redis:
        publish_each(ours.client(), range(count))
        redis.client().publish_batches(range(count))  # Redis stores them alike either way.
        settle(ours)
        figures = medians({s.name: partial(replay_rate, s.client(), count) for s in (ours, redis)})
        yield Result("Replay of events written one at a time", "events/s", figures, {"Redis": 2})

        more = range(count, count + MAX_TAIL_ENTRIES // 2)
        publish_each(ours.client(), more)
        redis.client().publish_batches(more)
        trials = {s.name: partial(replay_rate, s.client(), more.stop) for s in (ours, redis)}
        yield Result("Their replay with half a tail still unpacked", "events/s", medians(trials))
        check_stored(ours.client(), more.stop)
