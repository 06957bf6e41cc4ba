import csv
import gzip
import io
import json
import signal
import subprocess
import tracemalloc
from datetime import UTC, datetime

import pytest
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent
from hypothesis import given
from hypothesis import strategies as st

from support import TIDELOG, json_lines, only_error, tidelog, wait_for
from tidelog.client import InvalidEventError, OutcomeUnknownError, TooLargeError, connect
from tidelog.model.cloudevents import from_json
from tidelog.tools.importing import Options, import_file
from tidelog.tools.importing.events import read_events
from tidelog.tools.importing.rows import BadRowError, Rejects
from tidelog.tools.importing.times import TimeParser

ENVELOPE = {"specversion": "1.0", "id": "1", "source": "shop", "type": "sold"}
PEOPLE = [{"zip": "00123", "name": "Zoë"}, {"zip": "4", "name": "Lee, Al"}]
TABLE = 'zip,name\n00123,Zoë\n4,"Lee, Al"\n'


def events(content, name="file", chunk=1 << 16, **options):
    content = content.encode() if isinstance(content, str) else content
    chunks = (content[at : at + chunk] for at in range(0, len(content), chunk))
    return [event for _, event, _ in read_events(chunks, name, Options(**options), Rejects())]


def texts(*arguments, **options):
    return [bytes(event.data).decode() for event in events(*arguments, **options)]


def data(*arguments, **options):
    return list(map(json.loads, texts(*arguments, **options)))


def ids(*arguments, **options):
    return [event.id for event in events(*arguments, **options)]


def refusal(*arguments, **options):
    with pytest.raises(BadRowError) as caught:
        events(*arguments, **options)
    return f"line {caught.value.line}: {caught.value}"


def lines(*rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.fixture
def load(shared, channel, tmp_path):
    def load(content, name="rows.jsonl", **options):
        (tmp_path / name).write_text(content)
        summary = import_file(shared.bus, channel, str(tmp_path / name), Options(**options))
        return summary.published, summary.duplicates

    return load


# Formats

SAVINGS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "two gzips": lambda text: gzip.compress(text[:9].encode()) + gzip.compress(text[9:].encode()),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_file_gives_the_same_rows_however_it_is_saved_and_however_it_arrives(saving):
    for text in lines(*PEOPLE), lines(PEOPLE), json.dumps(PEOPLE, indent=2), TABLE:
        for chunk in 1, 7, 1000:
            assert data(SAVINGS[saving](text), chunk=chunk) == PEOPLE


def test_numbers_keep_their_spelling():
    row = '{"price":1.10,"n":' + "9" * 5000 + ',"e":1E+999}'
    assert texts(row) == texts(f"[{row}]") == texts(row.replace(",", ",\n  ")) == [row]
    assert texts(row.replace(",", ",\r  ")) == [row]


def test_lines_that_are_arrays_stay_whole():
    assert data("[1,2]\n[3]\n") == [[1, 2], [3]]
    assert data("[1,2]\n", "a.jsonl") == data("[1,2]\n", format="jsonl") == [[1, 2]]
    assert data("[1,2]\n") == data("[1]\n[2]\n", format="json") == [1, 2]


def test_empty_file_has_no_rows():
    assert data("") == data("\n") == data("[]") == data("a,b\n") == data("", "a.csv") == []


JSON = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)


@given(st.lists(JSON, max_size=4), st.integers(1, 20), st.booleans())
def test_array_may_be_cut_into_chunks_anywhere(rows, chunk, is_ascii):
    assert data(json.dumps(rows, ensure_ascii=is_ascii, indent=1), chunk=chunk) == rows


@pytest.mark.parametrize(
    "head, row, tail", [("[", '"{}",', "0]"), ("", '"{}"\n', ""), ("a,b\n", "1,{}\n", "")]
)
def test_memory_does_not_grow_with_the_file(head, row, tail):
    chunk = row.format("x" * 8000).encode() * 8
    chunks = iter([head.encode(), *[chunk] * 400, tail.encode()])
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_events(chunks, "file", Options(), Rejects())) >= 3200
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "table",
    [
        "zip;name\n00123;Zoë\n4;Lee, Al\n",
        "zip\tname\n00123\tZoë\n4\tLee, Al\n",
        "sep=|\nzip|name\n00123|Zoë\n4|Lee, Al\n",
        'zip, name\n00123, Zoë\n4, "Lee, Al"\n',
        "Customers\n\n" + TABLE,
        "Customers,\n,\n" + TABLE + ",\n",
        "Customers, March\nzip;name\n00123;Zoë\n4;Lee, Al\n",
        "# made by a, b, c\n" + TABLE,
        TABLE.replace("\n", ",\n"),
        TABLE.replace("\n4", "\nzip,name\n4"),
        TABLE.encode("cp1252"),
    ],
)
def test_table_is_read_as_spreadsheets_write_it(table):
    assert data(table, "a.csv") == PEOPLE


def test_table_may_leave_out_empty_last_cells_as_a_habit():
    assert [row["c"] for row in data("a,b,c\n1,2\n3,4,5\n6,7\n")] == ["", "5", ""]
    assert refusal("a,b,c\n1,2,3\n4,5\n").startswith("line 3: the number of cells is 2")


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("other", ",;\t|")
@pytest.mark.parametrize("cell_lines, count", [(2, 3), (2, 200), (70, 3)])
def test_lines_of_a_quoted_cell_are_not_taken_for_a_table(delimiter, other, cell_lines, count):
    cell = "\n".join([f"Flat 1{other} High St"] * cell_lines)
    rows = [{"id": str(n), "address": cell, "name": "Ann"} for n in range(count)]
    writer = csv.DictWriter(table := io.StringIO(), rows[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    assert data(table.getvalue(), "a.csv") == rows


def test_short_rows_count_for_their_delimiter():
    rows = data("id,tags,note\n1,a|b\n2,c|d,x\n3,e|f\n4,g|h,y\n", "a.csv")
    assert [row["tags"] for row in rows] == ["a|b", "c|d", "e|f", "g|h"]


def test_quote_that_may_have_swallowed_rows_of_tsv_is_pointed_out(capsys):
    assert len(data('id\ttext\n1\t"two\nlines"\n2\t"Best\n3\tok\n4\tit is 15"\n')) == 2
    assert capsys.readouterr().err.startswith("lines 4 to 6 are taken as one row")


def test_no_cell_is_lost():
    assert data('a,,a,\n1,2,"x\r\n""y""",4\n') == [
        {"a": "1", "column_2": "2", "a_3": 'x\r\n"y"', "column_4": "4"}
    ]
    assert data('a\tb\n"Hi" he said\t2\n') == [{"a": '"Hi" he said', "b": "2"}]
    assert data("a\n1\na\n", format="csv") == [{"a": "1"}, {"a": "a"}]


@pytest.mark.parametrize(
    "content, name, expected",
    [
        ("1\n\n{oops\n", "a", "line 3: not JSON"),
        ('{"a": NaN}\n', "a", "line 1: JSON has no NaN"),
        ('[\n{"a": 1},\n{"a":\n x}]', "a", "line 4: not JSON"),
        ("[1,\n2\n3]", "a", "line 3: not JSON: '3' follows where , or ] should be"),
        ("[1,\n2,\n]", "a", "line 3: not JSON: trailing comma"),
        ('[\n{"a":\n-Infinity}]', "a", "line 3: JSON has no Infinity"),
        ('[\n"open,\n2]', "a", "line 2: not JSON: invalid character at '\\n2]'"),
        ('[1,\n{"a": ', "a", "line 2: not JSON: the file ends"),
        ("[" * 100_000, "a", "line 1: data is nested"),
        (b'1\n"Zo\xeb"\n', "a", "line 2: byte 0xeb is not UTF-8"),
        ("a,b\n1,Привет\n".encode("cp1251"), "a", "line 2: byte 0xcf is not UTF-8"),
        ("a,b\n1,é\n".encode() + b"2,\xe9\n", "a", "line 3: byte 0xe9 is not UTF-8"),
        ('a,b\n"1\n1",2\n3\n', "a.csv", "line 4: the number of cells is 1"),
        ("a,b\n1,2,3\n4,5,6\n", "a.csv", "line 2: the number of cells is 3"),
        ("name\nLee, Al\nZoë\n", "a.csv", "line 2: the number of cells is 2"),
        ('a,b\n1,2\n3,"4\n5,6\n', "a.csv", "line 3: a quote is unclosed"),
        (gzip.compress(b"1\n2\n", mtime=0)[:-4], "a", "line 3: the gzip data is damaged"),
        (b"PK\x03\x04 and so on", "a.csv", "line 1: the file is a zip archive"),
        ("hello\nworld\n", "a", "line 1: 'hello' starts neither JSON nor a table"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_file_is_refused_with_its_line_and_the_cause(content, name, expected):
    assert refusal(content, name).startswith(expected)


# Fields


def test_field_is_a_literal_key_before_it_is_a_path():
    rows = {"a.b": "key", "a": {"b": "path"}}, {"a": {"b": "path"}}, {"a": {"b": ""}}, {}, 1
    content = lines(*rows) + '{"a.b": 1.10}\n{"a.b": null}'
    subjects = [event.subject for event in events(content, subject_field="a.b")]
    assert subjects == ["key", "path", None, None, None, "1.10", None]


def test_type_option_stands_in_for_a_missing_type_field():
    content = lines({"kind": "a"}, {})
    assert [event.type for event in events(content, type_field="kind", type="b")] == ["a", "b"]
    assert refusal(content, type_field="kind").startswith("line 2: there is no field 'kind'")


def test_misspelt_column_is_refused_before_any_row():
    expected = "line 1: there is no field 'nam'. The row has: zip, name."
    assert refusal(TABLE, subject_field="nam") == expected


@pytest.mark.parametrize(
    "text, expected",
    [
        ("2026-03-01T12:00:00.120+01:00", "2026-03-01T12:00:00.120+01:00"),
        ("2026-03-01T12:00:00", "2026-03-01T12:00:00Z"),
        ("2026-03-01 12:00:00,5+01", "2026-03-01T12:00:00.5+01:00"),
        ("2026/3/1 9:05 UTC", "2026-03-01T09:05:00Z"),
        ("20260301", "2026-03-01T00:00:00Z"),
        ("20260301T120000Z", "2026-03-01T12:00:00Z"),
        ("01.03.2026 12:00", "2026-03-01T12:00:00Z"),
        ("3/25/2026 12:30 AM", "2026-03-25T00:30:00Z"),
        ("March 1st, 2026 at 3:04 pm", "2026-03-01T15:04:00Z"),
        ("Sun, 01 Mar 2026 12:00:00 GMT", "2026-03-01T12:00:00Z"),
        ("Sun Mar  1 12:00:00 +0530 2026", "2026-03-01T12:00:00+05:30"),
        ("01/Mar/2026:12:00:00 -0700", "2026-03-01T12:00:00-07:00"),
        ("2026-03-01 12:00 (UTC+09:00)", "2026-03-01T12:00:00+09:00"),
        ("Sun Mar 01 2026 12:00:00 GMT+0100 (Central European Time)", "2026-03-01T12:00:00+01:00"),
        ("1772366400", "2026-03-01T12:00:00Z"),
        ("1772366400.25", "2026-03-01T12:00:00.25Z"),
        ("1772366400250", "2026-03-01T12:00:00.25Z"),
        ("1772366400000000001", "2026-03-01T12:00:00.000000001Z"),
    ],
)
def test_time_is_read_in_common_spellings(text, expected):
    assert events(lines({"at": text}), time_field="at")[0].time == expected


@pytest.mark.parametrize(
    "text",
    [
        *("01/02/2026", "Wed. 03/04/2026", "25/12/26", "45000"),
        *("1 Mar 2026 12:00 CST", "2026-03-01 12:00:00 (CST)"),
    ],
)
def test_ambiguous_time_is_refused(text):
    assert f"line 1: time '{text}' is ambiguous" in refusal(lines({"at": text}), time_field="at")


@pytest.mark.parametrize("text", ["soon", "2026-02-30T00:00:00Z", "2026-03-01 25:00", "13/13/2026"])
def test_impossible_time_is_refused(text):
    assert "is not a date" in refusal(lines({"at": text}), time_field="at")


def test_what_may_be_a_mistake_is_let_through_with_a_note(capsys):
    assert events(lines({"at": ""}), time_field="at", subject_field="who")[0].time is None
    events(("Customers\n" + TABLE).encode("cp1252"))
    assert capsys.readouterr().err.splitlines() == [
        "no row has the field 'who' to take a subject from.",
        "rows with an empty time, which got that of the import: 1.",
        "line 2 is taken as the header. What is above it is skipped.",
        "line 3 is not UTF-8, so Windows-1252 is assumed. See --encoding.",
    ]


def test_earlier_row_settles_the_order_of_day_and_month():
    times = TimeParser()
    times.parse("25/01/2026")
    assert times.parse("01/02/2026") == "2026-02-01T00:00:00Z"
    with pytest.raises(ValueError, match="other way round"):
        times.parse("02/25/2026")


# Ids


def test_one_id_on_two_different_rows_is_refused():
    error = refusal(lines({"id": 1}, {"id": 2}, {"id": 1, "x": 0}), id_field="id")
    assert error.startswith("line 3: id '1' is also on line 1")


@pytest.mark.parametrize("difference", [{"time": "2026-01-02T00:00:00Z"}, {"turn": 2}])
def test_one_id_on_cloudevents_that_differ_in_any_attribute_is_refused(difference):
    assert "is also on line 1" in refusal(lines(ENVELOPE, ENVELOPE | difference))


def test_one_id_on_two_identical_rows_is_a_duplicate(load):
    assert load('{"id": 1}\n{"id":1}\n{"id": 2}\n', id_field="id") == (2, 1)


def test_derived_ids_outlast_a_change_of_encoding():
    assert ids("1\n2\n") == ids("1\r\n\r\n2".encode("utf-16"))


def test_file_that_was_mended_or_has_grown_adds_only_what_is_missing(load, shared, channel):
    with pytest.raises(InvalidEventError, match=r"line 3: .* 2 events were stored .* is safe"):
        load("1\n1\noops\n3\n")
    assert load("1\n1\n2\n3\n") == (2, 2)
    assert load("1\n1\n2\n3\n1\n") == (1, 4)
    assert shared.data(channel) == [1, 1, 2, 3, 1]


def test_different_files_keep_the_rows_that_they_share(load):
    assert load("1\n2\n", "monday") == load("1\n2\n", "tuesday") == (2, 0)
    assert load("0\n2\n", "monday") == (2, 0)


# With a node


def test_row_that_the_node_refuses_is_named_by_its_line(load, shared, channel):
    content = "1\n\n" * 40_000 + lines("x" * (1 << 20), 2)
    with pytest.raises(TooLargeError, match=r"^line 80001: .* 40,000 events were stored"):
        load(content)
    assert shared.data(channel) == [1] * 40_000


def test_unknown_outcome_stays_unknown(start, tmp_path):
    node = start()
    (tmp_path / "rows").write_text("\n1\n")
    with connect(node.dir, timeout=0.5) as bus:
        bus.publish("c", 0)
        node.kill_actor("broker", signal.SIGSTOP)
        with pytest.raises(OutcomeUnknownError, match=r"^line 2: .* may have been\. .* is safe"):
            import_file(bus, "c", str(tmp_path / "rows"), Options())


def test_standard_input_is_stored_as_it_arrives_and_is_never_a_duplicate(shared, channel):
    command = "publish", channel, "--file", "-", "--dir", shared.dir
    with subprocess.Popen([TIDELOG, *command], stdin=subprocess.PIPE, bufsize=0) as importer:
        for count in 1, 2:
            importer.stdin.write(b"1\n")
            wait_for(lambda count=count: shared.data(channel) == [1] * count)
    error = only_error(tidelog(*command, input="1\n{\n", status=1))
    assert "1 event was stored" in error and "is not safe" in error
    assert shared.data(channel) == [1, 1, 1]


def test_command_takes_attributes_from_columns(shared, channel, tmp_path):
    (path := tmp_path / "a.csv.gz").write_bytes(
        gzip.compress(b"n;k;who;at\n007;paid;al;2026-03-01")
    )
    fields = "--id-field=n", "--type-field=k", "--subject-field=who", "--time-field=at"
    result = tidelog("publish", channel, "--file", path, "--source=s", *fields, "--dir", shared.dir)
    (event,) = shared.bus.read(channel)
    assert json.loads(result.stdout) == {"published": 1, "duplicates": 0, "cursor": event.cursor}
    assert (event.id, event.type, event.subject, event.source) == ("007", "paid", "al", "s")
    assert event.time == "2026-03-01T00:00:00Z"


# CloudEvents


def test_cloudevents_are_recognised_as_lines_and_as_a_batch():
    rows = ENVELOPE, ENVELOPE | {"id": "2"}
    assert ids(lines(*rows)) == ids(json.dumps(rows, indent=1)) == ["1", "2"]
    assert data(lines(*rows), format="jsonl") == list(rows)


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"id": None}, "id is missing"),
        ({"id": 1}, "id must be text"),
        ({"specversion": "0.3"}, "Only 1.0"),
        ({"trace": {}}, "'trace' must be text, a number or a boolean"),
        ({"data_base64": "*"}, "not Base64"),
        ({"data_base64": "", "data": 1}, "data or data_base64"),
    ],
)
def test_malformed_cloudevent_is_refused(change, cause):
    with pytest.raises(InvalidEventError, match=cause):
        from_json(json.dumps(ENVELOPE | change).encode())


def test_what_read_prints_is_imported_unchanged(load, shared, channel):
    load('{"price": 1.10, "text": "\\u001b é"}\nnull\n')
    shared.bus.publish(channel, b"\0\xff", subject="s", extensions={"n": 1, "on": True})
    printed = tidelog("read", channel, "--dir", shared.dir).stdout
    command = "publish", "copy", "--file", "-", "--format", "cloudevents", "--dir", shared.dir
    tidelog(*command, input=printed)
    copied = tidelog("read", "copy", "--dir", shared.dir).stdout

    def unplaced(text):
        return [event | {"channel": None, "cursor": None} for event in json_lines(text)]

    assert unplaced(copied) == unplaced(printed) and '"price": 1.10' in copied


def test_official_package_and_tidelog_read_what_the_other_writes(load, shared, channel):
    time = datetime(2026, 3, 1, tzinfo=UTC)
    common = ENVELOPE | {"time": time, "subject": "al", "dataschema": "urn:s", "tries": 2}
    payloads = {"application/json": {"a": [1]}, "text/plain": "é", "image/png": b"\0\xff"}
    written = [
        CloudEvent(common | {"id": kind, "datacontenttype": kind}, payload)
        for kind, payload in payloads.items()
    ]
    load("\n".join(JSONFormat().write(event).decode() for event in written))

    printed = tidelog("read", channel, "--dir", shared.dir).stdout.splitlines()

    for original, line in zip(written, printed, strict=True):
        event = JSONFormat().read(CloudEvent, line)
        assert event.get_data() == original.get_data()
        assert event.get_attributes().items() >= original.get_attributes().items()
