"""A hard file gets a flag, and its error names that flag."""

import gzip
import json
import subprocess
import time
from datetime import datetime

import pytest
from test_importing import PEOPLE, TABLE, data, events, ids, lines, refusal

from support import TIDELOG, only_error, tidelog, wait_for
from tidelog.client import InvalidConfigError, InvalidEventError, TooLargeError
from tidelog.model.limits import MIB
from tidelog.tools.importing import Options, import_file

INFLUX = "#group,false,true\n#datatype,long,double\n#default,,\n,table,_value\n,0,4.5\n"


def times(*texts, **options):
    content = lines(*({"at": text} for text in texts))
    return [event.time for event in events(content, time_field="at", **options)]


@pytest.fixture
def load(shared, channel, tmp_path):
    def load(content, name="rows", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return import_file(shared.bus, channel, str(tmp_path / name), Options(**options))

    return load


@pytest.mark.parametrize(
    "options",
    [
        {"encoding": "klingon"},
        {"encoding": "base64"},
        {"delimiter": ""},
        {"delimiter": "||"},
        {"delimiter": '"'},
        {"delimiter": ";", "format": "jsonl"},
        {"timezone": "Asia", "time_field": "at"},
        {"timezone": "Mars/Olympus", "time_field": "at"},
        {"timezone": "+9 hours", "time_field": "at"},
        {"timezone": "UTC"},
        {"format": "bytes", "id_field": "n"},
    ],
    ids=str,
)
def test_flag_that_cannot_be_followed_is_refused_by_name(options):
    with pytest.raises(InvalidConfigError, match=f"--{next(iter(options))}"):
        Options(**options)


# Text and tables


@pytest.mark.parametrize("encoding, name", [("cp1251", "Привет"), ("cp932", "こんにちは表示")])
def test_encoding_gives_the_events_and_ids_of_the_same_file_in_utf8(encoding, name):
    for text in f"n,name\n1,{name}\n", lines({"name": name}):
        assert "--encoding" in refusal(text.encode(encoding))
        assert events(text.encode(encoding), encoding=encoding, chunk=1) == events(text)


def test_named_encoding_is_outranked_only_by_a_byte_order_mark():
    assert data(TABLE.encode("utf-8-sig"), encoding="cp1251") == PEOPLE
    assert refusal(TABLE.encode("cp1252"), encoding="utf-8").startswith("line 2: byte 0xeb")


def test_stray_nul_does_not_make_a_file_utf16():
    for content in b"a\0,b\n1,2\n", b"ab\0c\n1,2\n3,4\n":
        assert "NUL byte" in refusal(content, "a.csv")


@pytest.mark.parametrize("flag, mark", [(":", ":"), (" ", " "), (r"\t", "\t"), (",", ",")])
def test_delimiter_is_the_one_that_is_named(flag, mark):
    assert data(f"a;b{mark}c\n1;2{mark}3\n", delimiter=flag) == [{"a;b": "1;2", "c": "3"}]


@pytest.mark.parametrize("chunk", [1, 20, 1000])
def test_comments_as_wide_as_the_table_are_refused_with_the_lines_to_skip(chunk):
    assert "--skip-rows 3" in refusal(INFLUX, chunk=chunk)
    assert "--skip-rows 1" in refusal("# made by a, b\n" + TABLE, chunk=chunk)
    assert data(INFLUX, skip_rows=3) == [{"column_1": "", "table": "0", "_value": "4.5"}]


def test_header_and_rows_may_start_with_a_hash():
    assert data("# x,y\n1,2\n") == [{"# x": "1", "y": "2"}]
    assert len(data("#id,n\na,b\nc,1\n")) == len(data("#tag,n\n#red,1\nblue,2\n")) == 2
    assert len(data(INFLUX, skip_rows=0)) == 4


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("chunk", [1, 1000])
def test_skipped_lines_are_not_read_and_still_count(ending, chunk):
    above = (b'\xff "unclosed' + ending.encode()) * 150
    for text in TABLE, lines(*PEOPLE), json.dumps(PEOPLE):
        assert data(above + text.encode(), skip_rows=150, chunk=chunk) == PEOPLE
    assert refusal(above + b"1\n{\n", skip_rows=150, chunk=chunk).startswith("line 152:")
    assert data(above, skip_rows=999) == []


def test_row_names_as_r_writes_them_are_a_first_column():
    row = '"1","2026-03-01 09:00:00",4.5\n'
    expected = [{"column_1": "1", "at": "2026-03-01 09:00:00", "v": "4.5"}]
    assert data('"at","v"\n' + row) == data('"","at","v"\n' + row) == expected
    assert data('"a","b"\n"1",2,\n') == [{"a": "1", "b": "2"}]
    assert "number of cells" in refusal('"a","b"\n"1",2\n"2",3,5\n', "a.csv")


# Times


def test_order_of_day_and_month_is_the_one_that_is_named():
    table = "day,v\n10-03-2026,1\n13-03-2026,2\n"
    assert "--day-first or --month-first" in refusal(table, time_field="day")
    assert times("10-03-2026", "2026-03-10", day_first=True) == ["2026-03-10T00:00:00Z"] * 2
    assert times("03/10/2026", "03.10.2026", day_first=False) == ["2026-03-10T00:00:00Z"] * 2
    assert refusal(table, time_field="day", day_first=False).startswith("line 3: time '13-03")


def test_time_with_no_offset_is_utc_with_one_note(capsys):
    times("2026-03-01 09:00 UTC", "1772366400", "2026-03-01 09:00+01")
    assert not capsys.readouterr().err
    assert times(*["2026-03-01 09:00:00"] * 2) == ["2026-03-01T09:00:00Z"] * 2
    assert capsys.readouterr().err.count("--timezone") == 1


@pytest.mark.parametrize(
    "text, zone, expected",
    [
        ("2026-03-01 09:00:00", "Asia/Tokyo", "2026-03-01T09:00:00+09:00"),
        ("2026-07-01", "Europe/Berlin", "2026-07-01T00:00:00+02:00"),
        ("2026-03-01 09:00:00.120", "-03:30", "2026-03-01T09:00:00.120-03:30"),
        ("2026-03-01 09:00 UTC", "Asia/Tokyo", "2026-03-01T09:00:00Z"),
        ("2026-10-25 02:30 CET", "Europe/Berlin", "2026-10-25T02:30:00+01:00"),
    ],
)
def test_timezone_is_that_of_times_with_no_offset(text, zone, expected):
    assert times(text, timezone=zone) == [expected]


@pytest.mark.parametrize("text", ["2026-03-29 02:30", "2026-10-25 02:30", "2026-03-01 09:00 JST"])
def test_time_that_the_zone_has_twice_or_never_is_refused(text):
    assert "--timezone" in refusal(lines({"at": text}), time_field="at", timezone="Europe/Berlin")


def test_ttl_is_set_on_every_row_beside_its_own_extensions(load, shared, channel):
    envelope = {"specversion": "1.0", "id": channel, "source": "s", "type": "t", "turn": 2}
    before = time.time()
    load(lines(envelope, envelope), ttl=600)
    (event,) = shared.bus.read(channel)
    expiry = datetime.fromisoformat(event.extensions.pop("expirytime")).timestamp()
    assert before + 599 < expiry <= time.time() + 600 and event.extensions == {"turn": 2}


# Bytes


def test_bytes_are_one_event_just_as_they_are(load, shared, channel):
    packed = gzip.compress(b"1\n2\n")
    counts = [load(content, format="bytes").published for content in (packed, packed, b"")]
    assert counts == [1, 0, 1] and shared.data(channel) == [packed, b""]


def test_endless_bytes_are_refused(shared, channel):
    with pytest.raises(TooLargeError, match="over 64 MiB"):
        import_file(shared.bus, channel, "/dev/zero", Options(format="bytes"))


# Rejects


def test_rejects_of_a_table_can_be_mended_and_imported(load, shared, channel, tmp_path, capsys):
    bad = [b"2\n", b'"3\n3",soon\n', b'"4"x,\n', b"\xff,\n"]
    table = b"n,at\n" + "é,\n".encode() + b"".join(bad) + b"6,\n"
    for published in 2, 0:
        summary = load(table, "a.csv", time_field="at", rejects=str(tmp_path / "bad"))
        assert (summary.published, summary.rejected) == (published, 4)
        assert (tmp_path / "bad").read_bytes() == b"n,at\n" + b"".join(bad)
    assert [row["n"] for row in shared.data(channel)] == ["é", "6"]
    assert "line 4 is rejected: time 'soon'" in capsys.readouterr().err


def test_flag_that_lets_rejected_rows_in_adds_only_those(load, shared, channel, tmp_path):
    table = "day,v\n10-03-2026,1\n13-03-2026,2\n"
    assert load(table, time_field="day", rejects=str(tmp_path / "bad")).rejected == 1
    assert load(table, time_field="day", day_first=True).duplicates == 1
    assert sorted(event.id for event in shared.bus.read(channel)) == sorted(ids(table, "rows"))


def test_rows_that_the_node_refuses_are_rejected_too(load, shared, channel, tmp_path):
    rows = [{"n": n, "who": "x" * (5000 if n in (0, 499, 700, 701) else 1)} for n in range(1200)]
    content = lines(*rows, "x" * MIB) + "{\n"
    summary = load(content, subject_field="who", rejects=str(tmp_path / "bad"))
    assert (summary.published, summary.rejected) == (1196, 6)
    assert shared.data(channel) == [row for row in rows if row["who"] == "x"]
    assert len((tmp_path / "bad").read_text().splitlines()) == 6


def test_stream_goes_on_past_bad_rows_and_keeps_earlier_rejects(shared, channel, tmp_path):
    command = "publish", channel, "--file", "-", "--dir", shared.dir
    text = '{"t":1}\n{"t":NaN}\n{"t":3}\n'
    assert "--rejects" in only_error(tidelog(*command, input=text, status=1))
    (bad := tmp_path / "bad").write_text("earlier\n")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([TIDELOG, *command, "--rejects", bad], **pipes) as importer:
        importer.stdin.write(('{"t":NaN}\n' + text).encode())
        importer.stdin.flush()
        wait_for(lambda: shared.data(channel) == [{"t": 1}, {"t": 1}, {"t": 3}])
        assert bad.read_text() == 'earlier\n{"t":NaN}\n{"t":NaN}\n'
        assert json.loads(importer.communicate()[0])["rejected"] == 2


@pytest.mark.parametrize("content", ['a,b\n1,2\n3,"4\n5,6\n', "[1,\n{oops},\n3]"])
def test_row_with_no_known_end_stops_the_import_even_so(load, tmp_path, content):
    with pytest.raises(InvalidEventError, match="1 event was stored"):
        load(content, rejects=str(tmp_path / "bad"))


def test_rejects_never_replace_the_file_that_is_imported(load, tmp_path):
    with pytest.raises(InvalidConfigError, match="Name another"):
        load("1\n{\n", rejects=str(tmp_path / "rows"))
    assert (tmp_path / "rows").read_text() == "1\n{\n"


def test_row_that_cannot_be_written_to_the_rejects_stops_the_import(load, shared, channel):
    with pytest.raises(InvalidConfigError, match=r"^line 2: --rejects cannot .* 1 event was"):
        load("1\n{\n3\n", rejects="/dev/full")
    assert shared.data(channel) == [1]
