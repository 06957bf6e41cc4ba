"""P6 with real nodes: damage, restores, and the commands that look after a journal."""

import shutil
import time

import pytest

from support import only_error, tidelog, wait_for
from support.nodes import link, steady_load, stored, wait_for_progress
from tidelog.client import (
    CursorExpiredError,
    Event,
    InvalidConfigError,
    InvalidCursorError,
    JournalCorruptError,
)


def spoil(segment, text):
    data = segment.read_bytes()
    assert text in data
    segment.write_bytes(data.replace(text, text[:-1] + bytes([text[-1] ^ 1])))


def fill_with_a_victim(node):
    node.fill("c", 1000, size=100)
    receipts = [node.bus.publish("c", data) for data in ("before", "victim", "after")]
    node.fill("c", 3000, size=100)
    return receipts, next(path for path in node.segments() if b"victim" in path.read_bytes())


def test_damage_to_the_last_acknowledged_record_stops_the_node_with_file_and_offset(start):
    node = start()
    node.bus.publish("c", "victim")
    mark = (node.dir / "mark").read_bytes()
    wait_for(lambda: (node.dir / "mark").read_bytes() != mark)
    node.kill()
    (segment,) = node.segments()
    spoil(segment, b"victim")
    damaged = segment.read_bytes()
    for command, status in (("run", 78), ("start", 78), ("verify", 1)):
        error = only_error(tidelog(command, "--dir", node.dir, status=status))
        assert error.startswith(f"journal_corrupt: {segment} at offset ")
    assert segment.read_bytes() == damaged


@pytest.mark.parametrize("indexed", [True, False])
def test_damage_in_an_old_segment_is_named_when_read_and_nothing_altered_is_served(start, indexed):
    node = start(segment_size="4KiB", cache_size=0)
    receipts, segment = fill_with_a_victim(node)
    intact = node.data()
    node.stop()
    spoil(segment, b"victim")
    if not indexed:
        shutil.rmtree(node.dir / "index")
    node.start()

    seen = []
    with pytest.raises(JournalCorruptError, match=segment.name):
        seen.extend(event.data for event in node.bus.read("c"))
    assert seen == intact[:1001]
    with pytest.raises(JournalCorruptError):
        node.data(after=receipts[0].cursor)
    assert segment.name in node.bus.status()["problems"][0]
    assert segment.name in only_error(tidelog("verify", "--dir", node.dir, status=1))
    assert node.data(after=node.bus.publish("c", "on").cursor) == []


def test_repair_keeps_good_records_expires_cursors_across_the_gap_and_a_peer_refills_it(start):
    node, peer = start("a", segment_size="4KiB"), start("b", listen=True)
    link(node, peer)
    receipts, segment = fill_with_a_victim(node)
    node.bus.sync()
    intact = node.data()
    assert "is running" in only_error(tidelog("repair", "--dir", node.dir, status=1))
    node.stop()
    peer.stop()
    assert "nothing is damaged" in tidelog("repair", "--dir", node.dir).stderr
    spoil(segment, b"victim")

    assert "the damage cost 1 event." in tidelog("repair", "--dir", node.dir).stderr

    assert any(b"victil" in path.read_bytes() for path in (node.dir / "damaged").iterdir())
    assert "ok: 4,002 events" in tidelog("verify", "--dir", node.dir).stderr
    kept = [data for data in intact if data != "victim"]
    assert node.start().data() == kept
    with pytest.raises(CursorExpiredError) as caught:
        node.data(after=receipts[0].cursor)
    assert node.data(after=caught.value.oldest_available_cursor) == kept[1001:]
    assert [hole["events"] for hole in node.bus.status()["holes"]] == [1]

    peer.start()
    node.bus.sync()
    assert node.data() == [*kept, "victim"]
    assert node.bus.status()["holes"] == []
    assert peer.data() == intact


def test_reader_is_told_of_a_later_repair_and_not_of_an_earlier_one(start):
    node = start()
    for data in ("one", "second victim", "three", "first victim", "five"):
        node.bus.publish("c", data)

    def destroy(text):
        node.stop()
        spoil(node.segments()[0], text)
        tidelog("repair", "--dir", node.dir)
        node.start()

    destroy(b"first victim")
    subscription = node.bus.subscribe("c", after="0")
    destroy(b"second victim")
    assert [event.data for event in subscription.poll().events] == ["one"]
    with pytest.raises(CursorExpiredError):
        subscription.poll()
    assert node.data() == ["one", "three", "five"]


def test_any_other_file_deleted_zeroed_or_flipped_is_rebuilt_or_refused(start):
    node = start(segment_size="4KiB")
    node.bus.publish_many("c", [Event(n, id=str(n)) for n in range(100)])
    node.fill("c", 2000, size=100)
    intact = node.data(subject=None, type="event", last=10**6)
    node.stop()
    others = [path for path in node.dir.rglob("*") if path.is_file() and path.suffix != ".seg"]
    essential = [node.dir / "node.key", node.dir / "tidelog.toml"]
    apart = [*essential, node.dir / "mark"]
    assert {"mark", "fence", "000000000001.idx"} <= {path.name for path in others}

    def flipped(data):
        return bytes(byte ^ (index % 300 == 5) for index, byte in enumerate(data))

    for harm in (lambda data: None, lambda data: bytes(len(data)), flipped):
        for group in ([path for path in others if path not in apart], *zip(apart)):
            saved = {path: path.read_bytes() for path in group if path.exists()}
            for path, data in saved.items():
                path.unlink() if harm(data) is None else path.write_bytes(harm(data))
            try:
                node.start()
            except InvalidConfigError as refusal:
                assert group[0] in essential and group[0].name in str(refusal)
            else:
                assert group[0].name != "node.key"
                assert node.data() == intact and node.bus.publish("c", id="0").duplicate
                node.stop()
            if group[0] in essential:
                group[0].write_bytes(saved[group[0]])


def test_node_whose_whole_journal_is_gone_does_not_start_as_if_empty(start):
    node = start()
    node.bus.publish("c", 1)
    node.stop()
    shutil.rmtree(node.dir / "journal")
    with pytest.raises(JournalCorruptError, match="missing"):
        node.start()
    tidelog("repair", "--dir", node.dir)
    assert node.start().data() == []


def test_live_backup_is_a_runnable_prefix(start, tmp_path):
    node = start(segment_size="16KiB")
    with steady_load(node, publishers=1) as (ledger,):
        wait_for_progress(ledger, 300)
        before = stored(ledger)
        tidelog("backup", tmp_path / "copy", "--dir", node.dir)
        assert "ok: " in tidelog("verify", "--dir", node.dir).stderr
    assert "not empty" in only_error(tidelog("backup", node.dir, "--dir", node.dir, status=1))
    copy = start("copy")
    ids = copy.ids()
    assert len(ids) >= len(before) and ids == stored(ledger)[: len(ids)]
    assert copy.key == node.key


def test_cursor_from_a_future_that_a_restore_erased_is_invalid(start, tmp_path):
    node = start()
    shared = node.fill("c", 5)[-1].cursor
    tidelog("backup", tmp_path / "restored", "--dir", node.dir)
    erased = node.fill("c", 5)[2].cursor
    restored = start("restored")
    for _ in ("before it is written past", "after"):
        with pytest.raises(InvalidCursorError) as caught:
            restored.data(after=erased)
        assert caught.value.last_valid_cursor == shared
        restored.fill("c", 10)
    assert restored.data(after=shared) == [*range(10), *range(10)]


@pytest.mark.parametrize("running", [True, False])
def test_trim_removes_whole_old_segments(start, running):
    node = start(segment_size="2KiB", faults=True)
    node.faults.set("clock", -7200)
    old = node.fill("c", 2000, size=500)
    node.faults.clear()
    node.bus.publish("c", "new")
    if not running:
        node.stop()
    assert "removed 4 segments" in tidelog("trim", "--before", "1h", "--dir", node.dir).stderr
    assert (node if running else node.start()).data() == ["new"]
    with pytest.raises(CursorExpiredError):
        node.data(after=old[0].cursor)
    tidelog("trim", "--before", "0s", "--dir", node.dir)
    assert node.data() == node.restart().data() == []


def test_stepping_the_clock_removes_nothing_fresh_and_moves_no_timeout(start):
    node = start(faults=True, retention_age="1h", segment_size="2KiB", retention_size="64KiB")
    for offset in (-time.time() + 60, 0, 365 * 86_400, 0):
        node.faults.set("clock", offset)
        node.fill("c", 1000, size=500)
        assert node.bus.subscribe("c").poll(timeout=0.3).events == []
        node.restart()
    assert len(node.data()) == 4000
    node.faults.set("clock", -time.time() + 60)
    node.fill("c", 4000, size=100, subject="s" * 2000)
    node.stop()
    assert 32 * 1024 < sum(path.stat().st_size for path in node.segments()) < 72 * 1024
