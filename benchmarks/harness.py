"""Runs rounds in turn, keeps medians, and cleans up after every server."""

import multiprocessing
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from events import TYPE, data, readings, subject
from systems import Server

ROUNDS = 5
WORK = Path(__file__).parents[1] / "build" / "bench"
"""In the checkout, because /tmp is often in memory, where a sync costs nothing."""


@dataclass
class Result:
    """The first figure is compared with each of the others."""

    title: str
    unit: str
    figures: dict[str, float]
    targets: dict[str, float] = field(default_factory=dict)
    """For a rate, the least that the ratio may be; for a cost, the most."""

    @property
    def is_rate(self) -> bool:
        return self.unit.endswith("/s")

    def ratios(self) -> dict[str, float]:
        first, *others = self.figures
        return {name: self.figures[first] / self.figures[name] for name in others}

    def meets(self, name: str) -> bool:
        ratio, target = self.ratios()[name], self.targets[name]
        return ratio >= target if self.is_rate else ratio <= target


@contextmanager
def unstarted(kind: type[Server], environment: dict | None = None) -> Iterator[Server]:
    WORK.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=WORK))
    server = kind(folder / "data", environment)
    try:
        yield server
    finally:
        server.kill()
        shutil.rmtree(folder)


@contextmanager
def running(kind: type[Server], environment: dict | None = None, **settings) -> Iterator[Server]:
    with unstarted(kind, environment) as server:
        server.start(**settings)
        yield server


def medians(trials: dict[str, Callable[[], float]], rounds: int = ROUNDS) -> dict[str, float]:
    """Each round tries every system, so a noisy moment falls on all of them."""
    samples = [[trial() for trial in trials.values()] for _ in range(rounds)]
    return dict(zip(trials, map(statistics.median, zip(*samples))))


def timed(action: Callable, *arguments: object) -> float:
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def publish_each(client, numbers: range) -> None:
    if hasattr(client, "publish_each"):
        return client.publish_each(numbers)
    for n in numbers:
        client.publish_one(data(n), subject(n))
    return None


def check_stored(client, count: int, in_order: bool = True) -> None:
    """Every event reads back once, unaltered."""
    numbers = []
    for event in client.stored():
        numbers.append(n := event[2]["n"])
        assert event == (TYPE, subject(n), data(n)), event
    assert (numbers if in_order else sorted(numbers)) == list(range(count)), len(numbers)


def check_readings(client, count: int) -> None:
    for event, reading in zip(client.stored(), islice(readings(), count), strict=True):
        assert event == (TYPE, reading[1], reading[0]), event


@contextmanager
def beside(target: Callable, *arguments: object) -> Iterator[multiprocessing.Process]:
    """Runs a function in another process, for as long as the block lasts at most."""
    process = multiprocessing.get_context("fork").Process(target=target, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def percentile(samples: list[float], share: float) -> float:
    return sorted(samples)[int(len(samples) * share)]
