"""P6 with real nodes: damage, restores, and the commands that look after a journal."""

import random
import shutil
import time

import pytest

from support import ROOT, only_error, tidelog, wait_for
from support.journals import filling, flip
from support.nodes import link, steady_load, stored, wait_for_progress
from tidelog.client import (
    CursorExpiredError,
    Event,
    InvalidConfigError,
    InvalidCursorError,
    JournalCorruptError,
)
from tidelog.journal.disk import LocalDisk
from tidelog.journal.files import list_all, without_leftovers
from tidelog.journal.history.pack import Pack
from tidelog.model.cursor import Cursor

VICTIMS = [f"victim {n}" for n in range(250)]


def spoil(segment, text):
    data = segment.read_bytes()
    assert text in data
    segment.write_bytes(data.replace(text, text[:-1] + bytes([text[-1] ^ 1])))


def fill_with_victims(node):
    """Returns the cursors before and after them. A batch of their size is a run by itself."""
    node.fill("c", 1000, size=100)
    before = node.bus.publish("c", "before").cursor
    last = node.bus.publish_many("c", [Event(data) for data in VICTIMS])[-1].cursor
    node.bus.publish("c", "after")
    node.fill("c", 3000, size=100)
    node.wait_until_packed()
    return before, last


def spoil_run(node, cursor):
    """In a stopped node. Returns the place, as an error gives it."""
    disk, seq = LocalDisk(node.dir), Cursor.parse(cursor).seq
    for name in without_leftovers(list_all(disk)):
        with Pack(disk, name) as pack:
            runs = pack.run_list()
        for offset, first, last in zip(runs.offsets, runs.seqs, runs.lasts, strict=True):
            if first <= seq <= last:
                flip(node.dir / name.path, offset + 50)
                return f"{node.dir / name.path} at offset {offset}:"
    pytest.fail(f"no run holds {cursor}")


@pytest.mark.soak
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
def test_damage_in_a_run_is_named_when_read_and_nothing_altered_is_served(start, indexed):
    node = start(segment_size="4KiB", cache_size=0)
    before, last = fill_with_victims(node)
    intact = node.data()
    wait_for(lambda: list(node.dir.glob("index/*.keys")))
    node.stop()
    place = spoil_run(node, last)
    if not indexed:
        shutil.rmtree(node.dir / "index")
    node.start()

    seen = []
    with pytest.raises(JournalCorruptError, match=place):
        seen.extend(event.data for event in node.bus.read("c"))
    assert seen == intact[:1001]
    with pytest.raises(JournalCorruptError):
        node.data(after=before)
    assert node.data(after=last) == ["after", *range(3000)]
    assert place in node.bus.status()["problems"][0]
    assert place in only_error(tidelog("verify", "--dir", node.dir, status=1))
    assert node.data(after=node.bus.publish("c", "on").cursor) == []


def test_damaged_segment_is_named_and_left_as_it_is_while_the_others_are_packed(start, tmp_path):
    with filling(tmp_path / "a", segment_size=1) as filled:
        for batches in (["one"], ["before", "victim"], ["three"], ["four"]):
            for data in batches:
                filled.add("c", Event(data))
            filled.flush()
    spoil(segment := sorted(tmp_path.glob("a/journal/*.seg"))[1], b"victim")
    damaged = segment.read_bytes()

    node = start()

    wait_for(lambda: node.segments()[:-1] == [segment])
    assert segment.read_bytes() == damaged
    assert segment.name in node.bus.status()["problems"][0]
    seen = []
    with pytest.raises(JournalCorruptError, match=segment.name):
        seen.extend(event.data for event in node.bus.read("c"))
    assert seen == ["one", "before"]
    node.stop()
    assert "the damage cost 1 event." in tidelog("repair", "--dir", node.dir).stderr
    assert node.start().data() == ["one", "before", "three", "four"]


def test_repair_keeps_good_runs_expires_cursors_across_the_gap_and_a_peer_refills_it(start):
    node, peer = start("a", segment_size="4KiB"), start("b", listen=True)
    link(node, peer)
    before, last = fill_with_victims(node)
    node.bus.sync()
    intact = node.data()
    assert "is running" in only_error(tidelog("repair", "--dir", node.dir, status=1))
    node.stop()
    peer.stop()
    assert "nothing is damaged" in tidelog("repair", "--dir", node.dir).stderr
    spoil_run(node, last)

    assert "the damage cost 250 events." in tidelog("repair", "--dir", node.dir).stderr

    assert len(list((node.dir / "damaged").iterdir())) == 1
    assert "ok: 4,002 events" in tidelog("verify", "--dir", node.dir).stderr
    kept = [data for data in intact if data not in VICTIMS]
    assert node.start().data() == kept
    with pytest.raises(CursorExpiredError) as caught:
        node.data(after=before)
    assert node.data(after=caught.value.oldest_available_cursor) == kept[1001:]
    assert [hole["events"] for hole in node.bus.status()["holes"]] == [250]

    peer.start()
    node.bus.sync()
    assert node.data() == [*kept, *VICTIMS]
    assert node.bus.status()["holes"] == []
    assert peer.data() == intact


def test_damaged_directory_of_release_1_is_repaired_and_then_packed(start, tmp_path):
    here = "--dir", shutil.copytree(ROOT / "tests/format1/node", tmp_path / "hub")
    tidelog("key", "--new", *here)
    flip(oldest := min(tmp_path.glob("hub/journal/*.seg")), 100)
    assert f"{oldest} at offset " in only_error(tidelog("verify", *here, status=1))

    assert tidelog("repair", *here).stderr.endswith("the damage cost 0 events\n")

    node = start("hub")
    node.wait_until_packed()
    assert tidelog("read", "*", *here).stdout == (ROOT / "tests/format1/events.jsonl").read_text()
    assert [(c["name"], c["lag"]) for c in node.bus.consumers()] == [("billing", 3)]
    assert sum(hole["events"] for hole in node.bus.status()["holes"]) == 4


def test_reader_is_told_of_a_later_repair_and_not_of_an_earlier_one(start):
    node = start()
    events = "one", "second victim" * 10_000, "three", "first victim", "five"
    cursors = [node.bus.publish("c", data).cursor for data in events]

    def destroy(harm):
        node.stop()
        harm()
        tidelog("repair", "--dir", node.dir)
        node.start()

    destroy(lambda: spoil(node.segments()[0], b"first victim"))
    subscription = node.bus.subscribe("c", after="0")
    destroy(lambda: spoil_run(node, cursors[1]))
    assert [event.data for event in subscription.poll().events] == ["one"]
    with pytest.raises(CursorExpiredError):
        subscription.poll()
    assert node.data() == ["one", "three", "five"]


@pytest.mark.soak
def test_any_other_file_deleted_zeroed_or_flipped_is_rebuilt_or_refused(start):
    node = start(segment_size="4KiB")
    node.bus.publish_many("c", [Event(n, id=str(n)) for n in range(100)])
    node.fill("c", 2000, size=100)
    intact = node.data(subject=None, type="event", last=10**6)
    node.wait_until_packed()
    wait_for(lambda: list(node.dir.glob("index/*.keys")))
    node.stop()
    others = [p for p in node.dir.rglob("*") if p.is_file() and p.parent.name != "journal"]
    essential = [node.dir / "node.key", node.dir / "tidelog.toml"]
    apart = [*essential, node.dir / "mark", node.dir / "state"]
    assert {"mark", "fence", "state", "state.copy"} <= {path.name for path in others}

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


def test_live_backup_during_packing_is_a_runnable_prefix(start, tmp_path):
    node = start(segment_size="2KiB")
    with steady_load(node, publishers=1) as (ledger,):
        wait_for_progress(ledger, 300)
        before = stored(ledger)
        tidelog("backup", tmp_path / "copy", "--dir", node.dir)
        assert "ok: " in tidelog("verify", "--dir", node.dir).stderr
    assert node.packs()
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


@pytest.mark.sampled
@pytest.mark.parametrize("running", [True, False])
def test_trim_removes_whole_old_files(start, running):
    node = start(segment_size="2KiB", faults=True)
    node.faults.set("clock", -7200)
    old = node.fill("c", 2000, size=500)
    node.wait_until_packed()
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


@pytest.mark.soak
def test_stepping_the_clock_removes_nothing_fresh_and_moves_no_timeout(start):
    node = start(faults=True, retention_age="1h", segment_size="2KiB", retention_size="64KiB")
    for offset in (-time.time() + 60, 0, 365 * 86_400, 0):
        node.faults.set("clock", offset)
        node.fill("c", 1000, size=500)
        assert node.bus.subscribe("c").poll(timeout=0.3).events == []
        node.restart()
    assert len(node.data()) == 4000
    node.faults.set("clock", -time.time() + 60)
    noise = random.Random(1)
    for _ in range(60):
        node.bus.publish("c", noise.randbytes(2000))
    node.stop()
    kept = *node.segments(), *node.packs()
    assert 32 * 1024 < sum(path.stat().st_size for path in kept) < 72 * 1024
