"""Loss never looks like success, and `status` says when it will come."""

import pytest

from support import noise, tidelog, wait_for
from support.nodes import link
from support.services import samples, serving


def test_sync_names_what_a_gateway_dropped_while_it_was_offline(start):
    gateway, hub = start("gateway", retention_size="1MB"), start("hub", listen=True)
    gateway.process.add_peer("hub", hub.key)
    gateway.bus.publish("alarms", "fire")
    for n in range(3):
        gateway.bus.publish("images", noise(600_000, n))
    wait_for(lambda: not gateway.count("alarms"))
    assert gateway.channel("alarms")["dropped_untaken"] == 1
    assert "alarms" in wait_for(lambda: gateway.audit("expired_unsent"))[0]["message"]
    link(gateway, hub)
    assert "1 of alarms" in tidelog("sync", "--dir", gateway.dir).stderr
    assert "1 of alarms from gateway" in tidelog("sync", "--dir", hub.dir).stderr
    assert {hole["origin_name"] for hole in hub.restart().bus.status()["holes"]} == {"gateway"}
    rows = [line.split() for line in tidelog("status", "--dir", hub.dir).stdout.splitlines()]
    assert ["alarms", "gateway", "1", "1"] in rows


@pytest.mark.parametrize("is_running", [True, False], ids=["running", "stopped"])
def test_trim_names_the_peers_and_consumers_that_lose_events(start, is_running):
    node, level, away = start(), start("level", listen=True), start("away")
    node.process.add_peer("away", away.key)
    link(node, level)
    node.fill("orders", 1500)
    node.bus.sync("level")
    node.bus.subscribe("orders", consumer="slow").close()
    node.bus.subscribe("other", consumer="elsewhere").close()
    with node.bus.subscribe("orders", consumer="quick", last=0):
        pass
    if not is_running:
        node.channel("orders")
        node.stop()
    said = tidelog("trim", "--before", "0s", "--dir", node.dir).stderr.splitlines()
    assert said[-1] == "warning: removed events that these had not taken: consumer slow, peer away"


@pytest.mark.parametrize("limit", ["retention_size", "size"])
def test_consumer_shows_when_a_limit_nears_it_and_its_lag_outlives_being_overtaken(start, limit):
    node = start(**{limit: "1MB"} if limit == "retention_size" else {})
    if limit == "size":
        node.set_channel("orders", size="1MB")
    node.bus.subscribe("orders", consumer="slow").close()
    node.bus.subscribe("quiet", consumer="safe").close()

    def publish_until(state, count):
        for n in range(count):
            node.bus.publish("orders", noise(10_000, n))
        expected = [{"name": "slow", "state": state}]
        wait_for(lambda: node.bus.status()["consumers_at_risk"] == expected)
        assert "consumer slow" in tidelog("status", "--dir", node.dir).stdout
        wait_for(lambda: state in str(node.audit("consumer_at_risk")))

    with serving(node) as web:
        publish_until("near", 90)
        assert samples(web)["tidelog_consumer_retention_near", "slow"] == 1
        publish_until("overtaken", 60)
        found = samples(web)
    assert found["tidelog_consumer_retention_overtaken", "slow"] == 1
    assert found["tidelog_consumer_retention_overtaken", "safe"] == 0
    assert found["tidelog_consumer_lag", "slow"] == 150


def test_read_since_warns_only_if_part_of_that_time_is_gone(start):
    node = start()
    node.fill("logs", 10)
    tidelog("trim", "--before", "0s", "--dir", node.dir)
    node.fill("logs", 1)
    node.fill("orders", 1)

    def read(channel, since):
        result = tidelog("read", channel, "--since", since, "--data", "--dir", node.dir)
        return result.stdout, "warning: some events of logs from that time" in result.stderr

    assert read("logs", "1h") == ("0\n", True)
    assert read("orders", "1h") == ("0\n", False)
    assert read("logs", "0s") == ("", False)


def test_peer_that_is_away_has_a_figure_for_what_it_lacks(start):
    gateway, hub = start("gateway"), start("hub", listen=True)
    link(gateway, hub, send=["readings"])
    gateway.fill("readings", 10)
    gateway.bus.sync()
    hub.kill()
    wait_for(lambda: not gateway.peer("hub")["connected"])
    gateway.fill("readings", 7)
    gateway.fill("private", 5)
    gateway.channel("readings")
    for _ in ("running", "restarted"):
        assert (gateway.peer("hub")["unsent"], gateway.peer("hub")["untaken"]) == (None, 7)
        gateway.restart()


@pytest.mark.parametrize(
    ("policy", "settings", "limit", "outcome"),
    [
        ({"age": "1h"}, {}, "age", "drops"),
        ({}, {"retention_age": "1h"}, "retention_age", "drops"),
        ({}, {"retention_size": "10MB"}, "retention_size", "drops"),
        ({"size": "10MB"}, {}, "size", "drops"),
        ({"size": "10MB", "age": "1s", "until_peer": "hub"}, {}, "size", "rejects"),
        ({}, {}, "disk", "rejects"),
    ],
    ids=str,
)
def test_forecast_names_the_limit_that_comes_first(start, policy, settings, limit, outcome):
    node = start(**settings)
    if policy:
        node.set_channel("readings", **policy)
    for n in range(10):
        node.bus.publish("readings", noise(10_000, n))
    assert node.bus.status()["forecast"] is None
    node.process.add_peer("hub", start("hub").key)
    forecast = wait_for(lambda: node.bus.status()["forecast"])
    assert forecast | {"seconds": 0} == {
        "seconds": 0,
        "channel": "readings",
        "limit": limit,
        "outcome": outcome,
    }
    assert 3500 < forecast["seconds"] <= 3600 if "age" in limit else forecast["seconds"] > 30
    wait_for(lambda: f"{outcome} events of readings" in tidelog("status", "--dir", node.dir).stdout)
