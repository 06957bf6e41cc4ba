"""Each subject's latest event, which is the same on every node."""

import asyncio
from itertools import permutations

import pytest

from support import json_lines, only_error, tidelog, wait_for
from support.nodes import link
from tidelog.client import ConflictError, Event, connect_async

YEAR_S = 365 * 86400


def latest(node, channel="config", **selection):
    return {name: event.data for name, event in node.bus.latest(channel, **selection).items()}


def meet(dialler, listener):
    link(dialler, listener)
    dialler.bus.sync()
    dialler.process.remove_peer(listener.name)
    listener.process.remove_peer(dialler.name)


def revise(node, revisions, subjects=10, channel="config"):
    for n in range(revisions):
        node.bus.publish(channel, n, subject=f"s{n % subjects}")


def test_latest_works_on_any_channel_and_leaves_out_events_with_no_subject(shared, channel):
    assert latest(shared, channel) == {}
    shared.bus.publish_many(channel, [Event(n, subject="ab"[n % 2]) for n in range(5)])
    shared.bus.publish(channel, "nobody's")
    shared.bus.publish(channel, "last", subject="b", type="t")
    assert latest(shared, channel) == {"a": 4, "b": "last"}
    assert latest(shared, channel, subject="a") == {"a": 4}
    assert latest(shared, channel, subject="c") == {}

    read = "read", channel, "--latest", "--dir", shared.dir
    assert [own["data"] for own in json_lines(tidelog(*read).stdout)] == [4, "last"]
    assert tidelog(*read, "--subject", "a", "--data").stdout == "4\n"
    assert tidelog(*read, "--type", "t", "--data").stdout == '"last"\n'
    assert "does not go with --last" in only_error(tidelog(*read, "--last", "1", status=2))

    async def ask():
        async with connect_async(shared.dir) as bus:
            return await bus.latest(channel)

    assert asyncio.run(ask()) == shared.bus.latest(channel)


def test_many_subjects_come_in_pages_from_packs_and_the_tail(start):
    node = start(segment_size="64KiB")
    for revision in range(3):
        for first in range(0, 12_000, 1000):
            events = [Event(revision, subject=str(n)) for n in range(first, first + 1000)]
            node.bus.publish_many("config", events[:: revision + 1])
    node.wait_until_packed()
    expected = {str(n): 2 if n % 1000 % 3 == 0 else 1 - n % 2 for n in range(12_000)}
    assert latest(node) == expected == latest(node.restart())
    assert all(latest(node, subject=name) == {name: expected[name]} for name in ("0", "1", "2"))


def test_subscription_gives_the_latest_and_then_follows(start):
    node, other = start(listen=True), start("other", faults=True)
    other.faults.set("clock", -YEAR_S)
    other.bus.publish("config", "loser", subject="s0")
    other.bus.publish("config", "new", subject="s9")
    revise(node, 9, subjects=3)
    with node.bus.subscribe("config", latest=True) as following:
        assert [event.data for event in following.poll().events] == [6, 7, 8]
        meet(other, node)
        assert [event.data for event in following.poll(timeout=20).events] == ["new"]
        node.restart().bus.publish("config", "after", subject="s0")
        assert [event.data for event in following.poll(timeout=20).events] == ["after"]


@pytest.mark.soak
@pytest.mark.parametrize("has_policy", [False, True], ids=["plain", "policy"])
def test_nodes_with_clocks_years_apart_agree_in_whatever_order_they_meet(start, has_policy):
    nodes = [start(name, faults=True, listen=True) for name in ("past", "present", "future")]
    for node, years in zip(nodes, (-20, 0, 20), strict=True):
        node.faults.set("clock", years * YEAR_S)
        if has_policy:
            node.set_channel("config.*", latest=True)
    for number, (a, b, c) in enumerate(permutations(nodes)):
        channel = f"config.{number}"
        for node in nodes:
            node.bus.publish_many(channel, [Event(node.name, subject=s) for s in ("x", "y")])
        meet(a, b)
        meet(b, c)
        b.bus.publish(channel, "informed", subject="y")
        meet(c, a)
        meet(a, b)
        meet(b, c)
        assert [latest(node, channel) for node in nodes] == [{"x": "future", "y": "informed"}] * 3
        assert all(latest(node, channel, subject="x") == {"x": "future"} for node in nodes)
    assert all(node.bus.status()["holes"] == [] for node in nodes)


def test_write_wins_over_what_its_node_saw_though_that_is_gone_and_the_node_has_restarted(start):
    node, future = start(), start("future", faults=True, listen=True)
    future.faults.set("clock", YEAR_S)
    future.bus.publish("config", "old", subject="s")
    meet(node, future)
    tidelog("trim", "--before", "0s", "--dir", node.dir)
    node.restart().bus.publish("config", "new", subject="s")
    meet(node, future)
    assert latest(future) == {"s": "new"}


def test_returning_peer_is_sent_only_the_latest_and_shows_no_hole(start):
    hub, gateway, relayed = start("hub", listen=True), start("gateway", listen=True), start("far")
    hub.set_channel("config", latest=True)
    revise(hub, 10)
    link(gateway, hub)
    gateway.bus.sync()
    gateway.stop()
    with hub.bus.subscribe("config") as reader:
        for first in range(0, 9900, 10):
            hub.bus.publish_many("config", [Event(first + n, subject=f"s{n}") for n in range(10)])
        revise(hub, 100)
        gateway.start().bus.sync()
        assert [event.data for event in reader.poll().events] == list(range(90, 100))
    assert gateway.peer("hub")["events_received"] == 10 and latest(gateway) == latest(hub)
    link(relayed, gateway)
    relayed.bus.sync()
    assert latest(relayed) == latest(hub)
    for node in (gateway, relayed, gateway.restart()):
        assert node.bus.status()["holes"] == []


def test_node_without_the_policy_fetches_superseded_events_from_a_peer_that_has_them(start):
    origin, hub, archive = start("origin", listen=True), start("hub", listen=True), start("archive")
    hub.set_channel("config", latest=True)
    revise(origin, 30)
    meet(origin, hub)
    meet(archive, hub)
    assert archive.count("config") == 10
    meet(archive, origin)
    assert sorted(archive.data()) == list(range(30)) and latest(archive) == latest(origin)


def test_batch_stays_while_one_event_is_latest_or_a_policy_waits_for_it(start):
    node = start()
    node.set_channel("config", latest=True)
    node.set_channel("audited", latest=True, until_consumer="auditor")
    for channel in ("config", "audited"):
        node.bus.publish_many(channel, [Event(1, subject="a"), Event(2, subject="b")])
        node.bus.publish(channel, 3, subject="a")
        node.bus.publish(channel, 4, subject="a")
    assert node.channel("config")["events"] == 3 and node.data("config") == [1, 2, 4]
    assert node.data("audited") == [1, 2, 3, 4]
    with node.bus.subscribe("audited", consumer="auditor") as auditor:
        auditor.commit(auditor.poll().cursor)
    node.bus.publish("config", 5, subject="b")
    wait_for(lambda: node.data("config") == [4, 5] and node.data("audited") == [1, 2, 4])


def test_nodes_retention_spares_the_latest_and_the_channels_own_age_does_not(start):
    node = start(retention_age="200ms")
    node.set_channel("config", latest=True)
    node.set_channel("presence", latest=True, age="200ms")
    for channel in ("config", "presence", "logs"):
        revise(node, 20, 2, channel)
    node.bus.publish("config", "no subject")
    wait_for(lambda: node.data() == [18, 19])
    assert latest(node.restart()) == {"s0": 18, "s1": 19} and latest(node, "presence") == {}


def test_all_agree_on_what_is_latest_once_the_winner_has_expired_before_a_late_loser(start):
    node, past = start(listen=True), start("past", faults=True)
    past.faults.set("clock", -YEAR_S)
    past.bus.publish("config", "loser", subject="s")
    node.bus.publish("config", "winner", subject="s")
    meet(past, node)
    assert latest(node) == {"s": "winner"}
    node.set_channel("config", size=1)
    assert latest(node) == latest(node, subject="s") == latest(node.restart()) == {"s": "loser"}


def test_expect_compares_with_the_latest_and_not_the_last_to_arrive(start):
    node, past = start(listen=True), start("past", faults=True)
    node.set_channel("config", latest=True)
    past.faults.set("clock", -YEAR_S)
    past.bus.publish("config", "loser", subject="s")
    winner = node.bus.publish("config", "winner", subject="s")
    meet(past, node)
    node.bus.publish("config", "next", subject="s", expect=winner.cursor)
    with pytest.raises(ConflictError):
        node.bus.publish("config", "stale", subject="s", expect=winner.cursor)


def test_events_of_release_1_count_by_arrival_and_it_sees_holes_for_the_superseded(start, release1):
    hub, old = start("hub", listen=True), start("old", release=release1)
    hub.set_channel("config", latest=True)
    revise(hub, 6, subjects=2)
    revise(old, 3, subjects=1)
    link(old, hub)
    hub.bus.sync()
    assert latest(hub) == {"s0": 2, "s1": 5}
    assert hub.channel("config")["events"] == 5
    assert sorted(old.data()) == [0, 1, 2, 4, 5]
    assert [hole["events"] for hole in old.bus.status()["holes"]] == [4]
    refused = tidelog("read", "config", "--latest", "--dir", old.dir, status=1)
    assert only_error(refused).startswith("unsupported")
