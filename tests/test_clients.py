"""`bus.publisher`, the asyncio client, and Ctrl-C."""

import asyncio
import os
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from support import wait_for
from tidelog.client import (
    ConflictError,
    Event,
    InvalidConfigError,
    InvalidEventError,
    JournalWriteFailedError,
    OutcomeUnknownError,
    connect_async,
)


def test_publisher_keeps_order_and_is_durable_on_exit(start):
    node = start(max_batch_size="64KiB")
    with node.bus.publisher("c") as out:
        reading = {}
        for reading["n"] in range(30_000):
            out.send(reading, subject="s")
        out.send(Event(b"\0", "x"))
        out.send(b"\0", id="x")
    assert node.restart().data() == [*({"n": n} for n in range(30_000)), b"\0"]
    assert (out.published, out.duplicates) == (30_001, 1)
    assert out.cursor == node.bus.status()["head"]


def test_publisher_sends_without_waiting_to_be_flushed_and_threads_may_share_it(shared, channel):
    with shared.bus.publisher(channel) as out, ThreadPoolExecutor(4) as pool:
        out.send(-1)
        wait_for(lambda: shared.data(channel) == [-1])
        list(pool.map(out.send, range(2000)))
    assert sorted(shared.data(channel)) == list(range(-1, 2000))


def test_publisher_stores_all_before_a_bad_event_and_nothing_after(shared, channel):
    with pytest.raises(InvalidEventError), shared.bus.publisher(channel) as out:
        for n in range(1000):
            out.send(n, type="" if n == 700 else "t")
    assert shared.data(channel) == list(range(700)) and out.published == 700


def test_publisher_holds_the_sender_back_and_never_drops_a_failure(start):
    node, sent = start(faults=True, write_timeout="60s"), []
    node.faults.set("before-sync.seg")

    def send():
        with node.bus.publisher("c") as out:
            for n in range(1000):
                out.send(bytes(100_000))
                sent.append(n)

    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send)
        node.faults.wait_until_reached("before-sync.seg")
        wait_for(lambda: len(sent) > 20)
        node.bus.status()
        assert len(sent) < 50
        node.faults.set("before-sync.seg", "fail")
        with pytest.raises(JournalWriteFailedError):
            sending.result()


def test_publisher_that_is_never_closed_flushes_at_exit(shared, channel):
    script = f"from tidelog.client import *; connect('{shared.dir}').publisher('{channel}').send(1)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert shared.data(channel) == [1]


def test_async_client_has_the_same_api(shared, channel):
    async def main():
        async with connect_async(shared.dir) as bus:
            live = await bus.subscribe(channel)
            first = await bus.publish(channel, 0, expect="0")
            with pytest.raises(ConflictError):
                await bus.publish(channel, 0, expect="0")
            await bus.publish_many(channel, [Event(1), Event(2)])
            async with bus.publisher(channel) as out:
                for n in range(3, 50_000):
                    await out.send(n)
            assert [event.data async for event in bus.read(channel)] == list(range(50_000))
            assert (await live.poll(1)).events[0].cursor == live.cursor == first.cursor
            async with bus.subscribe(channel, consumer=channel) as named:
                await named.commit((await named.poll(10)).cursor)
            assert {"name": channel, "lag": 49_990}.items() <= (await bus.consumers())[0].items()
            assert (await bus.status())["healthy"]
            with pytest.raises(InvalidEventError):
                async with bus.publisher(channel) as out:
                    await out.send(1, type="")

    asyncio.run(main())


def test_cancellation_loses_no_event_and_mixes_up_no_reply(shared, channel):
    receipts = []

    async def main():
        draw, seen = random.Random(1), []

        async def briefly(call):
            with suppress(TimeoutError):
                return await asyncio.wait_for(call, draw.random() * 0.003)

        async def publish(n):
            receipt = await briefly(bus.publish(channel, n, id=str(n)))
            receipts.append(receipt or await bus.publish(channel, n, id=str(n)))

        async def read():
            while len(seen) < 100:
                if page := await briefly(live.poll(3)):
                    seen.extend(page.events)
                if event := await briefly(anext(live)):
                    seen.append(event)
                seen.extend((await live.poll(1, timeout=0)).events)

        async with connect_async(shared.dir) as bus, bus.subscribe(channel) as live:
            reader = asyncio.create_task(read())
            for first in range(0, 100, 10):
                await asyncio.gather(*map(publish, range(first, first + 10)))
            await reader
        return seen

    assert asyncio.run(main()) == list(shared.bus.read(channel))
    assert sorted(shared.data(channel)) == list(range(100))
    assert {(r.id, r.cursor) for r in receipts} == {
        (e.id, e.cursor) for e in shared.bus.read(channel)
    }


def test_async_work_ends_when_cancelled_and_loops_in_threads_may_share_a_client(start, tmp_path):
    node = start()
    bus = connect_async(node.dir)
    threads = [threading.Thread(target=asyncio.run, args=(bus.publish("c", n),)) for n in (1, 2)]
    for thread in threads:
        thread.start()

    async def main():
        touch = lambda event: (tmp_path / str(event.data)).touch()  # noqa: E731
        work = asyncio.create_task(bus.work("c", touch, consumer="x", processes=1))
        await asyncio.to_thread(wait_for, lambda: all((tmp_path / n).exists() for n in "12"))
        work.cancel()
        with suppress(asyncio.CancelledError):
            await work

    asyncio.run(main())
    assert node.bus.consumers()[0]["lag"] == 0


@pytest.mark.parametrize(
    "wait",
    [
        "s = connect(d).subscribe('c'); print(flush=True); s.poll(timeout=600)",
        "async def main():\n s = await connect_async(d).subscribe('c'); print(flush=True)\n"
        " await s.poll(timeout=600)\nasyncio.run(main())",
    ],
    ids=["blocking", "asyncio"],
)
def test_ctrl_c_ends_a_wait(shared, wait):
    script = f"import asyncio\nfrom tidelog.client import *\nd = '{shared.dir}'\n{wait}"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as waiting:
        waiting.stdout.readline()
        waiting.send_signal(signal.SIGINT)
        assert waiting.wait(8) == -signal.SIGINT


def test_cancelled_async_publisher_says_that_its_events_may_be_lost(shared, channel, caplog):
    async def main():
        async with connect_async(shared.dir) as bus:
            with suppress(asyncio.CancelledError):
                async with bus.publisher(channel) as out:
                    await out.send(1)
                    raise asyncio.CancelledError
            with pytest.raises(OutcomeUnknownError):
                await out.flush()

    asyncio.run(main())
    assert "last 1 event may not be stored" in caplog.text


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_publisher_refuses_sends_after_a_fork(shared, channel):
    with shared.bus.publisher(channel) as out:
        if (child := os.fork()) == 0:
            try:
                out.send("child")
            finally:
                os._exit(isinstance(sys.exception(), InvalidConfigError))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
        out.send("parent")
    assert shared.data(channel) == ["parent"]
