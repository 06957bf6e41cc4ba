"""What a link has carried is counted, and a budget holds it, whatever happens to either node."""

import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support import TIDELOG, noise, tidelog, wait_for
from support.nodes import link
from support.services import serving

GREETING_BYTES = 1500
"""A reconnect is counted, and not held back."""


def fill(node, count):
    for n in range(count):
        node.bus.publish(node.name, noise(1000, n))


def is_held(node, peer):
    return node.peer(peer)["held_by_budget"]


def most_in_any(log, seconds):
    return max(sum(size for at, size in log if 0 <= at - start < seconds) for start, _ in log)


@pytest.mark.soak
def test_budget_holds_across_kills_and_clock_steps_and_alarms_still_pass(start, relay):
    edge, hub = start("edge", faults=True), start("hub", faults=True, listen=True)
    edge.process.set_channel("alarms", priority="high")
    fill(edge, 100)
    fill(hub, 100)
    line = relay(hub)
    link(edge, hub, line.address, ping="5m", budget="60kB/1h")
    wait_for(lambda: is_held(edge, "hub") and is_held(hub, "edge"))
    for node in (edge, hub):
        (record,) = wait_for(lambda node=node: node.audit("budget_spent"))
        assert "has spent its budget of 60 kB in 1h" in record["message"]

    for number, (hurt, step_s) in enumerate((([edge], 1e8), ([hub], -1e8), ([edge, hub], 2e8))):
        for node in hurt:
            node.faults.set("clock", step_s)
            node.kill()
        for node in hurt:
            node.start()
        for one, other in ((edge, hub), (hub, edge)):
            one.bus.publish("alarms", f"{one.name} {number}")
            wait_for(
                lambda one=one, other=other: set(one.data("alarms")) <= set(other.data("alarms"))
            )
        assert is_held(edge, "hub") and is_held(hub, "edge")

    assert edge.peer("hub")["budget_left_bytes"] < 6000
    assert 30_000 < line.taken < 60_000 + 3 * 2 * GREETING_BYTES
    assert hub.count("edge") + edge.count("hub") < 60


def test_wiped_node_learns_from_its_peer_what_was_spent(start, relay):
    edge, hub = start("edge"), start("hub", listen=True)
    fill(hub, 100)
    line = relay(hub)
    link(edge, hub, line.address, ping="5m", budget="60kB/1h")
    wait_for(lambda: is_held(edge, "hub"))
    edge.wipe().start()
    wait_for(lambda: is_held(edge, "hub"))
    assert line.taken < 60_000 + 2 * GREETING_BYTES and not edge.count("hub")


@pytest.mark.soak
def test_rest_follows_as_a_budget_refills_and_the_budgets_of_both_sides_hold(start, relay):
    edge, hub = start("edge"), start("hub", listen=True)
    fill(edge, 60)
    fill(hub, 60)
    line = relay(hub)
    hub.process.add_peer("edge", edge.key, budget="80kB/4s")
    edge.process.add_peer("hub", hub.key, line.address, budget=["40kB/s", "1GB/30d"])
    edge.bus.sync()
    assert hub.count("edge") == edge.count("hub") == 60
    # A relay that is kept waiting sees at once what was sent over some time.
    assert most_in_any(line.log, 0.5) <= 40_000 and most_in_any(line.log, 3) <= 80_000


def test_larger_budget_frees_a_link_that_was_held(start):
    edge, hub = start("edge"), start("hub", listen=True)
    fill(edge, 50)
    link(edge, hub, budget="20kB/1h")
    wait_for(lambda: is_held(edge, "hub"))
    link(edge, hub, budget="1MB/1h")
    edge.bus.sync()
    assert hub.count("edge") == 50 and not is_held(hub, "edge")
    assert 800_000 < hub.peer("edge")["budget_left_bytes"] < 950_000


@pytest.mark.parametrize("asker", ["edge", "hub"])
def test_sync_says_that_a_budget_holds_it_and_for_how_long(start, asker):
    nodes = {"edge": start("edge"), "hub": start("hub", listen=True)}
    fill(nodes["edge"], 50)
    link(*nodes.values(), budget="20kB/1h")
    wait_for(lambda: nodes[asker].bus.status()["peers"][0]["held_by_budget"])
    said = tidelog("sync", "--timeout", "2s", "--dir", nodes[asker].dir, status=1).stderr
    reason = r"its budget of 20 kB in 1h is spent, so only high priority passes\. More .* 1h"
    waiting, error = said.splitlines()
    assert re.fullmatch(rf"waiting for \w+: {reason}", waiting) and re.search(reason, error)


def on_a_terminal(*arguments):
    """Yields all that the command has drawn, each time that it draws more."""
    ours, theirs = pty.openpty()
    command, drawn = [TIDELOG, *map(str, arguments)], b""
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with open(ours, "rb", 0) as screen, subprocess.Popen(command, stderr=theirs, env=environment):
        os.close(theirs)
        with suppress(OSError):  # That is how a terminal ends.
            while chunk := screen.read(4096):
                drawn += chunk
                yield re.sub(r"\x1b\[[\d;?]*\w", "", drawn.decode(errors="replace"))


def test_sync_on_a_terminal_shows_what_is_to_go_and_the_time_left(start, relay):
    edge, hub = start("edge"), start("hub", listen=True)
    fill(edge, 600)
    link(edge, hub, (line := relay(hub, rate=15_000)).address)
    for drawn in on_a_terminal("sync", "--dir", edge.dir):
        if time_left := re.search(r"[1-9]\d* to go 0:\d\d:\d\d", drawn):
            line.rate = float("inf")
    assert time_left and "level with hub" in drawn


def test_status_and_metrics_count_what_crossed_each_way_and_outlive_a_restart(start, relay):
    edge, hub = start("edge"), start("hub", listen=True)
    edge.bus.publish("up", noise(300_000))
    hub.bus.publish("down", noise(100_000, 1))
    line = relay(hub)
    link(edge, hub, line.address, ping="5m", budget="10MB/30d")
    edge.bus.sync()

    def counts(node, peer):
        return tuple(node.peer(peer)[name] for name in ("bytes_sent", "bytes_received"))

    wait_for(lambda: counts(edge, "hub") == counts(hub, "edge")[::-1])
    sent, received = counts(edge, "hub")
    assert 300_000 < sent < 350_000 and 100_000 < received < 130_000
    assert line.taken < sent + received < 1.15 * line.taken
    assert re.search(
        r"hub +connected .* KiB .* KiB .* MiB", tidelog("status", "--dir", edge.dir).stdout
    )

    with serving(edge) as web:

        def agree():
            families = text_string_to_metric_families(web.get("/metrics")[1])
            seen = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
            sent, received = counts(edge, "hub")
            return seen.items() >= {
                (("tidelog_peer_bytes_sent_total", "hub"), sent),
                (("tidelog_peer_bytes_received_total", "hub"), received),
                (("tidelog_peer_budget_left_bytes", "hub"), 10_000_000 - sent - received),
            }

        wait_for(agree)

    with line.closed():
        wait_for(lambda: not edge.peer("hub")["connected"])
        edge.stop()
        assert counts(edge.start(), "hub") == pytest.approx((sent, received), abs=2000)


def test_status_names_the_flags_that_a_peer_of_release_1_cannot_honour(start, release1):
    edge, hub = start("edge"), start("hub", listen=True, release=release1)
    link(edge, hub)
    edge.bus.sync()
    assert edge.peer("hub")["problem"] is None

    edge.process.set_channel("alarms", priority="high")
    link(edge, hub, ping="5m", linger="1h", budget="1kB/1h")
    fill(edge, 20)
    edge.bus.sync()
    peer = edge.peer("hub")
    assert "cannot honour --ping, --linger, --budget, --priority." in peer["problem"]
    assert peer["bytes_sent"] > 20_000 and not peer["held_by_budget"]
    assert hub.count("edge") == 20 and edge.bus.status()["healthy"]

    hub.upgrade()
    wait_for(lambda: is_held(edge, "hub"))
