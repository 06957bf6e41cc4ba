"""`copies=N`: a publish returns once that many nodes have its events on disk."""

import asyncio
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import pytest

from support import json_lines, noise, only_error, tidelog, wait_for
from support.nodes import link
from support.releases import OURS
from tidelog.actors.link.pipe.meter import HANDSHAKE_BYTES
from tidelog.client import (
    Event,
    InvalidConfigError,
    TooFewCopiesError,
    UnsupportedError,
    connect,
    connect_async,
)


def too_few(node, channel, copies, timeout=1):
    with connect(node.dir, timeout) as bus, pytest.raises(TooFewCopiesError) as caught:
        bus.publish(channel, "lonely", copies=copies)
    return caught.value


def url_of(node, home):
    node.process.add_client("app", tidelog("key", "--dir", home).stdout.strip(), write="c")
    return f"tidelog://{node.address}/{node.key}"


@pytest.mark.sampled
@pytest.mark.parametrize("is_old", [False, True], ids=["ours", "release 1"])
def test_wiping_the_publisher_loses_nothing_that_any_client_had_copied(
    start, tmp_path, request, is_old
):
    release = request.getfixturevalue("release1") if is_old else OURS
    edge, hub = start("edge", listen=True), start("hub", listen=True, release=release)
    link(edge, hub, linger="1h")
    receipts = []

    def note(*more):
        receipts.extend(more)
        assert hub.ids() == [receipt.id for receipt in receipts]

    async def publish(target):
        async with connect_async(target, dir=tmp_path / "app") as bus:
            note(await bus.publish("c", 1, copies=2))
            note(*await bus.publish_many("c", [Event(2), Event(3)], copies=2))

    for target in (url_of(edge, tmp_path / "app"), edge.dir):
        asyncio.run(publish(target))
        with connect(target, dir=tmp_path / "app") as bus:
            note(*bus.publish_many("c", [Event(n) for n in range(5000)], copies=2))
            note(bus.publish("c", 4, copies=2))
    receipts.append(edge.bus.publish("c", "last", copies=2))
    hub.kill()
    edge.wipe().start()
    hub.start()
    edge.bus.sync()
    assert edge.ids() == [receipt.id for receipt in receipts]


def test_peer_counts_only_once_its_disk_has_synced(start):
    edge, hub = start("edge"), start("hub", listen=True, faults=True, write_timeout="60s")
    link(edge, hub)
    edge.bus.sync()
    hub.faults.set("before-sync.seg")
    assert too_few(edge, "c", 2).copies == 1
    hub.faults.wait_until_reached("before-sync.seg")
    hub.faults.clear()
    edge.bus.publish("c", 2, copies=2)
    assert hub.data() == ["lonely", 2]


@pytest.mark.parametrize("is_old", [False, True], ids=["ours", "release 1"])
def test_peer_that_was_not_granted_the_channel_is_never_counted(start, request, is_old):
    release = request.getfixturevalue("release1") if is_old else OURS
    edge, hub = start("edge"), start("hub", listen=True, release=release)
    hub.process.add_peer("edge", edge.key, send="*", receive=["shared", "unsent"])
    edge.process.add_peer("hub", hub.key, hub.address, send=["shared", "untaken"], receive="*")
    edge.bus.publish("shared", 1, copies=2)
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(too_few, edge, channel, 2, 2) for channel in ("unsent", "untaken")]
        while not all(wait.done() for wait in waits):
            edge.bus.publish("shared", 2, copies=2)  # The peer's position passes them.
    assert [wait.result().copies for wait in waits] == [1, 1]


def test_two_connections_to_one_peer_are_one_copy_and_the_error_has_the_receipts(start):
    a, b = start("a", listen=True), start("b", listen=True)
    a.process.add_peer("b", b.key, b.address)
    b.process.add_peer("a", a.key, a.address)
    wait_for(lambda: a.peer("b")["bytes_sent"] > 2 * HANDSHAKE_BYTES)
    with connect(a.dir, 3) as bus, pytest.raises(TooFewCopiesError) as caught:
        bus.publish_many("c", [Event(1), Event(2)], copies=3)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (error.code, error.copies) == ("too_few_copies", 2)
        assert [receipt.id for receipt in error.receipts] == a.ids() == b.ids()
    assert "on 2 nodes and not 3" in str(error)

    c = start("c")
    link(c, a)
    a.bus.publish("c", 3, copies=3)
    assert b.data() == c.data() == [1, 2, 3]


@pytest.mark.soak
def test_many_waits_in_a_mesh_whose_links_drop_each_end_with_the_event_on_every_node(start, relay):
    nodes = [start(name, listen=True) for name in "abc"]
    nodes[0].process.set_channel("alarms", priority="high")
    lines = {node: relay(node, delay_s=0.002, cut_after=10_000) for node in nodes}
    for one, other in permutations(nodes, 2):
        one.process.add_peer(other.name, other.key, lines[other].address, linger="1h")

    def publish(node, channel):
        with connect(node.dir, 30) as bus:
            for n in range(25):
                subject = f"{node.name} {n}"
                bus.publish(channel, noise(300, subject + channel), subject=subject, copies=3)
                assert all(own.ids(channel, subject=subject) for own in nodes)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(publish, nodes * 2, ["c"] * 3 + ["alarms"] * 3))
    assert sum(line.connections for line in lines.values()) > 6


def test_retry_with_the_same_id_waits_for_the_first_try_to_be_copied(start):
    edge, hub = start("edge"), start("hub", listen=True)
    with connect(edge.dir, 0.5) as bus:
        for is_duplicate in (False, True):
            with pytest.raises(TooFewCopiesError) as caught:
                bus.publish("c", 1, id="once", copies=2)
            assert [receipt.duplicate for receipt in caught.value.receipts] == [is_duplicate]
    link(edge, hub)
    assert edge.bus.publish("c", 1, id="once", copies=2).duplicate
    assert hub.ids() == ["once"]


@pytest.mark.parametrize("role", ["peer-link", "broker"])
def test_wait_outlives_an_actor_and_dials_a_peer_that_is_rarely_dialled(start, relay, role):
    edge, hub = start("edge"), start("hub", listen=True)
    line = relay(hub)
    with ThreadPoolExecutor(1) as pool, connect(edge.dir, 60) as bus:
        with line.closed():
            link(edge, hub, line.address, ping="5m")
            publish = pool.submit(bus.publish, "c", 1, copies=2)
            wait_for(lambda: any(own["request"] == "copies" for own in edge.bus.status()["waits"]))
            edge.wait_until_replaced(role, edge.kill_actor(role))
        assert [publish.result().id] == hub.ids() == edge.ids()


@pytest.mark.soak
def test_event_that_was_trimmed_before_any_peer_had_it_is_not_counted(start):
    edge, hub = start("edge"), start("hub", listen=True)
    with ThreadPoolExecutor(1) as pool:
        wait = pool.submit(too_few, edge, "c", 2, 6)
        wait_for(lambda: edge.count("c"))
        tidelog("trim", "--before", "0s", "--dir", edge.dir)
        link(edge, hub)
        edge.bus.sync()
        assert wait.result().copies == 1 and not hub.ids()


def test_peer_that_has_a_hole_where_the_event_is_does_not_count_until_it_has_filled_it(start):
    edge, forgetful = start("edge"), start("forgetful", listen=True)
    late = start("late", listen=True)
    link(edge, forgetful)
    edge.bus.publish("c", 1, id="once", copies=2)
    edge.process.remove_peer("forgetful")
    tidelog("trim", "--before", "0s", "--dir", forgetful.dir)
    link(late, forgetful)
    late.bus.sync()
    assert late.bus.status()["holes"]
    link(edge, late)
    edge.bus.publish("c", 1, id="once", copies=2)
    assert late.ids() == ["once"]


@pytest.mark.soak
def test_command_prints_the_receipt_and_exits_with_3_if_there_are_too_few(start, tmp_path):
    edge, hub = start("edge"), start("hub", listen=True)
    link(edge, hub, linger="1h")
    (tmp_path / "rows.jsonl").write_text("1\n2\n")
    tidelog("publish", "c", "0", "--copies", 2, "--dir", edge.dir)
    assert hub.data() == [0]
    imported = tidelog(
        "publish", "c", "--file", tmp_path / "rows.jsonl", "--copies", 2, "--dir", edge.dir
    )
    assert hub.data() == [0, 1, 2] and json_lines(imported.stdout)

    failed = tidelog("publish", "c", "3", "--copies", 3, "--dir", edge.dir, status=3)
    assert only_error(failed).startswith("too_few_copies: it is stored, but known to be on 2 nodes")
    assert json.loads(failed.stdout)["id"] == edge.ids()[-1]


@pytest.mark.parametrize("copies", [0, -1, 1.5, "2", None, 2**70])
def test_count_that_makes_no_sense_stores_nothing(shared, channel, copies):
    with pytest.raises(InvalidConfigError, match="copies"):
        shared.bus.publish(channel, 1, copies=copies)
    with pytest.raises(InvalidConfigError, match="copies"):
        shared.bus.publish_many(channel, [Event(1)], copies=copies)
    assert not shared.ids(channel)


def test_node_of_release_1_is_unsupported_before_anything_is_stored(start, release1, tmp_path):
    node = start(release=release1, listen=True)
    for target in (url_of(node, tmp_path / "app"), node.dir):
        with connect(target, dir=tmp_path / "app") as bus, pytest.raises(UnsupportedError):
            bus.publish("c", 1, copies=2)
    failed = tidelog(
        "publish", "c", "--file", "-", "--copies", 2, "--dir", node.dir, input="1", status=1
    )
    assert only_error(failed).startswith("unsupported: ")
    assert node.bus.publish("c", 2, copies=1) and node.data() == [2]
