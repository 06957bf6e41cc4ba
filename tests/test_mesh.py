"""P7 for a fleet: relay, restores, holes, bad links and bad pages."""

import shutil
import signal
import time
from contextlib import closing

import msgspec
import pytest

from support import noise, tidelog, wait_for
from support.nodes import link
from tidelog.actors.link.pipe.meter import HANDSHAKE_BYTES
from tidelog.client import Event, NodeUnavailableError
from tidelog.model.batch import Batch
from tidelog.model.payload import Payload
from tidelog.model.ranges import Inventory
from tidelog.transport.directory.keys import KeyPair, format_key, parse_key
from tidelog.transport.messages.envelope import encode
from tidelog.transport.messages.peer import Ask, Batches, Greet, Notice
from tidelog.transport.sockets.connection import Connection
from tidelog.transport.sockets.targets import Remote


def bulk(node, channel, count, size=200):
    """Publishes events of a kilobyte, which do not compress."""
    events = [Event(noise(1000, f"{node.name} {n}")) for n in range(count)]
    batches = (events[first : first + size] for first in range(0, count, size))
    return [receipt.id for batch in batches for receipt in node.bus.publish_many(channel, batch)]


def held(node):
    return sum(channel["events"] for channel in node.bus.status()["channels"])


def missing(node):
    return sum(hole["events"] for hole in node.bus.status()["holes"])


def test_a_reaches_c_through_b_though_they_are_never_up_together(start):
    a, b = start("a"), start("b", listen=True)
    link(a, b)
    a.bus.publish("c", "question")
    a.bus.sync()
    a.stop()
    c = start("c")
    link(c, b)
    c.bus.sync()
    c.bus.publish("c", "answer")
    c.bus.sync()
    c.stop()
    a.start().bus.sync()
    assert [(e.data, e.origin) for e in a.bus.read("c")] == [("question", "a"), ("answer", "c")]


def test_in_a_triangle_event_traffic_stops_once_it_has_converged(start, proxy):
    nodes, traffic = [start(name, listen=True) for name in "abc"], []
    for one, other in zip(nodes, nodes[1:] + nodes[:1]):
        link(one, other, proxy(other, traffic.append).address)
    ids = [id for node in nodes for id in bulk(node, "c", 600)]
    for node in nodes:
        node.bus.sync()
    assert all(sorted(node.ids()) == sorted(ids) for node in nodes)
    traffic.clear()
    for node in nodes * 2:
        node.bus.sync()
    assert 0 < sum(map(len, traffic)) < 20_000  # Less than a tenth of one batch.


@pytest.mark.parametrize("fate", ["wiped", "restored"])
def test_node_that_lost_events_and_wrote_as_many_ends_with_both_branches(start, tmp_path, fate):
    hub, edge = start("hub", listen=True), start("edge")
    link(edge, hub)
    ids = bulk(edge, "c", 5)
    tidelog("backup", tmp_path / "backup", "--dir", edge.dir)
    ids += bulk(edge, "c", 5)
    edge.bus.sync()
    edge.stop()
    hub.stop()
    shutil.rmtree(edge.dir)
    if fate == "wiped":
        edge.dir.mkdir()
        for name in ("node.key", "tidelog.toml"):
            shutil.copy(tmp_path / "backup" / name, edge.dir)
    else:
        (tmp_path / "backup").rename(edge.dir)
    ids += bulk(edge.start(), "c", 10 if fate == "wiped" else 5)

    hub.start()
    edge.bus.sync()

    assert sorted(edge.ids()) == sorted(hub.ids()) == sorted(ids)


def test_two_copies_of_one_directory_lose_nothing_and_show_in_status(start, tmp_path):
    hub, edge = start("hub", listen=True), start("edge")
    link(edge, hub)
    ids = bulk(edge, "c", 5)
    edge.restart().bus.sync()
    assert not hub.peer("edge")["key_in_use_twice"]
    tidelog("backup", tmp_path / "twin", "--dir", edge.dir)
    twin = start("edge", dir=tmp_path / "twin")
    ids += bulk(edge, "c", 5) + bulk(twin, "c", 5)
    wait_for(lambda: all(sorted(node.ids()) == sorted(ids) for node in (hub, edge, twin)))
    wait_for(lambda: hub.peer("edge")["key_in_use_twice"])
    twin.stop()
    wait_for(lambda: not hub.peer("edge")["key_in_use_twice"])


def test_hole_is_seen_with_no_later_event_and_filled_from_a_third_node(start):
    forgetful, away, archive = start("f", listen=True), start("away"), start("arc", listen=True)
    link(away, forgetful)
    link(archive, forgetful)
    away.stop()
    ids = bulk(forgetful, "c", 50)
    forgetful.bus.sync("arc")
    tidelog("trim", "--before", "0s", "--dir", forgetful.dir)
    (record,) = wait_for(lambda: forgetful.audit("expired_unsent"))
    assert record["peer"] == "away"

    assert "still has 50 events" in tidelog("sync", "--dir", away.start().dir).stderr
    assert missing(away) == missing(away.restart()) == 50
    assert away.audit("hole")[0]["events"] == 50
    later = bulk(forgetful, "c", 1)
    away.bus.sync()
    subscription = away.bus.subscribe("c")
    assert away.ids() == later

    link(away, archive)
    away.bus.sync()
    assert (missing(away), away.ids()) == (0, later + ids)
    assert [event.id for event in subscription.poll().events] == ids
    assert subscription.poll(timeout=0).events == []

    forgetful.restart().bus.sync()
    assert (forgetful.ids(), missing(forgetful)) == (later, 0)  # It fetched nothing again.


@pytest.mark.soak
@pytest.mark.parametrize("both_dial", [False, True])
def test_silent_link_is_shown_down_and_catches_up_when_it_heals(start, proxy, both_dial):
    a, b = start("a", listen=True), start("b", listen=True)
    to_a, to_b = proxy(a), proxy(b)
    a.process.add_peer("b", b.key, to_b.address if both_dial else None)
    b.process.add_peer("a", a.key, to_a.address)

    def every_connection_has_reported():
        peer = a.peer("b")
        return peer["bytes_sent"] > HANDSHAKE_BYTES * (1 + both_dial) and peer["unsent"] == 0

    wait_for(every_connection_has_reported)
    with to_a.silent(), to_b.silent():
        silenced = time.monotonic()
        ids = bulk(a, "c", 5) + bulk(b, "c", 7)
        assert a.peer("b")["unsent"] == 5
        wait_for(lambda: not (a.peer("b")["connected"] or b.peer("a")["connected"]))
        assert time.monotonic() - silenced < 15
        assert (a.peer("b")["behind"], a.peer("b")["unsent"]) == (None, None)
        assert a.peer("b")["last_seen"]
    wait_for(lambda: sorted(a.ids()) == sorted(b.ids()) == sorted(ids))
    assert not a.peer("b")["key_in_use_twice"]


def test_refused_key_catches_up_once_it_is_admitted_and_gets_nothing_once_removed(start):
    hub, edge = start("hub", listen=True), start("edge")
    hub.bus.publish("c", 1)
    edge.process.add_peer("hub", hub.key, hub.address)
    command = wait_for(lambda: hub.audit("key_refused"))[0]["command"]
    wait_for(lambda: command in (edge.peer("hub")["problem"] or ""))
    hub.wait_until_replaced("peer-link", hub.kill_actor("peer-link"))
    assert edge.data() == []

    tidelog(*command.replace("NAME", "edge").split()[1:], "--dir", hub.dir)
    wait_for(lambda: edge.data() == [1])

    tidelog("peer", "remove", "edge", "--dir", hub.dir)
    wait_for(lambda: not edge.peer("hub")["connected"])
    hub.bus.publish("c", 2)
    with pytest.raises(NodeUnavailableError, match="refused this key"):
        edge.bus.sync(timeout=2)
    assert edge.data() == [1]


def test_wrong_key_for_a_peer_is_explained(start):
    hub, edge = start("hub", listen=True), start("edge")
    hub.process.add_peer("edge", edge.key)
    edge.process.add_peer("hub", format_key(KeyPair.generate().public), hub.address)
    wait_for(lambda: "Check that the key" in (edge.peer("hub")["problem"] or ""))


@pytest.mark.alone
def test_changed_grants_reach_an_open_connection_within_a_second(start):
    hub, edge = start("hub", listen=True), start("edge")
    link(edge, hub, channel="old")
    hub.bus.publish("new", 1)
    assert hub.bus.sync()["unshared"] == ["new"]
    subscription = edge.bus.subscribe("*")
    edge.process.add_peer("hub", hub.key, hub.address, receive="new")
    assert [event.data for event in subscription.poll(timeout=1).events] == [1]


def test_hub_and_eight_edges_share_only_what_is_granted(start):
    hub, edges = start("hub", listen=True), [start(f"edge{n}") for n in range(8)]
    for edge in edges:
        up, down = f"readings.{edge.name}", [f"commands.{edge.name}", "commands.all"]
        hub.process.add_peer(edge.name, edge.key, send=down, receive=up)
        edge.process.add_peer("hub", hub.key, hub.address)  # The hub's grants must be enough.
        edge.fill(up, 100)
        edge.bus.publish("commands.all", "forged")
        hub.bus.publish(down[0], edge.name)
    hub.bus.publish("commands.all", "everyone")

    hub.bus.sync()

    assert hub.data("commands.all") == ["everyone"]
    for edge in edges:
        assert hub.ids(f"readings.{edge.name}") == edge.ids("readings.*")
        assert sorted(edge.data("commands.*")) == [edge.name, "everyone", "forged"]
        assert (hub.peer(edge.name)["behind"], hub.peer(edge.name)["unsent"]) == (0, 0)


@pytest.mark.sampled
@pytest.mark.parametrize("side", ["asker", "responder"])
def test_catch_up_resumes_after_kills_without_starting_over(start, proxy, side):
    a, b, traffic = start("a", listen=True), start("b"), []
    ids = bulk(a, "c", 20_000)

    def tap(chunk):
        traffic.append(len(chunk))
        time.sleep(len(chunk) / 5e6)

    link(b, a, proxy(a, tap).address)
    victim = b if side == "asker" else a
    for role, progress in (("peer-link", 4000), ("broker", 8000), ("writer", 12_000)):
        wait_for(lambda progress=progress: held(b) >= progress)
        victim.kill_actor(role)
    b.bus.sync()
    assert b.ids() == ids
    assert sum(traffic) < 1.5 * 20_000 * 1000


@pytest.mark.soak
def test_catch_up_finishes_on_a_slow_link_that_holds_back_no_one(start, proxy):
    def crawl(chunk):
        time.sleep(0.3 + len(chunk) / 100_000)

    hub, slow = start("hub", listen=True), start("slow")
    quick, stopped = start("quick"), start("stopped")
    link(slow, hub, proxy(hub, crawl).address)
    link(quick, hub)
    link(stopped, hub)
    hub.bus.sync("stopped")
    stopped.kill_actor("peer-link", signal.SIGSTOP)
    # One batch takes longer to cross than a silent link is tolerated.
    ids = bulk(hub, "c", 1000, size=1000) + bulk(quick, "c", 50, size=5)

    hub.bus.sync("quick")
    assert held(quick) == 1050 and held(slow) == held(stopped) == 0
    assert hub.peer("slow")["unsent"] in (None, 1050)
    slow.bus.sync(timeout=90)
    assert slow.ids() == hub.ids() and sorted(slow.ids()) == sorted(ids)


def test_peers_with_different_limits_and_clocks_converge(start):
    small = start("s", faults=True, max_event_size=100, max_batch_size="1KiB", queue_size="1KiB")
    small.faults.set("clock", -time.time() + 60)
    large = start("l", listen=True, max_event_size="8MiB")
    link(small, large)
    small.bus.publish("c", "from 1970")
    large.bus.publish("c", bytes(8 << 20))
    small.bus.sync()
    assert sorted(small.ids()) == sorted(large.ids()) and len(small.ids()) == 2


def test_payloads_never_cross_in_the_clear(start, proxy):
    a, b, traffic = start("a", listen=True), start("b"), []
    link(b, a, proxy(a, traffic.append).address)
    secrets = {node: noise(11_000, node.name) for node in (a, b)}
    for node, secret in secrets.items():
        node.bus.publish("secret-channel", secret)
    b.bus.sync()
    seen = b"".join(traffic)
    assert len(b.ids()) == 2 and len(seen) > 22_000 and b"secret" not in seen
    # Compression alone would hide a text, but it leaves noise as it is.
    assert not any(own[n : n + 20] in seen for own in secrets.values() for n in range(0, 9000, 99))


GOOD = Payload.of([Event("good")], "t", "2001-01-01T00:00:00Z").encode()


@pytest.mark.parametrize(
    ("bad", "fault"),
    [
        (Batch("private", 1, "x", 1, 1, GOOD), "not granted"),
        (Batch("shared.bad", 1, "x", 1, 1, b"junk"), "invalid_event"),
        (Batch("shared.bad", 1, "x", 1, 2, GOOD), "invalid_event"),
        (Batch("shared.bad", 1, "x", 1, 1, GOOD, codec=9), "unsupported"),
        (Batch("shared.bad", 2, "x", 1, 1, GOOD), "not asked for"),
        (Batch("shared.bad", 1, "x", 1, 1, GOOD, extras={"x": bytes(70_000)}), "too_large"),
        ("not a batch", "malformed"),
    ],
)
def test_bad_page_is_refused_and_audited_and_nothing_else_stops(start, bad, fault):
    node, keys = start(listen=True), KeyPair.generate()
    node.process.add_peer("odd", format_key(keys.public), channel="shared.*")
    node.bus.publish("private", "mine")
    offered = Inventory()
    for channel in ("private", "shared.bad", "shared.good"):
        offered.add(channel, 1, 1, 2)

    with closing(Connection(Remote(node.address, parse_key(node.key), keys)).dial()) as peer:

        def receive(kind):
            while not isinstance((envelope := wait_for(peer.receive)).body, kind):
                pass
            return envelope

        peer.send(encode(0, Greet("9.0", 1, ("*",), ("*",))))
        peer.send(encode(0, Notice(3, 0, None, 0, offered)))
        assert not receive(Notice).body.offered
        ask = receive(Ask)
        assert set(ask.body.wanted.channels) == {"shared.bad", "shared.good"}
        page = msgspec.msgpack.encode([bad, Batch("shared.good", 1, "x", 1, 1, GOOD)])
        peer.send(encode(ask.id, Batches(page, 3, False)))

        assert fault in wait_for(lambda: node.audit("page_refused"))[0]["message"]
        good = ["good"] if isinstance(bad, Batch) else []
        wait_for(lambda: node.data() == ["mine", *good])
        status = node.bus.status()
        assert status["holes"] or status["peers"][0]["behind"]

        everything = Inventory()
        everything.add("private", int(status["head"][-16:], 16), 1, 2)
        peer.send(encode(5, Ask(everything, 0, 9, 1000)))
        assert msgspec.msgpack.decode(receive(Batches).body.batches) == []
    assert status["healthy"] and not any(actor["restarts"] for actor in status["actors"].values())


@pytest.mark.parametrize(
    "bounds", [[-(2**63), 2**64 - 1], [0, 1], [5, 1], [1], [1, 2**62]], ids=str
)
def test_notice_with_wild_numbers_ends_no_actor(start, bounds):
    node, keys = start(listen=True), KeyPair.generate()
    node.process.add_peer("odd", format_key(keys.public))
    wild = [{"c": {origin: [bounds] for origin in range(9)}, "not a name": {1: [[1, 2]]}}]
    with closing(Connection(Remote(node.address, parse_key(node.key), keys)).dial()) as peer:
        peer.send(encode(0, Greet("9.0", 1, ("*",), ("*",))))
        for _ in range(2):
            peer.send(msgspec.msgpack.encode([1, 0, [31, 3, 0, None, 0, wild, wild]]))
        wait_for(lambda: node.audit("message_refused") or node.audit("hole"))
        status = node.bus.status()
    assert {hole["channel"] for hole in status["holes"]} <= {"c"}
    assert status["healthy"] and not any(actor["restarts"] for actor in status["actors"].values())


def test_sync_warns_of_own_events_on_a_channel_that_only_flows_inwards(start):
    hub, edge = start("hub", listen=True), start("edge")
    link(edge, hub, receive="*")
    hub.bus.publish("commands", 1)
    edge.bus.publish("readings", 1)
    assert edge.bus.sync()["unshared"] == edge.restart().bus.sync()["unshared"] == ["readings"]
