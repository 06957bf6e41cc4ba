"""A real file system with no space left."""

import os
import random
from contextlib import suppress

import pytest

from support import tidelog, wait_for
from support.disks import mounted, needs_root
from tidelog.client import JournalWriteFailedError

pytestmark = needs_root

EVENT = random.Random(0).randbytes(50_000)
"""Packing would make room on the disk if this compressed."""


@pytest.fixture(params=["tmpfs", "ext4"])
def small_disk(tmp_path, request):
    with mounted(tmp_path, request.param, 4 if request.param == "tmpfs" else 8) as mount:
        yield mount


def take_all_space(path):
    with open(path, "ab", buffering=0) as file:
        for size in (65536, 1024, 1):
            with suppress(OSError):
                while True:
                    file.write(bytes(size))
            os.fsync(file)


def publish_until_full(node):
    ids = []
    with pytest.raises(JournalWriteFailedError, match="No space left"):
        while True:
            ids.append(node.bus.publish("c", EVENT).id)
    return ids


def publish_once_there_is_room(node):
    def stored():
        with suppress(JournalWriteFailedError):
            return node.bus.publish("c", EVENT).id

    return wait_for(stored)


@pytest.mark.sampled
def test_full_disk_rejects_clearly_restarts_reads_and_resumes_unaided(small_disk, start):
    ballast = small_disk / "ballast"
    ballast.write_bytes(bytes(1 << 20))
    node = start(dir=small_disk / "d", segment_size="512KiB")
    ids = publish_until_full(node)
    assert not node.bus.status()["healthy"]
    node.stop()
    for unfinished_pack in node.dir.glob("journal/*.tmp"):
        unfinished_pack.unlink()
    take_all_space(ballast)

    node.start()

    assert node.ids() == ids
    assert publish_until_full(node) == []
    assert node.audit("journal_write_failed")
    ballast.unlink()
    ids.append(publish_once_there_is_room(node))
    assert node.bus.status()["healthy"]
    assert node.restart().ids() == ids


def test_retention_frees_a_full_disk_even_of_its_only_segment(small_disk, start):
    node = start(dir=small_disk / "d")
    publish_until_full(node)
    node.kill()
    take_all_space(small_disk / "ballast")
    node.start(retention_age="500ms")
    wait_for(lambda: node.bus.status()["channels"] == [{"name": "c", "events": 0}])
    publish_once_there_is_room(node)


def test_trim_works_stopped_with_no_free_space(small_disk, start):
    node = start(dir=small_disk / "d")
    publish_until_full(node)
    node.stop()
    take_all_space(small_disk / "ballast")
    assert "removed 1 segment (" in tidelog("trim", "--before", "0s", "--dir", node.dir).stderr
    assert node.start().ids() == []
    node.bus.publish("c", EVENT)
