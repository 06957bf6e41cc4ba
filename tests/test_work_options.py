"""What `work` takes, and pools that run in their caller."""

import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from decimal import Decimal

import pytest

from support import only_error, tidelog
from support.pools import dead_list, drain, lag
from tidelog.client import Event, InvalidConfigError, connect_async
from tidelog.client.pool.in_caller import _LoopWorker


@pytest.mark.parametrize("processes", [0, 2])
def test_handler_publishes_through_its_bus_and_drain_waits_for_that(shared, channel, processes):
    bus = shared.bus
    bus.publish(channel, 5)
    drain(
        shared, channel, lambda e: e.data and bus.publish(channel, e.data - 1), processes=processes
    )
    assert (shared.data(channel), lag(shared, channel)) == ([5, 4, 3, 2, 1, 0], 0)


def test_handler_runs_in_the_calling_thread_in_order_and_nothing_is_left(shared, channel):
    def handle(event):
        with lock:
            seen.append((event.data, threading.current_thread()))

    def surroundings():
        return threading.enumerate(), list(map(signal.getsignal, (signal.SIGTERM, signal.SIGUSR2)))

    lock, seen, before = threading.Lock(), [], surroundings()
    shared.bus.publish_many(channel, [Event(n, subject=str(n % 7 % 3)) for n in range(3000)])
    drain(shared, channel, handle)
    drain(shared, channel, handle)
    assert (seen, surroundings()) == (
        [(n, threading.current_thread()) for n in range(3000)],
        before,
    )


@pytest.mark.parametrize(("leaving", "dead"), [(KeyboardInterrupt, 0), (SystemExit, 1)])
def test_what_ends_a_program_leaves_the_pool_and_only_ctrl_c_is_no_try(
    shared, channel, leaving, dead
):
    def handle(event):
        if event.data == 1:
            raise leaving

    shared.fill(channel, 3)
    with pytest.raises(leaving):
        drain(shared, channel, handle, attempts=1)
    assert (len(dead_list(shared, channel)), lag(shared, channel)) == (dead, 2 - dead)


@pytest.mark.parametrize(("processes", "batch"), [(0, None), (0, 10), (1, 10)])
def test_event_that_does_not_fit_the_model_is_set_aside_at_once(shared, channel, processes, batch):
    @dataclass
    class Placed:
        total: Decimal

    def handle(given):
        for event in given if batch else [given]:
            bus.publish(f"{channel}.seen", event.data == Placed(Decimal("9.90")))

    bus, good = shared.bus, Placed(Decimal("9.90"))
    bus.publish_many(channel, [Event(data, subject="s") for data in (good, {}, b"x", good)])
    drain(shared, channel, handle, model=Placed, processes=processes, batch=batch, backoff="1h")
    missing, _ = rows = dead_list(shared, channel)
    assert ([row["attempts"] for row in rows], shared.data(f"{channel}.seen")) == (
        [1, 1],
        [True] * 2,
    )
    assert missing["error"].startswith("invalid_event") and "total" in missing["error"]


MODELS = """
from __future__ import annotations
import dataclasses, sys, typing, msgspec, pydantic
from decimal import Decimal
from tidelog.client import connect

class Base(msgspec.Struct, kw_only=True, rename="camel", tag=True):
    line_count: int = 1
    notes: list[str] = []

class Struct(Base):
    total: typing.Annotated[Decimal, msgspec.Meta(title="Total")]
    part: Struct | None = None
    RATE: typing.ClassVar[int] = 2
    def __post_init__(self):
        self.line_count = min(self.line_count, 5) * Struct.RATE // 2

@dataclasses.dataclass
class Plain:
    total: Decimal

class Pydantic(pydantic.BaseModel):
    total: Decimal

price = Decimal("9.90")
values = Struct(price, Struct(price), line_count=3), Plain(price), Pydantic(total=price)
models = {type(value).__name__: type(value) for value in values}
_, directory, channel = sys.argv
bus = connect(directory)
for value in values:
    bus.publish(channel, value, type=type(value).__name__)
bus.publish(channel, {"total": 1, "lineCount": 9}, type="Struct")
handle = lambda event: print(event.data in values or event.data.line_count)
bus.work(channel, handle, consumer=channel, model=models, processes=1, attempts=1, drain=True)
"""


def test_models_that_a_script_defines_reach_its_workers_whole(shared, channel):
    printed = subprocess.check_output(
        [sys.executable, "-c", MODELS, shared.dir, channel], text=True
    )
    assert printed.split() == ["True", "True", "True", "5"]


def test_pool_reads_several_channels_and_skips_replies_and_others_dead_letters(start):
    node, seen = start(), []
    for channel in ("a", "b", "c", "dead.other", "dead.x"):
        node.bus.publish(channel, id="same")
    node.bus.publish("a", id="answer", extensions={"inreplyto": "same"})
    drain(
        node,
        ["b", "a"],
        lambda event: seen.append(event.channel) or 1 / 0,
        consumer="x",
        attempts=1,
    )
    assert (seen, [row["channel"] for row in dead_list(node, "x")[1:]]) == (["a", "b"], ["a", "b"])
    drain(node, "*,dead.x", lambda event: seen.append(event.channel), consumer="y")
    assert (seen[2:], lag(node, "y")) == (["a", "b", "c", *["dead.x"] * 3], 0)


def test_start_counts_only_for_a_new_consumer(shared, channel):
    receipts = shared.fill(channel, 4)
    for number, (start, expected) in enumerate(
        [({"after": receipts[0].cursor}, 3), ({"last": 2}, 2), ({"since": "2999-01-01"}, 0)]
    ):
        seen = []
        for _ in ("new", "old"):
            drain(shared, channel, seen.append, consumer=f"{channel}{number}", **start)
        assert len(seen) == expected
    work = "work", channel, "--consumer", channel, "--drain", "--dir", shared.dir
    assert tidelog(*work, "--last", 1, "cat").stdout.count('"data":') == 1
    assert "No module" in only_error(tidelog(*work, "--processes=0", "--handler=no:f", status=1))


@pytest.mark.parametrize(
    "options",
    [
        {"processes": -1},
        {"batch": 0},
        {"batch": True},
        {"job_timeout": 0},
        {"grace": "soon"},
        {"model": threading.Thread},
        {"after": "0", "last": 1},
    ],
    ids=str,
)
def test_bad_option_is_named_and_makes_no_consumer(shared, options):
    with pytest.raises(InvalidConfigError, match=next(iter(options))):
        drain(shared, "never", print, **options)
    assert lag(shared, "never") is None


def test_what_cannot_be_done_in_the_caller_is_refused(shared, channel):
    async def from_a_loop():
        with pytest.raises(InvalidConfigError, match="connect_async"):
            drain(shared, channel, asyncio.sleep)
        async with connect_async(shared.dir) as bus:
            with pytest.raises(InvalidConfigError, match="async def"):
                await bus.work(channel, print, consumer=channel, processes=0, job_timeout=1)

    asyncio.run(from_a_loop())
    with ThreadPoolExecutor() as threads, pytest.raises(InvalidConfigError, match="main thread"):
        threads.submit(drain, shared, channel, print, job_timeout=1).result()


def test_async_client_runs_its_handler_on_its_own_loop(shared, channel):
    async def main():
        async def handle(event):
            loops.add(asyncio.get_running_loop())
            try:
                await asyncio.sleep(event.data)
            finally:
                await bus.publish(f"{channel}.ended", event.data)

        loops, seen = set(), []
        options = {"processes": 0, "drain": True, "attempts": 1}
        async with connect_async(shared.dir) as bus:
            await bus.work(channel, handle, consumer=channel, job_timeout=2, **options)
            await bus.work(channel, seen.append, consumer=f"{channel}2", **options)
        assert (loops, len(seen)) == ({asyncio.get_running_loop()}, 2)

    shared.bus.publish_many(channel, [Event(600), Event(0)])
    asyncio.run(main())
    assert (shared.data(f"{channel}.ended"), shared.data(f"dead.{channel}")) == ([600, 0], [600])


def test_job_whose_time_was_up_before_its_loop_began_it_is_ended(shared, channel, monkeypatch):
    async def main():
        async with connect_async(shared.dir) as bus:
            options = {"processes": 0, "drain": True, "attempts": 1, "job_timeout": 0.01}
            async with asyncio.timeout(30):
                await bus.work(channel, hang, consumer=channel, grace=0, **options)

    async def hang(event):
        await asyncio.sleep(40)

    async def call_late(worker, order):
        was_interrupted.wait()  # As if another task held up the loop.
        return await call(worker, order)

    was_interrupted, call, interrupt = threading.Event(), _LoopWorker._call, _LoopWorker.interrupt
    monkeypatch.setattr(_LoopWorker, "_call", call_late)
    monkeypatch.setattr(_LoopWorker, "interrupt", lambda w: (interrupt(w), was_interrupted.set()))
    monkeypatch.setattr("tidelog.client.pool.dispatcher._CLEANUP_S", 0.1)
    monkeypatch.setattr("tidelog.client.pool.dispatcher._STUCK_S", 0.1)
    shared.bus.publish(channel)
    asyncio.run(main())
    assert "job_timeout" in dead_list(shared, channel)[0]["error"]


@pytest.mark.parametrize(("grace", "left"), [("1m", 0), (0, 1)])
def test_cancelled_async_work_gives_its_handler_the_grace(shared, channel, grace, left):
    async def main():
        async def handle(event):
            began.set()
            await go.wait()

        began, go = asyncio.Event(), asyncio.Event()
        async with connect_async(shared.dir) as bus:
            work = bus.work(channel, handle, consumer=channel, processes=0, grace=grace)
            task = asyncio.create_task(work)
            await began.wait()
            task.cancel()
            if grace:
                await bus.status()
                go.set()
            with pytest.raises(asyncio.CancelledError):
                await task

    shared.bus.publish(channel)
    asyncio.run(main())
    assert lag(shared, channel) == left
