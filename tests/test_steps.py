"""Work that is done in steps or in pages gives what doing it all at once would."""

import json
from fnmatch import fnmatchcase
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.broker_script import entry, publish
from tidelog.actors.broker.dedup import IdWindow
from tidelog.actors.broker.expectation import note_last_seqs
from tidelog.actors.reader.counting import count_events
from tidelog.actors.turns import Turns
from tidelog.model.batch import Control, Gap, Holes
from tidelog.model.columns import Selector
from tidelog.model.errors import InvalidEventError, JournalCorruptError
from tidelog.model.event import Event
from tidelog.model.filter import Filter
from tidelog.model.id_digests import make_digest
from tidelog.model.nesting import check_depth, has_more_items
from tidelog.model.paging import EventPager, fill
from tidelog.model.ranges import Inventory
from tidelog.model.state import JournalState
from tidelog.model.steps import STEP_BYTES, finish
from tidelog.transport.messages.internal.reader import CountEvents

channels, types = st.sampled_from(["a", "ab", "b"]), st.sampled_from(["x", "xy", "y"])
subjects = st.sampled_from([None, "s", "t"])
filters = st.builds(
    Filter,
    channels | st.sampled_from(["*", "a*"]),
    st.lists(types | st.sampled_from(["x*", "*y"]), max_size=2).map(tuple),
    subjects,
)
batches = st.tuples(
    channels,
    st.lists(st.tuples(types, subjects, st.booleans()), min_size=1, max_size=4),
    st.sampled_from([1, 1, 70]),
)


def journal_of(drawn):
    """Entries, and the (seq, channel, type, subject) of each event that they deliver."""
    entries, visible, seq = [], [], 1
    for channel, kinds, times in drawn:
        kinds = kinds * times
        events = [Event(seq + n, type=kind[0], subject=kind[1]) for n, kind in enumerate(kinds)]
        entries.append(entry(seq, publish("t", *events, channel=channel)))
        entries[-1].hidden = tuple(n for n, kind in enumerate(kinds) if kind[2] and n % 2)
        visible += [
            (event.data, channel, event.type, event.subject)
            for n, event in enumerate(events)
            if n not in entries[-1].hidden
        ]
        seq += len(events)
    return entries, visible


def selected(visible, filter, after):
    return [
        seq
        for seq, channel, type, subject in visible
        if seq > after
        and fnmatchcase(channel, filter.channel)
        and any(fnmatchcase(type, pattern) for pattern in filter.types or "*")
        and filter.subject in (None, subject)
    ]


journals = st.lists(batches, min_size=1, max_size=5).map(journal_of)
readers = st.lists(st.tuples(filters, st.integers(0, 12) | st.integers(0, 300)), min_size=1)


@given(journals, readers)
def test_readers_that_share_decoded_batches_each_get_their_own_events(journal, readers):
    (entries, visible), selector = journal, Selector()
    for filter, after in readers:
        pager = EventPager(filter, after, 10_000, selector)
        assert finish(fill(pager, [entry for entry in entries if entry.last > after]))
        events = [event for part in pager.items for event in part.events(parse=True)]
        assert [event.data for event in events] == selected(visible, filter, after)
        assert all(int(event.cursor[1:16]) == event.data for event in events)


@given(journals, readers, st.integers(0, 8))
def test_one_pass_counts_for_every_reader_that_is_past_any_damage(journal, readers, damaged):
    entries, visible = journal

    def forward(after, until, search):
        for number, stored in enumerate(entries):
            if stored.last > after:
                if number == damaged:
                    raise JournalCorruptError("damaged")
                yield [stored]

    query = CountEvents(readers, entries[-1].last)
    counts = finish(count_events(SimpleNamespace(forward=forward), query)).counts
    for (filter, after), count in zip(readers, counts, strict=True):
        if damaged < len(entries) and after < entries[damaged].last:
            assert count.code == "journal_corrupt"
        else:
            assert count == len(selected(visible, filter, after))


@given(batches)
def test_last_event_of_each_subject_leaves_out_hidden_ones(batch):
    (stored,), visible = journal_of([batch])
    expected = {subject: seq for seq, _, _, subject in visible} | {None: visible[-1][0]}
    note_last_seqs(stored, latest := {})
    assert latest == {stored.batch.channel: expected}


def test_state_is_the_same_after_crossing_in_pages_of_bounded_size():
    state, holes, copy = JournalState(), Inventory(), JournalState()
    for n in range(2500):
        stored = entry(n + 1, publish("t", channel=f"c{n % 1200}"), first=1)
        stored.epoch = stored.batch.origin_id = n + 1
        state.apply(stored)
        state.apply(Control("table", str(n), bytes(200)))
        holes.add("c", 1, 2 * n + 1, 2 * n + 2)
    state.apply(Holes(holes))
    state.apply(Gap(2501, 2600, 1))
    for page in state.pages():
        assert max(len(page.epochs), len(page.channels), len([*page.held, *page.holes])) <= 1000
        assert len(page.controls.get("table", ())) * 200 <= STEP_BYTES
        copy.merge(page)
    assert copy == state


def test_ids_loaded_from_the_newest_back_are_forgotten_from_the_oldest_on():
    prints = [(n * 0x9E3779B97F4A7C15**3 % 256**24).to_bytes(24, "little") for n in range(4000)]
    digests = [make_digest(print, seq) for seq, print in enumerate(prints, 1)]
    window = IdWindow(3000)
    finish(window.add_older(b"".join(digests[1500:3000])))
    finish(window.add_older(b"".join(digests[:1500])))
    window.add(b"".join(digests[3000:]))
    finish(window.file())
    assert list(map(window.find, prints[1:])) == [None] * 999 + list(range(1001, 4001))


@pytest.mark.parametrize("padding", range(15_990, 16_003))
def test_depth_is_measured_across_steps_and_outside_strings(padding):
    def nested(depth):
        text = json.dumps(["[" * padding, "[" * 300, "deep"])
        return text.replace('"deep"', "[" * (depth - 1) + "]" * (depth - 1)).encode()

    finish(check_depth(nested(200)))
    with pytest.raises(InvalidEventError):
        finish(check_depth(nested(201)))


@pytest.mark.parametrize("item", ["1", '"a,b"', '[1,{"a":"],[","b":2}]', '"\\\\"'])
def test_items_of_an_array_are_counted_without_those_inside_them(item):
    text = f"[{','.join([item] * 20_000)}]".encode()
    assert [finish(has_more_items(text, most)) for most in (19_999, 20_000)] == [True, False]


def test_askers_take_turns_however_much_each_has_asked():
    turns = Turns()
    for n in range(1000):
        turns.add("crowd", n)
    turns.add("one", "its")
    assert [turns.take() for _ in range(4)] == [0, "its", 1, 2]
