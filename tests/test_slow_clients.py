"""A remote client on a thin link: what is still crossing is waited for, whatever its timeout."""

import asyncio
from types import SimpleNamespace

import pytest

from support import noise, tidelog, wait_for
from tidelog.client import Event, NodeUnavailableError, OutcomeUnknownError, connect, connect_async

TIMEOUT_S = 3


@pytest.fixture
def remote(start, relay, tmp_path):
    node, home = start(listen=True), tmp_path / "client"
    node.process.add_client(
        "app", tidelog("key", "--dir", home).stdout.strip(), read="*", write="*"
    )
    line = relay(node)
    return SimpleNamespace(
        node=node, line=line, home=home, url=f"tidelog://{line.address}/{node.key}"
    )


@pytest.mark.soak
def test_publish_and_read_that_outlast_the_timeout_cross_once(remote):
    remote.line.rate, data = 8000, noise(40_000)
    with connect(remote.url, TIMEOUT_S, dir=remote.home) as bus:
        bus.publish("warm", 1)
        bus.publish("c", data)
        assert [event.data for event in bus.read("c")] == [data]
    assert remote.node.data("c") == [data] and remote.line.taken < 2.2 * len(data)


@pytest.mark.soak
def test_asyncio_publish_and_read_that_outlast_the_timeout_cross_once(remote):
    remote.line.rate, data = 8000, noise(40_000)

    async def use():
        async with connect_async(remote.url, TIMEOUT_S, dir=remote.home) as bus:
            await bus.publish("warm", 1)
            await bus.publish("c", data)
            return [event.data async for event in bus.read("c")]

    assert asyncio.run(use()) == remote.node.data("c") == [data]
    assert remote.line.taken < 2.2 * len(data)


@pytest.mark.soak
@pytest.mark.parametrize("is_async", [False, True])
def test_publish_whose_first_fragments_outlast_the_timeout_is_waited_for(remote, is_async):
    remote.line.rate, data = 600, noise(4500)

    async def publish():
        async with connect_async(remote.url, 5, dir=remote.home) as bus:
            await bus.publish("c", data)

    if is_async:
        asyncio.run(publish())
    else:
        with connect(remote.url, 5, dir=remote.home) as bus:
            bus.publish("c", data)
    assert remote.node.data() == [data] and remote.line.connections == 1


def test_link_that_has_gone_silent_still_ends_at_the_timeout(remote):
    with connect(remote.url, TIMEOUT_S, dir=remote.home) as bus:
        bus.publish("c", 1)
        with remote.line.silent(), pytest.raises(OutcomeUnknownError):
            bus.publish("c", noise(40_000))


def test_pages_cross_compressed(remote):
    readings = [{"probe": "greenhouse-4", "celsius": n % 30, "state": "ok"} for n in range(2000)]
    remote.node.bus.publish_many("c", map(Event, readings))
    with connect(remote.url, dir=remote.home) as bus:
        assert [event.data for event in bus.read("c")] == readings
    assert remote.line.taken < len(str(readings)) / 10


def test_relay_that_leads_nowhere_is_not_blamed_on_the_key(remote):
    remote.node.stop()

    def is_explained():
        with (
            connect(remote.url, 1, dir=remote.home) as bus,
            pytest.raises(NodeUnavailableError) as caught,
        ):
            bus.publish("c", 1)
        assert "key" not in str(caught.value)
        return "took the connection, but no node answered" in str(caught.value)

    wait_for(is_explained)
