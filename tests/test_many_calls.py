"""One client with more calls than it has connections, descriptors or sockets for."""

import asyncio
import resource
import subprocess
import sys
import textwrap

import psutil
import pytest

from support.nodes import Node
from tidelog.client import Event, NodeUnavailableError, connect_async
from tidelog.transport.directory.keys import ensure_keys, format_key
from tidelog.transport.directory.layout import NodeDirectory


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    node = Node(tmp_path_factory.mktemp("many") / "a", listen="127.0.0.1:0", write_timeout="60s")
    node.start()
    (home := NodeDirectory(node.dir.with_name("client"))).create()
    node.process.add_client("app", format_key(ensure_keys(home).public), read="*", write="*")
    node.places = {
        "local": (str(node.dir), None),
        "remote": (f"tidelog://{node.address}/{node.key}", str(home.path)),
    }
    yield node
    node.bus.close()
    node.stop()


@pytest.fixture(params=["local", "remote"])
def place(request):
    return request.param


def run(node, place, channel, program, descriptors=1024, first=""):
    """Runs a program under `ulimit -n`, which it must leave as it is. Returns what it printed."""
    where, home = node.places[place]
    script = f"""{first}
import asyncio, os, resource, threading
from functools import partial
from tidelog.client import *
limits = {descriptors}, resource.getrlimit(resource.RLIMIT_NOFILE)[1]
resource.setrlimit(resource.RLIMIT_NOFILE, limits)
connect, connect_async = (partial(f, {where!r}, dir={home!r}) for f in (connect, connect_async))
channel = {channel!r}
{textwrap.dedent(program)}
assert resource.getrlimit(resource.RLIMIT_NOFILE) == limits
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0 and not result.stderr, result.stderr
    return result.stdout.splitlines()


@pytest.mark.soak
def test_five_thousand_gathered_publishes_are_all_served(node, place, channel):
    program = """
        async def main():
            async with connect_async(100) as bus:
                await asyncio.gather(*(bus.publish(channel, n) for n in range(5000)))
        asyncio.run(main())
    """
    run(node, place, channel, program)
    assert sorted(node.data(channel)) == list(range(5000))


def test_two_thousand_long_polls_leave_room_for_the_publish_that_ends_them(node, place, channel):
    program = """
        async def main():
            async with connect_async(100) as bus:
                waiting = await asyncio.gather(*(bus.subscribe(channel) for _ in range(2000)))
                polls = asyncio.gather(*(each.poll(timeout=100) for each in waiting))
                for _ in range(20):
                    await bus.publish(channel + ".other")
                await bus.publish(channel, "news")
                print(sum(page.events[0].data == "news" for page in await polls))
        asyncio.run(main())
    """
    assert run(node, place, channel, program) == ["2000"]


def test_polls_that_share_a_connection_end_one_by_one_and_outlive_the_broker(start):
    node = start()

    async def main():
        async with connect_async(node.dir, 60) as bus:
            waiting = [await bus.subscribe(f"c{n}") for n in range(200)]
            polls = [asyncio.create_task(each.poll(timeout=60)) for each in waiting]
            await bus.publish("c199", 199)
            assert (await polls.pop()).events[0].data == 199
            for poll in polls[:50]:
                poll.cancel()
            for each in waiting[50:100]:
                await each.close()
            ended = await asyncio.gather(*polls[:100], return_exceptions=True)
            assert {error.code for error in ended[50:]} == {"subscription_not_found"}
            node.kill_actor("broker")
            await asyncio.gather(*(bus.publish(f"c{n}", n) for n in range(199)))
            pages = await asyncio.gather(*polls[100:], *(each.poll() for each in waiting[:50]))
            assert [page.events[0].data for page in pages] == [*range(100, 199), *range(50)]

    before = psutil.Process().num_fds()
    asyncio.run(main())
    node.bus.close()
    assert psutil.Process().num_fds() <= before


def test_call_whose_turn_never_comes_is_told_the_limit_and_stores_nothing(start):
    node = start(faults=True, write_timeout="60s")

    async def main():
        async with connect_async(node.dir, 1) as bus:
            await bus.publish("warm")
            node.faults.set("before-sync.seg")
            bus._flows.conversation.timeout_s = 60
            ahead = asyncio.gather(*(bus.publish("c", n) for n in range(64)))
            await asyncio.sleep(0)
            bus._flows.conversation.timeout_s = 0.2
            with pytest.raises(NodeUnavailableError, match="64 calls at once"):
                await bus.publish("c", "late")
            node.faults.clear()
            await ahead

    asyncio.run(main())
    assert sorted(node.data("c")) == list(range(64))


def test_large_messages_cross_an_asyncio_connection_both_ways(node, place, channel):
    async def main():
        where, home = node.places[place]
        async with connect_async(where, 60, dir=home) as bus:
            await bus.publish_many(channel, [Event(data)] * 6)
            return [event.data async for event in bus.read(channel)]

    data = bytes(range(256)) * 4000
    assert asyncio.run(main()) == [data] * 6


def test_any_shortage_of_descriptors_is_named_and_passes(node, place, channel):
    program = """
        bus, async_bus = connect(0.05), connect_async(0.05)
        loop, held = asyncio.new_event_loop(), []
        try:
            while True:
                held.append(os.open(os.devnull, os.O_RDONLY))
        except OSError:
            pass
        for _ in range(16):
            for call in bus.subscribe, lambda c: loop.run_until_complete(async_bus.subscribe(c)):
                try:
                    call(channel)
                except NodeUnavailableError as error:
                    print(error)
            os.close(held.pop())
        for fd in held:
            os.close(fd)
        connect().publish(channel, 1)
    """
    errors = run(node, place, channel, program, descriptors=64)
    assert all("Too many open files" in error and "ulimit -n" in error for error in errors[:2])
    assert node.data(channel) == [1]


@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 2048, reason="ulimit -Hn")
def test_running_out_of_zeromq_sockets_is_named(node, channel):
    program = """
        import zmq
        from tidelog.transport.sockets.zeromq import context
        held = []
        try:
            while True:
                held.append(context().socket(zmq.PAIR))
        except zmq.ZMQError:
            pass
        for _ in range(2):
            try:
                connect(0.2).publish(channel)
            except NodeUnavailableError as error:
                print(error)
            held.pop().close()
        for socket in held:
            socket.close()
        connect().publish(channel, 1)
    """
    errors = run(node, "remote", channel, program, descriptors=2048)
    assert ["1,023 sockets" in error for error in errors] == [True, True]
    assert node.data(channel) == [1]


def test_threads_that_outnumber_the_descriptors_all_get_their_turn(node, place, channel):
    program = """
        bus, go = connect(30), threading.Barrier(150)
        def publish(n):
            go.wait()
            bus.publish(channel, n)
        threads = [threading.Thread(target=publish, args=[n]) for n in range(150)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    """
    run(node, place, channel, program, descriptors=64)
    assert sorted(node.data(channel)) == list(range(150))


def test_other_greenlets_run_during_a_poll(node, place, channel):
    """The poll can only end with an event, and that takes a hundred turns of another greenlet."""
    program = """
        from gevent import sleep, spawn
        bus = connect()
        waiting = bus.subscribe(channel)
        def publish():
            for _ in range(100):
                sleep(0.001)
            bus.publish(channel, 1)
        spawn(publish)
        print([event.data for event in waiting.poll(timeout=4).events])
    """
    patch = "import gevent.monkey; gevent.monkey.patch_all()"
    assert run(node, place, channel, program, first=patch) == ["[1]"]


def test_descriptor_that_zeromqs_own_thread_could_not_get_is_named(node, channel):
    """Another thread can free one before the caller looks, and libzmq reports nothing."""
    program = """
        import zmq
        from tidelog.transport.sockets import zeromq
        from tidelog.transport.sockets.connection import Connection
        def connect_with_none_free(socket, address, connect=zmq.Socket.connect):
            if address.startswith("tcp"):
                resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            connect(socket, address)
        zmq.Socket.connect, zeromq.require_descriptors = connect_with_none_free, lambda count: None
        try:
            Connection(connect()._flows.target).dial()
        except NodeUnavailableError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    """
    (error,) = run(node, "remote", channel, program)
    assert "ulimit -n" in error
