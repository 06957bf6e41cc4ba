"""Release 1's clients work against our node, and ours against its node."""

import json
import signal
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from support import json_lines, only_error, wait_for
from support.nodes import Node, link
from support.releases import OURS
from tidelog.client import Event, TidelogError, connect, connect_async


@pytest.fixture(scope="module", params=["old client, new node", "new client, old node"])
def pair(request, release1, tmp_path_factory):
    """A node that lists a remote client, and the other release."""
    client, release = (release1, OURS) if request.param.startswith("old") else (OURS, release1)
    folder = tmp_path_factory.mktemp("pair")
    node = Node(folder / "a", release=release, listen="127.0.0.1:0").start()
    with ExitStack() as stack:
        stack.callback(node.stop)
        stack.enter_context(node.bus)
        key = client.tidelog("key", "--dir", folder / "app").stdout.strip()
        client.tidelog(
            "client", "add", "app", "--key", key, "--read=*", "--write=*", "--dir", node.dir
        )
        node.bus.status()  # The peer link reads its roster again before it answers this.
        yield SimpleNamespace(node=node, client=client, home=folder / "app")


@pytest.fixture(params=["local", "remote"])
def way(request, pair):
    """How the client reaches the node: the arguments of `connect`, and a command's flags."""
    node = pair.node
    if request.param == "local":
        return SimpleNamespace(target=(node.dir, None), flags=("--dir", node.dir))
    url = f"tidelog://{node.address}/{node.key}"
    return SimpleNamespace(target=(url, pair.home), flags=("--url", url, "--dir", pair.home))


def blocking_program(target, home, channel):
    with connect(target, dir=home) as bus:
        live = bus.subscribe(channel, type="order.*")
        first = bus.publish(channel, 1, id="x", type="order.placed", subject="s", expect="0")
        batch = bus.publish_many(channel, [Event(id="x"), Event(bytes(900_000), type="image")])
        with bus.publisher(channel) as out:
            for n in range(3000):
                out.send(n)
        try:
            bus.publish(channel, 2, subject="s", expect="0")
        except TidelogError as error:
            refusal = error.code
        with bus.subscribe(channel, subject="s", consumer=channel) as consumer:
            consumer.commit(consumer.poll().cursor)
        bus.publish(channel, 3, subject="s", expect=first.cursor)
        return {
            "live": [event.data for event in live.poll().events],
            "duplicates": [receipt.cursor == first.cursor for receipt in batch],
            "refusal": refusal,
            "image": [len(event.data) for event in bus.read(channel, type="image")],
            "last": [event.data for event in bus.read(channel, last=2)],
            "count": len(list(bus.read(channel, since="1h"))),
            "resumed": bus.subscribe(channel, subject="s", consumer=channel).poll().events[0].data,
            "healthy": bus.status()["healthy"],
        }


def test_blocking_client(pair, way, channel):
    assert pair.client.call(blocking_program, *way.target, channel) == {
        "live": [1],
        "duplicates": [True, False],
        "refusal": "conflict",
        "image": [900_000],
        "last": [2999, 3],
        "count": 3003,
        "resumed": 3,
        "healthy": True,
    }


async def asyncio_program(target, home, channel):
    import asyncio

    async with connect_async(target, dir=home) as bus, bus.subscribe(channel) as live:
        abandoned = asyncio.create_task(live.poll(timeout=60))
        await bus.status()
        abandoned.cancel()
        await asyncio.wait([abandoned])
        waiting = asyncio.create_task(live.poll(timeout=60))
        await bus.publish(channel, "first")
        woken = await waiting
        await asyncio.gather(*(bus.publish(channel, n, subject="s") for n in range(20)))
        async with bus.publisher(channel) as out:
            await out.send("last")
        async with bus.subscribe(channel, consumer=channel) as consumer:
            await consumer.commit(woken.cursor)
        async with bus.subscribe(channel, consumer=channel) as consumer:
            resumed = await consumer.poll()
        return {
            "woken": [event.data for event in woken.events],
            "gathered": sorted([event.data async for event in bus.read(channel, subject="s")]),
            "resumed": [len(resumed.events), resumed.events[-1].data],
        }


def test_asyncio_client(pair, way, channel):
    assert pair.client.call(asyncio_program, *way.target, channel) == {
        "woken": ["first"],
        "gathered": list(range(20)),
        "resumed": [21, "last"],
    }


@pytest.mark.sampled
def test_commands_publish_and_read(pair, way, channel):
    def run(*command, **options):
        return pair.client.tidelog(*command, *way.flags, **options)

    receipt = json.loads(run("publish", channel, "1", "--subject", "s").stdout)
    assert json.loads(run("publish", channel, "--file", "-", input='{"n":2}\n').stdout)["published"]
    first, second = json_lines(run("read", channel, "--consumer", channel).stdout)
    assert (first["cursor"], first["subject"], second["data"]) == (receipt["cursor"], "s", {"n": 2})
    assert run("read", channel, "--consumer", channel).stdout == ""
    foreign = receipt["cursor"][:17] + "0" * 16
    assert only_error(run("read", channel, "--after", foreign, status=1)).startswith(
        "invalid_cursor"
    )
    assert {"name": channel, "events": 2} in json.loads(run("status", "--json").stdout)["channels"]
    assert "is healthy" in run("status").stdout


def test_pool_handles_events_and_sets_aside_one_that_fails(pair, way, channel, tmp_path):
    node, handled = pair.node, tmp_path / "handled"
    node.bus.publish_many(channel, [Event(data, subject="s") for data in ("one", "poison", "two")])
    work = "work", channel, "--consumer", channel, "--processes=1", "--attempts=1", *way.flags
    handler = "sh", "-c", 'grep -v poison >> "$0"', handled

    def lags():
        return [c["lag"] for c in node.bus.consumers() if c["channel"] == channel]

    with subprocess.Popen([pair.client.bin / "tidelog", *work, "--", *handler]) as pool:
        try:
            wait_for(lambda: lags() == [0], timeout=60)
        finally:
            pool.send_signal(signal.SIGINT)
    assert [event["data"] for event in json_lines(handled.read_text())] == ["one", "two"]
    assert node.data(f"dead.{channel}") == ["poison"]


def test_commands_manage_consumers_and_the_catalog(pair, channel):
    def run(*command):
        return pair.client.tidelog(*command, "--dir", pair.node.dir).stdout

    def listed(what, key):
        return [row for row in json.loads(run(what, "list", "--json")) if row[key] == channel]

    receipts = pair.node.fill(channel, 5, type=channel)
    pair.node.bus.subscribe(channel, type=channel, consumer=channel)
    run("consumer", "reset", channel, "--after", receipts[1].cursor)
    run("catalog", "add", channel, "--owner", "shop", "--version", "2")

    ((consumer,), (entry,)) = listed("consumer", "name"), listed("catalog", "type")
    assert (consumer["cursor"], consumer["lag"]) == (receipts[1].cursor, 3)
    assert entry["owner"] == "shop" and channel in entry["consumers"]
    run("consumer", "remove", channel)
    run("catalog", "remove", channel)
    assert listed("consumer", "name") == listed("catalog", "type") == []


@pytest.mark.sampled
def test_commands_sync_and_look_after_the_journal(pair, start, channel, tmp_path):
    def run(*command):
        return pair.client.tidelog(*command, "--dir", pair.node.dir).stdout

    node, peer = pair.node, start("b")
    link(peer, node, channel=channel)
    node.bus.publish(channel, "here")
    peer.bus.publish(channel, "there")

    run("sync")

    assert sorted(node.data(channel)) == sorted(peer.data()) == ["here", "there"]
    status = json.loads(run("status", "--json"))
    assert [(p["name"], p["connected"], p["behind"]) for p in status["peers"]] == [("b", True, 0)]
    assert [actor["restarts"] for actor in status["actors"].values()] == [0] * 4
    # These two read the files themselves, which takes a release that knows the format.
    pair.node.release.tidelog("verify", "--dir", node.dir)
    pair.node.release.tidelog("backup", tmp_path / "copy", "--dir", node.dir)
    if pair.node.release is not OURS:
        run("verify")
        run("backup", tmp_path / "ours")
        assert start("ours").data(channel) == node.data(channel)
    assert start("copy").data(channel) == node.data(channel)
