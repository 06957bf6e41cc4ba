"""Reading several channels and stretches of time, and what `tidelog read` prints."""

import csv
import io
import json
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta
from enum import Enum
from itertools import islice

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from jsonschema import FormatChecker

from support import json_lines, noise, only_error, tidelog, wait_for
from support.services import serving
from tidelog.client import (
    ConflictError,
    Event,
    ForbiddenError,
    InvalidConfigError,
    InvalidCursorError,
    InvalidEventError,
    NodeUnavailableError,
    UnsupportedError,
    connect,
)
from tidelog.model.cloudevents import to_json
from tidelog.tools.reading.printers import DataPrinter, TablePrinter


def read(node, *arguments, **options):
    return tidelog("read", *arguments, "--dir", node.dir, **options)


def rows(result):
    return list(csv.DictReader(io.StringIO(result.stdout.decode(), newline="")))


# Several channels


def test_several_channels_are_read_in_order_live_and_from_packs(start):
    node = start(segment_size="16KiB", cache_size="1KiB")
    wanted, names = ["orders", "logs.*", "logs.a"], ("orders", "orders2", "logs.a", "other")
    live = node.bus.subscribe(wanted, consumer="all")
    for n in range(400):
        node.bus.publish(names[n % 4], [n, noise(100, n).hex()])
    expected = list(range(0, 400, 2))
    assert node.bus.consumers()[0]["lag"] == 200
    wait_for(lambda: list((node.dir / "journal").glob("*.pack")), 60)
    assert [n for n, _ in node.data(wanted)] == expected
    assert [n for n, _ in node.data("logs.a, orders", last=3)] == expected[-3:]
    assert [event.data[0] for event in islice(live, 200)] == expected
    assert len(read(node, "orders,logs.*").stdout.splitlines()) == 200

    node.bus.subscribe(wanted[::-1], consumer="all")
    with pytest.raises(ConflictError):
        node.bus.subscribe("orders", consumer="all")
    for bad in ([], ["orders", "a b"], "orders,", [str(n) for n in range(257)]):
        with pytest.raises(InvalidEventError):
            node.data(bad)


def test_channels_may_be_an_enums_members_and_must_be_text(shared, channel):
    names = Enum("Names", {"ORDERS": channel}, type=str)
    shared.bus.publish(channel, 1)
    assert shared.data([names.ORDERS]) == [1]
    for bad in channel.encode(), [None], None:
        with pytest.raises(InvalidEventError, match="not a channel name"):
            shared.data(bad)


def test_commit_of_the_oldest_says_how_to_move_a_consumer_back(shared, channel):
    with pytest.raises(InvalidCursorError, match="consumer reset"):
        shared.bus.subscribe(channel, consumer="rewound").commit("0")


def test_waiting_poll_of_several_channels_is_woken_by_each(shared, channel):
    names = f"{channel}.a", f"{channel}.b"
    follower = shared.bus.subscribe(names)
    for name in names:
        with ThreadPoolExecutor(1) as pool:
            page = pool.submit(follower.poll, 1, 60)
            wait_for(lambda: shared.bus.status()["waits"])
            shared.bus.publish(name)
            assert page.result().events[0].channel == name


def test_consumer_of_several_channels_spares_each(start):
    node = start()
    node.bus.subscribe(["a", "b"], consumer="app")
    said = tidelog("channel", "set", "b", "--until-consumer", "app", "--dir", node.dir).stderr
    node.bus.publish("b", 1)
    assert "warning" not in said
    assert node.channel("b")["waiting"] == 1


def test_remote_client_needs_a_grant_for_each_channel(start, tmp_path):
    node, other = start(listen=True), start("other")
    node.process.add_client("other", other.key, read=["a", "b"])
    for name in "abc":
        node.bus.publish(name, name)
    with connect(f"tidelog://{node.address}/{node.key}", dir=other.dir) as remote:
        assert [event.data for event in remote.read(["a", "b"])] == ["a", "b"]
        with pytest.raises(ForbiddenError, match="read c"):
            list(remote.read(["a", "c"]))


def test_release_1_says_that_it_cannot_read_several_channels(start, release1):
    with pytest.raises(UnsupportedError):
        start(release=release1).data(["a", "b"])


# Times


def moment():
    """One that no event arrives in the same millisecond as."""
    now = datetime.now(UTC) + timedelta(milliseconds=2)
    wait_for(lambda: datetime.now(UTC) > now + timedelta(milliseconds=2))
    return now


def test_read_ends_at_an_arrival(shared, channel):
    moments, cursors = [], []
    for n in range(3):
        moments.append(moment())
        cursors.append(shared.bus.publish(channel, n, time="2001-01-01T00:00:00Z").cursor)
    assert [shared.data(channel, until=own) for own in moments] == [[], [0], [0, 1]]
    assert shared.data(channel, since=moments[1], until=moments[2]) == [1]
    assert shared.data(channel, after=cursors[2], until=moments[1]) == []
    assert shared.data(channel, until="2999-01-01") == [0, 1, 2]
    assert read(shared, channel, "--until", moments[1].isoformat(), "--data").stdout == "0\n"
    for bad in {"since": "1d", "until": "7d"}, {"until": "1d", "last": 1}, {"clock": "wall"}:
        with pytest.raises(InvalidConfigError):
            shared.bus.read(channel, **bad)


def test_read_by_the_events_own_times_whatever_order_they_came_in(shared, channel):
    times = "2026-03-09T00:00:00Z", "2026-03-02t08:00:00+09:00", "2016-12-31T23:59:60Z", None
    times += ("2026-03-02T00:00:00.123456789Z", "2026-03-02T00:00:00Z")
    shared.bus.publish_many(channel, [Event(n, time=time) for n, time in enumerate(times)])
    week = {"since": "2026-03-02T00:00:00Z", "until": "2026-03-09T00:00:00Z", "clock": "event"}
    assert shared.data(channel, **week) == [4, 5]
    assert shared.data(channel, until=date(2020, 1, 1), clock="event") == [2]
    assert read(shared, channel, "--since", "1h", "--clock", "event", "--data").stdout == "3\n"


# Formats


def test_csv_has_a_column_for_each_key_and_no_text_becomes_a_formula(shared, channel):
    risky = ["=1+1", "+49 30", "-x", "@SUM(A1)", "\t=1", " =1", "\0=1"]
    sent = [
        *(Event({"note": text, "n": -4.5}, subject=text) for text in risky),
        Event({"=key": 'a,"b"\né', "n": 12345678901234567890, "type": [1], "none": None}),
        Event(-7, extensions={"offset": -1}),
        Event(b"\xfb"),
    ]
    shared.bus.publish_many(channel, sent)
    *texts, wide, scalar, binary = rows(read(shared, channel, "--format", "csv", text=False))
    assert [(row["note"], row["subject"], row["n"]) for row in texts] == [
        (f"'{text}", f"'{text}", "-4.5") for text in risky
    ]
    expected = {"'=key": 'a,"b"\né', "n": "12345678901234567890", "data.type": "[1]", "none": ""}
    assert (expected | {"type": "event", "note": ""}).items() <= wide.items()
    assert (scalar["data"], scalar["offset"], binary["data_base64"]) == ("-7", "-1", "'+w==")


def test_csv_gives_no_formula_to_a_spreadsheet_that_splits_at_more_than_commas(shared, channel):
    shared.bus.publish(channel, {"a": "x;=1+1", "b": "x\t=1+1", "n": 1})
    assert read(shared, channel, "--format", "csv").stdout.endswith(',"x;=1+1","x\t=1+1",1\n')


def stored(data):
    return Event(data, time="2026-03-01T09:00:00Z", channel="c")


@pytest.mark.parametrize("printer", [DataPrinter, TablePrinter])
def test_event_that_came_before_a_failure_is_printed(printer, capsys):
    def events():
        yield stored("first")
        raise NodeUnavailableError("gone")

    with pytest.raises(NodeUnavailableError):
        printer().print_all(events())
    assert '"first"' in capsys.readouterr().out


def test_table_holds_few_large_events_back(capsys):
    def events():
        yield from [stored("x" * 300_000)] * 10
        assert capsys.readouterr().out

    TablePrinter().print_all(events())


def test_csv_for_a_consumer_is_committed_only_once_it_is_printed(shared, channel):
    shared.bus.publish_many(channel, [Event({"n": 1}), Event({str(n): 0 for n in range(20_000)})])
    flags = channel, "--format", "csv", "--consumer", "sheet"
    assert "columns" in only_error(read(shared, *flags, status=1))
    assert [row["n"] for row in rows(read(shared, *flags, "--limit", "1", text=False))] == ["1"]
    assert len(read(shared, channel, "--consumer", "sheet").stdout.splitlines()) == 1
    assert "--timeout" in read(shared, channel, "--format", "csv", "-f", status=2).stderr


def test_table_lines_up_and_shows_no_control_character(shared, channel):
    sent = [Event({"a": 1}, subject="\x1b[2J", time="2026-03-01T09:00:00.5+09:00"), Event(b"abc")]
    shared.bus.publish_many(channel, sent)
    heading, first, second = read(shared, channel, "--format", "table").stdout.splitlines()
    assert first.split() == ["2026-03-01T09:00:00+09:00", channel, "event", r"\x1b[2J", '{"a":1}']
    assert first.index("{") == second.index("(3 bytes)")
    assert heading.split() == ["time", "channel", "type", "subject", "data"]


def test_mistyped_channel_gets_a_note_and_one_image_comes_out_whole(start):
    node, image = start(), noise(1000)
    node.bus.publish("orders", image)
    for channels in ("ordrs", "orders,ordrs"):
        assert read(node, channels).stderr.endswith("no event on ordrs. Did you mean orders?\n")
    assert read(node, "orders", "--type", "other").stderr == ""
    for flags in (), ("-f", "--limit", "1"):
        assert read(node, "orders", "--data", *flags, text=False).stdout == image
    node.bus.publish("orders", b"second")
    assert read(node, "orders", "--data", text=False).stdout == image + b"\nsecond\n"


# CloudEvents


def check_valid(event):
    """By the formats in the specification's JSON Schema, and by its type system."""
    formats = {"source": "uri-reference", "dataschema": "uri", "time": "date-time"}
    checker = FormatChecker(formats.values())
    for name, value in event.items():
        if name in formats:
            assert isinstance(value, str) and value
            checker.check(value, formats[name])
        if isinstance(value, str) and name != "data":
            assert not re.search("[\0-\x1f\x7f-\x9f\ufdd0-\ufdef]", value)
            assert all(ord(letter) & 0xFFFE != 0xFFFE for letter in value)
        elif name != "data":
            assert isinstance(value, int) and -(2**31) <= value < 2**31
    assert re.match(r"[\w.+-]+/[\w.+-]+", event.get("datacontenttype", "a/b"))


def test_what_the_specification_forbids_is_kept_as_given_and_leaves_valid(start):
    node = start(name="Anna's laptop", dir=None)
    extensions = {"ratio": 1.5, "at": 1700000000000, "dataschema": "x y", "small": 7, "on": True}
    node.bus.publish("c", 1)
    node.bus.publish("c", 2, source="my app", subject="a\nb", extensions=extensions)
    node.bus.publish("c", 3, source="https://a.example/%20?b#c", datacontenttype="json")
    kept = list(node.bus.read("c"))[1]
    assert (kept.source, kept.subject, kept.extensions) == ("my app", "a\nb", extensions)

    printed = json_lines(read(node, "c").stdout)
    with serving(node) as web:
        assert web.get("/channels/c")[1]["events"] == printed
    handled = tidelog("work", "c", "--consumer", "w", "--drain", "--dir", node.dir, "--", "cat")
    assert sorted(json_lines(handled.stdout), key=lambda own: own["data"]) == printed
    for event in printed:
        check_valid(event)
    sources = "Anna's%20laptop", "my%20app", "https://a.example/%20?b#c"
    assert tuple(event["source"] for event in printed) == sources
    expected = {"ratio": "1.5", "at": "1700000000000", "small": 7, "on": True, "subject": "a%0Ab"}
    assert expected.items() <= printed[1].items()


TEXT = st.text(st.sampled_from("ab1:/?#[]@%. é\n\uffff+"), min_size=1) | st.text(min_size=1)


@given(TEXT, TEXT, st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT)
@example("//a:b/c", "a", "urn:a")
@example("1:a", "a", "http://[::1]:80/a")
@example("http://[:]", "a", "#")
def test_any_event_leaves_valid_and_a_valid_uri_is_untouched(source, text, value):
    extensions = {"dataschema": value, "other": value}
    event = Event(1, text, source, text, text, "2026-03-01T09:00:00Z", text, extensions, *"ccc")
    check_valid(printed := json.loads(to_json(event)))
    if FormatChecker().conforms(source, "uri-reference") and "\n" not in source:
        assert printed["source"] == source
