"""What a lane's first offer names of the events that were superseded."""

from test_thin_links import held, put

from simulation.clients import Client, publish, trim
from simulation.links import Line, LinkedNode, connect
from simulation.world import World
from tidelog.actors.link.holdings import Holdings
from tidelog.actors.link.lane import Lane, Pace
from tidelog.model.event import Event
from tidelog.model.policies import Policy
from tidelog.model.ranges import Inventory
from tidelog.model.settings import Settings
from tidelog.transport.messages.internal.reader import SpansFound


def config(origin, start, stop):
    return Inventory.of([("config", origin, start, stop)])


def test_reconnect_names_only_the_newest_of_what_earlier_lives_of_a_writer_had_superseded():
    holdings = Holdings(None, None)
    for origin in range(1, 501):
        for own in (holdings.held, holdings.removed.held, holdings.superseded):
            own.update(config(origin, 1, 4))
    news = config(500, 4, 5)
    holdings.held.update(news)
    holdings.head = 1501

    lane = Lane("normal", lambda _: True, lambda _: True, Pace(ping_s=60))
    lane.hold_back(lane.start(holdings, 0), holdings, None)
    found = SpansFound(news, holdings.head)
    lane.resume(1497, found, holdings)
    lane.on_found(found, 0)
    notice = lane.notice(holdings.head, 0)
    assert (notice.offered, notice.gone) == (news, Inventory())
    assert list(notice.superseded.spans) == [("config", own, 1, 4) for own in range(483, 501)]


def box(world, name, latest=True):
    node = LinkedNode(world, Settings(name, dedup_ids=100))
    node.set_policies([Policy("config", latest=latest)])
    return node


def revise(node, value):
    client = Client(node, timeout_s=5)
    client.finish(publish(client, [], "p", "config", [Event(value, subject="s")]))


def holdings_of(node):
    return node.actors["peer-link"].core.mesh.holdings


def test_revision_from_before_a_restart_is_no_hole_although_it_expired_on_a_third_node():
    world = World(1)
    writer, away, plain = box(world, "w"), box(world, "a"), box(world, "p", latest=False)
    to_away, to_plain = connect(away, writer, Line()), connect(plain, writer, Line())
    between = connect(away, plain, Line(is_up=False))
    for node in (writer, away, plain):
        node.start()
    for number in range(12):
        put(writer, f"other.{number}", 1)
    world.run(20)
    to_away.is_up = False
    to_away.cut()
    revise(writer, 1)
    world.run(5)
    to_plain.is_up = False
    to_plain.cut()
    client = Client(plain, timeout_s=5)
    client.finish(trim(client))
    writer.kill("broker")
    world.run(2)
    revise(writer, 2)
    world.run(30)
    for line in (to_away, between):
        line.is_up = True
        world.run(60)
    assert holdings_of(plain).removed.held.channels["config"]
    assert held(away, "config") == 1 and not holdings_of(away).holes


def test_new_peer_on_a_link_that_keeps_dropping_gets_past_all_that_was_ever_superseded():
    world = World(1)
    edge, hub = box(world, "e"), box(world, "h")
    line = connect(edge, hub, Line(100, 1, is_up=False))
    for node in (edge, hub):
        node.start()
    for life in range(150):
        revise(hub, life)
        hub.kill("broker")
        world.run(0.5)
    put(hub, "orders", 1)
    world.run(30)
    line.is_up = True
    for _ in range(5):
        world.run(100, lambda: line.wires)
        world.run(25)
        line.cut()
    assert held(edge, "orders") == 1
