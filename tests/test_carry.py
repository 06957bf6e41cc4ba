"""`sync --via`: whatever happens to a stick, nothing is lost and nothing comes twice."""

import pytest
from msgspec import msgpack

from support import noise, tidelog, wait_for
from support.carrying import carry, copy_of, files, introduce, restore, waiting
from support.nodes import link
from tidelog.actors.link.pages import decode_page
from tidelog.client import Event, JournalWriteFailedError
from tidelog.model.paging import decode_batches
from tidelog.tools.carry import outgoing, writing
from tidelog.tools.carry.folder import Folder
from tidelog.tools.carry.sealing import HEADER_BYTES, Label
from tidelog.transport.directory.keys import format_key, load_keys, parse_key
from tidelog.transport.directory.layout import NodeDirectory
from tidelog.transport.messages.peer import Batches


@pytest.fixture
def pair(start):
    site, hub = start("site"), start("hub", listen=True)
    site.process.set_channel("alarms", until_peer="hub")
    introduce(site, hub)
    return site, hub


def lose(stick):
    for file in files(stick):
        file.unlink()


def publish(node, numbers, channel="alarms"):
    for number in numbers:
        node.bus.publish(channel, number)


def test_site_with_no_link_sends_alarms_up_and_takes_commands_down(start, stick):
    site, hub = start("site", retention_age="200ms"), start("hub")
    site.process.set_channel("alarms", until_peer="hub")
    site.process.set_channel("commands", until_consumer="pump")
    introduce(site, hub, send="commands", receive="alarms")
    publish(site, range(3))
    publish(hub, ["stop"], "commands")

    said = tidelog("sync", "--via", stick, "--dir", site.dir).stderr
    assert "left 3 events and a receipt for hub" in said and said.endswith("may be pulled\n")
    assert waiting(site) == 3
    said = tidelog("sync", "--via", stick, "--dir", hub.dir).stderr
    assert "took in 3 new events from site" in said and "warning" not in said
    assert hub.ids("alarms") == site.ids("alarms") and waiting(site.restart()) == 3
    assert hub.peer("site")["untaken"] == 1

    publish(site, [3])
    assert "left 1 event and" in carry(site, stick)
    assert site.data("commands") == ["stop"] and waiting(site.restart()) == 1
    wait_for(lambda: site.data("alarms") == [3])
    carry(hub, stick)
    assert hub.data("alarms") == [0, 1, 2, 3] and len(files(stick)) == 1
    assert (hub.peer("site")["untaken"], hub.peer("site")["problem"]) == (0, None)


def test_stick_that_is_lost_either_way_loses_nothing_and_confirmed_events_stay_home(pair, stick):
    site, hub = pair
    publish(site, range(3))
    carry(site, stick)
    lose(stick)
    publish(site, [3])
    assert "left 4 events" in carry(site, stick)
    assert "left 0 events" in carry(hub, stick)
    lose(stick)
    assert waiting(site) == 4
    assert "left 0 events" in carry(hub.restart(), stick)
    carry(site, stick)
    assert waiting(site) == 0

    lose(stick)
    publish(site, [4])
    assert "left 1 event " in carry(site, stick)
    carry(hub, stick)
    assert hub.data() == [0, 1, 2, 3, 4]


def test_sticks_read_twice_and_out_of_order_repeat_nothing(pair, stick):
    site, hub = pair
    sticks = []
    for number in range(3):
        publish(site, [number])
        carry(site, stick)
        sticks.append(copy_of(stick))
    assert len(files(stick)) == 1

    receipts = []
    for at in (0, 2, 1, 2, 0):
        carry(hub, receipt := copy_of(sticks[at]))
        receipts.append(receipt)
    assert hub.data() == [0, 1, 2] and not hub.bus.status()["holes"]
    for at, left in ((0, 2), (3, 0), (0, 0), (3, 0)):
        carry(site, copy_of(receipts[at]))
        assert waiting(site) == left
    assert site.data() == [0, 1, 2]


def test_file_that_is_cut_or_damaged_anywhere_gives_only_its_start(pair, stick, monkeypatch):
    site, hub = pair
    monkeypatch.setattr(outgoing, "PAGE_BYTES", 4000)
    sent = [noise(3000, n) for n in range(10)]
    publish(site, sent)
    carry(site, stick)
    (file,) = files(stick)
    whole, counts = file.read_bytes(), []
    for at in (0, 9, 50, 101, 200, 5000, 12_000, len(whole) - 1):
        flipped = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
        for content in (whole[:at], flipped):
            lose(stick)
            file.write_bytes(content)
            assert f"warning: {file.name} is " in carry(hub, stick)
            counts.append(len(got := hub.data()))
            assert got == sent[: len(got)] and not hub.bus.status()["holes"]
        if at in (50, 12_000):
            carry(site, back := copy_of(stick))
            assert waiting(site) == 10 - counts[-1] and len(files(back)) == 1
    assert sorted(set(counts)) == [0, 1, 3, 9]
    carry(site, stick)
    assert "took in 1 new event" in carry(hub, stick)
    assert hub.data() == sent


def test_parcel_goes_on_in_further_files_and_is_read_up_to_one_that_is_missing(
    pair, stick, monkeypatch
):
    site, hub = pair
    monkeypatch.setattr(outgoing, "PAGE_BYTES", 4000)
    monkeypatch.setattr(writing, "FILE_BYTES", 5000)
    publish(site, sent := [noise(3000, n) for n in range(8)])
    carry(site, stick)
    assert len(files(stick)) == 4

    files(lacking := copy_of(stick))[2].unlink()
    said = carry(hub, lacking)
    assert "lacks one of its files" in said and "site has 4 more events" in said
    first = files(short := copy_of(stick))[0]
    first.write_bytes(first.read_bytes()[: -(files(stick)[1].stat().st_size - HEADER_BYTES) // 2])
    assert "is damaged" in carry(hub, short) and hub.data() == sent[:4]
    carry(hub, stick)
    assert hub.data() == sent


def test_link_that_appears_in_between_repeats_nothing_and_spares_the_stick(pair, stick):
    site, hub = pair
    publish(site, range(2))
    carry(site, stick)
    carry(hub, early_receipt := copy_of(stick))
    publish(site, [2])
    carry(site, stick)
    link(site, hub)
    publish(site, [3])
    site.bus.sync()
    assert "took in 0 new events" in carry(hub, stick)
    carry(site, stick)
    assert waiting(site) == 0

    site.process.add_peer("hub", hub.key)
    wait_for(lambda: not site.peer("hub")["connected"])
    publish(site, [4])
    assert "left 1 event " in carry(site, early_receipt)
    carry(hub, early_receipt)
    link(site, hub)
    site.bus.sync()
    assert hub.data() == site.data() == [0, 1, 2, 3, 4] and waiting(site) == 0


@pytest.mark.parametrize("shown_by", ["stick", "link"])
def test_receipt_from_before_a_restore_releases_nothing(pair, stick, tmp_path, shown_by):
    site, hub = pair
    publish(site, range(2))
    carry(site, stick)
    carry(hub, stick)
    tidelog("backup", tmp_path / "backup", "--dir", hub.dir)
    publish(site, range(2, 5))
    carry(site, stick)
    carry(hub, stick)
    stale = copy_of(stick)
    lose(stick)

    restore(hub, tmp_path / "backup")
    if shown_by == "stick":
        carry(hub, stick)
        carry(site, stick)
    else:
        hub.process.add_peer("site", site.key, send="other", receive="other")
        site.process.add_peer("hub", hub.key, hub.address)
        site.bus.sync()
        introduce(site, hub)
        wait_for(lambda: not site.peer("hub")["connected"])
    assert "left 3 events" in carry(site, stale) and waiting(site) == 3

    carry(hub, stale)
    carry(site, stale)
    assert hub.data() == [0, 1, 2, 3, 4] and waiting(site) == 0


def test_restored_receiver_names_what_was_assumed_as_a_hole_and_gets_it_again(
    pair, stick, tmp_path
):
    site, hub = pair
    tidelog("backup", tmp_path / "backup", "--dir", hub.dir)
    publish(site, range(3))
    for node in (site, hub, site):
        carry(node, stick)
    publish(site, [3])
    carry(site, stick)
    assert waiting(site) == 1

    assert "left out 3 events" in carry(restore(hub, tmp_path / "backup"), stick)
    (hole,) = hub.bus.status()["holes"]
    assert (hole["first"], hole["last"], hole["origin_name"]) == (1, 3, "site")
    carry(site, stick)
    assert waiting(site) == 4
    carry(hub, stick)
    carry(site, stick)
    assert hub.data() == [3, 0, 1, 2] and not hub.bus.status()["holes"] and waiting(site) == 0


def test_restored_sender_keeps_its_earlier_parcel_and_gets_its_events_back(pair, stick, tmp_path):
    site, hub = pair
    publish(site, [0])
    tidelog("backup", tmp_path / "backup", "--dir", site.dir)
    publish(site, [1])
    carry(site, stick)
    publish(restore(site, tmp_path / "backup"), [2])
    carry(site, stick)
    assert len(files(stick)) == 2
    for node in (hub, site, hub, site):
        carry(node, stick)
    assert sorted(hub.data()) == sorted(site.data()) == [0, 1, 2] and waiting(site) == 0


def test_one_stick_serves_many_sites_and_none_can_read_anothers(start, stick):
    hub, sites = start("hub"), [start("north"), start("south")]
    for site in sites:
        introduce(site, hub, send=f"commands.{site.name}", receive=f"readings.{site.name}")
        publish(hub, [f"an order for {site.name}"], f"commands.{site.name}")
        publish(site, [noise(300, 1)], f"readings.{site.name}")
        publish(site, ["forged"], "readings.east")
        carry(site, stick)
    up = copy_of(stick)
    assert carry(hub, stick).count("'readings.east' is on a channel that was not granted") == 2
    assert len(hub.audit("page_refused")) == 2 and not hub.data("readings.east")

    everything = b"".join(file.read_bytes() for file in files(up) + files(stick))
    for node in (hub, *sites):
        secret = load_keys(NodeDirectory(node.dir)).secret
        assert secret not in everything and format_key(secret).encode() not in everything
    for clear in (b"an order", noise(300, 1)[:16], b"readings", b"north"):
        assert clear not in everything

    north, south = sites
    keys = [parse_key(node.key) for node in (hub, north, south)]
    (for_north,) = Folder(str(stick)).correspondence(keys[0])[1][keys[1]]
    (from_south,) = Folder(str(up)).correspondence(keys[0])[0][keys[2]]
    for parcel in (for_north, from_south):
        label = Label(keys[0], keys[2], parcel.label.id)
        forged = copy_of(up)
        (forged / "x.tidelog").write_bytes(
            label.header(0) + parcel.files[0].read_bytes()[HEADER_BYTES:]
        )
        assert "x.tidelog is damaged" in carry(south, forged)
    assert not south.data("commands.*")

    for site in sites:
        carry(site, stick)
        assert site.data("commands.*") == [f"an order for {site.name}"]
    assert len(hub.data("readings.*")) == 2


def test_full_channel_is_not_taken_and_its_trouble_travels_with_the_last_seen_time(start, stick):
    site, hub = start("site"), start("hub", faults=True)
    hub.faults.set("clock", -10 * 365 * 86_400)
    site.process.set_channel("alarms", until_peer="hub")
    hub.set_channel("alarms", size=5000, until_consumer="nobody")
    introduce(site, hub)
    publish(site, sent := [noise(1000, n) for n in range(10)])
    publish(site, ["passes"], "logs")
    carry(site, stick)
    assert "this node has no room on alarms" in carry(hub, stick)
    assert hub.data("logs") == ["passes"] and 0 < (taken := hub.count("alarms")) < 10

    def told():
        carry(hub, stick)
        carry(site, copy_of(stick))
        return site.peer("hub")["their_problems"]

    assert "no room on alarms" in wait_for(told)[0]
    assert waiting(site.restart()) == 10 - taken
    peer = site.peer("hub")
    assert peer["node_name"] == "hub" and peer["their_problems"]
    assert peer["last_seen"] >= next(site.bus.read("logs")).time

    hub.set_channel("alarms", size="none")
    wait_for(lambda: "no room" not in carry(hub, stick))
    assert hub.data("alarms") == sent


def test_what_has_expired_is_a_hole_and_what_was_superseded_is_none(pair, stick):
    site, hub = pair
    site.process.set_channel("config", latest=True)
    site.set_channel("logs", size=1)
    for number in range(3):
        site.bus.publish("config", number, subject="rate")
        site.bus.publish("logs", number)
    carry(site, stick)
    assert "site no longer has 2 events" in carry(hub, stick)
    assert hub.data("config") == hub.data("logs") == [2]
    assert [(own["channel"], own["events"]) for own in hub.bus.status()["holes"]] == [("logs", 2)]


def test_packed_history_and_a_batch_larger_than_a_page_cross_whole(start, stick):
    site, hub = start("site", segment_size="64KiB"), start("hub")
    introduce(site, hub)
    for number in range(400):
        site.bus.publish(("a", "b")[number % 2], {"n": number, "pad": "x" * 300})
    site.bus.publish_many("a", [Event(noise(900_000, n), id=f"big-{n}") for n in range(4)])
    site.wait_until_packed()
    carry(site, stick)
    assert "took in 404 new events" in carry(hub, stick)
    assert hub.ids() == site.ids() and hub.data() == site.data()


def test_receipt_finds_a_late_alarm_behind_much_history_and_a_blank_stick_takes_only_the_rest(
    start, stick
):
    site, hub = start("site", segment_size="64KiB"), start("hub")
    site.process.set_channel("*", until_peer="hub")
    introduce(site, hub)
    site.fill("readings", 500, size=50)
    publish(site, [0])
    carry(site, stick)
    carry(hub, stick)
    site.fill("readings", 30_000, size=500)
    publish(site, [1])
    site.wait_until_packed()
    carry(site, stick)
    assert (waiting(site, "readings"), waiting(site)) == (30_000, 1)
    lose(stick)
    assert "left 30,001 events" in carry(site, stick)


def test_bad_batch_stops_its_channel_alone_and_a_bad_page_its_parcel(pair, stick):
    site, hub = pair
    for number in range(3):
        publish(site, [number])
        publish(site, [number], "logs")
    carry(site, stick)
    keys, key = load_keys(NodeDirectory(site.dir)), parse_key(hub.key)
    (parcel,) = Folder(str(stick)).correspondence(keys.public)[1][key]
    cover, page = parcel.records(keys)
    batches = decode_batches(decode_page(page).batches)
    batches[2].count = 2
    pages = [msgpack.encode(Batches(msgpack.encode([batch]), 0, True)) for batch in batches]
    parcel.remove()
    writer = writing.ParcelWriter(stick, keys, key)
    for record in (cover, *pages[:5], b"\xc1", pages[5]):
        writer.append(record)

    said = carry(hub, stick)
    assert "a batch on 'alarms' is refused as invalid_event" in said
    assert "a page was refused" in said and len(hub.audit("page_refused")) == 2
    assert (hub.data("alarms"), hub.data("logs")) == ([0], [0, 1])
    carry(site, stick)
    assert waiting(site) == 2


def test_node_that_cannot_store_keeps_the_parcel_and_still_sends_its_own(start, stick):
    site, hub = start("site"), start("hub", faults=True)
    introduce(site, hub)
    publish(site, ["up"])
    publish(hub, ["down"], "commands")
    carry(site, stick)
    hub.faults.set("before-write.seg", "fail")
    with pytest.raises(JournalWriteFailedError):
        carry(hub, stick)
    carry(site, copy_of(stick))
    assert site.data("commands") == ["down"]
    hub.faults.clear()
    assert "took in 1 new event" in carry(hub.restart(), stick)


def test_peer_that_was_removed_and_listed_again_believes_the_next_receipt(pair, stick):
    site, hub = pair
    for node in 3 * (site, hub):
        carry(node, stick)
    carry(site, stick)
    hub.process.remove_peer("site")
    wait_for(lambda: not hub.bus.status()["peers"])
    hub.process.add_peer("renamed", site.key)
    publish(site, [0])
    for node in (site, hub, site):
        carry(node, stick)
    assert hub.data() == [0] and waiting(site) == 0
