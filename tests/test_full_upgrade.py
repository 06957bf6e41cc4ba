"""A release 1 directory on a real file system with next to no space left."""

import os

import pytest
from test_full_disk import small_disk, take_all_space  # noqa: F401
from test_history import publish_readings, wait_until_packed

from support import wait_for

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="mounting a file system needs root")


@pytest.mark.sampled
@pytest.mark.parametrize("free", [0, 64 * 1024])
def test_release_1_directory_on_a_full_disk_opens_and_is_packed(small_disk, start, release1, free):  # noqa: F811
    node = start(dir=small_disk / "a", release=release1, segment_size="32KiB")
    publish_readings(node.bus, 1500)
    events = list(node.bus.read("*"))
    node.stop()
    (small_disk / "spare").write_bytes(bytes(free))
    take_all_space(small_disk / "ballast")
    (small_disk / "spare").unlink()

    assert list(node.upgrade(segment_size="64MiB").bus.read("*")) == events
    wait_until_packed(node)
    assert wait_for(lambda: node.bus.publish("c", "x" * 100_000))
    assert list(node.restart().bus.read("site.*")) == events
