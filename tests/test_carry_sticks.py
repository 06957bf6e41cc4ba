"""`sync --via` on sticks that are small, pulled or full of other things, and on bad input."""

import errno
import os
import shutil
import subprocess
import sys

import pytest

from support import noise, only_error, tidelog, wait_for
from support.carrying import carry, files, introduce, waiting
from support.disks import mounted, needs_root
from tidelog.client import InvalidConfigError, JournalWriteFailedError
from tidelog.tools.carry import outgoing, sealing, writing
from tidelog.transport.directory.keys import KeyPair, format_key


@needs_root
@pytest.mark.parametrize("kind", ["tmpfs", "vfat"])
def test_small_stick_takes_high_priority_for_all_first_and_the_rest_on_later_trips(
    start, tmp_path, kind
):
    hub, sites = start("hub"), [start("north"), start("south")]
    hub.process.set_channel("images", priority="low")
    sites[1].process.set_channel("commands", priority="high")
    images = [noise(100_000, n) for n in range(12)]
    for image in images:
        hub.bus.publish("images", image)
    hub.bus.publish("commands", command := noise(300_000))
    introduce(sites[0], hub, send="images", receive="alarms")
    introduce(sites[1], hub, send="commands", receive="alarms")

    with mounted(tmp_path, kind, 1) as stick:
        for site in sites:
            carry(site, stick)
        assert "warning: no room for " in carry(hub, stick)
        sites[1].bus.publish("alarms", "fire")
        for site in reversed(sites):
            said = carry(site, stick)
        assert sites[1].data("commands") == [command]
        assert 0 < (count := sites[0].count("images")) < 12
        assert f"hub has {12 - count} more events" in said and "damaged" not in said

        for node in (hub, sites[0]):
            assert "warning" not in carry(node, stick)
        assert sites[0].data() == images and hub.data("alarms") == ["fire"]


@needs_root
def test_stick_that_fills_in_mid_record_still_holds_a_parcel_that_can_be_read(start, tmp_path):
    site, hub = start("site"), start("hub")
    site.process.set_channel("alarms", priority="high", until_peer="hub")
    introduce(site, hub)
    alarms = [noise(50_000, n) for n in range(30)]
    for alarm in alarms:
        site.bus.publish("alarms", alarm)
    with mounted(tmp_path, "tmpfs", 1) as stick:
        (stick / "film").write_bytes(bytes(1 << 20))
        with pytest.raises(InvalidConfigError, match="has no room for anything for hub"):
            carry(site, stick)
        (stick / "film").unlink()
        assert "no room for 10 more events" in carry(site, stick)
        assert "cut short" not in carry(hub, stick) and hub.data() == alarms[:20]
        carry(site, stick)
        assert waiting(site) == 10

        subprocess.run(["mount", "-o", "remount,ro", stick], check=True)
        result = tidelog("sync", "--via", stick, "--dir", hub.dir, status=1)
        assert "cannot write to" in result.stderr and "Read-only" in result.stderr
        assert hub.data() == alarms


def test_stick_may_be_pulled_only_once_it_is_synced_and_sooner_loses_nothing(
    start, stick, monkeypatch
):
    site, hub = start("site"), start("hub")
    site.process.set_channel("alarms", until_peer="hub")
    introduce(site, hub)
    alarms = [noise(3000, n) for n in range(6)]
    for alarm in alarms:
        site.bus.publish("alarms", alarm)
    monkeypatch.setattr(outgoing, "PAGE_BYTES", 4000)
    append = writing.ParcelWriter.append

    def pulled(writer, content):
        if writer.size > 6000:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return append(writer, content)

    with monkeypatch.context() as patch, pytest.raises(InvalidConfigError, match="cannot write"):
        patch.setattr(writing.ParcelWriter, "append", pulled)
        carry(site, stick)
    assert "site has 4 more events" in carry(hub, stick) and waiting(site) == 6

    def synced(fd):
        print(f"synced {os.readlink(f'/proc/self/fd/{fd}')}", file=sys.stderr)

    monkeypatch.setattr(os, "fsync", synced)
    said = carry(site, stick).splitlines()
    assert said[1:3] == [f"synced {files(stick)[0]}", f"synced {stick}"]
    assert said[-1].endswith("may be pulled")
    carry(hub, stick)
    assert hub.data() == alarms


def test_bad_input_is_named_and_does_no_harm(start, stick, monkeypatch):
    site, hub = start("site"), start("hub")
    site.bus.publish("alarms", "fire")

    def sync(*more, via=stick, status=1):
        return tidelog("sync", "--via", via, "--dir", hub.dir, *more, status=status)

    def refusal(via=stick, peer=None):
        with pytest.raises(InvalidConfigError) as raised:
            carry(hub, via, peer)
        return str(raised.value)

    assert "does not exist. Is the stick mounted?" in only_error(sync(via=stick / "nope"))
    assert "does not exist" in refusal("") and "is not a folder" in refusal(hub.dir / "node.key")
    assert "no peer is listed" in refusal()
    for name in ("east", "west"):
        hub.process.add_peer(name, format_key(KeyPair.generate().public))
    assert "no peer is named north" in refusal(peer="north")
    assert "Say whom it goes to with --peer" in refusal()

    site.process.add_peer("hub", hub.key)
    carry(site, stick)
    assert f"tidelog peer add NAME --key {site.key}" in carry(hub, stick, "east")
    hub.process.add_peer("site", site.key)
    hub.process.remove_peer("site")
    assert "a file from peer site, which was removed" in carry(hub, stick, "east")
    assert not hub.data()

    hub.process.add_peer("site", site.key)
    junk = {"photo.jpg": noise(500), "a.tidelog": noise(500), "._b.tidelog": b"", "c.tidelog": b""}
    for name, content in junk.items():
        (stick / name).write_bytes(content)
    os.mkfifo(stick / "d.tidelog")
    with monkeypatch.context() as patch:
        patch.setattr(sealing, "FORMAT", 2)
        carry(site, stick)
    said = sync().stderr.splitlines()
    assert [line.split()[1] for line in said[:3]] == ["a.tidelog", "c.tidelog", "d.tidelog"]
    assert "has format 2, and this release reads 1. Upgrade" in said[-1]
    assert all((stick / name).read_bytes() == content for name, content in junk.items())
    assert not hub.data() and (stick / said[-1].split()[2]).exists()

    hub.stop()
    assert "no node is running" in only_error(sync())


@pytest.mark.soak
@needs_root
def test_site_whose_disk_is_full_of_alarms_is_freed_by_a_parcel_that_it_cannot_store(
    start, stick, tmp_path
):
    with mounted(tmp_path, "tmpfs", 4) as disk:
        site, hub = start("site", dir=disk / "site", segment_size="256KiB"), start("hub")
        site.set_channel("alarms", until_peer="hub", age="1s")
        introduce(site, hub)
        with pytest.raises(JournalWriteFailedError):
            for number in range(100):
                site.bus.publish("alarms", noise(50_000, number))
        hub.bus.publish("commands", command := noise(900_000))
        carry(site, stick)
        carry(hub, stick)
        with pytest.raises(JournalWriteFailedError):
            carry(site, stick)
        assert waiting(site) == 0
        wait_for(lambda: shutil.disk_usage(disk).free > 2_000_000)
        carry(site, stick)
        assert site.data("commands") == [command]
        site.stop()
