"""P10 with real nodes and sockets. test_thin_links.py has it at full scale, in simulated time."""

import socket

import pytest

from support import noise, wait_for
from support.nodes import link
from tidelog.client import Event
from tidelog.model.peer_record import PEERS, decode_peer_records
from tidelog.tools.common.access import open_journal
from tidelog.tools.common.proxy import Proxy
from tidelog.transport.directory.layout import NodeDirectory

MB = 1_000_000


@pytest.fixture
def pair(start):
    """The edge is to dial the hub."""
    return start("edge", max_event_size="8MB"), start("hub", listen=True, max_event_size="8MB")


def settle(edge):
    """Until each side has told the other that it has everything."""
    edge.bus.sync()
    wait_for(lambda: edge.peer("hub")["unsent"] == edge.peer("hub")["behind"] == 0)


@pytest.mark.soak
def test_backlog_of_small_events_crosses_9600_bits_a_second_once_and_on_one_connection(pair, relay):
    edge, hub = pair
    readings = [{"n": n, "sample": noise(20, n).hex()} for n in range(400)]
    for reading in readings:
        edge.bus.publish("readings", reading)
    line = relay(hub, rate=1200, delay_s=0.1)
    link(edge, hub, line.address)
    edge.bus.sync(timeout=100)
    assert hub.data() == readings
    assert line.connections == 1 and line.taken < 400 * 50


@pytest.mark.sampled
@pytest.mark.parametrize("direction", [1, -1], ids=["up", "down"])
def test_large_batch_crosses_a_link_that_keeps_being_cut_and_little_of_it_twice(
    pair, relay, direction
):
    source, target = pair[::direction]
    parts = [noise(10_000, n) for n in range(100)]
    source.bus.publish_many("files", map(Event, parts))
    source.bus.publish("alarms", "fire")
    line = relay(pair[1], rate=125_000, delay_s=0.01, cut_after=300_000)
    link(*pair, line.address)
    wait_for(lambda: target.count("alarms"), 100)
    assert target.data() == [*parts, "fire"]
    assert line.connections >= 4 and line.taken < MB * 4 / 3


def test_large_batch_goes_on_where_it_was_after_its_sender_restarts_and_publishes_more(pair, relay):
    edge, hub = pair
    edge.bus.publish("files", data := noise(MB))
    line = relay(hub, rate=200_000)
    link(edge, hub, line.address)
    wait_for(lambda: line.taken > 0.6 * MB)
    line.cut_after = 0
    edge.kill()
    line.rate = line.cut_after = float("inf")
    edge.start().bus.publish("files", "more")
    edge.bus.sync()
    assert hub.data() == [data, "more"] and line.taken < MB * 4 / 3


@pytest.mark.sampled
@pytest.mark.parametrize("direction", [1, -1], ids=["up", "down"])
def test_alarms_pass_a_large_event_both_ways_and_so_does_a_command_that_goes_against_it(
    pair, relay, direction
):
    source, target = pair[::direction]
    pair[0].process.set_channel("alarms.*", priority="high")
    source.bus.publish("images", image := noise(5 * MB))
    line = relay(pair[1], rate=8000, delay_s=0.05)
    link(*pair, line.address)
    wait_for(lambda: line.taken > 15_000)

    for one, other, channel in (
        (source, target, "alarms.along"),
        (target, source, "alarms.against"),
        (target, source, "commands"),
    ):
        one.bus.publish(channel, "now")
        assert other.bus.subscribe(channel, after="0").poll(timeout=20).events

    assert not target.count("images")
    line.rate = float("inf")
    source.bus.sync()
    assert target.data("images") == [image] and line.connections == 1


def test_backlog_keeps_moving_under_a_flood_of_high_priority(pair, relay):
    edge, hub = pair
    hub.process.set_channel("alarms", priority="high")
    for n in range(4):
        edge.bus.publish("alarms", noise(5 * MB, n))
    edge.bus.publish("readings", noise(30_000))
    link(edge, hub, relay(hub, rate=100_000).address)
    wait_for(lambda: hub.count("readings"), 40)
    assert not hub.count("alarms")


@pytest.mark.soak
@pytest.mark.parametrize(("direction", "ping"), [(1, "5m"), (-1, "2s")], ids=["up", "down"])
def test_idle_link_that_died_in_silence_is_replaced_and_an_alarm_arrives(
    pair, relay, direction, ping
):
    source, target = pair[::direction]
    source.process.set_channel("alarms", priority="high")
    line = relay(pair[1])
    link(*pair, line.address, ping=ping)
    settle(pair[0])
    line.forget()
    source.bus.publish("alarms", "fire")
    wait_for(lambda: target.count("alarms"), 30)
    assert line.connections == 2
    assert not pair[1].peer("edge")["key_in_use_twice"]


def test_lingering_events_leave_for_a_sync_and_an_alarm_does_not_wait(pair):
    edge, hub = pair
    edge.process.set_channel("alarms", priority="high")
    link(edge, hub, linger="1h")
    settle(edge)
    for one, other in (pair, pair[::-1]):
        one.bus.publish(one.name, "later")
        one.bus.publish("alarms", one.name)
        wait_for(lambda one=one, other=other: one.name in other.data("alarms"))
    assert not hub.count("edge") and not edge.count("hub")
    assert edge.peer("hub")["unsent"] == 1
    edge.bus.sync()
    assert hub.count("edge") == edge.count("hub") == 1


@pytest.mark.soak
def test_refused_node_costs_an_idle_peer_nothing_and_itself_little(pair, start, relay):
    edge, hub = pair
    stranger, idle, refused = start("stranger"), relay(hub), relay(hub)
    link(edge, hub, idle.address, ping="5m")
    settle(edge)
    before = idle.taken
    stranger.process.add_peer("hub", hub.key, refused.address, ping="5m")
    wait_for(lambda: refused.connections >= 5)
    assert "refused this key" in stranger.peer("hub")["problem"]
    assert idle.taken - before < 400  # At most the last answers of the sync.
    # Five tries take four seconds, and the sixth is ten more away.
    assert refused.connections <= 6


def test_relay_that_leads_nowhere_is_not_blamed_on_the_key(pair):
    edge, hub = pair
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        nowhere = Proxy(lambda: f"127.0.0.1:{unused.getsockname()[1]}")
        problems = set()

        def is_explained():
            problems.add(problem := edge.peer("hub")["problem"] or "")
            return "took the connection, but no node answered" in problem

        try:
            link(edge, hub, nowhere.address)
            wait_for(is_explained)
        finally:
            nowhere.stop()
    assert not any("key" in problem for problem in problems)


def test_journalled_progress_of_a_peer_does_not_fall_when_a_link_drops_before_its_first_page(
    pair, relay
):
    edge, hub = pair
    line = relay(hub)
    link(edge, hub, line.address)
    edge.fill("readings", 50)
    settle(edge)
    with line.closed():
        wait_for(lambda: not edge.peer("hub")["connected"])
        edge.bus.publish("readings", noise(MB))
        line.rate, before = 10_000, line.taken
    wait_for(lambda: line.taken > before + 10_000)
    with line.closed():
        wait_for(lambda: not edge.peer("hub")["connected"])
        edge.stop()  # The end of a connection is journalled at once.
    with open_journal(NodeDirectory(edge.dir)) as journal:
        assert decode_peer_records(journal.state.controls[PEERS])["hub"].position == 50
