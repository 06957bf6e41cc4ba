"""What a hub shows of its fleet."""

import json

import pytest

from support import noise, tidelog, wait_for
from support.nodes import link
from tidelog.client import ChannelFullError, JournalWriteFailedError
from tidelog.transport.directory.keys import KeyPair, format_key


def break_disk(node):
    node.faults.set("before-write.seg", "fail")
    with pytest.raises(JournalWriteFailedError):
        node.bus.publish("c", 1)


def silent(hub, time):
    listing = tidelog("peer", "list", "--silent", time, "--json", "--dir", hub.dir)
    return [peer["name"] for peer in json.loads(listing.stdout)]


def test_status_of_300_opens_with_a_count_and_lists_trouble_first(start):
    hub, fine, broken = start("hub", listen=True), start("fine"), start("worst", faults=True)
    with open(hub.dir / "tidelog.toml", "a") as file:
        for n in range(298):
            file.write(f'[peers.gw{n}]\nkey = "{format_key(KeyPair.generate().public)}"\n')
    link(fine, hub)
    link(broken, hub)
    fine.bus.sync()
    broken.bus.sync()
    break_disk(broken)
    (problem,) = wait_for(lambda: hub.peer("worst")["their_problems"])
    assert [problem] == broken.bus.status()["problems"]
    lines = tidelog("status", "--dir", hub.dir).stdout.splitlines()
    assert lines[0].endswith("298 of 300 silent, 1 with a problem")
    assert lines[1] == f"peer worst: it says: {problem}"
    (at,) = [at for at, line in enumerate(lines) if "we lack" in line and "it lacks" in line]
    assert [line.split()[:2] for line in lines[at + 2 : at + 4]] == [
        ["worst", "connected"],
        ["gw0", "silent"],
    ]
    assert "and 250 more; --json lists them" in lines
    assert hub.peer("fine")["their_problems"] == fine.peer("hub")["their_problems"] == []
    broken.faults.clear()
    broken.bus.publish("c", 2)
    wait_for(lambda: hub.peer("worst")["their_problems"] == [])


@pytest.mark.sampled
@pytest.mark.parametrize("is_link_up", [False, True])
def test_what_a_peer_last_said_outlives_its_link_and_a_restart(start, is_link_up):
    hub, gateway = start("hub", listen=True), start("gw", faults=True)
    link(gateway, hub)
    gateway.bus.sync()
    break_disk(gateway)
    problems = wait_for(lambda: hub.peer("gw")["their_problems"])
    if not is_link_up:
        gateway.kill()
    hub.stop()
    if is_link_up:
        gateway.kill()
    assert problems[0] in tidelog("peer", "list", "--silent", "0s", "--dir", hub.dir).stdout
    hub.start()
    assert f"gw: it last said: {problems[0]}" in tidelog("status", "--dir", hub.dir).stdout


def test_peer_hears_of_a_full_channel_only_if_it_is_granted_it(start):
    hub, ours, other = start("hub", listen=True), start("ours"), start("other")
    for peer in ours, other:
        link(peer, hub)
        hub.process.add_peer(peer.name, peer.key, send=f"for.{peer.name}")
    hub.set_channel("for.ours", size="10kB", until_consumer="nobody")
    with pytest.raises(ChannelFullError):
        for n in range(100):
            hub.bus.publish("for.ours", noise(4000, n))
    assert "for.ours" in wait_for(lambda: ours.peer("hub")["their_problems"])[0]
    other.bus.sync()
    assert other.peer("hub")["their_problems"] == []


@pytest.mark.soak
def test_silent_lists_those_not_heard_from_for_that_long_running_or_stopped(start):
    hub, here, gone = start("hub", listen=True), start("here"), start("gone")
    for peer in gone, here:
        link(peer, hub)
        peer.bus.sync()
    hub.process.add_peer("never", format_key(bytes(32)))
    gone.stop()
    wait_for(lambda: not hub.peer("gone")["connected"])
    assert (silent(hub, "0s"), silent(hub, "24h")) == (["never", "gone"], ["never"])
    hub.stop()
    assert (len(silent(hub, "0s")), silent(hub, "24h")) == (3, ["never"])


def test_peers_that_share_a_node_name_are_a_problem_until_one_is_renamed(start, tmp_path):
    hub = start("hub", listen=True)
    copies = {name: start("pi", dir=tmp_path / name) for name in ("one", "two")}
    for name, copy in copies.items():
        hub.process.add_peer(name, copy.key)
        copy.process.add_peer("hub", hub.key, hub.address)
        copy.bus.sync()
    status = tidelog("status", "--dir", hub.dir, status=1).stdout
    assert "problem: peers one, two share the node name pi" in status
    copies["two"].restart(name="pi2")
    wait_for(lambda: hub.bus.status()["healthy"])


def test_peer_of_release_1_has_no_problems_to_tell_and_is_told_none(start, release1):
    hub, old = start("hub", listen=True, faults=True), start("old", release=release1)
    new = start("new")
    for peer in old, new:
        link(peer, hub)
        peer.bus.sync()
    break_disk(hub)
    wait_for(lambda: new.peer("hub")["their_problems"])
    hub.faults.clear()
    old.bus.publish("c", 1)
    old.bus.sync()
    assert hub.data() == [1] and hub.peer("old")["their_problems"] == []
