"""The simulation, in the amount that CI has time for. `make simulate` runs it for long."""

from unittest import mock

import pytest
from msgspec.msgpack import encode as pack

from simulation import mesh, one_node
from simulation.clients import Client, publish
from simulation.disk import SimulatedFile
from simulation.world import World
from tidelog.model.event import Event
from tidelog.model.paging import BatchPager
from tidelog.model.settings import Settings


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_promises_hold_under_random_faults(first):
    for seed in range(first, first + 100):
        print("seed", seed)
        one_node.run(seed)


@pytest.mark.parametrize("kind", ["self", "all", "power"])
def test_promises_hold_after_a_crash_at_every_step_and_another_during_recovery(kind):
    happened = one_node.run(1, crashes={})
    assert happened["revoked"] and happened["disk steps"] > 40
    for step in range(1, happened["disk steps"] + 1):
        for later in (None, 1, 2, 3, 4, 5):
            print("crash at", step, "and", later, "steps later")
            one_node.run(1, {step: kind} | ({step + later: "power"} if later else {}))


def test_one_seed_gives_one_history():
    assert one_node.run(7) == one_node.run(7)


SABOTAGE = {
    "no sync": mock.patch.object(SimulatedFile, "sync", lambda self: None),
    "fence ignored": mock.patch("tidelog.journal.journal.read_fence", lambda disk: {0}),
    "ids forgotten": mock.patch("tidelog.actors.broker.dedup.IdWindow.find", lambda *_: None),
    "retries forgotten": mock.patch(
        "tidelog.actors.broker.dedup.RecentPublishes.find", lambda *_: None
    ),
}


@pytest.mark.parametrize("name", SABOTAGE)
def test_simulation_notices_a_broken_mechanism(name):
    with SABOTAGE[name], pytest.raises(Exception, match=r"was|is wrong|\.seg at offset|history"):
        for seed in range(500):
            one_node.run(seed)


@pytest.mark.parametrize("forgetful", [0, 20])
def test_hundred_nodes_converge_in_order(forgetful):
    happened = mesh.run(1, size=100, forgetful=forgetful)
    assert happened["acknowledged"] > 50 and happened["events delivered"] > 10_000
    assert bool(happened["hole"]) == bool(forgetful)


def test_small_meshes_converge_in_order():
    for seed in range(10):
        print("seed", seed)
        mesh.run(seed)


def test_mesh_simulation_notices_pages_out_of_order():
    backwards = mock.patch.object(BatchPager, "encode", lambda self: pack(self.items[::-1]))
    with backwards, pytest.raises(AssertionError, match=r"order was lost|reply came before"):
        mesh.run(1, forgetful=0)


def test_peers_with_the_same_events_take_turns_by_page():
    world = World(1)
    a, b, late = nodes = [mesh.MeshNode(world, Settings(name=name)) for name in "abc"]
    for one, other in ((a, b), (late, a), (late, b)):
        mesh.connect(one, other)
    for node in nodes:
        node.latency, node.side = 0.05, node is late
        node.start()
    for _ in range(200):
        client = Client(a, timeout_s=5)
        client.finish(publish(client, [], "p", "c", [Event(bytes(100_000))]))
    world.run(10)
    late.side = a.side
    world.run(20)
    pages = late.actors["peer-link"].core.mesh.book.peers
    shares = [pages[name].status.events_received for name in "ab"]
    assert sum(shares) == 200 and min(shares) > 60
