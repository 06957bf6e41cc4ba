"""The history's index finds exactly the runs that have the keys, however its sheets lie."""

from random import Random

import pytest

from simulation.disk import SimulatedDisk
from tidelog.journal.history import index as module
from tidelog.journal.history.index import FOLDER, BadSheetError, Index, posting
from tidelog.journal.history.keys import UNKNOWN, filter_needs
from tidelog.model.filter import Filter
from tidelog.model.steps import finish

KEYS = [f"k{n}" for n in range(12)]


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(module, "_PAGE_POSTINGS", 8)


def filled(random, sheets=30):
    """Runs of ten events. Returns the disk, the index, and each run's keys by its first number."""
    disk, runs = SimulatedDisk(random), {}
    index = Index(disk, 0, lambda seq: 7)
    for _ in range(sheets):
        after = index.last
        last = after + 10 * random.randint(1, 8)
        new = {seq: set(random.sample(KEYS, 3)) for seq in range(after + 1, last, 10)}
        finish(index.add(after, last, 7, [posting(k, seq) for seq in new for k in new[seq]]))
        finish(index.merge())
        runs |= new
    return disk, index, runs


@pytest.mark.parametrize("seed", range(10))
def test_search_in_either_direction_agrees_with_looking_at_every_run(seed):
    random = Random(seed)
    disk, index, runs = filled(random)
    index.set_floor(floor := 10 * random.randrange(index.last // 10))
    finish(index.merge())
    assert len(disk.list(FOLDER)) < 8
    for searched in (index, Index(disk, floor, lambda seq: 7)):
        assert searched.last == max(runs) + 9
        for _ in range(100):
            needs = [
                set(random.sample(KEYS, random.randint(1, 2))) for _ in range(random.randint(1, 3))
            ]
            seq = random.randint(floor + 1, searched.last)
            hits = [at for at, keys in runs.items() if at > floor and all(keys & n for n in needs)]
            assert finish(searched.find(needs, seq, 1)) == min(
                (h for h in hits if h >= seq), default=None
            )
            before = finish(searched.find(needs, seq, -1)) or 0
            assert max(before, floor) == max((h for h in hits if h <= seq), default=floor)


def test_run_that_could_not_be_read_is_found_by_every_search():
    index = Index(SimulatedDisk(Random(0)), 0, lambda seq: 7)
    finish(index.add(0, 30, 7, [posting("a", 1), posting(UNKNOWN, 11), posting("a", 21)]))
    assert [finish(index.find([{key}], 2, 1)) for key in "ab"] == [11, 11]


def test_index_of_another_history_is_not_believed():
    disk, _, _ = filled(Random(0))
    assert Index(disk, 0, lambda seq: 8).last == 0 and disk.list(FOLDER) == []


def test_damaged_page_shrinks_the_index_and_gives_no_answer():
    disk, index, _ = filled(Random(0))
    disk.files[f"{FOLDER}/{disk.list(FOLDER)[0]}"].cache[10] ^= 1
    index = Index(disk, 0, lambda seq: 7)
    with pytest.raises(BadSheetError):
        for key in KEYS:
            finish(index.find([{key}], 1, 1))
    assert (index.last, index.has_shrunk) == (0, True)


def test_pattern_is_looked_up_by_its_words_before_the_star():
    assert filter_needs([Filter("site.7.*", ("order.pl*", "refund"), "alice")]) == [
        {"salice"},
        {"Torder", "trefund"},
        {"Csite.7"},
    ]
    assert filter_needs([Filter("site*", ("order.*", "*.placed"))]) == []
