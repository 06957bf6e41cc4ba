"""Policies beside other traffic, after changes of mind, and at the end of the disk."""

import os
import signal
import time
from contextlib import closing
from random import Random

import psutil
import pytest

from support import noise, tidelog, wait_for
from support.disks import mounted, needs_root
from support.journals import Filling, Store
from support.nodes import ROLES, link, steady_load, wait_for_progress
from support.services import serving
from tidelog.client import Event, JournalWriteFailedError
from tidelog.model.grants import Roster
from tidelog.model.policies import Policy
from tidelog.transport.directory.keys import KeyPair, format_key


@pytest.mark.soak
def test_steady_drops_on_one_channel_put_off_no_other(start):
    """It only reads, since `channel list` would have the policies applied."""
    node = start()
    node.set_channel("load", age="100ms")
    node.set_channel("commands", age="200ms")
    node.set_channel("config", latest=True)
    with steady_load(node, publishers=1) as (ledger,):
        wait_for_progress(ledger)
        wait_for(lambda: node.count("load") < len(ledger) / 10)
        for rate in range(3):
            node.bus.publish("config", rate, subject="pump")
        node.bus.publish("commands", "open")
        published_at = time.monotonic()
        wait_for(lambda: not node.count("commands"))
        assert time.monotonic() - published_at < 5
        wait_for(lambda: node.data("config") == [2])


@pytest.mark.parametrize("pace_s", [0, 0.03, 0.2])
@pytest.mark.parametrize("policies", [(), (Policy("state", latest=True),)], ids=["plain", "policy"])
def test_journal_is_back_within_its_cap_after_each_write_however_quickly_they_come(
    tmp_path, policies, pace_s
):
    store, random = Store(tmp_path / "d", retention_size=100_000), Random(0)
    with closing(store.open()) as journal:
        journal.retention.configure(Roster(policies=policies))
        filling = Filling(journal)
        for n in range(400):
            filling.add("images", Event(noise(random.randrange(3000), n)))
            filling.flush()
            assert journal.size <= 100_000
            store.uptime_s += pace_s


def test_files_that_come_of_age_one_just_after_another_each_go_on_time(tmp_path):
    store = Store(tmp_path / "d", segment_size=1, retention_age=100)
    with closing(store.open()) as journal:
        filling = Filling(journal)
        for store.uptime_s in (1, 2, 3):
            filling.add("logs")
            filling.flush()
        for removed, store.uptime_s in enumerate((101.5, 102.5, 103.5), 1):
            journal.maintain()
            assert journal.removed.head == removed


@pytest.mark.soak
def test_many_peers_of_many_channels_hold_up_no_actor(start):
    """The forecast, retention and the audit each ask who has taken every channel."""
    hub = start("hub", retention_size="4MB", write_timeout="1s")
    with open(hub.dir / "tidelog.toml", "a") as file:
        for n in range(1000):
            key = format_key(KeyPair.generate().public)
            file.write(f'[peers.p{n}]\nkey = "{key}"\nsend = ["*"]\n')
    wait_for(lambda: len(hub.bus.status()["peers"]) == 1000)
    for n in range(1000):
        hub.bus.publish(f"device.{n}", n)
    wait_for(lambda: hub.bus.status()["forecast"])  # A busy writer is not waited for.
    pids = {role: hub.pid(role) for role in ROLES}
    for n in range(100):
        hub.bus.publish("images", noise(50_000, n))
    assert hub.channel("device.0")["dropped_untaken"] == 1  # Listing waits for the writer.
    assert hub.data("device.*") == []
    wait_for(lambda: hub.audit("expired_unsent"))
    assert {role: hub.pid(role) for role in ROLES} == pids


@pytest.mark.parametrize("limit", ["trim", "age"])
def test_what_a_filter_left_out_goes_once_a_consumer_without_it_has_read_all(start, limit):
    node = start()
    node.set_channel("orders", until_consumer="billing", age="1ms" if limit == "age" else None)
    for n in range(6):
        node.bus.publish("orders", n, type="paid" if n % 2 else "placed")
    for type, left in (("paid", [0, 2, 4]), (None, [])):
        with node.bus.subscribe("orders", type=type, consumer="billing") as billing:
            billing.commit(billing.poll().cursor)
        if limit == "trim":
            tidelog("trim", "--before", "0s", "--dir", node.dir)
        wait_for(lambda left=left: node.data("orders") == left)
        tidelog("consumer", "remove", "billing", "--dir", node.dir)


@pytest.mark.soak
@pytest.mark.sampled
@needs_root
@pytest.mark.parametrize("kind", ["tmpfs", "ext4"])
@pytest.mark.parametrize("taker", ["peer", "consumer"])
def test_disk_that_spared_events_have_filled_empties_once_they_are_taken(
    start, tmp_path, kind, taker
):
    with mounted(tmp_path, kind, 8) as disk:
        gateway = start("gateway", dir=disk / "d", retention_age="1s", segment_size="500kB")
        gateway.set_channel("alarms", **{f"until_{taker}": "hub"})
        ids = []
        for size in (50_000, 5000, 500, 50):
            with pytest.raises(JournalWriteFailedError, match="No space left"):
                while True:
                    ids.append(gateway.bus.publish("alarms", noise(size, len(ids))).id)
            wait_for(lambda: gateway.count("alarms") == len(ids))

        if taker == "peer":
            link(gateway, hub := start("hub", listen=True))
            wait_for(lambda: hub.ids() == ids)
        else:
            with gateway.bus.subscribe("alarms", consumer="hub") as reader:
                while (page := reader.poll(timeout=0)).events:
                    reader.commit(page.cursor)
        wait_for(lambda: not gateway.count("alarms"))
        gateway.bus.publish("alarms", noise(50_000))
        gateway.kill()


def test_pages_over_http_go_on_among_older_drops_and_stop_at_a_newer(start):
    node = start()
    for n in range(6):
        for channel in ("alarms", "images", "logs"):
            node.bus.publish(channel, n)
    node.set_channel("images", size=1)
    with serving(node) as web:
        cursors, data, page = ["0"], [], {"truncated": True}
        while page["truncated"]:
            code, page = web.get(f"/channels/*?after={cursors[-1]}&limit=3")
            assert code == 200
            cursors.append(page["cursor"])
            data += [event["data"] for event in page["events"]]
        assert data == node.data()
        node.set_channel("logs", size=1)
        assert web.get(f"/channels/*?after={cursors[1]}")[0] == 410


@pytest.mark.soak
def test_commits_do_not_keep_the_writer_looking_at_every_channel_that_waits(start):
    node = start()
    node.set_channel("device.*", until_peer="hub", age="1ms")
    for n in range(3000):
        node.bus.publish(f"device.{n}", n)
    writer = psutil.Process(node.pid("writer"))

    def cost_s(work):
        before = sum(writer.cpu_times()[:2])
        for n in range(200):
            work(node.bus.publish("orders", n).cursor)
        return sum(writer.cpu_times()[:2]) - before

    with node.bus.subscribe("orders", consumer="billing") as billing:
        assert cost_s(billing.commit) < 3 * cost_s(lambda _: node.bus.publish("orders", 0)) + 0.3


def test_publishing_goes_on_past_the_cap_while_the_policies_are_unknown(start):
    node = start(retention_size=400_000)
    node.set_channel("config", latest=True)
    node.fill("config", 2, size=1, subject="pump")
    assert node.channel("config")["events"] == 1
    with open(node.dir / "tidelog.toml", "a") as file:
        file.write("[")
    writer = node.kill_actor("writer", signal.SIGSTOP)
    node.kill_actor("broker")
    os.kill(writer, signal.SIGKILL)
    node.wait_until_replaced("writer", writer)
    for n in range(40):
        node.bus.publish("images", noise(20_000, n))
    assert node.count("images") == 40
