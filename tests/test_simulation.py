"""The simulation, in the amount that CI has time for. `make simulate` runs it for long."""

import errno
from collections import Counter
from functools import partial
from itertools import cycle
from unittest import mock

import pytest
from msgspec.msgpack import encode as pack

from simulation import (
    copies,
    crash_points,
    mesh,
    one_node,
    policy_mesh,
    policy_node,
    promises,
    upgrade,
)
from simulation.clients import TIME, Client, Follower, history, publish, publisher
from simulation.disk import failure
from simulation.journals import check_history, events_of, packs_of
from simulation.links import Line, LinkedNode, connect
from simulation.node import Node
from simulation.policy_sabotage import IN_A_MESH, IN_A_NODE
from simulation.sabotage import FIRST_SEEDS, SABOTAGE, expect_complaint
from simulation.scale import small_history
from simulation.world import World
from support import noise
from tidelog.actors.link.lane import Lane
from tidelog.actors.link.pushes import Pushes
from tidelog.client.protocol import Call
from tidelog.model.batch import Batch, Entry
from tidelog.model.event import Event
from tidelog.model.paging import BatchPager
from tidelog.model.payload import Payload
from tidelog.model.ranges import Inventory
from tidelog.model.settings import Settings
from tidelog.transport.messages.client import Hello, Publish


def test_promises_hold_under_random_faults():
    happened = Counter()
    for seed in range(50):
        print("seed", seed)
        happened += one_node.run(seed)
    assert happened.keys() >= {
        *("acknowledged", "acknowledged as expected", "conflict", "rejected", "unknown"),
        *("commits", "events filtered live", "cursor_expired", "revoked", "tail_dropped"),
        *("crash before write pack.tmp", "crash before write keys", "remove pack", "upkeep_failed"),
    }


@pytest.mark.soak
def test_promises_hold_after_a_crash_at_every_step_and_another_during_recovery():
    """The kinds of crash take turns here. `make simulate` tries each at every step."""
    crash_points.run(0, lambda step: [crash_points.CRASHES[step % 3]])


@pytest.mark.parametrize("seed", range(2))
def test_subscriber_through_packing_merging_and_kills_sees_each_event_once_with_its_cursor(seed):
    world, ledger = World(seed), []
    with small_history(seed):
        node = Node(world, Settings(segment_size=2000, cache_size=0)).start()
        prompt, laggard = Follower(), Follower(rest_s=1.0)
        for follower in (prompt, laggard):
            client = Client(node)
            client.begin(follower.follow(client))
        publishing = Client(node, timeout_s=5)
        publishing.begin(publisher(publishing, ledger, "p", 240))
        for kind in cycle(("reader", "writer", "broker", "all", "power")):
            if world.run(0.7, lambda: publishing.done):
                break
            node.crash(kind)
        world.run(2)
        stored = events_of(node)
        assert node.boots and node.tally["remove pack"] > 10 and len(laggard.events) < len(stored)
        assert world.run(200, lambda: laggard.cursor == prompt.cursor)
        check_history(node)
    assert laggard.events == prompt.events == stored
    promises.check_publishes(ledger, laggard.events, retains=False, excused=set())


@pytest.mark.soak
@pytest.mark.parametrize("seed", [1, 3], ids=["keeping all", "under retention"])
def test_upgrade_from_format_1_loses_nothing_to_a_crash_at_any_step(seed):
    calm = upgrade.run(seed, crashes={})
    assert calm["rename pack.tmp"] >= 2 and calm["remove seg"] >= 6
    for step in range(1, calm["disk steps"] + 1):
        print("crash at", step)
        upgrade.run(seed, {step: "power"})


def test_upgrade_from_format_1_finishes_under_random_faults():
    for seed in range(20):
        print("seed", seed)
        upgrade.run(seed)


@pytest.mark.parametrize("retention_size", [None, 1000], ids=["packed", "expired"])
def test_segment_that_could_not_be_deleted_is_tried_again(retention_size):
    world = World(1)
    node = Node(world, Settings(segment_size=500, retention_size=retention_size)).start()
    client, first = Client(node), "journal/000000000001.seg"
    with mock.patch.object(node.disk, "remove", side_effect=failure(errno.EIO)):
        client.finish(publish(client, [], "p", "c", [Event(world.random.randbytes(2000))]))
        assert world.run(5, lambda: any(record.kind == "upkeep_failed" for record in node.audit))
    assert first in node.disk.files
    assert world.run(5, lambda: first not in node.disk.files)


def test_staged_pack_that_vanishes_is_made_again_and_the_writer_lives():
    world = World(1)
    with small_history(1):
        node = Node(world, Settings(segment_size=500)).start()
        client, staged = Client(node), "journal/000000000001-000000000001.pack.tmp"
        client.begin(publish(client, [], "p", "c", [Event(bytes(1000))]))
        assert world.run(5, lambda: node.tally["sync pack.tmp"])
        node.actors["writer"].pause(0.1)
        world.run(0.05)
        del node.disk.files[staged]
        assert world.run(5, lambda: packs_of(node))
        assert [record.kind for record in node.audit] == ["upkeep_failed"]
        check_history(node)


def test_upkeep_that_waits_for_its_time_lets_no_segment_grow_past_its_size(monkeypatch):
    monkeypatch.setattr("tidelog.actors.writer.writer._UPKEEP_S", 1e6)
    monkeypatch.setattr("tidelog.actors.writer.writer.Writer.tick", lambda _: None)
    node = Node(World(1), Settings(segment_size=500)).start()
    client = Client(node)
    for _ in range(5):
        client.finish(publish(client, [], "p", "c", [Event(bytes(1000))]))
    assert node.actors["writer"].core._journal.end.segment == 5


def test_one_seed_gives_one_history():
    assert one_node.run(7) == one_node.run(7)


@pytest.mark.parametrize("name", SABOTAGE)
def test_broken_mechanism_fails_its_own_check(name):
    sabotage, complaint = SABOTAGE[name]
    with sabotage:
        first = FIRST_SEEDS.get(name, 0)
        expect_complaint(complaint, one_node.run, range(first, first + 500))


def test_policies_hold_under_random_faults():
    happened = Counter()
    for seed in range(12):
        print("seed", seed)
        happened += policy_node.run(seed)
    assert happened.keys() >= {
        *("events expired", "events superseded", "channel_full", "cursor_expired"),
        *("crash before write pack.tmp", "remove pack"),
    }


@pytest.mark.soak
def test_policies_hold_in_small_meshes():
    happened = sum(map(policy_mesh.run, range(3)), Counter())
    assert happened.keys() >= {
        *("events expired", "events superseded", "events never fetched, as superseded"),
        *("channel_full", "holes"),
    }


@pytest.mark.parametrize("name", IN_A_NODE | IN_A_MESH)
def test_broken_policy_fails_its_own_check(name):
    sabotage, complaint, first = (IN_A_NODE | IN_A_MESH)[name]
    run = policy_node.run if name in IN_A_NODE else partial(policy_mesh.run, size=2)
    with sabotage:
        expect_complaint(complaint, run, range(first, first + 200))


@pytest.mark.parametrize(
    ("labels", "complaint"),
    [(["a", None], "a subject lost its latest"), (["a", "b", "a"], "a loser became latest again")],
)
def test_latest_that_vanishes_or_goes_back_is_noticed(labels, complaint):
    policy_mesh.Watcher({"door": ["a", "b"]}).check()
    with pytest.raises(AssertionError, match=complaint):
        policy_mesh.Watcher({"door": labels}).check()


def test_message_over_the_limit_costs_its_connection_and_no_other():
    node = Node(World(1, max_message_bytes=10_000), Settings()).start()
    client, other = Client(node), Client(node)
    assert other.finish(publish(other, [], "p", "c", [Event(bytes(9000))])).receipts
    attempt = client.finish(publish(client, [], "p", "c", [Event(bytes(10_000))]))
    assert attempt.outcome == "unknown"
    assert set(node.world.too_large) == {"Publish"} and len(node.world.too_large) > 10
    assert [event.data for event in other.finish(history(other))] == [bytes(9000)]


@pytest.mark.parametrize(
    ("fence_s", "code"), [(0.001, "journal_write_timeout"), (60, "outcome_unknown")]
)
def test_broker_answers_within_the_promised_grace_whatever_the_disk_does(fence_s, code):
    """On a simulated clock, since the second case leaves a real one only hundredths to spare."""
    world = World(1)
    node = Node(world, Settings(write_timeout=1.0)).start()
    world.run(1)
    node.actors["writer"].pause(60)
    node.disk_delay = lambda: fence_s

    def one_try():
        head, began = (yield Call(Hello("1"), 60)).head, world.now
        payload = Payload.of([Event()], "token", TIME).encode()
        reply = yield Call(Publish("c", 1, payload, head), 60)
        return reply.code, world.now - began

    answer, took_s = Client(node).finish(one_try())
    assert answer == code and 1.0 <= took_s <= 1.3


@pytest.mark.sampled
@pytest.mark.parametrize(("seed", "forgetful"), [(0, 0), (1, 3), (2, 3)])
def test_small_meshes_converge_in_order(seed, forgetful):
    happened = mesh.run(seed, forgetful=forgetful)
    assert happened["acknowledged"] > 50 and happened["events delivered"] > 1000
    assert happened["packs"] > 5
    assert bool(happened["events that filled a hole"]) == bool(forgetful)


@pytest.mark.soak
def test_no_node_is_counted_as_a_copy_unless_it_has_stored_the_event():
    happened = sum(map(copies.run, range(6)), Counter())
    assert len(happened) == 4


def test_copies_simulation_notices_a_peer_that_is_counted_too_soon():
    with (
        mock.patch.object(Lane, "taken", lambda lane, head: head),
        pytest.raises(AssertionError, match="lacks the event"),
    ):
        copies.run(0)


@pytest.mark.soak
def test_mesh_simulation_notices_pages_out_of_order_on_channels_that_have_holes():
    with mock.patch.object(BatchPager, "encode", lambda self: pack(self.items[::-1])):
        outcomes = (mesh.play(seed, size=12, forgetful=3) for seed in range(30))
        outcome = next(o for o in outcomes if o.channels_with_filled_holes() == set(mesh.CHANNELS))
    with pytest.raises(AssertionError, match=r"order was lost|reply came before"):
        mesh.check(outcome)


def test_mesh_simulation_notices_a_push_that_does_not_wait_for_what_came_before_it():
    with mock.patch.object(Pushes, "take", take_without_waiting(Pushes.take)):
        run = partial(mesh.run, forgetful=0)
        expect_complaint("a reply came before what it answers", run, range(2, 12))


def take_without_waiting(take):
    def sabotaged(pushes, now):
        stretches = pushes._stretches
        if len(stretches) > 1 or stretches[0].batches:
            stretches.append(type(stretches[0])(now, stretches[0].offered, [], stretches[-1].head))
            stretches[0].offered, stretches[0].head = Inventory(), 0
        return take(pushes, now)

    return sabotaged


def test_event_is_excused_only_where_it_filled_a_hole_and_downstream_of_there():
    entry = Entry(
        1, 1, 0, Batch("c", 1, "a", 1, 1, Payload.of([Event(["a:0"])], "t", TIME).encode())
    )
    world = World(1)
    source, filled, relay, far, aside = (LinkedNode(world, Settings()) for _ in range(5))
    span = entry.batch.span
    source.served[span], filled.served[span], relay.served[span] = {filled, aside}, {relay}, {far}
    late = mesh.find_late({filled: [entry], source: [], relay: [], far: [], aside: []})
    assert late == {filled: {"a:0"}, relay: {"a:0"}, far: {"a:0"}}


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        ([["a:1", None], ["a:0", None]], "an origin's order was lost"),
        ([["b:0", "a:0"], ["a:0", None]], "a reply came before what it answers"),
    ],
)
def test_late_event_excuses_no_other(data, complaint):
    events = [Event(each, channel="c", origin=each[0][0]) for each in data]
    overtaker, overtaken = (label for label, _ in data)
    mesh.check_order(events, late={overtaken})
    with pytest.raises(AssertionError, match=complaint):
        mesh.check_order(events, late={overtaker})


def test_peers_with_the_same_events_take_turns_by_page():
    world = World(2)
    a, b, late = nodes = [LinkedNode(world, Settings(name=name)) for name in "abc"]
    for one, other in ((a, b), (late, a), (late, b)):
        connect(one, other, Line(delay_s=0.025, is_up=one is not late))
    for node in nodes:
        node.start()
    for number in range(200):
        client = Client(a, timeout_s=5)
        client.finish(publish(client, [], "p", "c", [Event(noise(100_000, number))]))
    world.run(10)
    late.lines[a].is_up = late.lines[b].is_up = True
    world.run(20)
    pages = late.actors["peer-link"].core.mesh.book.peers
    shares = [pages[name].status.events_received for name in "ab"]
    assert sum(shares) == 200 and min(shares) > 60
