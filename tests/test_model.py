import fnmatch
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tidelog.actors.broker.dedup import IdWindow
from tidelog.model.cursor import Cursor, format_cursors
from tidelog.model.errors import InvalidConfigError
from tidelog.model.filter import matches
from tidelog.model.id_digests import make_digest
from tidelog.model.ranges import Inventory
from tidelog.model.settings import parse_settings
from tidelog.model.steps import finish
from tidelog.transport.directory.config import load_roster, load_settings
from tidelog.transport.directory.edits import add_party, make_peer
from tidelog.transport.directory.keys import format_key
from tidelog.transport.directory.layout import NodeDirectory

spans = st.lists(
    st.tuples(st.sampled_from("ab"), st.integers(1, 2), st.integers(1, 20), st.integers(1, 6)).map(
        lambda span: (*span[:3], span[2] + span[3])
    )
)


def inventory(spans):
    result = Inventory()
    for span in spans:
        result.add(*span)
    return result


def members(spans):
    return {(channel, origin, n) for channel, origin, low, high in spans for n in range(low, high)}


@given(spans, spans)
def test_inventory_behaves_as_a_set(ours, theirs):
    one, other = inventory(ours), inventory(theirs)
    assert (members(one), one.count()) == (members(ours), len(members(ours)))
    assert one.overlaps(other) == bool(members(ours) & members(theirs))
    difference = one.minus(other)
    assert members(difference) == members(ours) - members(theirs)
    one.subtract(other)
    assert one == difference == inventory((*member, member[2] + 1) for member in members(one))


@given(st.text("ab.*", max_size=8), st.text("ab.", max_size=8))
def test_star_matches_any_run_of_characters(pattern, text):
    assert matches(pattern, text) == fnmatch.fnmatchcase(text, pattern)


@given(st.integers(0, 10**14), st.integers(1, 10**14), st.integers(0, 2**64 - 1))
def test_cursors_round_trip_and_sort_as_text(seq, step, epoch):
    earlier, later = format_cursors(epoch, seq, [0, step])
    assert earlier < later
    assert (Cursor.parse(later), str(Cursor(seq, epoch))) == (Cursor(seq + step, epoch), earlier)


@given(st.integers(0, 10**14), st.integers(0, 300), st.integers(0, 600), st.integers(1, 2))
def test_cursors_of_a_range_are_those_of_its_numbers(seq, start, stop, step):
    offsets = range(start, stop, step)
    assert format_cursors(7, seq, offsets) == [str(Cursor(seq + at, 7)) for at in offsets]


@pytest.mark.parametrize("capacity", [0, 1, 7, 1000])
def test_id_window_holds_exactly_the_last_ids(capacity):
    window, prints = IdWindow(capacity), [os.urandom(24) for _ in range(2500)]
    for seq, fingerprint in enumerate(prints, 1):
        window.add(make_digest(fingerprint, seq))
    finish(window.file())
    expected = [seq if seq > 2500 - capacity else None for seq in range(1, 2501)]
    assert [window.find(fingerprint[:16]) for fingerprint in prints] == expected


def test_id_window_that_was_loaded_newest_first_forgets_the_oldest_first():
    window, prints = IdWindow(3000), [os.urandom(24) for _ in range(4000)]
    digests = [make_digest(fingerprint, seq) for seq, fingerprint in enumerate(prints, 1)]
    for page in (digests[1700:3000], digests[:1700]):
        finish(window.add_older(b"".join(page)))
    window.add(b"".join(digests[3000:]))
    finish(window.file())
    expected = [seq if seq > 1000 else None for seq in range(1, 4001)]
    assert [window.find(fingerprint[:16]) for fingerprint in prints] == expected


def test_durations_and_sizes():
    given = {"write_timeout": "500ms", "retention_age": "7d", "cache_age": 3, "queue_size": "1GB"}
    assert list(parse_settings(given | {"cache_size": "64MiB"}, "").values()) == [
        *(0.5, 604_800, 3, 10**9, 2**26)
    ]


@pytest.mark.parametrize(
    "setting",
    [
        {"write_timeout": 0},
        {"write_timeout": "-1s"},
        {"write_timeout": True},
        {"segment_size": "10 parsecs"},
        {"max_batch_size": "1GB"},
        {"dedup_ids": 1.5},
        {"listen": "7400"},
        {"listen": "localhost:70000"},
        {"catalog": "closed"},
        {"name": ""},
    ],
    ids=str,
)
def test_bad_setting_is_named(setting):
    with pytest.raises(InvalidConfigError, match=f"^{next(iter(setting))}"):
        parse_settings(setting, "")


def test_flag_beats_variable_beats_file(tmp_path, monkeypatch):
    (tmp_path / "tidelog.toml").write_text('name = "file"\ncache_age = "1s"\nsegment_age = "1s"')
    monkeypatch.setenv("TIDELOG_CACHE_AGE", "2s")
    monkeypatch.setenv("TIDELOG_SEGMENT_AGE", "2s")
    settings = load_settings(NodeDirectory(tmp_path), {"segment_age": "3s"})
    assert (settings.name, settings.cache_age, settings.segment_age) == ("file", 2, 3)


def test_adding_a_peer_keeps_comments_and_replaces_its_name(tmp_path):
    directory = NodeDirectory(tmp_path)
    directory.config_file.write_text('# Mine.\nwrite_timeout = "1s"  # The card is slow.\n')
    add_party(directory, make_peer("hub.1", format_key(bytes(32)), None, [], [], []))
    peer = make_peer("hub.1", format_key(b"k" * 32), "example.invalid:1", ["a"], ["b.*"], [])
    add_party(directory, peer)
    assert load_roster(directory).peers == (peer,)
    assert (peer.send, peer.receive) == (("a", "b.*"), ("a",))
    assert directory.config_file.read_text().startswith('# Mine.\nwrite_timeout = "1s"  # The card')
