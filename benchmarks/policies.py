"""What policies cost a publisher."""

from collections.abc import Iterator
from itertools import count

from harness import Result, check_stored, medians, publish_each, running, timed
from systems import Tidelog

KINDS = (
    {"age": "7d"},
    {"size": "100MB"},
    {"latest": True},
    {"until_peer": "hub", "size": "10MB"},
    {"until_consumer": "billing", "priority": "high"},
)


def hundred_policies() -> Iterator[Result]:
    """One of them gives the channel that is written an age, a size and a peer to wait for."""

    def trial(client, write, size: int, firsts: Iterator[int]):
        def rate() -> float:
            first = next(firsts)
            return size / timed(write, client, range(first, first + size))

        return rate

    for title, write, size in (
        ("One event at a time, with policies", publish_each, 200),
        ("Batches of 1,000, with policies", lambda own, part: own.publish_batches(part), 5000),
    ):
        with running(Tidelog) as ruled, running(Tidelog) as plain:
            for n in range(99):
                ruled.process.set_channel(f"site-{n}.*", **KINDS[n % len(KINDS)])
            ruled.process.set_channel("ev*", age="7d", size="10GB", until_peer="hub")
            clients, rounds = {"100 policies": ruled.client(), "none": plain.client()}, 101
            trials = {
                n: trial(client, write, size, count(0, size)) for n, client in clients.items()
            }
            yield Result(title, "events/s", medians(trials, rounds), {"none": 1})
            check_stored(clients["100 policies"], rounds * size)
