"""The reader's answers are the same whenever packing and merging come by in the middle of one."""

import errno
import itertools
from random import Random

import pytest

from simulation.disk import SimulatedDisk, SimulatedFile, failure
from support.broker_script import entry, publish
from tidelog.actors.reader.latest import Latest
from tidelog.actors.reader.queries import answer
from tidelog.journal.clock import Uptime
from tidelog.journal.history.indexing import update_index
from tidelog.journal.history.packing import UnpackableError, pack
from tidelog.journal.journal import Journal
from tidelog.journal.replay import FloorMovedError, Replay
from tidelog.model.columns import Selector
from tidelog.model.dropped import Gone
from tidelog.model.event import Event
from tidelog.model.filter import Filter
from tidelog.model.id_digests import make_digest
from tidelog.model.paging import decode_slices
from tidelog.model.settings import Settings
from tidelog.model.steps import finish
from tidelog.transport.messages.internal.reader import (
    CountEvents,
    EventsRead,
    FindLast,
    LoadIds,
    ReadEvents,
)

EVENTS = 61
SOME = Filter("c", (), "1")
QUERIES = [
    ReadEvents(Filter("c"), 3, EVENTS, 1000),
    ReadEvents(Filter("*"), 3, 50, 1000, takes_tables=True),
    ReadEvents(SOME, 0, EVENTS, 1000, takes_tables=True),
    FindLast(SOME, 17, EVENTS),
    FindLast(Filter("*"), 45, 55),
    LoadIds(50, 58),
    CountEvents([(SOME, 7), (Filter("c"), 31)], EVENTS),
]


class Store:
    def __init__(self, with_drops=False):
        self.disk = SimulatedDisk(Random(0))
        settings, uptime = Settings(segment_size=1024), Uptime(bytes(16), lambda: 0.0)
        journal = self.journal = Journal(self.disk, settings, uptime, print)
        journal.settle()
        for seq in range(1, EVENTS + 1):
            stored = entry(seq, publish(f"t{seq}", Event(seq, subject=str(seq % 3))))
            stored.id_digests, stored.arrival_ms = make_digest(bytes([seq]) * 24, seq), seq
            journal.append(seq, [stored])
            journal.confirm()
            journal.maintain()
        self.replay = Replay(self.disk)
        self.replay.advance(journal.oldest_segment, journal.end)
        if with_drops:  # Every run then has a dropped event, and is expanded to leave that out.
            batch = stored.batch
            for seq in range(2, EVENTS, 3):
                self.replay.dropped.held.add(batch.channel, batch.origin_id, seq, seq + 1)
            self.replay.dropped.channels[batch.channel] = Gone(reach=EVENTS)

    def pack(self, size):
        """Makes one pack of every `size` files."""
        files = list(self.journal.files)
        for start in range(0, len(files), size):
            if size == 1 or len(files) - start > 1:
                finish(pack(self.disk, files[start : start + size], None))
                self.journal.swap(files[start : start + size], None)
        finish(update_index(self.replay))

    def answer(self, query, pauses=0, meanwhile=None):
        """None if it was done before that many pauses."""
        steps = answer(self.replay, selector := Selector(), Latest(self.replay, selector), query)
        if sum(1 for _ in itertools.islice(steps, pauses)) < pauses:
            return None
        if meanwhile:
            meanwhile()
        reply = finish(steps)
        if isinstance(reply, EventsRead):
            return [event for part in decode_slices(reply.slices) for event in part.events(True)]
        return reply


@pytest.mark.parametrize("with_drops", [False, True])
@pytest.mark.parametrize("is_packed", [False, pytest.param(True, marks=pytest.mark.soak)])
@pytest.mark.parametrize("query", QUERIES, ids=range(len(QUERIES)))
def test_answer_is_the_same_whenever_files_are_merged_under_it(query, is_packed, with_drops):
    expected = Store(with_drops).answer(query)
    for pauses in itertools.count():
        store = Store(with_drops)
        if is_packed:
            store.pack(1)
        got = store.answer(query, pauses, lambda store=store: store.pack(4))
        if got is None:
            break
        assert got == expected, pauses
    assert pauses > 3


def test_read_that_retention_overtakes_is_whole_or_says_so():
    query, outcomes = QUERIES[2], set()
    expected = Store().answer(query)
    for pauses in range(12):
        store = Store()
        store.pack(1)

        def trim(store=store):
            store.journal.retention.trim(45)
            store.replay.advance(store.journal.oldest_segment, store.journal.end)
            finish(update_index(store.replay))

        try:
            assert store.answer(query, pauses, trim) == expected
        except FloorMovedError:
            outcomes.add("said so")
    assert outcomes


@pytest.mark.parametrize("pauses", [1, 2])
def test_read_of_the_tail_is_whole_though_the_tail_is_sealed_under_it(pauses):
    store = Store()
    journal, last = store.journal, store.journal.files[-1].last_seq
    assert last < EVENTS

    def roll():
        for seq in range(EVENTS + 1, EVENTS + 20):
            journal.append(seq, [entry(seq, publish(f"t{seq}", Event(seq)))])
            journal.confirm()
            journal.maintain()
        store.replay.advance(journal.oldest_segment, journal.end)

    events = store.answer(ReadEvents(Filter("c"), last, EVENTS, 1000), pauses, roll)
    assert [event.data for event in events] == list(range(last + 1, EVENTS + 1))


def test_file_that_the_disk_cannot_read_is_named_so_that_packing_can_pass_it(monkeypatch):
    store = Store()
    bad, read = store.journal.files[1].name, SimulatedFile.read

    def failing(file, offset, size):
        if file.name == bad.path:
            raise failure(errno.EIO)
        return read(file, offset, size)

    monkeypatch.setattr(SimulatedFile, "read", failing)
    with pytest.raises(UnpackableError) as caught:
        finish(pack(store.disk, store.journal.files[:3], None))
    assert caught.value.name == bad
