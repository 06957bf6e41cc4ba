"""P10: an event that is kept until delivered is removed by nothing until then."""

import json
import shutil
from contextlib import suppress

import pytest

from support import noise, only_error, tidelog, wait_for
from support.nodes import link
from support.services import serving
from tidelog.client import ChannelFullError, CursorExpiredError, Event

CAP = 400_000


def flood(node, size=3 * CAP, channel="images"):
    for n in range(size // 20_000):
        node.bus.publish(channel, noise(20_000, n))


def publish_until_full(node, channel="alarms", size=1000):
    ids = []
    with pytest.raises(ChannelFullError) as refusal:
        for n in range(1000):
            ids.append(node.bus.publish(channel, noise(size, n)).id)
    return ids, refusal.value


def publish_once_there_is_room(node, channel="alarms"):
    def stored():
        with suppress(ChannelFullError):
            return node.bus.publish(channel, noise(1000)).id

    return wait_for(stored)


def unlink(dialler, listener):
    """The peer stays listed, and cannot be reached."""
    dialler.process.add_peer(listener.name, listener.key)
    wait_for(lambda: not dialler.peer(listener.name)["connected"])


@pytest.mark.sampled
@pytest.mark.parametrize("limit", [{"retention_size": CAP}, {"retention_age": "300ms"}], ids=str)
def test_limits_pass_over_what_waits_until_the_peer_has_it(start, limit):
    gateway, hub = start("gateway", **limit), start("hub", listen=True)
    gateway.set_channel("alarms", until_peer="hub")
    alarms = []
    for _ in range(4):
        alarms.append(gateway.bus.publish("alarms", "fire").id)
        flood(gateway, CAP)
    wait_for(lambda: gateway.count("images") <= CAP // 20_000)
    assert gateway.restart().ids("alarms") == alarms
    row = gateway.channel("alarms")
    assert (row["waiting"], row["waiting_for"]) == (4, {"peer hub": 4})

    link(gateway, hub)
    gateway.bus.sync()
    assert hub.ids("alarms") == alarms and gateway.channel("alarms")["waiting"] == 0
    flood(gateway)
    wait_for(lambda: not gateway.count("alarms"))
    assert gateway.channel("alarms")["dropped_untaken"] == 0
    gateway.stop()
    tidelog("verify", "--dir", gateway.dir)


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "stopped"])
def test_trim_spares_what_waits_and_says_so(start, is_running):
    node = start()
    node.set_channel("alarms", until_peer="hub")
    node.set_channel("config", latest=True)
    for n in range(3):
        node.bus.publish("alarms", n)
        node.bus.publish("config", n, subject="s")
        node.fill("logs", 100)
    if not is_running:
        node.stop()
    said = tidelog("trim", "--before", "0s", "--dir", node.dir).stderr
    assert "removed 300 events" in said and "spare: alarms, config" in said
    node.restart() if is_running else node.start()
    assert (node.data("alarms"), node.data("config"), node.data("logs")) == ([0, 1, 2], [2], [])


def test_full_channel_rejects_for_good_and_takes_events_again_once_they_are_delivered(start):
    gateway, hub = start("gateway"), start("hub", listen=True)
    gateway.set_channel("alarms", size="20kB", until_peer="hub")
    alarms, refusal = publish_until_full(gateway)
    assert 15 <= len(alarms) <= 20
    assert refusal.retryable and "peer hub" in str(refusal)
    gateway.bus.publish("other", 1)
    status = gateway.bus.status()
    assert "alarms" in status["problems"][0] and status["counters"]["channel_full"] == 1
    wait_for(lambda: gateway.audit("channel_full"))
    refused = tidelog("publish", "alarms", json.dumps("x" * 2000), "--dir", gateway.dir, status=1)
    assert only_error(refused).startswith("channel_full")
    with serving(gateway) as web:
        code, body = web.post("/channels/alarms", json.dumps("x" * 2000))
        assert (code, body["code"]) == (507, "channel_full")
    assert publish_until_full(gateway.restart())[0] == []

    link(gateway, hub)
    alarms.append(publish_once_there_is_room(gateway))
    gateway.bus.sync()
    assert hub.ids("alarms") == alarms
    wait_for(lambda: gateway.bus.status()["healthy"])


def test_retry_of_a_stored_event_is_a_duplicate_on_a_full_channel(start):
    node = start()
    node.set_channel("alarms", size="5kB", until_peer="hub")
    node.bus.publish("alarms", noise(1000), id="first")
    publish_until_full(node)
    assert node.bus.publish("alarms", noise(1000), id="first").duplicate


@pytest.mark.soak
def test_spared_events_that_fill_the_cap_reject_only_their_own_channels(start):
    gateway, hub = start("gateway", retention_size=CAP), start("hub", listen=True)
    gateway.set_channel("alarms", until_peer="hub")
    alarms, refusal = publish_until_full(gateway, size=5000)
    assert "retention_size" in str(refusal) and 0.75 * CAP < 5000 * len(alarms) < 1.2 * CAP
    flood(gateway)
    assert gateway.ids("alarms") == alarms

    link(gateway, hub)
    alarms.append(publish_once_there_is_room(gateway))
    gateway.bus.sync()
    assert hub.ids("alarms") == alarms


def test_hub_that_is_full_on_one_channel_takes_the_others_and_the_gateway_keeps_the_rest(start):
    gateway, hub = start("gateway", retention_size=CAP), start("hub", listen=True)
    gateway.set_channel("alarms", until_peer="hub")
    hub.set_channel("alarms", size="10kB", until_consumer="pager")
    alarms = []
    for n in range(40):
        alarms.append(gateway.bus.publish("alarms", noise(1000, n)).id)
        gateway.bus.publish("readings", n)
    link(gateway, hub)
    wait_for(lambda: hub.data("readings") == list(range(40)))
    held = hub.ids("alarms")
    assert 0 < len(held) <= 10 and held == alarms[: len(held)]
    wait_for(lambda: gateway.channel("alarms")["waiting"] == 40 - len(held))
    flood(gateway)
    gateway.bus.publish("readings", 40)
    wait_for(lambda: hub.count("readings") == 41)
    assert gateway.ids("alarms")[len(held) - 40 :] == alarms[len(held) :]

    paged = []
    with hub.bus.subscribe("alarms", consumer="pager") as pager:
        while len(paged) < 40:
            page = pager.poll(timeout=20)
            assert page.events
            paged += [event.id for event in page.events]
            pager.commit(page.cursor)
    assert paged == alarms
    assert not [hole for hole in hub.bus.status()["holes"] if hole["channel"] == "alarms"]


def test_sync_with_a_peer_that_is_full_says_why_it_is_not_level(start):
    gateway, hub = start("gateway"), start("hub", listen=True)
    hub.set_channel("alarms", size="5kB", until_consumer="pager")
    for n in range(20):
        gateway.bus.publish("alarms", noise(1000, n))
    link(gateway, hub)
    wait_for(lambda: gateway.peer("hub")["connected"] and gateway.peer("hub")["problem"])
    for node, why in ((gateway, "it is full on alarms"), (hub, "no room on alarms")):
        assert why in tidelog("sync", "--timeout", "1s", "--dir", node.dir, status=1).stderr


@pytest.mark.sampled
@pytest.mark.parametrize("loss", ["restore", "wipe", "new key"])
def test_what_a_peer_has_lost_waits_again(start, tmp_path, loss):
    gateway, hub = start("gateway", retention_size=CAP), start("hub", listen=True)
    gateway.set_channel("alarms", until_peer="hub")
    link(gateway, hub)
    gateway.fill("alarms", 3)
    gateway.bus.sync()
    tidelog("backup", tmp_path / "backup", "--dir", hub.dir)
    gateway.fill("alarms", 5, size=1)
    gateway.bus.sync()
    alarms = gateway.ids("alarms")
    assert gateway.channel("alarms")["waiting"] == 0

    if loss == "new key":
        hub.kill()
        hub = start("other", listen=True)
        gateway.process.add_peer("hub", hub.key)
    else:
        hub.wipe()
        if loss == "restore":
            shutil.copytree(tmp_path / "backup", hub.dir, dirs_exist_ok=True)
        # It is full from the start, or the alarms would wait for only a moment.
        tidelog("channel", "set", "alarms", "--size=1", "--until-consumer=c", "--dir", hub.dir)
        hub.start()
    expected = {"restore": 5, "wipe": 5, "new key": 8}[loss]
    wait_for(lambda: gateway.channel("alarms")["waiting"] == expected)
    flood(gateway)
    assert gateway.ids("alarms")[-expected:] == alarms[-expected:]


def test_what_a_peer_has_removed_itself_stays_taken_and_so_it_does_while_it_is_away(start):
    gateway, hub = start("gateway"), start("hub", listen=True)
    gateway.set_channel("alarms", until_peer="hub")
    link(gateway, hub)
    gateway.fill("alarms", 5, size=1)
    gateway.bus.sync()
    tidelog("trim", "--before", "0s", "--dir", hub.dir)
    hub.restart()
    gateway.bus.sync()
    assert hub.ids() == [] and gateway.channel("alarms")["waiting"] == 0
    hub.kill()
    assert gateway.restart().channel("alarms")["waiting"] == 0


def test_hole_is_not_taken(start):
    """The hub hears from a relay that the alarms have expired, and then meets their origin."""
    gateway, relay = start("gateway", listen=True), start("relay", listen=True)
    hub = start("hub")
    gateway.set_channel("alarms", until_peer="hub")
    link(relay, gateway)
    gateway.fill("alarms", 5)
    relay.bus.sync()
    tidelog("trim", "--before", "0s", "--dir", relay.dir)
    link(hub, relay)
    wait_for(lambda: hub.bus.status()["holes"])
    gateway.process.add_peer("hub", hub.key)
    assert gateway.channel("alarms")["waiting"] == 5
    link(hub, gateway)
    hub.bus.sync()
    assert hub.ids() == gateway.ids() and gateway.channel("alarms")["waiting"] == 0


def test_star_waits_for_every_peer_that_is_sent_the_channel(start):
    gateway, one, two = start("gateway"), start("one", listen=True), start("two", listen=True)
    gateway.set_channel("alarms", until_peer="*")
    gateway.fill("alarms", 3)
    assert gateway.channel("alarms")["waiting_for"] == {"peer *": 3}
    link(gateway, one)
    gateway.bus.sync()
    gateway.process.add_peer("two", two.key)
    assert gateway.channel("alarms")["waiting_for"] == {"peer two": 3}
    gateway.process.add_peer("two", two.key, send=["logs"])
    assert gateway.channel("alarms")["waiting"] == 0


def test_peer_that_is_not_sent_a_channel_takes_nothing_of_it(start):
    gateway, hub = start("gateway"), start("hub", listen=True)
    gateway.set_channel("alarms", until_peer="hub")
    hub.process.add_peer("gateway", gateway.key, receive=["logs"])
    gateway.process.add_peer("hub", hub.key, hub.address)
    gateway.fill("alarms", 3)
    gateway.fill("logs", 3)
    gateway.bus.sync()
    tidelog("trim", "--before", "0s", "--dir", gateway.dir)
    assert gateway.data() == [0, 1, 2] and gateway.channel("alarms")["waiting"] == 3


def test_consumer_takes_only_what_it_matches_and_has_committed(start):
    node = start()
    node.set_channel("orders", until_consumer="billing")
    for n in range(10):
        node.bus.publish("orders", n, type="paid" if n % 2 else "placed")
    with node.bus.subscribe("orders", type="paid", consumer="billing") as billing:
        billing.commit(billing.poll().events[2].cursor)
    assert node.channel("orders")["waiting_for"] == {"consumer billing": 7}
    tidelog("trim", "--before", "0s", "--dir", node.dir)
    assert node.restart().data("orders") == [0, 2, 4, 6, 7, 8, 9]
    with node.bus.subscribe("orders", type="paid", consumer="billing") as billing:
        assert [event.data for event in billing.poll().events] == [7, 9]


def test_consumer_within_a_batch_keeps_all_of_it(start):
    node = start()
    node.set_channel("orders", until_consumer="billing", age="1ms")
    first = node.bus.publish_many("orders", [Event(n) for n in range(5)])
    with node.bus.subscribe("orders", consumer="billing") as billing:
        billing.commit(first[2].cursor)
        tidelog("trim", "--before", "0s", "--dir", node.dir)
        assert node.data("orders") == list(range(5))
        billing.commit(first[4].cursor)
    wait_for(lambda: node.data("orders") == [])
    with pytest.raises(CursorExpiredError):
        node.data("orders", after=first[2].cursor)


def test_peer_of_release_1_takes_events_too(start, release1):
    gateway, hub = start("gateway"), start("hub", listen=True, release=release1)
    gateway.set_channel("alarms", until_peer="hub")
    gateway.fill("alarms", 3)
    assert gateway.channel("alarms")["waiting"] == 3
    link(gateway, hub)
    gateway.bus.sync()
    assert hub.data() == [0, 1, 2] and gateway.channel("alarms")["waiting"] == 0
