"""The journal on real files: a tear is dropped, damage is reported, and repair keeps the rest."""

import shutil
from contextlib import closing

import msgspec
import pytest

from support.journals import Store, flip
from tidelog.journal.files import set_aside
from tidelog.journal.record import FIRST, LAST, OPTIONAL, frame
from tidelog.journal.repair import repair
from tidelog.journal.tail.segment import Segment
from tidelog.model.batch import Control
from tidelog.model.cursor import Cursor
from tidelog.model.errors import JournalCorruptError, UnsupportedError


@pytest.mark.sampled
@pytest.mark.parametrize("filler", [b"", bytes(300), b"\xd1\x7egarbage" * 30], ids=len)
def test_unacknowledged_tail_cut_at_any_byte_is_dropped_and_audited(tmp_path, filler):
    store = Store(tmp_path / "d")
    store.write(1, 2)
    (segment,) = store.segments()
    committed = segment.stat().st_size
    store.write(2, crash=True)
    files = store.files()
    for size in range(committed + (not filler), len(files[segment]) - 8):
        store.restore(files | {segment: files[segment][:size] + filler})
        store.audit.clear()
        store.write(1)
        assert store.read() == [1, 2, 3, 4]
        assert [record.kind for record in store.audit] == ["tail_dropped"]
        if torn := (files[segment][committed:size] + filler).rstrip(b"\0"):
            assert (store.path / store.audit[0].details["kept_in"]).read_bytes() == torn


def test_only_the_last_tears_are_kept_and_all_that_repair_set_aside(tmp_path):
    store = Store(tmp_path / "d")
    store.write(1)
    repaired = set_aside(store.disk, 1, 0, b"damage")
    for _ in range(12):
        with store.segments()[-1].open("ab") as segment:
            segment.write(b"torn")
        store.write(1)
    tears = [record.details["kept_in"] for record in store.audit]
    assert len(set(tears)) == 12
    assert [f"damaged/{name}" for name in store.disk.list("damaged")] == [repaired, *tears[-4:]]


def test_any_flipped_bit_is_reported_deletes_nothing_and_costs_at_most_one_record(tmp_path):
    store = Store(tmp_path / "d", segment_size=300)
    store.write(1, 2, 1, 2, 1)
    files = store.files()
    assert len(store.segments()) == 3
    for segment in store.segments():
        for offset in [*range(90), *range(90, len(files[segment]), 3)]:
            store.restore(files)
            flip(segment, offset)
            damaged = segment.read_bytes()
            with pytest.raises(JournalCorruptError, match=rf"{segment.name} at offset \d+"):
                store.read()
            assert segment.name in str(store.faults()[0])
            assert segment.read_bytes() == damaged and len(store.segments()) == 3

            outcome = store.repair()

            lost = [seq for gap in outcome.gaps for seq in range(gap.first, gap.last + 1)]
            assert len(lost) <= 1 and len(outcome.set_aside) == 1
            store.write(1)
            assert sorted(store.read() + lost) == list(range(1, 9))


@pytest.mark.sampled
@pytest.mark.parametrize("which", [0, 1, 2])
def test_shortened_or_missing_segment_is_reported_and_repaired(tmp_path, which):
    store = Store(tmp_path / "d", segment_size=300)
    store.write(3, 3, 3)
    files, segment = store.files(), store.segments()[which]
    for size in [None, *range(0, len(files[segment]), 3)]:
        store.restore(files)
        segment.unlink() if size is None else segment.write_bytes(files[segment][:size])
        with pytest.raises(JournalCorruptError, match=segment.name):
            store.open()
        assert store.faults()

        (gap,) = store.repair().gaps

        assert 3 * which < gap.first <= gap.last == 3 * which + 3
        assert store.read() == [n for n in range(1, 10) if not gap.first <= n <= gap.last]
        with closing(store.open()) as journal:
            assert journal.state.head == 9
            assert journal.state.held.count() == 9 - (gap.last - gap.first + 1)


def test_damage_before_a_later_group_is_no_tear_even_without_the_mark(tmp_path):
    store = Store(tmp_path / "d")
    store.write(1, 1, 1)
    (store.path / "mark").unlink()
    flip(store.segments()[0], -150)
    with pytest.raises(JournalCorruptError):
        store.open()


def test_undecided_group_is_not_guessed_at_when_the_fence_is_lost(tmp_path):
    store = Store(tmp_path / "d")
    store.write(1, 1, crash=True)
    (store.path / "fence").unlink()
    with pytest.raises(JournalCorruptError, match="fence"):
        store.open()
    assert store.repair().kept_undecided
    assert store.read() == [1, 2]


def test_repair_restores_control_state_from_the_state_log(tmp_path):
    store = Store(tmp_path / "d", segment_size=1)
    with closing(store.open()) as journal:
        journal.append(1, [Control("t", "k", b"v")])
        journal.confirm()
        journal.maintain()
    flip(store.segments()[0], -1)
    store.repair()
    with closing(store.open()) as journal:
        assert journal.state.controls == {"t": {"k": b"v"}}


def test_interrupted_repair_blocks_a_start_and_can_be_run_again(tmp_path):
    store = Store(tmp_path / "d", segment_size=300)
    store.write(3, 3, 3)
    flip(store.segments()[0], -1)
    files = store.files()
    for stop_at in range(3):
        store.restore(files)
        with pytest.raises(ZeroDivisionError):
            repair(store.disk, lambda done, _, stop_at=stop_at: 1 / (done - stop_at))
        with pytest.raises(JournalCorruptError, match="interrupted"):
            store.open()
        store.repair()
        assert store.read() == [1, 2, 4, 5, 6, 7, 8, 9]


@pytest.mark.parametrize(
    ("body", "flags", "understood"),
    [
        ([2, "t", "k", b"v", "a new optional field"], 0, True),
        ([99, "a new optional kind"], OPTIONAL, True),
        ([99, "a new required kind"], 0, False),
        ([2, "t", "k", b"v"], 256, False),
    ],
)
def test_record_of_a_later_release_is_skipped_or_unsupported(tmp_path, body, flags, understood):
    store = Store(tmp_path / "d")
    store.write(1)
    with Segment(store.disk, 1, "write") as segment:
        end = segment.file.size()
        record = frame(msgspec.msgpack.encode(body), FIRST | LAST | flags, 5, segment.salt, end)
        segment.file.write(end, record)
    if understood:
        store.write(1)
        assert store.read() == [1, 2]
    else:
        with pytest.raises(UnsupportedError):
            store.open()
    assert record in store.segments()[0].read_bytes()


def test_time_stopped_counts_towards_retention_but_a_reboot_does_not(tmp_path):
    store = Store(tmp_path / "d", segment_size=1, retention_age=100)
    store.write(1, 1)
    store.boot, store.uptime_s = b"b" * 16, 10**9
    store.write(1)
    assert store.read() == [1, 2, 3]
    store.uptime_s += 101
    store.write(1)
    assert store.read() == [3, 4]


def test_lost_oldest_header_does_not_turn_what_expired_into_holes(tmp_path):
    store = Store(tmp_path / "d", segment_size=1, retention_size=1000)
    store.write(*[1] * 12)
    with closing(store.open()) as journal:
        state, removed = journal.state, journal.removed
    assert 0 < removed.head < 11
    flip(store.segments()[0], 20)
    assert store.repair().gaps == []
    with closing(store.open()) as journal:
        assert (journal.state, journal.removed) == (state, removed)


def test_segment_under_the_wrong_name_is_set_aside_and_its_cursors_still_resolve(tmp_path):
    store = Store(tmp_path / "d", segment_size=300)
    store.write(3, 3, 3)
    shutil.copy(store.segments()[1], store.segments()[0])
    store.repair()
    assert store.read() == [4, 5, 6, 7, 8, 9]
    with closing(store.open()) as journal:
        assert journal.state.resolve(str(Cursor(2, 7))) == 2
