"""A real file system with no space left."""

import os
import random
import subprocess
from contextlib import suppress

import pytest

from support import tidelog, wait_for
from tidelog.client import JournalWriteFailedError

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="mounting a file system needs root")

EVENT = random.Random(0).randbytes(50_000)
"""Packing would make room on the disk if this compressed."""


@pytest.fixture(params=["tmpfs", "ext4"])
def small_disk(tmp_path, request):
    mount, image = tmp_path / "mount", tmp_path / "image"
    mount.mkdir()
    if request.param == "tmpfs":
        source = ["-t", "tmpfs", "-o", "size=4m", "tmpfs"]
    else:
        subprocess.run(["mkfs.ext4", "-q", "-m", "0", image, "8m"], check=True, capture_output=True)
        source = ["-o", "loop", image]
    result = subprocess.run(["mount", *source, mount], capture_output=True, text=True)
    if result.returncode and not os.environ.get("CI"):
        pytest.skip(f"cannot mount here: {result.stderr}")
    assert result.returncode == 0, result.stderr
    yield mount
    subprocess.run(["umount", "--lazy", mount], check=True)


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
