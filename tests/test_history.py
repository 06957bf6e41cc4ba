"""Packing, as a user sees it: it changes the bytes on disk, and nothing else."""

import itertools
import random
import threading

import psutil
import pytest

from support import only_error, tidelog, wait_for
from support.journals import filling
from support.nodes import link, steady_load, stored, wait_for_progress
from tidelog.client import Event, connect
from tidelog.journal.clock import Uptime
from tidelog.journal.disk import LocalDisk
from tidelog.journal.history.plan import plan
from tidelog.journal.journal import Journal
from tidelog.model.files import FileName, Header, Sealed
from tidelog.model.settings import Settings
from tidelog.tools.common.access import open_journal
from tidelog.transport.directory.layout import NodeDirectory


def files(node, pattern="*"):
    return sorted((node.dir / "journal").glob(pattern))


def wait_until_packed(node):
    """All that is left of segments is a tail with no events."""

    def is_packed():
        segments = files(node, "*.seg")
        try:
            return len(segments) == 1 and not segments[0].read_bytes()[56:].strip(b"\0")
        except FileNotFoundError:
            return False

    wait_for(is_packed, timeout=60)


def publish_readings(bus, count):
    walk, level = random.Random(1), 4.0
    for n in range(count):
        level += walk.gauss(0, 0.02)
        data = {"pressure_bar": round(level, 2), "pump": "on"}
        bus.publish(f"site.{n % 2}", data, type=f"reading.{n % 5}", subject=f"pump-{n % 3}")


SELECTIONS = [
    ("*", {}),
    ("site.1", {}),
    ("site.*", {"subject": "pump-2"}),
    ("*.0", {"type": ["reading.1", "reading.2"]}),
    ("*", {"type": "reading.*", "last": 77}),
    ("bulk", {"subject": "7"}),
    ("*", {"subject": "nobody"}),
    ("*", {"since": "1h"}),
]


@pytest.mark.soak
def test_every_read_gives_the_same_after_packing_as_before_in_a_fraction_of_the_bytes(
    start, release1
):
    def read_all(dir):
        return [[event.id, event.cursor] for event in connect(dir).read("*")]

    def reads():
        return [list(node.bus.read(channel, **options)) for channel, options in SELECTIONS]

    node = start(cache_size=0)
    publish_readings(node.bus, 1500)
    node.bus.publish_many("bulk", [Event(n, subject=str(n % 10)) for n in range(1000)])
    node.bus.publish_many("bulk", [Event(b"\0", "x", extensions={"k": 1}), Event(2, subject="7")])
    before, size = reads(), node.bus.status()["journal_bytes"]
    wait_until_packed(node.restart(segment_age="100ms"))
    wait_for(lambda: list(node.dir.glob("index/*.keys")))

    assert reads() == before and node.bus.status()["journal_bytes"] < size / 8
    assert release1.call(read_all, node.dir) == [[event.id, event.cursor] for event in before[0]]
    middle = before[0][700]
    assert list(node.bus.read("*", after=middle.cursor)) == before[0][701:]
    assert node.restart().bus.publish("bulk", id="x").duplicate
    assert node.bus.publish(middle.channel, id=middle.id).cursor == middle.cursor
    last = before[5][-1]
    assert not node.bus.publish("bulk", subject="7", expect=last.cursor).duplicate


def test_peer_of_release_1_catches_up_from_packs(start, release1):
    node, old = start(listen=True, segment_age="100ms", cache_size=0), start("b", release=release1)
    publish_readings(node.bus, 300)
    wait_until_packed(node)
    link(old, node)
    old.bus.sync()
    assert [(e.id, e.data, e.time) for e in old.bus.read("*")] == [
        (e.id, e.data, e.time) for e in node.bus.read("*")
    ]


@pytest.mark.soak
def test_subscriber_sees_each_event_once_through_packing_merging_and_kills(start):
    node, seen = start(segment_size="4KiB", cache_size=0), []
    subscription = node.bus.subscribe("load")
    following = threading.Thread(target=seen.extend, args=(subscription,))
    following.start()
    try:
        with steady_load(node, publishers=1) as (ledger,):
            for role in ("reader", "writer", "broker", "reader", "writer"):
                wait_for_progress(ledger, 100)
                node.wait_until_replaced(role, node.kill_actor(role))
        final = node.bus.publish("load")
        wait_for(lambda: seen and seen[-1].id == final.id)
    finally:
        subscription.close()
        following.join()
    wait_for(lambda: any(len(set(path.stem.split("-"))) == 2 for path in files(node, "*.pack")))
    assert seen == list(node.restart().bus.read("load"))
    assert len({event.id for event in seen}) == len(seen)
    assert set(stored(ledger)) <= {event.id for event in seen}
    assert node.bus.status()["healthy"]


def test_ten_thousand_channels_under_a_small_cap_keep_recent_events_and_cost_a_write_nothing(
    start, tmp_path
):
    def bytes_for_twenty_writes(name, channels):
        with filling(tmp_path / name) as journal:
            for n in range(10_000):
                journal.add(f"device.{n % channels}")
        node = start(name, retention_size="1MiB")
        node.bus.publish("c", "first")
        writer = psutil.Process(node.pid("writer"))
        wait_for(lambda: len(files(node, "*.seg")) == 1)
        before = writer.io_counters().write_chars
        for n in range(20):
            node.bus.publish("c", n)
        written = writer.io_counters().write_chars - before
        assert node.restart().data("c") == ["first", *range(20)]
        return written

    assert bytes_for_twenty_writes("many", 10_000) < 2 * bytes_for_twenty_writes("one", 1)


@pytest.mark.soak
def test_bookkeeping_alone_makes_no_segment(start):
    node = start(segment_age="50ms")
    node.bus.publish("c")
    wait_until_packed(node)
    before = files(node, "*.seg")
    for n in range(10):
        tidelog("catalog", "add", f"t{n}", "--owner", "o", "--version", 1, "--dir", node.dir)
    assert files(node, "*.seg") == before


@pytest.mark.soak
def test_release_1_refuses_a_directory_of_format_2_and_changes_nothing_in_it(start, release1):
    def contents():
        logs = "run", "audit.jsonl", "tidelog.log"
        paths = (path for path in node.dir.rglob("*") if path.is_file())
        return {p: p.read_bytes() for p in paths if p.relative_to(node.dir).parts[0] not in logs}

    node = start(release=release1, segment_size="4KiB")
    publish_readings(node.bus, 200)
    events = list(node.bus.read("*"))
    wait_until_packed(node.upgrade())
    assert list(node.bus.read("*")) == events
    assert list(node.bus.read("*", after=events[50].cursor)) == events[51:]
    wait_for(lambda: not list(node.dir.glob("index/*.idx")))
    node.stop()
    before = contents()
    for command, status in (("start", 78), ("verify", 1), ("repair", 1), ("trim --before 0s", 1)):
        error = only_error(release1.tidelog(*command.split(), "--dir", node.dir, status=status))
        assert error.startswith("unsupported") and "Upgrade tidelog" in error
    assert contents() == before


@pytest.mark.sampled
@pytest.mark.parametrize("packs_first", [False, True])
def test_retention_counts_the_same_in_a_release_1_directory_packed_or_not(
    start, release1, packs_first
):
    node = start(release=release1, segment_size="4KiB")
    publish_readings(node.bus, 200)
    node.stop()
    if packs_first:
        wait_until_packed(node.upgrade())
        node.stop()
    else:
        disk, uptime = LocalDisk(node.dir), Uptime.of_this_machine()
        journal = Journal(disk, Settings(retention_size=20_000), uptime, print)
        journal.settle()
        journal.maintain()
        journal.close()
    node.upgrade(retention_size="2KiB" if packs_first else None)
    wait_for(lambda: len(node.data()) < 200)
    wait_until_packed(node)
    counts = {
        channel["name"]: channel["events"] for channel in node.restart().bus.status()["channels"]
    }
    assert counts == {name: len(node.data(name)) for name in ("site.0", "site.1")}
    tidelog("trim", "--before", "0s", "--dir", node.dir)
    assert [channel["events"] for channel in node.restart().bus.status()["channels"]] == [0, 0]


def test_release_1_directory_that_is_trimmed_down_to_its_tail_and_then_packed_starts(
    start, release1
):
    node = start(release=release1, segment_size="4KiB")
    publish_readings(node.bus, 100)
    node.restart(segment_size="64MiB").bus.publish("c", "kept")
    node.stop()
    with open_journal(NodeDirectory(node.dir)) as journal:
        journal.maintain()
        assert (
            journal.retention.trim(journal.files[-1].arrival_ms).segments
            and len(journal.files) == 1
        )
    wait_until_packed(node.upgrade())
    assert node.restart().data("c") == ["kept"]


# Which files are merged


def settled(count, size, settings):
    """Seals a segment every ten minutes, and packs at once whatever is planned. Returns the files,
    the time, and how often each byte was written."""
    files, written = [], 0
    for number in range(1, count + 1):
        now_s = number * 600.0
        header = Header(number, 0, 0, 0, now_s - 600)
        files.append(Sealed(FileName(number, number), header, 0, size, 0, now_s))
        while job := plan(files, settings, now_s, (), lambda _: True):
            name, at = FileName(job[0].name.first, job[-1].name.last, True), files.index(job[0])
            total = sum(file.size for file in job)
            files[at : at + len(job)] = [Sealed(name, job[0].header, 0, total, 0, job[-1].closed_s)]
            written += total
    return files, now_s, written / (count * size)


def test_files_follow_bytes_and_age_slowly_and_each_byte_is_copied_few_times():
    files, now_s, copies = settled(5000, 8000, Settings())
    assert len(files) < 100 and copies < 15
    for file in files:
        assert file.closed_s - file.header.opened_s <= max(600, (now_s - file.closed_s) / 8)
    for earlier, later in itertools.pairwise(files):
        assert earlier.name.last + 1 == later.name.first


def test_no_pack_outgrows_a_quarter_of_the_cap():
    files, _, _ = settled(2000, 8000, Settings(retention_size=400_000))
    assert 50_000 < max(file.size for file in files) <= 100_000
