"""`verify`, `repair` and `backup` on packed history, and on one that is being packed."""

import shutil
from contextlib import closing
from itertools import count, pairwise

import pytest

from support import ROOT
from support.journals import QuickDisk, Store, entry, flip, pack_once, run_offsets
from tidelog.journal.backup import copy_journal
from tidelog.journal.history.indexing import update_index
from tidelog.journal.history.pack import HEADER_BYTES
from tidelog.journal.history.packing import UnpackableError
from tidelog.journal.repair import repair
from tidelog.journal.replay import Search
from tidelog.journal.state_log import COPIES
from tidelog.journal.verify import verify
from tidelog.model.batch import Control
from tidelog.model.errors import JournalCorruptError
from tidelog.model.filter import Filter
from tidelog.model.steps import finish

RUN = 250
"""A batch of this many events is a run by itself."""
SEQS = [1 + n * RUN for n in range(7)]
CONTROLS = {"t": {"k": b"v"}}


@pytest.fixture
def store(tmp_path):
    """Two packs of three runs each, and a tail with one batch."""
    store = Store(tmp_path / "d")
    with closing(store.open()) as journal:
        journal.append(1 << 40, [Control("t", "k", b"v")])
        journal.confirm()
    for _ in range(2):
        store.write(3, events=RUN)
        store.uptime_s += 1000  # Too far apart to merge.
        store.seal()
        store.pack()
    store.write(1, events=RUN)
    assert (len(store.packs()), len(store.segments()), store.read()) == (2, 1, SEQS)
    return store


@pytest.fixture
def old(tmp_path):
    """A directory of release 1."""
    return Store(shutil.copytree(ROOT / "tests/format1/node", tmp_path / "old"))


def found(replay, after, until, search=None):
    blocks = replay.forward(after, until, search or Search())
    return [entry.seq for entries in blocks for entry in entries]


def unheeded(*_):
    pass


# Damage in a pack


@pytest.mark.parametrize("number", range(6))
def test_damage_in_a_run_is_named_by_file_and_offset_and_costs_that_run_alone(store, number):
    files, pack, first = store.files(), store.packs()[number // 3], SEQS[number]
    start, end = list(pairwise(run_offsets(pack)))[number % 3]
    for offset in (*range(start, start + 40, 5), end - 1):
        store.restore(files)
        flip(pack, offset)
        damaged, place = pack.read_bytes(), f"{pack} at offset {start}:"

        (fault,) = store.faults()
        assert str(fault).startswith(place)
        replay = store.replay()
        with pytest.raises(JournalCorruptError, match=place):
            found(replay, first - 1, first)
        around = found(replay, 0, first - 1) + found(replay, first + RUN - 1, 7 * RUN)
        assert around == [seq for seq in SEQS if seq != first]

        outcome = store.repair()

        assert [(gap.first, gap.last) for gap in outcome.gaps] == [(first, first + RUN - 1)]
        assert [(store.path / name).read_bytes() for name in outcome.set_aside] == [
            damaged[start:end]
        ]
        state = store.state()
        assert store.read() == around and state.controls == CONTROLS
        assert list(state.holes) == [("c", 7, first, first + RUN)]


@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize("part", ["header", "list of runs"])
def test_damaged_header_or_list_of_runs_loses_nothing(store, which, part):
    files, pack, state = store.files(), store.packs()[which], store.state()
    start, end = (
        (0, HEADER_BYTES) if part == "header" else (run_offsets(pack)[-1], len(files[pack]))
    )
    for offset in range(start, end, 5):
        store.restore(files)
        flip(pack, offset)
        with pytest.raises(JournalCorruptError, match=f"{pack} at offset {start}:"):
            store.read()
        assert str(store.faults()[0]).startswith(f"{pack} at offset {start}:")

        assert store.repair().gaps == []

        assert (store.read(), store.state()) == (SEQS, state)


@pytest.mark.parametrize("which", [0, 1])
def test_shortened_or_missing_pack_keeps_the_runs_that_are_whole(store, which):
    files, pack = store.files(), store.packs()[which]
    ends = run_offsets(pack)[1:]
    for size in [None, 0, HEADER_BYTES, *ends, *(end - 1 for end in ends), len(files[pack]) - 1]:
        store.restore(files)
        pack.unlink() if size is None else pack.write_bytes(files[pack][:size])
        with pytest.raises(JournalCorruptError, match=pack.name[:12]):
            store.open()
        assert store.faults()

        store.repair()

        lost = [SEQS[3 * which + n] for n, end in enumerate(ends) if end > (size or 0)]
        assert store.read() == [seq for seq in SEQS if seq not in lost]
        assert store.state().holes.count() == len(lost) * RUN


def test_repair_makes_no_file_older_than_it_is(store):
    files = store.files()
    with closing(store.open()) as journal:
        closed_s = [*(file.closed_s for file in journal.files), journal.clock()]
    for path in (*store.packs(), *store.segments()):
        store.restore(files)
        flip(path, 20)
        store.repair()
        with closing(store.open()) as journal:
            assert all(f.closed_s >= at for f, at in zip(journal.files, closed_s, strict=True))


def test_repaired_history_is_merged_and_trimmed_like_any_other(store):
    flip(store.packs()[0], run_offsets(store.packs()[0])[2] + 50)
    store.repair()
    state, kept = store.state(), store.read()
    store.uptime_s += 10**6
    store.pack()
    assert (len(store.packs()), store.read(), store.faults()) == (1, kept, [])
    with closing(store.open()) as journal:
        journal.retention.trim(before_ms=2000)
    with closing(store.open()) as journal:
        assert journal.state == state and journal.removed.held == state.held
    assert (store.packs(), store.read(), store.faults()) == ([], [], [])


@pytest.mark.parametrize("kind", ["segment", "pack"])
def test_damaged_file_is_never_packed(store, kind):
    store.seal()
    store.uptime_s += 10**6
    if kind == "pack":
        flip(path := store.packs()[1], run_offsets(path)[1] + 50)
    else:
        flip(path := store.segments()[0], -1)
    damaged = path.read_bytes()
    with pytest.raises(UnpackableError, match=path.name):
        store.pack()
    assert path.read_bytes() == damaged and not list(store.path.glob("journal/*.tmp"))
    assert [path.name in str(fault) for fault in store.faults()] == [True]


# The state log


def harms(path):
    """Does each in turn."""
    whole = path.read_bytes()
    path.unlink()
    yield
    for offset in range(0, len(whole), 37):
        path.write_bytes(whole[:offset])
        yield
        path.write_bytes(whole)
        flip(path, offset)
        yield


@pytest.mark.parametrize("name", COPIES)
def test_one_lost_copy_of_the_state_is_reported_and_mended_at_start(store, name):
    path, state = store.path / name, store.state()
    whole = path.read_bytes()
    for _ in harms(path):
        assert [str(fault).startswith(f"{path} at offset") for fault in store.faults()] == [True]
        store.audit.clear()
        assert store.state() == state
        assert [(r.kind, r.details["file"]) for r in store.audit] == [("file_rebuilt", name)]
        assert path.read_bytes() == whole


@pytest.mark.parametrize("trimmed", [0, 1])
def test_with_both_copies_of_the_state_lost_a_start_is_refused_and_repair_keeps_every_event(
    store, trimmed
):
    with closing(store.open(retention_age=500 if trimmed else None)) as journal:
        journal.maintain()
    files, state, kept = store.files(), store.state(), store.read()
    assert kept == SEQS[3 * trimmed :]
    first, second = (store.path / name for name in COPIES)
    for _ in harms(first):
        shutil.copy(first, second) if first.exists() else second.unlink()
        with pytest.raises(JournalCorruptError, match=f"{first} at offset"):
            store.open()

        outcome = store.repair()

        repaired = store.state()
        assert outcome.lost_state and outcome.gaps == [] and store.read() == kept
        assert (repaired.head, repaired.held, repaired.holes) == (
            state.head,
            state.held,
            state.holes,
        )
        assert [repaired.resolve(str(state.cursor(seq))) for seq in kept] == kept
        store.restore(files)


# Interrupted repairs


class Interrupted(BaseException):
    pass


class FailingDisk(QuickDisk):
    """Stops a program before one of its changes to a folder."""

    def __init__(self, path, changes):
        super().__init__(path)
        self._left = changes

    def _change(self):
        self._left -= 1
        if self._left < 0:
            raise Interrupted

    def rename(self, name, new_name):
        self._change()
        super().rename(name, new_name)

    def remove(self, name):
        self._change()
        super().remove(name)


def damage_a_run_and_tear_the_tail(store):
    flip(store.packs()[0], run_offsets(store.packs()[0])[1] + 50)
    store.write(2, crash=True)
    flip(store.segments()[-1], -1)


def damage_every_header(store):
    for path in (*store.packs(), *store.segments()):
        flip(path, 20)


def lose_the_state_and_a_pack(store):
    for path in (store.packs()[1], *(store.path / name for name in COPIES)):
        path.unlink()


@pytest.mark.parametrize(
    "harm", [damage_a_run_and_tear_the_tail, damage_every_header, lose_the_state_and_a_pack]
)
def test_repair_that_is_interrupted_at_any_step_can_be_run_again(store, harm):
    harm(store)
    assert_any_interruption_ends_the_same(store)


def assert_any_interruption_ends_the_same(store):
    files = store.files()
    store.repair()
    expected = store.read(), store.state()
    for changes in count(1):
        store.restore(files)
        try:
            repair(FailingDisk(store.path, changes), unheeded)
            break
        except Interrupted:
            with pytest.raises(JournalCorruptError, match="interrupted"):
                store.open()
            assert store.faults()
        store.repair()
        assert (store.read(), store.state()) == expected
    assert changes > 5


# Directories of release 1


def test_damage_anywhere_in_a_release_1_directory_costs_one_record_and_no_state(old):
    files, state, seqs = old.files(), old.state(), old.read()
    for segment in old.segments():
        size = len(files[segment])
        for offset in (20, 100, size // 2, size - 200, size - 1):
            old.restore(files)
            flip(segment, offset)
            assert segment.name in str(old.faults()[0])

            outcome = old.repair()
            old.pack()

            repaired = old.state()
            kept = [s for s in seqs if not any(g.first <= s <= g.last for g in outcome.gaps)]
            assert old.read() == kept and len(kept) >= len(seqs) - 1 and not old.faults()
            assert not outcome.lost_state
            if segment != max(path for path in files if path.suffix == ".seg"):
                assert repaired.controls == state.controls
                lost = state.held.minus(repaired.held)
                assert repaired.holes.minus(lost) == state.holes
                assert repaired.holes.count() == state.holes.count() + lost.count()


def test_lost_oldest_checkpoint_does_not_turn_what_expired_into_holes(old):
    def counts():
        with closing(old.open()) as journal:
            state, removed = journal.state, journal.removed
        events = [{name: t.events for name, t in s.channels.items()} for s in (state, removed)]
        return state.held, state.holes, state.gaps, removed.held, removed.id_digest_bytes, events

    before = counts()
    flip(old.segments()[0], 100)
    assert old.repair().gaps == [] and counts() == before


def test_interrupted_repair_of_a_release_1_directory_can_be_run_again(old):
    flip(old.segments()[0], 100)
    flip(old.segments()[2], -1)
    assert_any_interruption_ends_the_same(old)


@pytest.mark.parametrize("packed", [0, 1, 2])
def test_release_1_directory_that_is_partly_packed_is_repaired(old, packed):
    old.seal()
    with closing(old.open()) as journal:
        for _ in range(packed):
            pack_one(old, journal)
    files, state, seqs = old.files(), old.state(), old.read()
    harmed = [[(path, 20)] for path in (*old.packs(), *old.segments())]
    harmed += [[(path, 100)] for path in old.segments()[:-1]]
    for places in (*harmed, [(old.path / name, 20) for name in COPIES]):
        old.restore(files)
        for path, offset in places:
            flip(path, offset)

        outcome = old.repair()
        old.pack()

        repaired = old.state()
        assert (old.read(), outcome.gaps, outcome.lost_state) == (seqs, [], False), places
        assert (repaired.controls, repaired.holes) == (state.controls, state.holes), places


# Beside a running writer


class BusyDisk(QuickDisk):
    """Lets the writer work just before one of a command's looks at the directory."""

    def __init__(self, path, looks, work):
        super().__init__(path)
        self.looks_left, self._work = looks, work

    def _look(self):
        self.looks_left -= 1
        if self.looks_left == -1:
            self._work()

    def open(self, name, mode="read"):
        self._look()
        return super().open(name, mode)

    def list(self, folder):
        self._look()
        return super().list(folder)


def roll_pack_and_merge(store, journal):
    journal.append(1 << 41, [entry(journal.state.head + 1)])
    journal.confirm()
    store.uptime_s += 10**6
    journal.maintain()
    store.uptime_s += 10**8
    while pack_once(store.disk, journal):
        pass


def pack_one(store, journal):
    assert pack_once(store.disk, journal, most_files=1)


def pack_two_and_trim_one(store, journal):
    for _ in range(2):
        pack_once(store.disk, journal, most_files=1)
    journal.remove_oldest(1)


def trim_one_and_pack_one(store, journal):
    journal.remove_oldest(1)
    pack_one(store, journal)


@pytest.mark.parametrize(
    "work", [roll_pack_and_merge, pack_one, pack_two_and_trim_one, trim_one_and_pack_one]
)
@pytest.mark.parametrize("origin", ["store", "old"])
def test_backup_opens_whole_and_verify_passes_whenever_the_writer_comes_by(
    request, tmp_path, origin, work
):
    store = request.getfixturevalue(origin)
    store.seal()
    files, seqs, controls = store.files(), store.read(), store.state().controls

    def meanwhile(command):
        """Yields its result, for each moment at which the work can come."""
        for looks in count():
            store.restore(files)
            with closing(store.open()) as journal:
                disk = BusyDisk(store.path, looks, lambda: work(store, journal))
                result = command(disk, journal.end)
            if disk.looks_left >= 0:
                return
            yield result

    def back_up(disk, end):
        copy = Store(tmp_path / "copy")
        copy_journal(disk, copy.disk, end, unheeded)
        return copy

    for findings in meanwhile(lambda disk, end: verify(disk, end, unheeded)):
        assert findings.faults == []
    for copy in meanwhile(back_up):
        copied = copy.read()
        assert copied in (seqs, store.read()) and not copy.faults()
        assert copy.state().controls == controls and copy.audit == []
        with closing(copy.open()) as journal:
            journal.retention.trim(before_ms=1 << 62)
            assert journal.removed.held == journal.state.held
        shutil.rmtree(copy.path)


def test_backup_of_a_damaged_pack_fails_and_what_it_left_does_not_start(store, tmp_path):
    flip(pack := store.packs()[1], (offset := run_offsets(pack)[1]) + 50)
    copy = Store(tmp_path / "copy")
    with closing(store.open()) as journal:
        end = journal.end
    with pytest.raises(JournalCorruptError, match=f"{pack} at offset {offset}:"):
        copy_journal(store.disk, copy.disk, end, unheeded)
    with pytest.raises(JournalCorruptError):
        copy.open()


# The index


def test_flipped_byte_anywhere_in_the_index_hides_no_event(store):
    finish(update_index(store.replay()))
    (sheet,) = store.path.glob("index/*")
    whole = sheet.read_bytes()

    def by_subject(replay, seq):
        return found(replay, 0, 6 * RUN, Search.of([Filter("c", (), f"s{seq}")]))

    assert [by_subject(store.replay(), seq) for seq in SEQS[:6]] == [[seq] for seq in SEQS[:6]]
    for offset in range(len(whole)):
        flip(sheet, offset)
        replay = store.replay()
        assert all(seq in by_subject(replay, seq) for seq in SEQS[:6])
        finish(update_index(replay))
        assert sheet.read_bytes() == whole
