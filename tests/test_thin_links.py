"""P10 at full scale, in simulated time: real links and journals, on lines that crawl and drop."""

import os
from random import Random
from unittest import mock

import pytest

from simulation.clients import Client, history, publish, trim
from simulation.disk import SimulatedDisk
from simulation.links import Line, LinkedNode, LinkShell, connect
from simulation.world import World
from tidelog.actors.link.lane import Lane
from tidelog.model.event import Event
from tidelog.model.settings import Settings

MB = 1_000_000


class Pair:
    def __init__(self, line, alarms="high", both_dial=False, **flags):
        self.world, self.line = World(1), line
        settings = {"max_event_size": 8 * MB, "dedup_ids": 100}
        self.edge, self.hub = (LinkedNode(self.world, Settings(n, **settings)) for n in "eh")
        self.edge.priorities["alarms"] = alarms
        connect(self.edge, self.hub, line, **flags)
        if both_dial:
            connect(self.hub, self.edge, line)
        self.edge.start()
        self.hub.start()
        self.world.run(1)

    def other(self, node):
        return self.hub if node is self.edge else self.edge

    def wait_for(self, node, channel, count, seconds):
        """Returns how long it took."""
        began = self.world.now
        assert self.world.run(seconds, lambda: held(node, channel) >= count), held(node, channel)
        return self.world.now - began


def put(node, channel, *data):
    for each in data:
        client = Client(node, timeout_s=5)
        client.finish(publish(client, [], "p", channel, [Event(each)]))


def held(node, channel):
    services = node.actors["broker"].core._services
    tally = services and services.committed.state.channels.get(channel)
    return tally.events if tally else 0


def known(node):
    (peer,) = node.actors["peer-link"].core.mesh.book.peers.values()
    return peer


def noise(size, count):
    return [Random(n).randbytes(size) for n in range(count)]


@pytest.mark.sampled
@pytest.mark.parametrize(("bits", "round_trip_s"), [(2400, 2), (9600, 0.6), (300, 4)])
def test_backlog_converges_and_uses_most_of_a_thin_line(bits, round_trip_s):
    pair = Pair(Line(bits / 8, round_trip_s / 2, is_up=False))
    backlog = noise(250, bits // 4)
    put(pair.edge, "readings", *backlog)
    pair.line.is_up = True
    took_s = pair.wait_for(pair.hub, "readings", len(backlog), 3000)
    assert 250 * len(backlog) / took_s > (0.7 if bits > 300 else 0.4) * pair.line.rate
    assert len(pair.line.wires) == 2  # It never gave the connection up.


@pytest.mark.sampled
@pytest.mark.parametrize("sender", ["edge", "hub"])
@pytest.mark.parametrize(("bits", "every_s"), [(128_000, 20), (1_000_000, 2)])
def test_large_batch_crosses_a_line_that_keeps_being_cut_and_little_of_it_twice(
    sender, bits, every_s
):
    pair = Pair(Line(bits / 8, 0.02))
    source = getattr(pair, sender)
    put(source, "files", os.urandom(MB))
    cuts = 0
    while not pair.world.run(every_s, lambda: held(pair.other(source), "files")):
        pair.line.cut()
        assert (cuts := cuts + 1) < 20
    assert cuts >= 3 and sum(size for _, size in pair.line.log) < MB * 1.07 * 4 / 3


def test_page_that_arrives_whole_with_the_end_of_its_connection_is_stored(monkeypatch):
    pair, on_frame = Pair(Line()), LinkShell.on_frame

    def then_closed(shell, wire, frame):
        with mock.patch.object(shell, "tick"):
            on_frame(shell, wire, frame)
        lanes = [own.lanes["normal"] for own in shell.core.mesh.sessions.values()]
        if any(asked.checking for lane in lanes for asked in lane.backfill.asks):
            pair.line.is_up = False
            shell.on_closed(wire)
        shell.tick()

    monkeypatch.setattr(LinkShell, "on_frame", then_closed)
    put(pair.edge, "files", os.urandom(MB))
    pair.wait_for(pair.hub, "files", 1, 10)
    assert not pair.line.is_up


def test_large_batch_is_resumed_although_empty_pages_come_before_it(monkeypatch):
    monkeypatch.setattr("tidelog.actors.reader.queries._BLOCKS_PER_PAGE", 2)
    pair = Pair(Line())
    put(pair.edge, "files", *noise(33_000, 10))
    pair.wait_for(pair.hub, "files", 10, 10)
    pair.world.run(400)  # They leave the window.
    pair.line.rate, pair.line.delay_s = 16_000, 0.02
    put(pair.edge, "files", os.urandom(MB))
    for _ in range(4):
        pair.world.run(20)
        pair.line.cut()
    assert held(pair.hub, "files") == 11


@pytest.mark.parametrize("sender", ["edge", "hub"])
def test_first_offer_that_outlasts_every_connection_crosses_a_stretch_at_a_time(sender):
    pair = Pair(Line(300, 1, is_up=False))
    source, names = getattr(pair, sender), [f"s.{name.hex()}" for name in noise(8, 400)]
    for name in names:
        put(source, name, 1)
    pair.line.is_up = True
    for _ in range(20):
        pair.world.run(100, lambda: pair.line.wires)
        pair.world.run(30)
        pair.line.cut()
        pair.world.run(0.01)
    assert [held(pair.other(source), name) for name in names] == [1] * 400


def test_pages_grow_on_a_wide_line_with_a_long_round_trip():
    pair = Pair(Line(1e6, 1.2, is_up=False))
    put(pair.edge, "readings", *["x" * 10_000] * 500)
    pair.line.is_up = True
    pair.wait_for(pair.hub, "readings", 500, 40)


def test_backlog_crosses_once_where_both_sides_dial():
    pair = Pair(Line(8000, 0.15, is_up=False), both_dial=True)
    put(pair.edge, "readings", *noise(2000, 250))
    pair.line.is_up = True
    pair.wait_for(pair.hub, "readings", 250, 100)
    assert len(pair.line.wires) == 4 and sum(size for _, size in pair.line.log) < 650_000


@pytest.mark.parametrize("backlog_from", ["edge", "hub"])
def test_alarm_passes_an_hour_of_backlog_in_either_direction(backlog_from):
    pair = Pair(Line(8000, 0.15, is_up=False))
    put(getattr(pair, backlog_from), "images", os.urandom(5 * MB), *noise(MB, 24))
    pair.line.is_up = True
    pair.world.run(10)
    for count in range(1, 9):
        for source in (pair.edge, pair.hub):
            pair.world.run(count * 1.7)
            put(source, "alarms", "fire")
            assert pair.wait_for(pair.other(source), "alarms", held(source, "alarms"), 5) < 3


def test_command_passes_a_backlog_that_goes_the_other_way_with_no_priority_set():
    pair = Pair(Line(20_000, 0.05), alarms=None)
    put(pair.edge, "images", os.urandom(5 * MB))
    pair.world.run(20)
    put(pair.hub, "commands", "stop", os.urandom(200_000))
    pair.wait_for(pair.edge, "commands", 1, 1)
    pair.wait_for(pair.edge, "commands", 2, 15)
    assert not held(pair.hub, "images")


def test_backlog_keeps_moving_under_a_flood_of_high_priority():
    pair = Pair(Line(8000, 0.15, is_up=False))
    put(pair.edge, "alarms", *noise(100_000, 30))
    put(pair.edge, "readings", *noise(1000, 100))
    pair.line.is_up = True
    pair.wait_for(pair.hub, "readings", 100, 150)
    assert 5 < held(pair.hub, "alarms") < 15


@pytest.mark.parametrize(("sender", "within_s"), [("edge", 30), ("hub", 330)])
@pytest.mark.parametrize("idle_s", [1, 170, 290])
def test_connection_that_died_in_silence_is_replaced(sender, within_s, idle_s):
    pair = Pair(Line(8000, 0.3), ping="5m")
    pair.world.run(1000)
    pair.line.forget()
    pair.world.run(idle_s)
    put(source := getattr(pair, sender), "alarms", "fire")
    pair.wait_for(pair.other(source), "alarms", 1, within_s)


@pytest.mark.parametrize("sender", [0, 1])
def test_alarm_takes_the_older_of_two_connections_if_the_newer_died_in_silence(sender):
    world = World(1)
    a, b = nodes = [LinkedNode(world, Settings(name)) for name in "ab"]
    a.priorities["alarms"] = "high"
    line = connect(a, b, Line(8000, 0.1), ping="5m")
    connect(b, a)
    a.start()
    b.start()
    world.run(10)
    line.wires, older = line.wires[:2], line.wires[2:]
    line.cut()  # When it is back, both sides agree that this one is the newer.
    world.run(30)
    assert line.forget() and older
    put(nodes[sender], "alarms", "fire")
    assert world.run(30, lambda: held(nodes[1 - sender], "alarms"))


def test_alarm_ends_the_long_pause_between_dials_and_a_reading_does_not():
    pair = Pair(Line(is_up=False), ping="5m")
    pair.world.run(3600)
    assert pair.line.dials < 22
    pair.world.run(400, lambda dials=pair.line.dials: pair.line.dials > dials)
    pair.world.run(1)
    pair.line.is_up = True
    put(pair.edge, "readings", 1)
    assert not pair.world.run(60, lambda: pair.line.wires)
    put(pair.edge, "alarms", 1)
    pair.wait_for(pair.hub, "alarms", 1, 1)


@pytest.mark.soak
def test_idle_link_pings_once_in_each_interval_that_either_side_asked_for():
    pair = Pair(Line(), ping="5m")
    pair.world.run(100)
    pair.line.log.clear()
    pair.world.run(3000)
    assert len(pair.line.log) == 2 * 10


def test_events_linger_to_share_a_page_but_an_alarm_does_not():
    pair = Pair(Line(), ping="5m", linger="1m")
    pair.world.run(10)
    for second in range(50):
        for node in (pair.edge, pair.hub):
            put(node, node.name, second)
        pair.world.run(1)
    put(pair.edge, "alarms", 1)
    pair.wait_for(pair.hub, "alarms", 1, 0.1)
    pair.world.run(5)
    assert held(pair.hub, "e") == held(pair.edge, "h") == 0
    pair.world.run(6)
    assert held(pair.hub, "e") == held(pair.edge, "h") == 50


def most_in_any(log, seconds):
    return max(sum(size for at, size in log if 0 <= at - start < seconds) for start, _ in log)


@pytest.mark.soak
@pytest.mark.parametrize("fault", [None, "edge", "hub", "both"])
def test_budget_holds_in_any_stretch_across_power_cuts_and_alarms_still_pass(fault):
    pair = Pair(Line(100_000, 0.02), ping="5m", budget=("100kB/1h", "20kB/s"))
    for node in (pair.edge, pair.hub):
        put(node, node.name, *noise(1000, 120))
    pair.world.run(60)
    assert [record.kind for record in pair.hub.audit].count("budget_spent") >= 1
    for node in {"edge": [pair.edge], "hub": [pair.hub], "both": [pair.edge, pair.hub]}.get(
        fault, []
    ):
        node.clock_error += 1e8
        node.cut_power(5)
    pair.world.run(3000)
    put(pair.edge, "alarms", 1)
    pair.wait_for(pair.hub, "alarms", 1, 1)
    assert held(pair.hub, "e") + held(pair.edge, "h") < 100
    pair.wait_for(pair.hub, "e", 120, 4 * 3600)
    pair.wait_for(pair.edge, "h", 120, 4 * 3600)
    # Pings, the alarm and greetings are not held back.
    assert most_in_any(pair.line.log, 3600) < 105_000
    assert 10_000 < most_in_any(pair.line.log, 1) <= 20_000


def test_box_that_is_switched_off_whenever_its_budget_is_spent_keeps_most_of_what_it_paid_for():
    pair = Pair(Line(100_000, 0.02, is_up=False), ping="5m", budget=("100kB/10m",))
    put(pair.hub, "commands", *noise(1000, 200))
    pair.line.is_up = True
    for wakes in (1, 2, 3):
        pair.world.run(60)
        assert held(pair.edge, "commands") >= 60 * wakes
        pair.edge.cut_power(640)
        pair.world.run(640)


@pytest.mark.parametrize("hub_reboots", [False, True])
def test_budget_refills_while_a_box_sleeps_by_the_uptime_of_its_hub(hub_reboots):
    pair = Pair(Line(), ping="5m", budget=("50kB/10m",))
    put(pair.edge, "readings", *noise(1000, 60))
    pair.world.run(10)
    assert held(pair.hub, "readings") < 50
    pair.edge.cut_power(760)
    pair.world.run(750)
    if hub_reboots:
        pair.hub.cut_power(1)
    pair.world.run(10)
    pair.wait_for(pair.hub, "readings", 60, 10)


def restart_many_times(pair, count):
    for number in range(count):
        put(pair.edge, "readings", number)
        pair.edge.kill("broker")
        pair.world.run(1)


@pytest.fixture
def offers(monkeypatch):
    """How many events each notice has offered."""
    offers, on_notice = [], Lane.on_notice

    def spy(lane, notice, *arguments):
        offers.append(notice.offered.count())
        on_notice(lane, notice, *arguments)

    monkeypatch.setattr(Lane, "on_notice", spy)
    return offers


@pytest.mark.parametrize("restarted", ["edge", "hub"])
def test_reconnect_offers_only_what_came_after_the_bookmark(restarted, offers):
    pair = Pair(Line())
    restart_many_times(pair, 30)
    pair.world.run(15)
    pair.line.is_up = False
    getattr(pair, restarted).cut_power()
    pair.line.cut()
    pair.world.run(1)
    put(pair.edge, "readings", "late")
    offers.clear()
    pair.line.is_up = True
    pair.world.run(10)
    assert held(pair.hub, "readings") == 31 and sum(offers) <= 2


def spent_pair():
    """The edge has readings that its budget holds back, and the link has dropped since."""
    pair = Pair(Line(), ping="5m", budget=("20kB/1d",))
    put(pair.edge, "readings", *noise(1000, 30))
    for _ in range(5):
        pair.world.run(10)
        pair.line.cut()
    pair.world.run(10)
    assert held(pair.hub, "readings") < 30
    return pair


def test_alarm_counts_as_taken_although_no_other_lane_can_afford_a_notice():
    pair = spent_pair()
    put(pair.edge, "alarms", 1)
    pair.wait_for(pair.hub, "alarms", 1, 5)
    pair.world.run(60)
    taken = known(pair.edge).record.taken
    assert taken.of("readings") < 30 < taken.of("alarms")


def test_unsent_readings_that_expire_are_audited_although_only_the_high_lane_has_reported():
    pair = Pair(Line(is_up=False), ping="5m", budget=("1kB/1d",))
    put(pair.edge, "readings", *noise(1000, 30))
    put(pair.edge, "alarms", 1)
    pair.line.is_up = True
    pair.world.run(400)
    assert list(known(pair.edge).record.taken.lanes) == ["high"]
    client = Client(pair.edge, timeout_s=5)
    client.finish(trim(client))
    pair.world.run(30)
    (record,) = (own for own in pair.edge.audit if own.kind == "expired_unsent")
    assert record.message.endswith(": readings")


def test_reconnect_offers_no_old_alarms_although_other_lanes_are_far_behind(offers):
    pair = spent_pair()
    for number in range(12):
        put(pair.edge, "alarms", number)
        pair.wait_for(pair.hub, "alarms", number + 1, 10)
        pair.edge.kill("broker")
        pair.world.run(10)
    offers.clear()
    pair.line.cut()
    pair.world.run(10)
    assert set(offers) == {0}


def test_channel_that_becomes_urgent_is_not_hidden_by_the_bookmark_of_the_high_lane(monkeypatch):
    monkeypatch.setattr("tidelog.actors.link.serving._FEW_SPANS", 0)
    pair = spent_pair()
    put(pair.edge, "alarms", 1)
    pair.world.run(60)
    assert known(pair.hub).record.high_bookmark.position > 30
    pair.edge.priorities["readings"] = "high"
    pair.edge.kill("broker")
    pair.wait_for(pair.hub, "readings", 30, 20)


def test_bookmark_in_a_history_that_is_gone_is_not_believed():
    pair = Pair(Line())
    restart_many_times(pair, 12)
    pair.world.run(15)
    pair.line.is_up = False
    pair.line.cut()
    pair.edge.kill_all(0.5)
    pair.edge.disk = SimulatedDisk(pair.world.random)
    pair.world.run(2)
    restart_many_times(pair, 14)
    pair.line.is_up = True
    pair.world.run(20)
    for node in (pair.edge, pair.hub):
        client = Client(node, timeout_s=5)
        assert len(client.finish(history(client))) == 26


def test_what_a_peer_has_taken_does_not_fall_when_a_link_drops_before_its_first_page():
    pair = Pair(Line(2000, 0.1))
    put(pair.edge, "readings", *range(50))
    pair.world.run(20)
    assert known(pair.edge).record.position == 50
    pair.line.is_up = False
    pair.line.cut()
    put(pair.edge, "readings", os.urandom(100_000))
    pair.line.is_up = True
    pair.world.run(15)
    assert pair.line.wires and held(pair.hub, "readings") == 50
    pair.line.is_up = False
    pair.line.cut()
    pair.world.run(10)
    assert known(pair.edge).record.position == 50


@pytest.mark.sampled
@pytest.mark.parametrize("both_dial", [False, True])
@pytest.mark.parametrize("pause_s", [0.002, 0.2])
def test_in_a_full_mesh_each_event_crosses_to_a_node_about_once(both_dial, pause_s):
    world = World(1)
    nodes = [LinkedNode(world, Settings(name=f"n{number}")) for number in range(5)]
    for one in nodes:
        for other in nodes if both_dial else nodes[: nodes.index(one)]:
            connect(one, other, Line(delay_s=world.random.uniform(0.001, 0.05)))
    for node in nodes:
        node.start()
    world.run(2)
    for number in range(200):
        put(world.random.choice(nodes), "c", number)
        world.run(pause_s)
    world.run(5)
    assert [held(node, "c") for node in nodes] == [200] * 5
    crossings = sum(len(takers) for node in nodes for takers in node.served.values())
    assert 800 <= crossings <= 1.05 * 800
