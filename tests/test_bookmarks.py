"""A reconnect offers only what came after the peer's bookmark, unless that could lose anything."""

import shutil

import pytest

from support import noise, tidelog, wait_for
from support.nodes import link

CHANNELS = 400
"""So many that a full offer shows in the bytes of a reconnect."""


class Pair:
    """Once they have met, only `meet` brings them together."""

    def __init__(self, start, relay):
        self.edge, self.hub = start("edge"), start("hub", listen=True)
        self.line = relay(self.hub)
        link(self.edge, self.hub, self.line.address)

    def meet(self):
        """Returns the bytes that it took."""
        before = self.line.taken
        self.line.cut_after = float("inf")
        self.edge.bus.sync()
        taken = self.line.taken - before
        self.line.cut_after = 0
        self.line.cut()
        for node, other in ((self.edge, "hub"), (self.hub, "edge")):
            wait_for(lambda node=node, other=other: not node.peer(other)["connected"])
        return taken


def spread(node, prefix, count=20):
    """One event on each of many channels, whose names do not compress."""
    return [node.bus.publish(f"{prefix}.{noise(12, n).hex()}", n).id for n in range(count)]


def missing(node):
    return sum(hole["events"] for hole in node.bus.status()["holes"])


def restart(node):
    node.stop()
    return node.start()


@pytest.fixture
def pair(start, relay):
    return Pair(start, relay)


@pytest.mark.soak
def test_reconnect_costs_what_is_new_and_not_what_is_held_also_after_restarts(pair):
    ids = spread(pair.edge, "up", CHANNELS) + spread(pair.hub, "down", CHANNELS)
    pair.meet()
    pair.meet()  # A bookmark passes what came from its own node only with the next notice.
    assert pair.meet() < 4000
    restart(pair.edge)
    restart(pair.hub)
    ids += spread(pair.edge, "up", 2) + spread(pair.hub, "new", 2)
    assert pair.meet() < 5000
    assert sorted(pair.edge.ids()) == sorted(pair.hub.ids()) == sorted(ids)


@pytest.mark.sampled
@pytest.mark.parametrize("fate", ["wiped", "restored"])
def test_node_that_lost_events_and_wrote_more_than_that_ends_with_both_branches(
    pair, tmp_path, fate
):
    edge, hub = pair.edge, pair.hub
    ids = spread(edge, "up") + spread(hub, "down")
    pair.meet()
    restart(edge)
    tidelog("backup", tmp_path / "backup", "--dir", edge.dir)
    ids += spread(edge, "up") + spread(hub, "down")
    pair.meet()
    edge.wipe()
    if fate == "restored":
        shutil.rmtree(edge.dir)
        (tmp_path / "backup").rename(edge.dir)
    ids += spread(edge.start(), "up", 100)
    pair.meet()
    assert sorted(edge.ids()) == sorted(hub.ids()) == sorted(ids)


def test_repaired_node_gets_back_what_lies_before_its_bookmark(pair):
    edge, hub = pair.edge, pair.hub
    ids = [hub.bus.publish("c", "victim").id]
    pair.meet()  # By itself, it is journalled as it is.
    ids += spread(hub, "down")
    pair.meet()
    ids += spread(edge, "up")
    pair.meet()
    edge.stop()
    (segment,) = edge.segments()
    segment.write_bytes(segment.read_bytes().replace(b"victim", b"victin"))
    tidelog("repair", "--dir", edge.dir)
    assert "victim" not in edge.start().data()
    pair.meet()
    assert sorted(edge.ids()) == sorted(ids) and not missing(edge)


def test_repair_that_finds_no_gap_still_forgets_the_bookmark(pair):
    edge, hub = pair.edge, pair.hub
    ids = spread(hub, "down")
    pair.meet()
    ids.append(hub.bus.publish("c", "victim").id)
    pair.meet()
    edge.stop()
    (segment,) = edge.segments()
    segment.write_bytes(segment.read_bytes().replace(b"victim", b"victin"))
    (edge.dir / "mark").unlink()  # Nothing else says that there was a last event.
    tidelog("repair", "--dir", edge.dir)
    assert "victim" not in edge.start().data() and not missing(edge)
    pair.meet()
    assert sorted(edge.ids()) == sorted(ids)


@pytest.mark.parametrize("narrow", ["edge", "hub"])
def test_wider_grants_bring_what_lies_before_the_bookmark(pair, narrow):
    edge, hub = pair.edge, pair.hub
    node, peer = (
        (edge, ("hub", hub.key, pair.line.address))
        if narrow == "edge"
        else (hub, ("edge", edge.key))
    )
    node.process.add_peer(*peer, channel="open.*")
    node.bus.status()
    ids = [id for prefix in ("closed", "open") for own in (edge, hub) for id in spread(own, prefix)]
    pair.meet()
    assert len(edge.ids()) == len(hub.ids()) == 60
    node.process.add_peer(*peer)
    node.bus.status()
    pair.meet()
    assert sorted(edge.ids()) == sorted(hub.ids()) == sorted(ids)


@pytest.mark.parametrize("expired", [0, 7])
def test_what_expired_while_they_were_apart_is_a_hole_and_the_rest_arrives(pair, expired):
    edge, hub = pair.edge, pair.hub
    ids = spread(edge, "up")
    pair.meet()
    spread(edge, "up", expired)
    tidelog("trim", "--before", "0s", "--dir", edge.dir)
    ids += spread(edge, "later")
    pair.meet()
    assert (hub.ids(), missing(hub)) == (ids, expired)


def test_hole_from_before_the_bookmark_is_filled_once_the_peer_has_the_events(pair, start):
    edge, hub, archive = pair.edge, pair.hub, start("archive", listen=True)
    forgetful = start("forgetful", listen=True)
    link(forgetful, archive)
    ids = spread(forgetful, "old")
    forgetful.bus.sync()
    tidelog("trim", "--before", "0s", "--dir", forgetful.dir)
    link(hub, forgetful)
    hub.bus.sync("forgetful")
    later = spread(hub, "down")
    pair.meet()
    assert missing(edge) == 20
    link(hub, archive)
    hub.bus.sync("archive")
    pair.meet()
    assert (edge.ids(), missing(edge)) == (later + ids, 0)


def test_sync_tells_own_events_on_an_inward_channel_from_those_before_the_bookmark(pair):
    edge, hub = pair.edge, pair.hub
    link(edge, hub, pair.line.address, receive="*")
    spread(hub, "down")
    edge.bus.publish("readings", 1)
    pair.meet()
    restart(edge)
    pair.line.cut_after = float("inf")
    assert edge.bus.sync()["unshared"] == ["readings"]
