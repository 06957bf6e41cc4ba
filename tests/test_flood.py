"""An offline gateway on a small disk. `--flood 100 -s` runs it at full size, with figures."""

import os
from contextlib import suppress
from pathlib import Path
from random import Random

import pytest

from support.disks import mounted, needs_root
from support.nodes import ROLES, link
from tidelog.journal.disk import LocalDisk
from tidelog.journal.files import list_all, without_leftovers

MIB = 1 << 20
DISK, CAP, IMAGE = 32 * MIB, 16 * MIB, 250_000


@pytest.fixture
def disk(tmp_path):
    with mounted(tmp_path, "ext4", DISK // MIB) as mount:
        yield mount


def written_to(mount):
    device = mount.stat().st_dev
    counters = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat").read_text()
    return int(counters.split()[6]) * 512


def journal_size(node):
    """But for a pack that is being made, or the files that one has just replaced."""
    size = 0
    for name in without_leftovers(list_all(LocalDisk(node.dir))):
        with suppress(FileNotFoundError):
            size += (node.dir / name.path).stat().st_size
    return size


@pytest.mark.soak
@needs_root
@pytest.mark.timeout(1800)
def test_every_alarm_outlives_a_flood_of_images_and_kills(disk, start, pytestconfig):
    gateway = start("gateway", dir=disk / "d", retention_size=CAP, write_timeout="30s")
    gateway.set_channel("alarms", until_peer="hub", priority="high")
    draw, images = Random(1), pytestconfig.getoption("flood") * DISK // IMAGE
    alarms, largest, kills, before = [], 0, 0, written_to(disk)
    for n in range(images):
        if n % 10 == 0:
            alarms.append(gateway.bus.publish("alarms", {"fire": n}).id)
        gateway.bus.publish("images", draw.randbytes(IMAGE))
        largest = max(largest, journal_size(gateway))
        if draw.random() < 1 / 80:
            victim, kills = draw.choice([*ROLES[:3], "node"]), kills + 1
            if victim == "node":
                gateway.restart()
            else:
                gateway.wait_until_replaced(victim, gateway.kill_actor(victim))
    share = (written_to(disk) - before) / (images * IMAGE)
    print(
        f"{len(alarms)} alarms, {kills} kills, {largest / CAP:.3f} of the cap, {share:.2f} written"
    )

    link(gateway, hub := start("hub", listen=True))
    gateway.bus.sync()
    assert hub.ids("alarms") == alarms and kills
    assert largest <= CAP + IMAGE + 256 * 1024
    assert share <= 3  # Once in the tail, and at most twice by packing.
