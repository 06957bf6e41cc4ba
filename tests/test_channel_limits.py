"""A channel's own age and size, and what they do to readers, peers and the disk."""

import pytest

from support import noise, tidelog, wait_for
from support.nodes import link
from tidelog.client import CursorExpiredError, InvalidConfigError

YEAR_S = 365 * 86400


@pytest.mark.sampled
@pytest.mark.parametrize("skew_s", [-10 * YEAR_S, 10 * YEAR_S])
def test_commands_that_are_too_old_are_not_sent_whatever_the_gateways_clock_says(start, skew_s):
    hub, gateway = start("hub", listen=True), start("gateway", faults=True)
    gateway.faults.set("clock", skew_s)
    hub.set_channel("commands", age="2s")
    hub.bus.publish("commands", "open")
    hub.bus.publish("news", "kept")
    wait_for(lambda: not hub.count("commands"))
    hub.set_channel("commands", age="1h")
    hub.bus.publish("commands", "close")
    link(gateway, hub)
    gateway.bus.sync()
    assert (gateway.data("commands"), gateway.data("news")) == (["close"], ["kept"])
    assert [(own["origin_name"], own["events"]) for own in gateway.bus.status()["holes"]] == [
        ("hub", 1)
    ]


def test_age_ignores_steps_of_the_clock(start):
    node = start(faults=True)
    node.set_channel("long", age="1h")
    node.set_channel("short", age="1s")
    for step_s in (0, YEAR_S, -YEAR_S):
        node.faults.set("clock", step_s)
        node.bus.publish("long", step_s)
        node.bus.publish("short", step_s)
    wait_for(lambda: not node.count("short"))
    assert node.restart().data() == [0, YEAR_S, -YEAR_S]


def test_only_a_cursor_that_could_match_expires_and_the_one_offered_passes_nothing_kept(start):
    node = start()
    before = node.bus.publish("orders", "first").cursor
    for n in range(5):
        node.bus.publish("orders", n)
        node.bus.publish("logs", n)
    node.set_channel("logs", age="100ms")
    wait_for(lambda: not node.count("logs"))
    for _ in ("running", "restarted"):
        assert node.data("orders", after=before) == list(range(5))
        with pytest.raises(CursorExpiredError):
            node.data("logs", after=before)
        with pytest.raises(CursorExpiredError) as expired:
            node.data("*", after=before)
        assert node.data("*", after=expired.value.oldest_available_cursor) == list(range(5))
        assert node.data("*") == ["first", *range(5)]
        node.restart()


def test_reader_of_all_channels_goes_on_page_by_page_among_old_drops(start):
    node = start()
    for n in range(20):
        node.bus.publish("orders", n)
        node.bus.publish("logs", n)
    node.set_channel("logs", age="100ms")
    wait_for(lambda: not node.count("logs"))
    seen = []
    for _ in range(20):
        with node.bus.subscribe("*", consumer="all") as reader:
            page = reader.poll(1)
            seen += [event.data for event in page.events]
            reader.commit(page.cursor)
    assert seen == list(range(20))


def test_live_reader_of_a_channel_with_limits_misses_nothing(start):
    node = start()
    node.set_channel("logs", size=2000)
    with node.bus.subscribe("logs") as live:
        for n in range(200):
            node.bus.publish("logs", [n, "x" * 100])
            assert [event.data[0] for event in live.poll(timeout=20).events] == [n]


def test_size_keeps_the_newest_of_each_matching_channel(start):
    node = start()
    node.set_channel("logs.*", size="10kB")
    for n in range(50):
        for channel in ("logs.a", "logs.b", "orders"):
            node.bus.publish(channel, noise(1000, n), subject=str(n))
    for channel in ("logs.a", "logs.b"):
        row = node.channel(channel)
        assert 8000 < row["bytes"] <= 10_000
        kept = [int(event.subject) for event in node.bus.read(channel)]
        assert kept == list(range(50 - row["events"], 50))
    assert node.count("orders") == 50


def test_newest_batch_stays_whatever_its_size(start):
    node = start()
    node.set_channel("logs", size=100)
    for count in (500, 700):
        node.fill("logs", count)
        assert node.channel("logs")["events"] == count


def test_space_comes_back_and_what_was_dropped_stays_so_without_the_policy(start, tmp_path):
    node = start(segment_age="500ms")
    node.set_channel("images", age="1s")
    for n in range(40):
        node.bus.publish("images", noise(100_000, n))
        node.bus.publish("orders", n)
    wait_for(lambda: node.bus.status()["journal_bytes"] < 100_000)
    node.process.unset_channel("images")
    tidelog("backup", tmp_path / "copy", "--dir", node.dir)
    tidelog("verify", "--dir", tmp_path / "copy")
    for own in (node.restart(), start("copy")):
        assert own.data() == list(range(40)) and own.channel("images")["events"] == 0


def test_dropped_events_stay_hidden_in_a_backup_and_after_a_repair(start, tmp_path):
    node = start(segment_size="64KiB")
    for n in range(30):
        node.bus.publish("orders", noise(5000, n), subject=str(n))
        node.bus.publish("logs", n)
    node.wait_until_packed()
    node.set_channel("logs", age="100ms")
    wait_for(lambda: not node.count("logs"))
    node.process.unset_channel("logs")
    tidelog("backup", tmp_path / "copy", "--dir", node.dir)
    copy = start("copy")
    assert (copy.count("orders"), copy.ids("logs")) == (30, [])

    node.stop()
    content = bytearray((pack := node.packs()[0]).read_bytes())
    content[len(content) // 2] ^= 1
    pack.write_bytes(content)
    tidelog("repair", "--dir", node.dir)
    tidelog("verify", "--dir", node.dir)
    assert node.start().ids("logs") == [] and 0 < len(node.ids("orders")) < 30
    assert {hole["channel"] for hole in node.bus.status()["holes"]} == {"orders"}
    assert (node.count("logs"), node.count("orders")) == (0, len(node.ids("orders")))


def test_peer_does_not_send_again_what_a_limit_has_dropped(start):
    small, hub = start("small"), start("hub", listen=True)
    small.set_channel("logs", age="200ms")
    hub.fill("logs", 100, size=10)
    link(small, hub)
    small.bus.sync()
    wait_for(lambda: not small.count("logs"))
    small.restart().bus.sync()
    assert small.peer("hub")["events_received"] == 0 and small.bus.status()["holes"] == []


def test_limits_apply_to_what_release_1_stored(start, release1):
    node = start(release=release1, segment_size="64KiB")
    for n in range(100):
        node.bus.publish("logs", noise(2000, n), subject=str(n))
        node.bus.publish("orders", n)
    node.upgrade().set_channel("logs", size="20kB")
    node.bus.publish("logs", noise(2000), subject="100")
    wait_for(lambda: node.count("logs") <= 10)
    assert [int(event.subject) for event in node.bus.read("logs")][-5:] == [96, 97, 98, 99, 100]
    assert node.data("orders") == list(range(100))


BAD_EDITS = {
    "syntax": lambda text: text + "\n[channels",
    "value": lambda text: text.replace('"hub"', "5"),
    "field": lambda text: text.replace("until_peer", "until-pear"),
    "emptied": lambda text: "",
}


@pytest.mark.sampled
@pytest.mark.parametrize("edit", BAD_EDITS.values(), ids=BAD_EDITS)
def test_bad_edit_leaves_the_last_good_policies_and_removes_nothing(start, edit):
    node = start(retention_age="200ms")
    node.set_channel("alarms", until_peer="hub")
    node.bus.publish("alarms", 1)
    (settings := node.dir / "tidelog.toml").write_text(edit(settings.read_text()))
    assert "tidelog.toml" in " ".join(node.bus.status()["problems"])
    assert "tidelog.toml" in tidelog("trim", "--before", "0s", "--dir", node.dir, status=1).stderr
    for role in ("broker", "writer"):
        node.wait_until_replaced(role, node.kill_actor(role))
        node.bus.publish("logs", 1)
        wait_for(lambda: not node.count("logs"))
    assert node.data("alarms") == [1]


def test_node_does_not_start_on_policies_that_it_cannot_read(start):
    node = start(retention_age="200ms")
    node.set_channel("alarms", until_peer="hub")
    node.stop()
    (settings := node.dir / "tidelog.toml").write_text(BAD_EDITS["value"](settings.read_text()))
    with pytest.raises(InvalidConfigError, match="until_peer"):
        node.start()
